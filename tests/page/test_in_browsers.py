"""What a reader does with the page, in Chromium and in Firefox."""

import pytest

from store import Message, Policy, Text, ToolCall, ToolOutput, Usage
from store.render.page import file_name, write_site
from tests.page.runs import TRACEBACK, long_steps, numbered, with_everything
from tests.samples import answer, calls, says, system, task, user

LEAST_CONTRAST = """(() => {
  const rgb = text => text.match(/[\\d.]+/g).map(Number);
  const behind = e => {
    if (!e) return [255, 255, 255];
    const [r, g, b, a = 1] = rgb(getComputedStyle(e).backgroundColor);
    return a == 1 ? [r, g, b] : behind(e.parentElement).map((under, at) => under * (1 - a) + [r, g, b][at] * a);
  };
  const light = colour => [.2126, .7152, .0722].reduce((sum, part, at) => sum + part * (colour[at] / 255) ** 2.2, .05);
  const worded = [...document.body.querySelectorAll('*')].filter(
    e => [...e.childNodes].some(node => node.nodeType == 3 && node.data.trim()));
  const ratios = worded.map(e => light(rgb(getComputedStyle(e).color)) / light(behind(e)));
  return Math.min(...ratios.map(ratio => Math.max(ratio, 1 / ratio)));
})()"""


def test_every_failure_is_listed_and_leads_to_its_own_output_under_parallel_calls(show):
    outputs = [
        ("d", TRACEBACK, None),
        ("a", numbered(200), None),
        ("c", "fine", False),
        ("b", "Error: no such tag", None),
    ]
    results = Message("user", [*(ToolOutput("", text, flag, id) for id, text, flag in outputs), Text("Hurry.")])
    tab = show(
        user(), calls("a", "b", "c", "d"), results, *long_steps(9, "x"), calls("e"), answer("e", "no", error=True)
    )

    assert tab.texts("#m1 .call > h3 span.badge") == ["answered", "error", "ok", "error"]
    assert tab.texts("#failures span") == ["Error: no such tag", "KeyError: 7", "no"]
    for number, text in enumerate(["Error: no such tag", TRACEBACK, "no"], 1):
        tab.click(f"#failures li:nth-child({number}) a")
        assert tab.texts(":target pre") == [text] and tab.sees(":target .badge.error")
    tab.click("#m2p0 .next")
    assert tab.texts(":target pre") == ["no"]


@pytest.mark.parametrize("ids", ["abc", [None] * 3, "aaa"], ids=["distinct", "missing", "repeated"])
def test_the_map_and_the_windows_edits_lead_to_the_right_one_of_parallel_outputs(show, ids):
    made = [ToolCall("find", {"n": n}, id) for n, id in enumerate(ids)]
    outputs = [ToolOutput("find", text, None, id) for text, id in zip(["a", numbered(2000), "Error"], ids, strict=True)]
    tab = show(user(), Message("assistant", made), Message("tool", outputs), policy=Policy(900, "anthropic"))
    widths = tab.each(".map a", "[e.offsetWidth, e.hash]")

    assert max(widths)[1] == "#m2p1" and tab.each(".map .failed", "e.hash") == ["#m2p2"]
    assert tab.each(".output:has(.warning[title*='too long'])", "e.id") == ["m2p1"]
    assert [
        hash for text, hash in tab.each("#window li", "[e.textContent, e.firstChild.hash]") if "too long" in text
    ] == ["#m2p1"]
    tab.click(".map a[href='#m2p1']")
    assert tab.texts(":target pre") == [numbered(2000)] and tab.sees(":target h4")


