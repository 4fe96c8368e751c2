"""The providers' own clients, against a mock on loopback."""

import base64
import collections.abc
import json
import types
import typing

import anthropic
import openai
import pytest
import typing_extensions
from google import genai

from harness.shared import PROVIDERS
from store import Message, fit, formats, recall_tool
from tests import made_up
from tests.formats.test_responses import answered
from tests.mock_provider import mock_provider
from tests.rules import violations


def sender(provider, url):
    """Sends a window's request as the docs show it."""
    if provider == "anthropic":
        client = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0)
        return lambda request: client.messages.create(model="m", max_tokens=9, **request)
    if provider.startswith("gemini"):
        client = genai.Client(api_key="none", vertexai=False, http_options={"base_url": url})
        if provider == "gemini-interactions":
            return lambda request: client.interactions.create(model="m", store=False, **request)
        return lambda request: client.models.generate_content(
            model="m", contents=request["contents"], config={k: v for k, v in request.items() if k != "contents"}
        )
    client = openai.OpenAI(base_url=url, api_key="none", max_retries=0)
    create = client.chat.completions.create if provider == "openai-chat" else client.responses.create
    return lambda request: create(model="m", **request)


def _as_gemini_reads(value, key=""):
    """Gemini takes either spelling of a key and either alphabet of base64, and its SDK picks its own."""
    if key in ("args", "response"):
        return value
    if isinstance(value, dict):
        respelled = ((name.replace("_", "").lower(), item) for name, item in value.items() if item is not None)
        return {name: _as_gemini_reads(item, name) for name, item in respelled}
    if isinstance(value, list):
        return [_as_gemini_reads(item) for item in value]
    if key in ("data", "thoughtsignature"):
        return base64.b64decode(value.replace("-", "+").replace("_", "/") + "==")
    return value.upper() if key == "type" else value


def _crossed(traffic, target):
    cases = [(source, case) for source in PROVIDERS if source != target for case in traffic.cases(source)]
    assert cases
    for source, case in cases:
        messages = answered(source, case) if case["response"] else formats.read(source, case["request"])
        yield case["id"], fit(messages, None, format=target, tools=[recall_tool(target)]).request


def _spread(cases):
    """The SDKs are slow, so of many cases they get about fifty."""
    return cases[:: max(1, len(cases) // 45)]


def test_a_request_arrives_as_it_was_written(provider, traffic, corpus):
    reply = next(case["response"] for case in corpus if case["response"])
    replied = [case for case in corpus if case["response"]]
    own = [(case["id"], fit(answered(provider, case), None, format=provider).request) for case in replied]
    with mock_provider(lambda body: reply) as server:
        send = sender(provider, server.url)
        for id, request in [*_spread(list(_crossed(traffic, provider))), *_spread(own)]:
            send(request)
            arrived = server.bodies[-1]
            if provider == "gemini":
                arrived, request = _as_gemini_reads(arrived), _as_gemini_reads(request)

            if provider == "gemini-interactions" and type(request["input"]) is list and "text" in request["input"][0]:
                request["input"] = [{"type": "user_input", "content": request["input"]}]  # The SDK wraps blocks.

            assert {key: arrived.get(key) for key in request} == request, id


def test_an_sdks_response_reads_as_its_json_does(provider, corpus):
    replied = [case for case in corpus if case["response"]]
    with mock_provider(lambda body: replied[len(server.bodies) - 1]["response"]) as server:
        send = sender(provider, server.url)
        objects = [send(fit([Message("user", "Hi")], None, format=provider).request) for _ in replied]
    for case, given in zip(replied, objects, strict=True):
        ours, theirs = (
            fit([Message("user", "Hi"), *formats.read(provider, reply)], None, format=provider).request
            for reply in (case["response"], given)
        )

        assert violations(provider, theirs) == [], case["id"]
        assert _as_gemini_reads(theirs) == _as_gemini_reads(ours), case["id"]


def conforms(value, kind):
    """Whether ``value`` is of an SDK's request type, with no key that the type lacks."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if typing_extensions.is_typeddict(kind):
        hints = _hints(kind)
        required = {key for key, hint in hints.items() if typing.get_origin(hint) is typing_extensions.Required}
        fits = isinstance(value, dict) and required <= value.keys() <= hints.keys()
        return fits and all(conforms(item, hints[key]) for key, item in value.items())
    if origin in (typing_extensions.Required, typing_extensions.NotRequired, typing.Annotated):
        return conforms(value, arguments[0])
    if origin in (typing.Union, types.UnionType):
        return any(conforms(value, one) for one in arguments)
    if origin in (typing.Literal, typing_extensions.Literal):
        return value in arguments
    if origin in (list, collections.abc.Iterable, collections.abc.Sequence):
        return isinstance(value, list) and all(conforms(item, arguments[0]) for item in value)
    return kind in (object, typing.Any) or (type(value) is (origin or kind))


_known_hints = {}


def _hints(kind):
    if kind not in _known_hints:
        _known_hints[kind] = typing_extensions.get_type_hints(kind, include_extras=True)
    return _known_hints[kind]


REQUEST_TYPES = {
    "openai-chat": openai.types.chat.completion_create_params.CompletionCreateParamsNonStreaming,
    "openai-responses": openai.types.responses.response_create_params.ResponseCreateParamsNonStreaming,
    "anthropic": anthropic.types.message_create_params.MessageCreateParamsNonStreaming,
}


@pytest.mark.parametrize("provider", REQUEST_TYPES)
def test_a_crossed_request_is_of_the_sdks_type(provider, traffic):
    others = {"model": "m", **({"max_tokens": 9} if provider == "anthropic" else {})}
    leak = {"input" if "responses" in provider else "messages": [{"role": "user", "content": "Hi", "parts": []}]}

    assert [
        id for id, request in _crossed(traffic, provider) if not conforms(others | request, REQUEST_TYPES[provider])
    ] == []
    assert not conforms(others | leak, REQUEST_TYPES[provider])


def test_a_request_crossed_to_gemini_is_of_the_sdks_type(traffic):
    for id, request in _crossed(traffic, "gemini"):
        for content in [*request["contents"], *filter(None, [request.get("systemInstruction")])]:
            read = genai.types.Content.model_validate_json(json.dumps(content))  # It forbids unknown keys.

            assert len(read.parts) == len(content["parts"]), id


def _untyped(value):
    """What the SDK's types took only because they forgive unknown kinds and keys."""
    if isinstance(value, list):
        return [fault for item in value for fault in _untyped(item)]
    if not hasattr(value, "model_extra") or type(value).__name__ == "FunctionResultStepResult":
        return []
    unknown = [value.raw] if getattr(value, "is_unknown", False) else list(value.model_extra)
    return unknown + _untyped(list(vars(value).values()))


def test_a_request_for_gemini_interactions_is_of_the_sdks_type(traffic):
    format, kind = "gemini-interactions", genai.interactions.CreateModelInteraction
    own = [
        (case["id"], fit(formats.read(format, case["request"]), None, format=format).request)
        for case in made_up.cases(format)
    ]
    for id, request in [*_crossed(traffic, format), *own]:
        typed = kind.model_validate({"model": "m", **request})
        calls = [step for step in request["input"] if isinstance(step, dict) and step["type"] == "function_call"]

        # A call's signature is the one key that the API takes and the SDK's types lack.
        assert _untyped(typed) == ["signature" for call in calls if "signature" in call], id
        assert typed.model_dump(exclude_unset=True, warnings=False) == {"model": "m", **request}, id
    assert _untyped(kind.model_validate({"model": "m", "input": [{"type": "user_input", "role": "user"}]})) == ["role"]
