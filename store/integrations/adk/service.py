"""The session service. A session is a conversation, and its user is the owner."""

import asyncio
import weakref
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain, islice
from math import inf
from typing import Any

from google.adk.errors import StaleSessionError
from google.adk.errors.already_exists_error import AlreadyExistsError
from google.adk.errors.session_not_found_error import SessionNotFoundError
from google.adk.events import Event
from google.adk.platform.time import get_time
from google.adk.platform.uuid import new_uuid
from google.adk.sessions import BaseSessionService, Session, State
from google.adk.sessions.base_session_service import GetSessionConfig, ListSessionsResponse
from msgspec import UNSET, UnsetType

from store import EVERYONE, AsyncStore, Conflict, InvalidArgument, Message, NotFound, Store
from store.integrations.adk import events as stored
from store.integrations.run import Run, as_async, conversations_of


class SessionWriter:
    """Stores the events of one `Session` object, and so of one run, with what the plugin has learned about them.

    Its methods block, and are called through ``run.awaited``.
    """

    def __init__(self, run: Run, version: int | None = None) -> None:
        self.run, self.version = run, version
        self.newest: str | None = None
        """The id of the newest event at that version, which is the one that the session was read at."""
        self.models: dict[str, str | None] = {}
        """For each agent, the model that it asked last."""
        self.failures: dict[str, BaseException] = {}
        """What tools have raised, by the id of the call, until its output is stored."""
        self.said: list[tuple[Message, Any]] | None = None
        """The events on the current path that have content, each with that as JSON; ``None`` until they are read."""
        self.in_order = asyncio.Lock()
        """Worker threads could overtake one another."""
        self._agents: dict[str, Run] = {}

    def run_of(self, agent: str) -> Run:
        return self._agents.get(agent) or self._agents.setdefault(agent, self.run.beside())

    def read(self) -> list[tuple[Message, Any]]:
        with self.run.lock:
            if self.said is None:
                self.said = _said_in(filter(stored.is_event, self.run.chat.messages()))
            return self.said

    def append(self, session: Session, events: list[Event], state: dict[Any, Any] | None = None) -> None:
        """Store the events and the changes of state, all or nothing."""
        messages, at = [stored.message_of(event, self.models.get(event.author)) for event in events], None
        with self.run.lock:
            if self.version is None:
                self._catch_up(session)
            if invocation := events[0].actions.rewind_before_invocation_id:
                at, messages[0] = stored.as_a_branch(self.run.chat, messages[0], invocation)
                self.said = None
            for run in [*self._agents.values()]:  # A whole event repeats the partial ones.
                run.discard_draft()
            run = self.run_of(next((message.name for message in messages if message.role == "assistant"), None) or "")
            while True:
                try:
                    appended = run.add(messages, expect=self.version, state=state, at=at, keep=at is not None)
                    break
                except Conflict:  # A claim or a pin raises the version too, but only another event makes it stale.
                    if not self._catch_up(session):
                        raise
            self.version, self.newest = appended.version if appended else None, events[-1].id
            self.said = None if self.said is None else self.said + _said_in(messages)
        for event in events:
            run.waiting(stored.waiting_calls(event))
            for result in event.get_function_responses():
                # An "error" key needs no mark, since the format reads it. MCP's tools have a flag of their own.
                if self.failures.pop(result.id, None) or (result.response or {}).get("isError") is True:
                    run.failed(result.id or "")

    def _catch_up(self, session: Session) -> bool:
        """Take the current version, unless the session lacks an event. Returns whether it is another."""
        version, newest = self.run.chat.info(totals=False).version, next(stored.newest_first(self.run.chat, 1), None)
        id = newest.id if newest else None
        is_stale = id != self.newest
        if newest and self.version is None:  # The session was copied, was built by hand, or has been through JSON.
            time, read_at = stored.time_of(newest), session.last_update_time
            is_stale = (id != session.events[-1].id and time != read_at) if session.events else time > read_at
        if is_stale:
            raise StaleSessionError(
                f"Session {self.run.id!r} has changed since it was read, so nothing was appended. Get it again."
            ) from None
        before, self.version, self.newest = self.version, version, id
        return version != before

    def finish(self) -> None:
        """Keep what has come of a stream that broke off."""
        with self.run.lock:
            for run in [self.run, *self._agents.values()]:
                run.finish()


