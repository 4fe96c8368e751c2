"""How the database's work grows with a conversation: in SQLite's instructions and PostgreSQL's rows, not in time."""

from contextlib import contextmanager

import pytest

from store import Store
from store.database.stats import gather
from tests.samples import answer, calls, system, task


def stats(chat):
    with chat._scope.shared.database.session() as session:
        gather(session, chat.id)


FLAT = {
    "append": lambda chat: chat.append([answer("open"), calls("open")], key="k"),
    "window": lambda chat: chat.window(500),
    "last": lambda chat: chat.messages(last=5),
    "tool_call": lambda chat: chat.tool_call("c7"),
    "pending": lambda chat: chat.tool_calls(status="pending"),
    "recall": lambda chat: chat.recall("m2p0"),
    "summarize": lambda chat: chat.summarize("So far.", through=3),
    "pop": lambda chat: chat.pop(),
}
LINEAR = {
    "messages": lambda chat: chat.messages(),
    "tool_calls": lambda chat: chat.tool_calls(),
    "stats": stats,
    "fork": lambda chat: chat.fork(chat.id + " again"),
    "truncate": lambda chat: chat.truncate(chat.info().messages * 3 // 4),
    "prune": lambda chat: chat.prune(chat.info().tokens // 2),
    "delete": lambda chat: chat.delete(),
}


@contextmanager
def counting(connection, found):
    if connection.dialect.name == "sqlite":
        ticks = []
        connection.connection.set_progress_handler(lambda: ticks.append(1), 10)
        yield
        found.append(len(ticks))
    else:
        ours = "FROM pg_class WHERE relnamespace = current_schema()::regnamespace"
        read = f"SELECT sum(pg_stat_get_xact_tuples_returned(oid)) {ours}"
        before = connection.exec_driver_sql(read).scalar()
        yield
        found.append(int(connection.exec_driver_sql(read).scalar() - before))


@pytest.mark.parametrize("statistics", ["none", "of short conversations"])
@pytest.mark.parametrize("backend", ["sqlite", "postgresql"], indirect=True)
def test_work_is_flat_or_linear_whatever_the_planner_believes(db, engine, statistics):
    with engine.begin() as connection:
        hosted = Store(connection)
        if statistics != "none":
            for number in range(700):
                hosted.conversation(f"short {number}").append(task(1, words=9, prefix=str(number)))
            for table in ("conversations", "messages", "parts", "tool_calls"):
                connection.exec_driver_sql(f"ANALYZE store_{table}")
        work = {name: [] for name in FLAT | LINEAR}
        for steps in (100, 1000):
            hosted.conversation(str(steps)).append([system(), *task(steps, words=3), calls("open")])
            for name, use in (FLAT | LINEAR).items():
                with counting(connection, work[name]):
                    use(Store(connection).conversation(str(steps)))

    most = dict.fromkeys(FLAT, 1.5) | dict.fromkeys(LINEAR, 13)
    assert {name: found for name, found in work.items() if not 0 < found[1] <= most[name] * found[0] + 10} == {}
