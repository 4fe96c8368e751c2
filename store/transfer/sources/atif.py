"""Harbor's Agent Trajectory Interchange Format. A step holds a message, its calls and their results."""

from collections.abc import Iterator
from typing import Any

from store.formats.codec import usage_of
from store.formats.content import read_url
from store.model.json import Json, field, objects, text_or_none
from store.model.message import Message
from store.model.parts import AnyPart, Part, Reasoning, Text, ToolCall, ToolOutput
from store.transfer.records import listed, other_keys, text_of, text_parts, time_of
from store.transfer.transcript import Transcript, Unreadable

_ROLES = {"system": "system", "user": "user", "agent": "assistant"}
_NOT_METADATA = ("step_id", "timestamp", "source", "model_name", "extra")
_CONTENT_KEYS = ("message", "reasoning_content", "tool_calls", "observation")
TOKEN_COUNTS = ("prompt_tokens", "completion_tokens", "cached_tokens")
_PER_TOKEN_LISTS = ("prompt_token_ids", "completion_token_ids", "logprobs")


def recognises(data: Any) -> bool:
    if not isinstance(data, dict) or "steps" not in data:
        return False
    has_sources = "agent" in data and any("source" in step for step in objects(data["steps"]))
    return has_sources or is_atif(data)


def is_atif(keys: Json) -> bool:
    """Whether a trajectory, or the metadata that was imported from one, names an ATIF version."""
    return str(keys.get("schema_version")).startswith("ATIF")


def read(data: Json, into: Transcript) -> None:
    trajectories: list[tuple[Json, Transcript, dict[str, str | None]]] = [(data, into, {})]
    for trajectory, agent, parents_call_ids in trajectories:
        call_ids_by_child = _read_trajectory(trajectory, agent)
        agent.call_id = parents_call_ids.get(agent.id)
        for number, embedded in enumerate(listed(trajectory.get("subagent_trajectories"), "subagent_trajectories"), 1):
            agent.children.append(agent.another(f"agent-{number}"))
            trajectories.append((embedded, agent.children[-1], call_ids_by_child))


def _read_trajectory(data: Json, into: Transcript) -> dict[str, str | None]:
    """Returns, by each sub-agent's id, the id of the call that it works for."""
    version, agent = str(data.get("schema_version") or "ATIF-v1."), field(data, "agent")
    if not version.startswith("ATIF-v1."):
        raise Unreadable(f"its schema_version is {version[:40]!r}, and only ATIF-v1 is read.")
    # A continuation has the id of the session that it continues.
    continuation, session = field(agent, "extra").get("continuation_index"), text_or_none(data.get("session_id"))
    session = f"{session}-cont-{continuation}" if session and continuation else session
    into.id = text_or_none(data.get("trajectory_id")) or session or into.id
    into.tools = listed(agent.get("tool_definitions"), "tool_definitions")
    about = other_keys(data | {"agent": other_keys(agent, "tool_definitions")}, "steps", "subagent_trajectories")
    into.metadata = other_keys(field(data, "extra"), "title") | other_keys(about, "extra")
    into.title = text_or_none(field(data, "extra").get("title"))
    call_ids_by_child: dict[str, str | None] = {}
    for number, step in enumerate(listed(data.get("steps"), "steps"), 1):
        results = listed(field(step, "observation").get("results"), "results")
        message = _message(step, text_or_none(agent.get("model_name")))
        into.extend([message, *_results(results, message)], f"step-{number}")
        into.passed_over.update(f"lists of {key}" for key in _PER_TOKEN_LISTS if field(step, "metrics").get(key))
        for result in results:
            for ref in objects(result.get("subagent_trajectory_ref")):
                child_id = str(ref.get("trajectory_id") or ref.get("session_id"))
                call_ids_by_child[child_id] = text_or_none(result.get("source_call_id"))
    return call_ids_by_child


def _message(step: Json, model: str | None) -> Message:
    if (role := _ROLES.get(str(step.get("source")))) is None:
        raise Unreadable("the source of each step must be system, user or agent.")
    reasoning, metrics = text_of(step.get("reasoning_content"), "reasoning_content"), field(step, "metrics")
    calls = listed(step.get("tool_calls"), "tool_calls")
    cache_writes = field(metrics, "extra").get("cache_creation_input_tokens")
    about = step | {
        "metrics": other_keys(metrics, *TOKEN_COUNTS, *_PER_TOKEN_LISTS),
        "tool_call_extras": {str(call.get("tool_call_id")): call["extra"] for call in calls if call.get("extra")},
    }
    return Message(
        role,
        [*([Reasoning(reasoning)] if reasoning else []), *_parts(step.get("message")), *map(_call, calls)],
        timestamp=time_of(step.get("timestamp")),
        model=text_or_none(step.get("model_name")) or model if role == "assistant" else None,
        usage=usage_of(*map(metrics.get, TOKEN_COUNTS), cache_writes) if any(map(metrics.get, TOKEN_COUNTS)) else None,
        metadata=field(step, "extra") | other_keys(about, *_NOT_METADATA, *_CONTENT_KEYS) or None,
    )


def _call(call: Json) -> ToolCall:
    if not (name := text_or_none(call.get("function_name"))):
        raise Unreadable("one of its tool_calls has no function_name.")
    return ToolCall(name, call.get("arguments") or {}, text_or_none(call.get("tool_call_id")) or None)


def _parts(content: Any) -> list[Part]:
    if isinstance(content, str):
        return text_parts(content)
    return list(map(_part, listed(content, "content, if it is not text,")))


def _part(native: Json) -> Part:
    match native:
        case {"type": "text", "text": str(text)}:
            return Text(text)
        case {"source": {"path": str(path)} as source}:
            return read_url(path, text_or_none(source.get("media_type"))) or AnyPart(native)
    return AnyPart(native)


def _results(results: list[Json], step: Message) -> Iterator[Message]:
    """Pair a step's results with its calls.

    Results that name no call answer the last calls that have no result. If no call is left, a result is plain content.
    """
    names = {call.call_id: call.name for call in step.tool_calls()}
    call_ids = [text_or_none(result.get("source_call_id")) or None for result in results]
    unanswered = [call for call in step.tool_calls() if not call.call_id or call.call_id not in call_ids]
    unanswered = unanswered[max(0, len(unanswered) - call_ids.count(None)) :]
    for result, id in zip(results, call_ids, strict=True):
        content, name = result.get("content"), names.get(id, "") if id else None
        if not id and unanswered:
            call = unanswered.pop(0)
            id, name = call.call_id, call.name
        parts = _parts(content)
        if name is not None:
            failed = field(result, "extra").get("is_error")
            output = parts if isinstance(content, list) and parts else content or ""
            parts = [ToolOutput(name, output, failed if isinstance(failed, bool) else None, id)]
        metadata = other_keys(result, "source_call_id", "content")
        yield Message("tool", parts, timestamp=step.timestamp, metadata=metadata or None)
