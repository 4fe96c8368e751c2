"""Keeps AI agents' conversations in SQLite or PostgreSQL, and hands back history that fits a token budget.

The names below, ``store.counters`` and the modules of ``store.integrations`` are the public API.
"""

from store import formats
from store.database.tables import include_name
from store.errors import (
    BudgetTooSmall,
    Conflict,
    DatabaseError,
    ErasureWarning,
    InvalidArgument,
    InvalidMessage,
    LimitExceeded,
    NotFound,
    NotOwner,
    StoreError,
)
from store.formats.overflow import is_overflow
from store.formats.registry import FormatName, recall_tool
from store.loop.summaries import summary_prompt
from store.model.anda import Attachment, any_from, any_into, to_part
from store.model.message import Message, Usage
from store.model.parts import (
    Action,
    AnyPart,
    AssistantBlock,
    Citation,
    ContentPart,
    Data,
    FileData,
    InlineData,
    Part,
    Reasoning,
    Resource,
    Text,
    ToolCall,
    ToolOutput,
)
from store.model.results import Appended, ConversationInfo, Draft, Entry, Reset, SearchHit, Spend, Status, ToolExchange
from store.model.steps import Summary
from store.model.window import Edit, EditKind, Window
from store.render.html import render_html
from store.render.slots import Slots
from store.repository.asynchronous import AsyncConversation, AsyncStore
from store.repository.conversation import Conversation
from store.repository.replying import Reply
from store.repository.store import Store
from store.repository.streaming import AsyncReply
from store.transfer.transcript import Imported
from store.window.fit import fit
from store.window.policy import Policy

__all__ = [
    "Action",
    "AnyPart",
    "Appended",
    "AssistantBlock",
    "AsyncConversation",
    "AsyncReply",
    "AsyncStore",
    "Attachment",
    "BudgetTooSmall",
    "Citation",
    "Conflict",
    "ContentPart",
    "Conversation",
    "ConversationInfo",
    "Data",
    "DatabaseError",
    "Draft",
    "Edit",
    "EditKind",
    "Entry",
    "ErasureWarning",
    "FileData",
    "FormatName",
    "Imported",
    "InlineData",
    "InvalidArgument",
    "InvalidMessage",
    "LimitExceeded",
    "Message",
    "NotFound",
    "NotOwner",
    "Part",
    "Policy",
    "Reasoning",
    "Reply",
    "Reset",
    "Resource",
    "SearchHit",
    "Slots",
    "Spend",
    "Status",
    "Store",
    "StoreError",
    "Summary",
    "Text",
    "ToolCall",
    "ToolExchange",
    "ToolOutput",
    "Usage",
    "Window",
    "any_from",
    "any_into",
    "fit",
    "formats",
    "include_name",
    "is_overflow",
    "recall_tool",
    "render_html",
    "summary_prompt",
    "to_part",
]
