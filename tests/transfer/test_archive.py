"""The archive loses nothing, and is taken whole or not at all."""

import io
import json
import os
import threading
from pathlib import Path

import pytest
from sqlalchemy import create_engine, select

from store import EVERYONE, AsyncStore, Conflict, InvalidArgument, NotOwner, Store
from store.database.schema import COPIED, metadata
from store.database.targets import url_of
from store.transfer.archive import ArchiveReader, ArchiveWriter
from tests.conftest import empty_database
from tests.durability.test_owners import done
from tests.samples import says, task, user
from tests.transfer.full_store import everything, fill

NOT_CARRIED = {
    "store_deletions",
    "store_remains",
    "store_drafts",
    "store_draft_chunks",
    "history_mark",
    "write_mark",
    "notes_mark",
    "draft_id",
    "incarnation",
}


def tables_of(target):
    """Every column of every table that the schema declares."""
    url = url_of(target)
    engine = create_engine(url.set(drivername="postgresql+psycopg") if url.drivername == "postgresql" else url)
    with engine.connect() as connection:
        found = {
            name: sorted(
                (dict(row) for row in connection.execute(select(*columns)).mappings()),
                key=lambda row, table=table: [row[column.name] for column in table.primary_key],
            )
            for name, table in metadata.tables.items()
            if name not in NOT_CARRIED and (columns := [c for c in table.c if c.name not in NOT_CARRIED])
        }
    engine.dispose()
    return found


def as_lost(call):
    """Nobody can renew a claim in the copy, and a pending call may have run in the original."""
    is_unclaimed = call["status"] == "pending" and call["claim"] is None
    return call | {"renewed_at": None, "claim": COPIED if is_unclaimed else call["claim"]}


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    """A store, which no test may change, and its archive."""
    path = tmp_path_factory.mktemp("full") / "archive.jsonl"
    with Store(":memory:", owner=EVERYONE) as db:
        fill(db)
        db.export(path)
        yield db, path


@pytest.fixture
def empty():
    with Store(":memory:", owner=EVERYONE) as db:
        yield db


def rewritten(archive, path, change):
    """A sound archive with other content, as a tool that edits one would leave it."""
    with archive.open("rb") as old, path.open("wb") as new:
        writer = ArchiveWriter(new.write)
        for kind, about, rows, _ in ArchiveReader(old).sections():
            change(about, rows := list(rows))
            writer.section(kind, about, iter(rows))
        writer.end()
    return path


@pytest.mark.parametrize(("source", "to"), [("sqlite", "sqlite"), ("sqlite", "postgresql"), ("postgresql", "sqlite")])
def test_a_store_that_uses_every_feature_reads_back_equal(tmp_path, monkeypatch, source, to):
    monkeypatch.setattr("store.log.rows.PAGE_BYTES", 700)
    for name in "ab":
        (tmp_path / name).mkdir()
    with (
        empty_database(source, tmp_path / "a") as first,
        empty_database(to, tmp_path / "b") as second,
        Store(first, owner=EVERYONE) as old,
        Store(second, owner=EVERYONE) as new,
    ):
        fill(old)
        new.enable_search()

        assert old.export(tmp_path / "all.jsonl") == new.import_file(tmp_path / "all.jsonl").conversations == 9
        assert new.check() == [] and everything(new) == everything(old)
        before, after = tables_of(first), tables_of(second)
        assert after == before | {"store_tool_calls": list(map(as_lost, before["store_tool_calls"]))}
        calls = new.conversation("tools").tool_calls()
        assert [call.status for call in calls if new.conversation("tools").claim(call)] == []

        chat = new.conversation("run")
        assert chat.seen(8).exact and {hit.conversation_id for hit in new.search("refund it")} == {"run", "tools"}
        assert chat.append(says()).version == old.conversation("run").info().version + 1
        with pytest.raises(Conflict, match="first"):
            chat.append(user(), key="first")
        chat.switch(chat.branches(8)[0].id)
        assert (chat.summary().text, chat.seen(8).exact, new.check()) == ("It was lost.", True, [])

    # If this fails, make `fill` use the new table or column, so that the comparison above covers it.
    columns = [(name, c.name) for name in before for c in metadata.tables[name].c if c.name not in NOT_CARRIED]
    assert [(name, column) for name, column in columns if not any(row[column] for row in before[name])] == []


