"""A store keeps each conversation's last window. The next one must be that which a store with no memory would make."""

import dataclasses
import gc
import os
import signal
import tracemalloc
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from store import (
    BudgetTooSmall,
    Conflict,
    ErasureWarning,
    InlineData,
    InvalidArgument,
    Message,
    NotFound,
    NotOwner,
    Policy,
    Resource,
    Store,
    Text,
    ToolOutput,
    Usage,
    formats,
    recall_tool,
)
from store.database import cache
from store.loop import history
from store.window.request import with_digest
from tests.logs import linked_items, logs
from tests.made_up import anthropic as claude
from tests.samples import answer, calls, png, prose, says, system, task, user
from tests.windows.test_direct_path import nearly_tidy_step, spelled_in
from tests.windows.test_fold import MODELS, spoil

SECRET = "swordfish"


@pytest.fixture
def cold_windows(monkeypatch):
    """Grows by one for each window that is not made from a kept one."""
    made, history_of = [], history.history_of
    monkeypatch.setattr(history, "history_of", lambda *args, **kwargs: made.append(1) or history_of(*args, **kwargs))
    return made


@pytest.fixture
def second(db, target):
    with Store(target) as store:
        yield store


def outcome(window):
    fields = window.request, window.tokens, window.cut, window.edits, window.version, window.costs
    return *fields, window.positions, window.messages, window._gap, with_digest(window)._record


def checked_window(chat, policy, other):
    """The window of ``chat``, having compared it with a cold one of the ``other`` store. ``None`` if none fits."""
    other._shared.database.cache.clear()
    try:
        cold = other.conversation(chat.id).window(policy)
    except BudgetTooSmall:
        with pytest.raises(BudgetTooSmall):
            chat.window(policy)
        return None
    window = chat.window(policy)
    assert outcome(window) == outcome(cold)
    return window


def held(db):
    """All text and bytes that the store's cache holds."""
    seen, waiting, texts = set(), [db._shared.database.cache], []
    while waiting:
        value = waiting.pop()
        if isinstance(value, (str, bytes)):
            texts.append(str(value))
        elif id(value) not in seen and not callable(value):
            seen.add(id(value))
            waiting += gc.get_referents(value)
            waiting += [getattr(value, name) for name in getattr(value, "__struct_fields__", ())]
    return "\n".join(texts)


def _open_call(chat, at):
    open_calls = [exchange for exchange in chat.tool_calls() if exchange.output is None]
    return open_calls[at % len(open_calls)].ref if open_calls else "m0p0"


EDITS = [
    lambda chat, at: chat.pin(at),
    lambda chat, at: chat.unpin(at),
    lambda chat, at: chat.annotate(at, {"rating": at}),
    lambda chat, at: chat.summarize(f"So far, {at}.", through=at),
    lambda chat, at: chat.mark(_open_call(chat, at), "void"),
    lambda chat, at: chat.mark(_open_call(chat, at), "waiting"),
    lambda chat, at: [chat.claim(call) for call in chat.tool_calls(status="pending")],
    lambda chat, at: [chat.decide(call, False, reason=f"No {at}.") for call in chat.tool_calls(status="pending")],
    lambda chat, at: chat.replace(at, user("Something else.")),
    lambda chat, at: chat.truncate(at, keep=True),
    lambda chat, at: chat.switch(chat.branches(at)[0].id),
    lambda chat, at: chat.pop(),
    lambda chat, at: chat.prune(600),
    lambda chat, at: chat.redact(["bag", "Lisbon", "find"][at % 3]),
    lambda chat, at: chat.delete(),
]


@pytest.fixture(scope="module")
def two_stores(backend, ready_database, tmp_path_factory):
    with ready_database(backend, tmp_path_factory.mktemp("kept")) as target, Store(target) as a, Store(target) as b:
        yield a, b


