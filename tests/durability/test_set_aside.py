"""A branch that was set aside is out of every read and write, and erase reaches every table."""

import pytest

from store import EVERYONE, Message, Store
from store.database.schema import metadata
from tests.samples import answer, calls, png, says, task, user
from tests.streams.drafting import leave_draft


@pytest.fixture
def chat(db):
    """Its first version is on branch 1, at the positions that the current path has too."""
    db.enable_search()
    chat = db.conversation("c", owner="ann")
    chat.append([user("Forgotten."), calls("old"), says("Forgotten.")])
    chat.summarize("Forgotten.", through=1)
    chat.append(task(1), at=0, keep=True)
    return chat


def test_no_read_sees_a_branch_that_was_set_aside(db, target, chat):
    with Store(target, owner=EVERYONE) as fresh:
        assert fresh.conversation("c").window(None).messages == chat.messages() == task(1)
    assert chat.summary() is None
    assert [one.call.call_id for one in (*chat.tool_calls(), *db.tool_calls())] == ["c0", "c0"]
    assert db.tool_calls("old") == db.tool_calls(status="pending") == db.search("forgotten") == []
    assert [hit.snippet for hit in db.search("where")] == [user().text()]
    assert db.check() == []


def test_no_change_to_the_current_path_touches_it(db, chat, sql):
    def set_aside():
        tables = ("messages", "parts", "tool_calls", "summaries")
        return [sorted(sql(f"SELECT * FROM store_{name} WHERE branch = 1"), key=repr) for name in tables]

    before = set_aside()
    chat.append(answer("old"))
    chat.fork("copy")
    chat.summarize("So far.", through=0)
    chat.pop()
    db.check(repair=True)

    assert set_aside() == before


def test_erase_empties_every_table(backend, db, chat, sql):
    for row in (
        "windows (conversation_id, branch, position, body) VALUES ('c', 1, 2, '{}')",
        "prompts (conversation_id, digest, body) VALUES ('c', 'd', '{}')",
        "state (conversation_id, namespace, key) VALUES ('c', 'n', 'k')",
        "owner_state (owner, namespace, key) VALUES ('ann', 'n', 'k')",
    ):
        sql(f"INSERT INTO store_{row}")
    chat.spend("model", None)
    (deleted := chat.fork("deleted")).spend("model", None)
    deleted.delete()
    chat.append(Message("user", [png()]), key="k")
    leave_draft(chat, "In Lis")
    unused = [name for name in metadata.tables if not sql(f"SELECT * FROM {name}")]
    assert unused == ([] if backend == "sqlite" else ["store_remains"])

    db.erase(owner="ann")
    assert [name for name in metadata.tables if sql(f"SELECT * FROM {name}")] == []
