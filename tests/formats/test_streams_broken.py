"""A stream that breaks off leaves its text so far, no call to run, and a history that every provider accepts."""

import json

import pytest

from store import AnyPart, Message, Reasoning, fit, formats
from store.formats.registry import reader
from tests.formats.test_streams import ASKED, by_source, gist, streams_of
from tests.made_up.streams import FORMATS, chunk, events_of
from tests.rules import violations
from tests.rules.rulebook import objects_in

GO_ON = Message("user", "Go on.")


def text_in(format, event):
    """The visible text that one event adds, read with no code of the folds'."""
    if format == "openai-chat":
        delta = next((one["delta"] for one in event.get("choices", [])), {})
        if isinstance(content := delta.get("content") or "", list):
            content = "".join(part.get("text", "") for part in content)
        return content + (delta.get("refusal") or "")
    if format == "openai-responses":
        return event["delta"] if event["type"] in ("response.output_text.delta", "response.refusal.delta") else ""
    if format in ("anthropic", "gemini-interactions"):
        return event.get("delta", {}).get("text", "")
    if format == "gemini":
        parts = [part for one in event.get("candidates", []) for part in one["content"].get("parts", [])]
        return "".join(part.get("text", "") for part in parts if not part.get("thought"))
    return event.get("contentBlockDelta", {}).get("delta", {}).get("text", "")


def cuts(stream):
    """The reply after each event that leaves it unfinished, and the text that had come by then."""
    fold, text = reader(stream["format"]).fold(), ""
    for event in stream["events"]:
        fold.add(event)
        text += text_in(stream["format"], event)
        if not fold.is_finished:
            yield fold.messages(), text


def shape(messages):
    """Cuts of one shape differ only in how much of a text they have."""
    return repr(
        [
            (
                message.extra,
                [
                    (type(part), part.extra, type(getattr(part, "args", None)), _ending(part))
                    for part in message.content
                ],
            )
            for message in messages
        ]
    )


def _ending(part):
    text = getattr(part, "text", "")
    return bool(text), bool(text.strip()), text[-1:].isspace()


def faults_of(messages):
    logs = [ASKED, *messages], [ASKED, *messages, GO_ON]
    return [fault for log in logs for to in FORMATS for fault in violations(to, fit(log, None, format=to).request)]


@by_source
@pytest.mark.parametrize("format", FORMATS)
def test_a_stream_broken_off_after_any_event(format, source):
    for stream in streams_of(format, source):
        seen = set()
        for messages, text in cuts(stream):
            if not messages:
                assert not text
                continue
            # A refusal's explanation and a sound's transcript are text that comes in no delta of text.
            assert gist(messages)["text"].startswith(text), stream["id"]
            assert messages[-1].stop_reason == "interrupted"
            if shape(messages) not in seen:
                seen.add(shape(messages))
                assert faults_of(messages) == [], stream["id"]
                assert _unsigned_but_sent(format, messages) == [], stream["id"]


def _unsigned_but_sent(format, messages):
    request = json.dumps(fit([ASKED, *messages, GO_ON], None, format=format).request, default=repr)
    seals = "signature", "encrypted_content", "thoughtSignature"
    thoughts = [part for message in messages for part in message.content if type(part) is Reasoning]
    unsigned = [part.text for part in thoughts if not any(map((part.extra or {}).get, seals))]
    return [text for text in unsigned if text and json.dumps(text) in request]


@by_source
@pytest.mark.parametrize("format", FORMATS)
def test_no_call_of_a_broken_stream_is_to_be_run(format, source, new_chat):
    statuses = []
    for stream in streams_of(format, source):
        with_calls = {shape(reply): reply for reply, _ in cuts(stream) if any(one.tool_calls() for one in reply)}
        for reply in with_calls.values():
            chat = new_chat()
            chat.append([ASKED, *reply])
            statuses += [call.status for call in chat.tool_calls()]
            assert violations(format, chat.window(None, format=format).request) == [], stream["id"]

    assert set(statuses) == {"void"}


