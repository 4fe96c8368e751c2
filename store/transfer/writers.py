"""A stored conversation as the writers are given it: a page at a time, so that its length costs no memory."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from store.formats import registry
from store.formats.content import IMAGE_TYPES, as_object, write_url
from store.formats.extras import Json, field, is_compaction, objects, text_or_none
from store.formats.registry import FormatName
from store.formats.translation import summary_message, words_in
from store.formats.ui_message import Writer
from store.model.message import Message
from store.model.parts import (
    AnyPart,
    FileData,
    InlineData,
    Part,
    Reasoning,
    Text,
    ToolCall,
    ToolOutput,
    is_interim,
    output_parts,
    output_text,
    readable,
)
from store.model.results import ConversationInfo, Entry
from store.model.steps import Place, Summary, make_ref
from store.transfer.output import Items, Write, closing, exact_json, opening
from store.window.fit import fit

_SCHEMA_KEYS = (
    "parameters", "input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema",
)  # fmt: skip


class Call(msgspec.Struct, frozen=True):
    status: str
    output: Place | None


class Page(msgspec.Struct, frozen=True):
    """Messages of the current path. A reply is never split between pages, nor a call from its output."""

    entries: list[Entry]
    calls: dict[Place, Call]


class Source(msgspec.Struct, frozen=True):
    info: ConversationInfo
    pages: Iterator[Page]
    system: list[Message] | None
    """The system prompt of the newest recorded window. It stood in the place of the leading system messages."""
    tools: list[Any]
    """The definitions of that window, or else those of the file that the conversation was imported from."""
    children: Callable[[], list["Source"]]


def as_functions(tools: list[Any]) -> list[Json]:
    """Definitions in any format's spelling, in OpenAI's. The tools that a provider runs are left out."""
    functions = []
    for tool in objects(tools):
        declared = objects(tool.get("functionDeclarations") or tool.get("function_declarations"))
        for one in declared or [field(tool, "function") or field(tool, "toolSpec") or tool]:
            schema = next((field(one, key) for key in _SCHEMA_KEYS if key in one), None)
            if isinstance(one.get("name"), str) and (schema is not None or one.get("type", "function") == "function"):
                function = {key: one[key] for key in ("name", "description", "strict") if one.get(key) is not None}
                schema = field(schema, "json") if "toolSpec" in tool else schema
                function["parameters"] = schema or {"type": "object", "properties": {}}
                functions.append({"type": "function", "function": function})
    return functions


def _about(source: Source, format: str) -> Json:
    info = source.info
    return {"id": info.id, "owner": info.owner, "title": info.title, "metadata": info.metadata, "format": format}


def write_history(source: Source, format: FormatName, out: Write) -> int:
    """A provider's request is mended as a whole, so the conversation has to be in memory."""
    messages = [entry.message for page in source.pages for entry in page.entries]
    out(exact_json(_about(source, format) | registry.write(format, messages)) + b"\n")
    return 1


def write_anda(source: Source, summary: Summary | None, out: Write) -> int:
    out(exact_json(_about(source, "anda") | {"messages": []})[:-2])
    items, covered = Items(out), 0
    for page in source.pages:
        messages = [entry.message for entry in page.entries]
        covered += sum(entry.position <= summary.through for entry in page.entries) if summary else 0
        if summary and not covered and not items.count:  # Every message that the summary covers was pruned.
            messages.insert(0, summary_message(summary.text))
        items.begin()
        out(exact_json(registry.write("anda", messages)["messages"])[1:-1])
    if summary and not items.count:
        items.add(registry.write("anda", [summary_message(summary.text)])["messages"][0])
    # An import numbers the messages afresh, without the gaps that a prune left.
    rest = {"summary": {"text": summary.text, "through": covered - 1}} if summary and covered else None
    out((b"]," + exact_json(rest)[1:] if rest else b"]}") + b"\n")
    return 1


def write_ui_messages(source: Source, out: Write) -> int:
    """Each message has the id of its entry, and each tool part the state that its call's status gives."""
    out(opening(_about(source, "ui-message"), "messages"))
    writer, messages, parts = Writer("ui-message"), Items(out), Items(out)
    last: Json | None = None
    for page in source.pages:
        for entry in page.entries:
            calls = (page.calls.get((entry.position, index)) for index in range(len(entry.message.content)))
            writer.add(entry.message, entry.id, {index: call.status for index, call in enumerate(calls) if call})
        # One turn can be longer than a page, so a message stays open until the next begins.
        for message in writer.taken():
            if message is not last:
                out(_ending(last))
                messages.begin()
                out(opening({key: message[key] for key in ("id", "role") if key in message}, "parts"))
                last, parts = message, Items(out)
            for part in message["parts"]:
                parts.add(part)
            message["parts"].clear()
    out(_ending(last) + b"]}\n")
    return 1


def _ending(message: dict[str, Any] | None) -> bytes:
    if message is None:
        return b""
    return closing({key: value for key, value in message.items() if key not in ("id", "role", "parts")})


