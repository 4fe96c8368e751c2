import hashlib
import pickle
from dataclasses import dataclass

import pytest

from store import (
    AnyPart,
    Attachment,
    BudgetTooSmall,
    Citation,
    Data,
    FileData,
    InlineData,
    InvalidMessage,
    Message,
    Reasoning,
    Resource,
    Text,
    ToolCall,
    any_from,
    any_into,
    to_part,
)
from tests.samples import every_kind_of_part, png


@dataclass
class Seat:
    row: int


def test_parts_are_frozen_and_extra_is_keyword_only():
    with pytest.raises(AttributeError):
        Text("a").text = "b"
    with pytest.raises(TypeError):
        Text("a", {"signature": "s"})


def test_a_value_goes_into_an_any_part_and_out_again():
    part = any_from("Seat", Seat(12))

    assert part == AnyPart({"row": 12, "type": "Seat"})
    assert any_into(part, "Seat", Seat) == Seat(12)


@pytest.mark.parametrize("part", [Text("Seat"), AnyPart({"type": "Bag", "row": 1}), AnyPart({"type": "Seat"})])
def test_any_into_refuses_another_kind_or_shape(part):
    with pytest.raises(InvalidMessage):
        any_into(part, "Seat", Seat)


@pytest.mark.parametrize(
    ("attachment", "part"),
    [
        (Attachment(blob="Väska".encode()), Text("Väska")),
        (Attachment(blob=png().data), png()),
        (Attachment(blob=b"\0\1\2"), InlineData("application/octet-stream", b"\0\1\2")),
        (Attachment(uri="https://example.org/a", mime_type="a/b"), FileData("https://example.org/a", "a/b")),
    ],
)
def test_an_attachment_becomes_the_part_that_suits_it(attachment, part):
    assert to_part(attachment) == part


def test_an_empty_attachment_is_refused():
    with pytest.raises(InvalidMessage, match="neither a blob nor a uri"):
        to_part(Attachment(name="nothing"))


def test_a_message_gives_its_text_thoughts_and_calls():
    call = ToolCall("find", {})
    message = Message("assistant", [Reasoning("Hm."), Text("One."), call, Text("Two.")])

    assert (message.text(), message.thoughts(), message.tool_calls()) == ("One.\n\nTwo.", "Hm.", [call])
    assert Message("assistant", [call]).text() is None


def test_prune_content_leaves_the_words_and_a_note():
    message = Message("assistant", [Text("One."), ToolCall("find", {}), png()])

    assert message.prune_content() == 2
    assert message.content == [Text("One."), Text("[2 items (tool calls or files) pruned due to limits]")]


def test_blocks_are_the_visible_content_in_reading_order():
    cited, data = Citation("d", "Log", ""), Data("map", 1)
    hidden = [Reasoning("Hm."), ToolCall("find", {}), AnyPart({})]
    message = Message("assistant", [Text("a", extra={"k": 1}), cited, *hidden, png(), FileData("f1"), data])

    assert message.blocks() == [
        Text("a"),
        cited,
        Resource(f"sha256:{hashlib.sha256(png().data).hexdigest()}", "image/png"),
        Resource("f1", "application/octet-stream"),
        data,
    ]


def test_every_kind_of_part_costs_something():
    parts = [part for message in every_kind_of_part() for part in message.content]

    assert len({type(part) for part in parts}) == 11
    assert all(part.estimated_tokens() > 0 for part in parts)


def test_messages_and_errors_cross_processes():
    assert pickle.loads(pickle.dumps(every_kind_of_part())) == every_kind_of_part()
    assert pickle.loads(pickle.dumps(BudgetTooSmall(1, 9))).needed == 9
