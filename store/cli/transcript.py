"""Messages as people read them in a terminal."""

from collections.abc import Mapping
from contextlib import suppress
from typing import get_args

from rich.console import Console
from rich.padding import Padding
from rich.text import Text as Styled

from store.cli.terminal import ROLE_STYLES, STATUS_STYLES, counted, local_time, one_line, visible
from store.errors import NotFound
from store.model.json import as_text
from store.model.parts import AnyPart, Part, Reasoning, Text, ToolCall, ToolOutput, describe
from store.model.results import ConversationInfo, Entry, Status
from store.model.steps import make_ref
from store.repository.conversation import Conversation

_LINES, _CHARACTERS = 8, 600


def folded(text: str, full: bool) -> Styled:
    head = text if full else "\n".join(text[:_CHARACTERS].split("\n")[:_LINES])
    if len(text) - len(head) < 80:
        return Styled(visible(text))
    return Styled.assemble(visible(head), (f"\n… {len(text) - len(head):,} more characters (--full)", "dim italic"))


def _part(part: Part, full: bool) -> Styled:
    match part:
        case Text():
            return Styled(visible(part.text))
        case ToolCall():
            title = (f"→ {one_line(part.name)} ", "bold blue"), (one_line(part.call_id or ""), "dim")
            return Styled.assemble(*title, "\n", folded(as_text(part.args), full))
        case ToolOutput():
            name = f"← {one_line(part.name) or 'output'}{' failed' if part.is_error else ''} "
            title = (name, "bold red" if part.is_error else "bold yellow"), (one_line(part.call_id or ""), "dim")
            return Styled.assemble(*title, "\n", folded(describe(part), full))
        case Reasoning():
            return Styled.assemble("thinking: ", folded(part.text or "(encrypted)", full), style="dim")
        case AnyPart():
            return Styled.assemble(folded(describe(part), full), style="dim")
    return Styled(visible(describe(part)), "blue")


def call_notes(chat: Conversation) -> dict[str, list[Styled]]:
    """For each call's ref, the lines to show under it: its status unless that is ``ok``, and its children."""
    notes: dict[str, list[Styled]] = {
        one.ref: [Styled(f"status: {status}", STATUS_STYLES[status])]
        for status in get_args(Status)
        if status != "ok"
        for one in chat.tool_calls(status=status)
    }
    for child in chat.children():
        if child.parent_call:
            notes.setdefault(child.parent_call, []).append(child_line(child))
    return notes


def child_line(child: ConversationInfo) -> Styled:
    return Styled(f"↳ child {one_line(child.id)} ({counted(child.messages, 'message')})", "magenta")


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
    notes: Mapping[str, list[Styled]] | None = None,
    alternative: str | None = None,
) -> None:
    message = entry.message
    details = [message.name, message.model, f"{entry.tokens:,} tokens", local_time(entry.created_at), alternative]
    details += ["interrupted"] if message.stop_reason == "interrupted" else []
    role = f"#{entry.position} {one_line(message.role)}", f"bold {ROLE_STYLES.get(message.role, '')}"
    console.print(Styled.assemble(role, (f"  {one_line(' · '.join(filter(None, details)))}", "dim")))
    for index, part in enumerate(message.content):
        shown = Styled("\n").join([_part(part, full), *(notes or {}).get(make_ref(entry.position, index), ())])
        if console.is_terminal:
            console.print(Padding(shown, (0, 0, 0, 2), expand=False))
        else:  # Lines stay whole, for grep.
            console.print("  " + shown.plain.replace("\n", "\n  "), soft_wrap=True)
    console.print()
