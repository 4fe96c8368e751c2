"""The session manager, and the middleware that it puts around each request to the model."""

from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any, cast

from msgspec import UNSET
from strands import Agent, hooks
from strands.middleware import InvokeModelContext, InvokeModelStage, ModelStopReason
from strands.multiagent.base import MultiAgentBase
from strands.session import SessionManager
from strands.tools import PythonAgentTool
from strands.types.content import Message
from strands.types.exceptions import ContextWindowOverflowException, SessionException
from strands.types.session import decode_bytes_values, encode_bytes_values
from strands.types.tools import ToolResult, ToolSpec, ToolUse

from store import AsyncStore, Conflict, InvalidArgument, Policy, Store, formats, is_overflow
from store.integrations.run import FixedOwner, Run, recall_tools
from store.integrations.strands.history import (
    NAMESPACE,
    AgentHistory,
    Json,
    messages_in,
    model_id,
    report_of,
    row_of,
    setting,
)

_MAIN_AGENT = "default"
_MULTI_AGENTS = f"{NAMESPACE}/multi_agents"
Events = AsyncGenerator[Any, None]


class StoreSessionManager(SessionManager):
    """Give it as ``Agent(session_manager=...)``, or to a graph or a swarm.

    ``session_id`` is the conversation. An agent that has an ``agent_id`` gets the child of that name.
    """

    def __init__(
        self, db: Store | AsyncStore, session_id: str, *, owner: FixedOwner = UNSET, policy: Policy | None = None
    ) -> None:
        self.session_id = session_id
        self._team = Run(db, session_id, "bedrock", policy=policy, owner=owner)
        """The run of a graph or a swarm."""
        self._histories: dict[str, AgentHistory] = {}
        self._cuts_requests = policy is not None
        """Otherwise Strands' conversation manager alone decides what the model is sent."""

    def register_hooks(self, registry: hooks.HookRegistry, **kwargs: Any) -> None:
        """Strands' own hooks would block its event loop on the database, so those of a run are awaited here."""
        last = hooks.HookOrder.SDK_LAST
        registry.add_callback(hooks.AgentInitializedEvent, lambda event: self.initialize(event.agent))
        registry.add_callback(hooks.BeforeInvocationEvent, self._before_run, order=hooks.HookOrder.SDK_FIRST)
        registry.add_callback(hooks.MessageAddedEvent, self._on_message)
        registry.add_callback(hooks.BeforeToolCallEvent, self._before_tool, order=last)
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
        run = self._team.anew()
        history = AgentHistory(run if agent.agent_id == _MAIN_AGENT else run.child(agent.agent_id))
        history.restore(agent)
        self._histories[agent.agent_id] = history
        cuts = self._cuts_requests
        agent.add_middleware(InvokeModelStage, lambda *arguments: ModelCall(history, *arguments, cuts=cuts).events())
        for tool in recall_tools(run.policy):
            if tool["name"] not in agent.tool_names:
                agent.tool_registry.register_tool(_recall_tool(history, tool))

    def append_message(self, message: Message, agent: Agent, **kwargs: Any) -> None:
        self._histories[agent.agent_id].call(AgentHistory.add, message, agent)

    def sync_agent(self, agent: Agent, **kwargs: Any) -> None:
        self._histories[agent.agent_id].call(AgentHistory.save_state, agent)

    def redact_latest_message(self, redact_message: Message, agent: Agent, **kwargs: Any) -> None:
        self._histories[agent.agent_id].call(AgentHistory.redact, redact_message)

    def initialize_multi_agent(self, source: MultiAgentBase, **kwargs: Any) -> None:
        if (saved := self._team.chat.state.get(_MULTI_AGENTS, source.id)) is not None:
            source.deserialize_state(decode_bytes_values(saved))

    def sync_multi_agent(self, source: MultiAgentBase, **kwargs: Any) -> None:
        self._team.chat.state.put(_MULTI_AGENTS, source.id, encode_bytes_values(source.serialize_state()))

    async def _after_node(self, event: hooks.AfterNodeCallEvent | hooks.AfterMultiAgentInvocationEvent) -> None:
        # This one blocks, since parallel nodes would change the state under a worker, or overtake its write.
        self.sync_multi_agent(event.source)

    async def _before_run(self, event: hooks.BeforeInvocationEvent) -> None:
        name, call = event.agent.agent_id, Run.running_call()
        await self._histories[name].awaited(AgentHistory.begin_run, event.agent)
        if name != _MAIN_AGENT and call and call.run.id == self.session_id:
            await call.run.awaited(call.run.child, name, call.id)

    async def _on_message(self, event: hooks.MessageAddedEvent) -> None:
        await self._histories[event.agent.agent_id].awaited(AgentHistory.add, event.message, event.agent)

    async def _before_tool(self, event: hooks.BeforeToolCallEvent) -> None:
        history, call_id = self._histories[event.agent.agent_id], event.tool_use["toolUseId"]
        if call_id in history.open_calls() and not event.cancel_tool:  # A direct call of a tool is in no run.
            history.run.enter(call_id)
            await history.run.awaited(history.run.claim, call_id)

    async def _after_tool(self, event: hooks.AfterToolCallEvent) -> None:
        history = self._histories[event.agent.agent_id]
        calls = history.open_calls()
        if len(calls) > 1 and event.result["toolUseId"] in calls and not event.retry:
            await history.awaited(AgentHistory.add_output, event.result)

    async def _after_run(self, event: hooks.AfterInvocationEvent) -> None:
        await self._histories[event.agent.agent_id].awaited(AgentHistory.end_run, event.agent)


