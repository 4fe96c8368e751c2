"""What a part's files are, found once when it is appended, so that no reader has to open them again."""

from contextlib import suppress

import msgspec

from store.model.parts import InlineData, Part, flattened, is_text_file
from store.tokens.media import FileFacts, inspected, remember

_decode = msgspec.json.Decoder(list[FileFacts]).decode


def _files(part: Part) -> list[bytes]:
    return [one.data for one in flattened([part]) if type(one) is InlineData and not is_text_file(one)]


def encode_facts(part: Part) -> str | None:
    files = _files(part)
    return msgspec.json.encode(list(map(inspected, files))).decode() if files else None


def recall_facts(part: Part, stored: str) -> None:
    with suppress(ValueError):  # Without them, the files are only opened again.
        for data, facts in zip(_files(part), _decode(stored), strict=True):
            remember(data, facts)
