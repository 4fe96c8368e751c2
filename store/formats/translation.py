"""A step as a format wants it: its own parts mended, others translated, and each reply followed by its outputs."""

import hashlib
import operator
from collections.abc import Collection, Iterator
from collections.abc import Set as AbstractSet
from itertools import chain, pairwise, repeat
from typing import Any

import msgspec
from msgspec.structs import replace

from store.formats.content import IMAGE_TYPES, as_object, is_attached
from store.formats.extras import RESPONSE_ONLY, UNSIGNED, Holder, is_compaction, note
from store.formats.rules import Rules, plain_name
from store.model.json import Json, field, objects
from store.model.message import ROLES, Message
from store.model.parts import (
    Action,
    AnyPart,
    Citation,
    Data,
    FileData,
    InlineData,
    Part,
    Reasoning,
    Resource,
    Text,
    ToolCall,
    ToolOutput,
    describe,
    facts_of,
    is_text_file,
    output_parts,
    readable,
    replace_part,
)
from store.model.window import Edit, SentMessage
from store.tokens.media import PDF

Slot = tuple[int | None, int]
"""A message's position and a part's index."""
_Parts = list[Part | None]
"""A message's parts at their stored indexes, with ``None`` for each that is left out."""
_Index = tuple[int, int]
"""The index of a message in its exchange, and of a part in that message."""
_HOST_PARTS = (Data, Action, Resource)


class Arranged(msgspec.Struct, gc=False):
    messages: list[SentMessage]
    edits: list[Edit]
    call_ids: set[str]


def arrange(
    step: list[SentMessage],
    rules: Rules,
    *,
    repair: bool,
    taken: AbstractSet[str] = frozenset(),
    leading: bool = False,
    left_out: Collection[Slot] = (),
) -> Arranged:
    """``taken`` are the call ids of earlier steps. ``leading`` says that only system messages come before."""
    arranger = _Arranger([], [], set(), rules, repair=repair, taken=taken, leading=leading)
    # A step has more than one exchange only where links have joined them.
    starts = [at for at in range(1, len(step)) if begins_reply(step[at - 1].message, step[at].message)]
    for start, stop in pairwise([0, *starts, len(step)]):
        arranger.add_exchange(step[start:stop], left_out)
    return arranger


def begins_reply(before: Message, message: Message) -> bool:
    return message.role == "assistant" and before.role != "assistant"


