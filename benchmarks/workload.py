"""A made-up, tool-heavy conversation as Responses items: an agent that reads records, with a user now and then."""

import base64
import json
import random
from collections.abc import Iterator
from itertools import count, islice
from typing import Any

Item = dict[str, Any]

FORMAT = "openai-responses"
_WORDS = (  # noqa: SIM905
    "order refund flight booking passenger customer changed cancelled because the a to of and for with was is not "
    "payment card seat baggage please confirm address delivery tomorrow status policy allows within hours after"
).split()


def _sentence(rng: random.Random, words: int) -> str:
    return " ".join(rng.choices(_WORDS, k=words)).capitalize() + "."


def _record(rng: random.Random) -> Item:
    return {
        "id": f"{rng.getrandbits(32):08x}",
        "status": rng.choice(["open", "paid", "shipped"]),
        "amount": round(rng.uniform(5, 900), 2),
        "date": f"2026-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}",
        "note": _sentence(rng, rng.randint(4, 18)),
    }


def steps(seed: int = 0) -> Iterator[list[Item]]:
    """Calls with their outputs, which have 1 to 40 records and a median of 5."""
    rng = random.Random(seed)
    while True:
        call_id = f"call_{rng.getrandbits(96):024x}"
        arguments = json.dumps({"customer": f"{rng.getrandbits(32):08x}", "query": _sentence(rng, 5)})
        records = [_record(rng) for _ in range(min(40, max(1, round(rng.lognormvariate(1.6, 0.8)))))]
        name = rng.choice(["search_orders", "get_customer", "list_payments"])
        yield [
            {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments},
            {"type": "function_call_output", "call_id": call_id, "output": json.dumps(records)},
        ]


def reasoned_steps(seed: int = 0) -> Iterator[list[Item]]:
    """The same as a reasoning model gives them: sealed reasoning comes first, and the reply's items have ids."""
    rng = random.Random(seed)
    for call, output in steps(seed):
        sealed = base64.b64encode(rng.randbytes(600)).decode()
        reasoning = {"type": "reasoning", "id": f"rs_{rng.getrandbits(192):048x}", "summary": []}
        call |= {"id": f"fc_{rng.getrandbits(192):048x}", "status": "completed"}
        yield [reasoning | {"encrypted_content": sealed}, call, output]


def conversation(length: int, seed: int = 0, *, reasoned: bool = False) -> list[Item]:
    """Turns of a question, four steps and an answer."""
    rng, work = random.Random(seed), reasoned_steps(seed) if reasoned else steps(seed)

    def items() -> Iterator[Item]:
        for _ in count():
            yield {"role": "user", "content": _sentence(rng, rng.randint(8, 40))}
            for step in islice(work, 4):
                yield from step
            yield {"role": "assistant", "content": _sentence(rng, rng.randint(20, 90))}

    return list(islice(items(), length))
