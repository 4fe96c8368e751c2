"""Middleware for LangChain's ``create_agent``."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any, Final

from msgspec import UNSET

from store import Policy
from store.errors import Conflict, InvalidArgument, StoreError
from store.formats.extras import note
from store.integrations._binding import Binding, Name, Owner, needs_extra, not_stored
from store.model.values import plain
from store.pruning.options import Counter
from store.repository.asynchronous import AsyncConversation, AsyncStore
from store.repository.conversation import Conversation
from store.repository.store import Store

with needs_extra("langchain"):
    from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse, ToolCallRequest
    from langchain_core.messages import BaseMessage, messages_from_dict
    from langchain_core.utils.function_calling import convert_to_openai_tool
    from langgraph.config import get_config
    from langgraph.runtime import get_runtime

__all__ = ["StoreMiddleware"]

_FORMAT: Final = "langchain"


class StoreMiddleware(AgentMiddleware[Any, Any]):
    """Saves each step, and sends the model the window in place of the state's messages.

    ``conversation`` and ``owner`` are text, or functions of the ``Runtime``. The conversation is by default the
    ``thread_id`` of the invocation's config.
    """

    def __init__(
        self,
        db: Store | AsyncStore,
        *,
        conversation: Name = None,
        policy: Policy | None = None,
        budget: int | None = None,
        owner: Owner = UNSET,
        keep_outputs: int | None = None,
        counter: Counter | None = None,
    ) -> None:
        self._binding = Binding(db, _FORMAT, owner, policy, budget=budget, keep_outputs=keep_outputs, counter=counter)
        self._conversation = conversation or _thread_id

    def _chat(self) -> AsyncConversation:
        return self._binding.handle(self._conversation, get_runtime())

    def _cut(self, chat: Conversation, request: ModelRequest[Any]) -> ModelRequest[Any]:
        _save(chat, request.state["messages"])
        # Other middleware may have added messages to this request alone.
        in_state = {message.id for message in request.state["messages"]}
        before = list(takewhile(lambda message: message.id not in in_state, request.messages))
        after = [message for message in request.messages[len(before) :] if message.id not in in_state]
        beside: list[Any] = [message.content for message in (request.system_message, *before, *after) if message]
        beside += (tool if isinstance(tool, dict) else convert_to_openai_tool(tool) for tool in request.tools)
        window: list[Any] = messages_from_dict(chat.prepare(self._binding.policy_for(None, beside)).request["messages"])
        return request.override(messages=[*before, *window, *after])

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        return handler(self._cut(self._chat().blocking(), request))

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
    ) -> ModelResponse[Any]:
        return await handler(await self._chat().run(lambda chat: self._cut(chat, request), writes=True))

    # A reply is saved as late as can be, so that whatever redacts or edits it has done so.
    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]) -> Any:
        self.after_agent(request.state, request.runtime)
        return handler(request)

    async def awrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]) -> Any:
        await self.aafter_agent(request.state, request.runtime)
        return await handler(request)

    def after_agent(self, state: Any, runtime: Any) -> None:
        _save(self._chat().blocking(), state["messages"])

    async def aafter_agent(self, state: Any, runtime: Any) -> None:
        await self._chat().run(lambda chat: _save(chat, state["messages"]), writes=True)


def _thread_id(runtime: Any) -> str:
    """An agent that a tool started inherits the thread, and gets a conversation of its own."""
    config = get_config().get("configurable", {})
    if config.get("thread_id") is None:
        raise InvalidArgument(
            'No conversation is named. Invoke with {"configurable": {"thread_id": ...}}, or pass conversation=.'
        )
    outer = config.get("checkpoint_ns", "").split("|")[:-1]
    return "/".join([str(config["thread_id"]), *(task for task in outer if task.startswith("tools:"))])


def _save(chat: Conversation, messages: Sequence[BaseMessage]) -> None:
    while True:
        version = chat.info().version
        with suppress(Conflict):  # Tools that run in parallel all try to save their reply.
            if new := _unsaved(chat, messages):
                chat.append(list(map(_storable, new)), format=_FORMAT, expect=version)
            return


def _unsaved(chat: Conversation, messages: Sequence[BaseMessage]) -> Sequence[BaseMessage]:
    """Those that the log lacks, which their ids tell."""
    ids = [message.id for message in messages]
    newest = chat.messages(last=1)
    if newest and (id := note(newest[0], "id")) and id in ids:
        return messages[ids.index(id) + 1 :]
    # Input without replies has no history in it, so the log need not be searched for it.
    searched = chat.messages() if newest and any(message.type == "ai" for message in messages) else newest
    stored = {note(message, "id") for message in searched}
    return [message for message in messages if message.id not in stored]


def _storable(message: BaseMessage) -> BaseMessage:
    artifact = getattr(message, "artifact", None)
    try:
        plain(artifact, "The artifact")
    except StoreError:
        return message.model_copy(update={"artifact": not_stored(artifact)})
    return message
