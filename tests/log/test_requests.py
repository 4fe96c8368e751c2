"""The ledger: each request is one row, however it ends, and no row holds content."""

import asyncio
import io
import itertools
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from sqlalchemy import event

from store import (
    EVERYONE,
    AsyncStore,
    Attempt,
    Conflict,
    InvalidArgument,
    InvalidMessage,
    Message,
    NotFound,
    NotOwner,
    Policy,
    RequestFailure,
    Store,
    Usage,
)
from store.database.schema import declared, deletions, requests
from tests.cli.conftest import Command
from tests.samples import prose, says, system, task, user
from tests.streams.drafting import leave_draft

MODEL = "claude-sonnet-4-5"
POLICY = Policy(10_000, "anthropic", model=MODEL)
SECRET = "LX-204-7731"
TOMORROW = datetime.now(UTC) + timedelta(days=1)


class Overloaded(Exception):
    status_code = 529

    def __init__(self):
        self.body = {"type": "error", "error": {"type": "overloaded_error", "message": f"No answer to {SECRET}"}}
        super().__init__(str(self.body))


def reply(tokens=100, id="msg_1", text="In Lisbon.", **fields):
    usage, content = {"input_tokens": tokens, "output_tokens": 10}, [{"type": "text", "text": text}]
    body = {"id": id, "role": "assistant", "model": MODEL, "content": content, "stop_reason": "end_turn"}
    return body | {"type": "message", "usage": usage} | fields


def events(response):
    opening = response | {"content": [], "stop_reason": None, "usage": response["usage"] | {"output_tokens": 1}}
    yield {"type": "message_start", "message": opening}
    yield {"type": "content_block_start", "index": 0, "content_block": response["content"][0]}
    yield {"type": "content_block_stop", "index": 0}
    yield {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 10}}
    yield {"type": "message_stop"}


def answers(**_):
    return reply()


def overloaded(**_):
    raise Overloaded


@pytest.fixture
def chat(db):
    chat = db.conversation("c", owner="ann")
    chat.append(user())
    return chat


def test_a_request_has_its_times_its_place_and_its_price(db, chat):
    before = datetime.now(UTC)
    with pytest.raises(Overloaded):
        chat.send(POLICY, overloaded)
    chat.send(POLICY, answers)
    chat.append([user(), says()])
    appended, sent, failed = db.requests(owner="ann")

    assert (sent.conversation_id, sent.owner, sent.model, sent.response_id) == ("c", "ann", MODEL, "msg_1")
    assert (sent.position, sent.usage, sent.cost, sent.error) == (1, Usage(100, 10), 0.00045, None)
    assert before <= failed.started_at <= sent.started_at - timedelta(seconds=failed.seconds)
    assert failed.error == RequestFailure("Overloaded", 529, "overloaded_error")
    assert (failed.model, failed.position, failed.usage, failed.cost) == (MODEL, None, None, None)
    assert (appended.position, appended.started_at, appended.seconds, appended.usage) == (3, None, None, None)
    assert (db.requests(failed=True), db.requests(failed=False)) == ([failed], [appended, sent])
    assert db.requests(since=sent.made_at, until=appended.made_at) == [sent]
    [spend] = db.usage()
    assert (spend.requests, spend.failed, spend.unmetered, spend.is_complete) == (2, 1, 1, False)


def test_pages_hold_each_request_once_even_at_one_time(db, chat):
    advised = says(model=MODEL, usage=Usage(5), other_usage={"gpt-4o": {"input_tokens": 7}})
    chat.append([user(), advised] * 7)
    pages = [db.requests(owner="ann", limit=3)]
    while pages[-1]:
        pages.append(db.requests(owner="ann", limit=3, after=pages[-1][-1].cursor))

    assert list(map(len, pages)) == [3, 3, 1, 0] and list(itertools.chain(*pages)) == db.requests()
    assert {request.usage for request in db.requests()} == {Usage(12)}
    with pytest.raises(InvalidArgument, match="another owner"):
        db.requests(owner="bob", after=pages[0][-1].cursor)


