"""`replying`, `draft` and `interrupt`, and what other changes do to a draft."""

import contextvars
import threading
from contextlib import nullcontext

import pytest
from sqlalchemy import event

from harness.scripted import response
from harness.scripted_streams import STREAMED, events
from store import (
    EVERYONE,
    Conflict,
    DatabaseError,
    InvalidArgument,
    InvalidMessage,
    LimitExceeded,
    NotFound,
    Policy,
    Store,
    Text,
)
from store.log import drafts
from tests.rules import violations
from tests.samples import answer, calls, says, user
from tests.streams.drafting import add, delta, ending, eventually, half_a_call, leave_draft, opening, said, save_now

ASKED = ("Where is my bag?", None)
POLICY = Policy(2000, "anthropic", system="You trace luggage.")


@pytest.mark.parametrize("format", STREAMED)
def test_a_finished_stream_is_one_append_with_its_record_and_its_cost(db, chat, format):
    window = chat.window(Policy(2000, format, model="m", system="You trace luggage."))
    with chat.replying(format, window=window) as reply:
        add(reply, events(format, ["In ", "Lisbon."], 77))
    stored = chat.messages()[1]

    assert (stored.text(), stored.model, stored.usage.input_tokens) == ("In Lisbon.", "m", 77)
    assert reply.messages() == [stored] and stored.stop_reason != "interrupted"
    assert (reply.appended.version, reply.appended.position, chat.info().version, chat.draft()) == (2, 1, 2, [])
    assert chat.seen(1).exact and chat.seen(1).request == window.request
    assert [(spent.requests, spent.input_tokens) for spent in db.usage()] == [(1, 77)]


def test_a_draft_is_saved_with_no_further_event_and_is_in_no_window(chat, other):
    before = other.window(POLICY)
    with chat.replying("anthropic") as reply:
        add(reply, opening("In ", "Lis"))

        assert said(chat.draft()) == said(eventually(other.draft)) == [("In Lis", None)]
        assert (other.window(POLICY).request, other.info().version, len(other.messages())) == (before.request, 1, 1)
        assert other.fork("copy").draft() == []


def test_a_discarded_reply_leaves_no_draft_no_message_and_no_cost(db, chat, other):
    with chat.replying("anthropic", window=chat.window(POLICY)) as reply:
        add(reply, opening("In ", "Lis"))
        save_now(chat)
        reply.discard()

    assert (reply.appended, other.draft(), said(other.messages()), other.info().version) == (None, [], [ASKED], 1)
    assert db.usage(by="model") == db.check() == []


def test_a_save_writes_only_the_new_events(chat, sql):
    with chat.replying("anthropic") as reply:
        add(reply, opening())
        for number in range(20):
            reply.add(delta(f"word{number} "))
            save_now(chat)
        stored = "".join(body for (body,) in sql("SELECT body FROM store_draft_chunks ORDER BY first_event"))

    assert [stored.count(f"word{number} ") for number in range(20)] == [1] * 20


@pytest.mark.parametrize("how", ["an exception", "an error event", "it just stops"])
def test_a_stream_that_breaks_off_keeps_its_text_and_leaves_no_call_to_run(chat, how):
    with pytest.raises(OSError) if how == "an exception" else nullcontext(), chat.replying("anthropic") as reply:
        add(reply, [*opening("I will refund"), *half_a_call()])
        if how == "an exception":
            raise OSError("The connection dropped.")
        if how == "an error event":
            add(reply, [{"type": "error", "error": {"type": "overloaded_error"}}, *ending()])
    chat.append(user("Hello?"))

    assert said(chat.messages())[1] == ("I will refund", "interrupted")
    assert [one.status for one in chat.tool_calls()] == ["void"]
    assert [violations(format, chat.window(Policy(2000, format)).request) for format in STREAMED] == [[]] * 6


def test_a_stream_with_no_content_appends_nothing(chat):
    with chat.replying("anthropic") as reply:
        add(reply, opening())

    assert (reply.appended, chat.info().version, chat.interrupt()) == (None, 1, False)


