"""What a saver remembers of the threads that it has used, so that a step costs only what is new in it."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime

from store import Conflict, Conversation
from store.integrations.langgraph._catalog import Catalog
from store.integrations.langgraph._listed import Listed
from store.integrations.langgraph._log import Log

_MOST_THREADS = 1024
_MOST_TOKENS = 8_000_000

Opener = Callable[[str], Conversation]
"""Gives the handle on a conversation, for the owner of the call that is under way."""


class Memory:
    """One thread's rows and names. Every use begins by checking them against the conversation's version."""

    def __init__(self, id: str, opener: Opener) -> None:
        self._id, self._opener = id, opener
        self._lock = threading.Lock()
        self.tokens = 0
        self._clear()

    def _clear(self) -> None:
        self.root = Log("", self._opener(self._id))
        self.catalog = Catalog(lambda: self.chat, self.log)
        self.read_namespaces: set[str] = set()
        """Those of which a checkpoint has been read, so that the catalog knows their messages."""
        self.listed: tuple[Log, int, Listed] | None = None
        """The messages of the checkpoint that was stored last, after their log and its number of reloads then."""
        self._children: dict[str, Log] = {}
        self._checked: dict[str, Log | None] = {}
        self._created_at: datetime | None = None
        self._reloads = 0

    @property
    def chat(self) -> Conversation:
        return self.root.chat

    @contextmanager
    def in_use(self, opener: Opener) -> Iterator[None]:
        with self._lock:
            info = opener(self._id).info()  # This refuses another owner, before anything remembered is touched.
            self._opener = opener
            if info.created_at is None or info.created_at != self._created_at:
                self._clear()
            self.root.chat, self._checked, self.tokens = opener(self._id), {"": self.root}, info.tokens
            try:
                self.root.sync(info)
                if self._reloads != self.root.reloads:
                    self._reloads = self.root.reloads
                    self.catalog.copies.forget()
                yield
                self._created_at = info.created_at or self.chat.info().created_at
            except Conflict:
                self._created_at = info.created_at  # It comes before any name is given, so the names still hold.
                raise
            except BaseException:
                self._clear()  # The catalog may have names that were never stored.
                raise

    def log(self, name: str, *, create: bool = False) -> Log | None:
        """The thread's own for ``""``, or a child's for its ancestors' names and its own, with ``|`` between them."""
        if name not in self._checked or (create and self._checked[name] is None):
            above, _, own = name.rpartition("|")
            parent, log = self.log(above, create=create), None
            siblings = parent.chat.children() if parent else []
            info = next((info for info in siblings if info.child_name == own), None)
            if parent and (info or create):
                chat = self._opener(info.id) if info else parent.chat.child(own)
                log = self._children[name] = (info and self._children.get(name)) or Log(name, chat)
                log.chat = chat
                log.sync(info)
            self._checked[name] = log
        return self._checked[name]


class Memories:
    """The threads that were used last."""

    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        self._threads: OrderedDict[str, tuple[Memory, int]] = OrderedDict()
        self._tokens, self._lock, self._pid = 0, threading.Lock(), os.getpid()

    def of(self, id: str, opener: Opener) -> Memory:
        if self._pid != os.getpid():  # A fork can copy a lock that is held.
            self._start()
        with self._lock:
            memory, counted = self._threads.pop(id) if id in self._threads else (Memory(id, opener), 0)
            self._threads[id] = memory, (tokens := memory.tokens)
            self._tokens += tokens - counted
            while len(self._threads) > _MOST_THREADS or (self._tokens > _MOST_TOKENS and len(self._threads) > 1):
                self._tokens -= self._threads.popitem(last=False)[1][1]
            return memory

    def forget(self, id: str) -> None:
        with self._lock:
            self._tokens -= self._threads.pop(id, (None, 0))[1]
