"""OpenTelemetry's GenAI messages, in a bare list or in spans.

The span of each model call repeats the history so far, so the spans of a conversation are merged.
"""

from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby, takewhile
from pathlib import Path
from typing import Any, TypeAlias

from msgspec.structs import replace

from store.errors import InvalidMessage
from store.model.json import Json, dumps, objects, text_or_none
from store.model.message import Message
from store.model.parts import Reasoning, ToolOutput, describe
from store.transfer.sources.fields import from_json_text, other_keys
from store.transfer.sources.spans import INPUT, OUTPUT, Span, messages_of, spans_in
from store.transfer.transcript import Transcript, Unreadable

_Key: TypeAlias = tuple[str, ...]

_CONVERSATION = "gen_ai.conversation.id"
_SESSION_PREFIXES = ("gen_ai.agent.", "gen_ai.provider.", "service.", "user.", "session.")


def is_messages(data: Any) -> bool:
    messages = objects(data.get("messages") if isinstance(data, dict) else data)
    parts = (part for message in messages if "role" in message for part in objects(message.get("parts")))
    return any(map(_is_otel_part, parts))


def _is_otel_part(part: Json) -> bool:
    kind = part.get("type")
    return kind in ("tool_call", "tool_call_response") or (kind in ("text", "reasoning", "blob") and "content" in part)


def read_messages(data: Any, into: Transcript) -> None:
    if isinstance(data, dict):
        into.metadata, data = other_keys(data, "messages", "id"), data["messages"]
    into.extend(messages_of(data))


def read_spans(lines: Iterable[Json], into: Transcript, path: Path) -> list[Transcript | Unreadable]:
    spans = sorted((span for line in lines for span in spans_in(line)), key=lambda span: span.start or 0)
    ids_by_trace = {span.trace: span.attributes[_CONVERSATION] for span in spans if span.attributes.get(_CONVERSATION)}
    groups: dict[str, list[Span]] = defaultdict(list)
    for span in spans:
        id = str(span.attributes.get(_CONVERSATION) or ids_by_trace.get(span.trace) or span.trace or into.id)
        groups[id].append(span)
    results: list[Transcript | Unreadable] = []
    for id, group in groups.items():
        calls = _model_calls(group)
        into.pass_over("spans with no messages of their own", count=len(group) - len(calls))
        conversation = Transcript(id=id, kind=into.kind, where=f"{into.where}, conversation {id[:100]!r}")
        try:
            _add_model_calls(conversation, calls, tools={span.call_id(): span for span in group})
        except (Unreadable, InvalidMessage) as error:
            results.append(Unreadable(f"a span cannot be read: {str(error).rstrip('.')}.", where=conversation.where))
        else:
            results += [conversation] if conversation.nodes else []
    if not results:
        raise Unreadable(f"it is OpenTelemetry data in which no span has messages, such as {INPUT}.", is_foreign=True)
    next((result for result in results if isinstance(result, Transcript)), into).passed_over += into.passed_over
    return results


def _model_calls(spans: list[Span]) -> list[Span]:
    """The spans to read. An agent's span repeats its model calls, so it is read only if those have no spans."""
    with_messages = [span for span in spans if span.attributes.get(INPUT) or span.attributes.get(OUTPUT)]
    agents = [span for span in with_messages if span.operation().startswith("invoke_")]
    return [span for span in with_messages if not span.operation().startswith(("invoke_", "execute_"))] or agents


def _add_model_calls(conversation: Transcript, calls: list[Span], *, tools: dict[str, Span]) -> None:
    agents = [_Agent(conversation, tools)]
    for span in calls:
        request = _joined(span.request())
        keys = set(map(_key, request))
        agent = max(agents, key=lambda agent: len(keys.intersection(agent.keys)))
        # A request with a new system prompt and no known message is a sub-agent's.
        if conversation.nodes and request and request[0].role == "system" and keys.isdisjoint(agent.keys):
            conversation.children.append(conversation.another(f"agent-{len(agents)}"))
            agents.append(agent := _Agent(conversation.children[-1], tools))
        agent.add(span, request)
    for agent in agents:
        agent.add_outputs_of_tools()


