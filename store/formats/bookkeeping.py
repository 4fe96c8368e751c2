"""Which of the values that integrations store are their bookkeeping, and so are passed over by a redaction.

They are declared here, and not by the integrations, since the program that redacts may have no framework installed.
"""

from enum import Enum, auto
from typing import Final, TypeAlias


class Holds(Enum):
    BOOKKEEPING = auto()
    """Ids, digests, times, versions and packed bytes. No user's text is ever put in such a place."""
    TEXT = auto()
    """The user's, the model's or the host's own values. All of it is searched, keys and numbers too."""
    FIELDS = auto()
    """A framework's own JSON, which is searched as a provider's is."""
    CALL_IDS = auto()
    """They change as they do in the messages."""
    CHANNEL = auto()
    """`TEXT`, in which an object whose only key is among `CHANNEL_TAGS` has that layout."""


Layout: TypeAlias = "Holds | dict[str, Layout] | tuple[Layout, ...]"
"""A dict is for an object, or for each of a list of them, and a tuple is for a list of that length.

The keys that a dict names are bookkeeping. With `OTHERS` all keys are, and without it the rest is `Holds.TEXT`.
"""
OTHERS: Final = "*"
DECLARED: Final = "$bookkeeping"
"""For any integration: the namespace of state, and the key in metadata, that hold nothing else."""

_KEPT, _TEXT, _FIELDS = Holds.BOOKKEEPING, Holds.TEXT, Holds.FIELDS


def _kept(names: str) -> dict[str, Layout]:
    return dict.fromkeys(names.split(), _KEPT)


_ADK_EVENT: Layout = {
    **_kept("timestamp invocationId author branch isolationScope nodeInfo modelVersion finishReason usageMetadata"),
    **_kept("avgLogprobs cacheMetadata cacheCreationTokenCount interactionId"),
    "longRunningToolIds": Holds.CALL_IDS,
    "customMetadata": _TEXT,
    "actions": {
        **_kept("rewindBeforeInvocationId transferToAgent"),
        "stateDelta": _TEXT,
        "agentState": _TEXT,
        "compaction": {**_kept("startTimestamp endTimestamp"), OTHERS: _FIELDS},
        OTHERS: _FIELDS,
    },
    OTHERS: _FIELDS,
}
_CLAUDE_ENTRY: Layout = {
    **_kept("type uuid parentUuid logicalParentUuid leafUuid sourceToolAssistantUUID sessionId agentId promptId"),
    **_kept("requestId timestamp version forkedFrom"),
    "message": {**_kept("id type role model usage stop_reason"), "content": _FIELDS},
    "toolUseResult": _TEXT,
    OTHERS: _FIELDS,
}
_STRANDS_INTERRUPTS: Layout = {"interrupts": {OTHERS: _kept("id name") | {OTHERS: _TEXT}}, OTHERS: _FIELDS}

METADATA: Final[Layout] = {
    DECLARED: _KEPT,
    **_kept("adk_set_aside strands_unfinished"),
    "adk_event": _ADK_EVENT,
    "adk_held_parts": _FIELDS,
    "claude_agent": {"project_key": _TEXT, "call_id": Holds.CALL_IDS, OTHERS: _KEPT},
    "langchain_as_sent": _FIELDS,
    "strands": {"tracking_id": _KEPT, "metadata": _kept("usage metrics")},
}
"""Of a message or a conversation."""

EXTRA: Final[dict[str | None, Layout]] = {
    "langchain": {**_kept("id type usage_metadata"), OTHERS: _FIELDS},
    "pydantic-ai": {**_kept("usage duration finish_reason history_digest run_id"), OTHERS: _FIELDS},
}
"""A message's ``extra``, by its origin."""

STATE: Final[dict[str, Layout]] = {
    DECLARED: _KEPT,
    **_kept("openai-agents claude_agent/uuids langgraph/checkpoints langgraph/writes langgraph/names"),
    "adk": {"session": {**_kept("id time"), "state": _TEXT}},
    "adk-app": _TEXT,
    "adk-user/": _TEXT,
    "summaries-of-views": {OTHERS: {"text": _TEXT, OTHERS: _KEPT}},
    "claude_agent": {"head": {**_kept("batches prompted_in"), "summary": {"created_at": _KEPT, OTHERS: _FIELDS}}},
    "claude_agent/batches": {
        OTHERS: {"is_indexed": _KEPT, "lines": {"entry": _CLAUDE_ENTRY, "copies": _FIELDS, OTHERS: _KEPT}}
    },
    "langgraph/copies": {OTHERS: (_KEPT, {**_kept("id type"), OTHERS: _FIELDS})},
    "langgraph/values": {OTHERS: Holds.CHANNEL},
    "strands": {
        "agent": {"data": {"state": _TEXT, "interrupt_state": _STRANDS_INTERRUPTS, OTHERS: _FIELDS}, OTHERS: _KEPT}
    },
    "strands/multi_agents": {OTHERS: {"current_task": _TEXT, "context": _TEXT, OTHERS: _FIELDS}},
}
"""A namespace, as an object of its keys. A name that ends in a slash stands for all that begin with it."""

CHANNEL_TAGS: Final[dict[str, Layout]] = {
    **_kept("@message @messages"),
    **dict.fromkeys(["@snapshot", "@overwrite", "@dict"], Holds.CHANNEL),
    "@send": (_KEPT, Holds.CHANNEL),
    "@spelled": (_KEPT, _kept("id role type")),
}
