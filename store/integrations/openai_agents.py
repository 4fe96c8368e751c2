"""A session for the OpenAI Agents SDK, with the hooks and the input filter that go with it."""

import asyncio
import dataclasses
import hashlib
import json
import re
import warnings
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from copy import deepcopy
from inspect import isawaitable
from typing import Any, Final

from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from store import (
    AsyncConversation,
    AsyncReply,
    AsyncStore,
    Everyone,
    InvalidArgument,
    Message,
    Policy,
    Store,
    ToolOutput,
    Usage,
    Window,
    fit,
    formats,
)
from store.integrations.run import (
    RECALL,
    Binding,
    Counter,
    answer_recall,
    child_for,
    mark_started,
    mark_waiting,
    needs_extra,
)

with needs_extra("openai-agents"):
    from agents import (
        FunctionTool,
        Handoff,
        ModelResponse,
        RunConfig,
        RunHooks,
        RunResultStreaming,
        StreamEvent,
        TResponseInputItem,
    )
    from agents.memory.session import await_session_mutation
    from agents.memory.session_settings import SessionSettings, coerce_session_settings, resolve_session_limit
    from agents.run_config import CallModelData, ModelInputData
    from agents.tool_context import ToolContext

__all__ = ["StoreSession", "recall"]

FORMAT: Final = "openai-responses"
_CONTENT_KEYS = ("role", "content", "summary", "call_id", "name", "arguments", "input", "action", "output")
_FAILURE = re.compile(
    r"An error occurred while running the tool\.|Tool '.*' timed out after \S+ seconds\.$"
    r"|Tool execution was not approved\.$"
)
"""How the runner words a tool's exception, timeout or rejection. Nothing else on the output tells it from a result."""
_ENDS = ("response.completed", "response.incomplete")
_PAUSED = "openai-agents", "paused"
"""Where a run that waits for approval leaves the digest of its input, for the session that resumes it."""


