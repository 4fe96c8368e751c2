"""Reading conversations: ``list``, ``calls``, ``search`` and ``show``."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from itertools import chain, islice
from typing import Any, get_args

import click
from rich.console import Console, Group
from rich.live import Live
from rich.padding import Padding
from rich.segment import Segment, Segments
from rich.text import Text

from store import Conversation, ConversationInfo, Draft, Entry, NotFound, Request, Status, Store, ToolExchange, formats
from store.cli.options import (
    NOT_NEGATIVE,
    existing,
    json_option,
    limit_option,
    metadata_option,
    open_store,
    owner_option,
    period_options,
    print_rows,
    rows_to_fetch,
)
from store.cli.terminal import (
    ROLE_STYLES,
    console,
    duration,
    folded,
    json_of,
    local_time,
    one_line,
    print_json,
    say,
    visible,
)
from store.cli.windows import print_seen
from store.model import parts
from store.model.json import as_text
from store.model.results import ListOrder
from store.model.steps import make_ref
from store.render.words import cost_of, counted, ending_of, in_families
from store.transfer.output import MOST_NESTED

_STATUS_STYLES = {
    "ok": "green",
    "error": "red",
    "pending": "yellow",
    "void": "dim",
    "waiting": "blue",
    "running": "cyan",
}
_VERBS = {True: "approved", False: "declined"}
_LIST_ROWS = 1_000
_AROUND = 5
_BLOCKS_AT_ONCE = 500


@click.command("list")
@owner_option()
@metadata_option
@period_options
@click.option(
    "--failed", is_flag=False, flag_value="", metavar="[TOOL]", help="Only those with a failure, or this tool's."
)
@click.option("--order", type=click.Choice(get_args(ListOrder)), default="newest", show_default=True)
@limit_option(_LIST_ROWS)
@json_option
def list_(failed: str | None, limit: int | None, as_json: bool, **wanted: Any) -> None:
    """List the conversations, each with its children, whose failures and cost count in its own.

    \b
    Example:
      transcript-store list --owner u42 --limit 20
      transcript-store list --failed refund --order cost
    """
    store = open_store()
    wanted["failed"] = failed == "" or failed
    tops = store.conversations(limit=rows_to_fetch(limit, as_json, _LIST_ROWS), **wanted)
    families = in_families(tops, (child for top in tops for child in store.conversation(top.id).children(deep=True)))
    if as_json:
        print_json(_families_json(families))
        return
    rows = []
    for info, depth in families:
        indented = Text("  " * (min(depth, MOST_NESTED) - 1) + ("↳ " if depth else "") + one_line(info.id))
        sizes = info.messages, info.tokens, info.failures, cost_of(info)
        rows.append((indented, info.owner, info.title, *sizes, local_time(info.updated_at)))
    headings = ["id", "owner", "~title", ">messages", ">tokens", ">failures", ">cost", "changed"]
    print_rows(headings, rows, limit, empty="There are no conversations.", default=_LIST_ROWS)


def _families_json(families: Iterator[tuple[ConversationInfo, int]]) -> list[dict[str, Any]]:
    """The keys about a parent or children appear only where there are any."""
    outermost: list[dict[str, Any]] = []
    by_id: dict[str | None, dict[str, Any]] = {}
    for info, depth in families:
        fields = by_id[info.id] = json_of(info)
        if info.parent is None:
            del fields["parent"], fields["child_name"], fields["parent_call"]
        siblings = by_id[info.parent].setdefault("children", []) if depth % MOST_NESTED else outermost
        siblings.append(fields)
    return outermost


@click.command()
@click.argument("call_id", required=False)
@click.option("--conversation", metavar="ID", help="Only in this conversation, and oldest first.")
@click.option("--name", metavar="N", help="Only calls of this tool.")
@click.option("--status", type=click.Choice(get_args(Status)), help="Only calls in this state.")
@owner_option()
@period_options
@limit_option()
@click.option("--full", is_flag=True, help="With CALL_ID, do not fold long outputs.")
@json_option
def calls(
    call_id: str | None, conversation: str | None, limit: int | None, full: bool, as_json: bool, **filters: Any
) -> None:
    """Find tool calls, newest first. With CALL_ID, show their arguments and outputs.

    \b
    Example:
      transcript-store calls toolu_01A
      transcript-store calls --status waiting
    """
    store = open_store()
    filters["limit"] = rows_to_fetch(limit, as_json) if call_id is None else limit
    if conversation is None:
        exchanges = store.tool_calls(call_id, **filters)
    else:
        since, until, most = (filters.pop(name) for name in ("since", "until", "limit"))
        chat = existing(store, conversation, filters.pop("owner"))
        exchanges = [
            exchange
            for exchange in chat.tool_calls(call_id, limit=None if since or until else most, **filters)
            if (since is None or exchange.called_at >= since) and (until is None or exchange.called_at < until)
        ][:most]
    if call_id is not None and not exchanges:
        raise click.ClickException(f"No call has the id {call_id!r}. `transcript-store calls` shows the newest.")
    if as_json:
        print_json(list(map(_exchange_json, exchanges)))
    elif call_id is None:
        headings = ["conversation", ">position", "call id", "tool", "status", "decision", ">time", "~arguments"]
        print_rows(headings, list(map(_exchange_row, exchanges)), limit, empty="No call matches.")
    else:
        for exchange in exchanges:
            _print_exchange(store, exchange, full=full)
        say(f"{counted(len(exchanges), 'call')} with this id.", "dim")


def _exchange_json(exchange: ToolExchange) -> dict[str, Any]:
    output = exchange.output and parts.part_to_json(exchange.output)
    call, decision = parts.part_to_json(exchange.call), exchange.decision and json_of(exchange.decision)
    return json_of(exchange, call=call, output=output, decision=decision, seconds=exchange.seconds)


def _exchange_row(exchange: ToolExchange) -> tuple[object, ...]:
    call, status = exchange.call, Text(exchange.status, _STATUS_STYLES[exchange.status])
    arguments = one_line(as_text(call.args), 60)
    decision, time = exchange.decision and _VERBS[exchange.decision.approved], duration(exchange.seconds)
    return exchange.conversation_id, exchange.position, call.call_id, call.name, status, decision, time, arguments


def _course_lines(exchange: ToolExchange) -> list[Text]:
    """Who decided on the call, and when and for how long it ran."""
    lines = []
    if decision := exchange.decision:
        by, reason = f" by {decision.by}" * bool(decision.by), f": {decision.reason}" * bool(decision.reason)
        lines.append(f"{_VERBS[decision.approved]}{by} at {local_time(decision.at)}{reason}")
    if exchange.started_at:
        took = f", took {duration(exchange.seconds)}" if exchange.seconds else ""
        lines.append(f"started at {local_time(exchange.started_at)}{took}")
    return [Text(one_line(line, 600), "dim") for line in lines]


def _print_exchange(store: Store, exchange: ToolExchange, *, full: bool) -> None:
    call, message = exchange.call, f"{exchange.conversation_id} #{exchange.position}"
    details = one_line(f"{call.call_id} · {message} · ref {exchange.ref} · {local_time(exchange.called_at)}", 600)
    status = exchange.status, _STATUS_STYLES[exchange.status]
    lines = [
        Text.assemble((f"{one_line(call.name)} ", "bold"), status, (f"  {details}", "dim")),
        Text.assemble(("arguments: ", "blue"), folded(as_text(call.args), full=full)),
        *_course_lines(exchange),
    ]
    if exchange.output is not None:
        output = folded(parts.output_text(exchange.output), full=full)
        lines.append(Text.assemble((f"output #{exchange.output_position}: ", "yellow"), output))
    lines += _child_lines(store.conversation(exchange.conversation_id)).get(exchange.ref, [])
    console().print(Text("\n").join(lines), end="\n\n", soft_wrap=True)


def _child_lines(chat: Conversation) -> dict[str | None, list[Text]]:
    """A line for each child, by the ref of the call that it works for."""
    lines: dict[str | None, list[Text]] = {}
    for child in chat.children(totals=False):
        line = Text(f"↳ child {one_line(child.id)} ({counted(child.messages, 'message')})", "magenta")
        lines.setdefault(child.parent_call, []).append(line)
    return lines


@click.command()
@click.argument("text", nargs=-1, required=True)
@owner_option()
@click.option("--best", is_flag=True, help="Take TEXT as a question, and rank what answers it.")
@click.option("--role", "roles", multiple=True, help="Only what this role said. Repeat it for several.")
@click.option("--conversation", metavar="ID", help="Only in this conversation.")
@limit_option()
@json_option
def search(
    text: tuple[str, ...], best: bool, roles: tuple[str, ...], limit: int | None, as_json: bool, **filters: Any
) -> None:
    """Find the messages that hold every word of TEXT, newest first.

    \b
    Example:
      transcript-store search refund Lisbon
      transcript-store search --best --role user "where was the bag left?"
    """
    query = " ".join(text)
    filters["order"] = "best" if best else "newest"
    hits = open_store().search(query, roles=roles or None, limit=rows_to_fetch(limit, as_json), **filters)
    if as_json:
        print_json([{name: value for name, value in json_of(hit).items() if name != "cursor"} for hit in hits])
        return
    rows = [(hit.conversation_id, hit.position, one_line(hit.role), Text(one_line(hit.snippet))) for hit in hits]
    for *_, snippet in rows:
        snippet.highlight_words(query.split(), "bold yellow", case_sensitive=False)
    print_rows(["conversation", ">position", "role", "~snippet"], rows, limit, empty="No message matches.")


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
    chat = existing(store := open_store(), id)
    if seen is not None:
        print_seen(chat, seen, full=full, as_json=as_json)
        return
    newest = chat.entries(last=1)
    end = newest[0].position + 1 if newest else 0
    if around is None:
        entries = chat.entries(last=last, stop=end)
    elif not (entries := chat.entries(start=max(0, around - _AROUND), stop=around + _AROUND + 1)):
        raise click.ClickException(f"Conversation {id!r} has no message near position {around}.")
    with suppress(KeyboardInterrupt):
        if as_json and follow:
            for news in chain(entries, chat.follow(end)):
                if isinstance(news, Entry):
                    print_json(_entry_json(news))
        elif as_json:
            print_json(list(map(_entry_json, entries)))
        elif follow:
            _print_entries(console(), chat, entries, _failures_among(store, chat, entries), full=full)
            print_as_written(console(), chat, end, full=full)
            say("The conversation was deleted.", "dim")
        else:
            _print_entries(console(), chat, entries, _failures_among(store, chat, entries), full=full)
            for line in _child_lines(chat).get(None, []):
                console().print(line, soft_wrap=True)


def _entry_json(entry: Entry) -> dict[str, Any]:
    return json_of(entry, message=formats.write("anda", [entry.message])["messages"][0])


def _failures_among(store: Store, chat: Conversation, entries: list[Entry]) -> list[Request]:
    """The requests that failed after the first of these messages and before the next after them, newest first."""
    info, stop = chat.info(totals=False), entries[-1].position + 1 if entries else 0
    later = chat.entries(start=stop, stop=stop + 1)
    since, until = entries[0].created_at if entries else info.created_at, later[0].created_at if later else None
    failures = store.requests(conversation=chat.id, failed=True, since=since, until=until)
    return [request for request in failures if request.owner == info.owner]


def _failure_line(request: Request) -> Text:
    seconds = None if request.seconds is None else f"after {request.seconds:.1f} s"
    details = " · ".join(filter(None, [request.model, seconds, local_time(request.made_at)]))
    heading = f"✗ request failed: {one_line(str(request.error))}"
    return Text.assemble((heading, "bold red"), (f"  {one_line(details)}\n", "dim"))


def _print_entries(
    out: Console, chat: Conversation, entries: list[Entry], failures: Sequence[Request] = (), *, full: bool
) -> None:
    blocks = _blocks(chat, entries, failures, full=full)
    if out.is_terminal:
        for text, indent in blocks:
            out.print(Padding(text, (0, 0, 0, indent), expand=False) if indent else text)
        return
    # Lines stay whole, for grep. With no styles and no wrapping, laying each one out would be most of the work.
    lines = (" " * indent + text.plain.replace("\n", "\n" + " " * indent) + "\n" for text, indent in blocks)
    while page := "".join(islice(lines, _BLOCKS_AT_ONCE)):
        out.print(Segments([Segment(page.expandtabs())]), crop=False)


def _blocks(
    chat: Conversation, entries: list[Entry], failures: Sequence[Request], *, full: bool
) -> Iterator[tuple[Text, int]]:
    """What to print, each with how far to indent it."""
    notes, unprinted = _call_notes(chat, entries), list(failures)
    for entry in entries:
        while unprinted and unprinted[-1].made_at < entry.created_at:
            yield _failure_line(unprinted.pop()), 0
        yield _entry_heading(chat, entry), 0
        for index, part in enumerate(entry.message.content):
            text, below = _part_text(part, full=full), notes.get(make_ref(entry.position, index))
            yield Text("\n").join([text, *below]) if below else text, 2
        yield Text(), 0
    for request in reversed(unprinted):
        yield _failure_line(request), 0


def _call_notes(chat: Conversation, entries: list[Entry]) -> dict[str | None, list[Text]]:
    """For each call's ref, the lines under it: its status unless that is ``ok``, its course and its children."""
    notes = _child_lines(chat)
    for exchange in chat.tool_calls(start=entries[0].position, stop=entries[-1].position + 1) if entries else ():
        status = [Text(f"status: {exchange.status}", _STATUS_STYLES[exchange.status])] * (exchange.status != "ok")
        notes[exchange.ref] = [*status, *_course_lines(exchange), *notes.get(exchange.ref, [])]
    return notes


