"""Responses are normalised, and go back as their provider accepts them."""

import pytest

from store import Citation, Data, InlineData, Message, Resource, Text, ToolOutput, Usage, fit, formats
from tests.formats.walking import objects_in, signatures_in
from tests.rules import violations
from tests.traffic import Recorded, by_topic


def answered(provider, case):
    reply = formats.read(provider, case["response"])
    outputs = [ToolOutput(call.name, "done", None, call.call_id) for message in reply for call in message.tool_calls()]
    return [*formats.read(provider, case["request"]), *reply, *([Message("tool", outputs)] if outputs else [])]


@pytest.fixture
def replied(corpus):
    cases = [case for case in corpus if case["response"] and case["response"].get("status") != "queued"]
    assert cases
    return cases


@by_topic
def test_each_reply_goes_back_accepted_with_its_signatures(new_chat, provider, replied):
    for case in replied:
        chat = new_chat()
        chat.append(answered(provider, case))
        request = chat.window(None, format=provider).request

        assert violations(provider, request) == [], case["id"]
        said = [case["response"].get(key) for key in ("content", "output", "steps")] + case["response"].get(
            "candidates", []
        )[:1]
        assert set(signatures_in(said)) <= set(signatures_in(request)), case["id"]


def _native_citations(provider, response):
    if provider == "gemini":
        first = (response.get("candidates") or [{}])[0]
        chunks = (first.get("groundingMetadata") or {}).get("groundingChunks") or []
        return [source.get("uri") for chunk in chunks for source in chunk.values()]
    said = [response.get(key) for key in ("output", "content", "steps")] + response.get("choices", [])[:1]
    lists = [one.get("annotations") or one.get("citations") for one in objects_in(said)]
    cited = [one for some in lists if isinstance(some, list) for one in some]
    return [one.get("url") or one.get("url_citation", {}).get("url") for one in cited]


def test_each_native_citation_is_a_citation(provider, traffic, replied):
    seen = 0
    for case in replied:
        native = _native_citations(provider, case["response"])
        blocks = [block for message in formats.read(provider, case["response"]) for block in message.blocks()]
        ours = [block for block in blocks if isinstance(block, Citation)]
        seen += len(native)

        assert all(isinstance(block, (Text, Resource, Data, Citation)) for block in blocks)
        assert len(ours) >= len(native), case["id"]
        assert set(filter(None, native)) <= {citation.uri for citation in ours}, case["id"]
    assert seen or (provider == "openai-chat" and isinstance(traffic, Recorded))  # None was recorded there.


def test_a_chat_annotation_is_a_citation_that_is_not_sent_back():
    cited = {"type": "url_citation", "url_citation": {"url": "https://example.org", "title": "Log"}}
    said = {"role": "assistant", "content": "Late."}
    [message] = formats.read("openai-chat", {"choices": [{"message": {**said, "annotations": [cited]}}]})

    assert message.blocks() == [Text("Late."), Citation("https://example.org", "Log", "https://example.org")]
    assert formats.write("openai-chat", [message]) == {"messages": [said]}


@by_topic
def test_the_last_message_of_a_reply_has_its_model_and_its_stop_reason(provider, replied):
    for case in replied:
        *earlier, last = formats.read(provider, case["response"])

        assert last.model == case["response"].get("model", case["response"].get("modelVersion")), case["id"]
        assert last.stop_reason and not any(message.stop_reason or message.usage for message in earlier), case["id"]


RESPONSES = {
    "openai-chat": {
        "choices": [{"message": {"role": "assistant", "content": None, "refusal": "No."}, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": 100, "completion_tokens": 7, "prompt_tokens_details": {"cached_tokens": 60}},
    },
    "openai-responses": {
        "object": "response",
        "output": [{"type": "message", "role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}],
        "usage": {"input_tokens": 100, "output_tokens": 7, "input_tokens_details": {"cached_tokens": 60}},
    },
    "anthropic": {
        "role": "assistant",
        "content": [{"type": "text", "text": "No."}],
        "stop_reason": "refusal",
        "usage": {"input_tokens": 40, "output_tokens": 7, "cache_read_input_tokens": 60},
    },
    "gemini": {
        "candidates": [{"content": {"role": "model", "parts": [{"text": "No."}]}, "finishReason": "STOP"}],
        "usageMetadata": {
            "promptTokenCount": 100,
            "candidatesTokenCount": 2,
            "thoughtsTokenCount": 5,
            "cachedContentTokenCount": 60,
        },
    },
    "gemini-interactions": {
        "status": "completed",
        "steps": [{"type": "model_output", "content": [{"type": "text", "text": "No."}]}],
        "usage": {
            "total_input_tokens": 90,
            "total_tool_use_tokens": 10,
            "total_output_tokens": 2,
            "total_thought_tokens": 5,
            "total_cached_tokens": 60,
        },
    },
}


def test_a_refusal_is_text_and_cached_tokens_are_part_of_the_input(provider):
    [message] = formats.read(provider, RESPONSES[provider])

    assert (message.blocks(), message.usage) == ([Text("No.")], Usage(100, 7, 60, 0))


@pytest.mark.parametrize(
    ("provider", "response"),
    [
        ("openai-responses", {"object": "response", "output": [
            {"type": "image_generation_call", "id": "ig_1", "status": "completed", "result": "AQID"},
        ]}),
        ("gemini", {"candidates": [
            {"content": {"role": "model", "parts": [{"inlineData": {"mimeType": "image/png", "data": "AQID"}}]}},
        ]}),
    ],
)  # fmt: skip
def test_a_generated_image_is_a_part(provider, response):
    [message] = formats.read(provider, response)

    assert [part.data for part in message.content if isinstance(part, InlineData)] == [b"\1\2\3"]
    assert violations(provider, fit([Message("user", "Draw."), message], None, format=provider).request) == []
