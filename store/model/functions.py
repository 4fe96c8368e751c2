"""A Python function as a tool: its definition, and the check of a model's arguments against it."""

import functools
import inspect
import re
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, get_type_hints

import msgspec

from store.errors import InvalidArgument, ToolError
from store.model.json import Json, copied

_LEGAL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
"""What every provider takes."""
_REFERENCE = "#/$defs/"


class Function:
    """Parameters that a `functools.partial` has filled in by name are the host's, and no model can set them."""

    def __init__(self, function: Callable[..., Any], name: str | None = None) -> None:
        self._function = function
        self._plain = plain = function.func if isinstance(function, functools.partial) else function
        self._filled = function.keywords.keys() if isinstance(function, functools.partial) else frozenset[str]()
        self.name: str = name or getattr(plain, "__name__", "")
        body = plain if inspect.isroutine(plain) or inspect.isclass(plain) else type(plain).__call__
        self.is_async = inspect.iscoroutinefunction(body)
        try:
            parameters = inspect.signature(function).parameters.values()
            named = [one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
            self._parameters = [one for one in named if one.name not in self._filled]
            self._takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters)
            self._arguments = _struct_of(self._parameters, _hints_of(self._parameters, body))
        except (TypeError, ValueError, NameError) as error:
            raise self._without_schema(error) from None

    def _without_schema(self, cause: Exception) -> InvalidArgument:
        return InvalidArgument(
            f"The parameters of the tool {self.name!r} have no JSON schema: {str(cause).partition(' - ')[0]}. Annotate "
            "them with JSON's types, dataclasses, enums or msgspec structs, or fill them in with functools.partial."
        )

    def definition(self) -> tuple[str, str, Json]:
        """The name, the description and the schema."""
        if not _LEGAL_NAME.fullmatch(self.name):
            raise InvalidArgument(f"A tool cannot be named {self.name!r}. Use a function with a short, plain name.")
        return self.name, inspect.getdoc(self._plain) or self.name, self.schema()

    def schema(self) -> Json:
        try:
            whole = msgspec.json.schema(self._arguments)
        except (TypeError, ValueError, NameError) as error:
            raise self._without_schema(error) from None
        definitions = whole.pop("$defs")
        schema: Json = _inlined(whole, definitions, ())
        del schema["title"]
        if _REFERENCE in str(schema):  # A type that holds itself.
            schema["$defs"] = {name: held for name, held in definitions.items() if name != self._arguments.__name__}
        return schema

    def bound_to(self, args: Any) -> Callable[[], Any]:
        """Raises `ToolError` with what the model must put right."""
        if not isinstance(args := {} if args in (None, "") else copied(args), dict):
            raise ToolError(f"{self.name} was not run, as its arguments must be one JSON object.")
        names = [one.name for one in self._parameters]
        others = {key: value for key, value in args.items() if key not in names}
        if unknown := [key for key in others if not self._takes_any or key in self._filled]:
            known = ", ".join(names) or "none"
            raise ToolError(f"{self.name} was not run, as it has no argument {unknown[0][:64]!r}. It takes: {known}.")
        try:
            checked = self._converted(args)
        except (msgspec.ValidationError, TypeError) as error:
            raise ToolError(f"{self.name} was not run, as its arguments are wrong. {error}.") from None
        values = dict(zip(names, msgspec.structs.astuple(checked), strict=True))
        by_place = [one for one in self._parameters if one.kind is one.POSITIONAL_ONLY]
        leading = [values[one.name] if one.name in args else one.default for one in by_place]
        by_name = {name: values[name] for name in names[len(by_place) :] if name in args}
        return functools.partial(self._function, *leading, **by_name, **others)

    def _converted(self, args: Json) -> msgspec.Struct:
        try:
            return msgspec.convert(args, self._arguments)
        except msgspec.ValidationError:  # Some models give every number as a float.
            return msgspec.convert(_with_whole_numbers(args), self._arguments)


def _hints_of(parameters: list[inspect.Parameter], body: Callable[..., Any]) -> dict[str, Any]:
    """Of these alone, since the type of the result, or of what the host fills in, may not exist at run time."""
    written = {one.name: one.annotation for one in parameters if one.annotation is not one.empty}
    module = sys.modules.get(getattr(body, "__module__", ""))
    names = getattr(inspect.unwrap(body), "__globals__", None) or getattr(module, "__dict__", {})
    return get_type_hints(SimpleNamespace(__annotations__=written), names, include_extras=True)


def _struct_of(parameters: list[inspect.Parameter], hints: dict[str, Any]) -> type[msgspec.Struct]:
    fields: list[Any] = []
    for one in parameters:
        kind = hints.get(one.name, Any)
        if one.default is one.empty:
            fields.append((one.name, kind))
        else:  # The function applies its own default, so only one that JSON can show is given here.
            fields.append((one.name, kind, one.default if type(one.default) in (str, int, bool) else msgspec.UNSET))
    return msgspec.defstruct("ToolArguments", fields, kw_only=True)


def _inlined(schema: Any, definitions: Json, within: tuple[str, ...]) -> Any:
    """Several providers and local servers follow no references."""
    if isinstance(schema, list):
        return [_inlined(item, definitions, within) for item in schema]
    if not isinstance(schema, dict):
        return schema
    name = schema["$ref"].removeprefix(_REFERENCE) if isinstance(schema.get("$ref"), str) else None
    if name is not None and name not in within:
        beside = {key: value for key, value in schema.items() if key != "$ref"}
        return _inlined(definitions[name] | beside, definitions, (*within, name))
    inlined = {key: _inlined(value, definitions, within) for key, value in schema.items()}
    if isinstance(values := schema.get("enum"), list) and all(isinstance(value, str) for value in values):
        inlined.setdefault("type", "string")
    if isinstance(schema.get("discriminator"), dict) and "anyOf" in schema:  # It names the references.
        del inlined["discriminator"]
    return inlined


def _with_whole_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_whole_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_whole_numbers, value))
    return int(value) if type(value) is float and value.is_integer() else value
