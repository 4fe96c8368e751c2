"""The plugin: windows, recall, drafts, failed tools and the agents that tools run."""

import asyncio
import dataclasses
import json
from contextlib import suppress
from itertools import takewhile
from typing import Any

from google.adk.agents import InvocationContext
from google.adk.agents.callback_context import CallbackContext
from google.adk.events import Event
from google.adk.models import LlmRequest, LlmResponse
from google.adk.plugins import BasePlugin
from google.adk.tools import BaseTool, ToolContext
from google.adk.tools.preload_memory_tool import PreloadMemoryTool
from google.genai import types
from msgspec.structs import replace

from store import AsyncStore, InvalidArgument, Message, Policy, StoreError, Text, Window, formats
from store.integrations.adk.events import as_json, short_name
from store.integrations.adk.service import SessionWriter, SessionWriters, StoreSessionService
from store.integrations.run import Run, checked_policy, failure_text, recall_tools

_MADE_UP_ID = "adk-"
_IDS = {"function_call": {"id"}, "function_response": {"id"}}
_MADE_UP_SIGNATURE = b"skip_thought_signature_validator"
_NOWHERE = AsyncStore(":memory:")
"""For the runs of another session service, of which nothing is stored."""


class ErrorResponse(Exception):
    """Stands in the ledger for a response that ADK gives in place of raising."""

    def __init__(self, code: str) -> None:
        self.code = code


class StorePlugin(BasePlugin):  # type: ignore[misc]
    """Put it last in ``App(plugins=[...])``. With a ``policy``, each request is a window that fits it."""

    def __init__(self, *, policy: Policy | None = None, name: str = "transcript_store") -> None:
        self._policy = None if policy is None else checked_policy(policy, "gemini")
        if policy and (policy.system or policy.tools):
            raise InvalidArgument("Give instructions and tools to the agent, and not to the Policy. Those are counted.")
        super().__init__(name)
        self._children = SessionWriters()

    def _writer(self, run: InvocationContext) -> SessionWriter | None:
        if isinstance(run.session_service, StoreSessionService):
            return run.session_service._writer(run.session)
        return self._children.get(run.session)

    async def before_run_callback(self, *, invocation_context: InvocationContext) -> None:
        """An `AgentTool` runs its agent in a session that is thrown away. That is kept as a child of the call."""
        run, session = invocation_context, invocation_context.session
        if self._writer(run) is None and (call := Run.running_call()) and call.run.owner == session.user_id:
            name = f"{short_name(run.agent.name)}/{short_name(session.id)}"
            child = await call.run.awaited(call.run.child, name, call.id)
            writer = self._children.keep(session, SessionWriter(child, version=0))
            if session.events:
                await child.awaited(writer.append, session, session.events)

    async def before_model_callback(self, *, callback_context: CallbackContext, llm_request: LlmRequest) -> None:
        context, request, model = callback_context, llm_request, llm_request.model or None
        writer = self._writer(context.get_invocation_context())
        run = writer.run_of(context.agent_name) if writer else Run(_NOWHERE, "unstored", "gemini")
        if writer:
            writer.models[context.agent_name] = model
        # With a previous interaction the provider holds the history, and the request has only what is new.
        if self._policy is None or request.previous_interaction_id:
            await run.awaited(run.begin, model)
            return
        run.policy = self._policy if writer else dataclasses.replace(self._policy, summarizer=None)
        split = _SplitRequest(request, context)
        tools = [tool for tool in recall_tools(run.policy) if tool["name"] not in request.tools_dict]
        request.append_tools([_RecallTool(run, tool) for tool in tools])
        # A run that asks for only some events must not pay for reading them all.
        said = None
        if writer and context.run_config.get_session_config is None:
            said = writer.said or await run.awaited(writer.read)
        if said is not None and _is_stored_history(split.history, [content for _, content in said]):
            changed = None
        else:
            pinned = [content for message, content in said or () if message.pinned]
            changed = await asyncio.to_thread(_view_of, split.history, pinned)
        window = await run.awindow(changed=changed, **split.options(run.policy))
        split.send(window, run.policy.provider or run.policy.format)

    async def after_model_callback(self, *, callback_context: CallbackContext, llm_response: LlmResponse) -> None:
        if llm_response.error_code and not (llm_response.content or llm_response.usage_metadata):
            error = ErrorResponse(llm_response.error_code)
            await self.on_model_error_callback(callback_context=callback_context, error=error)

    async def on_model_error_callback(
        self, *, callback_context: CallbackContext, error: BaseException, **_: Any
    ) -> None:
        if writer := self._writer(callback_context.get_invocation_context()):
            await writer.run.awaited(writer.run_of(callback_context.agent_name).keep_draft, error)

    async def on_event_callback(self, *, invocation_context: InvocationContext, event: Event) -> None:
        run, is_reply = invocation_context, event.content and event.content.role == "model"
        if not event.partial and (child := self._children.get(run.session)):
            await child.run.awaited(child.append, run.session, [event])
        # A conversation has one draft, which agents on parallel branches cannot share.
        makes_a_draft = event.partial and is_reply and not (event.branch or run.live_request_queue)
        if makes_a_draft and (writer := self._writer(run)):
            model = event.model_version or writer.models.get(event.author)
            chunk = {"candidates": [{"content": as_json(event.content)}], "modelVersion": model}
            await writer.run_of(event.author).astream(chunk)

    async def before_tool_callback(self, *, tool_context: ToolContext, **_: Any) -> None:
        if writer := self._writer(tool_context.get_invocation_context()):
            writer.run.enter(id := tool_context.function_call_id or "")
            if tool_context.tool_confirmation is None or tool_context.tool_confirmation.confirmed:
                async with writer.in_order:  # The tools then start in the order of their calls, as without the plugin.
                    await writer.run.awaited(writer.run.claim, id)

    async def on_tool_error_callback(self, *, tool_context: ToolContext, error: BaseException, **_: Any) -> None:
        """A call that was cancelled has not failed: its outcome is unknown."""
        if isinstance(error, Exception) and (writer := self._writer(tool_context.get_invocation_context())):
            writer.failures[tool_context.function_call_id] = error

    async def after_run_callback(self, *, invocation_context: InvocationContext) -> None:
        if writer := self._writer(invocation_context):
            await writer.run.awaited(writer.finish)

    async def on_run_error_callback(self, *, invocation_context: InvocationContext, error: Exception) -> None:
        """ADK stores no output for a tool that raised. A resumable app runs the call again, so there it stays open."""
        run = invocation_context
        if (writer := self._writer(run)) is None:
            return
        with suppress(StoreError):  # It would hide the error that ended the run.
            await writer.run.awaited(writer.finish)
            if not run.is_resumable and (outputs := _outputs_of(writer.failures, run.session.events)):
                if self._children.get(run.session):
                    await writer.run.awaited(writer.append, run.session, outputs)
                else:
                    await run.session_service.append_events(run.session, outputs)