class _Agent:
    """Merges the model calls of one agent into its history."""

    def __init__(self, into: Transcript, tools: dict[str, Span]) -> None:
        self._into, self._tools = into, tools
        self.keys: list[_Key] = []
        """For each message of the current path."""
        self._path: list[int] = []
        self._last_end = 0

    def add(self, span: Span, request: list[Message]) -> None:
        """Add what is new in a call's request, and then its answer. Several choices become branches."""
        into, answers = self._into, messages_of(span.attributes.get(OUTPUT))
        if not (are_choices := _are_choices(answers, span)):
            answers = _joined(answers)
        if answers and (span.start or 0) < self._last_end and _key(answers[0]) in self.keys[-1:]:
            # A framework and its client can both trace a call, and only the client may know its usage.
            reply = into.nodes[self._path[-1]]
            reply.message = replace(reply.message, usage=reply.message.usage or span.usage())
            into.pass_over("spans that repeat the call around them")
            return
        self._last_end = span.end or 0
        into.tools = objects(from_json_text(span.attributes.get("gen_ai.tool.definitions"))) or into.tools
        about = span.attributes.items()
        into.metadata |= other_keys({key: value for key, value in about if key.startswith(_SESSION_PREFIXES)})
        # Some write the request down only after the tools have run, when it has their outputs too.
        new_calls = _call_ids(answers) - _call_ids([*request, *self._last_reply()])
        late = [message for message in request if new_calls.intersection(_output_ids(message))]
        unseen = self._unseen([message for message in request if new_calls.isdisjoint(_output_ids(message))])
        if not any(map(_output_ids, unseen)):
            self.add_outputs_of_tools()
        self._extend(unseen, span.start)
        answers = [replace(answer, model=span.model()) if answer.role == "assistant" else answer for answer in answers]
        if answers:
            billed = 0 if are_choices else -1
            response_id = text_or_none(span.attributes.get("gen_ai.response.id"))
            answers[billed] = replace(answers[billed], usage=span.usage(), response_id=response_id)
        prompt = into.leaf
        self._extend(answers[:1] if are_choices else answers, span.end)
        chosen = into.leaf
        for choice in answers[1:] if are_choices else ():
            into.leaf = prompt
            into.add(replace(choice, timestamp=span.end))
        into.leaf = chosen
        self._extend(late, span.end)

    def add_outputs_of_tools(self) -> None:
        """Answer the last reply's calls from the tools' own spans, where no request holds their outputs."""
        for call in (call for reply in self._last_reply() for call in reply.tool_calls()):
            if call.call_id and (span := self._tools.get(call.call_id)) and span.result() is not None:
                self._extend([Message("tool", [ToolOutput(call.name, span.result(), None, call.call_id)])], span.end)

    def _last_reply(self) -> list[Message]:
        messages = (self._into.nodes[at].message for at in self._path[-1:])
        return [message for message in messages if message.role == "assistant"]

    def _extend(self, messages: list[Message], time: int | None) -> None:
        for are_outputs, group in groupby(messages, lambda message: bool(_output_ids(message))):
            run = list(group)
            self.keys += map(_key, run)
            for message in self._paired(run) if are_outputs else run:
                self._path.append(len(self._into.nodes))
                self._into.add(replace(message, timestamp=time))

    def _paired(self, messages: list[Message]) -> list[Message]:
        """Flag the outputs whose tools failed. If their ids are not those of the calls, they answer them in order.

        ADK makes up ids from the parts' places, and OpenLLMetry gives a call its item's id in place of its own.
        """
        calls = [call for reply in self._last_reply() for call in reply.tool_calls()]
        ids = [id for message in messages for id in _output_ids(message)]
        are_known = None not in ids and set(ids) <= {call.call_id for call in calls}
        in_order = iter(calls if len(ids) == len(calls) and not are_known else [])

        def paired(output: ToolOutput) -> ToolOutput:
            if (output.call_id or not output.name) and (call := next(in_order, None)):
                output = replace(output, call_id=call.call_id, name=call.name)
            has_failed = output.call_id in self._tools and self._tools[output.call_id].has_failed
            return replace(output, is_error=has_failed or output.is_error)

        return [
            replace(
                message, content=[paired(part) if isinstance(part, ToolOutput) else part for part in message.content]
            )
            for message in messages
        ]

    def _unseen(self, request: list[Message]) -> list[Message]:
        """Go back to the last message that the request shares with the current path, and return those after it."""
        start = len(list(takewhile(lambda message: message.role == "system", request)))
        prompts = [message for message in request[:start] if _key(message) not in self.keys]
        # System messages are left out of the comparison, since a changed prompt is added where it changed.
        places = [at for at, key in enumerate(self.keys) if key[0] != "system"]
        old, rest = [self.keys[at] for at in places], request[start:]
        numbers = [number for number, message in enumerate(rest) if message.role != "system"]
        new = [_key(rest[number]) for number in numbers]
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(old, new, strict=False))))
        if 0 < shared < len(old):
            del self.keys[places[shared - 1] + 1 :], self._path[places[shared - 1] + 1 :]
            self._into.leaf = self._path[-1]
        elif not shared:
            # The oldest messages were cut from this request, or its server keeps the history.
            shared = next((size for size in range(min(len(old), len(new)), 0, -1) if old[-size:] == new[:size]), 0)
        rest = rest[numbers[shared - 1] + 1 :] if shared else rest
        # A changed system prompt must not come between a call and its result.
        return rest + prompts if self._path else prompts + rest


def _call_ids(messages: list[Message]) -> set[str]:
    return {call.call_id for message in messages for call in message.tool_calls() if call.call_id}


def _output_ids(message: Message) -> list[str | None]:
    return [part.call_id for part in message.content if isinstance(part, ToolOutput)]


def _are_choices(answers: list[Message], span: Span) -> bool:
    """Whether they are alternatives. Some instrumentations give each piece of one reply a finish reason too."""
    are_finished = all(answer.role == "assistant" and answer.stop_reason for answer in answers)
    were_asked_for = str(span.attributes.get("gen_ai.request.choice.count", 1)) != "1"
    return are_finished and (were_asked_for or all(map(_is_words, answers)))


def _is_words(message: Message) -> bool:
    return bool(message.text()) and not message.tool_calls()


def _joined(messages: list[Message]) -> list[Message]:
    """Each reply as one message, since an answer and the next request may split it differently."""
    joined: list[Message] = []
    for message in messages:
        is_reply = joined and joined[-1].role == message.role == "assistant"
        if is_reply and not (_is_words(joined[-1]) and _is_words(message)):
            joined[-1] = replace(message, content=joined[-1].content + message.content)
        else:
            joined.append(message)
    return joined


def _key(message: Message) -> _Key:
    """What stays the same when a message is sent again. A call's id need not, nor the words beside it."""
    if calls := message.tool_calls():
        return "calls", *(call.name + dumps(call.args) for call in calls)
    parts = (part for part in message.content if not isinstance(part, Reasoning))
    return message.role, "".join(
        (isinstance(part, ToolOutput) and part.call_id) or describe(part).strip() for part in parts
    )
