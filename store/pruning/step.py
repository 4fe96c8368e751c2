"""A step, and the forms in which a window can send it. Each is worked out once."""

import msgspec

from store.formats.arranging import arrange
from store.formats.base import Edit, Format, Piece
from store.model.log import Log, Row
from store.model.message import Message
from store.model.parts import FileData, InlineData, ToolOutput, flattened
from store.pruning.options import Options
from store.pruning.repair import repaired, with_strays_quoted
from store.pruning.shorten import shared, shortened

NO_IDS: frozenset[str] = frozenset()
_QUOTING_TOKENS = 40
_MOST_FORMS = 8


class Form(msgspec.Struct, gc=False):
    pieces: list[Piece]
    edits: list[Edit]
    ids: set[str]
    cost: int
    is_shortened: bool


class Step:
    def __init__(self, rows: list[Row], log: Log, options: Options, *, leading: bool = False) -> None:
        self.rows = rows
        self.first, self.last = rows[0].position, rows[-1].position
        self.start, self.end = rows[0].total - rows[0].tokens, rows[-1].total
        """The running token total before and after the step."""
        self.size = sum(row.size for row in rows)
        self._leading = leading
        self._repaired = repaired(rows, log, options)
        self._forms: dict[object, Form] = {}
        self.outputs = self.files = 0
        for row in self._repaired.rows:
            for part in flattened(row.message.content):
                if type(part) is ToolOutput:
                    self.outputs += row.position >= 0
                elif type(part) is InlineData or type(part) is FileData:
                    self.files += 1

    @classmethod
    def added(cls, message: Message, log: Log, options: Options, *, leading: bool = False) -> "Step":
        """A step for a message that is not in the log."""
        return cls([Row(-1, message, 0, 0, None, None, None, None, False)], log, options, leading=leading)

    def form(
        self,
        options: Options,
        *,
        cap: int | None = None,
        mask: bool = False,
        squeeze: bool = False,
        changed: bool = False,
        taken: frozenset[str] = NO_IDS,
    ) -> Form:
        """``changed`` says that the history before the step is not what the model saw when it wrote the step."""
        key = cap, mask, squeeze, changed, taken
        form = self._forms.get(key)
        if form is None:
            if changed:
                form = self.form(options, cap=cap, mask=mask, squeeze=squeeze, taken=taken)
                edits = list(form.edits)
                if (pieces := after_change(form.pieces, options.format, edits)) is not form.pieces:
                    form = Form(pieces, edits, form.ids, options.total(pieces), form.is_shortened)
            elif cap is not None and not mask and (whole := self.form(options, taken=taken)).cost <= cap:
                form = whole
            else:
                form = self._make(options, cap, mask, squeeze, taken)
            if len(self._forms) >= _MOST_FORMS:
                self._forms = {}
            self._forms[key] = form
        return form

    def _make(self, options: Options, cap: int | None, mask: bool, squeeze: bool, taken: frozenset[str]) -> Form:
        rows, strays = self._repaired.rows, self._repaired.strays
        edits: list[Edit] = []
        if cap and self.outputs > 1 and not (mask or squeeze):
            cap = shared(cap, rows, options)
        if mask or cap is not None:
            cap = max(0, cap - _QUOTING_TOKENS) if strays and cap else cap
            rows = [shortened(row, options, edits, mask=mask, cap=cap, everything=squeeze) for row in rows]
        if strays:
            rows = with_strays_quoted(rows, strays)
        step = arrange(rows, options.format, repair=True, taken=taken, leading=self._leading, left_out=strays)
        all_edits = self._repaired.edits + edits + step.edits
        return Form(step.pieces, all_edits, step.ids, options.total(step.pieces), bool(edits))


def after_change(pieces: list[Piece], format: Format, edits: list[Edit]) -> list[Piece]:
    """``pieces`` less what the provider would refuse once the history before them has changed."""
    kept, unbound = [], False
    for piece in pieces:
        message = format.after_change(piece.message) if piece.message.origin == format.name else piece.message
        if message is piece.message:
            kept.append(piece)
            continue
        unbound = True
        edits.append(Edit("unbound", piece.position))
        if message.content:
            kept.append(Piece(piece.position, message))
    return kept if unbound else pieces
