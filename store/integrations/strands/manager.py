"""The session manager, and the middleware that it puts around each request to the model."""

import dataclasses
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from contextvars import ContextVar
from typing import Any

from msgspec import UNSET, UnsetType
from strands import Agent, hooks
from strands.middleware import InvokeModelContext, InvokeModelStage, ModelStopReason
from strands.multiagent.base import MultiAgentBase
from strands.session import SessionManager
from strands.tools import PythonAgentTool
from strands.types.content import Message
from strands.types.exceptions import ContextWindowOverflowException, SessionException
from strands.types.session import decode_bytes_values, encode_bytes_values
from strands.types.tools import ToolResult, ToolSpec, ToolUse

from store import AsyncStore, Conflict, Everyone, InvalidArgument, Policy, Store, fit, formats, is_overflow
from store.integrations.run import RECALL, Binding, answer_recall
from store.integrations.strands.history import (
    NAMESPACE,
    AgentHistory,
    Json,
    messages_in,
    model_id,
    row_of,
    setting,
    usage_of,
)

_MAIN_AGENT = "default"
_MULTI_AGENTS = f"{NAMESPACE}/multi_agents"
_running_call: ContextVar[tuple[str, str] | None] = ContextVar("running_call", default=None)
"""The session and the id of the main agent's call whose tool is running here."""
Events = AsyncGenerator[Any, None]


