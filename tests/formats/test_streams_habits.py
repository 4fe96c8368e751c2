"""The ways in which one provider's or one server's streams differ."""

import base64

import msgspec
import pytest

from store import InlineData, InvalidArgument, InvalidMessage, Reasoning, Text, ToolCall, Usage, formats
from store.formats.registry import reader
from tests.made_up.streams import chunk, events_of

END = chunk({}, "stop")
COUNTS = {"prompt_tokens": 9, "completion_tokens": 2}


def reply_of(*deltas):
    [message] = formats.read("openai-chat", [*map(chunk, deltas), END, "[DONE]"])
    return message


def piece(arguments, name=None, **place):
    return {**place, "function": {"name": name, "arguments": arguments}}


A, B = '{"a":1}', '{"b":2}'
CALLS = {
    "interleaved": [
        piece("", "f", index=0, id="1"),
        piece("", "g", index=1, id="2"),
        piece(A, index=0),
        piece(B, index=1),
    ],
    "no index": [piece(A[:3], "f", id="1"), piece(A[3:]), piece(B[:3], "g", id="2"), piece(B[3:])],
    "ids alone": [piece("", "f", id="1"), piece("", "g", id="2"), piece(A, id="1"), piece(B, id="2")],
    "one index": [piece(A, "f", index=0, id="1"), piece(B[:3], "g", index=0, id="2"), piece(B[3:], index=0, id="")],
    "all repeated": [
        piece(A[:3], "f", index=0, id="1"),
        piece(A[3:], "f", index=0, id="1"),
        piece(B, "g", index=1, id="2"),
    ],
    "a new id each time": [piece("", "f", index=0, id="1"), piece(A, index=0, id="x"), piece(B, "g", index=1, id="2")],
    "a new index each time": [piece("", "f", index=0, id="1"), piece(A, index=1), piece(B, "g", index=2, id="2")],
    "objects": [piece({"a": 1}, "f", index=0, id="1"), piece({"b": 2}, "g", index=1, id="2")],
}


@pytest.mark.parametrize("habit", CALLS)
def test_calls_are_told_apart(habit):
    calls = reply_of(*({"tool_calls": [one]} for one in CALLS[habit])).tool_calls()

    assert [(call.name, call.args, call.call_id) for call in calls] == [("f", {"a": 1}, "1"), ("g", {"b": 2}, "2")]


@pytest.mark.parametrize("place", [{}, {"index": 0}, {"index": 0, "id": "0"}])
def test_calls_that_nothing_numbers_are_told_apart_by_their_whole_arguments(place):
    pieces = [piece(A, "f", **place), piece('{"b":"}', "f", **place), piece('{"}', "f", **place)]

    assert [call.args for call in reply_of({"tool_calls": pieces}).tool_calls()] == [{"a": 1}, {"b": "}{"}]


def test_a_name_can_come_in_pieces_and_no_arguments_are_an_empty_object():
    pieces = [piece(None, "find_", index=0, id="1"), piece("", "bag", index=0)]

    assert reply_of({"tool_calls": pieces}).content == [ToolCall("find_bag", {}, "1")]


def test_reasoning_details_are_joined_until_they_are_signed():
    entries = [
        {"text": "One", "signature": ""},
        {"text": "."},
        {"signature": "s1"},
        {"text": "Two."},
        {"signature": "s2"},
    ]
    entries += [{"type": "reasoning.encrypted", "data": data} for data in ("e1", "e2")]
    deltas = [{"reasoning_details": [{"type": "reasoning.text", "index": 0, **entry}]} for entry in entries]
    [sent] = formats.write("openai-chat", [reply_of(*deltas, {"content": "Oslo"})])["messages"]

    found = [(one.get("text"), one.get("signature") or one["data"]) for one in sent["reasoning_details"]]
    assert found == [("One.", "s1"), ("Two.", "s2"), (None, "e1"), (None, "e2")]


def test_content_in_lists_is_joined_by_kind():
    thinking = [
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": one}]}]} for one in ("Hm", "m.")
    ]
    reply = reply_of({"content": ""}, *thinking, {"content": [{"type": "text", "text": "In "}]}, {"content": "Oslo."})

    assert [(type(part), part.text) for part in reply.content] == [(Reasoning, "Hmm."), (Text, "In Oslo.")]


def test_sound_is_joined_as_bytes():
    sounds = [{"audio": {"data": base64.b64encode(one).decode(), "transcript": "la"}} for one in (b"a", b"bc")]
    reply = reply_of({"audio": {"id": "audio_1"}}, *sounds)

    assert (reply.text(), [part.data for part in reply.content if type(part) is InlineData]) == ("lala", [b"abc"])


def test_the_first_choice_is_folded_and_only_its_end_counts():
    azure = {"id": "", "object": "", "model": "", "choices": [], "prompt_filter_results": []}
    other = {**END, "choices": [{"index": 1, "delta": {"content": "Lisbon"}, "finish_reason": "length"}]}
    filtered = {**azure, "choices": [{"index": 0, "content_filter_results": {}}]}
    events = [azure, chunk({"content": "Os"}, usage=COUNTS), other, chunk({"content": "lo"}), END, filtered]
    [reply] = formats.read("openai-chat", events)

    assert (reply.text(), reply.model, reply.usage, reply.stop_reason) == ("Oslo", "m", Usage(9, 2), "stop")
    assert formats.read("openai-chat", events[:4])[0].stop_reason == "interrupted"


