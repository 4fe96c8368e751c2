"""A session for the OpenAI Agents SDK, with the hooks and the input filter that go with it."""

import asyncio
import copy
import dataclasses
import functools
import hashlib
import json
import operator
import re
import warnings
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from inspect import isawaitable
from itertools import takewhile
from typing import Any, Final, cast
from weakref import WeakKeyDictionary

from msgspec import UNSET, to_builtins
from msgspec.structs import replace

from store import AsyncStore, Attempt, InvalidArgument, Message, Policy, Store, ToolOutput, Usage, formats
from store.integrations.run import RECALL, RECALL_OWNER, Counter, FixedOwner, Run, checked_policy, needs_extra

with needs_extra("openai-agents"):
    import agents
    from agents.memory.session import await_session_mutation
    from agents.memory.session_settings import SessionSettings, coerce_session_settings, resolve_session_limit
    from agents.run_config import CallModelData, ModelInputData
    from agents.tool_context import ToolContext
    from pydantic_core import to_jsonable_python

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
_copied = functools.partial(to_builtins, enc_hook=repr)
"""Items as they are now, since a filter may change them in place. It is far quicker than ``deepcopy``."""


class StoreSession(agents.RunHooks[Any]):
    """A ``Session``, and the hooks that go with it. `run` and `options` give the runner both, and the input filter."""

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
        self._policy = checked_policy(policy, FORMAT, budget=budget, keep_outputs=keep_outputs, counter=counter)
        self._run = Run(db, session_id, FORMAT, policy=self._policy, owner=owner)
        self._model: object = None
        """The model that the run's config puts in the place of its agents'."""
        self._expected_input: list[Any] = []
        """What the runner has loaded and saved. That is its model's input, unless something else rewrites that."""
        self._has_loaded = self._is_watched = False
        self._is_starting = False
        """Whether the runner has loaded the history, and has saved nothing since."""
        self._reply: list[Any] = []
        """The items of the last response."""
        self._report: Message | None = None
        """That response's usage, model and id, until it is saved."""
        self._saved_early: list[object] = []
        """The identities of the items that were saved before the runner came to save them."""
        self._nested: _NestedRequests | None = None
        """While tools run."""
        self._draft_lock = asyncio.Lock()
        self._replies_ended: WeakKeyDictionary[object, int] = WeakKeyDictionary()
        """By the context of the run."""

    @property
    def hooks(self) -> agents.RunHooks[Any]:
        """They save a call before its tool runs, which the runner does not, and bill each request."""
        return self

    def options(self, run_config: agents.RunConfig | None = None) -> dict[str, Any]:
        """The runner's ``session``, ``hooks`` and ``run_config`` arguments, the last based on yours."""
        base = run_config or agents.RunConfig()
        config = copy.copy(base)  # To make one anew would read all its type hints.
        config.call_model_input_filter = functools.partial(self._both_filters, base)
        config.model_settings = agents.ModelSettings(preserve_raw_usage=True).resolve(base.model_settings)
        return {"session": self, "hooks": self, "run_config": config}

    async def run(
        self, agent: agents.Agent[Any], input: Any, *, run_config: agents.RunConfig | None = None, **arguments: Any
    ) -> agents.RunResult:
        """``Runner.run`` with the `options`. It also records a request that fails, of which no hook is told."""
        async with self._watched():
            return await agents.Runner.run(agent, input, **self.options(run_config) | arguments)

    async def stream_events(self, result: agents.RunResultStreaming) -> AsyncIterator[agents.StreamEvent]:
        """``result.stream_events()``, with each reply kept as a draft, which the hooks cannot do."""
        replies_read, stream = 0, cast(AsyncGenerator[Any, None], result.stream_events())
        async with aclosing(stream), self._watched(result):
            async for event in stream:
                if event.type == "raw_response_event" and event.data.type in _ENDS:
                    replies_read += 1
                elif event.type == "raw_response_event":
                    async with self._draft_lock:
                        # The run goes on while its reader lags. Only the reply that is still arriving makes a draft.
                        if replies_read == self._replies_ended.get(result.context_wrapper, 0):
                            if event.data.type == "response.created":  # The runner may be trying again.
                                await self._run.awaited(self._run.discard_draft)
                            await self._run.astream(event.data)
                yield event

    @asynccontextmanager
    async def _watched(self, streamed: agents.RunResultStreaming | None = None) -> AsyncIterator[None]:
        """Around a run, since no hook is told how that ends."""
        self._is_watched = True
        try:
            yield
        except BaseException as error:
            if streamed:
                streamed.cancel()  # Closing its stream would wait for the run to end.
            async with self._draft_lock:
                await self._run.awaited(self._run.keep_draft, error)
            raise
        finally:
            self._is_watched = False
            self._replies_ended.clear()
            await self._run.awaited(self._run.finish)

    async def child(self, name: str, *, call_id: str | None = None) -> "StoreSession":
        """The session of a sub-agent, under the same policy. ``call_id`` is that of the call that it works for."""
        run = await self._run.awaited(self._run.child, name, call_id)
        session = StoreSession(run.id, run.db, policy=run.policy, session_settings=self.session_settings)
        session._run = run
        return session

    # The session

    async def get_items(self, limit: int | None = None) -> list[agents.TResponseInputItem]:
        """With a limit, the newest items exactly as stored. Without one, the window, or everything if no budget."""
        limit = resolve_session_limit(limit, self.session_settings)
        if limit == resolve_session_limit(None, self.session_settings):  # A run begins.
            self._run, self._nested, self._saved_early, self._report = self._run.anew(), None, [], None
        if limit is not None:
            return await self._newest(limit)
        if self._policy.budget is None:
            items = _items_of(formats.write(FORMAT, await self._run.async_chat.messages()))
        else:
            items = _items_of(await self._run.awaited(self._run.history))
        self._expected_input, self._has_loaded, self._is_starting = _copied(items), True, True
        return items

    async def _newest(self, count: int) -> list[Any]:
        messages = await self._run.async_chat.messages(last=max(0, count))
        return _items_of(formats.write(FORMAT, messages))[-count:]

    async def add_items(self, items: list[agents.TResponseInputItem]) -> None:
        await await_session_mutation(self._run.awaited(self._add, list(items)))

    def _add(self, items: list[Any]) -> None:
        with self._run.lock:
            early, new = list(self._saved_early), []
            for item in items:
                if (key := _identity(item)) in early:
                    early.remove(key)
                else:
                    new.append(item)
            self._save(new)
            self._saved_early, self._nested = [], None
        # The runner saves a call without its output only when it pauses for approval.
        if waiting := _open_calls(self._reply) & _open_calls(items):
            self._run.waiting(sorted(waiting))
            self._run.chat.state.put(*_PAUSED, [len(self._expected_input), _digest(self._expected_input)])
        if waiting or (items and items[-1].get("role") == "assistant"):  # The session may now serve another run.
            self._run.finish()
            self._run = self._run.anew()

    def _save(self, items: list[Any]) -> None:
        """With what the items do not say themselves: a response's usage, and that a tool failed."""
        messages = [_with_failure_flag(message) for item in items for message in formats.read(FORMAT, [item])]
        replies = [index for index, message in enumerate(messages) if message.role == "assistant"]
        if replies and (report := self._report):
            last = messages[replies[-1]]
            messages[replies[-1]] = replace(
                last, usage=report.usage, model=report.model, response_id=report.response_id
            )
        self._run.add(messages)
        self._report, self._is_starting = None if replies else self._report, False
        self._expected_input += _copied(items)

    def _save_early(self, items: list[Any]) -> None:
        self._save(items)
        self._saved_early = list(map(_identity, items))

    async def pop_item(self) -> agents.TResponseInputItem | None:
        message = await await_session_mutation(self._run.anew().async_chat.pop())
        del self._expected_input[-1:]
        await self._run.awaited(self._run.begin, self._policy.model)  # The window may have held that message.
        return next(reversed(_items_of(formats.write(FORMAT, [message]))), None) if message else None

    async def clear_session(self) -> None:
        await await_session_mutation(self._run.anew().async_chat.delete())
        self._run, self._expected_input = self._run.anew(), []

    # The input filter

    async def _both_filters(self, config: agents.RunConfig, data: CallModelData[Any]) -> ModelInputData:
        """The user's, and then the session's."""
        self._model, items, count = config.model, data.model_data.input, len(self._expected_input)
        # A streamed run saves its input just after the filter, which is too late for the log's window to hold it.
        if self._is_starting and not config.session_input_callback and self._is_expected(items[:count]):
            await await_session_mutation(self._run.awaited(self._save_early, items[count:]))
        if first := config.call_model_input_filter:
            filtered = first(data)
            data = dataclasses.replace(data, model_data=await filtered if isawaitable(filtered) else filtered)
        return await self.input_filter(data)

    async def input_filter(self, data: CallModelData[Any]) -> ModelInputData:
        """A ``call_model_input_filter`` that holds every request of a run to the budget, instructions and tools too."""
        request, run = data.model_data, self._run
        tools = {tool["name"]: tool for tool in map(_definition, [*data.agent.tools, *data.agent.handoffs])}
        if nested := self._nested:  # The request is that of an agent which a tool has started.
            nested.begun.append(Attempt(model=self._model_of(data.agent)))
            run = run.beside()
            run.policy = dataclasses.replace(run.policy, summarizer=None, recall=False)
        elif not self._has_loaded:
            await self._resume(request.input)
        if lacks := [name for name in run.policy.recall_tools if name not in tools]:
            remedy = f"Add store.integrations.openai_agents.{lacks[0]} to its tools."
            warnings.warn(f"The policy has {lacks[0]}, and agent {data.agent.name!r} has not. {remedy}", stacklevel=2)
        is_stored = not nested and self._is_expected(request.input)
        window = await run.awindow(
            instructions=request.instructions,
            # A handoff's filter or a callback has chosen what the model may see, and the log must not undo that.
            changed=None if is_stored else await asyncio.to_thread(formats.read, FORMAT, request.input),
            tools=list(tools.values()),
            recall=RECALL["name"] in tools and not nested,
        )
        history = {"input": window.request["input"]} if run.leads_with_instructions else window.request
        return ModelInputData(_items_of(history), request.instructions)

    async def _resume(self, items: list[Any]) -> None:
        """A resumed run loads no history. Its input is the log's if it begins as that of the run which paused."""
        count, paused = await self._run.async_chat.state.get(*_PAUSED, (0, None))
        self._has_loaded, since = True, items[count:]
        if _digest(items[:count]) == paused:
            # If the calls were decided one by one, other sessions have stored some of their outputs since.
            stored = await self._newest(len(since)) if len(since) > len(self._expected_input) else self._expected_input
            self._expected_input = _copied(items[:count]) + stored

    def _is_expected(self, items: list[Any]) -> bool:
        """The runner's own spelling is then kept, since to find items equal is far quicker than to compare them."""
        same = sum(takewhile(bool, map(operator.eq, items, self._expected_input)))
        if is_expected := _comparable(items[same:]) == _comparable(self._expected_input[same:]):
            self._expected_input[same:] = _copied(items[same:])
        return is_expected

    def _model_of(self, agent: Any) -> str | None:
        model = self._model or agent.model
        name = model if isinstance(model, str) else getattr(model, "model", None)
        return name if isinstance(name, str) else self._policy.model

    # The hooks

    async def on_llm_end(self, context: Any, agent: Any, response: agents.ModelResponse) -> None:
        usage, model = _usage_of(response.raw_usage or response.usage), self._model_of(agent)
        self._report = Message("assistant", usage=usage, model=model, response_id=response.response_id)
        self._reply = response.to_input_items()
        self._replies_ended[context] = self._replies_ended.get(context, 0) + 1
        async with self._draft_lock:
            # No hook is told if a guardrail trips and the runner drops the reply.
            await self._run.awaited(self._run.answered, self._report, bills=not self._is_watched)

    async def on_tool_start(self, context: Any, agent: Any, tool: Any) -> None:
        self._nested = self._nested or _NestedRequests(context.usage)
        call_id = context.tool_call_id if isinstance(context, ToolContext) else ""
        await await_session_mutation(self._run.awaited(self._start_tool, call_id))
        self._run.enter(call_id)

    def _start_tool(self, call_id: str) -> None:
        with self._run.lock:  # Tools that run in parallel all wait for the one write.
            if self._report:
                self._save_early(self._reply)
            self._run.claim(call_id)

    async def on_tool_end(self, context: Any, agent: Any, tool: Any, result: Any) -> None:
        for request in self._nested.ended() if self._nested else ():
            await self._run.awaited(self._run.chat.bill, request)