def _outputs_of(failures: dict[str, BaseException], events: list[Event]) -> list[Event]:
    """An event for each failed call, in the place where ADK would have put its output."""
    outputs, unanswered = [], dict(failures)
    for event in reversed(events):
        for call in event.get_function_calls():
            if call.id in unanswered:
                response = {"error": failure_text(unanswered.pop(call.id))}
                result = types.FunctionResponse(id=call.id, name=call.name, response=response)
                place = event.model_dump(include={"invocation_id", "author", "branch", "isolation_scope"})
                content = types.Content(role="user", parts=[types.Part(function_response=result)])
                outputs.append(Event(content=content, node_info=event.node_info.model_copy(), **place))
    return outputs


class _SplitRequest:
    """A request, taken apart into its history and what ADK has added for this request alone.

    The additions, such as instructions and memories, are always sent.
    """

    def __init__(self, request: LlmRequest, context: CallbackContext) -> None:
        self._request = request
        prefix = _prefix_length(run := context.get_invocation_context())
        contents, inputs = request.contents[prefix:], context.run_config.model_input_context or ()
        transient = [*inputs, *_inserted([content for content in contents if content not in inputs], run)]
        self._prefix: list[types.Content] = request.contents[:prefix]
        self._added: list[tuple[int, types.Content]] = []
        """Each with how many contents of the history follow it, the last first."""
        self.history: list[types.Content] = []
        for content in reversed(contents):
            if content in transient:
                self._added.append((len(self.history), content))
            else:
                self.history.append(content)
        self.history.reverse()

    def options(self, policy: Policy) -> dict[str, Any]:
        """What this request changes in the policy: the agent's model, instructions and tools."""
        config = self._request.config
        system = formats.read("gemini", {"systemInstruction": config.system_instruction, "contents": []})
        added = _messages_of([*self._prefix, *(content for _, content in reversed(self._added))])
        parts = [part for message in system + added for part in message.content]
        texts = [part.text for part in parts if isinstance(part, Text)]
        files = sum(part.estimated_tokens() for part in parts if not isinstance(part, Text))
        return {
            "budget": policy.budget and max(1, policy.budget - files),
            "model": policy.model or self._request.model or None,
            "system": "\n\n".join(texts) or None,
            "tools": [as_json(tool) for tool in config.tools or () if isinstance(tool, types.Tool)],
        }

    def send(self, window: Window, provider: str) -> None:
        contents = window.request["contents"]
        # A window mostly ends as the history does, and ADK's own objects need not be made again.
        ending = [None] * (len(contents) - len(self.history)) + self.history[-len(contents) :]
        sent = list(map(_as_content, contents, ending))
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


def _as_content(content: Any, adks: types.Content | None) -> types.Content:
    is_adks = adks and adks.model_dump(by_alias=True, exclude_none=True) == content
    return adks if is_adks else types.Content.model_validate_json(json.dumps(content))


