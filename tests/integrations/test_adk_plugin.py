"""`StorePlugin`, on ADK's real runner."""

import asyncio
import datetime
import re
import runpy

import pytest
from google.adk.agents import ParallelAgent
from google.adk.agents.run_config import StreamingMode
from google.adk.apps import ResumabilityConfig
from google.adk.apps.app import EventsCompactionConfig
from google.adk.apps.llm_event_summarizer import LlmEventSummarizer
from google.adk.auth import AuthConfig
from google.adk.models import LlmResponse
from google.adk.plugins import BasePlugin
from google.adk.sessions import InMemorySessionService
from google.adk.sessions.base_session_service import GetSessionConfig
from google.adk.tools import AgentTool, FunctionTool, LongRunningFunctionTool, ToolContext
from google.adk.workflow import Workflow
from google.genai import types

from harness.shared import ROOT
from store import InvalidArgument, Message, Policy, formats
from store.integrations.adk import StorePlugin, StoreSessionService
from tests.integrations.adk_runs import (
    CONVERSATION,
    NAMES,
    Scripted,
    agent,
    awaited,
    call,
    content,
    find,
    reply,
    result,
    runner_on,
    runner_with,
    searches,
    turn,
)
from tests.integrations.agents import scan
from tests.rules import violations
from tests.samples import png

pytestmark = pytest.mark.slow

TASK = "Where is my bag?"
ROOMY, TIGHT = Policy(50_000, "gemini"), Policy(900, "gemini")
PICTURE = types.Part.from_bytes(data=png(24, 16, noise=True).data, mime_type="image/png")
STREAMED = {"streaming_mode": StreamingMode.SSE}
on_sqlite = pytest.mark.parametrize("backend", ["sqlite"], indirect=True)


@pytest.fixture
def chat(db):
    return db.conversation(CONVERSATION)


def as_json(contents):
    return [one.model_dump(mode="json", by_alias=True, exclude_none=True) for one in contents]


def said(contents):
    return str(as_json(contents))


def assert_windowed(requests, budget=TIGHT.budget):
    for request in map(as_json, requests):
        assert sum(message.estimated_tokens() for message in formats.read("gemini", request)) <= budget
        assert TASK in str(request) and violations("gemini", {"contents": request}) == []


def handing_over(specialist):
    return agent(call("transfer_to_agent", agent_name=specialist.name), name="desk", sub_agents=[specialist])


@pytest.mark.parametrize("provider", ["gemini", "anthropic"])
@on_sqlite
@awaited
async def test_a_request_that_fits_is_the_one_that_adk_would_send(db, provider):
    async def sent(sessions, plugins):
        signed = call(id="c1", number=1).model_copy(update={"thought_signature": b"\xfb\xff"})
        first = [types.Part(text="Hm.", thought=True), signed, call(id="c2", number=2)]
        tracer = agent(first, static_instruction="You trace bags.", instruction="It is Monday.")
        runner = runner_on(sessions, tracer, plugins)
        for words in (TASK, "And now?"):
            await turn(runner, words, PICTURE)
        return tracer.model.requests

    ours = await sent(StoreSessionService(db), [StorePlugin(policy=Policy(50_000, provider))])

    assert ours == await sent(InMemorySessionService(), [])
    assert db.conversation(CONVERSATION).seen(5).exact


@awaited
async def test_each_reply_has_its_model_and_the_record_of_what_it_was_sent(db, chat):
    tracer = agent(*(call(id=f"c{n}", number=n) for n in range(14)), instruction="You trace bags.")
    events = await turn(runner_with(db, tracer, TIGHT), TASK)
    seen = [chat.seen(one.id) for one in events if one.content.role == "model"]

    assert_windowed(tracer.model.requests)
    assert [[types.Content(**one) for one in window.request["contents"]] for window in seen] == tracer.model.requests
    assert seen[-1].exact and seen[-1].cut and "You trace bags." in str(seen[-1].request)
    assert [(spent.key, spent.requests, spent.output_tokens) for spent in db.usage(by="model")] == [
        ("scripted", 15, 150)
    ]


@pytest.mark.parametrize(("provider", "has_ids"), [("gemini", False), ("openai-chat", True)])
@on_sqlite
@awaited
async def test_only_gemini_gets_its_stand_in_signature_and_only_others_get_adks_ids(db, provider, has_ids):
    tracer = agent(*searches(1))
    await turn(runner_with(db, tracer, Policy(900, provider)), TASK)
    _, [made], [answered] = (one.parts for one in tracer.model.requests[-1])

    assert (bool(made.function_call.id), bool(answered.function_response.id)) == (has_ids, has_ids)
    assert bool(made.thought_signature) != has_ids


@pytest.mark.parametrize("root", [lambda tracer: tracer, handing_over], ids=["alone", "after a transfer"])
@on_sqlite
@awaited
async def test_summaries_leave_no_hole_and_outlive_the_process(db, root):
    summarised = []

    async def summarizer(previous, messages):
        summarised.extend(int(n) for n in re.findall(r"Scan (\d+):", str(messages)))
        return f"GIST {len(summarised)}"

    for first in (1, 13):
        tracer = agent(*searches(12, first))
        async with runner_with(db, root(tracer), Policy(1400, "gemini", summarizer=summarizer)) as runner:
            await turn(runner, TASK if first == 1 else "Go on.")
        assert_windowed(tracer.model.requests, 1400)
    last = said(tracer.model.requests[-1])

    assert f"GIST {len(summarised)}" in last
    assert summarised + [int(n) for n in re.findall(r"Scan (\d+):", last)] == list(range(1, 25))


