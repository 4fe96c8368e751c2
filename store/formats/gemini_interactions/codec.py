"""How Google's Interactions API is spelled. Each step is one message."""

import base64
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from store.errors import InvalidArgument, InvalidMessage
from store.formats.codec import BlockFold, Codec, count_of, merged
from store.formats.content import (
    as_bytes,
    cited_blocks,
    first_text,
    guess_type_of_url,
    parse_arguments,
    read_base64,
    read_citations,
    read_sections,
    write_base64,
    write_sections,
)
from store.formats.extras import as_read, lossless, note, noted, rest, restored
from store.formats.google import UsageKeys, read_usage
from store.formats.streams import extend, fields_of, grow, index_in, is_error, update
from store.model.json import Json, as_text, copied, field, is_text, objects, present, text_or_none
from store.model.message import Message, Usage
from store.model.parts import (
    AnyPart,
    Citation,
    File,
    FileData,
    InlineData,
    Part,
    Reasoning,
    Text,
    ToolCall,
    ToolOutput,
    describe,
    output_parts,
)

CONTENT_TYPES = ("text", "image", "audio", "video", "document")

# Streams.

_THOUGHTS = ("thought_summary", "thought_signature")
_SHOWN_AS_THEY_COME = ("model_output", "thought", "function_call")


class InteractionsFold(BlockFold):
    """The SDK continues a long reply in further requests on one stream. Each counts its own steps and usage."""

    def __init__(self, codec: Codec) -> None:
        super().__init__(codec)
        self._usages: list[Json] = [{}]

    def is_error(self, event: Json) -> bool:
        return event.get("event_type") == "error" or is_error(event)

    def take(self, event: Json) -> None:
        kind, index, interaction = event.get("event_type"), index_in(event, "index"), field(event, "interaction")
        if kind == "step.delta":
            delta = field(event, "delta")
            if index not in self._by_index and delta.get("type") in (*CONTENT_TYPES, *_THOUGHTS):
                self._start(index, {"type": "thought" if delta["type"] in _THOUGHTS else "model_output"})
            if index in self._by_index:
                _take_delta(self._by_index[index].body, delta)
        elif kind == "step.start":
            self._start(index, field(event, "step"))
        elif kind == "step.stop":
            self._stop(index)
        elif kind == "interaction.created":
            self.has_ended, self._by_index = False, {}
            self._usages.append({})
        elif kind == "interaction.completed":
            self.has_ended, self._response["status"] = True, text_or_none(interaction.get("status"))
            for at, step in enumerate([] if self._by_index else objects(interaction.get("steps"))):
                self._start(at, step)
        if interaction:
            update(self._response, {key: interaction.get(key) or None for key in ("id", "model")})
        usage = field(interaction, "usage") or field(event, "usage") or field(event.get("metadata"), "total_usage")
        if usage:
            self._usages[-1] = copied(usage)

    def response(self) -> Json:
        steps = []
        for step, is_whole in self._built():
            kind, key = step.get("type"), _content_key(step)
            step = step if is_whole else present(step, "signature")
            if type(arguments := step.get("arguments")) is str:
                step["arguments"] = parse_arguments(arguments)
            if kind in _SHOWN_AS_THEY_COME:
                if step.get(key) is not None:
                    step[key] = _with_files_joined(objects(step[key]))
                steps += [step] if kind != "model_output" or step.get(key) else []
            elif is_whole and kind not in ("user_input", "system_input"):  # Those repeat the request.
                steps.append(step)
        return {**copied(self._response), "steps": steps, "usage": _summed(self._usages)}


def _content_key(step: Json) -> str:
    return "summary" if step.get("type") == "thought" else "content"


def _take_delta(step: Json, delta: Json) -> None:
    kind = text_or_none(delta.get("type"))
    if kind in CONTENT_TYPES:
        _add_block(step, delta)
    elif kind == "thought_summary":
        _add_block(step, field(delta, "content"))
    elif kind == "thought_signature":
        grow(step, "signature", delta.get("signature"))
    elif kind == "arguments_delta":
        grow(step, "arguments", delta.get("arguments") or None)
    elif kind in ("text_annotation_delta", "image_annotation_delta"):
        blocks = reversed(objects(step.get(_content_key(step))))
        block = next((block for block in blocks if block.get("type") == kind.partition("_")[0]), None)
        if block is not None and (annotations := objects(delta.get("annotations"))):
            extend(block, "annotations", annotations)
    elif kind == step.get("type"):  # A delta of one of Google's own tools has the fields of its step.
        update(step, delta)


