"""The session service. A session is a conversation, and its user is the owner."""

import asyncio
import copy
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

from google.adk.errors import StaleSessionError
from google.adk.errors.already_exists_error import AlreadyExistsError
from google.adk.errors.session_not_found_error import SessionNotFoundError
from google.adk.events import Event
from google.adk.platform.time import get_time
from google.adk.platform.uuid import new_uuid
from google.adk.sessions import BaseSessionService, Session
from google.adk.sessions.base_session_service import GetSessionConfig, ListSessionsResponse
from msgspec import UNSET, UnsetType

from store import EVERYONE, AsyncStore, Conflict, InvalidArgument, Message, NotFound, Store
from store.integrations.adk.events import (
    RECORD,
    SESSION,
    SharedState,
    StateDelta,
    as_a_branch,
    event_of,
    is_event,
    message_of,
    newest_event,
    newest_first,
    short_name,
    slots,
    time_of,
    waiting_calls,
    written,
)
from store.integrations.run import Run, as_async

_PAGE = 500


class SessionRevision(NamedTuple):
    """What a `Session` object was read at."""

    version: int = 0
    newest: str | None = None
    """The id of the newest event."""


class SessionWriter:
    """Stores the events of one `Session` object, and so of one run, with what the plugin has learned about them."""

    def __init__(self, run: Run, revision: SessionRevision | None = None) -> None:
        self.run, self.revision = run, revision
        self.models: dict[str, str | None] = {}
        """For each agent, the model that it asked last."""
        self.failures: dict[str, BaseException] = {}
        """What tools have raised, by the id of the call, until its output is stored."""
        self.said: list[tuple[Message, Any]] | None = None
        """The events on the current path that have content, each with that as JSON; ``None`` until they are read."""
        self._agents: dict[str, Run] = {}
        self._lock = asyncio.Lock()

    def run_of(self, agent: str) -> Run:
        return self._agents.get(agent) or self._agents.setdefault(agent, self.run.beside())

    async def read(self) -> list[tuple[Message, Any]]:
        async with self._lock:
            if self.said is None:
                self.said = await self.run.awaited(lambda: _said_in(filter(is_event, self.run.chat.messages())))
            return self.said

    async def append(self, session: Session, events: list[Event], state: dict[Any, Any] | None = None) -> None:
        """Store the events and the changes of state, all or nothing."""
        messages = [message_of(event, self.models.get(event.author)) for event in events]
        options: dict[str, Any] = {"state": state}
        async with self._lock:
            revision = self.revision or await self._revision_of_a_copy(session)
            if invocation := events[0].actions.rewind_before_invocation_id:
                at, messages[0] = await as_a_branch(self.run.async_chat, messages[0], invocation)
                options |= {} if at is None else {"at": at, "keep": True}
                self.said = None
            for run in [
                run for run in self._agents.values() if run.has_draft
            ]:  # A whole event repeats the partial ones.
                await run.awaited(run.discard_draft)
            while True:
                try:
                    await self.run.awaited(self._store, events, messages, expect=revision.version, **options)
                    return
                except Conflict:  # A claim or a pin raises the version too, but only another event makes it stale.
                    refused, revision = revision, await self._current_revision()
                    if revision.newest != refused.newest:
                        raise self._stale() from None
                    if revision.version == refused.version:
                        raise

    def _store(self, events: list[Event], messages: list[Message], **options: Any) -> None:
        run = self.run_of(next((message.name for message in messages if message.role == "assistant"), None) or "")
        appended = run.add(messages, **options)
        if appended:
            self.revision = SessionRevision(appended.version, events[-1].id)
            self.said = None if self.said is None else self.said + _said_in(messages)
        for event in events:
            run.waiting(waiting_calls(event))
            for result in event.get_function_responses():
                # An "error" key needs no mark, since the format reads it. MCP's tools have a flag of their own.
                if self.failures.pop(result.id, None) or (result.response or {}).get("isError") is True:
                    run.failed(result.id or "")

    async def _current_revision(self) -> SessionRevision:
        version, newest = (
            (await self.run.async_chat.info(totals=False)).version,
            await newest_event(self.run.async_chat),
        )
        return SessionRevision(version, newest.id if newest else None)

    async def _revision_of_a_copy(self, session: Session) -> SessionRevision:
        """For a session that was copied, was built by hand, or has been through JSON."""
        revision = await self._current_revision()
        if revision.newest and revision.newest not in (event.id for event in session.events[-1:]):
            time = time_of((await self.run.async_chat.entry(revision.newest)).message)
            if time != session.last_update_time if session.events else time > session.last_update_time:
                raise self._stale()
        return revision

    def _stale(self) -> StaleSessionError:
        return StaleSessionError(
            f"Session {self.run.id!r} has changed since it was read, so nothing was appended. Get it again."
        )

    async def claim(self, call_id: str) -> None:
        async with self._lock:  # The tools then start in the order of their calls, as they do without the plugin.
            await self.run.awaited(self.run.claim, call_id)

    async def finish(self) -> None:
        """Keep what has come of a stream that broke off."""
        async with self._lock:
            for run in [*self._agents.values()]:
                await run.awaited(run.finish)


def _said_in(messages: Iterable[Message]) -> list[tuple[Message, Any]]:
    return [(message, written(message)) for message in messages if message.content]


class SessionWriters:
    """A writer for each live `Session` object. Those cannot be hashed, so a weak dictionary will not do."""

    def __init__(self) -> None:
        self._by_identity: dict[int, SessionWriter] = {}

    def get(self, session: Session) -> SessionWriter | None:
        return self._by_identity.get(id(session))

    def keep(self, session: Session, writer: SessionWriter) -> SessionWriter:
        self._by_identity[id(session)] = writer
        weakref.finalize(session, self._by_identity.pop, id(session))
        return writer


