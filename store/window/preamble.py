"""What goes between the system prompt and the tail: summaries, earlier words, pins, and the turn's opening message."""

from bisect import bisect_left
from collections.abc import Container
from collections.abc import Set as AbstractSet
from itertools import accumulate

from store.formats.registry import settings_of
from store.model.json import strict
from store.model.message import Message
from store.model.steps import Log, Row, UserText
from store.model.text import head_and_tail, largest_that_fits
from store.model.window import Edit, Plan, SentMessage
from store.window.policy import Policy
from store.window.ready import Direct, direct_of, ready_among
from store.window.repairs import SentStep
from store.window.steps import Summaries, step_holding
from store.window.tail import Cut, whole_step

SUMMARY_SHARE = 0.2
_Placed = tuple[float, SentStep]
"""A step, with where it stands in the log's order."""


class Preamble:
    """Makes the steps that go before the tail of one window. It caches them, since many cuts share a turn."""

    def __init__(self, log: Log, direct: Direct, summarised: Summaries, plan: Plan, policy: Policy) -> None:
        self._room = plan.room
        self._log, self._direct, self._summarised, self._policy = log, direct, summarised, policy
        self._pins: list[SentStep] = []
        self._settings: dict[int, AbstractSet[str]] = {}
        """For each pin that is kept only because it changes settings, the names of those settings."""
        for position in log.pins:
            if position >= (self._pins[-1].span.stop if self._pins else log.start):
                self._add_pin(step_holding(position, log), position)
        stored = [at for at, content in summarised.ahead if not isinstance(content, Message)]
        self._starts = sorted([*stored, *(pin.span.start for pin in self._pins)])
        always_sent = (0 if pin.span.start in self._settings else pin.cost for pin in self._pins)
        self._cost_of_pins = list(accumulate(always_sent, initial=0))
        self._by_turn: dict[tuple[int | None, int, float], list[SentStep]] = {}

    def _add_pin(self, step: list[Row], position: int) -> None:
        rules, [row] = self._policy.rules, [row for row in step if row.position == position]
        if (settings := settings_of(row.message)) and not any(held.message.pinned for held in step):
            if row.message.origin != rules.name and not rules.takes_everything:
                return
            step, self._settings[position] = [row], settings
        self._pins.append(whole_step(step, self._log, self._policy))

    def _pins_before(self, cut: Cut) -> list[SentStep]:
        """The pins before ``cut``, except changes of settings that later changes have fully overridden."""
        pins, set_since = [], set[str]()
        for pin in reversed(self._pins):
            settings = self._settings.get(pin.span.start)
            if pin.span.start < cut.position and not (settings and settings <= set_since):
                pins.append(pin)
                set_since.update(settings or ())
        return pins[::-1]

    @property
    def is_changeable(self) -> bool:
        """Whether a step that was made so far can come out otherwise from the same rows."""
        return any(step.is_changeable for steps in (self._pins, *self._by_turn.values()) for step in steps)

    def least_cost(self, cut: Cut) -> int:
        """What the pins before ``cut`` cost. It rules out a cut without making its steps."""
        return self._cost_of_pins[bisect_left(self._pins, cut.position, key=lambda pin: pin.span.start)]

    def of(self, cut: Cut, extras: float = 1) -> list[SentStep]:
        """The steps before a tail that begins at ``cut``."""
        passed = bisect_left(self._starts, cut.position) + ((cut.turn or 0) < cut.position)
        if (key := (cut.turn, passed, extras)) not in self._by_turn:
            self._by_turn[key] = self._made(cut, extras)
        return self._by_turn[key]

    def _made(self, cut: Cut, extras: float) -> list[SentStep]:
        log, policy, turn, compaction = self._log, self._policy, cut.turn, self._summarised.compaction
        pins = self._pins_before(cut)
        # The provider's own compaction must come first, so what is pinned before it moves to just after it.
        placed: list[_Placed] = [(max(pin.span.start, (compaction or -1) + 0.5), pin) for pin in pins]
        # If the compaction retained messages, those come first instead.
        leads_pins = pins and len(self._summarised.ahead) == 1
        for at, content in self._summarised.ahead:
            is_due = isinstance(content, Message) or at < cut.position or (at == compaction and leads_pins)
            if is_due and (isinstance(content, Message) or not any(at in pin.span for pin in pins)):
                placed.append((at + 0.25 * isinstance(content, Message), self._standing(content, extras)))
        needs_opener = turn is not None and turn < cut.position and self._summarised.needs_opener(turn)
        if turn is not None and needs_opener and not any(turn in pin.span for pin in pins):
            placed += [(turn, step) for step in self._direct.between(turn, turn + 1) or self._opener(turn)]
        room = int(policy.keep_user * (self._room or 0) * extras)
        if room and turn is not None and turn > log.start and compaction is None:
            sent = {position for pin in pins for position in pin.span}
            if words := earlier_words(log.user_texts(turn, MOST_WORDS + len(pins), room), sent, room, policy):
                placed.append((words.edits[0].position or 0, words))
        return [step for _, step in sorted(placed, key=lambda pair: pair[0])]

    def _opener(self, turn: int) -> list[SentStep]:
        rows, policy = self._log.rows(turn, turn + 1), self._policy
        direct = direct_of(ready_among(rows, policy.ready_bit), policy)
        return direct.between(turn, turn + 1) or [whole_step([row], self._log, policy) for row in rows]

    def _standing(self, content: list[Row] | Message, extras: float) -> SentStep:
        policy = self._policy
        if isinstance(content, Message) and self._room is not None:
            content = Message("user", within(content.text() or "", int(SUMMARY_SHARE * self._room * extras), policy))
        return whole_step(content, self._log, policy)


