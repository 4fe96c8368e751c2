"""What a format's provider accepts and counts. The defaults suit a plain chat API with tools."""

import copy
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from collections.abc import Set as AbstractSet
from itertools import takewhile
from typing import Any, ClassVar, get_args

import msgspec

from store.formats.content import ImageLimit, write_arguments
from store.formats.extras import RESPONSE_ONLY, note, says_something, unnoted
from store.model.json import Json, dumps
from store.model.message import MESSAGE_OVERHEAD, Message
from store.model.parts import (
    CIPHERTEXT,
    AnyPart,
    Citation,
    File,
    FileData,
    InlineData,
    Part,
    Reasoning,
    Text,
    ToolCall,
    ToolOutput,
    describe,
    facts_of,
    flattened,
    is_text_file,
    output_parts,
)
from store.model.window import Edit, EditKind, Refusal, SentMessage
from store.tokens import text_tokens
from store.tokens.media import MediaRates, media_tokens

PLAIN_NAME = re.compile(r"[A-Za-z0-9_-]+")
NO_ERROR_MESSAGE = "The tool failed, and gave no message."


class Rates(msgspec.Struct, frozen=True):
    """How a provider counts. The defaults give ``estimated_tokens()``."""

    text: float = 1.0
    """The provider's tokens for each estimated token."""
    request: int = 0
    """What a request costs before its first message."""
    message: int = MESSAGE_OVERHEAD
    call: int = 0
    """What a call and its output cost beyond the estimate."""
    media: MediaRates = msgspec.field(default_factory=MediaRates)

    def cost(self, message: Message, tokens: int | None = None) -> int:
        """``tokens`` is ``message.estimated_tokens()``, where the caller has it already."""
        text = message.estimated_tokens() if tokens is None else tokens
        calls = files = 0
        for part in flattened(message.content):
            if type(part) is ToolCall:
                calls += 1
            elif (type(part) is FileData or type(part) is InlineData) and not is_text_file(part):
                text -= part.estimated_tokens()
                files += media_tokens(part.mime_type, facts_of(part), self.media)
        return round(max(0, text - MESSAGE_OVERHEAD) * self.text) + self.message + calls * self.call + files

    def costs_of_text(self, messages: Sequence[Message], tokens: Sequence[int]) -> list[int]:
        """The `cost` of many messages that hold no files, from their stored estimates."""
        scale, overhead, costs = self.text, self.message, list(tokens)
        if (scale, overhead) != (1, MESSAGE_OVERHEAD):
            costs = [round((count - MESSAGE_OVERHEAD) * scale) + overhead for count in tokens]
        for at, message in enumerate(messages) if self.call else ():
            if message.role == "assistant":
                costs[at] += self.call * len(message.tool_calls())
        return costs


class Limits(msgspec.Struct, frozen=True):
    """A provider's caps on one request."""

    images: int
    request_bytes: int
    images_if_large: tuple[int, int] | None = None
    """A number of images, and a size in pixels. With more images than that, none may have a longer side."""
    pdf_pages: int | None = None
    pdf_bytes: int | None = None
    """Like ``pdf_pages``, for all the PDFs together."""
    text: int | None = None
    """The characters of one text or output."""
    arguments: int | None = None
    """The characters of one call's arguments, where ``text`` is capped too."""


class Links(msgspec.Struct, frozen=True):
    name: str | None = None
    """What later parts call this one."""
    needs: tuple[str, ...] = ()
    """The names of the earlier parts that it cannot be sent without."""


NO_LINKS = Links()


class Prefix(msgspec.Struct):
    """What the rules remember of the stretches of a request that they have mended already."""

    tools: list[Any]
    is_empty: bool = True
    names: defaultdict[str, set[str]] = msgspec.field(default_factory=lambda: defaultdict(set))
    """Ids and names, under a word for their kind."""
    marks: tuple[Any, ...] = ()
    """The log's own cache marks that are sent."""

    def copy(self) -> "Prefix":
        return msgspec.structs.replace(
            self, names=defaultdict(set, {kind: set(names) for kind, names in self.names.items()})
        )


class PrefixChanged(Exception):
    """A new stretch changes how an earlier one must be sent, so the request has to be mended again from its start."""


