"""Digests of a request. Signed thinking is sent only if the history before it is the one that was signed."""

import hashlib
from collections.abc import Iterable, Mapping

import msgspec

from store.formats.converting import count_apart
from store.formats.registry import Format
from store.model.message import Message
from store.model.parts import Reasoning
from store.model.window import Edit, SentMessage, digest_of

_encode = msgspec.json.Encoder().encode


class _RunningDigest:
    """The digest of a request as far as it has been written. Like the providers, it ignores cache marks."""

    def __init__(self, apart: list[Message], tools: str | None, format: Format) -> None:
        self._format, self._hashed = format, hashlib.sha256()
        self._hashed.update(
            _encode(format.rules.unmarked(format.codec.write_request(apart, []))) + (tools or "").encode()
        )

    def add(self, message: Message) -> None:
        for entry in self._format.codec.write_message(message):
            self._hashed.update(_encode(self._format.rules.unmarked(entry)))

    def __str__(self) -> str:
        return digest_of(self._hashed)


def request_digest(messages: list[Message], tools: str | None, format: Format) -> str:
    apart = count_apart(messages, format.codec)
    digest = _RunningDigest(messages[:apart], tools, format)
    for message in messages[apart:]:
        digest.add(message)
    return str(digest)


def with_valid_thinking(
    sent: list[SentMessage], recorded: Mapping[int, str], tools: str | None, format: Format, edits: list[Edit]
) -> list[SentMessage]:
    """Leave out thinking whose history has changed. ``recorded`` maps a reply's position to its request's digest."""
    messages: Iterable[Message] = (one.message for one in sent)
    apart, rules = count_apart(messages, format.codec), format.rules
    digest, kept = _RunningDigest([one.message for one in sent[:apart]], tools, format), sent[:apart]
    for one in sent[apart:]:
        message = one.message
        signed_over = None if one.position is None or message.origin != format.name else recorded.get(one.position)
        if signed_over is not None and signed_over != str(digest):
            content = [
                part for part in message.content if type(part) is not Reasoning or not rules.is_bound(part, message)
            ]
            if len(content) < len(message.content):
                edits.append(Edit("unbound", one.position))
                one = one.holding(content)
        if one.message.content or not message.content:
            digest.add(one.message)
            kept.append(one)
    return kept
