import asyncio
import json

import pytest
from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults, ModelRetry
from pydantic_ai import messages as m
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.test import TestModel as AutomaticModel
from pydantic_ai.ui.vercel_ai import VercelAIAdapter
from pydantic_ai.usage import RequestUsage

from harness.shared import PROVIDERS
from store import AnyPart, InlineData, Usage, fit, formats
from store.integrations.pydantic_ai import StoreCapability
from store.model.parts import flattened
from tests.samples import png, prose

PICTURE = m.BinaryContent(png().data, media_type="image/png")
MESSAGES = [
    m.ModelRequest(
        [m.SystemPromptPart("Be brief."), m.UserPromptPart(["See.", PICTURE, m.ImageUrl("https://example.org/a.png")])],
        instructions="Trace bags.",
    ),
    m.ModelResponse(
        [
            m.ThinkingPart("Hm.", signature="c2ln", provider_name="anthropic"),
            m.ToolCallPart("find", '{"tag": 1}', "a"),
            m.ToolCallPart("photo", {"tag": 1}, "b"),
            m.ToolCallPart("pay", None, "c"),
        ],
        usage=RequestUsage(input_tokens=9, output_tokens=2, cache_read_tokens=5),
        model_name="model-1",
        finish_reason="tool_call",
    ),
    m.ModelRequest(
        [
            m.ToolReturnPart("find", {"city": "Lisbon"}, "a", metadata={"ms": 3}),
            m.ToolReturnPart("photo", ["blurred", PICTURE], "b"),
            m.RetryPromptPart("No amount.", tool_name="pay", tool_call_id="c"),
            m.UserPromptPart("Well?"),
        ]
    ),
    m.ModelResponse([m.TextPart("In Lisbon."), m.FilePart(PICTURE)]),
]


def dumped(messages):
    return m.ModelMessagesTypeAdapter.dump_python(messages, mode="json")


def test_the_format_is_lossless_and_typed(chat):
    chat.append(MESSAGES, format="pydantic-ai")
    stored = chat.messages()
    parts = [type(part) for message in stored for part in flattened(message.content)]

    assert formats.write("pydantic-ai", stored) == {"messages": dumped(MESSAGES)}
    assert chat.window(None, format="pydantic-ai").request == {"messages": dumped(MESSAGES)}
    assert AnyPart not in parts and parts.count(InlineData) == 3
    assert [one.status for one in chat.tool_calls()] == ["ok", "ok", "error"]
    assert stored[2].usage == Usage(9, 2, 5)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_any_providers_history_can_be_loaded(provider, traffic):
    for case in traffic.cases(provider):
        request = fit(formats.read(provider, case["request"]), None, format="pydantic-ai").request

        assert m.ModelMessagesTypeAdapter.validate_python(request["messages"]), case["id"]


def test_retries_a_system_prompt_and_structured_output_are_stored_once(db):
    agent = Agent(
        AutomaticModel(), system_prompt="Be brief.", output_type=list[int], capabilities=[StoreCapability(db)]
    )

    @agent.tool
    def find(ctx) -> str:
        if not ctx.retry:
            raise ModelRetry("Again.")
        return "found"

    written = [one for prompt in "abc" for one in asyncio.run(agent.run(prompt, conversation_id="c")).new_messages()]

    assert formats.write("pydantic-ai", db.conversation("c").messages())["messages"] == dumped(written)


def test_a_deferred_call_waits_until_it_is_approved(db):
    def reply(messages, info):
        seen.append(messages)
        made = [m.ToolCallPart("find", {}, "a"), m.ToolCallPart("refund", {}, "b")]
        return m.ModelResponse(made if len(seen) == 1 else [m.TextPart("Done.")])

    seen = []
    capability = StoreCapability(db, conversation="c", owner=lambda ctx: ctx.deps)
    agent = Agent(FunctionModel(reply), output_type=[str, DeferredToolRequests], capabilities=[capability])
    agent.tool_plain(name="find")(lambda: "FOUND")
    agent.tool_plain(name="refund", requires_approval=True)(lambda: "REFUNDED")
    asyncio.run(agent.run("Refund it.", deps="ann"))
    assert [one.call.call_id for one in db.tool_calls(status="waiting", owner="ann")] == ["b"]

    asyncio.run(agent.run(deferred_tool_results=DeferredToolResults(approvals={"b": True}), deps="ann"))

    assert [one.output.output for one in db.conversation("c").tool_calls()] == ["FOUND", "REFUNDED"]
    assert db.conversation("c").info().messages == 5 and "unknown" not in str(seen[-1])


def test_a_failed_model_call_keeps_the_prompt_and_the_next_run_sees_it(db):
    def reply(messages, info):
        seen.append([part.content for message in messages for part in message.parts])
        if len(seen) == 1:
            raise ConnectionError
        return m.ModelResponse([m.TextPart("Done.")])

    seen = []
    agent = Agent(FunctionModel(reply), capabilities=[StoreCapability(db, conversation="c")])
    with pytest.raises(ConnectionError):
        asyncio.run(agent.run("One."))
    asyncio.run(agent.run("Two."))

    assert seen[-1] == ["One.", "Two."]
    assert [message.text() for message in db.conversation("c").messages()] == ["One.", "Two.", "Done."]


