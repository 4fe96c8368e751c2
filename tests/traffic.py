"""The two bodies of traffic that the ``traffic`` fixture gives: our own, and the recordings in ../shared."""

import pytest

from harness.shared import lines
from tests import made_up
from tests.made_up.runs import runs

by_topic = pytest.mark.parametrize("traffic", [*made_up.TOPICS, "recorded"], indirect=True)
"""For a test that judges each case alone, so that a fault in one topic does not hide those in the others."""


class MadeUp:
    def __init__(self, topics):
        self._topics = topics

    def cases(self, provider):
        return made_up.cases(provider, self._topics)

    def runs(self):
        return runs()


class Recorded:
    def cases(self, provider):
        return lines(f"corpus/{provider}.jsonl")

    def runs(self):
        return lines("corpus/runs/tau-bench.jsonl") + lines("corpus/runs/swe-agent.jsonl")


def traffic_named(name):
    if name == "recorded":
        return Recorded()
    return MadeUp(made_up.TOPICS if name == "made-up" else [name])