class StoreSession:
    """A ``Session``. ``Runner.run(agent, input, **session.options())`` also adds its input filter and its hooks."""

    def __init__(
        self,
        session_id: str,
        db: Store | AsyncStore,
        *,
        policy: Policy | None = None,
        budget: int | None = None,
        owner: str | Everyone | UnsetType = UNSET,
        keep_outputs: int | None = None,
        counter: Counter | None = None,
        session_settings: SessionSettings | dict[str, Any] | None = None,
    ) -> None:
        self.session_id = session_id
        self.session_settings: SessionSettings | None = coerce_session_settings(session_settings or SessionSettings())
        self.hooks: RunHooks[Any] = _SessionHooks(self)
        """Saves a call before its tool runs, which the runner does not, so that a crash leaves it pending."""
        self._binding = Binding(db, FORMAT, owner, policy, budget=budget, keep_outputs=keep_outputs, counter=counter)
        self._chat = self._binding.handle(session_id)
        self._expected_input: list[Any] = []
        """What the runner has loaded and saved. That is its model's input, unless something else rewrites that."""
        self._has_loaded = False
        self._is_starting = False
        """Whether the runner has loaded the history, and has saved nothing since."""
        self._saved_input: list[Any] = []
        self._unsaved: list[Any] = []
        """The items of the last response, until a tool starts and they are saved."""
        self._usage: tuple[object, Usage, str | None] | None = None
        """The identity of the last response's last item, and that response's usage and model, until they are saved."""
        self._saved_early: list[object] = []
        self._saving: asyncio.Future[Any] | None = None
        self._window: Window | None = None
        """The window to record with the next reply."""
        self._new_call_ids: set[str] = set()
        """The ids of the last response's calls, until the runner has saved it."""
        self._drafts = _StreamDrafts()

    def options(self, run_config: RunConfig | None = None) -> dict[str, Any]:
        """The runner's ``session``, ``hooks`` and ``run_config`` arguments, the last based on yours."""
        base = run_config or RunConfig()
        config = dataclasses.replace(base, call_model_input_filter=_InputFilter(base, self))
        return {"session": self, "hooks": self.hooks, "run_config": config}

    def stream_events(self, result: RunResultStreaming) -> AsyncIterator[StreamEvent]:
        """``result.stream_events()``, with each reply kept as a draft while it arrives."""
        return self._drafts.events(result, self._chat, lambda: self._window)

    async def child(self, name: str, *, call_id: str | None = None) -> "StoreSession":
        """The session of a sub-agent, under the same policy. ``call_id`` is that of the call that it works for."""
        child = await self._chat.run(lambda chat: child_for(chat, name, call_id))
        session = StoreSession(child.id, self._binding.db, session_settings=self.session_settings)
        session._binding, session._chat = self._binding, self._binding.db.conversation(child.id, create=False)
        return session

    async def get_items(self, limit: int | None = None) -> list[TResponseInputItem]:
        """With a limit, the newest items exactly as stored. Without one, the window, or everything if no budget."""
        limit = resolve_session_limit(limit, self.session_settings)
        if limit is not None:
            return _items_of(formats.write(FORMAT, await self._chat.messages(last=limit)))[-limit:] if limit > 0 else []
        if self._binding.policy.budget is None:
            items = _items_of(formats.write(FORMAT, await self._chat.messages()))
        else:
            items = _items_of(await self._chat.run(self._binding.history))
        self._expected_input, self._saved_input = deepcopy(items), []
        self._has_loaded = self._is_starting = True
        return items

    async def add_items(self, items: list[TResponseInputItem]) -> None:
        saved, self._saved_input, self._is_starting = self._saved_input, [], False
        if _comparable(items[: len(saved)]) == _comparable(saved):
            items = items[len(saved) :]
        early, new = list(self._saved_early), []
        for item in items:
            if (key := _identity(item)) in early:
                early.remove(key)
            else:
                new.append(item)
        if new:
            await await_session_mutation(self._append(new))
        self._expected_input += deepcopy(list(items))
        self._unsaved, self._saved_early = [], []
        # The runner saves a call without its output only when it pauses for approval.
        if waiting := self._new_call_ids & _open_calls(items):
            await await_session_mutation(self._pause(waiting))

    async def _save_input(self, items: list[Any]) -> None:
        """A streamed run saves its input just after the filter, which is too late for the log's window to hold it."""
        if self._is_starting:
            history, new = items[: len(self._expected_input)], items[len(self._expected_input) :]
            if _comparable(history) == _comparable(self._expected_input):
                await self.add_items(new)
                self._saved_input = deepcopy(new)

    async def _pause(self, waiting: set[str]) -> None:
        await self._chat.run(lambda chat: mark_waiting(chat, sorted(waiting)))
        await self._chat.state.put(*_PAUSED, [len(self._expected_input), _digest(self._expected_input)])

    async def _resume(self, items: list[Any]) -> None:
        """A resumed run loads no history. Its input is the log's if it begins as that of the run which paused."""
        count, paused = await self._chat.state.get(*_PAUSED, (0, None))
        if _digest(items[:count]) == paused:
            # If the calls were decided one by one, other sessions have stored some of their outputs since.
            since = items[count:]
            if len(since) > len(self._expected_input) and _comparable(since) == _comparable(
                await self.get_items(len(since))
            ):
                self._expected_input = deepcopy(since)
            self._expected_input[:0] = deepcopy(items[:count])

    async def pop_item(self) -> TResponseInputItem | None:
        message = await await_session_mutation(self._chat.pop())
        del self._expected_input[-1:]
        self._window = None
        return next(reversed(_items_of(formats.write(FORMAT, [message]))), None) if message else None

    async def clear_session(self) -> None:
        await await_session_mutation(self._chat.delete())
        self._expected_input = []

    async def input_filter(self, data: CallModelData[Any]) -> ModelInputData:
        """A ``call_model_input_filter`` that holds every request of a run to the budget, instructions and tools too."""
        request, binding = data.model_data, self._binding
        tools = list(map(_definition, [*data.agent.tools, *data.agent.handoffs]))
        has_recall = any(tool["name"] == RECALL["name"] for tool in tools)
        # While a tool runs, a request is that of an agent which the tool has started.
        is_nested = bool(self._saved_early)
        if not (self._has_loaded or is_nested):
            self._has_loaded = True
            await self._resume(request.input)
        if is_nested or _comparable(request.input) != _comparable(self._expected_input):
            # A handoff's filter or a callback has chosen what the model may see, and the log must not undo that.
            policy = dataclasses.replace(binding.policy_for(None, [request.instructions, *tools]), recall=False)
            window = await asyncio.to_thread(fit, formats.read(FORMAT, request.input), policy)
            self._window = None
            return ModelInputData(_items_of(window.request), request.instructions)
        policy = await self._chat.run(lambda chat: binding.policy_with(chat, request.instructions, tools), writes=False)
        if policy.recall and not has_recall:
            remedy = "Add store.integrations.openai_agents.recall to its tools."
            warnings.warn(f"The policy has recall, and agent {data.agent.name!r} has not. {remedy}", stacklevel=2)
        if policy.recall != has_recall:
            policy = dataclasses.replace(policy, recall=has_recall)
        window = self._window = await self._chat.prepare(policy)
        history = {"input": window.request["input"]} if policy.system else window.request
        return ModelInputData(_items_of(history), request.instructions)

    async def _append(self, items: list[Any]) -> None:
        messages, window = self._to_store(items), None
        if any(message.role == "assistant" for message in messages):
            window, self._window = self._window, None
        await self._chat.append(messages, window=window)

    def _to_store(self, items: list[Any]) -> list[Message]:
        """With what the items do not say themselves: a response's usage, and that a tool failed."""
        messages = [list(map(_with_failure_flag, formats.read(FORMAT, [item]))) for item in items]
        if self._usage is not None:
            last_item, usage, model = self._usage
            if matches := [index for index, item in enumerate(items) if _identity(item) == last_item]:
                messages[matches[-1]][-1] = replace(messages[matches[-1]][-1], usage=usage, model=model)
                self._usage = None
        return [message for group in messages for message in group]

    async def _save_early(self) -> None:
        if self._unsaved:
            items, self._unsaved = self._unsaved, []
            self._saved_early = list(map(_identity, items))
            self._saving = asyncio.ensure_future(self._append(items))
        if saving := self._saving:  # Tools that run in parallel all wait for the one write.
            try:
                await await_session_mutation(saving)
            except Exception:
                self._saved_early = []
                raise
            finally:
                self._saving = None


