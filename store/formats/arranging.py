"""One step as a format wants it: ids legal and unique, and each reply followed by its outputs."""

import hashlib
from collections.abc import Collection
from collections.abc import Set as AbstractSet

import msgspec
from msgspec.structs import replace

from store.formats.base import Edit, Format, Piece, plain_name
from store.formats.crossing import adapted_message, adapted_parts
from store.formats.extras import RESPONSE_ONLY, note
from store.model.log import Row
from store.model.message import Message
from store.model.parts import Part, Reasoning, Text, ToolCall, ToolOutput

_Place = tuple[int, int]


class Arranged(msgspec.Struct, gc=False):
    pieces: list[Piece]
    edits: list[Edit]
    ids: set[str]
    """The call ids that the step uses."""


def arrange(
    rows: list[Row],
    format: Format,
    *,
    repair: bool,
    taken: AbstractSet[str] = frozenset(),
    leading: bool = False,
    left_out: Collection[_Place] = (),
) -> Arranged:
    """``taken`` are the ids of earlier steps. A row at a negative position was added by the window."""
    step = Arranged([], [], set())
    contents = [adapted_parts(row.message, format, repair) for row in rows]
    for row, parts in zip(rows, contents, strict=True):
        _report(row, parts, format, step.edits)
        if left_out and row.message.role == "assistant":
            parts[:] = [None if (row.position, index) in left_out else part for index, part in enumerate(parts)]
    outputs = _link(rows, contents, format, taken, step)
    arranger = _Arranger(format, repair, leading, step)
    if any(type(part) is ToolOutput for parts in contents for part in parts) and not _stays(rows, contents, format):
        arranger.rebuild(rows, contents, outputs)
    else:
        for row, parts in zip(rows, contents, strict=True):
            arranger.add(row, [part for part in parts if part is not None])
    return step


def _report(row: Row, parts: list[Part | None], format: Format, edits: list[Edit]) -> None:
    """Note each part that lost more than another provider's bookkeeping."""
    native = row.message.origin == format.name
    for old, new in zip(row.message.content, parts, strict=True):
        if new is old or (not native and (isinstance(old, Reasoning) or note(old, RESPONSE_ONLY))):
            continue
        if new is None:
            if native or not isinstance(old, Text):
                edits.append(Edit("dropped", row.position))
        elif type(new) is not type(old):
            edits.append(Edit("described", row.position))
        elif native or _differs(old, new):
            edits.append(Edit("mended", row.position, getattr(old, "call_id", None)))


def _differs(old: Part, new: Part) -> bool:
    if isinstance(old, ToolOutput) and isinstance(new, ToolOutput):
        held = isinstance(old.output, list) and old.output is not new.output
        return held and [type(part) for part in old.output] != [type(part) for part in new.output]
    return replace(old, extra=None) != new


def _link(
    rows: list[Row], contents: list[list[Part | None]], format: Format, taken: AbstractSet[str], step: Arranged
) -> dict[_Place, _Place]:
    """Give each call and its output one legal id. Returns where each call's output is in ``contents``."""
    calls: dict[_Place, tuple[ToolCall, bool]] = {}
    outputs: dict[_Place, _Place] = {}
    for number, (row, parts) in enumerate(zip(rows, contents, strict=True)):
        for index, part in enumerate(parts):
            if type(part) is ToolCall:
                given = part.call_id
                if not format.takes_everything and (given or format.needs_ids):
                    used = given in step.ids or (given in taken and not format.reuses_ids(row.message))
                    if used or not given or not format.takes_id(given):
                        part = parts[index] = replace(
                            part, call_id=_new_id(given, row.position, index, taken, step.ids)
                        )
                        step.edits.append(Edit("id", row.position, given))
                    step.ids.add(part.call_id or "")
                calls[row.position, index] = part, part.call_id != given
            elif type(part) is ToolOutput and not format.takes_everything:
                place = row.answers.get(index) if row.answers else None
                if place is not None and place in calls:
                    outputs[place] = number, index
                    parts[index] = _answering(*calls[place], part, row.message.origin == format.name, format)
                elif row.message.origin != format.name:
                    parts[index] = _alone(part, row.position, index, format)
    return outputs


def _answering(call: ToolCall, renamed: bool, output: ToolOutput, native: bool, format: Format) -> ToolOutput:
    if output.call_id != call.call_id and (renamed or format.needs_ids or not native):
        output = replace(output, call_id=call.call_id)
    if format.needs_output_names and output.name != call.name and not (native and output.name.strip()):
        output = replace(output, name=call.name)
    return format.answer(call, output)


