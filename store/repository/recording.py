"""Making the record that a reply keeps of the window that it answered."""

import re
from itertools import dropwhile, takewhile

import msgspec
from msgspec.structs import replace

from store.database import windows
from store.database.conversations import Head
from store.database.session import Session
from store.database.tables import WindowRecord
from store.errors import Conflict, InvalidArgument, InvalidMessage, NotFound
from store.formats.converting import write
from store.formats.extras import RESPONSE_ONLY, note
from store.formats.registry import writer
from store.model.message import Message
from store.model.parts import AnyPart, Citation, InlineData
from store.model.record import ReplyRecord, digest_of
from store.model.values import dumps
from store.model.window import Origin, Window
from store.pruning.binding import request_digest
from store.repository.scope import Scope

_FAMILY = re.compile(r"(claude|gpt|gemini)-[a-z0-9.-]+")
_SNAPSHOT = re.compile(r"(-0)?(-(\d{4}-?\d\d-?\d\d|\d{3,4}|v\d+|preview.*))*$")


class Recording(msgspec.Struct, frozen=True):
    """What an append stores beside a reply."""

    origin: Origin
    end: int
    """The length of the log that the window was made from."""
    index: int
    """Which of the appended messages begins the reply."""
    body: str
    prompts: dict[str, str]
    """By digest, the texts that the record names and that may not be stored yet."""
    must_follow: bool = False
    """Whether the reply may go only straight after what the window held."""

    def prepare(self, scope: Scope, session: Session, head: Head | None, at: int | None) -> None:
        """Under the lock: check that the history which the reply answered is still there, and store the prompts."""
        if head is None:
            raise NotFound(f"Conversation {scope.id!r} was deleted after the window was made, so nothing was stored.")
        if at is not None and at < self.end:
            raise InvalidArgument(
                f"The window holds messages that at={at} would remove. Truncate, then make the window."
            )
        is_there = windows.nonce_at(session, scope.id, self.end - 1) == self.origin.last_nonce
        if not is_there or head.next_position < self.end or (self.must_follow and head.next_position > self.end):
            raise Conflict(
                f"Conversation {scope.id!r} has changed since the window was made, so the reply was not appended. "
                "Read the new messages, then send again."
            )
        windows.add_prompts(session, scope.id, self.prompts)

    def records(self, head: Head, count: int) -> list[WindowRecord]:
        """``head`` is the conversation once ``count`` messages have been appended."""
        return [WindowRecord(head.id, head.next_position - count + self.index, self.body)]


def recording_of(window: object, messages: list[Message], id: str) -> Recording:
    if not isinstance(window, Window):
        raise InvalidArgument(
            f"window must be a Window from chat.window(), not a value of type {type(window).__name__}."
        )
    if window._origin.conversation_id != id:
        made = "by fit()" if window._origin.conversation_id is None else f"for {window._origin.conversation_id!r}"
        raise InvalidArgument(f"This window was made {made}, not for conversation {id!r}, so nothing was appended.")
    from_reply = list(dropwhile(lambda message: message.role != "assistant", messages))
    if not (reply := list(takewhile(lambda message: message.role == "assistant", from_reply))):
        raise InvalidMessage("A window is recorded with the model's reply, and these messages hold none. Leave it out.")
    record, origin = _taught(window._record, reply), window._origin
    system = None if origin.system is None else dumps(write("anda", origin.system)["messages"])
    texts = {"system": system, "tools": origin.tools, "pins": dumps(list(origin.pins)) if origin.pins else None}
    digests = {name: digest_of(text.encode()) for name, text in texts.items() if text is not None}
    sent = request_digest([one.message for one in window._sent], origin.tools, writer(record.settings.format))
    body = msgspec.json.encode(replace(record, digest=sent, messages=len(reply), **digests)).decode()
    prompts = {digest: texts[name] or "" for name, digest in digests.items() if digest not in origin.stored_prompts}
    return Recording(origin, record.end, len(messages) - len(from_reply), body, prompts)


def _taught(record: ReplyRecord, reply: list[Message]) -> ReplyRecord:
    """``record``, with what the reply's usage shows. A window's own record names the model that answered last."""
    usage = next((message.usage for message in reversed(reply) if message.usage), None)
    name = next((message.model for message in reply if message.model), None)
    if usage is None or not usage.input_tokens or any(map(_ran_tools, reply)):
        return record
    earlier, answered_by = record.answered_by, name and digest_of(_plain(name).encode("utf-8", "replace"))[:6]
    record = replace(record, answered_by=answered_by, reported=usage.input_tokens, cached=usage.cache_read_tokens)
    settings, calibration = record.settings, record.calibration
    if settings.keep_user is None or settings.has_counter:
        return record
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
