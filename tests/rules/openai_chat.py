"""OpenAI's Chat Completions. The shapes are those of ``ChatCompletionMessageParam`` in its SDK."""

from tests.rules.rulebook import Rulebook, lacking, mismatching, unmatched

rule = Rulebook()

_ROLES = {"developer", "system", "user", "assistant", "tool", "function"}
# Every role can send text. Only compatible servers take the two last kinds.
_SENDER_OF = {"refusal": "assistant"} | dict.fromkeys(
    ["image_url", "input_audio", "file", "video_url", "document_url"], "user"
)
_FIELDS = {
    "text": {"text": str},
    "refusal": {"refusal": str},
    "image_url": {"image_url": (dict, str)},
    "input_audio": {"input_audio": dict},
    "file": {"file": dict},
}


def _parts(message):
    content = message.get("content")
    return [] if content is None or isinstance(content, str) else content


def _calls(request):
    return [call for message in request["messages"] for call in message.get("tool_calls") or ()]


def _exchanges(request):
    """For each message that is not a tool's: the ids that it calls, and those of the tool messages right behind it."""
    exchanges = [([], [])]
    for message in request["messages"]:
        if message["role"] == "tool":
            exchanges[-1][1].append(message["tool_call_id"])
        else:
            exchanges.append(([call["id"] for call in message.get("tool_calls") or ()], []))
    return exchanges


@rule
def there_is_a_message(request):
    return [] if request["messages"] else [request]


@rule
def roles_are_known(request):
    return {message["role"] for message in request["messages"]} - _ROLES


@rule
def a_message_says_something(request):
    """An empty string counts. An assistant can call, refuse or speak aloud instead."""
    for message in request["messages"]:
        instead = message["role"] == "assistant" and any(
            map(message.get, ["tool_calls", "refusal", "audio", "function_call"])
        )
        may_be_null = instead or message["role"] == "function"
        if message.get("content") == [] or (message.get("content") is None and not may_be_null):
            yield message


@rule
def parts_suit_their_role(request):
    for message in request["messages"]:
        kinds = [part["type"] for part in _parts(message) if part["type"] != "text"]
        yield from (kind for kind in kinds if _SENDER_OF.get(kind) != message["role"])


@rule
def parts_have_their_fields(request):
    return lacking([part for message in request["messages"] for part in _parts(message)], _FIELDS)


@rule
def only_an_assistant_lists_calls_and_never_none(request):
    listing = [message for message in request["messages"] if message.get("tool_calls") is not None]
    return [message for message in listing if message["role"] != "assistant" or not message["tool_calls"]]


@rule
def call_ids_have_at_most_40_characters(request):
    return mismatching(".{1,40}", [call["id"] for call in _calls(request)])


@rule
def tool_names_are_plain(request):
    return mismatching(r"[\w-]{1,64}", [call[call["type"]]["name"] for call in _calls(request)])


@rule
def arguments_are_text(request):
    key_of = {"function": "arguments", "custom": "input"}
    return [call for call in _calls(request) if not isinstance(call[call["type"]][key_of[call["type"]]], str)]


@rule
def arguments_are_not_too_long(request):
    return [call["id"] for call in _calls(request) if len(str(call[call["type"]].get("arguments"))) > 2**20]


@rule
def calls_are_answered_at_once(request):
    return [id for called, answered in _exchanges(request) for id in unmatched(called, answered)]


@rule
def answers_have_a_call(request):
    return [id for called, answered in _exchanges(request) for id in unmatched(answered, called)]
