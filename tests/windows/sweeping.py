"""Windows of one log at many budgets, each checked against its provider's rules."""

from contextlib import suppress

from store import BudgetTooSmall, fit, formats
from tests.rules import violations
from tests.rules.rulebook import objects_in


def sent(format, request, target=None, budget=None, **options):
    """The window of ``request``, which must be one that the provider accepts."""
    made = fit(formats.read(format, request), budget, format=target or format, **options).request
    assert violations(target or format, made) == []
    return made


def at_every_budget(chat, format):
    requests = []
    for budget in range(20, chat.window(None, format=format).tokens + 20, 10):
        with suppress(BudgetTooSmall):
            requests.append(chat.window(budget, format=format, slack=0).request)
    assert [violations(format, request) for request in requests] == [[]] * len(requests)
    assert requests[0] != requests[-1]
    return requests


def of_type(kind, request):
    return [one for one in objects_in(request) if one.get("type") == kind]