class _Arranger(Arranged, gc=False):
    rules: Rules
    repair: bool
    taken: AbstractSet[str]
    leading: bool

    def add_exchange(self, exchange: list[SentMessage], left_out: Collection[Slot]) -> None:
        """Add one reply with the messages up to its last output, or a message that stands alone."""
        rules = self.rules
        contents = [adapted_parts(sent.message, rules, repair=self.repair) for sent in exchange]
        for sent, parts in zip(exchange, contents, strict=True):
            self.edits += _losses(sent, parts, rules)
            if left_out and sent.message.role == "assistant":
                parts[:] = [None if (sent.position, index) in left_out else part for index, part in enumerate(parts)]
                parts[:] = with_reasoning_apart(parts) if rules.keeps_reasoning_apart else parts
        outputs = {} if rules.takes_everything else self._pair(exchange, contents)
        if rules.takes_everything or _keeps_its_order(exchange, contents, rules):
            for sent, parts in zip(exchange, contents, strict=True):
                self._add(sent, [part for part in parts if part is not None])
        else:
            self._reorder(exchange, contents, outputs)

    def _add(self, sent: SentMessage, content: list[Part], *, join_own: bool = False) -> None:
        """A message from another format is joined to the reply before it. With ``join_own``, so is any other."""
        rules, stored = self.rules, sent.message
        message = adapted_message(stored, content, rules, repair=self.repair, leading=self.leading)
        is_own = stored.origin == rules.name
        if message is None:
            if is_own and len(content) == len(stored.content):
                self.edits.append(Edit("dropped", sent.position))
            return
        if is_own and message is not stored and message != replace(stored, content=content):
            self.edits.append(Edit("mended", sent.position))
        continues_reply = self.messages and self.messages[-1].message.role == message.role == "assistant"
        if continues_reply and rules.joins_replies and (join_own or not is_own):
            earlier = self.messages.pop()
            self.edits += [Edit("joined", sent.position)] if is_own else []
            base = earlier.message if earlier.message.origin == rules.name else message
            joined = replace(base, content=earlier.message.content + message.content)
            self.messages.append(SentMessage(earlier.position, joined))
        else:
            self.messages.append(sent if message is stored else SentMessage(sent.position, message))

    def _reorder(self, exchange: list[SentMessage], contents: list[_Parts], outputs: dict[Slot, _Index]) -> None:
        """Send each run of assistant messages, then the outputs for its calls, then whatever stood between those."""

        def send_outputs(due: list[_Index]) -> None:
            if parts := [part for number, index in due if isinstance(part := contents[number][index], ToolOutput)]:
                self.messages += _results(parts, [exchange[number].position for number, _ in due], self.rules)
            due.clear()

        paired, waiting, interrupted = set(outputs.values()), list[_Index](), False
        for number, (sent, parts) in enumerate(zip(exchange, contents, strict=True)):
            is_reply = sent.message.role == "assistant"
            if not is_reply:
                send_outputs(waiting)
            run: list[Part] = []
            for index, part in enumerate(parts):
                if type(part) is ToolOutput:
                    if interrupted and sent.position is not None:
                        stored_id = getattr(sent.message.content[index], "call_id", None)
                        self.edits.append(Edit("moved", sent.position, stored_id))
                    if is_reply or (number, index) not in paired:
                        if run:
                            self._add(sent, run, join_own=True)
                        run = []
                        send_outputs(waiting if (number, index) in paired else [(number, index)])
                elif part is not None:
                    run.append(part)
                    interrupted = interrupted or not is_reply
                    if type(part) is ToolCall and (sent.position, index) in outputs:
                        waiting.append(outputs[sent.position, index])
            if run:
                self._add(sent, run, join_own=True)
        send_outputs(waiting)

    def _pair(self, exchange: list[SentMessage], contents: list[_Parts]) -> dict[Slot, _Index]:
        """Give each call and its output one legal id, in ``contents``. Returns where each call's output is."""
        rules = self.rules
        calls: dict[Slot, tuple[ToolCall, bool]] = {}
        outputs: dict[Slot, _Index] = {}
        for number, (sent, parts) in enumerate(zip(exchange, contents, strict=True)):
            is_own = sent.message.origin == rules.name
            for index, part in enumerate(parts):
                if type(part) is ToolCall:
                    call = parts[index] = self._with_legal_id(part, sent, index)
                    calls[sent.position, index] = call, call.call_id != part.call_id
                elif type(part) is ToolOutput:
                    if sent.answers and (place := sent.answers.get(index)) and place in calls:
                        call, has_new_id = calls[place]
                        parts[index] = _answering(call, part, rules, has_new_id=has_new_id, is_own=is_own)
                        outputs[place] = number, index
                    elif not is_own:  # Its call is not among the messages, as when the provider holds the history.
                        if rules.needs_ids and not rules.takes_id(part.call_id or ""):
                            part = replace(part, call_id=_new_id(rules, f"{part.call_id}:{sent.position}:{index}"))
                        parts[index] = replace(part, name=plain_name(part.name)) if rules.needs_output_names else part
        return outputs

    def _with_legal_id(self, call: ToolCall, sent: SentMessage, index: int) -> ToolCall:
        rules, stored_id = self.rules, call.call_id
        if stored_id or rules.needs_ids:
            is_used = stored_id in self.call_ids or (stored_id in self.taken and not rules.reuses_ids(sent.message))
            if is_used or not stored_id or not rules.takes_id(stored_id):
                new_id = _new_id(rules, f"{stored_id}:{sent.position}:{index}", self.taken, self.call_ids)
                call = replace(call, call_id=new_id)
                self.edits.append(Edit("id", sent.position, stored_id))
            self.call_ids.add(call.call_id or "")
        return call


def _answering(call: ToolCall, output: ToolOutput, rules: Rules, *, has_new_id: bool, is_own: bool) -> ToolOutput:
    if output.call_id != call.call_id and (has_new_id or rules.needs_ids or not is_own):
        output = replace(output, call_id=call.call_id)
    if rules.needs_output_names and output.name != call.name and not (is_own and output.name.strip()):
        output = replace(output, name=call.name)
    return rules.mend_output(call, output)


def _new_id(rules: Rules, seed: str, *taken: AbstractSet[str]) -> str:
    """The same seed gives the same id in every window, which keeps the prompt cache."""
    call_id = rules.made_up_id(hashlib.sha256(seed.encode("utf-8", "surrogatepass")).hexdigest())
    return _new_id(rules, call_id, *taken) if any(call_id in ids for ids in taken) else call_id


