"""Storing what the readers give: trees, times, children, and importing again."""

import errno
import json
import os
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from store import Conflict, InvalidArgument, Message, NotOwner, Store, Text, ToolCall, Usage, formats
from store.model.steps import Placer
from store.transfer.merge import store_transcript
from store.transfer.transcript import Node, Transcript
from tests.cli.conftest import Command
from tests.samples import answer, calls, says, task, user
from tests.transfer.samples import chatgpt_node
from tests.transfer.test_export import lines

NOON = int(datetime(2025, 3, 1, 12, tzinfo=UTC).timestamp())


def at(second):
    return datetime.fromtimestamp(NOON + second, UTC)


def log(*messages, id="run", **fields):
    """A second between messages. A pair is a message and the index of its parent."""
    made = Transcript(id=id, kind="anda", where="run.jsonl", **fields)
    for number, one in enumerate(messages):
        message, made.leaf = one if isinstance(one, tuple) else (one, made.leaf)
        made.add(message, 1000 * (NOON + number), f"line-{number}")
    return made


def stored(db, transcript, owner=None):
    tally = store_transcript(db._shared, transcript, transcript.id, parent=transcript.parent, owner=owner)[1]
    assert db.check() == []
    return tally


def texts(entries):
    return [entry.message.text() for entry in entries]


def saved(path, messages, **keys):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(formats.write("openai-chat", messages) | keys))
    return path


def test_everything_has_the_logs_own_time(db):
    stored(db, log(user(), calls("a", model="m", usage=Usage(9, 1)), answer("a"), title="Lost", metadata={"n": 1}))
    chat = db.conversation("run")
    info, [call] = chat.info(), chat.tool_calls()

    assert [entry.created_at for entry in chat.entries()] == [at(0), at(1), at(2)]
    assert (info.created_at, info.updated_at, info.version) == (at(0), at(2), 1)
    assert (info.title, info.metadata, call.called_at, call.answered_at) == ("Lost", {"n": 1}, at(1), at(2))
    assert [(spend.key, spend.input_tokens) for spend in db.usage(by="day")] == [("2025-03-01", 9)]


def test_a_time_that_cannot_be_is_that_of_the_message_before(db):
    made = log(user(), says(), user(), says())
    made.nodes[0].time, made.nodes[2].time, made.nodes[3].time = None, -5, 10**18
    stored(db, made)

    assert {entry.created_at for entry in db.conversation("run").entries()} == {at(1)}


@pytest.mark.parametrize("page_bytes", [1, 2**20])
def test_statuses_hold_on_the_path_and_on_a_branch(db, monkeypatch, page_bytes):
    monkeypatch.setattr("store.transfer.merge.PAGE_BYTES", page_bytes)
    made = log(user(), calls("a", "b"), answer("a"), calls("c"), (answer("b"), 1))
    made.nodes[2].statuses, made.nodes[3].statuses = {"m1p0": "error"}, {"m3p0": "waiting"}
    made.nodes[4].statuses = {"m1p1": "error"}
    stored(db, made)
    chat = db.conversation("run")

    assert [call.status for call in chat.tool_calls()] == ["pending", "error"]
    chat.switch(chat.branches(2)[0].id)
    assert [call.status for call in chat.tool_calls()] == ["error", "pending", "waiting"] and db.check() == []


@given(st.data())
def test_a_tree_that_grows_between_imports_is_stored_as_if_it_had_come_whole(common_db, new_chat, data):
    chat, size, keyed = new_chat(), data.draw(st.integers(1, 12)), data.draw(st.booleans())
    parents = [data.draw(st.sampled_from([at - 1] * 3 + list(range(-1, at)))) for at in range(size)]
    nodes = [
        Node(Message(("user", "assistant")[at % 2], f"<{at}>", usage=Usage(1)), None if parent < 0 else parent)
        for at, parent in enumerate(parents)
    ]
    nodes = [replace(node, key=str(at), time=1000 * NOON) if keyed else node for at, node in enumerate(nodes)]
    added = 0
    for count in sorted({*data.draw(st.lists(st.integers(1, size))), size}):
        leaf = data.draw(st.integers(0, count - 1))
        made = Transcript(id=chat.id, kind="", where="", nodes=nodes[:count], leaf=leaf)
        added += store_transcript(common_db._shared, made, chat.id, parent=None, owner=None)[1].messages

        assert chat.messages() == made.messages()

    def below(parent, position):
        """Checks the alternatives after a node, which is on the current path."""
        expected = [at for at, node in enumerate(nodes) if node.parent == parent]
        found = chat.branches(position)
        assert texts(found) == [f"<{at}>" for at in expected]
        for at, entry in zip(expected, found, strict=True):
            chat.switch(entry.id)
            below(at, position + 1)

    below(None, 0)
    assert added == size == common_db.usage(conversation=chat.id)[0].requests