_KEYS = ("role", "name", "content", "tool_calls", "tool_call_id", "function_call", "weight")
"""OpenAI refuses a file whose messages have any other key."""


def write_example(source: Source, out: Write) -> int:
    """An example ends with the assistant's message, so a conversation with none gives no example."""
    items, held = Items(out), []
    for message in _messages(source):
        held.append({key: value for key, value in message.items() if key in _KEYS})
        if message["role"] == "assistant":
            out(b"" if items.count else opening({}, "messages"))
            for one in held:
                items.add(one)
            held.clear()
    if not items.count:
        return 0
    tools = as_functions(source.tools)
    out(closing({"tools": tools} if tools else {}) + b"\n")
    return 1


def _messages(source: Source) -> Iterator[Json]:
    """The messages as a window sends them, so that every call is followed by an output."""
    system = source.system
    for page in source.pages:
        messages = [_without_compaction(entry.message) for entry in page.entries]
        yield from fit(messages, None, format="openai-chat", system=system).request["messages"]
        system = None


def _without_compaction(message: Message) -> Message:
    """Remove a compaction, since it would make the window leave out the messages before it."""
    return replace(message, content=[part for part in message.content if not is_compaction(part)])


ATIF_VERSION = "ATIF-v1.7"
"""The first that can embed a sub-agent's trajectory."""
_WRITTEN_ANEW = ("schema_version", "session_id", "trajectory_id", "agent")
_TOTALLED = ("prompt_tokens", "completion_tokens", "cached_tokens")


def write_atif(source: Source, out: Write) -> int:
    count = 0
    for one in _with_messages([source]):
        count += _trajectory(one, one.info.id, out)
        out(b"\n")
    return count


def _with_messages(sources: list[Source]) -> list[Source]:
    """Replace each conversation that has no messages with its children, since a trajectory must have a step."""
    return [
        one for source in sources for one in ([source] if source.info.messages else _with_messages(source.children()))
    ]


def _trajectory(source: Source, id: str, out: Write) -> int:
    info, children = source.info, _with_messages(source.children())
    helpers: dict[str | None, list[Json]] = {}
    for child in children:
        call = child.info.parent_call if child.info.parent == info.id else None
        helpers.setdefault(call, []).append({"trajectory_id": _embedded_id(child, source)})
    out(opening({"schema_version": ATIF_VERSION, "session_id": info.id, "trajectory_id": id}, "steps"))
    steps, totals, model = Items(out), Counter[str](), None
    is_imported = _is_imported(info.metadata or {})
    for step in _steps(source, helpers):
        steps.add({"step_id": steps.count + 1, **(_with_imported_metrics(step) if is_imported else step)})
        totals.update({f"total_{key}": count for key, count in field(step, "metrics").items() if key in _TOTALLED})
        model = model or step.get("model_name")
    count, embedded = 1, Items(out)
    out(b'],"subagent_trajectories":[' if children else b"")
    for child in children:
        embedded.begin()
        count += _trajectory(child, _embedded_id(child, source), out)
    extra = _given(title=info.title) | _extra(info.metadata or {})
    metrics = {**totals, "total_steps": steps.count}
    # The imported totals, such as the cost, hold as long as the conversation has not gone on.
    imported = field(extra, "final_metrics") if is_imported else {}
    if imported and all(imported.get(key, count) == count for key, count in metrics.items()):
        metrics = extra.pop("final_metrics") | metrics
    out(closing(_given(agent=_agent(source, model), final_metrics=metrics, extra=extra)))
    return count


def _embedded_id(child: Source, parent: Source) -> str:
    """An import takes this as the child's name, so the name is what gives the same child again."""
    return (child.info.parent == parent.info.id and child.info.child_name) or child.info.id


def _is_imported(metadata: Json) -> bool:
    return str(metadata.get("schema_version")).startswith("ATIF")


def _with_imported_metrics(step: Json) -> Json:
    """An import keeps the metrics that are no token counts, such as the cost, in the message's metadata."""
    extra = dict(field(step, "extra"))
    if step["source"] != "agent" or not field(extra, "metrics") or extra["metrics"].keys() - {"cost_usd", "extra"}:
        return step
    metrics = field(step, "metrics") | extra.pop("metrics")
    return {key: value for key, value in step.items() if key != "extra"} | _given(metrics=metrics, extra=extra)


def _given(**keys: Any) -> Json:
    return {key: value for key, value in keys.items() if value}


def _extra(metadata: Json) -> Json:
    """The trajectory's ``extra``. Metadata that was imported from ATIF has an ``extra`` already, which is merged in."""
    is_imported = _is_imported(metadata)
    kept = {key: value for key, value in metadata.items() if not (is_imported and key in _WRITTEN_ANEW)}
    return field(kept, "extra") | {
        key: value for key, value in kept.items() if key != "extra" or not isinstance(value, dict)
    }


