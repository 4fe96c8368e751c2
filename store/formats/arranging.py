"""One step as a format wants it: ids legal and unique, and each reply followed by its outputs."""

import functools
import hashlib
from collections.abc import Callable, Collection
from collections.abc import Set as AbstractSet
from itertools import chain, pairwise, repeat

import msgspec
from msgspec.structs import replace

from store.formats.crossing import adapted_message, adapted_parts, losses, with_reasoning_apart
from store.formats.rules import Rules, plain_name
from store.model.message import Message
from store.model.parts import Part, ToolCall, ToolOutput
from store.model.window import Edit, SentMessage

Slot = tuple[int | None, int]
"""A message's position and a part's index."""
_Content = list[Part | None]
"""A message's parts at their stored indexes, with ``None`` for each that is left out."""
_Found = tuple[int, int]
"""The number of a message in its step, and a part's index."""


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
    done = Arranged([], [], set())
    # A step has more than one exchange only where links have joined them.
    starts = [at for at in range(1, len(step)) if begins_reply(step[at - 1].message, step[at].message)]
    for start, stop in pairwise([0, *starts, len(step)]):
        _exchange(step[start:stop], rules, repair, taken, leading, left_out, done)
    return done


def begins_reply(before: Message, message: Message) -> bool:
    return message.role == "assistant" and before.role != "assistant"


def _exchange(
    step: list[SentMessage],
    rules: Rules,
    repair: bool,
    taken: AbstractSet[str],
    leading: bool,
    left_out: Collection[Slot],
    done: Arranged,
) -> None:
    contents = [adapted_parts(one.message, rules, repair) for one in step]
    for one, parts in zip(step, contents, strict=True):
        done.edits += losses(one, parts, rules)
        if left_out and one.message.role == "assistant":
            parts[:] = [None if (one.position, index) in left_out else part for index, part in enumerate(parts)]
            parts[:] = with_reasoning_apart(parts) if rules.keeps_reasoning_apart else parts
    outputs = {} if rules.takes_everything else _link(step, contents, rules, taken, done)
    add = functools.partial(_add, done, rules, repair, leading)
    if rules.takes_everything or _stays(step, contents, rules):
        for one, parts in zip(step, contents, strict=True):
            add(one, [part for part in parts if part is not None], False)
    else:
        _reorder(step, contents, outputs, rules, add, done)


def _add(
    done: Arranged, rules: Rules, repair: bool, leading: bool, one: SentMessage, content: list[Part], join_own: bool
) -> None:
    """Add a message to ``done``, and join it to the reply before it if it is from another format.

    With ``join_own``, the messages of this format's own replies are joined too.
    """
    message = adapted_message(one.message, content, rules, repair, leading)
    is_own = one.message.origin == rules.name
    if message is None:
        if is_own and len(content) == len(one.message.content):
            done.edits.append(Edit("dropped", one.position))
        return
    if is_own and message is not one.message and message != replace(one.message, content=content):
        done.edits.append(Edit("mended", one.position))
    continues_reply = done.messages and done.messages[-1].message.role == message.role == "assistant"
    if continues_reply and rules.joins_replies and (join_own or not is_own):
        earlier = done.messages.pop()
        done.edits += [Edit("joined", one.position)] if is_own else []
        base = earlier.message if earlier.message.origin == rules.name else message
        joined = replace(base, content=earlier.message.content + message.content)
        done.messages.append(SentMessage(earlier.position, joined))
    else:
        done.messages.append(one if message is one.message else SentMessage(one.position, message))


