"""What an import passes on: each conversation as a tree of messages, why one cannot be read, and the result."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec

from store.errors import InvalidArgument
from store.formats.extras import is_compaction
from store.model.message import Message
from store.model.results import Status
from store.model.steps import Placer, Row, Summary

IMPORTED_TOOLS = ("import", "tools")
"""The namespace and key in a conversation's state under which the definitions of its tools are kept."""


class Unreadable(InvalidArgument):
    """A file, or one conversation in it, cannot be read. The import reports it, and goes on with the next."""

    def __init__(
        self,
        reason: str,
        *,
        where: str = "",
        is_foreign: bool = False,
        argument: str | None = None,
        advice: str | None = None,
    ) -> None:
        super().__init__(reason, argument=argument, advice=advice)
        self.where = where
        """The file, with the line or item if that is known."""
        self.is_foreign = is_foreign
        """Whether the file is of no known kind or has no messages, as opposed to broken. A folder's import skips it."""


class Node(msgspec.Struct):
    """A message with its place in the tree."""

    message: Message
    parent: int | None
    """The index of the node before it, which is always lower; ``None`` for a first message."""
    time: int | None = None
    """When the file says that it was written, in Unix milliseconds."""
    key: str | None = None
    """The file's own unique id for the message. A later import finds a half-written reply by it, and completes it."""
    statuses: dict[str, Status] = {}
    """The statuses to give `Conversation.mark`, by each call's ref, once the path down to this node is stored."""


class Transcript(msgspec.Struct, kw_only=True):
    """One conversation of a file."""

    id: str
    """The same each time that the file is read, however much it has grown."""
    kind: str = ""
    """The kind of file, or the format of its messages."""
    where: str
    """The file, with the line or item if it holds several conversations."""
    nodes: list[Node] = []
    """Alternatives have the same parent, and the older comes first."""
    leaf: int | None = None
    """The last node of the current path; ``None`` if there are no nodes."""
    title: str | None = None
    metadata: dict[str, Any] = {}
    tools: list[Any] = []
    """The definitions of the tools that the model had, as the file spells them."""
    owner: str | msgspec.UnsetType | None = msgspec.UNSET
    """``None`` where the file says that it has no owner."""
    summary: Summary | None = None
    children: list["Transcript"] = []
    """Sub-agents' conversations in the same file. The ``id`` of each is its name for `Conversation.child`."""
    parent: str | None = None
    """For a sub-agent's log in a file of its own, the id of the conversation that it works for."""
    call_id: str | None = None
    """For a sub-agent, the ``call_id`` of the parent's call that it works for, where the logs tell."""
    failure_pattern: re.Pattern[str] | None = None
    """What shows that an output with no flag is a failure, where the store's own rule would not."""
    is_alone: bool = False
    """Whether it is the only conversation of its file, so that the user can give it another id."""
    passed_over: Counter[str] = msgspec.field(default_factory=Counter)
    """How many records were left out, by reason. Each child has its own."""

    def path(self, leaf: int | None = None) -> list[int]:
        """The indexes of the nodes from a first message down to ``leaf``, or down to the current one."""
        at, indexes = self.leaf if leaf is None else leaf, []
        while at is not None:
            indexes.append(at)
            at = self.nodes[at].parent
        return indexes[::-1]

    def messages(self) -> list[Message]:
        """The messages of the current path."""
        return [self.nodes[at].message for at in self.path()]

    def family(self) -> list["Transcript"]:
        """This one and its children at any depth, parents first."""
        family = [self]
        for member in family:
            family += member.children
        return family

    def placed(self, spelled: Callable[[str], str] = str) -> Iterator[tuple[int, Row, Placer]]:
        """Each node's index and its row on its own path, with the placer that has just seen that path."""
        children_left = Counter(node.parent for node in self.nodes)
        placers: dict[int | None, Placer] = {None: Placer(spelled=spelled)}
        for at, node in enumerate(self.nodes):
            children_left[node.parent] -= 1
            placer = placers[node.parent].copy() if children_left[node.parent] else placers.pop(node.parent)
            row = placer.place(placer.last.position + 1 if placer.last else 0, node.message, 0, is_compaction)
            if children_left[at]:
                placers[at] = placer
            yield at, row, placer

    def count_calls(self) -> tuple[int, int]:
        """How many calls it has on all its branches, and how many of those have no output."""
        calls = sum(len(node.message.tool_calls()) for node in self.nodes)
        outputs = sum(len(row.answers or ()) for _, row, _ in self.placed()) if calls else 0
        return calls, max(0, calls - outputs)

    def add(self, message: Message, time: int | None = None, key: str | None = None) -> None:
        """Put a message after `leaf`, and make it the leaf. Its time is its timestamp unless another is given."""
        self.nodes.append(Node(message, self.leaf, message.timestamp if time is None else time, key))
        self.leaf = len(self.nodes) - 1

    def extend(self, messages: Iterable[Message], key: str | None = None) -> None:
        """Add the messages that one record of the file became."""
        for number, message in enumerate(messages):
            self.add(message, key=f"{key}/{number}" if key and number else key)

    def add_tree(self, parents: dict[str, str | None], current: str | None, add: Callable[[str], object]) -> None:
        """Add records that name their parents. ``parents`` maps each record's key to its parent's, oldest first.

        ``add`` is called with each key, while `leaf` is at that record's parent, and adds any number of messages.
        Afterwards the current path ends with the record ``current``.
        """
        children: dict[str | None, list[str]] = defaultdict(list)
        for key, parent in parents.items():
            children[parent if parent in parents else None].append(key)
        last_nodes: dict[str | None, int | None] = {}
        stack = children[None][::-1]
        while stack:
            key = stack.pop()
            self.leaf = last_nodes.get(parents[key])
            add(key)
            last_nodes[key] = self.leaf
            stack += children[key][::-1]
        if len(last_nodes) < len(parents):
            raise Unreadable("its messages name each other as parents in a circle.")
        self.leaf = last_nodes.get(current)

    def another(self, id: str) -> "Transcript":
        """An empty transcript for another conversation of the same file."""
        return Transcript(id=id, kind=self.kind, where=self.where)

    def pass_over(self, what: str, *, of_type: object = None, count: int = 1) -> None:
        """Count records that are left out, for the import's report."""
        if count:
            self.passed_over[f"{what} of type {of_type[:60]}" if isinstance(of_type, str) else what] += count


class Imported(msgspec.Struct, frozen=True):
    """The result of an import."""

    conversations: int = 0
    """How many were made or added to, children included."""
    messages: int = 0
    unchanged: int = 0
    """How many conversations had nothing new."""
    failures: list[str] = []
    """For each file or conversation that stayed out: where it is, and why."""
    skipped: list[str] = []
    """The same for each file of a folder that holds no conversation. That is no failure."""
    passed_over: dict[str, int] = {}
    """How many records were left out, by reason."""
    warnings: list[str] = []
    """For each file in which most calls have no output, how many. Its tool logs none, or it was not read as meant."""

    def __add__(self, other: "Imported") -> "Imported":
        passed_over = Counter(self.passed_over) + Counter(other.passed_over)
        return Imported(
            conversations=self.conversations + other.conversations,
            messages=self.messages + other.messages,
            unchanged=self.unchanged + other.unchanged,
            failures=self.failures + other.failures,
            skipped=self.skipped + other.skipped,
            passed_over=dict(passed_over.most_common()),
            warnings=self.warnings + other.warnings,
        )
