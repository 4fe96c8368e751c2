"""Printing a window: where its tokens go, what is kept and cut, and every edit."""

from collections import Counter
from itertools import groupby

from rich.text import Text

from store.cli.terminal import ROLE_STYLES, console, counted, one_line, print_json, print_table, say
from store.cli.transcript import folded
from store.errors import NotFound
from store.model.message import Message
from store.model.parts import ToolOutput, describe
from store.model.window import Window
from store.render.edits import MEANINGS
from store.repository.conversation import Conversation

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
