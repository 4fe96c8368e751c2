"""How the database's work grows with a conversation: in SQLite's instructions and PostgreSQL's rows, not in time."""

import warnings
from contextlib import contextmanager

import pytest

from store import EVERYONE, ErasureWarning, Message, Policy, Store, ToolCall, ToolOutput
from store.database.schema import metadata
from tests.samples import answer, calls, system, task, user

pytestmark = [pytest.mark.new_database, pytest.mark.parametrize("backend", ["sqlite", "postgresql"], indirect=True)]


FLAT = {
    "append": lambda chat: chat.append([answer("open"), calls("open")], key="k"),
    "window": lambda chat: chat.window(500),
    "a policy's window": lambda chat: chat.window(Policy(500, "anthropic")),
    "last": lambda chat: chat.messages(last=5),
    "append with an id": lambda chat: chat.append(Message("user", "Well?", id="mine")),
    "entry": lambda chat: chat.entry("mine"),
    "tool_call": lambda chat: chat.tool_call("c7"),
    "pending": lambda chat: chat.tool_calls(status="pending"),
    "recall": lambda chat: chat.recall("m2p0"),
    "summarize": lambda chat: chat.summarize("So far.", through=3),
    "pop": lambda chat: chat.pop(),
}
LINEAR = {
    "messages": lambda chat: chat.messages(),
    "tool_calls": lambda chat: chat.tool_calls(),
    "overview": lambda chat: chat.overview(),
    "fork": lambda chat: chat.fork(chat.id + " again"),
    "truncate": lambda chat: chat.truncate(chat.info().messages * 3 // 4),
    "prune": lambda chat: chat.prune(chat.info().tokens // 2),
    "delete": lambda chat: chat.delete(),
}


@pytest.fixture(autouse=True)
def steady_statistics(backend, db, sql):
    """Autovacuum could otherwise change the plans between two measurements."""
    for name in metadata.tables if backend == "postgresql" else ():
        sql(f"ALTER TABLE {name} SET (autovacuum_enabled = false)")


@contextmanager
def counting(connection, found):
    if connection.dialect.name == "sqlite":
        ticks = []
        connection.connection.set_progress_handler(lambda: ticks.append(1), 10)
        yield
        found.append(len(ticks))
    else:
        ours = "FROM pg_class WHERE relnamespace = current_schema()::regnamespace"
        # Only live rows count. What an index returns includes dead ones for as long as any other transaction is open.
        scanned = "CASE relkind WHEN 'r' THEN pg_stat_get_xact_tuples_returned(oid) ELSE 0 END"
        read = f"SELECT sum({scanned} + pg_stat_get_xact_tuples_fetched(oid)) {ours}"
        before = connection.exec_driver_sql(read).scalar()
        yield
        found.append(int(connection.exec_driver_sql(read).scalar() - before))


def analyze(connection):
    for table in ("conversations", "messages", "parts", "tool_calls"):
        connection.exec_driver_sql(f"ANALYZE store_{table}")


def growing(work, most=1.5):
    """Of the work at two sizes, that which grew by more than ``most`` times."""
    return {name: (small, large) for name, (small, large) in work.items() if not 0 < large <= most * small + 10}


@pytest.fixture(params=["no statistics", "statistics of short conversations"])
def connection(request, db, engine):
    with engine.begin() as connection:
        if request.param != "no statistics":
            hosted = Store(connection, owner=EVERYONE)
            for number in range(700):
                hosted.conversation(f"short {number}").append(task(1, words=9, prefix=str(number)))
            analyze(connection)
        yield connection


def test_work_is_flat_or_linear_whatever_the_planner_believes(connection):
    hosted = Store(connection, owner=EVERYONE)
    work = {name: [] for name in (*FLAT, *LINEAR, "stats")}
    for steps in (100, 1000):
        hosted.conversation(str(steps)).append(
            [system(), *task(steps, words=3), user("Go on."), *task(20, words=3, prefix="x")[1:], calls("open")]
        )
        with counting(connection, work["stats"]):
            hosted.stats(conversation=str(steps))
        for name, use in (FLAT | LINEAR).items():
            with counting(connection, work[name]):
                use(hosted.conversation(str(steps)))

    assert growing({name: work[name] for name in FLAT}) == {}
    assert growing({name: work[name] for name in (*LINEAR, "stats")}, 13) == {}


@pytest.mark.parametrize(
    ("call_id", "output_id"),
    [("c{}", "c{}"), ("same", "same"), ("", ""), ("c{}", ""), ("", "c{}")],
    ids=["ids", "one id for all", "no ids", "outputs without ids", "calls without ids"],
)
@pytest.mark.slow
def test_answering_a_call_costs_the_same_however_many_are_open(connection, call_id, output_id):
    work = []
    for count in (100, 1000):
        chat = Store(connection, owner=EVERYONE).conversation(str(count))
        chat.append(Message("assistant", [ToolCall("look", {}, call_id.format(n) or None) for n in range(count)]))
        if count == 100 and not output_id and connection.dialect.name == "postgresql":
            # Until it has seen some calls, PostgreSQL takes the index of all names to be as good as that of open ones.
            analyze(connection)
        outputs = [Message("tool", ToolOutput("look", n, call_id=output_id.format(n) or None)) for n in range(3)]
        with counting(connection, work):
            chat.append(outputs[0])
            chat.append(outputs[1:])

        assert [one.output and one.output.output for one in chat.tool_calls(limit=4)] == [0, 1, 2, None]
    assert growing({"append": work}) == {}


def test_finding_calls_costs_the_same_however_many_others_the_store_holds(connection):
    db = Store(connection, owner=EVERYONE)
    db.conversation("ann's", owner="ann").append([calls("first"), *task(3, prefix="a")])
    name = db.tool_calls("first")[0].call.name
    lookups = {
        "id and owner": {"call_id": "first", "owner": "ann"},
        "id and a large owner": {"call_id": "100-7", "owner": "bob"},
        "id and name": {"call_id": "first", "name": name, "limit": 1},
        "id and status": {"call_id": "first", "status": "pending", "limit": 1},
        "owner and name": {"owner": "ann", "name": name, "limit": 20},
        "owner and status": {"owner": "ann", "status": "ok", "limit": 20},
        "owner, status and name": {"owner": "ann", "status": "pending", "name": name, "limit": 20},
        "a large owner and a rare status": {"owner": "cat", "status": "pending", "limit": 20},
    }
    db.conversation("cat's", owner="cat").append(calls("waiting"))
    work = {lookup: [] for lookup in lookups}
    for count in (100, 1000):
        db.conversation(f"bob's {count}", owner="bob").append(calls(*(f"{count}-{n}" for n in range(count))))
        db.conversation(f"cat's {count}", owner="cat").append(task(count, words=1))
        if connection.dialect.name == "postgresql":
            analyze(connection)
        for lookup, filters in lookups.items():
            with counting(connection, work[lookup]):
                assert db.tool_calls(**filters)

    assert growing(work) == {}


def add_others(connection, count):
    db = Store(connection, owner=EVERYONE)
    for number in range(count):
        db.conversation(f"other {count} {number}", owner=f"u{number}").append(task(2, words=3))
    if connection.dialect.name == "postgresql":
        analyze(connection)


@pytest.mark.slow
def test_a_search_costs_the_same_however_many_conversations_there_are(connection):
    db = Store(connection, owner=EVERYONE)
    db.enable_search()
    if connection.dialect.name == "postgresql":
        # Tables as small as these are quicker to read whole, so make the planner treat them as it does large ones.
        connection.exec_driver_sql("SET LOCAL random_page_cost = 0.01")
    db.conversation("ann's", owner="ann").append([*task(3), user("A zebra.")])
    searches = {
        "a common word with a limit": {"text": "my bag", "limit": 5},
        "a common word of an owner": {"text": "my bag", "owner": "ann"},
        "a common word with both": {"text": "my bag", "owner": "ann", "limit": 5},
        "a rare word": {"text": "zebra"},
        "a rare word with a limit": {"text": "zebra", "limit": 1},
    }
    work = {name: [] for name in searches}
    for count in (150, 900):
        add_others(connection, count)
        for name, options in searches.items():
            with counting(connection, work[name]):
                assert db.search(**options)

    assert growing(work, 2) == {}


@pytest.mark.slow
def test_a_search_for_a_word_that_is_common_only_of_late_does_not_read_the_whole_store(connection):
    db, work = Store(connection), []
    db.enable_search()
    for count in (2_500, 10_000):
        db.conversation(f"c{count}").append([user("bag")] * count + [user(f"zebra{count}x")] * 3)
        if connection.dialect.name == "postgresql":
            connection.exec_driver_sql("SET LOCAL random_page_cost = 0.01")
            analyze(connection)
        with counting(connection, work):
            assert len(db.search(f"zebra{count}x")) == 3

    assert growing({"search": work}, 2) == {}


def test_deleting_an_owners_rows_costs_the_same_however_many_others_there_are(connection):
    db, work = Store(connection, owner=EVERYONE), []
    for count in (300, 1500):
        add_others(connection, count)
        db.conversation(f"ann's {count}", owner=f"ann {count}").append([*task(3), user()], key="k")
        # Inside a transaction SQLite cannot rewrite its file, so that is not counted.
        with counting(connection, work), warnings.catch_warnings(action="ignore", category=ErasureWarning):
            assert db.erase(owner=f"ann {count}") == 1

    assert growing({"erase": work}) == {}


@pytest.mark.slow
def test_branches_cost_nothing_to_the_current_path_and_a_switch_costs_what_it_moves(db, engine):
    uses = {
        "entries": lambda chat: chat.entries(last=50),
        "entry": lambda chat: chat.entry("first"),
        "window": lambda chat: chat.window(500),
        "regenerate": lambda chat: chat.append(user(), at=chat.info(totals=False).messages - 1, keep=True),
        "switch": lambda chat: chat.switch("first"),
        "append": lambda chat: chat.append(user()),
        "pop": lambda chat: chat.pop(),
    }
    work = {name: [] for name in uses}
    # With no statistics PostgreSQL reads an index of up to about 1,000 calls whole, even to check a foreign key.
    for steps, branches in ((1200, 15), (3600, 150)):
        chat = db.conversation(str(steps))
        chat.append([*task(steps, words=3), Message("user", "Well?", id="first")])
        for _ in range(branches):
            chat.append(user(), at=2 * steps + 1, keep=True)
        for name, use in uses.items():
            with engine.begin() as connection, counting(connection, work[name]):
                use(Store(connection, owner=EVERYONE).conversation(chat.id))

    assert growing(work) == {}
