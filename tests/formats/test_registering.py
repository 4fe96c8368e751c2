"""Formats from outside the package, and what is said when none is named."""

import pytest
from openai.types.chat import ChatCompletionMessage

from harness.scripted import response
from harness.scripted_streams import events
from harness.shared import PROVIDERS
from store import InvalidArgument, Message, Store, ToolCall, fit, formats
from store.formats import registry
from tests.samples import every_kind_of_part, png, task, user


class Lines(formats.Codec):
    def read_message(self, data):
        return [Message(data["by"], data["line"], origin=self.name)]

    def write_message(self, message):
        return [{"by": message.role, "kinds": [type(part).__name__ for part in message.content]}]


@pytest.fixture
def lines():
    yield formats.register("lines", Lines)
    del registry.readable["lines"], registry.writable["lines"]


def test_a_codec_with_the_default_rules_gets_only_text_calls_and_outputs(chat, lines):
    chat.append({"by": "user", "line": "Hello"}, format=lines)
    chat.append([*every_kind_of_part(), Message("user", [png()]), *task(50)])
    whole, cut = (chat.window(budget, format=lines) for budget in (None, 500))

    assert {kind for entry in whole.request["messages"] for kind in entry["kinds"]} == {
        "Text",
        "ToolCall",
        "ToolOutput",
    }
    assert cut.tokens <= 500 and cut.request == fit(chat.messages(), 500, format=lines).request


@pytest.mark.parametrize(
    ("given", "cause"),
    [(("anthropic", Lines), "no other format"), (("x", Lines("x")), "Codec"), (("x", Lines, Lines), "Rules")],
)
def test_a_wrong_registration_is_refused_and_changes_nothing(given, cause):
    before = dict(registry.readable)
    with pytest.raises(InvalidArgument, match=cause):
        formats.register(*given)

    assert registry.readable == before


_CALL = {"type": "tool_use", "id": "t", "name": "f", "input": {}}


@pytest.mark.parametrize("format", PROVIDERS)
def test_the_events_of_a_stream_with_no_format_are_read_in_their_own(chat, format):
    chat.append(list(events(format, ["In Lis", "bon."])))

    assert [(message.origin, message.text()) for message in chat.messages()] == [(format, "In Lisbon.")]


@pytest.mark.parametrize(
    ("data", "format"),
    [
        ({"role": "assistant", "content": [_CALL]}, "anthropic"),
        ({"messages": [{"role": "assistant", "content": [_CALL]}]}, "anthropic"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}], "openai-chat"),
        (iter([{"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}]), "openai-responses"),
        ({"system": "Be brief.", "messages": [{"role": "user", "content": "Hi"}]}, "anthropic"),
        ({"role": "assistant", "content": "Oslo", "reasoning_content": "Hm."}, "openai-chat"),
        (ChatCompletionMessage(role="assistant", content=None, refusal="No."), "openai-chat"),
    ],
    ids=["a message", "a request", "a list", "an iterator", "a system key", "reasoning", "an object"],
)
def test_a_providers_json_with_no_format_is_read_in_its_own(data, format):
    with Store(":memory:") as db:
        db.conversation("c").append(data)

        assert {message.origin for message in db.conversation("c").messages()} == {format}


@pytest.mark.parametrize("format", PROVIDERS)
def test_a_response_with_no_format_has_its_calls_found_and_its_usage_billed(db, format):
    chat = db.conversation("c")
    chat.append(response(format, ToolCall("find", {}, "call_1"), 1200))

    assert (len(chat.tool_calls()), db.usage()[0].input_tokens) == (1, 1200)


def test_json_with_the_marks_of_two_formats_is_refused(chat):
    with pytest.raises(InvalidArgument, match="anthropic and gemini"):
        chat.append([{"role": "assistant", "content": [_CALL]}, {"role": "user", "parts": [{"text": "Hi"}]}])

    assert chat.messages() == []


def test_our_own_messages_plain_text_and_a_named_format_are_read_as_anda(chat):
    chat.append([user(), {"role": "user", "content": "Hi"}])
    chat.append(formats.write("anda", formats.read("anthropic", {"role": "assistant", "content": [_CALL]})))
    chat.append({"role": "assistant", "content": [_CALL]}, format="anda")

    assert [message.origin for message in chat.messages()] == [None, None, "anthropic", None]
