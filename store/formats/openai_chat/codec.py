"""How OpenAI's Chat Completions API is spelled."""

from itertools import accumulate, pairwise
from typing import Any

from msgspec.structs import replace

from store.errors import InvalidMessage
from store.formats.codec import Codec, role_of, with_bill
from store.formats.content import (
    is_attached,
    is_image,
    read_arguments,
    read_base64,
    read_citations,
    read_url,
    write_arguments,
    write_base64,
    write_citation,
    write_url,
)
from store.formats.extras import RESPONSE_ONLY, as_read, lossless, note, noted, rest, restored
from store.formats.openai import (
    REASONING_FIELDS,
    REASONING_LISTS,
    REASONING_TEXTS,
    error_text,
    read_annotation,
    read_bill,
    read_file,
    write_file,
)
from store.formats.openai_chat import stream
from store.model.json import Json, copied, field, is_text, objects, present, text_or_none
from store.model.message import Message
from store.model.parts import (
    AnyPart,
    Citation,
    File,
    InlineData,
    Part,
    Reasoning,
    Text,
    ToolCall,
    ToolOutput,
    describe,
    output_parts,
    output_text,
)

_ROLES = {"developer": "system", "function": "tool"}
AUDIO_FORMATS = {"audio/wav": "wav", "audio/x-wav": "wav", "audio/mpeg": "mp3", "audio/mp3": "mp3"}
# The kinds of part that hold a URL, each with the MIME type to assume. OpenAI itself has only the first.
_URL_PARTS = {"image_url": "image/*", "video_url": "video/*", "audio_url": "audio/*", "document_url": None}


