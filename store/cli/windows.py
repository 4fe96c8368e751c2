"""``window`` and ``prune``."""

import json
from typing import IO, Any

import click

from store.cli.common import NOT_NEGATIVE, confirm, existing, format_option, json_option, open_store, yes_option
from store.cli.terminal import counted, print_json, say
from store.cli.window_view import print_window, spans
from store.formats import FormatName
from store.window.policy import Policy

_budget_option = click.option("--budget", type=NOT_NEGATIVE, required=True, metavar="N", help="In tokens.")


def _read_tools(context: click.Context, parameter: click.Parameter, file: IO[bytes] | None) -> Any:
    try:
        return file and json.load(file)
    except ValueError as error:
        raise click.BadParameter(f"the file is not JSON: {error}") from None


@click.command()
@click.argument("id")
@_budget_option
@format_option("--format", help="Whose request to make.")
@click.option(
    "--slack", type=float, default=0.25, show_default=True, help="The share of the budget that the cut moves by."
)
@click.option("--keep-outputs", type=NOT_NEGATIVE, metavar="N", help="Mask tool outputs, but for the newest N.")
@click.option("--system", metavar="TEXT", help="In place of the stored system prompt.")
@click.option("--tools", type=click.File("rb"), callback=_read_tools, help="A JSON list of the tools' definitions.")
@click.option("--policy", is_flag=True, help="Make the window of a Policy. Each option below implies this.")
@click.option("--model", metavar="NAME", help="Count at this model's rates.")
@click.option("--keep-user", type=float, metavar="SHARE", help="The budget's share for the user's earlier words.")
@click.option("--cache/--no-cache", default=None, help="Whether to place cache marks. A policy does by default.")
@click.option("--recall", is_flag=True, default=None, help="Add the recall tool.")
@json_option
def window(id: str, budget: int, format: FormatName, policy: bool, as_json: bool, **options: Any) -> None:
    """Show what a model would be sent: what is kept, cut and edited. --json prints the request.

    \b
    Example:
      transcript-store window ticket-4711 --budget 4000 --format anthropic
    """
    chat = existing(open_store(), id)
    given = {name: value for name, value in options.items() if value is not None}
    if policy or given.keys() & {"model", "keep_user", "cache", "recall"}:
        made = chat.window(Policy(budget, format, **given))
    else:
        made = chat.window(budget, format=format, **given)
    if as_json:
        print_json(made.request)
        return
    print_window(chat, made)


@click.command()
@click.argument("id")
@_budget_option
@yes_option
@json_option
def prune(id: str, budget: int, yes: bool, as_json: bool) -> None:
    """Delete for good the messages that a window of this budget leaves out.

    \b
    Example:
      transcript-store prune ticket-4711 --budget 50000
    """
    chat = existing(open_store(), id)
    made = chat.window(budget, slack=0)
    kept = set(made.positions)
    going = [entry for entry in chat.entries(stop=made.cut) if entry.position not in kept]
    count = 0
    if going:
        amount = f"{counted(len(going), 'message')} ({sum(entry.tokens for entry in going):,} tokens)"
        say(f"This deletes {amount} of {id!r}, at {spans([entry.position for entry in going])}.", errors=as_json)
        confirm(yes)
        count = chat.prune(budget, expect=made.version)
    if as_json:
        print_json({"deleted": count})
    else:
        say(
            f"Deleted {counted(count, 'message')}." if count else "The conversation fits, so there is nothing to prune."
        )
