"""Formats from outside the package, and what is said when none is named."""

import warnings

import pytest

from store import InvalidArgument, InvalidMessage, Message, Store, fit, formats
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
STREAMS = {
    "anthropic": [{"type": "message_start", "message": {}}, {"type": "message_stop"}],
    "openai-responses": [{"type": "response.created"}, {"type": "response.completed"}],
    "openai-chat": [{"choices": [{"delta": {"content": "In"}}]}],
    "gemini": [{"candidates": [{"content": {"parts": [{"text": text}]}}]} for text in ("In Lis", "bon.")],
}


@pytest.mark.parametrize("format", STREAMS)
def test_the_events_of_a_stream_with_no_format_are_refused_as_such(chat, format):
    with pytest.warns(UserWarning, match=format), pytest.raises(InvalidMessage):
        chat.append(STREAMS[format])

    assert chat.messages() == []


@pytest.mark.parametrize(
    ("data", "format"),
    [
        ({"role": "assistant", "content": [_CALL]}, "anthropic"),
        ({"messages": [{"role": "assistant", "content": [_CALL]}]}, "anthropic"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}], "openai-chat"),
        (iter([{"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}]), "openai-responses"),
    ],
    ids=["a message", "a request", "a list", "an iterator"],
)
def test_a_providers_json_with_no_format_warns_at_the_callers_line(data, format):
    with Store(":memory:") as db, pytest.warns(UserWarning, match=f"format='{format}'") as caught:
        db.conversation("c").append(data)

        assert db.conversation("c").info().messages == 1
    assert caught[0].filename == __file__


def test_our_own_messages_plain_text_and_a_named_format_do_not_warn(chat):
    with warnings.catch_warnings(action="error"):
        chat.append([user(), {"role": "user", "content": "Hi"}])
        chat.append(formats.write("anda", formats.read("anthropic", {"role": "assistant", "content": [_CALL]})))
        chat.append({"role": "assistant", "content": [_CALL]}, format="anda")

    assert chat.info().messages == 4
