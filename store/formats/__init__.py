"""Reading and writing the providers' formats."""

from store.formats.registry import FORMATS, read, write

__all__ = ["FORMATS", "read", "write"]
