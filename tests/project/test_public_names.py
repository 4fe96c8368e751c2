"""The public names are enough: to name what a method returns, and to build the command and the page."""

import ast
import inspect
import re
import typing

import pytest

import store
from harness.shared import ROOT

PUBLIC = {*store.__all__, *store.formats.__all__}
WITHOUT_A_STORE = ("store.model", "store.transfer.output")
"""Helpers that work on values and files alone."""
FOR_THE_WINDOWS_STAGES = {(store.Policy, "settings"), (store.Policy, "counted")}
"""These have no underscore, but the manual does not list them, and so they are private."""


def classes_in(annotation):
    if isinstance(annotation, type) and typing.get_origin(annotation) is None:
        yield annotation
    for argument in annotation if isinstance(annotation, list) else typing.get_args(annotation):
        yield from classes_in(argument)


def is_public(kind, name):
    return name in ("__enter__", "__aenter__") or not (name.startswith("_") or (kind, name) in FOR_THE_WINDOWS_STAGES)


def handed_back(public):
    """The annotations of what a function returns, or of a class's public fields, properties and methods."""
    if inspect.isfunction(public):
        yield typing.get_type_hints(public).get("return")
    elif inspect.isclass(public):
        yield from (hint for name, hint in typing.get_type_hints(public).items() if is_public(public, name))
        for name, member in inspect.getmembers(public):
            if is_public(public, name):
                yield from handed_back(getattr(member, "fget", None) or getattr(member, "func", member))


def test_every_type_that_a_public_name_hands_back_is_exported():
    exported = [getattr(store, name) for name in store.__all__]
    returned = {kind for public in exported for hint in handed_back(public) for kind in classes_in(hint)}
    ours = {kind for kind in returned if kind.__module__.startswith("store.")}

    assert {store.State, store.AsyncState, store.ToolStats, store.CallLink} <= ours
    assert [kind for kind in ours if kind not in [*exported, store.formats.Codec, store.formats.Rules]] == []


def private_uses(source):
    """The private names of the store that it imports, and the private attributes that it reads of other objects."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name.startswith("store."))
        elif isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "store":
            if not node.module.startswith(("store.cli", "store.render", "store.integrations", *WITHOUT_A_STORE)):
                yield from (alias.name for alias in node.names if alias.name not in PUBLIC)
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            yield from re.findall(r"^_[^_].*", node.attr)


@pytest.mark.parametrize("package", ["cli", "render"])
def test_the_command_and_the_page_use_only_public_names(package):
    sources = [path.read_text(encoding="utf-8") for path in (ROOT / "store" / package).rglob("*.py")]

    assert sources and [name for source in sources for name in private_uses(source)] == []


def test_the_templates_read_no_private_attribute():
    templates = [path.read_text(encoding="utf-8") for path in (ROOT / "store/render/templates").glob("*.html")]

    assert templates and re.findall(r"\._\w+", "".join(templates)) == []


def test_private_uses_are_noticed():
    source = "import store.database; from store.database import state; from store import Store; chat._scope; self._id"

    assert sorted(private_uses(source)) == ["_scope", "state", "store.database"]
