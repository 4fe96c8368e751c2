"""How far a redaction reaches, what is left in a SQLite file, and what is logged."""

import logging
import re
import sqlite3
from contextlib import closing
from datetime import datetime

import pytest
from sqlalchemy import create_engine, event

from harness.scripted import response
from store import EVERYONE, Conflict, ErasureWarning, Message, Policy, Store, Text, ToolOutput
from tests.samples import prose, says, task, user

SECRET = "hunter2x"


def texts(db):
    return {hit.conversation_id for hit in db.search(SECRET)}


def test_a_redaction_reaches_every_fork_in_both_directions(db):
    chat = db.conversation("c", owner="ann")
    chat.append(user(SECRET))
    first, helper = chat.fork("first"), chat.child("helper")
    helper.append(user(SECRET))
    helper.fork("of the helper")
    second = first.fork("second")
    first.delete()
    db.conversation("unrelated", owner="ann").append(user(SECRET))

    previews = second.preview_redact(SECRET)
    assert (previews[0].conversation_id, len(previews)) == ("second", 4)
    assert (second.redact(SECRET), texts(db), db.check()) == (4, {"unrelated"}, [])


def test_a_copy_that_was_imported_for_another_owner_is_not_reached(db, tmp_path):
    db.conversation("c", owner="ann").append(user(SECRET))
    copy = db.conversation("c").fork("copy")
    db.export(tmp_path / "copy.jsonl", ids=["copy"])
    copy.delete()
    db.import_file(tmp_path / "copy.jsonl", owner="bob")

    assert db.conversation("copy").info().owner == "bob"
    assert (db.conversation("c", owner="ann").redact(SECRET), texts(db)) == (1, {"copy"})


def test_an_owners_redaction_reaches_all_of_theirs_and_nobody_elses(db):
    for id, owner in (("a", "ann"), ("b", "ann"), ("c", "bob")):
        db.conversation(id, owner=owner).append(user(SECRET), state={"n": {"k": SECRET}})
        db.state(owner=owner).put("memory", f"key {SECRET}", [SECRET])
    db.conversation("a").child("helper").append(user(SECRET))
    clean = db.conversation("clean", owner="ann")
    clean.append(user())
    window = clean.window(Policy(900, system=f"You remember {SECRET}."))
    before = {info.id: info.updated_at for info in db.conversations()}

    assert (db.redact(SECRET, owner="ann", replacement="#"), texts(db)) == (7, {"c"})
    assert db.state(owner="ann").list("memory") == [("key #", ["#"])]
    assert db.state(owner="bob").list("memory") == [(f"key {SECRET}", [SECRET])]
    assert {info.id: info.updated_at for info in db.conversations()} == before
    with pytest.raises(Conflict):
        clean.append(says(), window=window)
    assert db.check() == []


def test_a_childs_reply_under_way_is_not_stored(db):
    chat = db.conversation("c")
    chat.append(user(SECRET))
    helper = chat.child("helper")
    helper.append(user())

    def model(**request):
        chat.redact(SECRET)
        return response("anthropic", Text(SECRET))

    with pytest.raises(Conflict):
        helper.send(Policy(900, "anthropic", system=SECRET), model)
    assert helper.messages() == [user()]


def test_keys_that_become_the_same_stay_short_and_apart(chat):
    values = {f"user{n}@example.org": n for n in range(300)}
    chat.append(Message("tool", [ToolOutput("balances", values)]), state={"n": values | {"x@example.org" * 19: 300}})
    chat.redact(re.compile(r"\w+?@example\.org"), replacement="[an address that was removed]")

    output = chat.messages()[0].content[0].output
    assert list(output.values()) == list(range(300)) and max(map(len, output)) < 40
    assert sorted(chat.state.get("n", key) for key, _ in chat.state.list("n")) == list(range(301))


@pytest.mark.parametrize(
    "change",
    [
        lambda db, chat: chat.delete(),
        lambda db, chat: chat.pop(),
        lambda db, chat: chat.truncate(1),
        lambda db, chat: chat.append(user(), at=1),
        lambda db, chat: chat.prune(100),
        lambda db, chat: chat.replace(0, user()),
        lambda db, chat: chat.redact(SECRET),
        lambda db, chat: db.redact(SECRET, owner="ticket-owner"),
        lambda db, chat: db.erase(owner="ticket-owner"),
        lambda db, chat: db.expire(before=datetime.max, owner="ticket-owner"),
    ],
)
def test_each_removal_logs_one_line_with_no_content(db, caplog, change):
    chat = db.conversation("ticket", owner="ticket-owner")
    with caplog.at_level(logging.INFO, "store"):
        chat.append([user(SECRET), *task(6)[1:], says(SECRET), user("Thanks.")])
        chat.append(user("Thank you."), at=len(chat.messages()) - 1, keep=True)
        change(db, chat)

    [line] = caplog.messages
    assert "'ticket" in line and re.search(r"\d", line) and SECRET not in line


