"""What each release stored opens whole."""

from pathlib import Path

from msgspec.structs import replace
from sqlalchemy import inspect

from harness.shared import ROOT
from store import EVERYONE, Store, Summary
from tests.samples import every_kind_of_part, says, user
from tests.transfer.full_store import everything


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
