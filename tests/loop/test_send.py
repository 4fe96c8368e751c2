"""`send`, with the providers' real SDKs against a server on loopback."""

import asyncio
import json
import threading

import anthropic
import openai
import pytest
from google import genai
from google.genai import types

from harness.scripted import CountingProvider, TooLong, response
from harness.shared import APIS, lines
from store import (
    AsyncStore,
    BudgetTooSmall,
    Conflict,
    InvalidArgument,
    InvalidMessage,
    Message,
    NotFound,
    Policy,
    Text,
    ToolCall,
    is_overflow,
    recall_tool,
)
from tests.mock_provider import mock_provider
from tests.samples import answer, prose, says, task, user

CALL = ToolCall("find", {"tag": "LX-204"}, "call_1")
TOO_LONG = {
    "openai-chat": {"error": {"code": "context_length_exceeded", "message": "Shorten it."}},
    "openai-responses": {"error": {"code": "context_length_exceeded", "message": "Shorten it."}},
    "anthropic": {"type": "error", "error": {"message": "prompt is too long: 2200 tokens > 1500 maximum"}},
    "gemini": {"error": {"code": 400, "message": "The input token count (2200) exceeds what is allowed (1500)."}},
}
TOO_LONG["gemini-interactions"] = {"error": TOO_LONG["gemini"]["error"] | {"code": "invalid_request"}}


def method(format, url, awaited=False):
    """The SDK's method, and the arguments that it insists on."""
    if format.startswith("gemini"):
        client = genai.Client(api_key="none", http_options={"base_url": url})
        if format == "gemini-interactions":
            return lambda **given: (client.aio if awaited else client).interactions.create(**given), {}
        return lambda **given: (client.aio if awaited else client).models.generate_content(**given), {}
    if format == "anthropic":
        kind = anthropic.AsyncAnthropic if awaited else anthropic.Anthropic
        return kind(base_url=url, api_key="none").messages.create, {"max_tokens": 9}
    client = (openai.AsyncOpenAI if awaited else openai.OpenAI)(base_url=url, api_key="none")
    return (client.responses if format == "openai-responses" else client.chat.completions).create, {}


def refusing_once(format):
    answers = iter([(400, TOO_LONG[format]), response(format, CALL, 1200)])
    return mock_provider(lambda body: next(answers))


def policy_for(format):
    return Policy(2000, format, model="m", system="You trace luggage.", tools=[recall_tool(format)], slack=0)


def assert_sent_shrunk_and_stored(chat, server, format, reply):
    first, second = map(json.dumps, server.bodies)
    window = chat.seen(chat.tool_call("call_1").position)

    assert "You trace luggage." in second and "recall" in second and len(second) < 0.8 * len(first)
    assert hasattr(reply, "model_dump") and chat.messages(last=1)[0].usage.input_tokens == 1200
    assert window.exact and "ceiling" in [edit.kind for edit in chat.window(policy_for(format)).edits]


@pytest.mark.parametrize("format", APIS)
def test_a_blocking_client_is_called_again_after_an_overflow_and_its_reply_stored(chat, format):
    chat.append(task(60))
    with refusing_once(format) as server:
        call, arguments = method(format, server.url)
        reply = chat.send(policy_for(format), call, **arguments)

    assert_sent_shrunk_and_stored(chat, server, format, reply)


@pytest.mark.parametrize("awaited", [True, False], ids=["async client", "blocking client"])
@pytest.mark.parametrize("format", APIS)
def test_an_async_store_takes_either_kind_of_client(db, target, format, awaited):
    async def main():
        call, arguments = method(format, server.url, awaited)
        async with AsyncStore(target) as store:
            return await store.conversation("c").send(policy_for(format), call, **arguments)

    db.conversation("c").append(task(60))
    with refusing_once(format) as server:
        reply = asyncio.run(main())

    assert_sent_shrunk_and_stored(db.conversation("c"), server, format, reply)


def test_a_blocking_client_runs_off_the_loop_and_an_async_one_needs_an_async_store(db, target):
    threads = []

    async def awaited(**request):
        return response("anthropic", CALL)

    async def main():
        async with AsyncStore(target) as store:
            call = lambda **request: threads.append(threading.current_thread()) or response("anthropic", CALL)  # noqa: E731
            await store.conversation("c").send(Policy(500, "anthropic"), call)

    db.conversation("c").append(user())
    asyncio.run(main())

    assert threads != [threading.current_thread()] and len(threads) == 1
    with pytest.raises(InvalidArgument, match="AsyncStore"):
        db.conversation("c").send(Policy(500, "anthropic"), awaited)


