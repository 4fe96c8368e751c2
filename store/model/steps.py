"""Steps: the smallest runs of messages that a window can keep or leave out."""

import math
from collections.abc import Iterable, Iterator

from store.model.log import Row
from store.model.pairing import Place


def in_time(row: Row, call: Place) -> bool:
    """Whether an output in ``row`` came before the next reply after ``call``."""
    return row.reply is not None and call[0] >= row.reply


def steps_backwards(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """Group rows, given newest first, into steps, newest first. The rows of a step are in order."""
    step: list[Row] = []
    start, answered = 0, math.inf
    for row in rows:
        position, reply = row.position, row.reply
        if step and position < start:  # The message that the step began with was pruned.
            yield step[::-1]
            step = []
        if not step:
            start, answered = position, math.inf
        # The rest of a reply, and an output that came in time, must be sent with the reply's beginning.
        if reply is not None and reply < start:
            answers = row.answers
            if row.message.role == "assistant" or (answers and max(answers.values())[0] >= reply):
                start = reply
        if row.answers:
            answered = min([answered, *(call[0] for call in row.answers.values() if in_time(row, call))])
        # A compaction also replaces the earlier messages of its own reply.
        if row.compaction == position and answered >= position:
            start = position
        step.append(row)
        if position == start:
            yield step[::-1]
            step = []
    if step:
        yield step[::-1]