class ChatCodec(Codec):
    fold_type = stream.ChatFold
    counted_arguments = ("response_format", "functions")

    def dump(self, model: Any) -> Any:
        data = super().dump(model)
        # The SDK's parse() adds fields that the API does not take back.
        for message in [data, *(field(choice, "message") for choice in objects(data.get("choices")))]:
            message.pop("parsed", None)
            for call in [message, *objects(message.get("tool_calls"))]:
                field(call, "function").pop("parsed_arguments", None)
        return data

    def is_response(self, data: Json) -> bool:
        return not self.is_event(data) if "choices" in data else "message" in data and "finish_reason" in data

    def event_of(self, event: Any) -> Json | None:
        return stream.event_of(event)

    def read_response(self, data: Json) -> list[Message]:
        choice = (objects(data.get("choices")) or [data])[0]
        reply = field(choice, "message")
        if not reply:
            raise InvalidMessage("the response has no message")
        reply = present(reply, *_unfilled(reply, "audio", "function_call"))
        body = {"role": "assistant", "content": None, **present(reply, "annotations", "audio", "tool_calls")}
        body["content"] = stream.as_content(body["content"])
        if calls := objects(reply.get("tool_calls")):
            body["tool_calls"] = [present(call, "index", *_unfilled(call, "custom", "function")) for call in calls]
        added: list[Part] = [read_annotation(annotation) for annotation in objects(reply.get("annotations"))]
        if audio := field(reply, "audio"):
            body["audio"] = {"id": audio.get("id")}
            recording = read_base64("audio/wav", audio.get("data"))
            added += [Text(text_or_none(audio.get("transcript")) or ""), *([recording] if recording else [])]
        [message] = self.read_message(body)
        content: list[Part] = [part for part in message.content if not isinstance(part, ToolCall)]
        content += [*(noted(part, {RESPONSE_ONLY: True}) for part in added), *message.tool_calls()]
        stop_reason = text_or_none(choice.get("finish_reason")) or "stop"
        return [with_bill(message, self.read_bill(data), content=content, stop_reason=stop_reason)]

    def read_bill(self, data: Json) -> Message:
        return read_bill(data, "prompt_tokens", "completion_tokens")

    def usage_arguments(self) -> Json:
        return {"stream_options": {"include_usage": True}}

    def is_only_usage(self, event: Any) -> bool:
        chunk = getattr(event, "chunk", event)
        return bool(getattr(chunk, "usage", None)) and not getattr(chunk, "choices", True)

    def read_message(self, data: Json) -> list[Message]:
        role, content = role_of(data), data.get("content")
        if len(data) == 2 and type(content) is str and role in ("user", "assistant", "system"):
            return [Message(role, [Text(content)], origin=self.name)]
        if role in ("tool", "function"):
            return [Message("tool", [self._read_output(data)], origin=self.name)]
        if content is not None and not isinstance(content, (str, list, tuple)):
            raise InvalidMessage("its content must be text or a list of parts")
        taken = ["role", "content"]
        notes: Json = {"$role": role} if role in _ROLES else {}
        thoughts, keys = read_keyed(data)
        parts: list[Part] = [*thoughts]
        taken += keys
        if refusal := text_or_none(data.get("refusal")):
            parts.append(Text(refusal, extra={"$key": "refusal"}))
            taken.append("refusal")
        if isinstance(content, str):
            parts.append(Text(content))
        elif content is not None:
            parts += map(self._read_part, content)
            notes["$list"] = True
        elif "content" not in data:
            notes["$omit"] = ["content"]
        if "annotations" in data and (cited := read_citations(data, "annotations", read_annotation)):
            parts += cited
            taken.append("annotations")
        if data.get("tool_calls") and isinstance(data["tool_calls"], (list, tuple)):
            parts += map(self._read_call, data["tool_calls"])
            taken.append("tool_calls")
        if is_text(field(data, "function_call").get("name"), field(data, "function_call").get("arguments")):
            call = self._read_call({"type": "function", "function": data["function_call"]})
            parts.append(noted(call, {"$legacy": True}))
            taken.append("function_call")
        if (name := text_or_none(data.get("name"))) is not None:
            taken.append("name")
        extra = {**rest(data, taken), **notes}
        return [Message(_ROLES.get(role, role), parts, name=name, origin=self.name, extra=extra or None)]

    def _read_part(self, block: Any) -> Part:
        block = self.as_json(block)
        part: Part | None = None
        match block:
            case {"type": "text", "text": str(text)}:
                part = Text(text)
            case {"type": "refusal", "refusal": str(text)}:
                part = Text(text, extra={"$refusal": True})
            case {"type": "image_url", "image_url": {"url": url}}:
                part = read_url(url, "image/*")
                part = part if part is None or is_image(part) else noted(part, {"$image": True})
            case {"type": str(kind)} if kind in _URL_PARTS:
                is_bare = not isinstance(block.get(kind), dict)
                part = read_url(block.get(kind) if is_bare else block[kind].get("url"), _URL_PARTS[kind])
                part = part and noted(part, {"$kind": kind, **({"$bare": True} if is_bare else {})})
            case {"type": "thinking", "thinking": thinking}:
                part = read_thinking(thinking)
            case {"type": "input_audio", "input_audio": {"data": data, "format": "wav" | "mp3" as kind}}:
                part = read_base64("audio/wav" if kind == "wav" else "audio/mpeg", data)
            case {"type": "file", "file": dict(body)}:
                part = read_file(body)
        return lossless(part, block, _write_part)

    def _read_call(self, native: Any) -> Part:
        native = self.as_json(native)
        call: ToolCall | None = None
        match native:
            case {"function": {"name": str(name)} as function}:
                args, notes = read_arguments(function.get("arguments"))
                if native.get("type") != "function":
                    notes = {**(notes or {}), "$untyped": True}
                call = ToolCall(name, args, text_or_none(native.get("id")), extra=notes)
            case {"type": "custom", "custom": {"name": str(name), "input": str(text)}}:
                call = ToolCall(name, text, text_or_none(native.get("id")), extra={"$custom": True})
        part = lossless(call, native, _write_call)
        return noted(part, {"$call": True}) if isinstance(part, AnyPart) else part

    def _read_output(self, data: Json) -> Part:
        content = data.get("content")
        notes: Json = {"$legacy": True} if data["role"] == "function" else {}
        if isinstance(content, (list, tuple)) and content:
            content = [self._read_part(block) for block in content]
            data = {**data, "content": [as_read(part, _write_part) for part in content]}
        elif content and not isinstance(content, str):
            notes["$value"] = True
        if name := text_or_none(data.get("name")):
            notes["$named"] = True
        call_id = text_or_none(data.get("tool_call_id"))
        output = ToolOutput(name or "", content or "", call_id=call_id, extra=notes or None)
        return lossless(output, data, _write_output)

    def write_message(self, message: Message) -> list[Any]:
        entries: list[Any] = []
        entry: Json = {"role": message.role, "content": None}
        content: list[Any] = []
        for part in message.content:
            extra = part.extra
            if extra is None and type(part) is Text:
                content.append({"type": "text", "text": part.text})
            elif type(part) is ToolOutput:
                entries.append(restored(_write_output(part), extra))
            elif type(part) is ToolCall:
                call = restored(_write_call(part), extra)
                if note(part, "$legacy") and "function" in call:
                    entry["function_call"] = call["function"]
                else:
                    entry.setdefault("tool_calls", []).append(call)
            elif note(part, RESPONSE_ONLY):
                continue
            elif type(part) is AnyPart:
                (entry.setdefault("tool_calls", []) if note(part, "$call") else content).append(copied(part.value))
            elif type(part) is Citation and is_attached(part):
                entry.setdefault("annotations", []).append(write_citation(part))
            elif type(part) is Reasoning and is_keyed(part):
                write_keyed(part, entry)
            elif type(part) is Text and note(part, "$key") == "refusal":
                entry["refusal"] = part.text
            else:
                content.append(as_read(part, _write_part))
        if entries and not content:
            return entries
        if note(message, "$list") or len(content) > 1 or (content and not _is_bare_text(content[0])):
            entry["content"] = content
        elif content:
            entry["content"] = content[0]["text"]
        if message.name is not None:
            entry["name"] = message.name
        if message.role == "system" and note(message, "$role") == "developer":
            entry["role"] = "developer"
        return [*entries, restored(entry, message.extra)]

    def joined(self, first: Message, second: Message) -> Message:
        """The texts that meet become one, since not every server takes a list of parts."""
        match first.content[-1:], second.content[:1]:
            case [Text(extra=None) as end], [Text() as start]:
                both = replace(start, text=f"{end.text}\n\n{start.text}")
                first = replace(first, content=first.content[:-1])
                second = replace(second, content=[both, *second.content[1:]])
        return super().joined(first, second)

    def write_tool(self, name: str, description: str, schema: Json) -> Json:
        return {"type": "function", "function": super().write_tool(name, description, schema)}


