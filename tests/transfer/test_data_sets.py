"""ATIF and ShareGPT."""

import pytest

from store import Usage
from tests.transfer.samples import SAMPLES, branches, outputs, statuses, told

ATIF = SAMPLES["atif"]
ASKED, CALLING, _ = ATIF["steps"]


def test_atif_keeps_tools_usage_and_what_else_it_says(files):
    found = files.one(ATIF | {"extra": {"title": "Lost bag", "reward": 1}})

    reply = found.messages()[1]
    assert (found.id, found.title, found.tools, found.metadata["reward"]) == (
        "s1",
        "Lost bag",
        [{"type": "function"}],
        1,
    )
    assert (reply.model, reply.usage, reply.metadata) == ("m", Usage(9, 2, 4), {"metrics": {"cost_usd": 0.5}})


@pytest.mark.parametrize(("calls", "answered"), [("", []), ("a", ["a"]), ("ab", ["b"])])
def test_a_result_that_names_no_call_goes_to_the_last_or_stands_alone(files, calls, answered):
    made = [{"tool_call_id": id, "function_name": "type", "arguments": {}} for id in calls]
    step = {"source": "agent", "message": "Look.", "tool_calls": made, "observation": {"results": [{"content": "$"}]}}

    found = files.one(ATIF | {"steps": [ASKED, step, {"source": "system", "message": "Hurry."}]})

    assert ([one.call_id for one in outputs(found)], told(found)[2:]) == (answered, ["$", "Hurry."])


def test_counts_that_passed_through_a_data_frame_are_still_counts(files):
    step = CALLING | {"metrics": {"prompt_tokens": 9.0, "completion_tokens": "2"}}

    assert files.one(ATIF | {"steps": [ASKED, step]}).messages()[1].usage == Usage(9, 2)


def test_embedded_trajectories_are_children(files):
    result = {"source_call_id": "a", "content": "Done", "subagent_trajectory_ref": [{"trajectory_id": "kid"}]}
    failing = CALLING | {"observation": {"results": [{"source_call_id": "a", "content": "Error: no bag"}]}}
    child = ATIF | {"trajectory_id": "kid", "steps": [ASKED, failing]}
    steps = [ASKED, CALLING | {"observation": {"results": [result]}}]

    trajectory = ATIF | {"steps": steps, "subagent_trajectories": [child]}

    [found] = files.one(trajectory).children

    assert (found.id, found.call_id) == ("kid", "a")
    with files.imported(trajectory) as chat:
        assert (statuses(chat), statuses(chat.child("kid"))) == ({"m1p0": "ok"}, {"m1p0": "error"})


def test_a_continuation_does_not_take_its_sessions_id(files):
    assert files.one(ATIF | {"agent": {"extra": {"continuation_index": 1}}}).id == "s1-cont-1"


def test_another_major_version_of_atif_is_refused(files):
    assert "ATIF-v2.0" in files.refusal(ATIF | {"schema_version": "ATIF-v2.0"}).reason


def sharegpt(*turns, **keys):
    return {"conversations": [{"from": who, "value": value} for who, value in [("human", "Hi"), *turns]], **keys}


A, B = ('{"name": "a", "arguments": {"n": 1}}', '{"name": "b", "arguments": "{\\"n\\": 2}"}')


@pytest.mark.parametrize(
    "turns",
    [
        [("function_call", f"[{A}, {B}]"), ("observation", '["1", "2"]')],
        [("function_call", f"[{A}, {B}]"), ("observation", "1"), ("observation", "2")],
        [
            ("function_call", f"<think>Hm.</think>[{A}, {B}]"),
            ("observation", "1\n</tool_response>\n<tool_response>\n2"),
        ],
        [
            ("gpt", f"Wait.<tool_call>\n{A}\n</tool_call><tool_call>{B}</tool_call>"),
            ("tool", "<tool_response>\n1\n</tool_response>\n<tool_response>2</tool_response>"),
        ],
    ],
)
def test_parallel_calls_are_read_in_every_spelling(files, turns):
    found = files.one(sharegpt(*turns))

    assert [(call.name, call.args) for call in found.messages()[1].tool_calls()] == [("a", {"n": 1}), ("b", {"n": 2})]
    assert [(one.name, one.output) for one in outputs(found)] == [("a", "1"), ("b", "2")]


def test_the_chosen_answer_is_current_and_the_rejected_one_a_branch(files):
    answers = {name: {"from": "gpt", "value": name} for name in ("chosen", "rejected")}

    found = files.one(sharegpt(system="Be brief.", source="desk", **answers))

    assert (told(found), branches(found)[0][-1]) == (["Be brief.", "Hi", "chosen"], "rejected")
    assert found.metadata == {"source": "desk"}


def test_llama_factorys_roles_are_known_in_messages(files):
    turns = [{"role": turn["from"], "content": turn["value"]} for turn in SAMPLES["sharegpt"]["conversations"]]

    assert told(files.one({"messages": turns})) == told(files.one(SAMPLES["sharegpt"]))


def test_calls_beside_a_turns_words_are_read(files):
    turn = {"from": "gpt", "value": "Wait.", "tool_calls": [{"function": {"name": "a", "arguments": "{}"}}]}

    assert told(files.one({"conversations": [turn]})) == ["Wait. + [call of a: {}]"]


def test_a_bad_conversation_is_refused_and_the_others_are_read(files):
    data = [sharegpt(("narrator", "Later")), sharegpt(("function_call", "find()")), sharegpt(("gpt", "<tool_call>?"))]

    first, second, third = files.all(data, "train.json")

    assert first.where.endswith("item 1") and "narrator" in first.reason and "function_call" in second.reason
    assert (third.id, told(third)) == ("train-3", ["Hi", "<tool_call>?"])


def test_llama_factorys_newer_blocks_are_read(files):
    turns = {
        "user": [("image_url", "bag.jpg"), ("text", "Hi")],
        "assistant": [("reasoning", "Hm."), ("tool_call", A)],
        "tool": [("text", "Oslo")],
    }
    messages = [{"role": who, "content": [{"type": a, "value": b} for a, b in said]} for who, said in turns.items()]

    assert told(files.one({"messages": messages})) == [
        "[image/* at bag.jpg] + Hi",
        'Hm. + [call of a: {"n":1}]',
        "Oslo",
    ]
