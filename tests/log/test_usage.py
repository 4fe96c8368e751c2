import random
import socket
import sys
import threading
import time
from datetime import UTC, datetime, timedelta

import genai_prices
import pytest

from store import Conflict, InvalidArgument, Message, NotOwner, Policy, Reasoning, Spend, StoreError, Usage, render_html
from tests.cli.conftest import Command
from tests.samples import answer, calls, says, task, user

MARCH = datetime(2026, 3, 1, tzinfo=UTC)


def paid(model="gpt-4o", *counts):
    return says(model=model, usage=Usage(*counts or (1000, 100)))


@pytest.fixture
def set_clock(monkeypatch):
    return lambda moment: monkeypatch.setattr(time, "time_ns", lambda: int(moment.timestamp()) * 10**9)


def test_what_was_spent_is_counted_once_and_outlasts_its_conversation(db):
    chat = db.conversation("c", owner="ann")
    chat.append([user(), paid()], key="k")
    chat.append([user(), paid()], key="k")
    chat.append(paid(), at=1)
    chat.append([user(), paid(), user()])
    with pytest.raises(Conflict):
        chat.append(paid(), expect=1)
    chat.fork("copy")
    assert chat.prune(12) and chat.truncate(0)

    assert db.usage() == [Spend(None, 3, 0, 3000, 300, 0, 0, 0.0105)]
    assert db.check() == []
    chat.delete()
    assert db.usage(owner="ann") == [Spend(None, 3, 0, 3000, 300, 0, 0, 0.0105)]


def test_a_reply_of_several_messages_is_one_request(db):
    chat, thought = db.conversation("c"), Message("assistant", [Reasoning("Hm.")])
    chat.append([user(), thought, paid()])
    chat.append([user(), thought, calls("a"), answer("a"), says(stop_reason="stop"), says()])

    assert db.usage() == [Spend(None, 4, 3, 1000, 100, 0, 0, 0.0035)]


def test_a_large_append_is_counted_like_small_ones(db):
    db.conversation("c").append([user(), paid()] * 100)

    assert db.usage()[0].requests == 100


def test_it_groups_and_filters(db, set_clock):
    set_clock(MARCH - timedelta(seconds=1))
    db.conversation("a", owner="ann").append(paid())
    set_clock(MARCH)
    db.conversation("a").append(paid('"odd\0'))
    db.conversation("b", owner="bob").append(paid())
    db.conversation("c").append(says())

    def requests(**wanted):
        return [(one.key, one.requests) for one in db.usage(**wanted)]

    assert requests(by="owner") == [("ann", 2), ("bob", 1), (None, 1)]
    assert requests(by="model") == [('"odd\0', 1), ("gpt-4o", 2), (None, 1)]
    assert requests(by="day") == [("2026-02-28", 1), ("2026-03-01", 3)]
    assert requests(by="conversation", owner="ann") == [("a", 2)]
    assert requests(conversation="a", since=MARCH) == requests(until=MARCH) == [(None, 1)]
    assert [one.cost for one in db.usage(by="owner")] == [None, 0.0035, None]
    with pytest.raises(NotOwner):
        db.usage(owner="bob", conversation="a")


def test_spend_enters_a_request_that_left_no_message(db):
    chat = db.conversation("c", owner="ann")
    chat.spend("gpt-4o", Usage(1000, 100))
    chat.spend("gpt-4o", None)

    assert db.usage(owner="ann") == [Spend(None, 2, 1, 1000, 100, 0, 0, 0.0035)]
    assert (chat.info().version, chat.messages()) == (0, [])


@pytest.mark.parametrize(("model", "usage"), [("", Usage()), (None, Usage()), ("m", {"a": 1}), ("m", Usage(-1))])
def test_a_bad_spend_writes_nothing(chat, model, usage):
    with pytest.raises(StoreError, match=r"model|usage"):
        chat.spend(model, usage)
    assert chat.info().created_at is None


@pytest.mark.parametrize("wanted", [{"by": "week"}, {"since": "March"}, {"until": 3}, {"conversation": 1}])
def test_a_bad_filter_is_named(common_db, wanted):
    with pytest.raises(InvalidArgument, match=next(iter(wanted))):
        common_db.usage(**wanted)


