import ast
import graphlib
import re
import tomllib

import pytest

import store
from harness.shared import ROOT

LAYERS = [
    {"errors", "tokens"},
    {"model"},
    {"formats", "counters"},
    {"window"},
    {"database"},
    {"log"},
    {"loop"},
    {"transfer"},
    {"api"},
    {"render"},
    {"integrations"},
    {"cli"},
    {"__init__", "__main__"},
]
LEVELS = {name: level for level, names in enumerate(LAYERS) for name in names}


def imports(folder="store"):
    """Each module's package, with each name that it imports."""
    for path in (ROOT / folder).rglob("*.py"):
        package = path.relative_to(ROOT / folder).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                for alias in node.names:
                    yield package, f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")


def test_imports_point_down():
    ours = [(package, name[1]) for package, name in imports() if name[0] == "store"]
    # The integrations and the command stand on the public names, as anyone else's would.
    ours = [pair for pair in ours if not (pair[0] in ("integrations", "cli") and pair[1] in store.__all__)]

    assert ours and [pair for pair in ours if pair[0] != pair[1] and LEVELS[pair[0]] <= LEVELS[pair[1]]] == []


def test_only_the_database_and_the_log_use_a_driver_or_build_sql():
    using = [(package, name) for package, name in imports() if name[0] in ("sqlalchemy", "sqlite3", "psycopg")]
    using.remove(("transfer", ["sqlite3"]))  # Some tools keep their sessions in SQLite files.

    assert {package for package, name in using if name[-1] not in ("AsyncEngine", "AsyncConnection")} == {
        "database",
        "log",
    }


@pytest.mark.parametrize(
    ("folder", "barred"),
    [
        ("tests", {"benchmarks"}),
        ("benchmarks", {"tests", "pytest"}),
        ("harness", {"tests", "benchmarks", "pytest"}),
        ("store", {"tests", "benchmarks", "harness"}),
    ],
)
def test_the_tests_and_the_benchmarks_share_only_the_harness(folder, barred):
    imported = {name[0] for _, name in imports(folder)}

    assert imported and imported & barred == set()


def test_every_package_is_in_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in (ROOT / "store").rglob("__init__.py")}

    assert found <= set(listed)
    assert {name.partition(".")[0] for name in listed} == {"store"}


def test_no_modules_import_each_other_in_a_circle():
    paths = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in (ROOT / "store").rglob("*.py")}
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}
    graph = {name: set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            for alias in node.names if isinstance(node, ast.ImportFrom) else ():
                graph[name] |= {next((one for one in (f"{node.module}.{alias.name}", node.module) if one in paths), "")}

    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > len(paths)


def test_the_model_and_the_estimate_name_no_provider():
    for path in [*(ROOT / "store/model").glob("*.py"), *(ROOT / "store/tokens").glob("*.py")]:
        assert not re.search("anthropic|gemini|openai-|claude|bedrock", path.read_text(encoding="utf-8"), re.I), path


def test_no_two_classes_share_a_name():
    trees = [ast.parse(path.read_text(encoding="utf-8")) for path in (ROOT / "store").rglob("*.py")]
    names = [node.name for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]

    assert names and sorted({name for name in names if names.count(name) > 1}) == []
