"""Waiting and failed calls, streams and sub-agents, on ADK's real runner."""

import asyncio
import datetime
import runpy

import pytest
from google.adk.apps import ResumabilityConfig
from google.adk.auth import AuthConfig
from google.adk.models import LlmResponse
from google.adk.sessions import InMemorySessionService
from google.adk.tools import AgentTool, FunctionTool, LongRunningFunctionTool, ToolContext
from google.adk.workflow import Workflow

from harness.shared import ROOT
from store import InvalidArgument, Message, Policy
from store.integrations.adk import StorePlugin, StoreSessionService
from tests.integrations.adk_runs import (
    CONVERSATION,
    NAMES,
    ROOMY,
    TASK,
    TIGHT,
    agent,
    assert_windowed,
    awaited,
    call,
    content,
    find,
    on_sqlite,
    reply,
    result,
    runner_on,
    runner_with,
    said,
    searches,
    turn,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def chat(db):
    return db.conversation(CONVERSATION)


@pytest.mark.parametrize(("confirmed", "status"), [(True, "ok"), (False, "error")])
@awaited
async def test_a_call_waits_for_its_confirmation_and_then_has_its_real_output(db, chat, confirmed, status):
    def refund(euros: int) -> str:
        return "Refunded."

    tools = [FunctionTool(refund, require_confirmation=True), find]
    events = await turn(
        runner_with(db, agent([call("refund", "r", euros=4), call(number=1)], tools=tools), ROOMY), TASK
    )
    [question] = [one for event in events for one in event.get_function_calls() if one.name.startswith("adk_")]
    assert [(one.call.name, one.status) for one in chat.tool_calls()] == [("refund", "waiting"), ("find", "ok")]
    assert (await StoreSessionService(db).get_session(**NAMES)).events[1:] == events

    tracer = agent(tools=tools)
    events = await turn(runner_with(db, tracer, ROOMY), result(question.name, question.id, confirmed=confirmed))

    assert [one.status for one in chat.tool_calls()] == [status, "ok"]
    assert ("Refunded." in said(tracer.model.requests[0])) == confirmed and chat.seen(events[-1].id).exact
    assert_windowed(tracer.model.requests)
    assert db.usage()[0].requests == 2


@on_sqlite
@awaited
async def test_a_call_waits_while_the_user_signs_in_and_the_key_is_in_no_part(db, chat):
    config = AuthConfig(auth_scheme={"type": "apiKey", "in": "header", "name": "key"})

    def bookings(tool_context: ToolContext) -> str:
        if tool_context.get_auth_response(config):
            return "One booking."
        tool_context.request_credential(config)
        return "Sign in first."

    runner = runner_with(db, agent(call("bookings", "b"), tools=[bookings]), ROOMY)
    events = await turn(runner, TASK)
    [question] = [one for event in events for one in event.get_function_calls() if one.name.startswith("adk_")]
    assert chat.tool_call("b").status == "waiting"
    key = {"exchangedAuthCredential": {"authType": "apiKey", "apiKey": "KEY"}}
    await turn(runner, result(question.name, question.id, **question.args["authConfig"] | key))

    assert [one.output.output for one in chat.tool_calls()] == [{"result": "One booking."}]
    assert "KEY" not in str([message.content for message in chat.messages()])


@on_sqlite
@awaited
async def test_the_late_result_of_a_long_running_tool_reaches_the_model(db):
    def courier() -> str:
        return "Under way."

    tracer = agent(call("courier", "c"), tools=[LongRunningFunctionTool(courier)])
    runner = runner_with(db, tracer, ROOMY)
    await turn(runner, TASK)
    await turn(runner, result("courier", "c", result="Delivered."))

    assert tracer.model.requests[-1][-1].parts[0].function_response.response == {"result": "Delivered."}
    assert_windowed(tracer.model.requests)


@on_sqlite
@awaited
async def test_the_agents_of_a_workflow_are_windowed(db, chat):
    first, second = agent(*searches(12), TASK, name="first"), agent(*searches(12), name="second")
    flow = Workflow(name="flow", edges=[("START", first, second)])
    await turn(runner_with(db, flow, TIGHT), TASK)

    assert_windowed(first.model.requests + second.model.requests)
    assert len(chat.tool_calls(status="ok")) == 24 and len(second.model.requests) == 13


@on_sqlite
@awaited
async def test_a_reply_is_recorded_after_a_result_that_is_no_json_and_stored_after_the_host_edits(db, chat):
    def due() -> dict:
        return {"days": (datetime.date(2026, 1, 2),)}

    def after_an_edit(request):
        chat.pop()
        return "Never mind."

    runner = runner_with(db, agent(call("due"), "Soon.", after_an_edit, tools=[due]), ROOMY)
    assert chat.seen((await turn(runner, TASK))[-1].id).exact

    async def with_a_note(*, invocation_context):
        chat.append(Message("user", "A note of the host's."))

    runner.plugin_manager.plugins[0].before_run_callback = with_a_note
    await turn(runner, "And now?")
    assert chat.messages()[-1].text() == "Never mind."


def broken() -> str:
    raise OSError("The belt is stuck.")


@on_sqlite
@awaited
async def test_a_failed_call_is_an_error_however_it_is_reported(db, chat):
    def flagged() -> dict:
        return {"content": [], "isError": True}

    def worded() -> dict:
        return {"error": "No such bag."}

    calls = [call("broken"), call("flagged"), call("worded"), call("unknown"), call(number=1)]
    tracer = agent(calls, tools=[broken, flagged, worded, find], on_tool_error_callback=lambda **_: {"sorry": True})
    await turn(runner_with(db, tracer), TASK)

    assert [one.status for one in chat.tool_calls()] == ["error"] * 4 + ["ok"]


@pytest.mark.parametrize(("resumable", "status"), [(False, "error"), (True, "running")])
@on_sqlite
@awaited
async def test_a_tool_that_ends_the_run_is_an_error_unless_adk_will_run_it_again(db, chat, resumable, status):
    tracer = agent([call(number=1), call("broken")], tools=[find, broken])
    runner = runner_with(db, tracer, ROOMY, resumability_config=ResumabilityConfig(is_resumable=resumable))
    with pytest.raises(OSError, match="stuck"):
        await turn(runner, TASK)
    assert [one.status for one in chat.tool_calls()] == ["ok", status]
    await turn(runner, "And now?")

    assert ("outcome is unknown" if resumable else "raised OSError") in said(tracer.model.requests[-1])
    assert "stuck" not in said(tracer.model.requests[-1])
    assert_windowed(tracer.model.requests)


def streaming(then):
    async def responses(request):
        for piece in ("In ", "Lis"):
            yield LlmResponse(content=content("model", piece), partial=True)
        yield await then()

    return responses


@awaited
async def test_fragments_are_a_draft_and_the_whole_reply_takes_its_place(db, chat):
    async def whole():
        return reply("In Lisbon.")

    runner, drafts = runner_with(db, agent(streaming(whole)), ROOMY), []
    async for _ in runner.run_async(user_id="ann", session_id="c", new_message=content("user", TASK)):
        drafts.append([message.text() for message in chat.draft()])

    assert drafts == [["In "], ["In Lis"], []]
    assert [message.text() for message in chat.messages()] == [TASK, "In Lisbon."]
    assert chat.seen(1).exact and (db.usage()[0].requests, chat.entry(1).branches) == (1, 1)


@pytest.mark.parametrize("ending", ["error", "cancel", "leave", "stop"])
@on_sqlite
@awaited
async def test_a_stream_that_breaks_off_is_kept_as_interrupted_and_the_session_goes_on(db, chat, ending):
    has_come = asyncio.Event()

    async def then():
        await has_come.wait()
        if ending == "error":
            raise OSError("The line is down.")
        if ending != "stop":
            await asyncio.Event().wait()
        return LlmResponse(content=content("model", "bon."), partial=True)

    async def read():
        events = runner.run_async(user_id="ann", session_id="c", new_message=content("user", TASK))
        async for event in events:
            if event.content and event.content.parts[0].text == "Lis":
                has_come.set()
                {"cancel": reading.cancel, "stop": chat.interrupt}.get(ending, list)()
                if ending == "leave":
                    break
        await events.aclose()

    tracer = agent(streaming(then))
    runner = runner_with(db, tracer, ROOMY)
    reading = asyncio.ensure_future(read())
    [outcome] = await asyncio.gather(reading, return_exceptions=True)

    assert isinstance(outcome, BaseException) == (ending != "leave")
    assert [(one.text(), one.stop_reason) for one in chat.messages() if one.role == "assistant"] == [
        ("In Lis", "interrupted")
    ]
    assert chat.draft() == []
    await turn(runner, "Go on.")
    assert "In Lis" in said(tracer.model.requests[-1])


@pytest.mark.filterwarnings("ignore:The `plugins` argument")
@on_sqlite
@awaited
async def test_an_agent_that_a_tool_runs_is_a_child_of_the_call_with_windows_of_its_own(db, chat):
    helpers = [agent(*searches(12), f"Found by {name}.", name=name) for name in ("left", "right")]
    calls = [call(one.name, one.name, request=TASK) for one in helpers]
    await turn(runner_with(db, agent(calls, tools=map(AgentTool, helpers)), TIGHT), "Ask both.")
    children = {info.parent_call: db.conversation(info.id, owner="ann") for info in chat.children()}

    for helper in helpers:
        child = children[chat.tool_call(helper.name).ref]
        assert [child.messages()[at].text() for at in (0, -1)] == [TASK, f"Found by {helper.name}."]
        assert child.seen(25).cut
        assert_windowed(helper.model.requests)
    assert db.usage(owner="ann")[0].requests == 2 + 2 * 13


@awaited
async def test_the_plugin_windows_beside_another_session_service_too():
    tracer = agent(*searches(14))
    await turn(runner_on(InMemorySessionService(), tracer, [StorePlugin(policy=TIGHT)]), TASK)

    assert_windowed(tracer.model.requests)


@pytest.mark.parametrize("policy", [8000, Policy(8000, "gemini", system="You trace bags.")])
def test_a_wrong_policy_is_refused_at_once(policy):
    with pytest.raises(InvalidArgument, match="Policy"):
        StorePlugin(policy=policy)


def test_the_example_runs(capsys):
    runpy.run_path(str(ROOT / "examples/adk_agent.py"), run_name="__main__")

    assert capsys.readouterr().out == "refund: waiting\nrefund: ok\nYour 40 euros are on their way.\n"
