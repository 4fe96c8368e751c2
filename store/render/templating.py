"""The templates, and what they may call."""

import functools
from datetime import datetime
from typing import Any

import jinja2
from markupsafe import Markup

from store.model.json import strict
from store.model.message import ROLES, Message, as_resource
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
from store.render import panes
from store.render.calls import one_line
from store.render.edits import MEANINGS
from store.render.markup import anchor, is_safe_link, markdown
from store.render.slots import Slots, embedded
from store.render.terminal import uncoloured

_OPEN_STATUSES = {
    "pending": "No output has come, so it is not known whether the tool ran.",
    "waiting": "It waits for approval, and has not been run.",
    "void": "It must not be run.",
}
_slots = Slots()


def speaker(message: Message) -> str:
    if message.content and all(isinstance(part, ToolOutput) for part in message.content):
        return "tool"
    return message.role if message.role in ROLES else "other"


def _block(part: Part) -> Markup | None:
    """The HTML of a part that people see; ``None`` for the model's and the tools' workings."""
    if isinstance(part, Text):
        return Markup(markdown(uncoloured(part.text)))
    if isinstance(part, InlineData):
        return Markup(embedded(part))
    if isinstance(part, FileData):  # A link, even for an image: the page fetches nothing.
        linked = is_safe_link(part.file_uri)
        return Markup(f"<p>{anchor(part.file_uri, describe(part))}</p>" if linked else _slots.render(as_resource(part)))
    return Markup(_slots.render(part)) if isinstance(part, (Resource, Data, Citation)) else None


def _printable(value: Any) -> Any:
    return strict(value).replace("\0", "\ufffd") if type(value) is str else value


def _counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def _dollars(cost: float) -> str:
    return "<$0.0001" if 0 < cost < 0.00005 else f"${cost:,.{2 if cost >= 1 else 4}f}"


def _time(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S} UTC"


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("store.render"),
        autoescape=True,
        auto_reload=False,
        finalize=_printable,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        block=_block,
        speaker=speaker,
        describe=describe,
        held=output_parts,
        kind=lambda part: type(part).__name__,
        number="{:,}".format,
        counted=_counted,
        dollars=_dollars,
        time=_time,
        gist=lambda message: one_line(uncoloured(" ".join(map(describe, message.content)))),
        argument_panes=panes.of_arguments,
        output_panes=panes.of_output,
        metadata_panes=panes.of_metadata,
        text_pane=panes.of_text,
    )
    environment.globals.update(meanings=MEANINGS, open_statuses=_OPEN_STATUSES, zip=zip)
    return environment


def template(name: str) -> jinja2.Template:
    return _environment().get_template(name)
