"""Whether a window extends the request before it, so that a prompt cache can serve it, and if not, why."""

import zlib
from itertools import takewhile
from operator import attrgetter

from msgspec.structs import replace

from store.model.results import CacheMiss
from store.model.window import ReplyRecord, Sketch, Window
from store.window.request import digest_of_start

_CHANGE_NO_MESSAGE = ("cache-mark", "ceiling", "gap")
_SIGN_RANGE = 10**6
_shape = attrgetter("plan", "system", "summary", "pins")


def with_cache_miss(window: Window) -> ReplyRecord:
    """Its record, with the cause of its miss and with what the next window needs to find its own."""
    if window._record.sketch is not None:
        return window._record
    cause, sketch, before = _cause(window), _sketch(window, window._record.end), window._previous
    is_rewritten = cause is None and before is not None and (before.sketch or sketch).history != sketch.history
    return replace(
        window._record, cache_miss=cause, sketch=sketch, sent=len(window._sent), follows_rewrite=is_rewritten
    )


def _sketch(window: Window, end: int) -> Sketch:
    """Of the part of the window that comes before position ``end``."""
    checksums = {True: 0, False: 0}
    for sent in takewhile(lambda sent: sent.position is None or sent.message.role == "system", window._sent):
        if (sent.position or 0) < end or not end:
            is_system, text = sent.message.role == "system", sent.message.text() or ""
            checksums[is_system] = zlib.crc32(text.encode("utf-8", "replace"), checksums[is_system])
    edits = [edit.kind for edit in window.edits if (edit.position or 0) < end and edit.kind not in _CHANGE_NO_MESSAGE]
    signs = window._history_mark or 0, checksums[True], checksums[False]
    history, system, added = (sign % _SIGN_RANGE for sign in signs)
    return Sketch(history, system, added, {kind: edits.count(kind) for kind in dict.fromkeys(edits)})


def _cause(window: Window) -> CacheMiss | None:
    now, before = window._record, window._previous
    if before is None:
        return "first"
    if (now.settings.format, now.settings.model) != (before.settings.format, before.settings.model):
        return "model"
    if now.tools != before.tools:
        return "tools"
    sketch = _sketch(window, before.end)
    if (_shape(now) == _shape(before) and sketch == before.sketch) or _extends(window, before):
        return None
    earlier = before.sketch or sketch
    changed = {kind for kind, _ in sketch.edits.items() ^ earlier.edits.items()}
    has_new_summary = now.summary is not None and now.summary != before.summary
    # A summary that the host has stored moves the cut itself. A policy's own follows a cut that had to move.
    is_cut_by_summary = has_new_summary and not now.settings.summarizes and now.plan.cut == (now.summary or 0) + 1
    causes: dict[CacheMiss, bool] = {
        "system": now.system != before.system or sketch.system != earlier.system,
        "cut": not is_cut_by_summary and (now.plan.cut != before.plan.cut or now.plan.squeeze != before.plan.squeeze),
        "summary": now.summary != before.summary or (now.summary is not None and sketch.added != earlier.added),
        "mask": "masked" in changed,
        "recall": "brought-back" in earlier.edits,
    }
    return next((cause for cause, holds in causes.items() if holds), "cut" if "shortened" in changed else "edit")


def _extends(window: Window, before: ReplyRecord) -> bool:
    """The exact test. It hashes the history, so it is made only where something has changed."""
    earlier = [sent.message for sent in takewhile(lambda sent: (sent.position or 0) < before.end, window._sent)]
    return before.sent in (None, len(earlier)) and digest_of_start(window, earlier) == before.digest
