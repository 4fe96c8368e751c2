"""Whole runs of an agent at a library's desk, in OpenAI's Chat format."""

import json
import random

from tests.made_up.openai_chat import call, calls, result, says, user
from tests.samples import prose

_TOOLS = ("search_catalogue", "get_loans", "renew", "note")


def runs():
    """Ten, from a few messages to over a hundred. Each draws its call ids from a few, so they come back."""
    return [{"id": f"run-{number}", "messages": _run(random.Random(number), 2 + 2 * number)} for number in range(10)]


def _run(rng, turns):
    messages = [{"role": "system", "content": f"You work at a library's desk. {prose(300)}"}]
    for _ in range(turns):
        messages.append(user(_words(rng, 5, 40)))
        for _ in range(rng.choice([0, 1, 1, 2, 4])):
            ids = [f"call_{number}" for number in rng.sample(range(12), rng.choice([1, 1, 1, 2, 3]))]
            made = [call(id, json.dumps({"query": _words(rng, 1, 6)}), rng.choice(_TOOLS)) for id in ids]
            messages.append(calls(*made, content=rng.choice([None, None, _words(rng, 4, 20)])))
            messages += [result(id, _output(rng)) for id in ids]
        messages.append(says(_words(rng, 10, 90)))
    return messages


def _words(rng, least, most):
    return prose(rng.randint(least, most), rng.random())


def _output(rng):
    shelves = [{"shelf": rng.randrange(900), "title": _words(rng, 2, 6)} for _ in range(rng.randint(1, 15))]
    kinds = [json.dumps(shelves), _words(rng, 5, 60), "", "Error: no such reader", _words(rng, 900, 1500)]
    return rng.choices(kinds, [20, 10, 3, 3, 1])[0]
