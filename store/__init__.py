"""Keeps AI agents' conversations in SQLite or PostgreSQL, and hands back history that fits a token budget.

The names below, ``store.counters`` and the modules of ``store.integrations`` are the public API.
"""

from store import formats
from store.api.aio import AsyncConversation, AsyncState, AsyncStore
from store.api.conversation import Conversation
from store.api.store import Store
from store.database.schema import include_name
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
    SchemaMissing,
    StoreError,
    ToolError,
)
from store.formats.refusals import is_overflow
from store.formats.registry import FormatName, recall_tool
from store.log.attempts import Attempt
from store.log.state import State
from store.loop.reply import AsyncReply, Reply
from store.loop.summaries import summary_prompt
from store.model.anda import Attachment, any_from, any_into, to_part
from store.model.message import Message, Usage
from store.model.owners import EVERYONE, Everyone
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
from store.model.reports import (
    Branch,
    CacheMissStats,
    CallLink,
    LargeOutput,
    ModelStats,
    Overview,
    RedactionPreview,
    RoleStats,
    SentWindow,
    Stats,
    ToolStats,
    WindowStats,
)
from store.model.results import (
    Appended,
    CacheMiss,
    ConversationInfo,
    Decision,
    Draft,
    Entry,
    Grouping,
    Request,
    RequestFailure,
    Reset,
    SearchHit,
    Spend,
    Status,
    ToolExchange,
)
from store.model.steps import Summary
from store.model.window import Edit, EditKind, Window
from store.render import render_html
from store.render.slots import Slots
from store.transfer.exporter import export_formats
from store.transfer.files import has_checkpoints
from store.transfer.importer import ImportFailure, has_conversations, import_formats
from store.transfer.transcript import Imported
from store.window.fit import fit
from store.window.policy import Policy

__all__ = [
    "EVERYONE",
    "Action",
    "AnyPart",
    "Appended",
    "AssistantBlock",
    "AsyncConversation",
    "AsyncReply",
    "AsyncState",
    "AsyncStore",
    "Attachment",
    "Attempt",
    "Branch",
    "BudgetTooSmall",
    "CacheMiss",
    "CacheMissStats",
    "CallLink",
    "Citation",
    "Conflict",
    "ContentPart",
    "Conversation",
    "ConversationInfo",
    "Data",
    "DatabaseError",
    "Decision",
    "Draft",
    "Edit",
    "EditKind",
    "Entry",
    "ErasureWarning",
    "Everyone",
    "FileData",
    "FormatName",
    "Grouping",
    "ImportFailure",
    "Imported",
    "InlineData",
    "InvalidArgument",
    "InvalidMessage",
    "LargeOutput",
    "LimitExceeded",
    "Message",
    "ModelStats",
    "NotFound",
    "NotOwner",
    "Overview",
    "Part",
    "Policy",
    "Reasoning",
    "RedactionPreview",
    "Reply",
    "Request",
    "RequestFailure",
    "Reset",
    "Resource",
    "RoleStats",
    "SchemaMissing",
    "SearchHit",
    "SentWindow",
    "Slots",
    "Spend",
    "State",
    "Stats",
    "Status",
    "Store",
    "StoreError",
    "Summary",
    "Text",
    "ToolCall",
    "ToolError",
    "ToolExchange",
    "ToolOutput",
    "ToolStats",
    "Usage",
    "Window",
    "WindowStats",
    "any_from",
    "any_into",
    "export_formats",
    "fit",
    "formats",
    "has_checkpoints",
    "has_conversations",
    "import_formats",
    "include_name",
    "is_overflow",
    "recall_tool",
    "render_html",
    "summary_prompt",
    "to_part",
]
