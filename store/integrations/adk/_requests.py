"""Taking ADK's request apart into a history and what must stand beside it, and putting a window in its place."""

import dataclasses
import json
from typing import Any

from google.adk.agents.callback_context import CallbackContext
from google.adk.models import LlmRequest
from google.genai import types
from msgspec.structs import replace

from store import Message, Policy, Text, Window, formats
from store.integrations.adk._events import as_json

_MADE_UP_ID = "adk-"
_IDS = {"function_call": {"id"}, "function_response": {"id"}}
_MADE_UP_SIGNATURE = b"skip_thought_signature_validator"


class OpenedRequest:
    """ADK adds contents for one request alone, such as instructions and memories. Those are always sent."""

    def __init__(self, request: LlmRequest, context: CallbackContext) -> None:
        self._request = request
        contents, prefix = request.contents, request._static_instruction_prefix_end_index or 0
        passing = [*request._transient_user_contents, *(context.run_config.model_input_context or ())]
        self._prefix: list[types.Content] = contents[:prefix]
        self._added: list[tuple[int, types.Content]] = []
        """Each with how many contents of the history follow it, the last first."""
        self.history: list[types.Content] = []
        for content in reversed(contents[prefix:]):
            if content in passing:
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


def view_of(history: list[types.Content], pinned: list[types.Content]) -> list[Message]:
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
    return [one for one in calls_and_results if one and str(one.id).startswith(_MADE_UP_ID)]


def _has_results(content: types.Content) -> bool:
    return any(part.function_response for part in content.parts or ())


def says_the_same(history: list[types.Content], stored: list[types.Content]) -> bool:
    """Whether ADK's history is the stored one, so that a window of the rows can take its place.

    It is not once ADK has hidden a branch, reworded another agent or compacted, or a callback has changed a part.
    ADK also leaves out thoughts and unanswered calls, and moves results. A window has its own way with those.
    """
    answered = {part.function_response.id for part in _parts(stored) if part.function_response}
    results = [part for part in _parts(history) if part.function_response]
    others = [(one.role, part) for one in history for part in one.parts or () if not part.function_response][::-1]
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
    return bool(_said(sent) == _said(stored) or as_json(sent, exclude=_IDS) == as_json(stored, exclude=_IDS))


def _said(part: types.Part) -> Any:
    """A part, but for the id of its call."""
    if call := part.function_call:
        return call.name, call.args
    if result := part.function_response:
        return result.name, result.response, result.parts
    return part
