"""A session store for the Claude Agent SDK, which mirrors Claude Code's own log.

A batch of entries is first put in state whole, under the next number that is free. That one write makes it durable, and
puts the batches of all processes in one order. It is then indexed: one append stores its messages as rows, and takes
their content out of the batch. If a writer dies in between, the next one indexes the batch.
"""

import asyncio
import hashlib
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any, NotRequired, TypedDict
from urllib.parse import quote, unquote
from weakref import WeakValueDictionary

from msgspec import UNSET
from msgspec.structs import replace

from store import (
    AsyncStore,
    Conflict,
    Conversation,
    ConversationInfo,
    InvalidArgument,
    InvalidMessage,
    LimitExceeded,
    Message,
    NotFound,
    Part,
    Reasoning,
    Store,
    Text,
    Usage,
    formats,
)
from store.integrations.run import LONGEST_NAME, FixedOwner, Run, as_async, conversations_of, entry_of, needs_extra

with needs_extra("claude-agent"):
    from claude_agent_sdk import (
        SessionKey,
        SessionListSubkeysKey,
        SessionStore,
        SessionStoreEntry,
        SessionStoreListEntry,
        SessionSummaryEntry,
        fold_session_summary,
    )

__all__ = ["StoreSessionStore"]

_NAMESPACE = "claude_agent"
"""The key of our notes in metadata, and the namespace of our state."""
Json = dict[str, Any]
_JsonPath = list[str | int]
_AS_LETTERS = str.maketrans("0123456789abcdef", "abcdefghijklmnop")
"""How stored keys spell a number."""
_SHORTEST_SHARED_TEXT = 100
_BATCHES, _UUIDS = f"{_NAMESPACE}/batches", f"{_NAMESPACE}/uuids"
_MOST_RUNS = 1_000
_RESULT = "toolUseResult"
"""What a line repeats of a tool's output. It is kept in the message's metadata, so that it goes with the message."""


