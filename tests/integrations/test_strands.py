"""The session manager, on Strands' real agents. Where Strands' own manager sets the rule, both get the same runs."""

import asyncio
import runpy
import time
import warnings
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from harness.shared import ROOT
from store import AsyncStore, Conflict, InvalidArgument, Message, NotFound, Policy, Text, ToolCall, ToolOutput, Usage
from tests.rules import violations
from tests.samples import prose

pytestmark = pytest.mark.slow

CLAUDE = "us.anthropic.claude-sonnet-4-5-20250929-v1:0"
COUNTS = {"inputTokens": 100, "outputTokens": 10, "totalTokens": 110}
POLICY = Policy(2_000, "bedrock")
on_sqlite = pytest.mark.parametrize("backend", ["sqlite"], indirect=True)
both_ways = pytest.mark.parametrize(
    ("backend", "policy"), [("sqlite", None), ("postgresql", POLICY)], indirect=["backend"]
)


@pytest.fixture
def kit(db, tmp_path):
    """Strands takes seconds to import, so only a test that runs pays for it."""
    import strands
    from strands.session import FileSessionManager

    from store.integrations.strands import StoreSessionManager
    from tests.integrations.agents.strands import Scripted, reply

    def agent(*replies, manager=None, policy=None, config=None, **options):
        script = iter(replies)
        model = Scripted(lambda request: next(script), **{"model_id": CLAUDE, **(config or {})})
        manager = manager or StoreSessionManager(db, "c", policy=policy)
        return strands.Agent(model, session_manager=manager, callback_handler=None, **options)

    def files():
        with warnings.catch_warnings(action="ignore"):
            return FileSessionManager("c", str(tmp_path / "files"))

    @strands.tool
    def find(number: int) -> str:
        """Look for the bag."""
        if number < 0:
            raise ValueError("No such belt.")
        return f"Scan {number}: {prose(60, number)}"

    statuses = []

    @strands.tool(context=True)
    def refund(tool_context) -> str:
        """Pay the customer."""
        tool_context.agent.state.set("answer", tool_context.interrupt("approval"))
        statuses.extend(one.status for one in db.conversation("c").tool_calls(name="refund"))
        return "Paid."

    made = {"agent": agent, "files": files, "tools": [find, refund], "statuses_in_refund": statuses}
    return SimpleNamespace(reply=reply, Manager=StoreSessionManager, tool=strands.tool, **made)


def bare(messages):
    return [(message["role"], message["content"]) for message in messages]


def a_turn_with_media_and_failures(kit, agent):
    thought = {"reasoningContent": {"text": "Hm.", "providerData": {"provider": "other", "sealed": "e30"}}}
    calls = [(f"t{number}", "find", {"number": number}) for number in (1, -1)]
    replies = kit.reply(thought, "Looking.", calls[0], usage=COUNTS), kit.reply(calls[1]), kit.reply("Lisbon.")
    first = agent(*replies, state={"tag": "LX"}, messages=[{"role": "user", "content": [{"text": "Hello."}]}])
    first([{"text": "Mine."}, {"document": {"format": "txt", "name": "tag", "source": {"bytes": b"\xff\x00"}}}])
    first.state.set("seen", [1, None])
    first.model.script = lambda request: kit.reply("Bye.")
    first("Thanks.")
    return first


def a_guardrail(kit, agent):
    blocked = {"redactUserContentMessage": "[input blocked]", "redactAssistantContentMessage": "[output blocked]"}
    first = agent([*kit.reply("The SECRET reply."), {"redactContent": blocked}])
    first("The SECRET question.")
    return first


def a_sliding_window(kit, agent):
    first = agent(*[kit.reply(f"Answer {number}.") for number in range(22)])
    for number in range(22):
        first(f"Question {number}?")
    assert len(first.messages) == 40
    return first


def a_retry_and_a_broken_stream(kit, agent):
    from strands.hooks import AfterModelCallEvent

    def retry(event: AfterModelCallEvent):
        event.retry = event.exception is not None or "Rude" in str(event.stop_response.message)

    broken = [*kit.reply("Half")[:2], OSError("The line is down.")]
    first = agent(kit.reply("Rude.", usage=COUNTS), broken, kit.reply("Polite.", usage=COUNTS), hooks=[retry])
    first("Well?")
    return first


