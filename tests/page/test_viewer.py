"""The viewer, started by its command and used through Chromium."""

import re
from urllib.parse import urlsplit

import httpx
import pytest

from harness.viewer import MODEL, record_tickets, served
from store import EVERYONE, Attempt, Message, Policy, Store, ToolCall, ToolOutput, Usage
from tests.cli.conftest import Command
from tests.samples import answer, calls, prose, says, task, user
from tests.streams.drafting import delta, ending, opening

pytestmark = pytest.mark.slow
MARKUP = "<img src=x onerror=\"document.title='ran'\"></script>'\"&"


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    with Store(path := tmp_path_factory.mktemp("viewer") / "store.db") as db:
        record_tickets(db)
        db.conversation("ticket-4713", owner=EVERYONE).update(metadata={"tier": "gold"})
    return path


@pytest.fixture(scope="module")
def address(database):
    with served(database) as address:
        yield address


@pytest.fixture
def db(database):
    """What a test adds is the owner "new"'s, and goes when it ends."""
    with Store(database) as db:
        yield db.for_owner("new")
        db.erase(owner="new")


@pytest.fixture
def page(browser, address):
    """No test may have it load anything from elsewhere, or raise an error in its script."""
    page, problems = browser.new_page(), []
    page.on("request", lambda request: request.url.startswith(address) or problems.append(request.url))
    page.on("pageerror", problems.append)
    yield page
    page.close()
    assert problems == []


@pytest.fixture(scope="module")
def expect():
    from playwright.sync_api import expect

    expect.set_options(timeout=30_000)
    return expect


def get(address, **options):
    return httpx.get(address, trust_env=False, timeout=60, **options)


def names(page):
    return [name.split()[0] for name in page.locator(".name").all_inner_texts()]


def test_it_answers_only_with_its_token_under_its_own_host_and_only_reads(address):
    site = f"http://{urlsplit(address).netloc}"

    assert re.fullmatch(r"http://127\.0\.0\.1:\d+/[\w-]{32}/", address) and get(address).status_code == 200
    for wrong in ("/", "/run?id=ticket-4711", "/viewer.js", "/é/", urlsplit(address).path[:-2] + "/"):
        assert get(site + wrong).status_code == 403
    assert get(address, headers={"Host": "example.invalid"}).status_code == 400
    assert httpx.post(address + "run?id=ticket-4711", trust_env=False).status_code == 405


def test_bad_addresses_get_a_page_that_says_why(address):
    for query, status, words in [
        ("?since=soon", 400, "give a date"),
        ("?cost=much", 400, "number of dollars"),
        ("?metadata=tier", 400, "a key and its value"),
        ("?order=best", 400, "order must be"),
        ("?after=x", 400, "not a cursor"),
        ("run", 400, "must not be empty"),
        ("run?id=ticket-4711&at=-1", 400, "position"),
        ("run?id=none", 404, "no such conversation"),
        ("sent?id=ticket-4711&at=0", 404, "no record"),
    ]:
        response = get(address + query)

        assert (response.status_code, words in response.text) == (status, True), query


def test_a_viewer_for_one_owner_shows_no_other(tmp_path, backend, ready_database):
    with ready_database(backend, tmp_path) as target:
        with Store(target) as db:
            for owner in ("ann", "bob"):
                chat = db.conversation(f"{owner}-chat", owner=owner)
                chat.append(user(f"The bag of {owner}"))
                chat.append(says(), window=chat.window(100))
        with served(target, "--owner", "ann") as address:
            for query in ("", "?q=bag", "?order=cost", "run?id=ann-chat", "sent?id=ann-chat&at=1"):
                assert "ann-chat" in (text := get(address + query).text) and "bob" not in text
            assert "bob-chat" not in get(address + "?owner=bob").text
            assert {get(f"{address}{path}?id=bob-chat&at=1").status_code for path in ("run", "sent")} == {404}


