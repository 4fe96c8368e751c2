"""The formats by name: reading and writing them, and asking a message's own format about it."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from collections.abc import Set as AbstractSet
from itertools import chain, islice, takewhile
from typing import Any, Literal, NewType, TypeAlias

import msgspec

from store.errors import InvalidArgument, InvalidMessage
from store.formats.anda import AndaCodec, AndaRules
from store.formats.anthropic.codec import AnthropicCodec
from store.formats.anthropic.rules import AnthropicRules
from store.formats.bedrock.codec import BedrockCodec
from store.formats.bedrock.rules import BedrockRules
from store.formats.claude import FrameworkRules
from store.formats.claude_code import ClaudeCodeCodec
from store.formats.codec import Codec
from store.formats.extras import JOINS_PREVIOUS, is_compaction, note
from store.formats.gemini.codec import GeminiCodec
from store.formats.gemini.rules import GeminiRules
from store.formats.gemini_interactions.codec import InteractionsCodec
from store.formats.gemini_interactions.rules import InteractionsRules
from store.formats.langchain import LangChainCodec, LangChainRules
from store.formats.openai_chat.codec import ChatCodec
from store.formats.openai_chat.rules import ChatRules
from store.formats.openai_responses.codec import ResponsesCodec
from store.formats.openai_responses.rules import ResponsesRules
from store.formats.pydantic_ai import PydanticAICodec
from store.formats.rules import Prefix, Rules
from store.formats.translation import adapted_message, adapted_parts, arrange, compaction_as_text
from store.formats.ui_message import UIMessageCodec, UIMessageRules
from store.model.message import Message
from store.model.parts import AnyPart, Text, ToolCall, ToolOutput
from store.model.steps import Place, Placer, Row, steps_backwards
from store.model.validation import checked_messages
from store.model.window import SentMessage

RegisteredName = NewType("RegisteredName", str)
FormatName: TypeAlias = (
    Literal[
        "anda",
        "openai-chat",
        "openai-responses",
        "anthropic",
        "gemini",
        "pydantic-ai",
        "langchain",
        "bedrock",
        "ui-message",
        "gemini-interactions",
    ]
    | RegisteredName
)
ReadableName: TypeAlias = FormatName | Literal["claude-code"]


class Format(msgspec.Struct, frozen=True):
    name: str
    codec: Codec
    rules: Rules

    def for_model(self, model: str | None) -> "Format":
        return self if model is None else Format(self.name, self.codec, type(self.rules)(self.name, model))


writable: dict[str, Format] = {}
readable: dict[str, Codec] = {"claude-code": ClaudeCodeCodec("claude-code")}


def register(name: str, codec: type[Codec], rules: type[Rules] = Rules) -> RegisteredName:
    """Add a format for this process. Returns its name, in a type that ``format=`` takes."""
    for subclass, base in ((codec, Codec), (rules, Rules)):
        if not (isinstance(subclass, type) and issubclass(subclass, base)):
            raise InvalidArgument(f"A format needs a subclass of formats.{base.__name__}, not {subclass!r}.")
    if not isinstance(name, str) or not name or name in readable:
        raise InvalidArgument(f"A format's name must be text that no other format has, and {name!r} is not.")
    readable[name] = codec(name)
    writable[name] = Format(name, readable[name], rules(name))
    return RegisteredName(name)


FORMATS: tuple[FormatName, ...] = (
    register("anda", AndaCodec, AndaRules),
    register("openai-chat", ChatCodec, ChatRules),
    register("openai-responses", ResponsesCodec, ResponsesRules),
    register("anthropic", AnthropicCodec, AnthropicRules),
    register("gemini", GeminiCodec, GeminiRules),
    register("pydantic-ai", PydanticAICodec, FrameworkRules),
    register("langchain", LangChainCodec, LangChainRules),
    register("bedrock", BedrockCodec, BedrockRules),
    register("ui-message", UIMessageCodec, UIMessageRules),
    register("gemini-interactions", InteractionsCodec, InteractionsRules),
)
"""The built-in formats that can be both read and written."""
PROVIDERS = frozenset(FORMATS) - {"anda", "pydantic-ai", "langchain", "ui-message"}
"""Those that go straight to a provider's API."""

READY_BITS: dict[str, int] = {name: 1 << number for number, name in enumerate(FORMATS)}
"""The bit for each format in `Row.ready_for`.

The bits are stored, so a new format goes last, and a format whose rules get stricter after a release needs a new bit. A
third party's format has none, since its rules can change at any time.
"""


def reader(name: str) -> Codec:
    if not isinstance(name, str) or name not in readable:
        raise InvalidArgument(f"There is no format {name!r}. Use one of {', '.join(readable)}.")
    return readable[name]


