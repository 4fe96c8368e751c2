"""Asks the release that is imported for many windows of one history, and writes down its answers.

As a program it reads pickled histories from its input, and writes a pickled ``Survey`` of each to its output.
"""

import json
import pickle
import random
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypedDict

import store
from benchmarks.comparing.histories import History
from store import BudgetTooSmall, Conversation, Message, Store, Window, fit, formats, recall_tool

Answer = dict[str, Any]
"""A window's fields, or ``needed``, or ``error``. A message, and an entry of a request, are JSON text."""
Question = tuple[int | None, dict[str, Any]]
"""A budget and options."""

_SHARES = (0.1, 0.35, 0.6, 0.9)
_MOST_WINDOWS_WHILE_GROWING = 12


class Survey(TypedDict):
    sizes: dict[str, tuple[int, int]]
    """For each format, the least budget that works and the cost of the whole history."""
    answers: dict[str, Answer]
    """By a line that says what was asked."""


def survey(history: History, sizes: dict[str, tuple[int, int]] | None = None) -> Survey:
    """Budgets are shares of ``sizes``. Pass another release's, so that both are asked the same."""
    messages = [message for body in history.bodies for message in formats.read(history.format, body)]
    sizes = sizes or {format: _size(messages, format) for format in formats.FORMATS}
    with Store(":memory:") as db:
        asked = _asked(db, messages, sizes, random.Random(history.id))
        return {"sizes": sizes, "answers": {label: _answer(make) for label, make in asked}}


def _size(messages: list[Message], format: str) -> tuple[int, int]:
    whole = fit(messages, None, format=format).tokens
    try:
        return fit(messages, 0, format=format).tokens, whole
    except BudgetTooSmall as error:
        return error.needed, whole


def _asked(
    db: Store, messages: list[Message], sizes: dict[str, tuple[int, int]], rng: random.Random
) -> Iterator[tuple[str, Callable[[], Any]]]:
    """Each thing to ask, with its label. It must be asked before the next is taken, since some change the store."""

    def labelled(way: str, make: Callable[..., Window], format: str, question: Question) -> tuple[str, Any]:
        budget, options = question
        shown = [name if callable(value) or name == "tools" else f"{name}={value!r}" for name, value in options.items()]
        label = f"{way}: {', '.join([f'budget={budget}', f'format={format}', *shown])}"
        return label, partial(make, budget, format=format, **options)

    def stored(name: str) -> Conversation:
        db.conversation(name).append(messages)
        return db.conversation(name)

    questions = {format: _questions(format, *size, rng) for format, size in sizes.items()}
    whole = stored("whole")
    for format, some in questions.items():
        for question in some:
            yield labelled("fit", partial(fit, messages), format, question)
            yield labelled("stored", whole.window, format, question)

    least, cost = sizes["anda"]
    for changes in (["summarised"], ["pruned"], ["summarised", "pruned"]):
        chat = stored(way := " and ".join(changes))
        if "summarised" in changes:
            through = rng.randrange(len(messages))
            chat.summarize("The earlier steps found nothing.", through=through)
            way += f" (through={through})"
        if "pruned" in changes:
            budget = least + int((cost - least) * rng.choice(_SHARES))
            way += f" (prune({budget}))"
            yield f"{way}: what is left", partial(_pruned, chat, budget)
        for format, some in questions.items():
            for question in [(None, {}), rng.choice(some)]:
                yield labelled(way, chat.window, format, question)

    # An agent asks the same after every append, which is when a cache can go wrong.
    for format, some in questions.items():
        chat, question = db.conversation(f"growing {format}"), rng.choice(some[3:])
        first_asked = rng.randint(0, max(0, len(messages) - _MOST_WINDOWS_WHILE_GROWING))
        for at, message in enumerate(messages):
            chat.append(message)
            if first_asked <= at < first_asked + _MOST_WINDOWS_WHILE_GROWING or at == len(messages) - 1:
                yield labelled(f"appended one by one (through={at})", chat.window, format, question)


def _questions(format: str, least: int, whole: int, rng: random.Random) -> list[Question]:
    # Shares start from the least budget that works, or a long system prompt would make most of them too small.
    shares = [least + int((whole - least) * share) for share in _SHARES]
    plain = dict.fromkeys([5, least, max(0, whole - 1), None, whole, *shares])
    options = {
        "slack": rng.choice([0, 0.1, 0.5, 1]),
        "keep_outputs": rng.choice([0, 1, 3]),
        "system": rng.choice(["Be exact.", "Be exact.", ""]),
        "tools": [recall_tool(format)],
        "counter": _count_by_length,
        "pending": lambda call: f"{call.name} is still running.",
    }
    singly: list[Question] = [(rng.choice([None, whole, *shares]), {name: value}) for name, value in options.items()]
    together = {name: value for name, value in options.items() if rng.random() < 0.6}
    return [*((budget, {}) for budget in plain), *singly, (rng.choice(shares) + 150, together)]


def _count_by_length(message: Message) -> int:
    fields = ("text", "args", "output")
    values = [getattr(part, field, "") for part in message.content for field in fields]
    return 3 + sum(len(value) // 4 if isinstance(value, str) else 10 for value in values)


def _pruned(chat: Conversation, budget: int) -> Answer:
    return {"deleted": chat.prune(budget), "positions": [entry.position for entry in chat.entries()]}


def _answer(make: Callable[[], Window | Answer]) -> Answer:
    try:
        window = make()
        if isinstance(window, dict):
            return window
        return {
            "request": {key: _as_texts(value) for key, value in window.request.items()},
            "tokens": window.tokens,
            "cut": window.cut,
            "edits": [(edit.kind, edit.position, edit.call_id) for edit in window.edits],
            "positions": list(window.positions),
            "costs": list(window.costs),
            "messages": _as_texts(formats.write("anda", window.messages)["messages"]),
        }
    except BudgetTooSmall as error:
        return {"needed": error.needed}
    except Exception as error:  # A crash is a difference like any other, and should not hide the rest.
        return {"error": f"{type(error).__name__}: {error}"}


def _as_texts(value: Any) -> str | list[str]:
    # Most windows of a history repeat the same entries, and a pickle holds an interned text only once.
    if isinstance(value, list):
        return [sys.intern(json.dumps(item, default=repr)) for item in value]
    return sys.intern(json.dumps(value, default=repr))


if __name__ == "__main__":
    pickle.dump(store.__file__, sys.stdout.buffer)
    for history in pickle.load(sys.stdin.buffer):
        pickle.dump(survey(history), sys.stdout.buffer)
        sys.stdout.buffer.flush()