def test_a_call_shows_that_it_runs_who_decided_and_how_long_it_took(show, run):
    run.append([user(), calls("a", "b", "c")])
    for call in run.tool_calls():
        run.mark(call.ref, "waiting")
    first, second, third = sorted(run.tool_calls(), key=lambda call: call.ref)
    run.decide(first, True, by="<u>ann")
    run.decide(second, False, by="bob", reason="<u>Too much.")
    run.decide(third, True)
    assert run.claim(first) and run.claim(third)
    tab = show(answer("c", "done", error=False))
    first, second, third = sorted(run.tool_calls(), key=lambda call: call.ref)
    times = [f"{call.decision.at:%Y-%m-%d %H:%M:%S} UTC" for call in (first, second, third)]
    [(number, unit)] = [text.split() for text in tab.texts(".seconds")]

    assert tab.texts(".call > h3 .badge") == ["running", "void", "ok"] and tab.texts("#unanswered .running")
    assert tab.texts(".decision") == [
        f"Approved by <u>ann, {times[0]}",
        f"Declined by bob, {times[1]}: <u>Too much.",
        f"Approved, {times[2]}",
    ]
    seconds = (third.answered_at - third.started_at).total_seconds()
    assert float(number) == (pytest.approx(seconds * 1000, abs=1) if unit == "ms" else pytest.approx(seconds, abs=0.1))


def test_an_output_that_nothing_vouches_for_is_not_green(show):
    tab = show(calls("a", "b"), answer("a", "permission denied"), answer("b", "done", error=False))
    unknown, ok = tab.each(".call > h3 .badge", "getComputedStyle(e).color")

    assert unknown == tab.each(".facts", "getComputedStyle(e).color")[0] != ok


def test_a_search_is_not_shown_as_added_code(show):
    tab = show(calls("a", name="grep", args={"path": "src", "text": "TODO"}))

    assert tab.texts(".value") == ["path src", "text TODO"] and tab.texts("ins") == []


def test_markdown_keeps_names_and_its_raw_text_is_a_click_away(show):
    text = "See src/__init__.py, __all__ and a/_b_.py, _now_: 2*3*4 <b>"
    tab = show(says(text), says("Plain & simple."))

    assert tab.texts("#m0 > p") == ["See src/__init__.py, __all__ and a/_b_.py, now: 234 <b>"]
    assert not tab.sees(".raw pre") and tab.texts("#m1 .raw") == []
    tab.click(".raw .more")
    assert tab.texts(".raw pre") == [text] and tab.sees(".raw pre")


@pytest.mark.parametrize("place", ["m120", "m121p0"])
def test_a_reload_with_everything_shown_keeps_the_linked_message(show, place):
    tab = show(*long_steps(100))
    tab.click("#everything")
    tab.click(f"#{place} a[href='#{place}']")
    assert tab.sees(":target")

    tab.reload()
    tab.settle()
    assert tab.sees(":target")


def test_the_indexs_filter_keeps_a_sub_agent_under_its_parent_through_a_later_export(tab, run, local_db, tmp_path):
    failing = [calls("a"), answer("a", "no", error=True)]
    other = local_db.conversation(run.id + " other")
    other.append(failing)
    run.append(user())
    run.child("quiet").append(user())
    run.child("lead").child("scout").append(failing)
    write_site(local_db, [other.id, run.id], tmp_path)
    write_site(local_db, [other.id], tmp_path)
    tab.open((tmp_path / "index.html").as_uri())

    assert tab.texts("tbody th a") == [other.id, run.id, "quiet", "lead", "scout"]
    tab.click("#troubled")
    assert tab.each("tbody tr", "e.checkVisibility()") == [True, True, False, True, True]


def test_every_loop_is_listed_and_leads_to_its_calls(show):
    names = ["poll", "think", "poll", "think", "poll", "think", "poll", "book"]
    tab = show(*(one for name in names for one in (calls("c", name=name), answer("c", numbered(30), name))))

    assert tab.texts("#loops li > a, #loops b") == ["#0 poll", "4 times, to #12", "#2 think", "3 times, to #10"]
    tab.click("#loops b a")
    assert tab.texts(":target > h3 .badge") == ["answered", "loop 4 of 4"] and tab.sees(":target > h3")


