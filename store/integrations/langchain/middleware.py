"""The middleware: it saves each step, puts the window in each request, and drafts each streamed reply."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from typing import Annotated, Any, NotRequired

from langchain.agents.middleware import (
    AgentMiddleware,
    AgentState,
    HumanInTheLoopMiddleware,
    ModelRequest,
    ModelResponse,
    ToolCallRequest,
)
from langchain.agents.middleware.types import PrivateStateAttr
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AnyMessage, ToolMessage
from langchain_core.runnables.config import merge_configs, var_child_runnable_config
from langchain_core.tools import StructuredTool
from langgraph.config import get_config
from langgraph.errors import GraphBubbleUp, GraphInterrupt
from langgraph.graph.message import add_messages
from langgraph.runtime import get_runtime

from store import Window, formats
from store.integrations.langchain.history import StateHistory, StateNote
from store.integrations.langgraph.invocation import (
    NOTE,
    Invocation,
    await_checkpoints,
    namespace_in,
    setting,
    tasks_in,
    thread_in,
    wait_for_checkpoints,
)
from store.integrations.langgraph.messages import FORMAT
from store.integrations.langgraph.saver import StoreSaver, take_turn, tool_definitions
from store.integrations.run import AgentBinding, P, Run, T, failure_text, recall_tools

_CACHE_MARK = {"type": "ephemeral"}


class _AgentStateWithNote(AgentState[Any]):
    store_prompts: NotRequired[Annotated[StateNote, PrivateStateAttr]]


class StoreMiddleware(AgentBinding, AgentMiddleware[Any, Any]):
    """Saves each step, and sends the model the window in place of the state's messages.

    ``conversation`` and ``owner`` are text, or functions of the ``Runtime``. The conversation is by default the
    ``thread_id`` of the invocation's config.
    """

    state_schema = _AgentStateWithNote
    _format = FORMAT

    @functools.cached_property
    def tools(self) -> list[StructuredTool]:  # type: ignore[override]
        return list(map(self._recall_tool, recall_tools(self._policy)))

    def _recall_tool(self, tool: dict[str, Any]) -> StructuredTool:
        def recall(**arguments: Any) -> Any:
            run = self._history().run
            return run.as_sent(run.recall(tool["name"], arguments))["data"]["content"]

        return StructuredTool(
            name=tool["name"], description=tool["description"], args_schema=tool["parameters"], func=recall
        )

    def approvals(self, interrupt_on: dict[str, Any], **options: Any) -> HumanInTheLoopMiddleware[Any, Any, Any]:
        """LangChain's ``HumanInTheLoopMiddleware``, which also makes the calls that it asks about ``waiting``."""
        return _Approvals(self, interrupt_on, **options)

    def _history(self) -> StateHistory:
        """That of the agent whose hook is running. It blocks."""
        take_turn(get_config())
        *outer, _ = _tasks()
        invocation, key = Invocation.of(get_config()), (self, *outer)
        if key not in invocation.histories:
            saver = setting(get_config(), "__pregel_checkpointer")
            run = self._run(invocation, outer)
            run.policy = self._policy
            new = StateHistory(run, is_apart=bool(saver) and not isinstance(saver, StoreSaver))
            invocation.histories.setdefault(key, new)
        history: StateHistory = invocation.histories[key]
        return history

    def _run(self, invocation: Invocation, outer_tasks: list[str]) -> Run:
        """An agent that a tool started inherits the thread, and gets a child of the call."""
        id, owner = self._named(get_runtime(), lambda: thread_in(get_config()))
        run = invocation.run(self._db, id, owner)
        calls = call.calls if (call := Run.running_call()) else {}
        tasks = [task for task in outer_tasks if task.startswith("tools:")]
        if self._conversation:  # Only the tools of this conversation's own agents make children of it.
            tasks = tasks[len(tasks) - [*calls].index(id) - 1 :] if id in calls else []
        for task in tasks:
            run = invocation.run(self._db, run.child(task, calls.get(run.id)).id, owner, create=False)
        return run

    async def _off_the_loop(self, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        await await_checkpoints(get_config(), StoreSaver)
        return await asyncio.shield(self._db.run(lambda _: work(*args, **kwargs)))

    def _save(self, state: Any, *, may_branch: bool = False) -> StateHistory:
        history = self._history()
        history.save(state["messages"], state.get(NOTE), may_branch=may_branch)
        return history

    def before_agent(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        history, before = self._history(), state.get(NOTE)
        history.first_step = _step()
        updates: Any = history.begin(state["messages"], before, Invocation.of(get_config()).missed)
        messages: Any = add_messages(state["messages"], updates) if updates else state["messages"]
        note = history.note(messages, before)
        return {NOTE: note, **({"messages": updates} if updates else {})}

    async def abefore_agent(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        return await self._off_the_loop(self.before_agent, state, runtime)

    def _before_request(self, request: ModelRequest[Any]) -> tuple[StateHistory, dict[str, Any]]:
        """The history, and the arguments for its window."""
        history = self._save(request.state, may_branch=True)
        history.outputs, history.was_left_early = [], False
        if history.is_screened is None and history.first_step is not None:
            history.is_screened = _step() > history.first_step + 1  # Another's hook has had a step of its own.
        before, sent, after = _split(request)
        changed = history.changed(request.state["messages"], sent, request.state.get(NOTE))  # type: ignore[arg-type]
        return history, {
            "instructions": request.system_prompt,
            "changed": changed,
            "tools": tool_definitions(request.tools),
            "added": [message.content for message in (*before, *after)],
        }

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        history, arguments = self._before_request(request)
        request = _with_window(request, history, (run := history.run).window(**arguments))
        with run.draft(), _streaming_into(run):
            response = handler(request)
        _answered(run, response)
        return response

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
    ) -> ModelResponse[Any]:
        history, arguments = await self._off_the_loop(self._before_request, request)
        request = _with_window(request, history, await (run := history.run).awindow(**arguments))
        async with run.adraft():
            with _streaming_into(run):
                response = await handler(request)
        await run.awaited(_answered, run, response)
        return response

    def _before_tool(self, request: ToolCallRequest) -> StateHistory:
        """A reply is saved as late as can be, so that whatever redacts or edits it has done so."""
        wait_for_checkpoints(get_config(), object)  # After a kill, the next run must know of the call.
        history = self._save(request.state)
        history.run.claim(request.tool_call["id"] or "")
        return history

    def _tool_raised(self, request: ToolCallRequest, error: Exception) -> None:
        history, name, call_id = self._history(), request.tool_call["name"], request.tool_call["id"] or ""
        if not isinstance(error, GraphBubbleUp):
            history.outputs.append(ToolMessage(failure_text(error), tool_call_id=call_id, name=name, status="error"))
            history.save_outputs_early()
        elif isinstance(error, GraphInterrupt):
            self._pause(request.state, [call_id])

    def _pause(self, state: Any, call_ids: list[str]) -> None:
        history = self._save(state)
        history.run.waiting(call_ids)
        history.save_outputs_early()

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]) -> Any:
        history = self._before_tool(request)
        try:
            with history.run.inside(request.tool_call["id"] or ""):
                result = handler(request)
        except Exception as error:
            self._tool_raised(request, error)
            raise
        if _must_save_now(history, request, result):
            history.save_outputs_early()
        return result

    async def awrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]) -> Any:
        await await_checkpoints(get_config(), object)
        history = await self._off_the_loop(self._before_tool, request)
        try:
            with history.run.inside(request.tool_call["id"] or ""):
                result = await handler(request)
        except Exception as error:
            await self._off_the_loop(self._tool_raised, request, error)
            raise
        if _must_save_now(history, request, result):
            await self._off_the_loop(history.save_outputs_early)
        return result

    def after_agent(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        note = self._save(state).note(state["messages"], state.get(NOTE), has_ended=True)
        return None if note == state.get(NOTE) else {NOTE: note}

    async def aafter_agent(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        return await self._off_the_loop(self.after_agent, state, runtime)


class _Approvals(HumanInTheLoopMiddleware[Any, Any, Any]):
    """It interrupts outside the store's middleware, which would never learn of that."""

    def __init__(self, store: StoreMiddleware, interrupt_on: dict[str, Any], **options: Any) -> None:
        super().__init__(interrupt_on, **options)
        self._store = store

    def after_model(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        try:
            return super().after_model(state, runtime)
        except GraphInterrupt as pause:
            asked = [(action["name"], action["args"]) for action in pause.args[0][0].value["action_requests"]]
            calls = next(message for message in reversed(state["messages"]) if message.type == "ai").tool_calls
            self._store._pause(state, [call["id"] for call in calls if (call["name"], call["args"]) in asked])
            raise

    async def aafter_model(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        return await self._store._off_the_loop(self.after_model, state, runtime)

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]) -> Any:
        try:
            return super().wrap_tool_call(request, handler)
        except GraphInterrupt:
            self._store._pause(request.state, [request.tool_call["id"] or ""])
            raise

    async def awrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]) -> Any:
        try:
            return await super().awrap_tool_call(request, handler)
        except GraphInterrupt:
            await self._store._off_the_loop(self._store._pause, request.state, [request.tool_call["id"] or ""])
            raise


