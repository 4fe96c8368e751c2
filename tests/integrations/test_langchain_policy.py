import asyncio
import threading
from contextlib import contextmanager, nullcontext

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import (
    AgentMiddleware,
    ModelRetryMiddleware,
    PIIMiddleware,
    SummarizationMiddleware,
    ToolRetryMiddleware,
)
from langchain_core import messages as m
from langchain_core.language_models import BaseChatModel
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt

from store import Conflict, NotFound, Policy, Usage, formats
from store.integrations.langchain import StoreMiddleware
from tests.integrations.agents.langchain import Mask
from tests.samples import task, user

pytestmark = pytest.mark.parametrize("backend", ["sqlite"], indirect=True)

POLICY = Policy(2000, "anthropic")
ASKED, THREAD = {"messages": [("user", "Go.")]}, {"configurable": {"thread_id": "c"}}


class Model(BaseChatModel):
    """A reply that is a list is streamed. A function in it is called at that point."""

    replies: list
    requests: list = []  # noqa: RUF012
    kind: str = "scripted"

    @property
    def _llm_type(self):
        return self.kind

    def bind_tools(self, tools, **options):
        return self.bind(tools=[one.name for one in tools], **options)

    def _generate(self, messages, stop=None, run_manager=None, **options):
        self.requests.append((messages, options))
        reply = self.replies.pop(0)
        return ChatResult(generations=[ChatGeneration(message=m.AIMessage(reply) if isinstance(reply, str) else reply)])

    def _stream(self, messages, stop=None, run_manager=None, **options):
        self.requests.append((messages, options))
        for piece in self.replies.pop(0):
            if callable(piece):
                piece()
            else:
                yield ChatGenerationChunk(message=m.AIMessageChunk(piece))


def calling(*names, **args):
    return m.AIMessage("", tool_calls=[{"name": name, "args": args, "id": name} for name in names])


@pytest.fixture(params=["blocking", "awaited"])
def invoke(request):
    def run(agent, given=ASKED, config=THREAD, *, streams=False):
        async def stream():
            return [one async for one in agent.astream(given, config, stream_mode="messages")]

        if request.param == "awaited":
            return asyncio.run(stream() if streams else agent.ainvoke(given, config))
        return list(agent.stream(given, config, stream_mode="messages")) if streams else agent.invoke(given, config)

    return run


def said(db):
    return [message.text() for message in db.conversation("c").messages()]


def statuses(db):
    return [one.status for one in db.conversation("c").tool_calls()]


@tool
def find():
    """Finds the bag."""
    return "FOUND"


@tool
def refund():
    """Pays."""
    return "REFUNDED"


def test_the_model_can_recall_what_was_cut_and_its_usage_is_stored(db, invoke):
    chat = db.conversation("c")
    chat.append([user("Hello."), user("My tag is LX-4711."), *task(40)])
    last = m.AIMessage("Done.", usage_metadata={"input_tokens": 1900, "output_tokens": 2, "total_tokens": 1902})
    model = Model(replies=[calling("recall", ref="nonsense"), calling("recall", query="my tag"), last])
    policy = Policy(2000, "anthropic", recall=True, keep_user=0)
    invoke(create_agent(model, middleware=[StoreMiddleware(db, policy=policy)]))

    mistake, found = [one.output.output for one in chat.tool_calls(name="recall")]
    assert model.requests[0][1] == {"tools": ["recall"], "tool_choice": None} and "LX-4711" not in str(
        model.requests[0]
    )
    assert "no tool output with this ref" in mistake and "LX-4711" in found
    assert chat.messages()[-1].usage == Usage(1900, 2)


@pytest.mark.parametrize(
    ("kind", "cache", "marks"), [("anthropic-chat", True, 2), ("anthropic-chat", False, 0), ("openai-chat", True, 0)]
)
def test_cache_marks_go_to_a_model_that_takes_them(db, kind, cache, marks):
    model = Model(replies=["Done."], kind=kind)
    store = StoreMiddleware(db, policy=Policy(2000, "anthropic", cache=cache))
    create_agent(model, system_prompt="Be brief.", middleware=[store]).invoke(ASKED, THREAD)

    assert str(model.requests).count("cache_control") == marks
    assert [one.text for one in model.requests[0][0]] == ["Be brief.", "Go."]


