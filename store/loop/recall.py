"""The recall tools: reading and searching what a window left out. Their arguments come from a model."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from store.database.session import Mode, Session
from store.errors import InvalidArgument, NotFound
from store.formats.registry import OWNERS_RECALL, RECALL
from store.log import calls
from store.log.conversations import Head, stored_info
from store.log.messages import read_part
from store.log.search import Finder, Searched, call_of, places_of_tools
from store.log.terms import text_of
from store.log.transaction import Scope
from store.model import arguments
from store.model.json import dumps, loads, strict
from store.model.parts import (
    FileData,
    InlineData,
    Part,
    Reasoning,
    Resource,
    Text,
    ToolCall,
    ToolOutput,
    flattened,
    is_text_file,
    output_parts,
    readable,
)
from store.model.passages import SPEAKERS, Passage, Source, passages_of, ranked
from store.model.steps import make_ref, parse_ref
from store.model.terms import Query
from store.tokens import text_tokens

PAGE_CHARACTERS = 4_000
PAGE_TOKENS = 800
"""Small enough that a window of 2,000 tokens does not have to shorten the page in its turn."""
_HITS_A_PAGE = 8
_BEFORE = 100
_LONGEST_TITLE = 80


class _NoSuchRef(NotFound):
    """Unlike a conversation that is gone, this is the model's mistake."""


def answer(scope: Scope, name: str, call_arguments: object) -> str | list[Part]:
    """The model chooses the query, and never whose conversations it reads."""
    if name not in (RECALL, OWNERS_RECALL):
        raise InvalidArgument(f"The recall tools are {RECALL} and {OWNERS_RECALL}, and not {name!r}.")
    if isinstance(call_arguments, str):  # As OpenAI's APIs give them.
        with suppress(ValueError, RecursionError):
            call_arguments = loads(call_arguments)
    asked: Mapping[str, Any] = call_arguments if isinstance(call_arguments, Mapping) else {}
    owner = None
    if name == OWNERS_RECALL:
        with scope.database.session() as session:
            owner = named_owner(scope, scope.head(session))
    try:
        if owner is None:
            return of_conversation(scope, asked.get("ref"), asked.get("query"), asked.get("offset"))
        with scope.database.session() as session:
            return of_owner(session, owner, asked.get("query"), asked.get("offset"))
    except (_NoSuchRef, InvalidArgument) as error:
        return f"[{error}]"


def named_owner(scope: Scope, head: Head | None) -> str:
    if not isinstance(owner := head.owner if head else scope.owner, str):
        raise InvalidArgument(f'recall="owner" needs a conversation that has an owner, and {scope.id!r} has none.')
    return owner


def _offset(offset: Any) -> int:
    # Gemini gives every number as a float, and some models fill an argument that they do not use with nothing.
    whole = int(offset) if type(offset) is float and offset.is_integer() else offset or 0
    return arguments.count(whole, "offset") or 0


def of_owner(session: Session, owner: str, text: Any, offset: Any) -> str:
    """A sub-agent's conversation is left out, since neither side of it is the user."""
    query, start = Query(arguments.text(text, "query")), _offset(offset)
    reach = Searched(owner, roles=frozenset(SPEAKERS), types=("Text",), children=False)
    passages: dict[str, Passage] = {}
    for passage in Finder(session, reach).best(query) if query.terms else ():
        passages.setdefault(passage.text, passage)  # A fork repeats its source.

    def shown(passage: Passage) -> str:
        source = passage.source
        info = stored_info(session, source.conversation_id)
        title = info.title if info and info.owner == owner else None  # The id may be another's by now.
        name = _one_line(title or source.conversation_id)[:_LONGEST_TITLE]
        return f"[{source.speaker}, {source.date}, in {dumps(name)}] {_one_line(passage.text)}"

    return _page_of_hits(map(shown, islice(passages.values(), start, None)), start)


