import asyncio

import pytest
from pydantic_ai import Agent, CallDeferred, DeferredToolRequests, DeferredToolResults
from pydantic_ai import messages as m
from pydantic_ai.models.function import DeltaThinkingPart, DeltaToolCall, FunctionModel

from store import Conflict, Policy
from store.integrations.pydantic_ai import StoreCapability
from tests.samples import task, user

pytestmark = pytest.mark.parametrize("backend", ["sqlite"], indirect=True)

POLICY = Policy(2000, "anthropic")


def agent_of(db, *replies, policy=POLICY, seen=None, **options):
    """A reply is a list of parts, or if it is streamed, of pieces. A function among those is called at that point."""
    left, seen = list(replies), [] if seen is None else seen

    def reply(messages, info):
        seen.append((messages, info))
        return m.ModelResponse(left.pop(0) if left else [m.TextPart("Done.")])

    async def stream(messages, info):
        for piece in left.pop(0):
            if callable(piece):
                piece()
            else:
                yield piece

    return Agent(
        FunctionModel(reply, stream_function=stream), capabilities=[StoreCapability(db, policy=policy)], **options
    )


def calling(*names, **args):
    return [m.ToolCallPart(name, args, name) for name in names]


def statuses(db):
    return [one.status for one in db.conversation("c").tool_calls()]


def test_the_model_can_recall_what_was_cut_in_its_own_conversation(db):
    seen, policy = [], Policy(2000, "anthropic", recall=True, keep_user=0)
    agent = agent_of(db, *[calling("recall", query="my tag"), [m.TextPart("Done.")]] * 2, policy=policy, seen=seen)
    for id in ("LX-1", "LX-2"):
        db.conversation(id).append([user(f"My tag is {id}."), *task(40)])
        agent.run_sync("Which?", conversation_id=id)

        assert f"My tag is {id}." in db.conversation(id).tool_call("recall").output.output
    assert [tool.name for tool in seen[0][1].function_tools] == ["recall"] and "My tag" not in str(seen[0][0])


@pytest.mark.parametrize(
    ("policy", "settings", "expected"),
    [
        (POLICY, None, True),
        (POLICY, {"cache": "1h"}, "1h"),
        (Policy(2000, "anthropic", cache=False), None, None),
        (Policy(2000, "openai-chat"), None, None),
    ],
)
def test_the_cache_is_switched_on_for_a_provider_that_needs_marks(db, monkeypatch, policy, settings, expected):
    request, sent = FunctionModel.request, []
    monkeypatch.setattr(FunctionModel, "request", lambda *given: sent.append(given[2] or {}) or request(*given))
    agent_of(db, policy=policy).run_sync("Go.", model_settings=settings)

    assert [one.get("cache") for one in sent] == [expected]


@pytest.mark.parametrize(("approved", "status"), [(True, "ok"), (False, "error")])
def test_a_call_waits_for_approval_and_one_that_runs_elsewhere_is_running(db, approved, status):
    agent = agent_of(db, calling("refund", "ship"), output_type=[str, DeferredToolRequests])
    agent.tool_plain(name="refund", requires_approval=True)(lambda: statuses(db)[0])

    @agent.tool_plain
    def ship():
        raise CallDeferred

    agent.run_sync("Go.", conversation_id="c")
    assert statuses(db) == ["waiting", "running"]
    results = DeferredToolResults(approvals={"refund": approved}, calls={"ship": "Shipped."})
    agent.run_sync(deferred_tool_results=results, conversation_id="c")

    assert statuses(db) == [status, "ok"]
    assert not approved or db.conversation("c").tool_call("refund").output.output == "running"