def test_the_list_sorts_and_filters_by_its_address(page, address, expect):
    page.goto(address)
    assert names(page) == ["Seat", "Damaged", "Invoice", "Courier", "Refund", "Bag"]
    page.get_by_role("link", name="Cost").click()
    page.get_by_label("Only with failures").check()
    expect(page).to_have_url(address + "?failed=1&order=cost")
    assert names(page) == ["Refund", "Damaged", "Courier"]
    page.get_by_role("link", name="book_courier").click()
    expect(page.locator(".name")).to_have_count(1)
    page.reload()
    assert names(page) == ["Courier"] and page.get_by_label("Failed tool").input_value() == "book_courier"
    page.go_back()
    assert names(page) == ["Refund", "Damaged", "Courier"]

    for label, value, listed in [
        ("Owner", "bob", ["Seat", "Courier"]),
        ("Metadata", "tier=gold", ["Seat"]),
        ("Before", "2020-01-01", []),
        ("Cost at least", "0.07", ["Invoice", "Refund"]),
    ]:
        page.goto(address)
        page.get_by_label(label).fill(value)
        with page.expect_navigation():
            page.keyboard.press("Enter")
        assert names(page) == listed, label


def test_the_list_and_a_search_go_on_in_pages(page, address, db):
    for number in range(60):
        db.conversation(f"n{number}").append(user("A zebra."))
    for query in ("?owner=new", "?q=zebra", "?q=zebra&since=2020-01-01"):
        page.goto(address + query)
        first = names(page)
        page.get_by_role("link", name="More").click()
        page.wait_for_url("**after=*")

        assert len(first) == 50 and sorted(first + names(page)) == sorted(f"n{number}" for number in range(60))


def test_a_search_ranks_heeds_the_filters_and_leads_to_the_message(page, address, db, expect):
    db.conversation("best").child("scout").append([*task(60, words=2), says("The striped zebra got loose.")])
    db.conversation("best").update(metadata={"zoo": 1})
    db.conversation("other").append(user("A zebra."))
    page.goto(address + "?q=where+is+the+striped+zebra")
    assert names(page)[:2] == ["scout", "other"]
    page.goto(address + "?q=zebra&metadata=zoo=1")
    assert names(page) == ["scout"] and page.locator("mark").all_inner_texts() == ["zebra"]
    page.locator(".name").click()

    expect(page.locator(":target")).to_contain_text("got loose")
    expect(page.locator(":target")).to_be_in_viewport()


def test_a_long_run_opens_in_pages_and_any_message_has_a_link(page, address, db, expect):
    chat = db.conversation("a/long run?")
    chat.append(task(200, words=2))
    chat.bill(Attempt(model=MODEL).end(error=TimeoutError()))
    chat.append([calls("late"), answer("late", "Error: no", error=True), *task(100, words=2, prefix="d")])
    run = address + "run?id=a%2Flong+run%3F"
    page.goto(run)
    assert page.locator("article").count() == 51 and page.locator("#unanswered").count() == 0

    for link, target in [("Its output", "#m100p0"), ("#402 find", "#m401p0"), ("TimeoutError", ".request")]:
        page.goto(run)
        page.get_by_role("link", name=link).click()
        expect(page.locator(target + ":target")).to_be_in_viewport()
    page.goto(run + "#m333")
    expect(page.locator("#m333:target")).to_be_in_viewport()
    page.get_by_role("link", name="Latest").first.click()
    expect(page.locator("#m603")).to_be_in_viewport()

    chat.prune(300)
    page.goto(run + "&at=250")
    assert page.locator("article").count() > 0


def test_a_run_under_way_is_followed(page, address, db, expect):
    chat = db.conversation("live")
    chat.append([user(f"Message {number}") for number in range(96)])
    page.goto(address + "run?id=live#end")
    with chat.replying("anthropic") as reply:
        for event in opening("It is in "):
            reply.add(event)
        expect(page.locator("#draft")).to_contain_text("It is in")
        for event in [delta("Lisbon."), *ending()]:
            reply.add(event)
    expect(page.locator("#m96")).to_contain_text("It is in Lisbon.")
    expect(page.locator("#draft")).to_have_count(0)

    chat.append(calls("r", name="refund"))
    chat.mark("m97p0", "waiting")
    expect(page.locator("#m97p0 .badge")).to_have_text("waiting")
    chat.decide(call := chat.tool_call("r"), True, by="Ann")
    chat.claim(call)
    expect(page.locator("#m97p0 .badge")).to_have_text("running")
    chat.append(answer("r", "Paid.", name="refund"))
    expect(page.locator("#m97p0")).to_contain_text(re.compile(r"\d m?s.*Approved by Ann.*Paid", re.DOTALL))
    chat.bill(Attempt().end(error=TimeoutError()))
    expect(page.locator(".request")).to_be_in_viewport()

    chat.append([says("One."), says("Over the page.")])
    expect(page.locator("#m100")).to_be_in_viewport()
    chat.redact("Over")
    expect(page.locator("#m100")).not_to_contain_text("Over")
    chat.delete()
    expect(page.locator("header")).to_have_text("This conversation has been deleted.")


