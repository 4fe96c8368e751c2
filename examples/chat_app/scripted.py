"""Stands in for a model, so that the app runs with no key. Its token counts are made up."""

import itertools
import re
import time
import uuid
from collections.abc import Iterator
from typing import Any

_cities = itertools.cycle(["Lisbon", "Oslo", "Zürich"])
_WORD_SECONDS = 0.04


def scripted_model(*, model: str, messages: list[dict[str, Any]], **options: Any) -> Iterator[dict[str, Any]]:
    def chunk(reason: str | None = None, **delta: Any) -> dict[str, Any]:
        choice = {"index": 0, "delta": delta, "finish_reason": reason}
        return {"object": "chat.completion.chunk", "model": model, "choices": [choice]}

    last, text = messages[-1], ""
    yield chunk(role="assistant")
    if last["role"] == "tool":
        text = f"About your refund: {last['content']}"
    elif "refund" in str(last["content"]).lower():
        function = {"name": "refund", "arguments": '{"euros": 40}'}
        yield chunk(tool_calls=[{"index": 0, "id": f"call_{uuid.uuid4().hex[:8]}", "function": function}])
    elif "story" in str(last["content"]).lower():
        text = " ".join(f"On day {day} your bag flew to {next(_cities)}." for day in range(1, 60))
    else:
        text = f"Your bag is in **{next(_cities)}**. Ask me for its story, or for a refund."
    for word in re.findall(r"\S+\s*", text):
        time.sleep(_WORD_SECONDS)
        yield chunk(content=word)
    usage = {"prompt_tokens": 60 + len(str(messages)) // 4, "completion_tokens": 20 + len(text) // 4}
    yield chunk("stop" if text else "tool_calls") | {"usage": usage}
