"""A window for a named model, without the marks and the earlier words that a policy adds."""

from store import Policy, fit


def window_for(messages, format, model, budget=None, **options):
    return fit(messages, Policy(budget, format, model=model, cache=False, keep_user=0, **options))
