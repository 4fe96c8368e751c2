"""Counting what an import did."""

from collections import Counter

import msgspec


class Imported(msgspec.Struct, frozen=True):
    """The result of an import."""

    conversations: int
    """How many were made or added to, children included."""
    messages: int
    unchanged: int
    """How many conversations had nothing new."""
    failures: list[str]
    """For each file or conversation that stayed out: where it is, and why."""
    skipped: list[str]
    """The same for each file of a folder that holds no conversation. That is no failure."""
    passed_over: dict[str, int]
    """How many records were left out, by reason."""


class Tally(msgspec.Struct):
    conversations: int = 0
    messages: int = 0
    unchanged: int = 0
    passed_over: Counter[str] = msgspec.field(default_factory=Counter)

    def add(self, other: "Tally") -> None:
        self.conversations += other.conversations
        self.messages += other.messages
        self.unchanged += other.unchanged
        self.passed_over += other.passed_over
