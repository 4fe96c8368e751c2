"""From what a caller names as the database to an engine and its dialect."""

import os
import re
from typing import Any, TypeAlias

from sqlalchemy import URL, Connection, Engine, make_url
from sqlalchemy.exc import ArgumentError

from store.database import postgresql, sqlite
from store.database.async_engines import sync_engine_of
from store.database.dialect import Dialect, mapped_schema
from store.errors import InvalidArgument

Target: TypeAlias = str | os.PathLike[str] | URL | Engine | Connection

_SCHEME = re.compile(r"[A-Za-z][\w+]+://")
_CONNECTION_STRING = re.compile(r"://|(^|[\s;])(host|dbname|password) ?=", re.IGNORECASE)
_DIALECTS: dict[str, type[Dialect]] = {"sqlite": sqlite.SQLite, "postgresql": postgresql.PostgreSQL}


def url_of(target: Any) -> URL:
    if inner := sync_engine_of(target):
        target = inner.url
    if isinstance(target, str) and _SCHEME.match(target):
        try:
            target = make_url(target)
        except (ArgumentError, ValueError):
            # The cause would quote the password.
            raise InvalidArgument(
                "The database URL is not valid. Write postgresql://user:password@host/name."
            ) from None
        if "@" in (target.host or ""):
            raise InvalidArgument("The database URL has an @ in its password. Write that as %40.")
    if isinstance(target, URL):
        return target.set(drivername="postgresql") if target.get_backend_name() == "postgres" else target
    if not isinstance(target, (str, os.PathLike)) or not (path := os.fspath(target)):
        what = "empty text" if target == "" else f"a value of type {type(target).__name__}"
        raise InvalidArgument(f"A store takes a path, a URL, or SQLAlchemy's Engine or Connection, not {what}.")
    if _CONNECTION_STRING.search(path):  # It may hold a password, so it is not quoted.
        raise InvalidArgument(
            "The database is named by neither a path nor a bare URL. Write postgresql://user:password@host/name."
        )
    # Absolute, so that a later connection opens the same file from another working directory.
    return URL.create("sqlite", database=path if path == ":memory:" else os.path.abspath(os.path.expanduser(path)))


def make_engine(url: URL) -> Engine:
    """Whatever driver the URL names, we use our own."""
    backend = _checked(url.get_backend_name())
    try:
        return sqlite.make_engine(url) if backend == "sqlite" else postgresql.make_engine(url)
    except (ArgumentError, ValueError):
        remedy = "Check its options; a SQLite one is sqlite:///path."
        raise InvalidArgument(f"The URL of {describe(url)} is not valid. {remedy}") from None


def dialect_of(source: Engine | Connection) -> Dialect:
    engine = source.engine
    kind = _DIALECTS[_checked(engine.dialect.name)]
    if engine.dialect.driver not in kind.drivers or engine.dialect.is_async:
        raise InvalidArgument(
            f"The store cannot share an async or {engine.dialect.driver} connection. "
            f"Give it the URL, or an engine on {' or '.join(kind.drivers)}."
        )
    return kind(engine, mapped_schema(source))


def _checked(backend: str) -> str:
    if backend not in _DIALECTS:
        raise InvalidArgument(f"The store runs on SQLite and PostgreSQL, not on {backend}.")
    return backend


def describe(url: URL) -> str:
    """The database's name for an error message. A password can be in the query too, so that is left out."""
    if url.get_backend_name() == "sqlite" and not url.host:
        return url.database or ":memory:"
    return URL.create(url.get_backend_name(), url.username, None, url.host, url.port, url.database).render_as_string()
