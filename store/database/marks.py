"""Random numbers that tell things apart. They come from the OS, so neither a fork nor a seed can repeat them."""

import os

_NONCE_BYTES = 6


def new_mark() -> int:
    """Any number that a 64-bit column holds."""
    return int.from_bytes(os.urandom(8), signed=True)


def new_nonce() -> int:
    return int.from_bytes(os.urandom(_NONCE_BYTES))
