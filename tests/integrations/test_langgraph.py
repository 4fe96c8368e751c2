"""Real graphs on `StoreSaver`. Each checkpoint must read back as it does from LangGraph's own saver."""

import asyncio
import dataclasses
import datetime
import functools
import operator
import random
from typing import Annotated, Any, TypedDict

import pytest
from langchain_core.documents import Document
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, SystemMessage, ToolMessage
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Command, Overwrite, Send, interrupt

from store import AsyncStore, render_html
from store.integrations.langgraph import StoreSaver
from tests.integrations.langgraph_graphs import (
    THREAD,
    DeltaState,
    Lagging,
    Witnessed,
    agent,
    ask,
    find,
    in_state,
    line,
    on_sqlite,
    said,
    turn,
)

pytestmark = pytest.mark.slow


class AddedState(TypedDict):
    messages: Annotated[list, operator.add]


@pytest.fixture
def saver(db):
    saver = Lagging(db)
    yield saver
    saver.assert_reads_back()


@pytest.fixture
def chat(db):
    return db.conversation("t")


def test_all_of_the_conformance_suite_passes(db):
    @checkpointer_test(name="StoreSaver")
    async def savers():
        yield StoreSaver(db)

    results = asyncio.run(validate(savers)).results.values()

    assert [failure for result in results for failure in result.failures] == []
    assert sum(result.tests_passed for result in results) == 81


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
@pytest.mark.parametrize("state", [MessagesState, DeltaState])
def test_a_thread_is_a_conversation_whose_messages_are_stored_once(db, saver, chat, state, durability):
    graph = agent(state).compile(checkpointer=saver)
    db.enable_search()
    ask(graph, "LX-1", durability=durability)
    messages = ask(graph, "LX-2", durability=durability)["messages"]

    assert said(chat) == turn("LX-1", 1) + turn("LX-2", 2)
    assert [entry.id for entry in chat.entries()] == [message.id for message in messages]
    assert chat.tool_call(messages[2].tool_call_id).output.output == "Bag LX-1 is in Lisbon."
    assert [hit.position for hit in db.search("Lisbon")] == [6, 2]
    assert [(spend.requests, spend.input_tokens) for spend in db.usage()] == [(4, 400)]
    assert "Answer 2" in render_html(chat)
    assert not any(words in in_state(chat) for words in ("LX-", "Answer"))
    assert agent(state).compile(checkpointer=StoreSaver(db)).get_state(THREAD).values["messages"] == messages


def test_an_awaited_graph_runs_on_an_async_store(target, chat):
    async def main():
        async with AsyncStore(target) as db:
            graph = agent(DeltaState).compile(checkpointer=StoreSaver(db))
            for prompt in ("LX-1", "LX-2"):
                await graph.ainvoke({"messages": [HumanMessage(prompt)]}, THREAD)
            return [len(one.values["messages"]) async for one in graph.aget_state_history(THREAD, limit=6)]

    assert asyncio.run(main()) == [8, 7, 6, 5, 4, 4]
    assert said(chat) == turn("LX-1", 1) + turn("LX-2", 2)


def test_an_interrupted_call_is_pending_until_another_saver_resumes_it(db, chat):
    def refund(tag: str) -> str:
        """Pay for a bag."""
        return f"Paid {interrupt({'tag': tag})}."

    ask(agent(tool=refund).compile(checkpointer=StoreSaver(db)), "LX-1")
    graph = agent(tool=refund).compile(checkpointer=StoreSaver(db))

    assert [one.status for one in chat.tool_calls()] == ["pending"]
    assert [one.value for one in graph.get_state(THREAD).interrupts] == [{"tag": "LX-1"}]
    graph.invoke(Command(resume=40), THREAD)
    assert [one.output.output for one in chat.tool_calls()] == ["Paid 40."]


@pytest.mark.parametrize("state", [MessagesState, DeltaState])
def test_time_travel_makes_a_branch_and_the_old_future_can_go_on(db, saver, chat, state):
    graph = agent(state).compile(checkpointer=saver)
    ask(graph, "LX-1")
    newest, before_answer, *_ = graph.get_state_history(THREAD)

    graph.invoke(None, before_answer.config)
    assert said(chat) == turn("LX-1", 2)
    assert [entry.message.text() for entry in chat.branches(3)] == ["Answer 1", "Answer 2"]

    ask(graph, "LX-2", newest.config)
    assert said(chat) == turn("LX-1", 1) + turn("LX-2", 3)
    assert db.usage()[0].requests == 5


