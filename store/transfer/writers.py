"""A conversation as a line of an export: a history in some format, a fine-tuning example, or an ATIF trajectory."""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from itertools import chain, groupby
from typing import Any

import msgspec
from msgspec.structs import replace

from store.formats import registry
from store.formats.content import IMAGE_TYPES, as_object, write_url
from store.formats.definitions import functions_in
from store.formats.extras import is_compaction
from store.formats.registry import FormatName
from store.formats.translation import summary_message, words_in
from store.formats.ui_message import UIMessageWriter
from store.model.json import Json, field, present, text_or_none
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
from store.model.reports import CallLink
from store.model.results import ConversationInfo, Entry
from store.model.steps import Place, Summary, make_ref
from store.transfer.output import MOST_NESTED, LazyObject, Members
from store.transfer.sources.atif import TOKEN_COUNTS, is_atif
from store.window.fit import fit

_FINE_TUNING_KEYS = ("role", "name", "content", "tool_calls", "tool_call_id", "function_call", "weight")
"""OpenAI refuses a file whose messages have any other key."""
_ATIF_VERSION = "ATIF-v1.7"
"""The first that can embed a sub-agent's trajectory."""
_WRITTEN_ANEW = ("schema_version", "session_id", "trajectory_id", "agent")


class MessagePage(msgspec.Struct, frozen=True):
    """Messages of the current path. A reply is never split between pages, nor a call from its output."""

    entries: list[Entry]
    calls: dict[Place, CallLink]


class PagedConversation(msgspec.Struct, frozen=True):
    """A stored conversation that is read a page at a time, so that its length costs no memory."""

    info: ConversationInfo
    pages: Iterator[MessagePage]
    system: list[Message] | None
    """The system prompt of the newest recorded window. It stood in the place of the leading system messages."""
    tools: list[Any]
    """The definitions of that window, or else those of the file that the conversation was imported from."""
    summary: Callable[[], Summary | None]
    children: Callable[[], list["PagedConversation"]]


def history(conversation: PagedConversation, format: FormatName) -> Members:
    """A provider's request is repaired as a whole, so the conversation has to be in memory."""
    messages = [entry.message for page in conversation.pages for entry in page.entries]
    return (_heading(conversation, format) | registry.write(format, messages)).items()


def _heading(conversation: PagedConversation, format: str) -> Json:
    info = conversation.info
    return {"id": info.id, "owner": info.owner, "title": info.title, "metadata": info.metadata, "format": format}


def anda_history(conversation: PagedConversation) -> Members:
    # An import numbers the messages afresh, without the gaps that a prune left, so those of the summary are counted.
    summary, covered = conversation.summary(), 0

    def batches() -> Iterator[list[Message]]:
        nonlocal covered
        first_page = next(conversation.pages, MessagePage([], {}))
        if summary and all(entry.position > summary.through for entry in first_page.entries):
            yield [summary_message(summary.text)]  # Every message that the summary covers was pruned.
        for page in chain([first_page], conversation.pages):
            covered += sum(entry.position <= summary.through for entry in page.entries) if summary else 0
            yield [entry.message for entry in page.entries]

    yield from _heading(conversation, "anda").items()
    yield "messages", chain.from_iterable(registry.write("anda", batch)["messages"] for batch in batches())
    if summary and covered:
        yield "summary", {"text": summary.text, "through": covered - 1}


def ui_history(conversation: PagedConversation) -> Members:
    """Each message has the id of its entry, and each tool part the state that its call's status gives."""
    yield from _heading(conversation, "ui-message").items()
    yield "messages", (LazyObject(_ui_message(pieces)) for _, pieces in groupby(_ui_pieces(conversation), id))


def _ui_pieces(conversation: PagedConversation) -> Iterator[Json]:
    """A UI message is a whole turn, which can span pages. It is then yielded for each page, with that page's parts."""
    writer = UIMessageWriter("ui-message")
    for page in conversation.pages:
        for entry in page.entries:
            calls = (page.calls.get((entry.position, index)) for index in range(len(entry.message.content)))
            writer.add(entry.message, entry.id, {index: call.status for index, call in enumerate(calls) if call})
        for message in writer.taken():
            yield message
            message["parts"].clear()


def _ui_message(pieces: Iterator[Json]) -> Members:
    message = next(pieces)
    yield from ((key, message[key]) for key in ("id", "role") if key in message)
    yield "parts", (part for piece in chain([message], pieces) for part in piece["parts"])
    yield from ((key, value) for key, value in message.items() if key not in ("id", "role", "parts"))


def fine_tuning_example(conversation: PagedConversation) -> Members | None:
    """An example as OpenAI and most trainers take it. It ends with a reply, so a conversation with none gives none."""
    messages = _fine_tuning_messages(conversation)
    if (first := next(messages, None)) is None:
        return None
    return _filled(messages=chain([first], messages), tools=as_functions(conversation.tools)).items()


