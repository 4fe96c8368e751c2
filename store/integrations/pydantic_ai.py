"""A capability for pydantic-ai."""

import asyncio
import copy
import dataclasses
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any, Final

from msgspec import UNSET
from msgspec.structs import replace

from store import Policy
from store.errors import NotFound
from store.formats import read, write
from store.integrations._binding import Binding, Name, Owner, needs_extra, not_stored
from store.model.message import Message
from store.pruning.options import Counter
from store.repository.asynchronous import AsyncConversation, AsyncStore
from store.repository.conversation import Conversation
from store.repository.store import Store

with needs_extra("pydantic-ai"):
    from pydantic_ai import AgentRunResult, RunContext, UserPromptNode
    from pydantic_ai.capabilities import AbstractCapability
    from pydantic_ai.messages import (
        ModelMessage,
        ModelMessagesTypeAdapter,
        ModelRequest,
        ModelRequestPart,
        ToolReturnPart,
        UserPromptPart,
    )
    from pydantic_ai.models import ModelRequestContext

__all__ = ["StoreCapability"]

_FORMAT: Final = "pydantic-ai"


class StoreCapability(AbstractCapability[Any]):
    """Loads a run's history, saves each message as the run goes, and sends the model the window.

    ``conversation`` and ``owner`` are text, or functions of the ``RunContext``. The conversation is by default the
    run's ``conversation_id``.
    """

    def __init__(
        self,
        db: Store | AsyncStore,
        *,
        conversation: Name = None,
        policy: Policy | None = None,
        budget: int | None = None,
        owner: Owner = UNSET,
        keep_outputs: int | None = None,
        counter: Counter | None = None,
    ) -> None:
        self._binding = Binding(db, _FORMAT, owner, policy, budget=budget, keep_outputs=keep_outputs, counter=counter)
        self._conversation = conversation or (lambda ctx: ctx.conversation_id)
        self._known: set[object] = set()
        self._saved_changes: dict[object, list[ModelRequestPart]] = {}
        """For each request that this run saved, the changes of settings at its end that are in the log."""
        self._live: Sequence[ModelMessage] = ()

    @classmethod
    def get_serialization_name(cls) -> None:
        """A store cannot be named in an agent's spec."""

    async def for_run(self, ctx: RunContext[Any]) -> "StoreCapability":
        run = copy.copy(self)
        run._known, run._saved_changes = set(), {}
        return run

    def _chat(self, ctx: RunContext[Any]) -> AsyncConversation:
        return self._binding.handle(self._conversation, ctx)

    def _load(self, chat: Conversation, given: list[ModelMessage], resumes: bool) -> list[ModelMessage] | None:
        """The run's history; ``None`` if the log has none."""
        if not (newest := _from_the_last_response(chat)):
            return None
        # A user interface sends the new prompt as the end of its own copy of the history.
        stored = [part for message in newest for part in message.parts]
        unanswered = [*chat.tool_calls(status="pending"), *chat.tool_calls(status="waiting")] if given else []
        waiting = {one.call.call_id for one in unanswered}
        requests = []
        for request in given[_after_the_last_response(given) :]:
            parts = [
                part
                for part in request.parts
                if (isinstance(part, UserPromptPart) and part not in stored)
                or (isinstance(part, ToolReturnPart) and part.tool_call_id in waiting)
            ]
            requests += [ModelRequest(parts, metadata=request.metadata)] if parts else []
        if new := _to_store(requests):
            # A prompt that is sent again, to regenerate its answer or as an edit, replaces its turn and what followed.
            places = [place for one in new if one.id and (place := _position_of(one.id, chat)) is not None]
            chat.append(new, at=min(places, default=None), keep=bool(places))
        history = _loaded(self._binding.history(chat))
        if resumes:  # The run takes the calls to make from here, so they must not be shortened, renamed or answered.
            return history[: max(0, _after_the_last_response(history) - 1)] + _from_the_last_response(chat)
        return history

    async def _save(self, ctx: RunContext[Any], messages: Sequence[ModelMessage]) -> None:
        start = len(messages)
        while start and _mark(messages, start - 1) not in self._known:
            start -= 1
        new, before = list(messages[start:]), (self._known, self._saved_changes)
        changes = {_mark(messages, at): _changes(messages[at]) for at in range(start, len(messages))}
        # The run adds changes of settings to a request after the hooks have seen it.
        if start and (mark := _mark(messages, start - 1)) in self._saved_changes:
            changes[mark] = _changes(messages[start - 1])
            added = [part for part in changes[mark] if part not in self._saved_changes[mark]]
            new[:0] = [ModelRequest(added)] if added else []
        if new:
            # Marked first: a cancelled append still lands, and must not be repeated.
            self._known, self._saved_changes = self._known | changes.keys(), self._saved_changes | changes
            try:
                await asyncio.shield(self._chat(ctx).append(_to_store(new)))
            except Exception:
                self._known, self._saved_changes = before
                raise

    async def before_node_run(self, ctx: RunContext[Any], *, node: Any) -> Any:
        if not isinstance(node, UserPromptNode):
            self._live = ctx.messages
            await self._save(ctx, ctx.messages)
            return node
        resumes = node.deferred_tool_results is not None
        # Loading also saves what is new in a history that the caller gave.
        history = await self._chat(ctx).run(
            lambda chat: self._load(chat, ctx.messages, resumes), writes=bool(ctx.messages)
        )
        if history is not None:
            ctx.messages[:] = history
            self._known = {_mark(ctx.messages, at) for at in range(len(ctx.messages))}
        return node

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        await self._save(ctx, ctx.messages)
        given = request_context.model_request_parameters
        beside: list[Any] = [part.content for part in given.instruction_parts or ()]
        for tool in (*given.function_tools, *given.output_tools):
            beside.append(
                {"name": tool.name, "description": tool.description, "parameters": tool.parameters_json_schema}
            )
        # The run has evaluated its dynamic system prompts afresh.
        system = list(takewhile(lambda one: one.role == "system", read(_FORMAT, _dumped(ctx.messages[:1])))) or None
        window = await self._chat(ctx).run(lambda chat: chat.prepare(self._binding.policy_for(system, beside)))
        return dataclasses.replace(request_context, messages=_loaded(window.request))

    async def wrap_run(self, ctx: RunContext[Any], *, handler: Any) -> AgentRunResult[Any]:
        try:
            result: AgentRunResult[Any] = await handler()
            self._live = result.all_messages()
            return result
        finally:
            await self._save(ctx, self._live)


