"""The schema. Each table is declared by a record, whose fields are its columns. Times are Unix microseconds.

A conversation's id leads the key of all its rows, which lets Citus shard the tables. Branch 0 is the current path.
"""

import enum
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple, get_args, get_origin, get_type_hints

import msgspec
from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    ColumnElement,
    ForeignKeyConstraint,
    FromClause,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    PrimaryKeyConstraint,
    Table,
    Text,
    column,
    text,
)

Big = Annotated[int, BigInteger()]
Name = Annotated[str, Text().with_variant(Text(collation="C"), "postgresql")]
"""Text that compares byte by byte, whatever the database's locale."""

_TYPES: dict[type, Any] = {int: Integer(), str: Text(), bytes: LargeBinary(), bool: Boolean()}

metadata = MetaData(naming_convention={"pk": "%(table_name)s_pkey", "fk": "%(table_name)s_fkey"})


class Record(msgspec.Struct, gc=False):
    """A row of a table or of a query. Each field is the column of that name."""


class Travels(enum.Flag):
    """Where a table's rows go with their conversation."""

    NOWHERE = 0
    FORKS = enum.auto()
    BRANCHES = enum.auto()
    """They belong to a position, which is the third column of their key."""
    ARCHIVES = enum.auto()
    EVERYWHERE = FORKS | BRANCHES | ARCHIVES


class Declaration(NamedTuple):
    record: type[Record]
    holds_text: bool
    """Whether users' text can be in it, so that a redaction must search it."""
    travels: Travels


declared: dict[Table, Declaration] = {}
"""Every table, each after the one that it hangs from."""


def _column(name: str, hint: Any) -> Column[Any]:
    nullable = type(None) in get_args(hint)
    held = get_args(hint)[0] if nullable else hint
    return Column(name, get_args(held)[1] if get_origin(held) is Annotated else _TYPES[held], nullable=nullable)


def _table(
    name: str,
    record: type[Record],
    *indexes: Index,
    key: Sequence[str],
    holds_text: bool,
    travels: Travels,
    parent: Table | None = None,
    rowid: bool = True,
) -> Table:
    """A table with a column for each field of ``record``. Its ``key`` begins with the key of its ``parent``."""
    hints = get_type_hints(record, include_extras=True)
    columns = [_column(field, hints[field]) for field in record.__struct_fields__]
    links = [] if parent is None else [ForeignKeyConstraint(key[: len(parent.primary_key)], list(parent.primary_key))]
    table = Table(name, metadata, *columns, PrimaryKeyConstraint(*key), *links, *indexes, sqlite_with_rowid=rowid)
    declared[table] = Declaration(record, holds_text, travels)
    return table


def _partial(name: str, *columns: Any, where: str, unique: bool = False) -> Index:
    """An index of the rows that meet ``where``. It serves only a query that repeats that condition."""
    return Index(name, *columns, unique=unique, sqlite_where=text(where), postgresql_where=text(where))


def columns_of(record: type[msgspec.Struct], source: FromClause, **others: Any) -> list[ColumnElement[Any]]:
    """What to select so that ``record(*row)`` reads a row. Fields that ``others`` lacks come from ``source``."""
    return [others[name].label(name) if name in others else source.c[name] for name in record.__struct_fields__]


VERSION_TABLE = "store_alembic_version"
SEARCH_PREFIX = "store_search_"

_MESSAGE_KEY = ("conversation_id", "branch", "position")
_PART_KEY = (*_MESSAGE_KEY, "part_index")


class ConversationRecord(Record):
    id: Name
    owner: Name | None
    version: Big
    message_count: int
    tokens: Big
    next_position: int
    created_at: Big
    updated_at: Big
    history_mark: Big
    """Random, and made anew when the conversation is created or rewritten. An append leaves it as it is."""
    write_mark: Big
    """Random, and made anew by every write."""
    draft_id: Big | None = None
    """Random, while a reply is being streamed. A writer whose mark is no longer here has been interrupted."""
    title: str | None = None
    metadata: str | None = None
    parent_id: Name | None = None
    """The conversation that this one is a child of. It is no foreign key, since the two may be on different shards."""
    child_name: Name | None = None
    parent_call: str | None = None
    """The ref of the parent's call, a space, and that call's time."""
    redacted_version: Big | None = None
    """The version that the last redaction made. No reply to an older window is stored."""
    notes_mark: Big | None = None
    """Random, and made anew when a message before the last is pinned, unpinned or annotated."""
    incarnation: Big = 0
    """Random. It tells the conversation from an earlier or a later one with the same id."""
    lineage: Big | None = None
    """Random, and the same in a conversation and in all that were forked from it or from each other."""