def _fine_tuning_messages(conversation: PagedConversation) -> Iterator[Json]:
    """The messages up to the last whole reply, as a window sends them, so that an output follows every call."""
    system, held_back = conversation.system, []
    for page in conversation.pages:
        messages = [_without_compaction(entry.message) for entry in page.entries]
        window, broken = fit(messages, None, format="openai-chat", system=system), _broken_off(messages)
        sources = zip(window.positions, window.messages, strict=True) if broken else iter(())
        replies = (at for at, sent in sources if sent.role == "assistant")
        for sent in window.request["messages"]:
            held_back.append({key: value for key, value in sent.items() if key in _FINE_TUNING_KEYS})
            if sent["role"] == "assistant" and next(replies, None) in broken:
                held_back[-1]["weight"] = 0
            elif sent["role"] == "assistant":
                yield from held_back
                held_back.clear()
        system = None


def _broken_off(messages: list[Message]) -> set[int]:
    """The indexes of replies that were cut off or refused, with those beside them that a window may join to them."""
    runs = (list(run) for _, run in groupby(range(len(messages)), lambda at: messages[at].role))
    return {at for run in runs if any(registry.broke_off(messages[at].stop_reason) for at in run) for at in run}


def _without_compaction(message: Message) -> Message:
    """Remove a compaction, since it would make the window leave out the messages before it."""
    return replace(message, content=[part for part in message.content if not is_compaction(part)])


def trajectories(conversation: PagedConversation) -> Iterator[Members]:
    """The conversation in Harbor's ATIF, with its children embedded. Write each before asking for the next."""
    waiting = deque(_with_messages([conversation]))
    while waiting:
        root = waiting.popleft()
        yield _trajectory(root, root.info.id, depth=1, too_deep=waiting)


def _with_messages(conversations: list[PagedConversation]) -> list[PagedConversation]:
    """Replace each conversation that has no messages with its children, since a trajectory must have a step."""
    kept, waiting = [], conversations[::-1]
    while waiting:
        if (conversation := waiting.pop()).info.messages:
            kept.append(conversation)
        else:
            waiting += reversed(conversation.children())
    return kept


def _trajectory(conversation: PagedConversation, id: str, *, depth: int, too_deep: deque[PagedConversation]) -> Members:
    info, children = conversation.info, _with_messages(conversation.children())
    if depth == MOST_NESTED:
        too_deep += children
        children = []
    sub_agents: dict[str | None, list[Json]] = {}
    for child in children:
        call = child.info.parent_call if child.info.parent == info.id else None
        sub_agents.setdefault(call, []).append({"trajectory_id": _embedded_id(child, conversation)})
    was_atif = is_atif(info.metadata or {})
    totals, step_count, model = Counter[str](), 0, None

    def counted_steps() -> Iterator[Json]:
        nonlocal step_count, model
        for step_count, step in enumerate(_steps(conversation, sub_agents), 1):
            yield {"step_id": step_count, **(_with_imported_metrics(step) if was_atif else step)}
            counts = field(step, "metrics")
            totals.update({f"total_{key}": counts[key] for key in TOKEN_COUNTS if key in counts})
            model = model or step.get("model_name")

    yield from {"schema_version": _ATIF_VERSION, "session_id": info.id, "trajectory_id": id}.items()
    yield "steps", counted_steps()
    if children:
        embedded = (
            _trajectory(child, _embedded_id(child, conversation), depth=depth + 1, too_deep=too_deep)
            for child in children
        )
        yield "subagent_trajectories", map(LazyObject, embedded)
    extra = _filled(title=info.title) | _extra(info.metadata or {})
    metrics = {**totals, "total_steps": step_count}
    # The imported totals, such as the cost, hold as long as the conversation has not gone on.
    imported = field(extra, "final_metrics") if was_atif else {}
    if imported and all(imported.get(key, count) == count for key, count in metrics.items()):
        metrics = extra.pop("final_metrics") | metrics
    yield from _filled(agent=_agent(conversation, model), final_metrics=metrics, extra=extra).items()


def _embedded_id(child: PagedConversation, parent: PagedConversation) -> str:
    """An import takes this as the child's name, so the name is what gives the same child again."""
    return (child.info.parent == parent.info.id and child.info.child_name) or child.info.id


def _with_imported_metrics(step: Json) -> Json:
    """An import keeps the metrics that are no token counts, such as the cost, in the message's metadata."""
    extra = dict(field(step, "extra"))
    if step["source"] != "agent" or not field(extra, "metrics") or extra["metrics"].keys() - {"cost_usd", "extra"}:
        return step
    metrics = field(step, "metrics") | extra.pop("metrics")
    return {key: value for key, value in step.items() if key != "extra"} | _filled(metrics=metrics, extra=extra)


def _extra(metadata: Json) -> Json:
    """The trajectory's ``extra``. Metadata that was imported from ATIF has an ``extra`` already, which is merged in."""
    kept = {key: value for key, value in metadata.items() if not (key in _WRITTEN_ANEW and is_atif(metadata))}
    imported: Json = kept.pop("extra") if isinstance(kept.get("extra"), dict) else {}
    return imported | kept