class StoreSessionStore(SessionStore):
    """Give it as ``ClaudeAgentOptions(session_store=...)``. A session is a conversation, and a sub-agent its child."""

    def __init__(self, db: Store | AsyncStore, *, owner: FixedOwner = UNSET) -> None:
        self._db, self._owner = as_async(db, owner), owner
        self._runs: OrderedDict[str, Run] = OrderedDict()
        """The SDK never says that a run has ended, so each lasts until its session is loaded again."""
        self._queues: WeakValueDictionary[tuple[int, str], asyncio.Lock] = WeakValueDictionary()

    @staticmethod
    def conversation_id(key: SessionKey | SessionListSubkeysKey) -> str:
        """The id of the conversation that holds the session."""
        parts = key.get("project_key"), key.get("session_id")
        if not all(isinstance(part, str) and part for part in parts):
            raise InvalidArgument("A session's key needs a project_key and a session_id, both text.")
        return _shortened("/".join(quote(str(part), safe="", errors="surrogatepass") for part in parts))

    async def append(self, key: SessionKey, entries: list[SessionStoreEntry]) -> None:
        if not all(isinstance(entry, dict) for entry in entries):
            raise InvalidArgument("Each entry must be a JSON object, so nothing was appended.")
        if not entries:
            return
        # Worker threads could overtake one another, and the SDK wants batches in the order of the calls.
        async with self._queues.setdefault((threading.get_ident(), self.conversation_id(key)), asyncio.Lock()):
            await self._db.run(lambda db: self._append(db, key, entries))

    async def load(self, key: SessionKey) -> list[SessionStoreEntry] | None:
        def load(db: Store) -> list[Any] | None:
            return _SessionLog(_chat_of(key, self._run(key, is_new=_subpath(key) is None).chat), key).entries()

        with suppress(NotFound):
            return await self._db.run(load, writes=False)
        return None

    async def list_sessions(self, project_key: str) -> list[SessionStoreListEntry]:
        sessions = await self._db.run(lambda db: self._sessions(db, project_key), writes=False)
        return [{"session_id": id, "mtime": _mtime(info)} for id, info in sessions.items()]

    async def list_session_summaries(self, project_key: str) -> list[SessionSummaryEntry]:
        def summaries(db: Store) -> Iterator[SessionSummaryEntry]:
            for id, info in self._sessions(db, project_key).items():
                key: SessionKey = {"project_key": project_key, "session_id": id}
                data = _SessionLog(db.conversation(info.id, owner=self._owner), key).summary()
                yield {"session_id": key["session_id"], "mtime": _mtime(info), "data": data}

        return await self._db.run(lambda db: list(summaries(db)), writes=False)

    async def delete(self, key: SessionKey) -> None:
        with suppress(NotFound):
            await self._db.run(lambda db: _chat_of(key, self._run(key, is_new=True).chat).delete())

    async def list_subkeys(self, key: SessionListSubkeysKey) -> list[str]:
        def subkeys(db: Store) -> list[str]:
            children = db.conversation(self.conversation_id(key), owner=self._owner).children(totals=False)
            return [_notes(info).get("subpath", info.child_name) for info in children if self._is_session(db, info)]

        return await self._db.run(subkeys, writes=False)

    def _run(self, key: SessionKey, *, is_new: bool = False) -> Run:
        id = self.conversation_id(key)
        run = self._runs.pop(id, None)
        run = self._runs[id] = Run(self._db, id, "anthropic", owner=self._owner) if is_new or not run else run
        if len(self._runs) > _MOST_RUNS:
            self._runs.popitem(last=False)
        return run

    def _append(self, db: Store, key: SessionKey, entries: list[Any]) -> None:
        # A title or a tag comes from the host, and holds nothing that the model has seen.
        is_hosts = all(entry.get("type") in ("custom-title", "tag") for entry in entries)
        session = db.conversation(self.conversation_id(key), owner=self._owner) if is_hosts else self._run(key).chat
        chat = _chat_of(key, session, create=True)
        _SessionLog(chat, key).append(entries)
        notes: dict[str, Any] = {name: value for name, value in key.items() if name != "project_key"}
        for entry in entries:
            if entry.get("type") == "agent_metadata" and isinstance(entry.get("toolUseId"), str):
                notes["call_id"] = entry["toolUseId"]
        info = chat.info(totals=False)
        if not notes.items() <= _notes(info).items():
            chat.update(metadata={**(info.metadata or {}), _NAMESPACE: _notes(info) | notes})
        _link_children(session, session.children(totals=False) if chat is session else [chat.info(totals=False)])

    def _is_session(self, db: Store, info: ConversationInfo) -> bool:
        """The host may have replaced the metadata."""
        return bool(_notes(info) or db.conversation(info.id, owner=self._owner).state.get(_NAMESPACE, "head"))

    def _sessions(self, db: Store, project_key: str) -> dict[str, ConversationInfo]:
        """By their ids. The id of a session's conversation ends with that, unless it is very long."""
        return {
            id: info
            for info in (conversations_of(db, self._owner) if project_key else ())
            for id in filter(None, {unquote(info.id.rpartition("/")[2]), _notes(info).get("session_id")})
            if self.conversation_id({"project_key": project_key, "session_id": id}) == info.id
            and self._is_session(db, info)
        }


class _StoredLine(TypedDict):
    """An entry as it is kept in state."""

    entry: Json
    row: NotRequired[str]
    """The id of the message that has the entry's content. Without it, the entry is whole."""
    parts: NotRequired[list[int]]
    """Where that content starts and stops among the message's parts, since a reply is spread over lines."""
    was_text: NotRequired[bool]
    copies: NotRequired[list[list[_JsonPath]]]
    """The places where the entry repeats a long text of its content, each with the place that has the text."""


class _EntryBatch(TypedDict):
    lines: list[_StoredLine]
    is_indexed: bool


class _SessionHead(TypedDict):
    """How many batches are indexed. A slow writer can put back an older count, so a reader goes on past it."""

    batches: int
    summary: Json
    """The SDK's own fold of that many batches, less the first prompt, which must go if its message does."""
    prompted_in: NotRequired[int]
    """The batch that has the first prompt."""