def writer(name: str) -> Format:
    if not isinstance(name, str) or name not in writable:
        raise InvalidArgument(f"No format {name!r} can be written. Use one of {', '.join(writable)}.")
    return writable[name]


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
    checked = checked_messages(messages)
    if target.rules.takes_everything or all(message.origin == format for message in checked):
        messages = [_as_it_was(message, target.rules) for message in checked]
    else:
        messages = [sent.message for sent in _crossed(checked, target.rules)]
    return target.codec.write_request(*entries_of(messages, target.codec))


def entries_of(messages: list[Message], codec: Codec) -> tuple[list[Message], list[Any]]:
    """The leading system messages that go under a key of their own, and the entries for all the others."""
    if [message for message in messages if message.extra and JOINS_PREVIOUS in message.extra]:
        messages = _with_joins_made(messages, codec)
    apart = count_apart(messages, codec)
    return messages[:apart], list(chain.from_iterable(map(codec.write_message, messages[apart:])))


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
    content = [part for part in adapted_parts(message, rules, repair=False) if part is not None]
    return adapted_message(message, content, rules, repair=False, leading=True) or message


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
        stored = [SentMessage(row.position, row.message, row.answers) for row in step]
        arranged = arrange(stored, rules, repair=False, taken=taken, leading=leading)
        sent += arranged.messages
        taken |= arranged.call_ids
    return rules.mend_request(sent, Prefix(tools=[]), [])


# Messages that change the tools or a setting from their place on. They outlast a cut, as pinned ones do.


def settings_of(message: Message) -> AbstractSet[str]:
    """A name for each thing that the message sets."""
    may_set = message.role == "system" or (message.content and type(message.content[0]) is AnyPart)
    origin = writable.get(message.origin or "") if may_set else None
    return origin.rules.lasting(message) if origin else frozenset()


def outlasts_a_cut(message: Message) -> bool:
    return message.pinned or bool(settings_of(message))


# Calls that must not be run, because their reply was refused, cut off or interrupted.

# One list serves every format, since a framework or a compatible server passes on the word of the provider behind it.
# LangChain joins the reasons of a stream's chunks, so a word may come twice.
_WHOLE = re.compile(
    r"(stop|stopsequence|endturn|end|eos|eostoken|completed?|tooluse|toolcalls?|functioncalls?|requiresaction"
    r"|pauseturn|compaction)*",
    re.IGNORECASE,
)


def broke_off(stop_reason: str | None) -> bool:
    """Providers keep adding ways to fail, so any ending that is not known to be a good one counts."""
    return stop_reason is not None and not _WHOLE.fullmatch(re.sub("[ _-]", "", stop_reason))


def withdrawn(message: Message) -> Collection[int]:
    """The indexes of the parts that the message's own provider has taken back."""
    origin = writable.get(message.origin or "") if message.role == "assistant" else None
    return origin.rules.withdrawn(message) if origin else ()


def void_calls(rows: Sequence[Row]) -> set[Place]:
    """The places of the calls that must not be run.

    A reply can be several messages, of which only the last has the stop reason. A call can also be marked incomplete.
    """
    replies = [row for row in rows if row.message.role == "assistant" and row.reply is not None]
    broken_off = {row.reply for row in replies if broke_off(row.message.stop_reason)}
    return {
        (row.position, index)
        for row in replies
        for taken_back in [withdrawn(row.message)]
        for index, part in enumerate(row.message.content)
        if type(part) is ToolCall
        and (row.reply in broken_off or index in taken_back or note(part, "status") == "incomplete")
    }


# The tool with which a model reads what its window masked, shortened or cut.

RECALL, OWNERS_RECALL = "recall", "recall_conversations"


def recall_tool(format: FormatName, *, search: bool = False, owner: bool = False) -> dict[str, Any]:
    """The definition to put in ``tools``. With ``owner``, that of the tool for all of the owner's conversations."""
    if owner:
        words = {"type": "string", "description": "A question, or words to find."}
        offset = {"type": "integer", "description": "Where to go on from, as the last page said. Default 0."}
        return writer(format).codec.write_tool(
            OWNERS_RECALL,
            "Search what this user and you said in all your conversations.",
            {"type": "object", "properties": {"query": words, "offset": offset}, "required": ["query"]},
        )
    properties = {
        "ref": {"type": "string", "description": "The ref in the marker, such as m12p0."},
        "offset": {"type": "integer", "description": "The character to start from. Default 0."},
    }
    description = "Read an earlier tool output that was hidden or shortened to save space, one page at a time."
    schema: dict[str, Any] = {"type": "object", "properties": properties, "required": ["ref"]}
    if search:
        properties["query"] = {"type": "string", "description": "Words to find. With a ref, only there."}
        properties["offset"]["description"] = "Where to go on from, as the last page said. Default 0."
        description = "Search or read earlier parts of this conversation that you no longer see. Give a query or a ref."
        del schema["required"]
    return writer(format).codec.write_tool(RECALL, description, schema)
