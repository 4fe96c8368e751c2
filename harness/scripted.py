"""Responses as each provider spells them, and a provider that counts in its own way and refuses what is too long."""

from dataclasses import dataclass, field
from typing import Any

from store import Message, Text, ToolCall, fit, formats

Json = dict[str, Any]


def response(format: str, said: Text | ToolCall, input_tokens: int = 10, model: str = "m", thought: str = "") -> Json:
    """``thought`` is the signature of a thinking block, for Anthropic."""
    message = Message("assistant", [said])
    written = formats.write(format, [Message("user", "Hi"), message])  # type: ignore[arg-type]
    calls = isinstance(said, ToolCall)
    if format == "openai-chat":
        choice = {"index": 0, "message": written["messages"][1], "finish_reason": "tool_calls" if calls else "stop"}
        counts = {"prompt_tokens": input_tokens, "completion_tokens": 5, "total_tokens": input_tokens + 5}
        return {
            "id": "r",
            "object": "chat.completion",
            "created": 1,
            "model": model,
            "choices": [choice],
            "usage": counts,
        }
    usage = {"input_tokens": input_tokens, "output_tokens": 5}
    if format == "openai-responses":
        item = written["input"][1]
        if not calls:
            content = [{"type": "output_text", "text": message.text(), "annotations": []}]
            item = {"type": "message", "role": "assistant", "content": content}
        return {
            "id": "r",
            "object": "response",
            "status": "completed",
            "model": model,
            "output": [item],
            "usage": usage,
        }
    if format == "anthropic":
        blocks = written["messages"][1]["content"] if calls else [{"type": "text", "text": message.text()}]
        thinking = [{"type": "thinking", "thinking": "Where next?", "signature": thought}] if thought else []
        reply = {"id": "r", "type": "message", "role": "assistant", "model": model, "content": thinking + blocks}
        return reply | {"stop_reason": "tool_use" if calls else "end_turn", "usage": usage}
    if format == "bedrock":
        counts = {"inputTokens": input_tokens, "outputTokens": 5}
        ending = "tool_use" if calls else "end_turn"
        return {"output": {"message": written["messages"][1]}, "stopReason": ending, "usage": counts}
    if format == "gemini-interactions":
        counts = {"total_input_tokens": input_tokens, "total_output_tokens": 5}
        status = "requires_action" if calls else "completed"
        return {"status": status, "model": model, "steps": written["input"][1:], "usage": counts}
    candidate = {"content": written["contents"][1], "finishReason": "STOP"}
    return {"candidates": [candidate], "modelVersion": model, "usageMetadata": {"promptTokenCount": input_tokens}}


class TooLong(Exception):
    status_code = 400


@dataclass
class CountingProvider:
    """It counts ``rate`` times the estimate plus ``fixed``. Call it as an SDK's method, and it says ``next``."""

    format: str
    limit: int = 10**9
    rate: float = 1
    fixed: int = 0
    gives_figures: bool = True
    next: Text | ToolCall = field(default_factory=lambda: Text("In Lisbon."))
    thinks: bool = False
    refused: int = 0
    requests: list[Json] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)

    def __call__(self, model: str = "m", max_tokens: int = 0, config: Json | None = None, **request: Any) -> Json:
        if config:
            request |= {"systemInstruction" if key == "system_instruction" else key: config[key] for key in config}
        messages = formats.read(self.format, request)  # type: ignore[arg-type]
        estimate = fit(messages, None, format=self.format, tools=request.get("tools")).tokens  # type: ignore[arg-type]
        count = round(estimate * self.rate + self.fixed)
        if count > self.limit:
            self.refused += 1
            raise TooLong("prompt is too long" + f": {count} tokens > {self.limit} maximum" * self.gives_figures)
        self.requests.append(request)
        self.counts.append(count)
        return response(self.format, self.next, count, model, f"signed-{len(self.requests)}" * self.thinks)