def test_a_command_is_text_and_an_edit_is_a_diff(show):
    script = 'cd "my dir"\n  make test'
    edit = {"file_path": "a.py", "old_string": "if a:\n    b(<1>)", "new_string": "if a:\n    b(<2>)"}
    tab = show(Message("assistant", [ToolCall("sh", {"command": script}, "a"), ToolCall("change", edit, "b")]))
    colours = tab.each(".diff pre > *", "getComputedStyle(e).backgroundColor")

    assert tab.texts("#m0p0 pre") == [script]
    assert tab.each(".diff pre > *", "e.textContent") == [" if a:\n", "-    b(<1>)\n", "+    b(<2>)\n"]
    assert len(set(colours)) == 3 and tab.box(".diff pre")["height"] < 4 * tab.box(".diff ins")["height"]


def test_user_and_system_text_is_as_it_was_typed(show):
    text = "<rules>\n# One\n  call __init__ with *args, **kwargs\n\n\n1) C:\\_x &amp; `y`\n</rules>"
    tab = show(system(text), user(text), says("It is **late**."))

    assert tab.texts("#m0 pre, #m1 pre") == [text, text] and tab.texts("strong") == ["late"]


def test_colour_codes_become_colours(show):
    tab = show(calls("a"), answer("a", "\x1b[1;31mFAILED\x1b[0m <b>\r\n\x1b[2K\x1b[32mpassed\x1b[m"))
    (red, green, _), (less_red, more_green, _) = tab.each(
        ".output pre span", "getComputedStyle(e).color.match(/\\d+/g).map(Number)"
    )

    assert tab.texts(".output pre") == ["FAILED <b>\npassed"]
    assert red > green and less_red < more_green


def test_each_output_has_its_tokens_and_a_link_that_opens_it(show):
    parts = [ToolOutput("find", "short", None, "a"), ToolOutput("find", numbered(200), None, "b")]
    tab = show(calls("a", "b"), Message("tool", parts))
    clipped = tab.box("#m1p1 pre")["height"]

    assert tab.texts(".output h4 small") == [f"find · {part.estimated_tokens():,} tokens" for part in parts]
    tab.click("#m1p1 h4 a")
    assert tab.run("location.hash") == "#m1p1" and tab.box("#m1p1 pre")["height"] > 10 * clipped
    tab.click("#m1p1 .less")
    assert tab.box("#m1p1 pre")["height"] == clipped and tab.sees("#m1p1 h4")


@pytest.mark.parametrize("opened", [None, "#m121p0 .more"])
def test_a_reload_keeps_the_place(show, opened):
    tab = show(*long_steps(100))
    tab.click(opened or "#m120 h2")
    tab.run("scrollBy(0, 600) ?? 0")
    tab.settle()
    before = tab.box("#m121p0")

    tab.reload()
    tab.settle()
    assert tab.box("#m121p0") == pytest.approx(before, abs=2) and (before["height"] > 1000) == bool(opened)


@pytest.mark.parametrize("place", ["m26", "m26p1", "b2m27p0", "b1m26", "w3", "m22-metadata"])
def test_a_link_shows_its_place_even_in_a_closed_part_and_after_a_reload(show, run, place):
    with_everything(run).append(long_steps(5, "x"))
    tab = show(at=f"#{place}", policy=Policy(2000, "anthropic"))
    shown = ":is(.output:has(> span:target), :target)"

    assert tab.sees(shown)
    tab.reload()
    tab.settle()
    assert tab.sees(shown)


def test_on_a_phone_a_long_name_hides_no_badge_and_nothing_is_too_wide(show, run):
    name = "mcp__claude_ai_Atlassian__" + "searchJiraIssuesUsingJql" * 3
    with_everything(run)
    tab = show(
        calls("z", name=name, args={"k" * 90: "v" * 90}), answer("z", "Error: " + "x" * 900), at="#m28", width=320
    )

    assert tab.sees("#m28p0 > h3 .badge.error") and tab.sees("#m29p0 .badge.error")
    tab.click("#everything")
    assert tab.run("document.documentElement.scrollWidth") <= 320


