"""Gemini's generateContent, as Gemini 3 on Vertex AI takes it. The shapes are those of ``Content`` in its SDK."""

from urllib.parse import urlsplit

from tests.rules.rulebook import Rulebook, mismatching, unmatched, with_next

rule = Rulebook()

_PAYLOADS = {
    "codeExecutionResult", "executableCode", "fileData", "functionCall", "functionResponse", "inlineData", "text",
    "toolCall", "toolResponse",
}  # fmt: skip
_HOSTS_THAT_KNOW_THE_TYPE = {"generativelanguage.googleapis.com", "youtube.com", "www.youtube.com", "youtu.be"}
_NOBODY = {"role": None, "parts": []}


def _in_camel_case(value):
    """The API takes both spellings of a key, and reads null as absent. A tool's own JSON stays as it is."""
    if isinstance(value, list):
        return [_in_camel_case(item) for item in value]
    if not isinstance(value, dict):
        return value
    respelled = {}
    for key, item in value.items():
        first, *rest = key.split("_")
        if item is not None:
            respelled[first + "".join(map(str.title, rest))] = (
                item if key in ("args", "response") else _in_camel_case(item)
            )
    return respelled


def _as_list(value):
    return [value] if isinstance(value, dict) else value


def _turns(request):
    turns = _in_camel_case(_as_list(request["contents"]))
    return [{"role": turn.get("role") or "user", "parts": _as_list(turn.get("parts", []))} for turn in turns]


def _held(turns, *keys):
    return [part[key] for turn in turns for part in turn.get("parts", ()) for key in keys if key in part]


def _names(turn, key):
    return [held.get("name") for held in _held([turn], key)]


def _files(request, key):
    """A function's response can have parts of its own."""
    turns = _turns(request)
    return _held([*turns, *_held(turns, "functionResponse")], key)


def _refs(value):
    if isinstance(value, dict) and isinstance(value.get("$ref"), str):
        yield value["$ref"]
    if isinstance(value, (dict, list)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _refs(item)


@rule
def there_is_a_turn(request):
    return [] if request["contents"] else [request]


@rule
def roles_are_known(request):
    return {turn["role"] for turn in _turns(request)} - {"user", "model", "function"}


@rule
def turns_have_no_other_keys(request):
    return {key for turn in _as_list(request["contents"]) for key in turn} - {"role", "parts"}


@rule
def turns_have_parts(request):
    return [turn for turn in _turns(request) if not turn["parts"]]


@rule
def a_part_has_one_payload(request):
    """A signature, or a video's settings, can also stand alone."""
    for part in (part for turn in _turns(request) for part in turn["parts"]):
        count = len(part.keys() & _PAYLOADS)
        if count > 1 or not (count or part.keys() & {"thoughtSignature", "videoMetadata"}):
            yield part


@rule
def the_model_calls_and_the_user_responds(request):
    for turn in _turns(request):
        yield from _held([turn], "functionResponse" if turn["role"] == "model" else "functionCall")


@rule
def functions_have_a_name_of_at_most_128_characters(request):
    held = _held(_turns(request), "functionCall", "functionResponse")
    return mismatching(r"(?=.*\S).{1,128}", [one.get("name") for one in held])


@rule
def arguments_and_responses_are_objects(request):
    held = _held(_turns(request), "functionCall", "functionResponse")
    return [one for one in held if not isinstance(one.get("args", one.get("response", {})), dict)]


@rule
def calls_come_right_after_input(request):
    turns = _turns(request)
    for before, turn in zip([_NOBODY, *turns], turns, strict=False):
        if before["role"] in (None, "model"):
            yield from _names(turn, "functionCall")


@rule
def calls_are_answered_in_the_next_turn(request):
    for turn, after in with_next(_turns(request), _NOBODY):
        yield from unmatched(_names(turn, "functionCall"), _names(after, "functionResponse"))


@rule
def responses_have_a_call_in_the_turn_before(request):
    for turn, after in with_next([_NOBODY, *_turns(request)], _NOBODY):
        yield from unmatched(_names(after, "functionResponse"), _names(turn, "functionCall"))


@rule
def each_step_since_the_user_spoke_signs_its_first_call(request):
    unsigned = []
    for turn in _turns(request):
        calling = [part for part in turn["parts"] if "functionCall" in part]
        if calling and not calling[0].get("thoughtSignature"):
            unsigned.append(calling[0])
        elif turn["role"] != "model" and not _held([turn], "functionResponse"):
            unsigned.clear()
    return unsigned


@rule
def bytes_have_a_type(request):
    return [file for file in _files(request, "inlineData") if not file.get("mimeType")]


@rule
def addresses_have_a_type_unless_google_hosts_them(request):
    untyped = [file["fileUri"] for file in _files(request, "fileData") if not file.get("mimeType")]
    return [address for address in untyped if urlsplit(address).hostname not in _HOSTS_THAT_KNOW_THE_TYPE]


@rule
def a_ref_in_a_response_names_one_of_its_files(request):
    for response in _held(_turns(request), "functionResponse"):
        names = {file.get("displayName") for file in _held([response], "inlineData", "fileData")}
        yield from set(_refs(response.get("response"))) - names
