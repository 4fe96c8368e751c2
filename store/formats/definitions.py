"""Tools' definitions: reading them in any provider's spelling, and writing them in another's."""

import re
from typing import Any, NamedTuple

from store.errors import InvalidArgument
from store.formats.codec import Codec
from store.model.json import Json, field, objects

_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema")
_DECLARATIONS = {"functionDeclarations", "function_declarations"}
_CLAUDES_OPTIONS = ("cache_control", "defer_loading", "allowed_callers", "eager_input_streaming", "input_examples")
"""A definition that only lacks Anthropic's ``input_schema`` keeps these."""
_IS_DATED = re.compile(r".+_\d{8}").fullmatch
"""The type of each tool that Anthropic defines."""
_RUN_BY_GOOGLE = re.compile(r"google_\w+|url_context|code_execution|computer_use|mcp_server|retrieval").fullmatch
_RUN_BY_OPENAI = re.compile(
    r"web_search\w*|code_interpreter|image_generation|mcp|computer|computer_use_preview|(local_)?shell|apply_patch"
    r"|custom|namespace"
).fullmatch
"""OpenAI's Responses and Google's Interactions API spell their tools alike, and differ in these types."""


class Definition(NamedTuple):
    name: str
    description: str | None
    schema: Json
    strict: bool | None


def functions_in(tool: Any) -> list[Definition]:
    """A tool that the provider runs or defines has none."""
    if not isinstance(tool, dict):
        return []
    declared = [body for key in _DECLARATIONS for body in objects(tool.get(key))]
    functions = []
    for body in declared or [field(tool, "function") or field(tool, "toolSpec") or tool]:
        schema = next((field(body, key) for key in _SCHEMA_KEYS if key in body), None)
        if (schema is not None or body.get("type", "function") == "function") and isinstance(body.get("name"), str):
            schema = field(schema, "json") if "toolSpec" in tool else schema
            schema = _as_json_schema(schema) if declared and "parameters" in body else schema
            schema = schema or {"type": "object", "properties": {}}
            functions.append(Definition(body["name"], body.get("description"), schema, body.get("strict")))
    return functions


def names_in(tool: Any) -> list[str]:
    """The names under which a model can call it."""
    if functions := functions_in(tool):
        return [function.name for function in functions]
    name = (field(tool, "custom") or tool).get("name") if isinstance(tool, dict) else None
    return [name] if isinstance(name, str) else []


def _as_json_schema(schema: Any) -> Any:
    """Gemini's own kind of schema has its types in capitals, and ``nullable``."""
    if isinstance(schema, list):
        return list(map(_as_json_schema, schema))
    if not isinstance(schema, dict):
        return schema
    converted = {key: _as_json_schema(value) for key, value in schema.items()}
    if isinstance(kind := schema.get("type"), str):
        converted["type"] = [kind.lower(), "null"] if converted.pop("nullable", None) else kind.lower()
    return converted


def _spelling(tool: Json) -> str:
    """Of a function."""
    if not _DECLARATIONS.isdisjoint(tool):
        return "declarations"
    return next((key for key in ("toolSpec", "function", "input_schema", "type") if key in tool), "bare")


def _is_anothers(tool: Json, sample: Json) -> bool:
    """Whether a tool that is no function is plainly not for the provider whose functions are like ``sample``."""
    spelling = _spelling(sample)
    if not isinstance(kind := tool.get("type"), str):
        is_bedrocks = "systemTool" in tool or "cachePoint" in tool
        return spelling != ("toolSpec" if is_bedrocks else "declarations")
    if spelling == "type" and (_RUN_BY_GOOGLE if "strict" in sample else _RUN_BY_OPENAI)(kind):
        return True
    if _IS_DATED(kind) or kind.endswith("toolset"):
        return spelling != "input_schema"
    return spelling not in ("type", "function") and not (spelling == "input_schema" and "name" in tool)


def translated(tools: list[Any], codec: Codec) -> list[Any]:
    """``tools`` as a provider spells them. Those that are in its spelling already stay as they are."""
    wanted = _spelling(sample := codec.write_tool("", "", {}))
    spelled = []
    for number, tool in enumerate(tools):
        functions = functions_in(tool)
        is_openais = functions and wanted == "type" and "strict" in tool and "strict" not in sample
        if (
            functions
            and (is_openais or _spelling(tool) != wanted)
            and not (_spelling(tool) == "declarations" and len(tool) > 1)
        ):
            is_claudes = (_spelling(tool), wanted) == ("bare", "input_schema")
            options = {key: tool[key] for key in _CLAUDES_OPTIONS if is_claudes and key in tool}
            spelled += [_written(function, codec, wanted) | options for function in functions]
        elif isinstance(tool, dict) and (_spelling(tool) == wanted if functions else not _is_anothers(tool, sample)):
            spelled.append(tool)
        else:
            raise InvalidArgument(
                f"Tool {number} cannot be sent as {codec.name}. Only a function or its definition can be translated, "
                "and not a tool that another provider runs. Leave it out."
            )
    return spelled


def _written(function: Definition, codec: Codec, spelling: str) -> Json:
    tool = codec.write_tool(function.name, function.description or function.name, function.schema)
    if function.strict and (spelling in ("function", "toolSpec", "input_schema") or "strict" in tool):
        (field(tool, "function") or field(tool, "toolSpec") or tool)["strict"] = True
    return tool
