import sqlite3
from datetime import UTC, datetime
from pathlib import Path

import pytest
import sqlalchemy

from store import ErasureWarning, Store
from tests.samples import answer, calls, prose, says, task, user

SECRET = "zanzibarquux"
on_sqlite = pytest.mark.parametrize("backend", ["sqlite"], indirect=True)


def test_lists_and_searches_hold_only_the_owners(db):
    db.enable_search()
    for owner in ("ann", "bob"):
        db.conversation(owner, owner=owner).append(task(1))
    found = [*db.tool_calls(owner="ann"), *db.tool_calls("c0", owner="ann"), *db.search("my bag", owner="ann")]

    assert {one.conversation_id for one in found} == {info.id for info in db.conversations(owner="ann")} == {"ann"}


def _secrets(db, id="c", owner="ann"):
    chat = db.conversation(id, owner=owner)
    step = [calls(SECRET, name=SECRET, args={"q": SECRET}), answer(SECRET, f"{prose(3000)} {SECRET}")]
    chat.append([user(SECRET), *step, says(SECRET, metadata={"k": SECRET}), user("Thanks.")], key="k")
    return chat


def _tables_holding_the_secret(engine, sql):
    tables = sqlalchemy.inspect(engine).get_table_names()
    return [table for table in tables if SECRET in repr(sql(f"SELECT * FROM {table}"))]


@pytest.mark.parametrize("removal", ["erase", "delete", "prune", "expire"])
def test_removed_text_is_in_no_table(db, engine, sql, removal):
    db.enable_search()
    chat = _secrets(db)
    if removal != "prune":
        chat.update(title=SECRET)
        chat.summarize(SECRET, through=1)
    assert _tables_holding_the_secret(engine, sql)
    {
        "erase": lambda: db.erase(owner="ann"),
        "delete": chat.delete,
        "prune": lambda: chat.prune(10),
        "expire": lambda: db.expire(before=datetime.now(UTC)),
    }[removal]()

    assert _tables_holding_the_secret(engine, sql) == []
    assert db.search(SECRET) == []


def _bytes_of(target):
    return b"".join(path.read_bytes() for path in Path(target).parent.iterdir())


@on_sqlite
def test_erase_leaves_the_text_in_no_byte_of_the_file(db, target):
    db.enable_search()
    _secrets(db).truncate(1)
    _secrets(db, "d")
    db.conversation("kept", owner="bob").append(task(3))
    assert SECRET.encode() in _bytes_of(target)

    assert db.erase(owner="ann") == 2
    assert SECRET.encode() not in _bytes_of(target)
    assert db.conversation("kept").messages() == task(3) and db.search("my bag")


@on_sqlite
@pytest.mark.slow
def test_erase_says_when_a_reader_kept_the_bytes_and_can_be_run_again(db, target):
    _secrets(db)
    reader = sqlite3.connect(target, isolation_level=None)
    reader.execute("BEGIN").execute("SELECT * FROM store_parts").fetchone()

    with pytest.warns(ErasureWarning, match="a reader"):
        db.erase(owner="ann")
    reader.close()
    db.erase(owner="ann")
    assert SECRET.encode() not in _bytes_of(target)


@on_sqlite
def test_erase_says_when_the_hosts_transaction_kept_the_bytes(db, engine):
    _secrets(db)

    with engine.begin() as connection, pytest.warns(ErasureWarning, match="host's transaction"):
        Store(connection).erase(owner="ann")
    assert db.conversations() == []


def test_expire_takes_the_old_ones_in_as_many_batches_as_it_needs(db):
    for number in range(230):
        db.conversation(str(number)).append(user())
    line = datetime.now(UTC)
    db.conversation("7").append(says())

    assert db.expire(before=line) == 229
    assert [info.id for info in db.conversations()] == ["7"]
