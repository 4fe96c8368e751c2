"""LangGraph stores checkpoints in the background. What is stored and sent must not depend on when they land."""

import asyncio
import itertools
import os
import signal

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import PIIMiddleware
from langchain_core.messages import HumanMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import MessagesState
from langgraph.types import Command, interrupt

from store import Store
from store.integrations.langchain import StoreMiddleware
from store.integrations.langgraph import StoreSaver
from tests.durability.processes import context
from tests.integrations.langgraph_graphs import THREAD, Lag, Lagging, Witnessed, find, line, on_sqlite, said
from tests.integrations.test_langchain_policy import InTurn, Model, calling
from tests.integrations.test_langgraph_windows import POLICY, Scripted

pytestmark = pytest.mark.slow
either_way = pytest.mark.parametrize("awaited", [False, True], ids=["invoke", "ainvoke"])


def invoke(graph, given, config=THREAD, *, awaited=False, **options):
    given = {"messages": [HumanMessage(given, id=given[0])]} if isinstance(given, str) else given
    return asyncio.run(graph.ainvoke(given, config, **options)) if awaited else graph.invoke(given, config, **options)


def refund(tag: str) -> str:
    """Pay for a bag."""
    return interrupt("May I?")


def story(db, saver, **options):
    """A pause beside a tool that finishes, a new reply, an edited prompt, and a return to the first future."""
    chat, paths = db.conversation("t"), []

    class Counted(Scripted):
        def _generate(self, *arguments, **options):
            getattr(saver, "asked", list)()
            return super()._generate(*arguments, **options)

    middleware = [InTurn("find"), StoreMiddleware(db, policy=POLICY)]
    graph = create_agent(Counted(names=["refund", "find"]), [refund, find], middleware=middleware, checkpointer=saver)

    def go(given, config=THREAD, **changes):
        invoke(graph, given, config, **options | changes)
        paths.append(said(chat))
        return graph.get_state(THREAD).config

    go("A")
    # A run that is saved on exit leaves no checkpoint before its reply, so this one stops there.
    before_reply = go(Command(resume="Paid."), interrupt_before=["model"])
    first_future = go(None)
    go(None, before_reply)
    go("A2")
    go("B", first_future)

    paused = ["ToolCall", "ToolOutput"]
    answered = ["A", *paused, "ToolOutput", "Saw 4"]
    assert paths[0] == ["A", *paused] and paths[2:] == [answered, answered, ["A2", *paused], [*answered, "B", *paused]]
    assert [entry.branches for entry in chat.entries()] == [2, 1, 1, 1, 2, 1, 1, 1]
    assert [call.status for call in chat.tool_calls()] == ["ok", "ok", "waiting", "ok"]
    assert all(chat.seen(position).exact for position in (1, 4, 6)) and db.usage()[0].requests == 5


@either_way
@pytest.mark.parametrize(
    ("durability", "held", "by"),
    [
        *itertools.product(["sync", "async", "exit"], [(), ("put", "put_writes")], [1]),
        *itertools.product(["async"], [("put",), ("put_writes",)], [1, 2]),
    ],
    ids=str,
)
def test_the_conversation_is_the_same_whenever_checkpoints_land(db, awaited, durability, held, by):
    saver = Lagging(db)
    saver.held, saver.by = held, by

    story(db, saver, awaited=awaited, durability=durability)

    saver.assert_reads_back()


@on_sqlite
@either_way
def test_the_conversation_is_the_same_with_another_checkpointer(db, awaited):
    story(db, InMemorySaver(), awaited=awaited)


@on_sqlite
@either_way
@pytest.mark.parametrize("held", [(), ("put",)], ids=str)
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_masked_prompt_is_stored_alike_whenever_checkpoints_land(db, awaited, held, is_nested):
    saver = Lagging(db)
    saver.held = held
    middleware = [PIIMiddleware("email"), StoreMiddleware(db, policy=POLICY)]
    agent = create_agent(Model(replies=["1"]), middleware=middleware, checkpointer=None if is_nested else saver)
    graph = line(MessagesState, agent).compile(checkpointer=saver) if is_nested else agent

    invoke(graph, "ann@example.org", {**THREAD, "max_concurrency": 1}, awaited=awaited)

    chat = db.conversation("t")
    assert said(chat) == ["[REDACTED_EMAIL]", "1"] and len(chat.branches(0)) == 2 and chat.children() == []
    saver.assert_reads_back()


