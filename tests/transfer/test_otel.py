import json

import pytest

from store import InlineData, Usage
from tests.transfer.samples import OTEL_MESSAGES, at, branches, otlp, outputs, span, told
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
    assert "OpenTelemetry" in files.refusal(otlp(span(1, **{"prompt.0.content": "Hi"}))).reason


def test_a_sub_agents_requests_become_a_child(files):
    other = span(2, [says("system", "Search."), says("user", "Where?")], [says("assistant", "Here.")])

    found = files.one(otlp(span(1, [HI], [YES], **PROMPT), other, span(3, [HI, YES, OSLO], [NO], **PROMPT)))

    assert (branches(found), list(map(told, found.children))) == ([WHOLE], [["Search.", "Where?", "Here."]])


def test_openais_messages_in_a_span_are_read_and_a_bad_span_spoils_only_its_trace(files):
    good, bad = files.all(otlp(span(1, [{"role": "user", "content": "Hi"}], [YES]), span(2, "Hi", trace="t2")))

    assert told(good) == ["Hi", "Yes?"]
    assert bad.where.endswith("conversation 't2'") and "list of objects" in bad.reason
