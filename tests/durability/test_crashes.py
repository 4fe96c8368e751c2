import itertools
import os
import random
import resource
import signal
import threading
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from harness.servers import IS_ROOT, free_port
from store import DatabaseError, Store, StoreError
from tests.durability.processes import at_once, context
from tests.samples import answer, calls, prose, says, task, user

pytestmark = pytest.mark.slow


def batch(name):
    """Five messages, or so many that PostgreSQL gets them in several statements."""
    fill = [says(prose(20))] * (70 if name.endswith("3") else 1)
    return [user(name), calls("a", "b"), answer("a", prose(300)), *fill, user("end " + name)]


def stored_batches(chat):
    """The names of the batches in ``chat``, which must all be whole."""
    messages, names = chat.messages(), []
    while messages:
        names.append(messages[0].text())
        whole = batch(names[-1])
        assert messages[: len(whole)] == whole
        del messages[: len(whole)]
    return names


def write_until_killed(target, writer, acknowledge):
    chat = Store(target).conversation("c")
    for number in itertools.count():
        chat.append(batch(name := f"{writer}-{number}"))
        acknowledge.send(name)


def test_a_hundred_killed_writers_lose_nothing_that_was_acknowledged(db, target):
    acknowledged, rng = set(), random.Random(5)
    for pair in range(50):
        pipes = [context.Pipe(duplex=False) for _ in range(2)]
        writers = [
            context.Process(target=write_until_killed, args=(target, 2 * pair + at, pipe[1]), daemon=True)
            for at, pipe in enumerate(pipes)
        ]
        for writer, (_, sending) in zip(writers, pipes, strict=True):
            writer.start()
            sending.close()
        for writer, (receiving, _) in zip(writers, pipes, strict=True):
            acknowledged.add(receiving.recv())
            time.sleep(rng.uniform(0, 0.01))
            writer.kill()
            writer.join()
            assert writer.exitcode == -signal.SIGKILL
            with pytest.raises(EOFError):
                while True:
                    acknowledged.add(receiving.recv())
    names = stored_batches(db.conversation("c"))

    assert acknowledged <= set(names) and len(names) == len(set(names))
    assert len(db.tool_calls(status="pending")) == len(names)
    assert db.check() == []


def test_the_same_store_works_again_after_postgresql_crashes(own_server):
    acknowledged, errors = [], []

    def write(chat, writer):
        try:
            for number in itertools.count():
                chat.append(batch(name := f"{writer}-{number}"))
                acknowledged.append(name)
        except Exception as error:
            errors.append(error)

    with Store(own_server.url) as db:
        chat = db.conversation("c")
        for crash in range(3):
            writers = [threading.Thread(target=write, args=(chat, 10 * crash + at)) for at in range(3)]
            wanted = len(acknowledged) + 20
            for writer in writers:
                writer.start()
            while len(acknowledged) < wanted and any(writer.is_alive() for writer in writers):
                time.sleep(0.01)
            own_server.crash()
            for writer in writers:
                writer.join()
            own_server.start()

            assert len(acknowledged) >= wanted and set(acknowledged) <= set(stored_batches(chat))
        assert {type(error) for error in errors} == {DatabaseError}
        assert db.check() == []


def test_idle_connections_that_a_restart_closed_cost_no_error(own_server):
    with Store(own_server.url) as db:
        db.conversation("c").append(user())
        own_server.crash()
        own_server.start()

        assert db.conversation("c").append(says()).position == 1


def fill_the_disk(_, path):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    with Store(path) as db:
        chat = db.conversation("c")
        chat.append(task(3))
        unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, unlimited[1]))
        with pytest.raises(DatabaseError, match="disk may be full"):
            chat.append([user(), says(prose(400_000))])
        resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
        chat.append(says())
        return chat.messages(), db.check()


def test_a_write_that_the_disk_refuses_is_named_and_leaves_nothing(tmp_path):
    assert at_once(1, fill_the_disk, tmp_path / "store.db") == [([*task(3), says()], [])]


@pytest.mark.parametrize("backend", ["sqlite"], indirect=True)
def test_a_full_database_is_named(engine):
    with engine.connect() as connection:
        chat = Store(connection).conversation("c")
        connection.commit()
        connection.exec_driver_sql("PRAGMA max_page_count = 50")

        with pytest.raises(DatabaseError, match="disk is full"):
            chat.append(says(prose(400_000)))


def write_as_nobody(_, path):
    Store(":memory:").conversation("c").append(user())  # Loads all that nobody may not be able to.
    if IS_ROOT:
        os.setuid(65534)
    with pytest.raises(DatabaseError, match="read-only") as raised:
        Store(path).conversation("c").append(user())
    return str(raised.value)


def test_a_read_only_file_is_named():
    with TemporaryDirectory() as directory:
        path = Path(directory, "store.db")
        Store(path).close()
        path.chmod(0o444)
        path.parent.chmod(0o777)

        assert str(path) in at_once(1, write_as_nobody, path)[0]


def test_a_file_that_is_no_database_is_named_and_left_alone(tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text(prose(500))

    with pytest.raises(StoreError, match=r"notes\.txt: file is not a database"):
        Store(path)
    assert path.read_text() == prose(500)


def test_a_missing_directory_is_named(tmp_path):
    with pytest.raises(StoreError, match="directory exists"):
        Store(tmp_path / "nowhere" / "store.db")


@pytest.mark.parametrize("address", ["app:hunter2@127.0.0.1:{}/agents", "app@127.0.0.1:{}/agents?password=hunter2"])
def test_an_unreachable_server_is_named_without_its_password(address):
    with pytest.raises(StoreError, match=r"127\.0\.0\.1.*server is running") as raised:
        Store("postgresql://" + address.format(free_port()))

    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    "target",
    [
        "host=127.0.0.1 password=hunter2",
        '"postgresql://app:hunter2@127.0.0.1/agents"',
        "jdbc:postgresql://127.0.0.1/agents?password=hunter2",
        "sqlite:///store.db?timeout=hunter2",
    ],
)
def test_what_is_neither_a_path_nor_a_url_makes_no_file_and_is_not_quoted(target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(StoreError, match="URL") as raised:
        Store(target)

    assert "hunter2" not in str(raised.value) and list(tmp_path.iterdir()) == []
