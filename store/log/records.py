"""The record that a reply keeps of the window that it answered, and the prompts that records name."""

import functools
import re
from itertools import dropwhile, takewhile
from typing import Any

import msgspec
from msgspec.structs import astuple, replace
from sqlalchemy import bindparam, func, select

from store.database.encoding import DECODING_ERRORS, Encoded
from store.database.schema import PromptRecord, WindowRecord, prompts, windows
from store.database.session import ONE, Prepared, Session, in_conversation, on_path
from store.errors import DatabaseError, InvalidArgument, NotFound
from store.formats.extras import RESPONSE_ONLY, note
from store.log.conversations import Head
from store.log.messages import in_range, is_intact, nonce_at
from store.model.json import loads
from store.model.message import Message
from store.model.parts import AnyPart, Citation, InlineData
from store.model.window import Plan, ReplyRecord, Settings, Window, digest_of
from store.window.cache_misses import with_cache_miss
from store.window.request import with_digest

_decode = msgspec.json.Decoder(ReplyRecord).decode
_FAMILY = re.compile(r"(claude|gpt|gemini)-[a-z0-9.-]+")
_SNAPSHOT = re.compile(r"(-0)?(-(\d{4}-?\d\d-?\d\d|\d{3,4}|v\d+|preview.*))*$")


def to_record(window: object, id: str) -> Window:
    """The window that a reply of conversation ``id`` is to be stored with. Its record has the request's digest."""
    if not isinstance(window, Window):
        raise InvalidArgument(
            f"window must be a Window from chat.window(), not a value of type {type(window).__name__}."
        )
    if window._conversation_id != id:
        made = "by fit()" if window._conversation_id is None else f"for {window._conversation_id!r}"
        raise InvalidArgument(f"This window was made {made}, not for conversation {id!r}, so nothing was appended.")
    record = with_cache_miss(window)
    return with_digest(window if record is window._record else window._with(_record=record))


def deleted_since(id: str) -> NotFound:
    return NotFound(f"Conversation {id!r} was deleted after the window was made, so nothing was stored.")


def is_redacted(window: Window, head: Head) -> bool:
    """Whether the window may have shown the model a secret that has been removed since. The reply can repeat it."""
    return (head.redacted_version or 0) > window.version


def is_stored(window: Window, session: Session, head: Head) -> bool:
    """Whether the history that the window was made from is still on the current path."""
    if window._write_mark == head.write_mark:
        return True
    end = window._record.end
    if is_redacted(window, head) or head.next_position < end:
        return False
    return nonce_at(session, head.id, end - 1) == window._last_nonce


def is_newest(window: Window, session: Session, head: Head) -> bool:
    return head.next_position == window._record.end and is_stored(window, session, head)


def decode_record(body: str, id: str) -> ReplyRecord:
    try:
        return _decode(body)
    except DECODING_ERRORS as error:
        raise DatabaseError(
            f"The record of a window in conversation {id!r} cannot be decoded. Restore it from a backup."
        ) from error


_NEWEST = Prepared(
    select(windows.c.position, windows.c.body)
    .where(in_range(windows))
    .order_by(windows.c.position.desc())
    .limit(bindparam("count"))
)


def newest(session: Session, id: str, start: int, stop: int, count: int) -> list[tuple[int, ReplyRecord]]:
    """The last ``count`` in a range, newest first, each with the position of its reply."""
    rows = session.rows(_NEWEST, conversation=id, start=start, stop=stop, count=count)
    return [(position, decode_record(body, id)) for position, body in rows]


def _digests() -> Prepared:
    at = windows.c.position
    # A reply of several messages has its record at the first, which may be before the range.
    before = select(at).where(on_path(windows), at <= bindparam("start")).order_by(at.desc()).limit(ONE).correlate(None)
    start = func.coalesce(before.scalar_subquery(), bindparam("start"))
    return Prepared(select(at, windows.c.body).where(in_range(windows, start=start), is_intact()))


_DIGESTS = _digests()


def digests(session: Session, head: Head, start: int) -> dict[int, str]:
    """For each message from ``start`` on that is of a recorded reply, the digest of the request that it answered."""
    values = {"start": start, "stop": head.next_position, "history_mark": head.history_mark}
    rows = [(at, decode_record(body, head.id)) for at, body in session.rows(_DIGESTS, conversation=head.id, **values)]
    return {at + offset: record.digest for at, record in rows for offset in range(record.messages)}