def of_conversation(scope: Scope, ref: Any, text: Any, offset: Any) -> str | list[Part]:
    start = _offset(offset)
    if text is None or not arguments.text(text, "query").strip():
        return _read(_part_at(scope, ref), str(ref).strip(), start)
    query = Query(text)
    if ref:
        parts = list(passages_of([Source(0, scope.id, 0, 0, "", _whole_text(_part_at(scope, ref)))], query))
        best = (passage for passage in ranked(parts, sum(map(len, parts))) if passage.terms or passage.is_exact)
        hits = (_hit(passage, query, f'ref="{ref.strip()}"') for passage in islice(best, start, None))
        return _page_of_hits(hits, start)
    with scope.database.session(Mode.SNAPSHOT) as session:
        if (head := scope.head(session)) is None:
            return _page_of_hits([], start)
        own = places_of_tools(session, scope.id, [RECALL, OWNERS_RECALL])
        finder = Finder(session, Searched(head.owner, scope.id, types=None))
        passages = finder.best(query, lambda source: (source.position, source.index) not in own)
        return _page_of_hits((_with_ref(session, passage, query) for passage in passages[start:]), start)


def _with_ref(session: Session, passage: Passage, query: Query) -> str:
    source = passage.source
    ref = make_ref(*call_of(session, source)) if source.type == "ToolOutput" else source.ref
    return _hit(passage, query, f'{source.speaker}, ref="{ref}"')


def _hit(passage: Passage, query: Query, heading: str) -> str:
    start = passage.start + max(0, query.first_in(passage.text) - _BEFORE)
    return f"[{heading}, offset={start}] {_one_line(passage.source.text[start : passage.stop])}"


def _one_line(text: str) -> str:
    """Each hit is one line, so its text cannot pass for another hit."""
    return " ".join(text.split())


def _page_of_hits(hits: Iterable[str], offset: int) -> str:
    shown: list[str] = []
    tokens = 0
    for hit in hits:
        tokens += text_tokens(hit)
        if len(shown) == _HITS_A_PAGE or (shown and tokens > PAGE_TOKENS):
            shown.append(f"[There are more; the same query with offset={offset + len(shown)} gives them.]")
            break
        shown.append(hit)
    page: str = strict("\n\n".join(shown) or "[Nothing was found.]")
    return page


def _part_at(scope: Scope, ref: object) -> Part:
    is_output = not (isinstance(ref, str) and ref.strip().startswith("t"))
    place = parse_ref(ref if is_output else "m" + str(ref).strip()[1:])
    with scope.database.session(Mode.SNAPSHOT) as session:
        scope.head(session)
        part = read_part(session, scope.id, place) if place else None
        if place and is_output and isinstance(part, ToolCall):
            exchange = calls.exchange_at(session, scope.id, place)
            part = exchange.output if exchange else None
    if part is None or isinstance(part, ToolOutput) != is_output or isinstance(part, Reasoning):
        raise _NoSuchRef(f"Conversation {scope.id!r} has no tool output with this ref. Use the ref in a marker.")
    return part


def _whole_text(part: Part) -> str:
    """What offsets count in. For an output, that is the text which a window shortens."""
    return text_of(part) if isinstance(part, ToolCall) else readable(part)


def _read(part: Part, ref: str, offset: int) -> str | list[Part]:
    """Media come with the first page."""
    text = _whole_text(part)
    page: str = strict(_page(text, ref, offset))
    media = [held for held in flattened([part]) if _is_media(held)]
    if offset or not media:
        return page
    held = output_parts(part) if isinstance(part, ToolOutput) else media
    return held if held and page == text else [Text(page), *media]


def _is_media(part: Part) -> bool:
    return isinstance(part, (InlineData, FileData, Resource)) and not is_text_file(part)


def _page(text: str, ref: str, offset: int) -> str:
    if offset and offset >= len(text):
        return f"[The output has only {len(text):,} characters.]"
    page = text[offset : offset + PAGE_CHARACTERS]
    if (tokens := text_tokens(page)) > PAGE_TOKENS:
        page = page[: len(page) * PAGE_TOKENS // tokens]
    stop = offset + len(page)
    rest = f'\n[{len(text) - stop:,} more characters; recall(ref="{ref}", offset={stop}) reads on.]'
    return page + rest if stop < len(text) else page
