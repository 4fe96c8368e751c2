"""How long a search takes with no index and with one, and what the index costs.

python -m benchmarks.search [MESSAGES]
"""

import sys
import time
import zlib
from functools import partial
from itertools import accumulate, cycle, islice
from random import Random
from typing import Any

from benchmarks.arena import BACKENDS, NewTarget, databases, in_turns, print_table
from benchmarks.recall import chats, messages_of
from store import EVERYONE, Message, Policy, Store
from store.log import transaction

_QUESTIONS = 10
_LENGTH, _WORDS, _OWNERS = 100, 20, 1_000


def _in_milliseconds(seconds: dict[str, float]) -> dict[str, str]:
    return {f"{name}, ms": f"{1000 * taken:.2f}" for name, taken in seconds.items()}


def unindexed(new_target: NewTarget) -> dict[str, str]:
    """LongMemEval's chats end to end, with its questions."""
    corpus, figures = chats("LongMemEval"), {}
    said = [message for chat in corpus for message in messages_of(chat)]
    questions = [question["text"] for chat in corpus for question in chat["questions"]][:_QUESTIONS]
    for count in (1_000, 10_000, 50_000):
        with Store(new_target()) as db:
            chat = db.conversation("c")
            chat.append(list(islice(cycle(said), count)))
            seconds = dict.fromkeys(["best", "recall", "window"] if count <= 10_000 else ["window"], 0.0)
            for question in questions:
                chat.append(Message("user", question), at=count)
                works = {
                    "best": partial(db.search, question, order="best", limit=10),
                    "recall": partial(chat.recall, query=question),
                    "window": partial(chat.window, Policy(8_000, "anthropic", bring_back=0.15)),
                }
                for name in seconds:
                    start = time.perf_counter()
                    works[name]()
                    seconds[name] += (time.perf_counter() - start) / len(questions)
        figures |= _in_milliseconds({f"{name}, {count:,} messages": taken for name, taken in seconds.items()})
    return figures


def fill(db: Store, count: int) -> None:
    """Messages of 20 words, of which the nth is 1/n as common as the first. One message has the word "zebra"."""
    random, words = Random(0), [f"w{number}x" for number in range(1, 50_001)]
    weights = list(accumulate(1 / rank for rank in range(1, len(words) + 1)))
    db.conversation("rare", owner="u0").append(Message("user", "zebra"))
    for number in range(count // _LENGTH):
        texts = (" ".join(random.choices(words, cum_weights=weights, k=_WORDS)) for _ in range(_LENGTH))
        db.conversation(f"c{number}", owner=f"u{number % _OWNERS}").append([Message("user", text) for text in texts])


def lookups(db: Store) -> dict[str, float]:
    return in_turns(
        {
            "a word that is there once": partial(db.search, "zebra", limit=20),
            "a word in 1 message of 1,000": partial(db.search, "w1750x", limit=20),
            "a word in 1 of 6": partial(db.search, "w10x", limit=20),
            "the same, of one owner": partial(db.search, "w10x", owner="u7", limit=20),
        }
    )


def _digest_of_hits(db: Store) -> str:
    hits = [db.search("w10x w1750x", order=order, limit=50) for order in ("newest", "best")]
    places = [(hit.conversation_id, hit.position, hit.snippet) for some in hits for hit in some]
    return f"{zlib.crc32(repr(places).encode()):08x}"


def indexed(new_target: NewTarget, count: int) -> dict[str, str]:
    with Store(new_target(), owner=EVERYONE) as db, Store(new_target()) as plain:
        fill(db, count)
        digests, start = {"digest of the hits with no index": _digest_of_hits(db)}, time.perf_counter()
        db.enable_search()
        built, said = time.perf_counter() - start, messages_of(chats("LongMemEval")[0])

        def append(store: Store, messages: "cycle[Message]", add_terms: Any) -> None:
            vars(transaction)["add_terms"] = add_terms
            store.conversation("appended").append(next(messages))

        digests["and with it"], usual = _digest_of_hits(db), vars(transaction)["add_terms"]
        seconds = lookups(db) | in_turns(
            {"best, of three words": partial(db.search, "w10x w1750x zebra", order="best", limit=20)}, rounds=1
        )
        seconds |= in_turns(
            {
                "an append with search taken out": partial(append, plain, cycle(said), lambda *_: None),
                "an append with no index": partial(append, plain, cycle(said), usual),
                "an append with the index": partial(append, db, cycle(said), usual),
            }
        )
    return {"enable_search, s": f"{built:.0f}", **_in_milliseconds(seconds), **digests}


def main(count: int) -> None:
    for title, measure in {"No index": unindexed, f"{count:,} messages": partial(indexed, count=count)}.items():
        columns = []
        for backend in BACKENDS:
            with databases(backend) as new_target:
                columns.append(measure(new_target))
        print_table(title, ["", *BACKENDS], [[name, *(column[name] for column in columns)] for name in columns[0]])


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100_000)
