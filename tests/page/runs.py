"""Conversations that the page's tests share."""

from store import Message, Policy, ToolCall, ToolOutput, Usage
from tests.samples import answer, calls, prose, says, system, task, user

MODEL = "claude-sonnet-4-5"
TRACEBACK = 'Traceback (most recent call last):\n  File "a.py", line 1\nKeyError: 7'


def numbered(count):
    return "\n".join(f"line {number}" for number in range(count))


def long_steps(count, prefix="c"):
    steps = [(calls(f"{prefix}{n}", args={"n": n}), answer(f"{prefix}{n}", numbered(80))) for n in range(count)]
    return [message for step in steps for message in step]


def with_everything(chat):
    """Positions 0 to 21 are a task, 22 is a recorded reply, 24 has two branches, and 27 was interrupted."""
    chat.append([system(), *task(10, words=80)])
    chat.pin(3)
    chat.summarize("The bag left Lisbon.", through=5)
    paid = says(model=MODEL, usage=Usage(1000, 100, 750, 0), metadata={"rating": "good"})
    chat.append(paid, window=chat.window(Policy(700, "anthropic")))
    chat.append([user("And now?"), says("First try."), user("Go on."), says("Deep down.")])
    chat.append([calls("b"), answer("b", "Error: in a branch\n" + numbered(40))], at=26, keep=True)
    chat.append(says("Second try."), at=24, keep=True)
    edit = {"path": "a.py", "old_str": "x = 1\ntotal = price + tax", "new_str": "x = 1\ntotal = price - tax"}
    made = [ToolCall("delegate", {"task": prose(5)}, "d"), ToolCall("edit", edit, "e")]
    chat.append(Message("assistant", [*made, ToolCall("refund", {}, "r"), ToolCall("wipe", {}, "w")]))
    colours = " ".join(f"\x1b[{code}mcolour" for code in range(30, 38))
    chat.append(Message("tool", [ToolOutput("delegate", colours, None, "d"), ToolOutput("edit", TRACEBACK, None, "e")]))
    chat.mark("m25p2", "waiting")
    chat.mark("m25p3", "void")
    chat.append(says("I was about to", stop_reason="interrupted"))
    chat.child("scout", call="m25p0").append([user("Look."), calls("s"), answer("s", "lost", error=True)])
    chat.update(metadata={"reward": 0.5})
    return chat
