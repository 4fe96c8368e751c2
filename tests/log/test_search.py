import json
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from store import EVERYONE, InvalidArgument, Message, Reasoning, Store, Text
from store.log.terms import key_of
from store.model.terms import Query, terms_of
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


@pytest.mark.parametrize(
    ("word", "sought"), [("Zebra", "zEBRA"), ("zebras", "absent zebra"), ("getZebra", "zebra"), ("ΛΌΓΟΣ", "λόγος")]
)
def test_a_snippet_shows_the_word_however_it_is_spelled_and_whatever_comes_before(db, word, sought):
    db.conversation("c").append(says(f"{'İ' * 100} {prose(20)} {word} {prose(100)}"))

    for order in ("newest", "best"):
        assert all(f" {word} " in hit.snippet[50:75] for hit in db.search(sought, order=order))
    assert db.search(sought, order="best")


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


@pytest.mark.parametrize(
    ("text", "hits", "misses"),
    [
        ("Peanuts, and hoping for dying batteries", ["peanut", "hope", "die", "battery"], ["pea", "hop"]),
        ("getUserName(HTTPServer)", ["user", "UserName", "getusername", "server"], ["username", "getUserId"]),
        ("javascript get_user_name", ["JavaScript", "getUserName"], ["java"]),
        ("order4711 at 300ms", ["4711", "order4711", "300"], ["order300", "471"]),
        ("가방을 잃어버렸어요", ["가방", "방"], ["가을"]),
        ("กระเป๋าหายที่สนามบิน", ["สนามบิน"], ["โรงแรม"]),
        ("STRASSE Cafe\u0301 ＡＢＣ «ДОМ»", ["straße", "café", "abc", "дом"], ["cafe"]),
    ],
)
def test_a_word_is_found_in_its_other_forms_and_inside_longer_ones(db, text, hits, misses):
    db.conversation("c").append(says(text))

    for _ in range(2):
        assert [word for word in hits + misses if found(db, word)] == hits
        db.enable_search()


ENDINGS = ["", "s", "ies", "ied", "ying", "ing", "ed", "y", "ly", "e", "ility", "ational", "ization", "ivity", "ency"]
WORD = st.builds(str.__add__, st.text("abdeilstyAB1é行李", min_size=1, max_size=4), st.sampled_from(ENDINGS))


@given(st.lists(WORD, max_size=4), st.lists(WORD, max_size=2), st.sampled_from([" ", "", "\\n", "_"]))
def test_a_query_sees_in_a_text_exactly_the_terms_that_the_index_has(words, others, between):
    text = between.join(words)
    query, terms = Query(" ".join([*words, *others, *sorted(terms_of(text))[:9]])), terms_of(text)

    held = tuple(term for term in query.terms if term in terms)
    assert query.held_by([text, "", text]) == [held, (), held]


def test_the_best_come_first_by_rare_words_and_come_in_pages(db):
    db.conversation("c").append([says("The bag is blue."), user("A bag."), says("The locker is open."), says("A bag.")])
    db.conversation("d").append([says("Nothing here."), user("The locker has my bag.")])
    hits = db.search("Which locker is my bag in?", order="best")

    assert [(hit.conversation_id, hit.position) for hit in hits[:1]] == [("d", 1)] and len(hits) == 5
    assert db.search("Which locker is my bag in?", order="best", limit=2, after=hits[1].cursor) == hits[2:4]
    with pytest.raises(InvalidArgument, match="other order"):
        db.search("bag", after=hits[0])


def test_another_owner_cannot_sway_a_ranking(db):
    for word in ("locker", "bag", "bag"):
        db.conversation(uuid.uuid4().hex, owner="ann").append(user(f"The {word}."))
    db.conversation("noise", owner="bob").append([user("The locker.")] * 50)

    assert db.search("bag locker", owner="ann", order="best")[0].snippet == "The locker."


