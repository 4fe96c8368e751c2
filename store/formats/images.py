"""Scaling an image down to what a provider takes. The same bytes and limits always give the same result."""

import io
import math
from typing import TYPE_CHECKING, NamedTuple

from store.model.parts import InlineData, facts_of, replace_part, set_facts
from store.tokens.media import FileFacts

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
