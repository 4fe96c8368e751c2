"""An agent on llama.cpp's server, with the budget equal to its context: the prompt reused, and our count's error.

.ci/install-llama && python -m benchmarks.real_server [CONTEXT] [REQUESTS]
"""

import math
import statistics
import sys

from benchmarks.arena import print_table
from harness.live_run import APIS, Run, live_run
from harness.llama import llama_server
from store import Store

HEADINGS = ["", "cuts", "summaries", "overflows", "reused", "first error", "median error", "95th percentile"]


def figures(run: Run) -> list[str]:
    """The first request has no cache to reuse and no count to learn from, so it stands apart."""
    first, *errors = (abs(window.tokens / usage.input_tokens - 1) for window, usage in run.answered)
    later = [usage for _, usage in run.answered[1:]]
    reused = sum(usage.cache_read_tokens for usage in later) / sum(usage.input_tokens for usage in later)
    counts = len({window.cut for window, _ in run.answered} - {0}), len(run.summaries), len(run.after_overflow)
    shares = reused, first, statistics.median(errors), sorted(errors)[math.ceil(0.95 * len(errors)) - 1]
    return [*map(str, counts), *(f"{share:.1%}" for share in shares)]


def main(context: int = 2048, requests: int = 60) -> None:
    rows = []
    for api in APIS:
        with llama_server(context) as url, Store(":memory:") as db:
            rows.append([api, *figures(live_run(db.conversation("lost-bag"), api, url, context, requests))])
    print_table(f"{requests} requests at {context} tokens", HEADINGS, rows)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
