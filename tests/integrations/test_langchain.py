import base64

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import PIIMiddleware, wrap_model_call
from langchain_core import messages as m
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.load import dumpd
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver

from harness.shared import PROVIDERS
from store import AnyPart, InlineData, Usage, fit, formats
from store.integrations.langchain import StoreMiddleware
from store.model.parts import flattened
from tests.integrations.agents import Run, texts
from tests.integrations.agents.langchain import converse as langchain
from tests.samples import png, prose, task

PICTURE = {"type": "image", "base64": base64.b64encode(png().data).decode(), "mime_type": "image/png"}
MESSAGES = [
    m.SystemMessage("Be brief."),
    m.HumanMessage([{"type": "text", "text": "See."}, PICTURE], name="ann", id="1"),
    m.AIMessage(
        [
            {"type": "thinking", "thinking": "Hm.", "signature": "c2ln"},
            {"type": "tool_use", "id": "a", "name": "find", "input": {"tag": 1}},
        ],
        tool_calls=[{"name": "find", "args": {"tag": 1}, "id": "a"}],
        invalid_tool_calls=[{"name": "pay", "args": '{"to', "id": "b", "error": "cut off"}],
        usage_metadata={"input_tokens": 9, "output_tokens": 2, "total_tokens": 11},
        response_metadata={"model_name": "model-1", "stop_reason": "tool_use"},
    ),
    m.ToolMessage([PICTURE], tool_call_id="a", name="find", artifact={"ms": 3}),
    m.ToolMessage("Bad arguments.", tool_call_id="b", status="error"),
    m.ChatMessage("Check again.", role="critic"),
    m.AIMessageChunk("In Lisbon."),
]


@pytest.mark.parametrize("dump", [list, m.messages_to_dict, dumpd], ids=["objects", "dicts", "dumpd"])
def test_the_format_is_lossless_and_typed(chat, dump):
    chat.append(dump(MESSAGES), format="langchain")
    stored = chat.messages()
    parts = [type(part) for message in stored for part in flattened(message.content)]

    assert m.messages_from_dict(formats.write("langchain", stored)["messages"]) == MESSAGES
    assert AnyPart not in parts and parts.count(InlineData) == 2
    assert [one.status for one in chat.tool_calls()] == ["ok", "error"]
    assert stored[2].usage == Usage(9, 2)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_any_providers_history_can_be_loaded(provider, traffic):
    for case in traffic.cases(provider):
        request = fit(formats.read(provider, case["request"]), None, format="langchain").request

        assert m.messages_from_dict(request["messages"]), case["id"]


@pytest.mark.parametrize("budget", [None, 400])
def test_beside_a_checkpointer_that_comes_and_goes_nothing_is_stored_twice(db, budget):
    saver = InMemorySaver()
    for prompt, checkpointer in zip("abcde", [None, saver, saver, None, saver], strict=True):
        langchain(db, prompt, run := Run(1, budget), checkpointer)

    assert texts("langchain", run.requests[0])[-1] == "e"
    assert [one.text() for one in db.conversation("c").messages() if one.role == "user"] == list("abce")
    assert db.conversation("c").info().messages == 16
    # The last run went on from a checkpoint that was made before "d".
    assert [one.message.text() for one in db.conversation("c").branches(12)] == ["d", "e"]


def test_what_other_middleware_redacts_reaches_neither_the_log_nor_the_model(db):
    for _ in range(2):
        langchain(db, "Write to ann@example.org.", run := Run(1), others=[PIIMiddleware("email")])

    assert texts("langchain", run.requests[-1]).count("Write to [REDACTED_EMAIL].") == 2
    assert "ann@" not in str(run.requests) + str(db.conversation("c").messages())


class Scripted(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


def agent(db, *replies, tools=(), before=()):
    model = Scripted(messages=iter(replies), disable_streaming=True)
    return create_agent(model, tools, middleware=[*before, StoreMiddleware(db, budget=600)])


def calling(name, *ids):
    return m.AIMessage("", tool_calls=[{"name": name, "args": {}, "id": id} for id in ids])


ASKED, THREAD = {"messages": [("user", "Go.")]}, {"configurable": {"thread_id": "c"}}


def test_a_stream_holds_the_new_reply_alone(db):
    agent(db, "One.").invoke(ASKED, THREAD)

    assert [one.content for one, _ in agent(db, "Two.").stream(ASKED, THREAD, stream_mode="messages")] == ["Two."]


def test_parallel_tools_with_artifacts_and_agents_of_their_own_are_stored_once(db):
    @tool(response_format="content_and_artifact")
    def ask():
        """Asks another agent."""
        return agent(db, "Inner.").invoke(ASKED)["messages"][-1].content, object()

    agent(db, calling("ask", *"abcd"), "Done.", tools=[ask]).invoke(ASKED, THREAD)

    assert [one.output.output for one in db.conversation("c").tool_calls()] == ["Inner."] * 4
    assert [info.messages for info in db.conversations()] == [7]
    assert [info.messages for info in db.conversation("c").children()] == [2] * 4


def test_what_earlier_middleware_adds_to_a_request_is_sent_and_counted(db):
    @wrap_model_call
    def remind(request, handler):
        return handler(request.override(messages=[*request.messages, m.HumanMessage(prose(300))]))

    db.conversation("c").append(task(30))
    sent = []
    watch = wrap_model_call(name="watch")(lambda request, handler: sent.extend(request.messages) or handler(request))
    middleware = [remind, StoreMiddleware(db, budget=600), watch]
    create_agent(Scripted(messages=iter(["Done."])), middleware=middleware).invoke(ASKED, THREAD)

    assert sent[-1].content == prose(300)
    assert 400 < sum(one.estimated_tokens() for one in formats.read("langchain", sent)) <= 600