def test_stop_from_elsewhere_keeps_what_was_saved_and_tells_the_writer(chat, other):
    with pytest.raises(Conflict, match="interrupted"), chat.replying("anthropic", window=chat.window(POLICY)) as reply:
        add(reply, opening("In Lis"))
        eventually(other.draft)
        assert other.interrupt()
        eventually(lambda: reply.add({"type": "ping"}))

    assert said(chat.messages()) == [ASKED, ("In Lis", "interrupted")] and chat.seen(1).exact


def test_stop_on_the_writers_own_store_loses_no_event(chat):
    with chat.replying("anthropic") as reply:
        add(reply, opening("In "))
        save_now(chat)
        reply.add(delta("Lis"))
        chat.interrupt()
        with pytest.raises(Conflict):
            reply.add(delta("bon."))

    assert said(chat.messages()) == [ASKED, ("In Lis", "interrupted")]


def test_a_writer_that_finishes_after_a_stop_is_told_and_has_its_reply_on_the_error(chat, other, monkeypatch):
    monkeypatch.setattr(chat._scope.saver, "save", lambda live: None)
    with pytest.raises(Conflict) as raised, chat.replying("anthropic") as reply:
        other.interrupt()
        add(reply, events("anthropic", ["In Lisbon."]))

    assert said(raised.value.response) == [("In Lisbon.", "end_turn")] and len(chat.messages()) == 1


def test_a_draft_whose_end_mark_was_saved_is_still_interrupted_if_its_writer_died(chat):
    leave_draft(chat, "Refunding.", more=[*half_a_call(), *ending()])
    chat.append(user("Hello?"))

    assert chat.messages()[1].stop_reason == "interrupted" and chat.tool_calls()[0].status == "void"


CUT = ("In Lis", "interrupted")


@pytest.mark.parametrize(
    ("change", "left"),
    [
        (lambda chat: chat.append(user("Hello?"), expect=1), [ASKED, CUT, ("Hello?", None)]),
        (lambda chat: chat.append(user("Hello?"), at=0), [("Hello?", None)]),
        (lambda chat: chat.append(says("Oslo."), at=1, keep=True), [ASKED, ("Oslo.", None)]),
        (lambda chat: chat.truncate(5), [ASKED, CUT]),
        (lambda chat: chat.truncate(1), [ASKED]),
        (lambda chat: chat.pop(), [ASKED]),
        (lambda chat: chat.switch(chat.entry(0).id), [ASKED, CUT]),
    ],
)
def test_a_change_to_the_end_first_ends_the_draft(db, chat, other, change, left):
    leave_draft(chat, "In Lis")
    change(other)

    assert said(chat.messages()) == left and chat.draft() == []
    assert db.usage()[0].input_tokens == 10


def test_the_store_that_appended_last_also_ends_a_draft_that_began_since(chat, other):
    leave_draft(other, "In Lis")
    chat.append(user("Hello?"))

    assert said(chat.messages()) == [ASKED, CUT, ("Hello?", None)]


def test_what_does_not_change_the_end_leaves_the_stream_running(chat, other):
    chat.append(calls("slow"), key="k")
    chat.append(user("And?"))
    with chat.replying("anthropic", window=chat.window(POLICY)) as reply:
        add(reply, opening("In "))
        assert other.append(calls("slow"), key="k").replayed
        for refused in ({"expect": 0}, {"key": "k"}):
            with pytest.raises(Conflict):
                other.append(user(), **refused)
        other.append(answer("slow"))
        other.append([])
        other.pin(0)
        other.annotate(0, {"rating": 1})
        other.state.put("n", "k", 1)
        save_now(chat)
        add(reply, [delta("Lisbon."), *ending()])
    other.append(user("Thanks."))

    assert said(chat.messages())[3:] == [(None, None), ("In Lisbon.", "end_turn"), ("Thanks.", None)]
    assert chat.seen(4).exact


