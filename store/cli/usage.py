"""Where the tokens and the dollars went: ``stats``, ``usage`` and ``requests``."""

from importlib.util import find_spec
from typing import Any, get_args

import click
import msgspec
from msgspec.structs import asdict, astuple

from store import CacheMissStats, Grouping, Request, Spend, Store, ToolStats, WindowStats
from store.cli.options import (
    existing,
    json_option,
    limit_option,
    open_store,
    owner_option,
    period_options,
    print_rows,
    rows_to_fetch,
)
from store.cli.terminal import duration, json_of, local_time, print_json, print_table, say
from store.render.words import counted

_TOKEN_HEADINGS = [">input", ">output", ">cache read", ">cache write"]


@click.command()
@click.argument("id", required=False)
@click.option("--conversation", metavar="ID", help="The same as giving ID.")
@owner_option()
@period_options
@json_option
def stats(id: str | None, conversation: str | None, as_json: bool, **filters: Any) -> None:
    """Show where the tokens went, how the tools did and what broke the cache, in one conversation or in all.

    \b
    Example:
      transcript-store stats ticket-4711
    """
    id = conversation if id is None else id
    totals = _store_that_knows(id, filters["owner"]).stats(conversation=id, **filters)
    if as_json:
        print_json(msgspec.to_builtins(totals))
        return
    if not totals.roles:
        say("There are no messages.")
    tokens = sum(role.tokens for role in totals.roles)
    rows = [(*astuple(role), f"{role.tokens / tokens:.0%}") for role in totals.roles]
    _print_section("Tokens by role", ["role", ">messages", ">tokens", ">share"], rows)
    headings = ["tool", ">calls", ">failed", "no output", ">call tokens", ">output tokens", ">mean time", ">longest"]
    _print_section("Tools", headings, list(map(_tool_row, totals.tools)))
    headings = ["conversation", ">position", "tool", ">tokens"]
    _print_section("Largest outputs", headings, list(map(astuple, totals.largest_outputs)))
    headings = ["model", ">responses", *_TOKEN_HEADINGS]
    _print_section("Usage that the providers reported", headings, list(map(astuple, totals.models)))
    headings = ["model", ">requests", ">read from cache", ">median error", ">worst error"]
    _print_section("Recorded windows", headings, list(map(_window_row, totals.windows)))
    headings = ["cause", ">requests", ">not from cache", ">cost", ">of which extra"]
    _print_section("What broke the cache", headings, list(map(_miss_row, totals.cache_misses)))
    if totals.spend:
        _print_bill("model", totals.spend, "Requests")


def _store_that_knows(id: str | None, owner: Any) -> Store:
    """A conversation that was deleted is still known by its requests."""
    store = open_store()
    if id is not None and not store.requests(conversation=id, owner=owner, limit=1):
        existing(store, id, owner)
    return store


def _dollars(cost: float | None, *, is_complete: bool) -> str | None:
    return None if cost is None else f"{'' if is_complete else 'at least '}${cost:,.4f}"


def _miss_row(miss: CacheMissStats) -> tuple[object, ...]:
    costs = (_dollars(cost, is_complete=miss.is_complete) for cost in (miss.cost, miss.extra_cost))
    return miss.cause, miss.requests, miss.uncached_tokens, *costs


def _print_section(title: str, headings: list[str], rows: list[Any]) -> None:
    if rows:
        print_table(headings, rows, title)
        say("")


def _tool_row(tool: ToolStats) -> tuple[object, ...]:
    failed = None if tool.failure_rate is None else f"{tool.failure_rate:.0%}"
    counts = {"pending": tool.pending, "waiting": tool.waiting, "running": tool.running, "void": tool.void}
    unanswered = ", ".join(f"{count:,} {status}" for status, count in counts.items() if count) or None
    times = map(duration, (tool.mean_seconds, tool.longest_seconds))
    return tool.name, tool.calls, failed, unanswered, tool.call_tokens, tool.output_tokens, *times


