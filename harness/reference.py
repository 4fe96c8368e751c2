"""Writes the signatures in the reference pages from the package's source.

python -m harness.reference

A page has a comment such as ``<!-- Store fit formats.read -->`` before each ``pyi`` block, which names what goes in it.
The source is parsed, so the types read as they were written, and no framework is needed.
"""

import ast
import re
import textwrap
from collections.abc import Iterator
from functools import cache

from harness.shared import ROOT
from store.model.text import REPLACEMENT

PAGES = [ROOT / "docs" / name for name in ("api.md", "anda.md", "adding-a-format.md")]
_BLOCK = re.compile(r"^(<!-- ([\w. ]+) -->\n```pyi\n).*?^```$", re.MULTILINE | re.DOTALL)
_WIDTH, _INDENT = 120, "    "
_PLAINER = {
    "builtins.": "",
    "cast(Any, list)()": "[]",
    "list()": "[]",
    "_TextOrParts": "str | list[Part]",
    "REPLACEMENT": repr(REPLACEMENT),
    "'": '"',
}


@cache
def _statements(module: str) -> list[ast.stmt]:
    path = ROOT / module.replace(".", "/")
    return ast.parse((path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text("utf-8")).body


def _name(node: ast.stmt) -> str:
    match node:
        case ast.ClassDef() | ast.FunctionDef() | ast.AsyncFunctionDef():
            return node.name
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return name
    return ""


def _definition(module: str, name: str) -> tuple[str, ast.stmt] | None:
    """Follows the package's imports to the module that defines ``name``."""
    for node in reversed(_statements(module)):
        if _name(node) == name:
            return module, node
        is_ours = isinstance(node, ast.ImportFrom) and node.module.startswith("store.")
        if is_ours and name in (alias.name for alias in node.names):
            return _definition(node.module, name)
    return None


def _plain(code: str) -> str:
    for spelling, plainer in _PLAINER.items():
        code = code.replace(spelling, plainer)
    return code


def _wrapped(pieces: list[str], indent: str) -> str:
    """Joins the pieces with commas, and breaks lines only between them."""
    text = ", ".join(_plain(piece).replace(" ", "\0") for piece in pieces)
    lines = textwrap.wrap(text, _WIDTH - len(indent), break_long_words=False, break_on_hyphens=False)
    return f"\n{indent}".join(lines).replace("\0", " ")


def _docstring(node: ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef) -> str:
    """Its first paragraph."""
    text = (ast.get_docstring(node) or "").partition("\n\n")[0].replace("``", "`")
    lines = textwrap.wrap(f'"""{text}"""', _WIDTH - len(_INDENT)) if text else []
    return "".join(f"\n{_INDENT}{line}" for line in lines)


def _parameter(argument: ast.arg, default: ast.expr | None = None, star: str = "") -> str:
    annotation = f": {ast.unparse(argument.annotation)}" if argument.annotation else ""
    return f"{star}{argument.arg}{annotation}" + (f" = {ast.unparse(default)}" if default else "")


def _parameters(arguments: ast.arguments) -> list[str]:
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [*[None] * (len(positional) - len(arguments.defaults)), *arguments.defaults]
    parameters = list(map(_parameter, positional, defaults))
    if arguments.posonlyargs:
        parameters.insert(len(arguments.posonlyargs), "/")
    if arguments.vararg or arguments.kwonlyargs:
        parameters.append(_parameter(arguments.vararg, star="*") if arguments.vararg else "*")
    parameters += map(_parameter, arguments.kwonlyargs, arguments.kw_defaults)
    parameters += [_parameter(arguments.kwarg, star="**")] if arguments.kwarg else []
    return [parameter for parameter in parameters if parameter != "self"]


def _returned(node: ast.FunctionDef | ast.AsyncFunctionDef) -> str:
    return ast.unparse(node.returns).strip("'") if node.returns else "None"


def _is_property(node: ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
    return any(ast.unparse(decorator).endswith("property") for decorator in node.decorator_list)


def _function(node: ast.FunctionDef | ast.AsyncFunctionDef, name: str) -> str:
    returns = _returned(node)
    if _is_property(node):
        return f"{name}: {returns}{_docstring(node)}"
    awaited = "async " * isinstance(node, ast.AsyncFunctionDef)
    return _call(awaited + name, _parameters(node.args), f" -> {returns}" * (returns != "None")) + _docstring(node)


def _call(name: str, parameters: list[str], ending: str = "") -> str:
    pieces = parameters or [""]
    pieces[0] = f"{name}({pieces[0]}"
    pieces[-1] += f"){ending}"
    return _wrapped(pieces, _INDENT * 2)


def _fields(module: str, node: ast.ClassDef, *, with_defaults: bool) -> list[str]:
    """A record's fields. Those that it inherits are keywords, and come last."""
    fields = ["*"] if "kw_only=True" in map(ast.unparse, node.keywords) and with_defaults else []
    for field in node.body:
        if not isinstance(field, ast.AnnAssign):
            continue
        name, annotation, default = _name(field), ast.unparse(field.annotation), _default(field.value)
        if annotation == "KW_ONLY":
            fields += ["*"] * with_defaults
        elif not (name.startswith("_") or annotation.startswith("ClassVar") or "init=False" in default):
            fields.append(f"{name}: {annotation}" + f" = {default}" * bool(default and with_defaults))
    for base_module, parent in _parents(module, node):
        fields += _fields(base_module, parent, with_defaults=with_defaults)
    return list(dict.fromkeys(fields))


def _parents(module: str, node: ast.ClassDef) -> Iterator[tuple[str, ast.ClassDef]]:
    for base in node.bases:
        match _definition(module, ast.unparse(base)):
            case (base_module, ast.ClassDef() as parent):
                yield base_module, parent


def _methods(module: str, node: ast.ClassDef) -> dict[str, ast.FunctionDef | ast.AsyncFunctionDef]:
    """Its own, and then those of a private parent, which has no entry of its own."""
    methods = {child.name: child for child in node.body if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef)}
    for base_module, parent in _parents(module, node):
        methods |= _methods(base_module, parent) | methods if parent.name.startswith("_") else {}
    return methods


def _default(value: ast.expr | None) -> str:
    for keyword in value.keywords if isinstance(value, ast.Call) else ():
        if keyword.arg in ("default", "default_factory") and "init=False" not in ast.unparse(value or keyword):
            return ast.unparse(keyword.value) + "()" * (keyword.arg == "default_factory")
    return ast.unparse(value) if value else ""


def entries(path: str) -> Iterator[str]:
    """A class gives its constructor. After it, name one method, ``all`` its public ones, or a result's ``fields``."""
    *packages, name = path.split(".")
    member = None
    if packages and packages[-1][0].isupper():
        name, member = packages.pop(), name
    definition = _definition(".".join(["store", *packages]), name)
    if definition is None:
        raise LookupError(f"The reference names {path}, which the package does not define.")
    module, node = definition
    if isinstance(node, ast.FunctionDef):
        yield _function(node, path)
    elif not isinstance(node, ast.ClassDef):
        yield _wrapped(ast.unparse(node).replace(": TypeAlias", "").split(", "), _INDENT * 2)
    else:
        methods = _methods(module, node)
        public = [method for name, method in methods.items() if not name.startswith("_")]
        if member == "all":
            yield from (_function(method, method.name) for method in public)
        elif member == "fields":
            properties = [method for method in public if _is_property(method)]
            computed = [f"{method.name}: {_returned(method)}" for method in properties]
            yield _call(name, _fields(module, node, with_defaults=False) + computed)
        elif member:
            yield _function(methods[member], f"{name}.{member}")
        elif "__init__" in methods:
            yield _call(path, _parameters(methods["__init__"].args)) + _docstring(node)
        else:
            yield _call(path, _fields(module, node, with_defaults=True)) + _docstring(node)


def rewritten(page: str) -> str:
    def block(match: re.Match[str]) -> str:
        shown = [entry for path in match[2].split() for entry in entries(path)]
        return match[1] + "\n".join(shown) + "\n```"

    return _BLOCK.sub(block, page)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(rewritten(path.read_text("utf-8")), "utf-8")
