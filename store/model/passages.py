"""Cutting texts into passages, and ranking those by BM25 on their sets of terms."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import date, timedelta
from itertools import chain

import msgspec

from store.model.terms import Query, terms_of

PASSAGE_TOKENS = 100
"""About what a full passage costs."""
SPEAKERS = ("user", "assistant")
# A window searches only so much of what they said.
MOST_MESSAGES, MOST_TOKENS, LARGEST_PART = 10_000, 1_000_000, 100_000

_SHORTEST, _LONGEST = 250, 500
_NEXT_BEST_END = re.compile(r".*[\u3002\uff01\uff1f]|.*\s|.*[^\w\\]|.*", re.DOTALL)
_K1, _B, _USUAL_LENGTH = 1.2, 0.75, 400
_USER_WEIGHT = 2
_NEIGHBOURS = {-2: 0.15, -1: 0.3, 1: 0.3, 2: 0.15}
_FAR = 3
_YEAR_9999 = 253_370_764_800_000


class Source(msgspec.Struct, gc=False):
    """The text of one stored part."""

    created_at: int
    conversation_id: str
    position: int
    index: int
    role: str
    """``tool`` for an output, in whatever message it is."""
    name: str | None
    text: str
    type: str = "Text"
    timestamp: int | None = None
    """The host's own, which says better than ``created_at`` when it was said."""

    @property
    def speaker(self) -> str:
        """One line with no bracket, so that neither a name nor a role can end the heading that it stands in."""
        return " ".join(re.findall(r"[\w.@'-]+", f"{self.role} {self.name or ''}"[:80]))

    @property
    def date(self) -> str:
        """Empty for a message that was never stored, unless it has a timestamp."""
        time = 1000 * self.timestamp if self.timestamp and self.timestamp < _YEAR_9999 else self.created_at
        return (date(1970, 1, 1) + timedelta(microseconds=time)).isoformat() if time else ""

    @property
    def ref(self) -> str:
        """An output's ref begins with m, and names its call. The ref of any other part begins with t."""
        return f"t{self.position}p{self.index}"


def oldest_searched(sizes: Iterable[tuple[int, int]]) -> int:
    """Where a window's search begins. ``sizes`` has the position and the tokens of each text, newest first."""
    total = 0
    for position, tokens in sizes:
        if (total := total + tokens) > MOST_TOKENS:
            return position + 1
    return 0


class Passage(msgspec.Struct, gc=False):
    source: Source
    start: int
    stop: int
    terms: tuple[str, ...]
    """Those of the query that it holds. Its speaker's name counts as part of it."""
    is_exact: bool = False
    """Whether the query stands in it as a phrase."""
    score: float = 0
    rarity: float = 0
    """The sum of ln(N / df) over its terms."""

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.stop]


def _spans(text: str) -> Iterator[tuple[int, int]]:
    """A passage ends with a line or a sentence if it can, and else between two words."""
    start, find = 0, text.rfind
    while (most := start + _LONGEST) < len(text):
        least = start + _SHORTEST
        stop = 1 + max(find("\n", least, most), find(". ", least, most), find("? ", least, most))
        if not stop and (match := _NEXT_BEST_END.match(text, least, most)):
            stop = match.end()
        yield start, stop
        start = stop
    if text:
        yield start, len(text)


def indexed_terms(name: str | None, text: str) -> set[str]:
    """All that a search can find: in the name, the whole text, or a passage, which may end inside a long word."""
    spans = list(_spans(text))
    is_cut_at_spaces = all(text[stop - 1].isspace() or text[stop].isspace() for _, stop in spans[:-1])
    pieces = [] if is_cut_at_spaces else [text[start:stop] for start, stop in spans]
    return terms_of(" ".join([name or "", text, *pieces]))


def passages_of(source: Source, query: Query) -> list[Passage]:
    text, of_name = source.text, query.held_by([source.name])[0] if source.name else ()
    spans = list(_spans(text))
    held = query.held_by([text[start:stop] for start, stop in spans])
    passages = [Passage(source, start, stop, terms) for (start, stop), terms in zip(spans, held, strict=True)]
    if len(held_terms(passages)) == len(query.terms):
        _mark_phrases(passages, query.phrases_in(source.text))
    for passage in passages if of_name else ():
        passage.terms += tuple(term for term in of_name if term not in passage.terms)
    return passages


def held_terms(passages: list[Passage]) -> set[str]:
    return {term for passage in passages for term in passage.terms}


def _mark_phrases(passages: list[Passage], phrases: list[tuple[int, int]]) -> None:
    """The passage in which a phrase begins grows to hold all of it."""
    remaining = iter(passages)
    passage, end = None, 0
    for start, stop in phrases:
        while passage is None or end <= start:
            end = (passage := next(remaining)).stop
        passage.is_exact, passage.stop = True, max(passage.stop, stop)


def ranked(parts: Iterable[list[Passage]], total: int) -> list[Passage]:
    """The passages that hold a term or stand near one that does, best first.

    ``parts`` has the passages of each source. ``total`` is about how many passages the whole scope has.
    """
    placed = dict(_in_reading_order(parts))
    frequency = Counter(chain.from_iterable(passage.terms for passage in placed.values()))
    total = max([total, *frequency.values()])
    weight = {term: math.log(1 + (total - count + 0.5) / (count + 0.5)) for term, count in frequency.items()}
    rarity = {term: math.log(total / count) for term, count in frequency.items()}
    for at, passage in placed.items():
        if passage.terms:
            length = (passage.stop - passage.start) / _USUAL_LENGTH
            score = sum(map(weight.__getitem__, passage.terms)) * (_K1 + 1) / (1 + _K1 * (1 - _B + _B * length))
            passage.score += score
            passage.rarity = sum(map(rarity.__getitem__, passage.terms))
            for distance, share in _NEIGHBOURS.items():
                if neighbour := placed.get(at + distance):
                    neighbour.score += share * score
    return sorted(
        (passage for passage in placed.values() if passage.score or passage.is_exact), key=_merit, reverse=True
    )


def _merit(passage: Passage) -> tuple[bool, float, int, str, int, int, int]:
    """Of two that score the same, the newer comes first, and in one message the earlier."""
    source = passage.source
    score = passage.score * (_USER_WEIGHT if source.role == "user" else 1)
    newness = source.created_at, source.conversation_id, source.position
    return passage.is_exact, score, *newness, -source.index, -passage.start


def _place(passages: list[Passage]) -> tuple[str, int, int]:
    source = passages[0].source
    return source.conversation_id, source.position, source.index


def _in_reading_order(parts: Iterable[list[Passage]]) -> Iterator[tuple[int, Passage]]:
    """Each passage with a number that says which are its neighbours. A message that is not among them counts as one."""
    at, last_id, last_position = 0, "", 0
    for passages in sorted(filter(None, parts), key=_place):
        id, position, _ = _place(passages)
        at += max(0, position - last_position - 1) if id == last_id else _FAR
        yield from enumerate(passages, at)
        at, last_id, last_position = at + len(passages), id, position
