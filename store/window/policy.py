"""How a conversation is sent to a model, as one value that is checked once."""

import math
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import msgspec
from msgspec.structs import replace

from store.errors import InvalidArgument, InvalidMessage
from store.formats.costs import surplus_tokens
from store.formats.registry import RECALL, Format, FormatName, recall_tool, writer
from store.model.json import copied, dumps, plain, strict
from store.model.message import Message
from store.model.parts import Part, Resource, ToolCall
from store.model.validation import checked_messages
from store.model.window import SentMessage, Settings

System = str | Message | Sequence[Message]
Counter = Callable[[Message], float]
Pending = Callable[[ToolCall], str | None]
Resolve = Callable[[Resource], Part | str | None]

_LARGEST_BUDGET = 2**48  # More than any history costs, and small enough to be exact as a float.


class Options(msgspec.Struct, frozen=True):
    settings: Settings
    room: int | None
    """The budget in estimated tokens. It is less than what was asked for where the provider counts more than we do."""
    format: Format
    system: list[Message] | None
    tools: list[Any]
    tools_json: str | None
    counter: Counter | None
    pending: Pending | None
    resolve: Resolve | None
    fixed_cost: int = 0
    """What the request itself and its tools cost."""

    @property
    def is_policy(self) -> bool:
        return self.settings.keep_user is not None

    @property
    def slack(self) -> float:
        return self.settings.slack

    @property
    def cap(self) -> int | None:
        """The most that one part may take, once the history does not fit whole."""
        return None if self.room is None else self.room // 2

    @property
    def reach(self) -> float:
        """How many tokens to read. It exceeds the room, since repairs can make a history that nearly fits smaller."""
        return math.inf if self.room is None else self.room * 1.03 + 100

    @property
    def grid(self) -> float:
        """How far the cut moves at a time, in the tokens of the log's running total."""
        return self.slack * (self.room or 0) / (1 if self.counter else self.format.rules.rates.text)

    def with_settings(self, settings: Settings) -> "Options":
        """The same options under other ``settings``, with the fixed cost counted again."""
        format = self.format
        if (settings.model, settings.provider) != (format.rules.model, self.settings.provider):
            format = writer(settings.format).for_model(settings.model)
            if settings.provider is not None:
                provider = writer(settings.provider).for_model(settings.model)
                format = msgspec.structs.replace(format, rules=format.rules.counted_as(provider.rules))
        options = msgspec.structs.replace(self, settings=settings, format=format)
        return msgspec.structs.replace(options, fixed_cost=_fixed_cost(options))

    def for_model(self, model: str | None) -> "Options":
        is_same = model == self.settings.model
        return self if is_same else self.with_settings(msgspec.structs.replace(self.settings, model=model))

    def cost(self, message: Message, tokens: int | None = None) -> int:
        """``tokens`` is ``message.estimated_tokens()``, where the caller has it already."""
        if self.counter is None:
            return self.format.rules.rates.cost(message, tokens) + surplus_tokens(message, self.format.rules)
        count = self.counter(copied(message))
        if not isinstance(count, (int, float)) or not 0 <= count < math.inf:
            raise InvalidArgument("counter must return a number of tokens, not negative, for each message.")
        return math.ceil(count)

    def counted(self, one: SentMessage) -> SentMessage:
        if one.cost is not None:
            return one
        return SentMessage(one.position, one.message, one.answers, one.tokens, self.cost(one.message, one.tokens))


def options_of(
    budget: int | None,
    format: str,
    system: System | None = None,
    tools: Sequence[Any] | None = None,
    slack: float = 0.25,
    keep_outputs: int | None = None,
    counter: Counter | None = None,
    pending: Pending | None = None,
    resolve: Resolve | None = None,
    model: str | None = None,
) -> Options:
    for name, number in (("budget", budget), ("keep_outputs", keep_outputs)):
        if number is not None and (type(number) is not int or number < 0):
            raise InvalidArgument(f"{name} must be a whole number, not negative, or None; it is {number!r}.")
    if not isinstance(slack, (int, float)) or not 0 <= slack <= 1:
        raise InvalidArgument(f"slack is a share of the budget, from 0 to 1; it is {slack!r}.")
    for name, function in (("counter", counter), ("pending", pending), ("resolve", resolve)):
        if function is not None and not callable(function):
            raise InvalidArgument(f"{name} must be a function, or None.")
    if tools is not None and not isinstance(tools, (list, tuple)):
        raise InvalidArgument("tools must be a list of tool definitions.")
    target = writer(format).for_model(model)
    definitions = _definitions(list(map(target.codec.as_json, tools))) if tools else []
    budget, prompt = budget and min(budget, _LARGEST_BUDGET), _system(system, target)
    settings = Settings(budget, format, model, slack, keep_outputs, counter is not None)
    tools_json = dumps(definitions) if definitions else None
    options = Options(settings, budget, target, prompt, definitions, tools_json, counter, pending, resolve)
    return options.with_settings(settings)


