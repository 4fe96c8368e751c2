import io
import json
import os
import stat

import pytest

from store import Message, Store
from tests.cli.conftest import Command


@pytest.fixture
def sqlite_store(on_sqlite):
    with Store(on_sqlite.target) as store:
        yield store


def test_an_owners_export_has_their_branches_and_state(db, cli):
    chat = db.conversation("c", owner="ann")
    chat.append([Message("user", "Where is my bag?"), Message("assistant", "In Oslo.")])
    chat.truncate(1, keep=True)
    db.state(owner="ann").put("profile", "seat", "By the window")
    db.conversation("other", owner="bob").append(Message("user", "Not Ann's."))
    db.export(file := io.StringIO(), owner="ann")

    exported = cli("export", "--owner", "ann")

    assert exported == file.getvalue()
    assert ["In Oslo." in exported, "By the window" in exported, "Not Ann's." in exported] == [True, True, False]


def test_what_an_export_creates_is_for_its_owner_alone(sqlite_store, on_sqlite, tmp_path):
    sqlite_store.conversation("c").append(Message("user", "Where is my bag?"))
    (folder := tmp_path / "out").mkdir()
    mask = os.umask(0)
    try:
        sqlite_store.export(folder / "backup.jsonl")
        on_sqlite("export", "c", "-o", folder / "c.json")
        on_sqlite("export", "--format", "html", "-o", folder / "new" / "pages")
    finally:
        os.umask(mask)

    modes = sorted(stat.S_IMODE(path.stat().st_mode) for path in folder.rglob("*"))
    assert modes == [0o600] * 4 + [0o700] * 2


@pytest.mark.slow
def test_a_long_chain_of_children_is_listed_exported_and_imported(sqlite_store, on_sqlite, tmp_path):
    chat = sqlite_store.conversation("c")
    for _ in range(1_100):
        chat.append(Message("user", "Hand over."))
        chat = chat.child("next")
    (trajectories := tmp_path / "atif.jsonl").write_text(on_sqlite("export", "--format", "atif"))

    assert len(on_sqlite("list", "--limit", 1).splitlines()) > 1_100
    assert json.dumps(on_sqlite.json("list")).count('"child_name": "next"') == 1_100
    assert Command(str(tmp_path / "other.db")).json("import", trajectories)["messages"] == 1_100
    assert "Exported 1,101" in on_sqlite.run("export", "--format", "html", "-o", tmp_path / "pages").stderr


def test_deeply_embedded_trajectories_are_imported_as_a_chain(sqlite_store, tmp_path):
    opening = (
        '{"schema_version": "ATIF-v1.7", "steps": [{"source": "user", "message": "Go."}], "subagent_trajectories": ['
    )
    (path := tmp_path / "trajectory.json").write_text(opening * 300 + "]}" * 300)

    assert sqlite_store.import_file(path).conversations == 300