class _SessionLog:
    """The transcript of a session or of one of its sub-agents, in one conversation."""

    def __init__(self, chat: Conversation, key: SessionKey) -> None:
        self._chat, self._key = chat, key

    def append(self, entries: Sequence[Any]) -> None:
        while True:
            number = self._index_all()
            if not (new := self._unseen(entries)):
                return
            batch: _EntryBatch = {"lines": [{"entry": entry} for entry in new], "is_indexed": False}
            if self._chat.state.put(_BATCHES, _batch_key(number), batch, if_absent=True):
                self._index_all()
                return

    def entries(self) -> list[Json] | None:
        if not (batches := self._batches_from(0)):
            return None
        # A batch is never indexed before its rows are there, so they are read second.
        rows = {message.id: message for message in self._chat.messages()}
        return [entry for batch in batches for entry in _entries(batch, rows)]

    def summary(self) -> Json:
        head = self._head()
        for batch in self._batches_from(head["batches"]):
            head = self._head_after(head, batch)
        if "prompted_in" not in head:
            return head["summary"]
        first = self._folded({}, self._chat.state.get(_BATCHES, _batch_key(head["prompted_in"])))
        return head["summary"] | {key: value for key, value in first.items() if key == "first_prompt"}

    def _head(self) -> _SessionHead:
        head: _SessionHead = self._chat.state.get(_NAMESPACE, "head", {"batches": 0, "summary": {}})
        return head

    def _batches_from(self, number: int) -> list[_EntryBatch]:
        return [batch for _, batch in self._chat.state.list(_BATCHES, after=_batch_key(number - 1) if number else None)]

    def _head_after(self, head: _SessionHead, batch: _EntryBatch) -> _SessionHead:
        after: _SessionHead = {**head, "batches": head["batches"] + 1}
        if self._key.get("subpath") is None:
            after["summary"] = self._folded(head["summary"], batch)
            if "first_prompt" not in head["summary"] and after["summary"].pop("first_prompt", None):
                after["prompted_in"] = head["batches"]
        return after

    def _folded(self, summary: Json, batch: _EntryBatch) -> Json:
        rows = {line["row"]: self._row(line["row"]) for line in batch["lines"] if "row" in line}
        previous: Any = {"session_id": self._key["session_id"], "mtime": 0, "data": summary}
        entries: Any = _entries(batch, rows)
        return fold_session_summary(previous, self._key, entries)["data"]

    def _unseen(self, entries: Sequence[Json]) -> list[Json]:
        """The SDK sends a batch again after a failure, and a resumed session repeats lines."""
        new, seen = [], set()
        for entry in entries:
            name = _uuid_name(entry)
            if name is None or not (name in seen or self._chat.state.get(_UUIDS, name)):
                new.append(entry)
                seen.add(name)
        return new

    def _index_all(self) -> int:
        """Returns how many batches there are."""
        head = self._head()
        while True:
            version = self._chat.info(totals=False).version
            batch = self._chat.state.get(_BATCHES, _batch_key(head["batches"]))
            if batch is None:
                return head["batches"]
            after = self._head_after(head, batch)
            try:
                if not batch["is_indexed"]:
                    self._index(_batch_key(head["batches"]), batch, after, version)
            except Conflict:
                if self._chat.info(totals=False).version == version:
                    raise
            else:
                head = after

    def _index(self, name: str, batch: _EntryBatch, head: _SessionHead, version: int) -> None:
        uuids = dict.fromkeys(filter(None, (_uuid_name(line["entry"]) for line in batch["lines"])), True)

        def write(messages: list[Message], lines: list[_StoredLine], *, expect: int | None = None) -> None:
            state = {_BATCHES: {name: {"lines": lines, "is_indexed": True}}, _UUIDS: uuids, _NAMESPACE: {"head": head}}
            self._chat.append(messages, expect=expect, state=state)  # type: ignore[arg-type]

        lines, rows, stored = self._split(name, batch)
        try:
            for id, before in stored.items():
                if (row := rows.pop(id)) != before:
                    self._extend(id, before, row, version)
                    version += 1
            write(list(rows.values()), lines, expect=version)
        except (InvalidMessage, LimitExceeded):
            # These entries stay whole. Otherwise one that makes no row would stop the session for good.
            write([], batch["lines"])

    def _split(self, name: str, batch: _EntryBatch) -> tuple[list[_StoredLine], dict[str, Message], dict[str, Message]]:
        """The lines without their content, the rows that have it, and those of the rows that are stored already."""
        lines: list[_StoredLine] = []
        rows: dict[str, Message] = {}
        stored: dict[str, Message] = {}
        for index, line in enumerate(batch["lines"]):
            place = f"{name}.{index}"
            message = _message_in(line["entry"], place)
            if message is None or (id := message.id) is None:
                lines.append(line)
                continue
            start = 0
            if message.role == "assistant":
                if id not in rows and (before := self._row(id)):
                    rows[id] = stored[id] = before
                rows[id], start = _joined(rows.get(id), message, place)
            lines.append(line := _without_content(line["entry"], message, start))
            if message.role != "assistant":
                has_result = "row" in line and _RESULT in line["entry"]
                rows[id] = replace(message, metadata={_RESULT: line["entry"].pop(_RESULT)}) if has_result else message
        return lines, rows, stored

    def _extend(self, id: str, before: Message, row: Message, version: int) -> None:
        """An earlier batch had the first lines of this reply. A later line can report more tokens than they did."""
        if row.usage != before.usage and row.model:
            with suppress(NotFound):
                self._chat.spend(row.model, row.usage, of=id)
        self._chat.replace(id, row, expect=version)

    def _row(self, id: str) -> Message | None:
        return entry.message if (entry := entry_of(id, self._chat)) else None


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()[:32].translate(_AS_LETTERS)


