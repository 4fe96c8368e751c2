"""Which outputs are failures, where the file has no flag that says so."""

import re

from store.files.transcript import Transcript
from store.formats.extras import is_compaction
from store.model.log import Placer
from store.model.message import Message
from store.model.pairing import make_ref
from store.model.parts import ToolOutput, is_interim, output_text

_USUAL = re.compile(r"\A\s*(Error|Traceback)")
_HAVE_A_FLAG = ("anthropic", "bedrock", "pydantic-ai")
"""In these formats an output with no flag is a success."""


def mark_failures(transcript: Transcript, errors: re.Pattern[str] | None) -> None:
    nodes = transcript.nodes
    failed = {at: found for at, node in enumerate(nodes) if (found := _failed(node.message, errors))}
    for leaf in transcript.leaves() if failed else ():
        path = transcript.path(leaf)
        if failed.keys().isdisjoint(path):
            continue
        placer = Placer()
        for position, at in enumerate(path):
            answers = placer.place(position, nodes[at].message, 0, is_compaction).answers or {}
            nodes[at].statuses |= {make_ref(*answers[one]): "error" for one in failed.pop(at, ()) if one in answers}


def _failed(message: Message, errors: re.Pattern[str] | None) -> list[int]:
    if errors is None and message.origin in _HAVE_A_FLAG:
        return []
    return [
        index
        for index, part in enumerate(message.content)
        if isinstance(part, ToolOutput) and part.is_error is None and not is_interim(part)
        if (errors or _USUAL).search(output_text(part))
    ]
