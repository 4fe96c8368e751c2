"""The middleware: it saves each step, puts the window in each request, and drafts each streamed reply."""

import asyncio
import threading
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import dropwhile, takewhile
from typing import Annotated, Any, NotRequired, TypeVar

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
from langchain_core.messages import AnyMessage, RemoveMessage, ToolMessage, messages_from_dict
from langchain_core.runnables.config import merge_configs, var_child_runnable_config
from langchain_core.tools import StructuredTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.config import get_config
from langgraph.errors import GraphBubbleUp, GraphInterrupt
from langgraph.runtime import get_runtime
from msgspec import UNSET

from store import AsyncConversation, AsyncStore, Conversation, InvalidArgument, Policy, Reply, Store, Window
from store.integrations.langchain.history import (
    FORMAT,
    PromptNote,
    after_the_edit,
    note_of,
    possibly_edited,
    save,
    save_outputs_early,
)
from store.integrations.run import (
    RECALL,
    Binding,
    Counter,
    LogBackedSaver,
    Name,
    Owner,
    answer_recall,
    child_for,
    failure_text,
    mark_started,
    mark_waiting,
    tasks_in,
)

T = TypeVar("T")
_MOST_STEPS = 1024
"""A run that fails never says so, and its step is forgotten only when this many others have come."""
_calls_under_way: ContextVar[tuple[tuple[str, str, str], ...]] = ContextVar("calls_under_way", default=())
"""The conversation, the id and the task of each call that the running code is inside."""
_CACHE_MARK = {"type": "ephemeral"}


class _AgentStateWithNote(AgentState[Any]):
    store_prompts: NotRequired[Annotated[PromptNote, PrivateStateAttr]]


@dataclass
class _StepInProgress:
    """What is known of a reply and its calls, and is not in the agent's state."""

    window: Window | None = None
    outputs: list[ToolMessage] = field(default_factory=list)
    was_left_early: bool = False
    """Whether a tool has left the graph, so that the outputs of its siblings may never reach the state."""
    lock: threading.Lock = field(default_factory=threading.Lock)


