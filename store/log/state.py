"""What a framework or a host keeps beside the messages: values under a namespace and a key.

A large value of a conversation is cut into pieces, which go to the table of files. Its ``body`` is then a list of the
pieces of the JSON, with null for each that is a file. A checkpoint often differs from the last in one corner. The cuts
depend on the text around them, and not on their offsets, so the rest makes pieces that are stored already.
"""

import builtins
import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple, TypeAlias, TypeVar

import msgspec
from sqlalchemy import ClauseElement, ColumnElement, Table, bindparam, delete, null, select

from store.database import remains
from store.database.encoding import NewFile
from store.database.engine import Database
from store.database.schema import owner_state, state
from store.database.session import (
    CONVERSATION,
    ONE,
    Mode,
    Prepared,
    Session,
    adding,
    in_conversation,
    prepared,
    with_key,
)
from store.errors import DatabaseError, InvalidArgument, InvalidMessage, LimitExceeded
from store.log import files, rows
from store.log.conversations import read_head
from store.log.files import FileReader, with_files
from store.log.transaction import Scope, Transaction
from store.model import arguments
from store.model.json import MAX_PART_BYTES, dumps, escaped_size, loads, plain, too_large, utf8_size

T = TypeVar("T")
StateChanges: TypeAlias = Mapping[Any, Mapping[str, Any]]
"""For each namespace, the values to put under its keys. In place of a namespace, an owner's `State` has its own."""

_MOST_NAME_BYTES = 1_500  # With the longest id, that is what an entry of a PostgreSQL index can hold.
_LAST_CHARACTER = "\U0010ffff"
LARGE = 2**14
"""The length from which a value is cut. A smaller one would save less than its statements cost."""
_SHORTEST_PIECE = 2**11
_MOST_PIECES = 2**9
_STRINGS_TO_A_CUT = 16
_STRING = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"')
_decode_texts = msgspec.json.Decoder(list[str | None]).decode


class StateValue(NamedTuple):
    """A value as its columns hold it: JSON in ``body``, or bytes in ``data``."""

    namespace: str
    key: str
    body: str | None
    data: bytes | None


def _name(value: Any, what: str) -> str:
    """It may be empty."""
    return arguments.text(value, what) and arguments.name(value, what)


def checked_names(namespace: Any, key: Any) -> tuple[str, str]:
    names = _name(namespace, "namespace"), _name(key, "key")
    if sum(map(utf8_size, names)) > _MOST_NAME_BYTES:
        raise LimitExceeded(f"A namespace and its key may have {_MOST_NAME_BYTES:,} bytes together. Use their hashes.")
    return names


def state_value(namespace: Any, key: Any, value: Any) -> StateValue:
    names, what = checked_names(namespace, key), "The state's value"
    if isinstance(value, (bytes, bytearray, memoryview)):
        if len(data := bytes(value)) > MAX_PART_BYTES:
            raise too_large(what)
        return StateValue(*names, body=None, data=data)
    try:
        form = plain(value, what)[0]
    except InvalidMessage as error:
        raise InvalidArgument(str(error)) from error
    if isinstance(form, str) and escaped_size(form) > MAX_PART_BYTES:
        raise too_large(what)
    return StateValue(*names, body=dumps(form), data=None)


def values_of(changes: StateChanges | None, scope: Scope, owner: str = "") -> dict[str, list[StateValue]]:
    """What ``append(state=...)`` was given, checked and encoded, by owner. The conversation's own are under ``""``."""
    if changes is None:
        return {}
    if not isinstance(changes, Mapping) or not all(isinstance(values, Mapping) for values in changes.values()):
        raise InvalidArgument("state must be a dict of dicts: {namespace: {key: value}}.")
    by_owner: dict[str, list[StateValue]] = {}
    for place, values in changes.items():
        if not isinstance(place, State):
            encoded = {owner: [state_value(place, key, value) for key, value in values.items()]}
        elif isinstance(place._holder, str) and place._database is scope.database:
            encoded = values_of(values, scope, scope.access.named(place._holder))
        else:
            raise InvalidArgument("Only the state of an owner, from this store, can be put with an append.")
        by_owner |= {name: [*by_owner.get(name, ()), *new] for name, new in encoded.items() if new}
    return by_owner


def put_values(log: Transaction, values: dict[str, list[StateValue]]) -> None:
    for owner in sorted(values):  # Rows are locked in one order, so that two appends cannot deadlock.
        in_order = sorted(values[owner], key=lambda value: value[:2])
        Values(log.session, owner or log.id, of_owner=bool(owner)).change(in_order)
        remains.note(log.session, owner or log.head.owner)
        log.touch()


def _is_the_value(table: Table) -> ColumnElement[bool]:
    return with_key(table, CONVERSATION, bindparam("namespace"), bindparam("key"))


def _value_columns(table: Table) -> list[ColumnElement[Any]]:
    """An owner's state keeps each value in its row."""
    return [table.c.body, table.c.data, table.c.get("files", null())]


