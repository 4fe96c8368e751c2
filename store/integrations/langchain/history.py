"""Keeps a LangChain agent's state and the log in step. A message's id tells whether the log has it already.

Where the two differ, either may be the newer: a prompt can be edited and middleware can mask text, while the log can be
redacted. Another checkpointer never hears of the latter, so each run leaves a note in the state of what it saw.
"""

import copy
import zlib
from collections.abc import Sequence
from contextlib import suppress
from itertools import dropwhile, takewhile
from typing import Any, NamedTuple, TypedDict

from langchain_core.messages import BaseMessage, RemoveMessage, ToolMessage, messages_from_dict
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from msgspec.structs import replace

from store import (
    Conflict,
    Conversation,
    Entry,
    InvalidMessage,
    LimitExceeded,
    Message,
    NotFound,
    ToolOutput,
    Window,
    formats,
)
from store.integrations.langgraph.messages import FORMAT
from store.integrations.run import Run, not_stored, position_of

_AS_SENT = "langchain_as_sent"
"""In a message's metadata, what middleware made of it for the model."""
_HAS_MASKS = "$bookkeeping", _AS_SENT
_WITHHELD = "The tool finished, but the run stopped before its output was passed on."


class StateNote(TypedDict, total=False):
    """What a run last saw. A saver that reads the log gets no checksums, which would outlive a redaction there."""

    first_id: str | None
    """Of the first message that the state ever had. The conversation may be older."""
    last_id: str | None
    """Of the last prompt."""
    end_id: str | None
    """Of the last message, once the run has ended well."""
    checksums: list[int]
    """Of the prompts."""
    rows: dict[str, int]
    """The stamps: for each id, the checksum of its row, or 0 if the message is not meant to have one."""


class _Difference(NamedTuple):
    new: Sequence[BaseMessage]
    at: int | None = None
    """Where the state leaves the log's path, if it does."""
    final: Sequence[tuple[int, BaseMessage]] = ()
    """The outputs that take the place of those that were saved early, each with that place."""


