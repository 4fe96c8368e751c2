import pickle
import re

import pytest

from store import InvalidArgument, SearchHit
from store.model.results import make_cursor
from tests.samples import task


@pytest.fixture
def lists(db):
    db.enable_search()
    for number in range(7):
        db.conversation(f"é/{number}?", owner="ann" if number % 3 else "bob").append(task(12))
    return db.conversations, db.tool_calls, lambda **given: db.search("bag", **given)


def test_cursors_and_items_page_through_each_list(lists):
    for listed in lists:
        for whose in ({}, {"owner": "ann"}):
            whole = listed(**whose)
            limit = len(whole) // 4
            paged = page = listed(limit=limit, **whose)
            while page:
                assert re.fullmatch(r"[\w-]+", page[-1].cursor, re.ASCII)
                paged = paged + (page := listed(limit=limit, after=page[-1].cursor, **whose))

            assert paged == whole and listed(after=whole[0], **whose) == whole[1:] != []


def test_a_forged_or_foreign_cursor_is_refused(db, lists):
    cursors = [listed(owner="ann")[0].cursor for listed in lists]
    for number, (listed, cursor) in enumerate(zip(lists, cursors, strict=True)):
        altered = [cursor[:at] + "AB"[cursor[at] == "A"] + cursor[at + 1 :] for at in range(len(cursor))]
        for forged in ("", "é", "\ud83d", cursor[:-1], cursor + "A", *altered):
            with pytest.raises(InvalidArgument, match="not a cursor"):
                listed(after=forged)
        with pytest.raises(InvalidArgument, match="cannot page"):
            listed(after=cursors[number - 1])
        with pytest.raises(InvalidArgument, match="another owner"):
            listed(after=cursor, owner="bob")
    for place in ((2**63, "c", 0, 0), (0, "\0", 0, 0), (0, "c", 2**31, 0), (0, "c")):
        with pytest.raises(InvalidArgument, match="not a cursor"):
            db.tool_calls(after=make_cursor("tool_calls", None, *place))


def test_a_hit_equals_one_that_has_no_cursor():
    hit, bare = SearchHit("c", 1, "bag", "cursor"), SearchHit("c", 1, "bag")

    assert hit == bare and hash(hit) == hash(bare) and [hit != bare, hit != SearchHit("c", 2, "bag")] == [False, True]
    assert pickle.loads(pickle.dumps(hit)).cursor == "cursor"