@on_sqlite
@pytest.mark.parametrize("node", ["blocking", "blocking in an awaited graph", "awaited"])
def test_a_nodes_window_has_its_record_after_time_travel(db, node):
    saver, model = Lagging(db), Model(replies=list("123"))
    saver.held = ("put",)

    def answer(state, config):
        return {"messages": [model.invoke(saver.window(state["messages"], config, POLICY))]}

    async def awaited_answer(state, config):
        return {"messages": [model.invoke(await saver.awindow(state["messages"], config, POLICY))]}

    graph = line(MessagesState, awaited_answer if node == "awaited" else answer).compile(checkpointer=saver)
    invoke(graph, "A", awaited=node != "blocking")
    then = graph.get_state(THREAD).config
    invoke(graph, "B", awaited=node != "blocking")
    invoke(graph, "C", then, awaited=node != "blocking")

    assert [message.text() for message in db.conversation("t").seen(3).messages] == ["A", "1", "C"]


@on_sqlite
def test_an_agent_that_blocks_the_event_loop_of_its_outer_graph_does_not_wait_for_it(db):
    saver = Witnessed(db)
    agent = create_agent(Scripted(names=["find"]), [find], middleware=[StoreMiddleware(db, policy=POLICY)])

    async def blocking(state):
        return agent.invoke(state)

    graph = line(MessagesState, blocking).compile(checkpointer=saver)
    invoke(graph, "A", awaited=True)
    then = graph.get_state(THREAD).config
    invoke(graph, "B", awaited=True)
    invoke(graph, "C", then, awaited=True)

    step = ["ToolCall", "ToolOutput"]
    assert said(db.conversation("t")) == ["A", *step, "Saw 3", "C", *step, "Saw 7"]
    saver.assert_reads_back()


@on_sqlite
@either_way
def test_no_tool_runs_if_the_checkpoint_with_its_call_cannot_be_stored(db, awaited):
    class Failing(InMemorySaver):
        def put(self, config, checkpoint, *others):
            if len(checkpoint["channel_values"].get("messages", ())) == 2:
                raise OSError("The disk is full.")
            return super().put(config, checkpoint, *others)

        async def aput(self, *arguments):
            await asyncio.sleep(0.05)
            return self.put(*arguments)

    def pay() -> str:
        """Pays."""
        paid.append(True)

    paid = []
    agent = create_agent(
        Model(replies=[calling("pay")]), [pay], middleware=[StoreMiddleware(db)], checkpointer=Failing()
    )
    with pytest.raises(OSError, match="disk is full"):
        invoke(agent, "A", awaited=awaited)

    assert paid == []


def pay() -> str:
    """Pays, and dies."""
    os.kill(os.getpid(), signal.SIGKILL)


def be_killed(target, options):
    class Slow(Lag, StoreSaver):
        held, quiet = ("put", "put_writes"), 0.2

    with Store(target) as db:
        model = Model(replies=[calling("find", tag="LX"), calling("pay")])
        invoke(
            create_agent(model, [find, pay], middleware=[StoreMiddleware(db)], checkpointer=Slow(db)), "B", **options
        )


@either_way
@pytest.mark.parametrize(
    ("killed", "next"), [("sync", "async"), ("async", "async"), ("exit", "async"), ("exit", "exit")]
)
def test_after_a_kill_in_a_tool_the_model_is_told_that_it_may_have_run(db, target, awaited, killed, next):
    saver, chat, model = StoreSaver(db), db.conversation("t"), Model(replies=list("123"))
    agent = create_agent(model, middleware=[StoreMiddleware(db)], checkpointer=saver)
    invoke(agent, "A")
    process = context.Process(target=be_killed, args=(target, {"awaited": awaited, "durability": killed}))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL

    for prompt in "CD":
        state = invoke(agent, prompt, awaited=awaited, durability=next)

        sent = model.requests[-1][0]
        assert [message.text for message in sent[:5]] == ["A", "1", "B", "", "Bag LX is in Lisbon."]
        assert sent[6].tool_call_id == "pay" and "unknown" in sent[6].text
    assert said(chat) == [*"A1B", "ToolCall", "ToolOutput", "ToolCall", *"C2D3"]
    assert [message.id for message in state["messages"]] == [entry.id for entry in chat.entries()]
    assert [call.status for call in chat.tool_calls()] == ["ok", "running"] and db.check() == []
