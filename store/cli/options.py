"""What the commands share: their store, their options, and asking before a deletion."""

import difflib
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from typing import Any, TypeVar

import click
from msgspec import UNSET

from store.errors import NotFound, SchemaMissing
from store.formats import FORMATS
from store.model.results import ConversationInfo
from store.repository.conversation import Conversation
from store.repository.store import Store

Command = TypeVar("Command", bound=Callable[..., Any])

_MOST_IDS_COMPARED = 5_000

NOT_NEGATIVE = click.IntRange(min=0)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON for programs.")
yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask.")


def unset_if_missing(ctx: click.Context, param: click.Parameter, value: str | None) -> Any:
    return UNSET if value is None else value


def moment(ctx: click.Context, param: click.Parameter, text: str | None) -> datetime | None:
    """A date or a time, which is in UTC unless it names a zone."""
    if text is None:
        return None
    try:
        given = datetime.fromisoformat(text)
    except ValueError:
        raise click.BadParameter("give a date or a time, such as 2026-03-01 or 2026-03-01T09:00+01:00.") from None
    return given if given.tzinfo else given.replace(tzinfo=UTC)


owner_option = click.option("--owner", metavar="O", callback=unset_if_missing, help="Only this owner's.")


def limit_option(default: int) -> Callable[[Command], Command]:
    """The default limit applies only to tables, since a program that reads the JSON expects the whole answer."""
    return click.option("--limit", type=NOT_NEGATIVE, metavar="N", help=f"At most N. A table has {default} by default.")


def format_option(*names: str, help: str) -> Callable[[Command], Command]:
    return click.option(*names, type=click.Choice(FORMATS), default="anda", show_default=True, help=help)


def open_store(*, create: bool = False, migrate: bool = False) -> Store:
    """Only ``create`` makes a new database, and only ``migrate`` changes the schema of one that exists."""
    ctx = click.get_current_context()
    try:
        store = Store(ctx.obj, migrate=migrate)
    except SchemaMissing:
        if not create:
            raise
        store = Store(ctx.obj)
    return ctx.with_resource(store)


def existing(store: Store, id: str, owner: Any = UNSET) -> Conversation:
    chat = store.conversation(id, owner=owner, create=False)
    try:
        chat.info()
    except NotFound:
        ids = [info.id for info in store.conversations(owner=owner, limit=_MOST_IDS_COMPARED)]
        close = difflib.get_close_matches(id, ids) or [other for other in ids if id.lower() in other.lower()][:3]
        hint = f"Did you mean {' or '.join(map(repr, close))}?" if close else "`transcript-store list` shows the ids."
        raise NotFound(f"There is no conversation {id!r}. {hint}") from None
    return chat


def with_children(
    store: Store, infos: Iterable[ConversationInfo], depth: int = 0
) -> Iterator[tuple[ConversationInfo, int]]:
    """Yield each conversation and then its descendants, each with its depth."""
    for info in infos:
        yield info, depth
        yield from with_children(store, store.conversation(info.id).children(), depth + 1)


def confirm(yes: bool) -> None:
    try:
        agreed = yes or click.confirm("This cannot be undone. Go on?", err=True)
    except click.Abort:
        agreed = False
    if not agreed:
        raise click.ClickException("Nothing was deleted. Answer y, or pass --yes.")
