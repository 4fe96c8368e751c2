"""Reading conversations: ``list``, ``show``, ``calls`` and ``search``."""

import contextlib
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from typing import Any, get_args

import click
from rich.console import Console, Group
from rich.live import Live
from rich.padding import Padding
from rich.text import Text

from store.cli.options import NOT_NEGATIVE, existing, json_option, limit_option, open_store, owner_option, with_children
from store.cli.terminal import (
    ROLE_STYLES,
    STATUS_STYLES,
    console,
    counted,
    fields,
    folded,
    local_time,
    one_line,
    print_json,
    print_table,
    say,
    visible,
)
from store.cli.windows import print_seen
from store.errors import NotFound
from store.formats import write
from store.model.json import as_text
from store.model.parts import AnyPart, Part, Reasoning, ToolCall, ToolOutput, describe, output_text, part_to_json
from store.model.parts import Text as TextPart
from store.model.results import ConversationInfo, Draft, Entry, Status, ToolExchange
from store.model.steps import make_ref
from store.repository.conversation import Conversation
from store.repository.store import Store

_TABLE_ROWS = 50
_LIST_ROWS = 1_000
_AROUND = 5


def _to_fetch(limit: int | None, as_json: bool, most: int = _TABLE_ROWS) -> int | None:
    return limit if limit is not None or as_json else most + 1


def _table(headings: list[str], rows: list[Any], limit: int | None, nothing: str, most: int = _TABLE_ROWS) -> None:
    if not rows and limit != 0:
        say(nothing)
        return
    print_table(headings, rows if limit is not None else rows[:most])
    if limit is None and len(rows) > most:
        say(f"These are the first {most:,}. --limit N shows more.", "dim")


@click.command("list")
@owner_option
@limit_option(_LIST_ROWS)
@json_option
def list_(owner: Any, limit: int | None, as_json: bool) -> None:
    """List the conversations, last changed first, each with its children.

    \b
    Example:
      transcript-store list --owner u42 --limit 20
    """
    store = open_store()
    found = store.conversations(owner=owner, limit=_to_fetch(limit, as_json, _LIST_ROWS))
    if as_json:
        print_json([_info_json(store, info) for info in found])
        return
    rows = [
        (
            Text("  " * (depth - 1) + "↳ " * bool(depth) + one_line(one.id)),
            one.owner,
            one.title,
            one.messages,
            one.tokens,
            local_time(one.updated_at),
        )
        for one, depth in with_children(store, found)
    ]
    _table(
        ["id", "owner", "~title", ">messages", ">tokens", "changed"],
        rows,
        limit,
        "There are no conversations.",
        _LIST_ROWS,
    )


def _info_json(store: Store, info: ConversationInfo) -> dict[str, Any]:
    """The keys about children appear only where there are any."""
    shown = fields(info)
    for name in ("parent", "child_name", "parent_call") if info.parent is None else ():
        del shown[name]
    if children := store.conversation(info.id).children():
        shown["children"] = [_info_json(store, child) for child in children]
    return shown


@click.command()
@click.argument("id")
@click.option("--around", type=NOT_NEGATIVE, metavar="POSITION", help=f"Only this message, and {_AROUND} on each side.")
@click.option("--last", type=NOT_NEGATIVE, metavar="N", help="Only the last N messages.")
@click.option("--full", is_flag=True, help="Do not fold long outputs.")
@click.option("--follow", "-f", is_flag=True, help="Go on showing messages as they are written, until Ctrl-C.")
@click.option("--seen", type=NOT_NEGATIVE, metavar="POSITION", help="What the model saw when it wrote this reply.")
@json_option
def show(
    id: str, around: int | None, last: int | None, full: bool, follow: bool, seen: int | None, as_json: bool
) -> None:
    """Show a conversation's messages.

    \b
    Example:
      transcript-store show ticket-4711 --last 10 --follow
    """
    if around is not None and (follow or last is not None):
        raise click.UsageError("--around does not go with --last or --follow.")
    if seen is not None and (follow or last is not None or around is not None):
        raise click.UsageError("--seen does not go with --around, --last or --follow.")
    chat, out = existing(open_store(), id), console()
    if seen is not None:
        print_seen(chat, seen, full, as_json)
        return
    end = sum(entry.position + 1 for entry in chat.entries(last=1))
    if around is not None:
        entries = chat.entries(start=max(0, around - _AROUND), stop=around + _AROUND + 1)
        if not entries:
            raise click.ClickException(f"Conversation {id!r} has no message near position {around}.")
    else:
        entries = chat.entries(last=last, stop=end)
    if as_json and not follow:
        print_json(list(map(_entry_json, entries)))
        return
    notes = {} if as_json else call_notes(chat)
    with contextlib.suppress(KeyboardInterrupt):
        for entry in entries:
            if as_json:
                print_json(_entry_json(entry))
            else:
                print_entry(out, entry, full=full, notes=notes, alternative=which_alternative(chat, entry))
        if follow:
            if as_json:
                for news in chat.follow(end):
                    if isinstance(news, Entry):
                        print_json(_entry_json(news))
            else:
                print_as_written(out, chat, end, full=full)
                say("The conversation was deleted.", "dim")
            return
    for child in () if as_json else chat.children():
        if child.parent_call is None:
            out.print(child_line(child), soft_wrap=True)


