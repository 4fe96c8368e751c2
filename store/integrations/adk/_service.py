"""The session service. A session is a conversation, and its user is the owner."""

import asyncio
import copy
from typing import Any

from google.adk.errors.already_exists_error import AlreadyExistsError
from google.adk.errors.session_not_found_error import SessionNotFoundError
from google.adk.events import Event
from google.adk.platform.time import get_time
from google.adk.platform.uuid import new_uuid
from google.adk.sessions import BaseSessionService, Session
from google.adk.sessions.base_session_service import GetSessionConfig, ListSessionsResponse
from msgspec import UNSET, UnsetType

from store import AsyncConversation, AsyncStore, InvalidArgument, Message, NotFound, Store
from store.integrations._binding import awaited
from store.integrations.adk import _history
from store.integrations.adk._events import event_of
from store.integrations.adk._journal import Journal, Journals, Revision
from store.integrations.adk._state import RECORD, SESSION, Delta, SharedState, short, slots

_PAGE = 500


class StoreSessionService(BaseSessionService):  # type: ignore[misc]
    """Pass it as ``Runner(session_service=...)``. ``db`` is a `Store` or an `AsyncStore`, and stays yours to close."""

    def __init__(self, db: Store | AsyncStore) -> None:
        self._db = awaited(db)
        self._journals = Journals()

    @staticmethod
    def conversation_id(*, app_name: str, user_id: str, session_id: str) -> str:
        """The id of a session's conversation: the three names with slashes between, quoted and shortened."""
        return "/".join(short(name) for name in (app_name, user_id, session_id.strip()))

    def _chat(self, app: str, user: str, session: str, *, create: bool = False) -> AsyncConversation:
        for what, name in {"app_name": app, "user_id": user, "session_id": session}.items():
            if not isinstance(name, str):
                raise InvalidArgument(f"{what} must be text, not a value of type {type(name).__name__}.")
        id = self.conversation_id(app_name=app, user_id=user, session_id=session)
        return self._db.conversation(id, owner=user, create=create)

    def _journal(self, session: Session) -> Journal:
        return self._journals.get(session) or self._journals.open(
            session, self._chat(session.app_name, session.user_id, session.id)
        )

    async def create_session(
        self, *, app_name: str, user_id: str, state: dict[str, Any] | None = None, session_id: str | None = None
    ) -> Session:
        id, now, delta = (session_id or "").strip() or new_uuid(), get_time(), Delta.of(state or {})
        chat, shared = self._chat(app_name, user_id, id, create=True), SharedState(self._db, app_name)
        if not await chat.state.put(SESSION, RECORD, {"id": id, "time": now, "state": delta.session}, if_absent=True):
            raise AlreadyExistsError(f"Session with id {id} already exists.")
        await shared.update(user_id, delta)
        values = delta.session | await shared.with_prefixes(user_id)
        session = Session(app_name=app_name, user_id=user_id, id=id, state=values, last_update_time=now)
        Revision(0, None).put_on(session)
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
        while page := await self._db.conversations(owner=user_id, limit=_PAGE, after=after):
            for info in page:
                if info.owner is None or not info.id.startswith(f"{short(app_name)}/{short(info.owner)}/"):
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
        return ListSessionsResponse(sessions=sorted(sessions, key=lambda s: (s.last_update_time, s.user_id, s.id)))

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
        delta = Delta.of({key: value for event in events for key, value in event.actions.state_delta.items()})
        try:
            await self._journal(session).append(session, events, {SESSION: slots(delta.session)})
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
        async for message in _history.newest_first(chat, None if most is None else most + 1):
            newest = newest or message
            if len(messages) == most:
                break
            if since is None or _history.time_of(message) >= since:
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
        last_update_time=_history.time_of(newest) if newest else record["time"],
    )
    Revision(version, newest.id if newest else None).put_on(session)
    return session