def _entry_heading(chat: Conversation, entry: Entry) -> Text:
    message = entry.message
    details = [message.name, message.model, f"{entry.tokens:,} tokens", local_time(entry.created_at)]
    if entry.branches > 1:
        with suppress(NotFound, ValueError):  # A writer may have removed the message since it was read.
            times = [other.created_at for other in chat.branches(entry.id)]
            details.append(f"branch {times.index(entry.created_at) + 1} of {len(times)}")
    details.append(ending_of(message))
    role = f"#{entry.position} {one_line(message.role)}", f"bold {ROLE_STYLES.get(message.role, '')}"
    return Text.assemble(role, (f"  {one_line(' · '.join(filter(None, details)))}", "dim"))


def _part_text(part: parts.Part, *, full: bool) -> Text:
    match part:
        case parts.Text():
            return Text(visible(part.text))
        case parts.ToolCall():
            title = (f"→ {one_line(part.name)} ", "bold blue"), (one_line(part.call_id or ""), "dim")
            return Text.assemble(*title, "\n", folded(as_text(part.args), full=full))
        case parts.ToolOutput():
            name = f"← {one_line(part.name) or 'output'}{' failed' if part.is_error else ''} "
            title = (name, "bold red" if part.is_error else "bold yellow"), (one_line(part.call_id or ""), "dim")
            return Text.assemble(*title, "\n", folded(parts.describe(part), full=full))
        case parts.Reasoning():
            return Text.assemble("thinking: ", folded(part.text or "(encrypted)", full=full), style="dim")
        case parts.AnyPart():
            return Text.assemble(folded(parts.describe(part), full=full), style="dim")
    return Text(visible(parts.describe(part)), "blue")


