"""What a framework's run needs of the store, whichever framework it is. Like the integrations, it uses public names.

For each request to the model, an integration does this::

    chat = binding.handle(conversation, context)
    window = await chat.prepare(binding.policy_for(system, tools))  # Or chat.blocking().prepare(...).
    ...  # The framework sends the history in window.request.
    await chat.append(reply, format=..., window=window)
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import takewhile
from typing import Any, Final

from msgspec import UnsetType

from store import (
    AsyncConversation,
    AsyncStore,
    BudgetTooSmall,
    Conversation,
    Everyone,
    FormatName,
    InvalidArgument,
    Message,
    NotFound,
    Policy,
    Store,
    Text,
    Window,
    formats,
    recall_tool,
)

Name = str | Callable[[Any], str] | None
"""Text, or a function that finds it in the framework's context of a run."""
Owner = str | Callable[[Any], str] | Everyone | UnsetType
"""As `Name`. ``None`` is refused, since that is how a missing user id looks."""
Counter = Callable[[Message], float]
RECALL: Final[dict[str, Any]] = recall_tool("openai-chat", search=True)["function"]
"""The ``name``, ``description`` and ``parameters`` of the tool that `answer_recall` answers."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ImportError(f"This integration needs transcript-store's {extra} extra. Install that.") from error


def as_async(db: Store | AsyncStore) -> AsyncStore:
    """The store as an `AsyncStore`. An integration keeps only that, since its ``blocking()`` gives the `Store`."""
    if not isinstance(db, Store | AsyncStore):
        raise InvalidArgument(f"db must be a Store or an AsyncStore, not a value of type {type(db).__name__}.")
    return db if isinstance(db, AsyncStore) else AsyncStore(db)


class Binding:
    """A store of either kind, whose conversations may be used, and how its windows are cut.

    ``format`` is the framework's, and that of ``policy`` is the provider's. The keywords are a short way to write
    a policy, as they are in `Conversation.window`.
    """

    def __init__(
        self,
        db: Store | AsyncStore,
        format: FormatName,
        owner: Owner,
        policy: Policy | None = None,
        *,
        budget: int | None = None,
        keep_outputs: int | None = None,
        counter: Counter | None = None,
    ) -> None:
        self.db, self.format, self._owner = as_async(db), format, owner
        if not callable(owner):
            self.db.conversation("any", owner=owner)  # A wrong owner fails now, and not in the first run.
        if not isinstance(policy, Policy | None):
            raise InvalidArgument(f"policy must be a Policy, not a value of type {type(policy).__name__}.")
        if policy and (budget, keep_outputs, counter) != (None, None, None):
            raise InvalidArgument("With a Policy, give budget, keep_outputs and counter to the Policy, not beside it.")
        self.policy = policy or Policy(budget, format, keep_outputs=keep_outputs, counter=counter, cache=False)

    def handle(self, id: Name, context: Any = None) -> AsyncConversation:
        owner = self._owner(context) if callable(self._owner) else self._owner
        if callable(self._owner) and not isinstance(owner, str):
            raise InvalidArgument(f"The run's owner must be text, not a value of type {type(owner).__name__}.")
        return self.db.conversation(id(context) if callable(id) else id or "", owner=owner)

    def policy_for(self, system: str | Sequence[Message] | None = None, tools: Sequence[Any] = ()) -> Policy:
        """The policy for one request: in the framework's format, and counted as the provider counts.

        ``system`` takes the place of the log's own system prompt. ``tools`` is only counted, so it can hold any JSON
        that the framework adds to the request.
        """
        provider, tools = self.policy.provider or self.policy.format, list(filter(None, tools))
        return dataclasses.replace(self.policy, format=self.format, provider=provider, system=system, tools=tools)

    def policy_with(self, chat: Conversation, instructions: str | None, tools: Sequence[Any]) -> Policy:
        """`policy_for`, where the framework sends ``instructions`` beside any system prompt that the log has.

        They become the policy's ``system`` if that displaces nothing, and the caller takes them off the window again.
        """
        if instructions and all(first.role != "system" for first in chat.messages(stop=1)):
            return self.policy_for(instructions.strip() or None, tools)
        return self.policy_for(None, [instructions, *tools])

    def history(self, chat: Conversation) -> dict[str, Any]:
        """The request that a run's new input will follow."""
        policy = self.policy_for()
        try:
            return chat.window(policy).request
        except BudgetTooSmall as error:  # The new input will push out what is too large.
            messages = chat.window(dataclasses.replace(policy, budget=error.needed)).messages
            return formats.write(self.format, takewhile(lambda message: message.role == "system", messages))


def answer_recall(chat: Conversation, arguments: Mapping[str, Any]) -> str:
    """The answer to a call of `RECALL`. A model's mistake is told to the model, and does not end the run."""
    output = chat.answer_recall(RECALL["name"], arguments)
    return output if isinstance(output, str) else "\n".join(part.text for part in output if isinstance(part, Text))


def not_stored(value: Any) -> str:
    """Stands for an object that a tool attached for the application, so that saving cannot fail after it has acted."""
    return f"[{type(value).__name__}, not stored]"


def mark_waiting(chat: Conversation, call_ids: Iterable[str]) -> None:
    for call_id in call_ids:
        if (exchange := chat.tool_call(call_id)) and exchange.status == "pending":
            chat.mark(exchange.ref, "waiting")


def mark_started(chat: Conversation, call_id: str) -> None:
    """An approved call is ``pending`` again, so that a crash in its tool is not taken for a wait."""
    if (exchange := chat.tool_call(call_id)) and exchange.status == "waiting":
        chat.mark(exchange.ref, "pending")


def child_for(chat: Conversation, name: str, call_id: str | None) -> Conversation:
    exchange = chat.tool_call(call_id) if call_id else None
    return chat.child(name, call=exchange.ref if exchange else None)


def failure_text(error: BaseException) -> str:
    """The output of a call whose exception ended the run. Its text was not meant for the model, so it is left out."""
    return f"The tool raised {type(error).__name__}, which ended the run."


def position_of(id: str, chat: Conversation) -> int | None:
    """Where the message is on the current path; ``None`` if it is on another branch, or on none."""
    with suppress(NotFound):
        position = chat.entry(id).position
        return position if chat.entry(position).id == id else None
    return None


def tasks_in(namespace: str) -> list[str]:
    """The tasks in a namespace of LangGraph, on which LangChain's agents run too.

    A number follows a task that starts a second graph. It is kept for a tool, whose graphs are separate sub-agents.
    """
    tasks: list[str] = []
    for task in namespace.split("|"):
        if not task.isdigit():
            tasks.append(task)
        elif tasks and tasks[-1].startswith("tools:"):
            tasks[-1] += f":{task}"
    return tasks


class LogBackedSaver:
    """A checkpointer that reads its messages from the log, so that a redaction changes both alike."""

    def _expect_reply(self, config: Any, db: Store, conversation: str, window: Window) -> None:
        """It may store a reply before the middleware does, and must then record the middleware's window."""
        raise NotImplementedError