def a_cancel(kit, agent):
    def cancelled():
        yield from kit.reply("Half")[:2]
        first.cancel()
        yield from kit.reply("Half")[2:]

    first = agent(cancelled())
    assert first("Well?").stop_reason == "cancelled"
    return first


def an_approval(kit, agent):
    calls = kit.reply(("t1", "find", {"number": 1}), ("t2", "refund", {}))
    [asked] = agent(calls)("Refund me.").interrupts
    second = agent(kit.reply("Paid."))
    second([{"interruptResponse": {"interruptId": asked.id, "response": "yes"}}])
    return second


def a_direct_call_and_a_structured_answer(kit, agent):
    from pydantic import BaseModel

    class Place(BaseModel):
        city: str

    first = agent(kit.reply("Lisbon."), kit.reply(("t1", "Place", {"city": "Lisbon"})))
    with patch("strands.tools._caller.random.randint", return_value=1):
        first.tool.find(number=1)
    assert first("Where?", structured_output_model=Place).structured_output.city == "Lisbon"
    return first


RUNS = [
    a_direct_call_and_a_structured_answer,
    a_turn_with_media_and_failures,
    a_guardrail,
    a_sliding_window,
    a_retry_and_a_broken_stream,
    a_cancel,
    an_approval,
]


@pytest.mark.parametrize("run", RUNS)
@both_ways
def test_an_agent_comes_back_as_it_was_and_as_strands_own_manager_gives_it(kit, db, run, policy):
    def ours(*replies, **options):
        return kit.agent(*replies, policy=policy, tools=kit.tools, **options)

    def theirs(*replies, **options):
        return kit.agent(*replies, manager=kit.files(), tools=kit.tools, **options)

    live, reference = run(kit, ours), run(kit, theirs)
    restored, expected = ours(), theirs()
    seeded = 1 if run is a_turn_with_media_and_failures else 0  # Strands gives that one its id after it is stored.

    assert restored.messages[seeded:] == live.messages[seeded:]
    assert bare(restored.messages) == bare(expected.messages) == bare(reference.messages)
    state = {"preset": "session", "exclude": ["messages"]}
    assert restored.take_snapshot(**state).data == expected.take_snapshot(**state).data
    assert policy or live.model.requests == reference.model.requests
    replies = [entry for entry in db.conversation("c").entries() if entry.message.role == "assistant"]
    assert not policy or db.conversation("c").seen(replies[-1].id)
    assert "SECRET" not in str(db.conversation("c").entries()) and db.check() == []


@on_sqlite
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_summarizing_manager_is_restored_and_another_kind_gets_the_whole_history(kit):
    from strands.agent.conversation_manager import SummarizingConversationManager

    def agent(*replies):
        manager = SummarizingConversationManager(0.5, preserve_recent_messages=2)
        return kit.agent(*replies, conversation_manager=manager, policy=POLICY)

    first = agent(*map(kit.reply, ["One.", "Two.", "GIST", "Three."]))
    first("One?")
    first("Two?")
    first.conversation_manager.reduce_context(first)
    first("Three?")

    assert "GIST" in str(first.model.requests[-1]) and "One?" not in str(first.model.requests[-1])
    assert agent().messages == first.messages and len(kit.agent(context_manager=False).messages) == 6


@both_ways
def test_usage_is_entered_once_for_each_request_and_a_dropped_reply_is_a_branch(kit, db, policy):
    a_retry_and_a_broken_stream(kit, lambda *replies, **options: kit.agent(*replies, policy=policy, **options))
    inside, beside = ({**COUNTS, "cacheReadInputTokens": 60, "totalTokens": total} for total in (110, 170))
    agent = kit.agent(kit.reply("A", usage=inside), kit.reply("B", usage=beside), policy=policy)
    agent("One.")
    agent("Two.")
    chat = db.conversation("c")

    assert [one.message.text() for one in chat.branches(1)] == ["Rude.", "Half", "Polite."]
    assert [one.usage for one in chat.messages(start=3)[::2]] == [Usage(100, 10, 60), Usage(160, 10, 60)]
    assert [(one.requests, one.failed, one.input_tokens) for one in db.usage()] == [(4, 1, 460)]
    assert db.usage(by="model")[0].key == CLAUDE


