"""The ids of messages: the host's own, and those that the store gives."""

import re

LONGEST_ID = 256

_GIVEN = re.compile(r"m(0|[1-9][0-9]{0,8})-([0-9a-f]{12})")


def given_id(position: int, nonce: int) -> str:
    """The id of a message that the host gave none. Neither number changes when the message moves to a branch."""
    return f"m{position}-{nonce:012x}"


def parse_given_id(id: str) -> tuple[int, int] | None:
    """The position and the nonce; ``None`` if the store cannot have given this id."""
    found = _GIVEN.fullmatch(id)
    return (int(found[1]), int(found[2], 16)) if found else None