def within(text: str, room: int, policy: Policy) -> str:
    """``text``, cut to its head and tail if it would cost more than ``room``."""

    def fits(tried: str) -> bool:
        return policy.cost(Message("user", tried)) <= room

    return text if fits(text) else largest_that_fits(lambda keep: head_and_tail(text, keep), fits, len(text))


MOST_WORDS = 20
"""How many of the user's newest messages are kept, beside the first."""

_OPENING = "[The user's earlier words, for reference. Do not answer them again.]"
_CLOSING = "[End of the earlier words.]"
_FRAME_TOKENS = Message("user", f"{_OPENING}\n{_CLOSING}").estimated_tokens() + 2
_NO_FILES = Message("user")
_SEPARATOR, _SEPARATOR_TOKENS = "\n---\n", 3


def earlier_words(said: list[UserText], sent: Container[int], room: int, policy: Policy) -> SentStep | None:
    """``said`` is the first user message and then the newest. Those at ``sent`` are in the window already.

    The step holds those that fit in ``room``, and has an edit for each.
    """
    unsent = [user_text for user_text in said if user_text.position not in sent and user_text.text.strip()]
    first = unsent[:1] if unsent[:1] == said[:1] else []
    newest = unsent[len(first) :][::-1][:MOST_WORDS]
    if first and _cost(first, policy) > room:
        [whole] = first
        shorter = largest_that_fits(
            lambda keep: [_shortened(whole, keep)],
            lambda tried: _cost(tried, policy) <= room,
            min(len(whole.text), 40 * room),
        )
        first = shorter if _cost(shorter, policy) <= room else []
    kept = [*first, *newest[::-1]]
    if (cost := _cost(kept, policy)) > room:
        kept = first
        for user_text in newest:
            kept = tried if _cost(tried := sorted([*kept, user_text]), policy) <= room else kept
        cost = _cost(kept, policy)
    if not kept:
        return None
    edits = [Edit("earlier-words", user_text.position) for user_text in kept]
    return SentStep(
        range(0), [SentMessage(None, _message(kept), cost=cost)], edits, call_ids=(), cost=cost, may_be_bound=False
    )


def _shortened(said: UserText, keep: int) -> UserText:
    text = head_and_tail(said.text, keep)
    return UserText(said.position, text, Message("user", text).estimated_tokens())


def _message(kept: list[UserText]) -> Message:
    words = _SEPARATOR.join([user_text.text for user_text in kept]).replace(_CLOSING, f"({_CLOSING[1:-1]})")
    text = f"{_OPENING}\n{words}\n{_CLOSING}"
    return Message("user", text if text.isascii() else strict(text))


def _cost(kept: list[UserText], policy: Policy) -> int:
    """The message's cost. It uses the stored estimates, so that the text is not counted again for every window."""
    if policy.counter is not None:
        return policy.cost(_message(kept))
    return policy.cost(_NO_FILES, _FRAME_TOKENS + sum([user_text.tokens + _SEPARATOR_TOKENS for user_text in kept]))