def test_a_reply_that_was_half_written_is_completed_and_keeps_its_id_and_rating(db):
    first, second = ToolCall("find", {}, "a"), ToolCall("find", {}, "b")
    stored(db, log(user(), Message("assistant", [first]), answer("a")))
    chat = db.conversation("run")
    chat.annotate(1, {"rating": 1})
    id = chat.entry(1).id
    whole = log(user(), Message("assistant", [first, second], usage=Usage(7, 3)), answer("a"), answer("b"))

    assert (stored(db, whole).messages, stored(db, whole).unchanged) == (2, 1)
    assert chat.entry(id).message == replace(whole.nodes[1].message, metadata={"rating": 1})
    assert [(call.status, call.answered_at) for call in chat.tool_calls()] == [("ok", at(2)), ("ok", at(3))]
    assert [(spend.requests, spend.input_tokens) for spend in db.usage()] == [(1, 7)] and chat.info().version == 2
    assert stored(db, log(user(), Message("assistant", [first]))).unchanged == 1


def test_a_reply_of_several_messages_is_one_request_however_it_came(db):
    messages = [user(), says("One."), says("Two."), says("Three.", usage=Usage(5))]
    for count in range(1, 5):
        stored(db, log(*messages[:count]))

    assert [(spend.requests, spend.unmetered) for spend in db.usage()] == [(1, 0)]


def test_what_the_host_has_changed_stays_and_is_counted(db):
    messages = [user("My card is 4111."), says(usage=Usage(5)), user("Thanks."), says("Bye.", usage=Usage(5))]
    stored(db, log(*messages[:2], title="Card 4111"))
    chat = db.conversation("run")
    chat.redact("4111")
    chat.pop()
    tally = stored(db, log(*messages, title="Card 4111"))

    assert texts(chat.entries()) == ["My card is [redacted].", "In Lisbon.", "Thanks.", "Bye."]
    assert (chat.info().title, sum(tally.passed_over.values())) == ("Card [redacted]", 2)
    assert db.usage()[0].input_tokens == 10


def test_what_was_pruned_does_not_come_back(db):
    messages = [*task(3, 200), says(), user("And now?"), says("Now.")]
    stored(db, log(*messages))
    chat = db.conversation("run")
    assert chat.prune(50)
    before = chat.messages()
    tally = stored(db, log(*messages, (says("Another."), 2), (user("More."), 9)))

    assert chat.messages() == [*before, user("More.")]
    assert tally.passed_over == {"messages that follow pruned ones": 1}


def test_a_file_and_a_conversation_that_have_parted_ways_are_not_merged(db):
    stored(db, log(user(), says()))
    db.conversation("run").append(user("The host's."))

    assert stored(db, log(user(), says())).unchanged == 1
    with pytest.raises(Conflict, match="another message at position 2"):
        stored(db, log(user(), says(), user("The log's.")))


def test_a_conversation_goes_in_with_its_children_or_not_at_all(db):
    twice = log(Message("user", "Hi", id="x"), Message("user", "Hi", id="x"), id="bad")
    with pytest.raises(Conflict, match="'x'"):
        stored(db, log(user(), children=[log(user(), id="good"), twice]))

    assert db.conversations() == [] and db.usage() == []


