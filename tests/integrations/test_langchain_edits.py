"""A prompt that comes again with new text, beside each kind of checkpointer."""

import asyncio

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import PIIMiddleware, before_model, wrap_model_call
from langchain_core.messages import HumanMessage
from langgraph.checkpoint.memory import InMemorySaver

from store import Message, Policy
from store.integrations.langchain import StoreMiddleware
from store.integrations.langgraph import StoreSaver
from tests.integrations.langgraph_graphs import THREAD, Lagging, Witnessed, on_sqlite, said
from tests.integrations.test_langchain_policy import Model, calling

pytestmark = [on_sqlite, pytest.mark.slow]


class Desk:
    """An agent that numbers its replies."""

    def __init__(self, db, saver, *others):
        self.chat, self.model = db.conversation("t"), Model(replies=list("123456"))
        middleware = [*others, StoreMiddleware(db, policy=Policy(2000, "anthropic"))]
        self.agent = create_agent(self.model, middleware=middleware, checkpointer=saver)

    def ask(self, id, text, config=THREAD, *, awaited=False, **options):
        """What the model was sent, and its reply. That must also be the conversation's current path."""
        given = {"messages": [HumanMessage(text, id=id)]}, config
        state = asyncio.run(self.agent.ainvoke(*given, **options)) if awaited else self.agent.invoke(*given, **options)
        exchange = [*(message.text for message in self.model.requests[-1][0]), state["messages"][-1].text]
        assert exchange == said(self.chat) and list(state) == ["messages"]
        return " ".join(exchange)


@pytest.fixture(params=["none", "LangGraph's", "StoreSaver"])
def saver(request, db):
    return {"none": None, "LangGraph's": InMemorySaver(), "StoreSaver": StoreSaver(db)}[request.param]


@pytest.mark.parametrize("options", [{}, {"awaited": True}, {"durability": "exit"}], ids=str)
@pytest.mark.filterwarnings("ignore:`durability` has no effect")
def test_an_edited_prompt_makes_a_branch(db, saver, options):
    desk = Desk(db, saver)
    prompts = [("a", "A"), ("b", "B"), ("b", "B2"), ("b", "B3"), ("a", "A2"), ("c", "C")]

    paths = [desk.ask(id, text, **options) for id, text in prompts]

    assert paths == ["A 1", "A 1 B 2", "A 1 B2 3", "A 1 B3 4", "A2 5", "A2 5 C 6"]
    assert [entry.message.text() for entry in desk.chat.branches(0)] == ["A", "A2"]
    assert not saver or [one.text for one in desk.agent.get_state(THREAD).values["messages"]] == said(desk.chat)


def test_an_edit_passes_through_middleware_that_redacts(db, saver):
    desk = Desk(db, saver, PIIMiddleware("email"))
    desk.ask("a", "ann@example.org")
    desk.ask("b", "B")

    assert desk.ask("a", "Or bob@example.org") == "Or [REDACTED_EMAIL] 3"
    assert desk.ask("c", "C") == "Or [REDACTED_EMAIL] 3 C 4"


def test_a_prompt_that_was_redacted_in_the_store_is_not_taken_for_an_edit(db, saver):
    desk = Desk(db, saver)
    for id, text in [("a", "A"), ("b", "sk-42")]:
        desk.ask(id, text)
    desk.chat.redact("sk-42")

    assert desk.ask("c", "C") == "A 1 [redacted] 2 C 3"
    assert desk.ask("a", "A2") == "A2 4"


def test_an_older_prompt_that_other_middleware_rewrites_is_not_taken_for_an_edit(db):
    @before_model
    def shorten(state, runtime):
        return {"messages": [HumanMessage("Short", id="b")]} if state["messages"][-1].id == "c" else None

    desk = Desk(db, InMemorySaver(), shorten)
    for id in "abc":
        desk.agent.invoke({"messages": [HumanMessage(id.upper(), id=id)]}, THREAD)

    assert [message.text for message in desk.model.requests[-1][0]] == ["A", "1", "Short", "2", "C"]
    assert said(desk.chat) == list("A1B2C3") and desk.ask("a", "A2") == "A2 4"


def test_an_earlier_prompt_can_be_edited_after_a_run_that_failed(db, saver):
    @wrap_model_call
    def fail(request, handler):
        return 1 / 0 if request.messages[-1].id == "b" else handler(request)

    desk = Desk(db, saver, fail)
    desk.ask("a", "A")
    with pytest.raises(ZeroDivisionError):
        desk.ask("b", "B")

    assert desk.ask("a", "A2") == "A2 2"


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
@pytest.mark.parametrize("change", ["edit", "travel", "return"])
def test_a_saver_that_lags_behind_the_middleware_does_not_undo_its_branch(db, change, durability):
    desk = Desk(db, saver := Lagging(db))
    desk.ask("a", "A")
    after_the_first = desk.agent.get_state(THREAD).config
    desk.ask("b", "B")
    old_future = desk.agent.get_state(THREAD).config
    saver.held = ("put",)

    place = ("b", "C") if change == "edit" else ("c", "C", after_the_first)
    assert desk.ask(*place, durability=durability) == "A 1 C 3"
    if change == "return":
        assert desk.ask("d", "D", old_future, durability=durability) == "A 1 B 2 D 4"
    assert [entry.branches for entry in desk.chat.entries()][:4] == [1, 1, 2, 1]
    saver.assert_reads_back()


@pytest.mark.parametrize("conversation", [None, "t"])
def test_each_run_of_a_sub_agent_is_a_child_that_sees_only_its_own_task(db, saver, conversation):
    store = StoreMiddleware(db, policy=Policy(2000, "anthropic"), conversation=conversation)
    inner = create_agent(model := Model(replies=["1", "2"]), middleware=[store])

    def ask() -> str:
        """Asks another agent twice."""
        return " ".join(inner.invoke({"messages": [("user", task)]})["messages"][-1].text for task in "AB")

    outer = create_agent(Model(replies=[calling("ask"), "Done."]), [ask], middleware=[store], checkpointer=saver)
    outer.invoke({"messages": [("user", "Go.")]}, THREAD)

    chat = db.conversation("t")
    assert [[message.text for message in sent] for sent, _ in model.requests] == [["A"], ["B"]]
    assert said(chat) == ["Go.", "ToolCall", "ToolOutput", "Done."]
    assert sorted(said(db.conversation(child.id)) for child in chat.children()) == [["A", "1"], ["B", "2"]]


@pytest.mark.parametrize("awaited", [False, True])
def test_a_reply_that_the_saver_stores_first_has_its_window(db, awaited):
    desk = Desk(db, StoreSaver(db))
    desk.ask("a", "A", awaited=awaited)

    assert [message.text() for message in desk.chat.seen(1).messages] == ["A"]


def test_an_old_checkpoint_keeps_its_prompt_when_an_edit_takes_that_id(db):
    desk = Desk(db, saver := Witnessed(db))
    desk.ask("a", "A")
    desk.chat.append(Message("user", "Edited", id="a"), at=0, keep=True)

    saver.assert_reads_back()