def test_a_sum_costs_what_the_price_library_asks_for_each_request(db, set_clock):
    """These models have prices by the size of the input, by the date and by the time of day."""
    chance, moment = random.Random(1), datetime(2025, 5, 1, tzinfo=UTC)
    expected = dict.fromkeys(["claude-sonnet-4-5", "deepseek-chat", "gemini-2.5-pro", "o3"], 0)
    for _ in range(80):
        set_clock(moment := moment + timedelta(minutes=chance.randrange(3000)))
        model, size = chance.choice(list(expected)), chance.choice([900, 150_000, 200_000, 200_001, 300_000])
        counts = {"input_tokens": size, "output_tokens": 70, "cache_read_tokens": 500, "cache_write_tokens": 200}
        db.conversation("c").spend(model, Usage(**counts))
        price = genai_prices.calc_price(genai_prices.Usage(**counts), model, genai_request_timestamp=moment)
        expected[model] += float(price.total_price)

    assert {one.key: one.cost for one in db.usage(by="model")} == pytest.approx(expected)


@pytest.mark.parametrize(
    "model", ["openai/gpt-4o", "openai:gpt-4o", "models/gemini-2.5-pro", "us.anthropic.claude-sonnet-4-5-20250929-v1:0"]
)
def test_a_model_is_priced_under_the_name_that_a_gateway_gives_it(common_db, chat, model):
    chat.append(paid(model))

    assert common_db.usage(conversation=chat.id)[0].cost > 0


def test_without_the_extra_there_is_no_cost(common_db, chat, monkeypatch):
    monkeypatch.setitem(sys.modules, "genai_prices.data_snapshot", None)
    chat.append(paid())

    assert common_db.usage(conversation=chat.id) == [Spend(None, 1, 0, 1000, 100, 0, 0, None)]


def test_pricing_opens_no_socket_and_starts_no_updater(common_db, chat, monkeypatch):
    chat.append(paid())
    monkeypatch.setattr(socket, "socket", lambda *given: pytest.fail("A socket was opened."))
    monkeypatch.setattr(threading.Thread, "start", lambda self: pytest.fail("A thread was started."))

    assert common_db.usage(conversation=chat.id)[0].cost == 0.0035


def test_tool_stats_keep_to_the_owner_and_the_period(db, set_clock):
    set_clock(MARCH - timedelta(days=1))
    db.conversation("a", owner="ann").append(task(3))
    set_clock(MARCH)
    db.conversation("b", owner="bob").append([calls("x", "y"), answer("x", error=True)])

    def counts(**wanted):
        return [(one.calls, one.errors, one.pending, one.failure_rate) for one in db.tool_stats(**wanted)]

    assert counts() == [(5, 1, 1, 0.25)]
    assert counts(owner="bob") == counts(since=MARCH) == counts(conversation="b") == [(2, 1, 1, 1.0)]
    assert counts(until=MARCH) == [(3, 0, 0, 0.0)]


def test_render_html_gives_the_commands_page_and_with_a_policy_its_window(db, target):
    chat = db.conversation("c")
    chat.append(task(20))

    assert render_html(chat) + "\n" == Command(target)("export", "c", "--format", "html")
    assert "of 400 tokens, for anthropic" in render_html(chat, Policy(400, "anthropic"))
    assert "Messages cut: 0." in render_html(chat, Policy(None, "anthropic"))
    for given, cause in (([chat, 400], "Policy"), (["c"], "Conversation")):
        with pytest.raises(InvalidArgument, match=cause):
            render_html(*given)


def test_the_command_shows_the_bill(db, target):
    cli = Command(target)
    assert cli("usage") == "Nothing was spent.\n"
    db.conversation("a", owner="[red]ann\x1b").append(paid())
    db.conversation("b", owner="bob").append(paid("home-made"))

    shown = cli("usage", "--by", "owner", "--since", "2020-01-01")
    assert "[red]ann\\x1b" in shown and "$0.0035" in shown and "no known price" in shown
    assert [one["cost"] for one in cli.json("usage", "--conversation", "a")] == [0.0035]
    assert "total" in cli("usage")
    assert "give a date" in cli.error("usage", "--until", "March")
