"""The plugin: windows, recall, drafts, failed tools and the agents that tools run."""

import asyncio
import dataclasses
import hashlib
import json
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple

import msgspec
from google.adk.agents import InvocationContext
from google.adk.agents.callback_context import CallbackContext
from google.adk.events import Event
from google.adk.models import LlmRequest
from google.adk.plugins import BasePlugin
from google.adk.tools import BaseTool, ToolContext
from google.genai import types
from msgspec.structs import replace

from store import AsyncConversation, AsyncStore, InvalidArgument, Message, Policy, Text, Window, fit, formats
from store.integrations.adk.events import as_json, short_name
from store.integrations.adk.service import (
    LastRequest,
    SessionRevision,
    SessionWriter,
    SessionWriters,
    StoreSessionService,
)
from store.integrations.run import RECALL, answer_recall

_MADE_UP_ID = "adk-"
_IDS = {"function_call": {"id"}, "function_response": {"id"}}
_MADE_UP_SIGNATURE = b"skip_thought_signature_validator"
_SUMMARIES = "adk-summaries"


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
        self._policy, self._views, self._children = policy, _AgentViews(), SessionWriters()

    def _writer(self, run: InvocationContext) -> SessionWriter | None:
        if isinstance(run.session_service, StoreSessionService):
            return run.session_service._writer(run.session)
        return self._children.get(run.session)

    async def before_run_callback(self, *, invocation_context: InvocationContext) -> None:
        """An `AgentTool` runs its agent in a session that is thrown away. That is kept as a child of the call."""
        run, session = invocation_context, invocation_context.session
        if self._writer(run) is None and (running := _running_call.get()) and running.user == session.user_id:
            call = await running.chat.tool_call(running.id)
            name = f"{short_name(run.agent.name)}/{short_name(session.id)}"
            chat = await running.chat.child(name, call=call.ref if call else None)
            SessionRevision(version=0, newest=None).put_on(session)
            writer = self._children.open(session, chat)
            if session.events:
                await writer.append(session, session.events)

    async def before_model_callback(self, *, callback_context: CallbackContext, llm_request: LlmRequest) -> None:
        run = callback_context.get_invocation_context()
        writer, window = self._writer(run), None
        # With a previous interaction the provider holds the history, and the request has only what is new.
        if self._policy and not llm_request.previous_interaction_id:
            window = await self._send_window(self._policy, llm_request, callback_context, writer)
        if writer:
            writer.requests[callback_context.agent_name] = LastRequest(llm_request.model or None, window)

    async def _send_window(
        self, policy: Policy, request: LlmRequest, context: CallbackContext, writer: SessionWriter | None
    ) -> Window | None:
        """Returns the window if it is one of the stored rows, and so can be recorded."""
        split, provider = _SplitRequest(request, context), policy.provider or policy.format
        recalls = policy.recall and RECALL["name"] not in request.tools_dict
        # A run that asks for only some events must not pay for reading them all.
        reads_all = context.run_config.get_session_config is None
        if writer and reads_all and _is_stored_history(split.history, await writer.contents()):
            request.append_tools([_RecallTool(lambda: nullcontext(writer.chat))] if recalls else [])
            split.send(window := await writer.chat.prepare(split.policy(policy)), provider)
            return window
        view = await asyncio.to_thread(_view_of, split.history, writer.pinned if writer else [])
        request.append_tools([_RecallTool(lambda: self._views.as_conversation(view))] if recalls else [])
        view_key = "/".join(
            short_name(name or "") for name in (context.agent_name, context.branch, context.isolation_scope)
        )
        session_chat = writer.chat if writer else None
        split.send(await self._views.window(view, split.policy(policy), session_chat, view_key), provider)
        return None

    async def on_event_callback(self, *, invocation_context: InvocationContext, event: Event) -> None:
        run = invocation_context
        if (writer := self._writer(run)) is None:
            return
        if not event.partial:
            if self._children.get(run.session):
                await writer.append(run.session, [event])
        # A conversation has one draft, which agents on parallel branches cannot share.
        elif event.content and event.content.role == "model" and not event.branch and not run.live_request_queue:
            await writer.add_to_draft(event)

    async def before_tool_callback(
        self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: ToolContext
    ) -> None:
        writer = self._writer(tool_context.get_invocation_context())
        user, id = tool_context.user_id, tool_context.function_call_id
        _running_call.set(_RunningCall(writer.chat, user, id) if writer else None)

    async def on_tool_error_callback(
        self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: ToolContext, error: BaseException
    ) -> None:
        """A call that was cancelled has not failed: its outcome is unknown."""
        if isinstance(error, Exception) and (writer := self._writer(tool_context.get_invocation_context())):
            writer.failures[tool_context.function_call_id] = f"{type(error).__name__}: {error}"

    async def on_model_error_callback(
        self, *, callback_context: CallbackContext, llm_request: LlmRequest, error: BaseException
    ) -> None:
        if writer := self._writer(callback_context.get_invocation_context()):
            await writer.keep_draft()
            writer.requests.pop(callback_context.agent_name, None)

    async def after_run_callback(self, *, invocation_context: InvocationContext) -> None:
        if writer := self._writer(invocation_context):
            await writer.keep_draft()

    async def on_run_error_callback(self, *, invocation_context: InvocationContext, error: Exception) -> None:
        """ADK stores no output for a tool that raised. A resumable app runs the call again, so there it stays open."""
        run = invocation_context
        if (writer := self._writer(run)) is None:
            return
        await writer.keep_draft()
        if not run.is_resumable and (outputs := _outputs_of(writer.failures, run.session.events)):
            store = writer.append if self._children.get(run.session) else run.session_service.append_events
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


