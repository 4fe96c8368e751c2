"""Choosing what to export, and the formats that other programs read."""

import base64
import gc
import io
import json
import tracemalloc
from datetime import UTC, datetime

import pytest

from store import (
    EVERYONE,
    InvalidArgument,
    Message,
    NotFound,
    NotOwner,
    Reasoning,
    Store,
    Text,
    ToolCall,
    Usage,
    formats,
    recall_tool,
)
from store.transfer.writers import as_functions
from tests.cli.conftest import Command
from tests.formats.test_ui_message import PAGE, assert_a_page_takes, tool_parts
from tests.rules import violations
from tests.samples import answer, calls, png, prose, says, system, task, user
from tests.transfer.full_store import POLICY, fill

STREAMED = ["archive", "atif", "fine-tuning", "ui-message", "anda"]


def lines(db, format, **chosen):
    file = io.StringIO()
    db.export(file, format=format, **chosen)
    return [json.loads(line) for line in file.getvalue().splitlines()]


def ids(db, **chosen):
    return sorted(line["id"].partition("~")[0] for line in lines(db, "anda", **chosen))


@pytest.fixture(scope="module")
def full():
    with Store(":memory:", owner=EVERYONE) as db:
        fill(db)
        db.conversation("ui").append(PAGE, format="ui-message")
        yield db


def test_conversations_are_chosen_by_owner_id_time_and_metadata(db):
    for id, owner, reward in [("a", "ann", 1), ("b", "ann", 0), ("c", "bob", 1)]:
        db.conversation(id, owner=owner).update(metadata={"reward": reward, "task": id})
    then = datetime.now(UTC)
    child = db.conversation("b").child("helper").id

    assert ids(db) == ["a", "b", "b/helper", "c"]
    assert ids(db, owner="ann", children=False) == ["a", "b"]
    assert ids(db, ids=[child, "b", "b"]) == ids(db, since=then) == ["b", "b/helper"]
    assert ids(db, until=then) == ids(db, metadata={"reward": 1}) == ["a", "c"]
    assert ids(db, owner="bob", metadata={"reward": 1, "task": "a"}) == ids(db, ids=[]) == []


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"ids": ["run", "missing"]}, NotFound),
        ({"ids": ["run"], "owner": "bob"}, NotOwner),
        ({"ids": "run"}, InvalidArgument),
        ({"format": "claude-code"}, InvalidArgument),
        ({"since": "2026"}, InvalidArgument),
    ],
)
def test_an_export_that_fails_leaves_the_file_as_it_was(full, tmp_path, arguments, error):
    (tmp_path / "out.jsonl").write_text("Yesterday's.")

    with pytest.raises(error):
        full.export(tmp_path / "out.jsonl", **arguments)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out.jsonl", "Yesterday's.")]


def test_a_file_keeps_its_mode_and_a_database_is_never_replaced(full, tmp_path):
    (tmp_path / "private").touch(0o600)
    full.export(tmp_path / "private")
    Store(tmp_path / "store.db", owner=EVERYONE).close()

    assert (tmp_path / "private").stat().st_mode & 0o777 == 0o600
    with pytest.raises(InvalidArgument, match="SQLite database"):
        full.export(tmp_path / "store.db")


@pytest.mark.parametrize("format", STREAMED)
def test_the_size_of_a_page_changes_nothing(full, monkeypatch, format):
    whole = lines(full, format)
    monkeypatch.setattr("store.log.rows.PAGE_BYTES", 1)

    assert lines(full, format) == whole


@pytest.mark.slow
@pytest.mark.parametrize("format", STREAMED)
def test_one_long_turn_is_written_in_a_fraction_of_its_size(tmp_path, monkeypatch, format):
    monkeypatch.setattr("store.log.rows.PAGE_BYTES", 20_000)
    with Store(":memory:", owner=EVERYONE) as db:
        steps = [one for step in range(100) for one in (calls(f"c{step}"), answer(f"c{step}", "long " * 2400))]
        db.conversation("c").append([user(), *steps, says()])
        db.export(tmp_path / "out", format=format)  # The statements are compiled on first use.
        gc.disable()  # What only the collector frees would count or not by chance.
        tracemalloc.start()
        try:
            db.export(tmp_path / "out", format=format)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
            gc.enable()

    # The open file's buffer is not ours, and is sixteen times as large on newer Pythons.
    assert peak - io.DEFAULT_BUFFER_SIZE < (tmp_path / "out").stat().st_size / 4


@pytest.mark.parametrize("format", STREAMED)
def test_stored_text_cannot_act_on_a_terminal_or_end_a_line(tmp_path, format):
    with Store(":memory:", owner=EVERYONE) as db:
        db.conversation("c").append([user("\x1b[2J\x9b\x85\u2028\u202e\x7f é"), says()])
        db.export(file := io.StringIO(), format=format)

    assert file.getvalue().replace("\n", "").isprintable() and "é" in file.getvalue()


