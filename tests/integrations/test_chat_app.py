"""The web chat in examples/, started by its own command and used in a real browser."""

import re
import runpy
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import pytest
from fastapi.testclient import TestClient

from harness.servers import free_port
from harness.shared import ROOT
from store import Conversation, Store
from tests.mock_provider import mock_provider
from tests.rules import violations
from tests.samples import says, user

APP = ROOT / "examples/chat_app"


@contextmanager
def running(target, *arguments):
    port = free_port()
    server = subprocess.Popen([sys.executable, APP, "--db", target, "--port", str(port), *arguments])
    try:
        while server.poll() is None:
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.05)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.kill()
        server.wait()


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    target = str(tmp_path_factory.mktemp("chat") / "chat.db")
    with running(target) as url:
        yield url, target


@pytest.fixture(autouse=True)
def closing_pages(browser):
    yield
    for context in browser.contexts:
        context.close()


def signed_in(browser, url, name):
    page = browser.new_context().new_page()
    page.goto(url)
    page.get_by_label("Name").fill(name)
    press(page, "Sign in")
    return page


def press(page, name, then_wait=True):
    with page.expect_navigation():
        page.get_by_role("button", name=name, exact=True).last.click()
    if then_wait:  # The page loads again when the reply is whole.
        page.wait_for_function("document.readyState == 'complete' && !document.getElementById('writing')")


def say(page, text, then_wait=True):
    page.get_by_label("Message").fill(text)
    press(page, "Send", then_wait)


def texts(page, selector):
    return page.locator(selector).all_inner_texts()


def test_regenerating_and_editing_keep_each_version_with_its_rating_and_its_cost(browser, app):
    page = signed_in(browser, app[0], "ann")
    say(page, "Where is my bag?")
    press(page, "Regenerate")
    second = texts(page, ".assistant strong")
    press(page, "Good")
    press(page, "Regenerate")
    assert texts(page, ".count") == ["3 of 3"] and texts(page, ".assistant strong") != second

    press(page, "Previous")
    assert texts(page, ".count, .assistant strong, [aria-pressed=true]") == [*second, "2 of 3", "Good"]
    page.get_by_text("Edit").click()
    page.get_by_label("New text").fill("Where is my hat?")
    press(page, "Save")
    assert texts(page, ".user > p, .count") == ["Where is my hat?", "2 of 2"]

    press(page, "Previous")
    assert texts(page, ".count") == ["1 of 2", "2 of 3"]
    assert "4 requests" in texts(page, "#bill")[0] and "$0.00" in texts(page, "#bill")[0]


def test_a_tool_waits_for_approval_and_runs_once(browser, app):
    page = signed_in(browser, app[0], "bea")
    say(page, "I want a refund.")
    assert texts(page, ".call b") == ["waiting"]
    stale = page.context.new_page()
    stale.goto(page.url)

    press(page, "Approve")
    press(stale, "Approve")
    assert "Refunded 40.00 euros" in texts(page, ".assistant")[-1] and "has changed" in texts(stale, "main")[0]
    say(page, "Another refund.")
    press(page, "Decline")
    assert texts(page, ".call b") == ["ok", "void"] and "not run" in texts(page, ".assistant")[-1]


def test_users_see_only_their_own_and_their_text_stays_text(browser, app):
    markup = "<img src=x onerror=\"document.title='ran'\"> José"
    mine, theirs = signed_in(browser, app[0], markup), signed_in(browser, app[0], "dan")
    say(mine, markup)

    assert mine.title() == markup and mine.locator("img").count() == 0
    assert texts(theirs, "#bill") == ["Nothing yet."] and theirs.locator("nav a[href^='/chats']").count() == 0
    assert theirs.goto(mine.url).status == 404
    assert theirs.request.post(mine.url.partition("#")[0] + "/delete").status == 404
    press(mine, "Delete this conversation")
    assert mine.locator("nav a[href^='/chats']").count() == 0


def test_the_list_of_conversations_has_pages(browser, app):
    with Store(app[1]) as db:
        for number in range(22):
            db.conversation(f"old-{number}", owner="eve").update(title=f"Bag {number}")
    page = signed_in(browser, app[0], "eve")
    with page.expect_navigation():
        page.get_by_text("Older").click()

    assert texts(page, "nav a[href^='/chats']") == ["Bag 1", "Bag 0"]
    assert page.goto(page.url + "x").status == 400


def test_it_talks_to_a_server_at_a_url_and_asks_again_after_a_failure(browser, tmp_path):
    script = runpy.run_path(str(APP / "scripted.py"))["scripted_model"]

    def reply(body):
        return script(**body) if len(server.bodies) > 1 else (400, {"error": {"message": "No such model."}})

    with mock_provider(reply) as server, running(tmp_path / "db", "--url", server.url) as url:
        page = signed_in(browser, url, "ann")
        say(page, "A refund, please.")
        page.get_by_text("Back to your conversations").click()
        page.get_by_text("A refund, please.").click()
        press(page, "Ask again")
        say(page, "No, where is it?")

        assert texts(page, ".call b, .assistant strong") == ["void", "Lisbon"]
        assert [violations("openai-chat", body) for body in server.bodies] == [[], [], []]


def test_a_page_carries_the_version_of_a_reply_that_was_stored_while_it_was_read(tmp_path, monkeypatch):
    entries, replies = Conversation.entries, [says("In Lisbon.")]

    def entries_after_the_reply(chat, **options):
        if replies:
            chat.append(replies.pop())
        return entries(chat, **options)

    with Store(tmp_path / "chat.db") as db:
        (chat := db.conversation("c", owner="ann")).append(user())
        app = runpy.run_path(str(APP / "app.py"))["make_app"](db, None, "model")
        monkeypatch.setattr(Conversation, "entries", entries_after_the_reply)
        page = TestClient(app, cookies={"name": "ann"}).get("/chats/c").text

        assert "In Lisbon." in page
        assert set(re.findall(r'name="version" value="(\d+)"', page)) == {str(chat.info().version)}


def test_another_worker_picks_up_a_reply_after_a_reload_and_stops_it(browser, app):
    with running(app[1]) as other_url:
        page = signed_in(browser, app[0], "fay")
        say(page, "Tell me its story.", then_wait=False)
        page.locator("#draft", has_text="On day 2").wait_for()
        page.goto(page.url.replace(app[0], other_url))
        page.locator("#draft", has_text="On day 1").wait_for()
        shown = texts(page, "#draft")[0]
        page.wait_for_function("shown => document.getElementById('draft').innerText.length > shown", arg=len(shown))
        press(page, "Stop")
        [stopped] = texts(page, ".assistant > p")

        assert (
            stopped.startswith(shown.strip()) and "day 59" not in stopped and texts(page, ".assistant i") == ["Stopped"]
        )
        say(page, "Just say where it is.")
        assert texts(page, ".assistant > p")[0] == stopped and len(texts(page, ".assistant strong")) == 1
