"""The texts beside the corpus that the token estimate is fitted on."""

import base64
import gettext
import json
import random
import re
import string
import sysconfig
import uuid
from collections.abc import Callable
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any


def installed(distribution: str, pattern: str) -> list[Path]:
    return sorted(Path(str(metadata.distribution(distribution).locate_file(""))).glob(pattern))


def source_files() -> dict[str, list[str]]:
    patterns = {
        "Python": sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")) + installed("django", "django/db/**/*.py"),
        "C": sorted(Path(sysconfig.get_path("include")).glob("**/*.h")),
        "web": [path for end in ("js", "css", "html") for path in installed("django", f"django/**/*.{end}")],
        "READMEs": installed("django", "*.dist-info/METADATA"),
    }
    return {kind: [path.read_text("utf-8", "replace") for path in paths] for kind, paths in patterns.items()}


def translations() -> dict[str, list[str]]:
    """Django's messages by language, which reach scripts that the other sources lack."""
    by_language: dict[str, list[str]] = {}
    for path in installed("django", "django/**/LC_MESSAGES/django.mo"):
        with path.open("rb") as file:
            catalog = gettext.GNUTranslations(file)._catalog  # type: ignore[attr-defined]
        sentences = [text for key, text in catalog.items() if key and len(text) > 15 and "%" not in text]
        by_language.setdefault(path.parts[-3], []).extend(sentences)
    return {language: [" ".join(texts)] for language, texts in by_language.items() if len(texts) > 100}


def dialogues() -> dict[str, list[str]]:
    """ChatterBot's small talk by language."""
    by_language: dict[str, list[str]] = {}
    for path in installed("chatterbot-corpus", "chatterbot_corpus/data/*/*.yml"):
        said = re.findall(r"^[- ] +- (.+)", path.read_text("utf-8"), re.MULTILINE)
        by_language.setdefault(path.parent.name, []).append(" ".join(dict.fromkeys(said)))
    return by_language


def everyday_words(rng: random.Random) -> dict[str, list[str]]:
    """Sentences of words drawn as often as each language uses them. A tokenizer splits at words, so sense is moot."""
    import wordfreq

    by_language = {}
    for language in sorted(wordfreq.available_languages("small")):
        frequencies = wordfreq.get_frequency_dict(language, "best" if language in ("en", "ru", "ar") else "small")
        words = iter(rng.choices(list(frequencies), list(frequencies.values()), k=40_000))
        space, comma, stop = ("", "，", "。") if language in ("zh", "ja") else (" ", ", ", ". ")
        sentences = []
        for _ in range(1_400):
            clauses = [space.join(next(words) for _ in range(rng.randint(3, 12))) for _ in range(rng.randint(1, 2))]
            sentences.append(comma.join(clauses).capitalize() + rng.choice([stop] * 5 + [stop.strip() + "\n\n"]))
        by_language[language] = ["".join(sentences)]
    return by_language


def machine_output(rng: random.Random) -> dict[str, list[str]]:
    """Made-up ids, numbers, logs, tables and JSON."""
    import wordfreq

    common = [word for word in wordfreq.top_n_list("en", 4_000) if word.isalpha() and len(word) > 2]

    def words(most: int, joint: str) -> str:
        return joint.join(rng.choices(common, k=rng.randint(1, most)))

    def drawn(alphabet: str, most: int) -> str:
        return "".join(rng.choices(alphabet, k=rng.randint(most // 3, most)))

    def moment() -> str:
        return datetime.fromtimestamp(rng.randrange(10**9, 2 * 10**9), UTC).isoformat()

    values: dict[str, Callable[[], Any]] = {
        "integers": lambda: rng.randrange(10 ** rng.randint(1, 12)),
        "small integers": lambda: rng.randrange(1000),
        "decimals": lambda: round(rng.uniform(-10, 10) ** 3, rng.choice([1, 2, 2, 6, 14])),
        "uuids": lambda: str(uuid.UUID(int=rng.getrandbits(128))),
        "digests": lambda: rng.randbytes(rng.choice([4, 20, 32])).hex(),
        "keys": lambda: f"{words(1, '')}_{drawn(string.ascii_letters + string.digits, 30)}",
        "codes": lambda: drawn(string.ascii_uppercase + string.digits, 12),
        "times": moment,
        "paths": lambda: f"{rng.choice(['/', 'https://example.com/'])}{words(5, '/')}.{rng.choice(['py', 'html'])}",
        "phrases": lambda: words(8, " "),
        "names": lambda: words(3, " ").title(),
        "constants": lambda: words(3, rng.choice(" _")).upper(),
        "flags": lambda: rng.choice([True, False, None]),
    }

    def records() -> list[dict[str, Any]]:
        fields = {words(2, "_"): rng.choice(list(values.values())) for _ in range(rng.randint(2, 8))}
        return [{name: value() for name, value in fields.items()} for _ in range(8)]

    def table(start: str, joint: str, width: int) -> str:
        return "\n".join(start + joint.join(str(cell).ljust(width) for cell in row.values()) for row in records())

    def log() -> str:
        level = rng.choice(["INFO", "DEBUG", "WARNING", "ERROR"])
        return f"{moment()} {level} [{words(3, '.')}] {words(7, ' ')} {words(1, '')}={rng.choice([*values.values()])()}"

    def listed(value: Callable[[], Any]) -> Callable[[], str]:
        return lambda: rng.choice([" ", ", ", ",", "\n"]).join(str(value()) for _ in range(30))

    makers: dict[str, Callable[[], str]] = {
        **{name: listed(value) for name, value in values.items()},
        "compact JSON": lambda: json.dumps(records(), separators=(",", ":")),
        "spaced JSON": lambda: json.dumps(records()),
        "indented JSON": lambda: json.dumps({words(1, ""): records()}, indent=rng.choice([2, 4])),
        "JSON in JSON": lambda: json.dumps(json.dumps(records(), indent=rng.choice([None, 2]))),
        "escaped JSON": lambda: json.dumps(
            "".join(rng.choices(wordfreq.top_n_list(rng.choice(["zh", "ru"]), 999), k=40))
        ),
        "tables": lambda: table(*rng.choice([("", ",", 0), ("", "\t", 0), ("| ", " | ", 0), ("", "  ", 24)])),
        "logs": lambda: "\n".join(log() for _ in range(8)),
        "rules": lambda: "\n".join(rng.choice("-=*#._─") * rng.randint(3, 80) + "\n" + words(6, " ") for _ in range(6)),
        "base64": lambda: base64.b64encode(rng.randbytes(400)).decode(),
        "letters": lambda: drawn(rng.choice([string.ascii_lowercase, string.ascii_uppercase]) + " ", 400),
        "noise": lambda: drawn(rng.choice([string.printable, bytes(range(128)).decode(), string.digits]), 400),
    }
    return {name: [make() for _ in range(120)] for name, make in makers.items()}