def _unfilled(holder: Json, *keys: str) -> list[str]:
    """Some servers send every field that OpenAI has, and fill those that they do not use with empty values."""
    return [key for key in keys if not any(field(holder, key).values())]


def _is_bare_text(block: Any) -> bool:
    return isinstance(block, dict) and len(block) == 2 and block.get("type") == "text" and is_text(block.get("text"))


def _write_part(part: Part) -> Json:
    if type(part) is Reasoning and is_thinking(part):
        return write_thinking(part)
    if not isinstance(part, File):
        kind = "refusal" if note(part, "$refusal") else "text"
        return {"type": kind, kind: describe(part)}
    if (kind := str(note(part, "$kind"))) in _URL_PARTS:
        return {"type": kind, kind: write_url(part) if note(part, "$bare") else {"url": write_url(part)}}
    if not note(part, "$file"):
        if is_image(part) or note(part, "$image"):
            return {"type": "image_url", "image_url": {"url": write_url(part)}}
        if isinstance(part, InlineData) and part.mime_type in AUDIO_FORMATS:
            audio = {"data": write_base64(part), "format": AUDIO_FORMATS[part.mime_type]}
            return {"type": "input_audio", "input_audio": audio}
    return {"type": "file", "file": write_file(part)}


def _write_call(call: ToolCall) -> Json:
    entry: Json = {} if call.call_id is None else {"id": call.call_id}
    kind = "custom" if note(call, "$custom") else "function"
    if not note(call, "$untyped"):
        entry["type"] = kind
    entry[kind] = {"name": call.name, "input" if kind == "custom" else "arguments": write_arguments(call)}
    return entry


