"""How a format is spelled: reading its JSON and its streams into messages, and writing them out again."""

from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile
from typing import Any, ClassVar

import msgspec
from msgspec.structs import replace

from store.errors import InvalidArgument, InvalidMessage
from store.formats.extras import UNSIGNED, is_signed, note, noted
from store.formats.streams import ESCAPED, INTERRUPTED, as_event, built, format_of, is_error, is_message
from store.model.json import Json, copied, loads, objects, plain, text_or_none
from store.model.message import Message, Usage
from store.model.parts import Part, Reasoning, Text


class Fold:
    """One reply, as far as its events have come. A subclass needs `take` and `response`."""

    def __init__(self, codec: "Codec") -> None:
        self.codec = codec
        self.has_ended = False
        """Whether the end mark has come."""
        self.error: Json | None = None
        """The first event that reported a failure."""

    def take(self, event: Json) -> None:
        """Note what ``event`` adds, and set `has_ended` at the end mark. Copy any list or dict that is kept."""
        raise NotImplementedError

    def response(self) -> Json:
        """The response body so far, for the codec's `read_response`. It shares no list or dict with the fold."""
        raise NotImplementedError

    def is_error(self, event: Json) -> bool:
        return is_error(event)

    @property
    def is_finished(self) -> bool:
        """Whether the reply is whole. Its usage may still follow."""
        return self.has_ended and self.error is None

    def add(self, event: Json) -> None:
        """Take one event, as the codec's `event_of` gives it."""
        event = loads(event[ESCAPED]) if ESCAPED in event else event
        self.codec.refuse_foreign(event)
        if self.error is None and self.is_error(event):
            self.error = copied(event)
        self.take(event)

    def messages(self) -> list[Message]:
        """What the response would give unstreamed. Until it is finished, its stop reason is ``interrupted``."""
        messages = self._read()
        if self.is_finished:
            return messages
        if all(_is_blank(part) for message in messages for part in message.content):
            return []
        messages = self.broken_off(messages)
        return [*messages[:-1], replace(messages[-1], stop_reason=INTERRUPTED)]

    def bill(self) -> Message:
        """What is known of the request so far. A reply can use many tokens before it has any content."""
        bill = self.codec.read_bill(self.response())
        return replace(bill, stop_reason=(bill.stop_reason or "finished") if self.is_finished else INTERRUPTED)

    def _read(self) -> list[Message]:
        try:
            return self.codec.read_response(self.response())
        except RecursionError:
            raise InvalidMessage(f"The {self.codec.name} stream is nested too deep to read.") from None

    def broken_off(self, messages: list[Message]) -> list[Message]:
        """An unfinished reply, with a mark on each part that is kept and never sent."""
        return withheld(messages, lambda part: type(part) is Reasoning and not is_signed(part))


class StreamedBlock(msgspec.Struct):
    body: Json
    is_stopped: bool = False


class BlockFold(Fold):
    """For a stream of blocks, each of which starts, grows and stops under an index."""

    def __init__(self, codec: "Codec") -> None:
        super().__init__(codec)
        self._response: Json = {}
        """All of it but the blocks."""
        self._blocks: list[StreamedBlock] = []
        self._by_index: dict[int | None, StreamedBlock] = {}

    def _start(self, index: int | None, body: Json) -> StreamedBlock:
        block = self._by_index[index] = StreamedBlock(copied(body))
        self._blocks.append(block)
        return block

    def _stop(self, index: int | None) -> None:
        if index in self._by_index:
            self._by_index[index].is_stopped = True

    def _built(self) -> list[tuple[Json, bool]]:
        """A copy of each block so far, and whether it is whole."""
        return [(built(block.body), block.is_stopped or self.is_finished) for block in self._blocks]


def _is_blank(part: Part) -> bool:
    return isinstance(part, (Text, Reasoning)) and not part.text and not is_signed(part)


def withheld(messages: list[Message], is_unfit: Callable[[Part], bool]) -> list[Message]:
    """``messages``, with a note on each unfit part that says never to send it."""
    return [
        replace(reply, content=[noted(part, {UNSIGNED: True}) if is_unfit(part) else part for part in reply.content])
        for reply in messages
    ]


