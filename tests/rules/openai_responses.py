"""OpenAI's Responses. The shapes are those of ``ResponseInputItemParam`` in its SDK."""

from tests.rules.rulebook import Rulebook, lacking, mismatching, of_type, repeated, with_next

rule = Rulebook()

_CALLS = ["function_call", "custom_tool_call", "computer_call", "shell_call", "apply_patch_call"]
_OUTPUTS = [f"{call}_output" for call in _CALLS]
_FIELDS = {
    "message": {"role": str, "content": (str, list)},
    "function_call": {"name": str, "arguments": str},
    "function_call_output": {"output": (str, list)},
    "custom_tool_call": {"name": str, "input": str},
    "custom_tool_call_output": {"output": (str, list)},
    "computer_call_output": {"output": dict},
    "shell_call_output": {"output": list},
    "reasoning": {"summary": list},
    "compaction": {"encrypted_content": str},
    "item_reference": {"id": str},
    "input_text": {"text": str},
    "output_text": {"text": str},
    "refusal": {"refusal": str},
}


def _items(request):
    """The input, with the shorthands spelled out."""
    given = request["input"]
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    return [{**item, "type": item.get("type") or ("message" if "role" in item else "item_reference")} for item in items]


def _parts(item):
    held = {"message": item.get("content"), "function_call_output": item.get("output")}.get(item["type"])
    return held if isinstance(held, list) else []


def _places(request, *types):
    """Each call id on items of these types, with the item's index."""
    return [(item.get("call_id"), at) for at, item in enumerate(_items(request)) if item["type"] in types]


@rule
def there_is_an_item(request):
    return [] if _items(request) else [request]


@rule
def roles_are_known(request):
    roles = {message["role"] for message in of_type(_items(request), "message")}
    return roles - {"developer", "system", "user", "assistant"}


@rule
def items_and_parts_have_their_fields(request):
    return lacking([one for item in _items(request) for one in (item, *_parts(item))], _FIELDS)


@rule
def messages_have_no_keys_of_chat(request):
    return [item for item in of_type(_items(request), "message") if item.keys() & {"tool_calls", "tool_call_id"}]


@rule
def the_assistant_has_output_parts_and_the_others_input_parts(request):
    for item in _items(request):
        pattern = "output_text|refusal" if item.get("role") == "assistant" else "input_(text|image|file|audio)"
        yield from mismatching(pattern, [part["type"] for part in _parts(item)])


@rule
def item_ids_begin_as_their_type_does(request):
    for type, start in [("reasoning", "rs"), ("message", "msg"), ("function_call", "fc")]:
        ids = [item["id"] for item in of_type(_items(request), type) if item.get("id") is not None]
        yield from mismatching(rf"{start}[\w-]*", ids)


@rule
def item_ids_are_unique(request):
    return repeated(item["id"] for item in _items(request) if item.get("id") and item["type"] != "item_reference")


@rule
def call_ids_have_at_most_64_characters(request):
    return mismatching(".{1,64}", [id for id, _ in _places(request, *_CALLS, *_OUTPUTS)])


@rule
def a_call_id_has_one_call_and_one_output(request):
    return [id for types in (_CALLS, _OUTPUTS) for id in repeated(id for id, _ in _places(request, *types))]


@rule
def function_names_are_plain(request):
    return mismatching(r"[\w-]{1,128}", [call["name"] for call in of_type(_items(request), "function_call")])


@rule
def calls_are_answered(request):
    """Other items may lie between the two. An async call can wait for a later request."""
    items, answered_at = _items(request), dict(_places(request, *_OUTPUTS))
    return [id for id, at in _places(request, *_CALLS) if answered_at.get(id, -1) < at and not items[at].get("async")]


@rule
def outputs_come_after_their_call(request):
    called_at = dict(reversed(_places(request, *_CALLS, "tool_search_call")))
    return [id for id, at in _places(request, *_OUTPUTS) if called_at.get(id, at) >= at]


@rule
def reasoning_keeps_the_item_that_it_led_to(request):
    """The server knows both by their ids, so a message that has lost its id is not that item."""
    for item, after in with_next(_items(request)):
        if item["type"] == "reasoning" and item.get("id"):
            if after and after["type"] == "message":
                kept = after["role"] == "assistant" and (after.get("id") or request.get("store") is False)
            else:
                kept = after and not after["type"].endswith("_output")
            if not kept:
                yield item["id"]


@rule
def approval_requests_are_decided(request):
    decided = {item.get("approval_request_id") for item in _items(request)}
    return {item["id"] for item in of_type(_items(request), "mcp_approval_request")} - decided


@rule
def approvals_have_their_request(request):
    asked = {item["id"] for item in of_type(_items(request), "mcp_approval_request", "item_reference")}
    return {item["approval_request_id"] for item in of_type(_items(request), "mcp_approval_response")} - asked


@rule
def what_a_program_did_comes_after_the_program(request):
    programs = {None}
    for item in _items(request):
        named = item["call_id"] if item["type"] == "program_output" else (item.get("caller") or {}).get("caller_id")
        yield from {named} - programs
        if item["type"] == "program":
            programs.add(item["call_id"])


@rule
def strings_are_not_too_long(request):
    longest = {"arguments": 2**20, "output": 10 * 2**20, "content": 10 * 2**20, "text": 10 * 2**20}
    for one in (one for item in _items(request) for one in (item, *_parts(item))):
        yield from (key for key, most in longest.items() if isinstance(one.get(key), str) and len(one[key]) > most)


@rule
def messages_have_no_keys_of_the_host(request):
    keys = {key for message in of_type(_items(request), "message") for key in message}
    return keys - {"type", "role", "content", "id", "status", "phase", "tool_calls", "tool_call_id"}


@rule
def calls_have_no_keys_of_an_sdk(request):
    return [item for item in _items(request) if "parsed_arguments" in item]