class Rules:
    """A subclass overrides only what differs at its provider."""

    rates = Rates()
    """An instance may override these for its `model`."""
    limits: Limits | None = None
    """To keep within them, a window gives up the oldest files."""
    image_limit = ImageLimit()
    """A larger image is scaled down."""
    refused: tuple[Refusal, ...] = ()
    """What `model` has refused in the conversation."""
    takes_prefill = True
    """Whether `model` takes a request that ends with its own reply, and goes on with that."""
    takes_everything: ClassVar[bool] = False
    """Whether the format can hold any message, so that nothing is translated."""
    takes_plain: ClassVar[tuple[type, ...]] = ()
    """The kinds of part that no rule changes if they have no ``extra`` and no blank text, and if their id and
    name are short and of plain letters."""
    needs_ids: ClassVar[bool] = True
    """Whether a call that has no id must be given one."""
    longest_id: ClassVar[int] = 64
    longest_name: ClassVar[int] = 64
    """A tool's name is cut to this length."""
    leftovers: ClassVar[frozenset[str]] = frozenset()
    """The keys that an SDK or the collecting of a stream adds to a reply, and that the provider refuses."""
    known_keys: ClassVar[Mapping[type, AbstractSet[str]]] = {}
    """For `Message` and for each kind of part, the keys of ``extra`` that the provider knows. Any other is the host's,
    and is not sent, unless it came in a response. ``a.b`` is a key inside ``a``. A kind that is not here sends all."""
    never_null: ClassVar[frozenset[str]] = frozenset()
    """The keys that an SDK's dump fills with null, where the provider wants them left out."""
    keeps_reasoning_apart: ClassVar[bool] = False
    """Whether the provider refuses two runs of reasoning that touch, if they did not touch in the original reply."""
    sends_extra: ClassVar[bool] = True
    """Whether what is in ``extra`` reaches the model, and so has to be counted."""
    needs_output_names: ClassVar[bool] = False
    """Whether an output must repeat its tool's name."""
    system_in_history: ClassVar[bool] = True
    """Whether every model takes a system message after the conversation has begun."""
    joins_replies: ClassVar[bool] = True
    """Whether a reply is one message."""
    joins_outputs: ClassVar[bool] = True
    """Whether the outputs for a reply are one message."""
    takes_files_in_outputs = True
    """If not, the files of a reply's outputs follow them in a user message."""
    binds_thinking: ClassVar[bool] = False
    """Whether `is_bound` is ever true."""
    sends_as_stored = True
    """False where `model` needs more mending than the format's rules ask for with no model named."""
    counts_earlier_reasoning = True
    """Whether `model` is shown, and so counts, the reasoning of the turns before the current one."""
    must_alternate = False
    """Whether `model` refuses a user message after an output or another user message, even if the log has that."""

    def __init__(self, name: str, model: str | None = None) -> None:
        self.name = name
        self.model = model
        """The model that the window is for, where the caller has named it."""

    def counted_as(self, provider: "Rules") -> "Rules":
        """These rules, for a request that a framework translates and sends to ``provider``."""
        rules = copy.copy(self)
        counts = "image_limit", "rates", "tools_cost", "hidden_cost", "counts_earlier_reasoning"
        vars(rules).update({name: getattr(provider, name) for name in counts})
        return rules

    def refusing(self, refused: tuple[Refusal, ...]) -> "Rules":
        """These rules, for a conversation in which the provider has ``refused`` things."""
        rules = copy.copy(self)
        rules.refused = refused
        rules.sends_as_stored &= {"signatures", "seals", "reasoning"}.isdisjoint(refusal.what for refusal in refused)
        return rules

    def refused_at(self, position: int | None) -> set[str]:
        """What is not to be sent of the message at ``position``; with ``None``, of any message."""
        return {
            refusal.what
            for refusal in self.refused
            if refusal.stop is None or (position is not None and refusal.start <= position < refusal.stop)
        }

    def takes_text(self, text: str) -> bool:
        """Text that cannot be sent is left out."""
        return bool(text)

    def takes_file(self, file: File) -> bool:
        """Whether a user's or a tool's file from another format can be sent."""
        return False

    def takes_id(self, call_id: str) -> bool:
        """A call id that cannot be sent is replaced."""
        return 0 < len(call_id) <= self.longest_id

    def made_up_id(self, digest: str) -> str:
        """A call id from a digest in hexadecimal."""
        return f"call_{digest[:20]}"

    def reuses_ids(self, message: Message) -> bool:
        """Whether ``message`` may use a call id that an earlier step has used."""
        return False

    def takes_any_arguments(self, call: ToolCall) -> bool:
        """Whether the shape of the arguments may be given up to shorten them."""
        return True

    def takes_as_placed(self, reply: list[Message], answers: list[Message]) -> bool:
        """Whether a reply and the messages up to its last output can go in their stored order."""
        parts = [part for message in answers for part in message.content]
        return all(type(part) is ToolOutput for part in parts[: sum(len(message.tool_calls()) for message in reply)])

    def is_bound(self, part: Part, message: Message) -> bool:
        """Whether reasoning or a citation is refused once the history before it has changed."""
        return False

    def links(self, part: Part) -> Links:
        """How a part of this format's own names others. Parts that are linked are kept or cut together."""
        return NO_LINKS

    def lasting(self, message: Message) -> AbstractSet[str]:
        """A name for each thing that a message of this format's own sets from its place on.

        The message outlasts a cut until later ones have set all of those again.
        """
        return frozenset()

    def stays_open(self, part: Part) -> bool:
        """Whether the provider takes an output for this call, or another after this output, in any later turn."""
        return False

    def surcharge(self, part: Part) -> int:
        """The tokens that the settings in a part's ``extra`` add to its cost."""
        return 0

    def in_prompt(self, tools: list[Any]) -> list[Any]:
        """What the model is shown of the tools' definitions from the start."""
        return tools

    def loaded(self, tools: list[Any], sent: list[SentMessage]) -> list[Any]:
        """The definitions that the messages bring into the prompt by naming them."""
        return []

    def withdrawn(self, message: Message) -> Collection[int]:
        """The indexes of the parts of a reply that the provider has taken back. No format is sent them."""
        return ()

    def mend_part(self, part: Part, role: str) -> Part | None:
        """A part of this format's own as the provider takes it; ``None`` to translate it like any other."""
        return part

    def mend_output(self, call: ToolCall, output: ToolOutput) -> ToolOutput:
        """``output`` in the form that ``call`` asks for."""
        return output

    def mend_message(self, message: Message) -> Message | None:
        """Make the final changes to a message, after its parts are repaired. ``None`` leaves it out."""
        return message if message.content else None

    def mend_request(self, sent: list[SentMessage], prefix: Prefix, edits: list[Edit]) -> list[SentMessage]:
        """Repair the faults that show only in the request as a whole, and add each change to ``edits``.

        ``sent`` is the stretch of the request that follows ``prefix``. Unless it is the first, it begins with a reply.
        Unless it is the last, it ends with the input for the next reply.
        """
        return sent

    def stand_in_tools(self, sent: list[SentMessage]) -> list[Any]:
        """The definitions that the provider wants with these messages, where a policy has no tools."""
        return []

    def tools_cost(self, tools: list[Any], as_json: int) -> int:
        """What the provider counts for these definitions, whose JSON would cost ``as_json``."""
        return as_json

    def hidden_cost(self, sent: list[SentMessage]) -> int:
        """The tokens that the provider counts for these messages beyond their costs."""
        return 0

    def marked(self, entries: list[Any]) -> list[int]:
        """The indexes of the entries of the history that have a cache mark."""
        return []

    def mark_for_cache(self, request: dict[str, Any], marked: list[int], *, by_turn: bool = False) -> int:
        """Add the marks that the provider's prompt cache needs. Returns how many older ones had to go."""
        return 0

    def unmarked(self, entry: Any) -> Any:
        """An entry of the history, or the rest of a request, without its cache marks."""
        return entry

    def results(self, outputs: list[ToolOutput]) -> list[Message]:
        """The messages that answer a reply."""
        outputs, files = (outputs, []) if self.takes_files_in_outputs else files_set_aside(outputs)
        groups: list[list[ToolOutput]] = [outputs] if self.joins_outputs else [[output] for output in outputs]
        messages = [Message("tool", group, origin=self.name) for group in groups]
        return [*messages, Message("user", files, origin=self.name)] if files else messages

    def file_given_up(self, file: File) -> Part:
        """What stands for a file that the `limits` leave no room for."""
        return Text(describe(file))