class Codec:
    """A subclass needs only `read_message` and `write_message`."""

    history_key: ClassVar[str] = "messages"
    """The key of a request that holds the history."""
    model_key: ClassVar[str] = "model"
    """The argument of the SDK's method that names the model."""
    has_system_key: ClassVar[bool] = False
    """Whether the system prompt goes under a key of its own. One that was read from the history stays there."""
    fold_type: ClassVar[type[Fold] | None] = None
    """What folds the format's streams, if it has any."""

    # The arguments of the SDK's method that bear on a window. Each name also stands for its camelCase.
    system_argument: ClassVar[str | None] = None
    """It holds the system prompt, as a request does under that key."""
    cache_argument: ClassVar[str | None] = None
    """It has the provider place a cache mark."""
    history_arguments: ClassVar[tuple[str, ...]] = ()
    """They name a history that the provider holds, and are refused."""
    counted_arguments: ClassVar[tuple[str, ...]] = ()
    """The model is shown them, so they take some of the budget."""
    nested_arguments: ClassVar[tuple[str, ...]] = ("extra_body",)
    """They hold further arguments."""

    def __init__(self, name: str) -> None:
        self.name = name
        """The format's name, which is the ``origin`` of the messages that it reads."""

    def read_message(self, data: Json) -> list[Message]:
        """One entry of the history. Raises `InvalidMessage` with the cause."""
        raise NotImplementedError

    def write_message(self, message: Message) -> list[Any]:
        """The entries for one message. The caller may change them, so they share no list or dict with the message."""
        raise NotImplementedError

    def is_response(self, data: Json) -> bool:
        return False

    def read_response(self, data: Json) -> list[Message]:
        """Set ``model``, ``usage`` and ``stop_reason`` on the last message."""
        raise NotImplementedError

    def read_bill(self, data: Json) -> Message:
        """A message with a response's model, usage and id. A format whose responses can lack a reply reads it apart."""
        return (self.read_response(data) or [Message("assistant")])[-1]

    def is_request(self, data: Json) -> bool:
        return self.history_key in data and not self.is_response(data)

    def read_request(self, request: Json) -> list[Message]:
        """The history, led by any system prompt that has a key of its own."""
        history = self.as_json(request[self.history_key])
        if not isinstance(history, (list, tuple)):
            raise InvalidMessage(f"{self.history_key!r} must be a list in the {self.name} format.")
        return self.read(history)

    def _system_in(self, request: Json, kinds: type | tuple[type, ...], wanted: str) -> Any:
        """What ``request`` has under `system_argument`, if anything. ``wanted`` is the words for ``kinds``."""
        system = request.get(self.system_argument or "")
        if system is not None and not isinstance(system, kinds):
            raise InvalidMessage(f"{self.system_argument!r} must be {wanted} in the {self.name} format.")
        return system

    def stands_apart(self, system: Sequence[Message]) -> int:
        """How many of the leading ``system`` messages go under a key of their own."""
        return len(list(takewhile(lambda message: not note(message, "$role"), system))) if self.has_system_key else 0

    def write_request(self, apart: list[Message], entries: list[Any]) -> Json:
        """A request from the system messages that stand ``apart``, and the entries that `write_message` wrote."""
        return {self.history_key: entries}

    def copied_entries(self, entries: list[Any]) -> list[Any]:
        """A copy that `write_request` and the caller may change. It shares text and bytes, which they cannot."""
        copies: list[Any] = msgspec.to_builtins(entries, builtin_types=(bytes,))
        return copies

    def joined(self, first: Message, second: Message) -> Message:
        """Two neighbours of one role as one message."""
        return replace(second, content=first.content + second.content, name=second.name or first.name)

    def write_tool(self, name: str, description: str, schema: Json) -> Json:
        return {"name": name, "description": description, "parameters": schema}

    def add_tools(self, request: Json, tools: list[Any]) -> None:
        request["tools"] = tools

    def check_arguments(self, argument: Callable[[str], Any]) -> None:
        """Raise `InvalidArgument` if the call's reply could not be stored whole. ``argument`` gives one by its name."""

    def call_arguments(self, request: Json, arguments: Json) -> Json:
        """The keyword arguments for the SDK's method: a window's request, and the caller's own ``arguments``."""
        return merged(request, arguments)

    def usage_arguments(self) -> Json:
        """The arguments without which a stream reports no usage."""
        return {}

    def is_only_usage(self, event: Any) -> bool:
        """Whether an SDK's event only answers `usage_arguments`, so that a caller who gave none does not expect it."""
        return False

    def read_reply(self, response: Any) -> list[Message]:
        """Read what the SDK's method returned.

        It must be a response if the format has those. Another format's reply could be misread as a plain message.
        """
        data = self.as_json(response)
        has_responses = type(self).is_response is not Codec.is_response
        if has_responses and not (isinstance(data, dict) and self.is_response(data)):
            raise InvalidMessage(
                f"The call returned a value of type {type(response).__name__} that is no {self.name} response, so "
                "nothing was stored. Check that the policy's format is that of the client."
            )
        return self.read(data)

    def system_message(self, text: str) -> Message:
        return Message("system", text)

    def is_event(self, data: Json) -> bool:
        """Whether ``data`` is plainly an event of this format's streams."""
        return format_of(data) == self.name

    def is_stream(self, items: list[Any]) -> bool:
        """Whether ``items`` are the events of a streamed response."""
        return self.fold_type is not None and any(map(self.is_event, objects(items)))

    def event_of(self, event: Any) -> Json | None:
        """A copy of one event, or of an SDK's object for one, as strict JSON. ``None`` if it adds nothing."""
        return as_event(event)

    def is_prelude(self, event: Any) -> bool:
        """Whether an event only acknowledges the request, which the provider may then still refuse."""
        return False

    def fold(self) -> Fold:
        """An empty fold, for the events of one reply."""
        if self.fold_type is None:
            raise InvalidArgument(f"The {self.name} format has no streams. Name the format of the provider's events.")
        return self.fold_type(self)

    def refuse_foreign(self, event: Json) -> None:
        if (likely := format_of(event)) and likely != self.name and not self.is_event(event):
            raise InvalidMessage(f"This looks like {likely}, and the format named is {self.name}. Name {likely!r}.")

    def read_stream(self, events: Iterable[Any]) -> list[Message]:
        fold = self.fold()
        for at, item in enumerate(events):
            if is_message(item):
                raise InvalidMessage(f"Item {at} is a message among the events of a stream. Append it on its own.")
            if (event := self.event_of(item)) is not None:
                fold.add(event)
        return fold.messages()

    def as_json(self, value: Any) -> Any:
        """Turn an SDK's object back into the JSON that it was made from. Return anything else unchanged."""
        if type(value) is dict or not hasattr(value, "model_dump") or isinstance(value, type):
            return value
        return plain(self.dump(value), "The SDK's object")[0]

    def dump(self, model: Any) -> Any:
        return model.model_dump(by_alias=True, exclude_unset=True, warnings=False)

    def read(self, data: Any) -> list[Message]:
        """A request, a response, a message, or a list of messages and responses."""
        data = self.as_json(data)
        if isinstance(data, dict) and self.is_request(data):
            return self.read_request(data)
        items = [data]
        if isinstance(data, (list, tuple)):
            items = self._each(self.as_json, data)
            if self.is_stream(items) or self._is_only_an_error(items):
                return self.read_stream(items)
        if items and isinstance(items[0], dict) and not is_message(items[0]):
            self.refuse_foreign(items[0])
            if self.is_event(items[0]) and not self.is_response(items[0]):
                raise InvalidMessage("This is one event of a stream. Give all of them in a list, or use replying.")
        return [message for read in self._each(self._read_item, items) for message in read]

    def _is_only_an_error(self, items: list[Any]) -> bool:
        """A stream can fail before any event shows which provider it is from."""
        return bool(self.fold_type and items) and all(
            isinstance(item, dict) and is_error(item) and not is_message(item) and not self.is_response(item)
            for item in items
        )

    def _read_item(self, item: Any) -> list[Message]:
        if isinstance(item, Message):
            return [item]
        if not isinstance(item, dict):
            raise InvalidMessage(f"it is of type {type(item).__name__}, and must be an object")
        return self.read_response(item) if self.is_response(item) else self.read_message(item)

    def _each(self, convert: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        """Convert each item. An error names the item that caused it."""
        converted: list[Any] = []
        try:
            converted.extend(map(convert, items))
        except InvalidMessage as error:
            cause = f"Message {len(converted)} cannot be read as {self.name}: {str(error).rstrip('.')}."
            raise InvalidMessage(f"{cause} Check the message, and the format named.", index=len(converted)) from None
        return converted


def merged(request: Json, arguments: Json) -> Json:
    if twice := sorted(request.keys() & arguments.keys()):
        raise given_twice(" and ".join(twice))
    return request | arguments


def given_twice(name: str) -> InvalidArgument:
    return InvalidArgument(f"The window has {name} already. Give that to the Policy alone, or append it.")


def role_of(data: Json) -> str:
    role = data.get("role")
    if not isinstance(role, str):
        raise InvalidMessage("it has no role")
    return role


def usage_of(*counts: Any, **named: Any) -> Usage:
    return Usage(*map(count_of, counts), **{name: count_of(value) for name, value in named.items() if value})


def bill_of(*, model: Any, response_id: Any, usage: Usage | None, other_usage: Json | None = None) -> Message:
    """What `Codec.read_bill` returns."""
    model, response_id = text_or_none(model), text_or_none(response_id)
    return Message("assistant", model=model, usage=usage, other_usage=other_usage or None, response_id=response_id)


def with_bill(reply: Message, bill: Message, **fields: Any) -> Message:
    fields.setdefault("model", bill.model)
    return replace(reply, usage=bill.usage, other_usage=bill.other_usage, response_id=bill.response_id, **fields)


def count_of(value: Any) -> int:
    """A count may have passed through a data frame, or been written as text."""
    if type(value) is str and value.isascii() and value.removesuffix(".0").isdigit() and len(value) < 20:
        value = int(value.removesuffix(".0"))
    elif type(value) is float and value.is_integer():
        value = int(value)
    return value if type(value) is int and value > 0 else 0
