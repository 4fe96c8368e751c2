"""What a provider sent comes back as it was, and is really read."""

import json
from collections import Counter

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from store import AnyPart, FileData, InlineData, InvalidMessage, Reasoning, Text, ToolCall, ToolOutput, fit, formats
from store.model.parts import any_type, flattened
from tests.formats.walking import objects_in, strings_in
from tests.logs import logs
from tests.traffic import by_topic

_TYPED = {
    "text", "input_text", "output_text", "refusal", "tool_use", "tool_result", "thinking", "redacted_thinking",
    "image", "image_url", "input_image", "input_audio", "file", "input_file", "function", "message", "reasoning",
    "function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output", "computer_call",
    "functionCall", "functionResponse", "function_response", "inlineData", "inline_data", "fileData",
    "thought", "function_result", "audio", "video",
}  # fmt: skip


def _parts(provider, corpus):
    read = (formats.read(provider, case["request"]) for case in corpus)
    return [part for messages in read for message in messages for part in flattened(message.content)]


@by_topic
def test_every_request_comes_back_equal(new_chat, provider, corpus):
    for case in corpus:
        chat = new_chat()
        chat.append(case["request"], format=provider)

        assert formats.write(provider, chat.messages()) == case["request"], case["id"]


def test_every_run_comes_back_equal(new_chat, traffic):
    for run in traffic.runs():
        chat = new_chat()
        chat.append(run["messages"], format="openai-chat")

        assert formats.write("openai-chat", chat.messages()) == {"messages": run["messages"]}, run["id"]


def test_what_has_a_typed_part_is_read_as_one(provider, corpus):
    parts = _parts(provider, corpus)
    opaque = [part for part in parts if isinstance(part, AnyPart)]
    kinds = Counter(map(type, parts))

    assert not [part for part in opaque if {any_type(part), *(() if any_type(part) else part.value)} & _TYPED]
    assert all(kinds[kind] for kind in (Text, ToolCall, ToolOutput, InlineData, FileData))
    assert kinds[Reasoning] or provider == "openai-chat"


def test_extra_holds_no_second_copy(provider, corpus):
    seen = 0
    for part in _parts(provider, corpus):
        content = getattr(part, "text", None) or getattr(part, "output", None) or getattr(part, "args", None)
        long = {text for text in strings_in(content) if len(text) > 20}
        seen += len(long)

        assert not [text for text in long if text in json.dumps(part.extra, ensure_ascii=False)]
    assert seen


@by_topic
def test_a_changed_part_is_written_from_its_fields(provider, corpus):
    changes = {Text: {"text": "CHANGED"}, ToolCall: {"args": {"k": "CHANGED"}}, ToolOutput: {"output": "CHANGED"}}
    seen = 0
    for case in corpus:
        messages = formats.read(provider, case["request"])
        changed = [
            replace(message, content=[replace(part, **changes.get(type(part), {})) for part in message.content])
            for message in messages
        ]
        wanted = sum(type(part) in changes for message in messages for part in message.content)

        assert json.dumps(formats.write(provider, changed)).count("CHANGED") == wanted, case["id"]
        seen += wanted
    assert seen


NEW_KINDS = {
    "openai-chat": {"messages": [{"role": "user", "content": [{"type": "smell", "of": [1]}], "mood": "calm"}]},
    "openai-responses": {"input": [{"role": "user", "content": "Hi"}, {"type": "smell_call", "id": "s1", "of": [1]}]},
    "anthropic": {"messages": [{"role": "user", "content": [{"type": "smell", "of": [1]}]}]},
    "gemini": {"contents": [{"role": "user", "parts": [{"smell": {"of": [1]}}]}]},
    "gemini-interactions": {
        "input": [{"type": "user_input", "content": [{"type": "smell"}]}, {"type": "sniff", "of": [1]}]
    },
}


def test_a_kind_of_block_that_is_not_known_yet_survives(chat, provider):
    chat.append(NEW_KINDS[provider], format=provider)

    assert formats.write(provider, chat.messages()) == NEW_KINDS[provider]


@pytest.mark.parametrize("provider", ["openai-responses", "anthropic", "gemini-interactions"])
def test_a_kind_of_block_that_is_not_known_yet_is_sent_back(provider):
    assert fit(formats.read(provider, NEW_KINDS[provider]), None, format=provider).request == NEW_KINDS[provider]


_json = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)
_spellings = st.builds(
    json.dumps,
    _json,
    ensure_ascii=st.booleans(),
    indent=st.sampled_from([None, 1, 2, "\t"]),
    separators=st.sampled_from([None, (",", ":"), (" ,", " : ")]),
)


@given(_spellings | st.text() | st.sampled_from(['{"a":1,"a":2}', '{"a":1.50,"b":1E3}', ' {"a":"\\/"}\n', "[" * 999]))
def test_arguments_keep_their_spelling(text):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": text}}
    request = {"messages": [{"role": "assistant", "content": None, "tool_calls": [call]}]}

    assert formats.write("openai-chat", formats.read("openai-chat", request)) == request


@given(data=st.data())
def test_a_request_with_any_field_damaged_is_read_or_refused_clearly(provider, corpus, data):
    small = [case["request"] for case in corpus[:80]]
    request = json.loads(json.dumps(data.draw(st.sampled_from(range(len(small))).map(small.__getitem__))))
    holders = [one for one in objects_in(request) if one]
    holder = holders[data.draw(st.integers(0, len(holders) - 1))]
    holder[data.draw(st.sampled_from(sorted(holder)))] = data.draw(_json)
    try:
        messages = formats.read(provider, request)
    except InvalidMessage:
        return

    for target in formats.FORMATS:
        json.dumps(fit(messages, None, format=target).request, allow_nan=False, default=bytes.hex)


@pytest.mark.parametrize("data", [7, [7], {"content": "no role"}, None])
def test_what_is_no_message_is_refused_by_name(provider, data):
    with pytest.raises(InvalidMessage, match=provider):
        formats.read(provider, data)


def _containers(value):
    held = msgspec.structs.astuple(value) if isinstance(value, msgspec.Struct) else value
    if isinstance(held, (dict, list, tuple)):
        yield from [id(held)] * (not isinstance(held, tuple))
        for item in held.values() if isinstance(held, dict) else held:
            yield from _containers(item)


def _assert_nothing_is_shared(messages, format):
    window = fit(messages, None, format=format)
    kept = [one.message for one in window._sent]

    assert not set(_containers(window.request)) & set(_containers(kept))


def test_a_request_shares_nothing_with_the_messages_that_it_was_written_from(provider, corpus):
    for case in corpus:
        messages = formats.read(provider, case["request"])
        for format in (provider, "anda"):
            _assert_nothing_is_shared(messages, format)


@pytest.mark.parametrize("format", formats.FORMATS)
@given(messages=logs())
def test_nor_does_one_of_any_other_log(format, messages):
    _assert_nothing_is_shared(messages, format)
    _assert_nothing_is_shared(formats.read(format, fit(messages, None, format=format).request), format)
