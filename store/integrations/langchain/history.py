"""Saves a LangChain agent's messages. Their ids tell which of them the log has already.

Beside a checkpointer, a prompt that comes again under its id replaces the old one in place, and the old replies still
follow it. Middleware sees only that result. Comparing it with the log is not enough, since the log also differs from
the state after a redaction, so each run leaves a note in the state of what its prompts were.
"""

import zlib
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Final, NamedTuple, TypedDict

from langchain_core.messages import BaseMessage, ToolMessage
from msgspec.structs import replace

from store import Conflict, Conversation, Entry, InvalidMessage, LimitExceeded, Message, Window, formats
from store.integrations.run import LogBackedSaver, not_stored, position_of

FORMAT: Final = "langchain"


class _Difference(NamedTuple):
    new: Sequence[BaseMessage]
    at: int | None = None
    """Where the state leaves the log's path, if it does."""
    final: Sequence[tuple[int, BaseMessage]] = ()
    """The outputs that take the place of those from `save_outputs_early`, each with that place."""


def save(
    chat: Conversation,
    messages: Sequence[BaseMessage],
    *,
    window: Window | None = None,
    may_branch: bool = False,
) -> None:
    """Append what is new. A prompt is stored under its id, and known by it if it comes again with no history."""
    by_id = True
    while True:
        version = chat.info().version
        with suppress(Conflict):  # Tools that run in parallel all try to save their reply.
            new, at, final = _difference(chat, messages, by_id=by_id, may_branch=may_branch)
            if final:
                chat.replace(final[0][0], _stored(final[0][1]), expect=version)
                continue
            if new or at is not None:
                answered, window = window if new and new[0].type == "ai" else None, None
                stored = [_stored(message, by_id=by_id and message.type == "human") for message in new]
                chat.append(stored, expect=version, at=at, keep=at is not None, window=answered)
            return
        # If nobody has written, the conflict was over an id that is taken. The prompt is then stored without it.
        by_id = by_id and chat.info().version != version


def save_outputs_early(chat: Conversation, outputs: Sequence[ToolMessage]) -> None:
    """For outputs that may never reach the state. They have no id, and `save` replaces them if they do."""
    for output in outputs:
        message = _stored(output.model_copy(update={"id": None}))
        if (call := chat.tool_call(output.tool_call_id)) is None:
            continue
        if call.output_position is None:
            chat.append(message)
        elif id_of(chat.entry(call.output_position)) is None:
            chat.replace(call.output_position, message)


def _difference(chat: Conversation, messages: Sequence[BaseMessage], *, by_id: bool, may_branch: bool) -> _Difference:
    ids = [message.id for message in messages]
    entries = chat.entries(last=1)
    if not entries:
        return _Difference(messages)
    if (id := id_of(entries[0])) and id in ids:
        last, *new = messages[ids.index(id) :]
        # Outputs that were saved early can stand in another order than the state's.
        if not (new and last.type == new[0].type == "tool") and not (may_branch and is_edit(last, entries[0])):
            return _Difference(new)
    if any(message.type == "ai" for message in messages):
        entries = chat.entries()
    elif by_id:  # Input without replies has no history in it, so the log need not be searched for it.
        places = {position_of(id, chat) for id in ids if id} - {entries[0].position}
        entries[:0] = [chat.entry(place) for place in sorted(place for place in places if place is not None)]
    stored = {id: entry for entry in entries if (id := id_of(entry))}
    new = [message for message in messages if message.id not in stored]
    early = {
        getattr(part, "call_id", None): entry.position
        for entry in takewhile(lambda entry: entry.message.role == "tool", reversed(entries))
        if id_of(entry) is None
        for part in entry.message.content
    }
    outputs = takewhile(lambda message: message.type == "tool", new)
    answers = [(getattr(output, "tool_call_id", ""), output) for output in outputs]
    if final := [(early[call_id], output) for call_id, output in answers if call_id in early]:
        return _Difference(new, final=final)
    already_stored = [
        (stored[message.id], message)
        for message in messages
        if message.id in stored and message.id and message.type != "system"
    ]
    if not (may_branch and already_stored):
        return _Difference(new)
    entry, last = max(already_stored, key=lambda pair: pair[0].position)
    if is_edit(last, entry):
        return _Difference([last, *new], entry.position)
    later = [other for other in entries if other.position > entry.position]
    # New input goes after what the host appended, after an interrupted reply, and after a prompt that is always sent.
    goes_back = later and (not new or (last.type != "human" and any(map(id_of, later))))
    return _Difference(new, entry.position + 1 if goes_back else None)


def id_of(entry: Entry) -> str | None:
    return (entry.message.extra or {}).get("id")


def is_edit(message: BaseMessage, entry: Entry) -> bool:
    return message.type == "human" and _stored(message).content != entry.message.content


def _stored(message: BaseMessage, *, by_id: bool = False) -> Message:
    try:
        [stored] = formats.read(FORMAT, [message])
    except (InvalidMessage, LimitExceeded):
        if (artifact := getattr(message, "artifact", None)) is None:
            raise
        [stored] = formats.read(FORMAT, [message.model_copy(update={"artifact": not_stored(artifact)})])
    return replace(stored, id=message.id) if by_id else stored


class PromptNote(TypedDict):
    """What the state's prompts were when a run last saw them."""

    last_id: str | None
    checksums: list[int]


def note_of(messages: Sequence[BaseMessage], checkpointer: object) -> PromptNote:
    prompts = [message for message in messages if message.type == "human"]
    # In the store, a checksum would outlive the text that a redaction removes.
    checksums = [] if isinstance(checkpointer, LogBackedSaver) else list(map(_checksum, prompts))
    return {"last_id": prompts[-1].id if prompts else None, "checksums": checksums}


def possibly_edited(messages: Sequence[BaseMessage], before: PromptNote | None) -> list[int]:
    """The places of the prompts that may have been edited. There are none if the input has added a prompt."""
    places = [place for place, message in enumerate(messages) if message.type == "human"]
    if not (before and places) or messages[places[-1]].id != before["last_id"]:
        return []
    checksums = set(before["checksums"])
    return [place for place in places if _checksum(messages[place]) not in checksums]


def after_the_edit(chat: Conversation, messages: Sequence[BaseMessage], places: list[int]) -> Sequence[BaseMessage]:
    """What follows the newest of those prompts that differs from the log's."""
    stored = {id_of(entry): entry for entry in chat.entries()}
    for place in reversed(places):
        if (entry := stored.get(messages[place].id)) and is_edit(messages[place], entry):
            return messages[place + 1 :]
    return []


def _checksum(prompt: BaseMessage) -> int:
    return zlib.crc32(ascii((prompt.id, prompt.content)).encode())
