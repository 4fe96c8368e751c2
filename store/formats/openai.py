"""What OpenAI's two APIs share: how they spell files, citations, errors and usage, and how the models count."""

import math
import re
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from msgspec.structs import replace

from store.formats.claude import takes_prefill
from store.formats.codec import bill_of, count_of, usage_of
from store.formats.content import ImageLimit, first_text, guess_type, read_base64, read_url, write_base64, write_url
from store.formats.extras import note, noted
from store.formats.rules import Limits, Rates, Rules, as_signatures, version_in
from store.model.json import Json, field, objects
from store.model.message import Message, Usage
from store.model.parts import Citation, File, FileData, InlineData, Part, Text, ToolCall, ToolOutput, facts_of
from store.tokens.media import MediaRates, tiled_image

REASONING_TEXTS = ("reasoning_content", "reasoning", "reasoning_text")
"""The keys under which the servers that copy the Chat API give reasoning as text."""
REASONING_LISTS = ("reasoning_details", "thinking_blocks")
"""The keys under which OpenRouter and LiteLLM list it. Their entries can be signed or encrypted."""
REASONING_FIELDS = ("text", "summary", "thinking")
"""The keys that can hold the text of such an entry."""
_CACHE_READS = (
    "cached_tokens",
    "prompt_cache_hit_tokens",  # DeepSeek
    "num_cached_tokens",  # Mistral
    "cache_read_input_tokens",  # Databricks, LiteLLM and Perplexity
    "cached_prompt_text_tokens",  # xAI
)
_CACHE_WRITES = ("cache_write_tokens", "cache_creation_input_tokens", "cache_creation_tokens")


def read_file(body: Json) -> File | None:
    """The part for ``file_data``, ``file_id`` or ``file_url``."""
    mime_type = guess_type(body.get("filename"))
    file: File | None
    if isinstance(data := body.get("file_data"), str):
        if data.startswith("data:"):
            file = read_url(data)
        elif file := read_base64(mime_type or "application/octet-stream", data):
            file = noted(file, {"$bare": True})
    elif isinstance(body.get("file_id"), str):
        file = FileData(body["file_id"], mime_type, extra={"$id": True})
    else:
        file = read_url(body.get("file_url"))
    return noted(file, {"$file": True}) if file else None


def write_file(file: File) -> Json:
    if isinstance(file, FileData):
        return {"file_id" if note(file, "$id") else "file_url": file.file_uri}
    body = {"file_data": write_base64(file) if note(file, "$bare") else write_url(file)}
    return body if note(file, "$file") else {"filename": "document.pdf", **body}


def read_annotation(annotation: Json) -> Citation:
    """Chat nests the fields under the annotation's type, and Responses does not."""
    body = field(annotation, str(annotation.get("type"))) or annotation
    uri = first_text(body, "url")
    resource_id = first_text(body, "file_id") or uri
    return Citation(resource_id, first_text(body, "title", "filename") or resource_id, uri)


def read_bill(response: Json, sent: str, received: str) -> Message:
    """``sent`` and ``received`` are the keys of the totals."""
    usage = _usage(field(response, "usage"), sent, received)
    return bill_of(model=response.get("model"), response_id=response.get("id"), usage=usage)


def _usage(usage: Json, sent: str, received: str) -> Usage | None:
    """The servers that copy OpenAI each add keys of their own."""
    if not usage:
        return None
    inputs, outputs = field(usage, f"{sent}_details"), field(usage, f"{received}_details")

    def first(*keys: str) -> int:
        return count_of(next(filter(None, [*map(inputs.get, keys), *map(usage.get, keys)]), None))

    read, written = first(*_CACHE_READS), first(*_CACHE_WRITES)
    input_tokens, output_tokens = count_of(usage.get(sent)), count_of(usage.get(received))
    # Only the total has the reasoning of Grok and of Gemini, and at some gateways Claude's cached tokens.
    uncounted = max(0, count_of(usage.get("total_tokens")) - input_tokens - output_tokens) if input_tokens else 0
    if read + written > input_tokens or uncounted == read + written:
        input_tokens, uncounted = input_tokens + read + written, max(0, uncounted - read - written)
    if "citation_tokens" in usage:  # Perplexity leaves these out of its total too.
        uncounted = first("citation_tokens") + first("reasoning_tokens")
    searches = field(field(usage, "tool_calls_details"), "search_web").get("invocation")
    return usage_of(
        *(input_tokens, output_tokens + uncounted, read, written),
        cache_write_1h_tokens=field(inputs, "cache_creation_token_details").get("ephemeral_1h_input_tokens"),
        input_audio_tokens=inputs.get("audio_tokens"),
        input_image_tokens=inputs.get("image_tokens"),
        output_audio_tokens=outputs.get("audio_tokens"),
        output_image_tokens=outputs.get("image_tokens"),
        web_searches=searches or usage.get("num_search_queries"),
    )