class StateHistory:
    """One agent's state in one run. ``is_in_log`` says that its checkpointer reads the messages from the log."""

    def __init__(self, run: Run, *, is_in_log: bool, has_checkpointer: bool) -> None:
        self.run, self._is_in_log, self._is_apart = run, is_in_log, has_checkpointer and not is_in_log
        self.outputs: list[ToolMessage] = []
        """Those of the step under way."""
        self.was_left_early = False
        """Whether a tool has left the graph, so that the outputs of its siblings may never reach the state."""
        self.first_step: int | None = None
        self.is_screened: bool | None = None
        """Whether other middleware may see an output, and mask it, before the model does."""
        self._has_begun = self._is_fresh = self._has_asked = self._has_dropped = self._has_masks = False
        self._outdated: dict[str | None, Entry | None] = {}
        """The messages of the state that the log has since changed, or lost."""
        self._as_stored: dict[str | None, Any] = {}
        self._last_sent: tuple[list[Any], list[Any]] = [], []

    @property
    def _chat(self) -> Conversation:
        return self.run.chat

    def begin(self, messages: Sequence[BaseMessage], note: StateNote | None, missed: set[str]) -> list[BaseMessage]:
        """The updates for the state. What followed an edited prompt leaves it, and saving then makes the branch."""
        self._has_begun, self._is_fresh, updates = True, not note, list[BaseMessage]()
        if not note:
            return updates
        places = _possibly_edited(messages, note)
        rows = (
            self._rows_after_going_back(messages) if self._is_apart else _by_id(self._chat.entries()) if places else {}
        )
        for place in reversed(places):
            if (entry := rows.get(messages[place].id)) and _is_edit(messages[place], entry):
                updates += [RemoveMessage(message.id or "") for message in messages[place + 1 :]]
                messages, note = messages[:place], {**note, "end_id": messages[place - 1].id, "last_id": None}
                break
        if self._is_apart:
            for id, entry in self._find_outdated(messages, note, rows).items():
                updates.append(_as_message(entry) if entry else RemoveMessage(id or ""))
        return updates or self._with_missed(messages, missed)

    def _with_missed(self, messages: Sequence[BaseMessage], missed: set[str]) -> list[BaseMessage]:
        """Updates that give the state what a killed run stored after its last checkpoint, ahead of the new input."""
        entries, ids = self._chat.entries() if missed else [], {None, *(message.id for message in messages)}
        lost = [_as_message(entry) for entry in entries if entry.id in missed and _own_id_of(entry) not in ids]
        old = _by_id([*takewhile(lambda entry: entry.id not in missed, entries)])
        at = max((place + 1 for place, message in enumerate(messages) if message.id in old), default=0)
        return [RemoveMessage(REMOVE_ALL_MESSAGES), *messages[:at], *lost, *messages[at:]] if lost else []

    def _resume(self, messages: Sequence[BaseMessage], note: StateNote | None) -> None:
        """A run that goes on from a checkpoint does not `begin`."""
        self._has_begun = True
        if note and self._is_apart:
            rows = self._rows_after_going_back(messages)
            if not rows and messages[-1].type != "human":
                raise NotFound(f"Conversation {self.run.id!r} was deleted while the run was paused. Begin a new run.")
            self._outdated = self._find_outdated(messages, note, rows)

    def _rows_after_going_back(self, messages: Sequence[BaseMessage]) -> dict[str | None, Entry]:
        """A checkpoint's messages may have been set aside as a branch since."""
        rows = _by_id(self._chat.entries())
        if (
            id := next((message.id for message in reversed(messages) if message.type == "ai"), None)
        ) and id not in rows:
            with suppress(NotFound):
                self._chat.switch(id)
                return _by_id(self._chat.entries())
        return rows

    def _find_outdated(
        self, messages: Sequence[BaseMessage], note: StateNote, rows: dict[str | None, Entry]
    ) -> dict[str | None, Entry | None]:
        ids, stamps = [message.id for message in messages], note.get("rows", {})
        if (end := note.get("end_id")) in ids:
            old = messages[: ids.index(end) + 1]
        else:  # The last run did not end, so its own messages are those up to the next prompt.
            start = ids.index(note["last_id"]) + 1 if note["last_id"] in ids else 0
            old = [*messages[:start], *takewhile(lambda message: message.type != "human", messages[start:])]
        outdated: dict[str | None, Entry | None] = {
            message.id: entry
            for message in old
            if (entry := rows.get(message.id))
            and stamps.get(message.id or "") != _row_checksum(entry)
            and not _is_same(message, entry)
        }
        unsaved = [*takewhile(lambda message: message.id not in rows, reversed(old))] if rows else []
        missing = [message.id for message in old if message.id not in rows]
        is_rewritten = any(stamp and stamp != _row_checksum(rows.get(id)) for id, stamp in stamps.items())
        # What was never stored, such as a summary, may repeat what has been removed. It then goes too.
        if outdated or is_rewritten or any(id not in stamps for id in missing[: len(missing) - len(unsaved)]):
            outdated |= dict.fromkeys(missing)
        self.run.stamp(id for id in (*stamps, *outdated) if id and (id in outdated or id not in rows))
        return outdated

    def note(self, messages: Sequence[BaseMessage], before: StateNote | None, *, has_ended: bool = False) -> StateNote:
        prompts = [message for message in messages if message.type == "human"]
        note: StateNote = {
            "first_id": (before or {}).get("first_id") or (messages[0].id if messages else None),
            "last_id": prompts[-1].id if prompts else None,
            "checksums": list(map(_checksum, prompts)) if self._is_apart else [],
        }
        if self._is_apart and has_ended:
            rows, known = _by_id(self._chat.entries()), {*(before or {}).get("rows", ())}
            note["end_id"] = messages[-1].id
            note["rows"] = {id: _row_checksum(rows[id]) for id in known if id in rows}
            # A message that the log has changed during the run gets a checksum that fits no row.
            for message in messages:
                entry, was_stored = rows.get(message.id), self._as_stored.get(message.id) == _said(message)
                is_outdated = message.id in self._outdated or (was_stored and not (entry and _is_same(message, entry)))
                note["rows"][message.id or ""] = -1 if is_outdated else _row_checksum(entry)
        elif self._is_apart:
            note["rows"] = (before or {}).get("rows", {})
        return note

    def save(self, messages: Sequence[BaseMessage], note: StateNote | None, *, may_branch: bool = False) -> None:
        """Append what is new. A message is stored under its id, and a prompt is known by it if it comes again."""
        chat, by_id = self._chat, True
        with self.run.lock:
            if not self._has_begun:
                self._resume(messages, note)
            while True:
                version = chat.info(totals=False).version
                try:
                    new, at, final = self._difference(messages, by_id=by_id, may_branch=may_branch)
                    if final:
                        chat.replace(final[0][0], _stored(final[0][1]), expect=version)
                        continue
                    stored = [_stored(message, by_id=by_id) for message in new]
                    # A reply that the input brought is billed here. The model's own were billed as they came.
                    is_billed = self._has_asked or not (self._is_fresh and by_id)
                    self.run.add(stored, expect=version, at=at, keep=at is not None, is_billed=is_billed)
                except Conflict:  # The saver or another worker has written; or else an id is taken.
                    if chat.info(totals=False).version == version and not by_id:
                        raise
                    by_id = by_id and chat.info(totals=False).version != version
                else:
                    self.run.stamp(message.id for message in new if message.id)
                    self._as_stored |= {message.id: copy.deepcopy(_said(message)) for message in new}
                    return

    def _difference(self, messages: Sequence[BaseMessage], *, by_id: bool, may_branch: bool) -> _Difference:
        chat, ids = self._chat, [message.id for message in messages]
        entries = chat.entries(last=1)
        if entries and (id := _id_of(entries[0])) and id in ids:
            last, *new = messages[(place := ids.index(id)) :]
            # Outputs that were saved early can stand in another order than the state's, or lack their ids.
            outputs = [*takewhile(_is_output, reversed(messages[: place + 1]))][::-1]
            is_in_order = not (outputs and new and _is_output(new[0])) and (
                len(outputs) < 2 or self._ends_with(outputs)
            )
            if is_in_order and not (may_branch and self._edits(last, entries[0])):
                return _Difference(self._unstamped(new))
        if any(message.type == "ai" for message in messages):
            entries = chat.entries()
        elif by_id and entries:  # Input without replies has no history in it, so the log need not be searched for it.
            places = {position_of(id, chat) for id in ids if id} - {entries[0].position}
            entries[:0] = [chat.entry(place) for place in sorted(place for place in places if place is not None)]
        stored = _by_id(entries)
        new = self._unstamped([message for message in messages if message.id not in stored])
        early = {
            getattr(part, "call_id", None): entry.position
            for entry in takewhile(lambda entry: entry.message.role == "tool", reversed(entries))
            if _id_of(entry) is None
            for part in entry.message.content
        }
        answers = [(getattr(output, "tool_call_id", ""), output) for output in takewhile(_is_output, new)]
        if final := [(early[call_id], output) for call_id, output in answers if call_id in early]:
            return _Difference(new, final=final)
        known = [
            (stored[message.id], message) for message in messages if message.id in stored and message.type != "system"
        ]
        if not (may_branch and known):
            return _Difference(new)
        entry, last = max(known, key=lambda pair: pair[0].position)
        if self._edits(last, entry):
            return _Difference([last, *new], entry.position)
        later = [other for other in entries if other.position > entry.position]
        # New input goes after what the host appended, an interrupted reply, or a prompt that is always sent.
        goes_back = later and (not new or (last.type != "human" and any(map(_own_id_of, later))))
        return _Difference(new, entry.position + 1 if goes_back else None)

    def _ends_with(self, messages: list[BaseMessage]) -> bool:
        return list(map(_id_of, self._chat.entries(last=len(messages)))) == [message.id for message in messages]

    def _unstamped(self, messages: Sequence[BaseMessage]) -> list[BaseMessage]:
        return [
            message for message in messages if not (self.run.has_stamp(message.id) or message.id in self._as_stored)
        ]

    def _edits(self, message: BaseMessage, entry: Entry) -> bool:
        """If the message is still as it was stored, it is the log that has changed."""
        is_as_stored = message.id in self._outdated or self._as_stored.get(message.id) == _said(message)
        return not is_as_stored and _is_edit(message, entry)

    def save_outputs_early(self) -> None:
        """For outputs that may never reach the state. They have no id, and `save` replaces them if they do."""
        with self.run.lock:
            self.was_left_early = True
            while self.outputs:
                output, changes = self.outputs.pop(0), dict[str, Any](id=None)
                if self.is_screened is not False and output.status != "error":
                    changes |= {"content": _WITHHELD, "artifact": None}
                message, call = _stored(output.model_copy(update=changes)), self._chat.tool_call(output.tool_call_id)
                if call and call.output_position is None:
                    self.run.add(message)
                elif call and _id_of(self._chat.entry(call.output_position or 0)) is None:
                    self._chat.replace(call.output_position or 0, message)

    def messages_of(self, window: Window) -> list[Any]:
        """Most windows extend the last, whose messages are used again, as the state's own would be."""
        items, (old_items, messages) = window.request["messages"][self.run.leads_with_instructions :], self._last_sent
        kept = messages if items[: len(old_items)] == old_items else []
        self._last_sent = items, kept + messages_from_dict(items[len(kept) :])
        return self._last_sent[1]

    def changed(
        self, state: Sequence[BaseMessage], sent: Sequence[BaseMessage], note: StateNote | None
    ) -> list[Message] | None:
        """The history as middleware has changed it, in the state or for this request; ``None`` if it is the log's."""
        is_as_stored = self._is_as_stored(state, note)
        if is_as_stored and list(sent) == list(state) and not self._has_masks:
            return None
        entries, ids = self._chat.entries(), {*self._as_stored, *(message.id for message in state)}
        if len(sent) == len(state) and all(new.id in (None, old.id) for new, old in zip(sent, state, strict=True)):
            sent = [new.model_copy(update={"id": old.id}) for new, old in zip(sent, state, strict=True)]
        rows, view = _by_id(entries), []
        for message in sent:
            if message.id in self._outdated:
                view += [entry.message] if (entry := self._outdated[message.id]) else []
            elif (entry := rows.get(message.id)) and _is_same(message, entry):
                view.append(entry.message)
            else:
                view.append(self._masked(message, entry))
        # The state lacks what was said without its checkpointer, and with none, all earlier turns.
        ids |= {_own_id_of(entry) for entry in _from(entries, note)} - {None}
        calls = {call.call_id for entry in entries if _id_of(entry) in ids for call in entry.message.tool_calls()}
        earlier = [
            _as_last_sent(entry.message)
            for entry in entries
            if _id_of(entry) not in ids
            and not any(isinstance(part, ToolOutput) and part.call_id in calls for part in entry.message.content)
        ]
        system = len([*takewhile(lambda message: message.role == "system", view)])
        return [*view[:system], *earlier, *view[system:]]

    def _masked(self, message: BaseMessage, entry: Entry | None) -> Message:
        """The mask is kept with the row, since middleware is never shown the turns that the state lacks."""
        masked = _stored(message)
        if entry and _as_last_sent(entry.message).content != masked.content:
            self._chat.state.put(*_HAS_MASKS, True)
            self._chat.annotate(entry.id, {_AS_SENT: formats.write("anda", [masked])["messages"]})
        return masked

    def _is_as_stored(self, state: Sequence[BaseMessage], note: StateNote | None) -> bool:
        ids = {message.id for message in state}
        unchecked = [message for message in state if self._as_stored.get(message.id) != _said(message)]
        is_first, self._has_asked = not self._has_asked, True
        has_past = is_first and note is not None and note.get("first_id") not in self._as_stored
        entries = self._chat.entries(last=len(unchecked)) if unchecked and not has_past else []
        if has_past or not _by_id(entries).keys() >= {message.id for message in unchecked}:
            entries = self._chat.entries()
        if is_first:
            self._has_dropped = has_past and not ids >= {_own_id_of(entry) for entry in _from(entries, note)} - {None}
            has_all = has_past and len(_from(entries, note)) == len(entries)
            self._has_masks = not has_all and self._chat.state.get(*_HAS_MASKS, False)
        rows, is_same = _by_id(entries), True
        for message in unchecked:
            if message.id in self._outdated or ((entry := rows.get(message.id)) and _is_same(message, entry)):
                self._as_stored[message.id] = copy.deepcopy(_said(message))
            else:
                is_same = False
        return is_same and not self._has_dropped and ids >= self._as_stored.keys()


