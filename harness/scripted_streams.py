"""A streamed answer of plain text as each provider spells it, and its events as they go over HTTP."""

import json
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

Json = dict[str, Any]
STREAMED = ("openai-chat", "openai-responses", "anthropic", "gemini", "bedrock", "gemini-interactions")


def _chat(pieces: Iterable[str], input_tokens: int) -> Iterator[Json]:
    head = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "m"}

    def chunk(delta: Json, reason: str | None = None) -> Json:
        return head | {"choices": [{"index": 0, "delta": delta, "logprobs": None, "finish_reason": reason}]}

    yield chunk({"role": "assistant", "content": ""})
    yield from (chunk({"content": piece}) for piece in pieces)
    yield chunk({}, "stop")
    usage = {"prompt_tokens": input_tokens, "completion_tokens": 5, "total_tokens": input_tokens + 5}
    yield head | {"choices": [], "usage": usage}


def _responses(pieces: Iterable[str], input_tokens: int) -> Iterator[Json]:
    response = {"id": "resp_1", "object": "response", "model": "m", "status": "in_progress", "output": []}
    item = {"id": "msg_1", "type": "message", "role": "assistant", "status": "in_progress", "content": []}
    part, place = {"type": "output_text", "text": "", "annotations": []}, {"output_index": 0, "content_index": 0}
    yield {"type": "response.created", "response": response}
    yield {"type": "response.output_item.added", "output_index": 0, "item": item}
    yield {"type": "response.content_part.added", "item_id": "msg_1", **place, "part": part}
    said = []
    for piece in pieces:
        said.append(piece)
        yield {"type": "response.output_text.delta", "item_id": "msg_1", **place, "delta": piece, "logprobs": []}
    item = item | {"status": "completed", "content": [part | {"text": "".join(said)}]}
    yield {"type": "response.output_item.done", "output_index": 0, "item": item}
    usage = {"input_tokens": input_tokens, "output_tokens": 5}
    yield {
        "type": "response.completed",
        "response": response | {"status": "completed", "output": [item], "usage": usage},
    }


def _anthropic(pieces: Iterable[str], input_tokens: int) -> Iterator[Json]:
    usage = {"input_tokens": input_tokens, "output_tokens": 1}
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "m", "content": [], "usage": usage}
    yield {"type": "message_start", "message": message}
    yield {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}
    for piece in pieces:
        yield {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": piece}}
    yield {"type": "content_block_stop", "index": 0}
    yield {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 5}}
    yield {"type": "message_stop"}


def _gemini(pieces: Iterable[str], input_tokens: int) -> Iterator[Json]:
    def chunk(text: str, **more: str) -> Json:
        return {"candidates": [{"content": {"role": "model", "parts": [{"text": text}]}, **more}], "modelVersion": "m"}

    yield from map(chunk, pieces)
    yield chunk("", finishReason="STOP") | {"usageMetadata": {"promptTokenCount": input_tokens}}


def _bedrock(pieces: Iterable[str], input_tokens: int) -> Iterator[Json]:
    yield {"messageStart": {"role": "assistant"}}
    yield from ({"contentBlockDelta": {"contentBlockIndex": 0, "delta": {"text": piece}}} for piece in pieces)
    yield {"contentBlockStop": {"contentBlockIndex": 0}}
    yield {"messageStop": {"stopReason": "end_turn"}}
    yield {"metadata": {"usage": {"inputTokens": input_tokens, "outputTokens": 5, "totalTokens": input_tokens + 5}}}


def _interactions(pieces: Iterable[str], input_tokens: int) -> Iterator[Json]:
    interaction = {"id": "", "model": "m", "status": "in_progress"}
    yield {"event_type": "interaction.created", "interaction": interaction}
    yield {"event_type": "step.start", "index": 0, "step": {"type": "model_output"}}
    yield from ({"event_type": "step.delta", "index": 0, "delta": {"type": "text", "text": piece}} for piece in pieces)
    yield {"event_type": "step.stop", "index": 0}
    ending = {"status": "completed", "usage": {"total_input_tokens": input_tokens, "total_output_tokens": 5}}
    yield {"event_type": "interaction.completed", "interaction": interaction | ending}


def events(format: str, pieces: Iterable[str], input_tokens: int = 10) -> Iterator[Json]:
    """Each piece is asked for only when its event is, so ``pieces`` can set the pace."""
    spell = dict(zip(STREAMED, (_chat, _responses, _anthropic, _gemini, _bedrock, _interactions), strict=True))[format]
    return spell(pieces, input_tokens)


def server_sent(event: Json) -> bytes:
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()


def aws_frame(event: Json) -> bytes:
    """In Amazon's binary event stream: two lengths and their checksum, the headers, the payload, and a checksum."""
    [(kind, body)] = event.items()
    named = {":message-type": "event", ":event-type": kind, ":content-type": "application/json"}
    headers = b"".join(
        struct.pack(f">B{len(name)}sBH{len(value)}s", len(name), name.encode(), 7, len(value), value.encode())
        for name, value in named.items()
    )
    payload = json.dumps(body).encode()
    lengths = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    frame = lengths + struct.pack(">I", zlib.crc32(lengths)) + headers + payload
    return frame + struct.pack(">I", zlib.crc32(frame))
