"""The store's recall tool, as a tool of ADK's."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any

from google.adk.tools import BaseTool, ToolContext
from google.genai import types

from store import AsyncConversation
from store.integrations._binding import RECALL, recalled


class RecallTool(BaseTool):  # type: ignore[misc]
    """It serves one request, and reads the conversation that the request's markers point into."""

    def __init__(self, opened: Callable[[], AbstractAsyncContextManager[AsyncConversation]]) -> None:
        super().__init__(name=RECALL["name"], description=RECALL["description"])
        self._opened = opened

    def _get_declaration(self) -> types.FunctionDeclaration:
        return types.FunctionDeclaration.model_validate(RECALL)

    async def run_async(self, *, args: dict[str, Any], tool_context: ToolContext) -> dict[str, str]:
        async with self._opened() as chat:
            return {"result": await chat.run(lambda plain: recalled(plain, args), writes=False)}