def _reorder(
    step: list[SentMessage],
    contents: list[_Content],
    outputs: dict[Slot, _Found],
    rules: Rules,
    add: Callable[[SentMessage, list[Part], bool], None],
    done: Arranged,
) -> None:
    """Send each run of assistant messages, then the outputs for its calls, then whatever stood between the outputs."""

    def answer(due: list[_Found]) -> None:
        found = [part for number, index in due if isinstance(part := contents[number][index], ToolOutput)]
        done.messages += _results(found, [step[number].position for number, _ in due], rules) if found else []
        due.clear()

    linked, waiting, interrupted = set(outputs.values()), list[_Found](), False
    for number, (one, parts) in enumerate(zip(step, contents, strict=True)):
        speaking = one.message.role == "assistant"
        if not speaking:
            answer(waiting)
        run: list[Part] = []
        for index, part in enumerate(parts):
            if type(part) is ToolOutput:
                if interrupted and one.position is not None:
                    done.edits.append(Edit("moved", one.position, getattr(one.message.content[index], "call_id", None)))
                if speaking or (number, index) not in linked:
                    if run:
                        add(one, run, True)
                    run = []
                    answer(waiting if (number, index) in linked else [(number, index)])
            elif part is not None:
                run.append(part)
                interrupted = interrupted or not speaking
                if type(part) is ToolCall and (one.position, index) in outputs:
                    waiting.append(outputs[one.position, index])
        if run:
            add(one, run, True)
    answer(waiting)


def _link(
    step: list[SentMessage], contents: list[_Content], rules: Rules, taken: AbstractSet[str], done: Arranged
) -> dict[Slot, _Found]:
    """Give each call and its output one legal id, in ``contents``. Returns where each call's output is."""
    calls: dict[Slot, tuple[ToolCall, bool]] = {}
    outputs: dict[Slot, _Found] = {}
    for number, (one, parts) in enumerate(zip(step, contents, strict=True)):
        is_own = one.message.origin == rules.name
        for index, part in enumerate(parts):
            if type(part) is ToolCall:
                given = part.call_id
                if given or rules.needs_ids:
                    used = given in done.call_ids or (given in taken and not rules.reuses_ids(one.message))
                    if used or not given or not rules.takes_id(given):
                        new_id = _new_id(rules, f"{given}:{one.position}:{index}", taken, done.call_ids)
                        part = parts[index] = replace(part, call_id=new_id)
                        done.edits.append(Edit("id", one.position, given))
                    done.call_ids.add(part.call_id or "")
                calls[one.position, index] = part, part.call_id != given
            elif type(part) is ToolOutput:
                if one.answers and (place := one.answers.get(index)) and place in calls:
                    parts[index] = _answering(*calls[place], part, is_own, rules)
                    outputs[place] = number, index
                elif not is_own:  # Its call is not among the messages, as when the provider holds the history.
                    if rules.needs_ids and not rules.takes_id(part.call_id or ""):
                        part = replace(part, call_id=_new_id(rules, f"{part.call_id}:{one.position}:{index}"))
                    parts[index] = replace(part, name=plain_name(part.name)) if rules.needs_output_names else part
    return outputs


def _answering(call: ToolCall, renamed: bool, output: ToolOutput, is_own: bool, rules: Rules) -> ToolOutput:
    if output.call_id != call.call_id and (renamed or rules.needs_ids or not is_own):
        output = replace(output, call_id=call.call_id)
    if rules.needs_output_names and output.name != call.name and not (is_own and output.name.strip()):
        output = replace(output, name=call.name)
    return rules.mend_output(call, output)


def _new_id(rules: Rules, seed: str, *taken: AbstractSet[str]) -> str:
    """The same seed gives the same id in every window, which keeps the prompt cache."""
    call_id = rules.made_up_id(hashlib.sha256(seed.encode("utf-8", "surrogatepass")).hexdigest())
    return _new_id(rules, call_id, *taken) if any(call_id in ids for ids in taken) else call_id


def _stays(step: list[SentMessage], contents: list[_Content], rules: Rules) -> bool:
    """Whether the step's messages can be sent one for one, in their stored order."""
    answering = [any(type(part) is ToolOutput for part in parts) for parts in contents]
    if not any(answering):
        return True
    reply: list[Message] = []
    answers: list[Message] = []
    for one, parts, has_outputs in zip(step, contents, answering, strict=True):
        role = one.message.role
        if one.message.origin != rules.name and (has_outputs or rules.joins_replies):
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
