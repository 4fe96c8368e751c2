"""``window`` and ``prune``."""

from collections import Counter
from itertools import groupby

import click
from rich.text import Text

from store.cli.common import NOT_NEGATIVE, confirm, existing, format_option, json_option, open_store, yes_option
from store.cli.terminal import ROLE_STYLES, console, counted, one_line, print_json, print_table, say
from store.formats import FormatName
from store.model.message import Message
from store.model.parts import ToolOutput, describe
from store.model.window import Window
from store.render.edits import MEANINGS

_BAR_WIDTH = 60
_BAR_FILLS = {"system": "█", "user": "▓", "assistant": "▒", "tool": "▚", "free": "·"}

_budget_option = click.option("--budget", type=NOT_NEGATIVE, required=True, metavar="N", help="In tokens.")


def _spans(positions: list[int]) -> str:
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
    shares["free"] = budget - made.tokens
    bar, legend, done = Text(), Text(), 0
    for name, fill in _BAR_FILLS.items():
        if shares[name]:
            style, done = ROLE_STYLES.get(name, "dim"), done + shares[name]
            bar.append(fill * (round(done / shares.total() * _BAR_WIDTH) - len(bar)), style)
            legend.append(f"{fill} {name} {shares[name]:,}   ", style)
    return Text("\n").join([bar, legend])


@click.command()
@click.argument("id")
@_budget_option
@format_option("--format", help="Whose request to make.")
@click.option(
    "--slack", type=float, default=0.25, show_default=True, help="The share of the budget that the cut moves by."
)
@click.option("--keep-outputs", type=NOT_NEGATIVE, metavar="N", help="Mask tool outputs, but for the newest N.")
@json_option
def window(id: str, budget: int, format: FormatName, slack: float, keep_outputs: int | None, as_json: bool) -> None:
    """Show what a model would be sent: what is kept, cut and edited. --json prints the request.

    \b
    Example:
      transcript-store window ticket-4711 --budget 4000 --format anthropic
    """
    chat = existing(open_store(), id)
    made = chat.window(budget, format=format, slack=slack, keep_outputs=keep_outputs)
    if as_json:
        print_json(made.request)
        return
    say(f"{made.tokens:,} of {budget:,} tokens, for {format}", "bold")
    console().print(_bar(made, budget))
    ahead = {position for position in made.positions if position is not None}
    cut = [entry.position for entry in chat.entries(stop=made.cut) if entry.position not in ahead]
    say(f"\nCut: {counted(len(cut), 'message')}, at {_spans(cut)}.\n" if cut else "\nNothing is cut.\n")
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
        say(f"This deletes {amount} of {id!r}, at {_spans([entry.position for entry in going])}.", errors=as_json)
        confirm(yes)
        count = chat.prune(budget, expect=made.version)
    if as_json:
        print_json({"deleted": count})
    else:
        say(
            f"Deleted {counted(count, 'message')}." if count else "The conversation fits, so there is nothing to prune."
        )