class StoreSessionService(BaseSessionService):  # type: ignore[misc]
    """Pass it as ``Runner(session_service=...)``. ``db`` is a `Store` or an `AsyncStore`, and stays yours to close."""

    def __init__(self, db: Store | AsyncStore) -> None:
        self._db = as_async(db)
        self._writers = SessionWriters()

    @staticmethod
    def conversation_id(*, app_name: str, user_id: str, session_id: str) -> str:
        """The id of a session's conversation: the three names with slashes between, quoted and shortened."""
        return "/".join(short_name(name) for name in (app_name, user_id, session_id.strip()))

    def _run(self, app: str, user: str, session: str, *, create: bool = False) -> Run:
        for what, name in {"app_name": app, "user_id": user, "session_id": session}.items():
            if not isinstance(name, str):
                raise InvalidArgument(f"{what} must be text, not a value of type {type(name).__name__}.")
        id = self.conversation_id(app_name=app, user_id=user, session_id=session)
        return Run(self._db, id, "gemini", owner=user, create=create)

    def _writer(self, session: Session) -> SessionWriter:
        return self._writers.get(session) or self._writers.keep(
            session, SessionWriter(self._run(session.app_name, session.user_id, session.id))
        )

    async def create_session(
        self, *, app_name: str, user_id: str, state: dict[str, Any] | None = None, session_id: str | None = None
    ) -> Session:
        id, now, delta = (session_id or "").strip() or new_uuid(), get_time(), StateDelta.of(state or {})
        run, shared = self._run(app_name, user_id, id, create=True), SharedState(self._db, app_name)
        record = {"id": id, "time": now, "state": delta.session}
        if not await run.async_chat.state.put(SESSION, RECORD, record, if_absent=True):
            raise AlreadyExistsError(f"Session with id {id} already exists.")
        if delta.user or delta.app:
            await run.async_chat.append([], state=await shared.changes(user_id, delta))
        values = delta.session | await shared.with_prefixes(user_id)
        session = Session(app_name=app_name, user_id=user_id, id=id, state=values, last_update_time=now)
        self._writers.keep(session, SessionWriter(run, SessionRevision()))
        return session

    async def get_session(
        self, *, app_name: str, user_id: str, session_id: str, config: GetSessionConfig | None = None
    ) -> Session | None:
        shared = SharedState(self._db, app_name)
        writer = SessionWriter(self._run(app_name, user_id, session_id))
        if session := await _read(writer, app_name, user_id, config):
            self._writers.keep(session, writer)
            session.id = session_id.strip()
            session.state |= await shared.with_prefixes(user_id)
        return session

    async def list_sessions(self, *, app_name: str, user_id: str | UnsetType = UNSET) -> ListSessionsResponse:
        """Only leaving ``user_id`` out means everyone. ``None`` is refused, since that is how a missing id looks."""
        sessions, shared, after = [], SharedState(self._db, app_name), None
        of_user: dict[str, dict[str, Any]] = {}
        while page := await self._db.conversations(
            totals=False, owner=EVERYONE if user_id is UNSET else user_id, limit=_PAGE, after=after
        ):
            for info in page:
                if info.owner is None or not info.id.startswith(f"{short_name(app_name)}/{short_name(info.owner)}/"):
                    continue
                writer = SessionWriter(Run(self._db, info.id, "gemini", owner=info.owner, create=False))
                session = await _read(writer, app_name, info.owner, GetSessionConfig(num_recent_events=0))
                # A fork has the record of the session that it was made from.
                if session and self._run(app_name, info.owner, session.id).id == info.id:
                    if info.owner not in of_user:
                        of_user[info.owner] = await shared.with_prefixes(info.owner)
                    session.state |= copy.deepcopy(of_user[info.owner])
                    sessions.append(session)
            after = page[-1]
        return ListSessionsResponse(
            sessions=sorted(sessions, key=lambda listed: (listed.last_update_time, listed.user_id, listed.id))
        )

    async def delete_session(self, *, app_name: str, user_id: str, session_id: str) -> None:
        await self._run(app_name, user_id, session_id, create=True).async_chat.delete()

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
        shared = await SharedState(self._db, session.app_name).changes(session.user_id, delta)
        try:
            await self._writer(session).append(session, events, {SESSION: slots(delta.session), **shared})
        except NotFound:
            raise SessionNotFoundError(f"Session {session.id} not found.") from None
        for event in events:
            await super().append_event(session, event)
        session.last_update_time = events[-1].timestamp


async def _read(writer: SessionWriter, app: str, user: str, config: GetSessionConfig | None) -> Session | None:
    """The session without its shared state. The version is read first, so that a write meanwhile cannot go unseen."""
    most, since = (config.num_recent_events, config.after_timestamp) if config else (None, None)
    messages: list[Message] = []
    chat, newest = writer.run.async_chat, None
    try:
        version = (await chat.info(totals=False)).version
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
    messages.reverse()
    said = await asyncio.to_thread(_said_in, messages)
    contents = {message.id: content for message, content in said}
    events = await asyncio.to_thread(lambda: [event_of(message, contents.get(message.id)) for message in messages])
    writer.revision = SessionRevision(version, newest.id if newest else None)
    if most is since is None and not any(event.actions.rewind_before_invocation_id for event in events):
        writer.said = said
    return Session(
        app_name=app,
        user_id=user,
        id=record["id"],
        state=record["state"] | dict(values.values()),
        events=events,
        last_update_time=time_of(newest) if newest else record["time"],
    )
