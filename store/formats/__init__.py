"""Reading and writing the providers' formats, and adding one of your own."""

from store.formats.codec import Codec
from store.formats.images import ImageLimit
from store.formats.registry import FORMATS, FormatName, read, register, write
from store.formats.rules import Limits, Links, Rules
from store.formats.streams import Fold
from store.model.rates import Rates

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
