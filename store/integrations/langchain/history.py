"""Keeps a LangChain agent's state and the log in step. A message's id tells whether the log has it already.

Where the two differ, either may be the newer: a prompt can be edited and middleware can mask text, while the log can be
redacted. Another checkpointer never hears of the latter, so each run leaves a note in the state of what it saw.
"""

import copy
import json
import zlib
from collections.abc import Sequence
from functools import partial
from itertools import dropwhile, takewhile
from typing import Any, TypedDict

from langchain_core.messages import BaseMessage, RemoveMessage, ToolMessage, messages_from_dict
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from msgspec.structs import replace

from store import Conflict, InvalidMessage, LimitExceeded, Message, NotFound, ToolOutput, Window, formats
from store.integrations.langgraph.log import MessageRow, ThreadLog
from store.integrations.langgraph.messages import FORMAT, as_row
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


class StateHistory:
    """One agent's state in one run. It ``is_apart`` if its checkpointer keeps a copy of the messages of its own."""

    def __init__(self, run: Run, *, is_apart: bool) -> None:
        self.run, self._log, self._is_apart = run, ThreadLog("", run), is_apart
        self.outputs: list[ToolMessage] = []
        """Those of the step under way."""
        self.was_left_early = False
        """Whether a tool has left the graph, so that the outputs of its siblings may never reach the state."""
        self.first_step: int | None = None
        self.is_screened: bool | None = None
        """Whether other middleware may see an output, and mask it, before the model does."""
        self._has_begun = self._is_fresh = self._has_asked = self._has_dropped = self._has_masks = False
        self._outdated: set[str | None] = set()
        """The messages of the state that the log has since changed, or lost."""
        self._as_stored: dict[str | None, Any] = {}
        self._last_sent: tuple[list[Any], list[Any]] = [], []

    def begin(self, messages: Sequence[BaseMessage], note: StateNote | None, missed: set[str]) -> list[BaseMessage]:
        """The updates for the state. What followed an edited prompt leaves it, and saving then makes the branch."""
        self._has_begun, self._is_fresh, updates = True, not note, list[BaseMessage]()
        if not note:
            return updates
        self._read_log(messages)
        for place in reversed(_possibly_edited(messages, note)):
            if (row := self._log.row_of(messages[place].id)) and not _is_same(messages[place], row):
                updates += [RemoveMessage(message.id or "") for message in messages[place + 1 :]]
                messages, note = messages[:place], {**note, "end_id": messages[place - 1].id, "last_id": None}
                break
        for id in self._find_outdated(messages, note) if self._is_apart else ():
            updates.append(row.dump.message() if (row := self._log.row_of(id)) else RemoveMessage(id or ""))
        return updates or self._with_missed(messages, missed)

    def _with_missed(self, messages: Sequence[BaseMessage], missed: set[str]) -> list[BaseMessage]:
        """Updates that give the state what a killed run stored after its last checkpoint, ahead of the new input."""
        ids = {None, *(message.id for message in messages)}
        if not (lost := [row for row in self._log.path if row.id in missed and row.own_id not in ids]):
            return []
        old = {row.dump.id for row in self._log.path if row.position < lost[0].position}
        at = max((place + 1 for place, message in enumerate(messages) if message.id in old), default=0)
        restored = [row.dump.message() for row in lost]
        return [RemoveMessage(REMOVE_ALL_MESSAGES), *messages[:at], *restored, *messages[at:]]

    def _read_log(self, messages: Sequence[BaseMessage]) -> None:
        """For the first time in the run."""
        log, chat = self._log, self.run.chat
        reply_id = next((message.id for message in reversed(messages) if message.type == "ai"), None)
        if self._is_fresh and not reply_id:  # Such input has no history in it, so most of the log need not be read.
            places = [position_of(message.id or "", chat) for message in messages]
            places += [entry.position for entry in chat.entries(last=1)]
            log.start = min((place for place in places if place is not None), default=0)
        log.sync()
        if self._is_apart and not self._is_fresh and reply_id and not log.row_of(reply_id):
            log.switch(reply_id)  # The checkpoint's messages may have been set aside as a branch since.

    def _find_outdated(self, messages: Sequence[BaseMessage], note: StateNote) -> set[str | None]:
        row_of, ids, stamps = self._log.row_of, [message.id for message in messages], note.get("rows", {})
        if (end := note.get("end_id")) in ids:
            old = messages[: ids.index(end) + 1]
        else:  # The last run did not end, so its own messages are those up to the next prompt.
            start = ids.index(note["last_id"]) + 1 if note["last_id"] in ids else 0
            old = [*messages[:start], *takewhile(lambda message: message.type != "human", messages[start:])]
        rewritten = {id for id, stamp in stamps.items() if stamp != _row_checksum(row_of(id))}
        outdated = {
            message.id
            for message in old
            if (row := row_of(message.id))
            and (message.id in rewritten or message.id not in stamps)
            and not _is_same(message, row)
        }
        unsaved = [*takewhile(lambda message: not row_of(message.id), reversed(old))] if self._log.path else []
        missing = [message.id for message in old if not row_of(message.id)]
        is_pruned = any(id not in stamps for id in missing[: len(missing) - len(unsaved)])
        # What was never stored, such as a summary, may repeat what has been removed. It then goes too.
        if outdated or is_pruned or any(stamps[id] for id in rewritten):
            outdated.update(missing)
        self.run.stamps.update(id for id in (*stamps, *outdated) if id and (id in outdated or not row_of(id)))
        return outdated

    def note(self, messages: Sequence[BaseMessage], before: StateNote | None, *, has_ended: bool = False) -> StateNote:
        prompts, before = [message for message in messages if message.type == "human"], before or {}
        note: StateNote = {
            "first_id": before.get("first_id") or (messages[0].id if messages else None),
            "last_id": prompts[-1].id if prompts else None,
            "checksums": list(map(_checksum, prompts)) if self._is_apart else [],
        }
        if self._is_apart and has_ended:
            note["end_id"] = messages[-1].id
            note["rows"] = {id: _row_checksum(row) for id in before.get("rows", ()) if (row := self._log.row_of(id))}
            # A message that the log has changed during the run gets a checksum that fits no row.
            for message in messages:
                row = self._log.row_of(message.id)
                is_outdated = self._is_as_stored(message) and not (row and _is_same(message, row))
                note["rows"][message.id or ""] = -1 if is_outdated else _row_checksum(row)
        elif self._is_apart:
            note["rows"] = before.get("rows", {})
        return note

    def save(self, messages: Sequence[BaseMessage], note: StateNote | None, *, may_branch: bool = False) -> None:
        """Append what is new. A message is stored under its id, and a prompt is known by it if it comes again."""
        with self.run.lock:
            if self._log.version < 0:
                self._read_log(messages)
            if note and self._is_apart and not self._has_begun:  # A run that goes on from a checkpoint does not begin.
                if not self._log.path and messages[-1].type != "human":
                    raise NotFound(
                        f"Conversation {self.run.id!r} was deleted while the run was paused. Begin a new run."
                    )
                self._outdated = self._find_outdated(messages, note)
            self._has_begun = True
            while True:
                self._log.sync()
                try:
                    return self._append(messages, may_branch=may_branch)
                except Conflict:  # Another worker may have written.
                    if self.run.chat.info(totals=False).version == self._log.version:
                        raise

    def _append(self, messages: Sequence[BaseMessage], *, may_branch: bool) -> None:
        log, ids = self._log, [message.id for message in messages]
        start = ids.index(log.path[-1].dump.id) if log.path and log.path[-1].dump.id in ids else 0
        # Outputs that were saved early can stand in another order than the state's.
        while start and messages[start].type == messages[start - 1].type == "tool":
            start -= 1
        new = [
            message
            for message in messages[start:]
            if not (log.row_of(message.id) or message.id in self.run.stamps or message.id in self._as_stored)
            and not log.complete(getattr(message, "tool_call_id", None), partial(_stored, message))
        ]
        at, edited = self._branch_point(messages, new) if may_branch else (log.end, [])
        stored = [replace(_stored(message), id=message.id if log.is_free(message.id) else None) for message in new]
        # A reply that the input brought is billed here. The model's own were billed as they came.
        is_billed = self._has_asked or not self._is_fresh or not all(message.id for message in stored)
        stored[:0] = [replace(_stored(prompt), id=prompt.id if prompt.id in log.on_path else None) for prompt in edited]
        if stored or at != log.end:
            log.append(stored, at, is_billed=is_billed)
        self.run.stamps.update(message.id for message in new if message.id)
        self._as_stored |= {message.id: copy.deepcopy(_said(message)) for message in (*edited, *new)}

    def _branch_point(self, messages: Sequence[BaseMessage], new: list[BaseMessage]) -> tuple[int, list[BaseMessage]]:
        """Where the state leaves the log's path, or else the end of that; and the prompt, if one was edited there."""
        log, by_id = self._log, {message.id: message for message in messages}
        later: list[MessageRow] = []
        for row in reversed(log.path):
            if (last := by_id.get(row.dump.id)) is None:
                later.append(row)
            elif last.type == "human" and not self._is_as_stored(last) and not _is_same(last, row):
                return row.position, [last]
            elif last.type != "system":
                # New input goes after what the host appended, an interrupted reply, or a prompt that is always sent.
                goes_back = later and (not new or (last.type != "human" and any(other.own_id for other in later)))
                return row.position + 1 if goes_back else log.end, []
        return log.end, []

    def _is_as_stored(self, message: BaseMessage) -> bool:
        """If so and its row differs, it is the log that has changed."""
        return message.id in self._outdated or self._as_stored.get(message.id) == _said(message)

    def save_outputs_early(self) -> None:
        """For outputs that may never reach the state. They have no id, and `save` replaces them if they do."""
        with self.run.lock:
            self.was_left_early = True
            while self.outputs:
                output, changes = self.outputs.pop(0), dict[str, Any](id=None)
                if self.is_screened is not False and output.status != "error":
                    changes |= {"content": _WITHHELD, "artifact": None}
                message = partial(_stored, output.model_copy(update=changes))
                if (call := self.run.chat.tool_call(output.tool_call_id)) and call.output_position is None:
                    self.run.add(message())
                elif call:
                    self._log.sync()
                    self._log.complete(output.tool_call_id, message)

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
        if self._is_logged(state, note) and list(sent) == list(state) and not self._has_masks:
            return None
        if len(sent) == len(state) and all(new.id in (None, old.id) for new, old in zip(sent, state, strict=True)):
            sent = [new.model_copy(update={"id": old.id}) for new, old in zip(sent, state, strict=True)]
        stored, view = {entry.id: entry.message for entry in self.run.chat.entries()}, []
        for message in sent:
            row = self._log.row_of(message.id)
            if self._is_as_stored(message) or (row and _is_same(message, row)):
                view += [stored[row.id]] if row and row.id in stored else []
                continue
            view.append(masked := _stored(message))
            # The mask is kept with the row, since middleware is never shown the turns that the state lacks.
            if row and row.id in stored and _as_last_sent(stored[row.id]).content != masked.content:
                self.run.chat.state.put(*_HAS_MASKS, True)
                self.run.chat.annotate(row.id, {_AS_SENT: formats.write("anda", [masked])["messages"]})
        # The state lacks what was said without its checkpointer, and with none, all earlier turns.
        ids = {*self._as_stored, *(message.id for message in state), *(row.own_id for row in self._since(note))}
        had = [stored.pop(row.id) for row in self._log.path if row.dump.id and row.dump.id in ids and row.id in stored]
        calls = {call.call_id for message in had for call in message.tool_calls()}
        earlier = [
            _as_last_sent(message)
            for message in stored.values()
            if not any(isinstance(part, ToolOutput) and part.call_id in calls for part in message.content)
        ]
        system = len([*takewhile(lambda message: message.role == "system", view)])
        return [*view[:system], *earlier, *view[system:]]

    def _is_logged(self, state: Sequence[BaseMessage], note: StateNote | None) -> bool:
        """Whether the state still has all that it ever had, and each message as it was stored."""
        ids, is_same = {None, *(message.id for message in state)}, True
        if not self._has_asked:
            had = self._since(note) if note and note.get("first_id") not in self._as_stored else []
            has_all = had and len(had) == len(self._log.path) and not self._log.start
            self._has_asked, self._has_dropped = True, any(row.own_id not in ids for row in had)
            self._has_masks = not has_all and self.run.chat.state.get(*_HAS_MASKS, False)
        for message in (message for message in state if self._as_stored.get(message.id) != _said(message)):
            if message.id in self._outdated or ((row := self._log.row_of(message.id)) and _is_same(message, row)):
                self._as_stored[message.id] = copy.deepcopy(_said(message))
            else:
                is_same = False
        return is_same and not self._has_dropped and ids >= self._as_stored.keys()

    def _since(self, note: StateNote | None) -> list[MessageRow]:
        """The rows from the first that the state ever had."""
        return [*dropwhile(lambda row: row.dump.id != note.get("first_id"), self._log.path)] if note else []


