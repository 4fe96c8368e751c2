"""Histories in the providers' and frameworks' formats: requests, lists of messages, and runs."""

import re
from typing import Any, cast

from msgspec import UNSET

from store.errors import InvalidMessage
from store.files.recognising import HISTORY_KEYS, recognised
from store.files.records import Record, Unreadable
from store.files.transcript import Transcript
from store.formats import read as read_format
from store.formats.extras import field, text_or_none
from store.formats.registry import ReadableName, readable
from store.model.log import Summary

_MESSAGE_NUMBER = re.compile(r"Message ([0-9]+) cannot be read")


def is_history(data: Any) -> bool:
    if not isinstance(data, dict):
        return isinstance(data, list)
    is_item = "role" in data or ("type" in data and "messages" not in data)
    return not is_item and (any(key in data for key in HISTORY_KEYS) or isinstance(data.get("request"), dict))


def read_lines(records: list[Record], into: Transcript, format: str | None) -> None:
    """One message a record."""
    try:
        read([record.data for record in records], into, format)
    except InvalidMessage as error:
        number = _MESSAGE_NUMBER.match(str(error))
        raise Unreadable(str(error), records[int(number[1])].where if number else None) from None


def read(data: Any, into: Transcript, format: str | None) -> None:
    record = data if isinstance(data, dict) else {}
    history, response = field(record, "request") or data, field(record, "response")
    named = record.get("format") if record.get("format") in list(readable) else None
    into.kind = format or named or recognised([history, response] if response else history)
    name = cast(ReadableName, into.kind)
    messages = read_format(name, history) + (read_format(name, response) if response else [])
    if record.get("response") and not response:
        raise Unreadable("its response is not a provider's response body. Make it one of the messages.")
    if isinstance(history, dict) and history.get("system") and messages and messages[0].role != "system":
        raise Unreadable(f"it has a system prompt where {name} has none. Name its format with --format.")
    if not messages and not named:
        raise Unreadable("it holds no messages.", is_foreign=True)
    into.extend(messages)
    into.title, into.metadata = text_or_none(record.get("title")), field(record, "metadata")
    into.owner = record.get("owner", UNSET)
    match record.get("summary"):
        case {"text": str(text), "through": int(through)} if 0 <= through < len(messages) and text.strip():
            into.summary = Summary(text, through)