class StoreMiddleware(AgentMiddleware[Any, Any]):
    """Saves each step, and sends the model the window in place of the state's messages.

    ``conversation`` and ``owner`` are text, or functions of the ``Runtime``. The conversation is by default the
    ``thread_id`` of the invocation's config.
    """

    state_schema = _AgentStateWithNote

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
        self._steps: OrderedDict[str, _StepInProgress] = OrderedDict()
        recall = StructuredTool(
            name=RECALL["name"],
            description=RECALL["description"],
            args_schema=RECALL["parameters"],
            func=lambda **arguments: answer_recall(self._chat().blocking(), arguments),
        )
        self.tools = [recall] if self._binding.policy.recall else []

    def approvals(self, interrupt_on: dict[str, Any], **options: Any) -> HumanInTheLoopMiddleware[Any, Any, Any]:
        """LangChain's ``HumanInTheLoopMiddleware``, which also makes the calls that it asks about ``waiting``."""
        return _Approvals(self, interrupt_on, **options)

    def _chat(self) -> AsyncConversation:
        """An agent that a tool started inherits the thread, and gets a child of the call. Making that blocks."""
        binding, runtime = self._binding, get_runtime()
        tasks = [task for task in _tasks()[:-1] if task.startswith("tools:")]
        if self._conversation:
            named = binding.handle(self._conversation, runtime)
            outer_tasks = tuple(task for id, _, task in _calls_under_way.get() if id == named.id)
            tasks = list(dropwhile(lambda task: not task.startswith(outer_tasks), tasks))
        else:
            named = binding.handle(_thread(), runtime)
        if not tasks:
            return named
        chat, calls = named.blocking(), {id: call_id for id, call_id, _ in _calls_under_way.get()}
        for task in tasks:
            chat = child_for(chat, task, calls.get(chat.id))
        return binding.db.conversation(chat.id, create=False)

    async def _off_the_loop(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.shield(self._binding.db.run(lambda db: work(*arguments)))

    def _step(self, id: str) -> _StepInProgress:
        if len(self._steps) > _MOST_STEPS:
            self._steps.popitem(last=False)
        return self._steps.setdefault(id, _StepInProgress())

    def _save(self, state: Any, *, may_branch: bool = False) -> AsyncConversation:
        chat = self._chat()
        step = self._step(chat.id)
        with step.lock:
            window, step.window = step.window, None
            save(chat.blocking(), state["messages"], window=window, may_branch=may_branch)
        return chat

    def before_agent(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        """What followed an edited prompt leaves the state, and saving that state then makes the branch."""
        messages = state["messages"]
        places = possibly_edited(messages, state.get("store_prompts"))
        if places and (old := after_the_edit(self._chat().blocking(), messages, places)):
            removals = [RemoveMessage(message.id or "") for message in old]
            return {"messages": removals, **(self._note_update(state, messages[: -len(old)]) or {})}
        return self._note_update(state, messages)

    async def abefore_agent(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        return await self._off_the_loop(self.before_agent, state, runtime)

    def _note_update(self, state: Any, messages: list[Any]) -> dict[str, Any] | None:
        note = note_of(messages, _checkpointer())
        return None if note == state.get("store_prompts") else {"store_prompts": note}

    def _before_request(self, request: ModelRequest[Any]) -> tuple[AsyncConversation, Policy]:
        chat = self._save(request.state, may_branch=True)
        self._steps.pop(chat.id, None)
        return chat, _policy_for(request, self._binding, chat.blocking())

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        chat, policy = self._before_request(request)
        window = chat.blocking().prepare(policy)
        draft = _DraftCallback(chat.blocking(), window)
        try:
            with draft.listening():
                response = handler(_with_window(request, policy, window))
        except BaseException as error:
            draft.end(error)
            raise
        draft.end(None)
        self._step(chat.id).window = window
        if isinstance(saver := _checkpointer(), LogBackedSaver):
            saver._expect_reply(get_config(), self._binding.db.blocking(), chat.id, window)
        return response

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
    ) -> ModelResponse[Any]:
        chat, policy = await self._off_the_loop(self._before_request, request)
        window = await chat.prepare(policy)
        draft = _DraftCallback(chat.blocking(), window)
        try:
            with draft.listening():
                response = await handler(_with_window(request, policy, window))
        except BaseException as error:
            await self._off_the_loop(draft.end, error)
            raise
        if draft.has_begun:
            await self._off_the_loop(draft.end, None)
        self._step(chat.id).window = window
        if isinstance(saver := _checkpointer(), LogBackedSaver):
            await self._off_the_loop(saver._expect_reply, get_config(), self._binding.db.blocking(), chat.id, window)
        return response

    def _before_tool(self, request: ToolCallRequest) -> AsyncConversation:
        """A reply is saved as late as can be, so that whatever redacts or edits it has done so."""
        chat = self._save(request.state)
        mark_started(chat.blocking(), request.tool_call["id"] or "")
        return chat

    def _tool_raised(self, request: ToolCallRequest, error: Exception) -> None:
        name, call_id = request.tool_call["name"], request.tool_call["id"] or ""
        if not isinstance(error, GraphBubbleUp):
            self._save_outputs_early(
                [ToolMessage(failure_text(error), tool_call_id=call_id, name=name, status="error")]
            )
        elif isinstance(error, GraphInterrupt):
            self._pause(request.state, [call_id])

    def _pause(self, state: Any, call_ids: list[str]) -> None:
        mark_waiting(self._save(state).blocking(), call_ids)
        self._save_outputs_early([])

    def _save_outputs_early(self, failed: list[ToolMessage]) -> None:
        chat = self._chat()
        step = self._step(chat.id)
        with step.lock:
            step.was_left_early = True
            step.outputs += failed
            while step.outputs:
                save_outputs_early(chat.blocking(), [step.outputs.pop(0)])

    def _note_output(self, chat: AsyncConversation, request: ToolCallRequest, result: Any) -> bool:
        """Returns whether it must be saved now. Otherwise it is saved from the state, once others have redacted it."""
        step = self._step(chat.id)
        step.outputs += (output for output in _outputs_in(result) if output.tool_call_id == request.tool_call["id"])
        return step.was_left_early

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]) -> Any:
        chat = self._before_tool(request)
        try:
            with _inside(chat, request):
                result = handler(request)
        except Exception as error:
            self._tool_raised(request, error)
            raise
        if self._note_output(chat, request, result):
            self._save_outputs_early([])
        return result

    async def awrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]) -> Any:
        chat = await self._off_the_loop(self._before_tool, request)
        try:
            with _inside(chat, request):
                result = await handler(request)
        except Exception as error:
            await self._off_the_loop(self._tool_raised, request, error)
            raise
        if self._note_output(chat, request, result):
            await self._off_the_loop(self._save_outputs_early, [])
        return result

    def after_agent(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        self._steps.pop(self._save(state).id, None)
        return self._note_update(state, state["messages"])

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


@contextmanager
def _inside(chat: AsyncConversation, request: ToolCallRequest) -> Iterator[None]:
    token = _calls_under_way.set((*_calls_under_way.get(), (chat.id, request.tool_call["id"] or "", _tasks()[-1])))
    try:
        yield
    finally:
        _calls_under_way.reset(token)


def _outputs_in(result: Any) -> list[ToolMessage]:
    """A tool gives a message, a ``Command`` that holds some, or a list of those."""
    if isinstance(result, list):
        return [output for item in result for output in _outputs_in(item)]
    if isinstance(update := getattr(result, "update", None), dict):
        return _outputs_in(update.get("messages"))
    return [result] if isinstance(result, ToolMessage) else []


def _checkpointer() -> object:
    return get_config().get("configurable", {}).get("__pregel_checkpointer")


def _tasks() -> list[str]:
    """The graph's tasks that the running code is inside, outermost first."""
    return tasks_in(get_config().get("configurable", {}).get("checkpoint_ns", ""))


def _thread() -> str:
    config = get_config().get("configurable", {})
    if config.get("thread_id") is None:
        raise InvalidArgument(
            'No conversation is named. Invoke with {"configurable": {"thread_id": ...}}, or pass conversation=.'
        )
    return str(config["thread_id"])


def _policy_for(request: ModelRequest[Any], binding: Binding, chat: Conversation) -> Policy:
    before, after = _added(request)
    beside: list[Any] = [message.content for message in (*before, *after)]
    beside += (tool if isinstance(tool, dict) else convert_to_openai_tool(tool) for tool in request.tools)
    return binding.policy_with(chat, request.system_prompt, beside)


def _with_window(request: ModelRequest[Any], policy: Policy, window: Window) -> ModelRequest[Any]:
    before, after = _added(request)
    history: list[Any] = messages_from_dict(window.request["messages"][1 if policy.system else 0 :])
    request = request.override(messages=[*before, *history, *after])
    return _marked_for_cache(request) if policy.cache else request


def _added(request: ModelRequest[Any]) -> tuple[list[AnyMessage], list[AnyMessage]]:
    """What other middleware has put before and after the state's messages, for this request alone."""
    in_state = {message.id for message in request.state["messages"]}
    before = list(takewhile(lambda message: message.id not in in_state, request.messages))
    return before, [message for message in request.messages[len(before) :] if message.id not in in_state]


def _marked_for_cache(request: ModelRequest[Any]) -> ModelRequest[Any]:
    """Anthropic's chat models turn this setting into a mark at the end. Any other model would refuse it."""
    if "anthropic" not in str(request.model._llm_type) or "cache_control" in request.model_settings:
        return request
    request = request.override(model_settings={**request.model_settings, "cache_control": dict(_CACHE_MARK)})
    if (system := request.system_message) and system.content and isinstance(system.content, str):
        blocks = [{"type": "text", "text": system.content, "cache_control": dict(_CACHE_MARK)}]
        return request.override(system_message=system.model_copy(update={"content": blocks}))
    return request


class _DraftCallback(BaseCallbackHandler):
    """Keeps a reply as a draft if the model streams it. In an awaited run, LangChain calls this off the loop."""

    raise_error = True  # Otherwise the run would go on after the Stop button.

    def __init__(self, chat: Conversation, window: Window) -> None:
        self._chat, self._window = chat, window
        self._open = ExitStack()
        self._reply: Reply | None = None
        self._has_ended = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        config = get_config()
        callbacks = merge_configs({"callbacks": config.get("callbacks")}, {"callbacks": [self]})["callbacks"]
        token = var_child_runnable_config.set({**config, "callbacks": callbacks})
        try:
            yield
        finally:
            var_child_runnable_config.reset(token)

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **others: Any) -> None:
        if hasattr(chunk, "message") and not self._has_ended:
            self._reply = self._reply or self._open.enter_context(self._chat.replying(FORMAT, window=self._window))
            self._reply.add(chunk.message)

    @property
    def has_begun(self) -> bool:
        return self._reply is not None

    def end(self, error: BaseException | None) -> None:
        """A whole reply is saved later, as other middleware has left it. One that broke off is kept as it is."""
        self._has_ended = True
        if self._reply and error is None:
            self._reply.discard()
        self._open.__exit__(type(error) if error else None, error, None)