def error_text(output: ToolOutput, text: str) -> str:
    """Neither API has a flag for a failed call, so the text says so."""
    return f"Error: {text}" if output.is_error and text[:5].lower() != "error" else text


# The models, and how they count.

_NAMED_PLAINLY = ("claude", "gemini", "gemma", "qwen", "llama", "glm", "kimi", "grok", "sonar", "minimax")
# The first match wins, since a distilled model's name gives its teacher before its base model.
_FAMILIES = {
    "deepseek": "deepseek",
    "mistral": r"(mi[sx]|minis|magis|devs|codes|pix|vox)tral",
    "gpt-oss": "gpt-oss",
    "gpt": r"gpt-?\d|chatgpt|(^|[/:])o\d(-|$)",
    **{name: name for name in _NAMED_PLAINLY},
}


@lru_cache(maxsize=256)
def family_of(model: str | None) -> str | None:
    """``None`` for a name that tells nothing, such as that of a deployment."""
    return next((name for name, pattern in _FAMILIES.items() if re.search(pattern, model or "", re.IGNORECASE)), None)


_PATCH_SIDE, _MOST_PATCHES = 32, 1_536
_TOKENS_A_PATCH = 1.2
_AROUND_TOOLS, _AROUND_A_TOOL = 12, 6
_BUILT_IN_TOOLS = {"image_generation": 2_200, "tool_search": 300}
"""The tokens of OpenAI's own description of each tool. The request holds only the tool's name."""


def _patches(width: int, height: int) -> int:
    return math.ceil(width / _PATCH_SIDE) * math.ceil(height / _PATCH_SIDE)


def _patched_image(tokens_a_patch: float, width: int, height: int) -> int:
    return math.ceil(min(_MOST_PATCHES, _patches(width, height)) * tokens_a_patch)


def _image_of_4o_mini(width: int, height: int) -> int:
    """Its images cost as much as gpt-4o's while its tokens cost a thirty-third, so an image counts 33 times as many."""
    return round(tiled_image(width, height) * 100 / 3)


_IMAGES: dict[str, Callable[[int, int], int]] = {
    "gpt-4o-mini": _image_of_4o_mini,
    r"gpt-[\d.]+-mini": partial(_patched_image, 1.62),
    r"gpt-[\d.]+-nano": partial(_patched_image, 2.46),
    "o4-mini": partial(_patched_image, 1.72),
}


class OpenAIRules(Rules):
    """What holds for both APIs."""

    rates = Rates(request=3)
    limits = Limits(images=1_500, request_bytes=512 * 10**6, pdf_bytes=50 * 10**6, text=10 * 2**20, arguments=2**20)
    image_limit = ImageLimit(15_000_000)  # Its data URL may have 20 MB.
    takes_plain = (Text, ToolCall, ToolOutput)
    joins_outputs = False

    def __init__(self, name: str, model: str | None = None) -> None:
        super().__init__(name, model)
        self._family = family_of(model)
        self._version = version_in(model, r"gpt-(\d)(?:\.(\d+))?") or (0, 0)
        self.takes_prefill = self._family != "mistral" and takes_prefill(model)
        if image := next((cost for pattern, cost in _IMAGES.items() if re.search(pattern, model or "")), None):
            self.rates = replace(self.rates, media=MediaRates(image))

    def tools_cost(self, tools: list[Any], as_json: int) -> int:
        if self._family != "gpt":  # The templates of other models mostly show the definitions as JSON.
            return as_json
        undescribed = [tool for tool in objects(tools) if "description" not in tool]
        built_in = sum(_BUILT_IN_TOOLS.get(str(tool.get("type")), 0) for tool in undescribed)
        return _AROUND_TOOLS + _AROUND_A_TOOL * len(tools) + as_signatures(tools) + built_in

    def surcharge(self, part: Part) -> int:
        """An image costs more if OpenAI is told not to scale it down. Chat nests that setting."""
        detail = field(part.extra, "image_url").get("detail") or note(part, "detail")
        if detail != "original" or type(part) is not InlineData or not (size := facts_of(part).size):
            return 0
        return max(0, math.ceil(_patches(*size) * _TOKENS_A_PATCH) - tiled_image(*size))