def test_a_call_waits_for_approval_and_its_finished_sibling_is_stored(kit, db):
    calls = kit.reply(("t1", "find", {"number": -1}), ("t2", "refund", {}))
    [asked] = kit.agent(calls, tools=kit.tools)("Refund me.").interrupts
    assert [one.status for one in db.conversation("c").tool_calls()] == ["error", "waiting"]

    agent = kit.agent(kit.reply("Paid."), tools=kit.tools, policy=POLICY)
    agent([{"interruptResponse": {"interruptId": asked.id, "response": "yes"}}])

    assert kit.statuses_in_refund == ["running"]
    assert [one.status for one in db.conversation("c").tool_calls()] == ["error", "ok"]
    assert db.conversation("c").info().messages == 4 and db.conversation("c").seen(3).exact


@on_sqlite
def test_after_a_crash_among_parallel_calls_the_finished_output_is_kept_and_the_other_call_is_open(kit, db):
    @kit.tool
    def hang() -> str:
        """Copy the conversation as a crash would now leave it."""
        deadline = time.monotonic() + 30
        while db.conversation("c").tool_call("t1").output is None and time.monotonic() < deadline:
            time.sleep(0.01)
        db.conversation("c").fork("crashed")
        return ""

    calls = kit.reply(("t1", "find", {"number": 1}), ("t2", "hang", {}))
    kit.agent(calls, kit.reply("Done."), tools=[*kit.tools, hang])("Go.")
    agent = kit.agent(kit.reply("Yes."), manager=kit.Manager(db, "crashed"), tools=kit.tools)
    agent("Still there?")

    assert all(words in str(agent.model.requests) for words in ("Scan 1", "Tool was interrupted."))
    assert [one.status for one in db.conversation("crashed").tool_calls()] == ["ok", "running"]


@on_sqlite
def test_a_conversation_that_another_began_goes_on_with_its_open_call_left_pending(kit, db):
    first, second = ToolCall("find", {}, "a"), ToolCall("find", {}, "b")
    said = [Message("system", "Be kind."), Message("user", "Bag?"), Message("assistant", [first])]
    db.conversation("c").append([*said, Message("tool", [ToolOutput("find", "Oslo", call_id="a")])])
    db.conversation("c").append(Message("assistant", [Text("Again."), second]))
    agent = kit.agent(kit.reply("Oslo."), tools=kit.tools)
    agent("Well?")

    assert len(agent.messages) == 7 and bare(kit.agent().messages) == bare(agent.messages)
    assert [one.status for one in db.conversation("c").tool_calls()] == ["ok", "pending"]


@pytest.mark.parametrize("backend", ["postgresql"], indirect=True)
def test_a_policy_summarises_records_marks_and_recalls(kit, db):
    async def summarize(previous, messages):
        return "GIST"

    policy = Policy(2_500, "anthropic", summarizer=summarize, recall=True)
    steps = [kit.reply((f"t{number}", "find", {"number": number})) for number in range(24)]
    replies = *steps, kit.reply(("r", "recall", {"ref": "m1p0"})), kit.reply("Done.")
    manager = kit.Manager(AsyncStore(db), "c", policy=policy)
    agent = kit.agent(*replies, manager=manager, tools=kit.tools, system_prompt="Trace bags.")
    agent("Where is my bag?")
    chat, last = db.conversation("c"), agent.model.requests[-1]

    assert "GIST" in str(last) and "Where is my bag?" in str(last) and "Scan 1:" not in str(last)
    assert chat.tool_call("r").output.output.startswith("Scan 0:")
    assert "cachePoint" in last["system"][-1] and "cachePoint" in last["messages"][-1]["content"][-1]
    assert chat.seen(51).exact and chat.seen(51).request["messages"] == last["messages"]
    assert [violations("bedrock", request) for request in agent.model.requests] == [[]] * 26