def test_a_tool_that_raises_is_an_error_and_its_finished_sibling_is_kept(db):
    seen = []
    agent = agent_of(db, calling("pay", "scan"), seen=seen)
    agent.tool_plain(name="pay", sequential=True)(lambda: "PAID")
    agent.tool_plain(name="scan", sequential=True)(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        agent.run_sync("Go.", conversation_id="c")
    agent.run_sync("And?", conversation_id="c")

    assert statuses(db) == ["ok", "error"] and db.conversation("c").info().messages == 6
    assert "PAID" in str(seen[-1][0]) and "unknown" not in str(seen[-1][0])


async def by_text(agent):
    async with agent.run_stream("Go.", conversation_id="c") as result:
        async for _ in result.stream_text(debounce_by=None):
            pass


async def by_events(agent):
    async with agent.run_stream_events("Go.", conversation_id="c") as events:
        async for _ in events:
            pass


@pytest.mark.parametrize("read", [by_text, by_events])
def test_a_streamed_reply_is_a_draft_and_is_stored_once(db, read):
    chat, drafts = db.conversation("c"), []
    thought = {0: DeltaThinkingPart(content="Hm.")}
    call = [{1: DeltaToolCall("find", '{"tag"', tool_call_id="a")}, {1: DeltaToolCall(json_args=": 1}")}]
    look = [lambda: drafts.extend(chat.draft())]
    agent = agent_of(db, [thought, *call, *look], ["In ", "Lis", *look, "bon."])
    agent.tool_plain(name="find")(lambda tag: "FOUND")
    asyncio.run(read(agent))

    assert (drafts[0].thoughts(), drafts[0].tool_calls()[0].args, drafts[1].text()) == ("Hm.", {"tag": 1}, "In Lis")
    assert [one.text() for one in chat.messages()] == ["Go.", None, None, "In Lisbon."] and statuses(db) == ["ok"]
    assert chat.draft() == [] and chat.seen(1).exact and chat.seen(3).exact and len(chat.branches(3)) == 1


@pytest.mark.parametrize("read", [by_text, by_events])
@pytest.mark.parametrize("error", [Conflict, ZeroDivisionError])
def test_a_stream_that_is_stopped_or_fails_is_kept_as_far_as_it_came(db, read, error):
    chat = db.conversation("c")
    agent = agent_of(db, ["In ", "Lis", chat.interrupt if error is Conflict else lambda: 1 / 0, "bon."])
    with pytest.raises(error):
        asyncio.run(read(agent))
    agent.run_sync("And?", conversation_id="c")

    assert [one.text() for one in chat.messages()] == ["Go.", "In Lis", "And?", "Done."]
    assert chat.messages()[1].stop_reason == "interrupted"


def test_an_agent_that_a_tool_starts_is_a_child_unless_it_names_a_conversation(db):
    inner, outer = agent_of(db), agent_of(db, calling("ask"))

    @outer.tool
    async def ask(ctx):
        return [(await inner.run("Look.", conversation_id=id)).output for id in (None, ctx.conversation_id, "own")]

    outer.run_sync("Go.", conversation_id="c")

    chat = db.conversation("c")
    assert [(one.parent_call, one.messages) for one in chat.children()] == [(chat.tool_call("ask").ref, 2)] * 2
    assert {info.id: info.messages for info in db.conversations()} == {"c": 4, "own": 2}


def test_sub_agents_that_name_their_callers_conversation_are_children_too(db):
    def reply(messages, info):
        [prompt] = messages[0].parts
        calls = len(messages) == 1 and prompt.content != "2"
        return m.ModelResponse(calling("ask", depth=int(prompt.content) + 1) if calls else [m.TextPart("Done.")])

    capability = StoreCapability(db, policy=POLICY, conversation=lambda ctx: ctx.deps)
    agent = Agent(FunctionModel(reply), capabilities=[capability])

    @agent.tool
    async def ask(ctx, depth: int):
        return (await agent.run(str(depth), deps=ctx.deps)).output

    agent.run_sync("0", deps="c")

    [child] = db.conversation("c").children()
    [grandchild] = db.conversation(child.id).children()
    assert (db.conversation("c").info().messages, child.messages, grandchild.messages) == (4, 4, 2)


@pytest.mark.parametrize(("last", "status"), [("final_result", "ok"), ("refund", "waiting")])
def test_run_stream_keeps_the_outputs_of_the_step_that_ends_it(db, last, status):
    calls = [{1: DeltaToolCall("pay", "{}", tool_call_id="pay")}, {2: DeltaToolCall(last, '{"response": 1}')}]
    agent = agent_of(db, calls, output_type=[int, DeferredToolRequests], end_strategy="exhaustive")
    agent.tool_plain(name="pay")(lambda: "PAID")
    agent.tool_plain(name="refund", requires_approval=True)(lambda response: "REFUNDED")

    async def main():
        async with agent.run_stream("Go.", conversation_id="c") as result:
            await result.get_output()
        return [part.content for part in result.all_messages()[-1].parts]

    outputs = asyncio.run(main())

    assert statuses(db) == ["ok", status]
    assert {one.output.output for one in db.conversation("c").tool_calls(status="ok")} == set(outputs)


def test_a_call_that_run_stream_skips_is_void(db):
    calls = [{1: DeltaToolCall("final_result", '{"response": 1}')}, {2: DeltaToolCall("refund", "{}")}]
    agent = agent_of(db, calls, output_type=int, end_strategy="early")
    agent.tool_plain(name="refund")(lambda: "REFUNDED")

    async def main():
        async with agent.run_stream("Go.", conversation_id="c") as result:
            await result.get_output()

    asyncio.run(main())

    assert statuses(db) == ["ok", "void"]