def scripted(seen, *replies):
    """Says "Done." once it has given its replies."""

    def reply(messages, info):
        seen.append(messages)
        return m.ModelResponse([replies[len(seen) - 1] if len(seen) <= len(replies) else m.TextPart("Done.")])

    return FunctionModel(reply)


def test_an_approved_call_runs_as_it_was_made_though_a_window_shortens_and_renames_it(db):
    model = scripted([], m.ToolCallPart("write", {"text": prose(3000)}, "functions.write:0"))
    capability = StoreCapability(db, conversation="c", budget=1000)
    agent = Agent(model, output_type=[str, DeferredToolRequests], capabilities=[capability])

    @agent.tool_plain(requires_approval=True)
    def write(text: str) -> bool:
        return text == prose(3000)

    asyncio.run(agent.run("Write it."))
    asyncio.run(agent.run(deferred_tool_results=DeferredToolResults(approvals={"functions.write:0": True})))

    assert [one.output.output for one in db.tool_calls()] == [True]


def test_a_prompt_at_the_end_of_a_given_history_is_new(db):
    agent = Agent(scripted([]), capabilities=[StoreCapability(db, conversation="c")])
    client = []
    for prompt in ("One.", "Two.", "Two."):
        client += [m.ModelRequest([m.UserPromptPart(prompt)])]
        asyncio.run(agent.run(message_history=client))
        client += [m.ModelResponse([m.TextPart("Done.")])]

    assert [one.text() for one in db.conversation("c").messages()] == [
        "One.",
        "Done.",
        "Two.",
        "Done.",
        "Two.",
        "Done.",
    ]


def test_a_result_at_the_end_of_a_given_history_answers_a_call_that_waits(db):
    chat = db.conversation("c")
    asked = [m.ModelRequest([m.UserPromptPart("Pay.")]), m.ModelResponse([m.ToolCallPart("pay", {}, "a")])]
    chat.append(dumped(asked), format="pydantic-ai")
    chat.mark("m1p0", "waiting")
    agent = Agent(scripted([]), capabilities=[StoreCapability(db, conversation="c")])
    asyncio.run(agent.run(message_history=[*asked, m.ModelRequest([m.ToolReturnPart("pay", "Paid.", "a")])]))

    assert chat.tool_call("a").output.output == "Paid."


def test_a_dynamic_system_prompt_is_sent_as_it_is_now(db):
    seen = []
    agent = Agent(scripted(seen), capabilities=[StoreCapability(db, conversation="c")])
    agent.system_prompt(dynamic=True)(lambda ctx: f"The user is {ctx.deps}.")
    for rank in ("admin", "guest"):
        asyncio.run(agent.run("Hi.", deps=rank))

    assert [part.content for part in seen[1][0].parts] == ["The user is guest.", "Hi."]


def test_an_object_that_a_tool_attaches_for_the_application_does_not_fail_the_run(db):
    agent = Agent(scripted([], m.ToolCallPart("find", {}, "a")), capabilities=[StoreCapability(db)])
    agent.tool_plain(name="find")(lambda: m.ToolReturn("FOUND", metadata=object()))
    asyncio.run(agent.run("Go."))

    assert db.tool_calls()[0].output.extra["metadata"] == "[object, not stored]"


def echoing(db):
    """An agent that answers with the prompts that it was shown."""

    def answer(messages, info):
        prompts = [part.content for one in messages for part in one.parts if part.part_kind == "user-prompt"]
        return m.ModelResponse([m.TextPart(" ".join(prompts))])

    async def stream(messages, info):
        yield answer(messages, info).text

    model = FunctionModel(answer, stream_function=stream, profile={"supports_thinking": True})
    return Agent(model, capabilities=[StoreCapability(db, conversation="c")])


def test_a_change_of_settings_is_stored_once_and_repeats_no_prompt(db):
    agent = echoing(db)

    for prompt, effort in [("One", "high"), ("Two", "high"), ("Three", "low")]:
        result = agent.run_sync(prompt, model_settings={"thinking": effort})

    parts = [part for one in db.conversation("c").messages() for part in one.content if isinstance(part, AnyPart)]
    assert result.output == "One Two Three"
    assert [part.value["settings"] for part in parts] == [{"thinking": "high"}, {"thinking": "low"}]


def test_a_prompt_that_an_interface_sends_again_replaces_its_turn(db):
    agent, chat = echoing(db), db.conversation("c")

    async def send(id, text):
        prompt = {"id": id, "role": "user", "parts": [{"type": "text", "text": text}]}
        body = json.dumps({"id": "c", "trigger": "submit-message", "messages": [prompt]}).encode()
        async for _ in VercelAIAdapter(agent, VercelAIAdapter.build_run_input(body)).run_stream():
            pass
        return chat.messages()[-1].text()

    answers = [asyncio.run(send(*prompt)) for prompt in [("a", "Yes"), ("b", "Yes"), ("c", "Go"), ("b", "No")]]

    assert answers == ["Yes", "Yes Yes", "Yes Yes Go", "Yes No"]
    assert len(chat.branches("b")) == 2