def _agent(source: Source, model: str | None) -> Json:
    known = field(source.info.metadata, "agent")
    name, version = (text_or_none(known.get(key)) for key in ("name", "version"))
    named = {"name": name or source.info.child_name or "unknown", "version": version or "unknown"}
    return named | _given(model_name=model, tool_definitions=as_functions(source.tools), extra=field(known, "extra"))


def _steps(source: Source, helpers: dict[str | None, list[Json]]) -> Iterator[Json]:
    for message in source.system or ():
        yield {"source": "system", "message": _content(message.content)}
    ids: set[str] = set()
    for page in source.pages:
        answers = {call.output for call in page.calls.values()}
        held = {entry.position: entry.message for entry in page.entries}
        steps: list[Json] = []
        for entries in _replies_joined(page.entries):
            role = entries[0].message.role
            placed = [((e.position, index), part) for e in entries for index, part in enumerate(e.message.content)]
            said = [part for _, part in placed if type(part) is not ToolOutput]
            outputs = [part for place, part in placed if type(part) is ToolOutput and place not in answers]
            results = [_result(output, bool(output.is_error)) for output in outputs if not is_interim(output)]
            if role == "assistant":
                calls = [(place, part) for place, part in placed if type(part) is ToolCall]
                steps.append(_reply(entries) | _exchanges(calls, page, held, helpers, ids))
            elif role == "tool":
                results += [{"content": _content(said)}] if said else []
            elif said or not placed:
                steps.append(_step(entries, "system" if role == "system" else "user", said))
            if results:  # A result that answers no call becomes an observation of the step before it.
                steps += [] if steps else [_step(entries, "system", [])]
                steps[-1].setdefault("observation", {"results": []})["results"] += results
        yield from steps


def _replies_joined(entries: list[Entry]) -> list[list[Entry]]:
    """Group the messages of each reply, since some formats split a reply and ATIF makes it one step."""
    groups: list[list[Entry]] = []
    for entry in entries:
        last = groups[-1][-1].message if groups else None
        if last and last.role == entry.message.role == "assistant" and not (last.stop_reason or last.usage):
            groups[-1].append(entry)
        else:
            groups.append([entry])
    return groups


def _step(entries: list[Entry], who: str, parts: list[Part]) -> Json:
    metadata = {key: value for entry in entries for key, value in (entry.message.metadata or {}).items()}
    step = {"timestamp": entries[0].created_at.isoformat(), "source": who, "message": _content(parts)}
    return step | _given(extra=_extra(metadata))


def _reply(entries: list[Entry]) -> Json:
    messages = [entry.message for entry in entries]
    hidden = (ToolCall, ToolOutput, Reasoning, AnyPart)
    step = _step(entries, "agent", [part for one in messages for part in one.content if not isinstance(part, hidden)])
    if usage := messages[-1].usage:
        counts = usage.input_tokens, usage.output_tokens, usage.cache_read_tokens
        written = _given(cache_creation_input_tokens=usage.cache_write_tokens)
        step["metrics"] = dict(zip(_TOTALLED, counts, strict=True)) | _given(extra=written)
    model = next(filter(None, (message.model for message in messages)), None)
    return step | _given(model_name=model, reasoning_content="\n\n".join(filter(None, map(Message.thoughts, messages))))


def _exchanges(
    calls: list[tuple[Place, ToolCall]],
    page: Page,
    messages: dict[int, Message],
    helpers: dict[str | None, list[Json]],
    ids: set[str],
) -> Json:
    """A step holds the outputs for its calls, however late they came."""
    written, results = [], []
    for place, call in calls:
        ref = make_ref(*place)
        id = call.call_id if call.call_id and call.call_id not in ids else f"call_{ref}"
        ids.add(id)
        written.append({"tool_call_id": id, "function_name": call.name, "arguments": as_object(call.args)})
        result, known = _given(subagent_trajectory_ref=helpers.get(ref)), page.calls.get(place)
        output = messages[known.output[0]].content[known.output[1]] if known and known.output else None
        if known and type(output) is ToolOutput:
            result = _result(output, known.status == "error") | result
        results += [{"source_call_id": id, **result}] if result else []
    return _given(tool_calls=written, observation=_given(results=results))


def _result(output: ToolOutput, failed: bool) -> Json:
    content = _content(output_parts(output) or [Text(output_text(output))])
    return {"content": content} | _given(extra=_given(is_error=failed))


def _content(parts: list[Part]) -> str | list[Json]:
    written: list[Json] = []
    for part in parts:
        if isinstance(part, (FileData, InlineData)) and part.mime_type in IMAGE_TYPES:
            written.append({"type": "image", "source": {"media_type": part.mime_type, "path": write_url(part)}})
        elif text := (type(part) is AnyPart and words_in(part.value)) or readable(part):
            written.append({"type": "text", "text": text})
    return written if any("source" in one for one in written) else "\n\n".join(one["text"] for one in written)