def _answered(run: Run, response: ModelResponse[Any]) -> None:
    """The reply is billed now and saved later, since other middleware may yet change it, drop it or end the run."""
    replies = [message for message in response.result if message.type == "ai"]
    Invocation.of(get_config()).billed.update(message.id for message in replies)
    run.answered(formats.read(FORMAT, replies), bills=True)


def _must_save_now(history: StateHistory, request: ToolCallRequest, result: Any) -> bool:
    """Otherwise the output is saved from the state, once others have redacted it."""
    history.outputs += (output for output in _outputs_in(result) if output.tool_call_id == request.tool_call["id"])
    return history.was_left_early


def _outputs_in(result: Any) -> list[ToolMessage]:
    """A tool gives a message, a ``Command`` that holds some, or a list of those."""
    if isinstance(result, list):
        return [output for item in result for output in _outputs_in(item)]
    if isinstance(update := getattr(result, "update", None), dict):
        return _outputs_in(update.get("messages"))
    return [result] if isinstance(result, ToolMessage) else []


def _step() -> int:
    return int(get_config().get("metadata", {}).get("langgraph_step", 0))


def _tasks() -> list[str]:
    """The graph's tasks that the running code is inside, outermost first."""
    return tasks_in(namespace_in(get_config()))


def _with_window(request: ModelRequest[Any], history: StateHistory, window: Window) -> ModelRequest[Any]:
    before, _, after = _split(request)
    request = request.override(messages=[*before, *history.messages_of(window), *after])
    return _marked_for_cache(request) if history.run.policy.cache else request