def test_the_first_archive_that_a_release_wrote_still_opens(db):
    result = db.import_file(Path(__file__).with_name("archive_1.jsonl"))
    chat = db.conversation("run", owner="ann")

    assert (result.conversations, result.failures, db.check()) == (6, [], [])
    assert (chat.entry("q1").position, chat.entry(8).branches, chat.seen(8).exact) == (1, 2, True)
    assert [one.status for one in chat.tool_calls()] == ["error", "ok", "ok", "waiting", "pending", "ok"]
    assert (chat.children()[0].parent_call, chat.state.get("graph", "bytes")) == ("m10p1", b"\0\xff")


def test_again_it_adds_nothing_and_overwrites_nothing(full, empty):
    empty.import_file(full[1])
    empty.conversation("pruned").append(user("Mine."))
    empty.state(owner="ann").put("memory", "likes", ["window"])
    before = everything(empty)
    result = empty.import_file(full[1])

    assert (result.conversations, result.unchanged, everything(empty)) == (0, 8, before)
    assert len(result.failures) == 1 and "'pruned': it exists, and differs" in result.failures[0]
    assert result.passed_over == {"values of an owner's state that differ from the stored ones": 1}


def test_a_cut_off_or_damaged_archive_is_refused_whole(full, empty, tmp_path):
    data, path = full[1].read_bytes(), tmp_path / "bad.jsonl"
    lines = data.splitlines(keepends=True)
    second = [at for at, line in enumerate(lines) if line.startswith(b'{"conversation"')][1]
    bad = [data[:end] for end in range(40, len(data) - 2, len(data) // 15)]
    bad += [b"".join(lines[:-1]), b"".join(lines[:1] + lines[second:]), b"".join(lines[:20] + lines[21:]), data * 2]
    bad += [data.replace(b"Lisbon", b"Lisboa", 1), data.replace(b"Lisbon", b"Lis\xffon", 1)]
    for content in bad:
        path.write_bytes(content)
        with pytest.raises(InvalidArgument, match=r"bad\.jsonl: the archive is (damaged|cut short)"):
            empty.import_file(path)

    assert empty.conversations() == [] and empty.state(owner="ann").list("memory") == []


def test_from_a_pipe_a_cut_off_archive_leaves_no_half_conversation(full, empty, tmp_path):
    data, pipe = full[1].read_bytes(), tmp_path / "pipe"
    os.mkfifo(pipe)
    writer = threading.Thread(target=pipe.write_bytes, args=[data[: data.index(b'["windows"')]])
    writer.start()
    result = empty.import_file(pipe, format="archive")
    writer.join()

    assert "cut short" in result.failures[0] and empty.check() == []
    assert {info.id for info in empty.conversations()} == {"empty", "odd/ü\u2028", "pruned"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_archive_that_a_shell_has_saved_its_own_way_is_the_same(full, empty, tmp_path, encoding):
    (tmp_path / "saved").write_text(full[1].read_text("utf-8") + "\n", encoding, newline="\r\n")
    empty.import_file(tmp_path / "saved")

    assert everything(empty) == everything(full[0])


def test_under_an_owner_all_of_it_becomes_that_owners(full, db):
    db.import_file(full[1], owner="dee")

    assert [spend.key for spend in db.usage(by="owner")] == ["dee"] and db.check() == []
    assert len(db.tool_calls(owner="dee")) == len(full[0].tool_calls())
    assert (len(db.state(owner="dee").list("memory")), db.state(owner="ann").list("memory")) == (2, [])


def test_under_an_owner_it_cannot_write_into_anothers(full, empty, tmp_path):
    empty.conversation("run", owner="eve").append(task(1))
    child = full[0].conversation("run").children()[0].id
    full[0].export(tmp_path / "child.jsonl", ids=[child])
    full[0].export(tmp_path / "run.jsonl", ids=["run"])
    before = everything(empty)

    def misdirect(about, rows):
        for _, columns in rows if about else ():  # A section of files has no conversation.
            columns |= {"conversation_id": "run"} | ({"owner": "eve"} if "spent_at" in columns else {})

    for name in ("child.jsonl", "run.jsonl"):
        with pytest.raises(NotOwner, match="'run'"):
            empty.import_file(tmp_path / name, owner="dee")
    empty.import_file(rewritten(tmp_path / "run.jsonl", tmp_path / "odd.jsonl", misdirect), owner="dee", id="mine")

    assert empty.erase(owner="dee") == 1 and everything(empty) == before


def test_an_id_renames_a_family_and_a_child_alone_stands_alone(full, empty, tmp_path):
    source, path = full[0], tmp_path / "one.jsonl"
    source.export(path, ids=["run"])
    empty.import_file(path, id="copy")
    helper = empty.conversation("copy").child("helper")

    assert (helper.messages(), helper.info().parent_call) == (task(1, 3), "m10p1")
    assert empty.state(owner="ann").list("memory") == []
    with pytest.raises(InvalidArgument, match="holds several"):
        empty.import_file(full[1], id="all")

    source.export(path, ids=[source.conversation("run").children()[0].id])
    assert empty.import_file(path).passed_over == {"links to a parent that is not here": 1}
    assert len(empty.conversations()) == 2 and empty.check() == []


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda about, rows: rows.append(("ratings", {})), "table 'ratings', which a newer release"),
        (lambda about, rows: about.update(colour="red"), "column 'colour', which a newer release"),
        (lambda about, rows: about.update(metadata="{"), "not valid"),
        (lambda about, rows: about.update(created_at=2**62), "not valid"),
        (lambda about, rows: rows[-1][1].update(body="[", position=2**31), "not valid"),
    ],
)
def test_what_this_release_could_not_keep_or_read_is_refused(empty, tmp_path, change, cause):
    empty.conversation("c").append(user())
    empty.export(tmp_path / "c.jsonl")
    empty.conversation("c").delete()

    with pytest.raises(InvalidArgument, match=cause):
        empty.import_file(rewritten(tmp_path / "c.jsonl", tmp_path / "changed.jsonl", change))
    assert empty.conversations() == []


def test_a_later_version_is_refused_by_name(empty, tmp_path):
    (tmp_path / "next.jsonl").write_text(json.dumps({"transcript-store-archive": 3}))

    with pytest.raises(InvalidArgument, match="newer release"):
        empty.import_file(tmp_path / "next.jsonl")


def test_a_draft_is_left_out(db, empty, tmp_path):
    chat = db.conversation("c")
    chat.append(user())
    with chat.replying("openai-chat") as reply:
        reply.add({"object": "chat.completion.chunk", "choices": [{"index": 0, "delta": {"content": "In Lis"}}]})
        assert chat.draft()
        db.export(tmp_path / "c.jsonl")
    empty.import_file(tmp_path / "c.jsonl")

    assert (empty.conversation("c").messages(), empty.conversation("c").draft(), empty.check()) == ([user()], [], [])


def test_both_ways_can_be_awaited(full, tmp_path):
    db, again = AsyncStore(tmp_path / "new.db", owner=EVERYONE), io.BytesIO()

    assert done(db.import_file(full[1])).conversations == done(db.export(again)) == 9
    assert again.getvalue() == full[1].read_bytes()
    done(db.close())
