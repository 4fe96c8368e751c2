"""Output. Stored text is shown, and never acts as an escape code or as markup."""

import errno
import re
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

import click
import msgspec
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from store.model.json import dumps

ROLE_STYLES = {"system": "magenta", "user": "green", "assistant": "cyan", "tool": "yellow"}
STATUS_STYLES = {"ok": "green", "error": "red", "pending": "yellow", "void": "dim", "waiting": "blue"}

_UNSEEN = "\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069"  # Controls, and what reverses the direction of text.
_ACTIVE = re.compile(f"[\x00-\x08\x0b-\x1f{_UNSEEN}\ud800-\udfff]")
_ACTIVE_IN_JSON = re.compile(f"[{_UNSEEN}]")
_WIDTH_IN_A_PIPE = 200


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError(errno.EPIPE, "The reader has gone")


def console(*, errors: bool = False) -> Console:
    made = _Console(stderr=errors, markup=False, highlight=False, emoji=False)
    if reconfigure := getattr(made.file, "reconfigure", None):
        reconfigure(errors="backslashreplace")
    if not made.is_terminal:
        made.width = _WIDTH_IN_A_PIPE
    return made


def visible(text: str) -> str:
    return _ACTIVE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str, length: int = 300) -> str:
    line = " ".join(text[: 4 * length].split())
    return visible(line if len(line) <= length and len(text) <= 4 * length else line[:length] + "…")


def say(text: str, style: str = "", *, errors: bool = False) -> None:
    console(errors=errors).print(Text(visible(text), style), soft_wrap=True)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def local_time(time: datetime | None) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M:%S}" if time else ""


def _cell(value: Any) -> Text:
    if isinstance(value, Text):
        return value
    return Text("-" if value is None else f"{value:,}" if isinstance(value, int) else one_line(str(value)))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[Any]], title: str | None = None) -> None:
    """A heading that begins with ``>`` is for numbers, and one that begins with ``~`` for text that may wrap."""
    table = Table(
        box=box.SIMPLE_HEAD, title=title, title_justify="left", title_style="bold", pad_edge=False, show_edge=False
    )
    for heading in headings:
        table.add_column(
            heading.lstrip(">~"),
            justify="right" if heading[0] == ">" else "left",
            overflow="fold",
            min_width=None if heading[0] == "~" else len(heading.lstrip(">")),
        )
    for row in rows:
        table.add_row(*map(_cell, row))
    console().print(table)


def print_json(value: Any) -> None:
    """One line of UTF-8, whatever the terminal's encoding."""
    text = dumps(value)
    if not text.isascii() or "\x7f" in text:
        text = _ACTIVE_IN_JSON.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
    click.echo(text.encode())


def fields(record: msgspec.Struct, **changed: Any) -> dict[str, Any]:
    """A result as JSON."""
    given = {**msgspec.structs.asdict(record), **changed}
    return {name: value.isoformat() if isinstance(value, datetime) else value for name, value in given.items()}


_LINES, _CHARACTERS = 8, 600


def folded(text: str, full: bool) -> Text:
    head = text if full else "\n".join(text[:_CHARACTERS].split("\n")[:_LINES])
    if len(text) - len(head) < 80:
        return Text(visible(text))
    return Text.assemble(visible(head), (f"\n… {len(text) - len(head):,} more characters (--full)", "dim italic"))