def prompt(session: Session, id: str, digest: str | None) -> Any:
    """The system prompt, the tools or the pins that a record names, as JSON; ``None`` if there are none."""
    if digest is None:
        return None
    body = session.value(select(prompts.c.body).where(in_conversation(prompts, id), prompts.c.digest == digest))
    return None if body is None else loads(body)


def add_prompts(session: Session, id: str, bodies: dict[str, str]) -> None:
    """Those that are not stored yet. The caller holds the conversation's lock."""
    if bodies:
        stored = session.column(
            select(prompts.c.digest).where(in_conversation(prompts, id), prompts.c.digest.in_(bodies))
        )
        session.insert(
            prompts, [PromptRecord(id, digest, body) for digest, body in bodies.items() if digest not in stored]
        )


def window_records(record: ReplyRecord | None, messages: list[Encoded]) -> list[WindowRecord]:
    """The row for the first reply in ``messages``, whose records have been told their places."""
    if record is None:
        return []
    from_reply = dropwhile(lambda encoded: encoded.message.role != "assistant", messages)
    if not (reply := list(takewhile(lambda encoded: encoded.message.role == "assistant", from_reply))):
        return []
    record = replace(_with_usage(record, [encoded.message for encoded in reply]), messages=len(reply), ask=())
    first, body = reply[0].record, msgspec.json.encode(_trimmed(record)).decode()
    return [WindowRecord(first.conversation_id, first.position, body, first.branch)]


def _trimmed(value: ReplyRecord | Settings | Plan) -> list[Any]:
    """A record, and its settings and plan, as an array without the defaults at its end. Decoding restores them."""
    fields, defaults = list(astuple(value)), list(value.__struct_defaults__)
    while defaults and fields[-1] == defaults.pop():
        fields.pop()
    return [_trimmed(field) if type(field) in (Settings, Plan) else field for field in fields]


def with_model(reply: list[Message], record: ReplyRecord | None) -> list[Message]:
    """Some responses, such as Bedrock's, do not name their model."""
    asked = record.settings.model if record else None
    return [
        replace(message, model=asked) if asked and message.role == "assistant" and not message.model else message
        for message in reply
    ]


def _with_usage(record: ReplyRecord, reply: list[Message]) -> ReplyRecord:
    """``record``, with what the reply's usage shows. A window's own record names the model that answered last."""
    usage = next((message.usage for message in reversed(reply) if message.usage), None)
    name = next((message.model for message in reply if message.model), None)
    if usage is None or not usage.input_tokens or any(map(_ran_tools, reply)):
        return record
    earlier, answered_by = record.answered_by, name and _sign_of(name)
    record = replace(record, answered_by=answered_by, reported=usage.input_tokens, cached=usage.cache_read_tokens)
    settings, calibration = record.settings, record.calibration
    if settings.has_counter:
        return record
    if record.ceiling and record.is_ceiling_estimated:
        # From now on windows are counted as the provider counts, so the ceiling must be too.
        ceiling = max(record.ceiling * usage.input_tokens // max(1, record.tokens), record.ceiling // 2)
        record = replace(record, ceiling=ceiling, is_ceiling_estimated=False)
    if answered_by != earlier:
        # One answer from another model is a fallback. Only when that goes on is the name taken for an alias.
        if settings.model and name and _are_other_models(settings.model, name):
            return record
        calibration = calibration if earlier is None or answered_by is None else type(calibration)()
    return replace(record, calibration=calibration.after(record.estimate, min(usage.input_tokens, 2**40)))


def _ran_tools(message: Message) -> bool:
    """What a provider's own tools read is counted as input, and is not in the next request."""
    made = (Citation, InlineData)
    return any(type(part) is AnyPart or (type(part) in made and note(part, RESPONSE_ONLY)) for part in message.content)


@functools.lru_cache
def _sign_of(model: str) -> str:
    return digest_of(_plain(model).encode("utf-8", "replace"))[:6]


def _plain(name: str) -> str:
    """A model's name without its host's prefix or the date of its snapshot."""
    family = _FAMILY.search(name.lower())
    return _SNAPSHOT.sub("", family[0], count=1).replace(".", "-") if family else name


def _are_other_models(asked: str, answered: str) -> bool:
    are_known = all(_FAMILY.search(name.lower()) for name in (asked, answered)) and "latest" not in asked
    return are_known and _plain(asked) != _plain(answered)
