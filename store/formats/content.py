"""Content that several providers spell alike: files and images, citations, reasoning and a call's arguments."""

import base64
import io
import json
import math
import mimetypes
import re
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from store.formats.extras import RESPONSE_ONLY, as_read, note, noted, rest, restored
from store.model.json import MAX_DEPTH, Json, copied, dumps, is_text, loads, objects, plain, text_or_none
from store.model.parts import (
    AnyPart,
    Citation,
    File,
    FileData,
    InlineData,
    Part,
    Reasoning,
    ToolCall,
    describe,
    facts_of,
    from_base64,
    replace_part,
    set_facts,
)
from store.tokens.media import PDF, FileFacts

# Files: base64, data URLs and addresses.

IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")

_DATA_URL = re.compile(r"data:([^,]{0,255}?);base64,")
_LINE = re.compile(r"[^\r\n]*+(\r?\n)")
_TYPES = mimetypes.MimeTypes()  # Python's own table, so that every machine guesses alike.
_TYPES.add_type("image/webp", ".webp")
# Only Gemini can read what was uploaded to it, although the address looks public.
_GEMINI_UPLOADS = "https://generativelanguage.googleapis.com/"


def read_base64(mime_type: Any, text: Any) -> InlineData | None:
    if not isinstance(mime_type, str) or not isinstance(text, str):
        return None
    notes: Json = {}
    letters = text
    if line := _LINE.match(text):
        notes["$lines"] = [line.start(1), line[1], text.endswith("\n")]
        letters = text.replace(line[1], "")
    if "-" in letters or "_" in letters:
        notes["$urlsafe"] = True
    if len(letters) % 4:
        notes["$unpadded"] = True
    try:
        data = from_base64(letters)
    except ValueError:
        return None
    return InlineData(mime_type, data, extra=notes or None)


def as_bytes(value: Any) -> bytes | None:
    """Of bytes, or of base64."""
    if isinstance(value, (bytes, bytearray, memoryview)):
        return bytes(value)
    return file.data if (file := read_base64("", value)) else None


def write_base64(file: InlineData) -> str:
    text = base64.b64encode(file.data, b"-_" if note(file, "$urlsafe") else None).decode()
    if note(file, "$unpadded"):
        text = text.rstrip("=")
    match note(file, "$lines"):
        case [int(width), str(end), closed] if width > 0:
            return end.join(text[at : at + width] for at in range(0, len(text), width)) + (end if closed else "")
    return text


def read_url(url: Any, otherwise: str | None = None) -> File | None:
    """A data URL as its bytes, and any other as an address whose type is guessed, or is ``otherwise``."""
    if not isinstance(url, str):
        return None
    if data_url := _DATA_URL.match(url):
        return read_base64(data_url[1], url[data_url.end() :])
    guess = guess_type_of_url(url)
    fits = guess and (otherwise is None or guess.split("/")[0] == otherwise.split("/")[0])
    return FileData(url, guess if fits else otherwise)


def guess_type(name: Any) -> str | None:
    return _TYPES.types_map[True].get("." + name.rpartition(".")[2].lower()) if isinstance(name, str) else None


def guess_type_of_url(url: str) -> str | None:
    return guess_type(re.split("[?#]", url, maxsplit=1)[0])


def write_url(file: File) -> str:
    return file.file_uri if isinstance(file, FileData) else f"data:{file.mime_type};base64,{write_base64(file)}"


def is_image(file: File) -> bool:
    return (file.mime_type or "").startswith("image/")


def is_public(file: FileData) -> bool:
    return file.file_uri.startswith(("https://", "http://")) and not file.file_uri.startswith(_GEMINI_UPLOADS)


def is_common_image(file: File) -> bool:
    """Whether OpenAI and Anthropic can both show ``file`` to a model."""
    if isinstance(file, FileData):
        return is_public(file) and file.mime_type in (*IMAGE_TYPES, "image/*")
    return file.mime_type in IMAGE_TYPES and bool(file.data)


def is_pdf(file: File) -> bool:
    return file.mime_type == PDF and (is_public(file) if isinstance(file, FileData) else bool(file.data))


# Scaling an image down to what a provider takes. The same bytes and limits always give the same result.


if TYPE_CHECKING:
    from PIL import Image

_QUALITY = 85
_LEAST_SHRINKING = 0.9


class ImageLimit(NamedTuple):
    """The caps on one image."""

    bytes: float = math.inf
    side: float = math.inf
    """In pixels."""

    def holds_for(self, image: InlineData) -> bool:
        return len(image.data) <= self.bytes and max(facts_of(image).size or (0,)) <= self.side


