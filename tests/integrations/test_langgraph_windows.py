"""What a graph's model is sent: through the saver's `window`, and with `StoreMiddleware` beside it."""

import runpy
import sys

import pytest
from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, RemoveMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.graph import MessagesState
from langgraph.types import Command, interrupt

from harness.shared import ROOT
from store import EVERYONE, Policy, Store
from store.integrations.langchain import StoreMiddleware
from store.integrations.langgraph import StoreSaver
from tests.integrations.agents import Run, langchain
from tests.integrations.langgraph_graphs import THREAD, Witnessed, ask, find, line, on_sqlite, said
from tests.samples import prose

pytestmark = pytest.mark.slow

POLICY = Policy(1000, "openai-chat")


def windowed(saver, policy, sent):
    def model(state, config):
        sent.append([message.content for message in saver.window(state["messages"], config, policy)])
        return {"messages": [AIMessage(prose(100, len(sent)))]}

    return line(MessagesState, model).compile(checkpointer=saver)


def test_a_node_gets_a_summarised_window_and_its_reply_keeps_the_record(db):
    sent, chat = [], db.conversation("t")
    policy = Policy(600, "anthropic", system="Trace bags.", cache=False, summarizer=lambda previous, messages: "GIST")
    graph = windowed(StoreSaver(db), policy, sent)
    for number in range(10):
        messages = ask(graph, f"Prompt {number}")["messages"]

    assert len(messages) == chat.info().messages == 20 and len(sent[-1]) < 12
    assert all(words in str(sent[-1]) for words in ("Trace bags.", "GIST", "Prompt 9"))
    assert chat.seen(19, policy).tokens <= 600


@on_sqlite
def test_a_node_is_not_sent_what_the_state_has_dropped_or_not_yet_reached(db):
    sent = []
    graph = windowed(StoreSaver(db), POLICY, sent)
    first = ask(graph, "Secret")["messages"]
    then = graph.get_state(THREAD).config
    graph.update_state(THREAD, {"messages": [RemoveMessage(message.id) for message in first]})

    ask(graph, "Second")
    ask(graph, "Third", then)

    assert sent[1:] == [["Second"], ["Secret", first[1].content, "Third"]]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("options", [{"policy": POLICY}, {"budget": 1000}])
def test_beside_the_middleware_each_message_is_one_row(db, options, streamed):
    saver, chat = Witnessed(db), db.conversation("c")
    runs = [Run(6, streamed=streamed, **options) for _ in range(2)]
    for run in runs:
        langchain.converse(db, "Where is my bag?", run, checkpointer=saver)

    assert [message.extra["id"] for message in chat.messages()] == [
        message["data"]["id"] for run in runs for message in run.written
    ]
    assert {entry.branches for entry in chat.entries()} == {1} and db.usage()[0].requests == 14
    saver.assert_reads_back()


class Scripted(BaseChatModel):
    """It calls each of ``names`` at once, and then says how many messages it was sent."""

    names: list[str]
    _llm_type = "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **options):
        calls = [{"name": name, "args": {"tag": "LX"}, "id": f"{name}_{len(messages)}"} for name in self.names]
        reply = AIMessage(f"Saw {len(messages)}") if messages[-1].type == "tool" else AIMessage("", tool_calls=calls)
        return ChatResult(generations=[ChatGeneration(message=reply)])


def with_both(db, saver, *tools):
    model = Scripted(names=[tool.__name__ for tool in tools])
    return create_agent(model, tools, middleware=[StoreMiddleware(db, policy=POLICY)], checkpointer=saver)


@on_sqlite
@pytest.mark.parametrize("durability", ["sync", "async"])
def test_beside_the_middleware_a_paused_step_and_time_travel_store_nothing_twice(db, durability):
    def refund(tag: str) -> str:
        """Pay for a bag."""
        return interrupt("May I?")

    saver, chat = Witnessed(db), db.conversation("t")
    graph = with_both(db, saver, refund, find)
    ask(graph, "LX-1", durability=durability)
    graph.invoke(Command(resume="Paid."), THREAD, durability=durability)
    before_answer = next(one for one in graph.get_state_history(THREAD) if one.next == ("model",))
    graph.invoke(None, before_answer.config, durability=durability)

    assert said(chat) == ["LX-1", "ToolCall", "ToolOutput", "ToolOutput", "Saw 4"]
    assert [entry.branches for entry in chat.entries()] == [1, 1, 1, 1, 2]
    saver.assert_reads_back()


@on_sqlite
def test_beside_the_middleware_a_sub_agent_is_one_child(db):
    def research(tag: str) -> str:
        """Ask a colleague."""
        return with_both(db, None, find).invoke({"messages": [("user", "Inner")]})["messages"][-1].content

    saver = Witnessed(db)
    ask(with_both(db, saver, research), "LX-1")

    [child] = db.conversation("t").children()
    assert said(db.conversation(child.id)) == ["Inner", "ToolCall", "ToolOutput", "Saw 3"]
    assert len(db.tool_calls()) == 2
    saver.assert_reads_back()


def test_the_example_pauses_and_another_run_approves(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for arguments in ([], ["yes"]):
        monkeypatch.setattr(sys, "argv", ["example", *arguments])
        runpy.run_path(str(ROOT / "examples/langgraph_refund.py"), run_name="__main__")

    assert "pending" in (shown := capsys.readouterr().out) and "Refunded" in shown
    with Store("transcripts.db", owner=EVERYONE) as db:
        assert [one.status for one in db.tool_calls()] == ["ok"]
