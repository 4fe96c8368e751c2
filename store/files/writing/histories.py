"""A conversation as one line that ``import`` reads: its id, owner, title and metadata, and its history in a format."""

from typing import Any

from store.files.writing.output import Items, Write, closing, exact_json, opening
from store.files.writing.source import Source
from store.formats import converting
from store.formats.crossing import summary_message
from store.formats.extras import Json
from store.formats.registry import FormatName
from store.formats.ui_message.writing import Writer
from store.model.steps import Summary


def _about(source: Source, format: str) -> Json:
    info = source.info
    return {"id": info.id, "owner": info.owner, "title": info.title, "metadata": info.metadata, "format": format}


def write(source: Source, format: FormatName, out: Write) -> int:
    """A provider's request is mended as a whole, so the conversation has to be in memory."""
    messages = [entry.message for page in source.pages for entry in page.entries]
    out(exact_json(_about(source, format) | converting.write(format, messages)) + b"\n")
    return 1


def write_anda(source: Source, summary: Summary | None, out: Write) -> int:
    out(exact_json(_about(source, "anda") | {"messages": []})[:-2])
    items, covered = Items(out), 0
    for page in source.pages:
        messages = [entry.message for entry in page.entries]
        covered += sum(entry.position <= summary.through for entry in page.entries) if summary else 0
        if summary and not covered and not items.count:  # Every message that the summary covers was pruned.
            messages.insert(0, summary_message(summary.text))
        items.begin()
        out(exact_json(converting.write("anda", messages)["messages"])[1:-1])
    if summary and not items.count:
        items.add(converting.write("anda", [summary_message(summary.text)])["messages"][0])
    # An import numbers the messages afresh, without the gaps that a prune left.
    rest = {"summary": {"text": summary.text, "through": covered - 1}} if summary and covered else None
    out((b"]," + exact_json(rest)[1:] if rest else b"]}") + b"\n")
    return 1


def write_ui_messages(source: Source, out: Write) -> int:
    """Each message has the id of its entry, and each tool part the state that its call's status gives."""
    out(opening(_about(source, "ui-message"), "messages"))
    writer, messages, parts = Writer("ui-message"), Items(out), Items(out)
    last: Json | None = None
    for page in source.pages:
        for entry in page.entries:
            calls = (page.calls.get((entry.position, index)) for index in range(len(entry.message.content)))
            writer.add(entry.message, entry.id, {index: call.status for index, call in enumerate(calls) if call})
        # One turn can be longer than a page, so a message stays open until the next begins.
        for message in writer.taken():
            if message is not last:
                out(_ending(last))
                messages.begin()
                out(opening({key: message[key] for key in ("id", "role") if key in message}, "parts"))
                last, parts = message, Items(out)
            for part in message["parts"]:
                parts.add(part)
            message["parts"].clear()
    out(_ending(last) + b"]}\n")
    return 1


def _ending(message: dict[str, Any] | None) -> bytes:
    if message is None:
        return b""
    return closing({key: value for key, value in message.items() if key not in ("id", "role", "parts")})
