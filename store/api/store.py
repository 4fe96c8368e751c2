"""The store, and what it does across conversations."""

import copy
import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from typing import Any, Literal, Self, TypeVar

from msgspec import UNSET, UnsetType

from store.api.conversation import Conversation
from store.database import postgresql
from store.database.engine import Database
from store.database.session import Mode, Session
from store.database.targets import Target
from store.errors import NotOwner
from store.log import calls, integrity, redaction, reports, retention, terms, usage
from store.log import requests as ledger
from store.log.conversations import has_owned_rows
from store.log.search import Searched, roles_of, search
from store.log.state import State
from store.log.transaction import Scope, Shared
from store.log.usage import Period
from store.loop import recall
from store.loop.reply import interrupt_all
from store.model import arguments
from store.model.owners import EVERYONE, REMEDY, Access, Owner, Reach, name_in
from store.model.reports import Stats, ToolStats
from store.model.results import (
    ConversationInfo,
    Grouping,
    ListOrder,
    Request,
    SearchHit,
    SearchOrder,
    Spend,
    Status,
    ToolExchange,
)
from store.model.text import REPLACEMENT
from store.transfer.exporter import Choice, ExportFormat, chosen, export
from store.transfer.importer import Importer, ImportFailure
from store.transfer.output import File
from store.transfer.transcript import Imported

T = TypeVar("T")