def test_children_are_linked_to_their_calls_whichever_comes_first(db):
    apart = log(user("Apart."), id="apart", parent="run", call_id="b")
    stored(db, apart, "ann")
    stored(db, log(user(), calls("a", "b"), children=[log(user("Within."), id="within", call_id="a")]), "ann")
    stored(db, apart, "ann")
    chat = db.conversation("run", owner="ann")

    assert {one.child_name: one.parent_call for one in chat.children()} == {"within": "m1p0", "apart": "m1p1"}
    assert (chat.child("apart").messages(), chat.info().created_at) == ([user("Apart.")], at(0))
    with pytest.raises(NotOwner):
        stored(db, replace(apart, id="other"), "bob")


def test_a_reply_that_is_being_streamed_is_left_alone(db):
    stored(db, log(user()))
    with db.conversation("run").replying("openai-chat"), pytest.raises(Conflict, match="being streamed"):
        stored(db, log(user(), says()))


def test_imported_tools_go_into_an_example_for_fine_tuning(db):
    schema = {"type": "object", "properties": {"tag": {"type": "string"}}}
    stored(db, log(*task(1), says(), tools=[{"name": "find", "input_schema": schema}]))

    assert lines(db, "fine-tuning")[0]["tools"] == [
        {"type": "function", "function": {"name": "find", "parameters": schema}}
    ]


def test_errors_says_which_outputs_failed(db, tmp_path):
    path = saved(tmp_path / "run.json", [calls("a", "b"), answer("a", "Error: lost"), answer("b", "exit 1")])
    db.import_file(path)
    db.import_file(path, id="mine", errors="exit [1-9]")

    assert {one.conversation_id: one.call.call_id for one in db.tool_calls(status="error")} == {"run": "a", "mine": "b"}
    with pytest.raises(InvalidArgument, match="regular expression"):
        db.import_file(path, errors="(")


def test_a_folder_is_imported_whole_but_for_its_bad_files(db, tmp_path):
    folder, progress, told = tmp_path / "logs", [], []
    for name in ("one/run.json", "two/run.json", "z.json"):
        saved(folder / name, [user(name), says()])
    (folder / "broken.jsonl").write_text('{"role": "user", "content": "Hi"}\n{"role"\n{"role": "user", "content": ""}')
    (folder / "empty.json").touch()
    result = db.import_file(folder, owner="ann", progress=lambda *both: progress.append(both), on_failure=told.append)

    assert {info.id for info in db.conversations(owner="ann")} == {"run", "two/run", "z"}
    assert (result.conversations, result.messages, told) == (3, 6, result.failures)
    assert ["broken.jsonl:2:" in one for one in told] == ["empty.json" in one for one in result.skipped] == [True]
    assert (
        progress == sorted(progress) and progress[-1] == (sum(one.stat().st_size for one in folder.rglob("*.*")),) * 2
    )

    saved(folder / "two/run.json", [user("two/run.json"), says(), user()])
    again = db.import_file(folder, owner="ann")
    assert (again.conversations, again.messages, again.unchanged) == (1, 1, 2)


def test_runs_that_share_a_file_name_and_a_beginning_stay_apart(db, tmp_path):
    runs = {"a": (2, 1), "b": (4, 1), "c": (2, 0), "copy": (2, 1)}
    for name, (length, reward) in runs.items():
        saved(tmp_path / "runs" / name / "run.json", [user(), says(), user(), says()][:length], reward=reward)

    assert [db.import_file(tmp_path / "runs").messages for _ in range(2)] == [8, 0]
    found = {info.id: (info.messages, info.metadata["reward"]) for info in db.conversations()}
    assert found == {"run": (2, 1), "b/run": (4, 1), "c/run": (2, 0)}


def test_runs_under_one_name_can_come_and_go_in_any_order(db, tmp_path):
    folder = tmp_path / "runs"
    for name in "bac":
        saved(folder / name / "run.json", [user(name)])
        result = db.import_file(folder)
        assert (result.messages, result.failures) == (1, [])
    saved(folder / "b/run.json", [user("Rewritten")])
    saved(folder / "c/run.json", [user("c"), says("Done")])

    [failure] = db.import_file(folder).failures

    assert failure.startswith(str(folder / "b")) and "another message at position 0" in failure
    found = {info.id: texts(db.conversation(info.id).entries()) for info in db.conversations()}
    assert found == {"run": ["b"], "a/run": ["a"], "c/run": ["c", "Done"]}