def _prefix_length(run: InvocationContext) -> int:
    """Each file of a static instruction goes ahead of the history, and the agent's other instruction then does too."""
    static = run.agent.static_instruction
    parts = getattr(static, "parts", static if isinstance(static, list) else [static]) or ()
    files = sum(not isinstance(part, str | None) and not getattr(part, "text", None) for part in parts)
    return files and files + bool(run.agent.instruction)


def _inserted(contents: list[types.Content], run: InvocationContext) -> list[types.Content]:
    """Instructions and memories, which go after the agent's last step, and before the events that have come since."""
    if not (run.agent.static_instruction or any(isinstance(tool, PreloadMemoryTool) for tool in run.agent.tools)):
        return []
    after_step = [*takewhile(lambda content: content.role == "user" and not _has_results(content), reversed(contents))]
    since = 0
    for event in reversed(run.session.events):
        if event.content and (run.branch or event.branch or "").startswith(event.branch or ""):
            # ADK leaves out a call that has no output, so that ends no step.
            if event.author == run.agent.name and (_has_results(event.content) or event.is_final_response()):
                break
            since += 1
    return after_step[max(since, len(after_step) == len(contents)) :]


def _messages_of(contents: list[types.Content]) -> list[Message]:
    return formats.read("gemini", {"contents": [as_json(content) for content in contents]})


def _view_of(history: list[types.Content], pinned: list[Any]) -> list[Message]:
    """ADK's history has no ids, so a pinned message is known by what it says. Of several alike, the first is taken."""
    view = _messages_of(history)
    for pin in pinned:
        said = ((at, part) for at, content in enumerate(history) for part in _parts([content]))
        alike = (at for at, part in said if history[at].role == pin.get("role") and _is_same(part, pin["parts"][-1]))
        if (first := next(alike, None)) is not None:
            view[first] = replace(view[first], pinned=True)
    return view


def _parts(contents: list[types.Content]) -> list[types.Part]:
    return [part for content in contents for part in content.parts or ()]


def _with_made_up_ids(contents: list[types.Content]) -> list[Any]:
    calls_and_results = (part.function_call or part.function_response for part in _parts(contents))
    return [item for item in calls_and_results if item and str(item.id).startswith(_MADE_UP_ID)]


def _has_results(content: types.Content) -> bool:
    return any(part.function_response for part in content.parts or ())


def _is_stored_history(history: list[types.Content], stored: list[Any]) -> bool:
    """Whether ADK's history is the stored one, so that a window of the rows can take its place.

    It is not once ADK has hidden a branch, reworded another agent or compacted, or a callback has changed a part.
    ADK also leaves out thoughts and unanswered calls, and moves results. A window has its own way with those.
    """
    parts = [(content.get("role"), part) for content in stored for part in content["parts"]]
    answered = {part["functionResponse"].get("id") for _, part in parts if "functionResponse" in part}
    results = [part for part in _parts(history) if part.function_response][::-1]
    others = [(sent.role, part) for sent in history for part in sent.parts or () if not part.function_response][::-1]
    for role, part in parts:
        if "functionResponse" in part:
            if (at := next((at for at in reversed(range(len(results))) if _is_same(results[at], part)), None)) is None:
                return False
            del results[at]
        elif others and others[-1][0] == role and _is_same(others[-1][1], part):
            others.pop()
        elif not (part.get("thought") or part.get("text") == "" or _is_open_call(part, answered)):
            return False
    return not others and not results


def _is_open_call(part: Any, answered: set[str | None]) -> bool:
    return "functionCall" in part and part["functionCall"].get("id") not in answered


def _is_same(sent: types.Part, stored: Any) -> bool:
    """But for the id of a call. A date or a tuple that a tool has just returned is as it is stored only as JSON."""
    if sent.text is not None:
        return bool(sent.text == stored.get("text"))
    call, result = stored.get("functionCall"), stored.get("functionResponse")
    if call and (made := sent.function_call) and (made.name, made.args) == (call.get("name"), call.get("args")):
        return True
    is_plain = result and (output := sent.function_response) and not (output.parts or "parts" in result)
    if is_plain and (output.name, output.response) == (result.get("name"), result.get("response")):
        return True
    return as_json(sent, exclude=_IDS) == as_json(types.Part.model_validate_json(json.dumps(stored)), exclude=_IDS)


class _RecallTool(BaseTool):  # type: ignore[misc]
    """It serves one request. Not every model takes media in a function's response, so those are left out."""

    def __init__(self, run: Run, definition: dict[str, Any]) -> None:
        super().__init__(name=definition["name"], description=definition["description"])
        self._run, self._definition = run, definition

    def _get_declaration(self) -> types.FunctionDeclaration:
        return types.FunctionDeclaration.model_validate(self._definition)

    async def run_async(self, *, args: dict[str, Any], tool_context: ToolContext) -> dict[str, str]:
        output = await self._run.awaited(self._run.recall, self.name, args)
        if not isinstance(output, str):
            output = "\n".join(filter(None, [Message("tool", output).text(), "[Its files cannot be shown.]"]))
        return {"result": output}
