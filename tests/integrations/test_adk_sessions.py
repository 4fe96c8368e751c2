"""`StoreSessionService`, held to what ADK's own `SqliteSessionService` does with the same calls."""

import asyncio
import datetime
import sqlite3

import pytest
import sqlalchemy
from google.adk.errors import StaleSessionError
from google.adk.errors.already_exists_error import AlreadyExistsError
from google.adk.errors.session_not_found_error import SessionNotFoundError
from google.adk.events import Event, EventActions
from google.adk.events.event_actions import EventCompaction
from google.adk.sessions import Session
from google.adk.sessions.base_session_service import GetSessionConfig
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from google.adk.tools import ToolContext
from google.adk.tools.tool_confirmation import ToolConfirmation
from google.genai import types

from store import AsyncStore, Conflict, DatabaseError, InvalidArgument, Message, Store, Usage, render_html
from store.integrations.adk import StoreSessionService
from tests.integrations.adk_runs import (
    CONVERSATION,
    NAMES,
    agent,
    awaited,
    call,
    content,
    event,
    result,
    runner_on,
    searches,
    turn,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def sessions(db):
    return StoreSessionService(db)


@pytest.fixture
def theirs(tmp_path):
    return SqliteSessionService(str(tmp_path / "adk.db"))


def odd_events():
    blob = types.Blob(mime_type="image/png", data=b"\xfb\xff\x00png", display_name="bag")
    media = types.FunctionResponsePart(inline_data=types.FunctionResponseBlob(mime_type="image/png", data=b"\xfe"))
    usage = types.GenerateContentResponseUsageMetadata(prompt_token_count=9, cached_content_token_count=4)
    sources = types.GroundingMetadata(grounding_chunks=[{"web": {"uri": "https://example.com", "title": "Bags"}}])
    summary = EventCompaction(start_timestamp=1.5, end_timestamp=2.5, compacted_content=content("model", "So far."))
    asking = EventActions(requested_tool_confirmations={"c2": ToolConfirmation(hint="Sure?")})
    contents = [
        content("user", "Où est\x00 mon sac? 🧳", "", " ", types.Part(inline_data=blob), types.Part()),
        content("user", types.Part(inline_data={"mime_type": "text/csv", "data": b"a,b"}), "And this."),
        content("user", types.Part(file_data={"file_uri": "artifact://desk/ann/c/bag#1"}), "And that."),
        content("model", types.Part(text="Hm.", thought=True, thought_signature=b"\xff\xfe"), call(id="c1", a=None)),
        content("model", types.Part(thought_signature=b"alone"), types.Part(function_call={"name": "bare"})),
        content("user", result("find", "c1", error=None, big=2**70, real=0.1 + 0.2, nested=[{"$ref": "x"}])),
        content("user", types.Part(function_response={"name": "bare", "response": {"a": 1}, "parts": [media]})),
        content("user", types.Part(function_response={"name": "orphan", "will_continue": True})),
        content("model", types.Part(executable_code={"code": "1", "language": "PYTHON"}), "Running."),
        content("model", types.Part(code_execution_result={"outcome": "OUTCOME_OK", "output": "1"})),
        content("system", "A role that Gemini lacks."),
        content(None, "No role."),
        content("model"),
        types.Content(),
    ]
    return [
        *(Event(author="tracer", content=one, invocation_id="i", branch="a.b") for one in contents),
        Event(author="tracer", content=content("model", "Cited."), grounding_metadata=sources, usage_metadata=usage),
        Event(author="tracer", error_code="SAFETY", finish_reason="SAFETY", usage_metadata=usage, model_version="m"),
        Event(author="tracer", content=content("model", call(id="c2"), call(id="c3")), long_running_tool_ids={"c2"}),
        Event(content=content("user", result("find", "c2", error="Ask."), result("find", "c3", a=1)), actions=asking),
        Event(author="user", actions=EventActions(compaction=summary, agent_state={}, artifact_delta={"bag": 1})),
        Event(author="node", output={"none": None}, node_path="flow@1/node@1", custom_metadata={"tag": [1]}),
        event(
            state={"day": datetime.date(2026, 1, 2), "bytes": b"abc", "none": None, "temp:t": object(), "k" * 999: 1}
        ),
        Event(author="user", input_transcription={"text": "Spoken."}),
    ]


@awaited
async def test_events_and_state_come_back_as_from_adks_own_service(db, sessions, theirs):
    events, read = odd_events(), []
    for service in (sessions, theirs):
        session = await service.create_session(**NAMES, state={"a": 1, "user:b": [2], "app:c": {"d": 3}, "temp:e": 4})
        for one in [*events, event("A fragment", {"never": 1}, partial=True)]:
            await service.append_event(session, one.model_copy(deep=True))
        assert "temp:t" in session.state and len(session.events) == len(events)
        read.append(await service.get_session(**NAMES))

    for ours, reference in zip(read[0].events, read[1].events, strict=True):
        assert ours == reference
    assert read[0].model_dump() == read[1].model_dump()
    assert read[0].events[:-2] == events[:-2]
    assert db.check() == []


@awaited
async def test_a_runs_calls_words_and_usage_are_rows(db, sessions):
    db.enable_search()
    events = await turn(runner_on(sessions, agent(call(id="c1", number=1), "It is in Lisbon.")), "Where is my bag?")
    chat = db.conversation(sessions.conversation_id(**NAMES), owner="ann")

    assert (await sessions.get_session(**NAMES)).events[1:] == events
    assert (chat.id, chat.tool_call("c1").status) == (CONVERSATION, "ok")
    assert [hit.position for hit in db.search("is in Lisbon", owner="ann")] == [chat.entry(events[-1].id).position]
    assert chat.messages()[-1].usage == Usage(0, 10) and db.usage()[0].requests == 2
    assert "It is in Lisbon." in render_html(chat)
    assert "Lisbon" not in str([message.metadata for message in chat.messages()])


@awaited
async def test_scopes_listing_and_deletion_are_as_in_adks_own_service(db, sessions, theirs):
    names = [("desk", "ann", "c"), ("desk", "ann", "d/" * 200), ("desk", "bob", "c"), ("desk/ann", "c", "é")]
    db.conversation("desk/ann/the-hosts-own", owner="ann").append(Message("user", "Hello"))

    async def observed(service):
        for number, (app, user, id) in enumerate(names):
            session = await service.create_session(app_name=app, user_id=user, session_id=f" {id} ", state={"n": 0})
            state = {"n": number, "user:n": number, "app:n": number, f"user:{number}": None}
            await service.append_event(session, event("Hi", state, id="same", timestamp=4e9 - number))
        with pytest.raises(AlreadyExistsError):
            await service.create_session(**NAMES, state={"app:never": 1})
        seen = [await service.list_sessions(app_name="desk", **whose) for whose in ({}, {"user_id": "ann"})]
        for _ in range(2):
            await service.delete_session(**NAMES)
        seen.append(await service.list_sessions(app_name="desk"))
        return [one.model_dump() for one in seen] + [
            await service.get_session(**NAMES),
            await service.get_user_state(app_name="desk", user_id="ann"),
            (await service.create_session(**NAMES)).state,
        ]

    ours = await observed(sessions)

    assert ours == await observed(theirs)
    assert [len(listed["sessions"]) for listed in ours[:3]] == [3, 2, 2]
    db.erase(owner="ann")
    assert (await sessions.create_session(**NAMES)).state == {"app:n": 2}


@awaited
async def test_filters_choose_the_same_events_as_in_adks_own_service(db, sessions, theirs):
    for service in (sessions, theirs):
        session = await service.create_session(**NAMES)
        await service.append_events(session, [event("Hi", id=f"e{n}", timestamp=4e9 + n) for n in range(9)])
    db.conversation(CONVERSATION).append([Message("user", "A note of the host's.")] * 3)

    for most, since in [(0, None), (1, None), (4, None), (99, None), (None, 4e9 + 6), (2, 4e9 + 6), (5, 4e9 + 6)]:
        config = GetSessionConfig(num_recent_events=most, after_timestamp=since)
        ours, reference = [await service.get_session(**NAMES, config=config) for service in (sessions, theirs)]
        assert ours.model_dump() == reference.model_dump()


@awaited
async def test_only_another_event_makes_a_session_stale(db, sessions):
    first = await sessions.create_session(**NAMES)
    await sessions.append_event(first, event("One"))
    second = await sessions.get_session(**NAMES, config=GetSessionConfig(num_recent_events=0))
    through_json = Session.model_validate_json(first.model_dump_json())
    db.conversation(CONVERSATION).pin(0)
    await sessions.append_event(second, event("Two"))

    for stale in (first, through_json):
        with pytest.raises(StaleSessionError):
            await sessions.append_event(stale, event("Late", {"a": 1, "user:a": 1, "app:a": 1}))
        assert (stale.state, len(stale.events)) == ({}, 1)
    await sessions.append_event(Session.model_validate_json(second.model_dump_json()), event("Three"))
    stored = await sessions.get_session(**NAMES)
    assert ([one.content.parts[0].text for one in stored.events], stored.state) == (["One", "Two", "Three"], {})


@awaited
async def test_of_racing_workers_one_wins_and_one_session_object_takes_many_appends_at_once(target):
    async with AsyncStore(target) as one, AsyncStore(target) as other:
        services = [StoreSessionService(one), StoreSessionService(other)]
        made = await asyncio.gather(*(each.create_session(**NAMES) for each in services), return_exceptions=True)
        held = [await each.get_session(**NAMES) for each in services]
        appends = (each.append_event(session, event("Hi")) for each, session in zip(services, held, strict=True))
        appended = await asyncio.gather(*appends, return_exceptions=True)
        session = await services[0].get_session(**NAMES)
        await asyncio.gather(*(services[0].append_event(session, event("Hi", {f"k{n}": n})) for n in range(8)))

        assert {type(outcome) for outcome in made + appended} == {Session, AlreadyExistsError, Event, StaleSessionError}
        assert (await services[1].get_session(**NAMES)).model_dump() == session.model_dump()
        assert len(session.events) == 9


@awaited
async def test_a_cancelled_append_is_either_in_the_session_and_the_store_or_in_neither(sessions):
    session = await sessions.create_session(**NAMES)
    appending = asyncio.ensure_future(sessions.append_event(session, event("One", {"user:a": 1})))
    await asyncio.sleep(0)
    appending.cancel()
    with pytest.raises(asyncio.CancelledError):
        await appending
    await sessions.append_event(session, event("Two"))

    assert (await sessions.get_session(**NAMES)).model_dump() == session.model_dump()


@awaited
async def test_a_refused_batch_or_a_deleted_session_stores_nothing(db, sessions):
    session = await sessions.create_session(**NAMES)
    with pytest.raises(Conflict, match="twice"):
        await sessions.append_events(
            session, [event("One", {"a": 1, "app:a": 1}, id="twice"), event("Two", id="twice")]
        )
    stored = await sessions.get_session(**NAMES)
    await sessions.delete_session(**NAMES)
    with pytest.raises(SessionNotFoundError):
        await sessions.append_event(session, event("Three", {"a": 1}))

    assert (stored.events, stored.state, session.events, db.conversations()) == ([], {}, [], [])


@pytest.mark.parametrize("user", [None, ""])
@awaited
async def test_a_missing_user_id_opens_nobodys_sessions(sessions, user):
    await sessions.create_session(**NAMES)
    for method in (sessions.create_session, sessions.get_session, sessions.delete_session):
        with pytest.raises(InvalidArgument):
            await method(**NAMES | {"user_id": user})
    for method in (sessions.list_sessions, sessions.get_user_state):
        with pytest.raises(InvalidArgument):
            await method(app_name="desk", user_id=user)


@awaited
async def test_rewinds_keep_every_event_and_are_branches(db, sessions, theirs):
    def note(number: int, tool_context: ToolContext) -> str:
        tool_context.state["last"] = number
        return "Noted."

    async def observed(service):
        tracer = agent(*(step for n in range(6) for step in (call("note", f"c{n}", number=n), "Yes.")), tools=[note])
        runner = runner_on(service, tracer)
        turns, calls = [], []
        # The last rewind goes back to a turn that the one before it has already undone.
        for step in ["A", "B", "C", 2, "D", 1, "E", 3, "F"]:
            if isinstance(step, str):
                turns.append((await turn(runner, step))[0].invocation_id)
            else:
                await runner.rewind_async(user_id="ann", session_id="c", rewind_before_invocation_id=turns[step])
            calls.append("".join(one.call.call_id[1] for one in db.conversation(CONVERSATION).tool_calls()))
        read = [await service.get_session(**NAMES, config=GetSessionConfig(num_recent_events=n)) for n in (None, 13)]
        events = [[(one.content, one.actions.state_delta) for one in session.events] for session in read]
        return calls, (events, read[0].state, tracer.model.requests)

    calls, ours = await observed(sessions)

    assert ours == (await observed(theirs))[1]
    assert calls[:7] == ["0", "01", "012", "01", "013", "0", "04"]
    assert (db.usage()[0].requests, db.check()) == (12, [])


@awaited
async def test_a_redacted_or_pruned_session_can_be_read_and_goes_on(db, sessions):
    runner = runner_on(sessions, agent(*searches(6)))
    await turn(runner, "My card is 4111-1111.")
    await sessions.append_event(await sessions.get_session(**NAMES), event(state={"card": "4111-1111"}))
    db.conversation(CONVERSATION).redact("4111-1111")
    db.conversation(CONVERSATION).prune(300)
    await turn(runner, "And now?")
    session = await sessions.get_session(**NAMES)

    assert "4111-1111" not in session.model_dump_json() and session.state == {"card": "[redacted]"}
    assert 4 < len(session.events) < 17


@awaited
async def test_an_event_is_not_stored_if_its_users_state_cannot_be(tmp_path):
    engine = sqlalchemy.create_engine(f"sqlite:///{tmp_path / 'agent.db'}")

    def fail(connection, cursor, statement, *others):
        if statement.startswith("INSERT INTO store_owner_state"):
            raise sqlite3.OperationalError("disk I/O error")

    with Store(engine) as db:
        sessions = StoreSessionService(db)
        session = await sessions.create_session(**NAMES)
        sqlalchemy.event.listen(engine, "before_cursor_execute", fail)
        with pytest.raises(DatabaseError):
            await sessions.append_event(session, event("Paid.", {"step": 1, "user:refunded": True}))
        stored = await sessions.get_session(**NAMES)
    engine.dispose()

    assert (stored.events, stored.state) == ([], {})
