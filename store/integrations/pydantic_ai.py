"""A capability for pydantic-ai."""

import asyncio
import copy
import dataclasses
from collections.abc import AsyncIterable, Sequence
from contextlib import AsyncExitStack
from contextvars import ContextVar
from itertools import takewhile
from typing import Any, Final

from msgspec import UNSET
from msgspec.structs import replace

from store import (
    AsyncConversation,
    AsyncReply,
    AsyncStore,
    Conflict,
    Conversation,
    Message,
    Policy,
    Store,
    ToolOutput,
    Window,
    formats,
)
from store.integrations.run import (
    RECALL,
    Binding,
    Counter,
    Name,
    Owner,
    answer_recall,
    child_for,
    failure_text,
    mark_started,
    mark_waiting,
    needs_extra,
    not_stored,
    position_of,
)

with needs_extra("pydantic-ai"):
    from pydantic_ai import (
        AgentRunResult,
        DeferredToolRequests,
        FunctionToolset,
        RunContext,
        Tool,
        ToolReturn,
        UserPromptNode,
    )
    from pydantic_ai.capabilities import AbstractCapability
    from pydantic_ai.messages import (
        AgentStreamEvent,
        ModelMessage,
        ModelMessagesTypeAdapter,
        ModelRequest,
        ModelRequestPart,
        ToolCallPart,
        ToolReturnPart,
        UserPromptPart,
    )
    from pydantic_ai.models import ModelRequestContext

__all__ = ["StoreCapability"]