def test_bedrocks_bytes_are_written_as_base64_beside_a_number_that_json_lacks(db):
    photo, out = png(), io.BytesIO()
    call = ToolCall("weigh", {"kilos": float("inf")}, "a")
    db.conversation("c").append([Message("user", [photo]), Message("assistant", [call])])
    db.export(out, format="bedrock")

    asked, answered = json.loads(out.getvalue())["messages"][:2]
    assert base64.b64decode(asked["content"][0]["image"]["source"]["bytes"]) == photo.data
    assert answered["content"][0]["toolUse"]["input"] == {"kilos": float("inf")}


def test_a_page_gets_the_ids_of_the_entries_and_the_states_of_the_calls(db):
    chat = db.conversation("c")
    chat.append([user(), calls("a", "b", "c", "d", "e"), answer("a"), answer("e")])
    chat.mark("m1p4", "error")
    chat.mark("m1p1", "waiting")
    chat.mark("m1p2", "void")
    [line] = lines(db, "ui-message")

    assert_a_page_takes(line["messages"])
    assert [chat.entry(message["id"]).position for message in line["messages"]] == [0, 1]
    states = ["output-available", "approval-requested", "output-error", "input-available", "output-error"]
    assert [part["state"] for part in tool_parts(line["messages"])] == states


def test_a_pages_own_messages_are_exported_as_they_came(full):
    assert lines(full, "ui-message", ids=["ui"])[0]["messages"] == PAGE


def test_an_example_for_fine_tuning_has_the_prompt_and_the_tools_that_the_model_had(full):
    example, helper = lines(full, "fine-tuning", ids=["run"])

    assert example.keys() == {"messages", "tools"} and example["tools"] == [recall_tool("openai-chat")]
    assert [one["content"] for one in example["messages"] if one["role"] == "system"] == [POLICY.system]
    assert example["messages"][-1]["role"] == helper["messages"][-1]["role"] == "assistant"


def test_every_example_is_a_request_that_openai_takes(db, traffic):
    for provider in ("anthropic", "gemini", "openai-responses", "openai-chat"):
        for case in traffic.cases(provider)[:25]:
            db.conversation(provider + case["id"]).append([*formats.read(provider, case["request"]), user(), says()])
    examples = lines(db, "fine-tuning")

    assert len(examples) == len(db.conversations())
    assert [violations("openai-chat", example) for example in examples] == [[]] * len(examples)


@pytest.mark.parametrize("format", formats.FORMATS)
def test_a_tool_in_any_spelling_becomes_openais(format):
    hosted = [{"type": "web_search"}, {"type": "bash_20250124", "name": "bash"}, {"googleSearch": {}}]
    [tool] = as_functions([recall_tool(format), *hosted])
    wanted = recall_tool("openai-chat")["function"]

    assert (tool["function"]["name"], tool["function"]["description"]) == (wanted["name"], wanted["description"])
    assert tool["function"]["parameters"]["properties"].keys() == wanted["parameters"]["properties"].keys()


def test_a_trajectory_has_a_step_for_each_reply_with_its_outputs_and_its_sub_agents(db):
    chat, usage = db.conversation("c"), Usage(100, 20, 60, 5)
    log = [
        system(),
        Message("user", [Text("Whose is this?"), png()]),
        Message("assistant", [Reasoning("Look.")]),
        Message("assistant", [ToolCall("find", "tag", "a"), ToolCall("ask", {}, "a")], model="m", usage=usage),
        answer("a", "Error: no tag"),
        user("Well?"),
        answer("a", {"owner": "Ann"}, "ask"),
        answer("unknown", "Stray."),
    ]
    chat.append(log)
    chat.mark("m3p0", "error")
    chat.update(title="Lost bag", metadata={"reward": 1})
    (helper := chat.child("helper", call="m3p1")).append(says())
    chat.child("idle")
    [run] = lines(db, "atif")
    step = run["steps"][2]

    assert [(one["step_id"], one["source"]) for one in run["steps"]] == list(
        enumerate(["system", "user", "agent", "user"], 1)
    )
    assert run["steps"][1]["message"][1]["source"]["path"].startswith("data:image/png;base64,")
    assert datetime.fromisoformat(step.pop("timestamp")) == chat.entry(2).created_at
    assert step == {
        "step_id": 3,
        "source": "agent",
        "message": "",
        "model_name": "m",
        "reasoning_content": "Look.",
        "metrics": {
            "prompt_tokens": 100,
            "completion_tokens": 20,
            "cached_tokens": 60,
            "extra": {"cache_creation_input_tokens": 5},
        },
        "tool_calls": [
            {"tool_call_id": "a", "function_name": "find", "arguments": {"input": "tag"}},
            {"tool_call_id": "call_m3p1", "function_name": "ask", "arguments": {}},
        ],
        "observation": {
            "results": [
                {"source_call_id": "a", "content": "Error: no tag", "extra": {"is_error": True}},
                {
                    "source_call_id": "call_m3p1",
                    "content": '{"owner":"Ann"}',
                    "subagent_trajectory_ref": [{"trajectory_id": "helper"}],
                },
            ]
        },
    }
    assert run["steps"][3]["observation"] == {"results": [{"content": "Stray."}]}
    assert [(one["trajectory_id"], one["session_id"]) for one in run["subagent_trajectories"]] == [
        ("helper", helper.id)
    ]
    assert (run["extra"], run["final_metrics"]["total_prompt_tokens"]) == ({"title": "Lost bag", "reward": 1}, 100)