def test_a_reply_that_comes_again_is_known_by_owner_id_model_and_usage(backend, db, chat):
    chat.send(POLICY, answers)
    chat.append(reply(), format="anthropic")
    db.conversation("copy", owner="ann").append(chat.messages())
    copies = 1 if backend == "citus" else 0  # There a reply is known again only in its own conversation.
    assert len(db.requests()) == 1 + copies

    chat.append([reply(101), reply(id="msg_2"), reply(model="other")], format="anthropic")
    db.conversation("b", owner="bob").append(reply(), format="anthropic")
    chat.append(user())
    chat.send(POLICY, answers)  # The store saw this one made, whatever the server calls it.
    assert len(db.requests()) == 6 + copies


@pytest.mark.parametrize("id", ["msg_1", None])
def test_a_refused_reply_is_billed_and_its_retry_is_not(db, chat, id):
    window = chat.window(POLICY)
    with pytest.raises(Conflict):
        chat.append(reply(id=id), format="anthropic", window=window, expect=7)
    assert [(request.position, request.usage) for request in db.requests()] == [(None, Usage(100, 10))]

    chat.append(reply(id=id), format="anthropic")
    assert [request.position for request in db.requests()] == [1]


def test_an_attempt_is_one_row_however_often_it_is_given(db, chat):
    chat.bill(attempt := Attempt(chat.window(POLICY)))
    chat.bill(attempt.end(answer := Message("assistant", model=MODEL, usage=Usage(9, 1), response_id="msg_1")))
    with pytest.raises(Conflict):
        chat.append(says(), requests=[attempt], expect=7)
    chat.append([says(usage=Usage(5)), user(), says()], requests=[attempt])
    chat.append([user(), says(usage=Usage(5))], requests=[])
    chat.append(answer)

    [request] = db.requests()
    assert (request.model, request.position, request.usage, request.cache_miss) == (MODEL, 3, Usage(9, 1), "first")
    with pytest.raises(InvalidArgument, match="made for 'c'"):
        db.conversation("other").bill(attempt)
    with pytest.raises(InvalidArgument, match="Attempt"):
        chat.append(says(), requests=attempt)


def test_a_reply_that_cannot_be_stored_or_has_no_output_is_billed(db, chat):
    empty = {"id": "r", "object": "response", "model": "m", "output": [], "usage": {"input_tokens": 7}}
    for _ in range(2):
        chat.append(empty, format="openai-responses")
    with pytest.raises(InvalidMessage):
        chat.send(Policy(900, "openai-chat"), lambda **_: {"choices": [], "usage": {"prompt_tokens": 8}})

    assert [(r.usage, r.error and r.error.type) for r in db.requests()] == [
        (Usage(8), "InvalidMessage"),
        (Usage(7), None),
    ]


@pytest.mark.parametrize("how", ["raised", "event"])
def test_a_stream_that_fails_keeps_its_usage_and_its_error(db, chat, how):
    def breaking(**_):
        yield from itertools.islice(events(reply()), 2)
        if how == "raised":
            raise Overloaded
        yield Overloaded().body

    with suppress(Overloaded):
        list(chat.stream(POLICY, breaking))

    [request], [spend] = db.requests(), db.usage()
    assert (request.position, request.usage, request.error.code) == (1, Usage(100, 1), "overloaded_error")
    assert (spend.requests, spend.failed, spend.interrupted, spend.is_complete) == (1, 0, 1, False)


def test_a_cancelled_request_is_on_record(db, chat, target):
    async def main():
        async def hangs(**_):
            sending.cancel()
            await asyncio.Event().wait()

        async with AsyncStore(target) as store:
            sending = asyncio.ensure_future(store.conversation("c", owner="ann").send(POLICY, hangs))
            with pytest.raises(asyncio.CancelledError):
                await sending
            return await store.requests(owner="ann")

    assert [request.error.type for request in asyncio.run(main())] == ["CancelledError"]


def test_the_draft_of_a_dead_writer_is_billed_when_its_conversation_goes(db, chat):
    leave_draft(chat, "In Lis")
    chat.delete()

    assert [(request.owner, request.interrupted) for request in db.requests()] == [("ann", True)]