class _SplitRequest:
    """A request, taken apart into its history and what ADK has added for this request alone.

    The additions, such as instructions and memories, are always sent.
    """

    def __init__(self, request: LlmRequest, context: CallbackContext) -> None:
        self._request = request
        contents, prefix = request.contents, request._static_instruction_prefix_end_index or 0
        transient = [*request._transient_user_contents, *(context.run_config.model_input_context or ())]
        self._prefix: list[types.Content] = contents[:prefix]
        self._added: list[tuple[int, types.Content]] = []
        """Each with how many contents of the history follow it, the last first."""
        self.history: list[types.Content] = []
        for content in reversed(contents[prefix:]):
            if content in transient:
                self._added.append((len(self.history), content))
            else:
                self.history.append(content)
        self.history.reverse()

    def policy(self, policy: Policy) -> Policy:
        """With the agent's model, instructions and tools. ADK speaks Gemini's format, whatever the provider."""
        config = self._request.config
        system = formats.read("gemini", {"systemInstruction": config.system_instruction, "contents": []})
        added = _messages_of([*self._prefix, *(content for _, content in reversed(self._added))])
        parts = [part for message in system + added for part in message.content]
        texts = [part.text for part in parts if isinstance(part, Text)]
        files = sum(part.estimated_tokens() for part in parts if not isinstance(part, Text))
        return dataclasses.replace(
            policy,
            format="gemini",
            provider=policy.provider or policy.format,
            budget=policy.budget and max(1, policy.budget - files),
            model=policy.model or self._request.model or None,
            system="\n\n".join(texts) or None,
            tools=[as_json(tool) for tool in config.tools or () if isinstance(tool, types.Tool)],
        )

    def send(self, window: Window, provider: str) -> None:
        sent = [types.Content.model_validate_json(json.dumps(content)) for content in window.request["contents"]]
        if provider != "gemini":
            for part in _parts(sent):
                if part.thought_signature == _MADE_UP_SIGNATURE:
                    part.thought_signature = None
        elif not _with_made_up_ids(self.history):
            # ADK gives ids to the calls that have none, and has left them out for this model.
            for call_or_result in _with_made_up_ids(sent):
                call_or_result.id = None
        count = len(sent)
        for following, content in self._added:
            at = max(0, count - following)
            while 0 < at < count and _has_results(sent[at]):
                at -= 1
            sent.insert(at, content)
        self._request.contents = self._prefix + sent


def _messages_of(contents: list[types.Content]) -> list[Message]:
    return formats.read("gemini", {"contents": [as_json(content) for content in contents]})


def _view_of(history: list[types.Content], pinned: list[types.Content]) -> list[Message]:
    """ADK's history has no ids, so a pinned message is known by what it says. Of several alike, the first is taken."""
    view = _messages_of(history)
    for pin in pinned:
        for at, content in enumerate(history):
            if content.role == pin.role and any(_is_same(part, pin.parts[-1]) for part in content.parts or ()):
                view[at] = replace(view[at], pinned=True)
                break
    return view


def _parts(contents: list[types.Content]) -> list[types.Part]:
    return [part for content in contents for part in content.parts or ()]