def _as_last_sent(message: Message) -> Message:
    sent = (message.metadata or {}).get(_AS_SENT)
    return formats.read("anda", sent)[0] if sent else message


def _said(message: BaseMessage | MessageRow) -> Any:
    fields = message.dump.fields if isinstance(message, MessageRow) else vars(message)
    return fields["content"], fields.get("tool_calls") or None


def _is_same(message: BaseMessage, row: MessageRow) -> bool:
    """Few messages need to be converted to tell."""
    return bool(_said(message) == _said(row) or _stored(message).content == as_row(row.dump).content)


def _stored(message: BaseMessage) -> Message:
    try:
        return formats.read(FORMAT, [message])[0]
    except (InvalidMessage, LimitExceeded):
        if (artifact := getattr(message, "artifact", None)) is None:
            raise
        return formats.read(FORMAT, [message.model_copy(update={"artifact": not_stored(artifact)})])[0]


def _possibly_edited(messages: Sequence[BaseMessage], before: StateNote) -> list[int]:
    """The places of the prompts that may have been edited. There are none if the input has added a prompt."""
    places = [place for place, message in enumerate(messages) if message.type == "human"]
    if not places or messages[places[-1]].id != before["last_id"]:
        return []
    checksums = set(before["checksums"])
    return [place for place in places if _checksum(messages[place]) not in checksums]


def _checksum(prompt: BaseMessage) -> int:
    return zlib.crc32(ascii((prompt.id, prompt.content)).encode())


def _row_checksum(row: MessageRow | None) -> int:
    return zlib.crc32(json.dumps(_said(row), sort_keys=True).encode()) + 1 if row else 0
