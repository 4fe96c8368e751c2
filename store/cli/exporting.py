"""``export``."""

from typing import Any, Literal

import click
from msgspec import UNSET

from store.cli.common import NOT_NEGATIVE, existing, format_option, open_store, owner_option, with_children
from store.cli.terminal import print_json
from store.formats import FORMATS, FormatName, write
from store.formats.crossing import summary_message
from store.model.results import ConversationInfo
from store.repository.conversation import Conversation


@click.command()
@click.argument("id", required=False)
@click.option(
    "--format", type=click.Choice([*FORMATS, "html"]), default="anda", show_default=True, help="What to write."
)
@owner_option
@click.option("--budget", type=NOT_NEGATIVE, metavar="N", help="For html: also show what a model sees at this budget.")
@format_option("--for", "provider", help="With --budget: whose window to show.")
def export(
    id: str | None, format: FormatName | Literal["html"], owner: Any, budget: int | None, provider: FormatName
) -> None:
    """Print a conversation as JSON or as one HTML page; or all of an owner's, one a line, as `import` reads them.

    \b
    Example:
      transcript-store export ticket-4711 --format html --budget 4000 > ticket.html
      transcript-store export --owner u42 > u42.jsonl
    """
    if id is None and (owner is UNSET or format == "html"):
        raise click.UsageError("Name a conversation." if format == "html" else "Name a conversation, or an --owner.")
    if budget is not None and format != "html":
        raise click.UsageError("--budget goes with --format html. `window --json` prints a request that fits a budget.")
    store = open_store()
    if id is None and format != "html":
        for info, _ in with_children(store, reversed(store.conversations(owner=owner))):
            print_json(_line(store.conversation(info.id, owner=owner), info, format))
        return
    chat = existing(store, id or "", owner)
    if format != "html":
        print_json(write(format, chat.messages()))
        return
    from store.render.page import page  # The template engine is slow to import.

    window = None if budget is None else chat.window(budget, format=provider)
    click.echo(page(chat, window, budget, provider).encode())


def _line(chat: Conversation, info: ConversationInfo, format: FormatName) -> dict[str, Any]:
    entries, summary = chat.entries(), chat.summary()
    line = {"id": info.id, "owner": info.owner, "title": info.title, "metadata": info.metadata, "format": format}
    messages = [entry.message for entry in entries]
    if summary and format == "anda":
        # An import numbers the messages afresh, without the gaps that a prune left.
        if covered := sum(entry.position <= summary.through for entry in entries):
            line["summary"] = {"text": summary.text, "through": covered - 1}
        else:
            messages.insert(0, summary_message(summary.text))
    return line | write(format, messages)
