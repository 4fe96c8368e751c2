"""What a message was at one moment. The message itself cannot say, since it can be changed in place."""

import math
from collections.abc import Hashable
from typing import Any, Final

import msgspec
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage, messages_from_dict
from langgraph.checkpoint.serde.base import SerializerProtocol

from store import Message, formats
from store.integrations._binding import not_stored
from store.integrations.langgraph._layout import damaged

FORMAT: Final = "langchain"
DEEPEST: Final = 60
"""Anything deeper is left to the serializer, since the store limits how deep JSON may be."""
_KINDS: Final[dict[str, tuple[type[BaseMessage], dict[str, None]]]] = {
    kind.model_fields["type"].default: (kind, dict.fromkeys(kind.model_fields))
    for kind in (AIMessage, HumanMessage, SystemMessage, ToolMessage)
}


class Form(msgspec.Struct, frozen=True):
    fields: dict[str, Any]
    """The message as JSON, with stand-ins for what JSON cannot hold."""
    sealed: tuple[str, bytes] | None = None
    """What the serializer made of it, if ``fields`` are not the whole of it."""

    @property
    def id(self) -> str | None:
        return self.fields.get("id")

    @property
    def key(self) -> Hashable:
        """Equal forms have equal keys."""
        return self.id or str(self.fields.get("content"))

    def message(self, serde: SerializerProtocol) -> Any:
        if self.sealed:
            return serde.loads_typed(self.sealed)
        fields = msgspec.to_builtins(self.fields)  # A deep copy.
        kind, names = _KINDS.get(fields.get("type"), (None, {}))
        if kind and fields.keys() == names.keys():
            # These are the fields of a message that was valid. Validating them again would take most of a read.
            message = kind.__new__(kind)
            message.__setstate__(
                {
                    "__dict__": names | fields,  # In the class's order, which `Listed` relies on.
                    "__pydantic_fields_set__": set(fields),
                    "__pydantic_extra__": {},
                    "__pydantic_private__": None,
                }
            )
            return message
        try:
            # This too takes only LangChain's own kinds of message, so a stored value cannot name a class.
            return messages_from_dict([{"type": fields["type"], "data": fields}])[0]
        except (KeyError, TypeError, ValueError) as error:
            raise damaged() from error


def is_scalar(value: Any) -> bool:
    kind = type(value)
    return value is None or kind in (str, bool, int) or (kind is float and math.isfinite(value))


def _as_json(value: Any, lost: list[Any], depth: int = 0) -> Any:
    """A tuple becomes a list, as it does in LangGraph's serializer. What has no JSON form is added to ``lost``."""
    if is_scalar(value):
        return value
    if depth < DEEPEST and type(value) in (list, tuple):
        return [_as_json(item, lost, depth + 1) for item in value]
    if depth < DEEPEST and type(value) is dict and all(type(key) is str for key in value):
        return {key: _as_json(item, lost, depth + 1) for key, item in value.items()}
    lost.append(value)
    return not_stored(value)


def form_of(message: BaseMessage, serde: SerializerProtocol) -> Form:
    lost: list[Any] = []
    fields = _as_json(message.model_dump(), lost)
    if type(message).__module__.startswith("langchain_core.messages."):
        return Form(fields, serde.dumps_typed(message) if lost else None)
    base = next(kind for kind in type(message).__mro__ if kind.__module__.startswith("langchain_core.messages."))
    kind = base.model_fields["type"].default  # type: ignore[attr-defined]
    return Form({**fields, "type": kind if isinstance(kind, str) else "human"}, serde.dumps_typed(message))


def as_row(form: Form) -> Message:
    return formats.read(FORMAT, [{"type": form.fields["type"], "data": msgspec.to_builtins(form.fields)}])[0]


def forms_of_rows(messages: list[Message]) -> list[Form]:
    written = formats.write(FORMAT, messages)["messages"]
    if len(written) > len(messages) > 1:  # A row from another format can be several of LangChain's messages.
        return [forms_of_rows([message])[0] for message in messages]
    return [Form({**one["data"], "type": one["type"]}) for one in written]
