import json

import pytest

from store import InlineData, Usage
from tests.transfer.samples import NOON, OTEL_MESSAGES, at, branches, otlp, outputs, span, told
from tests.transfer.samples import otel_says as says

HI, YES, OSLO, NO = says("user", "Hi"), says("assistant", "Yes?"), says("user", "Oslo"), says("assistant", "No.")
PROMPT = {"system_instructions": json.dumps([{"type": "text", "content": "Be brief."}])}
WHOLE = ["Be brief.", "Hi", "Yes?", "Oslo", "No."]


def test_a_bare_list_of_messages_is_read(files):
    sound = {"role": "user", "parts": [{"type": "blob", "modality": "audio", "content": "AAAA"}]}

    found = files.one([*OTEL_MESSAGES, sound], "messages.json")

    assert (found.kind, told(found)[2], found.messages()[-1].content) == (
        "otel",
        "Oslo",
        [InlineData("audio/*", bytes(3))],
    )


@pytest.mark.parametrize("given", [[HI, YES, OSLO], [YES, OSLO], [OSLO]], ids=["whole", "cut", "only the new"])
def test_the_calls_of_a_trace_become_one_history(files, given):
    found = files.one(otlp(span(2, given, [NO], **PROMPT), span(1, [HI], [YES], **PROMPT)))

    assert (found.id, branches(found)) == ("t1", [WHOLE])


def test_a_call_that_goes_back_makes_a_branch_as_a_second_choice_does(files):
    choices = [one | {"finish_reason": "stop"} for one in (NO, YES)]

    found = files.one(otlp(span(1, [HI], [YES]), span(2, [HI], choices)))

    assert (branches(found), told(found)) == ([["Hi", "Yes?"], ["Hi", "No."], ["Hi", "Yes?"]], ["Hi", "No."])


def test_traces_are_joined_by_their_conversation_id_and_an_agents_span_is_not_repeated(files):
    named = {"conversation.id": "c", "operation.name": "invoke_agent"}
    first = otlp(span(0, [HI], [YES], **named), span(1, [HI], [YES]), span(1, [OSLO], trace="t3"))
    second = otlp(span(2, [HI, YES, OSLO], [NO], trace="t2", **{"conversation.id": "c"}))

    found = files.all([first, second])

    assert {one.id: told(one) for one in found} == {"c": WHOLE[1:], "t3": ["Oslo"]}
    assert found[0].passed_over == {"spans with no messages of their own": 1}


def test_a_span_gives_usage_tools_and_failures(files):
    about = {"usage.input_tokens": 9, "usage.cache_read.input_tokens": 4, "request.model": "m"}
    failed = span(1, **{"tool.call.id": "a"}) | {"status": {"code": 2}}

    found = files.one(
        otlp(failed, span(2, OTEL_MESSAGES[:3], [NO], **about, **{"tool.definitions": '[{"name": "f"}]'}))
    )

    assert (found.messages()[-1].usage, found.messages()[-1].model) == (Usage(9, 0, 4), "m")
    assert (found.tools, outputs(found)[0].is_error) == ([{"name": "f"}], True)


def test_what_the_console_exporter_prints_is_read(files):
    attributes = [{}, {"gen_ai.input.messages": json.dumps([HI]), "gen_ai.output.messages": [YES]}]
    spans = [{"context": {"trace_id": "0x1"}, "start_time": at(1), "attributes": one} for one in attributes]

    assert told(files.one("".join(json.dumps(one, indent=4) + "\n" for one in spans))) == ["Hi", "Yes?"]


def test_spans_without_messages_are_refused_by_name(files):
    assert "OpenTelemetry" in files.refusal(otlp(span(1, **{"request.model": "m"}))).reason


def test_a_sub_agents_requests_become_a_child(files):
    other = span(2, [says("system", "Search."), says("user", "Where?")], [says("assistant", "Here.")])

    found = files.one(otlp(span(1, [HI], [YES], **PROMPT), other, span(3, [HI, YES, OSLO], [NO], **PROMPT)))

    assert (branches(found), list(map(told, found.children))) == ([WHOLE], [["Search.", "Where?", "Here."]])


def test_openais_messages_in_a_span_are_read_and_a_bad_span_spoils_only_its_trace(files):
    good, bad = files.all(otlp(span(1, [{"role": "user", "content": "Hi"}], [YES]), span(2, "Hi", trace="t2")))

    assert told(good) == ["Hi", "Yes?"]
    assert bad.where.endswith("conversation 't2'") and "list of objects" in bad.reason


def call(id, tag, **keys):
    return {"role": "assistant", "parts": [{"type": "tool_call", "id": id, "name": "find", "arguments": [tag]}], **keys}


def result(id, tag):
    return {"role": "tool", "parts": [{"type": "tool_call_response", "id": id, "response": f"{tag} is here"}]}


def whole(*pieces):
    return {"role": "assistant", "parts": [part for piece in pieces for part in piece["parts"]]}


