"""The parts of a ``UIMessage`` that are not a tool's."""

from store.formats.crossing import words_in
from store.formats.extras import Json, is_compaction, lossless, note, restored, text_or_none
from store.formats.files import read_url, write_url
from store.model.json import copied
from store.model.parts import AnyPart, Citation, Data, FileData, InlineData, Part, Reasoning, Text, describe


def read_part(native: Json) -> Part:
    part: Part | None = None
    match native:
        case {"type": "text", "text": str(text)}:
            part = Text(text)
        case {"type": "reasoning", "text": str(text)}:
            part = Reasoning(text)
        case {"type": "file", "url": str(url), "mediaType": str(mime_type)}:
            part = read_url(url) if url.startswith("data:") else FileData(url, mime_type)
        case {"type": "source-url", "sourceId": str(id), "url": str(url)}:
            part = Citation(id, text_or_none(native.get("title")) or url, url)
        case {"type": "source-document", "sourceId": str(id), "title": str(title)}:
            part = Citation(id, title, "", extra={"mediaType": native.get("mediaType")})
        case {"type": str(kind)} if kind.startswith("data-"):
            part = Data(kind.removeprefix("data-"), native.get("data"))
    return lossless(part, native, _spelled)


def write_part(part: Part, role: str, is_own: bool) -> list[Json]:
    """Return one UI part, or none. Reasoning and sources are kept from any format, since a page can show them."""
    if type(part) is AnyPart:
        if is_own:
            return [copied(part.value)]
        # In a reply, such a block belongs to a server tool, and the reply's text already gives the outcome.
        part = Text("" if role == "assistant" or is_compaction(part) else words_in(part.value))
    if is_own:
        return [restored(_spelled(part), part.extra)]
    if isinstance(part, (Text, Reasoning)) and not part.text.strip():
        return []
    if type(part) is FileData and "://" not in part.file_uri:  # A provider's file id, which no browser can load.
        part = Text(describe(part))
    return [_spelled(part)]


def _spelled(part: Part) -> Json:
    match part:
        case Reasoning():
            return {"type": "reasoning", "text": part.text}
        case FileData() | InlineData():
            return {"type": "file", "mediaType": part.mime_type or "application/octet-stream", "url": write_url(part)}
        case Citation() if part.uri:
            title = {} if part.label == part.uri else {"title": part.label}
            return {"type": "source-url", "sourceId": part.resource_id, "url": part.uri, **title}
        case Citation():
            kind = text_or_none(note(part, "mediaType")) or "text/plain"
            return {"type": "source-document", "sourceId": part.resource_id, "mediaType": kind, "title": part.label}
        case Data():
            return {"type": f"data-{part.slot}", "data": copied(part.value)}
    return {"type": "text", "text": describe(part)}
