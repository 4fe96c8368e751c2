"""The session service. A session is a conversation, and its user is the owner."""

import asyncio
import copy
import json
import weakref
from contextlib import AsyncExitStack, suppress
from typing import Any, NamedTuple

from google.adk.errors import StaleSessionError
from google.adk.errors.already_exists_error import AlreadyExistsError
from google.adk.errors.session_not_found_error import SessionNotFoundError
from google.adk.events import Event
from google.adk.platform.time import get_time
from google.adk.platform.uuid import new_uuid
from google.adk.sessions import BaseSessionService, Session
from google.adk.sessions.base_session_service import GetSessionConfig, ListSessionsResponse
from google.genai import types
from msgspec import UNSET, UnsetType

from store import (
    EVERYONE,
    AsyncConversation,
    AsyncReply,
    AsyncStore,
    Conflict,
    InvalidArgument,
    Message,
    NotFound,
    Store,
    Window,
)
from store.integrations.adk.events import (
    RECORD,
    SESSION,
    SharedState,
    StateDelta,
    as_a_branch,
    as_json,
    content_of,
    event_of,
    is_event,
    message_of,
    newest_event,
    newest_first,
    short_name,
    slots,
    time_of,
    waiting_calls,
)
from store.integrations.run import as_async

_PAGE = 500


class SessionRevision(NamedTuple):
    """What a `Session` object was read at. It is kept in the field that ADK has for this, and so survives copying."""

    version: int
    newest: str | None
    """The id of the newest event."""

    @classmethod
    def of(cls, session: Session) -> "SessionRevision | None":
        with suppress(TypeError, ValueError):  # It has no marker, or that of another service.
            return cls(*json.loads(session._storage_update_marker))
        return None

    def put_on(self, session: Session) -> None:
        session._storage_update_marker = json.dumps(self)


class LastRequest(NamedTuple):
    """What an agent last sent. Only a window of the session's own rows can be recorded."""

    model: str | None = None
    window: Window | None = None


class SessionWriter:
    """Stores the events of one `Session` object, and so of one run, with what the plugin has learned about them."""

    def __init__(self, chat: AsyncConversation) -> None:
        self.chat = chat
        self.requests: dict[str, LastRequest] = {}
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
                messages = [entry.message for entry in entries if is_event(entry.message) and entry.message.content]
                self._contents += await asyncio.to_thread(list, map(content_of, messages))
                self.pinned += [content_of(message) for message in messages if message.pinned]
                self._unread = entries[-1].position + 1
            return self._contents

    async def append(self, session: Session, events: list[Event], state: dict[str, Any] | None = None) -> None:
        """Store the events and the conversation's ``state``, all or nothing."""
        asked = [self.requests.get(event.author, LastRequest()) for event in events]
        messages = [message_of(event, request.model) for event, request in zip(events, asked, strict=True)]
        replies = [at for at, message in enumerate(messages) if message.role == "assistant"]
        options: dict[str, Any] = {"state": state, "window": asked[replies[0]].window if replies else None}
        async with self._lock:
            if self._draft:
                self._draft.discard()
                await self._end_draft()
            revision = SessionRevision.of(session) or await self._revision_by_time(session)
            if invocation := events[0].actions.rewind_before_invocation_id:
                at, messages[0] = await as_a_branch(self.chat, messages[0], invocation)
                options |= {} if at is None else {"at": at, "keep": True}
                self.pinned, self._contents, self._unread = [], [], 0
            version = await self._append_at(revision, messages, options)
            SessionRevision(version, events[-1].id).put_on(session)
        for at in replies:
            self.requests.pop(events[at].author, None)
        for event in events:
            await self._mark_calls(event)

    async def _append_at(self, revision: SessionRevision, messages: list[Message], options: dict[str, Any]) -> int:
        """A mark or a pin raises the version too, but only another event makes a session stale."""
        version = revision.version
        while True:
            try:
                return (await self.chat.append(messages, expect=version, **options)).version
            except Conflict:
                refused, version = version, (await self.chat.info()).version
                newest = await newest_event(self.chat)
                if (newest.id if newest else None) != revision.newest:
                    raise self._stale() from None
                # The host may have removed a message that the window held. The reply is stored all the same.
                if version == refused and options.pop("window", None) is None:
                    raise

    async def _revision_by_time(self, session: Session) -> SessionRevision:
        """For a session that was built by hand, or has been through JSON."""
        version, newest = (await self.chat.info()).version, await newest_event(self.chat)
        if newest and time_of(newest) > session.last_update_time:
            raise self._stale()
        return SessionRevision(version, newest.id if newest else None)

    def _stale(self) -> StaleSessionError:
        return StaleSessionError(
            f"Session {self.chat.id!r} has changed since it was read, so nothing was appended. Get it again."
        )

    async def _mark_calls(self, event: Event) -> None:
        for call_id in waiting_calls(event):
            if (exchange := await self.chat.tool_call(call_id)) and exchange.status == "pending":
                await self.chat.mark(exchange.ref, "waiting")
        for result in event.get_function_responses():
            # An "error" key needs no mark, since the format reads it. MCP's tools have a flag of their own.
            has_failed = self.failures.pop(result.id, None) or (result.response or {}).get("isError") is True
            if (
                has_failed
                and result.id
                and (exchange := await self.chat.tool_call(result.id))
                and exchange.status == "ok"
            ):
                await self.chat.mark(exchange.ref, "error")

    async def add_to_draft(self, partial: Event) -> None:
        """The draft is discarded when the whole event comes, since that repeats it."""
        request = self.requests.get(partial.author, LastRequest())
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


