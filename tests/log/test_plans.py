"""The statements that a call really runs, as the database plans them."""

import re

import pytest
from sqlalchemy import create_engine, event

from store import EVERYONE, Store
from store.database.targets import url_of
from tests.conftest import empty_database
from tests.samples import calls, task


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def filled(request, tmp_path_factory):
    with empty_database(request.param, tmp_path_factory.mktemp("plans")) as target, Store(target, owner=EVERYONE) as db:
        db.conversation("long", owner="u0").append([*task(1500, words=3), calls("open")])
        for number in range(600):
            db.conversation(str(number), owner=f"u{number}").append(task(2, words=3, prefix=f"{number}-"))
        if request.param == "postgresql":
            with db._shared.database.session() as session:
                session.sql("ANALYZE store_conversations, store_messages, store_parts, store_tool_calls")
        yield target


def plans(target, use):
    """The store runs on an engine of ours, whose listener hears each statement."""
    url, lines = url_of(target), []
    engine = create_engine(url.set(drivername="postgresql+psycopg") if url.drivername == "postgresql" else url)

    def explain(connection, cursor, sql, values, *rest):
        cursor.execute(f"EXPLAIN {'QUERY PLAN' * (engine.name == 'sqlite')} {sql}", values)
        lines.extend(row[-1] for row in cursor.fetchall())

    with Store(engine, owner=EVERYONE) as db:
        event.listen(engine, "before_cursor_execute", explain)
        use(db)
    engine.dispose()
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("use", "index"),
    [
        (lambda db: db.conversation("long").tool_call("c7"), "store_tool_calls_by_id"),
        (lambda db: db.tool_calls("c7"), "store_tool_calls_by_id"),
        (lambda db: db.tool_calls(status="pending", limit=20), "store_tool_calls_by_status"),
        (lambda db: db.conversation("long").tool_calls(status="pending"), "store_tool_calls_open_by"),
        (lambda db: db.tool_calls(name="rare", limit=20), "store_tool_calls_by_name"),
        (lambda db: db.tool_calls(owner="u7", limit=20), "store_tool_calls_by_owner"),
        (lambda db: db.conversations(limit=20, totals=False), "store_conversations_by_time"),
        (lambda db: db.conversations(limit=2), "store_conversations_by_time"),
        (lambda db: db.conversations(owner="u7"), "store_conversations_by_owner"),
        (lambda db: db.conversation("long").window(500, counter=lambda message: 9), "store_messages_pkey|PRIMARY KEY"),
        (lambda db: db.conversation("long").window(500), "store_parts_pkey|PRIMARY KEY"),
    ],
)
def test_it_uses_its_index_and_scans_no_table(filled, use, index):
    plan = plans(filled, use)

    assert re.search(index, plan)
    assert not re.search(r"Seq Scan on store_(?!summaries)|SCAN store_\w+$", plan, re.MULTILINE)
