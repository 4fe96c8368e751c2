"""Every public method, plain and awaited, keeps an owner away from what is another's.

The methods are found by introspection, so a new one fails here until it has an entry below.
"""

import asyncio
import inspect
import io
from contextlib import suppress
from tempfile import TemporaryDirectory

import pytest
from msgspec.structs import astuple

from store import (
    AsyncConversation,
    AsyncStore,
    Conversation,
    InvalidArgument,
    NotOwner,
    Policy,
    Store,
    Usage,
    render_html,
)
from store.api.aio import AsyncState
from store.database.schema import metadata
from store.log.state import State
from tests.samples import calls, says, task, user


def never_called(*given, **named):
    pytest.fail("Another owner's messages were handed to a model.")


def entered(block):
    return block.__enter__() if hasattr(block, "__enter__") else block.__aenter__()


def imported_again(db, owner):
    """How many of an archive's conversations, imported under ``owner``, are found to be there already."""
    with TemporaryDirectory() as folder:
        done(db.export(f"{folder}/c.jsonl", ids=[info.id for info in done(db.conversations())]))
        return done(db.import_file(folder, owner=owner)).unchanged


POLICY = Policy(200, "anthropic", summarizer=never_called)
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
    "summarize": lambda chat: chat.summarize("Gone.", through=1),
    "summary": lambda chat: chat.summary(),
    "prune": lambda chat: chat.prune(100),
    "truncate": lambda chat: chat.truncate(0),
    "pop": lambda chat: chat.pop(),
    "delete": lambda chat: chat.delete(),
    "fork": lambda chat: chat.fork("stolen"),
    "child": lambda chat: chat.child("helper"),
    "children": lambda chat: chat.children(),
    "spend": lambda chat: chat.spend("model", None),
    "info": lambda chat: chat.info(),
    "overview": lambda chat: chat.overview(),
    "update": lambda chat: chat.update(title="Mine"),
}
"""Each must raise `NotOwner`."""
STORE = {
    "conversations": lambda db, owner: db.conversations(owner=owner),
    "tool_calls": lambda db, owner: db.tool_calls(owner=owner),
    "search": lambda db, owner: db.search("bag", owner=owner),
    "usage": lambda db, owner: db.usage(owner=owner),
    "tool_stats": lambda db, owner: db.tool_stats(owner=owner),
    "stats": lambda db, owner: any(astuple(done(db.stats(owner=owner)))),
    "export": lambda db, owner: db.export(io.BytesIO(), owner=owner),
    "preview_export": lambda db, owner: db.preview_export(owner=owner),
    "import_file": imported_again,
    "erase": lambda db, owner: db.erase(owner=owner),
}
"""Each must find something for the owner, and nothing for another."""
HANDLES = {"conversation", "state"}
WAYS_TO_THE_PLAIN_ONE = {"blocking", "run"}
WITHOUT_DATA = {"id", "recall_tool"}
FOR_THE_OPERATOR = {"check", "close", "distribute", "enable_search", "expire"}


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
    assert public(Store) == public(AsyncStore) - WAYS_TO_THE_PLAIN_ONE == {*STORE, *HANDLES, *FOR_THE_OPERATOR}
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


@pytest.mark.parametrize("rightful", [{"owner": "ann"}, {}])
def test_no_method_reaches_anothers_conversation_or_its_child(either, everything, rightful):
    ids = fill(either, **rightful)
    before, let_in = everything(), []
    uses = {**CONVERSATION, **{f"state.{name}": lambda chat, use=use: use(chat.state) for name, use in STATE.items()}}
    if isinstance(either, Store):
        uses["render_html"] = render_html
    else:
        uses["blocking"] = lambda chat: chat.blocking().messages()
        uses["run"] = lambda chat: chat.run(Conversation.messages)
    uses["recall by query"] = lambda chat: chat.recall(query="bag")
    uses["usage"] = lambda chat: either.usage(owner="bob", conversation=chat.id)
    uses["tool_stats"] = lambda chat: either.tool_stats(owner="bob", conversation=chat.id)
    uses["stats"] = lambda chat: either.stats(owner="bob", conversation=chat.id)
    for id in ids:
        for name, use in uses.items():
            with suppress(NotOwner):
                done(use(either.conversation(id, owner="bob")))
                let_in.append(name)

    assert let_in == [] and everything() == before


def test_what_spans_conversations_keeps_to_the_owner_and_erase_leaves_nothing(either, everything):
    fill(either, owner="ann")
    before = everything()

    assert [name for name, use in STORE.items() if done(use(either, "bob"))] == []
    bobs = either.state(owner="bob")
    assert [done(use(bobs)) for use in STATE.values()] == [
        None,
        True,
        [("k", "bob's")],
        ["n"],
        True,
    ]
    assert everything() == before
    assert [name for name, use in STORE.items() if not done(use(either, "ann"))] == []
    assert [name for name, rows in everything().items() if rows] == []


def test_a_missing_user_id_never_opens_everything(either):
    handles = [lambda db, owner: db.conversation("c", owner=owner), lambda db, owner: db.state(owner=owner)]
    for use in (*STORE.values(), *handles):
        with pytest.raises(InvalidArgument, match="owner"):
            done(use(either, None))