class SessionWriters:
    """A writer for each live `Session` object. Those cannot be hashed, so a weak dictionary will not do."""

    def __init__(self) -> None:
        self._by_identity: dict[int, SessionWriter] = {}

    def get(self, session: Session) -> SessionWriter | None:
        return self._by_identity.get(id(session))

    def open(self, session: Session, chat: AsyncConversation) -> SessionWriter:
        if id(session) not in self._by_identity:
            self._by_identity[id(session)] = SessionWriter(chat)
            weakref.finalize(session, self._by_identity.pop, id(session))
        return self._by_identity[id(session)]


class StoreSessionService(BaseSessionService):  # type: ignore[misc]
    """Pass it as ``Runner(session_service=...)``. ``db`` is a `Store` or an `AsyncStore`, and stays yours to close."""

    def __init__(self, db: Store | AsyncStore) -> None:
        self._db = as_async(db)
        self._writers = SessionWriters()

    @staticmethod
    def conversation_id(*, app_name: str, user_id: str, session_id: str) -> str:
        """The id of a session's conversation: the three names with slashes between, quoted and shortened."""
        return "/".join(short_name(name) for name in (app_name, user_id, session_id.strip()))

    def _chat(self, app: str, user: str, session: str, *, create: bool = False) -> AsyncConversation:
        for what, name in {"app_name": app, "user_id": user, "session_id": session}.items():
            if not isinstance(name, str):
                raise InvalidArgument(f"{what} must be text, not a value of type {type(name).__name__}.")
        id = self.conversation_id(app_name=app, user_id=user, session_id=session)
        return self._db.conversation(id, owner=user, create=create)

    def _writer(self, session: Session) -> SessionWriter:
        return self._writers.get(session) or self._writers.open(
            session, self._chat(session.app_name, session.user_id, session.id)
        )

    async def create_session(
        self, *, app_name: str, user_id: str, state: dict[str, Any] | None = None, session_id: str | None = None
    ) -> Session:
        id, now, delta = (session_id or "").strip() or new_uuid(), get_time(), StateDelta.of(state or {})
        chat, shared = self._chat(app_name, user_id, id, create=True), SharedState(self._db, app_name)
        if not await chat.state.put(SESSION, RECORD, {"id": id, "time": now, "state": delta.session}, if_absent=True):
            raise AlreadyExistsError(f"Session with id {id} already exists.")
        await shared.update(user_id, delta)
        values = delta.session | await shared.with_prefixes(user_id)
        session = Session(app_name=app_name, user_id=user_id, id=id, state=values, last_update_time=now)
        SessionRevision(version=0, newest=None).put_on(session)
        return session

    async def get_session(
        self, *, app_name: str, user_id: str, session_id: str, config: GetSessionConfig | None = None
    ) -> Session | None:
        shared = SharedState(self._db, app_name)
        session = await _read(self._chat(app_name, user_id, session_id), app_name, user_id, config)
        if session:
            session.id = session_id.strip()
            session.state |= await shared.with_prefixes(user_id)
        return session

    async def list_sessions(self, *, app_name: str, user_id: str | UnsetType = UNSET) -> ListSessionsResponse:
        """Only leaving ``user_id`` out means everyone. ``None`` is refused, since that is how a missing id looks."""
        sessions, shared, after = [], SharedState(self._db, app_name), None
        of_user: dict[str, dict[str, Any]] = {}
        while page := await self._db.conversations(
            owner=EVERYONE if user_id is UNSET else user_id, limit=_PAGE, after=after
        ):
            for info in page:
                if info.owner is None or not info.id.startswith(f"{short_name(app_name)}/{short_name(info.owner)}/"):
                    continue
                chat = self._db.conversation(info.id, owner=info.owner, create=False)
                session = await _read(chat, app_name, info.owner, GetSessionConfig(num_recent_events=0))
                # A fork has the record of the session that it was made from.
                if session and self._chat(app_name, info.owner, session.id).id == info.id:
                    if info.owner not in of_user:
                        of_user[info.owner] = await shared.with_prefixes(info.owner)
                    session.state |= copy.deepcopy(of_user[info.owner])
                    sessions.append(session)
            after = page[-1]
        return ListSessionsResponse(
            sessions=sorted(sessions, key=lambda listed: (listed.last_update_time, listed.user_id, listed.id))
        )

    async def delete_session(self, *, app_name: str, user_id: str, session_id: str) -> None:
        await self._chat(app_name, user_id, session_id, create=True).delete()

    async def get_user_state(self, *, app_name: str, user_id: str) -> dict[str, Any]:
        return await SharedState(self._db, app_name).of_user(user_id)

    async def append_event(self, session: Session, event: Event) -> Event:
        await self._append(session, [event])
        return event

    async def append_events(self, session: Session, events: list[Event]) -> list[Event]:
        await self._append(session, events)
        return list(events)

    async def _append(self, session: Session, events: list[Event]) -> None:
        """A cancelled run goes on to append more, so the session in hand must hear of a write that has begun."""
        if whole := [event for event in events if not event.partial]:
            storing = asyncio.ensure_future(self._store(session, whole))
            try:
                await asyncio.shield(storing)
            except asyncio.CancelledError:
                await asyncio.gather(storing, return_exceptions=True)
                raise

    async def _store(self, session: Session, events: list[Event]) -> None:
        delta = StateDelta.of({key: value for event in events for key, value in event.actions.state_delta.items()})
        try:
            await self._writer(session).append(session, events, {SESSION: slots(delta.session)})
        except NotFound:
            raise SessionNotFoundError(f"Session {session.id} not found.") from None
        for event in events:
            await super().append_event(session, event)
        session.last_update_time = events[-1].timestamp
        if delta.user or delta.app:
            await SharedState(self._db, session.app_name).update(session.user_id, delta)


async def _read(chat: AsyncConversation, app: str, user: str, config: GetSessionConfig | None) -> Session | None:
    """The session without its shared state. The version is read first, so that a write meanwhile cannot go unseen."""
    most, since = (config.num_recent_events, config.after_timestamp) if config else (None, None)
    messages: list[Message] = []
    newest = None
    try:
        version = (await chat.info()).version
        async for message in newest_first(chat, None if most is None else most + 1):
            newest = newest or message
            if len(messages) == most:
                break
            if since is None or time_of(message) >= since:
                messages.append(message)
        values = dict(await chat.state.list(SESSION))
    except NotFound:
        return None
    if (record := values.pop(RECORD, None)) is None:
        return None
    session = Session(
        app_name=app,
        user_id=user,
        id=record["id"],
        state=record["state"] | dict(values.values()),
        events=await asyncio.to_thread(lambda: [event_of(message) for message in reversed(messages)]),
        last_update_time=time_of(newest) if newest else record["time"],
    )
    SessionRevision(version, newest.id if newest else None).put_on(session)
    return session
