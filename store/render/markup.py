"""Stored text as HTML that runs nothing and loads nothing."""

import functools
import html
from typing import TYPE_CHECKING

from store.model.json import strict

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

_LINK_SCHEMES = ("http://", "https://", "mailto:")
_LINK_REL = "noopener noreferrer nofollow"


def escape(text: str) -> str:
    return html.escape(strict(text).replace("\0", "\ufffd"))


def is_safe_link(uri: str) -> bool:
    return uri.lower().startswith(_LINK_SCHEMES)


def anchor(uri: str, label: str) -> str:
    """A link to ``uri``, which the caller has judged safe."""
    return f'<a href="{escape(uri)}" rel="{_LINK_REL}">{escape(label)}</a>'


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
    parser.add_render_rule(
        "link_open", lambda _, tokens, at, *rest: f'<a href="{escape(tokens[at].attrs["href"])}" rel="{_LINK_REL}">'
    )
    return parser