def test_a_reader_who_has_scrolled_back_is_left_in_place(page, address, db, expect):
    (chat := db.conversation("live")).append([user(f"Message {number}") for number in range(60)])
    page.goto(address + "run?id=live#m20")
    chat.append(says("News."))

    expect(page.locator("#m60")).to_be_attached()
    expect(page.locator("#m20:target")).to_be_in_viewport()


def test_a_reply_shows_what_was_sent_and_why_the_cache_missed(page, address, db, expect):
    chat = db.conversation("sent")
    chat.append([user("Hello."), says("The locker code is 7731."), *(says(prose(150, seed)) for seed in range(12))])
    tools = [{"name": "open_locker", "input_schema": {"type": "object"}}]
    for system in ("Be brief.", "Be kind."):
        chat.append(user("What is the locker code?"))
        window = chat.window(Policy(1500, "anthropic", system=system, tools=tools, bring_back=0.15))
        chat.append(says(model=MODEL, usage=Usage(window.tokens, 5), stop_reason="max_tokens"), window=window)
    page.goto(address + "run?id=sent")
    expect(page.locator("#m17 .miss")).to_have_text("Cache miss: system")
    expect(page.locator("#m17 .badge")).to_have_text("cut off (max_tokens)")
    page.locator("#m17 .sent").click()

    expect(page.locator("#cache")).to_contain_text("The system prompt changed.")
    expect(page.locator("#cut")).to_contain_text(f"before #{window.cut}")
    expect(page.locator(".system")).to_contain_text("Be kind.")
    expect(page.locator("#tools")).to_contain_text("open_locker")
    expect(page.locator(".edits")).to_contain_text("#1 brought-back")
    expect(page.locator(".user").last).to_contain_text("7731")
    assert get(page.url + "&json=1").json() == window.request


def test_stored_text_stays_text(page, address, db):
    chat = db.conversation(MARKUP)
    chat.update(title=MARKUP + "\ud83d\0", metadata={MARKUP: MARKUP})
    chat.append([user(MARKUP), Message("assistant", [ToolCall(MARKUP, {MARKUP: MARKUP}, "c")])])
    chat.append(Message("tool", [ToolOutput(MARKUP, MARKUP, is_error=True, call_id="c")]))
    chat.append(says(MARKUP + " ![a](http://127.0.0.1:9/a.png)", model=MARKUP), window=chat.window(500))
    page.goto(address + "?owner=new")
    for link in (".tool-name", ".name", ".sent", ".brand"):
        assert MARKUP in page.inner_text("body") and page.locator("img").count() == 0
        with page.expect_navigation():
            page.locator(link).click()
    page.get_by_label("Search").fill(MARKUP)
    with page.expect_navigation():
        page.keyboard.press("Enter")

    assert page.get_by_label("Search").input_value() == MARKUP and page.locator(".hit mark").count() > 0
    assert page.locator("img").count() == 0


@pytest.mark.parametrize("query", ["?failed=1", "?q=suitcase", "run?id=ticket-4712", "sent?id=ticket-4712&at=17"])
def test_it_fits_a_phone_and_is_dark_when_asked(page, address, query):
    page.set_viewport_size({"width": 340, "height": 700})
    page.emulate_media(color_scheme="dark")

    assert page.goto(address + query).ok and page.evaluate("document.documentElement.scrollWidth") <= 340
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(21, 23, 27)"


def test_a_port_that_is_taken_is_a_plain_error(database, address):
    assert "in use" in Command(str(database)).error("serve", "--port", urlsplit(address).port)