def test_of_two_writers_the_last_wins_and_the_first_becomes_a_branch(chat, other):
    with pytest.raises(Conflict), chat.replying("anthropic", window=chat.window(POLICY)) as first:
        add(first, opening("In Lis"))
        save_now(chat)
        with other.replying("anthropic") as second:
            first.add(delta("bon, and this must land nowhere."))
            save_now(chat)
            add(second, events("anthropic", ["In Oslo."]))
    alternatives = chat.branches(1)
    assert said(entry.message for entry in alternatives) == [CUT, ("In Oslo.", "end_turn")]

    chat.switch(alternatives[0].id)
    assert chat.seen(1).exact


def test_send_takes_the_place_of_a_draft_that_a_crash_left(chat):
    leave_draft(chat, "In Lis")
    chat.send(POLICY, lambda **request: response("anthropic", Text("In Oslo.")))

    assert [entry.message.text() for entry in chat.branches(1)] == ["In Lis", "In Oslo."] and len(chat.messages()) == 2


def test_a_reply_to_a_window_that_is_out_of_date_becomes_a_branch(chat):
    window = chat.window(POLICY)
    chat.append(user("Hello?"))
    with pytest.raises(Conflict, match="kept as a branch"), chat.replying("anthropic", window=window) as reply:
        add(reply, events("anthropic", ["In Lisbon."]))

    assert [entry.message.text() for entry in chat.branches(1)] == ["Hello?", "In Lisbon."]


@pytest.mark.parametrize("change", [lambda chat: chat.delete(), lambda chat: chat.redact("Lisbon")])
def test_deleting_or_redacting_discards_the_draft_and_its_writer_stores_no_more(chat, other, sql, change):
    with pytest.raises(Conflict), chat.replying("anthropic") as reply:
        add(reply, opening("In Lis", "bon"))
        save_now(chat)
        change(other)
        add(reply, [delta(", Lisbon."), *ending()])
        save_now(chat)

    assert "Lis" not in str(chat.messages()) and sql("SELECT * FROM store_draft_chunks") == []


def test_no_draft_begins_in_a_conversation_that_was_deleted_after_the_window(chat):
    window = chat.window(POLICY)
    chat.delete()
    with pytest.raises(NotFound, match="deleted"), chat.replying("anthropic", window=window):
        pytest.fail("It began.")


def test_closing_the_store_ends_its_drafts(chat, target):
    with Store(target, owner=EVERYONE) as db:
        add(db.conversation("c").replying("anthropic").__enter__(), opening("In Lis"))

    assert said(chat.messages()) == [ASKED, CUT]


def test_a_save_that_fails_is_logged_once_and_made_up_for(chat, other, monkeypatch, caplog):
    put, failures = drafts._putting_chunk, []

    def failing(dialect):
        if len(failures) < 3:
            failures.append(dialect)
            raise DatabaseError("The disk is full.")
        return put(dialect)

    monkeypatch.setattr(drafts, "_putting_chunk", failing)
    with chat.replying("anthropic") as reply:
        add(reply, opening("In Lis"))
        save_now(chat)
        save_now(chat)

        assert said(eventually(other.draft)) == [("In Lis", None)]
    assert [record.message for record in caplog.records] == ["A draft could not be saved: The disk is full."]


@pytest.mark.parametrize("backend", ["postgresql"])
def test_a_locked_conversation_does_not_hold_up_the_drafts_of_others(db, target, engine):
    a, b = db.conversation("a"), db.conversation("b")
    with Store(target, owner=EVERYONE) as reader, a.replying("anthropic") as held, b.replying("anthropic") as free:
        with engine.begin() as holder:
            Store(holder, owner=EVERYONE).conversation("a").update(title="Locked")
            add(held, opening("One"))
            add(free, opening("Two"))
            assert eventually(reader.conversation("b").draft) and reader.conversation("a").draft() == []
        assert eventually(reader.conversation("a").draft)


