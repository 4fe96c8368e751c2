"""The web chat in examples/, started by its own command and used in a real browser."""

import queue
import re
import runpy
import socket
import subprocess
import sys
import time
import uuid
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
    if then_wait:  # The page is drawn again when the reply is whole.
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
    assert "Refunded 40.00 euros" in texts(page, ".assistant")[-1] and "had changed" in texts(stale, "#stale")[0]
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
    mine.once("dialog", lambda question: question.accept())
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
        assert texts(page, "[role=alert]") == ["The model failed."]
        press(page, "Regenerate")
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


def test_delete_asks_first(browser, app):
    page, asked = signed_in(browser, app[0], "gil"), []
    say(page, "Hello.")
    page.once("dialog", lambda question: (asked.append(question.message), question.dismiss()))
    page.get_by_text("Delete this conversation").click()

    assert asked == ["Delete this conversation for good?"] and page.reload().status == 200


def test_the_users_text_is_not_markdown(browser, app):
    page = signed_in(browser, app[0], "hal")
    say(page, text := "# see src/__init__.py and *this*")

    assert texts(page, ".user > p") == [text]


def test_back_does_not_show_the_previous_users_chat(browser, app):
    page = signed_in(browser, app[0], "ida")
    say(page, "My secret.")
    page.get_by_text("change", exact=True).click()
    page.get_by_label("Name").fill("jon")
    press(page, "Sign in")
    page.go_back()
    page.go_back()

    assert "/chats/" in page.url and "My secret." not in page.content()


def test_a_double_click_does_what_one_click_does(browser, app):
    page = signed_in(browser, app[0], "kim")
    page.get_by_label("Message").fill("A refund.")
    for name in ("Send", "Approve", "Regenerate"):
        with page.expect_navigation():
            button = page.get_by_role("button", name=name, exact=True).last
            button.evaluate("button => { button.click(); setTimeout(() => button.click(), 5) }")
        page.wait_for_function("document.readyState == 'complete' && !document.getElementById('writing')")

    assert texts(page, "nav a[href^='/chats'], .call b, .count, [role=alert]") == ["A refund.", "ok", "2 of 2"]


def test_a_form_that_arrives_twice_counts_once(browser, app):
    page, key = signed_in(browser, app[0], "lee"), uuid.uuid4()
    chat = f"{app[0]}/chats/{key.hex}"

    def twice(url, **form):
        assert [page.request.post(url, form=form).status for _ in range(2)] == [200, 200]
        page.goto(chat)
        page.wait_for_function("!document.getElementById('writing')")

    twice(f"{app[0]}/chats", text="One.", key=str(key))
    twice(f"{chat}/say", text="Two.", key=str(uuid.uuid4()))
    version = page.locator("[name=version]").first.input_value()
    twice(app[0] + page.locator("details form").last.get_attribute("action"), text="Three.", version=version)
    assert texts(page, "nav a[href^='/chats'], .user > p, .count") == ["One.", "One.", "Three.", "2 of 2"]
    twice(f"{chat}/delete")


@pytest.fixture(scope="module")
def held_app(tmp_path_factory):
    """Its model says each text that is put in the queue, and ends at `None`. It fails at `False`."""
    script, words = runpy.run_path(str(APP / "scripted.py"))["scripted_model"], queue.Queue()
    first, *_, last = script(model="m", messages=[{"role": "user", "content": ""}])

    def reply(body):
        while word := words.get(timeout=60):
            yield first | {"choices": [{"index": 0, "delta": {"role": "assistant", "content": word}}]}
        yield last if word is None else {"error": {"message": "Overloaded."}}

    with mock_provider(reply) as server, running(tmp_path_factory.mktemp("held") / "db", "--url", server.url) as url:
        yield url, words.put


@pytest.fixture
def held(browser, held_app):
    """A page that waits for that model, and what makes the model speak."""
    page = signed_in(browser, held_app[0], uuid.uuid4().hex)
    say(page, "Where is my bag?", then_wait=False)
    return page, held_app[1]


def test_the_end_of_a_reply_leaves_what_the_user_is_typing(held):
    page, speak = held
    page.get_by_text("Edit").click()
    page.get_by_label("New text").fill("Where is my h")
    page.get_by_label("Message").fill("And my co")
    speak("In Oslo."), speak(None)
    page.get_by_text("Regenerate").wait_for()
    page.keyboard.type("at?")

    assert [page.get_by_label(box).input_value() for box in ("New text", "Message")] == [
        "Where is my h",
        "And my coat?",
    ]


def test_the_page_follows_the_stream_until_the_reader_scrolls_away(held):
    page, speak = held
    speak("A line.\n\n" * 100 + "First.")
    page.get_by_text("First.").wait_for()
    assert 0 < page.get_by_text("First.").bounding_box()["y"] < page.viewport_size["height"]

    page.evaluate("scrollTo(0, 0)")
    speak(" Second."), speak(None)
    page.get_by_text("Regenerate").wait_for()
    assert page.evaluate("scrollY") == 0


def test_a_tab_on_a_deleted_conversation_says_so_and_stops_asking(held):
    (page, speak), requests = held, []
    speak("In")
    page.locator("#draft", has_text="In").wait_for()
    page.request.post(page.url.partition("#")[0] + "/delete")
    page.get_by_text("There is no such conversation").wait_for()
    page.on("request", lambda request: requests.append(request.url))
    page.wait_for_timeout(1000)
    speak(None)

    assert requests == []


def test_a_reply_that_breaks_off_is_shown_as_a_failure(held):
    page, speak = held
    speak("In Lis"), speak(False)
    page.get_by_role("alert").wait_for()

    assert texts(page, ".assistant > p, .assistant i") == ["In Lis", "The model failed."]


def test_a_slow_model_is_shown_as_such_and_can_be_stopped(held):
    page, speak = held
    page.get_by_text("The model is slow").wait_for()
    press(page, "Stop")
    speak(None)

    assert texts(page, ".assistant i") == ["Stopped"]