def _add_block(step: Json, block: Json) -> None:
    blocks = step.get(key := _content_key(step))
    last = blocks[-1] if type(blocks) is list and blocks and type(blocks[-1]) is dict else {}
    if block.get("type") == last.get("type") == "text":
        grow(last, "text", block.get("text"))
    elif block:
        extend(step, key, [present(block)])


def _with_files_joined(blocks: list[Json]) -> list[Json]:
    """A file can come in many deltas, each in base64 of its own. Nothing marks a new image but its first bytes."""
    files: list[list[Json]] = []
    for block in blocks:
        first = files[-1][0] if files else {}
        is_alike = block.get("type") == first.get("type") and is_text(block.get("data"), first.get("data"))
        if is_alike and not (block.get("type") == "image" and block["data"][:4] == first["data"][:4]):
            files[-1].append(block)
        else:
            files.append([block])
    return [pieces[0] if len(pieces) == 1 else _joined(pieces) for pieces in files]


def _joined(pieces: list[Json]) -> Json:
    data = b"".join(as_bytes(piece["data"]) or b"" for piece in pieces)
    return {key: value for piece in pieces for key, value in piece.items()} | {"data": base64.b64encode(data).decode()}


def _summed(usages: list[Json]) -> Json:
    """The counts are added, and the lists of counts by modality are joined."""
    total: dict[str, Any] = {}
    for usage in usages:
        for key, count in usage.items():
            if type(count) in (int, list):
                total[key] = total[key] + copied(count) if type(total.get(key)) is type(count) else copied(count)
    return total


# Steps, requests and responses.


STEP = "$item"
"""Marks an `AnyPart` that is a whole step, and not content."""
_ROLES = {"user_input": "user", "model_output": "assistant", "system_input": "system"}
_STEP_TYPES = {role: kind for kind, role in _ROLES.items()}
_FOR_THE_REQUEST = "$request"
"""On a written step, until the request is made: the short form in which its message was the whole input."""
_UNSTORED = {"store": False}
_USAGE_KEYS = {
    "input_tokens": UsageKeys(
        ("total_input_tokens", "total_tool_use_tokens"), ("input_tokens_by_modality", "tool_use_tokens_by_modality")
    ),
    "output_tokens": UsageKeys(("total_output_tokens", "total_thought_tokens"), ("output_tokens_by_modality",)),
    "cache_read_tokens": UsageKeys(("total_cached_tokens",), ("cached_tokens_by_modality",)),
}


