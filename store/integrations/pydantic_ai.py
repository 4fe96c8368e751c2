"""A capability for pydantic-ai."""

import asyncio
import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

from store.integrations._binding import Binding, Name, needs_extra
from store.pruning.options import Counter
from store.pruning.repair import UNKNOWN_OUTCOME
from store.repository.asynchronous import AsyncStore
from store.repository.store import Store

with needs_extra("pydantic-ai"):
    from pydantic_ai import AgentRunResult, RunContext, UserPromptNode
    from pydantic_ai.capabilities import AbstractCapability
    from pydantic_ai.messages import ModelMessage, ModelMessagesTypeAdapter, ModelRequest
    from pydantic_ai.models import ModelRequestContext

__all__ = ["StoreCapability"]

_FORMAT = "pydantic-ai"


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
        budget: int | None = None,
        owner: Name = None,
        keep_outputs: int | None = None,
        counter: Counter | None = None,
    ) -> None:
        self._binding = Binding(db, _FORMAT, budget, keep_outputs, counter)
        self._conversation = conversation or (lambda ctx: ctx.conversation_id)
        self._owner = owner
        self._known: set[object] = set()
        self._live: Sequence[ModelMessage] = ()

    @classmethod
    def get_serialization_name(cls) -> None:
        """A store cannot be named in an agent's spec."""

    async def for_run(self, ctx: RunContext[Any]) -> "StoreCapability":
        run = copy.copy(self)
        run._known = set()
        return run

    async def _window(self, ctx: RunContext[Any], beside: list[Any]) -> list[ModelMessage]:
        chat = self._binding.handle(self._conversation, self._owner, ctx)
        window = await chat._run(lambda chat: self._binding.window(chat, beside))
        return ModelMessagesTypeAdapter.validate_python(window.request["messages"])

    async def _save(self, ctx: RunContext[Any], messages: Sequence[ModelMessage]) -> None:
        start = len(messages)
        while start and _mark(messages, start - 1) not in self._known:
            start -= 1
        if start < len(messages):
            marks = {_mark(messages, at) for at in range(start, len(messages))}
            chat = self._binding.handle(self._conversation, self._owner, ctx)
            # Marked first: a cancelled append still lands, and must not be repeated.
            self._known |= marks
            try:
                await asyncio.shield(chat.append(list(messages[start:]), format=_FORMAT))
            except Exception:
                self._known -= marks
                raise

    async def before_node_run(self, ctx: RunContext[Any], *, node: Any) -> Any:
        if not isinstance(node, UserPromptNode):
            self._live = ctx.messages
            await self._save(ctx, ctx.messages)
        elif history := await self._window(ctx, []):
            ctx.messages[:] = history if node.deferred_tool_results is None else _still_open(history)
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
        return dataclasses.replace(request_context, messages=await self._window(ctx, beside))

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
    last = message.parts[-1] if message.parts else message
    return type(last), getattr(last, "timestamp", None) or message.timestamp, getattr(last, "tool_call_id", None)


def _still_open(history: list[ModelMessage]) -> list[ModelMessage]:
    """``history`` without the stand-ins for its last calls, whose results the run has been given."""
    at = len(history)
    while at and isinstance(history[at - 1], ModelRequest):
        at -= 1
    parts: list[Any] = [part for request in history[at:] for part in request.parts]
    real = [part for part in parts if getattr(part, "content", None) != UNKNOWN_OUTCOME]
    return [*history[:at], ModelRequest(real)] if real else history[:at]