conversations = _table(
    "store_conversations",
    ConversationRecord,
    Index("store_conversations_by_time", "updated_at", "id"),
    _partial("store_conversations_by_owner", "owner", "updated_at", "id", where="owner IS NOT NULL"),
    _partial("store_conversations_by_parent", "parent_id", "child_name", where="parent_id IS NOT NULL"),
    _partial("store_conversations_by_lineage", "lineage", where="lineage IS NOT NULL"),
    key=["id"],
    holds_text=True,
    travels=Travels.FORKS | Travels.ARCHIVES,
)


class MessageRecord(Record):
    conversation_id: Name
    role: str
    tokens: int
    branch: int = 0
    position: int = 0
    nonce: Big = 0
    """Random. With the position, it names this message on whatever branch it is."""
    id: Name | None = None
    """The host's own id."""
    pinned: bool = False
    """Whether it outlasts a cut: the host pinned it, or it changes the tools or a setting."""
    version: Big = 0
    created_at: Big = 0
    running_tokens: Big = 0
    turn_position: int | None = None
    reply_position: int | None = None
    compaction_position: int | None = None
    ready_for: Big | None = None
    ready_from: int | None = None
    origin: str | None = None
    envelope: str | None = None
    model: str | None = None
    input_tokens: Big | None = None
    output_tokens: Big | None = None
    cache_read_tokens: Big | None = None
    cache_write_tokens: Big | None = None


messages = _table(
    "store_messages",
    MessageRecord,
    _partial("store_messages_by_id", "conversation_id", "id", "branch", where="id IS NOT NULL", unique=True),
    # With ``position`` as the last column, SQLite would prefer the primary key, and read every message.
    _partial("store_messages_turns", "conversation_id", "branch", "turn_position", where="turn_position = position"),
    # Unless a query matches more columns here, SQLite prefers to read all messages by the primary key.
    _partial("store_messages_pinned", "conversation_id", "branch", "pinned", "position", where="pinned"),
    # Without the sum, PostgreSQL would also use this to read one branch, and pass the messages of all its siblings.
    _partial("store_messages_set_aside", "conversation_id", "position", "nonce", where="branch + 0 <> 0"),
    key=_MESSAGE_KEY,
    parent=conversations,
    rowid=False,
    holds_text=True,
    travels=Travels.EVERYWHERE,
)


class PartRecord(Record):
    conversation_id: Name
    part_index: int
    tokens: int
    type: str
    body: str
    exact_json: str | None = None
    data: bytes | None = None
    branch: int = 0
    position: int = 0
    call_position: int | None = None
    call_index: int | None = None
    marked_error: bool | None = None
    """What the host said of an output that has no flag. It is kept here so that it goes wherever the output goes."""
    terms: Name | None = None
    """The hashes of its terms, which the search index is made from. ``None`` until it is indexed."""
    files: str | None = None
    """The digest and the length of each of its files, as JSON."""


parts = _table(
    "store_parts",
    PartRecord,
    _partial("store_parts_with_files", "conversation_id", where="files IS NOT NULL"),
    key=_PART_KEY,
    parent=messages,
    holds_text=True,
    travels=Travels.EVERYWHERE,
)


class CallRecord(Record):
    conversation_id: Name
    position: int
    part_index: int
    reply_position: int
    called_at: Big
    call_id: Name | None
    name: Name
    owner: Name | None
    status: str = "pending"
    branch: int = 0
    answered_at: Big | None = None
    output_position: int | None = None
    output_index: int | None = None
    marked_status: str | None = None
    """The status that the host gave the call, or ``void`` from the start. Checking and repairing leave it as it is."""
    claim: Big | None = None
    """Random once the call is claimed, or else `COPIED` or `SPENT`. Only a call with none can be started."""
    started_at: Big | None = None
    renewed_at: Big | None = None
    """When the claim's holder was last heard from, by the database's clock."""
    decision: str | None = None
    """As JSON."""


COPIED = 0
"""The claim of a call that came by a fork, an import or an upgrade, and so may have run somewhere else."""
SPENT = 1
"""The claim of a call that nobody claimed, but that has had an output."""


_CURRENT = "branch = 0"
_NOT_OK = f"{_CURRENT} AND status <> 'ok'"
_OPEN = f"{_CURRENT} AND output_position IS NULL"


def _open_calls_by(name: str) -> Index:
    """In the order in which outputs answer them: the latest reply first, and its calls from first to last."""
    order = column("reply_position", Integer).desc(), "position", "part_index"
    # Without ``branch`` among the columns, SQLite would prefer the primary key, which matches more of them.
    return _partial(f"store_tool_calls_open_by_{name}", "conversation_id", "branch", name, *order, where=_OPEN)


