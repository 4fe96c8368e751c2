"""The docs' examples run, and the references leave nothing out."""

import ast
import collections
import inspect
import re
import shlex
import shutil
import typing
from pathlib import Path

import pytest
from click.testing import CliRunner

import store
from harness import reference
from harness.scripted_streams import events
from harness.shared import ROOT
from harness.vocabulary import cache_directory
from store.cli import main
from store.database.schema import metadata
from store.render.words import MEANINGS
from tests.cli.conftest import Command
from tests.integrations.test_examples import anthropic_reply
from tests.mock_provider import mock_provider

PAGES = {path.name: path for path in [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]}
START = "start.md"


def text(page):
    return PAGES[page].read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text(page), re.MULTILINE | re.DOTALL)


def model_for(page):
    if page == "openai-agents.md":
        from agents.testing import ScriptedModel, assistant_message

        return ScriptedModel([[assistant_message("In Lisbon.")]] * 2)
    if page == "langchain.md":
        from langchain_core.language_models.fake_chat_models import GenericFakeChatModel

        return GenericFakeChatModel(messages=iter(["In Lisbon."] * 3))
    if page == "adk.md":
        from tests.integrations.adk_runs import Scripted

        return Scripted()
    if page == "strands.md":
        from tests.integrations.agents import strands

        return strands.Scripted(lambda request: strands.reply("In Lisbon."))
    return "test"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)


def slow_if_heavy(page):
    """Some frameworks take many seconds to import."""
    return pytest.param(page, marks=[pytest.mark.slow] if page in {"adk.md", "claude-agent.md", "strands.md"} else [])


@pytest.mark.parametrize("page", [slow_if_heavy(page) for page in PAGES if blocks(page, "python") and page != START])
def test_the_python_examples_run(page, monkeypatch):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(cache_directory()))
    with mock_provider(
        lambda body: events("anthropic", ["In ", "Lisbon."]) if body.get("stream") else anthropic_reply(None, None)
    ) as server:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "none")
        source = "\n".join(blocks(page, "python"))
        requests = len(re.findall(r"\.create[(,]", source))  # Called, or handed to `send`.

        assert "assert " in source or requests
        exec(compile(source, page, "exec"), {"model": model_for(page), "__name__": "example"})
        assert len(server.bodies) == requests


def test_the_newcomers_agent_looks_asks_and_pays(monkeypatch):
    replies = iter([("find_bag", {"tag": "LX-204"}), ("refund", {"euros": 40}), (None, None)])
    with mock_provider(lambda body: anthropic_reply(*next(replies))) as server:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "none")
        exec(compile("\n".join(blocks(START, "python")), START, "exec"), {"model": "test", "__name__": "example"})
    [command] = re.findall(r"`transcript-store (.*?)`", text(START))

    assert len(server.bodies) == 3
    assert "Paid." in CliRunner().invoke(main, shlex.split(command)).output


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "console")])
def test_the_commands_run(page):
    commands = re.findall(r"^\$ transcript-store (.*)", "".join(blocks(page, "console")), re.MULTILINE)

    assert commands
    for line in commands:
        shown = Command("transcripts.db")(*shlex.split(line.partition(" > ")[0], comments=True))

        assert shown.strip() and "matches" not in shown, line


def test_the_schemas_query_runs(target, sql):
    Command(target)("import", "examples/lost-bag.json")

    assert [row[1] for row in sql(*blocks("schema.md", "sql"))] == ["error"]


def anchors(path):
    """The anchors that GitHub makes of a page's headings. A comment in an example is no heading."""
    prose = re.sub(r"^```.*?^```", "", path.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)", text(page)):
        file, _, anchor = link.partition("#")
        path = Path(PAGES[page].parent, file or page)

        assert path.exists(), link
        assert not anchor or anchor in anchors(path), link
    assert page == "README.md" or f"({PAGES[page].relative_to(ROOT)})" in text("README.md")


@pytest.mark.parametrize("path", reference.PAGES, ids=lambda path: path.name)
def test_the_reference_is_current(path):
    assert text(path.name) == reference.rewritten(text(path.name)), "Run `make reference`."


def test_the_reference_has_every_public_name():
    pages = "".join(text(path.name) for path in reference.PAGES)
    names = [*store.__all__, *store.formats.__all__]

    assert [name for name in names if not re.search(rf"(^|`)(formats\.)?{name}\b", pages, re.MULTILINE)] == []


def shape(function):
    parameters = inspect.signature(function).parameters.values()
    return [(each.name, each.kind, each.default is each.empty) for each in parameters if each.name != "self"]


def test_the_references_signatures_are_those_that_python_sees():
    """The reference is made from the source's text, which a decorator or a base class could belie."""
    methods = [
        (f"{kind.__name__}.{name}", method)
        for kind in (store.Store, store.Conversation, store.State)
        for name, method in inspect.getmembers(kind, inspect.isfunction)
        if not name.startswith("_")
    ]
    for name, real in [
        *methods,
        *((name, getattr(store, name)) for name in ("Store", "Policy", "Message", "ToolOutput")),
    ]:
        [entry] = reference.entries(name)
        [shown] = ast.parse("def f(" + entry.partition("(")[2].partition('"""')[0].strip() + ": ...").body
        for argument in ast.walk(shown.args):
            if isinstance(argument, ast.arg):
                argument.annotation = None
        anything = collections.defaultdict(lambda: object, frozenset=frozenset)

        assert shape(eval(f"lambda {ast.unparse(shown.args)}: None", {}, anything)) == shape(real), name


def test_every_command_edit_and_column_is_documented():
    commands = [*main.commands, *(f"db {name}" for name in main.commands["db"].commands)]
    rows = {line.split("`")[1]: line for line in text("schema.md").splitlines() if line.startswith("| `")}

    assert [name for name in commands if not re.search(f"(`|transcript-store ){name}", text("command.md"))] == []
    assert [kind for kind, meaning in MEANINGS.items() if f"| `{kind}` | {meaning} |" not in text("accepting.md")] == []
    assert [c for table in metadata.tables.values() for c in table.c if f"`{c.name}`" not in rows[table.name]] == []


def test_every_option_is_in_its_commands_row():
    rows = {line.split("`")[1].split()[0]: line for line in text("command.md").splitlines() if line.startswith("| `")}
    options = [
        (name, option)
        for name, command in main.commands.items()
        for parameter in command.params
        for option in (*parameter.opts, *parameter.secondary_opts)
        if option.startswith("-")
    ]

    assert options and [(name, option) for name, option in options if not re.search(rf"{option}[` ]", rows[name])] == []


def test_every_note_in_extra_is_documented():
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "store").rglob("*.py"))
    others = {"$defs", "$schema", "$set", "$bookkeeping"}  # JSON Schema's, Gemini CLI's, and a namespace of state.
    notes = set(re.findall(r'"(\$[a-z_]+)"', source)) - others

    assert notes == set(re.findall(r"`(\$[a-z_]+)`", text("extra.md")))


def test_the_types_name_every_edit_and_format():
    assert set(typing.get_args(store.EditKind)) == set(MEANINGS)
    assert typing.get_args(typing.get_args(store.FormatName)[0]) == store.formats.FORMATS
