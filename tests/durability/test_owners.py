"""Every public method, plain and awaited, keeps an owner away from what is another's, and leaves the erased erased.

The methods are found by introspection, so a new one fails here until it has an entry below.
"""

import asyncio
import inspect
import io
import itertools
from contextlib import suppress
from datetime import datetime
from tempfile import TemporaryDirectory
from unittest.mock import ANY

import pytest
from msgspec import UNSET
from msgspec.structs import astuple

from harness.scripted import response
from store import (
    EVERYONE,
    AsyncConversation,
    AsyncStore,
    Attempt,
    Conflict,
    Conversation,
    InvalidArgument,
    NotFound,
    NotOwner,
    Policy,
    Store,
    Text,
    Usage,
    render_html,
)
from store.api.aio import AsyncState
from store.database.schema import metadata
from store.log.state import State
from store.model.owners import Access
from tests.samples import calls, says, task, user
from tests.streams.drafting import opening


def never_called(*given, **named):
    pytest.fail("Another owner's messages were handed to a model.")


def entered(block):
    return block.__enter__() if hasattr(block, "__enter__") else block.__aenter__()


def imported_again(db, **whose):
    """How many of an archive's conversations are found to be there already."""
    with TemporaryDirectory() as folder:
        whole = (db if isinstance(db, Store) else db.blocking())._view(Access(EVERYONE))
        whole.export(f"{folder}/c.jsonl", ids=[info.id for info in whole.conversations()])
        return done(db.import_file(folder, **whose)).unchanged


POLICY = Policy(200, "anthropic", summarizer=never_called)
TOKEN = "m1p0-" + "0" * 24
STATE = {
    "get": lambda state: state.get("n", "k"),
    "put": lambda state: state.put("n", "k", "bob's"),
    "list": lambda state: state.list("n"),
    "namespaces": lambda state: state.namespaces(),
    "delete": lambda state: state.delete("n", "k"),
}
CONVERSATION = {
    "append": lambda chat: chat.append(user()),
    "messages": lambda chat: chat.messages(),
    "entries": lambda chat: chat.entries(last=1),
    "entry": lambda chat: chat.entry(0),
    "branches": lambda chat: chat.branches(0),
    "switch": lambda chat: chat.switch("any"),
    "annotate": lambda chat: chat.annotate(0, {"rating": 1}),
    "replace": lambda chat: chat.replace(0, user("Mine.")),
    "redact": lambda chat: chat.redact("bag"),
    "preview_redact": lambda chat: chat.preview_redact("bag"),
    "tool_call": lambda chat: chat.tool_call("c0"),
    "tool_calls": lambda chat: chat.tool_calls(name="none"),
    "mark": lambda chat: chat.mark("m1p0", "error"),
    "claim": lambda chat: chat.claim(TOKEN),
    "release": lambda chat: chat.release(TOKEN),
    "decide": lambda chat: chat.decide(TOKEN, True),
    "run_tools": lambda chat: chat.run_tools(POLICY),
    "window": lambda chat: chat.window(500),
    "prepare": lambda chat: chat.prepare(POLICY),
    "send": lambda chat: chat.send(POLICY, never_called),
    "stream": lambda chat: chat.stream(POLICY, never_called),
    "replying": lambda chat: entered(chat.replying("anthropic")),
    "draft": lambda chat: chat.draft(),
    "interrupt": lambda chat: chat.interrupt(),
    "follow": lambda chat: chat.follow(),
    "seen": lambda chat: chat.seen(1),
    "compact": lambda chat: chat.compact(POLICY),
    "pin": lambda chat: chat.pin(0),
    "unpin": lambda chat: chat.unpin(0),
    "recall": lambda chat: chat.recall("m1p0"),
    "answer_recall": lambda chat: chat.answer_recall("recall_conversations", {"query": "bag"}),
    "summarize": lambda chat: chat.summarize("Gone.", through=1),
    "summary": lambda chat: chat.summary(),
    "prune": lambda chat: chat.prune(100),
    "truncate": lambda chat: chat.truncate(0),
    "pop": lambda chat: chat.pop(),
    "delete": lambda chat: chat.delete(),
    "fork": lambda chat: chat.fork("stolen"),
    "child": lambda chat: chat.child("helper"),
    "children": lambda chat: chat.children(),
    "bill": lambda chat: chat.bill(Attempt()),
    "spend": lambda chat: chat.spend("model", None),
    "info": lambda chat: chat.info(),
    "overview": lambda chat: chat.overview(),
    "update": lambda chat: chat.update(title="Mine"),
}
"""Each must raise `NotOwner`."""
STORE = {
    "requests": lambda db, **whose: db.requests(**whose),
    "conversations": lambda db, **whose: db.conversations(**whose),
    "tool_calls": lambda db, **whose: db.tool_calls(**whose),
    "search": lambda db, **whose: db.search("bag", **whose),
    "recall": lambda db, **whose: "bag" in done(db.recall("bag", **whose)),
    "usage": lambda db, **whose: db.usage(**whose),
    "tool_stats": lambda db, **whose: db.tool_stats(**whose),
    "stats": lambda db, **whose: any(astuple(done(db.stats(**whose)))),
    "export": lambda db, **whose: db.export(io.BytesIO(), **whose),
    "preview_export": lambda db, **whose: db.preview_export(**whose),
    "import_file": imported_again,
    "redact": lambda db, **whose: db.redact("bag", **whose),
    "erase": lambda db, **whose: db.erase(**whose),
}
"""Each must find something for the owner, and nothing for another."""
OTHERS_WITH_AN_OWNER = [
    lambda db, owner: db.conversation("c", owner=owner),
    lambda db, owner: db.state(owner=owner),
    lambda db, owner: db.expire(before=datetime.max, owner=owner),
]
NEEDS_A_NAME = {"erase", "redact", "recall"}
HANDLES = {"conversation", "state", "for_owner"}
WAYS_TO_THE_PLAIN_ONE = {"blocking", "run"}
WITHOUT_DATA = {"id", "recall_tool", "renewing", "last_streamed"}
FOR_THE_OPERATOR = {"check", "close", "distribute", "enable_search"}


