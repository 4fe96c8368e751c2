import math
import tracemalloc
from decimal import Decimal, localcontext

import pytest
from hypothesis import given
from hypothesis import strategies as st

from store.model import integers
from store.model.json import dumps, loads


@given(st.sampled_from([2, 7, 10]), st.integers(500, 9000), st.integers(-1, 1), st.sampled_from([1, -1]))
def test_a_huge_integer_has_its_decimal_digits_whatever_the_hosts_precision(base, exponent, offset, sign):
    number = sign * (base**exponent + offset)
    digits = str(Decimal(number))

    with localcontext(prec=3):
        assert dumps([number, math.inf]) == f"[{digits},Infinity]"
        assert loads(f"[{digits},Infinity]") == [number, math.inf]


def test_only_short_pieces_of_a_huge_integer_meet_the_quadratic_conversions(monkeypatch):
    converted = []

    def recording(convert, kind):
        return lambda value: (isinstance(value, kind) and converted.append(len(str(value)))) or convert(value)

    monkeypatch.setattr(integers, "Decimal", recording(Decimal, int))
    monkeypatch.setattr(integers, "int", recording(int, (str, Decimal)), raising=False)

    assert loads(dumps(7**50_000)) == 7**50_000
    assert len(converted) > 100 and max(converted) < 700


def test_odd_values_keep_the_spelling_that_stored_rows_and_digests_have():
    value = {"\ud83d\ude00": ["\\\ud83d\ude00\\Ud83d\udc00\0é", -math.inf, 1e16, True, None, {}]}
    text = r'{"\Ud83d\ude00":["\\\Ud83d\ude00\\Ud83d\udc00\u0000é",-Infinity,1e+16,true,null,{}]}'

    assert (dumps(value), loads(text)) == (text, value)


@pytest.mark.parametrize("character", ["x", "\\", "\ud800"])
def test_an_odd_value_beside_long_text_takes_a_few_times_its_size_in_memory(character):
    value = [[[character * 2**21, math.inf, "\ud83d\ude00"]]]
    tracemalloc.start()
    text = dumps(value)
    read = loads(text)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert read == value and peak < 16 * len(text)
