"""Graphs for the tests of `StoreSaver`, and a second checkpointer to hold it to."""

import itertools
import sqlite3
import threading
import uuid
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.graph.message import _messages_delta_reducer
from langgraph.prebuilt import ToolNode, tools_condition

from store.integrations.langgraph import StoreSaver

on_sqlite = pytest.mark.parametrize("backend", ["sqlite"], indirect=True)
THREAD = {"configurable": {"thread_id": "t"}}
USAGE = {"input_tokens": 100, "output_tokens": 10, "total_tokens": 110}


class DeltaState(TypedDict):
    messages: Annotated[list, DeltaChannel(_messages_delta_reducer, snapshot_frequency=5)]


class Witnessed(StoreSaver):
    """It also gives all that it stores to LangGraph's own saver."""

    def __init__(self, db, **options):
        super().__init__(db, **options)
        self.db, self.options = db, options
        self.witness = SqliteSaver(sqlite3.connect(":memory:", check_same_thread=False))

    def put(self, *given):
        self.witness.put(*given)
        return super().put(*given)

    def put_writes(self, config, writes, task_id, task_path=""):
        self.witness.put_writes(config, writes, task_id, task_path)
        super().put_writes(config, writes, task_id, task_path)

    def assert_reads_back(self):
        """Both from what it remembers, and in a saver that remembers nothing."""
        expected = history(self.witness, None)
        assert expected
        for saver in (self, StoreSaver(self.db, **self.options)):
            for found, wanted in zip(history(saver, None), expected, strict=True):
                assert found == wanted, f"{found}\n{wanted}"
        assert self.db.check() == []


class Lag:
    """For a saver. It holds each of the ``held`` calls back until the model has been asked ``by`` more times.

    A graph that waits for the call, or has ended, asks no more. So the call is also let go once all is quiet.
    """

    held, by, quiet, requests = (), 1, 0.05, 0
    progress = threading.Condition()

    def asked(self):
        with self.progress:
            self.requests += 1
            self.progress.notify_all()

    def hold(self, call):
        with self.progress:
            for _ in range(self.by if call in self.held else 0):
                if not self.progress.wait(self.quiet):
                    break

    def put(self, config, *others):
        if not config["configurable"]["checkpoint_ns"]:  # A subgraph's can then overtake it.
            self.hold("put")
        return super().put(config, *others)

    def put_writes(self, config, writes, task_id, task_path=""):
        self.hold("put_writes")
        super().put_writes(config, writes, task_id, task_path)


class Lagging(Lag, Witnessed):
    pass


def history(saver, config=THREAD):
    found = sorted(saver.list(config), key=lambda saved: saved.checkpoint["id"])
    return [
        saved._replace(config=saved.config["configurable"]["checkpoint_ns"], parent_config=_id(saved.parent_config))
        for saved in found
    ]


def _id(config):
    return config and config["configurable"]["checkpoint_id"]


def find(tag: str) -> str:
    """Look for a bag."""
    return f"Bag {tag} is in Lisbon."


def agent(state=MessagesState, tool=find):
    """Its model calls the tool once for each prompt, and numbers its answers."""
    answers = itertools.count(1)

    def model(values):
        last = values["messages"][-1]
        if last.type == "tool":
            return {"messages": [AIMessage(f"Answer {next(answers)}", usage_metadata=USAGE)]}
        call = {"name": tool.__name__, "args": {"tag": last.content}, "id": f"call_{uuid.uuid4().hex[:8]}"}
        return {"messages": [AIMessage("", tool_calls=[call], usage_metadata=USAGE)]}

    builder = StateGraph(state).add_node("model", model).add_node("tools", ToolNode([tool]))
    return builder.add_edge(START, "model").add_edge("tools", "model").add_conditional_edges("model", tools_condition)


def line(state, *nodes):
    builder = StateGraph(state).add_sequence([(f"node{number}", node) for number, node in enumerate(nodes)])
    return builder.add_edge(START, "node0")


def ask(graph, text, config=THREAD, **options):
    return graph.invoke({"messages": [{"role": "user", "content": text}]}, config, **options)


def said(chat):
    return [message.text() or type(message.content[0]).__name__ for message in chat.messages()]


def turn(prompt, answer):
    return [prompt, "ToolCall", "ToolOutput", f"Answer {answer}"]


def in_state(chat):
    """The values that the saver keeps beside the rows, as text."""
    return str([chat.state.list(f"langgraph/{kind}") for kind in ("values", "copies")])
