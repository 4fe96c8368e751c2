import random

import pytest

from store.tokens import text
from store.tokens.text import UNITS_PER_TOKEN, VIEWS, text_tokens, utf8


def plain_runs(view, data):
    base, kinds = max(view.kinds) + 1, data.translate(view.kinds)
    return [sum(kinds[at - back] * base**back for back in range(min(view.span, at + 1))) for at in range(len(data))]


@pytest.mark.parametrize("length", [1, 2, 3, 40, 41, 3_000])
@pytest.mark.parametrize(
    "alphabet", ["".join(map(chr, range(128))), "aZ9 é中🧳\ud800", "🧳"], ids=["ASCII", "mixed", "dear"]
)
def test_the_estimate_is_the_plain_sum_of_its_prices(alphabet, length):
    given = "".join(random.Random(length).choices(alphabet, k=length))
    by_view, _, by_character = text._prices()

    units = sum(table[run] for view, table in by_view for run in plain_runs(view, utf8(given)))
    units += sum(by_character[ord(character)] for character in given if not character.isascii())

    assert text_tokens(given) == max(1, round(units / UNITS_PER_TOKEN))
    assert all(sorted(view.runs(utf8(given))) == sorted(plain_runs(view, utf8(given))) for view in VIEWS.values())
