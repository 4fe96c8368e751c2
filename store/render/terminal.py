"""Text that was written for a terminal, as HTML."""

import re

from rich.ansi import AnsiDecoder
from rich.color import ColorSystem
from rich.style import Style
from rich.text import Text

from store.render.markup import escape

# Rich leaves these in: titles and links, the choice of a character set, and codes too long to be read as numbers.
_UNREAD_CODES = re.compile(r"\x1b(?:\](?:[^\x07\x1b\n]*(?:\x07|\x1b\\))?|[()][0-9A-Z]|\[[0-?]{200,}[@-~]?)")
_LINE_END = re.compile(r"\r*\n|\r+")
_PICTURES = {code: 0x2400 + code for code in range(32) if chr(code) not in "\t\n"} | {0x7F: 0x2421}
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f]")
_COLOURS = {1: "red", 2: "green", 3: "yellow", 4: "blue", 5: "magenta", 6: "cyan"}


def literal(text: str) -> str:
    """HTML in which a control character shows as its symbol, as it should in code."""
    return escape(text.translate(_PICTURES) if _CONTROL.search(text) else text)


def uncoloured(text: str) -> str:
    return "\n".join(line.plain for line in _decoded(text)) if "\x1b" in text else text


def coloured(text: str) -> str:
    """HTML with the colours as classes, so that they suit light and dark. No line overwrites another."""
    if "\x1b" not in text:
        return literal(_LINE_END.sub("\n", text) if "\r" in text else text)
    return "\n".join(map(_line, _decoded(text)))


def _decoded(text: str) -> list[Text]:
    decoder = AnsiDecoder()
    return [decoder.decode_line(line) for line in _LINE_END.split(_UNREAD_CODES.sub("", text))]


def _line(line: Text) -> str:
    pieces, done, text = [], 0, line.plain
    for start, end, style in line.spans:
        if isinstance(style, Style) and (classes := _classes(style)):
            pieces += [literal(text[done:start]), f'<span class="{classes}">{literal(text[start:end])}</span>']
            done = end
    return "".join([*pieces, literal(text[done:])])


def _classes(style: Style) -> str:
    """Black, white and backgrounds are left out, since they could make text invisible."""
    number = style.color.downgrade(ColorSystem.STANDARD).number if style.color else None
    names = [_COLOURS.get((number or 0) % 8), style.bold and "bold", style.dim and "dim"]
    return " ".join(name for name in names if name)
