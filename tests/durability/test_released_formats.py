"""What each release stored opens whole."""

from pathlib import Path

from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from msgspec.structs import replace
from sqlalchemy import inspect

from harness.shared import ROOT
from store import EVERYONE, Policy, RequestFailure, Store, Summary, Usage
from store.database.schema import SEARCH_PREFIX, VERSION_TABLE, metadata
from store.database.upgrade import REVISION
from store.transfer.archive import VERSION
from tests.samples import every_kind_of_part, says, user
from tests.transfer.full_store import everything

ARCHIVE_2 = ROOT / "tests/transfer/archive_2.jsonl"


def restore(revision, engine):
    connection = engine.raw_connection()
    script = Path(__file__).with_name(f"format_{revision}.{engine.name}.sql").read_text(encoding="utf-8")
    (connection.executescript if engine.name == "sqlite" else connection.execute)(script)
    connection.commit()
    connection.close()
    engine.dispose()


def test_format_1_0(target, engine):
    restore("1_0", engine)

    with Store(target, migrate="always", owner=EVERYONE) as db:
        chat = db.conversation("every-kind", owner="u42")
        assert chat.messages() == every_kind_of_part()
        assert (chat.info().title, chat.info().metadata) == ("Lost bag", {"desk": 3})
        assert chat.summary() == Summary("A bag is lost.", 1)
        assert [one.status for one in chat.tool_calls()] == ["ok", "error", "pending"]
        assert chat.append(every_kind_of_part(), key="first").replayed
        assert chat.append(says()).position == 6
        assert db.check() == []


def test_format_2_0(target, engine, sql, tmp_path):
    """It holds the first archive, which uses every feature, and also a search index and a draft that a crash left."""
    restore("2_0", engine)

    assert [name for name in inspect(engine).get_table_names() if not sql(f"SELECT 1 FROM {name}")] == []
    with (
        Store(target, migrate="always", owner=EVERYONE) as db,
        Store(tmp_path / "from-the-archive.db", owner=EVERYONE) as expected,
    ):
        streaming = db.conversation("streaming")
        assert [message.text() for message in streaming.draft()] == ["Only in "]
        assert streaming.append(user()).position == 2 and streaming.seen(1).exact
        assert [(hit.conversation_id, hit.position) for hit in db.search("raining")] == [("streaming", 0)]
        assert sql("SELECT 1 FROM store_parts WHERE terms IS NULL") == []
        assert {"store_search_words", "store_search_rows"}.isdisjoint(inspect(engine).get_table_names())
        assert "store_search_unindexed" in [index["name"] for index in inspect(engine).get_indexes("store_parts")]
        assert [(request.position, request.interrupted) for request in db.requests(conversation="streaming")] == [
            (1, True)
        ]
        streaming.delete()
        sql("DELETE FROM store_requests WHERE conversation_id = 'streaming'")

        expected.import_file(ROOT / "tests/transfer/archive_1.jsonl")
        assert everything(db) == everything(expected)
        first = db.conversation("run").messages(stop=8)
        assert db.conversation("run").append([replace(one, pinned=False) for one in first], key="first").replayed
        assert db.check() == []