class InteractionsCodec(Codec):
    history_key = "input"
    has_system_key = True
    fold_type = InteractionsFold
    system_argument = "system_instruction"
    history_arguments = ("previous_interaction_id", "continuation_token", "cached_content")
    counted_arguments = ("response_format",)

    def read(self, data: Any) -> list[Message]:
        return self.read_request({"input": data}) if isinstance(data, str) else super().read(data)

    def is_request(self, data: Json) -> bool:
        return "type" not in data and super().is_request(data)

    def is_response(self, data: Json) -> bool:
        """One that failed may have no steps. OpenAI's responses have a status too, beside their ``output``."""
        has_only_a_status = is_text(data.get("status")) and data.keys().isdisjoint(("output", "outputs", "event_type"))
        return "type" not in data and (isinstance(data.get("steps"), list) or has_only_a_status)

    def is_prelude(self, event: Any) -> bool:
        return fields_of(event).get("event_type") in ("interaction.created", "interaction.status_update")

    def read_request(self, request: Json) -> list[Message]:
        prompt, history = self._system_in(request, str, "text"), self.as_json(request["input"])
        system = [] if prompt is None else [Message("system", prompt, origin=self.name)]
        content: list[Any]
        if isinstance(history, str):
            content, form = [{"type": "text", "text": history}], "text"
        elif _is_content(history):
            content, form = [history], "one"
        elif isinstance(history, (list, tuple)) and history and all(map(_is_content, map(self.as_json, history))):
            content, form = list(history), "list"
        else:
            return system + super().read_request(request)
        [message] = self.read_message({"type": "user_input", "content": content})
        return [*system, noted(message, {"$bare": form})]

    def read_response(self, data: Json) -> list[Message]:
        steps = objects([self.as_json(step) for step in data["steps"]]) if isinstance(data.get("steps"), list) else []
        messages = [self.read_message(step)[0] for step in steps if is_text(step.get("type"))]
        model = text_or_none(data.get("model"))
        messages = [replace(message, model=model) if message.role == "assistant" else message for message in messages]
        if not messages or messages[-1].role in ("user", "system"):
            messages.append(Message("assistant", origin=self.name))
        last = replace(
            messages[-1],
            model=model,
            usage=_read_usage(field(data, "usage"), model),
            stop_reason=text_or_none(data.get("status")) or "completed",
            response_id=text_or_none(data.get("id")) or None,  # An interaction that is not stored has an empty one.
        )
        return [*messages[:-1], last]

    def read_reply(self, response: Any) -> list[Message]:
        """A response may repeat the input that it answers, which is stored already."""
        return [message for message in super().read_reply(response) if message.role not in ("user", "system")]

    def read_message(self, data: Json) -> list[Message]:
        if not isinstance(kind := data.get("type"), str):
            raise InvalidMessage("it is no step, since it has no type")
        if kind in CONTENT_TYPES:
            return [Message("user", _read_content(data), origin=self.name)]
        lists = [key for key in ("content", "summary", "result") if isinstance(data.get(key), (list, tuple))]
        data = {**data, **{key: list(map(self.as_json, data[key])) for key in lists}}
        if kind not in _ROLES:
            return [Message("tool" if kind == "function_result" else "assistant", _read_step(data), origin=self.name)]
        if data.get("content") is not None and "content" not in lists:
            raise InvalidMessage("its content must be a list")
        extra = rest(data, ("type", "content") if "content" in lists else ("type",))
        extra |= {} if "content" in lists else {"$omit": ["content"]}
        extra |= {"$role": kind} if kind == "system_input" else {}
        parts = [part for block in data.get("content") or () for part in _read_content(block)]
        return [Message(_ROLES[kind], parts, origin=self.name, extra=extra or None)]

    def write_message(self, message: Message) -> list[Any]:
        steps: list[Any] = []
        run: list[Part] = []
        for part in message.content:
            if isinstance(part, (ToolCall, ToolOutput, Reasoning)) or note(part, STEP):
                steps += [_write_run(message, run)] if run else []
                steps.append(as_read(part, _step))
                run = []
            elif type(at := note(part, "$summary")) is int and steps and steps[-1].get("type") == "thought":
                summary = objects(steps[-1].get("summary"))
                steps[-1]["summary"] = [*summary[:at], as_read(part, _content), *summary[at:]]
            else:
                run.append(part)
        return [*steps, _write_run(message, run)] if run or not steps else steps

    def write_request(self, apart: list[Message], entries: list[Any]) -> Json:
        texts = [describe(part) for message in apart for part in message.content]
        request: Json = {"system_instruction": "\n\n".join(texts)} if apart else {}
        forms = [step.pop(_FOR_THE_REQUEST) for step in entries if _FOR_THE_REQUEST in step]
        match forms, entries:
            case ["text"], [{"content": [{"text": text}]}]:
                return request | {"input": text}
            case ["one"], [{"content": [block]}]:
                return request | {"input": block}
            case ["list"], [{"content": blocks}]:
                return request | {"input": blocks}
        return request | {"input": entries}

    def write_tool(self, name: str, description: str, schema: Json) -> Json:
        return {"type": "function", **super().write_tool(name, description, schema)}

    def check_arguments(self, argument: Callable[[str], Any]) -> None:
        for name in ("store", "background"):
            if argument(name):
                raise InvalidArgument(
                    f"With {name}, Google would keep a copy of the history, which no redaction or erasure can reach. "
                    "Leave it out: each request is sent with store=False."
                )

    def call_arguments(self, request: Json, arguments: Json) -> Json:
        """Google keeps every interaction unless it is told not to. In the SDK, ``extra_body`` overrides the rest."""
        call, overrides = merged(request, arguments) | _UNSTORED, arguments.get("extra_body") or {}
        return call | {"extra_body": {**overrides, **_UNSTORED}} if "store" in overrides else call


def _read_usage(counts: Json, model: str | None) -> Usage | None:
    tools = objects(counts.get("grounding_tool_count"))
    queries = sum(count_of(tool.get("count")) for tool in tools if tool.get("type") == "google_search")
    return read_usage(counts, _USAGE_KEYS, queries, model) if counts else None


# Content: text with its citations, and files.


