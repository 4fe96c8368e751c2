"""What a provider's error says: its status and code, that the request was too long, or what in it was refused."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from store.errors import StoreError
from store.formats.codec import Codec
from store.model.json import Json, field
from store.model.parts import File, FileData, ToolOutput, flattened
from store.model.results import RequestFailure
from store.model.window import Refusal, SentMessage, Window

# What the ledger keeps of a failure: a type, a status and a code, and never words that could quote content.

_CODE = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.]{0,63}")
_MOST_CAUSES = 5


def failure_of(error: BaseException) -> RequestFailure:
    """A framework may wrap its provider's exception, so the status and the code can be those of a cause."""
    statuses, codes = [], []
    cause: BaseException | None = error
    for _ in range(_MOST_CAUSES):
        if cause is None:
            break
        response = getattr(cause, "response", None)
        boto = response if isinstance(response, dict) else {}
        statuses += [getattr(cause, name, None) for name in ("status_code", "code", "status")]
        statuses += [getattr(response, "status_code", None), field(boto, "ResponseMetadata").get("HTTPStatusCode")]
        codes += [*_codes_in(getattr(cause, "body", None)), field(boto, "Error").get("Code")]
        codes += [getattr(cause, name, None) for name in ("code", "status")]
        cause = cause.__cause__
    return _failure(type(error).__name__, statuses, codes)


def failure_in(event: Json) -> RequestFailure:
    """The same for an event that ends a stream with an error, or for a response that reports one."""
    body = field(event, "response") or event
    names = [key for key in event if key.endswith("Exception")]  # Bedrock's events have their code as their key.
    return _failure("ErrorEvent", [field(body, "error").get("code")], [*_codes_in(body), *names])


def _codes_in(body: Any) -> Iterator[Any]:
    if isinstance(body, dict):
        error = field(body, "error") or body
        yield from (error.get(key) for key in ("code", "status", "type") if error.get(key) != "error")


def _failure(kind: str, statuses: list[Any], codes: list[Any]) -> RequestFailure:
    status = next((int(status) for status in statuses if isinstance(status, int) and 100 <= status < 600), None)
    code = next((code for code in codes if type(code) is str and _CODE.fullmatch(code) and not code.isdigit()), None)
    return RequestFailure(kind, status, code)


# A request that was too long, and by how much.


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


_WHAT_IS_SENT = r"(?:prompt|input|request|messages?|context|conversation|tokens?)"
_SAYS_TOO_LONG = _any_of(
    r"context.(?:(?:length|window|size|limit).)?(?:has been |is |was )?(?:exceed|overflow)|exceed_context_size",
    r"(?:prompt|input|messages|conversation|context)(?:.length|.tokens?)?(?:.is|.was|.are)?.too.long",
    r"(?:prompt|input) (?:is )?too large|too large for (?:the |this )?model(?: with \d|'s context|.{0,30}context)",
    r"too.many.(?:prompt|input|total text).(?:tokens|bytes)|(?:contains|has) too many tokens|too many tokens:",
    r"max(?:imum)? (?:context|prompt) length|reduce the length of the (?:messages|prompt|input)",
    r"(?:exceed\w*|longer than|greater than|larger than|overflows?) (?:[\w']+ ){0,4}context\b",
    rf"\b{_WHAT_IS_SENT}\b[^.:]{{0,50}}(?:exceed\w*|more than|longer than) (?:[\w']+ ){{0,3}}?"
    r"(?:max\w* (?!output|completion)(?:\w+ ){0,2}(?:length|tokens)"
    r"|token limit|max_(?:model|seq|prompt)_len|max_num_tokens)",
    r"(?:input|prompt) token(?:s| count)[^.]{0,50}exceed|tokens_limit_reached|range of input length",
    r"configured context size|context length of only|max_new_tokens\W* must be <=|inputs\W* must have less than",
    r"(?:prompt|输入|上下文).{0,6}(?:超长|过长)|(?:超过|超出).{0,12}(?:上下文|最大长度)",
)
_SAYS_ANOTHER_LIMIT = _any_of(r"rate.?limit|throttl|per (?:min|day|hour)|quota|string too long")
_FIGURES = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(?P<sent>\d+) tokens > (?P<limit>\d+)",
        r"(?P<sent>\d+) \+ (?P<reply>\d+) > (?P<limit>\d+)",
        r"\((?P<sent>\d+)(?: tokens)?\) exceeds[^(]*\((?P<limit>\d+)",
        r"length is (?P<limit>\d+).*?\((?P<sent>\d+) (?:in|of) [^,)]*"
        r"(?:, (?P<reply>\d+) in the (?:completion|output))?\)",
        r"length is (?P<limit>\d+).*?(?:resulted in|requested|has|contains)(?: about)? (?P<sent>\d+)",
        r"limit of (?P<limit>\d+) tokens.*?resulted in (?P<sent>\d+)",
        r"length by (?P<excess>\d+)",
        r"token limit: (?P<limit>\d+) \(requested: (?P<sent>\d+)",
        r"(?:length|count of|input) \(?(?P<sent>\d+)(?: tokens)?\)? (?:exceeds|is longer than)\D{0,60}(?P<limit>\d+)",
        r"(?:has|contains) (?P<sent>\d+) tokens\D{0,80}(?P<limit>\d+)",
    )
]
_LONGEST_ERROR = 16_000
_OVERFLOW_STATUSES = (None, 400, 413, 422, 500)  # Some servers that copy OpenAI answer with 500.


