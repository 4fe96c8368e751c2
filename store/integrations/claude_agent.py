"""The Claude Agent SDK's session store."""

import asyncio
import threading
from collections.abc import Iterator
from typing import Any, cast
from urllib.parse import quote
from weakref import WeakValueDictionary

from msgspec import UNSET, UnsetType

from store import AsyncStore, Conversation, ConversationInfo, InvalidArgument, Store
from store.integrations._binding import awaited, needs_extra
from store.integrations._claude_agent_lines import MARK, digest
from store.integrations._claude_agent_log import SessionLog

with needs_extra("claude-agent"):
    from claude_agent_sdk import (
        SessionKey,
        SessionListSubkeysKey,
        SessionStore,
        SessionStoreEntry,
        SessionStoreListEntry,
        SessionSummaryEntry,
    )

__all__ = ["StoreSessionStore"]

_LONGEST_NAME = 256
_PAGE = 1_000


class StoreSessionStore(SessionStore):
    """Give it as ``ClaudeAgentOptions(session_store=...)``. A session is a conversation, and a sub-agent its child."""

    def __init__(self, db: Store | AsyncStore, *, owner: str | UnsetType = UNSET) -> None:
        self._db, self._owner = awaited(db), owner
        self._db.conversation("any", owner=owner)  # The SDK only logs a failed append, so a wrong owner must fail now.
        self._queues: WeakValueDictionary[tuple[int, str], asyncio.Lock] = WeakValueDictionary()

    @staticmethod
    def conversation_id(key: SessionKey | SessionListSubkeysKey) -> str:
        """The id of the conversation that holds the session."""
        parts = key.get("project_key"), key.get("session_id")
        if not all(isinstance(part, str) and part for part in parts):
            raise InvalidArgument("A session's key needs a project_key and a session_id, both text.")
        return _name("/".join(quote(str(part), safe="", errors="surrogatepass") for part in parts))

    async def append(self, key: SessionKey, entries: list[SessionStoreEntry]) -> None:
        if not all(isinstance(entry, dict) for entry in entries):
            raise InvalidArgument("Each entry must be a JSON object, so nothing was appended.")
        if not entries:
            return
        # Worker threads could overtake one another, and the SDK wants batches in the order of the calls.
        async with self._queues.setdefault((threading.get_ident(), self.conversation_id(key)), asyncio.Lock()):
            await self._db.run(lambda db: self._append(db, key, entries))

    async def load(self, key: SessionKey) -> list[SessionStoreEntry] | None:
        def load(db: Store) -> Any:
            chat = self._find(db, key)
            return chat and SessionLog(chat, key).entries()

        return cast("list[SessionStoreEntry] | None", await self._db.run(load, writes=False))

    async def list_sessions(self, project_key: str) -> list[SessionStoreListEntry]:
        sessions = await self._db.run(lambda db: self._sessions(db, project_key), writes=False)
        return [{"session_id": _notes(info)["session_id"], "mtime": _mtime(info)} for info in sessions]

    async def list_session_summaries(self, project_key: str) -> list[SessionSummaryEntry]:
        def summaries(db: Store) -> Iterator[SessionSummaryEntry]:
            for info in self._sessions(db, project_key):
                key: SessionKey = {"project_key": project_key, "session_id": _notes(info)["session_id"]}
                data = SessionLog(db.conversation(info.id, owner=self._owner), key).summary()
                yield {"session_id": key["session_id"], "mtime": _mtime(info), "data": data}

        return await self._db.run(lambda db: list(summaries(db)), writes=False)

    async def delete(self, key: SessionKey) -> None:
        def delete(db: Store) -> None:
            if chat := self._find(db, key):
                chat.delete()

        await self._db.run(delete)

    async def list_subkeys(self, key: SessionListSubkeysKey) -> list[str]:
        children = await self._db.conversation(self.conversation_id(key), owner=self._owner).children()
        return [notes["subpath"] for notes in map(_notes, children) if "subpath" in notes]

    def _append(self, db: Store, key: SessionKey, entries: list[SessionStoreEntry]) -> None:
        session = db.conversation(self.conversation_id(key), owner=self._owner)
        subpath = _subpath(key)
        chat = session if subpath is None else session.child(_name(subpath))
        SessionLog(chat, key).append(entries)
        notes: dict[str, Any] = dict(key)
        for entry in cast("list[dict[str, Any]]", entries):
            if entry.get("type") == "agent_metadata" and isinstance(entry.get("toolUseId"), str):
                notes["call_id"] = entry["toolUseId"]
        info = chat.info()
        if not notes.items() <= _notes(info).items():
            chat.update(metadata={**(info.metadata or {}), MARK: _notes(info) | notes})
        _link_children(session)

    def _find(self, db: Store, key: SessionKey) -> Conversation | None:
        """Asking for a child by its name would make it, so it is looked for among those that exist."""
        session = db.conversation(self.conversation_id(key), owner=self._owner)
        if (subpath := _subpath(key)) is None:
            return session
        ids = (info.id for info in session.children() if info.child_name == _name(subpath))
        return next((db.conversation(id, owner=self._owner) for id in ids), None)

    def _sessions(self, db: Store, project_key: str) -> list[ConversationInfo]:
        found: dict[str, ConversationInfo] = {}

        def read(after: ConversationInfo | None) -> list[ConversationInfo]:
            page = db.conversations(owner=self._owner, limit=_PAGE, after=after)
            ours = (info for info in page if _notes(info).get("project_key") == project_key)
            # A conversation's fork has its metadata too, and is not that session.
            found.update({info.id: info for info in ours if info.id == self.conversation_id(_notes(info))})
            return page

        if len(page := read(None)) == _PAGE:
            while len(page) == _PAGE:
                page = read(page[-1])
            read(None)  # A session that was written to meanwhile has moved to the first page.
        return list(found.values())


def _link_children(session: Conversation) -> None:
    """The call and the sub-agent that it started are mirrored apart, so either can come first."""
    for info in session.children():
        call_id = None if info.parent_call else _notes(info).get("call_id")
        if call_id and info.child_name and (exchange := session.tool_call(call_id)):
            session.child(info.child_name, call=exchange.ref)


def _subpath(key: SessionKey) -> str | None:
    subpath = key.get("subpath")
    if subpath is not None and not (isinstance(subpath, str) and subpath):
        raise InvalidArgument("subpath must be text, and not empty. Leave it out for the main transcript.")
    return subpath


def _name(text: str) -> str:
    return text if len(text) <= _LONGEST_NAME else f"{text[:100]}~{digest(text)}~{text[-100:]}"


def _notes(info: ConversationInfo) -> Any:
    notes = (info.metadata or {}).get(MARK)
    return notes if isinstance(notes, dict) else {}


def _mtime(info: ConversationInfo) -> int:
    return round(info.updated_at.timestamp() * 1000) if info.updated_at else 0
