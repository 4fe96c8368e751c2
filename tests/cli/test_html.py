"""The exported page, in a real browser."""

import pytest

from store import Citation, Data, FileData, InlineData, Message, Reasoning, Resource, Store, Text
from tests.samples import answer, calls, every_kind_of_part, png, says, system, task

ATTACK = "'\"></title></pre></style><script>document.title='ran'</script><img src=x onerror=\"document.title='ran'\">"


@pytest.fixture
def shown(browser, on_sqlite, tmp_path):
    """Opens the export of some messages. The page has ``asked``, the addresses that it tried to load."""

    def show(messages, *arguments, title=None, **display):
        with Store(on_sqlite.target) as db:
            db.conversation("c").append(messages, at=0)
            db.conversation("c").update(title=title)
        file = tmp_path / "page.html"
        file.write_text(on_sqlite("export", "c", "--format", "html", *arguments), encoding="utf-8")
        page = browser.new_page(offline=True, **display)
        page.asked = []
        page.on("request", lambda request: request.url == file.as_uri() or page.asked.append(request.url))
        page.goto(file.as_uri())
        return page

    return show


def test_it_shows_markdown_images_citations_data_and_calls_folded_with_their_outputs(shown):
    page = shown([*every_kind_of_part(), Message("assistant", [Text("It is **late**."), png(40, 20)])])
    call = page.locator(".call").first

    assert page.locator("strong").inner_text() == "late"
    assert page.locator("#m6 img").evaluate("image => image.naturalWidth") == 40
    assert page.locator("cite a").get_attribute("href") == "https://example.org/log"
    assert "38.77" in page.locator("[data-slot=map]").inner_text()
    assert page.locator(".call > h3 .badge").all_inner_texts() == ["answered", "error", "pending"]
    assert "Lisbon" in call.inner_text()


@pytest.mark.parametrize("without_its_policy", [False, True])
def test_stored_text_never_runs_and_nothing_is_loaded(shown, without_its_policy):
    address = "http://127.0.0.1:9/pixel.png"
    parts = [
        Text(f"{ATTACK} ![x]({address}) [y](javascript:alert(1))"),
        Reasoning(ATTACK),
        FileData(address, "image/png"),
        FileData("javascript:alert(1)", ATTACK),
        InlineData("image/svg+xml", b"<svg onload='alert(1)'/>"),
        InlineData(ATTACK, b"x"),
        Resource(ATTACK, ATTACK),
        Data(ATTACK, ATTACK),
        Citation(ATTACK, ATTACK, "javascript:alert(1)", ATTACK),
    ]
    messages = [Message(ATTACK, parts, name=ATTACK), calls(ATTACK, name=ATTACK, args=ATTACK), answer(ATTACK, ATTACK)]
    page = shown(messages, "--budget", 9000, title=ATTACK, bypass_csp=without_its_policy)

    assert page.title() == ATTACK
    assert page.locator("script, img, [onerror], a[href^=javascript]").count() == 0
    assert page.asked == []


def test_with_a_budget_it_shows_what_the_model_sees_and_what_was_cut(shown):
    page = shown([system(), *task(20), calls("open")], "--budget", 400, "--for", "anthropic")
    page.locator(".window > p > .more").click()

    assert "outcome is unknown" in page.locator("#window").inner_text()
    assert page.locator("#m2.cut").count() == 1 and page.locator("#m1.cut, #m40.cut").count() == 0


def test_two_thousand_messages_on_a_phone_with_a_map_that_leads_to_each(shown):
    page = shown(
        [*task(1000), says("x" * 900), says("| a | b |\n|-|-|\n| " + "wide" * 90 + " | c |")],
        viewport={"width": 360, "height": 700},
    )
    dead_links = "[...document.querySelectorAll('.map a')].filter(a => !document.querySelector(a.hash)).length"

    assert (page.locator(".map a").count(), page.evaluate(dead_links)) == (2003, 0)
    page.locator(".map a[href='#m2002']").click()
    assert page.locator("#m2002").bounding_box()["y"] < 700
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_it_follows_light_and_dark(shown):
    brightness = "+getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]"
    light, dark = (shown(task(1), color_scheme=scheme).evaluate(brightness) for scheme in ("light", "dark"))

    assert dark < 60 < 200 < light
