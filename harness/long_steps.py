"""A made-up run in which a step is now and then far longer than the rest, and how full its windows stay."""

import json
import random
from typing import Literal, NamedTuple

from store import Conversation, Message, Policy, ToolCall, ToolOutput

Kind = Literal["reply", "argument", "output"]
KINDS: tuple[Kind, ...] = ("reply", "argument", "output")
_WORDS = "the bag left Lisbon on a late flight and will reach your hotel before noon with its tag still on"


class Fullness(NamedTuple):
    """Of the windows that were cut."""

    shares: list[float]
    """Each one's share of the budget."""
    cached: float
    """The share of their text that continues the start of the request before."""


def run(chat: Conversation, policy: Policy, kind: Kind, *, every: int, steps: int, is_recorded: bool) -> Fullness:
    """At ``every`` so many steps, a part of this ``kind`` has 900 to 4,000 words. The format must have ``messages``."""
    chance = random.Random(every)

    def words(count: int) -> str:
        return " ".join(chance.choices(_WORDS.split(), k=count))

    chat.append(Message("user", "Find the bag with the tag LX-204."))
    shares, cached, total, last = [], 0, 0, list[str]()
    for step in range(steps):
        window = chat.window(policy)
        sent = list(map(json.dumps, window.request["messages"]))
        if window.cut and policy.budget:
            same = next((at for at, (old, new) in enumerate(zip(last, sent, strict=False)) if old != new), len(last))
            shares.append(window.tokens / policy.budget)
            cached, total = cached + sum(map(len, sent[:same])), total + sum(map(len, sent))
        last, size = sent, chance.randint(900, 4_000) if step % every == every - 1 else 0
        if kind == "reply" and (size or step % 3 == 0):
            reply, answer = Message("assistant", words(size or 60), stop_reason="stop"), Message("user", "Carry on.")
        else:
            call = ToolCall("f", {"body": words(size if kind == "argument" and size else 5)}, f"c{step}")
            output = ToolOutput("f", words(size if kind == "output" and size else 70), call_id=call.call_id)
            reply, answer = Message("assistant", [call]), Message("tool", [output])
        chat.append([reply, answer], window=window if is_recorded else None)
    return Fullness(shares, cached / total)