def scaled(image: InlineData, limit: ImageLimit) -> InlineData:
    """``image`` itself if it is within ``limit``, or is no image that can be opened."""
    facts = facts_of(image)
    if facts.size is None or facts.fault or limit.holds_for(image):
        return image
    # A window tries several cuts, and may meet the same part in each.
    results: dict[ImageLimit, InlineData] = vars(image).setdefault("_scaled", {})
    if limit not in results:
        try:
            data, new_facts = _within(bytes(image.data), limit)
        except (OSError, ValueError, SyntaxError):  # A PNG can have good checksums and still not decode.
            return image
        results[limit] = replace_part(image, data=data, mime_type=new_facts.mime_type)
        set_facts(results[limit], new_facts)
    return results[limit]


def _within(data: bytes, limit: ImageLimit) -> tuple[bytes, FileFacts]:
    from PIL import Image, ImageOps  # It is slow to import.

    with Image.open(io.BytesIO(data)) as opened:
        kinds = ["JPEG"] if opened.format in ("JPEG", "MPO") else ["PNG", "JPEG"]
        upright = ImageOps.exif_transpose(opened)  # The tag that turns a photo is not kept.
    if upright.mode.startswith("I"):  # Converting would clip its 16 bits to white.
        upright = upright.convert("I").point(lambda level: level / 256)
    original = upright.convert("RGBA" if upright.has_transparency_data else "RGB")
    scale = min(1, limit.side / max(original.size))
    while True:
        size = max(1, round(original.width * scale)), max(1, round(original.height * scale))
        image = original.resize(size, Image.Resampling.LANCZOS, reducing_gap=2)
        for kind in kinds:  # PNG keeps a screenshot's text sharp, and JPEG keeps more of a photo's pixels.
            if len(encoded := _encoded(image, kind)) <= limit.bytes or size == (1, 1):
                return encoded, FileFacts(f"image/{kind.lower()}", size=size)
        kinds, scale = ["JPEG"], scale * _LEAST_SHRINKING * math.sqrt(limit.bytes / len(encoded))


def _encoded(image: "Image.Image", kind: str) -> bytes:
    from PIL import Image

    if kind == "JPEG" and image.mode == "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    image.save(encoded := io.BytesIO(), kind, quality=_QUALITY)
    return encoded.getvalue()


# Citations. No value is kept both in a typed field and in ``extra``.

_FIELDS = {
    "uri": ("url", "source", "document_uri"),
    "resource_id": ("file_id", "place_id"),
    "label": ("title", "document_title", "filename", "file_name", "name"),
    "excerpt": ("cited_text",),
}


def first_text(holder: Json, *keys: str) -> str:
    return next((text for key in keys if (text := text_or_none(holder.get(key)))), "")


def read_citations(holder: Json, key: str, read: Callable[[Json], Citation]) -> list[Part]:
    """Those under ``key``. There are none if the list holds anything else, since that could not be written back."""
    cited = objects(holder.get(key))
    return [attached(read(native), native) for native in cited] if cited and cited == holder[key] else []


def attached(citation: Citation, native: Json) -> Citation:
    """``citation``, with the notes that `write_citation` needs to rebuild ``native``."""
    nest = native.get("type") if isinstance(native.get(str(native.get("type"))), dict) else None
    body = native[nest] if nest else native
    keys = {key: name for name, spellings in _FIELDS.items() for key in spellings if key in body}
    keys = {key: name for key, name in keys.items() if body[key] and body[key] == getattr(citation, name)}
    extra = {**rest(native, [nest]), nest: rest(body, keys), "$nest": nest} if nest else rest(body, keys)
    return noted(citation, {**extra, "$keys": keys})


def is_attached(citation: Citation) -> bool:
    return isinstance(note(citation, "$keys"), dict)


def write_citation(citation: Citation) -> Json:
    body: dict[str, Any] = {key: getattr(citation, str(name), None) for key, name in note(citation, "$keys").items()}
    nest = note(citation, "$nest")
    return restored({str(nest): body} if nest else body, citation.extra)


def cited_blocks(parts: Iterable[Part], write: Callable[[Any], Json], key: str) -> list[Any]:
    """A block for each part, but each citation goes under ``key`` in the block before it."""
    blocks: list[Any] = []
    for part in parts:
        if type(part) is Citation and is_attached(part) and blocks and isinstance(last := blocks[-1], dict):
            last[key] = [*objects(last.get(key)), write_citation(part)]
        elif part.extra is None or type(part) is AnyPart or not part.extra.get(RESPONSE_ONLY):
            blocks.append(as_read(part, write))
    return blocks


