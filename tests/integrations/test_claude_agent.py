"""The Claude Agent SDK's session store, with written entries. Nothing here starts the SDK's CLI."""

import asyncio
import json
import re
import runpy
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from harness.shared import ROOT, lines, shared_path
from store import AsyncStore, Conversation, DatabaseError, InvalidArgument, Message, NotOwner, formats
from tests.samples import prose

pytestmark = pytest.mark.slow
on_sqlite = pytest.mark.parametrize("backend", ["sqlite"], indirect=True)

SESSION = str(uuid.UUID(int=4711))
KEY = {"project_key": "proj", "session_id": SESSION}
OUTPUT = "Belt 4: " + prose(60)
run = asyncio.run


@pytest.fixture
def sdk():
    import claude_agent_sdk  # It takes seconds to import, so only a test that runs pays for it.

    return claude_agent_sdk


@pytest.fixture
def new_store(db):
    from store.integrations.claude_agent import StoreSessionStore

    return lambda **owner: StoreSessionStore(db, **owner)


@pytest.fixture
def chat(db):
    return db.conversation(f"proj/{SESSION}")


def said(id, block, tokens, stop=None):
    usage = {"input_tokens": 10, "cache_read_input_tokens": 90, "output_tokens": tokens}
    message = {"id": id, "role": "assistant", "model": "claude-sonnet-4-5", "content": [block], "usage": usage}
    return {"type": "assistant", "message": {**message, "stop_reason": stop}}


def result(id, content, **more):
    block = {"type": "tool_result", "tool_use_id": id, "content": content, **more}
    return {"type": "user", "message": {"role": "user", "content": [block]}, "toolUseResult": {"stdout": content}}


def session():
    """A reply's lines have a result between them, and only its last line has the final count."""
    entries = [
        {"type": "user", "message": {"role": "user", "content": "Where is bag 5550001234?"}},
        said("m1", {"type": "thinking", "thinking": "Scan it.", "signature": "c2ln"}, 1),
        said("m1", {"type": "tool_use", "id": "t1", "name": "Bash", "input": {"command": "scan"}}, 1),
        result("t1", OUTPUT),
        said("m1", {"type": "tool_use", "id": "t2", "name": "Task", "input": {}}, 40, "tool_use"),
        result("t2", "Nobody there.", is_error=True),
        {"type": "attachment", "attachment": {"type": "queued_command", "prompt": "Hurry."}},
        said("m2", {"type": "text", "text": "In Lisbon."}, 5, "end_turn"),
    ]
    ids = [None, *(str(uuid.UUID(int=(number + 1) * 0xABCDEF)) for number in range(len(entries)))]
    chained = [{**one, "uuid": ids[at + 1], "parentUuid": ids[at]} for at, one in enumerate(entries)]
    return [{"type": "queue-operation"}, *chained, {"type": "custom-title", "customTitle": "Lost bag"}]


async def mirror(store, entries, size, key=KEY):
    for start in range(0, len(entries), size):
        await store.append(key, entries[start : start + size])
    return await store.load(key)


def plain(messages):
    return [replace(message, id=None, metadata=None, extra=None) for message in messages]


def spent(db):
    return [(one.requests, one.unmetered, one.input_tokens, one.output_tokens) for one in db.usage()]


def test_the_sdks_conformance_suite_passes_with_every_optional_method(sdk, db, new_store):
    from claude_agent_sdk.testing import run_session_store_conformance

    def empty_store():
        db.erase(owner="ann")
        return new_store(owner="ann")

    run(run_session_store_conformance(empty_store))

    optional = "list_sessions", "list_session_summaries", "delete", "list_subkeys"
    assert all(getattr(type(new_store()), name) is not getattr(sdk.SessionStore, name) for name in optional)


@pytest.mark.parametrize("size", [1, 3, 100])
def test_however_entries_are_batched_they_come_back_equal_with_calls_indexed_and_usage_counted_once(
    db, chat, new_store, size
):
    assert run(mirror(new_store(), session(), size)) == session()

    assert plain(chat.messages()) == plain(formats.read("claude-code", session()))
    assert [(one.call.name, one.status) for one in chat.tool_calls()] == [("Bash", "ok"), ("Task", "error")]
    assert spent(db) == [(2, 0, 200, 45)] and db.check() == []
    assert not re.search("Belt 4|Lisbon|Hurry|Scan it", str(chat.state.list("claude_agent/batches")))


