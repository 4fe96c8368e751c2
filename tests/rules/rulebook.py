"""A provider's list of rules, and the helpers that several providers' rules use."""

import json
import re
from collections import Counter


class Rulebook:
    """A decorator that collects rules. A rule takes a request, and gives whatever in it breaks the rule."""

    def __init__(self):
        self.rules = {}
        self(the_body_is_json_in_utf8)

    def __call__(self, rule):
        self.rules[rule.__name__] = rule
        return rule

    def broken_by(self, request):
        """The name of each broken rule, with each offender."""
        for name, rule in self.rules.items():
            try:
                yield from ((name, offender) for offender in rule(request))
            except (AttributeError, LookupError, TypeError, ValueError) as error:
                # Rules assume the documented shape, so a request that one cannot walk is malformed.
                yield "malformed", f"{name} met {error!r}"


def the_body_is_json_in_utf8(request):
    try:
        json.dumps(request, allow_nan=False, ensure_ascii=False).encode()
    except (TypeError, ValueError) as error:
        yield str(error)


def repeated(values):
    return [value for value, count in Counter(values).items() if count > 1]


def unmatched(ones, others):
    """Those of ``ones`` that are left when each of ``others`` has taken one that equals it."""
    return list((Counter(ones) - Counter(others)).elements())


def mismatching(pattern, values):
    return [value for value in values if not (isinstance(value, str) and re.fullmatch(pattern, value, re.A | re.S))]


def objects_in(value):
    if isinstance(value, dict):
        yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from objects_in(inner)


def of_type(objects, *types):
    return [one for one in objects if one.get("type") in types]


def lacking(objects, fields_by_type):
    """The objects that do not have the fields that their type needs, each with a value of the right class."""
    for one in objects:
        if not all(isinstance(one.get(key), kind) for key, kind in fields_by_type.get(one.get("type"), {}).items()):
            yield one


def with_next(values, last=None):
    """Each value with the one after it, which for the final one is ``last``."""
    return zip(values, [*values[1:], last], strict=False)
