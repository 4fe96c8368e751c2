"""Stored text, and the blocks that people see, as HTML that runs nothing and loads nothing."""

import base64
import functools
import html
import re
from collections.abc import Callable
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from store.errors import InvalidArgument
from store.model.json import dumps, strict
from store.model.parts import AssistantBlock, Citation, Data, FileData, InlineData, Part, Resource, Text, describe

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.rules_block import StateBlock
    from markdown_it.rules_inline import StateInline

# SVG is missing on purpose: opened in a tab of its own, it runs its scripts.
_PICTURE = re.compile(r"image/(png|jpeg|gif|webp|avif|bmp)")
_PLAYABLE = re.compile(r"(audio|video)/[\w.+-]+", re.ASCII)
_LINK_SCHEMES = ("http://", "https://", "mailto:")
_OWN_SITE = re.compile(r"/(?![/\\\s])")
_NAME_IN_CODE = re.compile(r"(?:__|(?<=[/\\.])_(?=\w))\w*")


class Slots:
    """Turns the blocks of `Message.blocks` into HTML, with all stored text escaped.

    ``resolve(resource)`` says where a `Resource` is: a URL, a path on your own site, a `FileData`, an `InlineData`
    to embed, or ``None`` to show only its name.
    """

    def __init__(self, resolve: Callable[[Resource], str | Part | None] | None = None) -> None:
        self._resolve = resolve
        self._renderers: dict[str, Callable[[Any], str]] = {}

    def register(self, slot: str, renderer: Callable[[Any], str]) -> None:
        """Show `Data` for ``slot`` as ``renderer(value)``. That is taken as HTML, so it must do its own escaping."""
        if not callable(renderer):
            raise InvalidArgument(f"The renderer for slot {slot!r} must be a function from a value to HTML.")
        self._renderers[slot] = renderer

    def render(self, block: AssistantBlock) -> str:
        """Text is read as Markdown, and data for a slot with no renderer shows as JSON."""
        match block:
            case Text():
                return markdown(block.text)
            case Data() if block.slot in self._renderers:
                return self._renderers[block.slot](block.value)
            case Data():
                return f'<pre class="data" data-slot="{escape(block.slot)}">{escape(dumps(block.value))}</pre>'
            case Citation():
                return _citation(block)
            case Resource():
                return self._resource(block)
        raise InvalidArgument(f"A {type(block).__name__} is not a block. Render the items of message.blocks().")

    def _resource(self, resource: Resource) -> str:
        resolved = self._resolve(resource) if self._resolve else None
        if isinstance(resolved, InlineData):
            return embedded(resolved)
        if isinstance(resolved, Text):
            return self.render(resolved)
        uri = resolved.file_uri if isinstance(resolved, FileData) else resolved
        if not isinstance(uri, str) or not (is_safe_link(uri) or _OWN_SITE.match(uri)):
            return f'<span class="resource">{escape(describe(resource))}</span>'
        if resource.media_type.startswith("image/"):
            return f'<img class="resource" src="{escape(uri)}" alt="{escape(resource.resource_id)}">'
        return f'<span class="resource">{link(uri, resource.resource_id)}</span>'


def embedded(file: InlineData) -> str:
    """A picture or player that holds the bytes itself. Any other file is a download, which a browser never runs."""
    media_type = file.mime_type.partition(";")[0].strip().lower()
    data = base64.b64encode(file.data).decode()
    label = escape(f"{file.mime_type}, {len(file.data):,} bytes")
    if _PICTURE.fullmatch(media_type):
        return f'<img class="resource" src="data:{media_type};base64,{data}" alt="{label}">'
    if playable := _PLAYABLE.fullmatch(media_type):
        tag = playable[1]
        return f'<{tag} class="resource" controls src="data:{media_type};base64,{data}" title="{label}"></{tag}>'
    return f'<a class="resource" download href="data:application/octet-stream;base64,{data}">{label}</a>'


def _citation(citation: Citation) -> str:
    label = citation.label or citation.uri or citation.resource_id
    source = link(citation.uri, label) if is_safe_link(citation.uri) else escape(label)
    excerpt = f" <q>{escape(citation.excerpt)}</q>" if citation.excerpt else ""
    return f'<cite class="citation">{source}{excerpt}</cite>'


def printable(text: str) -> str:
    """Without NUL and lone surrogates, which an HTML file cannot hold."""
    whole: str = strict(text)
    return whole.replace("\0", "\ufffd")


def escape(text: str) -> str:
    return html.escape(printable(text))


def is_safe_link(uri: str) -> bool:
    return uri.lower().startswith(_LINK_SCHEMES)


def link(uri: str, label: str) -> str:
    """A link to ``uri``, which the caller has judged safe."""
    return f"{_link_tag(uri)}{escape(label)}</a>"


def _link_tag(uri: str) -> str:
    return f'<a href="{escape(uri)}" rel="noopener noreferrer nofollow">'


def markdown(text: str) -> str:
    rendered: str = _parser().render(strict(text))
    return rendered


@functools.cache
def _parser() -> "MarkdownIt":
    from markdown_it import MarkdownIt

    # An image would be fetched on sight, which is how injected prompts carry data out. It shows as a link instead.
    # Without `reference`, a line such as "[1]: https://example.org" stays visible.
    parser = MarkdownIt("js-default", {"breaks": True}).disable(["image", "reference"])
    parser.validateLink = lambda url: is_safe_link(url)  # type: ignore[method-assign]
    parser.add_render_rule("link_open", lambda _, tokens, at, *rest: _link_tag(tokens[at].attrs["href"]))
    parser.inline.ruler.before("emphasis", "name_in_code", _name_in_code)
    parser.block.ruler.before("paragraph", "short_row", _is_short_row, {"alt": ["blockquote"]})
    return parser


def _name_in_code(state: "StateInline", silent: bool) -> bool:
    """Keeps the underscores of ``__init__`` and ``src/_a_.py``, which Markdown would take for emphasis."""
    if name := _NAME_IN_CODE.match(state.src, state.pos, state.posMax):
        state.pending += "" if silent else name[0]
        state.pos = name.end()
    return bool(name)


def _is_short_row(state: "StateBlock", line: int, end: int, silent: bool) -> bool:
    """Ends a table at a line too short for its columns, since filling in the cells could make megabytes of a page."""
    if not silent or state.parentType != "table":
        return False
    row_above = takewhile(lambda token: token.type != "tr_open", reversed(state.tokens))
    return sum(token.type == "inline" for token in row_above) > state.eMarks[line] - state.bMarks[line] + 2
