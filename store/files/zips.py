"""The zip files that ChatGPT and Claude.ai send as their data exports. Nothing is unpacked to disk."""

import re
from pathlib import PurePosixPath
from zipfile import ZipFile, ZipInfo

from store.files.records import Unreadable

ZIP_HEADERS = (b"PK\3\4", b"PK\5\6")
LARGEST_UNPACKED = 4 * 2**30
LARGEST_RATIO = 500
"""Real conversations unpack to about ten times their packed size, and deflate reaches a thousand."""
_ALWAYS_SAFE = 64 * 2**20
_CONVERSATIONS = re.compile(r"conversations(-\d+)?\.json")


def conversation_files(archive: ZipFile) -> list[ZipInfo]:
    """The sizes that a zip states can be trusted, since `zipfile` reads no further."""
    members = archive.infolist()
    found = [member for member in members if _CONVERSATIONS.fullmatch(PurePosixPath(member.filename).name)]
    if not found:
        raise Unreadable("it is a zip file with no conversations.json. Unpack it, and import that.", is_foreign=True)
    if any(member.flag_bits & 1 for member in found):
        raise Unreadable("it is a zip file with a password. Unpack it, and import that.")
    size, packed = sum(member.file_size for member in found), sum(member.compress_size for member in found)
    if size > min(LARGEST_UNPACKED, max(_ALWAYS_SAFE, LARGEST_RATIO * packed)):
        raise Unreadable(
            f"it would unpack to {size >> 20:,} MiB, and the limit is {LARGEST_UNPACKED >> 30} GiB or "
            f"{LARGEST_RATIO} times its packed size. If you trust it, unpack it and import that."
        )
    return sorted(found, key=lambda member: member.filename)
