"""A file is stored once for an owner, and goes with its last holder."""

import gc
import json
import random
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sqlalchemy import event

from harness.screenshots import forked_run, screenshot
from store import (
    Action,
    DatabaseError,
    InlineData,
    InvalidArgument,
    Message,
    Policy,
    Resource,
    Store,
    Text,
    ToolOutput,
    fit,
)
from store.database.session import Mode
from store.log.conversion import convert_all
from tests.samples import calls, png, says, user
from tests.transfer.test_archive import rewritten

A, B, C = (screenshot(seed, 3_000) for seed in range(3))
GUIDE = random.Random(1).randbytes(20_000).hex()


def shows(*files):
    return Message("user", [Text("Look."), *files])


def looked(id, *files):
    return [calls(id), Message("tool", [ToolOutput("find", [Text("The page."), *files], call_id=id)])]


@pytest.fixture
def stored(db, sql):
    """The bytes in the table of files, once the store has been found sound."""

    def read():
        assert db.check() == []
        return sorted(bytes(data) for (data,) in sql("SELECT data FROM store_files"))

    return read


def data_of(*files):
    return sorted(file.data for file in files)


def test_messages_branches_and_forks_share_a_file_and_owners_do_not(db, stored):
    history = [shows(A, B), *looked("c1", B, A, A), shows(A)]
    chat = db.conversation("c", owner="ann")
    chat.append(history)
    chat.append(shows(A), at=3, keep=True)
    copy = chat.fork("copy")
    db.conversation("other", owner="ann").append(shows(B))
    assert stored() == data_of(A, B)

    for id, owner in (("bob's", {"owner": "bob"}), ("first", {}), ("second", {})):
        db.conversation(id, **owner).append(shows(A))

    assert stored() == data_of(A, A, A, B)
    assert chat.messages() == copy.messages() == history
    assert chat.tool_call("c1").output == history[2].content[0]


REMOVALS = {
    "replace": lambda db, chat: chat.replace(2, user()),
    "truncate": lambda db, chat: chat.truncate(0),
    "append at": lambda db, chat: chat.append(user(), at=0),
    "pop": lambda db, chat: [chat.pop() for _ in range(4)],
    "prune": lambda db, chat: chat.prune(40),
    "redact": lambda db, chat: chat.redact("sk-12345"),
    "delete": lambda db, chat: chat.delete(),
}


@pytest.mark.parametrize("remove", REMOVALS.values(), ids=REMOVALS)
def test_a_file_goes_with_its_last_holder_and_no_sooner(db, stored, remove):
    file = InlineData("image/png", A.data + b"sk-12345")
    chats = [db.conversation(id, owner="ann") for id in "ab"]
    for chat in chats:
        chat.append([user(), says(), shows(file), says(), user(), says()])

    remove(db, chats[0])
    assert stored() == [file.data] and chats[1].messages()[2] == shows(file)

    remove(db, chats[1])
    assert stored() == []


def test_a_branch_and_a_fork_keep_a_file_alive(db, stored):
    chat = db.conversation("c")
    chat.append([user(), shows(A), shows(B)])
    before = chat.fork("before", stop=2)
    chat.append(user(), at=1, keep=True)
    assert stored() == data_of(A, B)

    chat.switch(chat.branches(1)[0].id)
    assert chat.messages()[1:] == [shows(A), shows(B)]
    chat.truncate(0)
    assert stored() == [A.data] and before.messages()[1] == shows(A)


def test_erasure_and_expiry_take_only_their_own(db, stored, sql):
    for owner in ("ann", "bob"):
        chat = db.conversation(owner, owner=owner)
        chat.append(shows(A))
        chat.child("helper").append(shows(B))
    sql("INSERT INTO store_files SELECT 'orphan', owner, facts, data FROM store_files WHERE owner = 'ann' LIMIT 1")

    db.erase(owner="ann")
    assert stored() == data_of(A, B) and sql("SELECT DISTINCT owner FROM store_files") == [("bob",)]
    db.expire(before=datetime.now(UTC) + timedelta(days=1))
    assert stored() == []


def test_redacting_a_text_file_leaves_no_byte_of_it(tmp_path):
    with Store(tmp_path / "s.db") as db:
        chat = db.conversation("c")
        chat.append(shows(InlineData("text/csv", b"key,sk-12345")))
        chat.state.put("graph", "step", {"guide": GUIDE + " sk-12345", "other": GUIDE[::-1]})

        assert chat.redact("sk-12345", replacement="x") == 2
        assert chat.messages() == [shows(InlineData("text/csv", b"key,x"))] and db.check() == []
        assert chat.state.get("graph", "step") == {"guide": GUIDE + " x", "other": GUIDE[::-1]}
        assert not any(b"sk-12345" in path.read_bytes() for path in tmp_path.iterdir())


def test_the_digest_of_an_append_key_is_the_second_releases(db, sql):
    held = [InlineData("image/png", b"one"), Action("sign", {}, signature=b"two"), InlineData("text/csv", b"three")]
    message = Message("tool", [InlineData("image/png", b"zero"), ToolOutput("find", held, call_id="c")])
    db.conversation("c").append(message, key="k")

    assert sql("SELECT digest FROM store_appends") == [
        ("1ae03f981b90c2822ded1324478c5aaa93ad3841a808228c67787d2b9af375be",)
    ]
    assert db.conversation("c").messages() == [message]


