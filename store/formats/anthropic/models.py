"""What differs between Claude models."""

import re

_OLDER_CLAUDE = re.compile(r"claude-(3|(opus|sonnet|haiku)-4)")


def binds_thinking(model: str) -> bool:
    """Whether ``model`` refuses its own thinking once the history before that has changed."""
    return "claude" in model and not _OLDER_CLAUDE.search(model)
