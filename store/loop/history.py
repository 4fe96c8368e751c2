"""Windows of a stored conversation: the next one, and the one that a reply saw."""

import bisect
import functools
import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

from msgspec.structs import replace

from store.database.session import Session
from store.formats.registry import read
from store.log import records, search, windows
from store.log.calls import attach_marks
from store.log.conversations import Head
from store.log.files import FileLost, FileReader, read_data, unread
from store.log.messages import SPARE_ROWS, confirm, counted_back, position_on_path, read_part, read_rows
from store.log.transaction import Scope, Sessions, not_found, within
from store.log.windows import Outline, read_outline, read_ready
from store.loop.recall import named_owner
from store.model.json import dumps
from store.model.message import MESSAGE_OVERHEAD
from store.model.passages import Source
from store.model.steps import Log, Place, ReadyMessages, Row, Summary, UserText
from store.model.window import NO_PLAN, Plan, ReplyRecord, Window, digest_of
from store.window.fit import Histories, History, history_of, window_of
from store.window.kept import KeptWindow, kept_of
from store.window.policy import Policy, recorded_policy
from store.window.ready import ready_among
from store.window.steps import ListedLog

SMALL_PAGE_TOKENS, LARGEST_PAGE_TOKENS = 500, 2**22
_MOST_RECORDS_SEARCHED = 100
_position = attrgetter("position")