FORMAT: Final = "pydantic-ai"
_CACHE_BY_MARKS = ("anthropic", "bedrock")
_RESULT_TAKEN = "Final result processed."
"""How pydantic-ai answers the call of an output tool."""
_call_under_way: ContextVar[tuple[str, str, ToolCallPart] | None] = ContextVar("call_under_way", default=None)
"""For the call that the running code is inside: its conversation, the conversation that its run named, and the call."""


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
        self._binding = Binding(db, FORMAT, owner, policy, budget=budget, keep_outputs=keep_outputs, counter=counter)
        self._conversation = conversation
        self._child: AsyncConversation | None = None
        self._window: Window | None = None
        """The window to record with the next reply."""
        self._was_stopped = False
        """Whether another writer has ended the draft, and so stored the reply."""
        self._failures: dict[str, ToolOutput] = {}
        self._returns: list[ToolReturnPart] = []
        """What the last response's calls have returned."""
        self._ends_in_stream = False
        """Whether ``run_stream`` has ended the run. It keeps the last step's outputs out of the run's history."""
        self._saved_fingerprints: set[object] = set()
        self._saved_changes: dict[object, list[ModelRequestPart]] = {}
        """For each request that this run saved, the changes of settings at its end that are in the log."""
        self._run_messages: Sequence[ModelMessage] = ()

    @classmethod
    def get_serialization_name(cls) -> None:
        """A store cannot be named in an agent's spec."""

    def get_toolset(self) -> FunctionToolset[Any] | None:
        if not self._binding.policy.recall:
            return None

        async def recall(ctx: RunContext[Any], **arguments: Any) -> str:
            # The toolset can outlive a run, so only the call says whose conversation this is.
            id, *_ = _call_under_way.get() or (self._chat(ctx).id,)
            return await self._binding.handle(id, ctx).run(lambda chat: answer_recall(chat, arguments), writes=False)

        definition = RECALL["name"], RECALL["description"], RECALL["parameters"]
        return FunctionToolset([Tool.from_schema(recall, *definition, takes_ctx=True)])

    def get_default_conversation_id(self, run_id: str) -> str | None:
        """By this id `for_run` knows a run that a tool has started, and that names no conversation of its own."""
        return f"sub-agent-{run_id}" if _call_under_way.get() else None

    async def for_run(self, ctx: RunContext[Any]) -> "StoreCapability":
        run = copy.copy(self)
        run._saved_fingerprints, run._saved_changes, run._failures, run._returns = set(), {}, {}, []
        if outer := _call_under_way.get():
            parent, named, call = outer
            if self._named(ctx).id in (parent, named, self.get_default_conversation_id(ctx.run_id or "")):
                name = f"{call.tool_name[:64]}:{ctx.run_id}"
                child = await self._binding.handle(parent, ctx).run(
                    lambda chat: child_for(chat, name, call.tool_call_id)
                )
                run._child = self._binding.db.conversation(child.id, create=False)
        return run

    def _named(self, ctx: RunContext[Any]) -> AsyncConversation:
        return self._binding.handle(self._conversation or ctx.conversation_id, ctx)

    def _chat(self, ctx: RunContext[Any]) -> AsyncConversation:
        return self._child or self._named(ctx)

    def _load(self, chat: Conversation, passed: list[ModelMessage], *, resumes: bool) -> list[ModelMessage] | None:
        """The run's history; ``None`` if the log has none."""
        if not (newest := _from_the_last_response(chat)):
            return None
        # A user interface sends the new prompt as the end of its own copy of the history.
        stored = [part for message in newest for part in message.parts]
        unanswered = [*chat.tool_calls(status="pending"), *chat.tool_calls(status="waiting")] if passed else []
        waiting = {exchange.call.call_id for exchange in unanswered}
        requests = []
        for request in passed[_after_the_last_response(passed) :]:
            parts = [
                part
                for part in request.parts
                if (isinstance(part, UserPromptPart) and part not in stored)
                or (isinstance(part, ToolReturnPart) and part.tool_call_id in waiting)
            ]
            requests += [ModelRequest(parts, metadata=request.metadata)] if parts else []
        if new := _to_store(requests):
            # A prompt that is sent again, to regenerate its answer or as an edit, replaces its turn and what followed.
            places = [place for prompt in new if prompt.id and (place := position_of(prompt.id, chat)) is not None]
            chat.append(new, at=min(places, default=None), keep=bool(places))
        history = _loaded(self._binding.history(chat))
        if resumes:  # The run takes the calls to make from here, so they must not be shortened, renamed or answered.
            return history[: max(0, _after_the_last_response(history) - 1)] + _from_the_last_response(chat)
        return history

    async def _save(self, ctx: RunContext[Any], messages: Sequence[ModelMessage]) -> None:
        start = len(messages)
        while start and _fingerprint(messages, start - 1) not in self._saved_fingerprints:
            start -= 1
        new, before = list(messages[start:]), (self._saved_fingerprints, self._saved_changes)
        changes = {_fingerprint(messages, index): _changes_in(messages[index]) for index in range(start, len(messages))}
        # The run adds changes of settings to a request after the hooks have seen it.
        if start and (fingerprint := _fingerprint(messages, start - 1)) in self._saved_changes:
            changes[fingerprint] = _changes_in(messages[start - 1])
            added = [part for part in changes[fingerprint] if part not in self._saved_changes[fingerprint]]
            new[:0] = [ModelRequest(added)] if added else []
        if new:
            # Marked first: a cancelled append still lands, and must not be repeated.
            self._saved_fingerprints, self._saved_changes = (
                self._saved_fingerprints | changes.keys(),
                self._saved_changes | changes,
            )
            try:
                await asyncio.shield(self._append(self._chat(ctx), new))
            except Exception:
                self._saved_fingerprints, self._saved_changes = before
                raise

    async def _append(self, chat: AsyncConversation, new: list[ModelMessage]) -> None:
        window = None
        if any(message.kind == "response" for message in new):
            window, self._window = self._window, None
            new = [message for message in new if message.kind != "response"] if self._was_stopped else new
        await chat.append(_to_store(new), window=None if self._was_stopped else window)

    async def before_node_run(self, ctx: RunContext[Any], *, node: Any) -> Any:
        if not isinstance(node, UserPromptNode):
            self._run_messages = ctx.messages
            if final := getattr(node, "final_result", None):
                self._ends_in_stream = True
                if final.tool_name and final.tool_call_id:
                    self._returns.append(ToolReturnPart(final.tool_name, _RESULT_TAKEN, final.tool_call_id))
            else:
                self._returns = []
            await self._save(ctx, ctx.messages)
            return node
        resumes = node.deferred_tool_results is not None
        # Loading also saves what is new in a history that the caller gave.
        history = await self._chat(ctx).run(
            lambda chat: self._load(chat, ctx.messages, resumes=resumes), writes=bool(ctx.messages)
        )
        if history is not None:
            ctx.messages[:] = history
            self._saved_fingerprints = {_fingerprint(ctx.messages, index) for index in range(len(ctx.messages))}
        return node

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        await self._save(ctx, ctx.messages)
        parameters = request_context.model_request_parameters
        instructions = "\n\n".join(part.content for part in parameters.instruction_parts or ())
        tools = [
            {"name": tool.name, "description": tool.description, "parameters": tool.parameters_json_schema}
            for tool in (*parameters.function_tools, *parameters.output_tools)
        ]
        binding, chat = self._binding, self._chat(ctx)
        # The run has evaluated its dynamic system prompts afresh.
        if system := list(
            takewhile(lambda message: message.role == "system", formats.read(FORMAT, _dumped(ctx.messages[:1])))
        ):
            policy = binding.policy_for(system, [instructions, *tools])
        else:
            policy = await chat.run(lambda chat: binding.policy_with(chat, instructions, tools), writes=False)
        window = self._window = await chat.prepare(policy)
        messages = _loaded(window.request)[1 if isinstance(policy.system, str) else 0 :]
        settings = request_context.model_settings
        if (
            policy.cache
            and policy.provider in _CACHE_BY_MARKS
            and "cache" not in (request_context.model.settings or {})
        ):
            settings = {"cache": True, **(settings or {})}
        return dataclasses.replace(request_context, messages=messages, model_settings=settings)

    @property
    def has_wrap_run_event_stream(self) -> bool:
        """Otherwise every run would stream. One that streams anyway still passes its events through here."""
        return False

    async def wrap_run_event_stream(
        self, ctx: RunContext[Any], *, stream: AsyncIterable[AgentStreamEvent]
    ) -> AsyncIterable[AgentStreamEvent]:
        reply: AsyncReply | None = None
        try:
            async with AsyncExitStack() as closing:
                if close := getattr(stream, "aclose", None):
                    closing.push_async_callback(close)
                async for event in stream:
                    if self._window and event.event_kind in ("part_start", "part_delta"):
                        if reply is None:
                            replying = self._chat(ctx).replying(FORMAT, window=self._window)
                            reply = await closing.enter_async_context(replying)
                            reply.discard()  # The run's history gets the reply, even one that breaks off.
                        await reply.add(event)
                    yield event
        except Conflict:
            self._was_stopped = reply is not None
            raise

    async def wrap_tool_execute(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: Any, args: Any, handler: Any
    ) -> Any:
        chat = self._chat(ctx)
        if ctx.tool_call_approved:
            await chat.run(lambda chat: mark_started(chat, call.tool_call_id))
        token = _call_under_way.set((chat.id, self._named(ctx).id, call))
        try:
            return await handler(args)
        finally:
            _call_under_way.reset(token)

    async def after_tool_execute(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: Any, args: Any, result: Any
    ) -> Any:
        value = result.return_value if isinstance(result, ToolReturn) else result
        self._returns.append(ToolReturnPart(call.tool_name, value, call.tool_call_id))
        return result

    async def on_tool_execute_error(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: Any, args: Any, error: Exception
    ) -> Any:
        self._failures[call.tool_call_id] = ToolOutput(
            call.tool_name, failure_text(error), is_error=True, call_id=call.tool_call_id
        )
        raise error

    async def wrap_run(self, ctx: RunContext[Any], *, handler: Any) -> AgentRunResult[Any]:
        try:
            result: AgentRunResult[Any] = await handler()
            self._run_messages = result.all_messages()
        finally:
            await self._save(ctx, self._run_messages)
            if self._ends_in_stream and self._returns:
                await asyncio.shield(self._chat(ctx).run(self._save_returns))
            if self._failures:
                await asyncio.shield(self._chat(ctx).run(self._save_failures))
        if isinstance(result.output, DeferredToolRequests):
            asked = [call.tool_call_id for call in result.output.approvals]
            await self._chat(ctx).run(lambda chat: mark_waiting(chat, asked))
        return result

    def _save_returns(self, chat: Conversation) -> None:
        if parts := [part for part in self._returns if _is_unanswered(chat, part.tool_call_id)]:
            chat.append(_to_store([ModelRequest(parts)]))

    def _save_failures(self, chat: Conversation) -> None:
        """Store the failures that no other capability has turned into an output."""
        unanswered = [failed for id, failed in self._failures.items() if _is_unanswered(chat, id)]
        chat.append([Message("tool", [output]) for output in unanswered])


