"""Living in the host's database."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import MetaData, create_engine, inspect, make_url, text

from harness.missing import missing
from harness.servers import pgbouncer, pgbouncer_binary
from store import Conflict, DatabaseError, InvalidMessage, Store, include_name
from tests.samples import every_kind_of_part, says, task, user


def test_the_hosts_rollback_undoes_our_append_and_its_commit_keeps_it(db, engine):
    with engine.connect() as connection:
        chat = Store(connection).conversation("c")
        chat.append(user("kept"))
        connection.commit()
        chat.append(says("undone"))
        assert len(chat.window(100).messages) == 2 and db.conversation("c").info().messages == 1
        connection.rollback()
        chat.append(says("next"))
        assert [message.text() for message in chat.window(100).messages] == ["kept", "next"]
        connection.commit()

    assert db.conversation("c").messages() == [user("kept"), says("next")]


def test_tables_that_the_host_rolled_back_are_made_again(engine):
    with engine.connect() as connection:
        chat = Store(connection).conversation("c")
        chat.append(user())
        connection.rollback()
        assert inspect(engine).get_table_names() == []

        assert chat.append(says()).position == 0


def test_our_errors_leave_the_hosts_transaction_usable(db, engine, sql):
    sql("CREATE TABLE orders (id INTEGER)")
    db.conversation("c").append(user())
    sql("DROP TABLE store_appends")
    refused = {Conflict: {"expect": 9}, InvalidMessage: {"format": "gemini"}, DatabaseError: {"key": "k"}}
    with engine.begin() as connection:
        connection.execute(text("INSERT INTO orders VALUES (1)"))
        chat = Store(connection).conversation("c")
        for error, given in refused.items():
            with pytest.raises(error):
                chat.append({"role": "user", "content": "Hi"}, **given)
        chat.append(says())
        connection.execute(text("INSERT INTO orders VALUES (2)"))

    assert sql("SELECT id FROM orders ORDER BY id") == [(1,), (2,)]
    assert db.conversation("c").messages() == [user(), says()]


@pytest.mark.parametrize("options", [{}, {"isolation_level": "AUTOCOMMIT"}])
def test_a_hosts_engine_serves_and_stays_open(engine, sql, options):
    with Store(engine.execution_options(**options)) as db:
        chat = db.conversation("c")
        chat.append(every_kind_of_part())
        chat.append(task(60))
        assert chat.messages() == every_kind_of_part() + task(60)
        chat.delete()

    assert sql("SELECT count(*) FROM store_parts") == [(0,)]


def test_the_hosts_autogenerate_leaves_our_tables_alone(db, engine, sql):
    db.enable_search()
    sql("CREATE TABLE store_fronts (id INTEGER)")
    with engine.connect() as connection:
        changes = compare_metadata(
            MigrationContext.configure(connection, opts={"include_name": include_name}), MetaData()
        )

    assert [(kind, table.name) for kind, table in changes] == [("remove_table", "store_fronts")]


def test_a_schema_translate_map_puts_the_tables_where_it_says(postgres_target):
    url = make_url(postgres_target)
    schema = url.query["options"].partition("=")[2]
    engine = create_engine(url.set(drivername="postgresql+psycopg", query={}))
    with Store(engine.execution_options(schema_translate_map={None: schema})) as db:
        db.enable_search()
        db.conversation("c").append(task(60))
        assert db.search("my bag") and db.check() == []
    assert "store_parts" not in inspect(engine).get_table_names()
    engine.dispose()

    with Store(postgres_target, migrate=False) as db:
        assert db.conversation("c").messages() == task(60)


def test_pgbouncer_in_transaction_mode(own_server):
    if not pgbouncer_binary():
        missing("PgBouncer")

    def converse(number):
        chat = db.conversation(str(number))
        for message in task(10):
            chat.append(message)
            chat.window(300)
        chat.append(task(60, prefix="d"))
        return len(chat.messages())

    with pgbouncer(own_server) as url, Store(url) as db, ThreadPoolExecutor(6) as threads:
        assert list(threads.map(converse, range(6))) == [142] * 6
        assert db.check() == []
