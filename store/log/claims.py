"""Who may run a call: decisions, claims and their renewal, and the output that belongs to a claim.

All but a renewal happens under the conversation's lock.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace
from sqlalchemy import BigInteger, ClauseElement, ColumnElement, bindparam, literal_column, select, update

from store.database.encoding import encoded_messages, label, new_mark
from store.database.schema import COPIED, SPENT, CallRecord, messages, tool_calls, windows
from store.database.session import (
    CONVERSATION,
    ONE,
    ZERO,
    Prepared,
    Session,
    in_conversation,
    is_current,
    on_path,
    prepared,
    with_key,
)
from store.errors import Conflict, InvalidArgument, LimitExceeded, NotFound
from store.formats.extras import noted
from store.log import calls, writer
from store.log.conversations import Head
from store.log.messages import Location, damaged, entries_on, read_part
from store.log.transaction import Transaction, Turn
from store.model import arguments
from store.model.arguments import END
from store.model.message import Message
from store.model.parts import SKIPS, ToolCall, ToolOutput
from store.model.results import OPEN_STATUSES, Decision, Status, ToolExchange, as_time, place_in_token
from store.model.steps import Place, Placer, parse_ref

_LONGEST_REASON = 10_000
_CLOCKS = {
    "sqlite": "CAST((julianday('now') - 2440587.5) * 86400000000 AS INTEGER)",
    "postgresql": "CAST(extract(epoch FROM statement_timestamp()) * 1000000 AS BIGINT)",
}

_c, _m = tool_calls.c, messages.c


def _now(dialect: str) -> ColumnElement[int]:
    """By the database's clock, which is the one that all workers share."""
    return literal_column(_CLOCKS[dialect], BigInteger)


class Said(NamedTuple):
    """A message on the current path, without its content."""

    position: int
    nonce: int
    version: int
    role: str
    reply_position: int | None
    turn_position: int | None


def _newest(condition: ColumnElement[bool]) -> Prepared:
    query = select(*(_m[name] for name in Said._fields)).where(on_path(messages), condition)
    return Prepared(query.order_by(_m.position.desc()).limit(ONE))


_LAST, _LAST_REPLY = _newest(_m.role != literal_column("'system'")), _newest(_m.role == literal_column("'assistant'"))
_LAST_RECORDED = Prepared(
    select(windows.c.position).where(on_path(windows)).order_by(windows.c.position.desc()).limit(ONE)
)


class Latest(NamedTuple):
    """The last message that is no system message, and the last that is the assistant's."""

    last: Said | None
    reply: Said | None
    start: int = 0
    """Where the newest reply begins."""

    def has_overtaken(self, call: CallRecord) -> bool:
        """Whether the user has spoken since the call, or the model has replied again."""
        if self.last is None or self.reply is None or not self.start <= call.position <= self.reply.position:
            return True
        return (self.last.turn_position or 0) > call.position


def latest_of(session: Session, id: str) -> Latest:
    if (row := session.row(_LAST, conversation=id)) is None:
        return Latest(None, None)
    if (last := Said(*row)).role != "assistant" and (row := session.row(_LAST_REPLY, conversation=id)) is None:
        return Latest(last, None)
    reply = Said(*row)
    start = reply.position if reply.reply_position is None else reply.reply_position
    # Messages with no stop reason run on into the next. Only a window's record shows that the model was asked between.
    if start < reply.position and (recorded := session.row(_LAST_RECORDED, conversation=id)):
        start = max(start, recorded[0])
    return Latest(last, reply, start)


@prepared
def _open(dialect: str) -> ClauseElement:
    query = select(_now(dialect) - _c.renewed_at, tool_calls).where(calls.is_open(dialect))
    return query.where(_c.status != literal_column("'void'"))


def open_calls(session: Session, id: str) -> list[tuple[CallRecord, float]]:
    """Those that are not void, oldest first. Each comes with the seconds since its claim was last renewed."""
    rows = session.rows(_open(session.dialect.name), conversation=id)
    silent = [(CallRecord(*row), float("inf") if silence is None else silence / 10**6) for silence, *row in rows]
    return sorted(silent, key=lambda item: _place(item[0]))


def _place(call: CallRecord) -> Place:
    return call.position, call.part_index


def is_claimed(call: CallRecord) -> bool:
    return call.claim not in (None, COPIED, SPENT)


def is_approved(call: CallRecord) -> bool:
    """An approval that came with a copy was for the original."""
    return call.claim != COPIED and _has_approval(call)


def _has_approval(call: CallRecord) -> bool:
    return (decision := calls.read_decision(call.decision)) is not None and decision.approved


_IS_THE_CALL = with_key(tool_calls, CONVERSATION, bindparam("on"), bindparam("at"), bindparam("index"))
_RECORD = Prepared(select(tool_calls).where(_IS_THE_CALL))