def _keeps_its_order(exchange: list[SentMessage], contents: list[_Parts], rules: Rules) -> bool:
    """Whether the messages can be sent one for one, in their stored order."""
    hold_outputs = [any(type(part) is ToolOutput for part in parts) for parts in contents]
    if not any(hold_outputs):
        return True
    reply: list[Message] = []
    answers: list[Message] = []
    for sent, parts, has_outputs in zip(exchange, contents, hold_outputs, strict=True):
        role = sent.message.role
        if sent.message.origin != rules.name and (has_outputs or rules.joins_replies):
            return False
        if has_outputs and role in ("assistant", "system"):
            return False
        (reply if role == "assistant" else answers).append(Message(role, [part for part in parts if part is not None]))
    return rules.takes_as_placed(reply, answers)


def _results(outputs: list[ToolOutput], positions: list[int | None], rules: Rules) -> list[SentMessage]:
    """A message that holds several outputs, or that the rules add after them, has the position of the newest."""
    messages = rules.results(outputs)
    newest = max((position for position in positions if position is not None), default=None)
    each = chain(positions if len(messages) >= len(outputs) else (), repeat(newest))
    return [
        SentMessage(at, message)
        for message, at in zip(map(rules.mend_message, messages), each, strict=False)
        if message
    ]


# One message's content.


def adapted_parts(message: Message, rules: Rules, *, repair: bool) -> list[Part | None]:
    """For each part: the part itself, its replacement, or ``None`` to leave it out.

    Parts that were read from this format are changed only with ``repair``.
    """
    if rules.takes_everything:
        return list(message.content)
    is_own = message.origin == rules.name
    role = message.role if message.role in ROLES else "user"
    parts = [_adapted(part, role, rules, is_own=is_own, repair=repair) for part in message.content]
    if is_own and repair and not _is_from_a_response(message):
        parts = [part and _without_hosts_keys(part, rules) for part in parts]
    if is_own:
        # A citation is written inside the text block before it. If there is no such block, it becomes text.
        for at, part in enumerate(parts):
            if type(part) is Citation and is_attached(part) and not (at and type(parts[at - 1]) in (Text, Citation)):
                parts[at] = Text(describe(part)) if repair else part
    if is_own and repair and rules.keeps_reasoning_apart and len(parts) > 2:
        return with_reasoning_apart(parts)
    return parts


def with_reasoning_apart(parts: list[Part | None]) -> list[Part | None]:
    """Where leaving out a part would join two runs of reasoning, the later run is left out too."""
    kept: list[Part | None] = []
    follows_reasoning = follows_gap = False
    for part in parts:
        if part is None or (follows_gap and follows_reasoning and type(part) is Reasoning):
            kept.append(None)
            follows_gap = True
        else:
            kept.append(part)
            follows_reasoning, follows_gap = type(part) is Reasoning, False
    return kept


def _adapted(part: Part, role: str, rules: Rules, *, is_own: bool, repair: bool) -> Part | None:
    if part.extra and UNSIGNED in part.extra:
        return None
    kept: Part | None = None
    if repair and type(part) is InlineData and role != "assistant":
        part = _with_true_type(part, rules)
    if is_own and not _is_added_by_host(part):
        kept = _mended(_without_leftovers(part, rules), role, rules) if repair else part
    if kept is None:
        kept, is_own = _translated(part, role, rules), False
    if (repair or not is_own) and (type(kept) is ToolCall or (type(kept) is ToolOutput and rules.needs_output_names)):
        kept = _with_short_name(kept, rules)
    if type(kept) is ToolOutput and (held := output_parts(kept)):
        adapted = [_adapted_in_output(inner, rules, is_own=is_own, repair=repair) for inner in held]
        if any(new is not old for new, old in zip(adapted, held, strict=True)):
            return replace(kept, output=[inner for inner in adapted if inner is not None] or "")
    return kept


def _mended(part: Part, role: str, rules: Rules) -> Part | None:
    if type(part) is not ToolCall:
        return rules.mend_part(part, role)
    if role != "assistant":
        return None
    if (valid := rules.mend_part(part, role)) is not None:
        return valid
    # The call is spelled anew. The provider's own keys stay, since they can hold its signature or its links.
    kept = {key: value for key, value in (part.extra or {}).items() if not key.startswith("$")}
    return ToolCall(plain_name(part.name), as_object(part.args), part.call_id, extra=kept or None)


