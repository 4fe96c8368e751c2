"""Lending an engine's connections to threads: who waits for whom, and what a fork waits for."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from sqlalchemy import Connection, Engine, exc

from store.database import forking, postgresql, sqlite
from store.database.commit_groups import CommitGroups
from store.database.dialect import Dialect, Mode
from store.database.session import Session

_POOL_SECONDS = 30


class _Queue(Protocol):
    def acquire(self, *, timeout: float) -> bool: ...

    def release(self) -> None: ...


class Lender:
    """An engine, ours or the host's. Each session is a transaction of our own."""

    def __init__(self, engine: Engine, dialect: Dialect, pool_size: int | None) -> None:
        self.engine, self.dialect, self._pool_size = engine, dialect, pool_size
        self.is_sqlite = dialect.name == "sqlite"
        self.in_memory = self.is_sqlite and sqlite.is_in_memory(engine.url)
        self.patience = sqlite.busy_seconds(engine.url) if self.is_sqlite else _POOL_SECONDS
        self._make_locks()
        forking.watch(self)

    def _make_locks(self) -> None:
        self.gate = forking.Gate()
        self.queues_to_read: tuple[_Queue, ...] = ()
        self.queues_to_write: tuple[_Queue, ...] = ()
        if self.is_sqlite:
            # A queue is fairer and quicker than SQLite's own way to wait, which is to sleep and try again.
            self.queues_to_write = (lock := threading.RLock(),)
            self.commit_groups = CommitGroups(lock, self.patience)
            if self.in_memory:  # All threads share its one connection.
                self.queues_to_read = self.queues_to_write
        elif self._pool_size is not None:
            self.queues_to_read = (threading.Semaphore(self._pool_size),)
            self.queues_to_write = (threading.Semaphore(postgresql.most_writers(self._pool_size)), *self.queues_to_read)

    def session(self, mode: Mode) -> "_Loan":
        return _Loan(self, mode)

    def borrow(self) -> Any:
        raise NotImplementedError

    def begin(self, borrowed: Any, mode: Mode, waited: float) -> Session | None:
        """``None`` if SQLite's write lock is taken, and it is too soon to give up after ``waited`` seconds."""
        raise NotImplementedError

    def give_back(self, borrowed: Any, *, commit: bool) -> None:
        """End the transaction, if there is one. The connection is given back even if that fails."""
        raise NotImplementedError

    @contextmanager
    def connection(self) -> Iterator[Connection]:
        """For Alembic, which needs SQLAlchemy's own."""
        queues = self.queue_up(self.queues_to_write)
        try:
            with self.engine.begin() as connection:
                yield connection
        finally:
            _leave(queues)

    def queue_up(self, queues: tuple[_Queue, ...]) -> tuple[_Queue, ...]:
        passed: tuple[_Queue, ...] = ()
        try:
            for queue in queues:
                if not queue.acquire(timeout=self.patience):
                    raise sqlite.locked() if self.is_sqlite else exc.TimeoutError()
                passed += (queue,)
        except BaseException:
            _leave(passed)
            raise
        return passed

    def close(self) -> None:
        """A host's engine stays open."""

    def before_fork(self) -> None:
        # A child inherits SQLite's record of its file locks, but not the locks. So none of ours may be held.
        if self.is_sqlite:
            self.gate.shut()

    def after_fork(self, *, in_child: bool) -> None:
        if in_child:
            self._make_locks()
        else:
            self.gate.open()


def _leave(queues: tuple[_Queue, ...]) -> None:
    for queue in queues:
        queue.release()


class _Loan:
    """One session. Every call passes through here, and a class costs a fraction of what a generator would."""

    __slots__ = ("_borrowed", "_gate", "_lender", "_mode", "_queues")

    def __init__(self, lender: Lender, mode: Mode) -> None:
        self._lender, self._mode, self._gate = lender, mode, lender.gate

    def __enter__(self) -> Session:
        lender = self._lender
        self._queues = lender.queue_up(lender.queues_to_write if self._mode.writes else lender.queues_to_read)
        try:
            start, waited = time.monotonic(), 0.0
            while (session := self._try_to_begin(waited)) is None:
                waited = time.monotonic() - start
        except BaseException:
            _leave(self._queues)
            raise
        return session

    def _try_to_begin(self, waited: float) -> Session | None:
        """Between two tries a writer holds no connection and is outside the gate, so a fork need not wait for it."""
        lender, session = self._lender, None
        self._gate.enter()
        try:
            self._borrowed = lender.borrow()
            try:
                session = lender.begin(self._borrowed, self._mode, waited)
            finally:
                if session is None:
                    lender.give_back(self._borrowed, commit=False)
        finally:
            if session is None:
                self._gate.leave()
        return session

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: object) -> None:
        try:
            self._lender.give_back(self._borrowed, commit=kind is None)
        finally:
            self._gate.leave()
            _leave(self._queues)
