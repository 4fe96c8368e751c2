import pytest

from store import Appended, Conflict, InvalidArgument, InvalidMessage, Message, NotFound, Store, Text, ToolOutput
from tests.samples import answer, calls, every_kind_of_part, says, task, user


def test_every_kind_of_part_reads_back_equal(chat):
    chat.append(every_kind_of_part())

    assert chat.messages() == every_kind_of_part()
    assert [entry.message for entry in chat.entries()] == every_kind_of_part()


def test_a_large_batch_reads_back_like_small_ones(chat):
    messages = every_kind_of_part() * 30

    chat.append(messages)

    assert chat.messages() == messages


def test_each_append_raises_the_version_and_says_where_it_began(chat):
    assert chat.info().version == 0
    assert chat.append([user(), says()]) == Appended(1, 0, False)
    assert chat.append(user()) == Appended(2, 2, False)

    assert [(entry.position, entry.version) for entry in chat.entries()] == [(0, 1), (1, 1), (2, 2)]
    assert chat.info().tokens == sum(message.estimated_tokens() for message in chat.messages())


def test_appending_nothing_creates_nothing(db):
    assert db.conversation("a").append([]) == Appended(0, 0, False)
    assert db.conversations() == []


def test_one_bad_message_keeps_the_whole_append_out(chat):
    with pytest.raises(InvalidMessage, match=r"Message 1: content\[0\].output"):
        chat.append([user(), Message("tool", [ToolOutput("find", object())])])

    assert chat.messages() == []


def test_an_append_from_a_stale_version_writes_nothing(chat):
    seen = chat.append(user("one"))
    chat.append(says("two"))

    with pytest.raises(Conflict, match="at version 2, not 1"):
        chat.append(says("three"), expect=seen.version)

    assert [message.text() for message in chat.messages()] == ["one", "two"]


def test_a_refused_first_append_leaves_no_conversation(db):
    with pytest.raises(Conflict, match="at version 0, not 3"):
        db.conversation("a").append(user(), expect=3)

    assert db.conversations() == []


@pytest.mark.parametrize(
    "change",
    [
        lambda chat, **expect: chat.pop(**expect),
        lambda chat, **expect: chat.truncate(1, **expect),
        lambda chat, **expect: chat.prune(100, **expect),
        lambda chat, **expect: chat.delete(**expect),
        lambda chat, **expect: chat.summarize("So far", through=2, **expect),
        lambda chat, **expect: chat.append(user(), at=1, **expect),
    ],
)
def test_every_change_holds_to_expect(chat, change):
    chat.append(task(5))

    with pytest.raises(Conflict):
        change(chat, expect=7)
    assert chat.info().version == 1
    change(chat, expect=1)
    assert chat.info().version != 1


def test_a_repeated_key_returns_the_first_result_even_with_its_old_expect(chat):
    chat.append(user())
    chat.append(says(), key="k", expect=1)
    chat.append(user())

    assert chat.append(says(), key="k", expect=1) == Appended(2, 1, True)
    assert chat.append(says(), key="k") == Appended(2, 1, True)
    assert len(chat.messages()) == 3


def test_a_key_with_other_messages_is_a_conflict(chat):
    chat.append(user("one"), key="k")

    with pytest.raises(Conflict, match="other messages"):
        chat.append(user("two"), key="k")


def test_a_key_outlives_its_messages_and_is_not_forked(chat):
    chat.append(user(), key="k")
    fork = chat.fork(chat.id + "-fork")
    chat.pop()

    assert chat.append(user(), key="k").replayed
    assert not fork.append(user(), key="k").replayed


def test_at_replaces_the_end_in_one_version(chat):
    chat.append([user(), calls("a"), answer("a"), says("old")])

    assert chat.append(answer("a", "again"), at=2) == Appended(2, 2, False)

    assert chat.messages() == [user(), calls("a"), answer("a", "again")]
    assert chat.tool_call("a").output.output == "again"


def test_at_past_the_end_is_refused(chat):
    chat.append(user())

    with pytest.raises(InvalidArgument, match="at=1 or less"):
        chat.append(says(), at=2)


def test_create_false_refuses_a_missing_conversation(db):
    chat = db.conversation("typo", create=False)

    for use in (lambda: chat.append(user()), chat.messages, chat.info, chat.tool_calls, lambda: chat.window(100)):
        with pytest.raises(NotFound, match="typo"):
            use()


def test_two_stores_that_take_turns_build_on_each_other(db, target):
    with Store(target) as other:
        one, two = db.conversation("a"), other.conversation("a")
        one.append(user())
        two.append(calls("x"))
        one.append(answer("x"))
        two.append(says())

        assert one.messages() == [user(), calls("x"), answer("x"), says()]
        assert two.tool_call("x").status == "ok"
        assert db.check() == []


def test_changing_a_message_after_its_append_changes_nothing_stored(chat):
    message = calls("a", args={"tags": ["one"]})
    chat.append([user(), message])

    message.content[0].args["tags"].append("two")
    message.content.append(Text("late"))

    assert chat.window(None).messages[1] == chat.messages()[1] == calls("a", args={"tags": ["one"]})


@pytest.mark.parametrize(
    ("bounds", "positions"),
    [
        ({"start": 3}, [3, 4]),
        ({"stop": 2}, [0, 1]),
        ({"last": 2}, [3, 4]),
        ({"stop": 4, "last": 2}, [2, 3]),
        ({"start": 3, "last": 9}, [3, 4]),
        ({"last": 0}, []),
        ({"start": 10**30}, []),
    ],
)
def test_ranges(chat, bounds, positions):
    chat.append([user(str(at)) for at in range(5)])

    assert [entry.position for entry in chat.entries(**bounds)] == positions
    assert [int(message.text()) for message in chat.messages(**bounds)] == positions


@pytest.mark.parametrize("bounds", [{"start": -1}, {"last": 1.5}, {"stop": "2"}, {"last": True}])
def test_a_range_that_cannot_be_meant_is_refused(chat, bounds):
    with pytest.raises(InvalidArgument, match=next(iter(bounds))):
        chat.messages(**bounds)


def test_at_with_no_messages_only_removes(chat):
    chat.append([user(), says()])

    assert chat.append([], at=1, key="k").version == 2
    assert chat.messages() == [user()]