@on_sqlite
@pytest.mark.parametrize("config", [{"model_id": "llama3"}, {"cache_config": {"strategy": "auto"}}])
def test_a_model_that_takes_no_marks_or_places_its_own_gets_none(kit, config):
    agent = kit.agent(kit.reply("Hi."), policy=POLICY, config=config, system_prompt="Trace bags.")
    agent("Hello.")

    assert "cachePoint" not in str(agent.model.requests)


@on_sqlite
def test_what_other_middleware_adds_or_masks_reaches_the_model(kit, db):
    from strands.middleware import InvokeModelStage
    from strands.vended_plugins.context_injector import ContextInjector

    def mask(context):
        context.messages[0]["content"] = [{"text": "My card is [card]."}]
        return context

    agent = kit.agent(*[kit.reply("Noted.")] * 3, policy=POLICY, plugins=[ContextInjector(lambda _: "It is noon.")])
    agent("My card is 4111.")
    agent("What time is it?")
    agent.add_middleware(InvokeModelStage.Input, mask)
    agent("And my card?")
    _, added, masked = agent.model.requests

    assert str(added).count("It is noon.") == 1 and "noon" in added["messages"][-1]["content"][-1]["text"]
    assert "[card]" in str(masked) and "4111" not in str(masked)
    assert db.conversation("c").seen(3) and not db.conversation("c").seen(5)
    assert "noon" not in str(db.conversation("c").messages())


@on_sqlite
def test_a_request_that_is_too_long_is_shrunk_and_sent_again(kit, db):
    from strands.types.exceptions import ContextWindowOverflowException

    db.conversation("c").append([Message(("user", "assistant")[n % 2], prose(60, n)) for n in range(30)])
    agent = kit.agent([ContextWindowOverflowException("Trop long.")], kit.reply("Hi."), policy=POLICY)
    agent("Hello.")
    refused, taken = agent.model.requests

    assert len(taken["messages"]) < len(refused["messages"]) and len(agent.messages) == 32


@both_ways
def test_a_reply_is_a_draft_while_it_streams_and_another_can_stop_it(kit, db, policy):
    chat, drafts = db.conversation("c"), []

    async def main():
        async for event in kit.agent(kit.reply("In ", "Lisbon."), policy=policy).stream_async("Where?"):
            if "data" in event:
                drafts.append(chat.draft()[0].text())
                chat.interrupt()

    with pytest.raises(Conflict):
        asyncio.run(main())

    assert drafts == ["In "] and chat.messages()[-1].stop_reason == "interrupted"
    assert bare(kit.agent().messages)[1:] == [("assistant", [{"text": "In "}])]


def test_a_sub_agent_is_a_child_that_is_linked_to_its_call(kit, db):
    manager = kit.Manager(db, "c", owner="ann")
    helper = kit.agent(kit.reply("Lisbon."), manager=manager, agent_id="research", name="research")
    replies = kit.reply(("t1", "research", {"input": "Read the log."})), kit.reply("Done.")
    kit.agent(*replies, manager=manager, tools=[helper.as_tool(preserve_context=True)])("Where?")
    [child] = db.conversation("c").children()

    assert (child.child_name, child.parent_call, child.owner) == ("research", "m1p0", "ann")
    assert kit.agent(agent_id="research").messages == helper.messages != []


