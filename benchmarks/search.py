"""How long a search takes with no index and with one, and what the index costs.

python -m benchmarks.search [MESSAGES]
"""

import sys
import time
import zlib
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import accumulate, cycle, islice, product
from random import Random
from typing import Any

from benchmarks.arena import BACKENDS, NewTarget, databases, in_turns, print_table
from benchmarks.recall import chats, messages_of
from store import EVERYONE, Message, Policy, Store
from store.log import transaction

_QUESTIONS = 10
_UNINDEXED = [*product(("LongMemEval", "BEAM"), (1_000, 10_000)), ("LongMemEval", 50_000)]
_LENGTH, _WORDS, _OWNERS = 100, 20, 1_000


def _seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _in_milliseconds(seconds: dict[str, float]) -> dict[str, str]:
    return {f"{name}, ms": f"{1000 * taken:.2f}" for name, taken in seconds.items()}


def unindexed(new_target: NewTarget) -> dict[str, str]:
    """A corpus's chats end to end, with its questions."""
    seconds: dict[str, float] = Counter()
    for corpus, count in _UNINDEXED:
        said = [message for chat in chats(corpus) for message in messages_of(chat)]
        questions = [question["text"] for chat in chats(corpus) for question in chat["questions"]][:_QUESTIONS]
        with Store(new_target()) as db:
            chat = db.conversation("c")
            chat.append(list(islice(cycle(said), count)))
            for question in questions:
                chat.append(Message("user", question), at=count)
                works = {"window": partial(chat.window, Policy(8_000, "anthropic", bring_back=0.15))}
                if count <= 10_000:
                    works["best"] = partial(db.search, question, order="best", limit=10)
                    works["recall"] = partial(chat.recall, query=question)
                for name, work in works.items():
                    seconds[f"{corpus}, {count:,} messages: {name}"] += _seconds(work) / len(questions)
    return _in_milliseconds(seconds)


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
        digests = {"digest of the hits with no index": _digest_of_hits(db)}
        built, said = _seconds(db.enable_search), messages_of(chats("LongMemEval")[0])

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
        erased = _seconds(partial(db.erase, owner="u7"))
    return {"enable_search, s": f"{built:.1f}", "erase, s": f"{erased:.1f}", **_in_milliseconds(seconds), **digests}


def main(count: int) -> None:
    for title, measure in {"No index": unindexed, f"{count:,} messages": partial(indexed, count=count)}.items():
        columns = []
        for backend in BACKENDS:
            with databases(backend) as new_target:
                columns.append(measure(new_target))
        print_table(title, ["", *BACKENDS], [[name, *(column[name] for column in columns)] for name in columns[0]])


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100_000)
