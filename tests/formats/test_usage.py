"""Each provider's usage, read field by field and priced as the price library prices the same response."""

import genai_prices
import openai
import pytest

from harness.scripted_streams import events
from store import Policy, Usage, formats
from tests.made_up.streams import events_of
from tests.mock_provider import mock_provider
from tests.samples import user


def claude(model="claude-sonnet-4-5", **usage):
    content = [{"type": "text", "text": "Hi."}]
    body = {"type": "message", "role": "assistant", "content": content, "stop_reason": "end_turn"}
    return {"id": "r1", "model": model, "usage": {"input_tokens": 900, "output_tokens": 70, **usage}, **body}


def completion(model, **usage):
    choices = [{"index": 0, "message": {"role": "assistant", "content": "Hi."}, "finish_reason": "stop"}]
    usage = {"prompt_tokens": 900, "completion_tokens": 70, "total_tokens": 970, **usage}
    return {"id": "r1", "object": "chat.completion", "model": model, "choices": choices, "usage": usage}


def gemini(model, **details):
    usage = {
        "promptTokenCount": 900,
        "candidatesTokenCount": 70,
        "thoughtsTokenCount": 30,
        "cachedContentTokenCount": 200,
    }
    for key, counts in details.items():
        usage[f"{key}TokensDetails"] = [{"modality": name, "tokenCount": count} for name, count in counts.items()]
    candidate = {"content": {"role": "model", "parts": [{"text": "Hi."}]}, "finishReason": "STOP"}
    return {"responseId": "r1", "modelVersion": model, "candidates": [candidate], "usageMetadata": usage}


WRITES = {"ephemeral_5m_input_tokens": 100, "ephemeral_1h_input_tokens": 400}
RESPONSES = {
    "an hour's cache": ("anthropic", "anthropic", claude(cache_creation_input_tokens=500, cache_creation=WRITES)),
    "searches": ("anthropic", "anthropic", claude(server_tool_use={"web_search_requests": 3})),
    "audio": (
        "openai-chat",
        "openai",
        completion(
            "gpt-audio", prompt_tokens_details={"audio_tokens": 300}, completion_tokens_details={"audio_tokens": 50}
        ),
    ),
    "Grok's reasoning": (
        "openai-chat",
        "x-ai",
        completion("grok-4", total_tokens=1_470, completion_tokens_details={"reasoning_tokens": 500}),
    ),
    "OpenAI's reasoning": (
        "openai-chat",
        "openai",
        completion("o3", completion_tokens_details={"reasoning_tokens": 50}),
    ),
    "cached sound": (
        "gemini",
        "google",
        gemini("gemini-2.5-flash", prompt={"AUDIO": 500, "TEXT": 400}, cache={"AUDIO": 150}),
    ),
    "an image made": ("gemini", "google", gemini("gemini-2.5-flash-image", candidates={"IMAGE": 60, "TEXT": 10})),
    "a video made": ("gemini", "google", gemini("gemini-omni-flash-preview", candidates={"VIDEO": 60, "TEXT": 10})),
}


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("case", RESPONSES)
def test_a_request_costs_what_the_price_library_says(common_db, chat, case, is_streamed):
    format, provider, response = RESPONSES[case]
    if is_streamed:
        chat.append(user())
        list(chat.stream(Policy(900, format), lambda **_: iter(events_of(format, response))))
    else:
        chat.append(user())
        chat.send(Policy(900, format), lambda **_: response)

    flavor = "chat" if format == "openai-chat" else "default"
    listed = genai_prices.extract_usage(response, provider_id=provider, api_flavor=flavor).calc_price().total_price
    [request], [spend] = common_db.requests(conversation=chat.id), common_db.usage(conversation=chat.id)
    assert request.cost == spend.cost == pytest.approx(float(listed)) and spend.is_complete
    assert is_streamed or request.response_id == "r1"


@pytest.mark.parametrize(
    ("reported", "usage"),
    [
        ({"prompt_cache_hit_tokens": 600}, Usage(900, 70, 600)),
        ({"total_tokens": 1_400}, Usage(900, 500)),
        (
            {"total_tokens": 1_470, "cache_read_input_tokens": 300, "cache_creation_input_tokens": 200},
            Usage(1_400, 70, 300, 200),
        ),
        ({"cache_read_input_tokens": 300, "cache_creation_input_tokens": 200}, Usage(900, 70, 300, 200)),
        ({"citation_tokens": 20, "reasoning_tokens": 10, "num_search_queries": 2}, Usage(900, 100, web_searches=2)),
        ({"total_tokens": "many", "prompt_tokens_details": [], "cached_tokens": -4}, Usage(900, 70)),
    ],
    ids=["deepseek", "gemini", "cache outside the prompt", "cache inside it", "perplexity", "nonsense"],
)
def test_servers_that_copy_openai_count_in_their_own_ways(reported, usage):
    assert formats.read("openai-chat", completion("m", **reported))[0].usage == usage


