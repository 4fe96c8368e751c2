"""What is sent is what is counted."""

import io
import json
import wave

import pytest
from hypothesis import given
from hypothesis import strategies as st

from store import BudgetTooSmall, InlineData, Message, fit, formats
from tests.made_up import anthropic as claude
from tests.made_up import gemini, openai_responses
from tests.made_up import gemini_interactions as steps
from tests.made_up.files import encoded
from tests.rules.rulebook import objects_in
from tests.samples import png, prose

PROVIDERS = ["openai-chat", "openai-responses", "anthropic", "gemini", "bedrock", "gemini-interactions"]
_FUNCTION = {"name": "find", "arguments": '{"q":"bag"}'}
_CITED = {"type": "web_search_result_location", "url": "https://example.org", "title": "Log", "cited_text": "Seen."}
HISTORIES = {
    "openai-chat": [
        {"role": "user", "name": "ann", "content": [{"type": "image_url", "image_url": {"url": "https://a.org/b"}}]},
        {
            "role": "assistant",
            "content": "Wait.",
            "tool_calls": [{"id": "a", "type": "function", "function": _FUNCTION}],
        },
        {"role": "tool", "tool_call_id": "a", "content": "Lisbon"},
    ],
    "openai-responses": [
        openai_responses.user([openai_responses.text("Where?")]),
        {**openai_responses.thinks(1, "Hm."), "content": [{"type": "reasoning_text", "text": "Well."}]},
        openai_responses.says(1),
        openai_responses.call("a"),
        openai_responses.result("a"),
    ],
    "anthropic": [
        claude.user(),
        claude.says(claude.thinks(), claude.text(citations=[_CITED]), claude.call("a")),
        claude.user(claude.result("a", [claude.text()])),
    ],
    "bedrock": [
        {"role": "user", "content": [{"text": "Where?"}, {"cachePoint": {"type": "default"}}]},
        {
            "role": "assistant",
            "content": [
                {"reasoningContent": {"reasoningText": {"text": "Hm.", "signature": "c2ln"}}},
                {"toolUse": {"toolUseId": "a", "name": "find", "input": {"q": "bag"}}},
            ],
        },
        {"role": "user", "content": [{"toolResult": {"toolUseId": "a", "content": [{"json": {"at": "Oslo"}}]}}]},
    ],
    "gemini": [gemini.user(), gemini.says(gemini.signed(gemini.call())), gemini.user(gemini.result())],
    "gemini-interactions": [
        steps.system(added_tools=[steps.TIDES]),
        steps.user(),
        steps.thought(steps.text()),
        steps.CODE,
        steps.RAN,
        steps.says(steps.text(annotations=[{"type": "url_citation", "url": "https://example.org", "title": "Log"}])),
        steps.call(signature="c2ln"),
        steps.result(result=[steps.text()]),
    ],
}
BULKS = {"prose": prose(20_000), "letters": "QUJD" * 25_000, "spaces": " " * 100_000}


@st.composite
def swollen(draw):
    """A history with bulk in any one place: at the end of any text, or under a new key of any object."""
    format = draw(st.sampled_from(PROVIDERS))
    history, bulk = json.loads(json.dumps(HISTORIES[format])), BULKS[draw(st.sampled_from(sorted(BULKS)))]
    holder = draw(st.sampled_from(list(objects_in(history))))
    texts = [key for key, value in holder.items() if isinstance(value, str) and key not in ("type", "role")]
    key = draw(st.sampled_from(["note", *texts]))
    holder[key] = holder.get(key, "") + bulk if key in texts else draw(st.sampled_from([bulk, [{"text": bulk}]]))
    return format, history


@given(swollen(), st.sampled_from([None, 2_000]))
def test_no_request_is_much_larger_than_its_tokens(new_chat, case, budget):
    chat = new_chat()
    chat.append(case[1], format=case[0])
    for target in PROVIDERS:
        try:
            window = chat.window(budget, format=target)
        except BudgetTooSmall:
            continue
        # Tokenizers take long runs of spaces at a small price.
        size = len(json.dumps(window.request).replace(" " * 64, ""))
        assert size < 10 * window.tokens + 2_000, target


@pytest.mark.parametrize(
    "arguments",
    [
        '{"q":' + "\n \t" * 9_000 + "1}",
        '{"q":"' + prose(9_000) + '","q":1}',
        json.dumps({"q": "行李" * 2_000}),
        json.dumps({"q": [[[[[[1]]]]]] * 300}, indent=2),
    ],
    ids=["white space", "a key twice", "escapes", "indented"],
)
def test_the_spelling_of_arguments_is_counted_and_given_up_to_fit(chat, arguments):
    log = [openai_responses.user(), openai_responses.call("a", arguments), openai_responses.result("a")]
    chat.append(log, format="openai-responses")

    whole, small = (chat.window(budget, format="openai-responses") for budget in (None, 1_000))

    assert whole.request["input"] == log and whole.tokens > len(arguments) / 7
    assert len(json.dumps(small.request, ensure_ascii=False)) < 7_000


@pytest.mark.parametrize(("seconds", "tokens"), [(2, 64), (300, 9_600)])
def test_sound_is_counted_by_its_length(seconds, tokens):
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 1, 4_000, 0, "NONE", ""))
        sound.writeframes(bytes(4_000 * seconds))

    streamed = file.getvalue()[:40] + b"\xff" * 4 + file.getvalue()[44:]  # Its header does not know its length.

    assert InlineData("audio/wav", file.getvalue()).estimated_tokens() == tokens
    assert InlineData("audio/wav", streamed).estimated_tokens() == tokens + 1


def test_an_image_at_its_original_size_is_counted_by_its_patches():
    def tokens(detail):
        image = {"type": "input_image", "image_url": f"data:image/png;base64,{encoded(png(3200, 1600).data)}"}
        log = formats.read("openai-responses", [openai_responses.user([{**image, "detail": detail}])])
        return fit(log, None, format="openai-responses").tokens

    assert tokens("high") < 1_200 and 6_000 <= tokens("original") < 6_020


def test_a_deferred_tool_is_counted_once_it_is_loaded():
    tools = [{"name": name, "description": prose(1_000), "defer_loading": True} for name in ("weigh", "feed")]
    found = claude.result("a", [{"type": "tool_reference", "tool_name": "weigh"}])
    log = formats.read("anthropic", [claude.user(), claude.says(claude.call("a")), claude.user(found)])

    before, after = (fit(some, None, format="anthropic", tools=tools).tokens for some in (log[:1], log))

    assert before < 600 and 1_000 < after - before < 1_500


def test_openai_shows_only_the_name_and_description_of_a_deferred_tool():
    tool = {"type": "function", "name": "fire", "parameters": {"description": prose(1_000)}, "defer_loading": True}
    tools = [tool, {"type": "namespace", "name": "studio", "tools": [tool]}]

    assert fit([Message("user", "Hi")], None, format="openai-responses", tools=tools).tokens < 100
