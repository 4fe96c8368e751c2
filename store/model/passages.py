"""Cutting texts into passages, and ranking those by BM25 on their sets of terms."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import date, timedelta
from itertools import chain, islice, pairwise, repeat
from operator import attrgetter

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
_NEXT, _NEXT_BUT_ONE = 0.3, 0.15
"""The shares of its neighbours' scores that a passage gets."""
_SOURCES_AT_ONCE = 100
_YEAR_9999 = 253_370_764_800_000


class Source(msgspec.Struct, gc=False):
    """The text of one stored part."""

    created_at: int
    conversation_id: str
    position: int
    index: int
    role: str
    """``tool`` for an output, in whatever message it is."""
    text: str
    type: str = "Text"
    name: str | None = None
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

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.stop]


def _bounds(text: str) -> list[int]:
    """Where passages begin and end. One ends with a line or a sentence if it can, and else between two words."""
    bounds, stop, find, length = [0], 0, text.rfind, len(text)
    while (most := stop + _LONGEST) < length:
        least = stop + _SHORTEST
        stop = 1 + find("\n", least, most)
        stop = 1 + find(". ", stop or least, most) or stop
        stop = 1 + find("? ", stop or least, most) or stop
        if not stop and (match := _NEXT_BEST_END.match(text, least, most)):
            stop = match.end()
        bounds.append(stop)
    return [*bounds, length]


def indexed_terms(name: str | None, text: str) -> set[str]:
    """All that a search can find: in the name, the whole text, or a passage, which may end inside a long word."""
    bounds = _bounds(text)
    is_cut_at_spaces = all(text[stop - 1].isspace() or text[stop].isspace() for stop in bounds[1:-1])
    pieces = [] if is_cut_at_spaces else [text[start:stop] for start, stop in pairwise(bounds)]
    return terms_of(" ".join([name or "", text, *pieces]))


def passages_of(sources: Iterable[Source], query: Query) -> Iterator[list[Passage]]:
    """The passages of each source that has text. Many are looked through at once, which is quicker."""
    remaining = (source for source in sources if source.text)
    while batch := list(islice(remaining, _SOURCES_AT_ONCE)):
        bounds = [_bounds(source.text) for source in batch]
        texts = [source.text[a:b] for source, some in zip(batch, bounds, strict=True) for a, b in pairwise(some)]
        held, of_names = iter(query.held_by(texts)), query.held_by([source.name or "" for source in batch])
        for source, some, of_name in zip(batch, bounds, of_names, strict=True):
            passages = list(map(Passage, repeat(source), some, some[1:], held))  # It takes only this source's share.
            if len(held_terms(passages)) == len(query.terms):
                _mark_phrases(passages, query.phrases_in(source.text))
            for passage in passages if of_name else ():
                passage.terms += tuple(term for term in of_name if term not in passage.terms)
            yield passages


def held_terms(passages: list[Passage]) -> set[str]:
    return {term for passage in passages for term in passage.terms}


def _mark_phrases(passages: list[Passage], phrases: Iterable[re.Match[str]]) -> None:
    """The passage in which a phrase begins grows to hold all of it."""
    remaining = iter(passages)
    passage, end = None, 0
    for phrase in phrases:
        while passage is None or end <= phrase.start():
            end = (passage := next(remaining)).stop
        passage.is_exact, passage.stop = True, max(passage.stop, phrase.end())


def frequencies(passages: Iterable[Passage]) -> Counter[str]:
    """How many passages hold each term."""
    return Counter(chain.from_iterable([passage.terms for passage in passages]))


def ranked(parts: list[list[Passage]], total: int) -> list[Passage]:
    """The passages that hold a term or stand near one that does, best first.

    ``parts`` has the passages of each source. ``total`` is about how many passages the whole scope has.
    """
    # Of two that score the same, the newer comes first, and in one message the earlier.
    passages = list(chain.from_iterable(sorted(parts, key=_newness, reverse=True)))
    frequency = frequencies(passages)
    total = max([total, *frequency.values()])
    weights = {term: math.log(1 + (total - count + 0.5) / (count + 0.5)) for term, count in frequency.items()}
    row = _in_reading_order(parts)
    alone = [_bm25(passage, weights) if passage and passage.terms else 0.0 for passage in row]
    for at, passage in enumerate(row):
        if passage:
            near = _NEXT * (alone[at - 1] + alone[at + 1]) + _NEXT_BUT_ONE * (alone[at - 2] + alone[at + 2])
            passage.score = (alone[at] + near) * (_USER_WEIGHT if passage.source.role == "user" else 1)
    passages.sort(key=attrgetter("score"), reverse=True)
    exact = [passage for passage in passages if passage.is_exact]
    return exact + [passage for passage in passages if passage.score and not passage.is_exact]


def _bm25(passage: Passage, weights: dict[str, float]) -> float:
    length = (passage.stop - passage.start) / _USUAL_LENGTH
    return sum(map(weights.__getitem__, passage.terms)) * (_K1 + 1) / (1 + _K1 * (1 - _B + _B * length))


def _newness(passages: list[Passage]) -> tuple[int, str, int, int]:
    source = passages[0].source
    return source.created_at, source.conversation_id, source.position, -source.index


def _place(passages: list[Passage]) -> tuple[str, int, int]:
    source = passages[0].source
    return source.conversation_id, source.position, source.index


def _in_reading_order(parts: list[list[Passage]]) -> list[Passage | None]:
    """A gap stands for a message that is not among them. There are two before each conversation, and at the end."""
    row: list[Passage | None] = []
    last_id, last_position = "", 0
    for passages in sorted(parts, key=_place):
        id, position, _ = _place(passages)
        row += [None] * (min(2, position - last_position - 1) if id == last_id else 2)
        row += passages
        last_id, last_position = id, position
    return [*row, None, None]
