"""What Gemini's two APIs share: the files that the models take, their signatures, their usage and how they count."""

import base64
import functools
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from store.formats.codec import count_of
from store.formats.content import guess_type_of_url, is_public
from store.formats.extras import note, with_content
from store.formats.rules import Limits, Rates, Rules, as_signatures, version_in
from store.model.json import Json, objects
from store.model.message import Message, Usage
from store.model.parts import File, FileData, Part, ToolOutput, output_parts
from store.tokens.media import PDF, MediaRates

PLACEHOLDER_SIGNATURE = base64.b64encode(b"skip_thought_signature_validator").decode()
"""What Google says to put on a call that Gemini did not sign. A signature is bytes, and so base64 in JSON."""
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/webp", "image/heic", "image/heif", "image/gif", "image/*")
_TYPED_BY_GOOGLE = re.compile(r"https://(generativelanguage\.googleapis\.com|(www\.)?youtube\.com|youtu\.be)/")
_USUAL_TYPES = {"image/*": "image/jpeg", "audio/*": "audio/mpeg", "video/*": "video/mp4"}
_SIGNATURE_CHARACTERS_A_TOKEN = 6
_AROUND_A_TOOL = 12
_VERSION = r"gemini-(\d)(?:\.(\d))?"


def _tiled_image(width: int, height: int) -> int:
    if max(width, height) <= 384:
        return 258
    scale = min(1, 3072 / max(width, height))
    tile = min(768, max(256, min(width, height) * scale // 1.5))
    return 258 * math.ceil(width * scale / tile) * math.ceil(height * scale / tile)


_USUAL_RATES = Rates(text=1.12, message=1, media=MediaRates(_tiled_image, page=560))
_BEFORE_3 = Rates(text=1.12, message=1, media=MediaRates(_tiled_image, page=258))
_FROM_3 = Rates(text=1.12, message=1, media=MediaRates(lambda width, height: 1_100, page=540, video_second=100))


class GoogleRules(Rules):
    """What holds for both APIs."""

    rates = _USUAL_RATES
    longest_id = 256
    longest_name = 128
    system_in_history = False
    limits = Limits(images=3_000, request_bytes=100 * 10**6, pdf_pages=1_000, pdf_bytes=50 * 10**6)

    def __init__(self, name: str, model: str | None = None) -> None:
        super().__init__(name, model)
        version = version_in(model, _VERSION)
        self._is_before_3 = version is not None and version < (3, 0)
        self.rates = _USUAL_RATES if version is None else _BEFORE_3 if self._is_before_3 else _FROM_3

    def tools_cost(self, tools: list[Any], as_json: int) -> int:
        """From Gemini 3 on, definitions cost about what their JSON does."""
        if not self._is_before_3:
            return as_json
        return min(as_json, round(as_signatures(tools) * self.rates.text) + _AROUND_A_TOOL * len(tools))

    def takes_file(self, file: File) -> bool:
        kind = file.mime_type or ""
        if isinstance(file, FileData) and not (is_public(file) or file.file_uri.startswith("gs://")):
            return False
        return kind in (*_IMAGE_TYPES, PDF) or kind.startswith(("audio/", "video/"))


@functools.cache
def snake_case(key: str) -> str:
    return re.sub("[A-Z]", r"_\g<0>", key).lower()


def get(holder: Any, key: str) -> Any:
    """The value under ``key`` in either spelling."""
    if not isinstance(holder, dict):
        return None
    value = holder.get(key)
    return holder.get(snake_case(key)) if value is None else value


class UsageKeys(NamedTuple):
    """The keys of the counts that add up to one of the totals of `Usage`, and of their lists by modality."""

    counts: tuple[str, ...]
    lists: tuple[str, ...]


def read_usage(counts: Any, keys: Mapping[str, UsageKeys], queries: int, model: str | None) -> Usage:
    """``keys`` is by field of `Usage`. ``queries`` is how many searches Google ran."""
    usage = Counter[str]()
    for total, (count_keys, list_keys) in keys.items():
        usage[total] = sum(count_of(get(counts, key)) for key in count_keys)
        for detail in (detail for key in list_keys for detail in objects(get(counts, key))):
            medium = str(detail.get("modality")).lower().replace("document", "image")  # A page is priced as an image.
            if (name := total.replace("_", f"_{medium}_", 1)) in Usage.__struct_fields__:
                usage[name] += count_of(get(detail, "tokenCount") or detail.get("tokens"))
    # Before Gemini 3, all the queries for one prompt are charged as one.
    is_before_3 = (version_in(model, _VERSION) or (3, 0)) < (3, 0)
    return Usage(**usage, web_searches=min(queries, 1) if is_before_3 else queries)


def signed_thoughts(parts: Iterable[Part], key: str) -> int:
    """A signature under ``key`` holds the thinking that led to its part, and Google often counts that again."""
    signatures = (note(part, key) for part in parts)
    return sum(len(text) // _SIGNATURE_CHARACTERS_A_TOKEN for text in signatures if isinstance(text, str))


def refs_in(value: Any) -> Iterator[Json]:
    """The objects in ``value`` that have a ``$ref`` key."""
    waiting = [value]
    while waiting:
        if type(item := waiting.pop()) is dict:
            if "$ref" in item:
                yield item
            waiting += item.values()
        elif type(item) is list:
            waiting += item


def with_types(message: Message) -> Message:
    return with_content(message, list(map(_with_type, message.content)))


def _with_type(part: Part) -> Part:
    """Vertex AI refuses an address with no MIME type, so one is guessed from its ending or from the kind of file."""
    if type(part) is ToolOutput and (held := output_parts(part)):
        return replace(part, output=list(map(_with_type, held)))
    if type(part) is not FileData or note(part, "$guessed") or _TYPED_BY_GOOGLE.match(part.file_uri):
        return part
    guess = _USUAL_TYPES.get(part.mime_type) if part.mime_type else guess_type_of_url(part.file_uri)
    return replace(part, mime_type=guess) if guess else part
