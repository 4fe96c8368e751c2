"""Statistics, the overview, and the previews that change nothing."""

import io
import json

from store import Branch, CallLink, Policy, RedactionPreview, SentWindow, Summary, Usage
from tests.samples import answer, calls, says, task, user


def test_an_owners_stats_are_those_of_a_store_that_holds_nothing_else(db):
    def fill(owner, steps):
        chat = db.conversation(owner, owner=owner)
        chat.append(task(steps))
        chat.append(says(model="m", usage=Usage(90, 9)), window=chat.window(Policy(9000, "anthropic")))

    fill("ann", 2)
    alone = db.stats()
    fill("bob", 5)

    assert [row.requests for row in alone.windows] == [1] and [row.calls for row in alone.tools] == [2]
    assert db.stats(owner="ann") == db.stats(conversation="ann") == alone != db.stats()


def test_an_overview_has_every_branch_with_its_calls(db):
    chat = db.conversation("c")
    chat.append([user(), calls("old"), answer("old")])
    chat.mark("m1p0", "error")
    set_aside = [entry.message for entry in chat.entries(start=1)]
    chat.truncate(1, keep=True)
    window = chat.window(Policy(500, "anthropic"))
    chat.append(calls("new"), window=window)
    chat.summarize("They asked.", through=0)
    chat.child("helper")

    overview = chat.overview()
    [tail] = overview.set_aside

    assert (overview.info, overview.children) == (chat.info(), chat.children())
    assert overview.path == Branch(0, chat.entries(), calls={(1, 0): CallLink("pending", None)})
    assert [entry.message for entry in tail.entries] == set_aside
    assert (tail.parent_branch, tail.parent_position) == (0, 0)
    assert (tail.calls, tail.marked) == ({(1, 0): CallLink("error", (2, 0))}, {(2, 0): True})
    assert overview.windows == {1: SentWindow(window.cut, window.tokens, 500, "first")}
    assert overview.summaries == [Summary("They asked.", 0)]
    assert (window.budget, window.format) == (500, "anthropic")


def test_the_costs_of_the_replies_add_up_to_what_was_spent(db):
    chat = db.conversation("c")
    chat.append([user(), says(model="gpt-4o", usage=Usage(1000, 100)), user(), says()])
    overview = chat.overview()

    assert list(overview.path.costs) == [1]
    assert round(overview.path.costs[1], 10) == overview.spend[0].cost > 0


def test_an_overview_of_nothing_is_empty(db):
    chat = db.conversation("c", owner="ann")

    assert (chat.overview().info, chat.overview().path) == (chat.info(), Branch(0))


def test_a_preview_counts_what_redact_then_removes_and_changes_nothing(db):
    chat = db.conversation("c")
    chat.append(user("The key is hunter2."))
    chat.update(title="hunter2")
    (child := chat.child("helper")).append(user("Nothing here."))

    first, second = chat.preview_redact("hunter2")

    assert second == RedactionPreview(child.id, 1, {}, 0)
    assert chat.info().title == "hunter2"
    assert sum(first.places.values()) == chat.redact("hunter2", expect=first.version) == 2


def test_a_preview_names_what_export_then_writes(db):
    for id in "abc":
        db.conversation(id).append(user())
        db.conversation(id).update(metadata={"good": id != "b"})
    (child := db.conversation("a").child("helper")).append(user())
    db.export(file := io.StringIO(), format="openai-chat", metadata={"good": True})

    written = [json.loads(line)["id"] for line in file.getvalue().splitlines()]
    assert db.preview_export(metadata={"good": True}) == written == ["a", child.id, "c"]
    assert db.preview_export(metadata={"good": True}, children=False) == ["a", "c"]


def test_namespaces_are_those_that_hold_a_value(db):
    for state in (db.conversation("c").state, db.state(owner="ann")):
        assert state.namespaces() == []
        for namespace, key in ("b1", "a1", "a2", "c1"):
            state.put(namespace, key, 0)
        state.delete("c", "1")

        assert state.namespaces() == ["a", "b"]
