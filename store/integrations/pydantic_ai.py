"""A capability for pydantic-ai."""

import copy
import dataclasses
from collections.abc import AsyncIterable, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any, Final

from msgspec.structs import replace

from store import Conversation, Message, StoreError, formats
from store.integrations.run import AgentBinding, Run, needs_extra, not_stored, position_of, recall_tools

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
    from pydantic_ai.exceptions import ToolRetryError
    from pydantic_ai.messages import (
        AgentStreamEvent,
        ModelMessage,
        ModelMessagesTypeAdapter,
        ModelRequest,
        ModelRequestPart,
        ModelResponse,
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


class StoreCapability(AgentBinding, AbstractCapability[Any]):
    """Loads a run's history, saves each message as the run goes, and sends the model the window.

    ``conversation`` and ``owner`` are text, or functions of the ``RunContext``. The conversation is by default the
    run's ``conversation_id``.
    """

    _format = FORMAT
    # The rest belongs to the copy that `for_run` makes.
    _run: Run
    _history: "_RunHistory"
    _failures: dict[str, Exception]
    _returns: list[ToolReturnPart]
    """What the last response's calls have returned."""
    _ends_in_stream = False
    """Whether ``run_stream`` has ended the run. It keeps the last step's outputs out of the run's history."""
    _run_messages: Sequence[ModelMessage] = ()
    _is_retry = False

    @classmethod
    def get_serialization_name(cls) -> None:
        """A store cannot be named in an agent's spec."""

    def get_toolset(self) -> FunctionToolset[Any] | None:
        definitions = [(tool["name"], tool["description"], tool["parameters"]) for tool in recall_tools(self._policy)]
        tools = [Tool.from_schema(_recall, *definition, takes_ctx=True) for definition in definitions]
        return FunctionToolset(tools) if tools else None

    def get_default_conversation_id(self, run_id: str) -> str | None:
        """By this id `for_run` knows a run that a tool has started, and that names no conversation of its own."""
        return f"sub-agent-{run_id}" if Run.running_call() else None

    async def for_run(self, ctx: RunContext[Any]) -> "StoreCapability":
        (name, owner), outer = self._named(ctx, lambda: ctx.conversation_id or ""), Run.running_call()
        if outer and name in (*outer.calls, self.get_default_conversation_id(ctx.run_id or "")):
            run = await outer.run.awaited(outer.run.child, f"agent:{ctx.run_id}", outer.id)
            run.policy, run.format = self._policy, FORMAT
        else:
            run = Run(self._db, name, FORMAT, policy=self._policy, owner=owner)
        capability = copy.copy(self)
        capability._run, capability._history, capability._failures, capability._returns = run, _RunHistory(run), {}, []
        return capability

    async def before_node_run(self, ctx: RunContext[Any], *, node: Any) -> Any:
        if isinstance(node, UserPromptNode):
            await self._run.awaited(self._history.load, ctx.messages, resumes=node.deferred_tool_results is not None)
            return node
        self._run_messages = ctx.messages
        if final := getattr(node, "final_result", None):
            self._ends_in_stream = True
            if final.tool_name and final.tool_call_id:
                self._returns.append(ToolReturnPart(final.tool_name, _RESULT_TAKEN, final.tool_call_id))
        else:
            self._returns = []
        await self._save(self._history.unsaved(ctx.messages))
        return node

    async def _save(self, messages: list[Message]) -> None:
        if messages:
            await self._run.awaited(self._run.add, messages)

    async def wrap_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, handler: Any
    ) -> ModelResponse:
        self._history.before_processing(request_context.messages)
        response: ModelResponse = await handler(request_context)
        return response

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        run, parameters = self._run, request_context.model_request_parameters
        new, is_changed = self._history.after_processing(ctx.messages, request_context.messages)
        await self._save(new)
        changed = formats.read(FORMAT, _dumped(request_context.messages)) if is_changed else None
        # The run has evaluated its dynamic system prompts afresh.
        first = formats.read(FORMAT, _dumped(request_context.messages[:1]))
        window = await run.awindow(
            instructions="\n\n".join(part.content for part in parameters.instruction_parts or ()),
            changed=changed,
            system=list(takewhile(lambda message: message.role == "system", first)) or None,
            tools=[
                {"name": tool.name, "description": tool.description, "parameters": tool.parameters_json_schema}
                for tool in (*parameters.function_tools, *parameters.output_tools)
            ],
        )
        self._is_retry = False
        messages = _loaded(window.request)[run.leads_with_instructions :]
        settings, provider = request_context.model_settings, run.policy.provider or run.policy.format
        if run.policy.cache and provider in _CACHE_BY_MARKS and "cache" not in (request_context.model.settings or {}):
            settings = {"cache": True, **(settings or {})}
        return dataclasses.replace(request_context, messages=messages, model_settings=settings)

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        if self._is_retry:
            await self._run.awaited(self._run.finish)
        self._is_retry = True
        self._run.retry(request_context.model.model_name)
        return request_context

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: ModelResponse
    ) -> ModelResponse:
        await self._run.awaited(self._run.answered, formats.read(FORMAT, _dumped([response])))
        return response

    async def on_model_request_error(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, error: Exception
    ) -> ModelResponse:
        await self._run.awaited(self._run.answered, error=error)
        raise error

    @property
    def has_wrap_run_event_stream(self) -> bool:
        """Otherwise every run would stream. One that streams anyway still passes its events through here."""
        return False

    async def wrap_run_event_stream(
        self, ctx: RunContext[Any], *, stream: AsyncIterable[AgentStreamEvent]
    ) -> AsyncIterable[AgentStreamEvent]:
        try:
            async for event in stream:
                if event.event_kind in ("part_start", "part_delta"):
                    await self._run.astream(event)
                yield event
        except Exception as error:  # The run's history gets the reply, even one that breaks off.
            await self._run.awaited(self._run.answered, error=error)
            raise
        finally:
            if close := getattr(stream, "aclose", None):
                await close()

    async def wrap_tool_execute(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: Any, args: Any, handler: Any
    ) -> Any:
        await self._run.awaited(self._run.claim, call.tool_call_id)
        try:
            with self._run.inside(call.tool_call_id):
                result = await handler(args)
        except ToolRetryError as retry:
            self._returns += [retry.tool_retry] if isinstance(retry.tool_retry, ToolReturnPart) else []
            raise
        value = result.return_value if isinstance(result, ToolReturn) else result
        self._returns.append(ToolReturnPart(call.tool_name, value, call.tool_call_id))
        return result

    async def on_tool_execute_error(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: Any, args: Any, error: Exception
    ) -> Any:
        self._failures[call.tool_call_id] = error
        raise error

    async def wrap_run(self, ctx: RunContext[Any], *, handler: Any) -> AgentRunResult[Any]:
        try:
            result: AgentRunResult[Any] = await handler()
        except BaseException:
            with suppress(StoreError):  # It would hide the error that ended the run.
                await self._run.awaited(self._end, self._run_messages, None)
            raise
        await self._run.awaited(self._end, result.all_messages(), result.output)
        return result

    def _end(self, messages: Sequence[ModelMessage], output: Any) -> None:
        """Save the rest, and settle the last calls, whose outcome is not in the run's history."""
        run, chat = self._run, self._run.chat
        try:
            run.add(self._history.unsaved(messages))
        finally:
            run.finish()
        deferred = output if isinstance(output, DeferredToolRequests) else DeferredToolRequests()
        run.waiting(call.tool_call_id for call in deferred.approvals)
        if self._ends_in_stream:
            if parts := [
                part for part in self._returns if (call := chat.tool_call(part.tool_call_id)) and not call.output
            ]:
                run.add(_to_store([ModelRequest(parts)]))
            reply = messages[_after_the_last_response(messages) - 1]
            skipped = {part.tool_call_id for part in reply.parts if isinstance(part, ToolCallPart)}
            for id in skipped - {call.tool_call_id for call in deferred.calls}:
                if (exchange := chat.tool_call(id)) and exchange.status == "pending":
                    chat.mark(exchange.ref, "void")
        for id, error in self._failures.items():
            run.failed(id, error)


