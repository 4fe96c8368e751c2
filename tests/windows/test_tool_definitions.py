"""Functions as tools, and definitions in another provider's spelling."""

import dataclasses
import itertools
import socket
from typing import Annotated, Literal

import msgspec
import pytest
from google.genai import types

from store import InvalidArgument, Policy, fit
from store.formats.definitions import functions_in
from store.formats.registry import PROVIDERS
from tests.rules import violations
from tests.samples import user


@dataclasses.dataclass
class Address:
    city: str


class Part(msgspec.Struct):
    parts: "list[Part]"


def ship(
    order: Annotated[int, msgspec.Meta(description="Its number.")], to: Address, by: Literal["air", "sea"] = "sea"
):
    """Send an order."""


def build(part: Part, note: str | None = None): ...


def clock(): ...


def test_a_function_becomes_a_definition():
    address = {"title": "Address", "type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    properties = {
        "order": {"description": "Its number.", "type": "integer"},
        "to": address,
        "by": {"enum": ["air", "sea"], "default": "sea", "type": "string"},
    }
    schema = {"type": "object", "properties": properties, "required": ["order", "to"]}

    [definition] = Policy(900, "anthropic", tools=[ship]).definitions
    assert definition == {"name": "ship", "description": "Send an order.", "input_schema": schema}
    assert list(Policy(900, "anthropic", tools=[build]).definitions[0]["input_schema"]["$defs"]) == ["Part"]


@pytest.mark.parametrize(("source", "target"), list(itertools.product(sorted(PROVIDERS), repeat=2)))
def test_a_definition_crosses_to_every_provider(source, target):
    own = Policy(2000, target, tools=[ship, build, clock])
    crossed = Policy(2000, target, tools=Policy(2000, source, tools=[ship, build, clock]).definitions, ask={"ship"})

    # OpenAI's Responses takes Google's spelling as it is, and that has no word on being strict.
    assert crossed.definitions == own.definitions or (source, target) == ("gemini-interactions", "openai-responses")
    assert violations(target, fit([user()], crossed).request) == []


def test_googles_own_kind_of_schema():
    for definition in Policy(900, "gemini", tools=[ship, build, clock]).definitions:
        types.Tool.model_validate(definition)
    schema = types.Schema(type="OBJECT", properties={"city": types.Schema(type="STRING", nullable=True)})
    tool = types.Tool(function_declarations=[types.FunctionDeclaration(name="find", parameters=schema)])

    [[found]] = map(functions_in, Policy(900, "openai-chat", tools=[tool]).definitions)
    assert found.schema == {"type": "object", "properties": {"city": {"type": ["string", "null"]}}}


@pytest.mark.parametrize(
    ("tool", "takers"),
    [
        ({"type": "web_search_20250305", "name": "web_search"}, {"anthropic"}),
        ({"googleSearch": {}}, {"gemini"}),
        ({"systemTool": {"name": "nova_grounding"}}, {"bedrock"}),
        ({"type": "web_search"}, {"openai-responses", "openai-chat"}),
    ],
)
def test_a_tool_that_another_provider_runs_is_refused(tool, takers):
    for format in takers:
        assert Policy(900, format, tools=[tool]).definitions == [tool]
    for format in PROVIDERS - takers:
        with pytest.raises(InvalidArgument, match="translated"):
            Policy(900, format, tools=[tool])


def listen(on: socket.socket): ...


def unknown(what: "Missing"): ...  # noqa: F821


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": [listen]}, "'listen' have no JSON schema"),
        ({"tools": [unknown]}, "'unknown' have no JSON schema"),
        ({"tools": [lambda: 1]}, "cannot be named"),
        ({"tools": [ship, {"name": "ship", "input_schema": {}}]}, "Two tools are named 'ship'"),
        ({"tools": [ship], "ask": {"shop"}}, "ask has 'shop'"),
        ({"tools": [ship], "ask": "ship"}, "set of tools"),
        ({"repeatable": {"ship"}}, "repeatable has 'ship'"),
    ],
)
def test_a_wrong_tool_is_refused_when_the_policy_is_made(options, cause):
    with pytest.raises(InvalidArgument, match=cause):
        Policy(900, "anthropic", **options)


def test_a_copy_of_a_policy_keeps_its_functions():
    copy = dataclasses.replace(Policy(900, "anthropic", tools=[ship], ask={"ship"}), format="gemini")

    assert (list(copy.functions), copy.ask, list(copy.definitions[0])) == (["ship"], {"ship"}, ["functionDeclarations"])
