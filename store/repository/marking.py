"""Setting a call's status."""

from typing import get_args

from store.database import calls, conversations, statuses
from store.database.calls import CallFilter
from store.errors import InvalidArgument, NotFound
from store.model.results import OPEN_STATUSES, Status, ToolExchange
from store.model.steps import parse_ref
from store.repository import arguments
from store.repository.scope import Scope


def mark(scope: Scope, ref: str, status: Status, expect: int | None) -> None:
    if status not in get_args(Status):
        raise InvalidArgument(f"status must be one of {', '.join(get_args(Status))}; it is {status!r}.")
    place = parse_ref(arguments.text(ref, "ref"))
    with scope.shared.writing() as session:
        head = scope.lock(session, expect)
        found = place and calls.exchanges(session, CallFilter(scope.id, place=place), newest_first=False)
        if not (head and place and found):
            raise NotFound(f"Conversation {scope.id!r} has no call with this ref. Use the ref of a ToolExchange.")
        _must_fit(found[0], status)
        statuses.mark(session, scope.id, place, arguments.text(status, "status"))
        conversations.advance(session, head, head.changed(version=head.version + 1))
    scope.shared.forget(scope.id)


def _must_fit(exchange: ToolExchange, status: Status) -> None:
    ref, output = exchange.ref, exchange.output
    if output is None:
        if status not in OPEN_STATUSES:
            raise InvalidArgument(f"Call {ref} has no output, so it cannot be {status!r}. Append its output first.")
    elif status in OPEN_STATUSES:
        raise InvalidArgument(f"Call {ref} has an output, so it cannot be {status!r}. It can only be 'ok' or 'error'.")
    elif output.is_error is not None and output.is_error != (status == "error"):
        raise InvalidArgument(f"The output of call {ref} has is_error={output.is_error}, so it cannot be {status!r}.")