def _entry_json(entry: Entry) -> dict[str, Any]:
    return fields(entry, message=write("anda", [entry.message])["messages"][0])


@click.command()
@click.argument("call_id", required=False)
@click.option("--conversation", metavar="ID", help="Only in this conversation, and oldest first.")
@click.option("--name", metavar="N", help="Only calls of this tool.")
@click.option("--status", type=click.Choice(get_args(Status)), help="Only calls in this state.")
@owner_option
@limit_option(_TABLE_ROWS)
@click.option("--full", is_flag=True, help="With CALL_ID, do not fold long outputs.")
@json_option
def calls(
    call_id: str | None,
    conversation: str | None,
    owner: Any,
    limit: int | None,
    full: bool,
    as_json: bool,
    **wanted: Any,
) -> None:
    """Find tool calls, newest first. With CALL_ID, show their arguments and outputs.

    \b
    Example:
      transcript-store calls toolu_01A
      transcript-store calls --status pending
    """
    store = open_store()
    wanted["limit"] = limit if call_id is not None else _to_fetch(limit, as_json)
    if conversation is None:
        found = store.tool_calls(call_id, owner=owner, **wanted)
    else:
        found = existing(store, conversation, owner).tool_calls(call_id, **wanted)
    if call_id is not None and not found:
        raise click.ClickException(f"No call has the id {call_id!r}. `transcript-store calls` shows the newest.")
    if as_json:
        print_json(
            [fields(one, call=part_to_json(one.call), output=one.output and part_to_json(one.output)) for one in found]
        )
    elif call_id is not None:
        for one in found:
            _print_exchange(one, store.conversation(one.conversation_id).children(), full)
        say(f"{counted(len(found), 'call')} with this id.", "dim")
    else:
        headings = ["conversation", ">position", "call id", "tool", "status", "~arguments"]
        rows = [
            (
                one.conversation_id,
                one.position,
                one.call.call_id,
                one.call.name,
                _status(one),
                one_line(as_text(one.call.args), 60),
            )
            for one in found
        ]
        _table(headings, rows, limit, "No call matches.")


def _status(exchange: ToolExchange) -> Text:
    return Text(exchange.status, STATUS_STYLES[exchange.status])


def _print_exchange(one: ToolExchange, children: list[ConversationInfo], full: bool) -> None:
    where = (
        f"  {one.call.call_id} · {one.conversation_id} #{one.position} · ref {one.ref} · {local_time(one.called_at)}"
    )
    text = Text.assemble((one_line(one.call.name) + " ", "bold"), _status(one), ("  " + one_line(where, 600), "dim"))
    text = Text.assemble(text, ("\narguments: ", "blue"), folded(as_text(one.call.args), full))
    if one.output is not None:
        text = Text.assemble(
            text, (f"\noutput #{one.output_position}: ", "yellow"), folded(output_text(one.output), full)
        )
    text = Text("\n").join([text, *(child_line(child) for child in children if child.parent_call == one.ref)])
    console().print(text, end="\n\n", soft_wrap=True)


@click.command()
@click.argument("text", nargs=-1, required=True)
@owner_option
@limit_option(_TABLE_ROWS)
@json_option
def search(text: tuple[str, ...], owner: Any, limit: int | None, as_json: bool) -> None:
    """Find the messages that hold every word of TEXT, newest first.

    \b
    Example:
      transcript-store db enable-search
      transcript-store search refund Lisbon
    """
    hits = open_store().search(" ".join(text), owner=owner, limit=_to_fetch(limit, as_json))
    if as_json:
        print_json([{name: value for name, value in fields(hit).items() if name != "cursor"} for hit in hits])
        return
    rows = [(hit.conversation_id, hit.position, Text(one_line(hit.snippet))) for hit in hits]
    for *_, snippet in rows:
        snippet.highlight_words(" ".join(text).split(), "bold yellow", case_sensitive=False)
    _table(["conversation", ">position", "~snippet"], rows, limit, "No message matches.")


