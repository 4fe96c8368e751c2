"""The formats by name."""

from typing import Literal, NewType, TypeAlias

import msgspec

from store.errors import InvalidArgument
from store.formats.anda import AndaCodec, AndaRules
from store.formats.anthropic.codec import AnthropicCodec
from store.formats.anthropic.rules import AnthropicRules
from store.formats.bedrock.codec import BedrockCodec
from store.formats.bedrock.rules import BedrockRules
from store.formats.claude_code import ClaudeCodeCodec
from store.formats.codec import Codec
from store.formats.frameworks.langchain import LangChainCodec, LangChainRules
from store.formats.frameworks.pydantic_ai import PydanticAICodec
from store.formats.frameworks.rules import FrameworkRules
from store.formats.gemini.codec import GeminiCodec
from store.formats.gemini.rules import GeminiRules
from store.formats.openai_chat.codec import ChatCodec
from store.formats.openai_chat.rules import ChatRules
from store.formats.openai_responses.codec import ResponsesCodec
from store.formats.openai_responses.rules import ResponsesRules
from store.formats.rules import Rules
from store.formats.ui_message.codec import UIMessageCodec, UIMessageRules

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
    for given, base in ((codec, Codec), (rules, Rules)):
        if not (isinstance(given, type) and issubclass(given, base)):
            raise InvalidArgument(f"A format needs a subclass of formats.{base.__name__}, not {given!r}.")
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
)
"""The built-in formats that can be both read and written."""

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
