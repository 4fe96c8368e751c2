import json
import sqlite3
from contextlib import closing

import pytest

from store import InlineData, Usage
from tests.transfer.samples import NOON, SAMPLES, branches, outputs, text, told
from tests.transfer.samples import opencode_message as message
from tests.transfer.samples import opencode_tool as tool

MESSAGES = SAMPLES["opencode"]["messages"]
TOLD = ["Väskan?", "[call of find: {}]", "Oslo", "In Oslo."]
FOUND = {"status": "completed", "input": {}, "content": [text("Oslo")]}
VERSION_2 = [
    {"id": "msg_1", "type": "user", "text": "Väskan?"},
    {"id": "msg_2", "type": "assistant", "content": [{"type": "tool", "id": "a", "name": "find", "state": FOUND}]},
    {"id": "msg_m", "type": "model-switched"},
    {"id": "msg_3", "type": "assistant", "content": [text("In Oslo.")], "tokens": {"output": 5, "reasoning": 2}},
]


def export(*messages, **info):
    return {"info": {"id": "ses_1", **info}, "messages": list(messages)}


def test_an_export_of_version_2_and_the_servers_list_are_read(files):
    found = files.one(export(*VERSION_2))

    assert (told(found), found.messages()[-1].usage) == (TOLD, Usage(0, 7))
    assert told(files.one(MESSAGES, "messages.json")) == TOLD


@pytest.mark.parametrize(("total", "output"), [(137, 27), (130, 20), (None, 20)])
def test_usage_counts_the_cache_and_the_reasoning_once(files, total, output):
    tokens = {"total": total, "input": 10, "output": 20, "reasoning": 7, "cache": {"read": 60, "write": 40}}

    found = files.one(export(message("msg_1", "assistant", "Hi", tokens=tokens)))

    assert found.messages()[0].usage == Usage(110, output, 60, 40)


def test_a_calls_state_gives_its_output(files):
    picture = {"type": "file", "mime": "image/png", "url": "data:image/png;base64,AAAA"}
    tools = [
        tool("a", "error", error="No such tag"),
        tool("b", output="1 failed", metadata={"exit": 1}),
        tool("c", output="Errors: none", attachments=[picture]),
        tool("d", "running"),
        tool("e", "pending"),
    ]

    found = files.one(export(MESSAGES[0], message("msg_2", "assistant", *tools, error={"name": "MessageAbortedError"})))

    assert [(one.call_id, one.is_error) for one in outputs(found)] == [("a", True), ("b", True), ("c", False)]
    assert (outputs(found)[0].output, outputs(found)[2].output[1]) == ("No such tag", InlineData("image/png", bytes(3)))
    assert (found.count_calls(), found.messages()[1].stop_reason) == ((4, 1), "interrupted")


def test_a_message_of_several_requests_is_split(files):
    start, ends = {"type": "step-start"}, [{"type": "step-finish", "tokens": {"input": count}} for count in (3, 4)]
    turn = message("msg_2", "assistant", start, tool("a", output="Oslo"), ends[0], start, "In Oslo.", ends[1])

    found = files.one(export(MESSAGES[0], turn))

    assert (told(found), [one.usage for one in found.messages()[1::2]]) == (TOLD, [Usage(3), Usage(4)])


def test_what_was_undone_is_a_branch(files):
    found = files.one(export(*MESSAGES, message("msg_4", "user", "Undone"), revert={"messageID": "msg_4"}))

    assert (told(found), branches(found)) == (TOLD, [[*TOLD, "Undone"]])


def test_a_running_session_is_completed_by_the_next_import(files, db):
    later = tool("b", output="B", time={"end": NOON + 2000})
    for first in (tool("a", "running"), tool("a", output="A", time={"end": NOON + 3000})):
        result = db.import_file(files.save(export(MESSAGES[0], message("msg_2", "assistant", first, later))))

    assert [one.output.output for one in db.conversation("ses_1").tool_calls()] == ["A", "B"]
    assert (result.messages, result.passed_over) == (1, {})


def test_the_storage_folder_is_one_conversation_for_each_session(files, db):
    files.save({"id": "ses_1", "projectID": "p", "time": {}}, "storage/session/p/ses_1.json")
    for native in MESSAGES:
        id = native["info"]["id"]
        files.save(native["info"], f"storage/message/ses_1/{id}.json")
        for number, part in enumerate(native["parts"]):
            files.save(part | {"sessionID": "ses_1", "messageID": id}, f"storage/part/{id}/prt_{number}.json")

    result = db.import_file(files.folder / "storage")

    assert (result.conversations, result.messages, result.failures) == (1, 4, [])


def test_a_database_gives_sessions_of_both_versions_with_their_sub_agents(db, tmp_path):
    delegating = message("msg_4", "assistant", tool("task", output="Done", metadata={"sessionId": "ses_2"}))
    with closing(sqlite3.connect(path := tmp_path / "opencode.db")) as connection, connection:
        connection.executescript("""
            CREATE TABLE session (id, parent_id, title, time_created);
            CREATE TABLE message (id, session_id, time_created, data);
            CREATE TABLE part (id, message_id, session_id, data);
            CREATE TABLE session_message (id, session_id, type, seq, time_created, data);
            INSERT INTO session VALUES ('ses_2', 'ses_1', 'Search', 1), ('ses_1', NULL, 'Lost bag', 2);
            INSERT INTO session VALUES ('bad', NULL, '', 3);
            INSERT INTO message VALUES ('msg_0', 'bad', 1, '{');
        """)
        for native in (*MESSAGES, delegating):
            id = native["info"]["id"]
            connection.execute("INSERT INTO message VALUES (?, 'ses_1', 1, ?)", (id, json.dumps(native["info"])))
            parts = [(number, id, json.dumps(part)) for number, part in enumerate(native["parts"])]
            connection.executemany("INSERT INTO part VALUES (?, ?, 'ses_1', ?)", parts)
        rows = [(native["id"], native["type"], seq, json.dumps(native)) for seq, native in enumerate(VERSION_2)]
        connection.executemany("INSERT INTO session_message VALUES (?, 'ses_2', ?, ?, 1, ?)", rows)

    result = db.import_file(path)

    chat = db.conversation("ses_1")
    [child] = chat.children()
    assert (result.messages, chat.info().title, child.parent_call) == (10, "Lost bag", chat.tool_calls("task")[0].ref)
    assert db.conversation(child.id).messages()[-1].text() == "In Oslo."
    assert ["session 'bad'" in failure for failure in result.failures] == [True]
    assert db.import_file(path).unchanged == 2