class _SessionHooks(RunHooks[Any]):
    def __init__(self, session: StoreSession) -> None:
        self._session = session

    async def on_llm_end(self, context: Any, agent: Any, response: ModelResponse) -> None:
        await self._session._drafts.end_reply(context)
        items = self._session._unsaved = list(response.to_input_items())
        self._session._new_call_ids = _open_calls(items)
        counts, details = response.usage, response.usage.input_tokens_details
        model = agent.model if isinstance(agent.model, str) else getattr(agent.model, "model", None)
        written = getattr(details, "cache_write_tokens", None) or 0
        usage = Usage(counts.input_tokens, counts.output_tokens, details.cached_tokens or 0, written)
        name = model if isinstance(model, str) else self._session._binding.policy.model
        report = (_identity(items[-1]), usage, name) if items else None
        self._session._usage = report if usage != Usage() else None

    async def on_tool_start(self, context: Any, agent: Any, tool: Any) -> None:
        session = self._session
        await session._save_early()
        if not session._saved_early and isinstance(context, ToolContext):
            await session._chat.run(lambda chat: mark_started(chat, context.tool_call_id))


@dataclasses.dataclass
class _InputFilter:
    """The user's filter, and then the session's."""

    config: RunConfig
    session: StoreSession

    async def __call__(self, data: CallModelData[Any]) -> ModelInputData:
        if not self.config.session_input_callback:
            await self.session._save_input(data.model_data.input)
        if first := self.config.call_model_input_filter:
            filtered = first(data)
            data = dataclasses.replace(data, model_data=await filtered if isawaitable(filtered) else filtered)
        return await self.session.input_filter(data)


async def _run_recall_tool(context: ToolContext[Any], arguments: str) -> str:
    """An agent serves many sessions, and only the run's filter tells which this is."""
    input_filter = context.run_config and context.run_config.call_model_input_filter
    session = (
        input_filter.session if isinstance(input_filter, _InputFilter) else getattr(input_filter, "__self__", None)
    )
    if not isinstance(session, StoreSession):
        raise InvalidArgument("The recall tool needs a StoreSession. Run the agent with **session.options().")
    parsed = None
    with suppress(ValueError):
        parsed = json.loads(arguments)
    return await session._chat.run(
        lambda chat: answer_recall(chat, parsed if isinstance(parsed, dict) else {}), writes=False
    )


recall = FunctionTool(
    RECALL["name"], RECALL["description"], RECALL["parameters"], _run_recall_tool, strict_json_schema=False
)
"""The recall tool, for an agent's ``tools``. The runner has no way for a session to add one."""


