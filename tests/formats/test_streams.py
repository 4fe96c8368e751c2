"""A stream folds to what its response gives unstreamed, and to what the provider's own SDK makes of it."""

import copy
import json
import random
import re
import warnings

import msgspec
import pytest

from harness.shared import lines
from store import AnyPart, Citation, InvalidMessage, Message, Policy, Reasoning, Text, Usage, fit, formats
from store.formats.registry import reader
from tests.made_up.streams import FORMATS, streams
from tests.made_up.streams_served import streaming_provider, ways_to_stream
from tests.rules import violations

by_source = pytest.mark.parametrize("source", ["made-up", "recorded"])
ASKED = Message("user", "Where is my bag?")


@pytest.fixture(params=FORMATS)
def format(request):
    return request.param


def streams_of(format, source):
    found = streams(format) if source == "made-up" else lines("corpus/streams.jsonl")
    found = [stream for stream in found if stream["format"] == format]
    assert found
    return found


def has_failed(stream):
    return any(event.get("error") for event in stream["events"])


def folded(format, events):
    fold = reader(format).fold()
    for event in events:
        fold.add(event)
    return fold


def _less_nulls(value):
    return {key: item for key, item in value.items() if item is not None}


def gist(messages):
    """All that a reply says, however it is spelled."""
    parts = [part for message in messages for part in message.content]
    seals = [(part.extra or {}).get(key) for part in parts for key in ("signature", "encrypted_content", "data")]
    return {
        "text": "".join(part.text for part in parts if type(part) is Text),
        "thoughts": "".join(part.text for part in parts if type(part) is Reasoning),
        "calls": [(call.name, call.args or {}, call.call_id) for one in messages for call in one.tool_calls()],
        "signatures": [
            *filter(None, seals),
            *filter(None, ((part.extra or {}).get("thoughtSignature") for part in parts)),
        ],
        "citations": [(part.uri, part.label) for part in parts if type(part) is Citation],
        "others": [_less_nulls(part.value) for part in parts if type(part) is AnyPart],
        "usage": messages[-1].usage,
        "stop": messages[-1].stop_reason,
    }


def test_a_stream_gives_the_messages_of_the_response_that_it_was_cut_from(format):
    for stream in streams(format):
        whole, streamed = formats.read(format, stream["response"]), formats.read(format, iter(stream["events"]))

        assert gist(streamed) == gist(whole), stream["id"]
        # No stream shows where two texts of Gemini's meet.
        assert streamed == whole or format == "gemini", stream["id"]


@by_source
def test_a_stored_draft_folds_the_same_and_nothing_is_shared_with_the_caller(format, source):
    codec = reader(format)
    for stream in streams_of(format, source):
        given, fold, draft = copy.deepcopy(stream["events"]), codec.fold(), []
        for event in filter(None, map(codec.event_of, given)):
            draft.append(msgspec.json.encode(event))
            fold.add(event)
            assert msgspec.json.encode(event) == draft[-1]
            _emptied(event)
        assert given == stream["events"]
        _emptied([[message.extra, *map(msgspec.structs.astuple, message.content)] for message in fold.messages()])

        assert fold.messages() == folded(format, map(msgspec.json.decode, draft)).messages()
        assert fold.messages() == formats.read(format, stream["events"]) != []
        assert fold.is_finished != has_failed(stream), stream["id"]


def _emptied(value):
    if isinstance(value, (dict, list, tuple)):
        for item in list(value.values() if isinstance(value, dict) else value):
            _emptied(item)
        if not isinstance(value, tuple):
            value.clear()


@by_source
def test_what_is_sent_back_is_accepted(format, source):
    for stream in streams_of(format, source):
        log = [ASKED, *formats.read(format, stream["events"]), Message("user", "Thank you.")]
        # Mistral takes its thinking back, and the rules are OpenAI's, so the window has to know where it goes.
        is_mistrals = any("$lengths" in (part.extra or {}) for part in log[1].content) and format == "openai-chat"
        window = fit(log, Policy(10**6, format, model="gpt-5")) if is_mistrals else fit(log, None, format=format)

        assert violations(format, window.request) == [], stream["id"]


def _accumulated(format, helper):
    """The SDK's own reading, less what it gets wrong about the servers that copy Chat."""
    if format == "anthropic":
        return helper.get_final_message()
    if format == "openai-responses":
        return helper.get_final_response()
    response = helper.current_completion_snapshot
    response.choices[0].message.role = "assistant"
    return response


