"""What Google's Interactions API accepts and counts."""

from itertools import groupby
from typing import Any

from msgspec.structs import replace

from store.formats.extras import note, noted, says_something, unnoted
from store.formats.gemini_interactions.codec import CONTENT_TYPES, STEP
from store.formats.google import PLACEHOLDER_SIGNATURE, GoogleRules, refs_in, signed_thoughts, with_types
from store.formats.rules import NO_LINKS, Links, Prefix, edited, keys_by_kind, prompt_of
from store.model.json import dumps, text_or_none
from store.model.message import Message
from store.model.parts import AnyPart, File, Part, Reasoning, Text, ToolCall, ToolOutput, any_type, output_parts
from store.model.window import Edit, SentMessage, opener

_TOOL_CHANGES = ("added_tools", "removed_tools")
_AFTER_A_CHANGE = "[The tools have changed.]"
_TYPED = (*CONTENT_TYPES, "thought", "function_call", "function_result")


class InteractionsRules(GoogleRules):
    takes_plain = (Text, ToolCall, ToolOutput)
    joins_replies = False
    joins_outputs = False
    known_keys = keys_by_kind({
        Message: "added_tools content error removed_tools",
        Text: "annotations",
        Reasoning: "signature summary",
        ToolCall: "signature",
        ToolOutput: "is_error name signature",
        File: "annotations channels name processing resolution sample_rate",
    })  # fmt: skip

    def __init__(self, name: str, model: str | None = None) -> None:
        super().__init__(name, model)
        self.takes_files_in_outputs = not self._is_before_3

    def hidden_cost(self, sent: list[SentMessage]) -> int:
        """The estimate has counted the signatures of thoughts. Some calls have one of their own."""
        calls = (call for outgoing in sent for call in outgoing.message.tool_calls())
        signed = (call for call in calls if note(call, "signature") != PLACEHOLDER_SIGNATURE)
        return signed_thoughts(signed, "signature")

    def in_prompt(self, tools: list[Any]) -> list[Any]:
        """Until a search loads a deferred function, the model is shown only its name and its short description."""
        return [
            {key: tool.get(key) for key in ("name", "short_description")}
            if isinstance(tool, dict) and tool.get("defer_loading")
            else tool
            for tool in tools
        ]

    def lasting(self, message: Message) -> set[str]:
        """Each change of the tools builds on those before it, so only an equal one replaces it."""
        changes = [note(message, key) for key in _TOOL_CHANGES]
        return {dumps(changes)} if any(changes) else set()

    def links(self, part: Part) -> Links:
        """The result of a tool that Google ran needs its call."""
        if type(part) is AnyPart and note(part, STEP):
            tool, _, end = any_type(part).rpartition("_")
            if end == "call":
                return Links(f"{tool} {part.value.get('id')}")
            if end == "result":
                return Links(needs=(f"{tool} {part.value.get('call_id')}",))
        return NO_LINKS

    def mend_part(self, part: Part, role: str) -> Part | None:
        if type(part) is ToolCall:
            is_valid = isinstance(part.args, dict) and bool(part.name.strip()) and not note(part, "$omit")
        elif type(part) is ToolOutput:
            is_valid = not note(part, "$omit") and (not note(part, "$value") or isinstance(part.output, dict))
        elif type(part) is Reasoning:
            is_valid = role == "assistant" and bool(text_or_none(note(part, "signature")))
        elif type(part) is Text:
            is_valid = bool(part.text) or role == "tool"
        elif type(part) is AnyPart:
            is_valid = any_type(part) not in ("", *_TYPED) and role != "system"
        else:
            is_valid = role != "system" or not isinstance(part, File)
        return part if is_valid else None

    def mend_output(self, call: ToolCall, output: ToolOutput) -> ToolOutput:
        """Gemini takes a ``$ref`` key for the name of a file. A value with one, such as a schema, goes as text."""
        has_refs = note(output, "$value") and not output_parts(output) and any(refs_in(output.output))
        return unnoted(output, "$value") if has_refs else output

    def mend_message(self, message: Message) -> Message | None:
        return with_types(message) if says_something(message.content) or self.lasting(message) else None

    def mend_request(self, sent: list[SentMessage], prefix: Prefix, edits: list[Edit]) -> list[SentMessage]:
        """Google makes one turn of each run of the model's steps, and holds it to the rules of generateContent."""
        kept: list[SentMessage] = []
        names: dict[str | None, str] = {}
        for is_reply, group in groupby(sent, lambda outgoing: outgoing.message.role == "assistant"):
            if not is_reply:
                kept += [_with_names(outgoing, names) for outgoing in group]
                continue
            reply = self._signed(self._with_tools_paired(list(group), edits), edits)
            calls = {call.call_id: call.name for outgoing in reply for call in outgoing.message.tool_calls()}
            if calls and prefix.is_empty and _is_only_system(kept):
                kept.append(opener(edits))
            kept += reply
            names = calls
        if kept and _is_only_system(kept):
            kept.append(opener(edits))
        return self._with_system_in_place(kept, prefix, edits)

    def _with_tools_paired(self, reply: list[SentMessage], edits: list[Edit]) -> list[SentMessage]:
        """The call of a tool that Google runs is not sent without its result, nor the result without the call."""
        links = [self.links(part) for outgoing in reply for part in outgoing.message.content if type(part) is AnyPart]
        unpaired = {link.name for link in links if link.name} ^ {name for link in links for name in link.needs}
        if not unpaired:
            return reply
        kept = []
        for outgoing in reply:
            parts = outgoing.message.content
            content = [part for part in parts if unpaired.isdisjoint((self.links(part).name, *self.links(part).needs))]
            kept += edited(outgoing, content, "dropped", edits)
        return kept

    def _signed(self, reply: list[SentMessage], edits: list[Edit]) -> list[SentMessage]:
        """The first call of a reply needs a signature, of its own or from a thought before it."""
        for at, outgoing in enumerate(reply):
            for index, part in enumerate(content := outgoing.message.content):
                if type(part) in (Reasoning, ToolCall) and text_or_none(note(part, "signature")):
                    return reply
                if type(part) is ToolCall:
                    call = noted(part, {"signature": PLACEHOLDER_SIGNATURE})
                    edits += [Edit("mended", outgoing.position)] if outgoing.message.origin == self.name else []
                    signed = _relabelled(outgoing, [*content[:index], call, *content[index + 1 :]])
                    return [*reply[:at], signed, *reply[at + 1 :]]
        return reply

    def _with_system_in_place(self, sent: list[SentMessage], prefix: Prefix, edits: list[Edit]) -> list[SentMessage]:
        """A ``system_input`` is taken only just before the user's input. Elsewhere its words become the user's."""
        roles = [outgoing.message.role for outgoing in sent]
        if "system" not in roles:
            return sent
        kept = prompt_of(sent) if prefix.is_empty else []
        for at in range(len(kept), len(sent)):
            outgoing, message = sent[at], sent[at].message
            if message.role != "system" or roles[at + 1 : at + 2] == ["user"]:
                kept.append(outgoing)
            elif self.lasting(message):
                edits.append(Edit("bridged", None))
                kept += [outgoing, SentMessage(None, Message("user", _AFTER_A_CHANGE))]
            else:
                edits.append(Edit("mended", outgoing.position))
                kept.append(SentMessage(outgoing.position, replace(message, role="user", extra=None)))
        return kept


def _is_only_system(sent: list[SentMessage]) -> bool:
    return all(outgoing.message.role == "system" for outgoing in sent)


def _relabelled(outgoing: SentMessage, content: list[Part]) -> SentMessage:
    """The message with parts that differ only in what is not counted, so it keeps its cost."""
    return replace(outgoing, message=replace(outgoing.message, content=content))


def _with_names(outgoing: SentMessage, names: dict[str | None, str]) -> SentMessage:
    """A result repeats the name of its function, which other formats leave out."""
    parts = outgoing.message.content
    content = [
        replace(part, name=names[part.call_id])
        if type(part) is ToolOutput and names.get(part.call_id, part.name) != part.name
        else part
        for part in parts
    ]
    return outgoing if content == parts else _relabelled(outgoing, content)
