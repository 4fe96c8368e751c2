"""``export``."""

import sys
from pathlib import Path
from typing import Any

import click
from msgspec import UNSET

from store.cli.common import NOT_NEGATIVE, existing, format_option, moment, open_store, owner_option
from store.cli.terminal import counted, say
from store.formats import FORMATS, FormatName, write
from store.model.json import loads
from store.render.html import render_html
from store.transfer.exporter import export_formats
from store.transfer.output import exact_json, written_to
from store.window.policy import Policy


def _pairs(ctx: click.Context, param: click.Parameter, given: tuple[str, ...]) -> dict[str, Any] | None:
    wanted = {}
    for key, has_value, text in (pair.partition("=") for pair in given):
        if not has_value:
            raise click.BadParameter("give a key and its value, such as reward=1.")
        try:
            wanted[key] = loads(text)
        except (ValueError, RecursionError):
            wanted[key] = text
    return wanted or None


@click.command()
@click.argument("ids", nargs=-1, metavar="[ID]...")
@click.option(
    "--format",
    type=click.Choice([*export_formats(), "html"]),
    default="anda",
    show_default=True,
    help="What to write.",
)
@click.option("--output", "-o", type=click.Path(path_type=Path), help="A file, or for html a folder, to write.")
@owner_option
@click.option("--since", metavar="DATE", callback=moment, help="Only those last changed then or later.")
@click.option("--until", metavar="DATE", callback=moment, help="Only those last changed before then.")
@click.option(
    "--metadata", metavar="KEY=VALUE", multiple=True, callback=_pairs, help="Only those with this JSON value or text."
)
@click.option("--budget", type=NOT_NEGATIVE, metavar="N", help="For html: also show what a model sees at this budget.")
@format_option("--for", "provider", help="With --budget: whose window to show.")
def export(
    ids: tuple[str, ...], format: Any, output: Path | None, budget: int | None, provider: FormatName, **wanted: Any
) -> None:
    """Write conversations as JSON, as an archive that loses nothing, as ATIF, for fine-tuning, or as HTML.

    \b
    Example:
      transcript-store export ticket-4711 --format html --budget 4000 > ticket.html
      transcript-store export --format html -o pages
      transcript-store export --format archive -o backup.jsonl
      transcript-store export --owner u42 > u42.jsonl
    """
    is_filtered = any(wanted[name] for name in ("since", "until", "metadata"))
    is_one = len(ids) == 1 and not is_filtered
    if budget is not None and format != "html":
        raise click.UsageError("--budget goes with --format html. `window --json` prints a request that fits a budget.")
    if format == "html" and not (is_one or output):
        raise click.UsageError("Name a conversation, or with -o a folder for the pages of several.")
    if format in FORMATS and not (ids or output or is_filtered) and wanted["owner"] is UNSET:
        raise click.UsageError("Name a conversation, or an --owner; or with -o a file for all of them.")
    store, file = open_store(), output or sys.stdout.buffer
    chats = [existing(store, id, wanted["owner"]) for id in ids]
    policy = None if budget is None else Policy(budget, provider, keep_user=0, cache=False)
    wanted["ids"] = ids or None
    if format == "html" and output and not (is_one and output.suffix.lower() in (".html", ".htm")):
        from store.render.site import write_site  # The template engine is slow to import.

        chosen = store.preview_export(**wanted, children=False)
        count = write_site(store, chosen, output, policy, owner=wanted["owner"])
        output /= "index.html"
    elif is_one and format in (*FORMATS, "html"):
        [chat], count = chats, 1
        whole = render_html(chat, policy).encode() if format == "html" else exact_json(write(format, chat.messages()))
        with written_to(file) as out:
            out(whole + b"\n")
    else:
        count = store.export(file, format=format, **wanted)
    sys.stdout.buffer.flush()
    if output:
        say(f"Exported {counted(count, 'conversation')} to {output}.", errors=True)