def test_a_system_message_in_the_log_is_sent_beside_the_agents(db):
    model = Model(replies=["Done."])
    agent = create_agent(model, system_prompt="Be brief.", middleware=[StoreMiddleware(db, policy=POLICY)])
    agent.invoke({"messages": [("system", "Be kind."), ("user", "Go.")]}, THREAD)

    assert [one.text for one in model.requests[0][0]] == ["Be brief.", "Be kind.", "Go."]


class InTurn(AgentMiddleware):
    """Holds other tools back until ``first`` has ended, and the middleware after this one has seen that."""

    def __init__(self, first):
        self.first, self.ended = first, threading.Event()

    @contextmanager
    def turn(self, request):
        try:
            yield
        finally:
            if request.tool_call["name"] == self.first:
                self.ended.set()

    def wait(self, request):
        assert request.tool_call["name"] == self.first or self.ended.wait(60)

    def wrap_tool_call(self, request, handler):
        self.wait(request)
        with self.turn(request):
            return handler(request)

    async def awrap_tool_call(self, request, handler):
        await asyncio.to_thread(self.wait, request)
        with self.turn(request):
            return await handler(request)


def pay_and_scan():
    """Two tools, of which ``scan`` raises the first time."""
    left = [OSError("secret")]

    @tool
    def pay():
        """Pays."""
        return "Paid to ann@example.org."

    @tool
    def scan():
        """Scans."""
        if left:
            raise left.pop()
        return "SCANNED"

    return [pay, scan]


@pytest.mark.parametrize("options", [{"budget": 2000}, {"policy": POLICY}])
def test_a_finished_tools_output_outlives_a_sibling_that_raises(db, invoke, options):
    model = Model(replies=[calling("pay", "scan"), "Done."])
    agent = create_agent(model, pay_and_scan(), middleware=[InTurn("pay"), StoreMiddleware(db, **options)])
    with pytest.raises(OSError):
        invoke(agent)
    invoke(agent)

    assert statuses(db) == ["ok", "error"]
    assert all(words in str(model.requests[1]) for words in ("Paid to", "raised OSError")) and "secret" not in str(
        model.requests
    )


@pytest.mark.parametrize("first", ["pay", "scan"])
@pytest.mark.parametrize("again", ["checkpointer", "retry"])
def test_when_the_failed_call_is_run_again_each_output_is_stored_once_as_others_left_it(db, first, again):
    others = [
        PIIMiddleware("email", apply_to_tool_results=True),
        *[ToolRetryMiddleware(initial_delay=0)] * (again == "retry"),
        InTurn(first),
    ]
    model = Model(replies=[calling("pay", "scan"), "Done."])
    agent = create_agent(
        model, pay_and_scan(), middleware=[*others, StoreMiddleware(db, policy=POLICY)], checkpointer=InMemorySaver()
    )
    if again == "checkpointer":
        with pytest.raises(OSError):
            agent.invoke(ASKED, THREAD)
        assert statuses(db) == ["ok", "error"]
    agent.invoke(ASKED if again == "retry" else None, THREAD)

    chat = db.conversation("c")
    assert [one.output.output for one in chat.tool_calls()] == ["Paid to [REDACTED_EMAIL].", "SCANNED"]
    assert statuses(db) == ["ok", "ok"] and [len(chat.branches(at)) for at in range(chat.info().messages)] == [1] * 5


@pytest.mark.parametrize(("decision", "status"), [("approve", "ok"), ("reject", "error")])
@pytest.mark.parametrize("mode", ["batched", "per_call"])
def test_a_call_waits_while_a_person_decides(db, invoke, mode, decision, status):
    model, saver = Model(replies=[calling("find", "refund"), "Done."]), InMemorySaver()

    def agent():
        store = StoreMiddleware(db, policy=POLICY)
        middleware = [store.approvals({"refund": True}, interrupt_mode=mode), store]
        return create_agent(model, [find, refund], middleware=middleware, checkpointer=saver)

    invoke(agent())
    assert statuses(db) == ["pending" if mode == "batched" else "ok", "waiting"]
    answer = {"type": decision}
    invoke(agent(), Command(resume={"decisions": [answer]} if mode == "batched" else answer))

    assert statuses(db) == ["ok", status] and db.conversation("c").info().messages == 5
    assert db.conversation("c").seen(1).exact


def test_a_tool_that_interrupts_waits_and_is_running_again_when_it_goes_on(db):
    @tool
    def ask():
        """Asks a person."""
        return interrupt("May I?") + statuses(db)[0]

    model = Model(replies=[calling("ask"), "Done."])
    agent = create_agent(model, [ask], middleware=[StoreMiddleware(db, policy=POLICY)], checkpointer=InMemorySaver())
    agent.invoke(ASKED, THREAD)
    assert statuses(db) == ["waiting"]
    agent.invoke(Command(resume="Yes, "), THREAD)

    assert db.conversation("c").tool_call("ask").output.output == "Yes, running"


