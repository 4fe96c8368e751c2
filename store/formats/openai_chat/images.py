"""What OpenAI counts for an image that it is told not to scale down."""

import math

from store.model.parts import InlineData, Part
from store.tokens.media import image_size, tiled_image

_PATCH_SIDE = 32
_TOKENS_A_PATCH = 1.2


def original_size_surcharge(part: Part, detail: object) -> int:
    if detail != "original" or type(part) is not InlineData or not (size := image_size(part.data)):
        return 0
    patches = math.ceil(size[0] / _PATCH_SIDE) * math.ceil(size[1] / _PATCH_SIDE)
    return max(0, math.ceil(patches * _TOKENS_A_PATCH) - tiled_image(*size))
