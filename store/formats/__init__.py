"""Reading and writing the providers' formats, and adding one of your own."""

from store.formats.codec import Codec, Fold
from store.formats.content import ImageLimit
from store.formats.registry import FORMATS, FormatName, read, register, write
from store.formats.rules import Limits, Links, Rates, Rules

__all__ = [
    "FORMATS",
    "Codec",
    "Fold",
    "FormatName",
    "ImageLimit",
    "Limits",
    "Links",
    "Rates",
    "Rules",
    "read",
    "register",
    "write",
]
