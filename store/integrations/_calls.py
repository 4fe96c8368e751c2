"""Telling the log what became of a call, by the id that a framework knows it under."""

from collections.abc import Iterable
from contextlib import suppress

from store import Conversation, NotFound


def mark_waiting(chat: Conversation, call_ids: Iterable[str]) -> None:
    for call_id in call_ids:
        if (found := chat.tool_call(call_id)) and found.status == "pending":
            chat.mark(found.ref, "waiting")


def mark_started(chat: Conversation, call_id: str) -> None:
    """An approved call is ``pending`` again, so that a crash in its tool is not taken for a wait."""
    if (found := chat.tool_call(call_id)) and found.status == "waiting":
        chat.mark(found.ref, "pending")


def child_for(chat: Conversation, name: str, call_id: str | None) -> Conversation:
    found = chat.tool_call(call_id) if call_id else None
    return chat.child(name, call=found.ref if found else None)


def failure(error: BaseException) -> str:
    """The output of a call whose exception ended the run. Its text was not meant for the model, so it is left out."""
    return f"The tool raised {type(error).__name__}, which ended the run."


def position_of(id: str, chat: Conversation) -> int | None:
    """On the current path. The id may also be that of a message on another branch."""
    with suppress(NotFound):
        position = chat.entry(id).position
        return position if chat.entry(position).id == id else None
    return None


def tasks_in(namespace: str) -> list[str]:
    """Those of a LangGraph namespace. A number follows a task that starts a second graph, and tells a tool's apart."""
    tasks: list[str] = []
    for task in namespace.split("|"):
        if not task.isdigit():
            tasks.append(task)
        elif tasks and tasks[-1].startswith("tools:"):
            tasks[-1] += f":{task}"
    return tasks
