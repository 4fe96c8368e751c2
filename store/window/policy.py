"""How a conversation is sent to a model, as one value that is checked once."""

import copy
import functools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any, Literal, TypedDict

import msgspec

from store.errors import InvalidArgument, InvalidMessage
from store.formats.codec import Codec
from store.formats.definitions import names_in, translated
from store.formats.registry import (
    OWNERS_RECALL,
    PROVIDERS,
    READY_BITS,
    RECALL,
    FormatName,
    RegisteredName,
    recall_tool,
    write,
    writer,
)
from store.formats.rules import Rules, surplus_tokens
from store.model.functions import Function
from store.model.json import copied, dumps, plain, strict
from store.model.message import Message
from store.model.parts import Part, Resource, ToolCall
from store.model.validation import checked_messages
from store.model.window import Refusal, SentMessage, Settings, digest_of

System = str | Message | Sequence[Message]
Counter = Callable[[Message], float]
Pending = Callable[[ToolCall], str | None]
Resolve = Callable[[Resource], Part | str | None]
Summarizer = Callable[[str | None, list[Message]], Any]
"""It returns text or a provider's response, or an awaitable of either."""

_LARGEST_BUDGET = 2**48  # More than any history costs, and small enough to be exact as a float.


@dataclass(frozen=True)
class Policy:
    """A budget, a format, and all else that shapes a window. It is checked when it is made."""

    budget: int | None
    format: FormatName = "anda"
    _: KW_ONLY
    model: str | None = None
    """Picks the rates, and is the model that `Conversation.send` asks for unless it is given another."""
    system: System | None = field(default=None, hash=False, repr=False)
    tools: Sequence[Any] | None = field(default=None, hash=False, repr=False)
    """Python functions, and definitions in any provider's spelling."""
    ask: Collection[str] = frozenset()
    """The tools whose calls wait for `Conversation.decide`."""
    repeatable: Collection[str] = frozenset()
    """The tools that do no harm when run twice, so that a call which was lost is run again."""
    slack: float | None = None
    """The share of the budget that the cut moves by: 0.25, or 0.5 with a summarizer."""
    keep_outputs: int | None = None
    keep_user: float = 0.15
    """The share of the budget for what the user said before the cut."""
    cache: bool = True
    summarizer: Summarizer | None = None
    recall: bool | Literal["owner"] = False
    """Offers a tool that reads what was left out. ``"owner"`` adds one for all of the owner's conversations."""
    bring_back: float = 0
    """The share of the budget in which a cut window quotes the cut passages that bear most on the user's message."""
    counter: Counter | None = None
    pending: Pending | None = None
    resolve: Resolve | None = None
    provider: FormatName | None = None
    """Where ``format`` is a framework's: the format of the provider behind it, whose way of counting then holds."""

    # The rest is worked out once, for the stages of a window.
    codec: Codec = field(init=False, repr=False, compare=False)
    rules: Rules = field(init=False, repr=False, compare=False)
    settings: Settings = field(init=False, repr=False, compare=False)
    """What a reply's record keeps of the policy."""
    system_messages: list[Message] | None = field(init=False, repr=False, compare=False)
    definitions: list[Any] = field(init=False, repr=False, compare=False)
    """The tools as strict JSON, with the recall tool if that was asked for."""
    tool_names: frozenset[str] = field(init=False, repr=False, compare=False)
    functions: dict[str, Any] = field(init=False, repr=False, compare=False)
    """Those of the tools that were given as functions, by name."""
    tools_json: str | None = field(init=False, repr=False, compare=False)
    fixed_cost: int = field(init=False, repr=False, compare=False)
    """What the request itself and its tools cost."""

    def __post_init__(self) -> None:
        _check(self)
        codec = writer(self.format).codec
        try:
            system = _system_messages(self.system, codec)
            given = [tool if callable(tool) else plain(codec.as_json(tool), "tools")[0] for tool in self.tools or ()]
        except InvalidMessage as error:
            raise InvalidArgument(f"system or tools cannot be sent. {error}") from None
        functions = {at: Function(tool) for at, tool in enumerate(given) if callable(tool)}
        tools = [
            codec.write_tool(*functions[at].definition()) if at in functions else tool for at, tool in enumerate(given)
        ]
        is_recorded = isinstance(self.tools, _RecordedTools)
        if tools and self.format in PROVIDERS and not is_recorded:
            tools = translated(tools, codec)
        # Each format spells a definition in its own way, but all of them have a name under this key.
        own_recall = next((text for text in map(dumps, tools) if f'"name":"{RECALL}"' in text), "")
        added = [recall_tool(self.format, search=True)] if self.recall and not own_recall else []
        if self.recall == "owner" and not any(f'"name":"{OWNERS_RECALL}"' in text for text in map(dumps, tools)):
            added.append(recall_tool(self.format, owner=True))
        definitions = _as_strict_json([*tools, *added]) if tools or added else []
        names = [name for tool in definitions for name in names_in(tool)]
        if len(set(names)) < len(names) and not is_recorded:
            raise InvalidArgument(f"Two tools are named {max(names, key=names.count)!r}. Give each a name of its own.")
        slack = self.slack if self.slack is not None else 0.5 if self.summarizer else 0.25
        settings = Settings(
            budget=self.budget and min(self.budget, _LARGEST_BUDGET),
            format=self.format,
            model=self.model,
            slack=slack,
            keep_outputs=self.keep_outputs,
            has_counter=self.counter is not None,
            keep_user=self.keep_user,
            cache=self.cache,
            names_recall=bool(self.recall) or '"ref"' in own_recall,
            bring_back=self.bring_back,
            summarizes=self.summarizer is not None,
            provider=None if self.provider == self.format else self.provider,
        )
        vars(self).update(
            slack=slack,
            system=copied(self.system),
            tools=None if self.tools is None else given,
            ask=_among(self.ask, names, "ask"),
            repeatable=_among(self.repeatable, names, "repeatable"),
            tool_names=frozenset(names),
            functions={function.name: function for function in functions.values()},
            codec=codec,
            system_messages=system,
            definitions=definitions,
            tools_json=dumps(definitions) if definitions else None,
        )
        self._adopt(settings)

    def _adopt(self, settings: Settings) -> None:
        """Take on ``settings``, with the rules and the costs that follow from their model."""
        rules = writer(settings.format).for_model(settings.model).rules
        if settings.provider is not None:
            rules = rules.counted_as(writer(settings.provider).for_model(settings.model).rules)
        rules = rules.refusing(settings.refused) if settings.refused else rules
        vars(self).update(settings=settings, model=settings.model, rules=rules)
        vars(self).update(fixed_cost=self._fixed_cost() + settings.reserved)

    def _fixed_cost(self) -> int:
        tools = self.rules.in_prompt(self.definitions)
        as_json = self.cost(Message("system", dumps(tools))) if self.definitions else 0
        if self.counter is not None:
            return as_json
        return self.rules.rates.request + (self.rules.tools_cost(tools, as_json) if as_json else 0)

    def for_model(self, model: str | None) -> "Policy":
        """This policy with another ``model``. Its prompt and tools are not checked again."""
        return self if model == self.model else self.with_settings(model=model)

    def refusing(self, refusals: Iterable[Refusal]) -> "Policy":
        """This policy for a provider that has also made these ``refusals``."""
        known = self.settings.refused
        for new in refusals:
            if not any(old.covers(new) for old in known):
                known = (*(old for old in known if not new.covers(old)), new)
        return self if known is self.settings.refused else self.with_settings(refused=known)

    def with_settings(self, **changes: Any) -> "Policy":
        """For the settings that a call or a record decides."""
        policy = copy.copy(self)
        policy._adopt(msgspec.structs.replace(self.settings, **changes))
        return policy

    @property
    def recall_tools(self) -> tuple[str, ...]:
        """The names of the tools that `Conversation.answer_recall` is to answer."""
        return (RECALL,) * self.settings.names_recall + (OWNERS_RECALL,) * (self.recall == "owner")

    @functools.cached_property
    def prompts(self) -> dict[str, tuple[str, str]]:
        """For ``system`` and ``tools``, the digest that a record names, and the text that is stored under it."""
        system = None if self.system_messages is None else dumps(write("anda", self.system_messages)["messages"])
        texts = {"system": system, "tools": self.tools_json}
        return {name: (digest_of(text.encode()), text) for name, text in texts.items() if text is not None}

    @property
    def key(self) -> tuple[Any, ...]:
        """Equal for two policies only if they make the same windows. A new field is part of it unless left out here."""
        # Equality takes 1 for 1.0 and ignores the order of keys, so the system prompt and the tools count as text.
        return self.settings, self.prompts, *(getattr(self, name) for name in _IN_THE_KEY)

    @property
    def shows_files(self) -> bool:
        """Whether the host's own code sees the steps, and so needs the bytes of files that may not be sent."""
        return self.counter is not None or not {self.format, self.provider or self.format} <= READY_BITS.keys()

    @property
    def ready_bit(self) -> int:
        """Masks and a counter have to look at every message, so with those none takes the direct path."""
        is_direct = self.rules.sends_as_stored and self.keep_outputs is None and self.counter is None
        return READY_BITS.get(self.format, 0) if is_direct else 0

    def cost(self, message: Message, tokens: int | None = None) -> int:
        """``tokens`` is ``message.estimated_tokens()``, where the caller has it already."""
        if self.counter is None:
            return self.rules.rates.cost(message, tokens) + surplus_tokens(message, self.rules)
        count = self.counter(copied(message))
        if not isinstance(count, (int, float)) or not 0 <= count < math.inf:
            raise InvalidArgument("counter must return a number of tokens, not negative, for each message.")
        return math.ceil(count)

    def counted(self, sent: SentMessage) -> SentMessage:
        if sent.cost is not None:
            return sent
        return SentMessage(sent.position, sent.message, sent.answers, sent.tokens, self.cost(sent.message, sent.tokens))


