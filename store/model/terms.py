"""The terms of a text, and a query that looks for them. Every search uses these, with the index and without.

A term is an English word's stem, a part of an identifier, or one or two characters of a script that has no spaces.
"""

import operator
import re
import unicodedata
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, chain, filterfalse

from store.errors import InvalidArgument

try:
    from Stemmer import Stemmer

    _english_stemmer = partial(Stemmer, "english", maxCacheSize=0)
except ImportError:  # PyStemmer has no wheel for the newest Python. This gives the same stems, but slowly.
    from snowballstemmer.english_stemmer import EnglishStemmer

    _english_stemmer = EnglishStemmer

MOST_WORDS, LONGEST_QUERY = 256, 100_000
_RANKING_ENDS = 32
_LONGEST_IDENTIFIER, _LONGEST_PHRASE = 64, 500

_HAN = "\u3005\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
# Thai, Lao, Tibetan, Burmese, Khmer and kana. Korean has spaces, but joins its particles to the word.
_UNSPACED = re.compile(f"[{_HAN}\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\uac00-\ud7af]+")
_ONE_HAN = re.compile(f"[{_HAN}]")
# Each alternative begins with a plain character, which lets `re` skip to it quickly.
_ESCAPE = re.compile(r"\x1b\[[0-9;]*m|\\(?:\\{0,7}u001b\[[0-9;]*m|u([0-9a-fA-F]{4})|([nrt])([A-Za-z0-9]*))")
_BEYOND_ASCII = re.compile(r"[^\x00-\x7f]+")
_PILE_OF_MARKS = re.compile(r"[^\w\x00-\x7f]{31,}")  # Putting them in order would take quadratic time.
_NOTHING = r"\A(?!)"
_NO_LETTER = re.compile(r"\W")
_HUMP = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_NUMBERED = re.compile(r"([a-z]+)([0-9]+)|([0-9]+)([a-z]+)")
_SEPARATORS_BLANKED = bytes(byte if byte > 127 or chr(byte).isalnum() else 32 for byte in range(256))

_FILLER = frozenset(
    re.findall(
        r"\w+",
        """a about after again all also am an and any are aren as at be because been before being both but by can could
        couldn d did didn do does doesn doing don each for from had has have having he her here hers him his how i if in
        into is isn it its just ll m me might more most much must my myself no nor not now of on once only or other our
        ours re s shall she should so some such t than that the their theirs them then there these they this those to
        too us ve very was wasn we were what when where which while who whom whose why will with would you your yours
        hello hey hi ok okay please sure thank thanks yeah yes""",
    )
)


def _unescaped(escape: re.Match[str]) -> str:
    code, letter, rest = escape.groups()
    if letter:  # It is either a path, or a line break in JSON.
        return f" {letter}{rest} {rest}"
    return chr(int(code, 16)) if code else " "


def _mark_or_space(character: re.Match[str]) -> str:
    """To `re`, the vowel signs of Indian scripts are no letters. A variation selector only picks a glyph."""
    is_mark = unicodedata.category(character[0]) in ("Mn", "Mc") and not "\ufe00" <= character[0] <= "\ufe0f"
    return character[0] if is_mark else " "


def _folded(run: re.Match[str]) -> str:
    letters = run[0].casefold()
    letters = letters if letters.isalnum() else _NO_LETTER.sub(_mark_or_space, letters)
    return letters if max(letters) < "\u0e00" else _UNSPACED.sub(r" \g<0> ", letters)


def _words(text: str) -> bytes:
    """The words with spaces between them. ASCII letters keep their case, which shows the parts of an identifier."""
    if "\\" in text or "\x1b" in text:
        text = _ESCAPE.sub(_unescaped, text)
    if not text.isascii():
        if not unicodedata.is_normalized("NFKC", text):
            text = unicodedata.normalize("NFKC", _PILE_OF_MARKS.sub(" ", text))
        text = _BEYOND_ASCII.sub(_folded, text)
    return text.encode().translate(_SEPARATORS_BLANKED)


def _is_unspaced(word: str) -> bool:
    return not word.isascii() and _UNSPACED.match(word) is not None


def _pairs(run: str) -> Iterator[str]:
    return map(operator.add, run, run[1:])


def _forms(word: str) -> list[str]:
    """The word, and then its parts if it has any."""
    lower = word.lower()
    if word[1:] == lower[1:] or len(word) > _LONGEST_IDENTIFIER or len(parts := _HUMP.split(word)) == 1:
        return [lower]
    return [lower, *map(str.lower, parts)]


def _stems(forms: Iterable[str]) -> list[str]:
    stem = _english_stemmer().stemWord  # One stemmer must not serve two threads, and making one costs little.
    return [stem(form) if form.isascii() and form.isalpha() else form for form in forms]


def _terms(words: Iterable[str]) -> set[str]:
    forms: set[str] = set()
    for word in words:
        if word.isascii() and word.islower():
            forms.add(word)
        else:
            forms.update(chain(word, _pairs(word)) if _is_unspaced(word) else _forms(word))
    # "4711" finds "order4711". A query is not split so, or that would find every order beside every 4711.
    numbered = map(_NUMBERED.fullmatch, filterfalse(str.isalpha, forms))
    forms.update([half for match in numbered if match for half in match.groups() if half])
    return set(_stems(forms))


def terms_of(text: str) -> set[str]:
    return _terms(set(_words(text).decode().split()))


def _root(term: str) -> str:
    """What every word with this term spells. A stem can end otherwise: "hoping" gives "hope", and "dying" "die"."""
    if not (term.isascii() and term.isalpha()) or len(term) < 3:
        return term
    return term[0] if term[1:] == "ie" else term[:-1] if term[-1] in "eily" else term


