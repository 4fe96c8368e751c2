"""Middleware for LangChain's ``create_agent``."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from store.errors import InvalidArgument
from store.formats.extras import note
from store.integrations._binding import Binding, Name, needs_extra
from store.pruning.options import Counter
from store.repository.asynchronous import AsyncConversation, AsyncStore
from store.repository.conversation import Conversation
from store.repository.store import Store

with needs_extra("langchain"):
    from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
    from langchain_core.messages import BaseMessage, RemoveMessage, messages_from_dict
    from langchain_core.utils.function_calling import convert_to_openai_tool
    from langgraph.config import get_config
    from langgraph.graph.message import REMOVE_ALL_MESSAGES

__all__ = ["StoreMiddleware"]

_FORMAT = "langchain"
_LOADED = "transcript-store-"
"""Begins the id of a loaded message that has none of its own, such as a stand-in, so that it is never saved."""


class StoreMiddleware(AgentMiddleware[Any, Any]):
    """Loads an invocation's history, saves each step, and sends the model the window.

    ``conversation`` and ``owner`` are text, or functions of the ``Runtime``. The conversation is by default the
    ``thread_id`` of the invocation's config.
    """

    def __init__(
        self,
        db: Store | AsyncStore,
        *,
        conversation: Name = None,
        budget: int | None = None,
        owner: Name = None,
        keep_outputs: int | None = None,
        counter: Counter | None = None,
    ) -> None:
        self._binding = Binding(db, _FORMAT, budget, keep_outputs, counter)
        self._conversation, self._owner = conversation or _thread_id, owner

    def _chat(self, runtime: Any) -> AsyncConversation:
        return self._binding.handle(self._conversation, self._owner, runtime)

    def _window(self, chat: Conversation, beside: list[Any]) -> list[Any]:
        return messages_from_dict(self._binding.window(chat, beside).request["messages"])

    def _begin(self, chat: Conversation, messages: list[BaseMessage]) -> dict[str, Any] | None:
        # Nothing is saved yet: other middleware may still redact the input.
        new, lacking = _unsaved(chat, messages)
        if not lacking:  # A checkpointer has brought the history, or there is none.
            return None
        history = self._window(chat, [])
        for number, message in enumerate(history):
            message.id = message.id or f"{_LOADED}{number}"
        return {"messages": [RemoveMessage(id=REMOVE_ALL_MESSAGES), *history, *new]}

    def _cut(self, chat: Conversation, request: ModelRequest[Any]) -> ModelRequest[Any]:
        _save(chat, request.state["messages"])
        tools = [tool if isinstance(tool, dict) else convert_to_openai_tool(tool) for tool in request.tools]
        system = request.system_message.content if request.system_message else None
        return request.override(messages=self._window(chat, [system, *tools]))

    def before_agent(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        return self._begin(self._chat(runtime)._blocking(), state["messages"])

    async def abefore_agent(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        return await self._chat(runtime)._run(lambda chat: self._begin(chat, state["messages"]))

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        return handler(self._cut(self._chat(request.runtime)._blocking(), request))

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
    ) -> ModelResponse[Any]:
        return await handler(await self._chat(request.runtime)._run(lambda chat: self._cut(chat, request)))

    def after_model(self, state: Any, runtime: Any) -> None:
        _save(self._chat(runtime)._blocking(), state["messages"])

    async def aafter_model(self, state: Any, runtime: Any) -> None:
        await self._chat(runtime)._run(lambda chat: _save(chat, state["messages"]))

    after_agent = after_model
    aafter_agent = aafter_model


def _thread_id(runtime: Any) -> str:
    if (thread_id := get_config().get("configurable", {}).get("thread_id")) is None:
        raise InvalidArgument(
            'No conversation is named. Invoke with {"configurable": {"thread_id": ...}}, or pass conversation=.'
        )
    return str(thread_id)


def _save(chat: Conversation, messages: Sequence[BaseMessage]) -> None:
    if new := _unsaved(chat, messages)[0]:
        chat.append(new, format=_FORMAT)


def _unsaved(chat: Conversation, messages: Sequence[BaseMessage]) -> tuple[list[BaseMessage], bool]:
    """Those that the log lacks, which their ids tell; and whether the log has a history that they lack."""
    ids = [message.id for message in messages]
    newest = chat.messages(last=1)
    if newest and (id := note(newest[0], "id")) and id in ids:
        new, lacking = messages[ids.index(id) + 1 :], False
    else:
        # Input without replies has no history in it, so the log need not be searched for it.
        searched = chat.messages() if newest and any(message.type == "ai" for message in messages) else newest
        stored = {note(message, "id") for message in searched}
        new, lacking = [message for message in messages if message.id not in stored], bool(newest)
    return [message for message in new if not (message.id or "").startswith(_LOADED)], lacking
