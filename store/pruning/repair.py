"""Making a step whole: every call gets an output, and every output that has no place becomes quoted text."""

import re

import msgspec
from msgspec.structs import replace

from store.errors import InvalidArgument
from store.formats.base import Edit
from store.model.checking import checked
from store.model.log import Log, Row
from store.model.message import Message
from store.model.parts import (
    FileData,
    InlineData,
    Part,
    Resource,
    Text,
    ToolCall,
    ToolOutput,
    describe,
    flattened,
    output_parts,
)
from store.model.steps import in_time
from store.model.values import as_text, copied, is_strict, strict
from store.pruning.options import Options, Resolve

Place = tuple[int, int]

UNKNOWN_OUTCOME = (
    "No result was recorded for this call, so its outcome is unknown. It may have taken effect: check before a retry."
)


class Repaired(msgspec.Struct, gc=False):
    rows: list[Row]
    edits: list[Edit]
    strays: set[Place]
    """The outputs that came late or have no call. They are quoted last, so that they can be shortened as outputs."""


def with_content(row: Row, content: list[Part]) -> Row:
    """A row of 0 tokens is counted afresh."""
    return replace(row, message=replace(row.message, content=content), tokens=0)


def repaired(rows: list[Row], log: Log, options: Options) -> Repaired:
    step = Repaired([], [], set())
    waiting: dict[Place, ToolCall] = {}
    for row in rows:
        if options.resolve and any(type(part) is Resource for part in flattened(row.message.content)):
            row = _resolved(row, options.resolve)
        if not row.strict and not is_strict(row.message):
            row = replace(row, message=strict(row.message), tokens=0)
            step.edits.append(Edit("encoding", row.position))
        changes: dict[int, Part] = {}
        for index, part in enumerate(row.message.content):
            if type(part) is ToolCall:
                if row.message.role == "assistant":
                    waiting[row.position, index] = part
                else:
                    changes[index] = Text(describe(part))
                    step.edits.append(Edit("described", row.position, part.call_id))
            elif type(part) is ToolOutput:
                call = row.answers.get(index) if row.answers else None
                if call is None or not in_time(row, call) or waiting.pop(call, None) is None:
                    step.strays.add((row.position, index))
                    step.edits.append(Edit("late" if call else "orphan", row.position, part.call_id))
                    if call and not part.name:
                        changes[index] = replace(part, name=_name_of(call, log))
        if changes:
            row = with_content(row, [changes.get(index, part) for index, part in enumerate(row.message.content)])
        step.rows.append(row)
    for place, unanswered in waiting.items():
        message = Message("tool", [_stand_in(unanswered, options)])
        step.rows.append(Row(-1, message, 0, 0, None, None, None, {0: place}))
        step.edits.append(Edit("stand-in", place[0], unanswered.call_id))
    return step


def _resolved(row: Row, resolve: Resolve) -> Row:
    def read(part: Part) -> Part:
        if type(part) is ToolOutput and (held := output_parts(part)):
            return replace(part, output=[read(inner) for inner in held])
        found = resolve(part) if type(part) is Resource else None
        if isinstance(found, (ToolCall, ToolOutput)):
            raise InvalidArgument("resolve must return text or a file, not a tool's call or output.")
        return part if found is None else Text(found) if isinstance(found, str) else found

    message = checked(replace(row.message, content=[read(part) for part in row.message.content]), row.position)
    return replace(row, message=message, tokens=0, strict=False)


def _name_of(call: Place, log: Log) -> str:
    row = log.row(call[0])
    name: str = strict(getattr(row.message.content[call[1]], "name", "")) if row else ""
    return name


def _stand_in(call: ToolCall, options: Options) -> ToolOutput:
    text = options.pending(copied(call)) if options.pending else None
    if text is None:
        return ToolOutput(call.name, UNKNOWN_OUTCOME, True, call.call_id)
    if not isinstance(text, str):
        raise InvalidArgument("pending must return text for the model, or None for the usual error.")
    return ToolOutput(call.name, strict(text), None, call.call_id)


def with_strays_quoted(rows: list[Row], strays: set[Place]) -> list[Row]:
    """Parts keep their indexes. A stray in the assistant's message is left for the arranging to pass over."""
    result: list[Row] = []
    after: list[Row] = []
    for row in rows:
        content = list(row.message.content)
        found = [(at, part) for at, part in enumerate(content) if (row.position, at) in strays]
        quotes = {at: _quoted(part) for at, part in found if isinstance(part, ToolOutput)}
        if quotes and row.message.role == "assistant":
            message = Message("user", [part for quote in quotes.values() for part in quote])
            after.append(Row(row.position, message, 0, 0, None, None, None))
        elif quotes:
            for at, (text, *files) in quotes.items():
                content[at] = text
                content += files
            role = "system" if row.message.role == "system" else "user"
            row = replace(row, message=replace(row.message, role=role, content=content, extra=None), tokens=0)
        result.append(row)
    return result + after


def _quoted(output: ToolOutput) -> list[Part]:
    held = output_parts(output) or [Text(as_text(output.output))]
    files: list[Part] = [part for part in held if isinstance(part, (FileData, InlineData))]
    text = "\n".join(describe(part) for part in held if not isinstance(part, (FileData, InlineData)))
    # The fence is longer than any in the text, so that a tool cannot close it and go on as the user.
    fence = '"' * max([3, *(len(run) + 1 for run in re.findall('"{3,}', text))])
    source = f"the tool {output.name}" if output.name else "a tool"
    if output.call_id:
        source += f" (call {output.call_id[:64]})"
    heading = " ".join(f"[{'An error' if output.is_error else 'Output'} from {source}, not the user's words:]".split())
    return [Text(f"{heading}\n{fence}\n{text}\n{fence}"), *files]
