"""`follow`. Most tests poll by hand, so that each sees exactly what one change gives."""

import asyncio
import random
import threading

import pytest

from store import EVERYONE, AsyncStore, Draft, Entry, InvalidArgument, NotFound, Reset
from store.loop.follow import Follower
from tests.samples import answer, calls, says, task, user
from tests.streams.drafting import add, delta, ending, leave_draft, opening, save_now


def brief(news):
    if isinstance(news, Entry):
        return news.position, news.message.text()
    return ("draft", news.position, news.messages[0].text()) if isinstance(news, Draft) else news


def polling(chat, start=0):
    follower = Follower(start, None)
    return lambda: list(map(brief, follower.poll(chat._scope)))


def test_it_gives_the_entries_each_new_state_of_the_draft_and_then_its_entry(chat, other):
    poll = polling(other)
    assert (poll(), poll()) == ([(0, "Where is my bag?")], [])
    with chat.replying("anthropic") as reply:
        for given, expected in (
            (opening(), []),
            ([delta("In ")], [("draft", 1, "In ")]),
            ([{"type": "ping"}], []),
            ([delta("Lis"), delta("bon.")], [("draft", 1, "In Lisbon.")]),
        ):
            add(reply, given)
            save_now(chat)
            assert poll() == expected
        add(reply, ending())

    assert (poll(), poll()) == ([(1, "In Lisbon.")], [])


def test_an_output_that_lands_meanwhile_moves_the_draft_on(chat):
    chat.append([calls("slow"), user("And?")])
    leave_draft(chat, "In Lis")
    poll = polling(chat, 3)
    assert poll() == [("draft", 3, "In Lis")]

    chat.append(answer("slow"))
    assert poll() == [(3, None), ("draft", 4, "In Lis")]


def test_a_draft_that_leaves_no_entry_is_taken_back(chat):
    poll = polling(chat, 1)
    leave_draft(chat, "In Lis")
    poll()
    leave_draft(chat, "In Os")
    assert poll() == [Reset(1), ("draft", 1, "In Os")]

    chat.redact("Os")
    assert poll() == [Reset(1)]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda chat: chat.pop(), [Reset(2)]),
        (lambda chat: chat.append(says("Oslo."), at=1, keep=True), [Reset(1), (1, "Oslo.")]),
        (lambda chat: chat.replace(1, says("Hidden.")), [Reset(1), (1, "Hidden."), (2, "Thanks.")]),
        (lambda chat: chat.redact("Thanks"), [Reset(2), (2, "[redacted].")]),
        (lambda chat: (chat.pin(0), chat.annotate(1, {"rating": 1}), chat.update(title="Bag")), []),
    ],
)
def test_what_was_given_is_reset_from_the_first_message_that_differs(chat, change, expected):
    chat.append([says(), user("Thanks.")])
    poll = polling(chat)
    poll()
    change(chat)

    assert poll() == expected


def test_a_reader_that_starts_at_the_end_learns_of_a_regenerated_answer_but_not_of_a_prune(chat):
    chat.append([*task(150), says()])
    end = chat.info().messages
    poll = polling(chat, end)
    assert poll() == []
    assert chat.prune(400) and poll() == []

    chat.append(says("Oslo."), at=end - 1, keep=True)
    assert poll() == [Reset(end - 1), (end - 1, "Oslo.")]
    chat.truncate(0)
    chat.append(user("Anew."))
    assert poll() == [Reset(0), (0, "Anew.")]


@pytest.mark.parametrize("seed", range(3))
def test_a_reader_that_applies_all_it_is_given_has_the_conversation(chat, seed):
    rng, follower, mirror, draft = random.Random(seed), Follower(0, None), [], []
    changes = [
        lambda: chat.append([user(f"Q{rng.random()}"), says(f"A{rng.random()}")]),
        lambda: leave_draft(chat, f"D{rng.random()}"),
        lambda: chat.append(user(), at=rng.randrange(chat.entries(last=1)[0].position + 1), keep=rng.random() < 0.5),
        lambda: chat.switch(rng.choice(chat.branches(rng.choice(chat.entries()).position)).id),
        lambda: chat.replace(rng.choice(chat.entries()).position, user("Replaced.")),
        lambda: chat.prune(60),
        chat.interrupt,
    ]
    for _ in range(40):
        for change in rng.choices(changes, [4, 3, 2, 2, 1, 1, 1], k=rng.randrange(1, 4)):
            change()
        for news in follower.poll(chat._scope):
            draft = news.messages if isinstance(news, Draft) else []
            if isinstance(news, Reset):
                mirror = [entry for entry in mirror if entry.position < news.position]
            mirror += [news] if isinstance(news, Entry) else []

        assert (mirror, draft) == (chat.entries(), chat.draft())


def test_it_pages_through_a_long_conversation_and_ends_after_the_timeout(chat):
    chat.append(task(250, words=1))

    assert list(chat.follow(timeout=0)) == chat.entries()


def test_it_waits_for_a_conversation_to_begin_and_ends_when_it_is_deleted(db):
    chat = db.conversation("new", owner="ann")
    threading.Timer(0.05, chat.append, [user()]).start()
    following = chat.follow()
    assert next(following).message == user()

    chat.delete()
    db.conversation("new", owner="bob").append(user("Bob's secret."))
    assert list(following) == []
    with pytest.raises(NotFound):
        next(db.conversation("none", create=False).follow())


def test_waiting_readers_hold_no_connection_and_no_thread(chat, target):
    async def first(awaited):
        return await anext(awaited.conversation("c").follow(1))

    async def main():
        async with AsyncStore(target, owner=EVERYONE) as awaited:
            readers = [
                asyncio.create_task(first(awaited)) for _ in range(100)
            ]  # Far more than the store has of either.
            await asyncio.sleep(0.05)
            assert len(await awaited.conversation("c").messages()) == 1
            await awaited.conversation("c").append(says())
            return await asyncio.gather(*readers)

    assert [entry.message for entry in asyncio.run(main())] == [says()] * 100


@pytest.mark.parametrize("wrong", [{"start": -1}, {"timeout": -1}, {"timeout": "1"}, {"timeout": float("nan")}])
def test_a_wrong_argument_is_refused_at_once(chat, wrong):
    with pytest.raises(InvalidArgument, match=next(iter(wrong))):
        chat.follow(**wrong)