def _agent(conversation: PagedConversation, model: str | None) -> Json:
    imported = field(conversation.info.metadata, "agent")
    name, version = (text_or_none(imported.get(key)) for key in ("name", "version"))
    agent = {"name": name or conversation.info.child_name or "unknown", "version": version or "unknown"}
    tools = as_functions(conversation.tools)
    return agent | _filled(model_name=model, tool_definitions=tools, extra=field(imported, "extra"))


def _steps(conversation: PagedConversation, sub_agents: dict[str | None, list[Json]]) -> Iterator[Json]:
    for message in conversation.system or ():
        yield {"source": "system", "message": _content(message.content)}
    call_ids: set[str] = set()
    for page in conversation.pages:
        paired_outputs = {call.output for call in page.calls.values()}
        messages = {entry.position: entry.message for entry in page.entries}
        steps: list[Json] = []
        for entries in _replies_joined(page.entries):
            role = entries[0].message.role
            parts = [((entry.position, at), part) for entry in entries for at, part in enumerate(entry.message.content)]
            said = [part for _, part in parts if type(part) is not ToolOutput]
            outputs = [part for place, part in parts if type(part) is ToolOutput and place not in paired_outputs]
            results = [_result(output, bool(output.is_error)) for output in outputs if not is_interim(output)]
            if role == "assistant":
                calls = [(place, part) for place, part in parts if type(part) is ToolCall]
                steps.append(_reply(entries) | _exchanges(calls, page, messages, sub_agents, call_ids))
            elif role == "tool":
                results += [{"content": _content(said)}] if said else []
            elif said or not parts:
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


def _step(entries: list[Entry], source: str, parts: list[Part]) -> Json:
    metadata = {key: value for entry in entries for key, value in (entry.message.metadata or {}).items()}
    step = {"timestamp": entries[0].created_at.isoformat(), "source": source, "message": _content(parts)}
    return step | _filled(extra=_extra(metadata))


def _reply(entries: list[Entry]) -> Json:
    messages = [entry.message for entry in entries]
    hidden = (ToolCall, ToolOutput, Reasoning, AnyPart)
    parts = [part for message in messages for part in message.content]
    step = _step(entries, "agent", [part for part in parts if not isinstance(part, hidden)])
    if usage := messages[-1].usage:
        counts = usage.input_tokens, usage.output_tokens, usage.cache_read_tokens
        cache_writes = _filled(cache_creation_input_tokens=usage.cache_write_tokens)
        step["metrics"] = dict(zip(TOKEN_COUNTS, counts, strict=True)) | _filled(extra=cache_writes)
    model = next(filter(None, (message.model for message in messages)), None)
    thoughts = "\n\n".join(filter(None, map(Message.thoughts, messages)))
    return step | _filled(model_name=model, reasoning_content=thoughts)


def _exchanges(
    calls: list[tuple[Place, ToolCall]],
    page: MessagePage,
    messages: dict[int, Message],
    sub_agents: dict[str | None, list[Json]],
    call_ids: set[str],
) -> Json:
    """A step holds the outputs for its calls, however late they came."""
    tool_calls, results = [], []
    for place, call in calls:
        ref = make_ref(*place)
        id = call.call_id if call.call_id and call.call_id not in call_ids else f"call_{ref}"
        call_ids.add(id)
        tool_calls.append({"tool_call_id": id, "function_name": call.name, "arguments": as_object(call.args)})
        result, outcome = _filled(subagent_trajectory_ref=sub_agents.get(ref)), page.calls.get(place)
        output = messages[outcome.output[0]].content[outcome.output[1]] if outcome and outcome.output else None
        if outcome and type(output) is ToolOutput:
            result = _result(output, outcome.status == "error") | result
        results += [{"source_call_id": id, **result}] if result else []
    return _filled(tool_calls=tool_calls, observation=_filled(results=results))


def _result(output: ToolOutput, failed: bool) -> Json:
    content = _content(output_parts(output) or [Text(output_text(output))])
    return {"content": content} | _filled(extra=_filled(is_error=failed))


def _content(parts: list[Part]) -> str | list[Json]:
    blocks: list[Json] = []
    for part in parts:
        if isinstance(part, (FileData, InlineData)) and part.mime_type in IMAGE_TYPES:
            blocks.append({"type": "image", "source": {"media_type": part.mime_type, "path": write_url(part)}})
        elif text := (type(part) is AnyPart and words_in(part.value)) or readable(part):
            blocks.append({"type": "text", "text": text})
    return blocks if any("source" in block for block in blocks) else "\n\n".join(block["text"] for block in blocks)


def as_functions(tools: list[Any]) -> list[Json]:
    """Definitions in any format's spelling, in OpenAI's. The tools that a provider runs are left out."""
    functions = (
        {"name": name, "description": description, "strict": strict, "parameters": schema}
        for name, description, schema, strict in chain.from_iterable(map(functions_in, tools))
    )
    return [{"type": "function", "function": present(function)} for function in functions]


def _filled(**members: Any) -> Json:
    """The members that are not empty."""
    return {key: value for key, value in members.items() if value}
