"""A conversation as a plain tree in memory, which the store's tables are compared with."""

from dataclasses import dataclass, field

from store import Message, Summary, ToolOutput


@dataclass(eq=False)
class Node:
    id: str | None = None
    position: int = -1
    message: Message | None = None
    parent: "Node | None" = None
    children: list["Node"] = field(default_factory=list)
    next: "Node | None" = None
    """The child through which the path went on when it last came here."""
    mark: str | None = None
    summaries: dict[int, str] = field(default_factory=dict)
    """Those that end at this message, or in the gap that a prune left after it."""

    def onwards(self):
        node = self
        while node := node.next:
            yield node

    def below(self):
        for child in self.children:
            yield child
            yield from child.below()


class PlainTree:
    def __init__(self):
        self.root, self.end = Node(), 0

    def path(self):
        return list(self.root.onwards())

    def before(self, position):
        return [self.root, *(node for node in self.path() if node.position < position)][-1]

    def add(self, id, message):
        parent = self.before(self.end)
        parent.next = Node(id, self.end, message, parent)
        parent.children.append(parent.next)
        self.end += 1

    def cut(self, position, keep):
        if position >= self.end:
            return
        last = self.before(position)
        if last.next and not keep:
            last.children.remove(last.next)
        last.next, self.end = None, position
        self._drop_summaries(position)

    def switch(self, node):
        path = [self.root, *self.path()]
        if node in path:
            return
        while node.parent not in path:
            node.parent.next, node = node, node.parent
        self.cut(min(other.position for other in (node, node.parent.next) if other), keep=True)
        node.parent.next = node
        self.end = self.path()[-1].position + 1
        self._drop_summaries(self.end)

    def prune(self, kept_positions):
        for node in self.path():
            if node.position not in kept_positions:
                parent = node.parent
                parent.next, parent.children = node.next, [node.next] if node.next else []
                parent.summaries |= node.summaries
                if node.next:
                    node.next.parent = parent

    def summarize(self, text, through):
        self._drop_summaries(through)
        self.before(through + 1).summaries[through] = text

    def _drop_summaries(self, start):
        for node in (self.root, *self.path()):
            node.summaries = {through: text for through, text in node.summaries.items() if through < start}

    def summary(self):
        found = {through: text for node in (self.root, *self.path()) for through, text in node.summaries.items()}
        return Summary(found[max(found)], max(found)) if found else None

    def exchanges(self):
        """Each call's node, and its output's or ``None``. No two calls have one id."""
        return [
            (node, next((later for later in node.onwards() if _answers(later, call)), None))
            for node in self.path()
            for call in node.message.tool_calls()
        ]

    def forget_branches(self):
        for node in (self.root, *self.path()):
            node.children = [node.next] if node.next else []


def _answers(node, call):
    return any(isinstance(part, ToolOutput) and part.call_id == call.call_id for part in node.message.content)
