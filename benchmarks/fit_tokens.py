"""Fit the prices in store/tokens/prices.json to o200k.

pip install ".[fit]" && pip install --no-deps llama-index-core
python -m benchmarks.fit_tokens
"""

import itertools
import json
import random
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import nnls

from benchmarks import token_texts
from harness.corpus_texts import corpus_texts
from harness.vocabulary import o200k
from store.tokens.text import PRICES_FILE, UNITS_PER_TOKEN, VIEWS, utf8

Floats = NDArray[np.float64]
Group = tuple[str, int, int]
"""Characters that share a price: their script, their tokens when alone, and how common they are."""

FITTED_CHARACTERS = 0x20000  # The planes above hold rare characters, which take a token for each byte.
BLOCK = 128
SHRINKAGE = 2e-4
MAJOR_LANGUAGES = {"zh", "ja", "ko", "ru", "hi", "ar", "es", "fr", "de", "pt"}


def character_groups() -> list[Group]:
    """The group of each code point. A character that is in many of the vocabulary's tokens is a common one."""
    encoding = o200k()
    uses = Counter(c for token in encoding.token_byte_values() for c in set(token.decode("utf-8", "ignore")))
    groups = []
    for character in map(chr, range(FITTED_CHARACTERS)):
        is_letter = unicodedata.category(character)[0] in "LM"
        script = unicodedata.name(character, "?").split()[0] if is_letter else "symbol"
        if unicodedata.category(character) == "Lu":
            script += " capital"
        alone = len(encoding.encode_ordinary(character))
        groups.append((script, alone, (uses[character].bit_length() + 1) // 2) if alone < 3 else ("rare", alone, 0))
    return groups


def excerpts(texts: list[str], count: int, rng: random.Random) -> Iterator[str]:
    """Pieces from a phrase to a page long, which start and end between words."""
    for text in rng.choices(texts, [min(len(text), 2_000) for text in texts], k=count):
        length = rng.choice([30, 100, 300, 600, 1_200])
        start = rng.randrange(max(1, len(text) - length))
        start = text.find(" ", start, start + 20) + 1 or start if start else 0
        stop = text.find(" ", start + length, start + length + 20)
        yield text[start : stop if stop > 0 else start + length]


def training_texts(rng: random.Random) -> Iterator[str]:
    """The counts set how much each kind of text matters."""
    for texts in corpus_texts(held_out=False).values():
        yield from excerpts([text for text in texts if len(text) > 20], 2_000, rng)
    for texts in token_texts.source_files().values():
        yield from excerpts(texts, 1_500, rng)
    for texts in token_texts.machine_output(rng).values():
        yield from excerpts(texts, 250, rng)
    for language, texts in token_texts.everyday_words(rng).items():
        yield from excerpts(texts, 2_000 if language == "en" else 700 if language in MAJOR_LANGUAGES else 200, rng)
    for language, texts in token_texts.dialogues().items():
        yield from excerpts(texts, 1_000 if language == "english" else 100, rng)
    for texts in token_texts.translations().values():
        yield from excerpts(texts, 50, rng)


def features(text: str, group_of: NDArray[np.intp], groups: int) -> Floats:
    """How often each price is paid."""
    data = utf8(text)
    counts = [np.bincount(np.frombuffer(view.runs(data), np.uint8), minlength=256) for view in VIEWS.values()]
    wide = [ord(character) for character in text if 128 <= ord(character) < FITTED_CHARACTERS]
    return np.concatenate([*counts, np.bincount(group_of[wide], minlength=groups)]).astype(np.float64)


def fit(rows: Floats, tokens: Floats, prior: Floats) -> Floats:
    """Non-negative least squares on the relative error. A price with little evidence stays near its prior."""
    weights = 1 / (tokens + 10)
    rows *= weights[:, None]
    gram = rows.T @ rows + SHRINKAGE * 100 * np.eye(len(prior))
    moments = rows.T @ (tokens * weights) + SHRINKAGE * 100 * prior
    lower = np.linalg.cholesky(gram)
    prices: Floats = nnls(lower.T, np.linalg.solve(lower, moments), maxiter=100_000)[0]
    return prices


def write(by_view: dict[str, list[int]], by_character: list[int]) -> None:
    """Characters are written as each block's usual price, and the exceptions to it."""
    usual = [Counter(by_character[at : at + BLOCK]).most_common(1)[0][0] for at in range(0, FITTED_CHARACTERS, BLOCK)]
    ranges, start = [], 0
    for price, blocks in itertools.groupby(usual):
        stop = start + BLOCK * len(list(blocks))
        ranges.append([start, stop, price])
        start = stop
    ranges.append([start, sys.maxunicode + 1, 4 * UNITS_PER_TOKEN])
    exceptions: dict[int, str] = {}
    for point in range(128, FITTED_CHARACTERS):
        if by_character[point] != usual[point // BLOCK] and unicodedata.category(chr(point)) != "Cn":
            exceptions[by_character[point]] = exceptions.get(by_character[point], "") + chr(point)
    fitted = {"views": by_view, "ranges": ranges, "characters": dict(sorted(exceptions.items()))}
    # Escapes keep direction marks and invisible characters out of the repository.
    body = ",\n".join(f'"{key}":{json.dumps(value, separators=(",", ":"))}' for key, value in fitted.items())
    PRICES_FILE.write_text("{\n" + body + "\n}\n", encoding="ascii")


def main() -> None:
    texts = list(training_texts(random.Random(0)))
    of_character = character_groups()
    groups = {group: number for number, group in enumerate(sorted(set(of_character)))}
    group_of = np.array([groups[group] for group in of_character])
    rows = np.array([features(text, group_of, len(groups)) for text in texts])
    tokens = np.array([len(o200k().encode_ordinary(text)) for text in texts], np.float64)
    prior = np.array([0.0] * 256 * len(VIEWS) + [alone if common < 2 else 0.5 for _, alone, common in groups])
    units = np.clip(np.rint(fit(rows, tokens, prior) * UNITS_PER_TOKEN), 0, 255).astype(int)
    by_view = {name: units[256 * at : 256 * (at + 1)].tolist() for at, name in enumerate(VIEWS)}
    write(by_view, units[256 * len(VIEWS) :][group_of].tolist())
    print(f"Fitted {len(prior):,} prices on {len(texts):,} texts of {tokens.sum():,.0f} tokens.")


if __name__ == "__main__":
    main()