class Overflow(msgspec.Struct, frozen=True):
    """The error's figures, in the provider's tokens, where it has them."""

    sent: int | None = None
    excess: int | None = None


def is_overflow(error: object) -> bool:
    """Whether an SDK's exception, or an error's body, says that the request was too long for the model."""
    return overflow_in(error) is not None


def overflow_in(error: object) -> Overflow | None:
    text = text_of(error)
    if not _SAYS_TOO_LONG.search(text) or _SAYS_ANOTHER_LIMIT.search(text):
        return None
    if isinstance(error, BaseException) and failure_of(error).status not in _OVERFLOW_STATUSES:
        return None
    text = re.sub(r"\d{13,}", "", re.sub(r"(?<=\d),(?=\d{3})", "", text))  # A longer number is no count of tokens.
    match = next(filter(None, (pattern.search(text) for pattern in _FIGURES)), None)
    figures = {name: int(value) for name, value in (match.groupdict() if match else {}).items() if value}
    if "limit" in figures:
        figures["excess"] = figures["sent"] + figures.get("reply", 0) - figures["limit"]
    return Overflow(figures.get("sent"), figures["excess"]) if figures.get("excess", 0) > 0 else Overflow()


def text_of(error: object) -> str:
    """The start of what an error says. Some go on to quote the whole request."""
    return re.sub(r"\\u([0-9a-fA-F]{4})", lambda escape: chr(int(escape[1], 16)), _text_of(error)[:_LONGEST_ERROR])


def _text_of(error: object) -> str:
    """Only the error in a body is read, so that a reply about context windows is not mistaken for an overflow."""
    if isinstance(error, BaseException):
        return f"{error} {getattr(error, 'body', None) or ''}"
    if isinstance(error, bytes):
        return error.decode("utf-8", "replace")
    if isinstance(error, list):  # Vertex AI can wrap its error in a list.
        return " ".join(map(_text_of, error))
    if isinstance(error, dict):
        return " ".join(str(error.get(key) or "") for key in ("error", "Error", "message", "code", "type", "detail"))
    return error if isinstance(error, str) else ""


# One thing in the history, and what a window could do without. No two servers word it alike, so the patterns look for a
# subject and a complaint. A wrong guess costs one request, since a remedy is remembered only if it led to a reply.


# Gemini answers 403 for an upload that has expired, OpenRouter 404 for a modality, and llama.cpp 500.
_REFUSAL_STATUSES = (None, 400, 403, 404, 413, 415, 422, 500)


_PREFILL = _any_of("prefill", "must end with a user", "ending with a model turn", "expected last role")
_MISSING_REASONING = _any_of(r"reasoning_content\W? (is missing|.{0,30}must be passed back)", r"missing \W?reasoning_c")
_UNSTORED = _any_of("items are not persisted", r"item with id \W*rs_\w+\W* not found")
_SEALED_ITEM = _any_of(r"\bcmp_", "compaction", "encrypted_index", "search_result")
_SEAL = _any_of(
    r"encrypted.?(content|index|reasoning)|(could not|failed to|unable to) decrypt|thought.?signature",
    r"signature.{0,40}(thinking|reasoning|thought|compaction)|(thinking|reasoning|compaction).{0,40}signature",
    r"invalid.{0,20}redacted_thinking|thinking\W* blocks? .{0,50}(cannot be modified|bound to)",
    r"required \W*reasoning\W* item|reasoning\W* was provided without",
)
_REASONING = _any_of(
    r"(property|field|key|parameter)\W+(messages[\w.\[\]]+)?(reasoning_content|reasoning_details|thinking_blocks)",
    r"property \W*reasoning\W* is unsupported|(support|contain) (the )?reasoning.?content",
    r"(reasoning_(content|details)|thinking_blocks|assistant\W+reasoning).{0,60}not (permitted|allowed|support)",
    r"not permitted.{0,60}reasoning_content|unknown variant \W*(redacted_)?thinking",
)

