"""Annotating and replacing a stored message."""

import pytest

from store import Conflict, InvalidArgument, InvalidMessage, Message, NotFound, fit
from tests.samples import answer, calls, prose, says, task, user


def statuses(chat):
    return [one.status for one in chat.tool_calls()]


def test_annotations_are_merged_on_any_branch_and_leave_the_version(chat):
    chat.append([user(), says(id="old", metadata={"a": 1, "b": 1})])
    version = chat.append(says(), at=1, keep=True).version
    chat.annotate("old", {"b": 2})
    chat.annotate(1, {"c": 3})

    assert [entry.message.metadata for entry in chat.branches(1)] == [{"a": 1, "b": 2}, {"c": 3}]
    assert chat.append(user(), expect=version).version == version + 1


def test_an_annotation_that_strict_json_lacks_still_reaches_a_window(db):
    chat = db.conversation("c")
    chat.append(task(1))
    chat.annotate(1, {"score": float("inf")})

    assert chat.window(None).messages[1].metadata == {"score": "Infinity"}
    assert db.check() == []


def test_a_replaced_message_keeps_its_id_and_all_that_is_derived_follows(db):
    db.enable_search()
    chat = db.conversation("c")
    version = chat.append([*task(2), says(id="last", pinned=True)]).version
    ids = [entry.id for entry in chat.entries()]
    chat.replace(ids[0], user(f"zebra {prose(50)}"), expect=version)
    chat.replace("last", says(" "))

    assert ([entry.id for entry in chat.entries()], chat.info().version) == (ids, version + 2)
    assert chat.entry("last").message == says(" ", id="last", pinned=True)
    assert [hit.position for hit in db.search("zebra")] == [0] and db.search("where") == []
    assert chat.window(None, format="anthropic").request == fit(chat.messages(), None, format="anthropic").request
    assert db.check() == []


def test_no_summary_on_any_path_outlasts_a_message_that_it_covers(db):
    chat = db.conversation("c")
    chat.append([user("Hello."), says("Hello."), user("Call me zebra."), says("A zebra.", id="old"), user()])
    earlier = chat.summarize("They met.", through=1)
    chat.summarize("A zebra spoke.", through=3)
    chat.append([says("Yes, zebra.", id="new"), user()], at=3, keep=True)
    chat.summarize("A zebra was greeted.", through=3)
    chat.append(says(), window=chat.window(1_000))

    chat.replace(2, Message("user", "Call me zebra.", metadata={"checked": True}))
    chat.replace("old", says("A horse."))
    assert chat.summary().text == "A zebra was greeted."
    chat.switch("old")
    assert chat.summary() == earlier
    chat.summarize("A zebra spoke.", through=3)

    chat.replace(2, user("Call me Ann."))
    for id in ("old", "new"):
        chat.switch(id)
        assert chat.summary() == earlier and "A zebra" not in str(chat.window(1_000).request)
    assert not chat.seen(5).exact and db.check() == []


def test_a_summary_of_pruned_messages_outlasts_a_replaced_message(chat):
    chat.append([user("Fnid my bag."), *(message for _ in range(200) for message in (says(), user()))])
    summary = chat.summarize("The bag is in Lisbon.", through=360)
    assert chat.prune(1_000)

    chat.replace(0, user("Find my bag."))

    assert chat.summary() == summary


def test_calls_are_paired_again(db):
    chat = db.conversation("c")
    chat.append([user(), calls("a", "b"), answer("a"), answer("z")])

    chat.replace(2, answer("b", error=True))
    assert statuses(chat) == ["pending", "error"]
    chat.replace(1, calls("z"))
    assert statuses(chat) == ["ok"]
    chat.append(answer("a"))
    assert db.check() == []


def test_a_call_or_an_output_with_the_same_id_keeps_its_mark(chat):
    chat.append([user(), calls("a", "b", "c"), answer("c")])
    for ref, status in (("m1p0", "waiting"), ("m1p1", "void"), ("m1p2", "error")):
        chat.mark(ref, status)
    chat.replace(1, calls("new", "c", "a", args={"checked": True}))
    chat.replace(2, answer("c", "Withheld."))

    assert statuses(chat) == ["pending", "error", "waiting"]


def test_a_branch_is_paired_with_what_replaced_its_call(db):
    chat = db.conversation("c")
    chat.append([user(), calls("a"), answer("b"), says(id="old")])
    chat.truncate(2, keep=True)
    chat.replace(1, calls("b"))
    chat.replace("old", says(prose(30)))
    chat.switch("old")

    assert (statuses(chat), chat.messages()[-1].text(), db.check()) == (["ok"], prose(30), [])


@pytest.mark.parametrize(
    ("change", "error"),
    [
        (lambda chat: chat.replace(0, "text"), InvalidArgument),
        (lambda chat: chat.replace(0, says(id="other")), InvalidArgument),
        (lambda chat: chat.replace(0, Message("user", [object()])), InvalidMessage),
        (lambda chat: chat.replace(0, says(), expect=7), Conflict),
        (lambda chat: chat.replace("x", says()), NotFound),
        (lambda chat: chat.annotate(0, ["rating"]), InvalidArgument),
        (lambda chat: chat.annotate(1, {"rating": 1}), NotFound),
    ],
)
def test_a_refused_change_changes_nothing(chat, change, error):
    chat.append(user())
    before = chat.info(), chat.entries()

    with pytest.raises(error):
        change(chat)
    assert (chat.info(), chat.entries()) == before
