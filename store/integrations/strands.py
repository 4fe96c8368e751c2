"""Strands Agents' session manager."""

from contextvars import ContextVar
from typing import Any

from msgspec import UNSET, UnsetType

from store import AsyncStore, InvalidArgument, Policy, Store
from store.integrations._binding import RECALL, Binding, needs_extra, recalled
from store.integrations._strands_history import History
from store.integrations._strands_messages import MARK
from store.integrations._strands_requests import ModelCall

with needs_extra("strands"):
    from strands import Agent, hooks
    from strands.middleware import InvokeModelStage
    from strands.multiagent.base import MultiAgentBase
    from strands.session import SessionManager
    from strands.tools import PythonAgentTool
    from strands.types.content import Message
    from strands.types.exceptions import SessionException
    from strands.types.session import decode_bytes_values, encode_bytes_values
    from strands.types.tools import ToolResult, ToolSpec, ToolUse

__all__ = ["StoreSessionManager"]

_MAIN_AGENT = "default"
_MULTI_AGENTS = f"{MARK}/multi_agents"
_running_call: ContextVar[tuple[str, str] | None] = ContextVar("running_call", default=None)
"""The session and the id of the main agent's call whose tool is running here."""


class StoreSessionManager(SessionManager):
    """Give it as ``Agent(session_manager=...)``, or to a graph or a swarm.

    ``session_id`` is the conversation. An agent that has an ``agent_id`` gets the child of that name.
    """

    def __init__(
        self, db: Store | AsyncStore, session_id: str, *, owner: str | UnsetType = UNSET, policy: Policy | None = None
    ) -> None:
        self.session_id, self._owner = session_id, owner
        self._binding = Binding(db, "bedrock", owner, policy)
        self._session = self._binding.db.conversation(session_id, owner=owner)
        self._histories: dict[str, History] = {}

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
        history = History(chat)
        history.restore(agent)
        self._histories[agent.agent_id] = history
        agent.add_middleware(
            InvokeModelStage, lambda context, proceed: ModelCall(self._binding, history, context, proceed).events()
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


def _recall_tool(history: History) -> PythonAgentTool:
    async def recall(tool_use: ToolUse, **state: Any) -> ToolResult:
        arguments = tool_use["input"] if isinstance(tool_use["input"], dict) else {}
        text = await history.chat.run(lambda chat: recalled(chat, arguments), writes=False)
        return {"toolUseId": tool_use["toolUseId"], "status": "success", "content": [{"text": text}]}

    name, schema = RECALL["name"], {"json": RECALL["parameters"]}
    spec: ToolSpec = {"name": name, "description": RECALL["description"], "inputSchema": schema}
    return PythonAgentTool(name, spec, recall)
