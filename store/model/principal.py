"""Anda's principals: up to 29 bytes behind their CRC32, in dashed base32."""

import base64
import zlib


def principal(text: object) -> str:
    """Return ``text`` in lower case. Raises ``ValueError`` if it is no principal."""
    if not isinstance(text, str) or not text.isascii() or len(text) > 63:
        raise ValueError("not a principal")
    letters = text.replace("-", "").upper()
    body = base64.b32decode(letters + "=" * (-len(letters) % 8))[4:]
    written = base64.b32encode(zlib.crc32(body).to_bytes(4) + body).decode().rstrip("=").lower()
    if "-".join(written[at : at + 5] for at in range(0, len(written), 5)) != text.lower():
        raise ValueError("not a principal")
    return text.lower()