def _part(part: Part, full: bool) -> Text:
    match part:
        case TextPart():
            return Text(visible(part.text))
        case ToolCall():
            title = (f"→ {one_line(part.name)} ", "bold blue"), (one_line(part.call_id or ""), "dim")
            return Text.assemble(*title, "\n", folded(as_text(part.args), full))
        case ToolOutput():
            name = f"← {one_line(part.name) or 'output'}{' failed' if part.is_error else ''} "
            title = (name, "bold red" if part.is_error else "bold yellow"), (one_line(part.call_id or ""), "dim")
            return Text.assemble(*title, "\n", folded(describe(part), full))
        case Reasoning():
            return Text.assemble("thinking: ", folded(part.text or "(encrypted)", full), style="dim")
        case AnyPart():
            return Text.assemble(folded(describe(part), full), style="dim")
    return Text(visible(describe(part)), "blue")


def call_notes(chat: Conversation) -> dict[str, list[Text]]:
    """For each call's ref, the lines to show under it: its status unless that is ``ok``, and its children."""
    notes: dict[str, list[Text]] = {
        one.ref: [Text(f"status: {status}", STATUS_STYLES[status])]
        for status in get_args(Status)
        if status != "ok"
        for one in chat.tool_calls(status=status)
    }
    for child in chat.children():
        if child.parent_call:
            notes.setdefault(child.parent_call, []).append(child_line(child))
    return notes


def child_line(child: ConversationInfo) -> Text:
    return Text(f"↳ child {one_line(child.id)} ({counted(child.messages, 'message')})", "magenta")


def which_alternative(chat: Conversation, entry: Entry) -> str | None:
    """Which of the alternatives at its position an entry is, if there are others."""
    with suppress(NotFound, ValueError):  # A writer may have removed it since it was read.
        if entry.branches > 1:
            times = [other.created_at for other in chat.branches(entry.id)]
            return f"branch {times.index(entry.created_at) + 1} of {len(times)}"
    return None


def print_entry(
    console: Console,
    entry: Entry,
    *,
    full: bool,
    notes: Mapping[str, list[Text]] | None = None,
    alternative: str | None = None,
) -> None:
    message = entry.message
    details = [message.name, message.model, f"{entry.tokens:,} tokens", local_time(entry.created_at), alternative]
    details += ["interrupted"] if message.stop_reason == "interrupted" else []
    role = f"#{entry.position} {one_line(message.role)}", f"bold {ROLE_STYLES.get(message.role, '')}"
    console.print(Text.assemble(role, (f"  {one_line(' · '.join(filter(None, details)))}", "dim")))
    for index, part in enumerate(message.content):
        shown = Text("\n").join([_part(part, full), *(notes or {}).get(make_ref(entry.position, index), ())])
        if console.is_terminal:
            console.print(Padding(shown, (0, 0, 0, 2), expand=False))
        else:  # Lines stay whole, for grep.
            console.print("  " + shown.plain.replace("\n", "\n  "), soft_wrap=True)
    console.print()


def print_as_written(console: Console, chat: Conversation, start: int, *, full: bool) -> None:
    """Returns when the conversation is deleted."""
    with _OnATerminal(console) if console.is_terminal else _InAPipe(console) as writing:
        for news in chat.follow(start):
            if isinstance(news, Draft):
                writing.show(news)
                continue
            writing.clear()
            if isinstance(news, Entry):
                alternative = which_alternative(chat, news)
                print_entry(console, news, full=full, notes=call_notes(chat), alternative=alternative)
            else:
                console.print(Text(f"The messages from #{news.position} on were taken back.\n", "dim italic"))


def _heading(draft: Draft) -> Text:
    return Text.assemble((f"#{draft.position} assistant", "bold cyan"), ("  writing…", "dim"))


class _OnATerminal(Live):
    """Keeps redrawing the end of the draft in one place, where the finished message is later printed."""

    def __init__(self, console: Console) -> None:
        super().__init__(console=console, auto_refresh=False, transient=True)

    def show(self, draft: Draft) -> None:
        width, height = max(1, self.console.width - 2), max(1, self.console.height - 2)
        text = "\n".join(describe(part) for message in draft.messages for part in message.content)
        lines = Text(visible(text[-width * height :])).wrap(self.console, width)[-height:]
        self.update(Group(_heading(draft), Padding(Text("\n").join(lines), (0, 0, 0, 2))), refresh=True)

    def clear(self) -> None:
        self.update("", refresh=True)


class _InAPipe(AbstractContextManager["_InAPipe"]):
    """A pipe cannot redraw what was printed, so this prints only the text that is new."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._printed: str | None = None

    def __exit__(self, *error: object) -> None:
        self.clear()

    def show(self, draft: Draft) -> None:
        text = "\n".join(filter(None, (message.text() for message in draft.messages)))
        if self._printed is None or not text.startswith(self._printed):
            self.clear()
            self._console.print(_heading(draft), end="\n  ")
        new, self._printed = text.removeprefix(self._printed or ""), text
        self._console.print(visible(new).replace("\n", "\n  "), end="", soft_wrap=True)

    def clear(self) -> None:
        if self._printed is not None:
            self._console.print("\n")
        self._printed = None