def test_a_streamed_reply_is_a_draft_and_is_stored_once_as_others_left_it(db, invoke):
    chat, drafts = db.conversation("c"), []
    model = Model(replies=[["Ask ", lambda: drafts.extend(chat.draft()), "ann@example.org."]])
    middleware = [PIIMiddleware("email", apply_to_output=True), StoreMiddleware(db, policy=POLICY)]
    invoke(create_agent(model, middleware=middleware), streams=True)

    assert [one.text() for one in drafts] == ["Ask "] and chat.draft() == []
    assert said(db) == ["Go.", "Ask [REDACTED_EMAIL]."] and len(chat.branches(1)) == 1 and chat.seen(1).exact


@pytest.mark.parametrize("error", [Conflict, ZeroDivisionError])
def test_a_stream_that_is_stopped_or_fails_is_kept_as_far_as_it_came(db, invoke, error):
    chat = db.conversation("c")
    model = Model(replies=[["In ", chat.interrupt if error is Conflict else lambda: 1 / 0, "Lisbon."], ["Yes."]])
    agent = create_agent(model, middleware=[StoreMiddleware(db, policy=POLICY)], checkpointer=InMemorySaver())
    with pytest.raises(error):
        invoke(agent, streams=True)
    invoke(agent, streams=True)

    assert said(db) == ["Go.", "In ", "Go.", "Yes."] and chat.messages()[1].stop_reason == "interrupted"


def test_a_request_that_is_tried_again_sets_the_broken_reply_aside(db):
    model = Model(replies=[["In ", lambda: 1 / 0], ["Oslo."]])
    middleware = [ModelRetryMiddleware(initial_delay=0), StoreMiddleware(db, policy=POLICY)]
    list(create_agent(model, middleware=middleware).stream(ASKED, THREAD, stream_mode="messages"))

    assert [one.message.text() for one in db.conversation("c").branches(1)] == ["In ", "Oslo."]
    assert [one.text for one in model.requests[1][0]] == ["Go."]


def test_chunks_fold_into_the_message_that_langchain_makes_of_them(db):
    counts = {"input_tokens": 9, "output_tokens": 1, "total_tokens": 10}
    chunks = [
        m.AIMessageChunk([{"type": "thinking", "thinking": "H", "index": 0}], usage_metadata=counts),
        m.AIMessageChunk([{"type": "thinking", "thinking": "m.", "signature": "c2ln", "index": 0}]),
        m.AIMessageChunk([{"type": "text", "text": "Looking.", "index": 1}], usage_metadata=counts),
        m.AIMessageChunk([], tool_call_chunks=[{"name": "find", "id": "a", "args": '{"tag"', "index": 2}]),
        m.AIMessageChunk([], tool_call_chunks=[{"args": ": 1}", "index": 2}], chunk_position="last"),
    ]
    for name, some in {"whole": chunks, "broken": chunks[:-1]}.items():
        with db.conversation(name).replying("langchain") as reply:
            for chunk in some:
                reply.add(chunk)
    [whole], [theirs] = db.conversation("whole").messages(), formats.read("langchain", sum(chunks[1:], chunks[0]))

    assert (whole.content[:2], whole.usage) == (theirs.content[:2], Usage(18, 2))
    assert [(one.name, one.args, one.call_id) for one in whole.tool_calls()] == [("find", {"tag": 1}, "a")]
    assert [one.status for one in db.conversation("broken").tool_calls()] == ["void"]


def test_an_agent_that_a_tool_starts_is_a_child_of_that_call(db, invoke):
    def agent(*replies, tools=()):
        return create_agent(
            Model(replies=list(replies)), tools, middleware=[StoreMiddleware(db, policy=POLICY, owner="ann")]
        )

    @tool
    def ask():
        """Asks another agent."""
        return agent(calling("find"), "Inner.", tools=[find]).invoke(ASKED)["messages"][-1].content

    invoke(agent(calling("ask"), "Done.", tools=[ask]))

    [child] = db.conversation("c").children()
    assert (child.parent_call, child.owner, child.messages) == (db.conversation("c").tool_call("ask").ref, "ann", 4)
    assert [info.id for info in db.conversations()] == ["c"]


