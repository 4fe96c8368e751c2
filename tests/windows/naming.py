"""A window for a named model, without the marks and the earlier words that a policy adds."""

from store import fit


def window_for(messages, format, model, budget=None, **options):
    return fit(messages, budget, format=format, model=model, keep_user=0, **options)
