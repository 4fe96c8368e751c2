"""The middleware around a Strands agent's model: it cuts each request, and saves each reply as it comes."""

import dataclasses
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from store import Conflict, Policy, fit, formats, is_overflow
from store.integrations._binding import Binding, needs_extra
from store.integrations._strands_history import History, model_id, setting
from store.integrations._strands_messages import Json, messages_in, row_of, usage_of

with needs_extra("strands"):
    from strands.middleware import InvokeModelContext, ModelStopReason
    from strands.types.exceptions import ContextWindowOverflowException

Events = AsyncGenerator[Any, None]


class ModelCall:
    """One request. The store reads the model's Converse events, and Strands gets its own events as they were."""

    def __init__(
        self, binding: Binding, history: History, context: InvokeModelContext, proceed: Callable[[Any], Events]
    ) -> None:
        self._binding, self._history, self._context, self._proceed = binding, history, context, proceed
        self._passing: deque[Any] = deque()
        self._stop: ModelStopReason | None = None
        self._has_begun = False

    async def events(self) -> Events:
        history = self._history
        await history.run(history.discard_reply)
        try:
            async with aclosing(self._saved()) as steps:
                async for _ in steps:
                    while self._passing:
                        yield self._passing.popleft()
        except Conflict:
            self._has_begun = False  # Another has stopped or overtaken the reply, and has decided what becomes of it.
            raise
        finally:
            if self._has_begun:
                await history.run(history.hold_reply, self._stop and self._stop.message)
        for event in [*self._passing, *([self._stop] if self._stop else [])]:
            yield event

    def _saved(self) -> Events:
        context: Any = self._context
        if not self._binding.has_policy or context.model.stateful:
            return self._drafted(context)
        added = self._history.added_to(context.messages, context.agent)
        if added is None:
            # A window of the log would undo what the host has changed, such as a secret that it has masked.
            window = fit(map(row_of, context.messages), dataclasses.replace(self._policy([]), summarizer=None))
            return self._drafted(self._with(window.request, []))
        return self._history.chat.stream(self._policy(added), lambda **request: self._sent(request, added))

    def _policy(self, added: list[Json]) -> Policy:
        model, prompt = self._context.model, self._context.system_prompt
        blocks = [{"text": prompt}] if isinstance(prompt, str) else prompt
        system = formats.read("bedrock", {"system": blocks, "messages": []}) if prompt else None
        tools = [*({"toolSpec": spec} for spec in self._context.tool_specs), *added]
        policy = self._binding.policy_for(system, tools)
        # A model that has a `cache_config` places its own marks.
        takes_marks = model.model_info.capabilities.prompt_caching == "cache_points"
        cache = policy.cache and takes_marks and not setting(model, "cache_config")
        return dataclasses.replace(policy, model=policy.model or model_id(model), cache=cache)

    def _with(self, request: Json, added: list[Json]) -> InvokeModelContext:
        messages: Any = messages_in(request)
        if added:
            messages[-1]["content"] += added
        return self._context.replace(
            messages=messages, system_prompt=request.get("system") or self._context.system_prompt
        )

    async def _sent(self, request: Json, added: list[Json]) -> Events:
        try:
            async with aclosing(self._chunks(self._with(request, added))) as chunks:
                async for chunk in chunks:
                    yield chunk
        except ContextWindowOverflowException as error:
            if is_overflow(error):
                raise
            # Strands knows the words of more providers than the store does.
            raise ContextWindowOverflowException(f"The prompt is too long: {error}") from error

    async def _drafted(self, context: InvokeModelContext) -> Events:
        async with aclosing(self._chunks(context)) as chunks:
            if (first := await anext(chunks, None)) is None:
                return
            async with self._history.chat.replying("bedrock") as reply:
                await reply.add(first)
                yield None
                async for chunk in chunks:
                    await reply.add(chunk)
                    yield None

    async def _chunks(self, context: InvokeModelContext) -> Events:
        """From the model's first event on, one for each of Strands' events, so that none of those is held up."""
        async with aclosing(self._proceed(context)) as events:
            async for event in events:
                if isinstance(event, ModelStopReason):
                    self._stop = event  # Strands acts on this one, so it waits until the reply is stored.
                    continue
                self._passing.append(event)
                chunk = event.get("event")
                if isinstance(chunk, dict):
                    self._has_begun = True
                    yield _as_bedrocks(chunk, model_id(context.model))
                elif self._has_begun:
                    yield {}


def _as_bedrocks(chunk: Json, model: str | None) -> Json:
    if "metadata" not in chunk:
        return chunk
    # This is the one place where Converse names a model.
    metadata: Json = {"trace": {"promptRouter": {"invokedModelId": model}}}
    if counts := chunk["metadata"].get("usage"):
        usage = usage_of(counts)
        metadata["usage"] = {
            "inputTokens": usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens,
            "outputTokens": usage.output_tokens,
            "cacheReadInputTokens": usage.cache_read_tokens,
            "cacheWriteInputTokens": usage.cache_write_tokens,
        }
    return {"metadata": metadata}
