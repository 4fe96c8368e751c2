"""The arguments that `send` and `stream` pass on. Each that bears on the window is followed, counted or refused."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from store.errors import InvalidArgument, InvalidMessage
from store.formats.codec import Codec, given_twice
from store.model.json import Json, dumps, plain
from store.model.message import Message
from store.model.window import Window
from store.window.policy import Policy

_NOT_GIVEN = ("NoneType", "NotGiven", "Omit")  # The SDKs' own ways to leave an argument out.


class _Arguments:
    """A call's arguments by name, in either spelling and wherever they are nested. The caller's are not changed."""

    def __init__(self, arguments: Json, codec: Codec) -> None:
        self.passed_on = {key: value for key, value in arguments.items() if type(value).__name__ not in _NOT_GIVEN[1:]}
        nests = [(key, _fields(arguments[key])) for key in codec.nested_arguments if arguments.get(key)]
        self._places: dict[str, list[tuple[str | None, Json, str]]] = {}
        for nest, holder in (*nests, (None, self.passed_on)):
            for key, value in holder.items():
                if type(value).__name__ not in _NOT_GIVEN:
                    self._places.setdefault(_plain(key), []).append((nest, holder, key))

    def get(self, name: str) -> Any:
        for _, holder, key in self._places.get(_plain(name), ()):
            return holder[key]
        return None

    def remove(self, name: str) -> None:
        for nest, holder, key in self._places.pop(_plain(name), ()):
            del holder[key]
            self.passed_on |= {nest: holder} if nest else {}


def _plain(name: str) -> str:
    return str(name).replace("_", "").lower()


def _fields(nest: Any) -> Json:
    names = nest if isinstance(nest, Mapping) else getattr(nest, "model_fields_set", ())
    return {name: nest[name] if names is nest else getattr(nest, name) for name in names}


def checked_call(policy: Policy, call: object, arguments: Json, *, is_stream: bool) -> tuple[Policy, Json]:
    """The policy that the arguments amount to, and those that are left to pass on beside its window."""
    if not isinstance(policy, Policy) or not callable(call):
        raise InvalidArgument("Give a Policy, then the client's method itself, such as client.messages.create.")
    codec, model_key = policy.codec, policy.codec.model_key
    if model_key != "model" and {"model", model_key} <= arguments.keys():
        raise InvalidArgument(f"The model is given twice, as model and as {model_key}. Leave one out.")
    given = _Arguments({model_key if key == "model" else key: value for key, value in arguments.items()}, codec)
    _refuse(given, codec, is_stream=is_stream)
    policy = _with_prompt(policy, given)
    if isinstance(model := given.get(model_key), str):
        policy = policy.for_model(model)
    elif policy.model is not None:
        given.passed_on[model_key] = policy.model
    shown = [_as_shown(value) for name in codec.counted_arguments if (value := given.get(name))]
    if shown:
        policy = policy.with_settings(reserved=policy.cost(Message("system", "\n".join(shown))))
    return policy, given.passed_on


def _refuse(given: _Arguments, codec: Codec, *, is_stream: bool) -> None:
    if given.get("stream") is True and not is_stream:
        raise InvalidArgument("send stores a whole response. Use stream, or leave out stream=True.")
    if given.get("stream") is False and is_stream:
        raise InvalidArgument("stream needs the reply's events. Use send, or pass stream=True.")
    if given.get("background") and not is_stream:
        raise InvalidArgument("A background request returns before it has a reply to store. Use stream, or prepare.")
    if given.get(codec.history_key) is not None:
        raise given_twice(codec.history_key)
    for name in codec.history_arguments:
        if given.get(name):
            raise InvalidArgument(
                f"With {name}, the provider keeps a history of its own, so the model would get everything twice, and "
                "what was redacted too. Leave it out: the window is the whole history."
            )
    codec.check_arguments(given.get)


def _with_prompt(policy: Policy, given: _Arguments) -> Policy:
    """A system prompt and tools become the policy's, so that they are counted, marked for the cache and recorded."""
    codec, changes = policy.codec, dict[str, Any]()
    if (tools := given.get("tools")) is not None:
        if policy.tools:
            raise given_twice("tools")
        changes["tools"] = list(tools) if isinstance(tools, Iterator) else tools
        given.remove("tools")
    if codec.system_argument and (system := given.get(codec.system_argument)) is not None:
        if policy.system_messages:
            raise given_twice(codec.system_argument)
        try:
            changes["system"] = codec.read_request({codec.system_argument: system, codec.history_key: []})
        except InvalidMessage as error:
            raise InvalidArgument(f"{codec.system_argument} cannot be sent. {error}") from None
        given.remove(codec.system_argument)
    if policy.cache and codec.cache_argument and given.get(codec.cache_argument):
        changes["cache"] = False  # The provider places the mark, and refuses another with a different lifetime.
    followed = dataclasses.replace(policy, **changes) if changes else policy
    return followed.with_settings(adds_system=True) if "system" in changes and policy.system is None else followed


def spelled(window: Window, policy: Policy, arguments: Json) -> Json:
    """The keyword arguments for the call."""
    codec = policy.codec
    if policy.settings.adds_system and codec.has_system_key:
        stored = window._sent[len(policy.system_messages or ()) :]
        if codec.stands_apart([outgoing.message for outgoing in stored[:1] if outgoing.message.role == "system"]):
            raise given_twice(codec.system_argument or "")
    return codec.call_arguments(window.request, arguments)


def _as_shown(value: Any) -> str:
    """About what the model is shown of a schema, which an SDK also takes as a class."""
    if hasattr(value, "model_json_schema"):
        value = value.model_json_schema()
    try:
        return dumps(plain(value, "The argument")[0])
    except ValueError:
        return str(value)
