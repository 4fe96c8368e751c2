"""What the page makes of a conversation."""

import cProfile
import pstats
import time

import pytest

from store import Message, Policy, Text, ToolOutput, Usage, render_html
from tests.page.reading import broken_links, listed, plain
from tests.page.runs import MODEL, TRACEBACK, with_everything
from tests.samples import answer, calls, every_kind_of_part, says, system, task, user


@pytest.mark.parametrize(
    ("output", "flag", "mark", "fails"),
    [
        ("Error: no such tag", None, None, True),
        (TRACEBACK, None, None, True),
        ("\n\x1b[31mError\x1b[0m: red", None, None, True),
        ({"output": "Error: wrapped"}, None, None, True),
        ('{"output": "Error: wrapped"}', None, None, False),
        ([Text("Error: in parts")], None, None, True),
        ("Error: the provider says it is fine", False, None, False),
        ("Error: the host says it is fine", None, "ok", False),
        ("Sold out.", None, "error", True),
        ("Sold out.", True, None, True),
        ("No Error here", None, None, False),
    ],
)
def test_the_page_shows_the_stored_verdict(chat, output, flag, mark, fails):
    chat.append([calls("a"), answer("a", output, error=flag)])
    if mark:
        chat.mark("m0p0", mark)
    page = render_html(chat)

    assert listed(page, "failures") == ["m1p0"] * fails
    assert chat.tool_calls()[0].status == ("error" if fails else "ok")
    assert ('class="badge ok"' in page) == (flag is False or mark == "ok")


def test_an_output_with_no_call_can_fail_too(run):
    run.append([user(), answer("gone", "Error: late")])

    assert listed(render_html(run), "failures") == ["m1p0"]


@pytest.mark.parametrize(
    ("names", "loops"),
    [
        ("abc", []),
        ("aba", []),
        ("baa", [1]),
        ("AbA", [0]),
        ("ababab", [0, 1]),
        ("aaabcdefghijklaaa", [0, 14]),
        ("abcdefghijkamnopqrstuva", []),
    ],
)
def test_which_repeats_are_loops(run, names, loops):
    """Each letter is a call, and a capital one fails."""
    for number, name in enumerate(names):
        args = {"a": 1, "b": 2} if number % 2 else {"b": 2, "a": 1}
        run.append([calls("c", name=name, args=args), answer("c", error=name.isupper())])

    assert listed(render_html(run), "loops") == [f"m{2 * at}p0" for at in loops]


def test_other_arguments_make_no_loop(run):
    run.append(calls("a", "b", "c"))

    assert listed(render_html(run), "loops") == []


def test_no_link_is_broken_whatever_was_done_to_the_conversation(chat):
    policy = Policy(900, "anthropic")
    changes = [
        lambda: None,
        lambda: with_everything(chat),
        lambda: chat.append(every_kind_of_part()),
        lambda: chat.switch(chat.branches(24)[0].id),
        lambda: chat.truncate(27, keep=True),
        lambda: chat.prune(400),
        lambda: chat.truncate(0, keep=True),
    ]
    for change in changes:
        change()
        assert broken_links(render_html(chat, policy)) == set()
    assert "Second try." in render_html(chat) and "Deep down." in render_html(chat)


def test_no_link_is_broken_in_whole_runs(traffic, run):
    for number, one in enumerate(list(traffic.runs())[:12]):
        chat = run.child(str(number))
        chat.append(one["messages"], format="openai-chat")
        assert broken_links(render_html(chat)) == set()


def test_the_cost_is_the_ledgers_and_says_when_it_is_not_all(run):
    paid = says(model=MODEL, usage=Usage(100_000, 0))
    run.append([user(), paid])
    run.append(paid, at=1, keep=True)
    assert "<b>$0.6000</b>" in render_html(run)

    run.spend("home-made", Usage(5, 5))
    assert "<b>at least $0.6000</b>" in render_html(run) and "no price" in plain(render_html(run))


def test_a_window_that_left_nothing_out_says_so(run):
    run.append([system(), user()])
    run.append(says(), window=run.window(Policy(900, "anthropic")))

    assert f"Window from the start, {run.seen(2).tokens} of 900 tokens" in render_html(run)


def test_a_reply_shows_as_a_draft_and_then_as_interrupted(run):
    run.append(user())
    with run.replying("openai-chat") as reply:
        reply.add({"choices": [{"index": 0, "delta": {"role": "assistant", "content": "In Lis"}}]})
        while not run.draft():
            time.sleep(0.01)
        assert "In Lis" in render_html(run).partition('id="draft"')[2]
    page = render_html(run)

    assert listed(page, "interrupted") == ["m1"] and 'id="draft"' not in page


@pytest.mark.parametrize("row", ["x", "|", "|x|" * 9])
def test_a_page_stays_in_proportion_to_tables_whose_rows_lack_cells(run, row):
    text = ("|a" * 200 + "|\n" + "|:-:" * 200 + "|\n" + f"{row}\n" * 200 + "\n") * 3
    run.append(says(text + "|a|b|c|\n|-|-|-|\n|short|"))
    page = render_html(run)

    assert len(page) < 20_000 + 20 * len(text) and "<td>short</td>" in page


def test_the_work_grows_in_line_with_the_length(run):
    def work(chat, size):
        for _ in range(size):
            chat.append([*task(1), calls("a", "b"), Message("tool", [ToolOutput("", "Error", None, "a")])])
            chat.append(says("Again."), at=chat.append(says()).position, keep=True)
            chat.append(says(usage=Usage(9, 9)), window=chat.window(Policy(None, "anthropic")))
        render_html(chat)
        with cProfile.Profile() as profile:
            render_html(chat)
        return pstats.Stats(profile).total_calls

    none, some, more = (work(run.child(str(size)), size) for size in (1, 5, 21))

    assert (more - some) / 16 < 1.03 * (some - none) / 4
