"""Finding the prompt that a run's input has edited.

Beside a checkpointer, a prompt that comes again under its id replaces the old one in place, and the old replies still
follow it. Middleware sees only that result. Comparing it with the log is not enough, since the log also differs from
the state after a redaction, so each run leaves a note in the state of what its prompts were.
"""

import zlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypedDict

from store import Conversation, Store, Window
from store.integrations._langchain_log import id_of, is_edit

if TYPE_CHECKING:
    from langchain_core.messages import BaseMessage
    from langchain_core.runnables import RunnableConfig


class SaverOnTheLog:
    """A checkpointer that reads its messages from the log, so that a redaction changes both alike."""

    def _expect_reply(self, config: "RunnableConfig", db: Store, conversation: str, window: Window) -> None:
        """It may store a reply before the middleware does, and must then record the middleware's window."""
        raise NotImplementedError


class Prompts(TypedDict):
    last_id: str | None
    checksums: list[int]


def note_of(messages: Sequence["BaseMessage"], checkpointer: object) -> Prompts:
    prompts = [message for message in messages if message.type == "human"]
    # In the store, a checksum would outlive the text that a redaction removes.
    checksums = [] if isinstance(checkpointer, SaverOnTheLog) else list(map(_checksum, prompts))
    return {"last_id": prompts[-1].id if prompts else None, "checksums": checksums}


def suspects(messages: Sequence["BaseMessage"], before: Prompts | None) -> list[int]:
    """The places of the prompts that may have been edited. There are none if the input has added a prompt."""
    places = [place for place, message in enumerate(messages) if message.type == "human"]
    if not (before and places) or messages[places[-1]].id != before["last_id"]:
        return []
    known = set(before["checksums"])
    return [place for place in places if _checksum(messages[place]) not in known]


def outdated(chat: Conversation, messages: Sequence["BaseMessage"], places: list[int]) -> Sequence["BaseMessage"]:
    """What follows the newest of those prompts that differs from the log's."""
    stored = {id_of(entry): entry for entry in chat.entries()}
    for place in reversed(places):
        if (entry := stored.get(messages[place].id)) and is_edit(messages[place], entry):
            return messages[place + 1 :]
    return []


def _checksum(prompt: "BaseMessage") -> int:
    return zlib.crc32(ascii((prompt.id, prompt.content)).encode())
