"""A window for a named model, with nothing in it that only a policy adds."""

from store.model.log import ReadyMessages
from store.pruning.fitting import make_window
from store.pruning.options import options_of
from store.pruning.steps import ListedLog


def window_for(messages, format, model, budget=None, **options):
    return make_window(ListedLog(messages), ReadyMessages(), options_of(budget, format, model=model, **options), 0)