tool_calls = _table(
    "store_tool_calls",
    CallRecord,
    _partial("store_tool_calls_by_id", "call_id", "conversation_id", "position", "part_index", where=_CURRENT),
    _partial("store_tool_calls_by_name", "name", "called_at", where=_CURRENT),
    _partial("store_tool_calls_by_time", "called_at", where=_CURRENT),
    _partial("store_tool_calls_by_owner", "owner", "called_at", where=f"{_CURRENT} AND owner IS NOT NULL"),
    _partial("store_tool_calls_by_status", "status", "called_at", where=_NOT_OK),
    _partial(
        "store_tool_calls_by_owner_status", "owner", "status", "called_at", where=f"{_NOT_OK} AND owner IS NOT NULL"
    ),
    _open_calls_by("call_id"),
    _open_calls_by("name"),
    key=_PART_KEY,
    parent=parts,
    holds_text=True,
    travels=Travels.EVERYWHERE,
)


class SummaryRecord(Record):
    conversation_id: Name
    through: int
    tokens: int
    text: str
    branch: int = 0


summaries = _table(
    "store_summaries",
    SummaryRecord,
    key=["conversation_id", "branch", "through"],
    parent=conversations,
    holds_text=True,
    travels=Travels.EVERYWHERE,
)


class AppendRecord(Record):
    conversation_id: Name
    key: Name
    digest: str
    version: Big
    position: int


appends = _table(
    "store_appends",
    AppendRecord,
    key=["conversation_id", "key"],
    parent=conversations,
    holds_text=False,
    travels=Travels.ARCHIVES,
)


class BranchRecord(Record):
    """A tail that was set aside."""

    conversation_id: Name
    branch: int
    first_position: int
    parent_position: int
    """With ``parent_nonce``, the message that the branch hangs from. They are -1 and 0 if nothing comes before it."""
    parent_nonce: Big
    sibling_number: int
    """The branches of one parent are numbered from 1 with no gap, so the highest number is their count."""
    version: Big
    """The conversation's version when the branch was set aside."""


branches = _table(
    "store_branches",
    BranchRecord,
    Index("store_branches_by_parent", "conversation_id", "parent_position", "parent_nonce", "sibling_number"),
    key=["conversation_id", "branch"],
    parent=conversations,
    holds_text=False,
    travels=Travels.ARCHIVES,
)


class WindowRecord(Record):
    """The window that a reply answered, as JSON."""

    conversation_id: Name
    position: int
    body: str
    branch: int = 0


windows = _table(
    "store_windows",
    WindowRecord,
    key=_MESSAGE_KEY,
    parent=messages,
    rowid=False,
    holds_text=True,
    travels=Travels.EVERYWHERE,
)


class PromptRecord(Record):
    """A system prompt or a list of tools, which windows name by its digest."""

    conversation_id: Name
    digest: Name
    body: str


prompts = _table(
    "store_prompts",
    PromptRecord,
    key=["conversation_id", "digest"],
    parent=conversations,
    holds_text=True,
    travels=Travels.FORKS | Travels.ARCHIVES,
)


class DraftRecord(Record):
    """A reply that is still arriving. It goes nowhere, since its writer does not."""

    conversation_id: Name
    format: str
    window_body: str | None
    request_nonce: Big | None = None
    """With ``started_at``, the key of its request in the ledger."""
    started_at: Big | None = None


drafts = _table(
    "store_drafts",
    DraftRecord,
    key=["conversation_id"],
    parent=conversations,
    holds_text=False,
    travels=Travels.NOWHERE,
)


class DraftChunkRecord(Record):
    """The events that one save added, as a JSON list. They are numbered from 0 through the whole draft."""

    conversation_id: Name
    first_event: int
    body: str


draft_chunks = _table(
    "store_draft_chunks",
    DraftChunkRecord,
    key=["conversation_id", "first_event"],
    parent=drafts,
    holds_text=True,
    travels=Travels.NOWHERE,
)


class _StateRecord(Record):
    """A value is JSON in ``body``, or bytes in ``data``."""

    namespace: Name
    key: Name
    body: str | None
    data: bytes | None


class ConversationStateRecord(_StateRecord):
    conversation_id: Name
    files: str | None = None
    """The files that the pieces of a large value are in."""


class OwnerStateRecord(_StateRecord):
    owner: Name


state = _table(
    "store_state",
    ConversationStateRecord,
    _partial("store_state_with_files", "conversation_id", where="files IS NOT NULL"),
    key=["conversation_id", "namespace", "key"],
    parent=conversations,
    holds_text=True,
    travels=Travels.FORKS | Travels.ARCHIVES,
)
owner_state = _table(
    "store_owner_state", OwnerStateRecord, key=["owner", "namespace", "key"], holds_text=True, travels=Travels.ARCHIVES
)


