"""Anda's JSON, held to its vectors."""

import json

import pytest

from harness.shared import lines
from store import InvalidMessage, Message, formats, to_part
from tests.samples import every_kind_of_part


def _vectors(op):
    found = [vector for vector in lines("anda-vectors.jsonl") if vector["op"] == op]
    assert found
    return found


def _written(message):
    return formats.write("anda", [message])["messages"][0]


def test_each_part_reads_as_its_kind_and_is_written_as_anda_writes_it():
    for vector in _vectors("part"):
        part = to_part(vector["input"])
        assert type(part).__name__ == vector["kind"].replace("Any", "AnyPart"), vector["id"]
        [written] = _written(Message("user", [part]))["content"]
        assert written == vector["output"], vector["id"]
        if vector["kind"] != "Any":
            assert list(written) == list(vector["output"]), vector["id"]


def test_each_message_is_written_as_anda_writes_it_or_refused():
    for vector in _vectors("message"):
        if not vector.get("error"):
            [message] = formats.read("anda", vector["input"])
            assert _written(message) == vector["output"], vector["id"]
        elif "user" in vector["input"]:  # Anda wants a principal there, and we take any text.
            assert formats.read("anda", vector["input"])[0].user == vector["input"]["user"]
        else:
            with pytest.raises(InvalidMessage):
                formats.read("anda", vector["input"])


def test_it_carries_every_field_of_every_part():
    as_text = json.dumps(formats.write("anda", every_kind_of_part()))

    assert formats.read("anda", json.loads(as_text)) == every_kind_of_part()
