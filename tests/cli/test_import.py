import asyncio
import json

import pytest

from harness.shared import APIS, lines, shared_path
from store import EVERYONE, Message, Store, Text, ToolCall, formats
from tests.rules import violations
from tests.samples import every_kind_of_part, task

MESSAGES = formats.write("openai-chat", task(2))["messages"] + [{"role": "user", "content": "Väskan? 🧳\u2028"}]


def as_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


LAYOUTS = {
    "request": json.dumps({"model": "m", "messages": MESSAGES}, indent=2, ensure_ascii=False),
    "list": json.dumps(MESSAGES, ensure_ascii=False),
    "indented list": json.dumps(MESSAGES, indent=1),
    "a message a line": as_lines(MESSAGES),
    "a conversation a line": as_lines([{"id": "run", "messages": MESSAGES}]),
}
SAVINGS = {
    "clean": lambda text: text.encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16 and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "blank lines": lambda text: ("\n \n" + text.replace("\n", "\n\n")).encode(),
}


def stored(cli, id, format="openai-chat"):
    with Store(cli.target, owner=EVERYONE) as db:
        return formats.write(format, db.conversation(id).messages())


@pytest.fixture
def saved(tmp_path):
    def save(content, name="run.jsonl"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_file_gives_the_same_however_it_was_saved(on_sqlite, saved, layout, saving):
    on_sqlite("import", saved(SAVINGS[saving](LAYOUTS[layout])))

    assert stored(on_sqlite, "run") == {"messages": MESSAGES}


def test_runs_are_imported_once(cli, saved, traffic):
    runs = traffic.runs()
    path = saved(as_lines(runs))

    assert cli.json("import", path)["messages"] == sum(len(run["messages"]) for run in runs)
    assert cli.json("import", path) == {"conversations": 0, "messages": 0, "unchanged": len(runs), "failed": 0}
    assert stored(cli, runs[7]["id"]) == {"messages": runs[7]["messages"]}


@pytest.mark.parametrize("provider", APIS)
def test_the_format_of_each_request_is_recognised(on_sqlite, saved, traffic, provider):
    cases = traffic.cases(provider)
    on_sqlite("import", saved(as_lines({"id": case["id"], **case["request"]} for case in cases)))

    with Store(on_sqlite.target, owner=EVERYONE) as db:
        for case in cases:
            messages = db.conversation(case["id"]).messages()

            assert formats.write(messages[0].origin, messages) == case["request"], case["id"]
            assert messages[0].origin == provider or all(message.text() is not None for message in messages)


def test_a_fine_tuning_file_numbers_its_lines(on_sqlite, saved):
    example = {"messages": [*MESSAGES, {"role": "assistant", "content": "Here.", "weight": 0}], "tools": []}
    on_sqlite("import", saved(as_lines([example] * 2), "train.jsonl"), "--owner", "ann")

    assert [info["id"] for info in on_sqlite.json("list", "--owner", "ann")] == ["train-2", "train"]
    assert stored(on_sqlite, "train")["messages"] == example["messages"]


def test_a_grown_file_adds_its_new_messages_and_a_changed_one_is_refused(on_sqlite, saved):
    on_sqlite("import", saved(as_lines(MESSAGES[:2])), "--id", "mine")

    assert on_sqlite.json("import", saved(as_lines(MESSAGES)), "--id", "mine")["messages"] == len(MESSAGES) - 2
    said = on_sqlite.error("import", saved(as_lines(MESSAGES[::-1])), "--id", "mine")
    assert "position 0. Import this one under another --id." in said
    assert stored(on_sqlite, "mine") == {"messages": MESSAGES}


@pytest.mark.parametrize("broken", [b'{"role": "user", "cont', b'{"role": "user", "content": 7}', b'"caf\xe9"'])
def test_a_broken_line_is_named_and_its_conversation_stays_out(on_sqlite, saved, tmp_path, broken):
    path = saved(as_lines(MESSAGES[:2]).encode() + broken + b"\n" + as_lines(MESSAGES[2:]).encode())

    assert f"{path}:3:" in on_sqlite.error("import", path)
    assert not (tmp_path / "store.db").exists()


def test_a_broken_conversation_does_not_keep_the_others_out(on_sqlite, saved):
    good = [as_lines([{"id": id, "messages": MESSAGES}]) for id in "ab"]

    assert "run.jsonl:2:" in on_sqlite.error("import", saved(good[0] + good[1][:40] + "\n" + good[1]))
    assert [info["id"] for info in on_sqlite.json("list")] == ["b", "a"]


@pytest.mark.parametrize(
    "data", [{"rows": 1}, [MESSAGES[1], {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a"}]}]]
)
def test_where_the_format_is_in_doubt_the_error_names_the_flag(on_sqlite, saved, data):
    said = on_sqlite.error("import", saved(json.dumps(data)))

    assert "--format" in said and "format=" not in said


def test_an_owners_export_is_imported_whole(db, cli, saved, tmp_path):
    chat = db.conversation("c", owner="ann")
    chat.append(every_kind_of_part())
    chat.update(title="Lost bag", metadata={"desk": 3})
    summary = chat.summarize("Lost.", through=1)
    db.conversation("other", owner="bob").append(task(1))
    path = saved(cli("export", "--owner", "ann", "--format", "anda"))
    db.erase(owner="ann")
    cli("import", path)

    assert (chat.messages(), chat.summary()) == (every_kind_of_part(), summary)
    assert (chat.info().title, chat.info().metadata) == ("Lost bag", {"desk": 3})


def test_claude_codes_logs_keep_every_call_and_join_each_reply(on_sqlite):
    paths = sorted(shared_path("corpus/runs/claude-code").glob("*.jsonl"))
    assert paths
    on_sqlite("import", *paths)
    with Store(on_sqlite.target, owner=EVERYONE) as db:
        for path in paths:
            said = [line["message"] for line in lines(path) if line.get("type") == "assistant"]
            chat = db.conversation(path.stem)
            ids = {block["id"] for one in said for block in one["content"] if block["type"] == "tool_use"}

            assert {one.call.call_id for one in chat.tool_calls()} == ids
            assert sum(one.role == "assistant" for one in chat.messages()) == len({one["id"] for one in said})
            assert violations("anthropic", chat.window(20_000, format="anthropic").request) == []


def test_a_claude_code_log_follows_the_parent_links():
    def line(uuid, parent, role, content):
        message = {"role": role, "content": content, "id": uuid}
        return {"type": role, "uuid": uuid, "parentUuid": parent, "message": message}

    log = [line("1", None, "user", "Hi"), line("2", "1", "assistant", "Abandoned"), {"type": "summary"}]
    log.append(line("3", "1", "assistant", [{"type": "tool_use", "id": "a", "name": "find", "input": {}}]))

    assert [message.content[0] for message in formats.read("claude-code", log)][1:] == [ToolCall("find", {}, "a")]


def test_an_openai_agents_session_file_is_imported(on_sqlite, tmp_path):
    from agents import SQLiteSession

    items = formats.write("openai-responses", task(2))["input"]
    for id in ("one", "two"):
        session = SQLiteSession(id, tmp_path / "sessions.db")
        asyncio.run(session.add_items(items))
        session.close()
    on_sqlite("import", tmp_path / "sessions.db")

    assert (
        stored(on_sqlite, "one", "openai-responses") == stored(on_sqlite, "two", "openai-responses") == {"input": items}
    )


def test_the_frameworks_dumps_are_recognised(on_sqlite, saved):
    from langchain_core.load import dumps
    from langchain_core.messages import messages_from_dict, messages_to_dict
    from pydantic_ai.messages import ModelMessagesTypeAdapter

    from tests.integrations import test_langchain, test_pydantic_ai

    dumped = ModelMessagesTypeAdapter.dump_json(test_pydantic_ai.MESSAGES)
    as_dicts = json.dumps(messages_to_dict(test_langchain.MESSAGES))
    on_sqlite(
        "import", saved(dumped, "p.json"), saved(as_dicts, "a.json"), saved(dumps(test_langchain.MESSAGES), "b.json")
    )

    assert stored(on_sqlite, "p", "pydantic-ai")["messages"] == json.loads(dumped)
    for id in "ab":
        assert messages_from_dict(stored(on_sqlite, id, "langchain")["messages"]) == test_langchain.MESSAGES


@pytest.mark.parametrize(
    "data",
    [
        {"name": "app", "type": "module"},
        {"type": "response_item", "payload": {}},
        {"instruction": "Add.", "input": "1 1", "output": "2"},
        {"messages": [{"role": "user", "content": [{"words": "Hi"}]}]},
        {"messages": MESSAGES, "response": "Here."},
    ],
)
def test_a_file_of_another_kind_is_refused_and_not_read_in_part(on_sqlite, saved, tmp_path, data):
    assert "run.jsonl" in on_sqlite.error("import", saved(json.dumps(data)))
    assert not (tmp_path / "store.db").exists()


def test_a_file_that_grows_from_one_conversation_to_two_repeats_none(on_sqlite, saved):
    for count in (1, 2):
        on_sqlite("import", saved(as_lines([{"messages": MESSAGES}] * count)))

    assert len(on_sqlite.json("list")) == 2


def test_a_claude_code_log_can_be_imported_after_every_line(on_sqlite, saved):
    log = lines("corpus/runs/claude-code/agent-f36dc5e5.jsonl")
    for count in range(1, len(log) + 1):
        on_sqlite("import", saved(as_lines(log[:count])))

    assert stored(on_sqlite, "run", "anda") == formats.write("anda", formats.read("claude-code", log))


def test_the_export_of_a_summarised_and_pruned_conversation_gives_the_same_window(db, cli, saved):
    chat = db.conversation("c", owner="ann")
    chat.append(task(1) + task(1))
    chat.summarize("Lost.", through=2)
    chat.prune(1000)
    before, path = chat.window(None).messages, saved(cli("export", "--owner", "ann", "--format", "anda"))
    chat.delete()
    cli("import", path)

    assert chat.window(None).messages == before


def test_a_line_whose_owner_is_null_is_not_added_to_someones_conversation(db, cli, saved):
    db.conversation("c", owner="ann").append(MESSAGES[:1], format="openai-chat")
    path = saved(as_lines([{"id": id, "owner": None, "messages": MESSAGES} for id in ("c", "new")]))

    assert "owner is null" in cli.error("import", path)
    assert {info.id: (info.owner, info.messages) for info in db.conversations()} == {
        "c": ("ann", 1),
        "new": (None, len(MESSAGES)),
    }


@pytest.mark.parametrize("change", ["differs", "grew"])
def test_comparing_an_import_with_what_is_stored_takes_work_in_proportion(on_sqlite, saved, monkeypatch, change):
    messages = [Message("assistant", "Half"), *(Message("user", str(number)) for number in range(300))]
    on_sqlite("import", saved(json.dumps(formats.write("anda", messages))), "--format", "anda")
    messages[0] = Message("assistant", [Text("Half" if change == "grew" else "Other"), Text("and the rest")])
    compared = []
    monkeypatch.setattr(Message, "__eq__", lambda one, other: compared.append(1) or repr(one) == repr(other))

    result = on_sqlite.run("import", saved(json.dumps(formats.write("anda", messages))), "--format", "anda")

    assert result.exit_code == (change == "differs")
    assert 0 < len(compared) < 5 * len(messages)


def test_an_import_says_in_which_files_most_calls_are_unanswered(on_sqlite, tmp_path):
    (folder := tmp_path / "logs").mkdir()
    calls = [{"id": id, "type": "function", "function": {"name": "find", "arguments": "{}"}} for id in "abc"]
    for answered in ("a", "ab"):
        outputs = [{"role": "tool", "tool_call_id": id, "content": "Oslo"} for id in answered]
        (folder / f"{answered}.json").write_text(json.dumps([{"role": "assistant", "tool_calls": calls}, *outputs]))

    assert "Calls are left unanswered in 1 file" in on_sqlite("import", folder)
    assert on_sqlite.json("import", folder)["warnings"] == [
        f"{folder / 'a.json'}: most of its tool calls have no output (2 of 3)."
    ]