def test_a_prompt_that_comes_again_under_its_id_makes_a_branch(db):
    model = Model(replies=list("12345"))
    agent = create_agent(model, middleware=[StoreMiddleware(db, policy=POLICY)])
    paths = []
    for id, text in [("a", "A"), ("b", "B"), ("b", "B"), ("b", "Edited"), ("a", "A")]:
        agent.invoke({"messages": [m.HumanMessage(text, id=id)]}, THREAD)
        paths.append(" ".join(said(db)))

    assert paths == ["A 1", "A 1 B 2", "A 1 B 3", "A 1 Edited 4", "A 5"]
    assert [one.message.text() for one in db.conversation("c").branches(1)] == ["1", "5"]


def test_going_back_to_a_checkpoint_makes_a_branch_and_what_the_host_appends_does_not(db):
    agent = create_agent(
        Model(replies=list("1234")), middleware=[StoreMiddleware(db, policy=POLICY)], checkpointer=InMemorySaver()
    )
    agent.invoke({"messages": "A"}, THREAD)
    after_the_first = agent.get_state(THREAD).config
    db.conversation("c").append(user("Note"))
    agent.invoke({"messages": "B"}, THREAD)
    assert said(db) == ["A", "1", "Note", "B", "2"]

    agent.invoke({"messages": "C"}, after_the_first)

    assert said(db) == ["A", "1", "C", "3"] and len(db.conversation("c").branches(2)) == 2


def test_an_output_that_other_middleware_never_got_to_mask_is_withheld(db):
    model = Model(replies=[calling("pay", "scan"), "Done."])
    others = [PIIMiddleware("email", apply_to_tool_results=True), InTurn("pay")]
    agent = create_agent(model, pay_and_scan(), middleware=[*others, StoreMiddleware(db, policy=POLICY)])
    with pytest.raises(OSError):
        agent.invoke(ASKED, THREAD)
    agent.invoke(ASKED, THREAD)

    assert statuses(db) == ["ok", "error"] and "The tool finished" in str(model.requests[1])
    assert "ann@" not in str(model.requests) + str(db.conversation("c").messages())


def test_a_changed_history_has_the_stores_version_of_what_was_replaced_during_the_run(db):
    @tool
    def tidy():
        """Tidies."""
        db.conversation("c").replace(0, user("Polite."))
        return "ann@example.org"

    model, store = Model(replies=[calling("tidy"), "Done."]), StoreMiddleware(db, policy=POLICY)
    create_agent(model, [tidy], middleware=[Mask(), store]).invoke({"messages": "Rude."}, THREAD)

    assert [message.text for message in model.requests[1][0]] == ["Polite.", "", "[email]"]
    assert "Rude" not in str(db.conversation("c").messages())


def test_langchains_own_summary_is_sent_until_what_it_may_repeat_is_redacted(db):
    model = Model(replies=list("123456"))
    summaries = SummarizationMiddleware(Model(replies=["GIST sk-42"]), trigger=("messages", 7), keep=("messages", 2))
    agent = create_agent(model, middleware=[summaries, StoreMiddleware(db)], checkpointer=InMemorySaver())
    for prompt in ("sk-42", "B", "C", "D", "E"):
        agent.invoke({"messages": prompt}, THREAD)
    summary, *rest = [message.text for message in model.requests[-1][0]]
    assert "GIST" in summary and rest == ["3", "D", "4", "E"]

    db.conversation("c").redact("sk-42")
    agent.invoke({"messages": "F"}, THREAD)

    assert "sk-42" not in str(model.requests[-1]) and said(db) == ["[redacted]", *"1B2C3D4E5F6"]


@pytest.mark.parametrize("change", ["redact", "delete"])
def test_a_run_that_resumes_from_another_checkpointer_brings_nothing_back(db, change):
    model, store = Model(replies=[calling("refund"), "Done."]), StoreMiddleware(db, policy=POLICY)
    middleware = [store.approvals({"refund": True}), store]
    agent = create_agent(model, [refund], middleware=middleware, checkpointer=InMemorySaver())
    agent.invoke({"messages": "It is sk-42."}, THREAD)
    db.conversation("c").redact("sk-42") if change == "redact" else db.conversation("c").delete()

    with pytest.raises(NotFound) if change == "delete" else nullcontext():
        agent.invoke(Command(resume={"decisions": [{"type": "approve"}]}), THREAD)

    assert said(db) == ([] if change == "delete" else ["It is [redacted].", None, None, "Done."])
    assert "sk-42" not in str(model.requests[1:])
