"""What OpenAI counts for an image that it is told not to scale down."""

import math

from store.formats.openai_chat.counting import patches
from store.model.parts import InlineData, Part
from store.tokens.media import image_size, tiled_image

_TOKENS_A_PATCH = 1.2


def original_size_surcharge(part: Part, detail: object) -> int:
    if detail != "original" or type(part) is not InlineData or not (size := image_size(part.data)):
        return 0
    return max(0, math.ceil(patches(*size) * _TOKENS_A_PATCH) - tiled_image(*size))
