"""How a conversation is sent to a model, as one value."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from msgspec.structs import replace

from store.errors import InvalidArgument, InvalidMessage
from store.formats.recall_tool import RECALL, recall_tool
from store.formats.registry import FormatName, writer
from store.model.json import copied, dumps
from store.model.message import Message
from store.pruning.options import Counter, Options, Pending, Resolve, System, options_of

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
