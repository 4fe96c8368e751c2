"""One request of a LangChain agent to its model: the window in it, its cache marks, and its streamed reply."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import takewhile
from typing import Any

from store import Conversation, Policy, Reply, Window
from store.integrations._binding import Binding, needs_extra
from store.integrations._langchain_log import FORMAT

with needs_extra("langchain"):
    from langchain.agents.middleware import ModelRequest
    from langchain_core.callbacks import BaseCallbackHandler
    from langchain_core.messages import AnyMessage, messages_from_dict
    from langchain_core.runnables.config import merge_configs, var_child_runnable_config
    from langchain_core.utils.function_calling import convert_to_openai_tool
    from langgraph.config import get_config

_MARK = {"type": "ephemeral"}


def policy_of(request: ModelRequest[Any], binding: Binding, chat: Conversation) -> Policy:
    before, after = _added(request)
    beside: list[Any] = [message.content for message in (*before, *after)]
    beside += (tool if isinstance(tool, dict) else convert_to_openai_tool(tool) for tool in request.tools)
    return binding.policy_with(chat, request.system_prompt, beside)


def with_window(request: ModelRequest[Any], policy: Policy, window: Window) -> ModelRequest[Any]:
    before, after = _added(request)
    history: list[Any] = messages_from_dict(window.request["messages"][1 if policy.system else 0 :])
    request = request.override(messages=[*before, *history, *after])
    return _marked_for_cache(request) if policy.cache else request


def _added(request: ModelRequest[Any]) -> tuple[list[AnyMessage], list[AnyMessage]]:
    """What other middleware has put before and after the state's messages, for this request alone."""
    in_state = {message.id for message in request.state["messages"]}
    before = list(takewhile(lambda message: message.id not in in_state, request.messages))
    return before, [message for message in request.messages[len(before) :] if message.id not in in_state]


def _marked_for_cache(request: ModelRequest[Any]) -> ModelRequest[Any]:
    """Anthropic's chat models turn this setting into a mark at the end. Any other model would refuse it."""
    if "anthropic" not in str(request.model._llm_type) or "cache_control" in request.model_settings:
        return request
    request = request.override(model_settings={**request.model_settings, "cache_control": dict(_MARK)})
    if (system := request.system_message) and system.content and isinstance(system.content, str):
        blocks = [{"type": "text", "text": system.content, "cache_control": dict(_MARK)}]
        return request.override(system_message=system.model_copy(update={"content": blocks}))
    return request


class Drafting(BaseCallbackHandler):
    """Keeps a reply as a draft if the model streams it. In an awaited run, LangChain calls this off the loop."""

    raise_error = True  # Otherwise the run would go on after the Stop button.

    def __init__(self, chat: Conversation, window: Window) -> None:
        self._chat, self._window = chat, window
        self._open = ExitStack()
        self._reply: Reply | None = None
        self._has_ended = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        config = get_config()
        callbacks = merge_configs({"callbacks": config.get("callbacks")}, {"callbacks": [self]})["callbacks"]
        token = var_child_runnable_config.set({**config, "callbacks": callbacks})
        try:
            yield
        finally:
            var_child_runnable_config.reset(token)

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **others: Any) -> None:
        if hasattr(chunk, "message") and not self._has_ended:
            self._reply = self._reply or self._open.enter_context(self._chat.replying(FORMAT, window=self._window))
            self._reply.add(chunk.message)

    @property
    def has_begun(self) -> bool:
        return self._reply is not None

    def end(self, error: BaseException | None) -> None:
        """A whole reply is saved later, as other middleware has left it. One that broke off is kept as it is."""
        self._has_ended = True
        if self._reply and error is None:
            self._reply.discard()
        self._open.__exit__(type(error) if error else None, error, None)