# Reasoning that comes as a list of texts. The part has one text, and a note of where each ended.


def read_sections(texts: list[Any]) -> Reasoning | None:
    if not is_text(*texts):
        return None
    notes = {"$lengths": [len(text) for text in texts]} if len(texts) > 1 or texts == [""] else None
    return Reasoning("\n\n".join(texts), extra=notes)


def write_sections(part: Part) -> list[str]:
    text, lengths = describe(part), note(part, "$lengths")
    texts, start = [], 0
    for length in lengths if isinstance(lengths, list) and all(type(length) is int for length in lengths) else ():
        texts.append(text[start : start + length])
        start += length + 2
    return texts if "\n\n".join(texts) == text else [text]


# Arguments that are sent as JSON text. The value is typed, and ``extra`` notes only how it was spelled.

_STYLES: dict[str, dict[str, Any]] = {
    "ascii": {},
    "compact-ascii": {"separators": (",", ":")},
    "indented": {"ensure_ascii": False, "indent": 2},
}
_TOKEN = re.compile(r'\s*+(?:"(?:[^"\\]++|\\.)*+"|[\w.+-]++|\S)', re.DOTALL)


def parse_arguments(text: str) -> Any:
    """The value in ``text``. Text that is not JSON, or is JSON for a string, stays as it is."""
    try:
        value = loads(text)
        if text.count("[") + text.count("{") >= MAX_DEPTH:
            plain(value, "The arguments")
    except (ValueError, RecursionError):
        return text
    return text if isinstance(value, str) else value


def read_arguments(native: Any) -> tuple[Any, Json | None]:
    """The value, and the notes from which `write_arguments` spells it as it came."""
    if not isinstance(native, str):
        return native, {"$style": "value"}
    value = parse_arguments(native)
    if value is native or (compact := dumps(value)) == native:
        return value, None
    if _spaced(compact) == native:
        return value, {"$style": "spaced"}
    for style in _STYLES:
        if _styled(value, style) == native:
            return value, {"$style": style}
    compact_tokens, native_tokens = _TOKEN.findall(compact), _TOKEN.findall(native.rstrip())
    # They differ if the text repeats a key, since the parsed value keeps only its last occurrence.
    if len(compact_tokens) != len(native_tokens):
        return value, {"$spelling": native}
    # A token that differs only by the space before it is noted as that space.
    changes = {
        str(at): spelled.removesuffix(token) if spelled.lstrip() == token else spelled
        for at, (token, spelled) in enumerate(zip(compact_tokens, native_tokens, strict=True))
        if token != spelled
    }
    return value, {"$spelling": changes, "$tail": native[len(native.rstrip()) :]}


def write_arguments(call: ToolCall) -> Any:
    style = call.extra.get("$style") if call.extra else None
    if style == "value" or type(call.args) is str:
        return copied(call.args)
    compact = dumps(call.args)
    if style == "spaced":
        return _spaced(compact)
    if not call.extra:
        return compact
    if type(style) is str and style in _STYLES:
        return _styled(call.args, style)
    spelling = note(call, "$spelling")
    if isinstance(spelling, dict):
        tokens = _TOKEN.findall(compact)
        changes = (str(spelling.get(str(at), "")) for at in range(len(tokens)))
        spelling = "".join(new if new.strip() else new + old for old, new in zip(tokens, changes, strict=True))
        spelling += str(note(call, "$tail") or "")
    # Use the noted spelling only if it still parses to the call's current arguments.
    return spelling if isinstance(spelling, str) and dumps(parse_arguments(spelling)) == compact else compact


def _spaced(compact: str) -> str:
    try:
        return msgspec.json.format(compact, indent=0)
    except ValueError:  # NaN, or half a character.
        return compact


def _styled(value: Any, style: str) -> str:
    try:
        return json.dumps(value, **_STYLES[style])
    except ValueError:  # An integer of thousands of digits.
        return dumps(value)


def as_object(args: Any) -> Json:
    """Arguments as the JSON object that every provider wants. Any other value goes under the key ``input``."""
    value = parse_arguments(args) if isinstance(args, str) else args
    if isinstance(value, dict):
        return value
    return {} if value is None or value == "" else {"input": args}
