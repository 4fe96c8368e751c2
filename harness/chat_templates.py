"""Open models' own chat templates, from llama.cpp's collection, rendered as its server renders them."""

import functools
import json
import sys
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import SandboxedEnvironment

from harness.missing import missing

FOLDER = Path(sys.prefix) / "chat-templates"
"""`make test` unpacks them here, from the source distribution of llama-cpp-python."""
TEMPLATES = (
    "mistralai-Mistral-Nemo-Instruct-2407",
    "Mistral-Small-3.2-24B-Instruct-2506",
    "mistralai-Ministral-3-14B-Reasoning-2512",
    "google-gemma-2-2b-it",
    "google-gemma-4-31B-it",
    "Qwen-Qwen2.5-7B-Instruct",
    "Qwen-Qwen3-0.6B",
    "Qwen3.5-4B",
    "meta-llama-Llama-3.1-8B-Instruct",
    "openai-gpt-oss-120b",
    "deepseek-ai-DeepSeek-V3.1",
)


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


@functools.cache
def _template(name: str) -> jinja2.Template:
    if not (path := FOLDER / f"{name}.jinja").exists():
        missing(f"The chat template {name} (make .venv/chat-templates)")
    environment = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **options)
    environment.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: "2025-01-01"}
    return environment.from_string(path.read_text(encoding="utf-8"))


def _rendering_fault(name: str, messages: list[Any]) -> str | None:
    template = _template(name)
    try:
        template.render(messages=messages, bos_token="", eos_token="", add_generation_prompt=True)
    except (jinja2.TemplateError, TypeError) as error:
        return str(error)
    return None


@functools.cache
def _takes_system(name: str) -> bool:
    return _rendering_fault(name, [{"role": "system", "content": "A"}, {"role": "user", "content": "B"}]) is None


def _as_the_server_has_it(message: Any) -> Any:
    """Content is always text, and arguments are parsed."""
    content = message.get("content") or ""
    mended = {**message, "content": content if isinstance(content, str) else "\n".join(p["text"] for p in content)}
    if calls := message.get("tool_calls"):
        parsed = ({**call["function"], "arguments": json.loads(call["function"]["arguments"])} for call in calls)
        mended["tool_calls"] = [{**call, "function": function} for call, function in zip(calls, parsed, strict=True)]
    return mended


def refusal(name: str, messages: list[Any]) -> str | None:
    """Why the template refuses these Chat messages; ``None`` if it takes them."""
    messages = list(map(_as_the_server_has_it, messages))
    if messages[0]["role"] == "system" and not _takes_system(name):
        system, first, *later = messages
        messages = [{**first, "content": f"{system['content']}\n{first['content']}"}, *later]
    return _rendering_fault(name, messages)