def test_an_append_that_fails_or_is_replayed_stores_no_file(db, stored):
    chat = db.conversation("c")
    chat.append(shows(A), key="k")
    chat.truncate(0)

    assert chat.append(shows(A), key="k").replayed
    with pytest.raises(InvalidArgument):
        chat.append(shows(B), at=9, state={"graph": {"step": GUIDE}})
    assert stored() == []


@pytest.mark.parametrize("format", ["anthropic", "openai-responses", "gemini", "bedrock", "anda"])
def test_a_window_reads_only_the_files_that_it_sends(engine, format):
    files = [screenshot(seed, 3_000) for seed in range(30)]
    history = [user(), *(message for n, file in enumerate(files) for message in looked(f"c{n}", file))]
    policy, read = Policy(100_000, format, keep_outputs=2, slack=0), []
    with Store(engine) as db:
        chat = db.conversation("c")
        chat.append(history)
        event.listen(engine, "before_cursor_execute", lambda *call: read.append("store_files.data" in call[2]))
        window = chat.window(policy)

    assert window.request == fit(history, policy).request
    assert sum(read) == 2


def test_a_cut_window_reads_no_file_before_its_cut(engine):
    history = [user(), *(message for n in range(60) for message in looked(f"c{n}", screenshot(n, 3_000)))]
    read = []
    with Store(engine) as db:
        chat = db.conversation("c")
        chat.append(history)
        event.listen(engine, "before_cursor_execute", lambda *call: read.append("store_files.data" in call[2]))
        request = chat.window(Policy(2_000, "anthropic")).request

    assert 0 < sum(read) == json.dumps(request).count("image/png") < 60


def test_a_counter_gets_real_bytes(db):
    seen = []
    chat = db.conversation("c")
    chat.append([shows(A), says(), user()])

    chat.window(Policy(1_000, "anthropic", counter=lambda message: seen.extend(message.content) or 1))

    assert A in seen


def test_a_window_starts_again_if_its_file_goes_while_it_is_made(db):
    chat = db.conversation("c")
    chat.append([shows(A), calls("open"), user()])

    def remove(call):
        with ThreadPoolExecutor(1) as pool:
            if not removed:
                removed.append(pool.submit(db.conversation("c").replace, 0, shows(B)).result())

    removed = []
    request = chat.window(Policy(9_000, "anda", pending=remove)).request

    assert removed and request == chat.window(Policy(9_000, "anda")).request


def test_screenshots_that_are_seen_often_and_forked_take_under_4_mb(tmp_path):
    with Store(tmp_path / "s.db") as db:
        forked_run(db)

    assert 1_000_000 < sum(path.stat().st_size for path in tmp_path.iterdir()) < 4_000_000


def test_large_values_of_state_share_what_did_not_change(db, stored):
    source = random.Random(2)
    lines = [source.randbytes(30).hex() for _ in range(2_000)]
    values = [{"step": n, "guide": GUIDE, "lines": [*lines[:900], "new" * n, *lines[900:]]} for n in range(20)]
    chat = db.conversation("c")
    for value in values:
        chat.append([], state={"graph": {f"{value['step']:02}": value, "bytes": GUIDE.encode()[::-1]}})
    copy = chat.fork("copy")

    assert [value for _, value in copy.state.list("graph")] == [*values, GUIDE.encode()[::-1]]
    assert sum(map(len, stored())) < 2 * len(json.dumps(values[0]))
    assert not chat.state.put("graph", "00", GUIDE * 2, if_absent=True)
    copy.delete()
    chat.append([], state={"graph": {f"{n:02}": None for n in range(20)}})
    assert stored() == [GUIDE.encode()[::-1]]
    assert chat.state.delete("graph", "bytes") and stored() == []


@settings(max_examples=25)
@given(st.lists(st.tuples(st.text('a"\\é\0\ud800😀', max_size=5), st.integers(1, 3_000)), max_size=6))
def test_any_large_value_reads_back_equal(runs):
    value = {"first": [text * times for text, times in runs], "rest": [[text, 1.5] for text, _ in runs] * 900}
    with Store(":memory:") as db:
        db.conversation("c").state.put("n", "k", value)

        assert db.conversation("c").state.get("n", "k") == value


def test_check_finds_orphans_and_missing_holders_and_repair_loses_nothing(db, sql, stored):
    db.conversation("c").append(shows(A))
    sql("INSERT INTO store_file_holders SELECT conversation_id, 'gone' FROM store_file_holders")
    db.conversation("d").append(shows(B))
    db.conversation("e").append(shows(C))
    sql("DELETE FROM store_file_holders WHERE conversation_id <> 'c'")
    sql("DELETE FROM store_parts WHERE conversation_id = 'e' AND files IS NOT NULL")

    faults = db.check(repair=True)

    assert sum("its list of files differs" in fault for fault in faults) == 2
    assert sum("belongs to no conversation" in fault for fault in faults) == 1
    assert stored() == data_of(A, B)


