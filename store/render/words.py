"""The words that the command and the page both use."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

from store.errors import InvalidArgument
from store.model.json import loads
from store.model.message import ROLES, Message
from store.model.parts import ToolOutput
from store.model.results import ConversationInfo, Entry
from store.model.window import Window

MEANINGS = {
    "stand-in": "The call has no output in time, so a made-up one says that it waits, was not run, or may have run.",
    "late": "The output came after the next reply, so it is sent as quoted user text.",
    "orphan": "The output has no call, so it is sent as quoted user text.",
    "id": "The call id was missing, illegal or used before, so it got a new one.",
    "moved": "The output was moved up to follow its call.",
    "joined": "The message was joined to the one before it, in the same reply or to keep the roles in turn.",
    "mended": "The provider would refuse this as it is stored, so it was put right.",
    "dropped": "The provider would refuse this, or another provider's bookkeeping, so it is left out.",
    "described": "The provider cannot take this content, so a short text stands for it.",
    "encoding": "Half a character, or a number that JSON lacks, was replaced.",
    "masked": "The output is hidden behind a marker, as keep_outputs asks.",
    "shortened": "This was too long, so only its head and tail are sent.",
    "unbound": "Thinking or a citation was left out, since the history that it was bound to has changed.",
    "refused": "Something that the provider had refused was left out.",
    "scaled": "An image was scaled down to a size that the provider takes.",
    "over-limit": "A file was given up to stay within the provider's caps.",
    "cache-mark": "A cache mark was taken off or shortened, to keep to the provider's number and order.",
    "opened": "A user message was put first, since the provider will not begin with what comes next.",
    "bridged": "A short message was put in, so that the user and the assistant still take turns.",
    "brought-back": "A passage of the message lies before the cut, and is quoted for this turn.",
    "earlier-words": "The user's text lies before the cut, and is sent among their earlier words.",
    "ceiling": "The provider has refused a request as too long, so windows stay under a ceiling below the budget.",
    "gap": "The messages from here to the cut are neither in the summary nor in the window.",
}
"""What each kind of `Edit` means."""

CACHE_MISSES = {
    "first": "It is the first request on record.",
    "model": "The model or the format changed.",
    "tools": "The tools changed.",
    "system": "The system prompt changed.",
    "cut": "The cut moved, or an earlier message had to be shortened.",
    "summary": "The summary changed.",
    "mask": "More outputs were masked.",
    "recall": "What was brought back for the turn before has gone.",
    "edit": "An earlier message was changed or removed.",
}
"""Why a request did not extend the one before."""

_CUT_OFF = frozenset({
    "length", "model_length", "max_tokens", "max_output_tokens", "model_context_window_exceeded", "incomplete",
    "content_filter", "content_filtered", "guardrail_intervened", "refusal", "safety", "recitation",
})  # fmt: skip


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def dollars(cost: float) -> str:
    return "<$0.0001" if 0 < cost < 0.00005 else f"${cost:,.{2 if cost >= 1 else 4}f}"


def cost_of(info: ConversationInfo) -> str:
    return "" if info.cost is None else "≥" * info.is_cost_partial + dollars(info.cost)


def gist(text: str, length: int = 160) -> str:
    """The beginning of a text, on one line."""
    start = text[: 4 * length]  # Enough to allow for white space, without splitting all of a long text.
    line = " ".join(start.split())
    return line if len(line) <= length and start == text else line[:length] + "…"


def speaker(message: Message) -> str:
    """Who a message's tokens count for. Some providers carry the tools' outputs in a message of the user's."""
    if message.role != "assistant" and message.content and isinstance(message.content[0], ToolOutput):
        return "tool"
    return message.role if message.role in ROLES else "other"


def cut_from(window: Window, entries: Iterable[Entry]) -> list[Entry]:
    """The entries that a window leaves out, which are those that a prune deletes."""
    # Only an edit names a message that is sent as part of another, as the user's earlier words are.
    kept = {*window.positions, *(edit.position for edit in window.edits if edit.kind != "gap")}
    return [entry for entry in entries if entry.position < window.cut and entry.position not in kept]


def in_families(
    tops: Sequence[ConversationInfo], descendants: Iterable[ConversationInfo]
) -> Iterator[tuple[ConversationInfo, int]]:
    """Each conversation and then its descendants, each with its depth."""
    children: defaultdict[str | None, list[ConversationInfo]] = defaultdict(list)
    for child in descendants:
        children[child.parent].append(child)
    waiting = [(top, 0) for top in reversed(tops)]
    while waiting:
        info, depth = waiting.pop()
        yield info, depth
        waiting += [(child, depth + 1) for child in reversed(children.pop(info.id, []))]


def ending_of(message: Message) -> str | None:
    """A few words for a reply that is not whole."""
    reason = (message.stop_reason or "").lower()
    return "interrupted" if reason == "interrupted" else f"cut off ({reason})" if reason in _CUT_OFF else None


def time_in(text: str) -> datetime:
    """A date or a time as people type it, which is in UTC unless it names a zone."""
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise InvalidArgument("give a date or a time, such as 2026-03-01 or 2026-03-01T09:00+01:00.") from None
    return time.replace(tzinfo=time.tzinfo or UTC)


def metadata_in(pairs: Iterable[str]) -> dict[str, Any]:
    """Each pair is ``KEY=VALUE``, where the value is JSON or else text."""
    metadata = {}
    for key, has_value, text in (pair.partition("=") for pair in pairs):
        if not has_value:
            raise InvalidArgument("give a key and its value, such as reward=1.")
        try:
            metadata[key] = loads(text)
        except (ValueError, RecursionError):
            metadata[key] = text
    return metadata