_MEDIA = {
    "image": _any_of(r"(?<![a-z-])(images?|vision|vlm)(?![a-z-])", "图片|图像"),
    "audio": _any_of(r"(?<![a-z-])audio(?![a-z-])"),
    "video": _any_of(r"(?<![a-z-])videos?(?![a-z-])"),
    "document": _any_of(r"\b(pdfs?|documents?|(input_)?files?|file_data|document_url)\b"),
}
_ANY_MEDIA = _any_of(
    r"multi-?modal|text.only|only (supports?|accepts?) text|content\W* must be a string|(mime|media).?type",
    r"content (blocks|type)|content\.type",
)
_ALTERNATIVES = _any_of(r"\bexpected\b|\bsupported (values|formats|types)|(should|must) be (one of|')|\bplease\b")
_NOT_TAKEN = _any_of(
    r"not (\w+ )?(support|accept|enabled|allowed)|n't (support|accept)|unsupported|only support|that support|不支持",
    r"unknown variant|invalid value|not an? (multi-?modal|vlm|vision)|at most 0|must be a string|either text|text.only",
)
_ONE_FILE = _any_of(r"format|unsupported image\.|unsupported_image|file type|corrupt|animated|decod")
_FAULTY = _any_of(
    r"invalid|not (a )?valid|corrupt|(could not|cannot|can't|unable to|failed to) (be )?(process|pars|decod|load|read)",
    r"cannot identify|parse_error|does not (match|represent)|has no pages|password|too.small|empty|policy.violation",
)
_UNREACHABLE = _any_of(
    r"(while|unable to|failed.to|could not|cannot|error) .?(download|fetch|retriev)|invalid_image_url|robots\.txt",
    r"permission to access the file|\bfiles?\b.{0,80}(not found|expired|not in an active state)|file_not_found",
)
_TOO_LARGE = _any_of(
    r"too.(large|big)|exceeds?.{0,40}(\d ?[mk]i?b|bytes|pixels|patches|size|dimension)|(size|dimensions?).{0,30}exceed"
)
_LARGE_REQUEST = _any_of(r"request.too.large\W*$|request_too_large|(entity|payload|body) (is )?too large|payload size")
_TOO_MANY = _any_of(r"too (many|much) (image|media|doc|file)|(at most|maximum of|up to) [1-9]\d* (image|pdf|doc)")
_MIME_TYPE = re.compile(r"(?:mime|media).?type.{0,25}?\b([a-z]+/[\w.+-]*\w)", re.IGNORECASE)
_ENTRY = re.compile(r"\b(?:messages|input|contents)[.\[](\d{1,9})")


def kind_of_file(file: File) -> str:
    family = (file.mime_type or "").partition("/")[0].lower()
    return family if family in _MEDIA else "document"


def is_refusal(error: object) -> bool:
    """Whether an error's body may be about one thing in the history."""
    text = text_of(error)
    return bool(next(_of_replies(text, 0), None) or _UNREACHABLE.search(text) or _faulty_kinds(text))


def remedies(error: Exception, window: Window, codec: Codec) -> Iterator[Refusal]:
    """What ``error`` may have refused in ``window``. The remedy that loses least comes first."""
    if (status := failure_of(error).status) in _REFUSAL_STATUSES:
        text = text_of(error)
        yield from _of_replies(text, window._record.end)
        yield from _of_files(text, window, codec, is_too_large=status == 413 and "token" not in text.lower())


