import json

import pytest

from store import Usage
from tests.transfer.samples import (
    SAMPLES,
    at,
    branches,
    codex_event,
    codex_item,
    codex_line,
    codex_says,
    told,
)

HEADER, ASKED, CALL, OUTPUT, ANSWER, _ = SAMPLES["codex-cli"]


def counted(last, total):
    usage = {"input_tokens": last, "cached_input_tokens": 2, "output_tokens": 1}
    return codex_event("token_count", info={"last_token_usage": usage, "total_token_usage": {"input_tokens": total}})


def test_each_count_goes_to_its_reply_once(files):
    log = [HEADER, codex_line("turn_context", model="m"), ASKED, CALL, OUTPUT, counted(5, 5)]

    found = files.one([*log, ANSWER, counted(5, 5), counted(8, 13), codex_event("agent_message", message="In Oslo.")])

    assert [(one.model, one.usage) for one in found.messages()[1::2]] == [("m", Usage(5, 1, 2)), ("m", Usage(8, 1, 2))]
    assert found.passed_over == {"events of type token_count": 1, "events of type agent_message": 1}


def test_the_header_gives_the_id_the_prompt_and_the_metadata(files):
    found = files.one(
        [codex_line("session_meta", id="s1", cwd="/desk", base_instructions={"text": "Be brief."}), ASKED]
    )

    assert (found.id, found.metadata, told(found)) == ("s1", {"cwd": "/desk"}, ["Be brief.", "Väskan?"])


def test_the_first_versions_bare_items_are_read(files):
    items = [line["payload"] for line in (ASKED, CALL, OUTPUT, ANSWER)]

    found = files.one([{"id": "s1", "timestamp": at(0), "instructions": None}, {"record_type": "state"}, *items])

    assert (found.id, told(found)) == ("s1", told(files.one(SAMPLES["codex-cli"])))


def test_the_other_kinds_of_item_give_windows_that_are_accepted(files):
    items = [
        codex_item("reasoning", summary=[], content=None, encrypted_content="sealed"),
        codex_item("web_search_call", status="completed", action={"type": "search", "query": "bag"}),
        codex_item("local_shell_call", call_id="a", status="completed", action={"type": "exec", "command": ["ls"]}),
        codex_item("function_call_output", call_id="a", output={"content": "bag", "success": True}),
        codex_item("custom_tool_call", call_id="b", name="apply_patch", input="*** Begin Patch"),
        codex_item("custom_tool_call_output", call_id="b", output="Done"),
        codex_item("ghost_snapshot"),
    ]

    found = files.one([HEADER, ASKED, *items, codex_line("compacted", message="So far"), ANSWER])

    assert told(found)[4:] == ["bag", "[call of apply_patch: *** Begin Patch]", "Done", "So far", "In Oslo."]
    assert found.passed_over == {"items of type ghost_snapshot": 1}


def test_turns_that_were_rolled_back_become_a_branch(files):
    again = [codex_says("user", "Sure?"), codex_says("user", "<turn_aborted>")]

    found = files.one([HEADER, ASKED, ANSWER, *again, codex_event("thread_rolled_back", num_turns=1), ASKED])

    assert [path[2:] for path in branches(found)] == [["Sure?", "<turn_aborted>"], ["Väskan?"]]


@pytest.mark.parametrize(
    ("output", "failed"),
    [
        ("Chunk ID: 1\nWall time: 0 seconds\nProcess exited with code 2\nOutput:\n", True),
        ("Exit code: 127\nOutput:\n", True),
        (json.dumps({"output": "", "metadata": {"exit_code": 1}}, separators=(",", ":")), True),
        ("Exit code: 0\nOutput:\nExit code: 1", False),
    ],
)
def test_a_command_fails_by_its_own_exit_code(files, output, failed):
    lines = [HEADER, ASKED, CALL, codex_item("function_call_output", call_id="a", output=output)]

    assert files.statuses(lines) == {"m1p0": "error" if failed else "ok"}


def test_a_sub_agents_rollout_names_its_parent_and_call(files):
    spawned = codex_item("function_call_output", call_id="a", output='{"agent_id":"kid"}')
    files.save([HEADER, ASKED, CALL, spawned], "rollout-1-s1.jsonl")
    header = codex_line("session_meta", id="kid", source={"subagent": {"thread_spawn": {"parent_thread_id": "s1"}}})

    found = files.one([header, HEADER, ASKED])

    assert (found.id, found.parent, found.call_id) == ("kid", "s1", "a")


def test_rollouts_that_were_joined_stay_apart(files):
    found = files.all([HEADER, ASKED, codex_line("session_meta", id="s2"), ASKED, ANSWER])

    assert [(one.id, len(one.nodes)) for one in found] == [("s1", 1), ("s2", 2)]
