"""The options that several commands take, and the store and the conversations that those name."""

import difflib
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import click
from msgspec import UNSET

from store import EVERYONE, Conversation, InvalidArgument, NotFound, Store, formats
from store.cli.terminal import print_table, say
from store.render.words import metadata_in, time_in

Decorator: TypeAlias = Callable[[Callable[..., Any]], Callable[..., Any]]

_MOST_IDS_COMPARED = 5_000

_TABLE_ROWS = 50
NOT_NEGATIVE = click.IntRange(min=0)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON for programs.")
yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask.")


def owner_option(help: str = "Only this owner's.") -> Decorator:
    """Left out, it is ``UNSET``, since the store refuses ``None`` as an owner."""
    return click.option(
        "--owner", metavar="O", callback=lambda ctx, param, owner: UNSET if owner is None else owner, help=help
    )


def format_option(*names: str, help: str) -> Decorator:
    return click.option(*names, type=click.Choice(formats.FORMATS), default="anda", show_default=True, help=help)


def _parsed_by(parse: Callable[[Any], Any]) -> Callable[[click.Context, click.Parameter, Any], Any]:
    """A callback for an option, which stays ``None`` if it is left out."""

    def callback(ctx: click.Context, param: click.Parameter, value: Any) -> Any:
        try:
            return None if value in (None, ()) else parse(value)
        except InvalidArgument as error:
            raise click.BadParameter(str(error)) from None

    return callback


def date_option(name: str, help: str) -> Decorator:
    return click.option(name, metavar="DATE", callback=_parsed_by(time_in), help=help)


def period_options(command: Callable[..., Any]) -> Callable[..., Any]:
    command = date_option("--until", "Before this date or time.")(command)
    return date_option("--since", "From this date or time on. It is UTC unless it says.")(command)


metadata_option = click.option(
    "--metadata",
    metavar="KEY=VALUE",
    multiple=True,
    callback=_parsed_by(metadata_in),
    help="Only those with this JSON value or text.",
)


def limit_option(default: int = _TABLE_ROWS) -> Decorator:
    """The default limit applies only to tables, since a program that reads the JSON expects the whole answer."""
    return click.option("--limit", type=NOT_NEGATIVE, metavar="N", help=f"At most N. A table has {default} by default.")


def rows_to_fetch(limit: int | None, as_json: bool, default: int = _TABLE_ROWS) -> int | None:
    """One more than a table has by default, to learn whether there are more."""
    return limit if limit is not None or as_json else default + 1


def print_rows(
    headings: list[str], rows: list[Any], limit: int | None, *, empty: str, default: int = _TABLE_ROWS
) -> None:
    if not rows and limit != 0:
        say(empty)
    elif limit is None and len(rows) > default:
        print_table(headings, rows[:default])
        say(f"These are the first {default:,}. --limit N shows more.", "dim")
    else:
        print_table(headings, rows)


def confirm(yes: bool) -> None:
    try:
        agreed = yes or click.confirm("This cannot be undone. Go on?", err=True)
    except click.Abort:
        agreed = False
    if not agreed:
        raise click.ClickException("Nothing was deleted. Answer y, or pass --yes.")


def open_store(*, migrate: bool | Literal["always"] = False) -> Store:
    """The store that ``--db`` names. Only ``migrate`` makes a new database, or changes the schema of one."""
    ctx = click.get_current_context()
    return ctx.with_resource(Store(ctx.obj, migrate=migrate, owner=EVERYONE))


def existing(store: Store, id: str, owner: Any = UNSET) -> Conversation:
    """The conversation with this id. If there is none, the error suggests similar ids."""
    chat = store.conversation(id, owner=owner, create=False)
    try:
        chat.info(totals=False)
    except NotFound:
        ids = [info.id for info in store.conversations(owner=owner, limit=_MOST_IDS_COMPARED, totals=False)]
        close = difflib.get_close_matches(id, ids) or [other for other in ids if id.lower() in other.lower()][:3]
        hint = f"Did you mean {' or '.join(map(repr, close))}?" if close else "`transcript-store list` shows the ids."
        raise NotFound(f"There is no conversation {id!r}. {hint}") from None
    return chat
