"""The statements that a call really runs, as the database plans them."""

import re

import pytest

from store import Store
from store.database.session import Session
from tests.conftest import empty_database
from tests.samples import calls, task


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def filled(request, tmp_path_factory):
    with empty_database(request.param, tmp_path_factory.mktemp("plans")) as target, Store(target) as db:
        db.conversation("long", owner="u0").append([*task(1500, words=3), calls("open")])
        for number in range(600):
            db.conversation(str(number), owner=f"u{number}").append(task(2, words=3, prefix=f"{number}-"))
        if request.param == "postgresql":
            with db._shared.database.session() as session:
                session.sql("ANALYZE store_conversations, store_messages, store_parts, store_tool_calls")
        yield db


def plans(db, use, monkeypatch):
    found, rows = [], Session.rows

    def explained(session, statement, /, **values):
        sql, bind = statement.compiled(session.dialect)
        session.cursor.execute(f"EXPLAIN {'QUERY PLAN' * (session.dialect.name == 'sqlite')} {sql}", bind(values))
        found.extend(row[-1] for row in session.cursor.fetchall())
        return rows(session, statement, **values)

    monkeypatch.setattr(Session, "rows", explained)
    use(db)
    return "\n".join(found)


@pytest.mark.parametrize(
    ("use", "index"),
    [
        (lambda db: db.conversation("long").tool_call("c7"), "store_tool_calls_by_id"),
        (lambda db: db.tool_calls("c7"), "store_tool_calls_by_id"),
        (lambda db: db.tool_calls(status="pending", limit=20), "store_tool_calls_by_status"),
        (lambda db: db.conversation("long").tool_calls(status="pending"), "store_tool_calls_open_by"),
        (lambda db: db.tool_calls(name="rare", limit=20), "store_tool_calls_by_name"),
        (lambda db: db.tool_calls(owner="u7", limit=20), "store_tool_calls_by_owner"),
        (lambda db: db.conversations(limit=20), "store_conversations_by_time"),
        (lambda db: db.conversations(owner="u7"), "store_conversations_by_owner"),
        (lambda db: db.conversation("long").window(500, counter=lambda message: 9), "store_messages_pkey|PRIMARY KEY"),
    ],
)
def test_it_uses_its_index_and_scans_no_table(filled, monkeypatch, use, index):
    plan = plans(filled, use, monkeypatch)

    assert re.search(index, plan)
    assert not re.search(r"Seq Scan on store_(?!summaries)|SCAN store_\w+$", plan, re.MULTILINE)
