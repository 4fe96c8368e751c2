"""What differs between Claude models."""

import re

# A date can follow the version, so a minor version is a single digit.
_UNBOUND = re.compile(r"claude-(3|(opus|sonnet|haiku)-4|((opus|sonnet|fable|mythos)-5|mythos-5[-.]1)(?![-.]?\d(?!\d)))")


def binds_thinking(model: str) -> bool:
    """Whether ``model`` refuses its own thinking once the history before that has changed."""
    return "claude" in model and not _UNBOUND.search(model)