class FileRecord(Record):
    digest: Name
    """Of its bytes and its owner."""
    owner: Name | None
    facts: str | None
    """What the bytes were found to be when they were first appended, as JSON."""
    data: bytes
    """It comes last, so that SQLite can read the other columns without passing it."""


files = _table(
    "store_files",
    FileRecord,
    _partial("store_files_by_owner", "owner", where="owner IS NOT NULL"),
    key=["digest"],
    holds_text=True,
    travels=Travels.ARCHIVES,
)


class HolderRecord(Record):
    """A conversation with a row that names this file. It goes nowhere, since it is worked out from those rows."""

    conversation_id: Name
    digest: Name


file_holders = _table(
    "store_file_holders",
    HolderRecord,
    Index("store_file_holders_by_digest", "digest"),
    key=["conversation_id", "digest"],
    parent=conversations,
    rowid=False,
    holds_text=False,
    travels=Travels.NOWHERE,
)


class RequestRecord(Record):
    """One request to a model. It hangs from no conversation, since it outlasts its own."""

    conversation_id: Name
    made_at: Big
    """When it started, if the store was told, and otherwise when its reply was appended."""
    nonce: Big
    item: int = 0
    """Above 0, the row only adds what the request used on the side, or keeps a fingerprint from before a correction."""
    owner: Name | None = None
    is_orphan: bool = False
    """Whether its conversation has been deleted. Another may have the id now."""
    model: str | None = None
    response_id: str | None = None
    fingerprint: Big | None = None
    """A hash of the owner, the response's id, the model and the usage."""
    position: int | None = None
    reply_nonce: Big | None = None
    started_at: Big | None = None
    microseconds: Big | None = None
    is_interrupted: bool = False
    error_type: str | None = None
    error_status: int | None = None
    error_code: str | None = None
    cache_miss: str | None = None
    input_tokens: Big | None = None
    """This and the next three are ``None`` if the provider reported no usage. The others are ``None`` for 0."""
    output_tokens: Big | None = None
    cache_read_tokens: Big | None = None
    cache_write_tokens: Big | None = None
    cache_write_1h_tokens: Big | None = None
    input_audio_tokens: Big | None = None
    input_image_tokens: Big | None = None
    input_video_tokens: Big | None = None
    cache_audio_read_tokens: Big | None = None
    cache_image_read_tokens: Big | None = None
    output_audio_tokens: Big | None = None
    output_image_tokens: Big | None = None
    output_video_tokens: Big | None = None
    web_searches: Big | None = None


requests = _table(
    "store_requests",
    RequestRecord,
    Index("store_requests_by_time", "made_at"),
    _partial("store_requests_by_owner", "owner", "made_at", where="owner IS NOT NULL"),
    _partial("store_requests_failed", "made_at", where="error_type IS NOT NULL"),
    _partial("store_requests_by_fingerprint", "fingerprint", where="fingerprint IS NOT NULL", unique=True),
    key=["conversation_id", "made_at", "nonce", "item"],
    rowid=False,
    holds_text=False,
    travels=Travels.ARCHIVES,
)


class DeletionRecord(Record):
    """Says that an owner's conversation was deleted and not erased, so that a request which ends later is theirs."""

    conversation_id: Name
    incarnation: Big
    owner: Name
    deleted_at: Big


deletions = _table(
    "store_deletions",
    DeletionRecord,
    Index("store_deletions_by_owner", "owner"),
    key=["conversation_id", "incarnation"],
    rowid=False,
    holds_text=False,
    travels=Travels.NOWHERE,
)


class RemainsRecord(Record):
    """On SQLite, says that the file may hold bytes of what was removed."""

    owners: Name
    """A group of owners, by a short hash. One that begins with a star stands for all."""


remains = _table("store_remains", RemainsRecord, key=["owners"], rowid=False, holds_text=False, travels=Travels.NOWHERE)


CONVERSATION_TABLES = [table for table in declared if table is conversations or table.foreign_keys]
"""Those whose rows go when their conversation does."""
HOLDING_FILES = [table for table in CONVERSATION_TABLES if "files" in table.c]
"""A file is kept for as long as a row of one of these names it."""


def travelling(where: Travels) -> list[Table]:
    """The tables that hang from a conversation and go there, each after its parent."""
    return [table for table in CONVERSATION_TABLES if table is not conversations and where in declared[table].travels]


def position_in(table: Table) -> Column[int]:
    """For a table that travels with branches: the position that a row belongs to."""
    return table.primary_key.columns[2]


def include_name(name: str | None, type_: str, parent_names: object = None) -> bool:
    """Pass this to ``context.configure(include_name=...)``, and your Alembic autogenerate leaves our tables alone."""
    ours = name in metadata.tables or name == VERSION_TABLE or (name or "").startswith(SEARCH_PREFIX)
    return not (type_ == "table" and ours)