def _message_in(entry: Json, place: str) -> Message | None:
    """The lines of one reply give messages with one id. Any other line is named by its ``place`` in the log."""
    if entry.get("type") not in ("user", "assistant", "attachment"):
        return None
    try:
        [message] = formats.read("claude-code", [entry])
    except (InvalidMessage, ValueError):  # It is malformed, or holds no message.
        return None
    reply_id = entry["message"].get("id") if entry["type"] == "assistant" else None
    message = replace(message, id=_digest(reply_id if reply_id and isinstance(reply_id, str) else place))
    # The session that this one was forked from has paid for it.
    return replace(message, usage=Usage()) if message.usage and "forkedFrom" in entry else message


def _without_content(entry: Json, message: Message, start: int) -> _StoredLine:
    """``message`` was read from ``entry``, and its parts are stored from ``start`` on."""
    holder, key = _place_of_content(entry)
    content = entry[holder].get(key)
    if not message.id or _content(message, as_text=isinstance(content, str)) != content:
        return {"entry": entry}
    texts = {text: path for path, text in _long_texts(content, [])}
    rest = _replaced(entry, [holder, key], None)
    copies = [[path, texts[text]] for path, text in _long_texts(rest, []) if text in texts]
    for path, _ in copies:
        rest = _replaced(rest, path, "")
    line: _StoredLine = {"entry": rest, "row": message.id, "parts": [start, start + len(message.content)]}
    if isinstance(content, str):
        line["was_text"] = True
    if copies:
        line["copies"] = copies
    return line


def _with_content(line: _StoredLine, row: Message) -> Json:
    start, stop = line["parts"]
    parts = list(map(_sendable, row.content[start:stop]))
    content = _content(replace(row, content=parts), as_text=line.get("was_text", False))
    entry: Json = _replaced(line["entry"], list(_place_of_content(line["entry"])), content)
    entry |= {key: value for key, value in (row.metadata or {}).items() if key == _RESULT}
    for path, source in line.get("copies", ()):
        with suppress(LookupError, TypeError):  # A redaction can put a line of text in the place of a file.
            entry = _replaced(entry, path, reduce(getitem, source, content))
    return entry