def public(kind):
    return {name for name in dir(kind) if not name.startswith("_")}


def done(result):
    """Awaits a result, and takes the first item of a generator, since neither does anything before that."""

    async def awaited():
        return await (anext(result) if inspect.isasyncgen(result) else result)

    if inspect.isawaitable(result) or inspect.isasyncgen(result):
        return asyncio.run(awaited())
    return next(result) if inspect.isgenerator(result) else result


def test_every_public_method_has_an_entry():
    assert public(Conversation) == public(AsyncConversation) - WAYS_TO_THE_PLAIN_ONE
    assert public(Conversation) == {*CONVERSATION, "state", *WITHOUT_DATA}
    assert (
        public(Store) == public(AsyncStore) - WAYS_TO_THE_PLAIN_ONE == {*STORE, *HANDLES, *FOR_THE_OPERATOR, "expire"}
    )
    assert public(State) == public(AsyncState) == set(STATE)
    assert [name for name in FOR_THE_OPERATOR if "owner" in inspect.signature(getattr(Store, name)).parameters] == []


@pytest.fixture(params=[Store, AsyncStore])
def either(request, db, target):
    db.enable_search()
    opened = request.param(target)
    yield opened
    done(opened.close())


@pytest.fixture
def everything(sql):
    return lambda: {name: sorted(sql(f"SELECT * FROM {name}"), key=repr) for name in metadata.tables}


def fill(db, **rightful):
    """Through the store under test, so that what it remembers of the conversation is put to the test too."""
    chat = db.conversation("c", **rightful)
    done(chat.append([*task(5), says(usage=Usage(9, 9))], state={"n": {"k": "ann's"}}))
    child = done(chat.child("helper", call="m1p0"))
    done(child.append(task(5), state={"n": {"k": "ann's"}}))
    done(db.state(owner="ann").put("n", "k", "ann's"))
    done(chat.append(calls("open")))
    return chat.id, child.id


