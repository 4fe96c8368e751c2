"""A conversation in ranges, and what a page takes from its children and its ledger."""

import re

import pytest

from store import Attempt, Usage, render_html
from store.render.page import Page, write_site
from tests.page.runs import MODEL, with_everything
from tests.samples import answer, calls, says, user


@pytest.mark.parametrize("size", [1, 5, 24])
def test_ranges_hold_each_thing_once(chat, size):
    with_everything(chat).bill(Attempt().end(error=TimeoutError()))
    chat.append(says("Set aside."))
    chat.truncate(28, keep=True)
    whole = chat.overview()
    pieces = [chat.overview(start=start, stop=start + size) for start in range(0, 28, size)]

    for things in (
        lambda piece: piece.path.entries,
        lambda piece: piece.summaries,
        lambda piece: sorted(piece.path.calls.items()),
        lambda piece: sorted(piece.path.marked.items()),
        lambda piece: sorted(piece.windows.items()),
        lambda piece: piece.set_aside,
        lambda piece: Page(piece).failed_before.items(),
    ):
        assert [thing for piece in pieces for thing in things(piece)] == list(things(whole)) != []
    assert (pieces[0].earlier, pieces[0].later) == (None, whole.path.entries[size])
    assert (pieces[1].earlier, pieces[-1].later) == (whole.path.entries[size - 1], None)


def test_a_failed_request_and_a_cut_off_reply_show_in_place(run):
    run.append(user())
    run.bill(Attempt(model=MODEL).end(error=TimeoutError()))
    run.append(says(stop_reason="max_tokens"))

    assert re.search(r'id="m0".*Failed request.*TimeoutError.*id="m1".*cut off', render_html(run), re.DOTALL)


def test_a_parents_page_and_the_index_count_the_children_once(run, local_db, tmp_path):
    paid = says(model=MODEL, usage=Usage(output_tokens=100_000))
    run.append([user(), paid])
    run.child("scout").child("deeper").append([calls("c"), answer("c", "lost", error=True), paid])
    write_site(local_db, [run.id], tmp_path)
    page, index = render_html(run), (tmp_path / "index.html").read_text()

    assert all(words in page for words in ("$3.00</b> with sub-agents", ">1 failure<", 'id="failures"'))
    assert re.search(r"· 1 failure\s.*· at least \$3\.00", index, re.DOTALL)