def _fingerprint(messages: Sequence[ModelMessage], index: int) -> object:
    """Tells a message from the others of a run, although the run copies it, or merges earlier requests into it."""
    message = messages[index]
    if not isinstance(message, ModelRequest):
        follows_a_request = index > 0 and isinstance(messages[index - 1], ModelRequest)
        return message.timestamp, _fingerprint(messages, index - 1) if follows_a_request else None
    last = next((part for part in reversed(message.parts) if not _is_change(part)), message)
    return type(last), getattr(last, "timestamp", None) or message.timestamp, getattr(last, "tool_call_id", None)


def _is_change(part: ModelRequestPart) -> bool:
    return part.part_kind.endswith("-delta")


def _changes_in(message: ModelMessage) -> list[ModelRequestPart]:
    return list(takewhile(_is_change, reversed(message.parts)))[::-1] if isinstance(message, ModelRequest) else []


def _to_store(messages: Sequence[ModelMessage]) -> list[Message]:
    """A prompt gets the id that a user interface gave it, by which it is known if it is sent again."""
    stored: list[Message] = []
    ids: set[str] = set()
    for message, as_json in zip(messages, _dumped(messages), strict=True):
        notes = (message.metadata or {}).get("__pydantic_ai__")
        id = notes.get("ui_message_id") if isinstance(notes, dict) else None
        for converted in formats.read(FORMAT, as_json):
            if converted.role == "user" and isinstance(id, str) and id and id not in ids:
                converted = replace(converted, id=id)
                ids.add(id)
            stored.append(converted)
    return stored


def _dumped(messages: Sequence[ModelMessage]) -> Any:
    return ModelMessagesTypeAdapter.dump_python(list(messages), mode="json", fallback=not_stored)


def _loaded(request: dict[str, Any]) -> list[ModelMessage]:
    return ModelMessagesTypeAdapter.validate_python(request["messages"])


def _after_the_last_response(messages: Sequence[ModelMessage]) -> int:
    return max((count for count, message in enumerate(messages, 1) if message.kind == "response"), default=0)


def _from_the_last_response(chat: Conversation) -> list[ModelMessage]:
    """The end of the log, as it is stored."""
    count = 16
    while len(messages := chat.messages(last=count)) == count and all(
        stored.role != "assistant" for stored in messages
    ):
        count *= 4
    start = max((at for at, message in enumerate(messages) if message.role == "assistant"), default=0)
    return _loaded(formats.write(FORMAT, messages[start:]))


def _is_unanswered(chat: Conversation, call_id: str) -> bool:
    return (call := chat.tool_call(call_id)) is not None and call.output is None
