"""Stands in for a model, so that the app runs with no key. Its token counts are made up."""

import itertools
import uuid
from typing import Any

_cities = itertools.cycle(["Lisbon", "Oslo", "Zürich"])


def scripted_model(*, model: str, messages: list[dict[str, Any]], **options: Any) -> dict[str, Any]:
    last, reply = messages[-1], {"role": "assistant", "content": None}
    if last["role"] == "tool":
        reply["content"] = f"About your refund: {last['content']}"
    elif "refund" in str(last["content"]).lower():
        function = {"name": "refund", "arguments": '{"euros": 40}'}
        reply["tool_calls"] = [{"id": f"call_{uuid.uuid4().hex[:8]}", "type": "function", "function": function}]
    else:
        reply["content"] = f"Your bag is in **{next(_cities)}**. If that is no use to you, ask me for a refund."
    return {
        "object": "chat.completion",
        "model": model,
        "choices": [{"index": 0, "message": reply, "finish_reason": "stop" if reply["content"] else "tool_calls"}],
        "usage": {"prompt_tokens": 60 + len(str(messages)) // 4, "completion_tokens": 20},
    }
