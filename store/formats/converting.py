"""``formats.read`` and ``formats.write``."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice, takewhile
from typing import Any

from store.errors import InvalidMessage
from store.formats.arranging import arrange
from store.formats.codec import Codec
from store.formats.crossing import adapted_message, adapted_parts, compaction_as_text
from store.formats.extras import JOINS_PREVIOUS, is_compaction, note
from store.formats.registry import FormatName, ReadableName, reader, writer
from store.formats.rules import Rules
from store.model.message import Message
from store.model.parts import Text, ToolCall, ToolOutput
from store.model.steps import Placer, steps_backwards
from store.model.validation import checked_messages
from store.model.window import SentMessage


def read(format: ReadableName, data: Any) -> list[Message]:
    """The messages in a request, a response, a stream's events, a list of messages or one, as JSON or SDK objects."""
    codec = reader(format)
    try:
        if type(data) is list and data and type(data[0]) is dict:
            return codec.read(data.copy())
        if isinstance(data, (dict, str, bytes)) or hasattr(data, "model_dump") or not isinstance(data, Iterable):
            return codec.read(data)
        return codec.read(dict(data)) if hasattr(data, "keys") else _read_many(codec, iter(data))
    except RecursionError:
        raise InvalidMessage(f"The {format} input contains itself, or is nested too deep to read.") from None


def _read_many(codec: Codec, items: Iterator[Any]) -> list[Message]:
    """An SDK's events are folded as they come, since each can hold a snapshot of the whole reply so far."""
    first = list(islice(items, 1))
    if codec.fold_type and first and hasattr(first[0], "model_dump") and codec.is_stream([codec.as_json(first[0])]):
        return codec.read_stream(chain(first, items))
    return codec.read([*first, *items])


def write(format: FormatName, messages: Iterable[Message]) -> dict[str, Any]:
    """The history keys of a request. Messages read from ``format`` come back as they were; others are translated."""
    target = writer(format)
    given = checked_messages(messages)
    if target.rules.takes_everything or all(message.origin == format for message in given):
        return request_of([_as_it_was(message, target.rules) for message in given], target.codec)
    return request_of([sent.message for sent in _crossed(given, target.rules)], target.codec)


def request_of(messages: list[Message], codec: Codec) -> dict[str, Any]:
    if [message for message in messages if message.extra and JOINS_PREVIOUS in message.extra]:
        messages = _with_joins_made(messages, codec)
    apart = count_apart(messages, codec)
    return codec.write_request(messages[:apart], list(chain.from_iterable(map(codec.write_message, messages[apart:]))))


def _with_joins_made(messages: list[Message], codec: Codec) -> list[Message]:
    written: list[Message] = []
    for message in messages:
        joins = note(message, JOINS_PREVIOUS) and written and _side(written[-1]) == _side(message)
        written.append(codec.joined(written.pop(), message) if joins else message)
    return written


def _side(message: Message) -> str:
    return "user" if message.role == "tool" else message.role


def count_apart(messages: Iterable[Message], codec: Codec) -> int:
    return codec.stands_apart(list(takewhile(lambda message: message.role == "system", messages)))


def _as_it_was(message: Message, rules: Rules) -> Message:
    """One of the format's own messages, ready to write. Only parts that the host added to it are translated."""
    if len(message.content) == 1:
        only = message.content[0]
        if type(only) is Text or type(only) is ToolCall or (type(only) is ToolOutput and type(only.output) is str):
            return message
    content = [part for part in adapted_parts(message, rules, False) if part is not None]
    return adapted_message(message, content, rules, False, True) or message


def _crossed(messages: list[Message], rules: Rules) -> list[SentMessage]:
    placer, leading = Placer(), True
    rows = [placer.place(position, message, 0, is_compaction) for position, message in enumerate(messages)]
    sent: list[SentMessage] = []
    taken: set[str] = set()
    for step in reversed(list(steps_backwards(reversed(rows)))):
        first = step[0].message
        if leading and first.role != "system":
            leading = False
            if first.origin != rules.name and (summary := compaction_as_text(first)):
                sent.append(SentMessage(None, summary))
        given = [SentMessage(row.position, row.message, row.answers) for row in step]
        arranged = arrange(given, rules, repair=False, taken=taken, leading=leading)
        sent += arranged.messages
        taken |= arranged.call_ids
    return rules.mend_request(sent, [], [])