def no_further_than(tokens: int, start: int, stop: int) -> int:
    """A bound for a page of ``tokens``, which keeps a database that plans it badly from reading the whole log."""
    return max(start, stop - 1 - tokens // MESSAGE_OVERHEAD)


def _read_file(sessions: Sessions, head: Head, files: dict[str, bytes], digest: str) -> bytes:
    if digest not in files:
        with sessions() as session:
            try:
                files[digest] = read_data(session, digest)
            except FileLost:
                confirm(session, head)
                raise
    return files[digest]


class StoredLog:
    """The `Log` of a stored conversation. ``tokens`` is how much of its end to fetch at first."""

    def __init__(self, sessions: Sessions, outline: Outline, tokens: float) -> None:
        self._sessions, self._head, self._tokens = sessions, outline.head, tokens
        self._has_records, self._has_pins = outline.record is not None, outline.last_pin is not None
        self._file = functools.partial(_read_file, sessions, outline.head, {})
        self._page: list[Row] = []
        self._page_covers = range(0)
        self._off_the_page: dict[range, list[Row]] = {}
        self.summary, self.compaction, self.end = outline.summary, outline.compaction, outline.head.next_position
        self.start = self.end if outline.first is None else min(outline.first, self.end)

    @contextmanager
    def _confirmed(self) -> Iterator[Session]:
        """For a read that cannot itself tell whether the conversation was rewritten meanwhile."""
        with self._sessions() as session:
            yield session
            confirm(session, self._head)

    @functools.cached_property
    def system(self) -> list[Row]:
        return self._range(0, self.start) if self.start else []

    @functools.cached_property
    def pins(self) -> Sequence[int]:
        if not self._has_pins:
            return ()
        with self._confirmed() as session:
            return [position for position in windows.pins(session, self._head.id) if position < self.end]

    def newest(self, start: int) -> list[Row]:
        """The rows from ``start`` on, which become the page. If they are more than a first page, only as many."""
        tokens = int(min(self._tokens, LARGEST_PAGE_TOKENS))
        self._page = [row for row in self._range(start, self.end, tokens) if row.position >= start]
        self._page_covers = range(self._page[0].position if self._page else self.end, self.end)
        return self._page

    def _range(self, start: int, stop: int, tokens: int | None = None) -> list[Row]:
        with self._sessions() as session:
            rows = read_rows(session, self._head, start, stop, tokens=tokens, files=FileReader(session, self._file))
            attach_marks(session, self._head.id, rows)
            if not rows:
                confirm(session, self._head)
        return rows

    def _fetch(self, stop: int) -> None:
        """Each page is larger than the last, since masked and shortened steps cost less than their stored tokens."""
        tokens, self._tokens = int(min(self._tokens, LARGEST_PAGE_TOKENS)), 2 * self._tokens + SMALL_PAGE_TOKENS
        start = no_further_than(tokens, self.start, stop)
        self._page = [row for row in self._range(start, stop, tokens) if row.position >= self.start]
        if not self._page:  # The gap that a prune left.
            with self._confirmed() as session:
                before = counted_back(session, self._head.id, self.start, start, 1)
            start = self.start if before is None else before + 1
        self._page_covers = range(self._page[0].position if self._page else start, stop)

    def backwards(self, stop: int) -> Iterator[Row]:
        while stop > self.start:
            if stop - 1 not in self._page_covers:
                self._fetch(stop)
            page, covered = self._page, self._page_covers
            yield from map(page.__getitem__, reversed(range(bisect.bisect_left(page, stop, key=_position))))
            stop = covered.start

    def rows(self, start: int, stop: int) -> list[Row]:
        stop, page = min(stop, self.end), self._page
        if start in self._page_covers and stop - 1 in self._page_covers:
            return page[bisect.bisect_left(page, start, key=_position) : bisect.bisect_left(page, stop, key=_position)]
        if (span := range(start, stop)) not in self._off_the_page:  # A cut that must move asks for the same again.
            self._off_the_page[span] = self._range(start, stop)
        return self._off_the_page[span]

    def call_name(self, call: Place) -> str:
        with self._confirmed() as session:
            return getattr(read_part(session, self._head.id, call), "name", "")

    def user_texts(self, stop: int, count: int, largest: int) -> list[UserText]:
        with self._sessions() as session:
            said = windows.user_texts(session, self._head, stop, count, largest)
            if not said:
                confirm(session, self._head)
        return said

    def said(self, stop: int, only: Collection[int] | None = None) -> list[Source]:
        with self._confirmed() as session:
            return search.said(session, self._head.id, stop, only)

    def digests(self, start: int) -> dict[int, str]:
        if not self._has_records:
            return {}
        with self._sessions() as session:
            if not (digests := records.digests(session, self._head, start)):
                confirm(session, self._head)
        return digests


class _Kept(NamedTuple):
    """What the store's cache has for a conversation."""

    window: KeptWindow
    settled: tuple[Any, ...]
    last_nonce: int | None
    """The marks do not show that a host has rolled back an append, but that message is then gone."""
    pins: Sequence[int]

    def holds_for(self, outline: Outline, policy: Policy) -> bool:
        return (self.settled, self.last_nonce) == (outline.settled, outline.asked_nonce) and self.window.is_for(policy)


def window(scope: Scope, policy: Policy, last: ReplyRecord | None = None, *, to_send: bool = False) -> Window:
    """``last`` stands in for the stored records, as after a refusal that none of them has yet.

    A window ``to_send`` gets its digest at once, and is cut for the policy's summarizer.
    """
    cache = scope.database.cache
    kept, ticket = cache.take(scope.id)
    to_keep: _Kept | None = None

    def make(sessions: Sessions) -> Window:
        nonlocal kept, to_keep
        earlier, kept = kept, None  # A try that fails may have changed it.
        made, history, log, outline = _window(sessions, scope, policy, last, to_send=to_send, kept=earlier)
        if outline and (kept_window := kept_of(history)):
            to_keep = _Kept(kept_window, outline.settled, outline.last_nonce, log.pins)
        return made

    try:
        return scope.read_lazily(make)
    finally:
        cache.give_back(scope.id, ticket, to_keep, to_keep.window.size if to_keep else 0)


def permitted_outline(scope: Scope, session: Session, asked: int = -1) -> Outline | None:
    stored = read_outline(session, scope.id, asked)
    scope.permitted(stored.head if stored else None)
    return stored


def summary_of(scope: Scope) -> Summary | None:
    with scope.database.session() as session:
        outline = permitted_outline(scope, session)
    return outline.summary if outline else None


def spared(session: Session, scope: Scope, policy: Policy) -> tuple[list[int], int]:
    """What a prune must leave: the positions before the cut that the policy's window sends, and the cut."""
    made, history, log, _ = _window(within(session), scope, policy)
    cut = min(made.cut, history.gap.start) if policy.summarizer and history.gap else made.cut
    words = (edit.position or 0 for edit in made.edits if edit.kind in ("earlier-words", "brought-back"))
    positions = chain((row.position for row in log.system), words, *history.request.spans)
    return sorted({position for position in positions if position < cut}), cut


def _window(
    sessions: Sessions,
    scope: Scope,
    policy: Policy,
    last: ReplyRecord | None = None,
    *,
    to_send: bool = False,
    kept: _Kept | None = None,
) -> tuple[Window, History, Log, Outline | None]:
    newest, history, to_summarise = None, None, to_send and policy.summarizer is not None
    with ExitStack() as borrowed:
        session = borrowed.enter_context(sessions())
        outline = permitted_outline(scope, session, kept.window.end - 1 if kept else -1)
        if policy.recall == "owner":
            named_owner(scope, outline.head if outline else None)
        if outline and outline.record:
            newest = records.decode_record(outline.record, scope.id)
            policy, recorded = _from_the_records(_records(session, outline, newest), policy)
            last = last or recorded
        last = last or ReplyRecord(policy.settings)
        tokens = Plan(room=last.room).reach / policy.rules.rates.text
        if policy.counter or policy.pending or policy.resolve:
            borrowed.close()  # They may be slow, or use the store themselves, so each later read borrows for itself.
        else:
            sessions = within(session)
        log: Log
        if kept and outline and kept.holds_for(outline, policy):
            log = StoredLog(sessions, outline, tokens)
            log.pins, ready = kept.pins, ready_among(log.newest(kept.window.start), policy.ready_bit)
            history = kept.window.extended(log, ready, last, to_summarise=to_summarise)
        is_warm = history is not None and history.fits(last.room)
        if history is None or not is_warm:
            ready = _ready(sessions, outline, tokens, last.plan, policy) if outline else ReadyMessages()
            first_page = SMALL_PAGE_TOKENS if ready.positions else tokens
            log = StoredLog(sessions, outline, first_page) if outline else ListedLog([])
            history = history_of(log, ready, policy, last, to_summarise=to_summarise, has_outgrown=history is not None)
    version = outline.head.version if outline else 0
    made = window_of(history, log, policy, last, version=version, is_hashed=to_send or is_warm)
    prompts = dict(policy.prompts)
    if log.pins:
        pins = dumps(list(log.pins))
        prompts["pins"] = digest_of(pins.encode()), pins
    stored = (newest.system, newest.tools, newest.pins) if newest else ()
    made = made._with(
        _record=replace(made._record, **{name: digest for name, (digest, _) in prompts.items()}),
        _prompts={digest: text for digest, text in prompts.values() if digest not in stored},
        _conversation_id=scope.id,
        _previous=newest,
    )
    if outline:
        made = made._with(
            _owner=outline.head.owner,
            _history_mark=outline.head.history_mark,
            _incarnation=outline.head.incarnation,
            _write_mark=outline.head.write_mark,
            _last_nonce=outline.last_nonce,
        )
    return made, history, log, outline


def _records(session: Session, outline: Outline, newest: ReplyRecord) -> Iterator[ReplyRecord]:
    """Newest first. The older ones are read only if the newest was for another model or budget."""
    yield newest
    stored = records.newest(session, outline.head.id, 0, outline.head.next_position, _MOST_RECORDS_SEARCHED)
    yield from (record for _, record in stored[1:])


def _from_the_records(stored: Iterator[ReplyRecord], policy: Policy) -> tuple[Policy, ReplyRecord]:
    """What earlier replies have shown, as one record. A policy that names no model follows the newest in its format."""
    plan, ceiling, latest = NO_PLAN, None, None
    for age, record in enumerate(stored):
        theirs = record.settings
        if theirs.keep_user is None or theirs.format != policy.format:
            continue
        if latest is None and policy.model is None:
            policy = policy.for_model(theirs.model)
        if theirs.model != policy.model or theirs.has_counter != policy.settings.has_counter:
            continue
        if latest is None:
            latest, policy = record, policy.refusing(theirs.refused)
        if theirs.budget == policy.settings.budget:
            is_alike = (theirs.slack, theirs.bring_back) == (policy.slack, policy.bring_back)
            # Without a sealed compaction, the messages that it stood for may be sent again.
            lost_seals = any(new.what == "seals" and new not in theirs.refused for new in policy.settings.refused)
            plan, ceiling = record.plan if not age and is_alike and not lost_seals else NO_PLAN, record.ceiling
            break
    if latest is None:
        return policy, ReplyRecord(policy.settings)
    return policy, ReplyRecord(
        policy.settings, plan, calibration=latest.calibration, ceiling=ceiling, answered_by=latest.answered_by
    )


def _ready(sessions: Sessions, outline: Outline, tokens: float, plan: Plan, policy: Policy) -> ReadyMessages:
    if not (bit := policy.ready_bit) or outline.first is None:
        return ReadyMessages()
    # The message that opened the turn of a recorded cut is sent too, and is often just before it.
    recorded = (plan.cut or 0) - SPARE_ROWS
    start = max(outline.first, outline.summary.through if outline.summary else 0, recorded)
    most = int(min(tokens, LARGEST_PAGE_TOKENS))
    with sessions() as session:
        return read_ready(session, outline.head, no_further_than(most, start, outline.head.next_position), most, bit)


def seen(scope: Scope, where: int | str, policy: Policy | None) -> Window | None:
    def make(sessions: Sessions) -> Window | None:
        with sessions() as session:
            outline = permitted_outline(scope, session)
            if outline is None:
                raise not_found(scope.id)
            position = position_on_path(session, scope.id, where)
            newest = records.newest(session, scope.id, 0, position + 1, 1)
            if not (newest and position < newest[0][0] + newest[0][1].messages):
                return None
            record = newest[0][1]
            system, tools, pins = (
                records.prompt(session, scope.id, digest) for digest in (record.system, record.tools, record.pins)
            )
            before = counted_back(session, scope.id, 0, record.end, 1)
            last = [] if before is None else read_rows(session, outline.head, before, before + 1, files=unread(session))
            summary = None if record.summary is None else windows.summary_through(session, scope.id, record.summary)
        then = replace(outline, head=replace(outline.head, next_position=record.end), summary=summary, last_pin=None)
        log = StoredLog(sessions, replace(then, compaction=last[0].compaction if last else None), record.estimate + 100)
        log.pins = [pin for pin in pins or () if log.rows(pin, pin + 1)]
        system = None if system is None else read("anda", system)
        asked = recorded_policy(record.settings, system=system, tools=tools, functions_from=policy)
        return _rebuilt(log, asked, record, last[0].version if last else 0)

    return scope.read_lazily(make)


def _rebuilt(log: Log, policy: Policy, record: ReplyRecord, version: int) -> Window:
    """Where a prune has taken the message at the recorded cut, the window begins with whatever is left."""
    histories = Histories(log, ReadyMessages(), policy, record.plan, reach=math.inf, summary=log.summary)
    history = histories.as_recorded(replace(record.plan, cut=histories.oldest_cut))
    made = window_of(
        history, log, policy, ReplyRecord(record.settings, ceiling=record.ceiling), version=version, is_hashed=True
    )
    is_exact = made._record.digest == record.digest
    # The digest leaves out stand-in tools, and the second release sent none under a plain budget.
    is_exact = is_exact and not (history.request.stand_in_tools and record.settings.keep_user is None)
    return made._with(tokens=record.tokens if is_exact else made.tokens, exact=is_exact)