def _with_made_up_ids(contents: list[types.Content]) -> list[Any]:
    calls_and_results = (part.function_call or part.function_response for part in _parts(contents))
    return [item for item in calls_and_results if item and str(item.id).startswith(_MADE_UP_ID)]


def _has_results(content: types.Content) -> bool:
    return any(part.function_response for part in content.parts or ())


def _is_stored_history(history: list[types.Content], stored: list[types.Content]) -> bool:
    """Whether ADK's history is the stored one, so that a window of the rows can take its place.

    It is not once ADK has hidden a branch, reworded another agent or compacted, or a callback has changed a part.
    ADK also leaves out thoughts and unanswered calls, and moves results. A window has its own way with those.
    """
    answered = {part.function_response.id for part in _parts(stored) if part.function_response}
    results = [part for part in _parts(history) if part.function_response]
    others = [(sent.role, part) for sent in history for part in sent.parts or () if not part.function_response][::-1]
    for role, part in ((content.role, part) for content in stored for part in content.parts):
        if part.function_response:
            if (at := next((at for at, result in enumerate(results) if _is_same(result, part)), None)) is None:
                return False
            del results[at]
        elif others and others[-1][0] == role and _is_same(others[-1][1], part):
            others.pop()
        elif not (part.thought or part.text == "" or (part.function_call and part.function_call.id not in answered)):
            return False
    return not others and not results


def _is_same(sent: types.Part, stored: types.Part) -> bool:
    """A date or a tuple that a tool has just returned is the same as its stored form only as JSON."""
    return bool(
        _without_id(sent) == _without_id(stored) or as_json(sent, exclude=_IDS) == as_json(stored, exclude=_IDS)
    )


def _without_id(part: types.Part) -> Any:
    """A part, but for the id of its call."""
    if call := part.function_call:
        return call.name, call.args
    if result := part.function_response:
        return result.name, result.response, result.parts
    return part


class _AgentViews:
    """Windows of a history that is one agent's view of a session, and so is in no conversation.

    For a summary or a recall the view is put in a store in memory, so that both work just as they do on stored rows.
    """

    def __init__(self) -> None:
        self._memory = AsyncStore(":memory:")

    async def close(self) -> None:
        """An app's plugins are closed with each of its runners, and may serve another."""
        closing, self._memory = self._memory, AsyncStore(":memory:")
        await closing.close()

    @asynccontextmanager
    async def as_conversation(self, view: list[Message]) -> AsyncIterator[AsyncConversation]:
        chat = self._memory.conversation(uuid.uuid4().hex)
        try:
            await chat.append(view)
            yield chat
        finally:
            await chat.delete()

    async def window(
        self, view: list[Message], policy: Policy, session_chat: AsyncConversation | None, view_key: str
    ) -> Window:
        """The summary is kept in the state of ``session_chat``, and holds for as long as the view begins as it did."""
        if policy.summarizer is None or session_chat is None:
            return await asyncio.to_thread(fit, view, policy)
        kept = await session_chat.state.get(_SUMMARIES, view_key)
        async with self.as_conversation(view) as chat:
            if kept and kept["digest"] == _digest(view[: kept["through"] + 1]):
                await chat.summarize(kept["text"], through=kept["through"])
            before = await chat.summary()
            window = await chat.prepare(policy)
            if (summary := await chat.summary()) and summary != before:
                kept = {
                    "text": summary.text,
                    "through": summary.through,
                    "digest": _digest(view[: summary.through + 1]),
                }
                await session_chat.state.put(_SUMMARIES, view_key, kept)
        return window


def _digest(messages: list[Message]) -> str:
    return hashlib.sha256(msgspec.json.encode(formats.write("gemini", messages), order="sorted")).hexdigest()


class _RecallTool(BaseTool):  # type: ignore[misc]
    """It serves one request, and reads the conversation that the request's markers point into."""

    def __init__(self, open_chat: Callable[[], AbstractAsyncContextManager[AsyncConversation]]) -> None:
        super().__init__(name=RECALL["name"], description=RECALL["description"])
        self._open_chat = open_chat

    def _get_declaration(self) -> types.FunctionDeclaration:
        return types.FunctionDeclaration.model_validate(RECALL)

    async def run_async(self, *, args: dict[str, Any], tool_context: ToolContext) -> dict[str, str]:
        async with self._open_chat() as chat:
            return {"result": await chat.run(lambda blocking: answer_recall(blocking, args), writes=False)}