def _lowered(text: str) -> str:
    """Every character keeps its place, though a dotted I would become two. A final sigma is folded as in a query."""
    return text.lower() if text.isascii() else text.replace("\u0130", "i").lower().replace("\u03c2", "\u03c3")


def _beginning(letters: str) -> str:
    """A pattern for a word that begins so. It looks behind only afterwards, so that `re` can skip to the letters."""
    escaped = re.escape(letters)
    return f"{escaped}(?<![a-z0-9]{escaped})"


class Query:
    """What a caller typed. No character in it is syntax."""

    def __init__(self, text: str) -> None:
        if len(text) > LONGEST_QUERY:
            raise InvalidArgument(f"A search takes up to {LONGEST_QUERY:,} characters. Search for less.")
        self._text, self._typed = text, _words(text).decode().split()
        if len(words := dict.fromkeys(self._typed)) > MOST_WORDS:
            raise InvalidArgument(f"A search takes up to {MOST_WORDS} different words. Search for fewer.")
        needs: list[tuple[str, ...]] = []
        telling: list[str] = []
        for word in words:
            if _is_unspaced(word):
                pairs = list(_pairs(word)) or [word]
                needs += [(pair,) for pair in pairs]
                telling += [*pairs, *_ONE_HAN.findall(word)]
            else:
                whole, *parts = stems = _stems(forms := _forms(word))
                needs += [(whole, part) for part in parts] or [(whole,)]
                telling += [term for term, form in zip(stems, forms, strict=True) if form not in _FILLER]
        self.needs = list(dict.fromkeys(needs))
        """A text has every word if it has one term of each of these. An identifier can be there whole or in parts."""
        if len(self.needs) > 4 * MOST_WORDS:
            raise InvalidArgument(f"A search takes up to {4 * MOST_WORDS:,} different terms. Search for less.")
        self.is_filler = not telling
        """Whether it has only words such as "the" and "thanks"."""
        terms = list(dict.fromkeys(telling or chain(*self.needs)))
        self.terms = terms if len(terms) <= 2 * _RANKING_ENDS else terms[:_RANKING_ENDS] + terms[-_RANKING_ENDS:]
        """Those that rank a passage: of many, the first and the last. Filler counts only if there is nothing else."""
        self._spaced = [f" {word} ".encode() for word in words]
        self._as_typed = f" {' '.join(self._typed).lower()} ".encode()
        self._terms_of_word: dict[bytes, set[str]] = {}
        self._in_a_row: re.Pattern[str] | None = None
        self._beginnings: re.Pattern[str] | None = None

    def held_by(self, texts: Sequence[str], terms: Iterable[str] | None = None) -> list[tuple[str, ...]]:
        """For each text, which of the query's ``terms`` are in `terms_of` it.

        Only the words that spell a term's root are stemmed, which is several times quicker than making all terms.
        """
        each = list(map(_words, texts))
        words = b" ".join([*each, b""])
        lower, terms_of_word = words.lower(), self._terms_of_word
        held: list[tuple[str, ...]] = [()] * len(each)
        ends = list(accumulate([len(text) + 1 for text in each]))
        for term in self.terms if terms is None else terms:
            root, is_unspaced, stop = _root(term).encode(), _is_unspaced(term), 0
            while (at := lower.find(root, stop)) >= 0:
                stop = words.find(b" ", at)
                if not is_unspaced:
                    if (word := words[words.rfind(b" ", 0, at) + 1 : stop]) not in terms_of_word:
                        terms_of_word[word] = _terms([word.decode()])
                    if term not in terms_of_word[word]:
                        continue
                number = bisect_right(ends, at)
                held[number] += (term,)
                stop = ends[number]
        return held

    def is_all_in(self, text: str) -> bool:
        """Most hits have the very words that were typed, and then nothing has to be stemmed."""
        if all(map((b" %b " % _words(text)).__contains__, self._spaced)):
            return True
        held = set(self.held_by([text], set(chain(*self.needs)))[0])
        return not any(map(held.isdisjoint, self.needs))

    def phrases_in(self, text: str) -> Iterator[re.Match[str]]:
        """Where the words stand as they were typed, but for case and punctuation."""
        return self._phrase().finditer(_lowered(text))

    def first_in(self, text: str) -> int:
        """Where to show a text: at the phrase, or else at the first word that begins like one of the terms."""
        # To compile the pattern would take longer than the rest of most searches.
        blanked = text.encode().lower().translate(_SEPARATORS_BLANKED) if text.isascii() and self._typed else b""
        if blanked and (at := (b" %b " % blanked).find(self._as_typed)) >= 0:
            return at
        if match := self._phrase().search(lowered := _lowered(text)):
            return match.start()
        if self._beginnings is None:
            self._beginnings = re.compile("|".join(_beginning(_root(term)) for term in self.terms))
        if match := self._beginnings.search(lowered):
            return match.start()
        return min((at for term in self.terms if (at := lowered.find(_root(term))) >= 0), default=0)

    def _phrase(self) -> re.Pattern[str]:
        """A query that has no words, such as "->", is sought as it is."""
        if self._in_a_row is None:
            if len(self._text) > _LONGEST_PHRASE:
                pattern = ""
            elif self._typed:
                first, *others = map(str.lower, self._typed)
                pattern = r"[\W_]*".join([_beginning(first), *map(re.escape, others)]) + "(?![a-z0-9])"
            else:
                pattern = r"\s+".join(map(re.escape, self._text.split()))
            self._in_a_row = re.compile(pattern or _NOTHING)
        return self._in_a_row
