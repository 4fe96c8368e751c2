import json

from store import Usage
from tests.transfer.samples import (
    CLAUDE_LINES,
    GEMINI_CALL,
    GEMINI_HEADER,
    IFLOW,
    NOON,
    SAMPLES,
    branches,
    claude_line,
    outputs,
    qwen_line,
    response,
    told,
    tool_result,
    tool_use,
)
from tests.transfer.samples import gemini_line as line

ASKED, ANSWER = line("1", "user", "Väskan?"), line("2", "gemini", "In Oslo.")


def test_a_later_line_replaces_one_with_its_id_and_a_result_counts_once(files):
    first = line("2", "gemini", "Wait.", thoughts=[{"subject": "Plan", "description": "Look."}])
    tokens = {"input": 9, "output": 2, "cached": 4, "thoughts": 3, "tool": 1}
    repeated = line("3", "user", [response("a", output="Oslo")])

    found = files.one([GEMINI_HEADER, ASKED, first, first | {"toolCalls": [GEMINI_CALL], "tokens": tokens}, repeated])

    assert told(found)[1:] == ["**Plan** Look. + Wait. + [call of find: {}]", '{"output":"Oslo"}']
    assert (found.messages()[1].usage, found.passed_over) == (Usage(10, 5, 4), {"repeated messages": 1})


def test_an_older_session_is_one_object(files):
    failed = GEMINI_CALL | {"status": "error", "result": "No bag"}
    messages = [ASKED, line("x", "info", "Update!"), line("2", "gemini", "", toolCalls=[failed])]

    found = files.one(json.dumps(GEMINI_HEADER | {"summary": "Lost bag", "messages": messages}, indent=2), "s.json")

    assert (found.id, found.title, found.passed_over) == ("s1", "Lost bag", {"notices of type info": 1})
    assert [(one.call_id, one.is_error) for one in outputs(found)] == [("a", True)]


def test_a_rewind_becomes_a_branch(files):
    log = [GEMINI_HEADER, ASKED, ANSWER, line("3", "user", "Sure?"), {"$rewindTo": "3"}]

    assert told(files.one(log)) == ["Väskan?", "In Oslo."]
    assert [path[2] for path in branches(files.one([*log, line("4", "user", "Thanks")]))] == ["Sure?", "Thanks"]


def test_a_compression_adds_its_summary_and_repeats_nothing(files):
    history = [line("8", "user", [{"text": "So far"}]), line("9", "gemini", [{"text": "In Oslo."}])]

    found = files.one([GEMINI_HEADER, ASKED, ANSWER, {"$set": {"messages": history}}])

    assert told(found) == ["Väskan?", "In Oslo.", "So far"]


def test_a_sub_agents_session_names_its_parent_and_call(files):
    calling = line("2", "gemini", "", toolCalls=[GEMINI_CALL | {"agentId": "kid"}])
    files.save([GEMINI_HEADER, ASKED, calling], "chats/session-2026-01-01T12-00-s1.jsonl")

    found = files.one([GEMINI_HEADER | {"sessionId": "kid", "kind": "subagent"}, ASKED], "chats/s1/kid.jsonl")

    assert (found.id, found.parent, found.call_id) == ("kid", "s1", "a")


def test_sessions_that_were_joined_stay_apart(files):
    found = files.all([GEMINI_HEADER, ASKED, ANSWER, GEMINI_HEADER | {"sessionId": "s2"}, ASKED])

    assert [(one.id, len(one.nodes)) for one in found] == [("s1", 2), ("s2", 1)]


def test_qwen_follows_its_links_through_telemetry_and_rewinds(files):
    log = [
        qwen_line("1", None, "user", {"text": "Hi"}),
        qwen_line("t", "1", "system", subtype="ui_telemetry"),
        qwen_line("2", "t", "assistant", {"text": "Hm.", "thought": True}),
        qwen_line("2", "t", "assistant", {"text": "Yes?"}),
        qwen_line("3", "2", "user", {"text": "Oslo"}),
        qwen_line("r", "2", "system", subtype="rewind"),
        qwen_line("4", "r", "user", {"text": "Bergen"}),
        qwen_line("n", "4", "system", subtype="custom_title", systemPayload={"customTitle": "Lost bag"}),
    ]

    found = files.one(log)

    assert branches(found) == [["Hi", "Hm. + Yes?", "Oslo"], ["Hi", "Hm. + Yes?", "Bergen"]]
    assert (told(found)[-1], found.title, found.passed_over) == (
        "Bergen",
        "Lost bag",
        {"lines of type ui_telemetry": 1},
    )


def test_qwen_keeps_a_calls_status_and_counts_thoughts_once(files):
    asked, call, result, answer = SAMPLES["qwen-code"]
    usage = {"promptTokenCount": 9, "candidatesTokenCount": 5, "thoughtsTokenCount": 3, "totalTokenCount": 14}

    found = files.one(
        [asked, call, result | {"toolCallResult": {"status": "error"}}, answer | {"usageMetadata": usage}]
    )

    assert (outputs(found)[0].is_error, found.messages()[-1].usage) == (True, Usage(9, 5))


def test_iflows_repeated_calls_count_once_and_its_results_are_unwrapped(files):
    results = [tool_result("a", {"responseParts": response("a", output="Oslo"), "resultDisplay": "Found"})]
    results.append(tool_result("b", {"responseParts": [response("b", error="No bag")]}))
    log = [claude_line("2", "1", "assistant", [tool_use("a")])]
    log += [claude_line("3", "1", "assistant", [tool_use("a"), tool_use("b")]), claude_line("4", "3", "user", results)]

    found = files.one([one | IFLOW for one in [CLAUDE_LINES[0], *log, claude_line("5", "1", "assistant", "Done")]])

    assert branches(found) == [["Väskan?", "[call of find: {}] + [call of find: {}]", "Oslo + No bag", "Done"]]
    assert ([one.is_error for one in outputs(found)], found.passed_over) == ([None, True], {"repeated calls": 1})


def test_cursor_takes_its_times_from_the_prompts_and_its_parent_from_the_folder(files):
    prompt = "<timestamp>Thursday, Jan 1, 2026, 5:30 PM (UTC+5:30)</timestamp>\n<user_query>Hi</user_query>"
    log = [{"role": "user", "message": {"content": prompt}}, SAMPLES["cursor"][2], {"type": "turn_ended"}]

    found = files.one(log, "s1/subagents/kid.jsonl")

    assert ([node.time for node in found.nodes], found.parent) == ([NOON, NOON], "s1")
    assert found.passed_over == {"lines of type turn_ended": 1}
