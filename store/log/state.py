"""What a framework or a host keeps beside the messages: values under a namespace and a key."""

import builtins
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeAlias, TypeVar

from sqlalchemy import ClauseElement, ColumnElement, Table, bindparam, delete, exists, func, null, select

from store.database import remains
from store.database.engine import Database
from store.database.schema import owner_state, state
from store.database.session import ONE, Mode, Prepared, Session, conflicting_insert, in_conversation, prepared
from store.errors import DatabaseError, InvalidArgument, InvalidMessage, LimitExceeded
from store.log import pieces
from store.log.files import FileReader, names_files, update_holders, with_files
from store.log.transaction import Scope, Transaction
from store.model import arguments
from store.model.json import MAX_PART_BYTES, dumps, escaped_size, loads, plain, too_large, utf8_size

T = TypeVar("T")
StateChanges: TypeAlias = Mapping[Any, Mapping[str, Any]]
"""For each namespace, the values to put under its keys. In place of a namespace, an owner's `State` has its own."""

_MOST_NAME_BYTES = 1_500  # With the longest id, that is what an entry of a PostgreSQL index can hold.
_LAST_CHARACTER = "\U0010ffff"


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
        rows = sorted(values[owner], key=lambda value: value[:2])
        Values(log.session, owner or log.id, of_owner=bool(owner)).put_all(rows)
        remains.note(log.session, owner or log.head.owner)
        log.touch()


@prepared
def _putting(table: Table, dialect: str, *, if_absent: bool) -> ClauseElement:
    values: dict[str, Any] = {column.name: bindparam(column.name) for column in table.c}
    values[table.primary_key.columns[0].name] = bindparam("conversation")
    insert = conflicting_insert(table, dialect).values(values).inline()
    if if_absent:
        return insert.on_conflict_do_nothing()
    changes = {column.name: insert.excluded[column.name] for column in table.c if not column.primary_key}
    return insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=changes)


@prepared
def _getting(table: Table) -> ClauseElement:
    names = table.c.namespace == bindparam("namespace"), table.c.key == bindparam("key")
    return select(*_value_columns(table)).where(in_conversation(table), *names)


def _value_columns(table: Table) -> list[ColumnElement[Any]]:
    """An owner's state keeps each value in its row."""
    return [table.c.body, table.c.data, table.c.get("files", null())]


@prepared
def _has_files(dialect: str) -> ClauseElement:
    return select(ONE).where(names_files(state, dialect)).limit(ONE)


_FILES_OF_VALUE = Prepared(
    select(state.c.files).where(
        in_conversation(state), state.c.namespace == bindparam("namespace"), state.c.key == bindparam("key")
    )
)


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
        self._files = FileReader(session)

    def stored(self, namespace: str, key: str) -> StateValue | None:
        def read() -> StateValue | None:
            row = self._session.row(_getting(self._table), conversation=self._holder, namespace=namespace, key=key)
            return None if row is None else StateValue(namespace, key, *self.joined(*row))

        return with_files(read)

    def joined(self, *columns: Any) -> tuple[str | None, bytes | None]:
        """From a row's ``body``, ``data`` and ``files``, the first two of the value in one piece."""
        try:
            return pieces.joined(self._files, *columns)[:2]
        except ValueError:
            raise self._damaged() from None

    def get(self, namespace: str, key: str, default: Any) -> Any:
        value = self.stored(namespace, key)
        return default if value is None else self._decoded(value.body, value.data)

    def put(self, value: StateValue, *, if_absent: bool = False) -> bool:
        if if_absent and self._table is state and self._has(value):  # Its files would be stored for nothing.
            return False
        putting = _putting(self._table, self._session.dialect.name, if_absent=if_absent)
        with self._letting_go([value]):
            return bool(self._session.run(putting, **self._row(value)))

    def _has(self, value: StateValue) -> bool:
        return bool(
            self._session.rows(_FILES_OF_VALUE, conversation=self._holder, namespace=value.namespace, key=value.key)
        )

    def put_all(self, values: list[StateValue]) -> None:
        with self._letting_go(values):
            self._session.each(
                _putting(self._table, self._session.dialect.name, if_absent=False), map(self._row, values)
            )

    def _row(self, value: StateValue) -> dict[str, Any]:
        row = {"conversation": self._holder, **value._asdict()}
        if self._table is state:
            row |= pieces.stored(self._session, self._holder, value.body, value.data)._asdict()
        return row

    @contextmanager
    def _letting_go(self, values: list[StateValue]) -> Iterator[None]:
        """Around a write to the keys of ``values``, whose old values may be the last to name their files."""
        session, id = self._session, self._holder
        had_files = (
            self._table is state
            and session.rows(_has_files(session.dialect.name), conversation=id)
            and any(session.value(_FILES_OF_VALUE, conversation=id, namespace=v.namespace, key=v.key) for v in values)
        )
        yield
        if had_files:
            update_holders(session, id)

    def delete(self, namespace: str, key: str) -> bool:
        table = self._table
        is_the_value = in_conversation(table, self._holder), table.c.namespace == namespace, table.c.key == key
        with self._letting_go([StateValue(namespace, key, body=None, data=None)]):
            return bool(self._session.run(delete(table).where(*is_the_value)))

    def items(
        self, namespace: str, *, prefix: str, after: str | None, limit: int | None, reverse: bool
    ) -> list[tuple[str, Any]]:
        table, key = self._table, self._table.c.key
        query = select(key, *_value_columns(table)).where(in_conversation(table, self._holder))
        query = query.where(table.c.namespace == namespace).order_by(key.desc() if reverse else key).limit(limit)
        if prefix:
            query = query.where(key >= prefix)
        if (end := _end_of(prefix)) is not None:
            query = query.where(key < end)
        if after is not None:
            query = query.where(key < after if reverse else key > after)

        def read() -> list[tuple[str, Any]]:
            rows = self._session.rows(query)
            self._files.fetch(row[-1] for row in rows if row[-1])
            return [(key, self._decoded(*self.joined(*columns))) for key, *columns in rows]

        return with_files(read)

    def namespaces(self) -> list[str]:
        query = select(self._table.c.namespace).distinct().where(in_conversation(self._table, self._holder))
        return self._session.column(query.order_by(self._table.c.namespace))

    def has_any(self) -> bool:
        return bool(self._session.value(select(exists().where(in_conversation(self._table, self._holder)))))

    def faults(self) -> list[str]:
        table = self._table
        body, data, files = _value_columns(table)
        query = select(body, func.length(data), files).where(in_conversation(table, self._holder))
        try:
            for text, size, column in self._session.rows(query):
                self._files = FileReader(self._session)  # So that one value is in memory at a time.
                self._decoded(*self.joined(text, None if size is None else b"", column))
        except DatabaseError as error:
            return [str(error)]
        return []

    def _decoded(self, body: str | None, data: bytes | None) -> Any:
        if (body is None) != (data is None):
            with suppress(ValueError, RecursionError):
                return bytes(data or b"") if body is None else loads(body)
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