@pytest.mark.parametrize("order", ["newest", "best"])
def test_roles_and_a_conversation_narrow_a_search(db, order):
    said = [Message("system", "bag"), user("bag"), says("bag"), Message("user", answer("a", "bag").content)]
    for id in "cd":
        db.conversation(id).append(said)

    def roles(**options):
        return sorted(hit.role for hit in db.search("bag", order=order, **options))

    assert roles(conversation="c") == ["assistant", "system", "tool", "user"]
    assert roles(roles=["user"]) == ["user", "user"] and roles(roles=[]) == roles(conversation="none") == []


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"text": "a" * 100_001}, "100,000 characters"),
        ({"text": " ".join(map(str, range(257)))}, "256 different words"),
        ({"text": "".join(map(chr, range(0x4E00, 0x5E00)))}, "different terms"),
        ({"text": "a", "order": "oldest"}, "order"),
        ({"text": "a", "roles": "user"}, "roles"),
    ],
)
def test_a_bad_search_names_its_cause(db, options, cause):
    with pytest.raises(InvalidArgument, match=cause):
        db.search(**options)


@pytest.mark.parametrize("text", ["\\" * 300_000, "a" + "\u0301\u0323" * 150_000], ids=["backslashes", "marks"])
def test_text_that_could_take_quadratic_time_is_indexed_and_searched(searched, text):
    searched.conversation("c").append(says(f"{text} marker"))

    assert found(searched, "marker") == [0]


def test_a_query_of_filler_alone_is_searched_as_it_is(db):
    db.conversation("c").append([user("To be or not to be."), says("Bags.")])

    assert [[hit.position for hit in db.search(text, order="best")] for text in ("to be", "", "*")] == [[0], [], []]


def varied(db):
    """The same in any store, with ties in time, a fork, a branch, and words from common to rare."""
    random = Random(7)
    for number in range(12):
        chat = db.conversation(f"c{number}", owner=f"u{number % 2}")
        for _ in range(4):
            words = [" ".join(f"word{int(random.paretovariate(0.5))}" for _ in range(4)) for _ in range(6)]
            chat.append([Message(random.choice(["user", "assistant"]), text, name="Ann") for text in words])
    chat.fork("copy")
    chat.append(user("word1 word9"), at=20, keep=True)
    chat.replace(3, says("word30 getWord"))
    chat.append(says(f"{'x' * 500}word30"))  # Only the end of a passage makes this a word.
    db.conversation("c3").delete()


def all_hits(db):
    return [
        db.search(text, order=order, limit=limit, **where)
        for text in ("word1", "word30", "word2 word9", "getWord", "Ann word9", "absent")
        for order in ("newest", "best")
        for limit in (3, None)
        for where in ({}, {"owner": "u1"}, {"conversation": "copy", "roles": ["user"]})
    ]


@pytest.mark.slow
@pytest.mark.parametrize("few", [0, 2_000])
@pytest.mark.parametrize("enabled", ["first", "last", "by another"])
def test_the_hits_are_the_same_on_both_databases_with_the_index_and_without(db, target, monkeypatch, enabled, few):
    for name, value in {"_FEW_MESSAGES": few, "_LARGE_PAGE": 16, "MOST_PARTS_A_TERM": 40}.items():
        monkeypatch.setattr(f"store.log.search.{name}", value)
    db.conversation("early", owner="u1").append(user("word30"))
    if enabled != "last":
        with Store(target) as other:
            (db if enabled == "first" else other).enable_search()
    varied(db)
    if enabled == "last":
        db.enable_search()
    with Store(":memory:", owner=EVERYONE) as plain:
        plain.conversation("early", owner="u1").append(user("word30"))
        varied(plain)

        assert all_hits(db) == all_hits(plain)


@pytest.mark.parametrize("backend", ["sqlite"], indirect=True)
def test_the_index_keeps_nothing_of_what_is_redacted_or_erased(searched, sql):
    def indexed():
        # FTS5 leaves out the beginning that a term shares with the one before, and no two of these share two digits.
        stored = repr([sql(f"SELECT * FROM store_{name}") for name in ("search_terms_data", "parts")])
        return [word for word in ("zanzibar", "quux", "lisbon", "oslo", "gone") if key_of(word)[1:] in stored]

    chat = searched.conversation("c", owner="ann")
    chat.append([user("zanzibar quux"), says("lisbon")])
    copy = chat.fork("copy")
    copy.append(says("oslo"))
    assert indexed() == ["zanzibar", "quux", "lisbon", "oslo"]
    copy.delete()
    chat.redact("zanzibar", replacement="gone")
    assert indexed() == ["quux", "lisbon", "gone"] and found(searched, "gone quux") == [0]
    searched.erase(owner="ann")
    assert indexed() == [] == sql("SELECT * FROM store_search_parts")


