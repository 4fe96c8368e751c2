"""What keeps locks and connections sound when the process forks."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Protocol

_PATIENCE_SECONDS = 35


class Forkable(Protocol):
    def before_fork(self) -> None: ...

    def after_fork(self, *, in_child: bool) -> None: ...


class Gate:
    """Counts the operations that are under way, and can hold new ones back."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._inside = 0
        self._shut = False

    def __enter__(self) -> None:
        with self._lock:
            while self._shut:
                self._changed.wait()
            self._inside += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._inside -= 1
            if self._shut:
                self._changed.notify_all()

    def shut(self) -> None:
        """Wait until nothing is under way."""
        with self._lock:
            self._shut = True
            self._changed.wait_for(lambda: not self._inside, _PATIENCE_SECONDS)

    def open(self) -> None:
        with self._lock:
            self._shut = False
            self._changed.notify_all()


_watched: weakref.WeakSet[Forkable] = weakref.WeakSet()
_forking: list[Forkable] = []
_lock = threading.RLock()
_kept: list[object] = []
_to_close: list[Callable[[], None]] = []
_closing = threading.Lock()


def watch(holder: Forkable) -> None:
    with _lock:
        _watched.add(holder)


def keep_inherited(connections: object) -> None:
    """Collecting a parent's connections in the child would close them, and could end the parent's sessions."""
    _kept.append(connections)


def close_before_connecting(close: Callable[[], None]) -> None:
    """For a parent's idle SQLite connections, which the child must close before it opens its own.

    While they are open, SQLite believes that the child holds their file locks, and takes none. The parent could then
    delete the WAL that the child writes to. They are not closed at the fork, since most children never use SQLite,
    and would hang if another thread of the parent had been inside it.
    """
    _to_close.append(close)


def close_inherited() -> None:
    if _to_close:
        with _closing:
            while _to_close:
                _to_close[-1]()  # It stays on the list meanwhile, so that other threads wait.
                _to_close.pop()


def _before() -> None:
    _lock.acquire()
    _forking[:] = _watched
    try:
        for holder in _forking:
            holder.before_fork()
    finally:
        _closing.acquire()


def _after(in_child: bool) -> None:
    _closing.release()
    try:
        while _forking:
            _forking.pop().after_fork(in_child=in_child)
    finally:
        _lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=lambda: _after(False), after_in_child=lambda: _after(True))