def _said_in(messages: Iterable[Message]) -> list[tuple[Message, Any]]:
    return [(message, stored.written(message)) for message in messages if message.content]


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
        return "/".join(stored.short_name(name) for name in (app_name, user_id, session_id.strip()))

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
        id, now = (session_id or "").strip() or new_uuid(), get_time()
        run = self._run(app_name, user_id, id, create=True)

        def create(db: Store) -> dict[str, Any]:
            values, shared = stored.split_state(db, app_name, user_id, state or {})
            record = {"id": id, "time": now, "state": values}
            if not run.chat.state.put(stored.SESSION, stored.RECORD, record, if_absent=True):
                raise AlreadyExistsError(f"Session with id {id} already exists.")
            run.add([], state=shared)
            return values | stored.shared_state(db, app_name, user_id)

        values = await self._db.run(create)
        session = Session(app_name=app_name, user_id=user_id, id=id, state=values, last_update_time=now)
        self._writers.keep(session, SessionWriter(run, version=0))
        return session

    async def get_session(
        self, *, app_name: str, user_id: str, session_id: str, config: GetSessionConfig | None = None
    ) -> Session | None:
        writer = SessionWriter(self._run(app_name, user_id, session_id))
        with suppress(NotFound):
            session = await self._db.run(lambda _: _read(writer, app_name, user_id, config), writes=False)
            self._writers.keep(session, writer)
            session.id = session_id.strip()
            return session
        return None

    async def list_sessions(self, *, app_name: str, user_id: str | UnsetType = UNSET) -> ListSessionsResponse:
        """Only leaving ``user_id`` out means everyone. ``None`` is refused, since that is how a missing id looks."""

        def read(db: Store) -> list[Session]:
            sessions = {}
            for info in conversations_of(db, EVERYONE if user_id is UNSET else user_id):
                if info.owner and info.id.startswith(f"{stored.short_name(app_name)}/{stored.short_name(info.owner)}/"):
                    writer = SessionWriter(Run(db, info.id, "gemini", owner=info.owner, create=False))
                    with suppress(NotFound):
                        session = _read(writer, app_name, info.owner, GetSessionConfig(num_recent_events=0))
                        # A fork has the record of the session that it was made from.
                        if self._run(app_name, info.owner, session.id).id == info.id:
                            sessions[info.id] = session
            return sorted(sessions.values(), key=lambda listed: (listed.last_update_time, listed.user_id, listed.id))

        return ListSessionsResponse(sessions=await self._db.run(read, writes=False))

    async def delete_session(self, *, app_name: str, user_id: str, session_id: str) -> None:
        await self._run(app_name, user_id, session_id, create=True).async_chat.delete()

    async def get_user_state(self, *, app_name: str, user_id: str) -> dict[str, Any]:
        shared = await self._db.run(lambda db: stored.shared_state(db, app_name, user_id), writes=False)
        prefix = State.USER_PREFIX
        return {key.removeprefix(prefix): value for key, value in shared.items() if key.startswith(prefix)}

    async def append_event(self, session: Session, event: Event) -> Event:
        await self.append_events(session, [event])
        return event

    async def append_events(self, session: Session, events: list[Event]) -> list[Event]:
        if whole := [event for event in events if not event.partial]:
            storing = asyncio.ensure_future(self._store(session, whole))
            try:
                await asyncio.shield(storing)
            except asyncio.CancelledError:  # A cancelled run goes on to append more, so its session must have these.
                await asyncio.gather(storing, return_exceptions=True)
                raise
        return list(events)

    async def _store(self, session: Session, events: list[Event]) -> None:
        def append(db: Store) -> None:
            delta = {key: value for event in events for key, value in event.actions.state_delta.items()}
            values, shared = stored.split_state(db, session.app_name, session.user_id, delta)
            writer.append(session, events, {stored.SESSION: stored.slots(values), **shared})

        try:
            async with (writer := self._writer(session)).in_order:
                await self._db.run(append)
        except NotFound:
            raise SessionNotFoundError(f"Session {session.id} not found.") from None
        for event in events:
            await super().append_event(session, event)
        session.last_update_time = events[-1].timestamp


def _read(writer: SessionWriter, app: str, user: str, config: GetSessionConfig | None) -> Session:
    """The version is read first, so that a write meanwhile cannot go unseen."""
    most, since = (config.num_recent_events, config.after_timestamp) if config else (None, None)
    chat = writer.run.chat
    writer.version = chat.info(totals=False).version
    recent = stored.newest_first(chat, None if most is None else most + 1)
    newest = next(recent, None)
    wanted = (message for message in chain([newest], recent) if message and stored.time_of(message) >= (since or -inf))
    messages, values = [*islice(wanted, most)][::-1], dict(chat.state.list(stored.SESSION))
    if (record := values.pop(stored.RECORD, None)) is None:
        raise NotFound(f"Conversation {chat.id!r} is no session.")
    said, writer.newest = _said_in(messages), newest.id if newest else None
    contents = {message.id: content for message, content in said}
    events = [stored.event_of(message, contents.get(message.id)) for message in messages]
    if most is since is None and not any(event.actions.rewind_before_invocation_id for event in events):
        writer.said = said
    state = record["state"] | dict(values.values()) | stored.shared_state(writer.run.db.blocking(), app, user)
    time = stored.time_of(newest) if newest else record["time"]
    return Session(app_name=app, user_id=user, id=record["id"], state=state, events=events, last_update_time=time)