def _mark(messages: Sequence[ModelMessage], at: int) -> object:
    """Tells a message from the others of a run, although the run copies it, or merges earlier requests into it."""
    message = messages[at]
    if not isinstance(message, ModelRequest):
        return message.timestamp, _mark(messages, at - 1) if at and isinstance(messages[at - 1], ModelRequest) else None
    last = next((part for part in reversed(message.parts) if not _is_change(part)), message)
    return type(last), getattr(last, "timestamp", None) or message.timestamp, getattr(last, "tool_call_id", None)


def _is_change(part: ModelRequestPart) -> bool:
    return part.part_kind.endswith("-delta")


def _changes(message: ModelMessage) -> list[ModelRequestPart]:
    return list(takewhile(_is_change, reversed(message.parts)))[::-1] if isinstance(message, ModelRequest) else []


def _to_store(messages: Sequence[ModelMessage]) -> list[Message]:
    """A prompt gets the id that a user interface gave it, by which it is known if it is sent again."""
    stored: list[Message] = []
    ids: set[str] = set()
    for message, dumped in zip(messages, _dumped(messages), strict=True):
        ours = (message.metadata or {}).get("__pydantic_ai__")
        id = ours.get("ui_message_id") if isinstance(ours, dict) else None
        for one in read(_FORMAT, dumped):
            if one.role == "user" and isinstance(id, str) and id and id not in ids:
                one = replace(one, id=id)
                ids.add(id)
            stored.append(one)
    return stored


def _position_of(id: str, chat: Conversation) -> int | None:
    """On the current path. The id may also be that of a message on another branch."""
    with suppress(NotFound):
        position = chat.entry(id).position
        return position if chat.entry(position).id == id else None
    return None


def _dumped(messages: Sequence[ModelMessage]) -> Any:
    return ModelMessagesTypeAdapter.dump_python(list(messages), mode="json", fallback=not_stored)


def _loaded(request: dict[str, Any]) -> list[ModelMessage]:
    return ModelMessagesTypeAdapter.validate_python(request["messages"])


def _after_the_last_response(messages: Sequence[ModelMessage]) -> int:
    return max((at for at, message in enumerate(messages, 1) if message.kind == "response"), default=0)


def _from_the_last_response(chat: Conversation) -> list[ModelMessage]:
    """The end of the log, as it is stored."""
    count = 16
    while len(found := chat.messages(last=count)) == count and all(one.role != "assistant" for one in found):
        count *= 4
    start = max((at for at, message in enumerate(found) if message.role == "assistant"), default=0)
    return _loaded(write(_FORMAT, found[start:]))