@pytest.mark.parametrize("config", [{"temperature": 0.5}, types.GenerateContentConfig(temperature=0.5)])
def test_geminis_config_is_merged_into_a_copy(chat, config):
    chat.append(user())
    before = repr(config)
    with mock_provider(lambda body: response("gemini", Text("Hi"))) as server:
        chat.send(policy_for("gemini"), method("gemini", server.url)[0], config=config)

    assert server.bodies[0]["generationConfig"]["temperature"] == 0.5 and server.bodies[0]["systemInstruction"]
    assert repr(config) == before


@pytest.mark.parametrize(
    ("format", "given", "named"),
    [
        ("anthropic", {"system": "Again."}, "system"),
        ("openai-chat", {"messages": []}, "messages"),
        ("openai-responses", {"tools": []}, "tools"),
        ("gemini", {"config": {"systemInstruction": "Again."}}, "system_instruction"),
        ("anthropic", {"stream": True}, "stream"),
    ],
)
def test_a_key_given_twice_is_refused_before_any_call(chat, format, given, named):
    chat.append(task(60))
    policy = Policy(900, format, system="Hi.", tools=[recall_tool(format)], summarizer=lambda *_: pytest.fail("called"))

    with pytest.raises(InvalidArgument, match=named):
        chat.send(policy, lambda **request: pytest.fail("called"), **given)


def test_the_model_argument_wins_over_the_policys(chat):
    chat.append(task(5))
    models = []
    for given in ({}, {"model": "claude-opus-5-5"}):
        reply = lambda model, **request: models.append(model) or response("anthropic", Text("Hi"), 0)  # noqa: E731
        chat.send(Policy(9000, "anthropic", model="claude-haiku-4-5"), reply, **given)
    older, newer = (chat.seen(entry.position) for entry in chat.entries(last=2))

    assert models == ["claude-haiku-4-5", "claude-opus-5-5"]
    assert newer.costs[2] > 1.15 * older.costs[2]


def test_any_other_error_passes_through_and_nothing_is_stored(chat):
    chat.append(user())
    with mock_provider(lambda body: (400, {"error": {"message": "No such model."}})) as server:
        with pytest.raises(openai.BadRequestError):
            chat.send(policy_for("openai-chat"), method("openai-chat", server.url)[0])

        assert (len(server.bodies), chat.messages()) == (1, [user()])


@pytest.mark.parametrize(("steps", "calls"), [(200, 4), (0, 1)], ids=["three retries", "nothing to cut"])
def test_an_overflow_that_shrinking_cannot_mend_reaches_the_caller(chat, steps, calls):
    chat.append(task(steps))
    provider = CountingProvider("anthropic", limit=1, gives_figures=False)

    with pytest.raises(TooLong):
        chat.send(Policy(5000, "anthropic"), provider)
    assert provider.refused == calls and chat.info().version == 1


def test_a_ceiling_holds_only_for_its_model_and_budget_and_outlasts_another_models_reply(chat):
    chat.append(task(200))
    chat.send(Policy(5000, "anthropic", model="a"), CountingProvider("anthropic", limit=3000))
    chat.append(user())
    chat.send(Policy(5000, "anthropic", model="b"), CountingProvider("anthropic"))
    same, other_model, other_budget = (
        chat.window(Policy(budget, "anthropic", model=model))
        for budget, model in ((5000, "a"), (5000, "b"), (6000, "a"))
    )

    assert same.tokens < 3000 < min(other_model.tokens, other_budget.tokens)


def test_a_message_that_the_budget_holds_is_sent_even_if_it_is_over_the_ceiling(chat):
    policy = Policy(5000, "anthropic")
    chat.append(task(200))
    chat.send(policy, CountingProvider("anthropic", limit=1500))
    chat.append(Message("user", prose(2500), pinned=True))

    assert 2500 < chat.window(policy).tokens < 3500
    chat.append(Message("user", prose(2500), pinned=True))
    with pytest.raises(BudgetTooSmall, match=r"5,?000"):
        chat.window(policy)