@pytest.mark.parametrize(("backend", "size"), [("sqlite", 2), ("postgresql", 50)], indirect=["backend"])
def test_recorded_sessions_come_back_equal(db, new_store, size):
    for path in sorted(shared_path("corpus/runs/claude-code").glob("*.jsonl")):
        entries, key = lines(f"corpus/runs/claude-code/{path.name}"), {**KEY, "session_id": path.stem}
        replies = {one["message"]["id"]: one["message"] for one in entries if one["type"] == "assistant"}

        assert run(mirror(new_store(), entries, size, key)) == entries

        chat = db.conversation(new_store().conversation_id(key))
        [bill] = db.usage(conversation=chat.id)
        assert bill.requests == len(replies)
        assert bill.output_tokens == sum(reply["usage"]["output_tokens"] for reply in replies.values())
        kept = [line for _, batch in chat.state.list("claude_agent/batches") for line in batch["lines"]]
        assert not [line for line in kept if line["entry"].get("message", {}).get("content")]


def test_odd_entries_come_back_equal_and_bad_ones_store_nothing(db, new_store):
    odd = [
        {"type": "user", "message": "not an object"},
        {"type": "user", "message": {"content": 7}},
        {"type": "user", "message": {"content": []}},
        {"type": "user", "uuid": "\0" + "x" * 300, "message": {"content": "NUL \0 and half \ud83d"}},
        {"type": "assistant", "message": {"id": 3, "content": "Plain.", "usage": {"output_tokens": -1}}},
        {"type": "assistant", "message": {"content": [{"type": "text", "text": "A", "parsed_output": {}}, 5]}},
        {"type": "assistant", "message": {"content": [{"type": "new_kind", "n": 10**30}]}},
        {"no": "type"},
    ]
    long = {"project_key": "p/" * 200, "session_id": "s\0", "subpath": "agents/" * 80}

    for bad in ([odd[0], "text"], [odd[0], {"type": "x", "value": object()}]):
        with pytest.raises(InvalidArgument):
            run(new_store().append(KEY, bad))
    assert db.conversations() == []
    assert run(mirror(new_store(), odd, 3, long)) == odd
    assert run(new_store().list_subkeys(long)) == [long["subpath"]]


@pytest.mark.parametrize("failing", ["append", "replace", "spend"])
@on_sqlite
def test_a_batch_that_failed_half_way_and_is_sent_again_is_stored_once(db, chat, new_store, monkeypatch, failing):
    def fail(*arguments, **options):
        raise DatabaseError("The server has gone.")

    entries = session()[:-1]
    run(mirror(new_store(), entries[:3], 3))
    with monkeypatch.context() as patch, pytest.raises(DatabaseError):
        patch.setattr(Conversation, failing, fail)
        run(new_store().append(KEY, entries[3:]))
    assert run(new_store().load(KEY)) == entries

    assert run(mirror(new_store(), entries[1:], 100)) == entries
    assert plain(chat.messages()) == plain(formats.read("claude-code", entries))
    assert spent(db) == [(2, 0, 200, 45)]


def test_racing_writers_lose_and_repeat_nothing_and_the_summary_is_that_of_the_log(sdk, db, new_store):
    entries = session()[1:-1]
    tags = [{"type": "tag", "tag": str(number)} for number in range(8)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda some: run(mirror(new_store(), some, 1)), [entries, entries, tags]))
    log = run(new_store().load(KEY))

    assert [one for one in log if "uuid" in one] == entries and [one for one in log if "uuid" not in one] == tags
    assert (
        run(new_store().list_session_summaries("proj"))[0]["data"] == sdk.fold_session_summary(None, KEY, log)["data"]
    )
    assert spent(db) == [(2, 0, 200, 45)]


@on_sqlite
def test_appends_that_overlap_keep_the_order_of_their_calls(new_store):
    store, entries = new_store(), [{"type": "x", "n": number} for number in range(10)]

    async def main():
        await asyncio.gather(*(store.append(KEY, [entry]) for entry in entries))
        return await store.load(KEY)

    assert run(main()) == entries


