"""Folding the tool calls of a Chat stream. Servers leave out or repeat the index, the id and the name."""

from store.formats.arguments import parse_arguments
from store.formats.extras import Json, field, present, text_or_none
from store.formats.folding import Pieces, built, grow, index_in, update
from store.model.json import copied

_ARGUMENTS = {"function": "arguments", "custom": "input"}


class Calls:
    def __init__(self) -> None:
        self._calls: list[Json] = []
        self._by_index: dict[int | None, Json] = {}
        self._by_id: dict[str | None, Json] = {}

    def take(self, delta: Json) -> None:
        kind = "custom" if any(field(delta, "custom").values()) else "function"
        body, key = field(delta, kind), _ARGUMENTS[kind]
        index, call_id = index_in(delta, "index"), text_or_none(delta.get("id")) or None
        name, arguments = text_or_none(body.get("name")), body.get(key)
        call = self._continued(index, call_id, name, arguments)
        if call is None:
            call = {}
            self._calls.append(call)
        self._by_index[index] = self._by_index[None] = call
        if call_id:
            self._by_id[call.setdefault("id", call_id)] = call
        call.setdefault("type", kind)
        held = call.setdefault(kind, {})
        if name and name != held.get("name"):
            held["name"] = held.get("name", "") + name
        if isinstance(arguments, dict):
            held[key] = copied(arguments)
        else:
            grow(held, key, arguments)
        update(held, present(body, "name", key))
        update(call, present(delta, "index", "id", "type", *_ARGUMENTS))

    def _continued(self, index: int | None, call_id: str | None, name: str | None, arguments: object) -> Json | None:
        """The call that a delta belongs to, or ``None`` if it begins one."""
        call, known = self._by_index.get(index), self._by_id.get(call_id)
        if call is None:
            return None if name else known if call_id else self._by_index.get(None)
        if call_id and call.get("id", call_id) != call_id:
            if known is None:
                return None if name else call
            call = known
        return None if name and _begins_again(field(call, "function"), name, arguments) else call

    def built(self) -> list[Json]:
        calls = [call for call in built(self._calls) if call[call["type"]].get("name")]
        for call in calls:
            body, key = call[call["type"]], _ARGUMENTS[call["type"]]
            # A call with no arguments streams none, and has an empty object unstreamed.
            body[key] = body.get(key) or ("{}" if key == "arguments" else "")
        return calls


def _begins_again(function: Json, name: str, arguments: object) -> bool:
    """Where neither the index nor the id tells two calls apart, the second begins once the first is whole JSON."""
    so_far = function.get("arguments")
    if type(so_far) is not Pieces or not so_far:
        starts = isinstance(arguments, dict) or str(arguments).startswith("{")
        return type(so_far) is dict and starts
    if not so_far[-1].rstrip().endswith("}") or (name == function.get("name") and not str(arguments).startswith("{")):
        return False
    return isinstance(parse_arguments(so_far.text()), dict)
