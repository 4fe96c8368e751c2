"""Steps: the smallest runs of messages that a window can keep or leave out."""

from collections.abc import Iterable, Iterator

from store.model.log import Row


def in_time(row: Row, call: tuple[int, int]) -> bool:
    """Whether an output in ``row`` came before the next reply after ``call``."""
    return row.reply is not None and call[0] >= row.reply


def _needs(row: Row) -> int:
    """The earliest position that must be sent with ``row``."""
    if row.reply is not None and (
        row.message.role == "assistant" or (row.answers and any(in_time(row, call) for call in row.answers.values()))
    ):
        return row.reply
    return row.position


def steps_backwards(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """Group rows, given newest first, into steps, newest first. The rows of a step are in order."""
    step: list[Row] = []
    start = 0
    for row in rows:
        if step and row.position < start:  # The message that the step began with was pruned.
            yield step[::-1]
            step = []
        start = min(start, _needs(row)) if step else _needs(row)
        step.append(row)
        if row.position == start:
            yield step[::-1]
            step = []
    if step:
        yield step[::-1]
