"""Mending a request in which a part names another that is not there."""

from msgspec.structs import replace

from store.formats.extras import without
from store.formats.rules import Rules
from store.model.parts import AnyPart, Part


class Named:
    """Remembers the names of a request's parts, which are passed to `mended` in order."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._names: set[str | None] = set()

    def mended(self, part: Part) -> Part | None:
        """Repair a part that needs a missing one.

        An `AnyPart` is left out, and a call or an output loses its caller.
        """
        links = self._rules.links(part)
        if self._names.issuperset(links.needs):
            self._names.add(links.name)
            return part
        return None if type(part) is AnyPart else replace(part, extra=without(part.extra, "caller"))