def _from(entries: list[Entry], note: StateNote | None) -> list[Entry]:
    """Those that the state has had."""
    return [*dropwhile(lambda entry: _id_of(entry) != note.get("first_id"), entries)] if note else []


def _as_last_sent(message: Message) -> Message:
    sent = (message.metadata or {}).get(_AS_SENT)
    return formats.read("anda", sent)[0] if sent else message


def _own_id_of(entry: Entry) -> str | None:
    """A row that the host wrote or replaced has none."""
    return (entry.message.extra or {}).get("id")


def _id_of(entry: Entry) -> str | None:
    id: str | None = (entry.message.extra or {}).get("id", entry.id)
    return id


def _by_id(entries: Sequence[Entry]) -> dict[str | None, Entry]:
    return {id: entry for entry in entries if (id := _id_of(entry))}


def _is_output(message: BaseMessage) -> bool:
    return message.type == "tool"


def _said(message: BaseMessage) -> Any:
    return message.content, vars(message).get("tool_calls")


def _is_same(message: BaseMessage, entry: Entry) -> bool:
    """Most messages are one text, and need not be converted."""
    match entry.message.content:
        case [part] if message.content and not vars(message).get("tool_calls"):
            if message.content == getattr(part, "output" if message.type == "tool" else "text", None):
                return True
    return _stored(message).content == entry.message.content


