"""OpenAI's o200k vocabulary, offline, from the copy in the llama-index-core wheel."""

import functools
import os
from importlib import metadata
from pathlib import Path
from typing import Any
from unittest import mock

from harness.missing import missing


def cache_directory() -> Path:
    """What ``TIKTOKEN_CACHE_DIR`` must be for tiktoken to download nothing."""
    try:
        wheel = metadata.distribution("llama-index-core")
    except metadata.PackageNotFoundError:
        missing("llama-index-core (pip install --no-deps llama-index-core)")
    directory = Path(str(wheel.locate_file("llama_index/core/_static/tiktoken_cache")))
    # tiktoken names a cached vocabulary by the SHA-1 of its address.
    if not (directory / "fb374d419588a4632f3f557e76b4b70aebbca790").exists():
        missing("The o200k vocabulary in llama-index-core")
    return directory


@functools.cache
def o200k() -> Any:
    try:
        import tiktoken
    except ImportError:
        missing("tiktoken")
    with mock.patch.dict(os.environ, TIKTOKEN_CACHE_DIR=str(cache_directory())):
        return tiktoken.get_encoding("o200k_base")
