"""A session for the OpenAI Agents SDK."""

import asyncio
import dataclasses
import re
from inspect import isawaitable
from typing import Any, Final

from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from store import Policy
from store.formats import read, write
from store.integrations._binding import Binding, needs_extra
from store.model.message import Message, Usage
from store.model.parts import ToolOutput
from store.model.values import copied
from store.pruning.fitting import fit
from store.pruning.options import Counter
from store.repository.asynchronous import AsyncStore
from store.repository.store import Store

with needs_extra("openai-agents"):
    from agents import FunctionTool, Handoff, ModelResponse, RunConfig, RunHooks, TResponseInputItem
    from agents.memory.session import await_session_mutation
    from agents.memory.session_settings import SessionSettings, coerce_session_settings, resolve_session_limit
    from agents.run_config import CallModelData, ModelInputData

__all__ = ["StoreSession"]

_FORMAT: Final = "openai-responses"
_SAID = ("role", "content", "summary", "call_id", "name", "arguments", "input", "action", "output")
_FAILURE = re.compile(r"An error occurred while running the tool\.|Tool '.*' timed out after \S+ seconds\.$")
"""How the runner words a tool's exception or timeout. Nothing else on the output tells it from a result."""


class StoreSession:
    """A ``Session``. ``Runner.run(agent, input, **session.options())`` also adds its input filter and its hooks."""

    def __init__(
        self,
        session_id: str,
        db: Store | AsyncStore,
        *,
        policy: Policy | None = None,
        budget: int | None = None,
        owner: str | UnsetType = UNSET,
        keep_outputs: int | None = None,
        counter: Counter | None = None,
        session_settings: SessionSettings | dict[str, Any] | None = None,
    ) -> None:
        self.session_id = session_id
        self.session_settings: SessionSettings | None = coerce_session_settings(session_settings or SessionSettings())
        self.hooks: RunHooks[Any] = _Hooks(self)
        """Saves a call before its tool runs, which the runner does not, so that a crash leaves it pending."""
        self._binding = Binding(db, _FORMAT, owner, policy, budget=budget, keep_outputs=keep_outputs, counter=counter)
        self._chat = self._binding.handle(session_id)
        self._given: list[Any] = []
        """What the runner has loaded and saved: its model's input, unless something else rewrites that."""
        self._unsaved: list[Any] = []
        """The last response, until a tool starts."""
        self._usage: tuple[object, Usage, str | None] | None = None
        """The identity of the last response's last item, and that response's usage and model, until they are saved."""
        self._saved_early: list[object] = []
        self._saving: asyncio.Future[Any] | None = None

    def options(self, run_config: RunConfig | None = None) -> dict[str, Any]:
        """The runner's ``session``, ``hooks`` and ``run_config`` arguments, the last based on yours."""
        given = run_config or RunConfig()

        async def both_filters(data: CallModelData[Any]) -> ModelInputData:
            if given.call_model_input_filter:
                filtered = given.call_model_input_filter(data)
                data = dataclasses.replace(data, model_data=await filtered if isawaitable(filtered) else filtered)
            return await self.input_filter(data)

        config = dataclasses.replace(given, call_model_input_filter=both_filters)
        return {"session": self, "hooks": self.hooks, "run_config": config}

    async def get_items(self, limit: int | None = None) -> list[TResponseInputItem]:
        """With a limit, the newest items exactly as stored. Without one, the window, or everything if no budget."""
        limit = resolve_session_limit(limit, self.session_settings)
        if limit is not None:
            return _items(write(_FORMAT, await self._chat.messages(last=limit)))[-limit:] if limit > 0 else []
        if self._binding.policy.budget is None:
            items = _items(write(_FORMAT, await self._chat.messages()))
        else:
            items = _items(await self._chat.run(self._binding.history))
        self._given = copied(items)
        return items

    async def add_items(self, items: list[TResponseInputItem]) -> None:
        early, new = list(self._saved_early), []
        for item in items:
            if (key := _identity(item)) in early:
                early.remove(key)
            else:
                new.append(item)
        if new:
            await await_session_mutation(self._chat.append(self._to_store(new)))
        self._given += copied(list(items))
        self._unsaved, self._saved_early = [], []

    async def pop_item(self) -> TResponseInputItem | None:
        message = await await_session_mutation(self._chat.pop())
        del self._given[-1:]
        return next(reversed(_items(write(_FORMAT, [message]))), None) if message else None

    async def clear_session(self) -> None:
        await await_session_mutation(self._chat.delete())
        self._given = []

    async def input_filter(self, data: CallModelData[Any]) -> ModelInputData:
        """A ``call_model_input_filter`` that holds every request of a run to the budget, instructions and tools too."""
        given, binding = data.model_data, self._binding
        beside = list(filter(None, [given.instructions, *map(_definition, [*data.agent.tools, *data.agent.handoffs])]))
        # While a tool runs, a request is that of an agent which the tool has started.
        if not self._saved_early and _substance(given.input) == _substance(self._given):
            window = await self._chat.run(lambda chat: chat.prepare(binding.policy_for(None, beside)))
        else:  # A handoff's filter or a callback has chosen what the model may see, and the log must not undo that.
            messages = read(_FORMAT, given.input)
            window = await asyncio.to_thread(fit, messages, binding.policy_for(None, beside))
        return ModelInputData(_items(window.request), given.instructions)

    def _to_store(self, items: list[Any]) -> list[Message]:
        """With what the items do not say themselves: a response's usage, and that a tool failed."""
        messages = [list(map(_with_failure, read(_FORMAT, [item]))) for item in items]
        if self._usage is not None:
            last_item, usage, model = self._usage
            if found := [at for at, item in enumerate(items) if _identity(item) == last_item]:
                messages[found[-1]][-1] = replace(messages[found[-1]][-1], usage=usage, model=model)
                self._usage = None
        return [message for some in messages for message in some]

    async def _save_early(self) -> None:
        if self._unsaved:
            items, self._unsaved = self._unsaved, []
            self._saved_early = list(map(_identity, items))
            self._saving = asyncio.ensure_future(self._chat.append(self._to_store(items)))
        if saving := self._saving:  # Tools that run in parallel all wait for the one write.
            try:
                await await_session_mutation(saving)
            except Exception:
                self._saved_early = []
                raise
            finally:
                self._saving = None


