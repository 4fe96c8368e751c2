import uuid

import pytest

from store import Store, render_html
from tests.page.browsers import Chromium, firefox


@pytest.fixture(scope="module", params=[pytest.param(name, marks=pytest.mark.slow) for name in ("chromium", "firefox")])
def tab(request, tmp_path_factory):
    if request.param == "chromium":
        yield Chromium(request.getfixturevalue("browser").new_page(offline=True))
        return
    with firefox(tmp_path_factory.mktemp("firefox")) as tab:
        yield tab


@pytest.fixture(scope="module")
def local_db(tmp_path_factory):
    with Store(tmp_path_factory.mktemp("page") / "store.db") as db:
        yield db


@pytest.fixture
def run(local_db):
    """An empty conversation on SQLite, for tests that are about the page and not about the database."""
    return local_db.conversation(uuid.uuid4().hex)


@pytest.fixture
def show(tab, run, tmp_path):
    """Appends some messages to ``run``, and opens its page."""

    def show(*messages, at="", width=1000, policy=None):
        if messages:
            run.append(list(messages))
        file = tmp_path / "page.html"
        file.write_text(render_html(run, policy), encoding="utf-8")
        return tab.open(file.as_uri() + at, width)

    return show
