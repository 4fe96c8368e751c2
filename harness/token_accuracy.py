"""How near the estimate comes to o200k, and to what the providers counted."""

import statistics
from collections import defaultdict

from harness.shared import lines
from harness.vocabulary import o200k
from store import FileData, InlineData, Message, fit, formats
from store.model.parts import flattened
from store.tokens import text_tokens


def against_o200k(texts: list[str]) -> list[float]:
    """Estimate / count, for the texts of over 50 tokens."""
    counts = ((text, len(o200k().encode_ordinary(text))) for text in texts)
    return [text_tokens(text) / count for text, count in counts if count > 50]


def content_of(messages: list[Message]) -> str:
    parts = [part for message in messages for part in flattened(message.content)]
    files = [part for part in parts if isinstance(part, (FileData, InlineData))]
    if not files:
        return "text"
    if any(isinstance(file, FileData) for file in files):
        return "files at a URL or an id"
    types = {(file.mime_type or "").replace("application/", "").partition("/")[0] for file in files}
    return "images" if types == {"image"} else "PDFs" if types == {"pdf"} else "other files"


def against_providers() -> dict[tuple[str, str], list[float]]:
    """Estimate / count, by format and content, for the requests of over 100 tokens."""
    ratios = defaultdict(list)
    for case in lines("corpus/tokens.jsonl"):
        if case["input_tokens"] > 100:
            messages = formats.read(case["format"], case["request"])
            estimate = fit(messages, None, format=case["format"]).tokens
            ratios[content_of(messages), case["format"]].append(estimate / case["input_tokens"])
    return dict(sorted(ratios.items(), reverse=True))


def median_error(ratios: list[float]) -> float:
    return statistics.median(abs(ratio - 1) for ratio in ratios)


def share_near(ratios: list[float]) -> float:
    return statistics.mean(abs(ratio - 1) <= 0.15 for ratio in ratios)


def share_too_low(ratios: list[float]) -> float:
    return statistics.mean(ratio < 0.85 for ratio in ratios)