def _window_row(windows: WindowStats) -> tuple[object, ...]:
    shares = (f"{share:.1%}" for share in (windows.cache_hit_rate, windows.median_error, windows.worst_error))
    return windows.model, windows.requests, *shares


@click.command()
@click.option("--by", type=click.Choice(get_args(Grouping)), help="A row for each of these. Otherwise, one total.")
@owner_option()
@click.option("--conversation", metavar="ID", help="Only this conversation's.")
@period_options
@json_option
def usage(by: Grouping | None, as_json: bool, **filters: Any) -> None:
    """Show what was spent: requests, tokens and dollars.

    \b
    Example:
      transcript-store usage --by owner --since 2026-03-01 --until 2026-04-01
    """
    spent = _store_that_knows(filters["conversation"], filters["owner"]).usage(by=by, **filters)
    if as_json:
        print_json([json_of(spend, is_complete=spend.is_complete) for spend in spent])
    elif spent:
        _print_bill(by, spent)
    else:
        say("Nothing was spent.")


def _print_bill(by: Grouping | None, spent: list[Spend], title: str | None = None) -> None:
    headings = [by or " ", ">requests", ">unmetered", ">failed", *_TOKEN_HEADINGS, ">cost"]
    print_table(headings, [_spend_row(spend.key if by else "total", spend) for spend in spent], title)
    unmetered, interrupted = sum(spend.unmetered for spend in spent), sum(spend.interrupted for spend in spent)
    if unmetered or interrupted:
        causes = {"reported no usage": unmetered, "broke off": interrupted}
        why = " and ".join(f"{counted(count, 'request')} {cause}" for cause, count in causes.items() if count)
        say(f"The bill is incomplete: {why}.", "yellow")
    if find_spec("genai_prices") is None:
        say("For costs, install transcript-store with its prices extra.", "dim")
    elif any(spend.cost is None for spend in spent):
        say("A cost is missing where a model has no known price. `usage --by model` shows which.", "dim")


def _spend_row(label: str | None, spend: Spend) -> tuple[object, ...]:
    tokens = spend.input_tokens, spend.output_tokens, spend.cache_read_tokens, spend.cache_write_tokens
    cost = _dollars(spend.cost, is_complete=spend.is_complete)
    return label, spend.requests, spend.unmetered, spend.failed, *tokens, cost


@click.command()
@owner_option()
@click.option("--conversation", metavar="ID", help="Only this conversation's.")
@click.option("--failed/--not-failed", default=None, help="Only those that failed, or only the others.")
@period_options
@limit_option()
@click.option("--after", metavar="CURSOR", help="Go on after the request that has this cursor in the JSON.")
@json_option
def requests(limit: int | None, as_json: bool, **filters: Any) -> None:
    """List the requests to models, newest first.

    \b
    Example:
      transcript-store requests --failed --since 2026-03-01
    """
    store = _store_that_knows(filters["conversation"], filters["owner"])
    listed = store.requests(limit=rows_to_fetch(limit, as_json), **filters)
    if as_json:
        print_json([json_of(r, usage=r.usage and asdict(r.usage), error=r.error and asdict(r.error)) for r in listed])
        return
    headings = ["time", "conversation", ">position", "model", ">seconds", ">input", ">output", ">cost"]
    rows = list(map(_request_row, listed))
    print_rows([*headings, "cache miss", "~outcome"], rows, limit, empty="No request matches.")


def _request_row(request: Request) -> tuple[object, ...]:
    used = request.usage
    if request.error:
        outcome = f"failed: {request.error}"
    else:
        outcome = "interrupted" if request.interrupted else "ok" if used else "no usage reported"
    return (
        *(local_time(request.made_at), request.conversation_id, request.position, request.model),
        None if request.seconds is None else f"{request.seconds:.1f}",
        *((used.input_tokens, used.output_tokens) if used else (None, None)),
        *(_dollars(request.cost, is_complete=not request.interrupted), request.cache_miss, outcome),
    )