def _sendable(part: Part) -> Part:
    """Anthropic refuses thinking whose signature a redaction has taken. Its line stays, as the next one's parent."""
    return Text("[Thinking removed.]") if type(part) is Reasoning and (part.extra or {}).get("$unsigned") else part


def _place_of_content(entry: Json) -> tuple[str, str]:
    return ("attachment", "prompt") if entry["type"] == "attachment" else ("message", "content")


def _content(message: Message, *, as_text: bool) -> Any:
    bare = Message(message.role, message.content, origin="anthropic")
    content = formats.write("anthropic", [bare])["messages"][0]["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) and not as_text else content


def _long_texts(value: Any, path: _JsonPath) -> Iterator[tuple[_JsonPath, str]]:
    if isinstance(value, str) and len(value) >= _SHORTEST_SHARED_TEXT:
        yield path, value
    elif isinstance(value, dict | list):
        for step, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _long_texts(item, [*path, step])


def _replaced(value: Any, path: _JsonPath, new: Any) -> Any:
    """A copy of ``value`` that has ``new`` at ``path``."""
    if not path:
        return new
    changed = value.copy()
    changed[path[0]] = _replaced(value[path[0]], path[1:], new)
    return changed


def _joined(row: Message | None, line: Message, place: str) -> tuple[Message, int]:
    """The reply with one more line, and where that line's parts start. Joining a line again changes nothing."""
    if row is None:
        return replace(line, metadata={_NAMESPACE: {place: 0}}), 0
    metadata = row.metadata or {}
    starts = metadata.get(_NAMESPACE, {})
    if place in starts:
        return row, starts[place]
    joined = replace(
        row,
        content=[*row.content, *line.content],
        usage=line.usage or row.usage,
        stop_reason=line.stop_reason or row.stop_reason,
        metadata={**metadata, _NAMESPACE: {**starts, place: len(row.content)}},
        extra=None,
    )
    return joined, len(row.content)


def _entries(batch: _EntryBatch, rows: dict[Any, Any]) -> list[Json]:
    """A line whose message has been pruned or truncated goes with it."""
    lines = (line for line in batch["lines"] if "row" not in line or rows.get(line["row"]))
    return [_with_content(line, rows[line["row"]]) if "row" in line else line["entry"] for line in lines]


def _batch_key(number: int) -> str:
    return f"{number:08x}".translate(_AS_LETTERS)


def _uuid_name(entry: Json) -> str | None:
    return _digest(uuid) if isinstance(uuid := entry.get("uuid"), str) and uuid else None


def _link_children(session: Conversation, children: list[ConversationInfo]) -> None:
    """The call and the sub-agent that it started are mirrored apart, so either can come first."""
    for info in children:
        call_id = None if info.parent_call else _notes(info).get("call_id")
        if call_id and info.child_name and (exchange := session.tool_call(call_id)):
            session.child(info.child_name, call=exchange.ref)


def _subpath(key: SessionKey) -> str | None:
    subpath = key.get("subpath")
    if subpath is not None and not (isinstance(subpath, str) and subpath):
        raise InvalidArgument("subpath must be text, and not empty. Leave it out for the main transcript.")
    return subpath


def _chat_of(key: SessionKey, session: Conversation, *, create: bool = False) -> Conversation:
    return session if (subpath := _subpath(key)) is None else session.child(_shortened(subpath), create=create)


def _shortened(text: str) -> str:
    return text if len(text) <= LONGEST_NAME else f"{text[:100]}~{_digest(text)}~{text[-100:]}"


def _notes(info: ConversationInfo) -> Any:
    notes = (info.metadata or {}).get(_NAMESPACE)
    return notes if isinstance(notes, dict) else {}


def _mtime(info: ConversationInfo) -> int:
    return round(info.updated_at.timestamp() * 1000) if info.updated_at else 0
