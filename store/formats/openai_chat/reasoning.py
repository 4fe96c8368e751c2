"""The ways in which the servers that copy OpenAI spell a model's reasoning. OpenAI itself sends none."""

from itertools import accumulate, pairwise
from typing import Any

from store.formats.extras import Json, is_text, note, noted, objects, rest, restored
from store.model.parts import Reasoning

TEXT_KEYS = ("reasoning_content", "reasoning", "reasoning_text")
LIST_KEYS = ("reasoning_details", "thinking_blocks")
"""OpenRouter's and LiteLLM's. Their entries can be signed or encrypted."""
ENTRY_FIELDS = ("text", "summary", "thinking")


def read_keyed(message: Json) -> tuple[list[Reasoning], list[str]]:
    """The reasoning that ``message`` has beside its content, and the keys that held it."""
    parts: list[Reasoning] = []
    taken = []
    for key in LIST_KEYS:
        if (entries := objects(message.get(key))) and entries == message[key]:
            parts += [_read_entry(key, entry) for entry in entries]
            taken.append(key)
    for key in TEXT_KEYS:
        if (text := message.get(key)) and isinstance(text, str):
            if text == "".join(part.text for part in parts):  # Many servers say the same under two keys.
                parts = [noted(part, {"$also": [*(note(part, "$also") or ()), key]}) for part in parts]
            else:
                parts.append(Reasoning(text, extra={"$key": key}))
            taken.append(key)
    return parts, taken


def _read_entry(key: str, entry: Json) -> Reasoning:
    name = next((name for name in ENTRY_FIELDS if isinstance(entry.get(name), str)), None)
    notes = {"$key": key, "$field": name} if name else {"$key": key}
    return Reasoning(entry[name] if name else "", extra={**rest(entry, [name] if name else []), **notes})


def is_keyed(part: Reasoning) -> bool:
    return note(part, "$key") in (*TEXT_KEYS, *LIST_KEYS)


def write_keyed(part: Reasoning, message: Json) -> None:
    key, name, also = note(part, "$key"), note(part, "$field"), note(part, "$also")
    if key in LIST_KEYS:
        message.setdefault(key, []).append(restored({name: part.text} if name in ENTRY_FIELDS else {}, part.extra))
    for one in TEXT_KEYS:
        if one == key or (isinstance(also, list) and one in also):
            message[one] = message.get(one, "") + part.text


def read_thinking(thinking: Any) -> Reasoning | None:
    """A ``thinking`` part of the content. Mistral's holds a list of texts, and one from Claude holds a text."""
    if isinstance(thinking, str):
        return Reasoning(thinking, extra={"$kind": "thinking"})
    texts = [chunk.get("text") for chunk in objects(thinking)]
    if not is_text(*texts):
        return None
    return Reasoning(
        "".join(map(str, texts)), extra={"$kind": "thinking", "$lengths": [len(str(one)) for one in texts]}
    )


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
