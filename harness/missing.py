"""What happens when a server, a package or a file is not on this machine."""

import os
from typing import NoReturn
from unittest import SkipTest


def missing(what: str) -> NoReturn:
    """Skip the test, or stop the benchmark, for want of ``what``. Under CI nothing may be missing."""
    if os.environ.get("CI"):
        raise LookupError(f"{what} is missing, and under CI every test must run")
    raise SkipTest(f"{what} is missing")