@pytest.mark.parametrize("order", [1, -1])
def test_a_sub_agent_is_a_child_that_is_linked_to_its_call(db, chat, new_store, order):
    helper = [{"type": "agent_metadata", "toolUseId": "t2"}, said("m3", {"type": "text", "text": "None."}, 7)]
    for key, entries in [(KEY, session()), ({**KEY, "subpath": "subagents/agent-a"}, helper)][::order]:
        assert run(mirror(new_store(owner="ann"), entries, 100, key)) == entries
    assert run(new_store().load({**KEY, "subpath": "subagents/agent-b"})) is None

    [child] = chat.children()
    assert (child.child_name, child.parent_call, child.owner) == ("subagents/agent-a", chat.tool_call("t2").ref, "ann")
    assert spent(db) == [(3, 0, 300, 52)]


@on_sqlite
def test_the_sdks_helpers_read_rename_and_fork_a_session_and_a_fork_costs_nothing(sdk, db, new_store):
    store, key = new_store(), {**KEY, "project_key": sdk.project_key_for_directory()}

    async def main():
        await mirror(store, session(), 4, key)
        await sdk.rename_session_via_store(store, SESSION, "Found")
        fork = await sdk.fork_session_via_store(store, SESSION, title="Again")
        both = [await sdk.get_session_messages_from_store(store, id) for id in (SESSION, fork.session_id)]
        return await sdk.list_sessions_from_store(store), [[one.message for one in some] for some in both]

    listed, (source, forked) = run(main())

    assert {(one.summary, one.first_prompt) for one in listed} == {
        (title, "Where is bag 5550001234?") for title in ("Found", "Again")
    }
    assert source == forked != [] and spent(db)[0][2:] == (200, 45)


def test_redacting_and_pruning_reach_what_is_loaded(chat, new_store):
    run(mirror(new_store(), session(), 2))
    chat.redact(re.compile(r"5550\d{6}|Belt 4"))
    log = run(new_store().load(KEY))

    assert len(log) == len(session()) and log[4]["toolUseResult"]["stdout"].startswith("[redacted]")
    assert not re.search("5550001234|Belt 4|thinking", str([log, run(new_store().list_session_summaries("proj"))]))
    assert all(one["message"]["content"] for one in log if "message" in one)

    chat.truncate(1)
    assert [one["type"] for one in run(new_store().load(KEY))] == ["queue-operation", "user", "custom-title"]


def test_owners_are_kept_apart(db, new_store):
    run(mirror(new_store(owner="ann"), session(), 100))
    bobs = type(new_store())(AsyncStore(db), owner="bob")

    async def refused(work):
        with pytest.raises(NotOwner):
            await work

    sub = {**KEY, "subpath": "a"}
    for work in (bobs.load(KEY), bobs.delete(KEY), bobs.list_subkeys(KEY), bobs.load(sub), bobs.append(sub, [{}])):
        run(refused(work))
    assert run(bobs.list_sessions("proj")) == run(bobs.list_session_summaries("proj")) == []
    assert run(new_store(owner="ann").load(KEY)) == session()
    with pytest.raises(InvalidArgument, match="owner is None"):
        new_store(owner=None)


def test_the_example_imports_a_folders_sessions(sdk, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(tmp_path / "config"))
    folder = tmp_path / "config/projects" / sdk.project_key_for_directory()
    folder.mkdir(parents=True)
    (folder / f"{SESSION}.jsonl").write_text(
        "".join(json.dumps(one, separators=(",", ":")) + "\n" for one in session())
    )

    runpy.run_path(str(ROOT / "examples/claude_agent.py"), run_name="__main__")

    assert capsys.readouterr().out == "Lost bag: 2 calls, 45 output tokens\n"


@on_sqlite
def test_a_session_stays_in_its_list_when_the_host_replaces_its_metadata_and_a_prune_takes_its_text(
    db, chat, new_store
):
    run(mirror(new_store(), session(), 100))
    run(mirror(new_store(), session()[:2], 100, {**KEY, "subpath": "a"}))
    db.conversation("proj/no-session").append(Message("user", "Hello."))
    for conversation in (chat, chat.child("a")):
        conversation.update(metadata={"team": "bags"})

    [listed] = run(new_store().list_session_summaries("proj"))
    assert (listed["session_id"], listed["data"]["first_prompt"]) == (SESSION, "Where is bag 5550001234?")
    assert run(new_store().list_subkeys(KEY)) == ["a"]

    chat.truncate(0)
    kept = str([chat.state.list(namespace) for namespace in chat.state.namespaces()])
    assert not re.search("5550001234|Nobody there", kept + str(run(new_store().list_session_summaries("proj"))))
