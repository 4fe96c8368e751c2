"""The plugin: windows, drafts, failed tools and the agents that tools run."""

import asyncio
from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple

from google.adk.agents import InvocationContext
from google.adk.agents.callback_context import CallbackContext
from google.adk.events import Event
from google.adk.models import LlmRequest
from google.adk.plugins import BasePlugin
from google.adk.tools import BaseTool, ToolContext
from google.genai import types

from store import AsyncConversation, InvalidArgument, Policy, Window
from store.integrations._binding import RECALL
from store.integrations.adk._journal import Journal, Journals, Request, Revision
from store.integrations.adk._recall import RecallTool
from store.integrations.adk._requests import OpenedRequest, says_the_same, view_of
from store.integrations.adk._service import StoreSessionService
from store.integrations.adk._state import short
from store.integrations.adk._views import Views


class _RunningCall(NamedTuple):
    chat: AsyncConversation
    user: str
    id: str


_running_call: ContextVar[_RunningCall | None] = ContextVar("running_call", default=None)
"""The call whose tool this task runs."""


class StorePlugin(BasePlugin):  # type: ignore[misc]
    """Put it last in ``App(plugins=[...])``. With a ``policy``, each request is a window that fits it."""

    def __init__(self, *, policy: Policy | None = None, name: str = "transcript_store") -> None:
        if policy is not None and not isinstance(policy, Policy):
            raise InvalidArgument(f"policy must be a Policy, not a value of type {type(policy).__name__}.")
        if policy and (policy.system or policy.tools):
            raise InvalidArgument("Give instructions and tools to the agent, and not to the Policy. Those are counted.")
        super().__init__(name)
        self._policy, self._views, self._children = policy, Views(), Journals()

    def _journal(self, run: InvocationContext) -> Journal | None:
        if isinstance(run.session_service, StoreSessionService):
            return run.session_service._journal(run.session)
        return self._children.get(run.session)

    async def before_run_callback(self, *, invocation_context: InvocationContext) -> None:
        """An `AgentTool` runs its agent in a session that is thrown away. That is kept as a child of the call."""
        run, session = invocation_context, invocation_context.session
        if self._journal(run) is None and (running := _running_call.get()) and running.user == session.user_id:
            call = await running.chat.tool_call(running.id)
            name = f"{short(run.agent.name)}/{short(session.id)}"
            chat = await running.chat.child(name, call=call.ref if call else None)
            Revision(0, None).put_on(session)
            journal = self._children.open(session, chat)
            if session.events:
                await journal.append(session, session.events)

    async def before_model_callback(self, *, callback_context: CallbackContext, llm_request: LlmRequest) -> None:
        run = callback_context.get_invocation_context()
        journal, window = self._journal(run), None
        # With a previous interaction the provider holds the history, and the request has only what is new.
        if self._policy and not llm_request.previous_interaction_id:
            window = await self._send_window(self._policy, llm_request, callback_context, journal)
        if journal:
            journal.requests[callback_context.agent_name] = Request(llm_request.model or None, window)

    async def _send_window(
        self, policy: Policy, request: LlmRequest, context: CallbackContext, journal: Journal | None
    ) -> Window | None:
        """Returns the window if it is one of the stored rows, and so can be recorded."""
        opened, provider = OpenedRequest(request, context), policy.provider or policy.format
        recalls = policy.recall and RECALL["name"] not in request.tools_dict
        # A run that asks for only some events must not pay for reading them all.
        reads_all = context.run_config.get_session_config is None
        if journal and reads_all and says_the_same(opened.history, await journal.contents()):
            request.append_tools([RecallTool(lambda: nullcontext(journal.chat))] if recalls else [])
            opened.send(window := await journal.chat.prepare(opened.policy(policy)), provider)
            return window
        view = await asyncio.to_thread(view_of, opened.history, journal.pinned if journal else [])
        request.append_tools([RecallTool(lambda: self._views.opened(view))] if recalls else [])
        whose = "/".join(short(name or "") for name in (context.agent_name, context.branch, context.isolation_scope))
        home = journal.chat if journal else None
        opened.send(await self._views.window(view, opened.policy(policy), home, whose), provider)
        return None

    async def on_event_callback(self, *, invocation_context: InvocationContext, event: Event) -> None:
        run = invocation_context
        if (journal := self._journal(run)) is None:
            return
        if not event.partial:
            if self._children.get(run.session):
                await journal.append(run.session, [event])
        # A conversation has one draft, which agents on parallel branches cannot share.
        elif event.content and event.content.role == "model" and not event.branch and not run.live_request_queue:
            await journal.add_to_draft(event)

    async def before_tool_callback(
        self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: ToolContext
    ) -> None:
        journal = self._journal(tool_context.get_invocation_context())
        user, id = tool_context.user_id, tool_context.function_call_id
        _running_call.set(_RunningCall(journal.chat, user, id) if journal else None)

    async def on_tool_error_callback(
        self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: ToolContext, error: BaseException
    ) -> None:
        """A call that was cancelled has not failed: its outcome is unknown."""
        if isinstance(error, Exception) and (journal := self._journal(tool_context.get_invocation_context())):
            journal.failures[tool_context.function_call_id] = f"{type(error).__name__}: {error}"

    async def on_model_error_callback(
        self, *, callback_context: CallbackContext, llm_request: LlmRequest, error: BaseException
    ) -> None:
        if journal := self._journal(callback_context.get_invocation_context()):
            await journal.keep_draft()
            journal.requests.pop(callback_context.agent_name, None)

    async def after_run_callback(self, *, invocation_context: InvocationContext) -> None:
        if journal := self._journal(invocation_context):
            await journal.keep_draft()

    async def on_run_error_callback(self, *, invocation_context: InvocationContext, error: Exception) -> None:
        """ADK stores no output for a tool that raised. A resumable app runs the call again, so there it stays open."""
        run = invocation_context
        if (journal := self._journal(run)) is None:
            return
        await journal.keep_draft()
        if not run.is_resumable and (outputs := _outputs_of(journal.failures, run.session.events)):
            store = journal.append if self._children.get(run.session) else run.session_service.append_events
            await store(run.session, outputs)

    async def close(self) -> None:
        await self._views.close()


def _outputs_of(failures: dict[str, str], events: list[Event]) -> list[Event]:
    """An event for each failed call, in the place where ADK would have put its output."""
    outputs, unanswered = [], dict(failures)
    for event in reversed(events):
        for call in event.get_function_calls():
            if call.id in unanswered:
                result = types.FunctionResponse(id=call.id, name=call.name, response={"error": unanswered.pop(call.id)})
                place = {
                    name: getattr(event, name) for name in ("invocation_id", "author", "branch", "isolation_scope")
                }
                content = types.Content(role="user", parts=[types.Part(function_response=result)])
                outputs.append(Event(content=content, node_info=event.node_info.model_copy(), **place))
    return outputs
