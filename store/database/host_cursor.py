"""Running our statements through a host's SQLAlchemy connection, so that its listeners and its log see them."""

from collections.abc import Iterable
from typing import Any

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError


class HostCursor:
    """The part of a driver's cursor that a `Session` uses. It raises the driver's own errors."""

    def __init__(self, host: Connection) -> None:
        self._host = host
        self.connection: Any = host.connection.dbapi_connection
        self.rowcount = -1
        self.description: object = None
        self._rows: list[Any] = []

    def execute(self, sql: str, values: Any = None) -> "HostCursor":
        return self._run(sql, None if values is None else [values])

    def executemany(self, sql: str, values: Iterable[Any]) -> "HostCursor":
        return self._run(sql, many) if (many := list(values)) else self

    def fetchall(self) -> list[Any]:
        return self._rows

    def _run(self, sql: str, many: list[Any] | None) -> "HostCursor":
        values: Any = many and [tuple(one) if type(one) is list else one for one in many]
        # Without no_parameters, psycopg would take a % in fixed SQL for a placeholder.
        options = {"no_parameters": many is None, "stream_results": False}
        try:
            result = self._host.exec_driver_sql(sql, values, options)
            self.rowcount = result.rowcount
            self.description = result.keys() if result.returns_rows else None
            self._rows = list(map(tuple, result.all())) if result.returns_rows else []
        except DBAPIError as error:
            if error.orig is None:
                raise
            raise error.orig from None  # SQLAlchemy's error quotes the values, which are a conversation's content.
        return self