@pytest.mark.parametrize("damage", ["DELETE FROM store_files", "UPDATE store_files SET data = substr(data, 2)"])
def test_repair_puts_a_note_in_place_of_a_lost_file(db, sql, stored, damage):
    chat = db.conversation("c")
    chat.append([shows(A), *looked("c1", A), shows(A)])
    chat.append(user(), at=3, keep=True)
    chat.state.put("graph", "step", GUIDE)
    sql(damage)
    chat.append(shows(B))
    with pytest.raises(DatabaseError, match="backup"):
        chat.messages()

    assert db.check() and any("2 of its files are lost" in fault for fault in db.check(repair=True))

    note = Text("[image/png file lost]")
    assert chat.messages() == [shows(note), *looked("c1", note), user(), shows(B)]
    assert chat.branches(3)[0].message == shows(note) and chat.state.get("graph", "step") is None
    assert stored() == [B.data]


def test_importing_a_backup_brings_a_lost_file_back(db, sql, stored, tmp_path):
    db.conversation("c").append(shows(A))
    db.export(tmp_path / "backup.jsonl")
    sql("DELETE FROM store_files")

    assert db.import_file(tmp_path / "backup.jsonl").unchanged == 1 and stored() == [A.data]


@pytest.fixture
def archive(tmp_path):
    with Store(":memory:") as db:
        db.conversation("a").append([shows(A), shows(A)])
        db.conversation("a").fork("b").append(shows(B))
        db.export(tmp_path / "all.jsonl")
    return tmp_path / "all.jsonl"


def test_an_archive_has_a_file_once_and_it_outlasts_the_conversation_that_it_came_with(db, archive, stored):
    db.conversation("a", owner="ann").append(user())

    result = db.import_file(archive, owner="ann")

    assert archive.read_text().count('["files",') == 2
    assert (result.conversations, len(result.failures), stored()) == (1, 1, data_of(A, B))
    assert db.conversation("b", owner="ann").messages() == [shows(A), shows(A), shows(B)]


def test_an_archive_cannot_name_a_stored_file_that_it_lacks(db, archive, tmp_path):
    db.conversation("private").append(shows(A))

    with pytest.raises(InvalidArgument, match="a file that the archive lacks"):
        db.import_file(rewritten(archive, tmp_path / "odd.jsonl", lambda about, rows: about or rows.clear()))


@pytest.mark.slow
def test_the_upgrade_and_an_archive_hold_few_files_in_memory(tmp_path):
    def peak(work):
        gc.collect()
        tracemalloc.start()
        try:
            work()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    files = [InlineData("application/zip", bytes([n]) * 500_000) for n in range(60)]
    with Store(tmp_path / "old.db") as db, Store(tmp_path / "new.db") as new:
        db.conversation("c").append([Message("user", [file]) for file in files])
        with db._database.session(Mode.WRITE) as session:
            inline = "data = (SELECT data FROM store_files WHERE digest = json_extract(files, '$[0][0]'))"
            session.sql(f"UPDATE store_parts SET files = NULL, {inline}")
            session.sql("DELETE FROM store_file_holders")
            session.sql("DELETE FROM store_files")
            assert peak(lambda: convert_all(session)) < 12_000_000
        assert peak(lambda: db.export(tmp_path / "all.jsonl")) < 12_000_000
        assert peak(lambda: new.import_file(tmp_path / "all.jsonl")) < 12_000_000
        assert peak(new.check) < 12_000_000

        assert [message.content[0] for message in new.conversation("c").messages()] == files and db.check() == []


@pytest.mark.slow
def test_workers_that_add_and_remove_the_same_files_lose_none_and_never_deadlock(db, target, stored):
    start = threading.Barrier(4)

    def work(number):
        source = random.Random(number)
        with Store(target) as store:
            start.wait()
            for round in range(25):
                chat, files = store.conversation(f"{number}-{round}"), source.sample([A, B, C], 3)
                chat.append([shows(file) for file in files[:2]])
                chat.replace(0, shows(files[2]))
                copy = chat.fork(f"copy of {chat.id}")
                chat.delete()
                assert copy.messages() == [shows(files[2]), shows(files[1])]
                copy.truncate(0)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))

    assert stored() == []


@pytest.mark.parametrize("backend", ["postgresql"], indirect=True)
def test_a_hosts_old_snapshot_cannot_remove_a_file_that_has_a_new_holder(db, engine, stored):
    db.conversation("a").append(shows(A))
    with engine.connect().execution_options(isolation_level="REPEATABLE READ") as connection, connection.begin():
        old = Store(connection).conversation("a")
        assert old.messages() == [shows(A)]
        db.conversation("b").append(shows(A))

        with pytest.raises(DatabaseError, match="try again"):
            old.delete()

    assert stored() == [A.data]


def test_a_stored_file_beside_a_resource_that_is_resolved(chat):
    chat.append(Message("user", [png(), Resource("r", "text/plain")]))

    window = chat.window(None, format="anthropic", resolve=lambda resource: "The notes.")
    assert window.messages[0].content == [png(), Text("The notes.")]
