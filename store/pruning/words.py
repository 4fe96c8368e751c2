"""What the user said before the cut, as one message. This is how a window keeps the task."""

from collections.abc import Container

from store.model.json import strict
from store.model.message import Message
from store.model.steps import UserText
from store.model.text import head_and_tail, largest_that_fits
from store.model.window import Edit, SentMessage
from store.pruning.options import Options
from store.pruning.translate import SentStep

MOST_WORDS = 20
"""How many of the user's newest messages are kept, beside the first."""

_OPENING = "[The user's earlier words, for reference. Do not answer them again.]"
_CLOSING = "[End of the earlier words.]"
_FRAME_TOKENS = Message("user", f"{_OPENING}\n{_CLOSING}").estimated_tokens() + 2
_NO_FILES = Message("user")
_SEPARATOR, _SEPARATOR_TOKENS = "\n---\n", 3


def earlier_words(said: list[UserText], sent: Container[int], room: int, options: Options) -> SentStep | None:
    """``said`` is the first user message and then the newest. Those at ``sent`` are in the window already.

    The step holds those that fit in ``room``, and has an edit for each.
    """
    first = [one for one in said[:1] if one.position not in sent and one.text.strip()]
    newest = [one for one in reversed(said[1:]) if one.position not in sent and one.text.strip()][:MOST_WORDS]
    if first and _cost(first, options) > room:
        [whole] = first
        shorter = largest_that_fits(
            lambda keep: [_shortened(whole, keep)],
            lambda tried: _cost(tried, options) <= room,
            min(len(whole.text), 40 * room),
        )
        first = shorter if _cost(shorter, options) <= room else []
    kept = [*first, *newest[::-1]]
    if (cost := _cost(kept, options)) > room:
        kept = first
        for one in newest:
            kept = tried if _cost(tried := sorted([*kept, one]), options) <= room else kept
        cost = _cost(kept, options)
    if not kept:
        return None
    edits = [Edit("earlier-words", one.position) for one in kept]
    return SentStep(range(0), [SentMessage(None, _message(kept), cost=cost)], edits, (), cost, False)


def _shortened(said: UserText, keep: int) -> UserText:
    text = head_and_tail(said.text, keep)
    return UserText(said.position, text, Message("user", text).estimated_tokens())


def _message(kept: list[UserText]) -> Message:
    text = f"{_OPENING}\n{_SEPARATOR.join(one.text for one in kept)}\n{_CLOSING}"
    return Message("user", text if text.isascii() else strict(text))


def _cost(kept: list[UserText], options: Options) -> int:
    """The message's cost. It uses the stored estimates, so that the text is not counted again for every window."""
    if options.counter is not None:
        return options.cost(_message(kept))
    return options.cost(_NO_FILES, _FRAME_TOKENS + sum([one.tokens + _SEPARATOR_TOKENS for one in kept]))
