"""What a model is sent: ``window``, ``prune`` and ``show --seen``."""

import json
from collections import Counter
from itertools import groupby
from typing import IO, Any

import click
from rich.text import Text

from store import Conversation, Entry, FormatName, NotFound, Policy, Window
from store.cli.options import NOT_NEGATIVE, confirm, existing, format_option, json_option, open_store, yes_option
from store.cli.terminal import ROLE_STYLES, console, folded, one_line, print_json, print_table, report, say
from store.model.parts import describe
from store.render.words import MEANINGS, counted, cut_from, speaker

_BAR_WIDTH = 60
_BAR_FILLS = {"system": "█", "user": "▓", "assistant": "▒", "tool": "▚", "other": "░", "free": "·"}

_budget_option = click.option("--budget", type=NOT_NEGATIVE, required=True, metavar="N", help="In tokens.")


def _read_tools(ctx: click.Context, param: click.Parameter, file: IO[bytes] | None) -> Any:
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
@click.option("--model", metavar="NAME", help="Count at this model's rates.")
@click.option("--keep-user", type=float, metavar="SHARE", help="The budget's share for the user's earlier words.")
@click.option("--cache/--no-cache", "--policy", help="Whether to place cache marks, as a Policy does.")
@click.option("--bring-back", type=float, metavar="SHARE", help="The budget's share for quotes of what was cut.")
@click.option("--recall", is_flag=True, help="Add the recall tool.")
@json_option
def window(id: str, budget: int, format: FormatName, as_json: bool, **options: Any) -> None:
    """Show what a model would be sent: what is kept, cut and edited. --json prints the request.

    \b
    Example:
      transcript-store window ticket-4711 --budget 4000 --format anthropic
    """
    chat = existing(open_store(), id)
    policy = Policy(budget, format, **{name: value for name, value in options.items() if value is not None})
    if as_json:
        print_json(chat.window(policy).request)
    else:
        _print_window(chat, chat.window(policy))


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
    chat, policy = existing(open_store(), id), Policy(budget, slack=0)
    window = chat.window(policy)
    count = 0
    if cut := cut_from(window, chat.entries(stop=window.cut)):
        amount = f"{counted(len(cut), 'message')} ({sum(entry.tokens for entry in cut):,} tokens)"
        say(f"This deletes {amount} of {id!r}, at {_spans(cut)}.", errors=as_json)
        confirm(yes)
        count = chat.prune(policy, expect=window.version)
    words = f"Deleted {counted(count, 'message')}." if count else "The conversation fits, so there is nothing to prune."
    report({"deleted": count}, words, as_json=as_json)


def print_seen(chat: Conversation, position: int, *, full: bool, as_json: bool) -> None:
    if (window := chat.seen(position)) is None:
        raise NotFound(f"Message {position} has no record of a window. Replies get one from send(), or with window=.")
    if not window.exact:
        why = "Messages have been changed or pruned since, or the policy had callbacks"
        say(f"{why}, so this differs from the request that was sent.", "yellow", errors=True)
    if as_json:
        print_json(window.request)
        return
    _print_window(chat, window)
    for at, message in zip(window.positions, window.messages, strict=True):
        heading = f"\n{one_line(message.role)} {'(added)' if at is None else f'#{at}'}\n"
        parts = (folded(describe(part), full=full) for part in message.content)
        console().print(Text(heading, ROLE_STYLES.get(message.role, "")) + Text("\n").join(parts), soft_wrap=True)


def _print_window(chat: Conversation, window: Window) -> None:
    of_budget = "" if window.budget is None else f" of {window.budget:,}"
    say(f"{window.tokens:,}{of_budget} tokens, for {window.format}", "bold")
    console().print(_bar(window))
    cut = cut_from(window, chat.entries(stop=window.cut))
    say(f"\nCut: {counted(len(cut), 'message')}, at {_spans(cut)}.\n" if cut else "\nNothing is cut.\n")
    rows = []
    for position, message, cost in zip(window.positions, window.messages, window.costs, strict=True):
        role = Text(one_line(message.role), ROLE_STYLES.get(message.role, ""))
        content = one_line(" ".join(map(describe, message.content)), 56)
        rows.append(("added" if position is None else position, role, cost, content))
    print_table([">position", "role", ">tokens", "~content"], rows, "Kept")
    if window.edits:
        say("")
        edits = [(edit.position, edit.kind, edit.call_id, MEANINGS[edit.kind]) for edit in window.edits]
        print_table([">position", "edit", "call id", "~meaning"], edits, "Edits")


def _bar(window: Window) -> Text:
    """Each speaker's share of the budget, with a legend below."""
    tokens = Counter[str](free=max(0, (window.budget or 0) - window.tokens))
    for message, cost in zip(window.messages, window.costs, strict=True):
        tokens[speaker(message)] += cost
    bar, legend, drawn = Text(), Text(), 0
    for name, fill in _BAR_FILLS.items():
        if tokens[name]:
            style = ROLE_STYLES.get(name, "dim")
            drawn += tokens[name]
            bar.append(fill * (round(drawn / tokens.total() * _BAR_WIDTH) - len(bar)), style)
            legend.append(f"{fill} {name} {tokens[name]:,}   ", style)
    return Text("\n").join([bar, legend])


def _spans(entries: list[Entry]) -> str:
    """Their positions, as in ``2-5, 9``."""
    neighbours = groupby(enumerate(entries), lambda numbered: numbered[1].position - numbered[0])
    runs = [[entry.position for _, entry in run] for _, run in neighbours]
    return ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
