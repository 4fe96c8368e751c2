"""A policy's count against the provider's, on recorded loops that are replayed through a store."""

from collections import defaultdict
from itertools import takewhile
from typing import Any

from msgspec.structs import replace

from harness.shared import lines
from harness.token_accuracy import content_of
from store import Conversation, Policy, Store, Usage, formats


def _replayed(chat: Conversation, loop: dict[str, Any], names_the_model: bool) -> list[float]:
    """Each reply is stored with its window and with the count that the provider reported for the request before it."""
    policy = Policy(None, loop["format"], model=loop["model"] if names_the_model else None, tools=loop["tools"] or None)
    ratios, stored, answered = [], 0, None
    for step in loop["steps"]:
        new = formats.read(loop["format"], step["request"])[stored:]
        stored += len(new)
        reply = list(takewhile(lambda message: message.role == "assistant", new))
        if answered and reply:
            reply[-1] = replace(reply[-1], usage=Usage(answered[1], 0))
            chat.append(reply, window=answered[0])
            new = new[len(reply) :]
        chat.append(new)
        answered = chat.window(policy), step["input_tokens"]
        ratios.append(answered[0].tokens / answered[1])
    return ratios


def against_bills(names_the_model: bool = True) -> dict[tuple[str, str], list[float]]:
    """Our count / the provider's, by what the loop holds and by whether the request is its first."""
    found = defaultdict(list)
    with Store(":memory:") as db:
        for loop in lines("corpus/billed.jsonl"):
            content = content_of(formats.read(loop["format"], loop["steps"][-1]["request"]))
            first, *later = _replayed(db.conversation(loop["id"]), loop, names_the_model)
            if content == "text":
                found["text", "first"].append(first)
            found[content, "later"] += later
    return dict(sorted(found.items(), key=lambda entry: (entry[0][0] != "text", entry[0])))
