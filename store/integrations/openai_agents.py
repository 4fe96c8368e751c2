"""A session for the OpenAI Agents SDK, with the hooks and the input filter that go with it."""

import asyncio
import dataclasses
import hashlib
import json
import re
import warnings
from collections.abc import AsyncIterator
from contextlib import suppress
from copy import deepcopy
from inspect import isawaitable
from typing import Any, Final

from msgspec import UNSET
from msgspec.structs import replace

from store import (
    AsyncConversation,
    AsyncStore,
    Attempt,
    InvalidArgument,
    Message,
    Policy,
    Store,
    ToolOutput,
    Usage,
    formats,
)
from store.integrations.run import RECALL, RECALL_OWNER, Counter, FixedOwner, Run, as_async, checked_policy, needs_extra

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

__all__ = ["StoreSession", "recall", "recall_conversations"]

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
        owner: FixedOwner = UNSET,
        keep_outputs: int | None = None,
        counter: Counter | None = None,
        session_settings: SessionSettings | dict[str, Any] | None = None,
    ) -> None:
        self.session_id = session_id
        self.session_settings: SessionSettings | None = coerce_session_settings(session_settings or SessionSettings())
        self.hooks: RunHooks[Any] = _SessionHooks(self)
        """Saves a call before its tool runs, which the runner does not, so that a crash leaves it pending."""
        self._db, self._owner, self._create = as_async(db, owner), owner, True
        self._policy = checked_policy(policy, FORMAT, budget=budget, keep_outputs=keep_outputs, counter=counter)
        self._run = self._new_run()
        self._model: object = None
        """The model that the run's config puts in the place of its agents'."""
        self._expected_input: list[Any] = []
        """What the runner has loaded and saved. That is its model's input, unless something else rewrites that."""
        self._compared = 0
        """How much of that is known to be just as the runner spells it."""
        self._has_loaded = False
        self._is_starting = False
        """Whether the runner has loaded the history, and has saved nothing since."""
        self._saved_input: list[Any] = []
        self._unsaved: list[Any] = []
        """The items of the last response, until a tool starts and they are saved."""
        self._report: tuple[object, Message] | None = None
        """The identity of the last response's last item, and that response's usage and model, until they are saved."""
        self._saved_early: list[object] = []
        self._saving: asyncio.Future[Any] | None = None
        self._new_call_ids: set[str] = set()
        """The ids of the last response's calls, until the runner has saved it."""
        self._nested: _NestedRequests | None = None
        """While tools run."""
        self._drafts = _StreamDrafts()

    def _new_run(self) -> Run:
        return Run(self._db, self.session_id, FORMAT, policy=self._policy, owner=self._owner, create=self._create)

    def _new_handle(self) -> AsyncConversation:
        return self._db.conversation(self.session_id, owner=self._owner, create=self._create)

    def options(self, run_config: RunConfig | None = None) -> dict[str, Any]:
        """The runner's ``session``, ``hooks`` and ``run_config`` arguments, the last based on yours."""
        base = run_config or RunConfig()
        config = dataclasses.replace(base, call_model_input_filter=_InputFilter(base, self))
        return {"session": self, "hooks": self.hooks, "run_config": config}

    def stream_events(self, result: RunResultStreaming) -> AsyncIterator[StreamEvent]:
        """``result.stream_events()``, with each reply kept as a draft while it arrives."""
        return self._drafts.events(result, self)

    async def child(self, name: str, *, call_id: str | None = None) -> "StoreSession":
        """The session of a sub-agent, under the same policy. ``call_id`` is that of the call that it works for."""
        run = await self._run.awaited(self._run.child, name, call_id)
        session = StoreSession(
            run.id, self._db, policy=self._policy, owner=self._owner, session_settings=self.session_settings
        )
        session._run, session._create = run, False
        return session

    async def get_items(self, limit: int | None = None) -> list[TResponseInputItem]:
        """With a limit, the newest items exactly as stored. Without one, the window, or everything if no budget."""
        limit = resolve_session_limit(limit, self.session_settings)
        if limit == resolve_session_limit(None, self.session_settings):  # A run begins.
            self._run, self._nested, self._saved_early, self._compared = self._new_run(), None, [], 0
        if limit is not None:
            return await self._newest(limit)
        if self._policy.budget is None:
            items = _items_of(formats.write(FORMAT, await self._run.async_chat.messages()))
        else:
            items = _items_of(await self._run.awaited(self._run.history))
        self._expected_input, self._saved_input = deepcopy(items), []
        self._has_loaded = self._is_starting = True
        return items

    async def _newest(self, count: int) -> list[Any]:
        messages = await self._run.async_chat.messages(last=max(0, count))
        return _items_of(formats.write(FORMAT, messages))[-count:]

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
        self._unsaved, self._saved_early, self._nested = [], [], None
        # The runner saves a call without its output only when it pauses for approval.
        if waiting := self._new_call_ids & _open_calls(items):
            await await_session_mutation(self._pause(waiting))
        elif items and items[-1].get("role") == "assistant":  # The run is over, and the session may serve another.
            self._run = self._new_run()

    async def _save_input(self, items: list[Any]) -> None:
        """A streamed run saves its input just after the filter, which is too late for the log's window to hold it."""
        if self._is_starting:
            history, new = items[: len(self._expected_input)], items[len(self._expected_input) :]
            if _comparable(history) == _comparable(self._expected_input):
                await self.add_items(new)
                self._saved_input = deepcopy(new)

    async def _pause(self, waiting: set[str]) -> None:
        await self._run.awaited(self._run.waiting, sorted(waiting))
        await self._run.async_chat.state.put(*_PAUSED, [len(self._expected_input), _digest(self._expected_input)])
        self._run = self._new_run()

    async def _resume(self, items: list[Any]) -> None:
        """A resumed run loads no history. Its input is the log's if it begins as that of the run which paused."""
        count, paused = await self._run.async_chat.state.get(*_PAUSED, (0, None))
        if _digest(items[:count]) == paused:
            # If the calls were decided one by one, other sessions have stored some of their outputs since.
            since = items[count:]
            if len(since) > len(self._expected_input) and _comparable(since) == _comparable(
                await self._newest(len(since))
            ):
                self._expected_input = deepcopy(since)
            self._expected_input[:0] = deepcopy(items[:count])

    async def pop_item(self) -> TResponseInputItem | None:
        message = await await_session_mutation(self._new_handle().pop())
        del self._expected_input[-1:]
        self._compared = 0
        await self._run.awaited(self._run.begin, self._policy.model)  # The window may have held that message.
        return next(reversed(_items_of(formats.write(FORMAT, [message]))), None) if message else None

    async def clear_session(self) -> None:
        await await_session_mutation(self._new_handle().delete())
        self._run, self._expected_input, self._compared = self._new_run(), [], 0

    async def input_filter(self, data: CallModelData[Any]) -> ModelInputData:
        """A ``call_model_input_filter`` that holds every request of a run to the budget, instructions and tools too."""
        request, run = data.model_data, self._run
        tools = {tool["name"]: tool for tool in map(_definition, [*data.agent.tools, *data.agent.handoffs])}
        if self._nested:  # The request is that of an agent which a tool has started.
            self._nested.begin(self._model_of(data.agent))
            run, is_stored = run.beside(), False
            run.policy = dataclasses.replace(run.policy, summarizer=None, recall=False)
        else:
            if not self._has_loaded:
                self._has_loaded = True
                await self._resume(request.input)
            is_stored = self._is_expected(request.input)
        if lacks := [tool["name"] for tool in run.recall_tools if tool["name"] not in tools]:
            remedy = f"Add store.integrations.openai_agents.{lacks[0]} to its tools."
            warnings.warn(f"The policy has {lacks[0]}, and agent {data.agent.name!r} has not. {remedy}", stacklevel=2)
        window = await run.awindow(
            instructions=request.instructions,
            # A handoff's filter or a callback has chosen what the model may see, and the log must not undo that.
            changed=None if is_stored else await asyncio.to_thread(formats.read, FORMAT, request.input),
            tools=list(tools.values()),
            recall=RECALL["name"] in tools and not self._nested,
        )
        history = {"input": window.request["input"]} if run.leads_with_instructions else window.request
        return ModelInputData(_items_of(history), request.instructions)

    def _is_expected(self, items: list[Any]) -> bool:
        """What was compared at the last step is only checked for equality, which is far quicker."""
        expected, start = self._expected_input, self._compared
        is_extended = items[:start] == expected[:start] and _comparable(items[start:]) == _comparable(expected[start:])
        if not is_extended and _comparable(items) != _comparable(expected):
            return False
        start = start if is_extended else 0
        expected[start:], self._compared = deepcopy(items[start:]), len(items)
        return True

    def _model_of(self, agent: Any) -> str | None:
        model = self._model or agent.model
        name = model if isinstance(model, str) else getattr(model, "model", None)
        return name if isinstance(name, str) else self._policy.model

    async def _append(self, items: list[Any]) -> None:
        await self._run.awaited(self._run.add, self._to_store(items))

    def _to_store(self, items: list[Any]) -> list[Message]:
        """With what the items do not say themselves: a response's usage, and that a tool failed."""
        messages = [list(map(_with_failure_flag, formats.read(FORMAT, [item]))) for item in items]
        if self._report is not None:
            last_item, report = self._report
            if matches := [index for index, item in enumerate(items) if _identity(item) == last_item]:
                last = messages[matches[-1]]
                last[-1] = replace(last[-1], usage=report.usage, model=report.model, response_id=report.response_id)
                self._report = None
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
        session, run = self._session, self._session._run
        usage, model = _usage_of(response.usage), session._model_of(agent)
        report = Message("assistant", usage=usage, model=model, response_id=response.response_id)
        items = session._unsaved = list(response.to_input_items())
        session._new_call_ids = _open_calls(items)
        session._report = (_identity(items[-1]), report) if items and usage else None
        async with session._drafts.ending(context):
            # It is billed now, since no hook is told if a guardrail trips and the runner drops the reply.
            await run.awaited(run.answered, report, bills=True)

    async def on_tool_start(self, context: Any, agent: Any, tool: Any) -> None:
        session = self._session
        session._nested = session._nested or _NestedRequests(context.usage)
        await session._save_early()
        if isinstance(context, ToolContext):
            await session._run.awaited(session._run.claim, context.tool_call_id)

    async def on_tool_end(self, context: Any, agent: Any, tool: Any, result: Any) -> None:
        for request in self._session._nested.ended() if self._session._nested else ():
            await asyncio.shield(self._session._run.async_chat.bill(request))