async def _recall(ctx: RunContext[Any], **arguments: Any) -> Any:
    """The toolset can outlive a run, so only the call says whose conversation this is."""
    call = Run.running_call()
    assert call is not None
    output = await call.run.awaited(call.run.recall, ctx.tool_name or "", arguments)
    [part] = _loaded({"messages": [call.run.as_sent(output)]})[0].parts
    return getattr(part, "content", output)


class _RunHistory:
    """Keeps a run's messages and the log in step. They have no ids, so their stamps are fingerprints."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._saved_changes: dict[str, list[ModelRequestPart]] = {}
        """For each request that this run saved, the changes of settings at its end that are in the log."""
        self._unprocessed: tuple[list[ModelMessage], list[Any]] = [], []
        self._is_changed = False

    def _stamp(self, messages: Sequence[ModelMessage]) -> None:
        self._run.stamps.update(_fingerprint(messages, index) for index in range(len(messages)))

    def load(self, passed: list[ModelMessage], *, resumes: bool) -> None:
        """Put the stored history, if there is one, in the place of the one that the caller ``passed``."""
        if not (newest := _from_the_last_response(chat := self._run.chat)):
            return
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
            self._run.add(new, at=min(places, default=None), keep=bool(places))
        history = _loaded(self._run.history())
        if resumes:  # The run takes the calls to make from here, so they must not be shortened, renamed or answered.
            history[max(0, _after_the_last_response(history) - 1) :] = _from_the_last_response(chat)
        passed[:] = history
        self._stamp(history)

    def before_processing(self, messages: Sequence[ModelMessage]) -> None:
        self._unprocessed = list(messages), _said(messages[:-1])

    def after_processing(self, history: list[ModelMessage], sent: list[ModelMessage]) -> tuple[list[Message], bool]:
        """The new request as the history processors left it, and whether ``sent`` is not the log's history."""
        (*before, new), said = self._unprocessed
        kinds = [part.part_kind for part in new.parts]
        processed = (message for message in reversed(history) if [part.part_kind for part in message.parts] == kinds)
        is_saved = _fingerprint([*before, new], len(before)) in self._run.stamps
        unsaved = [] if is_saved else self.unsaved([*before, next(processed, new)], last_is_new=True)
        self._is_changed = self._is_changed or _said(history[:-1]) != said
        if self._is_changed:
            self._stamp(history)  # A processor may have made every message anew.
        return unsaved, self._is_changed or _said(sent) != _said(history)

    def unsaved(self, messages: Sequence[ModelMessage], *, last_is_new: bool = False) -> list[Message]:
        """They are stamped at once: a cancelled append still lands, and a refused one must not be tried again."""
        start = len(messages) - last_is_new
        while start and _fingerprint(messages, start - 1) not in self._run.stamps:
            start -= 1
        # A stream that fails at once leaves a response with nothing in it.
        new = [message for message in messages[start:] if message.parts or message.state != "interrupted"]
        changes = {_fingerprint(messages, index): _changes_in(messages[index]) for index in range(start, len(messages))}
        # The run adds changes of settings to a request after the hooks have seen it.
        if start and (fingerprint := _fingerprint(messages, start - 1)) in self._saved_changes:
            changes[fingerprint] = _changes_in(messages[start - 1])
            added = [part for part in changes[fingerprint] if part not in self._saved_changes[fingerprint]]
            new[:0] = [ModelRequest(added)] if added else []
        if new:
            self._run.stamps.update(changes)
            self._saved_changes |= changes
        return _to_store(new)


def _said(messages: Sequence[ModelMessage]) -> list[Any]:
    """A copy of each part's fields, since a processor may change a part in place."""
    return [vars(part).copy() for message in messages for part in message.parts]


def _fingerprint(messages: Sequence[ModelMessage], index: int) -> str:
    """Tells a message from the others of a run, although the run copies it, or merges earlier requests into it."""
    message = messages[index]
    if not isinstance(message, ModelRequest):
        follows_a_request = index > 0 and isinstance(messages[index - 1], ModelRequest)
        return f"{message.timestamp} {_fingerprint(messages, index - 1) if follows_a_request else ''}"
    last = next((part for part in reversed(message.parts) if not _is_change(part)), message)
    return f"{type(last)} {getattr(last, 'timestamp', None) or message.timestamp} {getattr(last, 'tool_call_id', '')}"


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
    count, start = 4, None
    while start is None:
        messages = chat.messages(last=(count := 4 * count))
        replies = [at for at, message in enumerate(messages) if message.role == "assistant"]
        start = max(replies, default=None if len(messages) == count else 0)
    return _loaded(formats.write(FORMAT, messages[start:]))
