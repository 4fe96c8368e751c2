"""Bedrock's Converse API. The shapes and caps are those of botocore's service model."""

from itertools import groupby

from tests.rules.rulebook import Rulebook, mismatching, repeated, unmatched, with_next

rule = Rulebook()

_SENDER_OF = {"image": "user", "document": "user", "toolUse": "assistant", "reasoningContent": "assistant"}


def _bodies(blocks, kind):
    return [block[kind] for block in blocks if kind in block]


def _blocks(request):
    """Those of the system prompt and of the messages, and then those inside results."""
    outer = [*request.get("system", ()), *(block for message in request["messages"] for block in message["content"])]
    return outer + [inner for result in _bodies(outer, "toolResult") for inner in result["content"]]


def _exchanges(request):
    """For each turn: the ids that the turn before it calls, and those that it answers."""
    turns = [[], *([b for one in run for b in one["content"]] for _, run in groupby(request["messages"], _role))]
    for turn, following in with_next(turns, []):
        hosted = [use["toolUseId"] for use in _bodies(following, "toolUse") if use.get("type") == "server_tool_use"]
        called = [use["toolUseId"] for use in _bodies(turn, "toolUse") if use.get("type") != "server_tool_use"]
        yield called, unmatched([result["toolUseId"] for result in _bodies(following, "toolResult")], hosted)


def _role(message):
    return message["role"]


def _points(request):
    return _bodies([*request.get("toolConfig", {}).get("tools", ()), *_blocks(request)], "cachePoint")


# boto3 takes bytes, so the rule that all providers share is replaced by one that lets them through.
_is_json = rule.rules["the_body_is_json_in_utf8"]


@rule
def the_body_is_json_in_utf8(request):
    def without_bytes(value):
        if isinstance(value, dict):
            return {key: without_bytes(item) for key, item in value.items()}
        return list(map(without_bytes, value)) if isinstance(value, list) else 0 if type(value) is bytes else value

    return _is_json(without_bytes(request))


@rule
def there_is_a_message(request):
    return [] if request["messages"] else [request]


@rule
def a_message_is_a_known_role_and_some_blocks(request):
    for message in request["messages"]:
        is_known = message["role"] in ("user", "assistant", "system")
        if not is_known or message.keys() != {"role", "content"} or not message["content"]:
            yield message


@rule
def a_block_has_one_key(request):
    return [block for block in _blocks(request) if len(block.keys()) != 1]


@rule
def no_text_or_result_is_empty(request):
    yield from (text for text in _bodies(_blocks(request), "text") if not text)
    yield from (result for result in _bodies(_blocks(request), "toolResult") if not result["content"])


@rule
def blocks_suit_their_role(request):
    kinds = [(kind, one["role"]) for one in request["messages"] for block in one["content"] for kind in block]
    return [kind for kind, role in kinds if _SENDER_OF.get(kind, role) != role]


@rule
def calls_are_well_formed(request):
    calls = _bodies(_blocks(request), "toolUse")
    yield from mismatching(r"[\w.:-]{1,64}", [call["toolUseId"] for call in calls])
    yield from mismatching(r"[\w-]{1,64}", [call["name"] for call in calls])
    yield from (call for call in calls if not isinstance(call["input"], dict))


@rule
def calls_are_answered_at_once(request):
    return [id for called, answered in _exchanges(request) for id in unmatched(called, answered) + repeated(called)]


@rule
def answers_have_a_call(request):
    return [id for called, answered in _exchanges(request) for id in unmatched(answered, called)]


@rule
def a_whole_call_with_tool_blocks_defines_tools(request):
    """The history keys alone do not tell."""
    has_calls = any(called for called, _ in _exchanges(request))
    return [request["modelId"]] if has_calls and "modelId" in request and "toolConfig" not in request else []


@rule
def documents_have_plain_names_of_their_own(request):
    names = [document["name"] for document in _bodies(_blocks(request), "document")]
    return mismatching(r"(?!.*\s\s)[\w\s()\[\]-]{1,200}", names) + repeated(names)


@rule
def documents_have_a_known_format_or_none(request):
    given = [document.get("format", "txt") for document in _bodies(_blocks(request), "document")]
    return mismatching("pdf|csv|docx?|xlsx?|html|txt|md", given)


@rule
def a_document_has_text_beside_it(request):
    contents = [message["content"] for message in request["messages"]]
    return [blocks for blocks in contents if _bodies(blocks, "document") and not _bodies(blocks, "text")]


@rule
def a_message_has_at_most_20_images_and_5_documents(request):
    contents = [message["content"] for message in request["messages"]]
    return [one for one in contents if len(_bodies(one, "image")) > 20 or len(_bodies(one, "document")) > 5]


@rule
def there_are_at_most_four_cache_points(request):
    return _points(request)[4:]


@rule
def a_long_cache_point_does_not_follow_a_short_one(request):
    lives = [point.get("ttl", "5m") for point in _points(request)]
    return [pair for pair in with_next(lives) if pair == ("5m", "1h")]
