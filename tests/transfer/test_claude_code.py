import pytest

from tests.transfer.samples import CLAUDE_LINES, branches, told, tool_result, tool_use
from tests.transfer.samples import claude_line as line

SIDE = {"isSidechain": True}


def test_a_rewind_becomes_a_branch_and_the_older_comes_first(files):
    log = [line("1", None, "user", "Hi"), line("2", "1", "assistant", "Yes?")]
    log += [line("3", "2", "user", "Oslo"), line("4", "3", "assistant", "No.")]
    log += [{"type": "system", "uuid": "5", "parentUuid": "2"}, line("6", "5", "user", "Bergen")]

    found = files.one(log)

    assert branches(found) == [["Hi", "Yes?", "Oslo", "No."], ["Hi", "Yes?", "Bergen"]]
    assert (told(found)[-1], found.passed_over) == ("Bergen", {"lines of type system": 1})


def test_parallel_calls_and_repeated_lines_make_no_branches(files):
    calls = [line("2", "1", "assistant", [tool_use("a")]), line("3", "2", "assistant", [tool_use("b")], reply="2")]
    results = [line("4", "2", "user", [tool_result("a", "A")]), line("5", "3", "user", [tool_result("b", "B")])]

    found = files.one([CLAUDE_LINES[0], *calls, *calls, *results, line("6", "5", "assistant", "Both.")])

    assert branches(found) == [["Väskan?", "[call of find: {}] + [call of find: {}]", "A", "B", "Both."]]
    assert found.passed_over == {"repeated lines": 2}


def test_side_chains_in_the_log_become_children_of_their_calls(files):
    tasks = line("2", "1", "assistant", [tool_use(id, "Task", prompt=f"Search {id}") for id in "ab"])
    side = [line(f"s{id}", None, "user", f"Search {id}", **SIDE) for id in "ba"]
    side += [line(f"t{id}", f"s{id}", "assistant", f"Not in {id}", **SIDE) for id in "ab"]

    found = files.one([CLAUDE_LINES[0], tasks, *side, line("3", "2", "user", [tool_result("a"), tool_result("b")])])

    assert len(found.nodes) == 3
    assert {child.call_id: told(child) for child in found.children} == {
        id: [f"Search {id}", f"Not in {id}"] for id in "ab"
    }


@pytest.mark.parametrize("folder", ["", "s1/subagents/", "s1/subagents/workflows/w/"])
def test_a_side_chain_in_its_own_file_names_its_parent_and_call(files, folder):
    files.save([*CLAUDE_LINES[:2], CLAUDE_LINES[2] | {"toolUseResult": {"agentId": "x9"}}], "s1.jsonl")

    found = files.one([line("s", None, "user", "Search", agentId="x9", **SIDE)], f"{folder}agent-x9.jsonl")

    assert (found.id, found.parent, found.call_id) == ("agent-x9", "s1", "a")


def test_printed_events_are_read_with_their_sub_agents(files):
    def event(role, content, call=None):
        return {"type": role, "message": {"content": content}, "session_id": "s1", "parent_tool_use_id": call}

    log = [{"type": "system", "subtype": "init"}, event("assistant", [tool_use("a")]), event("user", "Search", "a")]

    found = files.one([*log, event("user", [tool_result("a")])])

    assert (told(found), [child.call_id for child in found.children]) == (["[call of find: {}]", "Oslo"], ["a"])


def test_the_title_is_the_users_then_the_models_then_this_sessions_summary(files):
    log = [*({"type": "summary", "leafUuid": id, "summary": f"Up to {id}"} for id in "4x"), *CLAUDE_LINES]
    named = [{"type": "custom-title", "customTitle": "Mine"}, {"type": "ai-title", "aiTitle": "Made"}]

    assert [files.one(log + named[start:]).title for start in range(3)] == ["Mine", "Made", "Up to 4"]


def test_other_keys_are_the_sessions_or_the_messages_metadata(files):
    found = files.one([CLAUDE_LINES[0] | {"isMeta": True}])

    assert (found.metadata, found.nodes[0].message.metadata) == ({"sessionId": "s1", "cwd": "/desk"}, {"isMeta": True})


def test_a_log_of_summaries_alone_is_no_failure(files):
    assert files.refusal([{"type": "summary", "leafUuid": "x", "summary": "Lost"}]).is_foreign


@pytest.mark.parametrize("stale", "123")
@pytest.mark.parametrize("role", ["user", "assistant"])
def test_a_stale_parent_is_no_rewind(files, stale, role):
    late_error = {"type": "system", "subtype": "api_error", "uuid": "5", "parentUuid": stale}

    found = files.one([*CLAUDE_LINES, late_error, line("6", "5", role, "More.")])

    assert branches(found) == [["Väskan?", "[call of find: {}]", "Oslo", "In Oslo.", "More."]]


def test_a_stale_parent_leads_into_the_branch_that_a_rewind_began(files):
    log = [
        *CLAUDE_LINES,
        line("5", "1", "user", "Left"),
        line("6", "4", "user", "Kept"),
        line("7", "1", "user", "Next"),
    ]

    assert told(files.one(log))[-3:] == ["In Oslo.", "Kept", "Next"]


def test_a_reply_that_claude_code_wrote_itself_has_no_model_or_usage(files):
    reply = line("2", "1", "assistant", "No response requested.")
    reply["message"] |= {"model": "<synthetic>", "usage": {"input_tokens": 0, "output_tokens": 0}}

    last = files.one([CLAUDE_LINES[0], reply]).messages()[-1]

    assert (last.text(), last.model, last.usage) == ("No response requested.", None, None)
