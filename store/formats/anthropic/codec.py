"""How Anthropic's Messages API is spelled."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from msgspec.structs import asdict

from store.errors import InvalidMessage
from store.formats.claude import read_usage
from store.formats.codec import BlockFold, Codec, StreamedBlock, bill_of, role_of, with_bill, withheld
from store.formats.content import (
    cited_blocks,
    first_text,
    is_image,
    parse_arguments,
    read_base64,
    read_citations,
    read_url,
    write_base64,
)
from store.formats.extras import RESPONSE_ONLY, lossless, note, noted, rest, restored
from store.formats.streams import as_event, extend, fields_of, grow, index_in, update
from store.model.json import Json, as_text, copied, field, objects, present, text_or_none
from store.model.message import Message, Usage
from store.model.parts import (
    INTERIM,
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
    any_type,
    describe,
    output_parts,
)
from store.tokens.media import PDF

# Content blocks.


def read_blocks(blocks: Iterable[Any], as_json: Callable[[Any], Any]) -> list[Part]:
    parts: list[Part] = []
    for block in map(as_json, blocks):
        part: Part | None = None
        cited: list[Part] = []
        match block:
            case {"type": "text", "text": str(text)}:
                part = Text(text)
                if "citations" in block and (cited := read_citations(block, "citations", _read_citation)):
                    block = {key: value for key, value in block.items() if key != "citations"}
            case {"type": "tool_use", "name": str(name)}:
                args = block.get("input")
                part = ToolCall(name, {} if args is None else args, text_or_none(block.get("id")))
            case {"type": "tool_result"}:
                content = block.get("content") or ""
                if isinstance(content, (list, tuple)):
                    content = read_blocks(content, as_json)
                    block = {**block, "content": write_blocks(content)}
                failed = block.get("is_error")
                notes: Json = {} if isinstance(content, (str, list)) else {"$value": True}
                if block.get("status") == "running":
                    notes[INTERIM] = True
                elif block.get("status") == "failed" and "is_error" not in block:
                    failed = notes["$failed"] = True
                call_id = text_or_none(block.get("tool_use_id"))
                is_error = failed if isinstance(failed, bool) else None
                part = ToolOutput("", content, is_error, call_id, extra=notes or None)
            case {"type": "thinking", "thinking": str(text)}:
                part = Reasoning(text)
            case {"type": "redacted_thinking"}:
                part = Reasoning("", extra={"$redacted": True})
            case {"type": "image" | "document" as kind, "source": dict(source)}:
                part = _read_source(kind, source)
        parts += [lossless(part, block, _block), *cited]
    return parts


def _read_source(kind: str, source: Json) -> File | None:
    usual = "image/*" if kind == "image" else None
    file: File | None = None
    match source:
        case {"type": "base64"}:
            file = read_base64(source.get("media_type"), source.get("data"))
        case {"type": "text", "media_type": str(mime_type), "data": str(text)}:
            file = InlineData(mime_type, text.encode("utf-8", "replace"), extra={"$text": True})
        case {"type": "url", "url": str(url)} if not url.startswith("data:"):
            file = read_url(url, usual) if usual else FileData(url, PDF)
        case {"type": "file", "file_id": str(file_id)}:
            file = FileData(file_id, usual, extra={"$id": True})
    return noted(file, {"$kind": kind}) if file and is_image(file) != (kind == "image") else file


def _read_citation(citation: Json) -> Citation:
    uri = first_text(citation, "url", "source")
    resource_id = first_text(citation, "file_id") or uri or f"document-{citation.get('document_index', 0)}"
    label = first_text(citation, "title", "document_title") or resource_id
    return Citation(resource_id, label, uri, text_or_none(citation.get("cited_text")))


def write_blocks(parts: Iterable[Part]) -> list[Any]:
    return cited_blocks(parts, _block, "citations")


def _block(part: Part) -> Json:
    block: Json
    if type(part) is Text:
        return {"type": "text", "text": part.text}
    if type(part) is ToolCall:
        block = {"type": "tool_use"} if part.call_id is None else {"type": "tool_use", "id": part.call_id}
        block.update(name=part.name, input=copied(part.args))
        return block
    if type(part) is ToolOutput:
        block = {"type": "tool_result"}
        if part.call_id is not None:
            block["tool_use_id"] = part.call_id
        if parts := output_parts(part):
            block["content"] = write_blocks(parts)
        else:
            block["content"] = copied(part.output) if note(part, "$value") else as_text(part.output)
        if part.is_error is not None and not note(part, "$failed"):
            block["is_error"] = part.is_error
        return block
    if type(part) is Reasoning:
        return {"type": "redacted_thinking"} if note(part, "$redacted") else {"type": "thinking", "thinking": part.text}
    if isinstance(part, File):
        return {"type": block_type(part), "source": _source(part)}
    return {"type": "text", "text": describe(part)}


def block_type(file: File) -> Any:
    return note(file, "$kind") or ("image" if is_image(file) else "document")


def _source(file: File) -> Json:
    if isinstance(file, FileData):
        kind, key = ("file", "file_id") if note(file, "$id") else ("url", "url")
        return {"type": kind, key: file.file_uri}
    if note(file, "$text"):
        return {"type": "text", "media_type": file.mime_type, "data": file.data.decode("utf-8", "replace")}
    return {"type": "base64", "media_type": file.mime_type, "data": write_base64(file)}


# Streams.

# A ping is empty. The SDK's helper adds the other events, each of which repeats the raw event before it.
_SAYS_NOTHING = ("ping", "text", "citation", "thinking", "signature", "input_json", "compaction")
_SNAPSHOTS = {"content_block_stop": {"content_block": True}, "message_stop": {"message": True}}
_GROWING = {"text_delta": "text", "thinking_delta": "thinking", "input_json_delta": "partial_json"}
_KEPT_IF_UNFINISHED = ("text", "thinking", "tool_use")


class AnthropicFold(BlockFold):
    def take(self, event: Json) -> None:
        index = index_in(event, "index")
        match event.get("type"):
            case "content_block_delta":
                self._take_delta(index, field(event, "delta"))
            case "content_block_start" if body := field(event, "content_block"):
                self._start(index, body)
                if body.get("type") == "fallback":
                    update(self._response, {"model": field(body, "to").get("model")})
            case "content_block_stop":
                self._stop(index)
                if event.get("incomplete") and index in self._by_index:  # The unstreamed response leaves it out.
                    self._by_index.pop(index).body.clear()
            case "message_start":
                message = field(event, "message")
                self._take_fields(present(message, "content"), field(message, "usage"))
                for body in objects(message.get("content")):
                    self._blocks.append(StreamedBlock(copied(body), is_stopped=True))
            case "message_delta":
                self._take_fields(field(event, "delta"), field(event, "usage"))
            case "message_stop":
                self.has_ended = True

    def _take_fields(self, message: Json, usage: Json) -> None:
        update(self._response, present(message, "usage"))
        update(self._response.setdefault("usage", {}), usage)

    def _take_delta(self, index: int | None, delta: Json) -> None:
        kind, block = text_or_none(delta.get("type")) or "", self._by_index.get(index)
        if block is None:
            if kind not in ("text_delta", "thinking_delta"):
                return
            block = self._start(index, {"type": _GROWING[kind]})
        if key := _GROWING.get(kind):
            grow(block.body, key, delta.get(key))
        elif kind == "citations_delta":
            extend(block.body, "citations", objects([delta.get("citation")]))
        elif kind in ("signature_delta", "compaction_delta"):
            update(block.body, present(delta, "type"))

    def response(self) -> Json:
        content = []
        for block, is_whole in self._built():
            if not is_whole:
                if block.get("type") not in _KEPT_IF_UNFINISHED or block.get("text") == "":
                    continue
                block.pop("signature", None)
            if arguments := text_or_none(block.pop("partial_json", None)):
                block["input"] = parse_arguments(arguments)
            # A server tool whose input was cut off never ran, and could not be sent back.
            if block and (block.get("type") == "tool_use" or type(block.get("input")) is not str):
                content.append(block)
        return {**copied(self._response), "content": content}

    def broken_off(self, messages: list[Message]) -> list[Message]:
        """Withhold the use of a server tool that has no result, since sending it back would make Anthropic run it."""
        answered = {str(block.body.get("tool_use_id")) for block in self._blocks}

        def is_unanswered(part: Part) -> bool:
            use = part.value if type(part) is AnyPart and any_type(part).endswith("_tool_use") else None
            return use is not None and str(use.get("id")) not in answered

        return withheld(super().broken_off(messages), is_unanswered)


# Messages, requests and responses.


class AnthropicCodec(Codec):
    has_system_key = True
    fold_type = AnthropicFold
    system_argument = "system"
    cache_argument = "cache_control"
    history_arguments = ("thread",)
    counted_arguments = ("output_config", "output_format")

    def dump(self, model: Any) -> Any:
        data = super().dump(model)
        return data if data.get("type") == "message" else _as_input(data)

    def is_response(self, data: Json) -> bool:
        return data.get("role") == "assistant" and ("stop_reason" in data or "usage" in data)

    def event_of(self, event: Any) -> Json | None:
        kind = str(fields_of(event).get("type"))
        return None if kind in _SAYS_NOTHING else as_event(event, _SNAPSHOTS.get(kind))

    def read_request(self, request: Json) -> list[Message]:
        system = self._system_in(request, (str, list, tuple), "text or a list of blocks")
        return ([] if system is None else [self._message("system", system, {})]) + super().read_request(request)

    def read_response(self, data: Json) -> list[Message]:
        content = data.get("content")
        blocks = [_as_input(block) for block in objects(content)]
        message = self._message("assistant", content if isinstance(content, str) else blocks, {})
        parts: list[Part] = []
        for part in message.content:
            files = objects(field(part.value, "content").get("content")) if isinstance(part, AnyPart) else []
            file_ids = filter(None, (text_or_none(file.get("file_id")) for file in files))
            parts += [part, *(FileData(file_id, extra={RESPONSE_ONLY: True}) for file_id in file_ids)]
        if refusal := text_or_none(field(data, "stop_details").get("explanation")):
            parts.append(Text(refusal))
        reason = text_or_none(data.get("stop_reason"))
        return [with_bill(message, self.read_bill(data), content=parts, stop_reason=reason)]

    def read_bill(self, data: Json) -> Message:
        counts, model = field(data, "usage"), text_or_none(data.get("model"))
        other_usage = _other_usage(objects(counts.get("iterations")), model or "")
        return bill_of(model=model, response_id=data.get("id"), usage=_usage(counts), other_usage=other_usage)

    def read_message(self, data: Json) -> list[Message]:
        role, content = role_of(data), data.get("content")
        extra = rest(data, ("role", "content"))
        if role == "system" and "content" not in data and data.get("output_config"):
            content, extra["$omit"] = [], ["content"]
        if not isinstance(content, (str, list, tuple)):
            raise InvalidMessage("its content must be text or a list of blocks")
        if role in ("system", "tool"):
            extra["$role"] = role
        return [self._message(role, content, extra)]

    def _message(self, role: str, content: str | Sequence[Any], extra: Json) -> Message:
        if isinstance(content, str):
            return Message(role, content, origin=self.name, extra=extra or None)
        parts = read_blocks(content, self.as_json)
        notes = {"$list": True} if _is_plain_text(parts) else {}
        return Message(role, parts, origin=self.name, extra=extra | notes or None)

    def write_message(self, message: Message) -> list[Any]:
        role = "user" if message.role == "tool" and not note(message, "$role") else message.role
        return [restored({"role": role, "content": _content(message)}, message.extra)]

    def write_request(self, apart: list[Message], entries: list[Any]) -> Json:
        if not apart:
            return {"messages": entries}
        blocks = [block for message in apart for block in write_blocks(message.content)]
        return {"system": _content(apart[0]) if len(apart) == 1 else blocks, "messages": entries}

    def write_tool(self, name: str, description: str, schema: Json) -> Json:
        return {"name": name, "description": description, "input_schema": schema}


def _usage(counts: Json) -> Usage | None:
    return read_usage(
        counts,
        *("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"),
        cache_write_1h_tokens=field(counts, "cache_creation").get("ephemeral_1h_input_tokens"),
        web_searches=field(counts, "server_tool_use").get("web_search_requests"),
    )


def _other_usage(iterations: list[Json], model: str) -> Json:
    """What the totals leave out: compactions, advisors, and a model that declined partway, before a fallback.

    One that declined before any output is charged for only in some categories, so it is left out.
    """
    fallbacks = [entry.get("model") for entry in iterations if entry.get("type") == "fallback_message"]
    by_model: dict[str, Counter[str]] = {}
    for entry in iterations:
        has_declined = fallbacks and entry.get("model") not in (None, *fallbacks) and entry.get("output_tokens")
        if has_declined or entry.get("type") in ("compaction", "advisor_message"):
            name = text_or_none(entry.get("model")) or model
            by_model.setdefault(name, Counter()).update(asdict(_usage(entry) or Usage()))
    return {name: dict(+counts) for name, counts in by_model.items()}


def _as_input(block: Json) -> Json:
    """A response's block, without the fields that a request may not have."""
    if block.get("type") not in ("text", "tool_use"):
        return block
    block = present(block, "parsed_output")
    if cited := objects(block.get("citations")):
        block["citations"] = [{key: value for key, value in citation.items() if key != "file_id"} for citation in cited]
    return block


def _is_plain_text(parts: list[Part]) -> bool:
    return len(parts) == 1 and type(parts[0]) is Text and parts[0].extra is None


def _content(message: Message) -> str | list[Any]:
    if _is_plain_text(message.content) and not note(message, "$list"):
        return describe(message.content[0])
    return write_blocks(message.content)
