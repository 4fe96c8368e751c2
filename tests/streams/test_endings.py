"""Replies that end in an unusual way cost no lock, no spend and no work of the host's."""

import asyncio
import gc
import threading

import pytest
from sqlalchemy import StaticPool, create_engine, event

from harness.scripted_streams import events
from store import EVERYONE, AsyncStore, Conflict, InvalidArgument, InvalidMessage, Policy, Store
from tests.samples import user
from tests.streams.drafting import add, ending, eventually, leave_draft, opening, said

POLICY = Policy(2000, "anthropic")


def billed(db):
    return [(one.key, one.requests, one.input_tokens) for one in db.usage(by="model")]


def test_a_stream_that_is_collected_inside_a_transaction_is_appended_after_it(db, chat):
    cycle = [chat.stream(POLICY, lambda **request: events("anthropic", ["In Lis", "bon."]))]
    cycle.append(cycle)
    for _ in range(3):
        next(cycle[0])

    with chat._scope.transaction():
        del cycle
        gc.collect()

    assert said(eventually(lambda: chat.messages(start=1))) == [("In Lis", "interrupted")]


@pytest.mark.parametrize("pool", [{}, {"poolclass": StaticPool, "connect_args": {"check_same_thread": False}}])
def test_no_other_thread_uses_a_hosts_in_memory_engine(pool, monkeypatch):
    monkeypatch.setattr("store.loop.reply.SAVE_SECONDS", 0)
    engine, threads = create_engine("sqlite://", **pool), set()
    event.listen(engine, "begin", lambda connection: threads.add(threading.current_thread()))
    with (
        Store(engine, owner=EVERYONE) as db,
        Store(engine, owner=EVERYONE) as other,
        db.conversation("c").replying("anthropic") as reply,
    ):
        add(reply, opening("In Lis"))

        assert said(other.conversation("c").draft()) == [("In Lis", None)]
    assert threads == {threading.current_thread()}
    engine.dispose()


def test_a_reply_that_breaks_off_before_its_first_word_is_in_the_ledger(db, chat):
    with chat.replying("anthropic") as reply:
        add(reply, opening())

    assert billed(db) == [("m", 1, 10)] and len(chat.messages()) == 1


@pytest.mark.parametrize(
    ("pieces", "change"), [((), lambda chat: chat.interrupt()), (("In Lisbon",), lambda chat: chat.redact("Lisbon"))]
)
def test_a_draft_that_another_ends_with_no_message_is_in_the_ledger(db, chat, other, pieces, change):
    leave_draft(chat, *pieces)
    change(other)

    assert billed(db) == [("m", 1, 10)] and len(chat.messages()) == 1


def test_redact_finds_what_the_stores_own_draft_shows_before_it_is_saved(chat, monkeypatch):
    monkeypatch.setattr(chat._scope.saver, "save", lambda live: None)
    with pytest.raises(Conflict), chat.replying("anthropic") as reply:
        add(reply, opening("The key is sk-", "4242."))
        assert chat.redact("sk-4242") == 1
        add(reply, ending())

    assert len(chat.messages()) == 1


@pytest.mark.parametrize("error", [None, KeyError])
def test_the_writer_of_a_deleted_child_gets_conflict_or_keeps_its_own_error(chat, monkeypatch, error):
    monkeypatch.setattr(chat._scope.saver, "save", lambda live: None)
    with pytest.raises(error or Conflict), chat.child("helper").replying("anthropic") as reply:
        add(reply, opening("In Lis"))
        chat.delete()
        if error:
            raise error


def test_a_usage_that_cannot_be_stored_does_not_keep_the_draft_from_ending(chat):
    with pytest.raises(InvalidMessage), chat.replying("anthropic") as reply:
        add(reply, events("anthropic", ["In Lisbon."], input_tokens=10**30))
    chat.append(user("Thanks."))

    assert said(chat.messages())[1:] == [("In Lisbon.", "interrupted"), ("Thanks.", None)]


@pytest.mark.parametrize("is_awaited", [True, False])
@pytest.mark.parametrize("is_blocking", [True, False])
def test_an_async_store_takes_a_stream_of_either_kind_from_a_call_of_either_kind(chat, target, is_awaited, is_blocking):
    async def slowly():
        for one in events("bedrock", ["In Lisbon."]):
            yield one

    def call(**request):
        result = {"stream": events("bedrock", ["In Lisbon."]) if is_blocking else slowly()}
        return asyncio.sleep(0, result) if is_awaited else result

    async def run():
        async with AsyncStore(target, owner=EVERYONE) as db:
            return [one async for one in db.conversation("c").stream(Policy(2000, "bedrock"), call)]

    assert len(asyncio.run(run())) == 5 and said(chat.messages())[1:] == [("In Lisbon.", "end_turn")]


def test_a_model_that_is_given_under_both_its_names_is_refused(chat):
    with pytest.raises(InvalidArgument, match="given twice"):
        chat.stream(Policy(2000, "bedrock"), print, model="one", modelId="other")
