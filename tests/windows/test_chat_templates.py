"""An open model's chat template that takes the uncut log takes every window of it."""

import contextlib
import json
import re
from itertools import zip_longest

import pytest
from msgspec.structs import replace

from harness.chat_templates import TEMPLATES, refusal
from store import BudgetTooSmall, Message, Policy, Reasoning, fit, formats
from tests.samples import answer, calls, prose, says, system, task, user

CHAT = "openai-chat"
MISTRALS, GEMMA_2 = TEMPLATES[:3], TEMPLATES[3]


def with_short_ids(messages):
    """Mistral's templates would refuse any log with other ids, and so would never be tried."""
    text = json.dumps(messages)
    for number, id in enumerate(dict.fromkeys(re.findall(r'"tool_call_id": ("[^"]+")', text))):
        text = text.replace(id, f'"c{number:08}"')
    return json.loads(text)


def windows_of(chat):
    """Cut, masked and with earlier words; then again with pins, and with each of several summaries."""
    whole, end = chat.window(None, format=CHAT).tokens, chat.info().messages

    def at_budgets(*shares):
        for share in shares:
            with contextlib.suppress(BudgetTooSmall):
                yield chat.window(int(whole * share), format=CHAT, slack=0)
            with contextlib.suppress(BudgetTooSmall):
                yield chat.window(Policy(int(whole * share), CHAT, keep_outputs=1, keep_user=0.3))

    yield from at_budgets(0.3, 0.45, 0.6, 0.8, 2)
    for position in (end // 4, end // 3 + 1):
        chat.pin(position)
        yield from at_budgets(0.55)
    for through in range(end // 2, end // 2 + 3):
        chat.summarize("The bag is lost.", through=through)
        yield from at_budgets(0.6, 2)


def refused(chat, log, stop_reasons=()):
    """The templates that take the log, and their reasons for refusing any of its windows."""
    takers = [name for name in TEMPLATES if refusal(name, log) is None]
    messages = zip_longest(formats.read(CHAT, log), stop_reasons)
    chat.append([replace(message, stop_reason=reason) for message, reason in messages])
    requests = {json.dumps(window.request["messages"]) for window in windows_of(chat)}
    assert len(requests) > 3
    return takers, {(name, why) for one in requests for name in takers if (why := refusal(name, json.loads(one)))}


def turns(steps):
    return [
        one
        for n in range(6)
        for one in (user(prose(25, n)), *task(steps, prefix=f"t{n}s")[1:], says(prose(60, n), stop_reason="stop"))
    ]


THOUGHT = Message("assistant", [Reasoning("Hm.", extra={"$key": "reasoning_content"})], origin=CHAT)
LATE = [user(), calls("late", stop_reason="tool_calls"), says("Looking."), answer("late")]
EARLY = [user(), calls("early"), says("Looking."), answer("early")]
LOGS = {
    "talk": [system(), *turns(0), user()],
    "tools": [system(), *turns(2), *task(3)],
    "one-long-turn": [system(), *task(14)],
    "only-reasoning": [*turns(0), user(), THOUGHT, *turns(0)[:4], user()],
    "answer-before-the-output": [*turns(1), *EARLY, user(), says(), user()],
    "late-output": [*turns(1), *LATE, user(), says(), user()],
}


@pytest.mark.parametrize("backend", ["sqlite"], indirect=True)
@pytest.mark.parametrize("name", LOGS)
def test_every_template_takes_the_windows_of_a_log_that_it_takes(chat, name):
    written = [one for message in LOGS[name] for one in formats.write(CHAT, [message])["messages"]]
    takers, refusals = refused(chat, with_short_ids(written), [one.stop_reason for one in LOGS[name]])

    assert refusals == set()
    assert set(takers) >= {"talk": set(TEMPLATES), "tools": set(TEMPLATES) - {GEMMA_2}}.get(name, {MISTRALS[0]})


@pytest.mark.parametrize("backend", ["sqlite"], indirect=True)
@pytest.mark.slow
def test_every_template_takes_the_windows_of_whole_runs(new_chat, traffic):
    runs, tried = traffic.runs(), set()
    for run in runs[:: max(1, len(runs) // 10)]:
        takers, refusals = refused(new_chat(), with_short_ids(run["messages"]))
        tried.update(takers)

        assert refusals == set(), run["id"]
    assert tried >= set(MISTRALS)


@pytest.mark.parametrize("name", MISTRALS)
def test_a_log_that_mistral_refuses_is_mended_when_the_model_is_named(name):
    log = [system(), *task(2), user(), user("Hello?")]

    assert refusal(name, fit(log, None, format=CHAT).request["messages"])
    assert refusal(name, fit(log, Policy(None, CHAT, model=name)).request["messages"]) is None