def _alone(output: ToolOutput, position: int, index: int, format: Format) -> ToolOutput:
    """An output whose call is not among the messages written, as when the provider holds the history."""
    if format.needs_ids and not format.takes_id(output.call_id or ""):
        output = replace(output, call_id=_new_id(output.call_id, position, index, frozenset(), set()))
    return replace(output, name=plain_name(output.name)) if format.needs_output_names else output


def _new_id(given: str | None, position: int, index: int, taken: AbstractSet[str], own: set[str]) -> str:
    call_id = f"{given}:{position}:{index}"
    while True:
        call_id = "call_" + hashlib.sha256(call_id.encode("utf-8", "surrogatepass")).hexdigest()[:20]
        if call_id not in taken and call_id not in own:
            return call_id


def _stays(rows: list[Row], contents: list[list[Part | None]], format: Format) -> bool:
    """Whether the step can go message for message."""
    if format.takes_everything:
        return True
    said: list[Message] = []
    answers: list[Message] = []
    for row, parts in zip(rows, contents, strict=True):
        speaking = row.message.role == "assistant"
        answering = any(type(part) is ToolOutput for part in parts)
        if row.message.origin != format.name and (answering or format.joins_replies):
            return False
        if answering and (speaking or row.message.role == "system"):
            return False
        (said if speaking else answers).append(Message(row.message.role, [part for part in parts if part is not None]))
    return format.takes_as_placed(said, answers)


class _Arranger:
    def __init__(self, format: Format, repair: bool, leading: bool, step: Arranged) -> None:
        self._format, self._repair, self._leading, self._step = format, repair, leading, step

    def add(self, row: Row, content: list[Part], *, join_own: bool = False) -> None:
        """The messages of a reply from elsewhere become one; with ``join_own``, the format's own do too."""
        format, pieces = self._format, self._step.pieces
        position = row.position if row.position >= 0 else None
        message = adapted_message(row.message, content, format, self._repair, self._leading)
        native = row.message.origin == format.name
        if message is None:
            if native and len(content) == len(row.message.content):
                self._step.edits.append(Edit("dropped", position))
            return
        if native and message is not row.message and message != replace(row.message, content=content):
            self._step.edits.append(Edit("mended", position))
        follows_own = bool(pieces) and pieces[-1].message.role == message.role == "assistant"
        if follows_own and format.joins_replies and (join_own or not native):
            earlier = pieces.pop()
            if native:
                self._step.edits.append(Edit("joined", position))
            own = earlier.message if earlier.message.origin == format.name else message
            pieces.append(Piece(earlier.position, replace(own, content=earlier.message.content + message.content)))
        else:
            pieces.append(Piece(position, message, row.tokens if message is row.message and row.tokens else None))

    def rebuild(self, rows: list[Row], contents: list[list[Part | None]], outputs: dict[_Place, _Place]) -> None:
        """Send each run of the assistant's, then the outputs for its calls, then whatever else stood among those."""
        linked = set(outputs.values())
        waiting: list[_Place] = []
        interrupted = False

        def answer(places: list[_Place]) -> None:
            found = [part for number, index in places if isinstance(part := contents[number][index], ToolOutput)]
            positions = [rows[number].position for number, _ in places]
            messages = self._format.results(found) if found else []
            one_each = len(messages) >= len(found)
            for at, message in enumerate(messages):
                position = max(positions) if not one_each or at >= len(found) else positions[at]
                if mended := self._format.mend_message(message, self._repair):
                    self._step.pieces.append(Piece(position if position >= 0 else None, mended))
            places.clear()

        for number, (row, parts) in enumerate(zip(rows, contents, strict=True)):
            if row.message.role != "assistant":
                answer(waiting)
            run: list[Part] = []
            for index, part in enumerate(parts):
                if type(part) is not ToolOutput:
                    run += [] if part is None else [part]
                    interrupted = interrupted or (part is not None and row.message.role != "assistant")
                    if type(part) is ToolCall and (row.position, index) in outputs:
                        waiting.append(outputs[row.position, index])
                    continue
                if interrupted and row.position >= 0:
                    self._step.edits.append(
                        Edit("moved", row.position, getattr(row.message.content[index], "call_id", None))
                    )
                if row.message.role == "assistant" or (number, index) not in linked:
                    if run:
                        self.add(row, run, join_own=True)
                    run = []
                    answer(waiting if (number, index) in linked else [(number, index)])
            if run:
                self.add(row, run, join_own=True)
        answer(waiting)
