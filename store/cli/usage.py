"""``usage``."""

from importlib.util import find_spec
from typing import Any, get_args

import click
from msgspec.structs import astuple

from store.cli.common import existing, json_option, moment, open_store, owner_option
from store.cli.terminal import fields, print_json, print_table, say
from store.model.results import Grouping


@click.command()
@click.option("--by", type=click.Choice(get_args(Grouping)), help="A row for each of these. Otherwise, one total.")
@owner_option
@click.option("--conversation", metavar="ID", help="Only this conversation's.")
@click.option("--since", metavar="DATE", callback=moment, help="From this date or time on. It is UTC unless it says.")
@click.option("--until", metavar="DATE", callback=moment, help="Before this date or time.")
@json_option
def usage(by: Grouping | None, as_json: bool, **wanted: Any) -> None:
    """Show what was spent: requests, tokens and dollars.

    \b
    Example:
      transcript-store usage --by owner --since 2026-03-01 --until 2026-04-01
    """
    store = open_store()
    if wanted["conversation"] is not None:
        existing(store, wanted["conversation"], wanted["owner"])
    found = store.usage(by=by, **wanted)
    if as_json:
        print_json(list(map(fields, found)))
        return
    if not found:
        say("Nothing was spent.")
        return
    headings = [by or "", ">requests", ">unmetered", ">input", ">output", ">cache read", ">cache write", ">cost"]
    rows = [
        (one.key if by else "total", *astuple(one)[1:-1], None if one.cost is None else f"${one.cost:,.4f}")
        for one in found
    ]
    print_table([heading or " " for heading in headings], rows)
    if find_spec("genai_prices") is None:
        say("For costs, install transcript-store with its prices extra.", "dim")
    elif any(one.cost is None for one in found):
        say("A cost is missing where a model has no known price. --by model shows which.", "dim")