def _adapted_in_output(part: Part, rules: Rules, *, is_own: bool, repair: bool) -> Part | None:
    if isinstance(part, (ToolCall, Reasoning)) and (repair or not is_own):
        return Text(describe(part)) if rules.takes_text(describe(part)) else None
    return _adapted(part, "tool", rules, is_own=is_own, repair=repair)


def _is_added_by_host(part: Part) -> bool:
    """Whether ``part`` can only have been added by the host, whatever its message's origin."""
    if type(part) is Citation:
        return not is_attached(part) and not note(part, RESPONSE_ONLY)
    return type(part) in _HOST_PARTS


def _translated(part: Part, role: str, rules: Rules) -> Part | None:
    if part.extra is not None:
        part = replace_part(part, extra=None)
    match part:
        case Text():
            return part if rules.takes_text(part.text) else None
        case ToolCall() if role == "assistant":
            name, args = plain_name(part.name), as_object(part.args)
            return part if name is part.name and args is part.args else replace(part, name=name, args=args)
        case ToolOutput():
            return part
        case Reasoning():
            return None
        case AnyPart(value={"type": "text" | "input_text" | "output_text", "text": str(text)}):
            return Text(text) if rules.takes_text(text) else None  # A provider's block that was read as anda.
        case AnyPart():
            # In a reply, such a block belongs to a server tool, and the reply's text already gives the outcome.
            if role == "assistant" or is_compaction(part):
                return None
            # In a system message, a block with no words changes a setting that only its own provider has.
            words = words_in(part.value)
            if role == "system" and not words:
                return None
            return Text(words or "[content that this model cannot be shown]")
        case InlineData() if is_text_file(part):
            return Text(readable(part))
        case FileData() | InlineData() if role in ("user", "tool") and rules.takes_file(part):
            return part
    return Text(describe(part))


def _losses(sent: SentMessage, adapted: list[Part | None], rules: Rules) -> Iterator[Edit]:
    """An edit for each part that lost more than another provider's bookkeeping."""
    is_own = sent.message.origin == rules.name
    for old, new in zip(sent.message.content, adapted, strict=True):
        if new is old or (not is_own and (isinstance(old, Reasoning) or note(old, RESPONSE_ONLY))):
            continue
        if new is None:
            if is_own or not isinstance(old, Text):
                yield Edit("dropped", sent.position)
        elif type(new) is not type(old):
            yield Edit("described", sent.position)
        elif is_own or _differs(old, new):
            yield Edit("mended", sent.position, getattr(old, "call_id", None))


def _differs(old: Part, new: Part) -> bool:
    if isinstance(old, ToolOutput) and isinstance(new, ToolOutput):
        held = isinstance(old.output, list) and old.output is not new.output
        return held and list(map(type, old.output)) != list(map(type, new.output))
    return replace(old, extra=None) != new


def words_in(block: object) -> str:
    """The text of a block that wraps text blocks, such as a search result or a document, under its title."""
    if not isinstance(block, dict):
        return ""
    if len(block) == 1:  # Bedrock names a block's kind by its only key.
        block = field(block, next(iter(block))) or block
    content = block.get("content") or field(block, "source").get("content")
    texts = [content] if isinstance(content, str) else [inner.get("text") for inner in objects(content)]
    headings = [block.get(key) for key in ("title", "source", "context")] if any(texts) else []
    return "\n".join(text for text in [*headings, *texts] if isinstance(text, str)).strip()


def adapted_message(
    message: Message, content: list[Part], rules: Rules, *, repair: bool, leading: bool
) -> Message | None:
    """``message`` with the new ``content``. ``leading`` says that only system messages come before it."""
    if len(content) != len(message.content) or not all(map(operator.is_, content, message.content)):
        message = replace(message, content=content)
    if rules.takes_everything:
        return message
    is_own = message.origin == rules.name
    if is_own and not repair:
        return message
    if message.extra is not None:
        extra = _keys_without_leftovers(message.extra, rules) if is_own else None
        message = message if extra is message.extra else replace(message, extra=extra or None)
    if message.extra is not None and not _is_from_a_response(message):
        message = _without_hosts_keys(message, rules)
    role = message.role
    if (
        role not in ROLES
        or (role == "tool" and not any(type(part) in (ToolOutput, AnyPart) for part in content))
        or (role == "system" and not (leading or rules.system_in_history or (is_own and note(message, "$role"))))
    ):
        message = replace(message, role="user", extra=None)
    return rules.mend_message(message)


def summary_message(text: str) -> Message:
    return Message("user", f"[Summary of the conversation so far]\n{text}")