_GET = {table: Prepared(select(*_value_columns(table)).where(_is_the_value(table))) for table in (state, owner_state)}
_FILES_OF_VALUE = Prepared(select(state.c.files).where(_is_the_value(state)))


@prepared
def _has_files(dialect: str) -> ClauseElement:
    return select(ONE).where(files.names_files(state, dialect)).limit(ONE)


def _cut(json: str, shortest: int) -> Iterator[str]:
    """Around each long string, and after a few of the others."""
    start = 0
    for string in _STRING.finditer(json):
        opening, end = string.span()
        if end - opening >= shortest:
            yield json[start:opening]
            yield string[0]
            start = end
        elif end - start >= shortest and not zlib.crc32(json[end - 64 : end].encode()) % _STRINGS_TO_A_CUT:
            yield json[start:end]
            start = end
    yield json[start:]


def _end_of(prefix: str) -> str | None:
    """The first text that comes after all that begin with ``prefix``, if there is one."""
    if not (stem := prefix.rstrip(_LAST_CHARACTER)):
        return None
    # The code points after U+D7FF are halves of characters, which no key holds.
    return stem[:-1] + ("\ue000" if stem[-1] == "\ud7ff" else chr(ord(stem[-1]) + 1))


class Values:
    """The stored values of one conversation, or of one owner."""

    def __init__(self, session: Session, holder: str, *, of_owner: bool = False) -> None:
        self._session, self._holder, self._table = session, holder, owner_state if of_owner else state

    def stored(self, namespace: str, key: str) -> StateValue | None:
        def read() -> StateValue | None:
            row = self._session.row(_GET[self._table], conversation=self._holder, namespace=namespace, key=key)
            return None if row is None else self._joined(FileReader(self._session), namespace, key, *row)

        return with_files(read)

    def all(self) -> Iterator[StateValue]:
        """Each has a reader of its own, so that the files of only one are in memory at a time."""
        for row in rows.scan(self._session, self._table, self._holder):
            yield self._joined(FileReader(self._session), *map(row.get, (*StateValue._fields, "files")))

    def _joined(self, reader: FileReader, *columns: Any) -> StateValue:
        """From a row's columns, with ``files`` last, the value in one piece."""
        namespace, key, body, data, column = columns
        if column is None:
            return StateValue(namespace, key, body, data)
        reader.fetch([column])
        with suppress(ValueError):
            pieces = [reader.data(ref) for ref in files.refs_in(column)]
            if body is None:
                return StateValue(namespace, key, body=None, data=b"".join(pieces))
            if (texts := _decode_texts(body)).count(None) == len(pieces):
                pieces.reverse()
                body = "".join([pieces.pop().decode() if text is None else text for text in texts])
                return StateValue(namespace, key, body, data)
        raise self._damaged()

    def _row(self, value: StateValue) -> dict[str, Any]:
        """The columns for a value, whose files this stores."""
        session, id, body = self._session, self._holder, value.body
        row = {self._table.primary_key.columns[0].name: id, **value._asdict(), "files": None}
        if self._table is not state or len(body or value.data or "") < LARGE or not (head := read_head(session, id)):
            return row
        if body is None:
            return row | {"data": b"", "files": files.hold(session, id, head.owner, [NewFile.of(value.data or b"")])}
        shortest = max(_SHORTEST_PIECE, 2 ** len(body).bit_length() // _MOST_PIECES)
        pieces = list(filter(None, _cut(body, shortest)))
        new = [NewFile.of(piece.encode()) for piece in pieces if len(piece) >= shortest]
        texts = msgspec.json.encode([piece if len(piece) < shortest else None for piece in pieces]).decode()
        return row | {"body": texts, "files": files.hold(session, id, head.owner, new)}

    def get(self, namespace: str, key: str, default: Any) -> Any:
        value = self.stored(namespace, key)
        return default if value is None else self.decoded(value)

    def put(self, value: StateValue, *, if_absent: bool = False) -> bool:
        if not if_absent:
            self.change([value])
            return True
        if self._table is state and self._session.rows(_FILES_OF_VALUE, **self._key(value)):
            return False  # Its files would be stored for nothing.
        return bool(self._session.run(adding(self._table, self._session.dialect.name), **self._row(value)))

    def delete(self, namespace: str, key: str) -> bool:
        return bool(self.change([], deleted=[(namespace, key)]))

    def change(self, values: Sequence[StateValue], *, deleted: Sequence[tuple[str, str]] = ()) -> int:
        """Delete some values, and put others. Returns how many it deleted."""
        session, table, dialect = self._session, self._table, self._session.dialect.name
        # The old values may be the last to name their files.
        had_files = (
            table is state
            and session.rows(_has_files(dialect), conversation=self._holder)
            and any(session.value(_FILES_OF_VALUE, **self._key(names)) for names in chain(values, deleted))
        )
        count = sum(session.run(delete(table).where(with_key(table, self._holder, *names))) for names in deleted)
        session.each(adding(table, dialect, replaces=True), map(self._row, values))
        if had_files:
            files.update_holders(session, self._holder)
        return count

    def _key(self, names: Sequence[Any]) -> dict[str, str]:
        return {"conversation": self._holder, "namespace": names[0], "key": names[1]}

    def items(
        self, namespace: str, *, prefix: str, after: str | None, limit: int | None, reverse: bool
    ) -> list[tuple[str, Any]]:
        table, key = self._table, self._table.c.key
        query = select(key, *_value_columns(table)).where(with_key(table, self._holder, namespace))
        query = query.order_by(key.desc() if reverse else key).limit(limit)
        if prefix:
            query = query.where(key >= prefix)
        if (end := _end_of(prefix)) is not None:
            query = query.where(key < end)
        if after is not None:
            query = query.where(key < after if reverse else key > after)

        def read() -> list[tuple[str, Any]]:
            reader, page = FileReader(self._session), self._session.rows(query)
            reader.fetch(row[-1] for row in page if row[-1])
            return [(row.key, self.decoded(self._joined(reader, namespace, *row))) for row in page]

        return with_files(read)

    def keys(self, namespace: str) -> list[str]:
        return self._session.column(select(self._table.c.key).where(with_key(self._table, self._holder, namespace)))

    def namespaces(self) -> list[str]:
        query = select(self._table.c.namespace).distinct().where(in_conversation(self._table, self._holder))
        return self._session.column(query.order_by(self._table.c.namespace))

    def faults(self) -> list[str]:
        try:
            for value in self.all():
                self.decoded(value)
        except DatabaseError as error:
            return [str(error)]
        return []

    def decoded(self, value: StateValue) -> Any:
        if (value.body is None) != (value.data is None):
            with suppress(ValueError, RecursionError):
                return bytes(value.data or b"") if value.body is None else loads(value.body)
        raise self._damaged()

    def _damaged(self) -> DatabaseError:
        whose = "owner" if self._table is owner_state else "conversation"
        return DatabaseError(
            f"A value in the state of {whose} {self._holder!r} cannot be decoded. Put it again, or delete it."
        )


def owners(session: Session) -> list[str]:
    """Those who have any state."""
    return session.column(select(owner_state.c.owner).distinct().order_by(owner_state.c.owner))


class State:
    """JSON values or bytes, each under a namespace and a key. They belong to a conversation or to an owner."""

    def __init__(self, database: Database, holder: Scope | str) -> None:
        self._database, self._holder = database, holder

    def get(self, namespace: str, key: str, default: Any = None) -> Any:
        """The value, or ``default`` if there is none."""
        names = checked_names(namespace, key)
        return self._read(lambda values: values.get(*names, default), default)

    def put(self, namespace: str, key: str, value: Any, *, if_absent: bool = False) -> bool:
        """Set the value, and say whether that was done. With ``if_absent``, a value that is there stays."""
        encoded = state_value(namespace, key, value)
        return self._write(lambda values: values.put(encoded, if_absent=bool(if_absent)), create=True)

    def list(
        self,
        namespace: str,
        *,
        prefix: str = "",
        after: str | None = None,
        limit: int | None = None,
        reverse: bool = False,
    ) -> builtins.list[tuple[str, Any]]:
        """The keys that begin with ``prefix``, in order, each with its value. ``after`` is the last page's last key."""
        namespace, prefix = _name(namespace, "namespace"), _name(prefix, "prefix")
        after, limit = None if after is None else _name(after, "after"), arguments.count(limit, "limit")
        return self._read(
            lambda values: values.items(namespace, prefix=prefix, after=after, limit=limit, reverse=bool(reverse)), []
        )

    def namespaces(self) -> builtins.list[str]:
        """Those that hold a value, in order."""
        return self._read(Values.namespaces, [])

    def delete(self, namespace: str, key: str) -> bool:
        """Remove the value, and say whether there was one."""
        names = checked_names(namespace, key)
        return self._write(lambda values: values.delete(*names), create=False)

    def _read(self, read: Callable[[Values], T], if_missing: T) -> T:
        if isinstance(holder := self._holder, str):
            with self._database.session() as session:
                return read(Values(session, holder, of_owner=True))
        # In one snapshot, so that the id cannot pass to another owner between the check and the read.
        return holder.read(lambda session, head: read(Values(session, head.id)) if head else if_missing)

    def _write(self, write: Callable[[Values], bool], *, create: bool) -> bool:
        if isinstance(holder := self._holder, str):
            with self._database.session(Mode.WRITE) as session:
                if has_written := write(Values(session, holder, of_owner=True)):
                    remains.note(session, holder)
                return has_written
        with holder.transaction(create=create) as log:
            if has_written := log.exists and write(Values(log.session, log.id)):
                log.overwrote()
            return has_written
