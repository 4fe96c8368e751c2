"""Reading and searching what a window masked, shortened or cut. Both arguments come from a model."""

import re
from collections.abc import Iterator
from itertools import islice

from store.database.session import Mode
from store.errors import NotFound
from store.formats.registry import RECALL
from store.log import calls
from store.log.calls import CallFilter
from store.log.messages import read_part, read_rows
from store.log.transaction import Scope
from store.model import arguments
from store.model.json import strict
from store.model.parts import Reasoning, ToolCall, ToolOutput, readable
from store.model.steps import make_ref, parse_ref
from store.tokens import text_tokens

PAGE_CHARACTERS = 4_000
PAGE_TOKENS = 800
"""Small enough that a window of 2,000 tokens does not have to shorten the page in its turn."""
_HITS_A_PAGE = 8
_ROWS_A_READ = 200
_BEFORE, _AFTER = 80, 160
_OTHER = "t"
"""An output's ref begins with m, and names its call. The ref of any other part begins with this instead."""


def recall(scope: Scope, ref: str | None, query: str | None, offset: int) -> str:
    # Gemini gives every number as a float, and some models fill an argument that they do not use with nothing.
    offset = arguments.number(int(offset) if type(offset) is float and offset.is_integer() else offset or 0, "offset")
    words = [] if query is None else arguments.text(query, "query").lower().split()
    if not words:
        page = _page(_text_at(scope, ref), str(ref).strip(), offset)
    else:
        hits = _hits_in(_text_at(scope, ref), ref.strip(), words) if ref else _hits(scope, words)
        shown = list(islice(hits, offset, offset + _HITS_A_PAGE + 1))
        more = f"[There are more; the same query with offset={offset + _HITS_A_PAGE} gives them.]"
        page = "\n\n".join([*shown[:_HITS_A_PAGE], *[more] * (len(shown) > _HITS_A_PAGE)]) or "[Nothing was found.]"
    sendable: str = strict(page)
    return sendable


def _text_at(scope: Scope, ref: object) -> str:
    is_output = not (isinstance(ref, str) and ref.strip().startswith(_OTHER))
    place = parse_ref(ref if is_output else "m" + str(ref).strip().removeprefix(_OTHER))
    with scope.database.session(Mode.SNAPSHOT) as session:
        scope.head(session)
        part = read_part(session, scope.id, place) if place else None
        if is_output and isinstance(part, ToolCall):
            wanted = CallFilter(conversation=scope.id, place=place)
            part = next((exchange.output for exchange in calls.exchanges(session, wanted)), None)
    if part is None or isinstance(part, ToolOutput) != is_output or isinstance(part, Reasoning):
        raise NotFound(f"Conversation {scope.id!r} has no tool output with this ref. Use the ref in a marker.")
    return readable(part)


def _page(text: str, ref: str, offset: int) -> str:
    if offset and offset >= len(text):
        return f"[The output has only {len(text):,} characters.]"
    page = text[offset : offset + PAGE_CHARACTERS]
    if (tokens := text_tokens(page)) > PAGE_TOKENS:
        page = page[: len(page) * PAGE_TOKENS // tokens]
    stop = offset + len(page)
    rest = f'\n[{len(text) - stop:,} more characters; recall(ref="{ref}", offset={stop}) reads on.]'
    return page + rest if stop < len(text) else page


def _hits(scope: Scope, words: list[str]) -> Iterator[str]:
    """The first place in each part that has all the words, newest first. The tool's own calls are passed over."""
    with scope.database.session() as session:
        scope.head(session)
        wanted = CallFilter(conversation=scope.id, name=RECALL)
        own_calls = {parse_ref(exchange.ref) for exchange in calls.exchanges(session, wanted)}
    stop = None
    while rows := scope.read_range(read_rows, 0, stop, _ROWS_A_READ):
        for row in reversed(rows):
            for index, part in enumerate(row.message.content):
                place = (row.answers or {}).get(index, (row.position, index))
                if place not in own_calls and not isinstance(part, Reasoning):
                    ref = make_ref(*place) if isinstance(part, ToolOutput) else _OTHER + make_ref(*place)[1:]
                    speaker = "tool" if isinstance(part, ToolOutput) else row.message.role
                    yield from islice(_hits_in(readable(part), ref, words, f"{speaker}, "), 1)
        stop = rows[0].position


def _hits_in(text: str, ref: str, words: list[str], speaker: str = "") -> Iterator[str]:
    """Each place of the whole phrase; or, in a text that has all its words apart, each place of the longest."""
    if not all(re.search(re.escape(word), text, re.IGNORECASE) for word in words):
        return
    phrase = re.compile(r"\s+".join(map(re.escape, words)), re.IGNORECASE)
    sought = phrase if phrase.search(text) else re.compile(re.escape(max(words, key=len)), re.IGNORECASE)
    shown_to = 0
    for match in sought.finditer(text):
        if match.start() >= shown_to:
            start, shown_to = max(0, match.start() - _BEFORE), match.start() + _AFTER
            yield f'[{speaker}ref="{ref}", offset={start}] {" ".join(text[start:shown_to].split())}'