def test_it_shows_branches_children_pins_summaries_statuses_windows_and_cost(show, run):
    with_everything(run)
    tab = show()

    assert tab.texts("#unanswered .badge") == tab.texts(".call:not(.ok, .error) > h3 .badge") == ["waiting", "void"]
    assert tab.texts("#m3p0 .badge, #m24 .badge, #m27 .badge") == ["pinned", "branch 2 of 2", "interrupted"]
    assert tab.texts("#s5 pre") == ["The bag left Lisbon."] and tab.texts("#m25p0 .child b") == ["scout"]
    assert tab.texts("#m22 .reply a") == [f"#{run.seen(22).cut}"] and run.seen(22).cut > 5
    assert tab.texts("#m22 .reply span")[1:] == ["1,000 in, 750 cached (75%)", "100 out", "$0.0025"]
    assert tab.texts(".facts b") == ["at least $0.0025"]
    assert "First try." not in tab.texts("main")[0].replace(tab.texts(".branch .gist")[0], "", 1)
    tab.click("#branches a")
    assert tab.texts(":target .message > p") == ["First try."] and tab.texts(":target .call > h3 .badge") == ["error"]
    tab.click(":target > p a")
    assert tab.texts(":target .message > p") == ["Deep down."] and tab.sees(":target .message")


def test_stored_text_stays_text_wherever_it_shows(tab, run, local_db, tmp_path):
    text = "'\"></title></pre><u id=own>&lt;"
    edit = {"old": f"a\n{text} one", "new": f"a\n{text} two", text: text, "cmd": [text, "-c", text]}
    step = [calls(text, name=text, args=edit), answer(text, f"Error \x1b[31m{text}")]
    paid = says(text, model=text, usage=Usage(1, 1), metadata={text: text}, pinned=True, stop_reason="interrupted")
    run.append([user(text), *step, *step, calls(text, name=text, args=f"@@\n+{text}"), paid, says(text)])
    run.truncate(7, keep=True)
    run.summarize(text, through=0)
    run.update(title=text, metadata={text: {text: text * 9}})
    run.child(text, call="m1p0").append(user(text))
    write_site(local_db, [run.id], tmp_path, Policy(9000, "anthropic"))

    for file in tmp_path.iterdir():
        tab.open(file.as_uri())
        assert tab.each("u, script", "e.outerHTML") == [] and text in tab.texts("body")[0]


def test_the_keyboard_reaches_a_failure_at_once_and_goes_on_from_there(show):
    tab = show(*task(50), calls("z"), answer("z", "Error: " + numbered(50)), *long_steps(3, "x"))
    for key in ("Tab", "Tab", "Enter", "Tab"):
        tab.press(key)
        tab.settle()

    assert tab.run("location.hash") == "#m102p0" and tab.sees("#m102p0 h4 a:focus")


def test_all_text_is_readable(show, run):
    with_everything(run)

    assert show().run(LEAST_CONTRAST) >= 4.5


def test_a_failure_among_thousands_of_messages_is_one_click_away(show):
    tab = show(*long_steps(900), calls("z"), answer("z", "Error: deep"), *long_steps(100, "x"))
    tab.click("#failures a")

    assert tab.texts(":target pre") == ["Error: deep"] and tab.sees(":target pre")


def test_the_index_leads_to_failures_and_a_child_leads_back_to_its_call(tab, run, local_db, tmp_path):
    quiet = local_db.conversation(run.id + " quiet")
    quiet.append(user())
    write_site(local_db, [quiet.id, with_everything(run).id], tmp_path)
    tab.open((tmp_path / "index.html").as_uri(), 360)

    assert tab.texts("tbody td:nth-child(2)") == ["0", "2\nedit, find", "1\nfind"]
    assert tab.texts("tbody td:last-child") == ["–", "≥$0.0025", "–"]
    assert tab.run("document.documentElement.scrollWidth") <= 360
    tab.click("#troubled")
    assert tab.each("tbody tr", "e.checkVisibility()") == [False, True, True]
    tab.open(tab.each("tbody .badge.error", "e.href")[1])
    assert tab.texts("h1") == ["scout"] and tab.sees("#failures a")
    tab.open(tab.each("[rel=up]", "e.href")[0])
    assert tab.sees("#m25p0:target") and tab.each(".child a", "e.getAttribute('href')") == [
        file_name(run.children()[0].id)
    ]