def _beyond_the_sdk(stream):
    """What the Chat SDK cannot add up: lists in deltas, a field that is repeated, and a count that is not last."""
    events = stream["events"]
    deltas = [choice.get("delta") or {} for event in events for choice in event.get("choices", [])]
    ids = [call["id"] for delta in deltas for call in delta.get("tool_calls") or [] if call.get("id")]
    beyond = {"usage"} if "choices" in events[-1] and not events[-1].get("usage") else set()
    if any(isinstance(delta.get("content"), list) for delta in deltas):
        beyond |= {"text", "thoughts"}
    return beyond | ({"calls"} if len(set(ids)) < len(ids) else set())


def _stops_the_sdk(stream):
    """Its helpers raise on an error or on a second list of annotations, and leave out a chunk of another name."""
    events = stream["events"]
    annotated = [one for event in events for one in event.get("choices", []) if one["delta"].get("annotations")]
    return has_failed(stream) or len(annotated) > 1 or events[-1].get("object") == "chat.completion.done"


@by_source
def test_the_sdks_objects_fold_as_their_json_does_and_as_the_sdk_accumulates_them(format, source):
    codec = reader(format)
    with streaming_provider(format) as server, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Pydantic serializer", UserWarning)  # The Chat helper's, on a list of parts.
        raw, helpers = ways_to_stream(format, server.url)
        for stream in streams_of(format, source):
            server.events, expected = stream["events"], formats.read(format, stream["events"])
            for call in [] if has_failed(stream) else raw:
                stored = [msgspec.json.encode(event) for event in map(codec.event_of, call()) if event]
                assert folded(format, map(msgspec.json.decode, stored)).messages() == expected, stream["id"]
            for call in [] if _stops_the_sdk(stream) else helpers:
                with call() as helper:
                    events = list(helper)
                    assert formats.read(format, events) == expected, stream["id"]
                    kept = list(filter(None, map(codec.event_of, events)))
                    assert len(kept) <= len(stream["events"])
                    assert not any(_has_a_snapshot(event) for event in kept)
                    if call is helpers[-1] and stream["events"][-1].get("type") != "response.incomplete":
                        theirs, ours = gist(formats.read(format, _accumulated(format, helper))), gist(expected)
                        differing = {key for key in ours if ours[key] != theirs[key]}
                        assert differing <= _beyond_the_sdk(stream), stream["id"]


def _has_a_snapshot(event):
    return "snapshot" in event or (
        event.get("type", "").endswith("_stop") and event.keys() & {"message", "content_block"}
    )


def _read_plainly(format, events):
    """A reading of Gemini's and Bedrock's streams that shares no code with the folds."""
    if format == "gemini":
        candidates = [event["candidates"][0] for event in events]
        parts = [part for one in candidates for part in one["content"].get("parts", [])]
        calls, counts = [part["functionCall"] for part in parts if "functionCall" in part], events[-1]["usageMetadata"]
        sources = [one for said in candidates for one in said.get("groundingMetadata", {}).get("groundingChunks", [])]
        sent = counts["promptTokenCount"] + counts.get("toolUsePromptTokenCount", 0)
        queries = {
            query for said in candidates for query in said.get("groundingMetadata", {}).get("webSearchQueries", [])
        }
        queries -= {""}
        # Before Gemini 3, a grounded request was charged once however much it searched.
        searches = min(1, len(queries)) if "gemini-2" in events[-1].get("modelVersion", "") else len(queries)
        media = {
            f"{side}_{detail['modality'].lower()}_tokens": detail["tokenCount"]
            for side, key in (("input", "promptTokensDetails"), ("output", "candidatesTokensDetails"))
            for detail in counts.get(key, [])
            if detail["modality"] in ("IMAGE", "AUDIO", "VIDEO")
        }
        made = counts.get("candidatesTokenCount", 0) + counts.get("thoughtsTokenCount", 0)
        return {
            "text": "".join(part.get("text", "") for part in parts if not part.get("thought")),
            "thoughts": "".join(part["text"] for part in parts if part.get("thought")),
            "calls": [(call["name"], call.get("args", {}), call.get("id")) for call in calls],
            "signatures": re.findall(r'"thoughtSignature": "([^"]+)', json.dumps(parts)),
            "citations": len(sources),
            "usage": Usage(sent, made, counts.get("cachedContentTokenCount", 0), web_searches=searches, **media),
            "stop": candidates[-1]["finishReason"],
        }
    deltas = [event["contentBlockDelta"] for event in events if "contentBlockDelta" in event]
    thoughts = [one["delta"].get("reasoningContent", {}) for one in deltas]
    calls, counts = [], events[-1]["metadata"]["usage"]
    for start in (event["contentBlockStart"] for event in events if "contentBlockStart" in event):
        own = [
            one["delta"]["toolUse"]["input"] for one in deltas if one["contentBlockIndex"] == start["contentBlockIndex"]
        ]
        calls.append(
            (
                start["start"]["toolUse"]["name"],
                json.loads("".join(own) or "{}"),
                start["start"]["toolUse"]["toolUseId"],
            )
        )
    cached = counts.get("cacheReadInputTokens", 0), counts.get("cacheWriteInputTokens", 0)
    return {
        "text": "".join(one["delta"].get("text", "") for one in deltas),
        "thoughts": "".join(one.get("text", "") for one in thoughts),
        "calls": calls,
        "signatures": [one[key] for one in thoughts for key in ("signature", "redactedContent") if key in one],
        "citations": sum("citation" in one["delta"] for one in deltas),
        "usage": Usage(counts["totalTokens"] - counts["outputTokens"], counts["outputTokens"], *cached),
        "stop": events[-2]["messageStop"]["stopReason"],
    }


