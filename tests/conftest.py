"""One suite for every database: a test that asks for ``target``, ``db`` or ``chat`` runs on each."""

import faulthandler
import os
import shutil
import signal
import sys
import uuid
from contextlib import ExitStack, closing, nullcontext
from functools import cache

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers
from sqlalchemy import create_engine, text

from harness.missing import missing
from harness.offline import go_offline
from harness.servers import Postgres, own_schema, postgres_binaries
from harness.shared import UNRECORDED
from store import EVERYONE, Store
from store.database.targets import url_of
from tests.schemas import Schemas
from tests.traffic import traffic_named

go_offline()
# A suite that is started in the background ignores SIGINT, and so would every program that a test starts. A handler
# that does nothing is the same to this process, but is not inherited.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, lambda number, frame: None)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.register_profile("long", settings.get_profile("seeded"), derandomize=False, max_examples=4000)
settings.load_profile("seeded")
# Hypothesis also draws constants from whichever of our modules are loaded. That would make the cases of a seeded test
# depend on the tests that ran before it.
providers.is_local_module_file = lambda path: False

_POSTGRES_URL, _CITUS_URL = "STORE_TEST_POSTGRES_URL", "STORE_TEST_CITUS_URL"
BACKENDS = ["sqlite", "postgresql", *(["citus"] if os.environ.get(_CITUS_URL) else [])]
collect_ignore = [] if "citus" in BACKENDS else ["durability/test_citus.py"]
_STDERR = pytest.StashKey[int]()


def pytest_configure(config):
    config.stash[_STDERR] = os.dup(sys.__stderr__.fileno())  # During a test, the usual one is captured.
    if config.option.markexpr == "not slow":
        return
    # Parallel workers inherit the variable, and so share the server.
    if not os.environ.get(_POSTGRES_URL) and postgres_binaries():
        server = Postgres(fsync="off", max_connections=300)
        config.add_cleanup(server.close)
        os.environ[_POSTGRES_URL] = server.url


def pytest_ignore_collect(collection_path, config):
    """A quick run does not import a module that is slow as a whole, since its framework alone takes seconds."""
    is_skippable = config.option.markexpr == "not slow" and collection_path.suffix == ".py"
    return True if is_skippable and b"\npytestmark = pytest.mark.slow\n" in collection_path.read_bytes() else None


@pytest.hookimpl(tryfirst=True)
def _needs_recordings_that_do_not_exist(item):
    given = item.callspec.params if hasattr(item, "callspec") else {}
    sources = [value for key in ("traffic", "source", "provider", "format") if isinstance(value := given.get(key), str)]
    return "recorded" in sources and UNRECORDED in sources


def pytest_collection_modifyitems(items):
    """A test that needs a server, a browser or the recordings is slow without saying so."""
    items[:] = [item for item in items if not _needs_recordings_that_do_not_exist(item)]
    for item in items:
        given = item.callspec.params.values() if hasattr(item, "callspec") else ()
        needs = {*item.fixturenames, *(value for value in given if isinstance(value, str))}
        if needs & {"postgresql", "citus", "postgres_target", "own_server", "browser", "recorded"}:
            item.add_marker(pytest.mark.slow)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown(item):
    """A failure cancels both time limits, in case a debugger starts. The fixtures must still end."""
    if seconds := float(item.config.getini("faulthandler_timeout")):
        faulthandler.dump_traceback_later(seconds, exit=True, file=item.config.stash[_STDERR])


def _server(backend):
    url = os.environ.get(_CITUS_URL if backend == "citus" else _POSTGRES_URL)
    return url or missing(f"PostgreSQL (its binaries, or {_POSTGRES_URL})")


def empty_database(backend, directory):
    """A context with the path or URL of a database that has no tables yet."""
    return nullcontext(str(directory / "store.db")) if backend == "sqlite" else own_schema(_server(backend))


@pytest.fixture(scope="session")
def ready_database(tmp_path_factory):
    """Like `empty_database`, but with the store's tables, which on Citus are sharded. It is quicker than migrating."""
    Store(empty_file := tmp_path_factory.mktemp("empty") / "store.db").close()
    with ExitStack() as servers:

        @cache
        def schemas(backend):
            return servers.enter_context(closing(Schemas(_server(backend), sharded=backend == "citus")))

        def ready(backend, directory):
            if backend == "sqlite":
                return nullcontext(str(shutil.copyfile(empty_file, directory / "store.db")))
            return schemas(backend).lend()

        yield ready


@pytest.fixture(scope="session", params=BACKENDS)
def backend(request):
    return request.param


def _has_tables(request):
    return "db" in request.fixturenames and not request.node.get_closest_marker("new_database")


@pytest.fixture
def target(request, backend, ready_database, tmp_path):
    """The path or URL of the database of ``db``. In a test without that, it has no tables yet."""
    with (ready_database if _has_tables(request) else empty_database)(backend, tmp_path) as target:
        yield target


@pytest.fixture
def postgres_target(tmp_path):
    with empty_database("postgresql", tmp_path) as target:
        yield target


@pytest.fixture
def db(request, backend, target):
    """A store of the test's own, on ``target``."""
    with Store(target, owner=EVERYONE) as db:
        if backend == "citus" and not _has_tables(request):
            db.distribute()
        yield db


@pytest.fixture(scope="session")
def common_db(backend, ready_database, tmp_path_factory):
    with ready_database(backend, tmp_path_factory.mktemp("common")) as target, Store(target, owner=EVERYONE) as db:
        yield db


@pytest.fixture(scope="session")
def new_chat(common_db):
    """Makes empty conversations, in a store that other tests use too."""
    return lambda: common_db.conversation(uuid.uuid4().hex)


@pytest.fixture
def chat(new_chat):
    return new_chat()


@pytest.fixture(params=["made-up", "recorded"])
def traffic(request):
    """Has ``cases(provider)``, each a request and its response, and whole ``runs()``."""
    return traffic_named(request.param)


@pytest.fixture
def engine(target):
    """A host's own engine on ``target``."""
    url = url_of(target)
    engine = create_engine(url.set(drivername="postgresql+psycopg") if url.drivername == "postgresql" else url)
    yield engine
    engine.dispose()


@pytest.fixture
def sql(engine):
    """Runs SQL behind the store's back."""

    def run(statement, **values):
        with engine.begin() as connection:
            result = connection.execute(text(statement), values) if values else connection.exec_driver_sql(statement)
            return [tuple(row) for row in result] if result.returns_rows else None

    return run


@pytest.fixture
def own_server():
    """A PostgreSQL that the test may crash."""
    if not postgres_binaries():
        missing("PostgreSQL's binaries")
    with Postgres() as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright  # It is slow to import, and few tests need it.

    path = shutil.which("chromium") or shutil.which("chromium-browser") or missing("Chromium")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=[*quiet, "--no-first-run"])
        yield browser
        browser.close()
