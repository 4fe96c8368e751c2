"""Living in the host's database."""

import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import MetaData, NullPool, create_engine, event, inspect, make_url, text
from sqlalchemy.exc import PendingRollbackError

from harness.missing import missing
from harness.servers import pgbouncer, pgbouncer_binary
from store import Conflict, DatabaseError, InvalidArgument, InvalidMessage, Store, include_name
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


@pytest.mark.parametrize("lent", ["engine", "connection"])
def test_the_hosts_listeners_hear_every_statement(db, engine, lent):
    heard = []
    for name in ("begin", "commit"):
        event.listen(engine, name, lambda connection, name=name: heard.append(name))
    event.listen(engine, "before_cursor_execute", lambda connection, cursor, sql, *rest: heard.append(sql))
    with engine.connect() as connection:
        chat = Store(engine if lent == "engine" else connection).conversation("c")
        heard.clear()
        chat.append(task(60))
        connection.commit()

        assert (heard[0], heard[-1]) == ("begin", "commit")
        assert any(sql.startswith("INSERT INTO store_parts") for sql in heard)
        heard.clear()
        assert chat.messages() == task(60) and any("store_parts" in sql for sql in heard)


def test_a_listener_may_prepare_each_transaction(db, engine):
    prepare = "BEGIN" if engine.dialect.name == "sqlite" else "SELECT set_config('app.tenant', 'ann', true)"
    event.listen(engine, "begin", lambda connection: connection.exec_driver_sql(prepare))
    with Store(engine) as hosted, warnings.catch_warnings(action="error"):
        hosted.conversation("c", owner="ann").append(task(2))

        assert db.conversation("c").messages() == task(2) and hosted.check() == []
        assert hosted.erase(owner="ann") == 1


def test_an_error_on_a_hosts_engine_quotes_no_content_and_leaves_nothing(db, engine, sql):
    sql("DROP TABLE store_parts" + " CASCADE" * (engine.dialect.name != "sqlite"))
    message = user("zanzibar")
    with pytest.raises(DatabaseError) as raised:
        Store(engine).conversation("c").append(message)

    assert "zanzibar" not in "".join(traceback.format_exception(raised.value))
    assert db.conversations() == [] and engine.pool.checkedout() == 0


@pytest.mark.parametrize("goes_on_with", ["a statement", "an append", "a commit"])
@pytest.mark.parametrize("path", ["store.db", ":memory:"])
def test_after_a_full_disk_undid_the_hosts_transaction_it_can_only_roll_back(tmp_path, monkeypatch, path, goes_on_with):
    monkeypatch.chdir(tmp_path)
    with create_engine(f"sqlite:///{path}").connect() as connection:
        chat = Store(connection).conversation("c")
        connection.execute(text("CREATE TABLE ledger (entry)"))
        connection.commit()
        connection.execute(text("PRAGMA max_page_count = 200"))
        connection.execute(text("INSERT INTO ledger VALUES ('debit')"))
        with pytest.raises(DatabaseError, match="full"):
            chat.append(user("word " * 500_000))

        with pytest.raises((PendingRollbackError, DatabaseError), match="Roll it back"):
            {
                "a statement": lambda: connection.execute(text("INSERT INTO ledger VALUES ('credit')")),
                "an append": lambda: chat.append(user()),
                "a commit": connection.commit,
            }[goes_on_with]()
        connection.rollback()
        chat.append(says())
        connection.commit()

        assert connection.execute(text("SELECT * FROM ledger")).all() == [] and chat.messages() == [says()]


def test_a_connection_that_was_pointed_at_another_schema_is_refused(postgres_target):
    engine = create_engine(make_url(postgres_target).set(drivername="postgresql+psycopg"), poolclass=NullPool)
    with engine.connect() as connection:
        db = Store(connection)
        connection.execution_options(schema_translate_map={None: "other_tenant"})

        with pytest.raises(InvalidArgument, match="schema_translate_map"):
            db.conversations()
