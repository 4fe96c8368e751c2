"""Folding a stream of Google's Interactions API."""

import base64
from typing import Any

from store.formats.content import parse_arguments, read_base64
from store.formats.streams import Fold, ResponseReader, built, extend, grow, index_in, is_error, update
from store.model.json import Json, copied, field, is_text, objects, present, text_or_none

_FILES = ("image", "audio", "video", "document")
_THOUGHTS = ("thought_summary", "thought_signature")
_SHOWN_AS_THEY_COME = ("model_output", "thought", "function_call")


class _StreamedStep:
    def __init__(self, body: Json) -> None:
        self.body, self.is_done = copied(body), False
        self.kind = text_or_none(body.get("type"))
        self._key = "summary" if self.kind == "thought" else "content"

    def take(self, delta: Json) -> None:
        kind = text_or_none(delta.get("type"))
        if kind == "text" or kind in _FILES:
            self._add(delta)
        elif kind == "thought_summary":
            self._add(field(delta, "content"))
        elif kind == "thought_signature":
            grow(self.body, "signature", delta.get("signature"))
        elif kind == "arguments_delta":
            if delta.get("arguments"):
                grow(self.body, "arguments", delta["arguments"])
        elif kind in ("text_annotation_delta", "image_annotation_delta"):
            blocks = reversed(objects(self.body.get(self._key)))
            block = next((block for block in blocks if block.get("type") == kind.partition("_")[0]), None)
            if block is not None and (annotations := objects(delta.get("annotations"))):
                extend(block, "annotations", annotations)
        elif kind == self.kind:  # A delta of one of Google's own tools has the fields of its step.
            update(self.body, delta)

    def _add(self, block: Json) -> None:
        blocks = self.body.get(self._key)
        last = blocks[-1] if type(blocks) is list and blocks and type(blocks[-1]) is dict else {}
        if block.get("type") == last.get("type") == "text":
            grow(last, "text", block.get("text"))
        elif block:
            extend(self.body, self._key, [present(block)])

    def step(self, *, is_whole: bool) -> Json:
        step: Json = built(self.body if is_whole else present(self.body, "signature"))
        if type(arguments := step.get("arguments")) is str:
            step["arguments"] = parse_arguments(arguments)
        if self.kind in _SHOWN_AS_THEY_COME and step.get(self._key) is not None:
            step[self._key] = _with_files_joined(objects(step[self._key]))
        return step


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
    data = b"".join(file.data for piece in pieces if (file := read_base64("", piece["data"])))
    return {key: value for piece in pieces for key, value in piece.items()} | {"data": base64.b64encode(data).decode()}


class InteractionsFold(Fold):
    """The SDK continues a long reply in further requests on one stream. Each counts its own steps and usage."""

    def __init__(self, codec: ResponseReader) -> None:
        super().__init__(codec)
        self._interaction: Json = {}
        self._steps: list[_StreamedStep] = []
        self._by_index: dict[int | None, _StreamedStep] = {}
        self._usages: list[Json] = [{}]

    def is_error(self, event: Json) -> bool:
        return event.get("event_type") == "error" or is_error(event)

    def take(self, event: Json) -> None:
        kind, index, interaction = event.get("event_type"), index_in(event, "index"), field(event, "interaction")
        if kind == "step.delta":
            delta = field(event, "delta")
            if index not in self._by_index and delta.get("type") in ("text", *_FILES, *_THOUGHTS):
                self._start(index, {"type": "thought" if delta["type"] in _THOUGHTS else "model_output"})
            if index in self._by_index:
                self._by_index[index].take(delta)
        elif kind == "step.start":
            self._start(index, field(event, "step"))
        elif kind == "step.stop" and index in self._by_index:
            self._by_index[index].is_done = True
        elif kind == "interaction.created":
            self.has_ended, self._by_index = False, {}
            self._usages.append({})
        elif kind == "interaction.completed":
            self.has_ended, self._interaction["status"] = True, text_or_none(interaction.get("status"))
            for at, step in enumerate([] if self._by_index else objects(interaction.get("steps"))):
                self._start(at, step)
        if interaction:
            update(self._interaction, {key: interaction.get(key) or None for key in ("id", "model")})
        usage = field(interaction, "usage") or field(event, "usage") or field(event.get("metadata"), "total_usage")
        if usage:
            self._usages[-1] = copied(usage)

    def _start(self, index: int | None, body: Json) -> None:
        step = self._by_index[index] = _StreamedStep(body)
        if step.kind not in ("user_input", "system_input"):  # They repeat the request.
            self._steps.append(step)

    def response(self) -> Json:
        steps = [
            step.step(is_whole=is_whole)
            for step in self._steps
            if (is_whole := step.is_done or self.is_finished) or step.kind in _SHOWN_AS_THEY_COME
        ]
        steps = [step for step in steps if step.get("type") != "model_output" or step.get("content")]
        return {**copied(self._interaction), "steps": steps, "usage": _summed(self._usages)}


def _summed(usages: list[Json]) -> Json:
    """The counts are added, and the lists of counts by modality are joined."""
    total: dict[str, Any] = {}
    for usage in usages:
        for key, count in usage.items():
            if type(count) in (int, list):
                total[key] = total[key] + copied(count) if type(total.get(key)) is type(count) else copied(count)
    return total
