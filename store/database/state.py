"""Values under a namespace and a key, which belong to a conversation or to an owner."""

from contextlib import suppress
from typing import Any

from sqlalchemy import ClauseElement, ColumnElement, Table, delete, exists, func, select

from store.database.dialect import conflicting_insert
from store.database.session import Session, given, statement
from store.database.tables import owner_state, state
from store.errors import DatabaseError
from store.model.json import loads

Stored = tuple[str | None, bytes | None]
"""A value as its columns hold it: JSON in ``body``, or bytes in ``data``."""

_LAST_CHARACTER = "\U0010ffff"


def _holder(table: Table) -> ColumnElement[str]:
    return table.primary_key.columns[0]


def _in_namespace(table: Table) -> list[ColumnElement[bool]]:
    return [_holder(table) == given("holder"), table.c.namespace == given("namespace")]


@statement
def _get(table: Table) -> ClauseElement:
    return select(table.c.body, table.c.data).where(*_in_namespace(table), table.c.key == given("key"))


@statement
def _put(table: Table, dialect: str, if_absent: bool) -> ClauseElement:
    values = {name: given(name) for name in ("namespace", "key", "body", "data")}
    insert = conflicting_insert(table, dialect).values({_holder(table).name: given("holder"), **values}).inline()
    if if_absent:
        return insert.on_conflict_do_nothing()
    changes = {"body": insert.excluded.body, "data": insert.excluded.data}
    return insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=changes)


@statement
def _delete(table: Table) -> ClauseElement:
    return delete(table).where(*_in_namespace(table), table.c.key == given("key"))


@statement
def _list(table: Table, reverse: bool, *wanted: str) -> ClauseElement:
    key = table.c.key
    conditions = {
        "first": key >= given("first"),
        "end": key < given("end"),
        "after": key < given("after") if reverse else key > given("after"),
    }
    query = select(key, table.c.body, table.c.data).where(*_in_namespace(table))
    query = query.where(*(conditions[name] for name in wanted if name in conditions))
    query = query.order_by(key.desc() if reverse else key)
    return query.limit(given("limit")) if "limit" in wanted else query


def _end_of(prefix: str) -> str | None:
    """The first text that comes after all that begin with ``prefix``, if there is one."""
    if not (stem := prefix.rstrip(_LAST_CHARACTER)):
        return None
    # The code points after U+D7FF are halves of characters, which no key holds.
    return stem[:-1] + ("\ue000" if stem[-1] == "\ud7ff" else chr(ord(stem[-1]) + 1))


class Values:
    """The values of one conversation, or of one owner."""

    def __init__(self, session: Session, holder: str, *, of_owner: bool = False) -> None:
        self._session, self._holder, self._table = session, holder, owner_state if of_owner else state

    def get(self, namespace: str, key: str, default: Any) -> Any:
        found = self._session.row(_get(self._table), holder=self._holder, namespace=namespace, key=key)
        return default if found is None else self._decoded(*found)

    def put(self, namespace: str, key: str, value: Stored, if_absent: bool = False) -> bool:
        query, (body, data) = _put(self._table, self._session.dialect.name, if_absent), value
        return bool(self._session.run(query, holder=self._holder, namespace=namespace, key=key, body=body, data=data))

    def put_all(self, changes: list[tuple[str, str, Stored]]) -> None:
        rows = (
            {"holder": self._holder, "namespace": namespace, "key": key, "body": body, "data": data}
            for namespace, key, (body, data) in changes
        )
        self._session.each(_put(self._table, self._session.dialect.name, False), rows)

    def delete(self, namespace: str, key: str) -> bool:
        return bool(self._session.run(_delete(self._table), holder=self._holder, namespace=namespace, key=key))

    def items(
        self, namespace: str, prefix: str, after: str | None, limit: int | None, reverse: bool
    ) -> list[tuple[str, Any]]:
        bounds = {"first": prefix or None, "end": _end_of(prefix), "after": after, "limit": limit}
        wanted = {name: value for name, value in bounds.items() if value is not None}
        rows = self._session.rows(
            _list(self._table, reverse, *wanted), holder=self._holder, namespace=namespace, **wanted
        )
        return [(key, self._decoded(body, data)) for key, body, data in rows]

    def namespaces(self) -> list[str]:
        return [namespace for (namespace,) in self._session.rows(_namespaces(self._table), holder=self._holder)]

    def check(self) -> None:
        """Raises `DatabaseError` if a value cannot be read."""
        for body, size in self._session.rows(_sizes(self._table), holder=self._holder):
            self._decoded(body, None if size is None else b"")

    def _decoded(self, body: str | None, data: bytes | None) -> Any:
        if (body is None) != (data is None):
            with suppress(ValueError, RecursionError):
                return bytes(data or b"") if body is None else loads(body)
        whose = "owner" if self._table is owner_state else "conversation"
        raise DatabaseError(
            f"A value in the state of {whose} {self._holder!r} cannot be decoded. Put it again, or delete it."
        )


@statement
def _namespaces(table: Table) -> ClauseElement:
    return select(table.c.namespace).distinct().where(_holder(table) == given("holder")).order_by(table.c.namespace)


@statement
def _sizes(table: Table) -> ClauseElement:
    return select(table.c.body, func.length(table.c.data)).where(_holder(table) == given("holder"))


@statement
def _owners() -> ClauseElement:
    return select(owner_state.c.owner).distinct().order_by(owner_state.c.owner)


def owners(session: Session) -> list[str]:
    """Those who have any state."""
    return [owner for (owner,) in session.rows(_owners())]


@statement
def _any_of_owner() -> ClauseElement:
    return select(exists().where(owner_state.c.owner == given("owner")))


def has_any(session: Session, owner: str) -> bool:
    return bool(session.row(_any_of_owner(), owner=owner)[0])
