"""Mending a request in which a part names another that is not there."""

from msgspec.structs import replace

from store.formats.extras import without
from store.formats.rules import Rules
from store.model.parts import AnyPart, Part


class Named:
    """The parts that a request has so far, which are given to it in order."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._names: set[str | None] = set()

    def mended(self, part: Part) -> Part | None:
        """Without what it needs, a provider's own item is left out, and a call or an output becomes a plain one."""
        links = self._rules.links(part)
        if self._names.issuperset(links.needs):
            self._names.add(links.name)
            return part
        return None if type(part) is AnyPart else replace(part, extra=without(part.extra, "caller"))
