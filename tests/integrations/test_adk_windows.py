"""What `StorePlugin` sends to the model, on ADK's real runner."""

import re

import pytest
from google.adk.agents import ParallelAgent
from google.adk.apps.app import EventsCompactionConfig
from google.adk.apps.llm_event_summarizer import LlmEventSummarizer
from google.adk.memory.base_memory_service import BaseMemoryService, SearchMemoryResponse
from google.adk.memory.memory_entry import MemoryEntry
from google.adk.plugins import BasePlugin
from google.adk.sessions import InMemorySessionService
from google.adk.sessions.base_session_service import GetSessionConfig
from google.adk.tools import preload_memory
from google.genai import types

from store import Policy
from store.integrations.adk import StorePlugin, StoreSessionService
from tests.integrations.adk_runs import (
    CONVERSATION,
    PICTURE,
    ROOMY,
    STREAMED,
    TASK,
    TIGHT,
    Scripted,
    agent,
    assert_windowed,
    awaited,
    call,
    content,
    on_sqlite,
    runner_on,
    runner_with,
    said,
    searches,
    turn,
)
from tests.integrations.agents import scan

pytestmark = pytest.mark.slow


@pytest.fixture
def chat(db):
    return db.conversation(CONVERSATION)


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


@pytest.mark.parametrize("root", [lambda tracer: tracer, handing_over], ids=["alone", "after a transfer"])
@pytest.mark.parametrize("static", [None, "You trace bags.", ["You trace bags.", PICTURE]])
@on_sqlite
@awaited
async def test_memories_and_instructions_stay_where_adk_puts_them_and_are_never_cut(db, chat, root, static):
    class Memory(BaseMemoryService):
        async def add_session_to_memory(self, session):
            raise NotImplementedError

        async def search_memory(self, **query):
            return SearchMemoryResponse(memories=[MemoryEntry(content=content("user", "She flies gold."))])

    async def sent(sessions, plugins):
        tracer = agent(*searches(24), instruction="It is Monday.", static_instruction=static)
        tracer.tools.append(preload_memory)
        runner = runner_on(sessions, root(tracer), plugins)
        runner.memory_service = Memory()
        return (await turn(runner, TASK))[-1], tracer.model.requests

    last, ours = await sent(StoreSessionService(db), [StorePlugin(policy=Policy(1900, "gemini"))])
    _, adks = await sent(InMemorySessionService(), [])

    assert ours[0] == adks[0] and ours[-1][-2:] == adks[-1][-2:] and scan(1) not in said(ours[-1])
    assert all(said(request).count("gold.") == 1 and TASK in said(request) for request in ours)
    assert root is handing_over or chat.seen(last.id).exact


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