def _fixed_cost(options: Options) -> int:
    rules = options.format.rules
    tools = rules.in_prompt(options.tools)
    written = options.cost(Message("system", dumps(tools))) if options.tools else 0
    if options.counter is not None:
        return written
    return rules.rates.request + (rules.tools_cost(tools, written) if written and options.is_policy else written)


def _definitions(tools: list[Any]) -> list[Any]:
    """A copy of the tools as strict JSON. Most are strict already, and decoding them is the quickest way to tell."""
    try:
        return msgspec.json.decode(dumps(tools), type=list)
    except (TypeError, ValueError):
        return list(strict(plain(tools, "tools")[0]))


def _system(system: System | None, format: Format) -> list[Message] | None:
    if system is None:
        return None
    if not isinstance(system, Message | Iterable):
        raise InvalidArgument(f"system must be text or messages, not a value of type {type(system).__name__}.")
    if isinstance(system, str):
        return [format.codec.system_message(system)] if system else []
    messages = checked_messages(system)
    if any(message.role != "system" for message in messages):
        raise InvalidArgument("system must be text, or messages whose role is system.")
    return messages


Summarizer = Callable[[str | None, list[Message]], str | Awaitable[str]]

_USUAL = {"format": "anda", "slack": 0.25}


@dataclass(frozen=True)
class Policy:
    """A budget, a format, and all else that shapes a window. It is checked when it is made."""

    budget: int | None
    format: FormatName
    _: KW_ONLY
    model: str | None = None
    """Picks the rates, and is the model that `Conversation.send` asks for unless it is given another."""
    system: System | None = field(default=None, hash=False, repr=False)
    tools: Sequence[Any] | None = field(default=None, hash=False, repr=False)
    slack: float | None = None
    """The share of the budget that the cut moves by: 0.25, or 0.5 with a summarizer."""
    keep_outputs: int | None = None
    keep_user: float = 0.15
    """The share of the budget for what the user said before the cut."""
    cache: bool = True
    summarizer: Summarizer | None = None
    recall: bool = False
    counter: Counter | None = None
    pending: Pending | None = None
    resolve: Resolve | None = None
    provider: FormatName | None = None
    """Where ``format`` is a framework's: the format of the provider behind it, whose way of counting then holds."""
    _options: Options = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        _check(self)
        slack = self.slack if self.slack is not None else 0.5 if self.summarizer else 0.25
        tools = self.tools
        if self.recall and isinstance(tools, list | tuple | None):
            codec = writer(self.format).codec
            has_it = any(f'"name":"{RECALL}"' in dumps(codec.as_json(tool)) for tool in tools or ())
            tools = [*(tools or ()), *([] if has_it else [recall_tool(self.format, search=True)])]
        callbacks = self.counter, self.pending, self.resolve
        try:
            options = options_of(
                self.budget, self.format, self.system, tools, slack, self.keep_outputs, *callbacks, self.model
            )
        except InvalidMessage as error:
            raise InvalidArgument(f"system or tools cannot be sent. {error}") from None
        own: dict[str, Any] = {"keep_user": self.keep_user, "cache": self.cache, "names_recall": self.recall}
        own["provider"] = None if self.provider == self.format else self.provider
        options = options.with_settings(replace(options.settings, summarizes=self.summarizer is not None, **own))
        for name, value in {
            "slack": slack,
            "system": copied(self.system),
            "tools": copied(self.tools),
            "_options": options,
        }.items():
            object.__setattr__(self, name, value)


def _check(policy: Policy) -> None:
    if policy.model is not None and not (isinstance(policy.model, str) and policy.model.isprintable() and policy.model):
        raise InvalidArgument(f"model must be a model's name, or None; it is {policy.model!r}.")
    if type(policy.keep_user) not in (int, float) or not 0 <= policy.keep_user <= 1:
        raise InvalidArgument(f"keep_user is a share of the budget, from 0 to 1; it is {policy.keep_user!r}.")
    for name in ("cache", "recall"):
        if type(getattr(policy, name)) is not bool:
            raise InvalidArgument(f"{name} must be True or False; it is {getattr(policy, name)!r}.")
    if policy.summarizer is not None and not callable(policy.summarizer):
        raise InvalidArgument("summarizer must be a function, or None.")


def checked_policy(given: object) -> Policy:
    if not isinstance(given, Policy):
        raise InvalidArgument(f"policy must be a Policy, not a value of type {type(given).__name__}.")
    return given


def options_for(asked: int | Policy | None, format: str = "anda", **given: Any) -> Options:
    """For a function that takes a policy, or else a budget with options beside it."""
    if not isinstance(asked, Policy):
        return options_of(asked, format, **given)
    beside = [name for name, value in {"format": format, **given}.items() if value not in (None, _USUAL.get(name))]
    if beside:
        raise InvalidArgument(f"With a Policy, give {' and '.join(beside)} to the Policy, not beside it.")
    return asked._options