@prepared
def _setting(dialect: str, *names: str, renews: bool) -> ClauseElement:
    values: dict[str, Any] = {name: bindparam(f"new_{name}") for name in names}
    return update(tool_calls).where(_IS_THE_CALL).values(values | ({"renewed_at": _now(dialect)} if renews else {}))


def _set(log: Transaction, call: CallRecord, *, renews: bool = False, **columns: Any) -> None:
    key = {"conversation": log.id, "on": call.branch, "at": call.position, "index": call.part_index}
    statement = _setting(log.session.dialect.name, *columns, renews=renews)
    log.session.run(statement, **key, **{f"new_{name}": value for name, value in columns.items()})


def set_status(log: Transaction, call: CallRecord, status: Status, **columns: Any) -> None:
    """Of a call that has no output."""
    _set(log, call, status=status, marked_status=status, **columns)
    log.raise_version()


def _record_at(log: Transaction, place: Place) -> CallRecord:
    return CallRecord(*log.session.row(_RECORD, conversation=log.id, on=0, at=place[0], index=place[1]))


def named(log: Transaction, call: ToolExchange | str) -> CallRecord:
    """The very call that an exchange or its token names."""
    token = call.token if isinstance(call, ToolExchange) else call
    if (place := place_in_token(token)) is None:
        raise InvalidArgument("call must be a ToolExchange, or its token as it was given. A ref or an id will not do.")
    log.must_exist()
    if (stored := calls.exchange_at(log.session, log.id, place)) is None or stored.token != token:
        raise Conflict(
            f"Conversation {log.id!r} has no such call now: it was replaced or changed, or the token is not its own. "
            "Nothing was changed. List the calls again."
        )
    return _record_at(log, place)


class Claim(msgspec.Struct, frozen=True):
    """The right to run a call. Whoever takes over a lost call has the same ``mark``, so either may answer it."""

    position: int
    mark: int
    version: int
    """The conversation's, when the claim was taken."""


def may_start(log: Transaction, call: CallRecord) -> bool:
    return call.status == "pending" and call.claim is None and not latest_of(log.session, log.id).has_overtaken(call)


def take(log: Transaction, call: CallRecord) -> Claim:
    mark = call.claim if call.claim is not None and is_claimed(call) else new_mark()
    _set(log, call, status="running", marked_status="running", claim=mark, started_at=log.head.next_time(), renews=True)
    log.touch()
    return Claim(call.position, mark, log.head.version)


def release(log: Transaction, call: CallRecord, handles_claims: set[int]) -> None:
    if call.status != "running" or call.claim not in handles_claims:
        raise Conflict("Only the handle that claimed a call can release it, and only while it has no output.")
    set_status(log, call, "waiting", claim=None, started_at=None, renewed_at=None, decision=None)


@prepared
def _renewing(dialect: str, *, is_aside: bool, gives_up: bool) -> ClauseElement:
    return update(tool_calls).where(*_holding(is_aside)).values(renewed_at=None if gives_up else _now(dialect))


def _holding(is_aside: bool) -> tuple[ColumnElement[bool], ...]:
    branch = _c.branch > ZERO if is_aside else is_current(tool_calls)
    return in_conversation(tool_calls), branch, _c.position == bindparam("at"), _c.claim == bindparam("mark")


def renew(session: Session, id: str, claim: Claim, *, gives_up: bool = False) -> None:
    """A claim that is given up is lost at once."""
    for is_aside in (False, True):
        statement = _renewing(session.dialect.name, is_aside=is_aside, gives_up=gives_up)
        if session.run(statement, conversation=id, at=claim.position, mark=claim.mark):
            return


_HOLDERS = [Prepared(select(tool_calls).where(*_holding(aside))) for aside in (False, True)]


def answer(log: Transaction, claim: Claim, output: ToolOutput) -> None:
    """Store ``output`` on the branch that holds the call, unless another output came first."""
    if (log.head.redacted_version or 0) > claim.version:
        raise Conflict(
            f"Conversation {log.id!r} was redacted while a tool ran, so its output was not stored. The error has it."
        )
    holders = (log.session.row(query, conversation=log.id, at=claim.position, mark=claim.mark) for query in _HOLDERS)
    if (row := next(filter(None, holders), None)) is None:
        raise NotFound(
            f"A call of conversation {log.id!r} was deleted while it ran, so its output was not stored. "
            "The error has it."
        )
    call = CallRecord(*row)
    if call.output_position is not None:
        return
    part = call_part(log.session, call)
    output = replace(output, name=part.name, call_id=part.call_id)
    (_answer_aside if call.branch else _answer_on_path)(log, call, output)


def call_part(session: Session, call: CallRecord) -> ToolCall:
    part = read_part(session, call.conversation_id, _place(call), call.branch)
    if not isinstance(part, ToolCall):
        raise damaged(call.conversation_id, *_place(call))
    return part


