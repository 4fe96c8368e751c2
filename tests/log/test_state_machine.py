"""Random changes of every kind, made to a stored conversation and to a plain tree, which must go on agreeing."""

import itertools
import random
from collections import Counter

import pytest
from msgspec.structs import replace

from store import BudgetTooSmall, Conflict, NotFound, Text, fit
from tests.log.plain_tree import PlainTree
from tests.rules import violations
from tests.samples import answer, calls, says, user

WEIGHTS = {
    "append": 9, "edit": 5, "truncate": 2, "pop": 1, "switch": 6, "fork": 0.6, "pin": 1, "summarize": 2, "prune": 1,
    "mark": 3, "annotate": 1, "replace": 2, "redact": 1, "erase": 0.4, "use_old_handle": 1.5,
}  # fmt: skip


class Machine:
    """Each change says whether it had anything to do."""

    def __init__(self, db, seed):
        self.chat, self.tree, self.rng = db.conversation("c", owner="ann"), PlainTree(), random.Random(seed)
        self.numbers, self.ids = itertools.count(), set()
        self.db, self.forked_from, self.erased = db, [], []

    def words(self):
        return f"word{next(self.numbers)} secret{self.rng.randrange(4)}"

    def message(self):
        kind = self.rng.choice(["user", "says", "calls", "calls", "answer", "answer"])
        asked = [node.message.tool_calls()[0].call_id for node, _ in self.tree.exchanges()]
        if kind == "answer":
            return answer(self.rng.choice(asked[-2:] or ["orphan"]), self.words())
        if kind == "calls":
            return calls(f"c{next(self.numbers)}", args={"q": self.words()})
        return (user if kind == "user" else says)(self.words())

    def any_node(self):
        return self.rng.choice(list(self.tree.root.below()))

    def append(self, **options):
        added = []
        for _ in range(self.rng.randint(1, 3)):
            id = self.rng.choice([None, f"id{next(self.numbers)}"])
            self.tree.add(id, replace(self.message(), id=id))
            added.append(self.tree.path()[-1])
        self.chat.append([node.message for node in added], **options)
        for node in added:
            node.id = node.id or self.chat.entry(node.position).id
            assert node.id not in self.ids
            self.ids.add(node.id)
        return True

    def cut(self):
        at, keep = self.rng.randint(max(0, self.tree.end - 8), self.tree.end), self.rng.random() < 0.85
        self.tree.cut(at, keep)
        return at, keep

    def edit(self):
        at, keep = self.cut()
        return self.append(at=at, keep=keep)

    def truncate(self):
        at, keep = self.cut()
        return self.chat.truncate(at, keep=keep)

    def pop(self):
        last = self.tree.path()[-1]
        assert self.chat.pop() == last.message
        self.tree.cut(last.position, keep=False)
        return True

    def switch(self):
        node = self.any_node()
        is_elsewhere = node not in self.tree.path()
        self.tree.switch(node)
        self.chat.switch(node.id)
        return is_elsewhere

    def fork(self):
        stop = self.rng.randint(self.tree.end // 2, self.tree.end)
        self.forked_from.append(self.chat)
        self.chat = self.chat.fork(f"fork{next(self.numbers)}", stop=stop)
        self.tree.cut(stop, keep=False)
        self.tree.forget_branches()
        return True

    def pin(self):
        node = self.rng.choice(self.tree.path())
        (self.chat.unpin if node.message.pinned else self.chat.pin)(node.id)
        node.message = replace(node.message, pinned=not node.message.pinned)
        return True

    def summarize(self):
        text, through = self.words(), self.rng.choice(self.tree.path()).position
        self.tree.summarize(text, through)
        return self.chat.summarize(text, through=through)

    def prune(self):
        try:
            count = self.chat.prune(self.rng.randint(80, 250))
        except BudgetTooSmall:
            return False
        kept = {entry.position for entry in self.chat.entries()}
        assert kept >= {node.position for node in self.tree.path() if node.message.pinned}
        self.tree.prune(kept)
        return count

    def mark(self):
        if not (exchanges := self.tree.exchanges()):
            return False
        call, output = self.rng.choice(exchanges)
        status = self.rng.choice(["ok", "error"] if output else ["waiting", "void", "pending"])
        status = "void" if (call.mark, status) == ("waiting", "pending") else status  # Approvals have their own tests.
        if not output and self.chat.tool_call(call.message.content[0].call_id).decision:
            with pytest.raises(Conflict):
                self.chat.mark(f"m{call.position}p0", status)
            return False
        self.chat.mark(f"m{call.position}p0", status)
        (output or call).mark = status
        return True

    def annotate(self):
        node, notes = self.any_node(), {self.rng.choice("ab"): self.rng.randrange(9)}
        self.chat.annotate(node.id, notes)
        node.message = replace(node.message, metadata=(node.message.metadata or {}) | notes)
        return True

    def replace(self):
        node, new = self.any_node(), self.message()
        self.chat.replace(node.id, new)
        if not node.message.role == new.role == "tool" or node.message.content[0].call_id != new.content[0].call_id:
            node.mark = None
        is_pruned = len(self.tree.path()) < self.tree.end
        if new.content != node.message.content and not is_pruned:
            for covering in (node, *node.below()):
                covering.summaries = {}
        node.message = replace(new, id=node.message.id, pinned=node.message.pinned)
        return True

    def redact(self):
        secret, count = f"secret{self.rng.randrange(4)}", 0
        for node in (self.tree.root, *self.tree.root.below()):
            count += repr((node.message, node.summaries)).count(secret)
            node.summaries = {through: text.replace(secret, "#") for through, text in node.summaries.items()}
            if node.message:
                node.message = replace(node.message, content=[without(node.message.content[0], secret)])
        in_each = [sum(preview.places.values()) for preview in self.chat.preview_redact(secret, replacement="#")]
        assert (in_each[0], len(in_each)) == (count, 1 + len(self.forked_from))
        assert self.chat.redact(secret, replacement="#") == sum(in_each)
        assert self.db.search(secret) == []
        return count

    def erase(self):
        assert self.db.erase(owner="ann") == 1 + len(self.forked_from)
        assert self.db.conversations() == self.db.search("secret1") == self.db.tool_calls() == []
        self.erased += [*self.forked_from, self.chat]
        self.chat, self.tree, self.forked_from = self.db.conversation(self.chat.id, owner="ann"), PlainTree(), []
        return self.append()

    def use_old_handle(self):
        """Whether its id is free or in use again. `compare` then shows that nothing has changed."""
        if not self.erased:
            return False
        old, before = self.rng.choice(self.erased), self.db.conversations()
        writes = [
            lambda: old.append(self.message()),
            lambda: old.truncate(0),
            lambda: old.state.put("n", "k", self.words()),
            lambda: old.fork("back"),
            lambda: old.redact("secret"),
            old.delete,
        ]
        with pytest.raises(NotFound):
            self.rng.choice(writes)()
        assert self.db.conversations() == before
        return True

    def compare(self):
        chat, tree, path = self.chat, self.tree, self.tree.path()
        assert [(entry.id, entry.position, entry.message, entry.branches) for entry in chat.entries()] == [
            (node.id, node.position, node.message, len(node.parent.children)) for node in path
        ]
        assert (chat.summary(), chat.info().messages) == (tree.summary(), len(path))
        assert [(one.position, one.output_position, one.status) for one in chat.tool_calls()] == [
            (call.position, output.position, output.mark or "ok")
            if output
            else (call.position, None, call.mark or "pending")
            for call, output in tree.exchanges()
        ]
        if tree.root.children:
            node = self.any_node()
            assert [(entry.id, entry.message) for entry in chat.branches(node.id)] == [
                (other.id, other.message) for other in node.parent.children
            ]
        for gone in sorted(self.ids - {node.id for node in tree.root.below()})[-1:]:
            with pytest.raises(NotFound):
                chat.entry(gone)

    def compare_windows(self, db):
        messages, request = (
            [node.message for node in self.tree.path()],
            self.chat.window(None, format="anthropic").request,
        )
        assert not messages or violations("anthropic", request) == []
        if len(messages) == self.tree.end and not self.tree.summary() and not any(n.mark for n in self.tree.path()):
            assert request == fit(messages, None, format="anthropic").request
        found = {hit.position for hit in db.search("secret1") if hit.conversation_id == self.chat.id}
        assert found == {node.position for node in self.tree.path() if "secret1" in repr(node.message)}


def without(part, secret):
    if isinstance(part, Text):
        return Text(part.text.replace(secret, "#"))
    if hasattr(part, "args"):
        return replace(part, args={"q": part.args["q"].replace(secret, "#")})
    return replace(part, output=part.output.replace(secret, "#"))


def run(db, seed, steps):
    db.enable_search()
    machine, done = Machine(db, seed), Counter()
    for step in range(steps):
        [change] = machine.rng.choices(list(WEIGHTS), list(WEIGHTS.values())) if machine.tree.path() else ["append"]
        done[change] += bool(getattr(machine, change)())
        machine.compare()
        if step % 4 == 0:
            machine.compare_windows(db)
            assert db.check() == [], (step, change)
    assert db.check() == []
    return done


@pytest.mark.slow
def test_the_store_agrees_with_a_plain_tree(db, backend):
    seed, steps = (0, 250) if backend == "sqlite" else (1, 130)

    assert set(WEIGHTS) - set(+run(db, seed, steps)) == set()