@pytest.mark.slow
@settings(phases=[Phase.generate])  # Shrinking so long a case takes minutes.
@given(st.lists(st.one_of(*[nearly_tidy_step()] * 6, logs(), linked_items()), min_size=6, max_size=14), st.data())
def test_kept_and_cold_windows_are_equal_whatever_happens_between(two_stores, runs, data):
    db, other = two_stores
    chat, random = db.conversation(os.urandom(8).hex()), data.draw(st.randoms(use_true_random=True))
    format = random.choice(formats.FORMATS)
    policy = Policy(
        random.choice([None, 500, 1200, 3000]),
        format,
        model=random.choice([None, *MODELS.get(format, ())]),
        system=random.choice([None, "Be kind."]),
        slack=random.choice([0, 0.25, 0.25]),
        keep_outputs=random.choice([None, None, None, 0, 2]),
        counter=random.choice([None] * 5 + [Message.estimated_tokens]),
    )
    recorded, window = random.choice([0, 0.9, 1]), None
    for message in (message for run in runs for message in run):
        chat, writer = db.conversation(chat.id), random.choice([db, other]).conversation(chat.id)
        if window and message.role == "assistant" and random.random() < recorded:
            usage = Usage(int(window.tokens * random.uniform(0.9, 1.2)), 5)
            chat.append(replace(message, usage=usage), window=window)
        else:
            writer.append(message)
        if random.random() < 0.1:
            with (
                suppress(InvalidArgument, NotFound, BudgetTooSmall, Conflict),
                warnings.catch_warnings(action="ignore"),
            ):
                random.choice(EDITS)(other.conversation(chat.id), random.randrange(writer.info().messages))
        if window := checked_window(db.conversation(chat.id), policy, other) if random.random() < 0.8 else None:
            spoil(window.request)
            window.edits.clear()
            for sent in window.messages:
                sent.content.clear()


def test_a_window_is_cold_again_after_the_owner_is_erased_and_the_id_is_used_by_another(db, second):
    chat = db.conversation("c", owner="ann")
    chat.append([user(SECRET), says(), user()])
    chat.window(None)
    second.erase(owner="ann")
    second.conversation("c", owner="bob").append([user("Hello."), says(), user(), says()])

    with pytest.raises(NotOwner):
        chat.window(None)
    assert SECRET not in held(db)
    assert db.conversation("c", owner="bob").window(None).messages[0].text() == "Hello."


@pytest.mark.slow
@pytest.mark.parametrize("format", formats.FORMATS)
@pytest.mark.parametrize("is_recorded", [True, False])
@pytest.mark.parametrize("options", [{}, {"keep_outputs": 3}], ids=["whole", "masked"])
def test_only_a_step_that_moves_the_cut_or_the_masks_is_cold(new_chat, cold_windows, format, is_recorded, options):
    chat, starts = new_chat(), []
    chat.append([system(), user()])
    for step in range(40):
        window = chat.window(Policy(2_500, format, tools=[recall_tool(format)], system="Be kind.", **options))
        starts.append((window.cut, sum(edit.kind == "masked" for edit in window.edits)))
        chat.append(calls(f"c{step}"), window=window if is_recorded else None)
        chat.append(answer(f"c{step}", prose(60, step)))

    moves = sum(before != after for before, after in pairwise(starts))
    assert 0 < moves < 10
    # With no record, a window is also cold while the whole history so nearly fits that it has to be tried.
    assert len(cold_windows) <= moves + (2 if is_recorded else 5)


def test_a_warm_window_reads_and_writes_only_the_newest_steps(chat, monkeypatch):
    policy, work = Policy(None, "anthropic"), []
    write, read = policy.codec.write_message, history.read_rows
    monkeypatch.setattr(policy.codec, "write_message", lambda message: work.append(1) or write(message))
    monkeypatch.setattr(history, "read_rows", lambda *a, **k: work.extend(rows := read(*a, **k)) or rows)
    chat.append(spelled_in("gemini", task(200)))
    amounts = []
    for step in range(4):
        work.clear()
        chat.append([calls(f"n{step}"), answer(f"n{step}")], window=chat.window(policy))
        amounts.append(len(work))

    assert amounts[0] > 800 and amounts[2] == amounts[3] < 20