def _split(request: ModelRequest[Any]) -> tuple[list[AnyMessage], list[AnyMessage], list[AnyMessage]]:
    """The request's history, with what other middleware has put before and after it for this request alone."""
    messages, state = request.messages, request.state["messages"]
    if len(messages) == len(state):
        return [], messages, []
    in_state = {message.id for message in state}
    start, count = len([*takewhile(lambda message: message.id not in in_state, messages)]), len(state)
    if [message.id for message in messages[start : start + count]] != [message.id for message in state]:
        return [], messages, []
    return messages[:start], messages[start : start + count], messages[start + count :]


def _marked_for_cache(request: ModelRequest[Any]) -> ModelRequest[Any]:
    """Anthropic's chat models turn this setting into a mark at the end. Any other model would refuse it."""
    if "anthropic" not in str(request.model._llm_type) or "cache_control" in request.model_settings:
        return request
    request = request.override(model_settings={**request.model_settings, "cache_control": dict(_CACHE_MARK)})
    if (system := request.system_message) and system.content and isinstance(system.content, str):
        blocks = [{"type": "text", "text": system.content, "cache_control": dict(_CACHE_MARK)}]
        return request.override(system_message=system.model_copy(update={"content": blocks}))
    return request


@contextmanager
def _streaming_into(run: Run) -> Iterator[None]:
    config, callback = get_config(), _DraftCallback(run)
    callbacks = merge_configs({"callbacks": config.get("callbacks")}, {"callbacks": [callback]})["callbacks"]
    token = var_child_runnable_config.set({**config, "callbacks": callbacks})
    try:
        yield
    finally:
        callback.run = None
        var_child_runnable_config.reset(token)


class _DraftCallback(BaseCallbackHandler):
    """Keeps a reply as a draft if the model streams it. In an awaited run, LangChain calls this off the loop."""

    raise_error = True  # Otherwise the run would go on after the Stop button.

    def __init__(self, run: Run) -> None:
        self.run: Run | None = run

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **others: Any) -> None:
        if hasattr(chunk, "message") and self.run:
            self.run.stream(chunk.message)
