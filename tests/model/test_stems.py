"""One index is read by workers on any Python, so the stemmer that stands in for PyStemmer must give its stems."""

import re
from pydoc_data.topics import topics

import pytest
from snowballstemmer.english_stemmer import EnglishStemmer

from store.model import terms


@pytest.mark.slow
def test_terms_are_the_same_without_pystemmer(monkeypatch):
    words = sorted(set(re.findall("[a-z]+", " ".join(topics.values()).lower())))
    usual = list(map(terms.terms_of, words))
    monkeypatch.setattr(terms, "_english_stemmer", EnglishStemmer)

    assert list(map(terms.terms_of, words)) == usual
    assert terms.terms_of("dying skies generously") == {"die", "sky", "generous"}