def keys_by_kind(names: dict[Any, str]) -> Mapping[type, AbstractSet[str]]:
    """For `Rules.known_keys`. Each kind, or union of kinds, has its names with spaces between them."""
    return {kind: _keys(text.split()) for kinds, text in names.items() for kind in get_args(kinds) or [kinds]}


def _keys(names: list[str]) -> frozenset[str]:
    """``a.b`` brings ``a`` and ``a.*``, which says that the keys inside ``a`` are listed."""
    outer = {name.partition(".")[0] for name in names if "." in name}
    return frozenset({*names, *outer, *(f"{name}.*" for name in outer)})


def plain_name(name: str) -> str:
    """A tool's name in the letters that every provider takes."""
    return name if PLAIN_NAME.fullmatch(name) else re.sub(r"[^A-Za-z0-9_-]", "_", name) or "unknown"


def files_set_aside(outputs: list[ToolOutput]) -> tuple[list[ToolOutput], list[Part]]:
    """Outputs with text alone, and their files as parts to send after them."""
    kept: list[ToolOutput] = []
    aside: list[Part] = []
    for output in outputs:
        parts = output_parts(output) or []
        if files := [part for part in parts if isinstance(part, File)]:
            texts = [describe(part) for part in parts if not isinstance(part, File)]
            texts.append("[The files from this call follow the tool results.]")
            output = msgspec.structs.replace(output, output="\n".join(texts))
            aside += [Text(f"[Files from the tool call {output.call_id or output.name}:]"), *files]
        kept.append(output)
    return kept, aside