class Store:
    """Conversations in a SQLite file or a PostgreSQL database. One store serves all threads, and survives a fork.

    ``target`` is a path, a URL, or your SQLAlchemy ``Engine`` or ``Connection``. On a ``Connection`` the store works
    inside your transaction, and never commits it. A call that leaves ``owner`` out reaches only what has no owner,
    unless the store was given ``owner=EVERYONE``. An older format is upgraded if nothing else is connected, or with
    ``migrate="always"`` in any case.
    """

    def __init__(self, target: Target, *, migrate: bool | Literal["always"] = True, owner: Owner = UNSET) -> None:
        self._access, self._is_view = Access(Access().reach(owner)), False
        self._database = Database(target)
        self._database.open(migrate=migrate)
        self._shared = Shared(self._database)

    def __repr__(self) -> str:
        return f"Store({self._database.name!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the store's own connections. An ``Engine`` or a ``Connection`` of yours stays open."""
        if not self._is_view:
            interrupt_all(self._shared)
            self._database.close()

    def for_owner(self, owner: str) -> "Store":
        """A cheap view of this store that has ``owner`` filled in, and refuses any other. Closing it does nothing."""
        return self._view(Access(self._access.named(owner)))

    def _view(self, access: Access) -> "Store":
        view = copy.copy(self)
        view._access, view._is_view = access, True
        return view

    def _named(self, owner: Owner) -> str:
        return self._access.named(owner)

    @contextmanager
    def _across(self, owner: Owner, mode: Mode = Mode.STATEMENT) -> Iterator[tuple[Session, str | None]]:
        """For a read across conversations: a session, and the owner to filter by, if any."""
        reach = self._access.reach(owner)
        with self._database.session(mode) as session:
            _must_be_unowned(session, reach)
            yield session, name_in(reach)
            _must_be_unowned(session, reach)  # The first owned row may have come meanwhile.

    def _reach_across(self, owner: Owner) -> Reach:
        """The same check, for work that takes sessions of its own."""
        with self._across(owner):
            return self._access.reach(owner)

    def conversation(
        self, id: str, *, owner: Owner = UNSET, create: bool = True, guarded: bool = False
    ) -> Conversation:
        """A handle; nothing is read yet. With ``create=False``, using one that does not exist raises `NotFound`.

        A ``guarded`` handle raises `Conflict` on a write once the conversation has been redacted since its first use.
        """
        id = arguments.name(id, "The conversation id")
        reach = self._access.reach(owner)
        return Conversation(Scope(self._shared, id, reach, create, is_guarded=guarded, access=self._access))

    def state(self, *, owner: str | UnsetType = UNSET) -> State:
        """A handle on an owner's values, which outlive conversations."""
        return State(self._database, self._named(owner))

    def conversations(
        self,
        *,
        owner: Owner = UNSET,
        metadata: Mapping[str, Any] | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        failed: bool | str | None = None,
        order: ListOrder = "newest",
        limit: int | None = None,
        after: ConversationInfo | str | None = None,
        totals: bool = True,
    ) -> list[ConversationInfo]:
        """The conversations that match, but for children. ``after`` is the last one before, or its cursor.

        ``since`` and ``until`` go by the last change, and ``failed`` can name a tool. ``totals`` is as for `info`.
        """
        wanted = reports.list_filter(order=order, metadata=metadata, since=since, until=until, failed=failed)
        with self._across(owner, Mode.SNAPSHOT) as (session, wanted.owner):
            start = arguments.page_start(after, ConversationInfo, "conversations", wanted.owner)
            infos = reports.list_conversations(session, wanted, start, arguments.count(limit, "limit"))
            return reports.with_totals(session, infos) if totals or order == "cost" else infos

    def tool_calls(
        self,
        call_id: str | None = None,
        *,
        name: str | None = None,
        status: Status | None = None,
        owner: Owner = UNSET,
        since: datetime | None = None,
        until: datetime | None = None,
        limit: int | None = None,
        after: ToolExchange | str | None = None,
    ) -> list[ToolExchange]:
        """The calls that match, in all conversations, newest first. ``after`` is the last before, or its cursor."""
        wanted = calls.call_filter(call_id=call_id, name=name, status=status, limit=limit)
        wanted.since = None if since is None else arguments.moment(since, "since")
        wanted.until = None if until is None else arguments.moment(until, "until")
        with self._across(owner) as (session, wanted.owner):
            wanted.after = arguments.page_start(after, ToolExchange, "tool_calls", wanted.owner)
            return calls.exchanges(session, wanted, newest_first=True)

    def requests(
        self,
        *,
        owner: Owner = UNSET,
        conversation: str | None = None,
        failed: bool | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        limit: int | None = None,
        after: Request | str | None = None,
    ) -> list[Request]:
        """The requests to models that match, newest first. ``after`` is the last before, or its cursor."""
        failed = None if failed is None else arguments.flag(failed, "failed")

        def page(session: Session, period: Period) -> list[Request]:
            start = arguments.page_start(after, Request, "requests", period.owner)
            return usage.list_requests(
                session, period, failed=failed, after=start, limit=arguments.count(limit, "limit")
            )

        return self._report(page, owner, conversation, since=since, until=until)

    def usage(
        self,
        *,
        by: Grouping | None = None,
        owner: Owner = UNSET,
        conversation: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> list[Spend]:
        """What was spent from ``since`` on and before ``until``: in all, or ``by`` what the requests share."""
        return self._report(functools.partial(usage.totals, by=by), owner, conversation, since=since, until=until)

    def tool_stats(
        self,
        *,
        owner: Owner = UNSET,
        conversation: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> list[ToolStats]:
        """For each tool: its calls, failures, tokens and time to answer. Those that took most tokens come first."""
        return self._report(usage.tool_stats, owner, conversation, since=since, until=until)

    def stats(
        self,
        *,
        owner: Owner = UNSET,
        conversation: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> Stats:
        """Where the stored tokens are, how the tools did, how well the windows were counted, and what it all cost."""
        return self._report(usage.stats, owner, conversation, since=since, until=until)

    def _report(
        self,
        report: Callable[[Session, Period], T],
        owner: Any,
        conversation: Any,
        since: Any = None,
        until: Any = None,
    ) -> T:
        with self._across(owner, Mode.SNAPSHOT) as (session, whose):
            period = Period(
                owner=whose,
                conversation=None if conversation is None else arguments.name(conversation, "The conversation id"),
                since=None if since is None else arguments.moment(since, "since"),
                until=None if until is None else arguments.moment(until, "until"),
            )
            # The id may be another's by now, and the requests that were made under it are still their owner's.
            if period.conversation is not None and not usage.has_requests(session, Period(whose, period.conversation)):
                Scope(self._shared, period.conversation, whose or EVERYONE).head(session)
            return report(session, period)

    def enable_search(self) -> None:
        """Build the index that makes searching a large store quick, once for the database. Writers go on meanwhile."""
        self._access.must_be_whole("enable_search")
        terms.build_index(self._database)

    def search(
        self,
        text: str,
        *,
        owner: Owner = UNSET,
        conversation: str | None = None,
        roles: Iterable[str] | None = None,
        order: SearchOrder = "newest",
        limit: int | None = None,
        after: SearchHit | str | None = None,
    ) -> list[SearchHit]:
        """The ``newest`` messages with a part that has every word of ``text``, or those that answer it ``best``.

        No character is syntax. A tool's output has the role ``tool``, in whatever message it is.
        """
        id = None if conversation is None else arguments.name(conversation, "The conversation id")
        with self._across(owner) as (session, whose):
            if id is not None:
                Scope(self._shared, id, whose or EVERYONE).head(session)
            searched = Searched(whose, id, roles_of(roles))
            return search(session, text, searched, order=order, limit=arguments.count(limit, "limit"), after=after)

    def recall(self, query: str, *, owner: str | UnsetType = UNSET, offset: int = 0) -> str:
        """A page of what the user and the assistant said in an owner's conversations, best first, for a model."""
        whose = self._named(owner)
        with self._database.session() as session:
            return recall.of_owner(session, whose, query, offset)

    def import_file(
        self,
        path: str | os.PathLike[str],
        *,
        format: str | None = None,
        id: str | None = None,
        owner: Owner = UNSET,
        errors: str | re.Pattern[str] | None = None,
        progress: Callable[[int, int], object] | None = None,
        on_failure: Callable[[ImportFailure], object] | None = None,
    ) -> Imported:
        """Add what is new in a file or a folder: an archive, a history, or another tool's log or export.

        Each conversation goes in whole or not at all. The result lists those that did not, and ``on_failure`` is told
        of each at once. Without that, a file of which nothing could be imported raises its first error.
        An output with no flag is a failure if ``errors`` is found in it. ``progress`` gets the bytes done and in all.
        """
        importer = Importer(
            self._shared,
            format=format,
            id=id,
            owner=name_in(self._reach_across(owner)),
            errors=errors,
            on_failure=on_failure,
        )
        return importer.run(path, progress)

    def export(
        self,
        file: File,
        *,
        format: ExportFormat = "archive",
        owner: Owner = UNSET,
        ids: Iterable[str] | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        metadata: Mapping[str, Any] | None = None,
        children: bool = True,
    ) -> int:
        """Write the conversations that match, with their children, to a path or an open file. Returns how many.

        ``since`` and ``until`` go by a family's last change. A path gets the whole export, or stays as it was.
        """
        choice = Choice(
            owner=self._reach_across(owner), ids=ids, since=since, until=until, metadata=metadata, children=children
        )
        return export(self._shared, file, format, choice)

    def preview_export(
        self,
        *,
        owner: Owner = UNSET,
        ids: Iterable[str] | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        metadata: Mapping[str, Any] | None = None,
        children: bool = True,
    ) -> list[str]:
        """The ids of the conversations that `export` would choose, in its order."""
        choice = Choice(
            owner=self._reach_across(owner), ids=ids, since=since, until=until, metadata=metadata, children=children
        )
        families = chosen(self._shared, choice)
        return [info.id for _, family in families for info in family]

    def erase(self, *, owner: str | UnsetType = UNSET) -> int:
        """Delete an owner's conversations and state, and on SQLite their bytes too. Returns how many conversations."""
        return retention.erase(self._database, self._named(owner))

    def redact(
        self, what: str | re.Pattern[str], *, owner: str | UnsetType = UNSET, replacement: str = REPLACEMENT
    ) -> int:
        """Remove text for good from all of an owner's conversations and state. Returns in how many places."""
        return redaction.redact_owner(self._shared, self._named(owner), what, replacement)

    def expire(self, *, before: datetime, owner: Owner = UNSET, requests: bool = False) -> int:
        """Delete the conversations that, like all their children, last changed before a time. Returns how many.

        Their requests stay in the ledger. With ``requests``, all that were made before that time go too.
        """
        limit, requests = arguments.moment(before, "before"), arguments.flag(requests, "requests")
        whose = name_in(self._access.reach(owner))
        count = retention.expire(self._database, limit, owner=whose)
        if requests:
            ledger.expire(self._database, limit, whose)
        return count

    def check(self, *, repair: bool = False) -> list[str]:
        """What is wrong with the counts, totals, call index and files. ``repair`` mends what it can."""
        self._access.must_be_whole("check")
        return integrity.check(self._database, self._shared.saver, repair=repair)

    def distribute(self) -> None:
        """Shard the tables by conversation, on Citus."""
        self._access.must_be_whole("distribute")
        with self._database.session(Mode.WRITE) as session:
            postgresql.distribute(session)


def _must_be_unowned(session: Session, reach: Reach) -> None:
    if reach is None and has_owned_rows(session):
        raise NotOwner(f"This store holds owners' data, so a call across conversations must say whose. {REMEDY}")