def _is_edit(message: BaseMessage, entry: Entry) -> bool:
    return message.type == "human" and not _is_same(message, entry)


def _stored(message: BaseMessage, *, by_id: bool = False) -> Message:
    try:
        [stored] = formats.read(FORMAT, [message])
    except (InvalidMessage, LimitExceeded):
        if (artifact := getattr(message, "artifact", None)) is None:
            raise
        [stored] = formats.read(FORMAT, [message.model_copy(update={"artifact": not_stored(artifact)})])
    return replace(stored, id=message.id) if by_id else stored


def _as_message(entry: Entry) -> BaseMessage:
    message = messages_from_dict(formats.write(FORMAT, [entry.message])["messages"])[0]
    return message.model_copy(update={"id": _id_of(entry)})


def _possibly_edited(messages: Sequence[BaseMessage], before: StateNote) -> list[int]:
    """The places of the prompts that may have been edited. There are none if the input has added a prompt."""
    places = [place for place, message in enumerate(messages) if message.type == "human"]
    if not places or messages[places[-1]].id != before["last_id"]:
        return []
    checksums = set(before["checksums"])
    return [place for place in places if _checksum(messages[place]) not in checksums]


def _checksum(prompt: BaseMessage) -> int:
    return zlib.crc32(ascii((prompt.id, prompt.content)).encode())


def _row_checksum(entry: Entry | None) -> int:
    return zlib.crc32(ascii(entry.message.content).encode()) + 1 if entry else 0
