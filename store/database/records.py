"""The rows that messages become."""

import hashlib

import msgspec

from store.database.codec import encode_part, encode_text, label
from store.database.envelopes import encode_envelope
from store.database.file_facts import encode_facts
from store.database.marks import new_nonce
from store.database.tables import CallRecord, MessageRecord, PartRecord
from store.formats.registry import outlasts_a_cut, void_calls
from store.model.json import is_strict
from store.model.message import MESSAGE_OVERHEAD, Message
from store.model.parts import ToolCall, ToolOutput, is_interim, part_tokens
from store.model.steps import Row, reply_of

_MOST_USAGE = 2**40  # So that a sum in SQL cannot overflow. The envelope keeps the number as it was given.


class Answer(msgspec.Struct, gc=False):
    """The output for a call that an earlier append wrote."""

    position: int
    part_index: int
    output_position: int
    output_index: int
    status: str


class Encoded(msgspec.Struct, gc=False):
    """A checked message, encoded and counted before any lock is taken. Its records still lack their place."""

    message: Message
    record: MessageRecord
    parts: list[PartRecord]
    size: int
    is_simple: bool
    """Whether any JSON parser takes the message, and the ``body`` of each part is all of that part."""


def encoded(conversation_id: str, message: Message) -> Encoded:
    envelope = encode_envelope(message)
    parts, tokens, size = [], MESSAGE_OVERHEAD, len(envelope or "")
    role, origin = encode_text(message.role), message.origin and encode_text(message.origin)
    is_simple = role is message.role and origin is message.origin
    is_simple = is_simple and (envelope is None or is_strict(msgspec.structs.replace(message, content=[])))
    for index, part in enumerate(message.content):
        body, exact, data = encode_part(part)
        cost = part_tokens(part)
        parts.append(
            PartRecord(
                conversation_id=conversation_id,
                part_index=index,
                tokens=cost,
                type=type(part).__name__,
                body=body,
                exact_json=exact,
                data=data,
                file_facts=None if data is None else encode_facts(part),
            )
        )
        tokens += cost
        size += len(body)
        if data is not None:
            size += len(data) + len(exact or "")
            is_simple = False
    record = MessageRecord(
        conversation_id=conversation_id, role=role, tokens=tokens, nonce=new_nonce(), origin=origin, envelope=envelope
    )
    record.pinned = outlasts_a_cut(message)
    if envelope is not None:
        record.id = message.id
        record.model = message.model and encode_text(message.model)
        if message.usage is not None:
            counts = (min(count, _MOST_USAGE) for count in msgspec.structs.astuple(message.usage))
            record.input_tokens, record.output_tokens, record.cache_read_tokens, record.cache_write_tokens = counts
    return Encoded(message, record, parts, size, is_simple)


def digest(messages: list[Encoded]) -> str:
    """Tells whether an append under a used key has the same messages."""
    hashed = hashlib.sha256()
    for one in messages:
        hashed.update(msgspec.json.encode([one.record.role, one.record.origin, one.record.envelope]))
        for part in one.parts:
            hashed.update((part.exact_json or part.body).encode())
            hashed.update(part.data or b"")
    return hashed.hexdigest()


def call_records(conversation_id: str, owner: str | None, rows: list[Row]) -> tuple[list[CallRecord], list[Answer]]:
    """The index entries for the calls in ``rows``, and the answers that ``rows`` give to earlier calls."""
    calls: dict[tuple[int, int], CallRecord] = {}
    answers: list[Answer] = []
    for row in rows:
        for index, part in enumerate(row.message.content):
            if type(part) is ToolCall:
                calls[row.position, index] = CallRecord(
                    conversation_id=conversation_id,
                    position=row.position,
                    part_index=index,
                    reply_position=reply_of(row),
                    called_at=row.created_at,
                    call_id=label(part.call_id) if part.call_id else None,
                    name=label(part.name),
                    owner=owner,
                )
            elif (
                type(part) is ToolOutput and not is_interim(part) and row.answers and (place := row.answers.get(index))
            ):
                status = "error" if part.is_error else "ok"
                if (call := calls.get(place)) is None:
                    answers.append(Answer(*place, row.position, index, status))
                else:
                    call.status, call.answered_at = status, row.created_at
                    call.output_position, call.output_index = row.position, index
    for place in void_calls(rows) if calls else ():
        call = calls[place]
        call.marked_status = "void"
        call.status = "void" if call.output_position is None else call.status
    return list(calls.values()), answers