class _NestedRequests:
    """Those of the agents from ``as_tool``. No hook sees them, but they add to the usage of their caller's run."""

    def __init__(self, usage: agents.Usage) -> None:
        self._usage, self._billed = usage, len(usage.request_usage_entries)
        self.begun: list[Attempt] = []

    def ended(self) -> list[Attempt]:
        entries = self._usage.request_usage_entries[self._billed :]
        self._billed += len(entries)
        reports = (Message("assistant", usage=_usage_of(entry)) for entry in entries)
        return [(self.begun.pop(0) if self.begun else Attempt()).end(report) for report in reports]


def _usage_of(counts: Any) -> Usage | None:
    """From the SDK's counts or the provider's own, which may be spelled for Responses or for Chat Completions."""
    spelled = {
        re.sub("^input_", "prompt_", re.sub("^output_", "completion_", key)): value
        for key, value in to_jsonable_python(counts).items()
    }
    response = {"choices": [{"message": {"role": "assistant", "content": ""}}], "usage": spelled}
    [reply] = formats.read("openai-chat", response)
    return None if reply.usage == Usage() else reply.usage


async def _run_recall_tool(context: ToolContext[Any], arguments: str) -> Any:
    """An agent serves many sessions, and only the run's filter tells which this is."""
    input_filter = context.run_config and context.run_config.call_model_input_filter
    session = getattr(getattr(input_filter, "func", input_filter), "__self__", None)
    if not isinstance(session, StoreSession):
        raise InvalidArgument("The recall tool needs a StoreSession. Run the agent with session.run.")
    run = session._run
    output = run.as_sent(await run.awaited(run.recall, context.tool_name, arguments))["output"]
    return output if isinstance(output, str) else [part | {"type": part["type"][len("input_") :]} for part in output]


recall, recall_conversations = (
    agents.FunctionTool(
        tool["name"], tool["description"], tool["parameters"], _run_recall_tool, strict_json_schema=False
    )
    for tool in (RECALL, RECALL_OWNER)
)
"""The recall tools, for an agent's ``tools``. The runner has no way for a session to add one."""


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
    if isinstance(tool, agents.FunctionTool):
        name, description, schema = tool.name, tool.description, tool.params_json_schema
    elif isinstance(tool, agents.Handoff):
        name, description, schema = tool.tool_name, tool.tool_description, tool.input_json_schema
    else:
        name, description, schema = tool.name, getattr(tool, "handoff_description", None) or "", {}
    return {"type": "function", "name": name, "description": description, "parameters": schema}
