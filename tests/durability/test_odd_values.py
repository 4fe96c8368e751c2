import math
import tracemalloc
import uuid
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from store import InlineData, InvalidArgument, InvalidMessage, LimitExceeded, Message, Text, ToolCall, ToolOutput
from tests.samples import answer, calls, user

_text = st.text(st.characters(exclude_categories=()) | st.sampled_from('\0"\\\ud83d\ude00u'), max_size=8)
_values = st.recursive(
    st.none() | st.booleans() | st.floats() | _text | st.integers() | st.sampled_from([2**64, -(10**40), -0.0]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_text, inner, max_size=3),
    max_leaves=8,
)


@given(_text, _values, st.binary(max_size=5))
def test_whatever_a_tool_returns_reads_back_equal(new_chat, text, value, data):
    parts = [Text(text), ToolCall(text, value, text), ToolOutput(text, value, None, text), InlineData(text, data)]
    message = Message(text, parts, name=text, model=text, origin=text, metadata={text: value})
    chat = new_chat()
    chat.append(message)

    assert repr(chat.messages()) == repr([message])  # Unlike ==, this sees key order, and takes NaN for itself.


def test_an_integer_of_any_size_reads_back(chat):
    chat.append(answer("a", [10**5000, math.inf]))

    assert chat.messages()[0].content[0].output == [10**5000, math.inf]


@dataclass
class Seat:
    row: int


def test_richer_values_are_stored_in_their_json_form(chat):
    chat.append(answer("a", [date(2026, 1, 2), uuid.UUID(int=1), Decimal("1.10"), Seat(3), b"\1\2\3", (1,), {1: 2}]))
    [output] = chat.messages()[0].content

    assert output.output == ["2026-01-02", str(uuid.UUID(int=1)), "1.10", {"row": 3}, "AQID", [1], {"1": 2}]


@pytest.mark.parametrize(
    ("message", "field"),
    [
        (answer("a", {"k": object()}), r"content\[0\]\.output"),
        (calls(7), r"content\[0\]\.call_id"),
        (Message("user", [Text(None)]), r"content\[0\]\.text"),
        (Message("user", "Hi", metadata={"f": print}), "metadata"),
        (Message(None, "Hi"), "role"),
    ],
)
def test_anything_else_is_refused_by_message_and_field(chat, message, field):
    with pytest.raises(InvalidMessage, match=f"Message 1: {field}"):
        chat.append([user(), message])

    assert chat.info().version == 0


def nested(levels):
    value = []
    for _ in range(levels - 1):
        value = [value]
    return value


def circular():
    value = []
    value.append(value)
    return value


def expanding():
    value = "x" * 1000
    for _ in range(40):
        value = [value, value]
    return value


@pytest.mark.parametrize(
    "make",
    [
        lambda: nested(129),
        lambda: nested(100_000),
        circular,
        expanding,
        lambda: "é" * 2**25 + "x",
        lambda: bytes(2**27),
        lambda: {"file": "\0" * 11 * 2**20},
        lambda: {"\1" * 11 * 2**20: None},
        lambda: ["\x1b" * 50] * 2**18,
    ],
)
@pytest.mark.slow
def test_past_a_limit_comes_a_refusal_that_takes_little_memory(chat, make):
    message = answer("a", make())
    tracemalloc.start()
    with pytest.raises(LimitExceeded, match="limit"):
        chat.append(message)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert peak < 8 * 2**20 and chat.info().version == 0


def test_lone_surrogates_in_json_and_control_characters_in_a_field_count_as_their_escapes(chat):
    for message in (answer("a", ["\ud800" * 11 * 2**20]), Message("user", "Hi", name="\0" * 11 * 2**20)):
        with pytest.raises(LimitExceeded):
            chat.append(message)
    with pytest.raises(LimitExceeded):
        chat.update(title="\0" * 11 * 2**20)


BINARY = "needle" + "\0\1" * 2**20 + "\ud83d\ude00é"


@pytest.mark.parametrize(
    "part",
    [
        Text(BINARY, extra={"n": math.inf, "text": "\0"}),
        ToolOutput("cat\0", BINARY, True, "c1"),
        ToolOutput("cat", [Text("needle" + "\0" * 2**15), InlineData("a/b", b"\1\2")] * 64),
    ],
    ids=["text", "output", "many parts"],
)
def test_text_full_of_control_characters_is_stored_without_escapes_and_found(db, sql, part):
    db.enable_search()
    chat = db.conversation("c")
    chat.append(Message("tool", [part]))

    assert chat.messages()[0].content == [part] and db.search("needle") and db.check() == []
    assert sql("SELECT length(body) + length(exact_json) + length(data) FROM store_parts")[0][0] < 5 * 2**20


@pytest.mark.slow
def test_up_to_the_limits_all_is_well(db):
    chat = db.conversation("🧳" * 256, owner="🧳" * 256)
    messages = [
        answer("a", nested(128)),
        user("word " * (10 * 2**20)),
        Message("user", InlineData("a/b", bytes(50 * 2**20))),
    ]
    chat.append(messages, key="🧳" * 256)

    assert chat.messages() == messages


@pytest.mark.parametrize(
    ("name", "error"), [("x" * 257, LimitExceeded), ("a\0", InvalidArgument), (7, InvalidArgument)]
)
def test_an_id_an_owner_and_a_key_have_limits(common_db, chat, name, error):
    for use in (
        lambda: common_db.conversation(name),
        lambda: common_db.conversation("c", owner=name),
        lambda: chat.append(user(), key=name),
    ):
        with pytest.raises(error):
            use()


def test_ids_are_text_to_the_database_and_compare_byte_by_byte(db):
    ids = ["a", "A", "a ", "é", "e\u0301", "%", "'; DROP TABLE store_parts; --", "%(id)s", ":id", "?"]
    for id in ids:
        db.conversation(id).append(user(id))

    assert [db.conversation(id).messages() for id in ids] == [[user(id)] for id in ids]
