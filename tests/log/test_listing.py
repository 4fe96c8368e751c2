import asyncio
import random
from datetime import UTC, datetime, timedelta

import pytest
from genai_prices.data_snapshot import get_snapshot

from store import AsyncStore, Attempt, InvalidArgument, Usage
from store.model.results import as_microseconds, make_cursor
from tests.samples import answer, calls, says, user

MODEL = "claude-sonnet-4-5"


def ids(infos):
    return [info.id for info in infos]


def paid(dollars):
    return says(model=MODEL, usage=Usage(output_tokens=dollars * 200_000 // 3))


def failure(tool):
    return [calls("c", name=tool), answer("c", "no", name=tool, error=True)]


@pytest.fixture
def runs(db):
    db.conversation("dear", owner="ann").append([user(), paid(9)])
    db.conversation("long", owner="bob").append([user("word " * 500), *failure("find"), paid(3)])
    (parent := db.conversation("parent", owner="ann")).append([user(), paid(3)])
    parent.child("scout").append(paid(3))
    parent.child("scout").child("deeper").append([*failure("refund"), paid(6)])
    (limited := db.conversation("limited", owner="bob")).append(user("Hi"))
    limited.bill(Attempt(model=MODEL).end(error=TimeoutError()))
    db.conversation("free", owner="ann").append([user("Hi"), calls("c", name="refund"), answer("c", name="refund")])
    return db


def test_a_family_adds_up_its_failures_and_its_cost(runs):
    listed = {info.id: (info.failures, info.failed_tools, info.cost) for info in runs.conversations()}
    parent = runs.conversation("parent")

    assert listed == {
        "dear": (0, (), 9),
        "long": (1, ("find",), 3),
        "parent": (1, ("refund",), 12),
        "limited": (1, (), None),
        "free": (0, (), None),
    }
    assert parent.info() == parent.overview().info == runs.conversations(order="cost")[0]
    assert [(child.failures, child.cost) for child in parent.children()] == [(1, 9)]
    assert [(child.failures, child.cost) for child in parent.children(deep=True)] == [(1, 9), (1, 6)]
    assert parent.overview().children == parent.children()
    assert (parent.info(totals=False).failures, parent.info(totals=False).cost) == (0, None)


def test_a_deep_family_adds_up_at_every_level(db):
    chat = db.conversation("top")
    for _ in range(12):
        (chat := chat.child("next")).append(failure("find"))

    assert [info.failures for info in db.conversations(failed="find")] == [12]
    assert [info.failures for info in db.conversation("top").children(deep=True)] == list(range(12, 0, -1))


def test_filters_combine(runs):
    assert ids(runs.conversations(failed=True)) == ["limited", "parent", "long"]
    assert ids(runs.conversations(failed=False)) == ["free", "dear"]
    assert ids(runs.conversations(failed="refund")) == ["parent"]
    assert ids(runs.conversations(failed=True, owner="bob", order="cost")) == ["long", "limited"]
    assert ids(runs.for_owner("ann").conversations(order="cost")) == ["parent", "dear", "free"]
    assert runs.conversations(failed="refund", owner="bob") == runs.conversations(failed="' OR 1 --\0") == []
    since, until = (runs.conversation(id).info().updated_at for id in ("long", "free"))
    assert ids(runs.conversations(since=since, until=until)) == ["limited", "parent", "long"]


@pytest.mark.parametrize(
    ("order", "first"), [("newest", ["free", "limited"]), ("cost", ["parent", "dear", "long"]), ("tokens", ["long"])]
)
def test_each_order_pages_through_ties(runs, order, first):
    runs.conversation("dear").fork("copy").append(paid(3), at=0)
    runs.conversation("limited").update(title="Late")
    runs.conversation("free").update(title="Last")
    whole, paged = runs.conversations(order=order), runs.conversations(order=order, limit=1)
    while page := runs.conversations(order=order, limit=2, after=paged[-1].cursor):
        paged += page

    assert paged == whole and ids(whole)[: len(first)] == first and len(whole) == 6


def test_what_was_set_aside_or_deleted_does_not_count(runs):
    runs.conversation("long").truncate(1, keep=True)
    for id in ("dear", "limited"):
        runs.conversation(id).delete()
        runs.conversation(id).append(user())

    assert ids(runs.conversations(failed=True)) == ["parent"]
    assert [(info.id, info.cost) for info in runs.conversations(order="cost")][:3] == [
        ("parent", 12),
        ("long", 3),
        ("limited", None),
    ]


def test_metadata_matches_whole_values_at_the_top(db):
    values = [1, 10, 1.5, True, "1", None, "é\0\ud83d%", [1], {"n": 1}, -0.0, 1e20, float("inf")]
    for number, value in enumerate(values):
        db.conversation(str(number)).update(metadata={"n": value, "all": "x"})

    for number, value in enumerate(values):
        for order in ("newest", "cost"):
            assert ids(db.conversations(metadata={"n": value, "all": "x"}, order=order, limit=1)) == [str(number)]
    assert ids(db.conversations(metadata={"n": 10.0})) == ["1"] and db.conversations(metadata={"m": None}) == []


def test_a_cost_says_when_it_is_partial(db):
    db.conversation("some").append([paid(3), user(), says(model="home-made", usage=Usage(5, 5))])
    db.conversation("whole").append(paid(3))
    db.conversation("whole").bill(Attempt(model=MODEL).end(error=TimeoutError()))

    assert [(info.cost, info.is_cost_partial) for info in db.conversations()] == [(3, False), (3, True)]


def test_the_list_prices_a_request_as_the_ledger_does(db):
    """The sample has prices that depend on the size, the date and the time of day."""
    models = [model for provider in get_snapshot().providers for model in provider.models]
    dated = [model.id for model in models if isinstance(model.prices, list)]
    pick = random.Random(1)
    for number, model in enumerate([MODEL, "gemini-2.5-pro", "gemini-2.5-flash", "deepseek-chat", *dated[:8]] * 4):
        usage = Usage(pick.choice([9_000, 300_000]), *(pick.randrange(2_000) for _ in Usage.__struct_fields__[1:]))
        at = datetime(2025, 1, 1, tzinfo=UTC) + timedelta(minutes=pick.randrange(10**6))
        db.conversation(str(number)).bill(Attempt(started_at=at).end(says(model=model, usage=usage)))
    billed = {spend.key: spend.cost for spend in db.usage(by="conversation")}
    listed = db.conversations(order="cost")

    assert {info.id: info.cost for info in listed} == pytest.approx(billed) and len(set(billed.values())) > 20
    assert ids(listed) == sorted(billed, key=lambda id: (billed[id] or 0, id), reverse=True)


def test_a_cursor_of_the_second_release_still_pages_by_time(runs):
    first, *rest = runs.conversations()
    cursor = make_cursor("conversations", first.owner, as_microseconds(first.updated_at), first.id)

    assert runs.conversations(after=cursor) == rest
    with pytest.raises(InvalidArgument, match="another order"):
        runs.conversations(after=cursor, order="cost")


@pytest.mark.parametrize("wrong", [{"order": "oldest"}, {"failed": 1}, {"metadata": ["a"]}, {"since": "2026"}])
def test_a_wrong_filter_is_refused_by_name(common_db, wrong):
    with pytest.raises(InvalidArgument, match=next(iter(wrong))):
        common_db.conversations(**wrong)


def test_the_awaited_store_lists_the_same(runs):
    listed = asyncio.run(AsyncStore(runs).conversations(failed=True, order="cost"))

    assert ids(listed) == ["parent", "long", "limited"]
