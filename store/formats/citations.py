"""A provider's citation as a `Citation`, and back, with no value kept twice."""

from typing import Any

from store.formats.extras import Json, note, noted, rest, restored
from store.model.parts import Citation

_FIELDS = {
    "uri": ("url", "source"),
    "resource_id": ("file_id",),
    "label": ("title", "document_title", "filename"),
    "excerpt": ("cited_text",),
}


def attached(citation: Citation, native: Json) -> Citation:
    """``citation``, with the notes that `write_citation` needs to rebuild ``native``."""
    nest = native.get("type") if isinstance(native.get(str(native.get("type"))), dict) else None
    body = native[nest] if nest else native
    keys = {key: name for name, known in _FIELDS.items() for key in known if key in body}
    keys = {key: name for key, name in keys.items() if body[key] and body[key] == getattr(citation, name)}
    extra = {**rest(native, [nest]), nest: rest(body, keys), "$nest": nest} if nest else rest(body, keys)
    return noted(citation, {**extra, "$keys": keys})


def is_attached(citation: Citation) -> bool:
    return isinstance(note(citation, "$keys"), dict)


def write_citation(citation: Citation) -> Json:
    body: dict[str, Any] = {key: getattr(citation, str(name), None) for key, name in note(citation, "$keys").items()}
    nest = note(citation, "$nest")
    return restored({str(nest): body} if nest else body, citation.extra)
