"""Writing one session's events to its conversation, with what the plugin has learned about them."""

import asyncio
import json
import weakref
from contextlib import AsyncExitStack, suppress
from typing import Any, NamedTuple

from google.adk.errors import StaleSessionError
from google.adk.events import Event
from google.adk.sessions import Session
from google.genai import types

from store import AsyncConversation, AsyncReply, Conflict, Message, Window
from store.integrations.adk import _history
from store.integrations.adk._events import as_json, content_of, is_event, message_of, waiting_calls


class Revision(NamedTuple):
    """What a `Session` object was read at. It is kept in the field that ADK has for this, and so survives copying."""

    version: int
    newest: str | None
    """The id of the newest event."""

    @classmethod
    def of(cls, session: Session) -> "Revision | None":
        with suppress(TypeError, ValueError):  # It has no marker, or that of another service.
            return cls(*json.loads(session._storage_update_marker))
        return None

    def put_on(self, session: Session) -> None:
        session._storage_update_marker = json.dumps(self)


class Request(NamedTuple):
    """What an agent last sent. Only a window of the session's own rows can be recorded."""

    model: str | None = None
    window: Window | None = None


class Journal:
    """It serves one `Session` object, and so one run."""

    def __init__(self, chat: AsyncConversation) -> None:
        self.chat = chat
        self.requests: dict[str, Request] = {}
        """By the agent's name, until its reply is stored."""
        self.failures: dict[str, str] = {}
        """What tools have raised, by the id of the call, until its output is stored."""
        self.pinned: list[types.Content] = []
        """Those of `contents` that were pinned when they were read."""
        self._contents: list[types.Content] = []
        self._unread = 0
        self._lock = asyncio.Lock()
        self._draft: AsyncReply | None = None
        self._drafting = AsyncExitStack()

    async def contents(self) -> list[types.Content]:
        """What the events on the current path say. Each row is read once."""
        async with self._lock:
            if entries := await self.chat.entries(start=self._unread):
                said = [entry.message for entry in entries if is_event(entry.message) and entry.message.content]
                self._contents += await asyncio.to_thread(list, map(content_of, said))
                self.pinned += [content_of(message) for message in said if message.pinned]
                self._unread = entries[-1].position + 1
            return self._contents

    async def append(self, session: Session, events: list[Event], state: dict[str, Any] | None = None) -> None:
        """Store the events and the conversation's ``state``, all or nothing."""
        asked = [self.requests.get(event.author, Request()) for event in events]
        messages = [message_of(event, request.model) for event, request in zip(events, asked, strict=True)]
        replies = [at for at, message in enumerate(messages) if message.role == "assistant"]
        options: dict[str, Any] = {"state": state, "window": asked[replies[0]].window if replies else None}
        async with self._lock:
            if self._draft:
                self._draft.discard()
                await self._end_draft()
            revision = Revision.of(session) or await self._revision_by_time(session)
            if invocation := events[0].actions.rewind_before_invocation_id:
                at, messages[0] = await _history.as_a_branch(self.chat, messages[0], invocation)
                options |= {} if at is None else {"at": at, "keep": True}
                self.pinned, self._contents, self._unread = [], [], 0
            version = await self._append_at(revision, messages, options)
            Revision(version, events[-1].id).put_on(session)
        for at in replies:
            self.requests.pop(events[at].author, None)
        for event in events:
            await self._mark_calls(event)

    async def _append_at(self, revision: Revision, messages: list[Message], options: dict[str, Any]) -> int:
        """A mark or a pin raises the version too, but only another event makes a session stale."""
        version = revision.version
        while True:
            try:
                return (await self.chat.append(messages, expect=version, **options)).version
            except Conflict:
                refused, version = version, (await self.chat.info()).version
                newest = await _history.newest(self.chat)
                if (newest.id if newest else None) != revision.newest:
                    raise self._stale() from None
                # The host may have removed a message that the window held. The reply is stored all the same.
                if version == refused and options.pop("window", None) is None:
                    raise

    async def _revision_by_time(self, session: Session) -> Revision:
        """For a session that was built by hand, or has been through JSON."""
        version, newest = (await self.chat.info()).version, await _history.newest(self.chat)
        if newest and _history.time_of(newest) > session.last_update_time:
            raise self._stale()
        return Revision(version, newest.id if newest else None)

    def _stale(self) -> StaleSessionError:
        return StaleSessionError(
            f"Session {self.chat.id!r} has changed since it was read, so nothing was appended. Get it again."
        )

    async def _mark_calls(self, event: Event) -> None:
        for call_id in waiting_calls(event):
            if (found := await self.chat.tool_call(call_id)) and found.status == "pending":
                await self.chat.mark(found.ref, "waiting")
        for result in event.get_function_responses():
            # An "error" key needs no mark, since the format reads it. MCP's tools have a flag of their own.
            has_failed = self.failures.pop(result.id, None) or (result.response or {}).get("isError") is True
            if has_failed and result.id and (found := await self.chat.tool_call(result.id)) and found.status == "ok":
                await self.chat.mark(found.ref, "error")

    async def add_to_draft(self, partial: Event) -> None:
        """The draft is discarded when the whole event comes, since that repeats it."""
        request = self.requests.get(partial.author, Request())
        async with self._lock:
            if self._draft is None:
                self._draft = await self._drafting.enter_async_context(
                    self.chat.replying("gemini", window=request.window)
                )
            candidate = {"content": as_json(partial.content)}
            await self._draft.add({"candidates": [candidate], "modelVersion": partial.model_version or request.model})

    async def keep_draft(self) -> None:
        """Append what has come of a stream that broke off."""
        async with self._lock:
            await self._end_draft()

    async def _end_draft(self) -> None:
        self._draft = None
        with suppress(Conflict):  # Someone else has ended it.
            await self._drafting.aclose()


class Journals:
    """Each is kept for as long as its `Session` object lives. Those cannot be hashed."""

    def __init__(self) -> None:
        self._by_identity: dict[int, Journal] = {}

    def get(self, session: Session) -> Journal | None:
        return self._by_identity.get(id(session))

    def open(self, session: Session, chat: AsyncConversation) -> Journal:
        if id(session) not in self._by_identity:
            self._by_identity[id(session)] = Journal(chat)
            weakref.finalize(session, self._by_identity.pop, id(session))
        return self._by_identity[id(session)]