def sent_after(format, events, **options):
    return fit([ASKED, *formats.read(format, events)], None, format=format, **options).request


def _until(events, kind, number=1):
    """The events before the one of this kind that has this number."""
    return events[: [at for at, event in enumerate(events) if kind in (event.get("type"), *event)][number - 1]]


def _claude(*blocks):
    return events_of("anthropic", {"role": "assistant", "content": list(blocks), "stop_reason": "end_turn"})


def test_a_signature_counts_only_once_its_block_has_stopped():
    signed = {"text": "Hmm.", "signature": "c2lnbmVk"}
    converse = {"output": {"message": {"content": [{"reasoningContent": {"reasoningText": signed}}, {"text": "Oslo"}]}}}
    claude = _claude(
        {"type": "thinking", "thinking": "Hmm.", "signature": "c2lnbmVk"}, {"type": "text", "text": "Oslo"}
    )
    for format, events, stop in [
        ("anthropic", claude, "content_block_stop"),
        ("bedrock", events_of("bedrock", {**converse, "stopReason": "end_turn"}), "contentBlockStop"),
    ]:
        [early] = formats.read(format, _until(events, stop))

        assert early.content == [Reasoning("Hmm.", extra={"$unsigned": True})]
        assert "c2lnbmVk" in json.dumps(sent_after(format, _until(events, stop, 2)))


def test_a_server_tool_with_no_result_is_kept_and_not_sent_to_be_run():
    use = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "LX-204"}}
    result = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
    events = _claude({"type": "text", "text": "Looking."}, use, result)
    code = {"candidates": [{"content": {"parts": [{"text": "Adding."}, {"executableCode": {"code": "1 + 1"}}]}}]}

    assert formats.read("anthropic", _until(events, "content_block_start", 3))[0].content[1].value == use
    assert "srvtoolu_1" not in json.dumps(sent_after("anthropic", _until(events, "content_block_start", 3)))
    assert sent_after("anthropic", events[:-2])["messages"][-1]["content"][1:] == [use, result]
    assert sent_after("gemini", [code])["contents"][-1]["parts"] == [{"text": "Adding."}]


@pytest.mark.parametrize(
    ("sealed", "whole_items", "ids"),
    [(True, 1, []), (True, 2, ["rs_1", "ws_1"]), (True, 3, ["rs_1", "ws_1", "msg_1"]), (False, 2, []), (False, 3, [])],
)
def test_no_id_is_sent_that_the_provider_would_have_to_look_up(sealed, whole_items, ids):
    said = [{"type": "output_text", "text": "In Oslo.", "annotations": []}]
    output = [
        {"type": "reasoning", "id": "rs_1", "summary": [], **({"encrypted_content": "gAAA"} if sealed else {})},
        {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"type": "search", "query": "bag"}},
        {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": said},
        {"type": "function_call", "id": "fc_1", "call_id": "1", "name": "find", "arguments": '{"tag":"LX-204"}'},
    ]
    events = _until(events_of("openai-responses", {"output": output}), "response.output_item.done", whole_items + 1)
    kept = [part for message in formats.read("openai-responses", events) for part in message.content]

    assert [one["id"] for one in objects_in(sent_after("openai-responses", events)) if "id" in one] == ids
    assert [part.value for part in kept if type(part) is AnyPart] == output[1:2] * (whole_items > 1)


def test_a_call_keeps_the_key_for_the_reasoning_that_is_not_sent_again():
    call = {"index": 0, "id": "1", "function": {"name": "find", "arguments": '{"tag": "LX'}}
    events = [chunk({"reasoning_content": "Hmm."}, model="deepseek-v4"), chunk({"tool_calls": [call]}, model=None)]

    assert sent_after("openai-chat", events)["messages"][1]["reasoning_content"] == ""
