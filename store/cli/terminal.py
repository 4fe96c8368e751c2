"""Printing. Stored text is shown, and never acts as an escape code or as markup."""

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

from store.render.words import gist
from store.transfer.output import exact_json

ROLE_STYLES = {"system": "magenta", "user": "green", "assistant": "cyan", "tool": "yellow"}

# Control characters, line separators, marks that reverse the direction of text, and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_WIDTH_IN_A_PIPE = 200
_FOLDED_LINES = 8
_FOLDED_CHARACTERS = 600
_LEAST_WORTH_FOLDING = 80


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError(errno.EPIPE, "The reader has gone")


def console(*, errors: bool = False) -> Console:
    out = _Console(stderr=errors, markup=False, highlight=False, emoji=False)
    if reconfigure := getattr(out.file, "reconfigure", None):
        reconfigure(errors="backslashreplace")
    if not out.is_terminal:
        out.width = _WIDTH_IN_A_PIPE
    return out


def visible(text: str) -> str:
    """Spells out each character that a terminal would act on."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str, length: int = 300) -> str:
    return visible(gist(text, length))


def folded(text: str, *, full: bool) -> Text:
    """The first lines of a long text, and how much more there is."""
    start = "\n".join(text[:_FOLDED_CHARACTERS].split("\n")[:_FOLDED_LINES])
    hidden = len(text) - len(start)
    if full or hidden < _LEAST_WORTH_FOLDING:
        return Text(visible(text))
    return Text.assemble(visible(start), (f"\n… {hidden:,} more characters (--full)", "dim italic"))


def say(text: str, style: str = "", *, errors: bool = False) -> None:
    console(errors=errors).print(Text(visible(text), style), soft_wrap=True)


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
    click.echo(exact_json(value))


def report(value: Any, words: str, *, as_json: bool) -> None:
    if as_json:
        print_json(value)
    else:
        say(words)


def duration(seconds: float | None) -> str | None:
    return None if seconds is None else f"{seconds:.2f} s"


def json_of(result: msgspec.Struct, **replaced: Any) -> dict[str, Any]:
    fields = msgspec.structs.asdict(result) | replaced
    return {name: value.isoformat() if isinstance(value, datetime) else value for name, value in fields.items()}
