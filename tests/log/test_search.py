import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from store import Message, Reasoning, Store, Text
from tests.samples import answer, calls, every_kind_of_part, png, prose, says, user


@pytest.fixture
def searched(db):
    db.enable_search()
    return db


def found(db, text):
    return [hit.position for hit in db.search(text)]


def test_search_needs_no_set_up_and_the_index_takes_in_what_was_there(db):
    db.conversation("c").append(every_kind_of_part())
    assert found(db, "lisbon") == [4, 3]
    db.enable_search()
    db.enable_search()

    assert found(db, "lisbon") == [4, 3]


def test_it_covers_text_arguments_and_outputs_but_not_our_own_json(searched):
    searched.conversation("c").append(
        [
            user("alpha"),
            calls("a", args={"path": "/srv/beta/notes.txt"}),
            answer("a", '{"log": "line\\ngamma\\tdelta"}'),
            answer("b", [says("epsilon\nzeta").content[0], png()]),
            Message("assistant", Reasoning("hidden")),
        ]
    )
    words = ["alpha", "beta", "/srv/beta/notes.txt", "gamma", "delta", "zeta", "hidden", "ToolOutput"]

    assert [found(searched, word) for word in words] == [[0], [1], [1], [2], [2], [3], [], []]


def test_a_hit_has_every_word_and_a_snippet_around_the_first(searched):
    searched.conversation("c").append([says(f"{prose(200)} Café Zürich {prose(200)}"), says("Zürich alone")])
    [hit] = searched.search("zürich CAFÉ")

    assert (hit.conversation_id, hit.position) == ("c", 0)
    assert "Café Zürich" in hit.snippet and len(hit.snippet) < 250
    assert len(searched.search("zürich", limit=1)) == 1


def test_it_follows_writers_that_opened_before_it_and_every_removal(db, target):
    chat = db.conversation("c")
    chat.append(user("first"))
    with Store(target) as other:
        other.enable_search()
    chat.append([says("second"), user("third"), says("fourth")])
    chat.pop()
    chat.fork("copy", stop=1)
    chat.prune(6)

    assert [[hit.conversation_id for hit in db.search(word)] for word in ("first", "second", "third", "fourth")] == [
        ["copy"],
        [],
        ["c"],
        [],
    ]


def test_operators_are_words_like_any_other(searched):
    searched.conversation("c").append([user("cats OR dogs"), user("cats"), user("NEAR not")])
    queries = ["cats OR dogs", "cat*", "-dogs", "NEAR(", "cats & !dogs", "words:cats", '"']

    assert [found(searched, query) for query in queries] == [[0], [1, 0], [0], [2], [0], [], []]


def test_no_text_breaks_a_query_or_an_append(searched):
    @given(st.text(st.characters(exclude_categories=()) | st.sampled_from("\0\"'\\*(&|:-^{[ u"), max_size=12))
    def check(text):
        chat.append([user(f"{text} marker"), answer("a", {text: text})], at=0)

        assert set(found(searched, text)) <= {0, 1}
        assert found(searched, "marker") == [0]

    chat = searched.conversation("c")
    check()


def test_a_huge_part_is_stored_and_its_start_is_found(searched):
    searched.conversation("c").append(says(" ".join(f"w{number:x}z" for number in range(400_000))))

    assert found(searched, "w2az") == [0]


def test_a_script_without_spaces_is_found_inside_its_runs(searched):
    searched.conversation("c").append(says("行李到了，在里斯本。"))

    assert (found(searched, "在里斯本"), found(searched, "里斯本"), found(searched, "本里")) == ([0], [0], [])


@pytest.mark.parametrize(
    ("output", "hit", "miss"),
    [
        ("\x1b[1;31mFAILED\x1b[0m", "failed", "passed"),
        (json.dumps({"log": "\x1b[31mFAILED\x1b[0m"}), "failed", "passed"),
        (json.dumps({"city": "München"}), "München", "Mönchen"),
        ("मारो", "मारो", "मेरा"),
    ],
)
def test_outputs_are_found_as_tools_really_spell_them(searched, output, hit, miss):
    searched.conversation("c").append(answer("a", output))

    assert (found(searched, hit), found(searched, miss)) == ([0], [])


@pytest.mark.parametrize("enabled", ["first", "last"])
def test_a_limit_gives_the_newest_hits_wherever_they_lie(db, enabled):
    if enabled == "first":
        db.enable_search()
    old = db.conversation("old", owner="ann")
    old.append([says("common early")] * 150)
    for number in range(30):
        parts = [Text("nothing"), Text(f"common first {number}"), Text("common second")]
        db.conversation(str(number), owner="bob" if number % 3 else "ann").append([user("uncommon"), user(parts)])
    db.conversation("late", owner="cat").append([says("uncommon")] * 70)
    old.fork("copy")
    db.enable_search()
    newest_first = [(str(number), 1) for number in reversed(range(30))]
    newest_first += [(id, position) for id in ("old", "copy") for position in reversed(range(150))]

    for owner, ids in ({}, None), ({"owner": "ann"}, {"old", "copy", *map(str, range(0, 30, 3))}), ({"owner": "x"}, ()):
        for limit in (0, 1, 25, 40, 200, None):
            hits = db.search("common", limit=limit, **owner)

            expected = [place for place in newest_first if ids is None or place[0] in ids][:limit]
            assert [(hit.conversation_id, hit.position) for hit in hits] == expected
            assert not any("second" in hit.snippet for hit in hits)


@pytest.mark.parametrize("text", ["616E6E", "«", "« 616E6E"])
def test_an_owner_is_no_word_of_their_messages(searched, text):
    searched.conversation("c", owner="ann").append(user())

    assert searched.search(text) == searched.search(text, owner="ann") == []