def compaction_as_text(message: Message) -> Message | None:
    """What another provider gets for a compaction, where the messages that it stands for are gone."""
    for part in message.content:
        if isinstance(part, AnyPart) and is_compaction(part):
            text = part.value.get("content")
            readable = isinstance(text, str) and text.strip()
            return summary_message(text if readable else "[Another provider summarised it in a form only it can read.]")
    return None


# Parts that are not what they claim to be. A provider refuses the whole request over one.

_ALWAYS_RECOGNISED = (*IMAGE_TYPES, "image/jpg", PDF)
_AUDIO_TYPES = {
    **dict.fromkeys(("audio/wav", "audio/x-wav", "audio/wave"), "audio/wav"),
    **dict.fromkeys(("audio/mpeg", "audio/mp3"), "audio/mpeg"),
}


def _with_true_type(file: InlineData, rules: Rules) -> Part:
    """``file`` under the type that its bytes have, or a text that says why it cannot be sent."""
    if is_text_file(file):
        return file
    facts, label = facts_of(file), file.mime_type
    real, fault = facts.mime_type or "", facts.fault
    if real in _AUDIO_TYPES and label in _AUDIO_TYPES:
        return file if _AUDIO_TYPES[real] == _AUDIO_TYPES[label] else replace_part(file, mime_type=_AUDIO_TYPES[real])
    if label not in _ALWAYS_RECOGNISED and real not in _ALWAYS_RECOGNISED:
        return file
    if not fault and real == label:
        return file
    if not fault and real:
        # The notes on how it was spelled hold only for a file of the same family.
        relabelled = replace_part(file, mime_type=real, extra=file.extra if _family(real) == _family(label) else None)
        if rules.takes_file(relabelled):
            return relabelled
        fault = f"is really {real}"
    return Text(f"[{label}, {len(file.data):,} bytes, not shown: the file {fault or 'is damaged'}]")


def _family(mime_type: str) -> str:
    return "pdf" if mime_type == PDF else mime_type.partition("/")[0].lower()


def _with_short_name(part: ToolCall | ToolOutput, rules: Rules) -> Part:
    """A model can invent a name of any length."""
    return part if len(part.name) <= rules.longest_name else replace(part, name=part.name[: rules.longest_name])


def _is_from_a_response(message: Message) -> bool:
    """If so, its keys are the provider's own. One that is newer than we are may be needed back, as a signature is."""
    return message.role == "assistant" and (message.model is not None or message.stop_reason is not None)


def _without_hosts_keys(holder: Holder, rules: Rules) -> Holder:
    """A message or a part without the keys that its provider does not know, or the same object if it has none."""
    if isinstance(holder, ToolOutput) and (held := output_parts(holder)):
        cleaned = [_without_hosts_keys(part, rules) for part in held]
        holder = holder if cleaned == held else replace_part(holder, output=cleaned)
    if holder.extra is None or (known := rules.known_keys.get(type(holder))) is None:
        return holder
    extra = _known(holder.extra, known)
    return holder if extra == holder.extra else replace_part(holder, extra=extra or None)


def _known(extra: Json, known: AbstractSet[str], outer: str = "") -> Json:
    return {
        key: _known(value, known, f"{key}.") if type(value) is dict and f"{outer}{key}.*" in known else value
        for key, value in extra.items()
        if outer + key in known or (key[:1] == "$" and key[:2] != "$$")  # Our own notes stay.
    }


def _without_leftovers(part: Part, rules: Rules) -> Part:
    if type(part) is AnyPart and type(part.value) is dict:
        value = _keys_without_leftovers(part.value, rules)
        return part if value is part.value else replace(part, value=value)
    # A citation's ``index`` is its place in the text. It was not left by a stream, so it stays.
    if part.extra is None or type(part) is Citation or not (rules.leftovers or rules.never_null):
        return part
    extra = _keys_without_leftovers(part.extra, rules, nested=True)
    return part if extra is part.extra else replace_part(part, extra=extra or None)


def _keys_without_leftovers(keys: Json, rules: Rules, *, nested: bool = False) -> Json:
    """``keys`` without the leftovers, or the same object if it has none. ``nested`` also cleans the objects in it."""
    kept: dict[str, Any] = {}
    for key, value in keys.items():
        if key not in rules.leftovers and not (value is None and key in rules.never_null):
            kept[key] = _keys_without_leftovers(value, rules) if nested and type(value) is dict else value
    return keys if kept == keys else kept