@pytest.mark.parametrize(("model", "searches"), [("gemini-3-flash-preview", 2), ("gemini-2.5-flash", 1)])
def test_gemini_charges_for_each_query_and_before_version_3_for_each_prompt(model, searches):
    def grounded(*queries, **candidate):
        body = gemini(model)
        body["candidates"][0] |= {"groundingMetadata": {"webSearchQueries": list(queries)}, **candidate}
        return body

    whole, stream = grounded("bags", "", "Oslo", "bags", 7), [grounded("bags", finishReason=None), grounded("Oslo")]

    assert [formats.read("gemini", data)[0].usage.web_searches for data in (whole, stream)] == [searches] * 2
    assert formats.read("gemini", grounded())[0].usage.web_searches == 0


def test_bedrock_and_the_frameworks_report_an_hours_cache_too():
    details = [{"ttl": "1h", "inputTokens": 400}, {"ttl": "5m", "inputTokens": 100}]
    usage = {"inputTokens": 400, "outputTokens": 70, "cacheWriteInputTokens": 500, "cacheDetails": details}
    totals = {"input_tokens": 900, "output_tokens": 70}
    langchain = {"content": "Hi.", "usage_metadata": totals | {"input_token_details": WRITES | {"cache_creation": 0}}}
    replies = {
        "bedrock": {"output": {"message": {"role": "assistant", "content": []}}, "usage": usage},
        "langchain": {"type": "ai", "data": langchain},
        "pydantic-ai": {
            "kind": "response",
            "parts": [],
            "usage": totals | {"cache_write_tokens": 500, "cache_write_1h_tokens": 400},
        },
    }

    assert {formats.read(format, [reply])[0].usage for format, reply in replies.items()} == {
        Usage(900, 70, 0, 500, 400)
    }


def test_each_of_claudes_iterations_is_priced_as_its_own_model_and_size(common_db, chat):
    def iteration(kind, tokens, output=10, **model):
        return {"type": kind, "input_tokens": tokens, "output_tokens": output, **model}

    iterations = [
        iteration("compaction", 199_500),
        iteration("advisor_message", 1_000, model="claude-opus-4-1"),
        iteration("message", 2_000, model="claude-haiku-4-5"),
        iteration("message", 4_000, output=0, model="claude-opus-4-5"),
        iteration("fallback_message", 900, output=70, model="claude-sonnet-4-5"),
    ]
    chat.append(claude(iterations=iterations) | {"id": chat.id}, format="anthropic")

    [request] = common_db.requests(conversation=chat.id)
    costs = {spend.key: spend.cost for spend in common_db.usage(by="model", conversation=chat.id)}
    assert costs == {"claude-sonnet-4-5": 0.6024, "claude-opus-4-1": 0.01575, "claude-haiku-4-5": 0.00205}
    assert (request.usage, request.cost) == (Usage(203_400, 100), pytest.approx(sum(costs.values())))
    assert common_db.usage(conversation=chat.id)[0].requests == 1


@pytest.mark.parametrize("is_refused", [False, True])
def test_a_chat_stream_is_asked_for_its_usage_and_its_caller_sees_no_change(common_db, chat, is_refused):
    def answer(body):
        if is_refused and "stream_options" in body:
            return 400, {"error": {"message": "Unknown parameter: stream_options", "code": "unknown_parameter"}}
        return (chunk for chunk in events("openai-chat", ["Hi."], 900) if chunk["choices"] or "stream_options" in body)

    chat.append(user())
    with mock_provider(answer) as server, openai.OpenAI(base_url=server.url, api_key="none") as client:
        chunks = chat.stream(Policy(900, "openai-chat", model="m"), client.chat.completions.create, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Hi."

    rows = [(r.usage and r.usage.input_tokens, str(r.error)) for r in common_db.requests(conversation=chat.id)]
    assert rows == (
        [(None, "None"), (None, "BadRequestError 400 unknown_parameter")] if is_refused else [(900, "None")]
    )


@pytest.mark.parametrize("spell", [float, str])
def test_googles_counts_may_have_passed_through_a_data_frame(spell):
    response = gemini("gemini-2.5-flash", prompt={"AUDIO": spell(300)})
    response["usageMetadata"] |= {"promptTokenCount": spell(900), "thoughtsTokenCount": spell(30)}
    counts = {
        "total_input_tokens": spell(900),
        "total_output_tokens": spell(100),
        "total_cached_tokens": spell(200),
        "input_tokens_by_modality": [{"modality": "audio", "tokens": spell(300)}],
    }

    [generated] = formats.read("gemini", response)
    [interaction] = formats.read("gemini-interactions", {"status": "completed", "steps": [], "usage": counts})

    assert generated.usage == interaction.usage == Usage(900, 100, 200, input_audio_tokens=300)