@pytest.mark.parametrize("source", ["recorded"])
@pytest.mark.parametrize("format", ["gemini", "bedrock"])
def test_a_stream_that_no_sdk_accumulates_folds_to_a_plain_reading(format, source):
    for stream in streams_of(format, source):
        messages = formats.read(format, stream["events"])
        ours = gist(messages)
        ours["citations"] = len(ours["citations"])
        if format == "gemini":
            ours["signatures"] = re.findall(
                r'"thoughtSignature": "([^"]+)', json.dumps(formats.write(format, messages))
            )
        del ours["others"]

        assert ours == _read_plainly(format, stream["events"]), stream["id"]


def _spoiled(value, chance):
    if chance.random() < 0.04:
        return chance.choice([None, 7, -1, True, 1.5, "", "odd", [], {}, [None], [[]], [{}], {"type": {}}, {"text": 1}])
    if isinstance(value, dict):
        return {key: _spoiled(item, chance) for key, item in value.items() if chance.random() > 0.02}
    return [_spoiled(item, chance) for item in value] if isinstance(value, list) else value


def test_an_unknown_or_oddly_shaped_event_is_never_fatal(format):
    chance = random.Random(15)
    for stream in streams(format):
        strangers = [{"type": "novelty", "index": 0}, {"novelty": {"contentBlockIndex": 0}}, {}]
        mixed = [one for event in stream["events"] for one in (event, chance.choice(strangers))]
        assert formats.read(format, mixed) == formats.read(format, stream["events"])
        for _ in range(10):
            events = [_spoiled(event, chance) for event in stream["events"] if chance.random() > 0.05]
            fold = folded(format, [event for event in events if isinstance(event, dict)])
            fit([ASKED, *fold.messages()], None, format=format)


ERRORS = {
    "openai-chat": {"error": {"message": "Overloaded."}},
    "openai-responses": {"type": "response.failed", "response": {"status": "failed", "output": []}},
    "anthropic": {"type": "error", "error": {"type": "overloaded_error"}},
    "gemini": {"error": {"code": 503}},
    "gemini-interactions": {"event_type": "error", "error": {"code": "unavailable"}},
    "bedrock": {"modelStreamErrorException": {"message": "Overloaded."}},
}


def test_an_error_event_is_an_interruption_even_after_the_end_mark(format):
    events = streams(format)[0]["events"]
    fold = folded(format, [*events, ERRORS[format]])

    assert (fold.is_finished, fold.error) == (False, ERRORS[format])
    assert gist(fold.messages()) == {**gist(formats.read(format, events)), "stop": "interrupted"}
    assert formats.read(format, [*events, ERRORS[format]]) == fold.messages()
    assert formats.read(format, [ERRORS[format]]) == folded(format, []).messages() == []


def test_the_events_of_another_format_are_refused_by_its_name(format):
    events = streams(format)[0]["events"]
    for other in set(FORMATS) - {format}:
        with pytest.raises(InvalidMessage, match=f"Name '{format}'"):
            formats.read(other, events)
        with pytest.raises(InvalidMessage, match=f"Name '{format}'"):
            reader(other).fold().add(events[0])


def test_a_message_or_a_line_of_text_among_events_is_refused_and_not_passed_over(format):
    events = streams(format)[0]["events"]
    with pytest.raises(InvalidMessage, match="Item 0 is a message among the events"):
        formats.read(format, [ASKED, *events])
    with pytest.raises(InvalidMessage, match="of type str"):
        formats.read(format, [*events, "data: {}"])


def test_append_takes_the_events_of_a_stream(format, chat):
    events = streams(format)[0]["events"]
    chat.append(iter(events), format=format)

    assert chat.messages() == formats.read(format, events)
