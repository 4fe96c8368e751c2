"""The ledger of what was spent: a row for each request to a model, and sums of those rows."""

from collections.abc import Iterable
from typing import Any

import msgspec
from sqlalchemy import BigInteger, ClauseElement, ColumnElement, case, cast, func, literal_column, null, select, update

from store.database.codec import decode_text, encode_text
from store.database.declaring import Record
from store.database.records import Encoded
from store.database.session import Session, given, own, statement
from store.database.tables import MessageRecord, SpendRecord, spend
from store.model.message import Usage
from store.model.results import Grouping, as_time

_DAY = 86_400 * 10**6
_s = spend.c


class Period(msgspec.Struct, frozen=True):
    """Whose rows to add up, and from when. ``None`` matches everything."""

    owner: str | None = None
    conversation: str | None = None
    since: int | None = None
    until: int | None = None

    def values(self) -> dict[str, Any]:
        return {name: value for name, value in msgspec.structs.asdict(self).items() if value is not None}


def within(columns: Any, time: ColumnElement[int], wanted: Iterable[str]) -> list[ColumnElement[bool]]:
    """The conditions for those fields of a `Period` that are ``wanted``."""
    conditions = {
        "owner": columns.owner == given("owner"),
        "conversation": columns.conversation_id == given("conversation"),
        "since": time >= given("since"),
        "until": time < given("until"),
    }
    return [conditions[name] for name in wanted]


def spend_records(appended: list[Encoded], owner: str | None, now: int) -> list[SpendRecord]:
    """One for each message with a usage, and one for each reply that ends without any."""
    records = []
    for number, one in enumerate(appended, 1):
        message = one.message
        if message.usage is None:
            if message.role != "assistant":
                continue
            if message.stop_reason is None and number < len(appended) and appended[number].message.role == "assistant":
                continue
        records.append(_spend_record(one.record, owner, now))
    return records


def _spend_record(message: MessageRecord, owner: str | None, now: int) -> SpendRecord:
    return SpendRecord(
        conversation_id=message.conversation_id,
        spent_at=now,
        nonce=message.nonce,
        owner=owner,
        model=message.model,
        input_tokens=message.input_tokens,
        output_tokens=message.output_tokens,
        cache_read_tokens=message.cache_read_tokens,
        cache_write_tokens=message.cache_write_tokens,
    )


def add(session: Session, records: list[SpendRecord]) -> None:
    session.dialect.insert(session, spend, records)


_REPORTED = ("model", *Usage.__struct_fields__)


@statement
def _correct() -> ClauseElement:
    values = {name: given(f"new_{name}") for name in _REPORTED}
    return update(spend).where(own(spend), _s.nonce == given("reply")).values(values)


def correct(session: Session, nonce: int | None, record: SpendRecord) -> bool:
    """Give a reply's row the model and the counts of ``record``. Returns whether it has a row."""
    values = {f"new_{name}": getattr(record, name) for name in _REPORTED}
    return bool(session.run(_correct(), conversation=record.conversation_id, reply=nonce, **values))


@statement
def _misattributed() -> ClauseElement:
    return select(func.count()).where(own(spend), _s.owner.is_distinct_from(given("owner")))


def misattributed(session: Session, id: str, owner: str | None) -> int:
    """How many of a conversation's rows name another owner than ``owner``."""
    return int(session.row(_misattributed(), conversation=id, owner=owner)[0])


@statement
def _attribute() -> ClauseElement:
    return update(spend).where(own(spend)).values(owner=given("rightful"))


def attribute(session: Session, id: str, owner: str | None) -> None:
    session.run(_attribute(), conversation=id, rightful=owner)


class Subtotal(Record):
    """Requests to one model whose inputs are in one band of sizes."""

    key: Any
    model: str | None
    requests: int
    metered: int
    first_at: int
    last_at: int
    largest_input: int
    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int


def _number(value: int) -> ColumnElement[int]:
    return literal_column(str(value), BigInteger)


@statement
def _subtotals(by: Grouping | None, bands: tuple[int, ...], slot: int | None, *wanted: str) -> ClauseElement:
    keys = {"model": _s.model, "owner": _s.owner, "conversation": _s.conversation_id}
    key = _s.spent_at // _number(_DAY) if by == "day" else keys.get(by or "")
    groups: list[Any] = [_s.model] if key is None or by == "model" else [key, _s.model]
    size = func.coalesce(_s.input_tokens, _number(0))
    if bands:
        groups.append(case(*((size <= _number(top), _number(number)) for number, top in enumerate(bands))))
    sums = [cast(func.coalesce(func.sum(_s[name]), _number(0)), BigInteger) for name in Usage.__struct_fields__]
    query = select(
        (null() if key is None else key).label("key"),
        _s.model,
        func.count(),
        func.count(_s.input_tokens),
        func.min(_s.spent_at),
        func.max(_s.spent_at),
        func.max(size),
        *sums,
    ).where(*within(_s, _s.spent_at, wanted))
    if slot is not None:
        query = query.where(_s.model == given("model"))
        groups.append(_s.spent_at // _number(slot))
    return query.group_by(*groups)


def subtotals(session: Session, period: Period, by: Grouping | None, bands: tuple[int, ...]) -> list[Subtotal]:
    """``bands`` are the largest input of each band of sizes, in ascending order."""
    values = period.values()
    return _decoded(session.rows(_subtotals(by, bands, None, *values), **values), by)


def subtotals_by_slot(
    session: Session, period: Period, by: Grouping | None, bands: tuple[int, ...], model: str, slot: int
) -> list[Subtotal]:
    """The `subtotals` of one model, for each ``slot`` of so many microseconds."""
    values = period.values()
    return _decoded(session.rows(_subtotals(by, bands, slot, *values), model=encode_text(model), **values), by)


def _decoded(rows: list[Any], by: Grouping | None) -> list[Subtotal]:
    found = [Subtotal(*row) for row in rows]
    for one in found:
        one.model = one.model and decode_text(one.model)
        if by == "model":
            one.key = one.model
        elif by == "day":
            one.key = as_time(one.key * _DAY).date().isoformat()
    return found