@pytest.mark.parametrize("root", [lambda tracer: tracer, handing_over], ids=["alone", "after a transfer"])
@on_sqlite
@awaited
async def test_the_model_recalls_what_a_marker_names_or_a_query_finds(db, chat, root):
    def by_marker(request):
        return call("recall", ref=re.search(r"m\d+p0", said(request.contents))[0])

    tracer = agent(*searches(14), by_marker, call("recall", query="Scan 2:"), call("recall", ref="m999p0"))
    await turn(runner_with(db, root(tracer), Policy(2400, "gemini", keep_outputs=2, recall=True)), TASK)
    paged, found, missed = (one.output.output["result"] for one in chat.tool_calls(name="recall"))

    assert scan(1) in paged and "Scan 2:" in found and "no tool output" in missed


@pytest.mark.filterwarnings("ignore:ParallelAgent is deprecated")
@on_sqlite
@awaited
async def test_parallel_agents_do_not_see_each_other(db, chat):
    left, right = agent(*searches(12), "LEFT", name="left"), agent(*searches(12, 50), "RIGHT", name="right")
    await turn(runner_with(db, ParallelAgent(name="both", sub_agents=[left, right]), TIGHT), TASK, **STREAMED)

    assert_windowed(left.model.requests + right.model.requests)
    assert not any("Scan 5" + digit in said(one) for one in left.model.requests for digit in "0123456789")
    assert len(chat.tool_calls(status="ok")) == 24


@on_sqlite
@awaited
async def test_what_a_callback_changes_or_the_run_leaves_out_stays_so(db, chat):
    class Meddler(BasePlugin):
        async def before_run_callback(self, *, invocation_context):
            invocation_context.session.events[0].content.parts[0].text = "CENSORED"

    class Censor(BasePlugin):
        async def before_model_callback(self, *, callback_context, llm_request):
            llm_request.contents[0].parts[0].text = "CENSORED"

    for plugins, options, config in [
        ([Censor("censor")], {}, {}),
        ([Meddler("meddler")], {}, {}),
        ([], {"include_contents": "none"}, {}),
        ([], {}, {"get_session_config": GetSessionConfig(num_recent_events=1)}),
    ]:
        chat.delete()
        await turn(runner_with(db, agent()), "SECRET")
        tracer = agent(**options)
        await turn(runner_on(StoreSessionService(db), tracer, [*plugins, StorePlugin(policy=ROOMY)]), TASK, **config)
        assert TASK in said(tracer.model.requests[0]) and "SECRET" not in said(tracer.model.requests[0])


@on_sqlite
@awaited
async def test_instructions_that_ride_in_the_contents_survive_every_cut(db):
    static = content("user", "You trace bags.", PICTURE)
    for budget, instruction in ((1500, static), (1100, "You trace bags.")):
        tracer = agent(*searches(14), instruction="It is Monday.", static_instruction=instruction)
        context = [content("user", "She flies gold.")]
        await turn(runner_with(db, tracer, Policy(budget, "gemini")), TASK, model_input_context=context)

        assert_windowed(tracer.model.requests, budget)
        assert all(said(one).count("Monday") == said(one).count("gold.") == 1 for one in tracer.model.requests)
        assert scan(1) not in said(tracer.model.requests[-1])


@awaited
async def test_a_rewound_turn_leaves_the_window_and_takes_its_summary_along(db, chat):
    tracer = agent("Hello.", *searches(14))
    runner = runner_with(db, tracer, Policy(900, "gemini", summarizer=lambda previous, messages: "GIST"))
    await turn(runner, TASK)
    undone = (await turn(runner, "UNDONE"))[0].invocation_id
    assert "GIST" in said(tracer.model.requests[-1])
    await runner.rewind_async(user_id="ann", session_id="c", rewind_before_invocation_id=undone)
    [last] = await turn(runner, "Again.")

    assert [part.text for one in tracer.model.requests[-1] for part in one.parts] == [TASK, "Hello.", "Again."]
    assert chat.seen(last.id).exact and len(chat.branches(2)) == 2


@on_sqlite
@awaited
async def test_a_pinned_output_stays_in_an_agents_own_view(db, chat):
    tracer = agent(*searches(2), "Not yet.", *searches(12, 3))
    runner = runner_with(db, handing_over(tracer), Policy(1400, "gemini"))
    await turn(runner, TASK)
    chat.pin(chat.tool_calls(name="find")[0].output_position)
    await turn(runner, "Go on.")

    assert scan(1) in said(tracer.model.requests[-1]) and scan(2) not in said(tracer.model.requests[-1])


@on_sqlite
@awaited
async def test_adks_own_compaction_is_respected(db):
    summarizer = LlmEventSummarizer(llm=Scripted(steps=["THEIR GIST"]))
    config = EventsCompactionConfig(compaction_interval=2, overlap_size=0, summarizer=summarizer)
    tracer = agent()
    runner = runner_with(db, tracer, ROOMY, events_compaction_config=config)
    for words in ("FIRST", "SECOND", "THIRD"):
        await turn(runner, words)

    assert "THEIR GIST" in said(tracer.model.requests[-1]) and "FIRST" not in said(tracer.model.requests[-1])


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


@pytest.mark.parametrize(("resumable", "status"), [(False, "error"), (True, "pending")])
@on_sqlite
@awaited
async def test_a_tool_that_ends_the_run_is_an_error_unless_adk_will_run_it_again(db, chat, resumable, status):
    tracer = agent([call(number=1), call("broken")], tools=[find, broken])
    runner = runner_with(db, tracer, ROOMY, resumability_config=ResumabilityConfig(is_resumable=resumable))
    with pytest.raises(OSError, match="stuck"):
        await turn(runner, TASK)
    assert [one.status for one in chat.tool_calls()] == ["ok", status]
    await turn(runner, "And now?")

    assert ("outcome is unknown" if resumable else "The belt is stuck.") in said(tracer.model.requests[-1])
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