def _recall_tool(history: AgentHistory, tool: Json) -> PythonAgentTool:
    async def recall(tool_use: ToolUse, **state: Any) -> ToolResult:
        run = history.run
        [block] = run.as_sent(await run.awaited(run.recall, tool["name"], tool_use["input"]))["content"]
        return {"toolUseId": tool_use["toolUseId"], "status": "success", "content": block["toolResult"]["content"]}

    schema = {"json": tool["parameters"]}
    spec: ToolSpec = {"name": tool["name"], "description": tool["description"], "inputSchema": schema}
    return PythonAgentTool(tool["name"], spec, recall)


class ModelCall:
    """One request. The store reads the model's Converse events, and Strands gets its own events as they were.

    Unless it ``cuts`` the request, that is left as it is, and only the reply is saved.
    """

    def __init__(
        self, history: AgentHistory, context: InvokeModelContext, proceed: Callable[[Any], Events], *, cuts: bool
    ) -> None:
        self._history, self._run, self._context, self._proceed = history, history.run, context, proceed
        self._cuts = cuts and not context.model.stateful
        self._held_events: deque[Any] = deque()
        self._stop: ModelStopReason | None = None
        self._has_begun = False

    async def events(self) -> Events:
        history = self._history
        if history.held_reply:
            await history.awaited(AgentHistory.discard_reply)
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
                await history.awaited(AgentHistory.hold_reply, self._stop and self._stop.message)
        for event in [*self._held_events, *([self._stop] if self._stop else [])]:
            yield event

    def _stored_steps(self) -> Events:
        context: Any = self._context
        if not self._cuts or (added := self._history.added_to(context.messages, context.agent)) is None:
            return self._drafted()
        return self._run.stream_through(lambda **request: self._sent(request, added), **self._options(added))

    def _options(self, added: list[Json]) -> Json:
        """What this request changes in the policy."""
        model, prompt, policy = self._context.model, self._context.system_prompt, self._run.policy
        blocks = [{"text": prompt}] if isinstance(prompt, str) else prompt
        # A model that has a `cache_config` places its own marks.
        takes_marks = model.model_info.capabilities.prompt_caching == "cache_points"
        return {
            "system": formats.read("bedrock", {"system": blocks, "messages": []}) if prompt else None,
            "tools": [{"toolSpec": spec} for spec in self._context.tool_specs],
            "added": added,
            "model": policy.model or model_id(model),
            "cache": policy.cache and takes_marks and not setting(model, "cache_config"),
        }

    def _context_with(self, request: Json, added: list[Json]) -> InvokeModelContext:
        context, messages = self._context, cast(Any, messages_in(request))
        if added:
            messages[-1]["content"] += added
        return context.replace(messages=messages, system_prompt=request.get("system") or context.system_prompt)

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

    async def _drafted(self) -> Events:
        run, context = self._run, self._context
        if self._cuts:
            # A window of the log would undo what the host has changed, such as a secret that it has masked.
            window = await run.awindow(changed=[*map(row_of, cast(Any, context.messages))], **self._options([]))
            context = self._context_with(window.request, [])
        else:
            run.begin(model_id(context.model))
        async with run.adraft() as add, aclosing(self._chunks(context)) as chunks:
            async for chunk in chunks:
                await add(chunk)
                yield None
        await run.awaited(run.keep_draft)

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
                    report = chunk.get("metadata")
                    yield chunk if report is None else {"metadata": report_of(report.get("usage"), context.model)}
                elif self._has_begun:
                    yield {}