CALLS, RESULTS = [call("a", "A"), call("b", "B")], [result("a", "A"), result("b", "B")]
INSTRUMENTATIONS = {
    "each call a finished message": [
        span(1, [HI], [one | {"finish_reason": "stop"} for one in CALLS]),
        span(2, [HI, whole(*CALLS), *RESULTS], [NO]),
    ],
    "sent back in pieces under other ids": [
        span(1, [HI], [whole(*CALLS)]),
        span(2, [HI, call("fc_1", "A"), call("fc_2", "B"), *RESULTS], [NO]),
    ],
    "ids that are the parts' places": [
        span(1, [HI], [whole(call("b", "A"), call("c", "B"))]),
        span(2, [HI, whole(call("b", "A"), call("c", "B")), *RESULTS], [NO]),
    ],
    "the request written after the tools ran": [span(1, [HI, *RESULTS], CALLS), span(2, None, [NO])],
    "outputs only in the tools' spans": [
        span(1, [HI], CALLS),
        *(span(2, **{"tool.call.id": id, "tool.call.result": f"{id.upper()} is here"}) for id in "ab"),
        span(3, None, [NO]),
    ],
    "calls with no ids": [
        span(1, [HI], [call(None, "A"), call(None, "B")]),
        span(2, [HI, call(None, "A"), call(None, "B"), *RESULTS], [NO]),
    ],
    "traced by a framework and by its client": [
        span(1, [HI], CALLS) | {"endTimeUnixNano": (NOON + 3000) * 10**6},
        span(2, [HI], CALLS),
        span(4, [HI, *CALLS, *RESULTS], [NO]),
    ],
}


@pytest.mark.parametrize("spans", INSTRUMENTATIONS.values(), ids=INSTRUMENTATIONS)
def test_parallel_calls_are_paired_however_they_were_traced(files, spans):
    found = files.one(otlp(*spans))

    calls = '[call of find: ["A"]] + [call of find: ["B"]]'
    assert branches(found) == [["Hi", calls, "A is here", "B is here", "No."]]
    assert found.count_calls() == (2, 0)
    assert [one.call_id for one in outputs(found)] == [one.call_id for one in found.messages()[1].tool_calls()]


def event(name, **attributes):
    return {"name": f"gen_ai.{name}", "attributes": {key: json.dumps(value) for key, value in attributes.items()}}


SPELLINGS = {
    "OpenLLMetry": {
        "attributes": {
            **{f"gen_ai.prompt.{number}.role": role for number, role in enumerate(["user", "assistant", "tool"])},
            "gen_ai.prompt.0.content": "Hi",
            "gen_ai.prompt.1.tool_calls.0.id": "a",
            "gen_ai.prompt.1.tool_calls.0.name": "find",
            "gen_ai.prompt.2.tool_call_id": "a",
            "gen_ai.prompt.2.content": "Oslo",
            "gen_ai.completion.0.content": "No.",
            "gen_ai.usage.prompt_tokens": 2,
            "gen_ai.usage.cache_read_input_tokens": 7,
        }
    },
    "OpenInference": {
        "attributes": {
            "llm.input_messages.0.message.contents.0.message_content.type": "text",
            "llm.input_messages.0.message.contents.0.message_content.text": "Hi",
            "llm.input_messages.2.message.role": "assistant",
            "llm.input_messages.2.message.tool_calls.0.tool_call.id": "a",
            "llm.input_messages.2.message.tool_calls.0.tool_call.function.name": "find",
            "llm.input_messages.10.message.role": "tool",
            "llm.input_messages.10.message.tool_call_id": "a",
            "llm.input_messages.10.message.content": "Oslo",
            "llm.output_messages.0.message.content": "No.",
            "llm.token_count.prompt": 9,
            "llm.token_count.prompt_details.cache_read": 7,
        }
    },
    "Strands' events": {
        "attributes": {
            "gen_ai.request.model": "m",
            "gen_ai.usage.input_tokens": 9,
            "gen_ai.usage.cache_read_input_tokens": 7,
        },
        "events": [
            event("user.message", content=[{"text": "Hi"}]),
            event("assistant.message", content=[{"toolUse": {"toolUseId": "a", "name": "find", "input": {}}}]),
            event("tool.message", content=[{"toolResult": {"toolUseId": "a", "content": [{"text": "Oslo"}]}}]),
            event("choice", message=[{"text": "No."}]),
        ],
    },
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_the_other_spellings_of_a_model_call_are_read(files, spelling):
    found = files.one({"spans": [{"trace_id": "t1", **SPELLINGS[spelling]}]})

    assert (told(found), found.count_calls()) == (["Hi", "[call of find: {}]", "Oslo", "No."], (1, 0))
    assert found.messages()[-1].usage == Usage(9, 0, 7)


def test_the_exports_of_jaeger_and_tempo_are_read(files):
    tags = [
        {"key": f"gen_ai.{key}.messages", "value": json.dumps([one])} for key, one in (("input", HI), ("output", NO))
    ]
    jaeger = {"traceID": "t1", "spanID": "s", "startTime": NOON * 1000, "duration": 2 * 10**6, "tags": tags}

    found = files.one({"data": [{"spans": [jaeger]}]})

    assert [(one.text(), one.timestamp) for one in found.messages()] == [("Hi", NOON), ("No.", NOON + 2000)]
    assert told(files.one({"batches": otlp(span(1, [HI], [NO]))["resourceSpans"]})) == ["Hi", "No."]
