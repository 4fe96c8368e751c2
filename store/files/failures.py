"""Which outputs are failures, where the file has no flag that says so."""

import re

from store.files.kinds import usual_errors
from store.files.transcript import Transcript
from store.formats.extras import is_compaction
from store.model.message import Message
from store.model.parts import ToolOutput, is_interim, output_text
from store.model.steps import Placer, make_ref


def mark_failures(transcript: Transcript, errors: re.Pattern[str] | None) -> None:
    for child in transcript.children:
        mark_failures(child, errors)
    nodes, pattern = transcript.nodes, errors or usual_errors(transcript.kind)
    failed = {at: found for at, node in enumerate(nodes) if pattern and (found := _failed(node.message, pattern))}
    for leaf in transcript.leaves() if failed else ():
        path = transcript.path(leaf)
        if failed.keys().isdisjoint(path):
            continue
        placer = Placer()
        for position, at in enumerate(path):
            answers = placer.place(position, nodes[at].message, 0, is_compaction).answers or {}
            nodes[at].statuses |= {make_ref(*answers[one]): "error" for one in failed.pop(at, ()) if one in answers}


def _failed(message: Message, pattern: re.Pattern[str]) -> list[int]:
    return [
        index
        for index, part in enumerate(message.content)
        if isinstance(part, ToolOutput) and part.is_error is None and not is_interim(part)
        if pattern.search(_text(part))
    ]


def _text(output: ToolOutput) -> str:
    """Gemini wants an object, so a tool's text is wrapped in one."""
    values = list(output.output.values()) if isinstance(output.output, dict) else []
    return values[0] if len(values) == 1 and isinstance(values[0], str) else output_text(output)