def test_rows_keep_their_owner_when_the_id_is_used_again(db, chat, target):
    chat.send(POLICY, answers)
    chat.delete()
    with Store(target) as unnamed, pytest.raises(NotOwner):
        unnamed.requests()
    (theirs := db.conversation("c", owner="bob")).append(task(2))

    assert [request.usage for request in db.requests(owner="ann", conversation="c")] == [Usage(100, 10)]
    assert db.stats(owner="ann", conversation="c").roles == [] and db.check() == []
    assert [spend.input_tokens for spend in theirs.overview().spend] == [0]
    with pytest.raises(NotOwner):
        db.requests(owner="cy", conversation="c")


def test_expire_takes_requests_only_when_asked_and_only_that_owners(db, chat, monkeypatch):
    monkeypatch.setattr("store.log.requests._PAGE", 2)
    for _ in range(7):
        chat.spend(MODEL, Usage(1))
    db.conversation("b", owner="bob").spend(MODEL, Usage(1))

    assert db.expire(before=TOMORROW) == 2 and len(db.requests()) == 8
    db.expire(before=db.requests(owner="ann")[0].made_at, owner="ann", requests=True)
    assert [request.owner for request in db.requests()] == ["bob", "ann"]


def test_an_owners_export_has_deleted_conversations_requests_and_they_are_restored_once(db, chat, tmp_path):
    chat.send(POLICY, answers)
    chat.spend(MODEL, Usage(1))
    db.export(tmp_path / "before.jsonl", owner="ann")
    chat.delete()
    (theirs := db.conversation("b", owner="bob")).spend(MODEL, Usage(1))
    theirs.delete()
    db.export(tmp_path / "after.jsonl", owner="ann")

    with Store(":memory:", owner=EVERYONE) as other:
        for name in ("after", "after", "before"):
            other.import_file(tmp_path / f"{name}.jsonl")
            assert other.requests() == db.requests(owner="ann")
        assert other.conversation("c").overview().spend[0].requests == 2


def test_no_row_holds_any_content(db, chat, sql):
    class Quoting(Exception):
        code = status = f"cannot read {SECRET}"
        body = {"error": {"code": f"cannot read {SECRET}", "type": SECRET, "param": SECRET}}  # noqa: RUF012

    def quoting(**_):
        raise Quoting(SECRET)

    policy = Policy(10_000, "anthropic", model=MODEL, system=SECRET, tools=[{"name": SECRET, "input_schema": {}}])
    chat.update(title=SECRET)
    chat.append(user(SECRET), key=SECRET)
    for call in (overloaded, quoting):
        with pytest.raises((Overloaded, Quoting)):
            chat.send(policy, call)
    list(chat.stream(policy, lambda **_: iter([Overloaded().body])))
    chat.send(policy, lambda **_: reply(text=SECRET, id=f"about {SECRET}", stop_reason=SECRET))
    chat.delete()
    db.export(archive := io.BytesIO(), owner="ann")

    assert len(db.requests()) == 4 and not (declared[requests].holds_text or declared[deletions].holds_text)
    assert SECRET not in f"{[sql(f'SELECT * FROM {table.name}') for table in declared]}{archive.getvalue()}"


def test_an_ordinary_reply_is_stored_and_billed_in_one_write(db, chat, engine):
    with Store(engine, owner="ann") as hosted:
        chat, statements = hosted.conversation("c"), []
        event.listen(engine, "before_cursor_execute", lambda _, __, statement, *___: statements.append(statement))
        chat.send(POLICY, answers)
        chat.append(user())
        statements.clear()
        chat.send(POLICY, answers)

    [billing] = [statement for statement in statements if "store_requests" in statement]
    assert len([statement for statement in statements if "UPDATE store_conversations" in statement]) == 1
    assert len(billing) <= 4096  # psycopg parses a longer one anew at each run.


# What broke the cache

