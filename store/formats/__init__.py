"""Reading and writing the providers' formats, and adding one of your own."""

from store.formats.codec import Codec
from store.formats.converting import read, write
from store.formats.folding import Fold
from store.formats.registry import FORMATS, FormatName, register
from store.formats.rules import Limits, Links, Rules
from store.model.rates import Rates

__all__ = ["FORMATS", "Codec", "Fold", "FormatName", "Limits", "Links", "Rates", "Rules", "read", "register", "write"]