@pytest.mark.parametrize("first", ["folder", "file"])
def test_a_sub_agents_log_is_a_child_in_a_folder_and_is_never_stored_twice(db, tmp_path, first):
    line = {"type": "user", "uuid": "1", "parentUuid": None, "sessionId": "main"}
    line["message"] = {"role": "user", "content": "Hi"}
    (folder := tmp_path / "logs").mkdir()
    (folder / "main.jsonl").write_text(json.dumps(line))
    (file := folder / "agent-a1.jsonl").write_text(json.dumps(line | {"isSidechain": True, "agentId": "a1"}))
    paths = [folder, file] if first == "folder" else [file, folder]

    assert sum(db.import_file(path).messages for path in paths) == 2
    assert {info.id for info in db.conversations()} == ({"main"} if first == "folder" else {"main", "agent-a1"})
    assert len(db.conversation("main").children()) == (first == "folder")


def test_a_file_of_which_nothing_goes_in_raises_and_names_it(db, tmp_path):
    db.conversation("run", owner="ann").append(user())

    with pytest.raises(NotOwner, match=r"run\.json"):
        db.import_file(saved(tmp_path / "run.json", [user(), says()]), owner="bob")
    for arguments in ({"path": tmp_path / "missing"}, {"path": tmp_path, "id": "a"}, {"path": tmp_path, "format": "x"}):
        with pytest.raises(InvalidArgument):
            db.import_file(**arguments)


def test_the_command_reports_a_folder(tmp_path):
    cli, folder = Command(str(tmp_path / "store.db")), tmp_path / "logs"
    folder.mkdir()
    (folder / "\x1b[2J.json").touch()

    assert "file there holds a conversation" in cli.error("import", folder) and not (tmp_path / "store.db").exists()
    saved(folder / "run.json", [Message("user", [Text("Hi")])], title="First")
    assert "Skipped 1 file" in (shown := cli("import", folder)) and "\x1b" not in shown
    with Store(cli.target) as db:
        db.conversation("run").update(title="Mine")
    assert "Passed over 1 record" in cli("import", folder)


def test_an_error_in_colour_is_a_failure(db, tmp_path):
    call = {"id": "a", "type": "function", "function": {"name": "make", "arguments": "{}"}}
    output = {"role": "tool", "tool_call_id": "a", "content": "\x1b[1;31mError\x1b[0m: no rule"}
    (path := tmp_path / "run.json").write_text(json.dumps([{"role": "assistant", "tool_calls": [call]}, output]))

    db.import_file(path)

    assert [one.status for one in db.tool_calls()] == ["error"]


def test_a_folder_that_cannot_be_listed_is_a_failure(db, tmp_path, monkeypatch):
    for name in ("open/a.json", "locked/b.json"):
        saved(tmp_path / "runs" / name, [user()])
    locked, scandir = tmp_path / "runs/locked", os.scandir

    def listing(path):  # File modes do not bind root, and Windows has none.
        if path == str(locked):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", listing)
    result = db.import_file(tmp_path / "runs")

    assert result.conversations == 1
    assert [one.startswith(f"{locked}: it cannot be read") for one in result.failures] == [True]


def test_each_regenerated_answer_costs_the_same_however_deep_it_is(db, files, monkeypatch):
    mapping, last = {}, None
    for turn in range(60):
        mapping[f"u{turn}"] = chatgpt_node(last, "user", "Where?", turn)
        mapping |= {f"{id}{turn}": chatgpt_node(f"u{turn}", "assistant", id, turn) for id in "xa"}
        last = f"a{turn}"
    placed, place = [], Placer.place
    monkeypatch.setattr(Placer, "place", lambda *arguments: placed.append(1) or place(*arguments))

    result = db.import_file(files.save({"id": "c", "mapping": mapping, "current_node": last}))

    assert result.messages == 180 <= len(placed) <= 4 * 180
