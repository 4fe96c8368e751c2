"""Where two answers differ, said so that differences of one kind read alike."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from benchmarks.comparing.survey import Answer

_SHOWN = 160
# What is below these keys is a tool's own JSON, whose keys would make a kind each.
_OPAQUE = ("args", "input", "output", "response")


class Difference(NamedTuple):
    kind: str
    was: str
    now: str


def differences(was: Answer, now: Answer) -> list[Difference]:
    """The first difference in each field."""
    if was.keys() != now.keys():
        return [Difference(f"{_outcome(was)} became {_outcome(now)}", *_excerpts(_brief(was), _brief(now)))]
    return [_in_field(field, was[field], now[field]) for field in was if was[field] != now[field]]


def _outcome(answer: Answer) -> str:
    if "error" in answer:
        return str(answer["error"].partition(":")[0])
    return "BudgetTooSmall" if "needed" in answer else "a result"


def _brief(answer: Answer) -> Answer:
    return {field: value for field, value in answer.items() if field not in ("request", "messages")}


def _in_field(field: str, was: Any, now: Any) -> Difference:
    if field == "edits":
        gone, new = [one for one in was if one not in now], [one for one in now if one not in was]
        kinds = sorted({f"-{kind}" for kind, *_ in gone} | {f"+{kind}" for kind, *_ in new})
        shown = _excerpts(gone, new) if kinds else _excerpts(was, now)
        return Difference(f"edits {' '.join(kinds) or 'in another order or number'}", *shown)
    if field not in ("request", "messages"):
        return Difference(field, *_excerpts(was, now))
    was, now = _parsed(was), _parsed(now)
    for path, verb, old, new in _walk(was, now, ()):
        stop = next((at + 1 for at, key in enumerate(path) if at and key in _OPAQUE), len(path))
        return Difference(f"{'.'.join([field, *path[:stop]])} {verb}".replace(".[]", "[]"), *_excerpts(old, new))
    return Difference(f"{field} has its keys in another order", *_excerpts(was, now))


def _parsed(texts: Any) -> Any:
    if isinstance(texts, dict):
        return {key: _parsed(value) for key, value in texts.items()}
    return [json.loads(text) for text in texts] if isinstance(texts, list) else json.loads(texts)


def _walk(was: Any, now: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], str, Any, Any]]:
    if isinstance(was, dict) and isinstance(now, dict):
        for key in was | now:
            if key in was and key in now:
                yield from _walk(was[key], now[key], (*path, key))
            else:
                yield (*path, key), "added" if key in now else "removed", was, now
    elif isinstance(was, list) and isinstance(now, list):
        if len(was) != len(now):
            yield path, "longer" if len(now) > len(was) else "shorter", was, now
        for old, new in zip(was, now, strict=False):
            yield from _walk(old, new, (*path, "[]"))
    elif repr(was) != repr(now):  # Unlike ==, this tells 1 from 1.0 and from true, and finds NaN equal to itself.
        yield path, "changed", was, now


def _excerpts(was: Any, now: Any) -> list[str]:
    """Both as JSON, from a little before the place where they part."""
    texts = [json.dumps(value) for value in (was, now)]
    parting = next((at for at, (old, new) in enumerate(zip(*texts, strict=False)) if old != new), min(map(len, texts)))
    start = max(0, parting - _SHOWN // 2)
    return ["..." * bool(start) + text[start : start + _SHOWN] + "..." * (len(text) > start + _SHOWN) for text in texts]