def test_rewriting_the_newest_message_makes_a_branch_and_is_not_paid_twice(db, saver, chat):
    graph = agent().compile(checkpointer=saver, interrupt_before=["tools"])
    call = ask(graph, "LX-1")["messages"][-1]

    call.tool_calls[0]["args"]["tag"] = "LX-9"
    graph.update_state(THREAD, {"messages": [call]})
    graph.invoke(None, THREAD)

    assert [entry.message.tool_calls()[0].args["tag"] for entry in chat.branches(1)] == ["LX-1", "LX-9"]
    assert chat.tool_calls()[0].output.output == "Bag LX-9 is in Lisbon."
    assert db.usage()[0].input_tokens == 200


@on_sqlite
def test_a_message_that_a_node_changes_in_place_is_stored_as_changed(saver, chat):
    def shout(state):
        state["messages"][-1].content = state["messages"][-1].content.upper()
        return {"messages": state["messages"][-1:]}

    ask(line(MessagesState, shout).compile(checkpointer=saver), "hello", durability="sync")

    assert [entry.message.text() for entry in chat.branches(0)] == ["hello", "HELLO"]


@on_sqlite
@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
@pytest.mark.parametrize(
    "change",
    [
        lambda message: setattr(message, "content", "Changed"),
        lambda message: setattr(message, "surplus", 1),
        lambda message: message.additional_kwargs.update(seen=True),
        lambda message: message.tool_calls[0]["args"].update(tag="LX-9"),
    ],
)
def test_an_older_message_that_is_changed_in_place_and_not_returned_reads_back_changed(db, change, durability):
    saver = StoreSaver(db)
    ask(agent().compile(checkpointer=saver), "LX-1")
    steps = [lambda _: {"messages": [AIMessage("Step")]}] * 3
    graph = line(MessagesState, *steps, lambda state: change(state["messages"][1]), *steps)

    messages = ask(graph.compile(checkpointer=saver), "Go", durability=durability)["messages"]

    assert StoreSaver(db).get(THREAD)["channel_values"]["messages"] == messages


@pytest.mark.parametrize("state", [MessagesState, DeltaState])
def test_what_the_state_drops_stays_in_the_conversation(saver, chat, state):
    graph = agent(state).compile(checkpointer=saver)
    first = ask(graph, "LX-1")["messages"]

    graph.update_state(THREAD, {"messages": [RemoveMessage(message.id) for message in first[:3]]})

    assert ask(graph, "LX-2")["messages"][0] == first[3]
    assert said(chat) == turn("LX-1", 1) + turn("LX-2", 2)
    assert {entry.branches for entry in chat.entries()} == {1}


@on_sqlite
@pytest.mark.parametrize("replaced", [Overwrite, lambda kept: [RemoveMessage(REMOVE_ALL_MESSAGES), *kept]])
def test_a_summary_ahead_of_older_messages_is_kept_once_beside_the_rows(db, saver, chat, replaced):
    graph = agent().compile(checkpointer=saver)
    first = ask(graph, "LX-1")["messages"]

    graph.update_state(THREAD, {"messages": replaced([SystemMessage("GIST"), first[3]])})

    assert [message.content for message in ask(graph, "LX-2")["messages"][:3]] == ["GIST", "Answer 1", "LX-2"]
    assert said(chat) == turn("LX-1", 1) + turn("LX-2", 2)
    assert in_state(chat).count("GIST") == 1


@on_sqlite
def test_equal_messages_without_ids_are_each_a_row(saver, chat):
    graph = line(AddedState, lambda state: {"messages": [AIMessage("ok")]}).compile(checkpointer=saver)
    for _ in range(3):
        graph.invoke({"messages": [HumanMessage("go")]}, THREAD)

    assert said(chat) == ["go", "ok"] * 3


def test_a_subgraph_goes_on_with_the_threads_own_rows(db, saver, chat):
    def refund(tag: str) -> str:
        """Pay for a bag."""
        return interrupt("May I?")

    graph = line(MessagesState, agent(tool=refund).compile()).compile(checkpointer=saver)
    saver.held = ("put",)
    ask(graph, "LX-1")

    assert [one.status for one in chat.tool_calls()] == ["pending"]
    assert len(graph.get_state(THREAD, subgraphs=True).tasks[0].state.values["messages"]) == 2
    graph.invoke(Command(resume="Paid."), THREAD)
    assert said(chat) == turn("LX-1", 1)
    assert (
        chat.children() == [] and db.usage()[0].requests == 2 and "Paid" not in str(chat.state.list("langgraph/copies"))
    )


def test_parallel_subgraphs_do_not_interleave(db, saver, chat):
    builder = StateGraph(MessagesState)
    for name in "abc":
        builder.add_node(name, agent().compile()).add_edge(START, name)

    ask(builder.compile(checkpointer=saver), "LX-1")

    assert said(chat) == ["LX-1", *turn("LX-1", 1)[1:] * 3]
    assert db.usage()[0].requests == 6 and chat.children() == []


