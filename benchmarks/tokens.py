"""How near the estimate comes to o200k, and to what the providers counted.

python -m benchmarks.tokens
"""

import statistics
from collections import defaultdict

from benchmarks.arena import in_turns, print_table
from benchmarks.token_samples import LANGUAGES
from benchmarks.token_texts import corpus_texts
from store import FileData, InlineData, Message, fit, formats
from store.model.parts import flattened
from store.tokens import text_tokens
from tests.shared import lines
from tests.vocabulary import o200k


def against_o200k(texts: list[str]) -> list[float]:
    """Estimate / count, for the texts of over 50 tokens."""
    counts = ((text, len(o200k().encode_ordinary(text))) for text in texts)
    return [text_tokens(text) / count for text, count in counts if count > 50]


def _content(messages: list[Message]) -> str:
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
            ratios[_content(messages), case["format"]].append(estimate / case["input_tokens"])
    return dict(sorted(ratios.items(), reverse=True))


def median_error(ratios: list[float]) -> float:
    return statistics.median(abs(ratio - 1) for ratio in ratios)


def share_near(ratios: list[float]) -> float:
    return statistics.mean(abs(ratio - 1) <= 0.15 for ratio in ratios)


def share_too_low(ratios: list[float]) -> float:
    return statistics.mean(ratio < 0.85 for ratio in ratios)


def _row(name: str, ratios: list[float]) -> list[str]:
    shares = median_error(ratios), share_near(ratios), share_too_low(ratios)
    return [name, str(len(ratios)), *(f"{share:.1%}" for share in shares), f"{min(ratios):.2f} to {max(ratios):.2f}"]


def main() -> None:
    headings = ["", "cases", "median error", "within 15%", "over 15% too low", "estimate / count"]
    held_out = corpus_texts(held_out=True)
    samples = {language: ["\n\n".join(paragraphs)] for language, paragraphs in LANGUAGES.items()}
    samples["their paragraphs, one by one"] = [one for paragraphs in LANGUAGES.values() for one in paragraphs]
    rows = [_row(name, against_o200k(texts)) for name, texts in (held_out | samples).items()]
    print_table("Against o200k", headings, rows)
    print_table("Against the providers", headings, [_row(", ".join(key), r) for key, r in against_providers().items()])

    texts = [text for some in held_out.values() for text in some if len(text) > 200]
    counters = {"estimate": text_tokens, "tiktoken": o200k().encode_ordinary}
    seconds = in_turns({name: lambda count=count: list(map(count, texts)) for name, count in counters.items()}, times=1)
    megabytes = sum(len(text.encode()) for text in texts) / 1e6
    print_table(
        "Speed, on the held-out texts of over 200 characters",
        ["", "MB/s"],
        [[name, f"{megabytes / taken:.0f}"] for name, taken in seconds.items()],
    )


if __name__ == "__main__":
    main()
