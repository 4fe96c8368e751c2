"""What a part's files are, found once when it is appended, so that no reader has to open them again."""

from contextlib import suppress

import msgspec

from store.model.parts import InlineData, Part, facts_of, flattened, is_text_file, set_facts
from store.tokens.media import FileFacts

_decode = msgspec.json.Decoder(list[FileFacts]).decode


def _files(part: Part) -> list[InlineData]:
    return [one for one in flattened([part]) if type(one) is InlineData and not is_text_file(one)]


def encode_facts(part: Part) -> str | None:
    files = _files(part)
    return msgspec.json.encode(list(map(facts_of, files))).decode() if files else None


def recall_facts(part: Part, stored: str) -> None:
    with suppress(ValueError):  # Without them, the files are only opened again.
        for file, facts in zip(_files(part), _decode(stored), strict=True):
            set_facts(file, facts)
