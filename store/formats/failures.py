"""What the ledger keeps of a failed request: a type, a status and a code, and never words that could quote content."""

import re
from collections.abc import Iterator
from typing import Any

from store.model.json import Json, field
from store.model.results import RequestFailure

_CODE = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.]{0,63}")
_MOST_CAUSES = 5


def failure_of(error: BaseException) -> RequestFailure:
    """A framework may wrap its provider's exception, so the status and the code can be those of a cause."""
    statuses, codes = [], []
    cause: BaseException | None = error
    for _ in range(_MOST_CAUSES):
        if cause is None:
            break
        response = getattr(cause, "response", None)
        boto = response if isinstance(response, dict) else {}
        statuses += [getattr(cause, name, None) for name in ("status_code", "code", "status")]
        statuses += [getattr(response, "status_code", None), field(boto, "ResponseMetadata").get("HTTPStatusCode")]
        codes += [*_codes_in(getattr(cause, "body", None)), field(boto, "Error").get("Code")]
        codes += [getattr(cause, name, None) for name in ("code", "status")]
        cause = cause.__cause__
    return _failure(type(error).__name__, statuses, codes)


def failure_in(event: Json) -> RequestFailure:
    """The same for an event that ends a stream with an error, or for a response that reports one."""
    body = field(event, "response") or event
    names = [key for key in event if key.endswith("Exception")]  # Bedrock's events have their code as their key.
    return _failure("ErrorEvent", [field(body, "error").get("code")], [*_codes_in(body), *names])


def _codes_in(body: Any) -> Iterator[Any]:
    if isinstance(body, dict):
        error = field(body, "error") or body
        yield from (error.get(key) for key in ("code", "status", "type") if error.get(key) != "error")


def _failure(kind: str, statuses: list[Any], codes: list[Any]) -> RequestFailure:
    status = next((int(status) for status in statuses if isinstance(status, int) and 100 <= status < 600), None)
    code = next((code for code in codes if type(code) is str and _CODE.fullmatch(code) and not code.isdigit()), None)
    return RequestFailure(kind, status, code)