def test_a_ceiling_from_the_providers_figures_is_not_lowered_by_our_miscount_of_the_retry(chat):
    def call(**request):
        if not refused:
            refused.append(request)
            raise TooLong("prompt is too long: 8000 tokens > 4000 maximum")
        return response("anthropic", Text("Hi"), 2000)  # What made the first request dense was cut from this one.

    refused, policy = [], Policy(5000, "anthropic", slack=0)
    chat.append(task(200))
    chat.send(policy, call)
    chat.append(task(200))

    assert 3400 < chat.window(policy).tokens <= 4000


@pytest.mark.parametrize(
    ("meanwhile", "error"), [("append", Conflict), ("delete", NotFound), ("wrong", InvalidMessage)]
)
def test_a_response_that_cannot_be_stored_is_on_the_error(chat, meanwhile, error):
    chat.append(user())
    paid = response("anthropic" if meanwhile == "wrong" else "openai-chat", Text("PAID"))

    def call(**request):
        {"append": lambda: chat.append(user("Hello?")), "delete": chat.delete}.get(meanwhile, list)()
        return paid

    with pytest.raises(error) as raised:
        chat.send(Policy(500, "openai-chat"), call)

    assert raised.value.response is paid
    assert "PAID" not in str(chat.messages()) and (meanwhile != "delete" or chat.info().version == 0)


def test_a_pin_or_a_title_meanwhile_does_not_lose_the_reply(chat):
    def call(**request):
        chat.pin(0)
        chat.update(title="Lost bag")
        return response("anthropic", CALL)

    chat.append(user())
    chat.send(Policy(500, "anthropic"), call)
    chat.append([answer("call_1"), says()])

    assert chat.tool_call("call_1").status == "ok" and chat.seen(1).exact


@pytest.mark.parametrize(
    "said",
    [
        "request (3268 tokens) exceeds the available context size (3072 tokens), try increasing it",
        "input length and `max_tokens` exceed context limit: 199,000 + 8192 > 200000",
        "This model's maximum context length is 8192 tokens. However, your messages resulted in 9000 tokens.",
        "Input is too long for requested model.",
        "tokens in request more than max tokens allowed",
        "Prompt exceeds max length",
        "Range of input length should be [1, 65536]",
        "Input length 90000 exceeds the maximum length 65536",
        "invalid params, context window exceeds limit",
        "Your request exceeded model token limit: 65536 (requested: 90000)",
        "prompt token count of 90000 exceeds the limit of 65536",
        "The input (90000 tokens) is longer than the model's context length (65536 tokens).",
        "The number of tokens to keep from the initial prompt is greater than the context length.",
        "Prompt has 90000 tokens, but the configured context size is 65536 tokens",
        "Input length 90000 exceeds the maximum allowed input length of 65536 tokens.",
        "prompt (90000 tokens) + max tokens (4000) exceeds the context (65536)",
        "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 8192.",
        "model_context_window_exceeded",
        "Prompt 超长",
        pytest.param(f"prompt is too long: {'9' * 5000} tokens > 200000 maximum", id="no count"),
    ],
)
def test_an_overflow_is_told_from_a_body_or_an_exception(said):
    body = {"error": {"message": said}}

    assert is_overflow(body) and is_overflow(json.dumps(body).encode()) and is_overflow(RuntimeError(said))


@pytest.mark.parametrize(
    "other",
    [
        {"error": {"message": "Rate limit reached: 30000 tokens per minute."}},
        {"error": {"message": "max_tokens: 99999 > 8192, which is the maximum allowed."}},
        response("anthropic", Text("Your prompt is too long.")),
        type("Throttled", (Exception,), {"status_code": 429})("Too many input tokens per minute."),
        {"error": {"message": "Request too large for model `m` on tokens per minute (TPM): Limit 8000"}},
        {"error": {"message": "Invalid 'user': string too long. Expected a string with maximum length 64."}},
        {"error": {"message": "The max tokens of the request exceeds the maximum output tokens of this model."}},
        RuntimeError("context deadline exceeded"),
        RuntimeError("ThrottlingException: Too many tokens, please wait before trying again."),
        None,
    ],
)
def test_other_errors_and_replies_are_no_overflow(other):
    assert not is_overflow(other)


def test_every_recorded_overflow_is_told_and_no_other_refusal():
    assert {is_overflow(case["error"]) for case in lines("corpus/overflows.jsonl")} == {True}
    assert {is_overflow(case["error"]) for case in lines("corpus/rejected.jsonl")} == {False}
