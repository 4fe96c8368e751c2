"""Guessing what an unreadable file is, for the error message."""

import re
from typing import Any

from store.files.records import Unreadable
from store.formats.extras import objects

_BY_KEYS = {
    "Alpaca instruction data": {"instruction", "output"},
    "pairs of a prompt and a completion": {"prompt", "completion"},
    "preference pairs": {"chosen", "rejected"},
    "pairs of whole conversations": {"chosen_messages", "rejected_messages"},
    "a Google AI Studio prompt": {"chunkedPrompt"},
    "Codex CLI's history of prompts, not a rollout": {"session_id", "ts", "text"},
    "the events of `codex exec --json`, not a rollout": {"type", "thread_id"},
    "Claude Code's history of prompts, not a session log": {"display", "project"},
    "Gemini CLI's history of prompts, not a session": {"sessionId", "messageId", "message"},
    "a SWE-agent trajectory": {"trajectory", "history"},
    "an Inspect log": {"eval", "plan"},
    "an Open WebUI export": {"chat", "user_id"},
    "the results of a provider's batch": {"custom_id"},
    "a Jupyter notebook": {"cells", "nbformat"},
}
_BY_START = {
    "HTML or XML": re.compile(r"\s*<"),
    "a transcript in plain text": re.compile(r"\s*(user|human|system):", re.IGNORECASE),
    "plain text": re.compile(r"\s*[^\s\[{]"),
}


def stranger(data: Any) -> Unreadable:
    first = data if isinstance(data, dict) else next(iter(objects(data)), {})
    what = next((name for name, keys in _BY_KEYS.items() if keys <= first.keys()), None)
    if what:
        return Unreadable(f"it seems to be {what}, which is not read.", is_foreign=True)
    keys = ", ".join(key[:30] for key in list(first)[:8])
    what = f"JSON with the keys {keys}" if keys else "JSON that holds no objects"
    reason = f"it is in no format that can be recognised, and seems to be other {what}."
    return Unreadable(f"{reason} If it does hold messages, name its format with --format.", is_foreign=True)


def not_json(start: bytes, text: str) -> str | None:
    """Say what a file with no line of JSON seems to be, from how it starts. ``None`` if it seems to be broken JSON."""
    import filetype  # Slow to import, and seldom needed.

    what = next((name for name, pattern in _BY_START.items() if pattern.match(text)), None)
    if what and (mime_type := filetype.guess_mime(start)):
        what = f"a file of type {mime_type}"
    return what and f"it is not valid JSON, and seems to be {what}."
