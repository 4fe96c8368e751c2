"""Anthropic's Messages. The shapes are those of ``BetaMessageParam`` in its SDK."""

import base64
import io
from contextlib import suppress
from typing import NamedTuple

import filetype
from PIL import Image

from tests.rules.rulebook import Rulebook, lacking, mismatching, objects_in, of_type, repeated, unmatched, with_next

rule = Rulebook()

_FIELDS = {
    "text": {"text": str},
    "image": {"source": dict},
    "document": {"source": dict},
    "search_result": {"source": str, "title": str, "content": list},
    "thinking": {"thinking": str},
    "tool_use": {"id": str, "name": str, "input": dict},
    "server_tool_use": {"id": str, "name": str, "input": dict},
    "tool_result": {"tool_use_id": str, "content": (str, list, type(None))},
}


class Turn(NamedTuple):
    """Neighbouring messages of one role, which the API reads as one."""

    role: str | None
    blocks: list

    def ids(self, type, key):
        return [block[key] for block in of_type(self.blocks, type)]


_NOBODY = Turn(None, [])


def _as_blocks(content):
    if isinstance(content, str):
        return [{"type": "text", "text": content}] if content else []
    return content or []


def _messages(request):
    """A system message with settings and no content is no part of the dialogue."""
    return [one for one in request["messages"] if one.get("content") or not one.get("output_config")]


def _turns(request):
    turns = []
    for message in _messages(request):
        if not turns or turns[-1].role != message["role"]:
            turns.append(Turn(message["role"], []))
        turns[-1].blocks.extend(_as_blocks(message["content"]))
    return turns


def _blocks(request):
    return [block for turn in _turns(request) for block in turn.blocks]


def _inside(block):
    return block["content"] if isinstance(block.get("content"), list) else []


def _every_block(request):
    """In the order of the prompt, with those of the system prompt and those inside others."""
    nested = [one for block in _blocks(request) for one in (*_inside(block), block)]
    return [*_as_blocks(request.get("system")), *nested]


def _cache_lifetimes(request):
    holders = [*request.get("tools", ()), *_every_block(request)]
    lifetimes = [one["cache_control"].get("ttl") or "5m" for one in holders if one.get("cache_control")]
    if request.get("cache_control") and not holders[-1].get("cache_control"):
        lifetimes.append(request["cache_control"].get("ttl") or "5m")
    return lifetimes


@rule
def there_is_a_message(request):
    return [] if request["messages"] else [request]


@rule
def roles_are_known(request):
    return {message["role"] for message in request["messages"]} - {"user", "assistant", "system"}


@rule
def messages_have_no_other_keys(request):
    keys = {key for message in request["messages"] for key in message}
    return keys - {"role", "content", "output_config", "clear_at"}


@rule
def only_a_final_assistant_message_is_empty(request):
    empty = [(one, after) for one, after in with_next(_messages(request)) if not one["content"]]
    return [one for one, after in empty if after or one["role"] != "assistant"]


@rule
def blocks_have_their_fields(request):
    return lacking(_every_block(request), _FIELDS)


@rule
def no_block_is_openais(request):
    """The API gains types often, so a type that is merely unknown passes."""
    theirs = ["input_text", "output_text", "image_url", "input_image", "input_audio", "file", "input_file"]
    return of_type(_every_block(request), *theirs, "reasoning", "refusal", None)


@rule
def blocks_suit_their_role(request):
    for turn in _turns(request):
        if turn.role != "user":
            yield from of_type(turn.blocks, "tool_result")
        if turn.role != "assistant":
            yield from of_type(turn.blocks, "tool_use", "thinking", "redacted_thinking")


@rule
def the_system_prompt_is_text(request):
    return mismatching("text", [block["type"] for block in _as_blocks(request.get("system"))])


@rule
def a_system_message_stands_between_input_and_a_reply(request):
    turns = _turns(request)
    for before, (turn, after) in zip([_NOBODY, *turns], with_next(turns, _NOBODY), strict=False):
        if turn.role == "system":
            had_input = before.role == "user" or any(one["type"].endswith("_tool_result") for one in before.blocks[-1:])
            if not had_input or after.role == "user":
                yield turn


@rule
def text_is_not_blank(request):
    return [block for block in of_type(_every_block(request), "text") if not block["text"].strip()]


@rule
def a_prefill_does_not_end_in_space(request):
    last = (_turns(request) or [_NOBODY])[-1]
    texts = [block["text"] for block in of_type(last.blocks[-1:], "text") if last.role == "assistant"]
    return [text for text in texts if text != text.rstrip()]


@rule
def thinking_is_signed(request):
    proof = {"thinking": "signature", "redacted_thinking": "data"}
    return [block for block in of_type(_blocks(request), *proof) if not block.get(proof[block["type"]])]


@rule
def thinking_leads_to_something(request):
    return [block for turn in _turns(request) for block in of_type(turn.blocks[-1:], "thinking")]


@rule
def images_are_of_a_known_type_and_say_which(request):
    for source in of_type([block["source"] for block in of_type(_every_block(request), "image")], "base64"):
        seen = filetype.guess_mime(base64.b64decode(source["data"][:64]))
        if seen not in (None, source["media_type"]) or mismatching("image/(jpeg|png|gif|webp)", [source["media_type"]]):
            yield source["media_type"], seen


