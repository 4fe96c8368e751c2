import pytest

from harness import token_accuracy
from harness.corpus_texts import corpus_texts
from harness.shared import PROVIDERS
from harness.token_samples import LANGUAGES
from harness.vocabulary import o200k
from store import FileData, InlineData, Message, StoreError, fit
from store.counters import tiktoken_counter
from tests.samples import pdf, png, prose, task, user


def test_nine_in_ten_texts_are_within_15_percent_of_o200k():
    by_source = corpus_texts(held_out=True)

    assert by_source
    for name, texts in by_source.items():
        assert token_accuracy.share_near(token_accuracy.against_o200k(texts)) >= 0.9, name


@pytest.mark.parametrize("language", LANGUAGES)
def test_other_scripts_are_within_15_percent_of_o200k(language):
    assert token_accuracy.against_o200k(["\n\n".join(LANGUAGES[language])]) == [pytest.approx(1, abs=0.15)]


def test_requests_of_text_come_near_each_providers_count():
    found = token_accuracy.against_providers()
    for provider in PROVIDERS:
        assert token_accuracy.median_error(found["text", provider]) <= 0.1, provider
        assert token_accuracy.share_too_low(found["text", provider]) <= 0.1, provider


def cost(part, format):
    with_it, without = (fit([Message("user", parts)], None, format=format) for parts in (["See.", part], ["See."]))
    return with_it.tokens - without.tokens


@pytest.mark.parametrize(
    ("format", "size", "expected"),
    [
        ("openai-chat", (100, 100), 255),
        ("openai-chat", (1024, 1024), 765),
        ("openai-responses", (2048, 4096), 1105),
        ("anthropic", (1000, 1000), 1334),
        ("gemini", (300, 300), 258),
        ("gemini", (960, 540), 6 * 258),
    ],
)
def test_an_image_costs_by_its_pixels_and_not_by_its_bytes(format, size, expected):
    assert cost(png(*size), format) == cost(png(*size, noise=True), format) == expected


@pytest.mark.parametrize("format", PROVIDERS)
def test_a_pdf_costs_by_its_pages(format):
    assert cost(pdf(7), format) == 7 * cost(pdf(1), format) > 0


@pytest.mark.parametrize("mime_type", ["image/png", "application/pdf", "audio/wav", "video/mp4"])
def test_what_cannot_be_measured_gets_the_same_allowance_at_any_size(mime_type):
    parts = InlineData(mime_type, b"x"), InlineData(mime_type, bytes(10**6)), FileData("https://example.org", mime_type)

    assert len({part.estimated_tokens() for part in parts}) == 1


def test_the_tiktoken_counter_counts_text_exactly():
    count, text = tiktoken_counter(o200k()), prose(99) + " <|endoftext|>"

    assert count(user(text)) - count(user("")) == len(o200k().encode_ordinary(text))
    assert sum(map(count, fit(task(50), 500, counter=count).messages)) <= 500
    with pytest.raises(StoreError, match="no encoding or model 'nothing'"):
        tiktoken_counter("nothing")