@pytest.mark.parametrize(("backend", "kind"), [("sqlite", "graph"), ("postgresql", "swarm")], indirect=["backend"])
def test_a_graph_or_a_swarm_resumes_after_an_interrupt_as_with_strands_own_manager(kit, db, kind):
    from strands import Agent
    from strands.multiagent import GraphBuilder, Swarm

    from tests.integrations.agents.strands import Scripted

    def team(manager, *replies):
        script = iter(replies)
        clerk = Agent(Scripted(lambda _: next(script)), name="clerk", tools=kit.tools, callback_handler=None)
        if kind == "swarm":
            return Swarm([clerk], session_manager=manager)
        builder = GraphBuilder()
        builder.add_node(clerk, "clerk")
        builder.set_max_node_executions(5)
        builder.set_session_manager(manager)
        return builder.build()

    def outcome(manager):
        [asked] = team(manager(), kit.reply(("t", "refund", {})))("Refund me.").interrupts
        answer = {"interruptResponse": {"interruptId": asked.id, "response": "yes"}}
        result = team(manager(), kit.reply("Paid."))([answer])
        return result.status.value, str(result.results["clerk"].result).strip()

    assert outcome(lambda: kit.Manager(db, "c")) == outcome(kit.files) == ("completed", "Paid.")


@on_sqlite
def test_what_cannot_work_is_refused_at_once(kit, db):
    from strands.types.exceptions import SessionException

    manager = kit.Manager(db, "c")
    kit.agent(manager=manager)

    with pytest.raises(SessionException, match="another agent_id"):
        kit.agent(manager=manager)
    with pytest.raises(InvalidArgument, match="context_manager=False"):
        kit.agent(context_manager="auto")
    with pytest.raises(InvalidArgument, match="owner is None"):
        kit.Manager(db, "c", owner=None)


def test_the_example_runs_twice_and_remembers(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        runpy.run_path(str(ROOT / "examples/strands_agent.py"), run_name="__main__")

    assert capsys.readouterr().out.splitlines()[-1] == "8 messages; the calls are ['ok', 'ok']"


@both_ways
def test_an_agent_that_outlives_its_run_takes_in_a_redaction_and_stops_at_an_erasure(kit, db, policy):
    agent = kit.agent(*[kit.reply("Noted.")] * 2, policy=policy, state={"key": "sk-4242"})
    agent("It is sk-4242.")
    db.conversation("c").redact("sk-4242")
    agent("And now?")

    assert "sk-4242" not in str([agent.model.requests[-1], agent.messages, agent.state.get()])
    assert db.conversation("c").preview_redact("sk-4242")[0].places == {} and len(agent.messages) == 4

    db.conversation("c").delete()
    with pytest.raises(NotFound, match="Make a new agent"):
        agent("Still there?")
    assert db.conversations() == []


@on_sqlite
def test_each_request_of_a_run_extends_the_one_before(kit, db):
    steps = [kit.reply((f"t{number}", "find", {"number": number}), usage=COUNTS) for number in range(3)]
    kit.agent(*steps, kit.reply("Done."), policy=Policy(50_000, "bedrock"), tools=kit.tools)("Go.")

    assert [request.cache_miss for request in db.requests()] == [None, None, None, "first"]


@pytest.mark.parametrize("policy", [None, Policy(5000, "bedrock")])
def test_the_bill_has_what_bedrock_caches_for_an_hour(kit, db, policy):
    counts = {"inputTokens": 10, "outputTokens": 5, "totalTokens": 115, "cacheWriteInputTokens": 100}
    counts["cacheDetails"] = [{"ttl": "1h", "inputTokens": 60}, {"ttl": "5m", "inputTokens": 40}]
    kit.agent(kit.reply("Hi.", usage=counts), policy=policy)("Hello.")

    assert [request.usage for request in db.requests()] == [Usage(110, 5, 0, 100, 60)]


@both_ways
@pytest.mark.parametrize("others", [["user"], ["user", "assistant"]])
def test_a_reply_is_found_though_another_worker_has_appended_straight_after_it(db, kit, policy, others):
    from store.integrations.strands.history import AgentHistory

    def hold_reply(history, final, original=AgentHistory.hold_reply):
        db.conversation("c").append([Message(role, f"Another {role}.") for role in others], requests=[])
        original(history, final)

    with patch.object(AgentHistory, "hold_reply", hold_reply):
        kit.agent(kit.reply("In Lisbon.", usage=COUNTS), policy=policy)("Where is it?")

    said = [message.text() for message in db.conversation("c").messages()]
    assert said == ["Where is it?", "In Lisbon.", *(f"Another {role}." for role in others)]
    assert len(db.requests()) == 1
