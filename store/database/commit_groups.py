"""Letting the writers that wait for a SQLite file share one transaction, and so one sync of the disk."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any, Generic, TypeVar

from store.database import sqlite
from store.database.session import Session

T = TypeVar("T")
Begin = Callable[[], AbstractContextManager[Session]]


class _Job(Generic[T]):
    __slots__ = ("is_committed", "result", "work")
    result: T

    def __init__(self, work: Callable[[Session], T]) -> None:
        self.work, self.is_committed = work, False


class CommitGroups:
    """Whoever gets the write lock also does the work of those who wait for it. Nobody returns before the commit.

    If any work in a group raises, the group is rolled back, and each writer does its own work again alone. So the
    work must be safe to repeat, and an error reaches only the writer that caused it.
    """

    def __init__(self, lock: "threading.RLock", patience: float) -> None:
        self._lock, self._patience = lock, patience
        self._waiting: deque[_Job[Any]] = deque()

    def run(self, work: Callable[[Session], T], begin: Begin) -> T:
        job = _Job(work)
        try:
            self._waiting.append(job)
            while not job.is_committed:
                if self._lock.acquire(timeout=self._patience):
                    try:
                        if not job.is_committed:
                            self._lead(job, begin)
                    finally:
                        self._lock.release()
                elif self._withdraw(job):  # Otherwise another writer is doing the work, and it may yet be stored.
                    raise sqlite.locked()
        except BaseException:
            self._withdraw(job)
            raise
        return job.result

    def _withdraw(self, job: _Job[Any]) -> bool:
        """Says whether the job was still waiting."""
        try:
            self._waiting.remove(job)
        except ValueError:
            return False
        return True

    def _lead(self, own: _Job[Any], begin: Begin) -> None:
        # A job that is no longer waiting was in a group that failed. The main thread does no work for others, since a
        # signal could interrupt it just after the commit, and they would then store their messages twice.
        may_share, group = self._withdraw(own) and threading.current_thread() is not threading.main_thread(), [own]
        try:
            with begin() as session:
                own.result = own.work(session)
                with suppress(IndexError):
                    for _ in range(len(self._waiting) if may_share else 0):
                        group.append(self._waiting.popleft())
                for job in group[1:]:
                    job.result = job.work(session)
        except Exception:
            if len(group) == 1:
                raise
        else:
            for job in group:
                job.is_committed = True