class _Hooks(RunHooks[Any]):
    def __init__(self, session: StoreSession) -> None:
        self._session = session

    async def on_llm_end(self, context: Any, agent: Any, response: ModelResponse) -> None:
        items = self._session._unsaved = list(response.to_input_items())
        counts, sent = response.usage, response.usage.input_tokens_details
        model = agent.model if isinstance(agent.model, str) else getattr(agent.model, "model", None)
        written = getattr(sent, "cache_write_tokens", None) or 0
        usage = Usage(counts.input_tokens, counts.output_tokens, sent.cached_tokens or 0, written)
        report = (_identity(items[-1]), usage, model if isinstance(model, str) else None) if items else None
        self._session._usage = report if usage != Usage() else None

    async def on_tool_start(self, context: Any, agent: Any, tool: Any) -> None:
        await self._session._save_early()


def _with_failure(message: Message) -> Message:
    match message.content:
        case [ToolOutput(output=str(text)) as output] if _FAILURE.match(text):
            failed = replace(output, is_error=True, extra={**(output.extra or {}), "$failed": True})
            return replace(message, content=[failed])
    return message


def _items(request: dict[str, Any]) -> list[Any]:
    """A conversation that was not written by a session can have instructions, or bare text as its input."""
    items = request["input"]
    items = [{"role": "user", "content": items}] if isinstance(items, str) else items
    return [{"role": "system", "content": request["instructions"]}, *items] if "instructions" in request else items


def _identity(item: Any) -> object:
    """What stays the same when the runner tidies an item."""
    if not isinstance(item, dict):
        return None
    kind = item.get("type", "message")
    if kind == "message" and item.get("role") != "assistant":
        return kind, item.get("content")
    return kind, item.get("call_id")


def _substance(items: list[Any]) -> list[object]:
    """All that the items say, less the calls that a crash left open and their reasoning, which the runner drops."""
    answered = {item.get("call_id") for item in items if str(item.get("type")).endswith("_output")}
    kept: list[object] = []
    is_open = False
    for item in reversed(items):
        kind = item.get("type", "message")
        if kind != "reasoning":
            is_open = "call_id" in item and item["call_id"] not in answered
        if not is_open:
            kept.append([kind, kind == "reasoning" and item.get("id"), *map(item.get, _SAID)])
    return kept


def _definition(tool: Any) -> Any:
    if isinstance(tool, FunctionTool):
        return {
            "type": "function",
            "name": tool.name,
            "description": tool.description,
            "parameters": tool.params_json_schema,
        }
    if isinstance(tool, Handoff):
        return {"name": tool.tool_name, "description": tool.tool_description, "parameters": tool.input_json_schema}
    return {"name": getattr(tool, "name", ""), "description": getattr(tool, "handoff_description", None)}