class StoreSessionManager(SessionManager):
    """Give it as ``Agent(session_manager=...)``, or to a graph or a swarm.

    ``session_id`` is the conversation. An agent that has an ``agent_id`` gets the child of that name.
    """

    def __init__(
        self,
        db: Store | AsyncStore,
        session_id: str,
        *,
        owner: str | Everyone | UnsetType = UNSET,
        policy: Policy | None = None,
    ) -> None:
        self.session_id, self._owner = session_id, owner
        self._binding = Binding(db, "bedrock", owner, policy)
        self._session = self._binding.db.conversation(session_id, owner=owner)
        self._histories: dict[str, AgentHistory] = {}
        self._cuts_requests = policy is not None
        """Otherwise Strands' conversation manager alone decides what the model is sent."""

    def register_hooks(self, registry: hooks.HookRegistry, **kwargs: Any) -> None:
        """Strands' own hooks would block its event loop on the database, so those of a run are awaited here."""
        last = hooks.HookOrder.SDK_LAST
        registry.add_callback(hooks.AgentInitializedEvent, lambda event: self.initialize(event.agent))
        registry.add_callback(hooks.BeforeInvocationEvent, self._before_run)
        registry.add_callback(hooks.MessageAddedEvent, self._on_message)
        registry.add_callback(hooks.BeforeToolsEvent, self._before_tools)
        registry.add_callback(hooks.BeforeToolCallEvent, self._before_tool)
        registry.add_callback(hooks.AfterToolCallEvent, self._after_tool, order=last)
        registry.add_callback(hooks.AfterInvocationEvent, self._after_run, order=last)
        registry.add_callback(hooks.MultiAgentInitializedEvent, lambda event: self.initialize_multi_agent(event.source))
        registry.add_callback(hooks.AfterNodeCallEvent, self._after_node)
        registry.add_callback(hooks.AfterMultiAgentInvocationEvent, self._after_node)

    def initialize(self, agent: Agent, **kwargs: Any) -> None:
        if not isinstance(agent, Agent):
            raise InvalidArgument(f"StoreSessionManager serves an Agent, and not a {type(agent).__name__}.")
        if agent.context_manager is not None:
            raise InvalidArgument(
                "A context manager rewrites the agent's history, which the store keeps whole. "
                "Pass context_manager=False to the Agent, and policy= to StoreSessionManager."
            )
        if agent.agent_id in self._histories:
            raise SessionException(f"This session has an agent with the id {agent.agent_id!r}. Give another agent_id.")
        chat = self._session
        if agent.agent_id != _MAIN_AGENT:
            child = chat.blocking().child(agent.agent_id)
            chat = self._binding.db.conversation(child.id, owner=self._owner, create=False)
        history = AgentHistory(chat)
        history.restore(agent)
        self._histories[agent.agent_id] = history
        binding = self._binding if self._cuts_requests else None
        agent.add_middleware(
            InvokeModelStage, lambda context, proceed: ModelCall(binding, history, context, proceed).events()
        )
        if self._binding.policy.recall and RECALL["name"] not in agent.tool_names:
            agent.tool_registry.register_tool(_recall_tool(history))

    def append_message(self, message: Message, agent: Agent, **kwargs: Any) -> None:
        history = self._histories[agent.agent_id]
        history.call(history.add, message, agent)

    def sync_agent(self, agent: Agent, **kwargs: Any) -> None:
        history = self._histories[agent.agent_id]
        history.call(history.save_state, agent)

    def redact_latest_message(self, redact_message: Message, agent: Agent, **kwargs: Any) -> None:
        history = self._histories[agent.agent_id]
        history.call(history.redact, redact_message)

    def initialize_multi_agent(self, source: MultiAgentBase, **kwargs: Any) -> None:
        if (saved := self._session.blocking().state.get(_MULTI_AGENTS, source.id)) is not None:
            source.deserialize_state(decode_bytes_values(saved))

    def sync_multi_agent(self, source: MultiAgentBase, **kwargs: Any) -> None:
        self._session.blocking().state.put(_MULTI_AGENTS, source.id, encode_bytes_values(source.serialize_state()))

    async def _after_node(self, event: hooks.AfterNodeCallEvent | hooks.AfterMultiAgentInvocationEvent) -> None:
        # This one blocks, since parallel nodes would change the state under a worker, or overtake its write.
        self.sync_multi_agent(event.source)

    async def _before_run(self, event: hooks.BeforeInvocationEvent) -> None:
        name, (session_id, call_id) = event.agent.agent_id, _running_call.get() or (None, "")
        is_sub_agent = name != _MAIN_AGENT and session_id == self.session_id
        if is_sub_agent and (exchange := await self._session.tool_call(call_id)):
            await self._session.child(name, call=exchange.ref)

    async def _on_message(self, event: hooks.MessageAddedEvent) -> None:
        history = self._histories[event.agent.agent_id]
        await history.run(history.add, event.message, event.agent)

    async def _before_tools(self, event: hooks.BeforeToolsEvent) -> None:
        history = self._histories[event.agent.agent_id]
        if history.is_paused():
            await history.run(history.mark_open_calls, "waiting", "pending")

    def _before_tool(self, event: hooks.BeforeToolCallEvent) -> None:
        if event.agent.agent_id == _MAIN_AGENT:
            _running_call.set((self.session_id, event.tool_use["toolUseId"]))

    async def _after_tool(self, event: hooks.AfterToolCallEvent) -> None:
        history = self._histories[event.agent.agent_id]
        calls = history.open_calls()
        if len(calls) > 1 and event.result["toolUseId"] in calls and not event.retry:
            await history.run(history.add_output, event.result)

    async def _after_run(self, event: hooks.AfterInvocationEvent) -> None:
        history = self._histories[event.agent.agent_id]
        await history.run(history.end_run, event.agent)


def _recall_tool(history: AgentHistory) -> PythonAgentTool:
    async def recall(tool_use: ToolUse, **state: Any) -> ToolResult:
        arguments = tool_use["input"] if isinstance(tool_use["input"], dict) else {}
        text = await history.chat.run(lambda chat: answer_recall(chat, arguments), writes=False)
        return {"toolUseId": tool_use["toolUseId"], "status": "success", "content": [{"text": text}]}

    name, schema = RECALL["name"], {"json": RECALL["parameters"]}
    spec: ToolSpec = {"name": name, "description": RECALL["description"], "inputSchema": schema}
    return PythonAgentTool(name, spec, recall)