def assert_holds_the_second_archive(db):
    run, sent, tools = map(db.conversation, ("run", "sent", "tools"))
    assert db.conversation("odd/ü\u2028", owner="bob").messages(stop=6) == every_kind_of_part()
    assert (run.info().title, run.info().metadata) == ('"Lost\0 bag', {"desk": 3, "weight": float("inf")})
    assert (run.entry("q1").position, run.entry(4).message.pinned, run.entry(8).branches) == (1, True, 2)
    assert (run.summary(), run.seen(8).exact) == (Summary("It is found.", 3), True)
    assert [(child.child_name, child.parent_call) for child in run.children(deep=True)] == [
        ("helper", "m10p1"),
        ("helper's helper", None),
    ]
    assert dict(run.state.list("graph")) == {
        "bytes": b"\0\xff",
        "json": {"step": 1},
        "large": {"guide": "x" * 20_000, "step": 2},
    }
    assert db.state(owner="cy").get("memory", "photo") == b"\x89PNG"

    calls = tools.tool_calls()
    assert [call.status for call in calls] == ["ok", "error", "void", "running", "pending", "waiting"]
    assert [call.started_at is not None for call in calls] == [True, True, False, True, False, False]
    assert [call.decision and call.decision.approved for call in calls] == [None, True, False, True, True, None]
    assert (calls[2].decision.by, calls[2].decision.reason) == ("dee", "Once is enough.")
    assert not any(map(tools.claim, calls))

    refused, overloaded = db.requests(failed=True)
    assert (refused.conversation_id, refused.error) == ("sent", RequestFailure("Refused", 400, None))
    assert (overloaded.conversation_id, overloaded.owner, overloaded.interrupted) == ("deleted", "ann", True)
    assert overloaded.error == RequestFailure("Overloaded", 529, "overloaded_error")
    assert overloaded.usage == Usage(95, 80, 20, 10, *[1] * 10)

    seen, photo = sent.seen(29), sent.entry(0).message.content[1]
    assert seen.exact and "> I am allergic to peanuts." in str(seen.request)
    assert "Zm9yZWlnbg==" not in str(sent.window(Policy(900, "anthropic", model="m")).request)  # It was refused.
    assert photo.data.startswith(b"\x89PNG") and sent.entry(28).message.content[0].output == [photo]
    assert [hit.position for hit in db.search("peanut", conversation="sent again")] == [26, 0]

    run.switch(run.branches(8)[0].id)
    assert (run.entry(8).message.text(), run.summary().text, run.seen(8).exact) == ("In Oslo.", "It was lost.", True)
    sent.redact("allergic")  # Only their lineage leads to the fork.
    sent.delete()
    assert db.conversation("sent again").entry(0).message.content[1] == photo
    assert db.search("allergic") == [] and db.check() == []


def test_the_archive_of_format_3_0(db):
    imported = db.import_file(ARCHIVE_2)

    assert (imported.conversations, imported.messages, imported.failures) == (9, 98, [])
    assert_holds_the_second_archive(db)


def test_format_3_0(backend, target, engine, sql):
    """It holds the second archive and a search index, and the owner "live" has what no archive carries."""
    restore("3_0", engine)

    with Store(target, migrate="always", owner=EVERYONE) as db, Store(":memory:", owner=EVERYONE) as expected:
        if backend == "citus":
            db.distribute()
        assert sql("SELECT 1 FROM store_parts WHERE terms IS NULL") == []
        assert [(hit.conversation_id, hit.position) for hit in db.search("rains")] == [("streaming", 0)]
        streaming, working = db.conversation("streaming"), db.conversation("working")
        assert [message.text() for message in streaming.draft()] == ["Only in "]
        assert streaming.append(user()).position == 2 and streaming.seen(1).exact
        assert [(request.position, request.interrupted) for request in db.requests(conversation="streaming")] == [
            (1, True)
        ]
        assert [working.claim(call) for call in working.tool_calls()] == [False, False, False, False, True, False]
        assert [request.model for request in db.requests(owner="live", conversation="gone")] == ["summarizer", None]
        db.erase(owner="live")

        expected.import_file(ARCHIVE_2)
        assert everything(db) == everything(expected)
        assert_holds_the_second_archive(db)


def test_this_format_is_stored_with_a_row_in_every_table(engine, sql):
    """If this fails, run ``python -m tests.durability.release``, unless the format has been released."""
    restore(REVISION.replace(".", "_"), engine)
    tables = inspect(engine).get_table_names()
    options = {"version_table": VERSION_TABLE, "compare_type": True}
    options["include_name"] = lambda name, *_: not (name or "").startswith(SEARCH_PREFIX)

    with engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection, opts=options), metadata) == []
    unused = [name for name in tables if not sql(f"SELECT 1 FROM {name}")]
    assert unused == ([] if engine.name == "sqlite" else ["store_remains"])  # Only SQLite uses that one.
    assert (ROOT / f"tests/transfer/archive_{VERSION}.jsonl").exists()
