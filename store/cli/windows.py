"""What a model is sent: ``window``, ``prune`` and ``show --seen``."""

import json
from collections import Counter
from itertools import groupby
from typing import IO, Any

import click
from rich.text import Text

from store.cli.options import NOT_NEGATIVE, confirm, existing, format_option, json_option, open_store, yes_option
from store.cli.terminal import ROLE_STYLES, console, counted, folded, one_line, print_json, print_table, say
from store.errors import NotFound
from store.formats import FormatName
from store.model.message import Message
from store.model.parts import ToolOutput, describe
from store.model.window import Window
from store.render.words import MEANINGS
from store.repository.conversation import Conversation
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


_BAR_WIDTH = 60
_BAR_FILLS = {"system": "█", "user": "▓", "assistant": "▒", "tool": "▚", "free": "·"}


def spans(positions: list[int]) -> str:
    runs = [[at for _, at in run] for _, run in groupby(enumerate(positions), lambda pair: pair[1] - pair[0])]
    return ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)


def _speaker(message: Message) -> str:
    if any(isinstance(part, ToolOutput) for part in message.content):
        return "tool"
    return message.role if message.role in ROLE_STYLES else "user"


def _bar(made: Window, budget: int) -> Text:
    shares = Counter[str]()
    for message, cost in zip(made.messages, made.costs, strict=True):
        shares[_speaker(message)] += cost
    shares["free"] = max(0, budget - made.tokens)
    bar, legend, done = Text(), Text(), 0
    for name, fill in _BAR_FILLS.items():
        if shares[name]:
            style, done = ROLE_STYLES.get(name, "dim"), done + shares[name]
            bar.append(fill * (round(done / shares.total() * _BAR_WIDTH) - len(bar)), style)
            legend.append(f"{fill} {name} {shares[name]:,}   ", style)
    return Text("\n").join([bar, legend])


def print_window(chat: Conversation, made: Window) -> None:
    budget, format = made.budget, made.format
    limit = "" if budget is None else f" of {budget:,}"
    say(f"{made.tokens:,}{limit} tokens, for {format}", "bold")
    console().print(_bar(made, budget or 0))
    ahead = {position for position in made.positions if position is not None}
    cut = [entry.position for entry in chat.entries(stop=made.cut) if entry.position not in ahead]
    say(f"\nCut: {counted(len(cut), 'message')}, at {spans(cut)}.\n" if cut else "\nNothing is cut.\n")
    rows = [
        (
            "added" if at is None else at,
            Text(one_line(message.role), ROLE_STYLES.get(message.role, "")),
            cost,
            one_line(" ".join(map(describe, message.content)), 56),
        )
        for at, message, cost in zip(made.positions, made.messages, made.costs, strict=True)
    ]
    print_table([">position", "role", ">tokens", "~content"], rows, "Kept")
    if made.edits:
        say("")
        edits = [(edit.position, edit.kind, edit.call_id, MEANINGS[edit.kind]) for edit in made.edits]
        print_table([">position", "edit", "call id", "~meaning"], edits, "Edits")


def print_seen(chat: Conversation, position: int, full: bool, as_json: bool) -> None:
    if (made := chat.seen(position)) is None:
        raise NotFound(f"Message {position} has no record of a window. Replies get one from send(), or with window=.")
    if not made.exact:
        why = "Messages have been changed or pruned since, or the policy had callbacks"
        say(f"{why}, so this differs from the request that was sent.", "yellow", errors=True)
    if as_json:
        print_json(made.request)
        return
    print_window(chat, made)
    for at, message in zip(made.positions, made.messages, strict=True):
        heading = f"\n{one_line(message.role)} {'(added)' if at is None else f'#{at}'}\n"
        parts = (folded(describe(part), full) for part in message.content)
        console().print(Text(heading, ROLE_STYLES.get(message.role, "")) + Text("\n").join(parts), soft_wrap=True)