_IN_THE_KEY = [
    declared.name
    for declared in fields(Policy)
    if declared.init and declared.name not in ("system", "tools", "summarizer")
]


class PolicyOptions(TypedDict, total=False):
    """The fields of a `Policy` that may stand beside a plain budget."""

    format: FormatName
    model: str | None
    system: System | None
    tools: Sequence[Any] | None
    slack: float | None
    keep_outputs: int | None
    keep_user: float
    summarizer: Summarizer | None
    recall: bool | Literal["owner"]
    bring_back: float
    counter: Counter | None
    pending: Pending | None
    resolve: Resolve | None
    provider: FormatName | None


def policy_of(budget: int | Policy | None, options: PolicyOptions) -> Policy:
    """The policy that a plain budget and its options are short for. Their caller places its own cache marks."""
    if not isinstance(budget, Policy):
        return Policy(budget, **options, cache=False)
    if beside := [name for name, value in options.items() if value is not None]:
        raise InvalidArgument(f"With a Policy, give {' and '.join(beside)} to the Policy, not beside it.")
    return budget


def checked_policy(policy: object) -> Policy:
    if not isinstance(policy, Policy):
        raise InvalidArgument(f"policy must be a Policy, not a value of type {type(policy).__name__}.")
    return policy


class _RecordedTools(list[Any]):
    """They were sent like this, so they are neither translated nor refused."""