class _StreamDrafts:
    """Keeps streamed replies as drafts, which the hooks cannot do, since they never see a stream's events.

    The run goes on while its reader lags, so only the events of the reply that is still arriving make a draft.
    """

    def __init__(self) -> None:
        self._reply: AsyncReply | None = None
        self._lock = asyncio.Lock()
        self._run: object = None
        self._replies_ended = 0

    async def events(
        self, result: RunResultStreaming, chat: AsyncConversation, window: Callable[[], Window | None]
    ) -> AsyncIterator[StreamEvent]:
        replies_read = 0
        stream: Any = result.stream_events()
        try:
            async for event in stream:
                if event.type == "raw_response_event" and event.data.type in _ENDS:
                    replies_read += 1
                elif event.type == "raw_response_event":
                    async with self._lock:
                        if replies_read == (self._replies_ended if self._run is result.context_wrapper else 0):
                            await self._add(event.data, chat, window())
                yield event
        except BaseException:
            result.cancel()  # Closing the stream would wait for the run to end.
            raise
        finally:
            async with self._lock:
                reply, self._reply, self._run = self._reply, None, None
                if reply:  # It broke off, and the runner keeps nothing of it.
                    await reply.__aexit__(GeneratorExit)
            await stream.aclose()

    async def _add(self, event: Any, chat: AsyncConversation, window: Window | None) -> None:
        if event.type == "response.created":  # The runner may be trying again after a failure.
            await self._discard()
        self._reply = self._reply or await chat.replying(FORMAT, window=window).__aenter__()
        await self._reply.add(event)

    async def _discard(self) -> None:
        reply, self._reply = self._reply, None
        if reply:
            reply.discard()
            await reply.__aexit__(None)

    async def end_reply(self, run: object) -> None:
        """The runner has the whole reply, and will save it. Raises `Conflict` if it was interrupted."""
        async with self._lock:
            self._replies_ended, self._run = self._replies_ended + 1 if run is self._run else 1, run
            await self._discard()


def _with_failure_flag(message: Message) -> Message:
    match message.content:
        case [ToolOutput(output=str(text)) as output] if _FAILURE.match(text):
            failed = replace(output, is_error=True, extra={**(output.extra or {}), "$failed": True})
            return replace(message, content=[failed])
    return message


def _items_of(request: dict[str, Any]) -> list[Any]:
    """A conversation that was not written by a session can have instructions, or bare text as its input."""
    items = request["input"]
    items = [{"role": "user", "content": items}] if isinstance(items, str) else items
    return [{"role": "system", "content": request["instructions"]}, *items] if "instructions" in request else items


def _identity(item: Any) -> object:
    """What stays the same when the runner tidies an item."""
    if not isinstance(item, dict):
        return None
    kind = item.get("type", "message")
    if kind == "message" and item.get("role") != "assistant":
        return kind, item.get("content")
    return kind, item.get("call_id")


def _open_calls(items: list[Any]) -> set[str]:
    answered = {item.get("call_id") for item in items if str(item.get("type")).endswith("_output")}
    return {item["call_id"] for item in items if item.get("call_id") and item["call_id"] not in answered}


def _digest(items: list[Any]) -> str:
    return hashlib.sha256(json.dumps(_comparable(items), sort_keys=True, default=str).encode()).hexdigest()


def _comparable(items: list[Any]) -> list[object]:
    """All that the items say, less the calls that a crash left open and their reasoning, which the runner drops."""
    unanswered = _open_calls(items)
    kept: list[object] = []
    is_open = False
    for item in reversed(items):
        kind = item.get("type", "message")
        if kind != "reasoning":
            is_open = item.get("call_id") in unanswered
        if not is_open:
            kept.append([kind, kind == "reasoning" and item.get("id"), *map(item.get, _CONTENT_KEYS)])
    return kept


def _definition(tool: Any) -> Any:
    if isinstance(tool, FunctionTool):
        return {
            "type": "function",
            "name": tool.name,
            "description": tool.description,
            "parameters": tool.params_json_schema,
        }
    if isinstance(tool, Handoff):
        return {"name": tool.tool_name, "description": tool.tool_description, "parameters": tool.input_json_schema}
    return {"name": getattr(tool, "name", ""), "description": getattr(tool, "handoff_description", None)}