@pytest.mark.parametrize("in_tool", [True, False])
def test_a_subgraph_with_messages_of_its_own_is_a_child(db, saver, chat, in_tool):
    inner = agent().compile()

    def research(tag: str) -> str:
        """Ask a colleague."""
        return inner.invoke({"messages": [("user", "Inner")]})["messages"][-1].content

    outer = agent(tool=research) if in_tool else line(MessagesState, lambda _: {"messages": [("ai", research(""))]})
    saver.held = ("put",)
    ask(outer.compile(checkpointer=saver), "LX-1")

    [child] = chat.children()
    assert said(db.conversation(child.id)) == turn("Inner", 1)
    assert "Inner" not in in_state(chat)


@dataclasses.dataclass
class Bag:
    tag: str


class Stamped(HumanMessage):
    stamp: datetime.date


@on_sqlite
@pytest.mark.parametrize(
    "value",
    [
        {"@messages": [["a", 1]], "b": 1},
        {"@message": "text"},
        {"@dict": [{"@send": 1}]},
        {1: b"\0", "nul": "a\0b", "set": {1}},
        [Bag("LX"), float("inf"), (1, 2), HumanMessage("inside", id="x"), [], {}, None],
        b"bytes",
        Send("node", {"messages": [AIMessage("sent", id="y")]}),
        functools.reduce(lambda inner, _: [inner], range(150), {"@message": 1}),
        [ToolMessage("t", tool_call_id="c", id="z", artifact=[Document("page"), b"\xff"])],
        [Stamped("s", id="s", stamp=datetime.date(2026, 1, 2)), HumanMessage("x", id="e", surplus=1)],
        [HumanMessage([{"type": "image", "base64": "no base64", "mime_type": "image/png"}, "bare"], id="i" * 300)],
        [{"role": "user", "content": "a dict"}, {"type": "ai", "content": "too", "id": "d"}, "text", 7],
    ],
)
@pytest.mark.parametrize("channel", ["messages", "other"])
def test_any_value_reads_back_as_from_langgraphs_own_saver(saver, value, channel):
    state = TypedDict("State", {channel: Any, "count": int})
    graph = line(state, lambda _: {channel: value}, lambda _: {"count": 1}).compile(checkpointer=saver)

    for _ in range(2):
        graph.invoke({"count": 0}, {**THREAD, "metadata": {"user": "ann"}})


@on_sqlite
def test_a_call_whose_artifact_is_no_json_is_still_found(saver, chat):
    call = AIMessage("", tool_calls=[{"name": find.__name__, "args": {}, "id": "c"}])
    output = ToolMessage("Here.", tool_call_id="c", artifact=b"\xff")
    graph = line(MessagesState, lambda _: {"messages": [call]}, lambda _: {"messages": [output]})

    for prompt in ("LX-1", "LX-2"):
        ask(graph.compile(checkpointer=saver), prompt)

    assert [one.output.output for one in chat.tool_calls()] == ["Here."]


@pytest.mark.parametrize("seed", range(4))
@on_sqlite
def test_any_mix_of_turns_edits_and_travels_by_two_savers_reads_back(db, saver, chat, seed):
    chance, other = random.Random(seed), Witnessed(db)
    other.witness = saver.witness
    builder = agent()
    graphs = [builder.compile(checkpointer=one) for one in (saver, other)]
    places = [THREAD]
    for number in range(25):
        graph, place = chance.choice(graphs), chance.choice([THREAD, chance.choice(places)])
        messages = graph.get_state(place).values.get("messages")
        if not messages or chance.random() < 0.5:
            messages = ask(graph, f"LX-{number}", place)["messages"]
            assert [one.extra["id"] for one in chat.messages(last=4)] == [one.id for one in messages[-4:]]
        else:
            target = chance.choice([messages[-1], chance.choice(messages)])
            change = chance.choice([RemoveMessage(target.id), target.model_copy(update={"content": f"Edit {number}"})])
            graph.update_state(place, {"messages": [change, *[HumanMessage("Go on")][: len(messages) == 1]]}, "tools")
        places.append(graph.get_state(THREAD).config)


@on_sqlite
def test_a_subgraph_repeats_no_row_of_a_delta_channel_that_is_saved_on_exit(saver, chat):
    inner = line(DeltaState, lambda state: {"messages": [AIMessage("Inner")]}).compile()
    ask(line(DeltaState, inner).compile(checkpointer=saver), "LX-1", durability="exit")

    assert said(chat) == ["LX-1", "Inner"]
