"""Where the tokens and the dollars went: ``stats`` and ``usage``."""

from importlib.util import find_spec
from typing import Any, get_args

import click
import msgspec
from msgspec.structs import astuple

from store.cli.options import existing, json_option, moment, open_store, owner_option
from store.cli.terminal import fields, print_json, print_table, say
from store.model.reports import ToolStats
from store.model.results import Grouping


def _seconds(value: float | None) -> str | None:
    return None if value is None else f"{value:.2f} s"


def _tool_row(tool: ToolStats) -> tuple[object, ...]:
    failed = None if tool.failure_rate is None else f"{tool.failure_rate:.0%}"
    waits = _seconds(tool.mean_seconds), _seconds(tool.longest_seconds)
    return tool.name, tool.calls, failed, tool.pending, tool.call_tokens, tool.output_tokens, *waits


@click.command()
@click.argument("id", required=False)
@click.option("--conversation", metavar="ID", help="The same as giving ID.")
@json_option
def stats(id: str | None, conversation: str | None, as_json: bool) -> None:
    """Show where the tokens went and how the tools did, in one conversation or in all.

    \b
    Example:
      transcript-store stats ticket-4711
    """
    store, id = open_store(), conversation if id is None else id
    if id is not None:
        existing(store, id)
    found = store.stats(conversation=id)
    if as_json:
        print_json(msgspec.to_builtins(found))
        return
    if not found.roles:
        say("There are no messages.")
    total = sum(role.tokens for role in found.roles)
    tables = {
        "Tokens by role": (
            ["role", ">messages", ">tokens", ">share"],
            [(*astuple(role), f"{role.tokens / total:.0%}") for role in found.roles],
        ),
        "Tools": (
            ["tool", ">calls", ">failed", ">pending", ">call tokens", ">output tokens", ">mean wait", ">longest"],
            list(map(_tool_row, found.tools)),
        ),
        "Largest outputs": (
            ["conversation", ">position", "tool", ">tokens"],
            list(map(astuple, found.largest_outputs)),
        ),
        "Usage that the providers reported": (
            ["model", ">responses", ">input", ">output", ">cache read", ">cache write"],
            list(map(astuple, found.models)),
        ),
        "Recorded windows": (
            ["model", ">requests", ">read from cache", ">median error", ">worst error"],
            [
                (model, count, *(f"{share:.1%}" for share in shares))
                for model, count, *shares in map(astuple, found.windows)
            ],
        ),
    }
    for title, (headings, rows) in tables.items():
        if rows:
            print_table(headings, rows, title)
            say("")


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