class _NestedRequests:
    """Those of the agents from ``as_tool``. No hook sees them, but they add to the usage of their caller's run."""

    def __init__(self, usage: Any) -> None:
        self._usage, self._billed = usage, len(usage.request_usage_entries)
        self._begun: list[Attempt] = []

    def begin(self, model: str | None) -> None:
        self._begun.append(Attempt(model=model))

    def ended(self) -> list[Attempt]:
        entries = self._usage.request_usage_entries[self._billed :]
        self._billed += len(entries)
        attempts = (self._begun.pop(0) if self._begun else Attempt() for _ in entries)
        reports = (Message("assistant", usage=_usage_of(entry)) for entry in entries)
        return list(map(Attempt.end, attempts, reports))


def _usage_of(counts: Any) -> Usage | None:
    details = counts.input_tokens_details
    written = getattr(details, "cache_write_tokens", None) or 0
    usage = Usage(counts.input_tokens, counts.output_tokens, details.cached_tokens or 0, written)
    return None if usage == Usage() else usage


@dataclasses.dataclass
class _InputFilter:
    """The user's filter, and then the session's."""

    config: RunConfig
    session: StoreSession

    async def __call__(self, data: CallModelData[Any]) -> ModelInputData:
        self.session._model = self.config.model
        if not self.config.session_input_callback and not self.session._nested:
            await self.session._save_input(data.model_data.input)
        if first := self.config.call_model_input_filter:
            filtered = first(data)
            data = dataclasses.replace(data, model_data=await filtered if isawaitable(filtered) else filtered)
        return await self.session.input_filter(data)