class ModelCall:
    """One request. The store reads the model's Converse events, and Strands gets its own events as they were.

    Without a ``binding`` the request is left as it is, and only the reply is saved.
    """

    def __init__(
        self,
        binding: Binding | None,
        history: AgentHistory,
        context: InvokeModelContext,
        proceed: Callable[[Any], Events],
    ) -> None:
        self._binding, self._history, self._context, self._proceed = binding, history, context, proceed
        self._held_events: deque[Any] = deque()
        self._stop: ModelStopReason | None = None
        self._has_begun = False

    async def events(self) -> Events:
        history = self._history
        await history.run(history.discard_reply)
        try:
            async with aclosing(self._stored_steps()) as steps:
                async for _ in steps:
                    while self._held_events:
                        yield self._held_events.popleft()
        except Conflict:
            self._has_begun = False  # Another writer has ended the reply, and has decided what becomes of it.
            raise
        finally:
            if self._has_begun:
                await history.run(history.hold_reply, self._stop and self._stop.message)
        for event in [*self._held_events, *([self._stop] if self._stop else [])]:
            yield event

    def _stored_steps(self) -> Events:
        context: Any = self._context
        if self._binding is None or context.model.stateful:
            return self._drafted(context)
        added = self._history.added_to(context.messages, context.agent)
        if added is None:
            # A window of the log would undo what the host has changed, such as a secret that it has masked.
            window = fit(
                map(row_of, context.messages), dataclasses.replace(self._policy(self._binding, []), summarizer=None)
            )
            return self._drafted(self._context_with(window.request, []))
        return self._history.chat.stream(
            self._policy(self._binding, added), lambda **request: self._sent(request, added)
        )

    def _policy(self, binding: Binding, added: list[Json]) -> Policy:
        model, prompt = self._context.model, self._context.system_prompt
        blocks = [{"text": prompt}] if isinstance(prompt, str) else prompt
        system = formats.read("bedrock", {"system": blocks, "messages": []}) if prompt else None
        tools = [*({"toolSpec": spec} for spec in self._context.tool_specs), *added]
        policy = binding.policy_for(system, tools)
        # A model that has a `cache_config` places its own marks.
        takes_marks = model.model_info.capabilities.prompt_caching == "cache_points"
        cache = policy.cache and takes_marks and not setting(model, "cache_config")
        return dataclasses.replace(policy, model=policy.model or model_id(model), cache=cache)

    def _context_with(self, request: Json, added: list[Json]) -> InvokeModelContext:
        messages: Any = messages_in(request)
        if added:
            messages[-1]["content"] += added
        return self._context.replace(
            messages=messages, system_prompt=request.get("system") or self._context.system_prompt
        )

    async def _sent(self, request: Json, added: list[Json]) -> Events:
        try:
            async with aclosing(self._chunks(self._context_with(request, added))) as chunks:
                async for chunk in chunks:
                    yield chunk
        except ContextWindowOverflowException as error:
            if is_overflow(error):
                raise
            # Strands knows the words of more providers than the store does.
            raise ContextWindowOverflowException(f"The prompt is too long: {error}") from error

    async def _drafted(self, context: InvokeModelContext) -> Events:
        async with aclosing(self._chunks(context)) as chunks:
            if (first := await anext(chunks, None)) is None:
                return
            async with self._history.chat.replying("bedrock") as reply:
                await reply.add(first)
                yield None
                async for chunk in chunks:
                    await reply.add(chunk)
                    yield None

    async def _chunks(self, context: InvokeModelContext) -> Events:
        """From the model's first event on, one for each of Strands' events, so that none of those is held up."""
        async with aclosing(self._proceed(context)) as events:
            async for event in events:
                if isinstance(event, ModelStopReason):
                    self._stop = event  # Strands acts on this one, so it waits until the reply is stored.
                    continue
                self._held_events.append(event)
                chunk = event.get("event")
                if isinstance(chunk, dict):
                    self._has_begun = True
                    yield _as_bedrocks(chunk, model_id(context.model))
                elif self._has_begun:
                    yield {}


def _as_bedrocks(chunk: Json, model: str | None) -> Json:
    if "metadata" not in chunk:
        return chunk
    # This is the one place where Converse names a model.
    metadata: Json = {"trace": {"promptRouter": {"invokedModelId": model}}}
    if counts := chunk["metadata"].get("usage"):
        usage = usage_of(counts)
        metadata["usage"] = {
            "inputTokens": usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens,
            "outputTokens": usage.output_tokens,
            "cacheReadInputTokens": usage.cache_read_tokens,
            "cacheWriteInputTokens": usage.cache_write_tokens,
        }
    return {"metadata": metadata}
