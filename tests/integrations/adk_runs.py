"""Scripted runs on ADK's real runner."""

import asyncio
import functools

import pytest
from google.adk.agents import LlmAgent, RunConfig
from google.adk.agents.run_config import StreamingMode
from google.adk.apps import App
from google.adk.events import Event, EventActions
from google.adk.models import BaseLlm, LlmResponse
from google.adk.runners import Runner
from google.genai import types

from store import Policy, formats
from store.integrations.adk import StorePlugin, StoreSessionService
from tests.integrations.agents import scan
from tests.rules import violations
from tests.samples import png

NAMES = {"app_name": "desk", "user_id": "ann", "session_id": "c"}
CONVERSATION = "desk/ann/c"
TASK = "Where is my bag?"
ROOMY, TIGHT = Policy(50_000, "gemini"), Policy(900, "gemini")
PICTURE = types.Part.from_bytes(data=png(24, 16, noise=True).data, mime_type="image/png")
STREAMED = {"streaming_mode": StreamingMode.SSE}
on_sqlite = pytest.mark.parametrize("backend", ["sqlite"], indirect=True)


def awaited(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run


def content(role, *parts):
    return types.Content(role=role, parts=[types.Part(text=part) if isinstance(part, str) else part for part in parts])


def call(name="find", id=None, **args):
    return types.Part(function_call=types.FunctionCall(name=name, id=id, args=args))


def result(name, id, **response):
    return types.Part(function_response=types.FunctionResponse(name=name, id=id, response=response))


def event(text=None, state=None, **fields):
    said = text and content("user", text)
    return Event(author="user", content=said, actions=EventActions(state_delta=state or {}), **fields)


def find(number: int) -> str:
    """Look for the bag."""
    return scan(number)


def searches(count, first=1):
    return [call(number=number) for number in range(first, first + count)]


class Scripted(BaseLlm):
    """A step is a part, a list of parts, a function of the request that gives those, or an async generator function."""

    model: str = "scripted"
    steps: list = []  # noqa: RUF012
    requests: list = []  # noqa: RUF012

    async def generate_content_async(self, llm_request, stream=False):
        self.requests.append([one.model_copy(deep=True) for one in llm_request.contents])
        step = self.steps.pop(0) if self.steps else "Done."
        step = step(llm_request) if callable(step) else step
        if hasattr(step, "__aiter__"):
            async for response in step:
                yield response
        else:
            yield reply(*(step if isinstance(step, list) else [step]))


def reply(*parts):
    usage = types.GenerateContentResponseUsageMetadata(candidates_token_count=7, thoughts_token_count=3)
    return LlmResponse(content=content("model", *parts), usage_metadata=usage, finish_reason="STOP")


def agent(*steps, name="tracer", tools=(find,), **options):
    return LlmAgent(name=name, model=Scripted(steps=list(steps)), tools=list(tools), **options)


def runner_on(sessions, root, plugins=(), **options):
    app = App(name="desk", root_agent=root, plugins=list(plugins), **options)
    return Runner(app=app, session_service=sessions, auto_create_session=True)


def runner_with(db, root, policy=None, **options):
    return runner_on(StoreSessionService(db), root, [StorePlugin(policy=policy)], **options)


async def turn(runner, *parts, **config):
    given = {"new_message": content("user", *parts), "run_config": RunConfig(**config)}
    return [one async for one in runner.run_async(user_id="ann", session_id="c", **given)]


def as_json(contents):
    return [one.model_dump(mode="json", by_alias=True, exclude_none=True) for one in contents]


def said(contents):
    return str(as_json(contents))


def assert_windowed(requests, budget=TIGHT.budget):
    for request in map(as_json, requests):
        assert sum(message.estimated_tokens() for message in formats.read("gemini", request)) <= budget
        assert TASK in str(request) and violations("gemini", {"contents": request}) == []