async def _run_recall_tool(context: ToolContext[Any], arguments: str) -> Any:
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
    run = session._run
    output = run.as_sent(await run.awaited(run.recall, context.tool_name, parsed))["output"]
    return output if isinstance(output, str) else [part | {"type": part["type"][len("input_") :]} for part in output]


recall, recall_conversations = (
    FunctionTool(tool["name"], tool["description"], tool["parameters"], _run_recall_tool, strict_json_schema=False)
    for tool in (RECALL, RECALL_OWNER)
)
"""The recall tools, for an agent's ``tools``. The runner has no way for a session to add one."""


class _StreamDrafts:
    """Keeps streamed replies as drafts, which the hooks cannot do, since they never see a stream's events.

    The run goes on while its reader lags, so only the events of the reply that is still arriving make a draft.
    """

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._context: object = None
        self._replies_ended = 0

    async def events(self, result: RunResultStreaming, session: StoreSession) -> AsyncIterator[StreamEvent]:
        replies_read = 0
        stream: Any = result.stream_events()
        try:
            async for event in stream:
                if event.type == "raw_response_event" and event.data.type in _ENDS:
                    replies_read += 1
                elif event.type == "raw_response_event":
                    async with self._lock:
                        if replies_read == (self._replies_ended if self._context is result.context_wrapper else 0):
                            if event.data.type == "response.created":  # The runner may be trying again.
                                await session._run.awaited(session._run.discard_draft)
                            await session._run.astream(event.data)
                yield event
        except BaseException as error:
            result.cancel()  # Closing the stream would wait for the run to end.
            async with self._lock:
                await session._run.awaited(session._run.keep_draft, error)
            raise
        finally:
            self._context = None
            await session._run.awaited(session._run.finish)
            await stream.aclose()

    def ending(self, context: object) -> asyncio.Lock:
        """The runner has a whole reply. Its draft is ended under this lock."""
        self._replies_ended, self._context = self._replies_ended + 1 if context is self._context else 1, context
        return self._lock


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
    """Of a hosted tool, and of an agent that is handed off to, little more than the name is known."""
    if isinstance(tool, FunctionTool):
        name, description, schema = tool.name, tool.description, tool.params_json_schema
    elif isinstance(tool, Handoff):
        name, description, schema = tool.tool_name, tool.tool_description, tool.input_json_schema
    else:
        name, description, schema = tool.name, getattr(tool, "handoff_description", None) or "", {}
    return {"type": "function", "name": name, "description": description, "parameters": schema}