def _is_content(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") in CONTENT_TYPES


def _read_content(block: Any) -> list[Part]:
    part: Part | None = None
    citations: list[Part] = []
    match block:
        case {"type": "text", "text": str(text)}:
            part = Text(text)
            if all(str(native.get("type")).endswith("_citation") for native in objects(block.get("annotations"))):
                citations = read_citations(block, "annotations", _read_citation)
            if citations:
                block = {key: value for key, value in block.items() if key != "annotations"}
        case {"type": "image" | "audio" | "video" | "document"}:
            part = _read_file(block)
    return [lossless(part, block, _content), *citations]


def _read_citation(annotation: Json) -> Citation:
    uri = first_text(annotation, "url", "document_uri")
    resource_id = first_text(annotation, "place_id") or uri or first_text(annotation, "file_name")
    return Citation(resource_id, first_text(annotation, "title", "file_name", "name") or resource_id, uri)


def _read_file(block: Json) -> File | None:
    kind, uri = block["type"], text_or_none(block.get("uri"))
    mime_type, notes = text_or_none(block.get("mime_type")), dict[str, Any]()
    if mime_type is None:
        guess, notes["$guessed"] = guess_type_of_url(uri or ""), True
        mime_type = guess if guess and _kind_of(guess) == kind else f"{kind}/*".replace("document", "application")
    if _kind_of(mime_type) != kind:
        notes["$kind"] = kind
    file = read_base64(mime_type, block.get("data")) if uri is None else FileData(uri, mime_type)
    return None if file is None else noted(file, notes)


def _kind_of(mime_type: str | None) -> str:
    family = (mime_type or "").partition("/")[0]
    return family if family in ("image", "audio", "video") else "document"


def _content(part: Part) -> Json:
    if not isinstance(part, File):
        return {"type": "text", "text": part.text if type(part) is Text else describe(part)}
    block: Json = {"type": note(part, "$kind") or _kind_of(part.mime_type)}
    if part.mime_type is not None and not part.mime_type.endswith("/*") and not note(part, "$guessed"):
        block["mime_type"] = part.mime_type
    return block | ({"data": write_base64(part)} if isinstance(part, InlineData) else {"uri": part.file_uri})


def _blocks(parts: list[Part]) -> list[Any]:
    return cited_blocks(parts, _content, "annotations")


def _write_run(message: Message, parts: list[Part]) -> Json:
    """One step for neighbouring parts that are not steps themselves."""
    step = restored({"type": _STEP_TYPES.get(message.role, "user_input"), "content": _blocks(parts)}, message.extra)
    return {**step, _FOR_THE_REQUEST: form} if (form := note(message, "$bare")) else step


# The steps that are one part: thoughts, calls and results. Those of Google's own tools stay as they are.


def _read_step(step: Json) -> list[Part]:
    part: Part | None = None
    images: list[Part] = []
    bare = step
    match step:
        case {"type": "function_call", "name": str(name)}:
            args = step.get("arguments")
            part = ToolCall(name, {} if args is None else args, text_or_none(step.get("id")))
        case {"type": "function_result"}:
            part = _read_output(step)
        case {"type": "thought"}:
            summary = objects(step.get("summary"))
            sections = [block for block in summary if "text" in block]
            part = read_sections([block["text"] for block in sections])
            if len(sections) < len(summary) and summary == step["summary"]:
                bare = {**step, "summary": sections}
                images = [
                    noted(_read_content(block)[0], {"$summary": at})
                    for at, block in enumerate(summary)
                    if "text" not in block
                ]
    part = lossless(part, bare, _step)
    return [AnyPart(step, extra={STEP: True})] if type(part) is AnyPart else [part, *images]


def _read_output(step: Json) -> ToolOutput:
    value, notes = step.get("result"), None
    if value and objects(value) == value and all(block.get("type") in (*CONTENT_TYPES, "function") for block in value):
        value = [part for block in value for part in _read_content(block)]
    elif value is None:
        value = ""
    elif not isinstance(value, str):
        notes = {"$value": True}
    failed = step["is_error"] if type(step.get("is_error")) is bool else None
    return ToolOutput(first_text(step, "name"), value, failed, text_or_none(step.get("call_id")), extra=notes)


def _step(part: Part) -> Json:
    if type(part) is ToolCall:
        step = present({"type": "function_call", "id": part.call_id, "name": part.name})
        return step | {"arguments": copied(part.args)}
    if type(part) is ToolOutput:
        fields = {"call_id": part.call_id, "name": part.name or None, "is_error": part.is_error}
        step = {"type": "function_result", **present(fields)}
        if held := output_parts(part):
            return step | {"result": _blocks(held)}
        return step | {"result": copied(part.output) if note(part, "$value") else as_text(part.output)}
    summary = [{"type": "text", "text": text} for text in write_sections(part)]
    return {"type": "thought", "summary": summary} if summary else {"type": "thought"}