def test_the_children_of_a_conversation_with_no_messages_are_trajectories_of_their_own(db):
    helper = db.conversation("c").child("idle").child("helper")
    helper.append(says())

    assert [run["trajectory_id"] for run in lines(db, "atif")] == [helper.id]


def test_the_command_writes_a_file_or_a_folder_of_pages(tmp_path):
    cli = Command(str(tmp_path / "store.db"))
    with Store(cli.target, owner=EVERYONE) as db:
        for id, reward in [("a", 1), ("b", "1"), ("c", "high")]:
            db.conversation(id).append([*task(1), says(prose(3))])
            db.conversation(id).update(metadata={"reward": reward})

    assert [json.loads(cli("export", "--metadata", f"reward={one}"))["id"] for one in (1, '"1"', "high")] == list("abc")
    assert len(cli("export", "a", "b", "--format", "fine-tuning", "--since", "2020-01-01").splitlines()) == 2
    assert cli("export", "--format", "archive", "-o", tmp_path / "all.jsonl") == ""
    assert Command(str(tmp_path / "new.db")).json("import", tmp_path / "all.jsonl")["conversations"] == 3

    cli("export", "--format", "html", "--metadata", "reward=1", "-o", tmp_path / "pages")
    cli("export", "b", "--format", "html", "-o", tmp_path / "b.html")
    assert sorted(path.name[:2] for path in (tmp_path / "pages").iterdir()) == ["a-", "in"]
    assert (tmp_path / "b.html").read_text("utf-8") == cli("export", "b", "--format", "html")
    assert "-o a folder" in cli.error("export", "--format", "html")


def test_an_imported_trajectory_keeps_its_costs_and_its_sub_agents_id_through_round_trips(tmp_path):
    agent = {"name": "fixer", "version": "1", "extra": {"class": "Plain"}}
    metrics = {"prompt_tokens": 9, "completion_tokens": 1, "cached_tokens": 0, "cost_usd": 0.5}
    step = {"source": "agent", "message": "Done", "metrics": metrics}
    run = {"schema_version": "ATIF-v1.7", "trajectory_id": "kid", "agent": agent, "steps": [step]}
    totals = {"total_prompt_tokens": 9, "total_cost_usd": 0.5}
    path = tmp_path / "run.json"
    path.write_text(json.dumps(run | {"trajectory_id": "run", "final_metrics": totals, "subagent_trajectories": [run]}))

    for is_last in (False, True):
        with Store(":memory:", owner=EVERYONE) as db:
            db.import_file(path)
            db.export(path, format="atif")
            written = json.loads(path.read_text())
            assert (written["agent"], written["steps"][0]["metrics"]) == (agent, metrics)
            assert totals.items() <= written["final_metrics"].items() and "extra" not in written
            assert [one["trajectory_id"] for one in written["subagent_trajectories"]] == ["kid"]
            assert db.import_file(path).messages == 0
            if is_last:
                db.conversation("run").append(says())
                db.export(path, format="atif")
                assert "total_cost_usd" not in json.loads(path.read_text())["final_metrics"]


@pytest.mark.parametrize("reason", ["interrupted", "max_tokens", "length"])
def test_fine_tuning_teaches_no_reply_that_broke_off(db, reason):
    asked, broken = Message("user", "Where?"), Message("assistant", "In Lis", stop_reason=reason)
    chat = db.conversation("c")
    chat.append([Message("system", "Be brief."), asked, broken, asked, Message("assistant", "In Oslo."), asked, broken])

    db.export(file := io.StringIO(), format="fine-tuning")

    replies = [one for one in json.loads(file.getvalue())["messages"] if one["role"] == "assistant"]
    assert [(one["content"][:6], one.get("weight")) for one in replies] == [("In Lis", 0), ("In Osl", None)]
