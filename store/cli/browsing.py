"""``list``, ``show``, ``calls`` and ``search``."""

import contextlib
from typing import Any, get_args

import click
from rich.text import Text

from store.cli.common import NOT_NEGATIVE, existing, json_option, limit_option, open_store, owner_option, with_children
from store.cli.following import print_as_written
from store.cli.terminal import (
    STATUS_STYLES,
    console,
    counted,
    fields,
    local_time,
    one_line,
    print_json,
    print_table,
    say,
)
from store.cli.transcript import call_notes, child_line, folded, print_entry, which_alternative
from store.cli.window_view import print_seen
from store.formats import write
from store.model.json import as_text
from store.model.parts import output_text, part_to_json
from store.model.results import ConversationInfo, Entry, Status, ToolExchange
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