def test_in_a_hosts_transaction_no_other_thread_uses_the_connection(chat, other, engine, monkeypatch):
    monkeypatch.setattr("store.loop.reply.SAVE_SECONDS", 0)
    with engine.connect() as connection:
        with Store(connection, owner=EVERYONE).conversation("c").replying("anthropic") as reply:
            add(reply, opening("In Lis"))
            assert not reply._scope.saver._is_running
            connection.commit()

            assert said(other.draft()) == [("In Lis", None)]
        connection.commit()


def test_the_listeners_on_a_hosts_engine_see_the_writers_context(chat, other, engine):
    tenant, seen = contextvars.ContextVar("tenant", default=None), set()
    db = Store(engine, owner=EVERYONE)
    event.listen(engine, "checkout", lambda *given: seen.add((threading.current_thread().name, tenant.get())))
    tenant.set("ann")
    with db.conversation("c").replying("anthropic") as reply:
        add(reply, opening("In Lis"))
        eventually(other.draft)

    assert ("transcript-store-drafts", "ann") in seen and {value for _, value in seen} == {"ann"}


def test_odd_text_and_unknown_events_survive_the_draft(chat, other):
    pieces = ["nul \0, half \ud83e", "\uddf3, '; DROP TABLE x; --"]
    leave_draft(chat, *pieces, more=[{"type": "hologram", "frames": [10**30, float("nan")]}])

    assert said(other.draft()) == [("nul \0, half 🧳, '; DROP TABLE x; --", None)]


def test_an_event_of_another_format_is_refused_and_what_came_before_is_kept(chat):
    with pytest.raises(InvalidMessage, match="openai-chat"), chat.replying("anthropic") as reply:
        add(reply, [*opening("In Lis"), *events("openai-chat", ["bon"])])

    assert said(chat.messages()) == [ASKED, CUT]


def test_a_draft_may_hold_what_a_part_may_however_much_wrapping_its_events_have(chat, monkeypatch):
    monkeypatch.setattr("store.loop.reply.MAX_PART_BYTES", 5_000)
    with pytest.raises(LimitExceeded, match="The reply is larger"), chat.replying("anthropic") as reply:
        add(reply, opening(*["word "] * 2_000))

    assert 4_500 < len(chat.messages()[1].text()) <= 5_000


@pytest.mark.parametrize("depth", [200, 5_000])
def test_arguments_that_are_nested_too_deep_never_leave_a_draft_that_cannot_end(chat, depth):
    start, piece = half_a_call()
    piece["delta"]["partial_json"] = '{"a":' * depth + "1" + "}" * depth
    leave_draft(chat, "Refunding.", more=[start, piece, {"type": "content_block_stop", "index": 1}])
    chat.append(user("Hello?"))

    assert [text for text, _ in said(chat.messages())] == [ASKED[0], "Refunding.", "Hello?"]


def test_an_event_that_is_nested_too_deep_or_is_no_json_is_refused(chat):
    deep = []
    for _ in range(200):
        deep = [deep]
    with chat.replying("anthropic") as reply:
        for value, error in ((deep, LimitExceeded), (object(), InvalidMessage)):
            with pytest.raises(error):
                reply.add({"type": "hologram", "value": value})
        add(reply, events("anthropic", ["In Lisbon."]))

    assert said(chat.messages())[1] == ("In Lisbon.", "end_turn")


def test_a_reply_is_used_once_and_inside_its_block(db, chat):
    reply = chat.replying("anthropic")
    with pytest.raises(InvalidArgument, match="inside"):
        reply.add(delta("early"))
    with reply:
        pass
    with pytest.raises(InvalidArgument, match="once"), reply:
        pass
    with pytest.raises(InvalidArgument, match="not for conversation 'd'"):
        db.conversation("d").replying("anthropic", window=chat.window(POLICY))


def test_check_finds_a_damaged_draft_and_repair_discards_it(db, chat, sql):
    leave_draft(chat, "In Lis")
    sql("UPDATE store_draft_chunks SET body = '[{'")

    with pytest.raises(DatabaseError, match="--repair"):
        chat.append(user())
    assert len(db.check(repair=True)) == 1 and chat.append(user()).position == 1