def edited(outgoing: SentMessage, content: list[Part], kind: EditKind, edits: list[Edit]) -> list[SentMessage]:
    """The message with ``content``, and an edit if that is a change. One that no longer says anything is left out."""
    if content == outgoing.message.content:
        return [outgoing]
    edits.append(Edit(kind, outgoing.position))
    return [outgoing.holding(content)] if says_something(content) else []


def prompt_of(sent: list[SentMessage]) -> list[SentMessage]:
    """The leading system messages that go under a key of their own."""
    return list(takewhile(lambda first: first.message.role == "system" and not note(first.message, "$role"), sent))


def with_needs_met(part: Part, rules: Rules, prefix: Prefix) -> Part | None:
    """Takes a request's parts in order. If one needs a missing part, it is left out or loses its caller."""
    links, names = rules.links(part), prefix.names["linked parts"]
    if not names.issuperset(links.needs):
        return None if type(part) is AnyPart else unnoted(part, "caller")
    if links.name is not None:
        names.add(links.name)
    return part


# The tokens that a request costs beyond its messages' estimates, which count only their typed fields.


_NOT_SHOWN = frozenset({"additionalProperties", "required", "strict", "title", "$schema"})


def version_in(model: str | None, pattern: str) -> tuple[int, int] | None:
    """The major and the minor version in a model's name, which are the two groups of ``pattern``."""
    version = re.search(pattern, model or "")
    return (int(version[1]), int(version[2] or 0)) if version else None


def as_signatures(tools: list[Any]) -> int:
    """The tokens of definitions that the model is shown as function signatures, without JSON Schema's keywords."""
    return text_tokens(" ".join(_shown(tools)))


def _shown(value: Any, *, keys_are_names: bool = False) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _shown(item)
    elif not isinstance(value, dict):
        yield str(value)
    else:
        for key, item in value.items():
            if keys_are_names:
                yield f"\n{key}:"
            if keys_are_names or key not in _NOT_SHOWN:
                yield from _shown(item, keys_are_names=not keys_are_names and key in ("properties", "$defs"))


_BOOKKEEPING = 400
"""In characters. Ids, statuses and cache marks are this small, and the model is not shown them."""
_SIGNATURE = 20_000
"""In characters. Providers do not count a signature, so we count one only if it is longer than any real one."""
_MOST_CHARACTERS_A_TOKEN = 6


def surplus_tokens(message: Message, rules: Rules) -> int:
    """The tokens that a sent message costs beyond its estimate. If this is not 0, it cannot take the direct path."""
    if rules.takes_everything:
        return 0
    tokens = _tokens_if_large([message.name, _shown_keys(message.extra, rules)]) if message.name or message.extra else 0
    for part in flattened(message.content):
        if part.extra is not None:
            tokens += 0 if note(part, RESPONSE_ONLY) else _extra_tokens(part, rules) + rules.surcharge(part)
        if type(part) is FileData:
            tokens += _tokens_if_large(part.file_uri)
    return tokens


def _extra_tokens(part: Part, rules: Rules) -> int:
    keys = _shown_keys(part.extra, rules)
    if type(part) is Reasoning:  # The estimate has counted what is encrypted.
        keys = {key: value for key, value in keys.items() if not isinstance(value, str)}
    elif type(part) is Citation:
        keys["excerpt"] = part.excerpt
    return (_tokens_if_large(keys) if keys else 0) + (_spelling_tokens(part) if type(part) is ToolCall else 0)


def _shown_keys(extra: Json | None, rules: Rules) -> Json:
    """The provider's own keys, without our notes."""
    if extra is None or not rules.sends_extra:
        return {}
    return {key: value for key, value in extra.items() if key[:1] != "$" or key[:2] == "$$"}


def _spelling_tokens(call: ToolCall) -> int:
    if note(call, "$style") in (None, "spaced", "value") and note(call, "$spelling") is None:
        return 0
    spelled, compact = str(write_arguments(call)), dumps(call.args)
    added = len(spelled) - len(compact)
    if added <= _BOOKKEEPING // 4:
        return 0
    return max(text_tokens(spelled) - text_tokens(compact), added // _MOST_CHARACTERS_A_TOKEN)


def _tokens_if_large(value: Any) -> int:
    text = dumps(value)
    if len(text) <= _BOOKKEEPING:
        return 0
    readable = CIPHERTEXT.sub("", text)
    sealed = max(0, len(text) - len(readable) - _SIGNATURE) // _MOST_CHARACTERS_A_TOKEN
    if len(readable) <= _BOOKKEEPING:
        return sealed
    return sealed + max(text_tokens(readable), len(readable) // _MOST_CHARACTERS_A_TOKEN)