def _write_output(output: ToolOutput) -> Json:
    entry: Json = {"role": "function" if note(output, "$legacy") else "tool"}
    if output.call_id is not None:
        entry["tool_call_id"] = output.call_id
    if note(output, "$named"):
        entry["name"] = output.name
    if (parts := output_parts(output)) and not output.is_error:
        entry["content"] = [as_read(part, _write_part) for part in parts]
    else:
        entry["content"] = copied(output.output) if note(output, "$value") else error_text(output, output_text(output))
    return entry


# The ways in which the servers that copy OpenAI spell a model's reasoning. OpenAI itself sends none.


def read_keyed(message: Json) -> tuple[list[Reasoning], list[str]]:
    """The reasoning that ``message`` has beside its content, and the keys that held it."""
    parts: list[Reasoning] = []
    taken = []
    for key in REASONING_LISTS:
        if (entries := objects(message.get(key))) and entries == message[key]:
            parts += [_read_entry(key, entry) for entry in entries]
            taken.append(key)
    for key in REASONING_TEXTS:
        if (text := message.get(key)) and isinstance(text, str):
            if text == "".join(part.text for part in parts):  # Many servers say the same under two keys.
                parts = [noted(part, {"$also": [*(note(part, "$also") or ()), key]}) for part in parts]
            else:
                parts.append(Reasoning(text, extra={"$key": key}))
            taken.append(key)
    return parts, taken


def _read_entry(key: str, entry: Json) -> Reasoning:
    name = next((name for name in REASONING_FIELDS if isinstance(entry.get(name), str)), None)
    notes = {"$key": key, "$field": name} if name else {"$key": key}
    return Reasoning(entry[name] if name else "", extra={**rest(entry, [name] if name else []), **notes})


def is_keyed(part: Reasoning) -> bool:
    return note(part, "$key") in (*REASONING_TEXTS, *REASONING_LISTS)


def write_keyed(part: Reasoning, message: Json) -> None:
    key, name, also = note(part, "$key"), note(part, "$field"), note(part, "$also")
    if key in REASONING_LISTS:
        message.setdefault(key, []).append(restored({name: part.text} if name in REASONING_FIELDS else {}, part.extra))
    for text_key in REASONING_TEXTS:
        if text_key == key or (isinstance(also, list) and text_key in also):
            message[text_key] = message.get(text_key, "") + part.text


def read_thinking(thinking: Any) -> Reasoning | None:
    """A ``thinking`` part of the content. Mistral's holds a list of texts, and one from Claude holds a text."""
    if isinstance(thinking, str):
        return Reasoning(thinking, extra={"$kind": "thinking"})
    texts: list[Any] = [chunk.get("text") for chunk in objects(thinking)]
    if not is_text(*texts):
        return None
    return Reasoning("".join(texts), extra={"$kind": "thinking", "$lengths": list(map(len, texts))})


def is_thinking(part: Reasoning) -> bool:
    return bool(note(part, "$kind") == "thinking")


def write_thinking(part: Reasoning) -> Json:
    lengths = note(part, "$lengths")
    if not isinstance(lengths, list):
        return {"type": "thinking", "thinking": part.text}
    if not all(type(length) is int for length in lengths) or sum(lengths) != len(part.text):
        lengths = [len(part.text)]
    chunks = [{"type": "text", "text": part.text[start:end]} for start, end in pairwise(accumulate(lengths, initial=0))]
    return {"type": "thinking", "thinking": chunks}
