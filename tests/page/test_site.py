"""A folder of pages."""

import re

import pytest

from store import NotOwner, Policy
from store.render.page import file_name, write_site
from tests.page.reading import plain
from tests.page.runs import with_everything
from tests.samples import prose, system, task, user


def links(folder):
    pages = [path.read_text(encoding="utf-8") for path in folder.iterdir()]
    return {name for page in pages for name in re.findall(r'href="([^"#]+\.html)', page)}


def names(folder):
    return {path.name for path in folder.iterdir()}


def test_any_id_gets_a_safe_file_of_its_own(db, tmp_path):
    ids = ["index", "../up", "/etc/x", "a", "A", "CON", "..", "日本語", "x" * 200, "x" * 201, 'a"><b>#?%20', "-rf"]
    for number, id in enumerate(ids):
        db.conversation(id).append(user(f"number {number}."))
    folder = tmp_path / "new" / "site"

    assert write_site(db, ids, folder) == len(ids)
    assert names(folder) == links(folder) and len({name.lower() for name in names(folder)}) == len(ids) + 1
    for number, id in enumerate(ids):
        assert re.fullmatch(r"[a-z0-9][a-z0-9-]{1,80}\.html", file_name(id))
        assert f"number {number}." in (folder / file_name(id)).read_text(encoding="utf-8")
    assert '"><b>#' not in (folder / "index.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(("given", "written"), [([0], 3), ([0, 1, 2, 0], 3), ([2, 1, 0], 3), ([2, 1], 2), ([2], 1)])
def test_children_come_along_once_and_no_link_leads_nowhere(local_db, run, tmp_path, given, written):
    family = [run, run.child("a"), run.child("a").child("b")]

    assert write_site(local_db, [family[at].id for at in given], tmp_path) == written
    assert names(tmp_path) == links(tmp_path)
    assert sum('rel="up"' in path.read_text(encoding="utf-8") for path in tmp_path.iterdir()) == written - 1


def test_each_page_is_written_before_the_next_conversation_is_asked_for(local_db, run, tmp_path):
    def ids():
        yield run.id
        assert names(tmp_path) == {file_name(run.id)}

    assert write_site(local_db, ids(), tmp_path) == 1


def test_the_index_adds_up_failures_tokens_and_cost(local_db, run, tmp_path):
    write_site(local_db, [with_everything(run).id], tmp_path)
    tokens = run.info().tokens + run.children()[0].tokens
    index = " ".join(plain((tmp_path / "index.html").read_text(encoding="utf-8")).split())

    assert f"2 conversations · 2 failures · 1 loop · {tokens:,} tokens · at least $0.0025" in index


def test_the_index_lists_the_pages_that_are_in_the_folder_and_no_other_file(local_db, run, tmp_path):
    run.append(user("half a \ud83d"))
    run.update(title='"\ud83d' * 100)
    write_site(local_db, [run.id, run.child("a").id, run.child("b").id], tmp_path)
    (tmp_path / file_name(run.child("a").id)).rename(tmp_path / "copy.html")
    (tmp_path / "broken.html").write_text('<meta name="index-row" content="{">')
    (tmp_path / "folder.html").mkdir()

    assert write_site(local_db, [run.child("b").id], tmp_path) == 1
    index = (tmp_path / "index.html").read_text(encoding="utf-8")
    assert re.findall(r'href="([^"#]+\.html)', index) == [file_name(run.id), file_name(run.child("b").id)]
    assert 'rel="up"' in (tmp_path / file_name(run.child("b").id)).read_text(encoding="utf-8")


def test_a_window_that_cannot_fit_is_named_on_its_page_and_stops_nothing(local_db, run, tmp_path):
    run.append([system(prose(900)), user()])
    (child := run.child("a")).append(task(20))
    write_site(local_db, [run.id], tmp_path, Policy(400, "anthropic"))

    assert "No window fits" in (tmp_path / file_name(run.id)).read_text(encoding="utf-8")
    assert "of 400 tokens" in (tmp_path / file_name(child.id)).read_text(encoding="utf-8")


def test_it_refuses_another_owner(db, tmp_path):
    db.conversation("c", owner="ann").append(user())

    with pytest.raises(NotOwner):
        write_site(db, ["c"], tmp_path / "site", owner="bob")
    assert names(tmp_path / "site") == set()