@rule
def images_are_not_too_large(request):
    sources = [block["source"] for block in of_type(_every_block(request), "image")]
    for source in of_type(sources, "base64"):
        with suppress(OSError):  # Another rule judges what is no image.
            size = Image.open(io.BytesIO(base64.b64decode(source["data"]))).size
            if max(size) > (2000 if len(sources) > 20 else 8000) or len(source["data"]) > 10 * 2**20:
                yield size


@rule
def from_4_6_on_claude_takes_no_prefill(request):
    """It can be judged only if the request names its model. A turn that a server tool paused is no prefill."""
    last = (_turns(request) or [_NOBODY])[-1]
    is_recent = not mismatching(r"claude-[a-z]+-(4-[6-9]|[5-9])(-.*)?", [request.get("model")])
    return of_type(last.blocks[-1:], "text") if is_recent and last.role == "assistant" else []


@rule
def call_ids_are_plain(request):
    return mismatching(r"[\w-]+", [block["id"] for block in of_type(_blocks(request), "tool_use")])


@rule
def call_ids_are_unique(request):
    return repeated(block["id"] for block in of_type(_blocks(request), "tool_use"))


@rule
def calls_have_a_name_of_at_most_200_characters(request):
    return mismatching(r"(?=.*\S).{1,200}", [block["name"] for block in of_type(_blocks(request), "tool_use")])


@rule
def calls_are_answered_in_the_next_turn(request):
    for turn, after in with_next(_turns(request), _NOBODY):
        yield from unmatched(turn.ids("tool_use", "id"), after.ids("tool_result", "tool_use_id"))


@rule
def results_have_a_waiting_call(request):
    """A result that says it is still running lets another come later."""
    turns, running = _turns(request), []
    for before, turn in zip([_NOBODY, *turns], turns, strict=False):
        waiting = before.ids("tool_use", "id")
        for result in of_type(turn.blocks, "tool_result"):
            id = result["tool_use_id"]
            if id in waiting or id in running:
                (waiting if id in waiting else running).remove(id)
            else:
                yield id
            if result.get("status") == "running":
                running.append(id)


@rule
def results_lead_their_turn(request):
    for turn in _turns(request):
        is_result = [block["type"] == "tool_result" for block in turn.blocks]
        if is_result != sorted(is_result, reverse=True):
            yield [block["type"] for block in turn.blocks]


@rule
def results_name_their_calls_toolset(request):
    toolsets = {call["id"]: call.get("toolset_name") for call in of_type(_blocks(request), "tool_use")}
    results = [one for one in of_type(_blocks(request), "tool_result") if one["tool_use_id"] in toolsets]
    return [one for one in results if one.get("toolset_name") != toolsets[one["tool_use_id"]]]


@rule
def an_error_is_told_in_text(request):
    errors = [result for result in of_type(_blocks(request), "tool_result") if result.get("is_error")]
    return [one for one in errors if {block["type"] for block in _as_blocks(one.get("content"))} != {"text"}]


@rule
def search_results_keep_to_themselves(request):
    results = of_type(_blocks(request), "tool_result")
    return [one for one in results if 0 < len(of_type(_inside(one), "search_result")) < len(_inside(one))]


@rule
def what_refers_to_a_server_call_comes_after_it(request):
    made = {None}
    for block in _blocks(request):
        yield from {(block.get("caller") or {}).get("tool_id")} - made
        if block["type"].endswith("_tool_result"):
            yield from {block["tool_use_id"]} - made
        elif block["type"].endswith("_tool_use"):
            made.add(block["id"])


@rule
def server_calls_end_before_the_user_speaks(request):
    ended = {block["tool_use_id"] for block in _blocks(request) if block["type"].endswith("_tool_result")}
    unended = set()
    for turn in _turns(request):
        if turn.role == "user" and turn.blocks != of_type(turn.blocks, "tool_result"):
            yield from unended
        unended |= {block["id"] for block in turn.blocks if block["type"].endswith("_tool_use")} - ended


@rule
def a_signed_compaction_opens_the_history(request):
    return [block for block in of_type(_blocks(request)[1:], "compaction") if block.get("signature")]


@rule
def there_are_at_most_four_cache_marks(request):
    return _cache_lifetimes(request)[4:]


@rule
def long_lived_cache_marks_come_first(request):
    return [pair for pair in with_next(_cache_lifetimes(request)) if pair == ("5m", "1h")]


@rule
def references_name_a_tool_of_the_request(request):
    """It can be judged only if the request has tools, and none is a toolset, which does not list its members."""
    objects = list(objects_in(request["messages"]))
    tools = [*request.get("tools", ()), *(one["definition"] for one in of_type(objects, "tool_definition"))]
    if "tools" not in request or not all("name" in tool for tool in tools):
        return []
    named = {one.get("tool_name") or one["name"] for one in of_type(objects, "tool_reference")}
    return named - {tool["name"] for tool in tools}


@rule
def blocks_have_no_keys_of_a_stream_or_an_sdk(request):
    return [block for block in _blocks(request) if block.keys() & {"index", "partial_json", "parsed_output"}]


@rule
def a_result_has_a_status_or_an_error_flag(request):
    return [block for block in of_type(_blocks(request), "tool_result") if "status" in block and "is_error" in block]