def recorded_policy(
    settings: Settings, *, system: list[Message] | None, tools: list[Any] | None, functions_from: Policy | None
) -> Policy:
    """The policy that a record describes. No record can hold its ``counter``, ``pending`` and ``resolve``."""
    functions: dict[str, Any] = {
        name: getattr(functions_from, name, None) for name in ("counter", "pending", "resolve")
    }
    policy = Policy(
        settings.budget,
        RegisteredName(settings.format),
        system=system,
        tools=None if tools is None else _RecordedTools(tools),
        slack=settings.slack,
        keep_outputs=settings.keep_outputs,
        keep_user=settings.keep_user or 0,
        cache=settings.cache,
        bring_back=settings.bring_back,
        **functions,
    )
    policy._adopt(settings)
    return policy


def _check(policy: Policy) -> None:
    for name, number in (("budget", policy.budget), ("keep_outputs", policy.keep_outputs)):
        if number is not None and (type(number) is not int or number < 0):
            raise InvalidArgument(f"{name} must be a whole number, not negative, or None; it is {number!r}.")
    slack = 0 if policy.slack is None else policy.slack
    for name, share in (("slack", slack), ("keep_user", policy.keep_user), ("bring_back", policy.bring_back)):
        if not isinstance(share, (int, float)) or isinstance(share, bool) or not 0 <= share <= 1:
            raise InvalidArgument(f"{name} is a share of the budget, from 0 to 1; it is {share!r}.")
    if policy.model is not None and not (isinstance(policy.model, str) and policy.model.isprintable() and policy.model):
        raise InvalidArgument(f"model must be a model's name, or None; it is {policy.model!r}.")
    if type(policy.cache) is not bool:
        raise InvalidArgument(f"cache must be True or False; it is {policy.cache!r}.")
    if type(policy.recall) is not bool and policy.recall != "owner":
        raise InvalidArgument(f'recall must be True, False or "owner"; it is {policy.recall!r}.')
    for name in ("summarizer", "counter", "pending", "resolve"):
        if (function := getattr(policy, name)) is not None and not callable(function):
            raise InvalidArgument(f"{name} must be a function, or None.")
    if policy.tools is not None and not isinstance(policy.tools, (list, tuple)):
        raise InvalidArgument("tools must be a list of functions or tool definitions.")


def _among(chosen: Any, names: list[str], what: str) -> frozenset[str]:
    """A misspelt name in ``ask`` would let a tool run with no approval."""
    if isinstance(chosen, str) or not isinstance(chosen, Collection):
        raise InvalidArgument(f"{what} must be a set of tools' names, such as {{'refund'}}.")
    for name in chosen:
        if name not in names:
            raise InvalidArgument(f"{what} has {name!r}, which is not the name of one of the policy's tools.")
    return frozenset(chosen)


def _as_strict_json(tools: list[Any]) -> list[Any]:
    """A copy of the tools. Most are strict JSON already, and decoding them is the quickest way to tell."""
    try:
        return msgspec.json.decode(dumps(tools), type=list)
    except ValueError:
        return list(strict(copied(tools)))


def _system_messages(system: System | None, codec: Codec) -> list[Message] | None:
    if system is None:
        return None
    if not isinstance(system, Message | Iterable):
        raise InvalidArgument(f"system must be text or messages, not a value of type {type(system).__name__}.")
    if isinstance(system, str):
        return [codec.system_message(system)] if system else []
    messages = checked_messages(system)
    if any(message.role != "system" for message in messages):
        raise InvalidArgument("system must be text, or messages whose role is system.")
    return messages
