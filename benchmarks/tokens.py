"""How near the estimate comes to o200k, and to what the providers counted.

python -m benchmarks.tokens
"""

from benchmarks.arena import in_turns, print_table
from harness.billed import against_bills
from harness.corpus_texts import corpus_texts
from harness.token_accuracy import against_o200k, against_providers, median_error, share_near, share_too_low
from harness.token_samples import LANGUAGES
from harness.vocabulary import o200k
from store.tokens import text_tokens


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
    for title, is_named in (("with the model named", True), ("with no model", False)):
        rows = [_row(", ".join(key), ratios) for key, ratios in against_bills(is_named).items()]
        print_table(f"A policy in recorded loops, {title}", headings, rows)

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