def _bound(output: ToolOutput, skips: int | None) -> Message:
    return Message("tool", [noted(output, {SKIPS: skips} if skips else {})])


def _answer_on_path(log: Transaction, call: CallRecord, output: ToolOutput) -> None:
    nearest = writer.End(open_calls=calls.answerable_by(log.session, log.id, [output]))
    skips = nearest.placer().skips_to(_place(call), output)
    if skips != 0:
        skips = writer.end_before(log.session, log.id, END).placer().skips_to(_place(call), output)
    log.add(encoded_messages(log.id, [_bound(output, skips)]))


def _answer_aside(log: Transaction, call: CallRecord, output: ToolOutput) -> None:
    placer, end = Placer(spelled=label), 0
    for entry in entries_on(log.session, log.head, call.reply_position, END, branch=call.branch):
        placer.place(entry.position, entry.message, entry.tokens, lambda part: False)
        end = entry.position + 1
    [encoded] = encoded_messages(log.id, [_bound(output, placer.skips_to(_place(call), output))])
    log.add_aside([encoded], Location(call.branch, end), placer=placer)
    status = "error" if output.is_error or encoded.parts[0].marked_error else "ok"
    _set(log, call, status=status, output_position=end, output_index=0, answered_at=encoded.record.created_at)


def decide(log: Transaction, call: CallRecord, approve: bool, *, by: str | None, reason: str | None) -> None:
    approve, by = arguments.flag(approve, "approve"), None if by is None else arguments.name(by, "by")
    if reason is not None and len(reason := arguments.text(reason, "reason")) > _LONGEST_REASON:
        raise LimitExceeded(f"A reason may have {_LONGEST_REASON:,} characters. Shorten it.")
    if obstacle := _obstacle_to_deciding(log, call):
        raise Conflict(f"This call of conversation {log.id!r} {obstacle}, so nothing was changed.")
    decision = calls.written_decision(Decision(approve, by, reason, as_time(log.head.next_time())))
    claim = SPENT if call.claim == SPENT else None
    set_status(log, call, "pending" if approve else "void", decision=decision, claim=claim, started_at=None)


def _obstacle_to_deciding(log: Transaction, call: CallRecord) -> str | None:
    if call.decision is not None and not (call.claim == COPIED and _has_approval(call)):
        return "has been decided already"
    if call.output_position is not None or is_claimed(call) or (call.claim == SPENT and call.status != "waiting"):
        return "has started already"
    if latest_of(log.session, log.id).has_overtaken(call):
        return "was overtaken by a later message"
    return "is void" if call.status == "void" else None


def mark(log: Transaction, ref: str, status: Status) -> None:
    status, place = arguments.status(status), parse_ref(arguments.text(ref, "ref"))
    if place is None or (exchange := calls.exchange_at(log.session, log.id, place)) is None:
        raise calls.no_such_call(log.id)
    _must_fit(exchange, status)
    if exchange.output is not None:
        calls.set_mark(log.session, log.id, place, status)
        log.raise_version()
        return
    call = _record_at(log, place)
    if is_claimed(call) or call.decision is not None:
        raise Conflict(f"Call {exchange.ref} has been claimed or decided, so it cannot be marked.")
    is_dropped = status == "void" and latest_of(log.session, log.id).has_overtaken(call)
    if call.status == "waiting" and status != "waiting" and not is_dropped:
        decide(log, call, status == "pending", by=None, reason=None)
    else:
        set_status(log, call, status)


def _must_fit(exchange: ToolExchange, status: Status) -> None:
    ref, output = exchange.ref, exchange.output
    if status == "running":
        raise InvalidArgument("Only a claim makes a call 'running'. Use claim.")
    if output is None:
        if status not in OPEN_STATUSES:
            raise InvalidArgument(f"Call {ref} has no output, so it cannot be {status!r}. Append its output first.")
    elif status in OPEN_STATUSES:
        raise InvalidArgument(f"Call {ref} has an output, so it cannot be {status!r}. It can only be 'ok' or 'error'.")
    elif output.is_error is not None and output.is_error != (status == "error"):
        raise InvalidArgument(f"The output of call {ref} has is_error={output.is_error}, so it cannot be {status!r}.")


def turn_at(head: Head, latest: Latest) -> Turn:
    return Turn(head.version, *(latest.reply[:2] if latest.reply else (-1, None)))


def is_taken(turn: Turn, repeatable: Collection[str], session: Session, head: Head) -> bool:
    """Whether there is a reply now that was not there then, or a repeatable call has lost its output since."""
    if (now := (latest := latest_of(session, head.id)).reply) is None:
        return False
    if now.nonce != turn.reply_nonce and (now.version > turn.version or now.position >= turn.reply_position):
        return True
    reopened = (call for call, _ in open_calls(session, head.id) if call.claim is not None)
    return any(call.name in repeatable and not latest.has_overtaken(call) for call in reopened)
