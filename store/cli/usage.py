"""Where the tokens and the dollars went: ``stats`` and ``usage``."""

from importlib.util import find_spec
from typing import Any, get_args

import click
import msgspec
from msgspec.structs import astuple

from store import Grouping, Spend, ToolStats, WindowStats
from store.cli.options import date_option, existing, json_option, open_store, owner_option
from store.cli.terminal import json_of, print_json, print_table, say

_TOKEN_HEADINGS = [">input", ">output", ">cache read", ">cache write"]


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
    totals = store.stats(conversation=id)
    if as_json:
        print_json(msgspec.to_builtins(totals))
        return
    if not totals.roles:
        say("There are no messages.")
    tokens = sum(role.tokens for role in totals.roles)
    rows = [(*astuple(role), f"{role.tokens / tokens:.0%}") for role in totals.roles]
    _print_section("Tokens by role", ["role", ">messages", ">tokens", ">share"], rows)
    headings = ["tool", ">calls", ">failed", ">pending", ">call tokens", ">output tokens", ">mean wait", ">longest"]
    _print_section("Tools", headings, list(map(_tool_row, totals.tools)))
    headings = ["conversation", ">position", "tool", ">tokens"]
    _print_section("Largest outputs", headings, list(map(astuple, totals.largest_outputs)))
    headings = ["model", ">responses", *_TOKEN_HEADINGS]
    _print_section("Usage that the providers reported", headings, list(map(astuple, totals.models)))
    headings = ["model", ">requests", ">read from cache", ">median error", ">worst error"]
    _print_section("Recorded windows", headings, list(map(_window_row, totals.windows)))


def _print_section(title: str, headings: list[str], rows: list[Any]) -> None:
    if rows:
        print_table(headings, rows, title)
        say("")


def _tool_row(tool: ToolStats) -> tuple[object, ...]:
    failed = None if tool.failure_rate is None else f"{tool.failure_rate:.0%}"
    waits = (None if seconds is None else f"{seconds:.2f} s" for seconds in (tool.mean_seconds, tool.longest_seconds))
    return tool.name, tool.calls, failed, tool.pending, tool.call_tokens, tool.output_tokens, *waits


def _window_row(windows: WindowStats) -> tuple[object, ...]:
    shares = (f"{share:.1%}" for share in (windows.cache_hit_rate, windows.median_error, windows.worst_error))
    return windows.model, windows.requests, *shares


@click.command()
@click.option("--by", type=click.Choice(get_args(Grouping)), help="A row for each of these. Otherwise, one total.")
@owner_option()
@click.option("--conversation", metavar="ID", help="Only this conversation's.")
@date_option("--since", "From this date or time on. It is UTC unless it says.")
@date_option("--until", "Before this date or time.")
@json_option
def usage(by: Grouping | None, as_json: bool, **filters: Any) -> None:
    """Show what was spent: requests, tokens and dollars.

    \b
    Example:
      transcript-store usage --by owner --since 2026-03-01 --until 2026-04-01
    """
    store = open_store()
    if filters["conversation"] is not None:
        existing(store, filters["conversation"], filters["owner"])
    spent = store.usage(by=by, **filters)
    if as_json:
        print_json(list(map(json_of, spent)))
        return
    if not spent:
        say("Nothing was spent.")
        return
    headings = [by or " ", ">requests", ">unmetered", *_TOKEN_HEADINGS, ">cost"]
    print_table(headings, [_spend_row(spend.key if by else "total", spend) for spend in spent])
    if find_spec("genai_prices") is None:
        say("For costs, install transcript-store with its prices extra.", "dim")
    elif any(spend.cost is None for spend in spent):
        say("A cost is missing where a model has no known price. --by model shows which.", "dim")


def _spend_row(label: str | None, spend: Spend) -> tuple[object, ...]:
    tokens = spend.input_tokens, spend.output_tokens, spend.cache_read_tokens, spend.cache_write_tokens
    return label, spend.requests, spend.unmetered, *tokens, None if spend.cost is None else f"${spend.cost:,.4f}"