def holds_secret(path):
    return any(SECRET.encode() in file.read_bytes() for file in path.parent.iterdir())


@pytest.fixture
def hosted(tmp_path):
    """A store on a host's engine that zeroes nothing, its file, and how often that has been rewritten."""
    engine, vacuums = create_engine(f"sqlite:///{tmp_path / 'host.db'}"), []
    event.listen(engine, "connect", lambda driver, _: driver.executescript("PRAGMA secure_delete = OFF"))
    event.listen(engine, "before_cursor_execute", lambda *said: said[2] == "VACUUM" and vacuums.append(1))
    with Store(engine, owner=EVERYONE) as db:
        yield db, tmp_path / "host.db", vacuums
    engine.dispose()


@pytest.mark.parametrize("is_hosts", [False, True])
@pytest.mark.parametrize(
    "remove", [lambda db: db.conversation("c").delete(), lambda db: db.expire(before=datetime.max)]
)
def test_a_deleted_conversation_is_zeroed(tmp_path, request, remove, is_hosts):
    db, path = request.getfixturevalue("hosted")[:2] if is_hosts else (Store(tmp_path / "own.db"), tmp_path / "own.db")
    with db:
        db.conversation("c").append([user(SECRET), says(f"{prose(3000)} {SECRET}")])
        assert holds_secret(path)
        remove(db)
        assert not holds_secret(path)


def test_the_file_is_rewritten_only_for_an_owner_who_has_lost_something(hosted):
    db, _, vacuums = hosted
    anns, bobs = (db.conversation(name, owner=name) for name in ("ann", "bob"))
    for chat in (anns, bobs):
        chat.append([user(), says()])
    bobs.pop()

    assert (db.erase(owner="nobody"), anns.redact(SECRET), db.redact(SECRET, owner="ann"), vacuums) == (0, 0, 0, [])
    assert (anns.redact("bag"), anns.redact("bag"), bobs.redact(SECRET), vacuums) == (1, 0, 0, [1])


LONG = f"{prose(3000)} {SECRET}"
EARLIER_REMOVALS = {
    "pop": lambda db, chat: (chat.append(says(LONG)), chat.pop()),
    "replace": lambda db, chat: (chat.append(says(LONG)), chat.replace(1, says())),
    "title": lambda db, chat: (chat.update(title=LONG), chat.update(title=None)),
    "metadata": lambda db, chat: (chat.annotate(0, {"k": LONG}), chat.annotate(0, {"k": 1})),
    "summary": lambda db, chat: (chat.summarize(LONG, through=0), chat.summarize("Short.", through=0)),
    "state": lambda db, chat: (chat.state.put("n", "k", LONG), chat.append([], state={"n": {"k": 1}})),
    "owner's state": lambda db, chat: (
        db.state(owner="ann").put("n", "k", LONG),
        db.state(owner="ann").delete("n", "k"),
    ),
}


@pytest.mark.parametrize("earlier", EARLIER_REMOVALS)
def test_a_redaction_that_matches_nothing_still_clears_what_was_removed_before(hosted, earlier):
    db, path, _ = hosted
    chat = db.conversation("c", owner="ann")
    chat.append(user())
    EARLIER_REMOVALS[earlier](db, chat)

    assert holds_secret(path) and chat.redact(SECRET) == 0 and not holds_secret(path)


def test_an_erasure_that_was_kept_from_the_file_is_finished_by_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr("store.database.remains._READER_PATIENCE_MS", 1)
    with Store(path := tmp_path / "own.db") as db, closing(sqlite3.connect(path)) as reader:
        db.conversation("c", owner="ann").append(user(SECRET))
        reader.executescript("BEGIN; SELECT count(*) FROM store_parts")
        with pytest.warns(ErasureWarning):
            db.erase(owner="ann")
        reader.rollback()

        assert holds_secret(path) and db.erase(owner="ann") == 0 and not holds_secret(path)


def test_a_hosts_tables_stay_as_they_are(hosted):
    db, path, vacuums = hosted
    db.conversation("c", owner="ann").append(user())
    with closing(sqlite3.connect(path)) as host:
        host.executescript("""CREATE TABLE "odd ""name%" (a); INSERT INTO "odd ""name%" VALUES (1), (2), (3);""")
        host.executescript("""DELETE FROM "odd ""name%" WHERE a = 1""")

        def dump():
            queries = 'SELECT rowid, a FROM "odd ""name%"', "SELECT name, sql FROM sqlite_master ORDER BY name"
            return [host.execute(query).fetchall() for query in queries]

        before = dump()
        db.erase(owner="ann")
        assert (dump(), vacuums) == (before, [1])