def print_as_written(out: Console, chat: Conversation, start: int, *, full: bool) -> None:
    """Print each new message, and a reply while it is being written. Returns when the conversation is deleted."""
    with _DraftOnATerminal(out) if out.is_terminal else _DraftInAPipe(out) as draft:
        for news in chat.follow(start):
            if isinstance(news, Draft):
                draft.show(news)
                continue
            draft.clear()
            if isinstance(news, Entry):
                _print_entries(out, chat, [news], full=full)
            else:
                out.print(Text(f"The messages from #{news.position} on were taken back.\n", "dim italic"))


def _draft_heading(draft: Draft) -> Text:
    return Text.assemble((f"#{draft.position} assistant", "bold cyan"), ("  writing…", "dim"))


class _DraftOnATerminal(Live):
    """Keeps redrawing the end of the draft in one place, where the finished message is later printed."""

    def __init__(self, console: Console) -> None:
        super().__init__(console=console, auto_refresh=False, transient=True)

    def show(self, draft: Draft) -> None:
        width, height = max(1, self.console.width - 2), max(1, self.console.height - 2)
        text = "\n".join(parts.describe(part) for message in draft.messages for part in message.content)
        lines = Text(visible(text[-width * height :])).wrap(self.console, width)[-height:]
        self.update(Group(_draft_heading(draft), Padding(Text("\n").join(lines), (0, 0, 0, 2))), refresh=True)

    def clear(self) -> None:
        self.update("", refresh=True)


class _DraftInAPipe(AbstractContextManager["_DraftInAPipe"]):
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
            self._console.print(_draft_heading(draft), end="\n  ")
        new, self._printed = text.removeprefix(self._printed or ""), text
        self._console.print(visible(new).replace("\n", "\n  "), end="", soft_wrap=True)

    def clear(self) -> None:
        if self._printed is not None:
            self._console.print("\n")
        self._printed = None