def uses_of_a_handle(db):
    uses = {**CONVERSATION, **{f"state.{name}": lambda chat, use=use: use(chat.state) for name, use in STATE.items()}}
    if isinstance(db, Store):
        uses["render_html"] = render_html
    else:
        uses["blocking"] = lambda chat: chat.blocking().messages()
        uses["run"] = lambda chat: chat.run(Conversation.messages)
    return uses | {"recall by query": lambda chat: chat.recall(query="bag")}


STRANGERS = {
    "another owner": lambda db: (db, {"owner": "bob"}),
    "another's view": lambda db: (db.for_owner("bob"), {}),
    "nobody": lambda db: (db, {}),
}


@pytest.mark.parametrize(("owner", "stranger"), [*(("ann", name) for name in STRANGERS), (UNSET, "another owner")])
def test_no_method_reaches_anothers_conversation_or_its_child(either, everything, owner, stranger):
    ids, (db, whose) = fill(either, owner=owner), STRANGERS[stranger](either)
    before, let_in, uses = everything(), [], uses_of_a_handle(db)
    for report in ("usage", "tool_stats", "stats"):
        uses[report] = lambda chat, report=report: getattr(db, report)(conversation=chat.id, **whose)
    for id in ids:
        for name, use in uses.items():
            with suppress(NotOwner):
                done(use(db.conversation(id, **whose)))
                let_in.append(name)

    assert let_in == [] and everything() == before


def test_what_spans_conversations_keeps_to_the_owner_and_erase_leaves_nothing(either, everything):
    fill(either, owner="ann")
    before, bobs = everything(), either.for_owner("bob")

    assert [name for name, use in STORE.items() if done(use(either, owner="bob")) or done(use(bobs))] == []
    assert done(bobs.expire(before=datetime.max)) == done(either.expire(before=datetime.max, owner="bob")) == 0
    assert everything() == before
    assert [done(use(bobs.state())) for use in STATE.values()] == [None, True, [("k", "bob's")], ["n"], True]
    assert everything() == before | {"store_remains": ANY}  # SQLite has noted that a value of his was deleted.
    assert [name for name, use in STORE.items() if not done(use(either.for_owner("ann")))] == []
    assert [name for name, rows in everything().items() if rows] == []


@pytest.mark.parametrize("owned", ["a conversation", "only state"])
def test_with_no_owner_named_nothing_spans_a_store_that_has_owners(either, everything, owned):
    done(either.conversation("plain").append(task(2)))
    assert [name for name, use in STORE.items() if name not in NEEDS_A_NAME and done(use(either)) is None] == []
    done(
        either.state(owner="ann").put("n", "k", 1)
        if "state" in owned
        else either.conversation("c", owner="ann").append(user())
    )
    before = everything()

    for name, use in STORE.items():
        with pytest.raises(InvalidArgument if name in NEEDS_A_NAME else NotOwner, match="owner="):
            done(use(either))
    assert everything() == before and done(either.conversation("plain").messages()) == task(2)
    assert len(done(either.conversations(owner=EVERYONE))) == 1 + ("state" not in owned)


@pytest.mark.parametrize("other", ["ann", EVERYONE])
def test_a_view_refuses_any_other_owner_however_it_is_wrapped(either, other):
    view = either.for_owner("bob")
    views = (
        [view, AsyncStore(view)] if isinstance(view, Store) else [view, view.blocking(), done(view.run(lambda db: db))]
    )
    uses = [*STORE.values(), *OTHERS_WITH_AN_OWNER, lambda db, owner: db.for_owner(owner)]
    for wrapped, use in itertools.product(views, uses):
        with pytest.raises(NotOwner):
            done(use(wrapped, owner=other))
    for name in FOR_THE_OPERATOR - {"close"}:
        with pytest.raises(NotOwner):
            done(getattr(view, name)())
    if isinstance(view, Store):
        with pytest.raises(NotOwner):
            AsyncStore(view, owner=other)
    done(view.close())

    done(view.conversation("c").append(user()))
    assert done(either.conversation("c", owner="bob").info()).owner == "bob"


