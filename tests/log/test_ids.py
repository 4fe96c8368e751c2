"""Ids of messages, and finding a message by one."""

import json

import pytest

from store import Conflict, Entry, InvalidArgument, InvalidMessage, Message, NotFound, formats
from tests.samples import says, task, user


def named(id, text="Hello"):
    return Message("user", text, id=id)


def test_a_message_is_found_by_its_position_and_by_either_kind_of_id(chat):
    chat.append([named("mine"), *task(2)])
    entries = chat.entries()

    assert entries[0].id == "mine" and len({entry.id for entry in entries}) == len(entries)
    assert [chat.entry(entry.id) for entry in entries] == [chat.entry(entry.position) for entry in entries] == entries
    assert [entry.id for entry in chat.fork(chat.id + " again").entries()] == [entry.id for entry in entries]


def test_the_stores_id_never_names_another_message(chat):
    chat.append([user(), says()])
    kept, gone = (entry.id for entry in chat.entries())
    chat.append(says(), at=1)

    with pytest.raises(NotFound, match=gone):
        chat.entry(gone)
    with pytest.raises(Conflict, match=kept):
        chat.append(named(kept))


@pytest.mark.parametrize("ids", [["a"], ["b", "b"], [*map(str, range(70)), "a"]])
def test_a_repeated_id_writes_nothing(chat, ids):
    chat.append([named("a"), says()])

    for at in (None, 1):
        with pytest.raises(Conflict, match=f"the id '{ids[-1]}'"):
            chat.append([named(id) for id in ids], at=at)
    assert chat.messages() == [named("a"), says()]


def test_an_id_can_come_again_in_a_retry_and_in_an_edit(chat):
    chat.append(named("a"), key="k")

    assert chat.append(named("a"), key="k").replayed
    chat.append(named("a", "Edited"), at=0)
    assert chat.entry("a").message.text() == "Edited"


@pytest.mark.parametrize("id", ["", "x" * 257, "a\0", "\ud800", 7])
def test_an_id_that_cannot_be_indexed_is_refused(chat, id):
    with pytest.raises(InvalidMessage, match="Message 0: id"):
        chat.append(named(id))


@pytest.mark.parametrize(
    ("where", "error"),
    [(1, NotFound), (2**70, NotFound), ("x", NotFound), (-1, InvalidArgument), (True, InvalidArgument)],
)
def test_what_names_no_message_is_refused(chat, where, error):
    chat.append(user())

    with pytest.raises(error):
        chat.entry(where)


@pytest.mark.parametrize("format", ["openai-chat", "openai-responses", "anthropic", "gemini"])
def test_an_id_is_not_sent_to_a_provider(chat, format):
    chat.append(named("only-mine"))

    assert "only-mine" not in json.dumps(chat.window(None, format=format).request)


@pytest.mark.parametrize("format", ["anda", "openai-chat", "openai-responses", "anthropic"])
def test_an_id_is_not_taken_from_a_provider(format):
    assert formats.read(format, {"role": "assistant", "content": "Hello", "id": "msg_1"})[0].id is None


def test_an_entry_equals_one_that_is_made_without_an_id(chat):
    chat.append([user(), user()])
    first, second = chat.entries()
    made = Entry(0, 1, first.created_at, first.tokens, user())

    assert (first == made, first != made, first == second, first != second) == (True, False, False, True)


def test_each_version_of_a_message_that_kept_its_id_can_be_switched_to(chat):
    for text in ("First.", "Second.", "Third."):
        chat.append(Message("user", text, id="q"), at=0, keep=True)

    for number, text in enumerate(("First.", "Second.", "Third.")):
        chat.switch(chat.branches(0)[number].id)
        assert (chat.entry(0).id, chat.entry(0).message.text()) == ("q", text)
