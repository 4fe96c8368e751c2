"""A conversation as one HTML page that runs no script and loads nothing."""

import functools
from collections import Counter, defaultdict
from typing import Any

import jinja2
from markupsafe import Markup

from store.formats import FormatName
from store.model.message import ROLES, Message, as_resource
from store.model.pairing import make_ref
from store.model.parts import (
    Citation,
    Data,
    FileData,
    InlineData,
    Part,
    Resource,
    Text,
    ToolOutput,
    describe,
    output_parts,
)
from store.model.results import Entry, ToolExchange
from store.model.values import as_text, strict
from store.model.window import Window
from store.render.edits import MEANINGS
from store.render.markup import anchor, is_safe_link
from store.render.slots import Slots, embedded
from store.repository.conversation import Conversation

_MAP_ROWS = 4
_slots = Slots()


def _block(part: Part) -> Markup | None:
    """The HTML of a part that people see; ``None`` for the model's and the tools' workings."""
    if isinstance(part, InlineData):
        return Markup(embedded(part))
    if isinstance(part, FileData):  # A link, even for an image: the page fetches nothing.
        linked = is_safe_link(part.file_uri)
        return Markup(f"<p>{anchor(part.file_uri, describe(part))}</p>" if linked else _slots.render(as_resource(part)))
    return Markup(_slots.render(part)) if isinstance(part, (Text, Resource, Data, Citation)) else None


def _speaker(message: Message) -> str:
    if message.content and all(isinstance(part, ToolOutput) for part in message.content):
        return "tool"
    return message.role if message.role in ROLES else "other"


def _printable(value: Any) -> Any:
    return strict(value).replace("\0", "\ufffd") if type(value) is str else value


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("store.render"),
        autoescape=True,
        finalize=_printable,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        block=_block,
        speaker=_speaker,
        describe=describe,
        as_text=as_text,
        held=output_parts,
        kind=lambda part: type(part).__name__,
        number="{:,}".format,
    )
    environment.globals.update(ref=make_ref, meanings=MEANINGS, zip=zip)
    return environment.get_template("page.html")


def _folded_away(entries: list[Entry], exchanges: list[ToolExchange]) -> set[int]:
    """The positions of messages that hold nothing but outputs which are shown with their calls."""
    answers = Counter(exchange.output_position for exchange in exchanges)
    return {entry.position for entry in entries if 0 < answers[entry.position] == len(entry.message.content)}


def _cut(entries: list[Entry], window: Window | None) -> set[int]:
    if window is None:
        return set()
    return {entry.position for entry in entries if entry.position < window.cut} - set(window.positions)


def page(chat: Conversation, window: Window | None, budget: int | None, format: FormatName) -> str:
    """With a ``window``, which was made for ``budget`` and ``format``, the page also shows that."""
    entries, exchanges = chat.entries(), chat.tool_calls()
    folded = _folded_away(entries, exchanges)
    # A folded message has no place of its own, so links to it lead to the first call that it answers.
    anchors = {one.output_position: one.ref for one in reversed(exchanges) if one.output_position in folded}
    edits, by_speaker = defaultdict(list), Counter[str]()
    for edit in window.edits if window else ():
        edits[edit.position].append(edit)
    for entry in entries:
        by_speaker[_speaker(entry.message)] += entry.tokens
    return _template().render(
        info=chat.info(),
        summary=chat.summary(),
        entries=entries,
        exchanges={one.ref: one for one in exchanges},
        statuses=Counter(one.status for one in exchanges),
        anchors=anchors,
        by_speaker=by_speaker,
        percent_a_token=100 * min(_MAP_ROWS, 1 + len(entries) // 100) / max(1, by_speaker.total()),
        window=window,
        budget=budget,
        format=format,
        cut=_cut(entries, window),
        edits=edits,
    )