@pytest.mark.parametrize(
    ("events", "reason"),
    [
        ([chunk({"content": "Oslo"}), chunk(usage=COUNTS)], "stop"),
        ([chunk({"content": "Oslo"}, usage=COUNTS)], "interrupted"),
        ([chunk({"content": "Oslo"}, usage=COUNTS), chunk({"content": ""}, usage=COUNTS)], "interrupted"),
        ([chunk({"content": "Os"}), chunk(usage=COUNTS), chunk({"content": "lo"})], "interrupted"),
        ([chunk({"content": "Oslo"}), chunk({}, "error"), chunk(usage=COUNTS)], "interrupted"),
    ],
)
def test_with_no_finish_reason_only_the_closing_count_ends_a_stream(events, reason):
    assert formats.read("openai-chat", events)[0].stop_reason == reason


def test_a_message_beside_each_delta_is_not_kept_and_a_delta_beside_a_message_is_no_stream():
    said = {"role": "assistant", "content": "In Oslo."}
    response = {"choices": [{"message": said, "delta": {"role": "assistant", "content": ""}, "finish_reason": "stop"}]}
    event = reader("openai-chat").event_of({**END, "choices": [{"message": said, "delta": {"content": "."}}]})

    assert event["choices"] == [{"delta": {"content": "."}}]
    assert [message.text() for message in formats.read("openai-chat", [response, response])] == ["In Oslo."] * 2


def test_a_character_cut_in_two_survives_the_draft():
    codec = reader("openai-chat")
    fold = codec.fold()
    for half in ("\ud83e", "\uddf3"):
        fold.add(msgspec.json.decode(msgspec.json.encode(codec.event_of(chunk({"content": half})))))

    assert fold.messages()[0].text() == "\N{LUGGAGE}"


def test_one_event_alone_and_a_format_with_no_streams_are_refused():
    with pytest.raises(InvalidMessage, match="one event of a stream"):
        formats.read("openai-chat", chunk({"content": "Oslo"}))
    with pytest.raises(InvalidArgument, match="anda format has no streams"):
        reader("anda").fold()


def test_claudes_fallback_names_the_model_and_an_incomplete_block_is_left_out():
    fallback = {"type": "fallback", "from": {"model": "a"}, "to": {"model": "b"}}
    blocks = [{"type": "tool_use", "id": "1", "name": "f", "input": {}}, fallback, {"type": "text", "text": "Oslo"}]
    events = events_of("anthropic", {"model": "a", "content": blocks, "stop_reason": "end_turn"})
    events = [{**one, "index": max(0, one["index"] - 1)} if "index" in one else one for one in events]
    next(event for event in events if event["type"] == "content_block_stop")["incomplete"] = True
    [reply] = formats.read("anthropic", events)

    assert (reply.model, reply.content[0].value, reply.content[1:]) == ("b", fallback, [Text("Oslo")])


def test_a_last_event_with_no_output_stands_for_the_items_before_it():
    call = {"type": "function_call", "id": "fc_1", "call_id": "1", "name": "f", "arguments": "{}"}
    response = {"output": [call], "status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    events = events_of("openai-responses", response)
    events[-1]["response"]["output"] = []

    assert formats.read("openai-responses", events) == formats.read("openai-responses", response)


def said_by_gemini(part, reason=None, **others):
    return {"candidates": [{"content": {"parts": [part]}, "finishReason": reason}], **others}


def test_geminis_arguments_can_come_as_values_that_name_their_place():
    values = [
        ("$.to.city", {"stringValue": "Os"}),
        ("$.to.city", {"stringValue": "lo"}),
        ("$.bags[0]", {"numberValue": 2.0}),
    ]
    values += [("$['by air']", {"boolValue": False}), ("$.note", {"nullValue": "NULL_VALUE"})]
    parts = [{"functionCall": {"name": "send", "willContinue": True}, "thoughtSignature": "c2ln"}]
    parts += [{"functionCall": {"partialArgs": [{"jsonPath": at, **one}], "willContinue": True}} for at, one in values]
    [reply] = formats.read("gemini", [*map(said_by_gemini, parts), said_by_gemini({"functionCall": {}}, "STOP")])

    args = {"to": {"city": "Oslo"}, "bags": [2], "by air": False, "note": None}
    assert reply.content == [ToolCall("send", args, extra={"thoughtSignature": "c2ln"})]


@pytest.mark.parametrize(("ids", "texts"), [("12", ["Os", "lo"]), ("11", ["Oslo"])])
def test_geminis_finished_responses_are_one_reply_only_under_one_id(ids, texts):
    given = [said_by_gemini({"text": text}, "STOP", responseId=id) for text, id in zip(("Os", "lo"), ids, strict=True)]

    assert [message.text() for message in formats.read("gemini", given)] == texts


@pytest.mark.parametrize("later", [["b"], ["a", "b"]], ids=["the new ones", "all so far"])
def test_geminis_sources_are_cited_once(later):
    events = [said_by_gemini({"text": "Os"}), said_by_gemini({"text": "lo"}, "STOP")]
    for event, uris in zip(events, (["a"], later), strict=True):
        event["candidates"][0]["groundingMetadata"] = {"groundingChunks": [{"web": {"uri": uri}} for uri in uris]}

    assert [part.uri for part in formats.read("gemini", events)[0].content[1:]] == ["a", "b"]


@pytest.mark.parametrize("spelled", [bytes, lambda data: base64.b64encode(data).decode()], ids=["boto3", "base64"])
def test_bedrocks_bytes_are_joined_before_they_are_spelled(spelled):
    deltas = [{"reasoningContent": {"redactedContent": spelled(one)}} for one in (b"\xff", b"\0\1")]
    events = [{"contentBlockDelta": {"contentBlockIndex": 0, "delta": delta}} for delta in deltas]
    reply = formats.read("bedrock", [*events, {"messageStop": {"stopReason": "end_turn"}}])

    assert formats.write("bedrock", reply)["messages"][0]["content"] == [
        {"reasoningContent": {"redactedContent": b"\xff\0\1"}}
    ]