@pytest.mark.parametrize("backend", ["sqlite"], indirect=True)
def test_after_any_edits_the_index_has_just_the_terms_of_the_current_parts(searched, sql):
    varied(searched)
    chat = searched.conversation("c11")
    chat.switch(chat.branches(20)[0].id)
    chat.prune(100)
    sql("CREATE VIRTUAL TABLE vocabulary USING fts5vocab(store_search_terms, row)")
    stored = Counter(key for (keys,) in sql("SELECT terms FROM store_parts WHERE branch = 0") for key in keys.split())

    assert dict(sql("SELECT term, doc FROM vocabulary")) == stored


@pytest.mark.parametrize("backend", ["sqlite"], indirect=True)
def test_more_parts_at_one_time_than_its_range_has_numbers_keep_their_order(searched, sql):
    searched.conversation("old").append([user("bag")] * 3)
    sql("INSERT INTO store_search_parts (number) SELECT max(number) | (1 << 17) - 1 FROM store_search_parts")
    time.sleep(0.01)
    searched.conversation("new").append([user("bag")] * 2)
    searched.conversation("old").fork("overflow")
    newest_first = [("new", 1), ("new", 0), *((id, position) for id in ("overflow", "old") for position in (2, 1, 0))]

    for limit in range(1, 10):
        hits = searched.search("bag", limit=limit)
        assert [(hit.conversation_id, hit.position) for hit in hits] == newest_first[:limit]


def test_terms_that_were_stored_before_there_was_an_index_are_found(db, engine):
    with engine.connect() as connection:
        hosted = Store(connection)
        hosted.enable_search()
        connection.rollback()
        hosted.conversation("c").append(user("zebra"))
        connection.commit()
    db.enable_search()

    assert found(db, "zebra") == [0]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["sqlite", "postgresql"], indirect=True)
def test_two_who_build_the_index_beside_a_live_writer_lose_nothing(db, target, sql):
    for number in range(20):
        db.conversation(f"c{number}").append([says("early bag")] * 30)
    written = 0
    with ThreadPoolExecutor(2) as pool, Store(target) as one, Store(target) as another:
        builds = [pool.submit(builder.enable_search) for builder in (one, another)]
        while not all(build.done() for build in builds):
            db.conversation(f"c{written % 20}").append([user("late bag")] * 20, state={"n": {"k": written}})
            db.conversation(f"c{written % 20}").replace(written % 30, says("other bag"))
            written += 1
        assert [build.result() for build in builds] == [None, None]

    assert (len(db.search("late")), len(db.search("bag"))) == (20 * written, 600 + 20 * written)
    assert len(db.search("early")) + len(db.search("other")) == 600 and db.check() == []
    db.enable_search()
    assert sql("SELECT count(*) FROM store_parts WHERE terms IS NULL") == [(0,)]


@pytest.mark.parametrize("backend", ["postgresql"], indirect=True)
def test_a_build_that_waits_for_one_writer_stops_no_other(db, engine, sql):
    db.conversation("c").append(user("first"))
    waiting = "SELECT 1 FROM pg_stat_progress_create_index WHERE relid = 'store_messages'::regclass"
    with ThreadPoolExecutor(1) as pool:
        with engine.begin() as connection:
            Store(connection).conversation("slow").append(user("second"))
            build = pool.submit(Store(engine).enable_search)
            while not (sql(waiting) or build.done()):
                time.sleep(0.01)
            db.conversation("c").append(user("third"))
            Store(connection).conversation("slow").append(user("fourth"))
            assert not build.done()
        build.result()

    assert [len(db.search(word)) for word in ("first", "second", "third", "fourth")] == [1, 1, 1, 1]