def _of_replies(text: str, end: int) -> Iterator[Refusal]:
    """If one seal is from another account or history, so are those around it. Later replies will have good ones."""
    if _PREFILL.search(text):
        yield Refusal("prefill")
    elif _MISSING_REASONING.search(text):
        yield Refusal("missing reasoning")
    elif _UNSTORED.search(text):
        yield from (Refusal("unstored reasoning"), Refusal("signatures", 0, end))
    elif _SEAL.search(text):
        yield from [] if _SEALED_ITEM.search(text) else [Refusal("signatures", 0, end)]
        yield Refusal("seals", 0, end)
    elif _REASONING.search(text):
        yield Refusal("reasoning")


def _faulty_kinds(text: str) -> list[str]:
    """The kinds of file that an error complains of. It may go on to list the kinds that would do."""
    if not any(pattern.search(text) for pattern in (_NOT_TAKEN, _FAULTY, _TOO_LARGE, _TOO_MANY)):
        return []
    complaint = _ALTERNATIVES.split(text, maxsplit=1)[0]
    if named := [kind for kind, pattern in _MEDIA.items() if pattern.search(complaint)]:
        return named
    return [kind for kind, pattern in _MEDIA.items() if not pattern.search(text)] if _ANY_MEDIA.search(text) else []


def _of_files(text: str, window: Window, codec: Codec, *, is_too_large: bool) -> Iterator[Refusal]:
    files = [(span, file) for span, outgoing in _spans(window._sent) for file in _files_in(outgoing)]
    if not files:
        return
    end, is_too_large = window._record.end, is_too_large or bool(_LARGE_REQUEST.search(text))
    if _UNREACHABLE.search(text):
        links = [(span, file.file_uri.rpartition("/")[2]) for span, file in files if isinstance(file, FileData)]
        named = [span for span, name in links if len(name) > 4 and name in text]
        yield from (Refusal("link", span.start, span.stop) for span in named[:1])
        yield from [Refusal("link", 0, end)] if links else []
    kinds = [kind for kind in _faulty_kinds(text) if any(kind_of_file(file) == kind for _, file in files)]
    if is_too_large or ("image" in kinds and _TOO_LARGE.search(text)):
        yield from (Refusal("large image"), Refusal("medium image"))
    if is_too_large or (kinds and _TOO_MANY.search(text)):
        newest = max(span.start for span, file in files if is_too_large or kind_of_file(file) == kinds[0])
        yield from (Refusal("file" if is_too_large else kinds[0], 0, stop) for stop in (newest, end))
        return
    if _NOT_TAKEN.search(text):
        types = {file.mime_type for _, file in files}
        yield from (Refusal(mime_type) for mime_type in _MIME_TYPE.findall(text) if mime_type in types)
        if not (_ONE_FILE.search(text) or _TOO_LARGE.search(text)):
            yield from map(Refusal, kinds)
    # One file is at fault: the one in the entry that the error names, or else one that no reply has followed yet.
    in_entry = _files_in_entry(text, window, codec)
    replies = [outgoing.position for outgoing in window._sent if outgoing.message.stop_reason is not None]
    for kind in kinds:
        named = [span for span, file in files if kind_of_file(file) == kind and _identity(file) in in_entry]
        yield from (Refusal(kind, span.start, span.stop) for span in named[:1])
        yield from (Refusal(kind, start, end) for start in (replies[-1] or 0 if replies else 0, 0))


def _spans(sent: list[SentMessage]) -> Iterator[tuple[range, SentMessage]]:
    """Each message with the positions that its content may be from. A reply's outputs are joined and moved."""
    reply, follows_outputs = 0, False
    for outgoing in sent:
        if (position := outgoing.position) is not None:
            is_output = any(type(part) is ToolOutput for part in outgoing.message.content)
            reply = position if outgoing.message.role == "assistant" else reply
            yield range(reply if is_output or follows_outputs else position, position + 1), outgoing
            follows_outputs = is_output


def _files_in(outgoing: SentMessage) -> list[File]:
    return [part for part in flattened(outgoing.message.content) if isinstance(part, File)]


def _files_in_entry(text: str, window: Window, codec: Codec) -> list[str | bytes]:
    history, entry = window.request.get(codec.history_key), _ENTRY.search(text)
    if entry is None or not isinstance(history, list) or int(entry[1]) >= len(history):
        return []
    try:
        messages = codec.read_message(history[int(entry[1])])
    except StoreError:  # The call may have changed the request.
        return []
    return [_identity(file) for message in messages for file in _files_in(SentMessage(None, message))]


def _identity(file: File) -> str | bytes:
    return file.file_uri if isinstance(file, FileData) else file.data