def test_signed_thinking_stays_in_a_warm_window_for_as_long_as_in_a_cold_one(db, second, cold_windows):
    chat, policy, kinds = db.conversation("c"), Policy(1_500, "anthropic", model="claude-opus-5-5"), set()
    chat.append(user())
    for step in range(30):
        window = checked_window(chat, policy, second)
        kinds |= {edit.kind for edit in window.edits}
        thinking = {"type": "thinking", "thinking": prose(10, step), "signature": "c2ln"}
        chat.append(claude.says(thinking, claude.call(f"c{step}")), format="anthropic", window=window)
        chat.append(claude.user(claude.result(f"c{step}", prose(60))), format="anthropic")

    assert "unbound" in kinds and len(cold_windows) < 30 + 10


OTHER_VALUES = {
    "budget": 900,
    "format": "anthropic",
    "model": "gpt-5",
    "system": "Be kind.",
    "tools": [recall_tool("anda")],
    "ask": {"recall"},
    "repeatable": {"recall"},
    "slack": 0.1,
    "keep_outputs": 1,
    "keep_user": 0.3,
    "cache": False,
    "summarizer": lambda summary, messages: "",
    "recall": True,
    "bring_back": 0.2,
    "counter": lambda message: 1,
    "pending": lambda call: None,
    "resolve": lambda resource: None,
    "provider": "gemini",
}


@pytest.mark.parametrize("name", [field.name for field in dataclasses.fields(Policy) if field.init])
def test_every_field_of_a_policy_is_part_of_its_key(name):
    """A new field needs a value in `OTHER_VALUES`."""
    usual = {"budget": 1_000, "tools": [{"name": "recall"}]}
    options = usual | {name: OTHER_VALUES[name]}

    assert Policy(**options).key == Policy(**options).key != Policy(**usual).key


def test_tools_that_are_equal_but_spelled_otherwise_have_another_key():
    keys = [Policy(9, tools=[tool]).key for tool in ({"a": 1, "b": 2}, {"b": 2, "a": 1}, {"a": True, "b": 2})]

    assert keys[0] != keys[1] != keys[2] != keys[0]


CHANGES = {
    "mark": lambda chat: chat.mark("m1p0", "void"),
    "pin": lambda chat: chat.pin(2),
    "annotate": lambda chat: chat.annotate(0, {"rating": 1}),
    "annotate the last": lambda chat: chat.annotate(5, {"rating": 1}),
    "summarize": lambda chat: chat.summarize("A bag is lost.", through=2),
    "replace": lambda chat: chat.replace(0, user("Where is my coat?")),
    "redact": lambda chat: chat.redact("bag"),
    "an output that joins an older step": lambda chat: chat.append(answer("b")),
}


@pytest.mark.parametrize("name", CHANGES)
def test_what_a_second_store_changes_is_in_the_next_window(db, second, name):
    chat, policy = db.conversation("c"), Policy(None)
    chat.append([user(), calls("a"), user("Well?"), calls("b"), user("Hello?"), user("Anyone?")])
    before = [chat.window(policy) for _ in range(2)][-1]
    CHANGES[name](second.conversation("c"))

    assert checked_window(chat, policy, second).messages != before.messages


def test_pending_and_resolve_are_asked_again_for_each_window(chat):
    words = ["first"]
    policy = Policy(None, pending=lambda call: words[-1], resolve=lambda resource: words[-1])
    chat.append([user(), calls("a"), Message("user", [Resource("r", "text/plain")]), says(), user()])
    chat.window(policy)
    words.append("second")
    messages = chat.window(policy).messages

    assert (messages[2].content[0].output, messages[3].text()) == ("second", "second")


def test_an_append_that_the_host_rolled_back_is_in_no_later_window(db, engine):
    db.conversation("c").append([user(), says()])
    with engine.connect() as connection:
        chat = Store(connection).conversation("c")
        chat.append([user("Undone."), says(), user()])
        chat.window(None)
        connection.rollback()
        chat.append([user("Kept."), says(), user(), says()])

        assert chat.window(None).messages[2].text() == "Kept."


