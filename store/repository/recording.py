"""Making the record that a reply keeps of the window that it answered."""

import re
from itertools import dropwhile, takewhile

import msgspec
from msgspec.structs import replace

from store.database import conversations, windows
from store.database.conversations import Head
from store.database.records import Encoded
from store.database.session import Session
from store.database.tables import WindowRecord
from store.errors import Conflict, InvalidArgument, NotFound
from store.formats.extras import RESPONSE_ONLY, note
from store.model.message import Message
from store.model.parts import AnyPart, Citation, InlineData
from store.model.window import ReplyRecord, Window, digest_of
from store.repository.scope import Scope
from store.window.request import with_digest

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
    return with_digest(window)


def existing(scope: Scope, head: Head | None) -> Head:
    if head is None:
        raise NotFound(f"Conversation {scope.id!r} was deleted after the window was made, so nothing was stored.")
    return head


def is_redacted(window: Window, session: Session, head: Head) -> bool:
    """Whether the window may have shown the model a secret that has been removed since. The reply can repeat it."""
    return head.version != window.version and conversations.redacted_version(session, head.id) > window.version


def is_stored(window: Window, session: Session, head: Head) -> bool:
    """Whether the history that the window was made from is still on the current path."""
    end = window._record.end
    if is_redacted(window, session, head):
        return False
    return head.next_position >= end and windows.nonce_at(session, head.id, end - 1) == window._last_nonce


def is_newest(window: Window, session: Session, head: Head) -> bool:
    return head.next_position == window._record.end and is_stored(window, session, head)


def prepare_reply(window: Window, session: Session, head: Head, *, at: int | None, must_follow: bool) -> None:
    """Under the lock: check that the history which the reply answered is still there, and store the prompts.

    With ``must_follow``, the reply may go only straight after that history.
    """
    if at is not None and at < window._record.end:
        raise InvalidArgument(f"The window holds messages that at={at} would remove. Truncate, then make the window.")
    if not (is_newest if must_follow else is_stored)(window, session, head):
        raise Conflict(
            f"Conversation {head.id!r} has changed since the window was made, so the reply was not appended. "
            "Read the new messages, then send again."
        )
    windows.add_prompts(session, head.id, window._prompts)


def window_records(record: ReplyRecord | None, given: list[Encoded]) -> list[WindowRecord]:
    """The row for the first reply in ``given``, whose records have been told their places."""
    if record is None:
        return []
    from_reply = dropwhile(lambda one: one.message.role != "assistant", given)
    if not (reply := list(takewhile(lambda one: one.message.role == "assistant", from_reply))):
        return []
    record = replace(_taught(record, [one.message for one in reply]), messages=len(reply))
    first = reply[0].record
    return [WindowRecord(first.conversation_id, first.position, msgspec.json.encode(record).decode(), first.branch)]


def with_model(reply: list[Message], record: ReplyRecord | None) -> list[Message]:
    """Some responses, such as Bedrock's, do not name their model."""
    asked = record.settings.model if record else None
    return [replace(one, model=asked) if asked and one.role == "assistant" and not one.model else one for one in reply]


def _taught(record: ReplyRecord, reply: list[Message]) -> ReplyRecord:
    """``record``, with what the reply's usage shows. A window's own record names the model that answered last."""
    usage = next((message.usage for message in reversed(reply) if message.usage), None)
    name = next((message.model for message in reply if message.model), None)
    if usage is None or not usage.input_tokens or any(map(_ran_tools, reply)):
        return record
    earlier, answered_by = record.answered_by, name and digest_of(_plain(name).encode("utf-8", "replace"))[:6]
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


def _plain(name: str) -> str:
    """A model's name without its host's prefix or the date of its snapshot."""
    found = _FAMILY.search(name.lower())
    return _SNAPSHOT.sub("", found[0], count=1).replace(".", "-") if found else name


def _are_other_models(asked: str, answered: str) -> bool:
    are_known = all(_FAMILY.search(name.lower()) for name in (asked, answered)) and "latest" not in asked
    return are_known and _plain(asked) != _plain(answered)
