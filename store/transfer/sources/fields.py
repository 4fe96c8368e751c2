"""Reading the fields of other tools' records, which can be missing or spelled in several ways."""

from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from store.formats.content import parse_arguments
from store.model.json import Json, objects
from store.model.parts import Part, Text
from store.transfer.records import parse_record
from store.transfer.transcript import Unreadable

_FIRST_SECOND, _LAST_SECOND = 10**8, 10**10
"""From 1973 to 2286. A smaller number is a duration, and a larger one counts a smaller unit."""


def time_of(value: Any) -> int | None:
    """Unix milliseconds, from ISO 8601 or from Unix time in any unit. A time with no zone is taken as UTC."""
    try:
        if isinstance(value, str) and not value.replace(".", "", 1).isdigit():
            moment = datetime.fromisoformat(value)
            value = (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
        seconds = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    readings = (seconds / unit for unit in (1, 1e3, 1e6, 1e9))
    return next((round(reading * 1000) for reading in readings if _FIRST_SECOND < reading < _LAST_SECOND), None)


def other_keys(record: Json, *taken: str) -> Json:
    """The keys to keep as metadata: those that have a value and are not stored elsewhere."""
    return {key: value for key, value in record.items() if key not in taken and value not in (None, "", [], {})}


def keys_of(record: Json, *wanted: str) -> Json:
    """Those of the wanted keys that have a value."""
    return other_keys({key: record.get(key) for key in wanted})


def listed(value: Any, what: str) -> list[Json]:
    """A list of objects, which may be missing, or be given as JSON text."""
    value = from_json_text(value) if value else []
    if not isinstance(value, list) or len(objects(value)) < len(value):
        raise Unreadable(f"its {what} must be a list of objects.")
    return value


def text_of(value: Any, what: str) -> str:
    """Text, which may be missing."""
    if value is not None and not isinstance(value, str):
        raise Unreadable(f"its {what} must be text.")
    return value or ""


def text_parts(text: str | None) -> list[Part]:
    return [Text(text)] if text else []


def from_json_text(value: Any) -> Any:
    """The value that some JSON text spells. Any other text or value stays as it is."""
    return parse_arguments(value) if isinstance(value, str) else value


def lines_naming(log: Path, word: str) -> Iterator[Json]:
    """The lines of another log that hold ``word``, as when a parent's log names a sub-agent. It need not exist."""
    try:
        with log.open(encoding="utf-8", errors="replace") as text:
            records = (parse_record(str(log), line).data for line in text if word in line)
            yield from (line for line in records if isinstance(line, dict))
    except (OSError, ValueError):
        return