REMOVALS = {
    "redact": lambda db, chat: chat.redact(SECRET),
    "erase": lambda db, chat: db.erase(owner="ann"),
    "delete": lambda db, chat: chat.delete(),
    "expire": lambda db, chat: db.expire(before=datetime.now(UTC) + timedelta(1)),
}


@pytest.mark.parametrize("name", REMOVALS)
def test_nothing_that_was_removed_stays_in_memory(db, name):
    chat = db.conversation("c", owner="ann")
    for each in (chat, chat.child("helper")):
        each.append([user(SECRET), says(), user()])
        each.window(None)
    assert SECRET in held(db)

    REMOVALS[name](db, chat)

    assert SECRET not in held(db)


def test_a_window_that_was_being_made_during_a_redaction_is_not_kept(db):
    chat, redacted = db.conversation("c"), []
    chat.append([user(SECRET), says(), user(), calls("a")])

    def pending(call):
        redacted.append(redacted or chat.redact(SECRET))

    with warnings.catch_warnings(action="ignore", category=ErasureWarning):
        chat.window(None, pending=pending)

    assert redacted and SECRET not in held(db)


def test_a_kept_window_holds_on_to_no_log(chat, monkeypatch):
    logs_made, make = [], history.StoredLog
    monkeypatch.setattr(history, "StoredLog", lambda *args: logs_made.append(log := make(*args)) or log)
    chat.append(
        [user(), calls("a"), answer("a", [png(noise=True)]), Message("user", [png(99, 99, noise=True)]), says()]
    )
    for _ in range(2):
        chat.window(None, format="anthropic")
    references = [weakref.ref(logs_made.pop()) for _ in range(2)]
    gc.collect()

    assert [reference() for reference in references] == [None, None]


def test_threads_that_share_a_conversation_each_get_a_true_window(db):
    chat, windows = db.conversation("c"), []
    chat.append(user())

    def work(name):
        for step in range(15):
            chat.append([calls(f"{name}{step}"), answer(f"{name}{step}")])
            windows.append(chat.window(None, format="openai-chat"))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, "abcd"))

    messages = chat.messages()
    for window in windows:
        assert window.request == formats.write("openai-chat", messages[: 2 * window.version - 1])


@pytest.mark.filterwarnings("ignore:This process.*multi-threaded")
def test_a_forked_child_makes_windows_though_the_cache_was_in_use(db):
    chat = db.conversation("c")
    chat.append([user(), says(), user()])
    chat.window(None)
    with db._shared.database.cache._lock:
        if not (child := os.fork()):
            signal.alarm(20)
            os._exit(len(chat.window(None).messages))

    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3


CONTENTS = {
    "screenshots": lambda step: [Text("Here."), InlineData("image/png", png().data + os.urandom(100_000))],
    "text": lambda step: prose(300, step),
    "short text": lambda step: "ok",
    "numbers": lambda step: [[n * 1_000 + step, 2**70] for n in range(100)],
    "emoji": lambda step: prose(300, step) + "\N{LUGGAGE}",
    "records": lambda step: [{"id": f"{step}-{n}", "amount": n * 1.5, "tags": ["new", "paid"]} for n in range(30)],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CONTENTS)
@pytest.mark.parametrize("format", ["anthropic", "gemini"])
def test_the_cache_takes_no_more_memory_than_its_bound(monkeypatch, format, name):
    policy, steps = Policy(None, format), 4 if name == "screenshots" else 20
    with Store(":memory:") as db:
        chats = [db.conversation(str(number)) for number in range(6)]
        for chat in chats:
            outputs = [ToolOutput("find", CONTENTS[name](step), None, f"c{step}") for step in range(steps)]
            chat.append([user(), *(m for o in outputs for m in (calls(o.call_id), Message("tool", [o])))])
        chats[0].window(policy)
        bound = 3.5 * db._shared.database.cache.size
        monkeypatch.setattr(cache, "MOST_BYTES", bound)
        tracemalloc.start()
        for chat in chats:
            chat.window(policy)
            chat.window(policy)
        gc.collect()
        full = tracemalloc.get_traced_memory()[0]
        db._shared.database.cache.clear()
        gc.collect()
        taken = full - tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()

    assert 0.2 * bound < taken <= bound
