"""A made-up agent that scans airports, with a user who says "carry on" every few steps."""

import random
from collections.abc import Callable, Iterator

from harness.scripted import CountingProvider
from store import Conversation, Message, Policy, Text, ToolCall, ToolOutput

TASK = "Find the red suitcase with tag LX-204, and send it to the Hotel Aurora."
RULE = "Never book a courier that costs over 80 euros."
_WORDS = "the bag left Lisbon on a late flight and will reach your hotel before noon with its tag still on".split()  # noqa: SIM905


def steps(
    chat: Callable[[], Conversation], policy: Policy, provider: CountingProvider, count: int, words: int = 120
) -> Iterator[int]:
    """Yields the position of each reply. ``chat()`` is asked for anew at each step."""
    rng = random.Random(count)
    chat().append([Message("user", TASK), Message("assistant", "I will."), Message("user", RULE, pinned=True)])
    for step in range(count):
        call = ToolCall("scan", {"airport": step}, f"call_{step}")
        provider.next = call if step % 4 != 3 else Text(f"Step {step}: {_prose(rng, words // 3)}")
        handle = chat()
        handle.send(policy, provider, max_tokens=100)
        yield handle.entries(last=1)[0].position
        output = ToolOutput("scan", f"Step {step}: {_prose(rng, words)}", call_id=call.call_id)
        handle.append(Message("tool", [output]) if provider.next is call else Message("user", f"Carry on ({step})."))


def _prose(rng: random.Random, mean: int) -> str:
    return " ".join(rng.choices(_WORDS, k=max(1, round(rng.lognormvariate(-0.18, 0.6) * mean))))