def test_a_missing_user_id_never_opens_everything(either):
    for use in (*STORE.values(), *OTHERS_WITH_AN_OWNER, lambda db, owner: db.for_owner(owner)):
        with pytest.raises(InvalidArgument, match="owner"):
            done(use(either, owner=None))


READS = {
    "messages": lambda chat: chat.messages(),
    "info": lambda chat: chat.info(),
    "a call": lambda chat: chat.tool_call("c0"),
    "a window": lambda chat: chat.window(100),
    "state": lambda chat: chat.state.get("n", "k"),
}
REMOVALS = {
    "erase": lambda db: db.erase(owner="ann"),
    "delete": lambda db: db.conversation("c").delete(),
    "expire": lambda db: db.expire(before=datetime.max),
}
WRITES = {
    "append", "switch", "annotate", "replace", "redact", "mark", "replying", "interrupt", "pin", "unpin", "summarize",
    "prune", "truncate", "pop", "delete", "fork", "child", "spend", "update", "state.put", "state.delete",
    "claim", "release", "decide",
}  # fmt: skip


@pytest.mark.parametrize(("removal", "is_used_again"), [("erase", False), ("delete", True), ("expire", False)])
def test_no_method_of_an_old_handle_brings_a_conversation_back(db, either, everything, removal, is_used_again):
    fill(either, owner="ann")
    uses = uses_of_a_handle(either)
    handles = {name: either.conversation("c", owner="ann") for name in uses}
    for chat, read in zip(handles.values(), itertools.cycle(READS.values())):
        done(read(chat))
    REMOVALS[removal](db)
    if is_used_again:
        db.conversation("c", owner="ann").append(task(5))
    before, refused = everything(), set()
    # The writes of the first five are tested below. A request is billed whatever became of its conversation.
    for name in uses.keys() - {"send", "stream", "follow", "prepare", "compact", "bill"}:
        try:
            done(uses[name](handles[name]))
        except NotFound:
            refused.add(name)

    assert refused >= WRITES and everything() == before


@pytest.mark.parametrize("method", ["send", "stream"])
def test_a_reply_to_an_old_handle_is_not_stored(db, method):
    chat = db.conversation("c", owner="ann")
    chat.append(user())
    db.erase(owner="ann")
    reply = response("anthropic", Text("In Lisbon."), 10)

    with pytest.raises(NotFound):
        done(getattr(chat, method)(Policy(200, "anthropic"), lambda **_: reply if method == "send" else opening("In")))
    assert db.conversations() == []


def test_another_owners_use_of_the_id_wins_and_whoever_deleted_starts_afresh(db):
    old, deleting = (db.conversation("c", owner="ann") for _ in range(2))
    old.append(user())
    deleting.info()
    deleting.delete()

    assert deleting.append(user()).version == 1
    with pytest.raises(NotFound, match="new handle"):
        old.append(user())
    deleting.delete()
    db.conversation("c", owner="bob").append(user())
    with pytest.raises(NotOwner):
        old.append(user())


def test_a_write_that_failed_or_was_rolled_back_does_not_make_a_handle_stale(db, engine):
    chat = db.conversation("c")
    with pytest.raises(Conflict):
        chat.append(user(), expect=3)
    assert chat.append(user()).version == 1
    with engine.connect() as connection:
        hosted = Store(connection).conversation("d")
        hosted.append(user())
        connection.rollback()
        hosted.append(says())
        connection.commit()
        db.conversation("d").delete()

        with pytest.raises(NotFound):
            hosted.append(user())