TOOLS = [{"name": "find", "input_schema": {"type": "object"}}]
CHANGES = {
    "nothing": (None, lambda chat: POLICY),
    "a rating": (None, lambda chat: chat.annotate(2, {"rating": 1}) or POLICY),
    "a larger budget": (None, lambda chat: Policy(20_000, "anthropic", model=MODEL)),
    "a regeneration": (None, lambda chat: chat.truncate(chat.info().messages - 2) and POLICY),
    "an edit of the new message": (None, lambda chat: chat.replace(chat.info().messages - 1, user("No.")) or POLICY),
    "the model": ("model", lambda chat: Policy(10_000, "anthropic", model="other", tools=TOOLS)),
    "the tools": ("tools", lambda chat: Policy(10_000, "anthropic", model=MODEL, tools=TOOLS, system="It is 9:01.")),
    "a clock": ("system", lambda chat: Policy(10_000, "anthropic", model=MODEL, system="It is 9:01.")),
    "the stored prompt": ("system", lambda chat: chat.replace(0, Message("system", "It is 9:01.")) or POLICY),
    "a full window": ("cut", lambda chat: chat.append(task(90, 90, "x")) and POLICY),
    "a summary": ("summary", lambda chat: chat.summarize("It is lost.", through=5) and POLICY),
    "a replacement": ("edit", lambda chat: chat.replace(1, user("Where is my hat?")) or POLICY),
    "a redaction": ("edit", lambda chat: chat.redact("Lisbon") and POLICY),
    "an edited prompt": ("edit", lambda chat: chat.append(user("Hat?"), at=chat.info().messages - 3) and POLICY),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_cache_miss_has_its_first_cause(common_db, new_chat, change):
    (cause, changed), chat = CHANGES[change], new_chat()
    chat.append([system(), *task(12, 60)])
    for _ in range(2):
        chat.send(POLICY, lambda **_: reply(chat.window(POLICY).tokens))
        chat.append(user())
    policy = changed(chat)
    for _ in range(2):
        chat.send(policy, lambda **_: reply(chat.window(policy).tokens))
        chat.append(user())

    causes = [
        request.cache_miss for request in reversed(common_db.requests(conversation=chat.id)) if request.started_at
    ]
    assert causes == ["first", None, cause, None]


@pytest.mark.parametrize(("option", "cause"), [({"keep_outputs": 2}, "mask"), ({"bring_back": 0.15}, "recall")])
def test_over_a_run_a_request_misses_exactly_when_it_does_not_extend_the_last(common_db, new_chat, option, cause):
    chat, policy, sent = new_chat(), Policy(3_000, "anthropic", cache=False, **option), []
    for turn in range(18):
        chat.append([user(f"What of zebra{turn // 3}? {prose(90)}"), *task(1, 120, f"t{turn}")[1:]])
        chat.send(policy, lambda **request: sent.append(request["messages"]) or reply(chat.window(policy).tokens))

    causes = [request.cache_miss for request in common_db.requests(conversation=chat.id) if request.started_at][-2::-1]
    extends = [after[: len(before)] == before for before, after in itertools.pairwise(sent)]
    assert [miss is None for miss in causes] == extends and cause in causes and set(causes) <= {None, "cut", cause}


def test_the_command_shows_failures_misses_and_an_incomplete_bill(db, chat, target):
    for minute in range(3):
        clock = Policy(None, "anthropic", model=MODEL, system=f"It is 9:0{minute}. {prose(9)}")
        chat.send(clock, lambda **_: reply(100_000, stop_reason="max_tokens"))
        chat.append(user())
    leave_draft(chat, "In Lis")
    chat.append(user())
    with pytest.raises(Overloaded):
        chat.send(clock, overloaded)
    cli = Command(target)

    miss = db.stats().cache_misses[0]
    assert (miss.cause, miss.requests, miss.cost, miss.extra_cost) == ("system", 2, 0.6003, 0.54)
    assert "$0.5400" in cli("stats") and "1 request broke off" in cli("usage")
    assert not any(cli.json("stats", "--since", TOMORROW.isoformat()).values())
    assert cli.json("stats", "--until", TOMORROW.isoformat()) == cli.json("stats")
    shown = cli("show", "c")
    assert shown.index("cut off (max_tokens)") < shown.index("interrupted") < shown.index("failed: Overloaded 529")
    assert "failed" not in cli("show", "c", "--around", "0")
    assert "1 failed request" in cli("export", "c", "--format", "html")
    chat.delete()
    assert "failed: Overloaded 529 overloaded_error" in cli("requests", "--conversation", "c")
    assert [request["error"]["status"] for request in cli.json("requests", "--failed")] == [529]
    cli("expire", "--older-than", "0s", "--requests", "--yes")
    assert cli("requests") == "No request matches.\n"


def test_calls_keep_to_a_period(db, chat, target):
    chat.append(task(1))
    between = datetime.now(UTC).isoformat()
    chat.append(task(2, prefix="late"))
    cli = Command(target)

    for where in ([], ["--conversation", "c"]):
        assert [len(cli.json("calls", *where, option, between)) for option in ("--since", "--until")] == [2, 1]


# The ledger against what a provider charged

MEANWHILE = {
    "nothing": lambda db, chat: None,
    "append": lambda db, chat: chat.append(user()),
    "interrupt": lambda db, chat: chat.interrupt(),
    "truncate": lambda db, chat: chat.truncate(0),
    "redact": lambda db, chat: chat.redact("bag"),
    "fork": lambda db, chat: chat.fork(f"fork {len(db.conversations())} {chat.info().version} {len(db.requests())}"),
    "delete": lambda db, chat: chat.delete(),
    "reuse": lambda db, chat: (chat.delete(), chat.append(user())),
    "expire": lambda db, chat: db.expire(before=TOMORROW),
    "erase": lambda db, chat: db.erase(owner=chat.info().owner),
    "delete and erase": lambda db, chat: (owner := chat.info().owner, chat.delete(), db.erase(owner=owner)),
}
WAYS = ["send", "fail", "stream", "leave", "break", "append", "attempt"]
STEPS = st.tuples(
    st.sampled_from(["ann", "bob"]), st.sampled_from(WAYS), st.sampled_from(list(MEANWHILE)), st.booleans()
)


def make_request(chat, way, response, meanwhile):
    def call(**_):
        meanwhile()
        return overloaded() if way == "fail" else response

    def streaming(**_):
        yield next(stream := events(response))
        meanwhile()
        yield next(stream)
        if way == "break":
            raise Overloaded
        yield from stream

    if way in ("send", "fail"):
        chat.send(POLICY, call)
    elif way in ("append", "attempt"):
        attempts = [Attempt(window := chat.prepare(POLICY))]
        chat.append(call(), format="anthropic", window=window, requests=attempts if way == "attempt" else None)
    else:
        list(itertools.islice(stream := chat.stream(POLICY, streaming), 2 if way == "leave" else None))
        stream.close()


@pytest.mark.slow
@settings(max_examples=20, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(steps=st.lists(STEPS, min_size=3, max_size=8))
def test_the_ledger_equals_what_the_provider_charged(db, target, steps):
    """Another worker acts while each request is under way. The server may use one id and one usage for all."""
    db.expire(before=TOMORROW, requests=True)
    charged = Counter()
    with Store(target, owner=EVERYONE) as other:
        for number, (owner, way, action, is_repeated) in enumerate(steps):
            chat = db.conversation(owner, owner=owner)
            chat.append(user())
            tokens = 100 if is_repeated and way != "append" else 200 + number
            with suppress(Conflict, NotFound, Overloaded):
                theirs = other.conversation(owner, owner=owner)
                make_request(chat, way, reply(tokens), lambda: MEANWHILE[action](other, theirs))  # noqa: B023
            if "erase" in action:
                charged = Counter({key: count for key, count in charged.items() if key[0] != owner})
            payer = None if "erase" in action else owner
            charged[payer, payer, None if way == "fail" else tokens] += 1

            rows = db.requests()
            assert Counter((r.owner, r.conversation_id, r.usage and r.usage.input_tokens) for r in rows) == charged
    [spend] = db.usage()
    assert (spend.requests + spend.failed, spend.cost) == (len(rows), pytest.approx(sum(r.cost or 0 for r in rows)))
    assert db.check() == []


def test_a_key_from_before_the_new_fields_still_matches(chat):
    bare = says(model=MODEL, usage=Usage(100, 10, 0, 50))
    chat.append(bare, key="k")

    assert chat.append(replace(bare, usage=Usage(100, 10, 0, 50, 50), response_id="msg_1"), key="k").replayed
