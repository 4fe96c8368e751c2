"""Google's Interactions API with ``store=False``. The shapes are those of ``Step`` in its SDK."""

from itertools import groupby

from tests.rules.rulebook import Rulebook, lacking, mismatching, objects_in, of_type, repeated, unmatched, with_next

rule = Rulebook()

_FILES = ("image", "audio", "video", "document")
_INPUTS = ("user_input", "system_input", "function_result")
_FIELDS = {
    "function_call": {"id": str, "name": str, "arguments": dict},
    "function_result": {"call_id": str, "name": str, "result": (str, dict, list)},
    "text": {"text": str},
}


def _steps(request):
    """Text, a block or a list of blocks stands for one step of the user's."""
    given = request["input"]
    given = [{"type": "text", "text": given}] if isinstance(given, str) else given
    given = [given] if isinstance(given, dict) else given
    is_content = given and all(one["type"] in ("text", *_FILES) for one in given)
    return [{"type": "user_input", "content": given}] if is_content else given


def _blocks(request):
    lists = [step.get(key) for step in _steps(request) for key in ("content", "summary")]
    lists += [step.get("result") for step in of_type(_steps(request), "function_result")]
    return [block for blocks in lists if isinstance(blocks, list) for block in blocks]


def _turns(request):
    """Each run of the model's steps, of results, or of other input, with a word for it."""

    def side(step):
        return "results" if step["type"] == "function_result" else "input" if step["type"] in _INPUTS else "model"

    return [(word, list(steps)) for word, steps in groupby(_steps(request), side)]


def _ids(steps, kind):
    return [(step.get("id", step.get("call_id")), step.get("name")) for step in of_type(steps, kind)]


@rule
def there_is_a_step(request):
    return [] if _steps(request) else [request]


@rule
def the_system_instruction_is_text(request):
    return [] if isinstance(request.get("system_instruction", ""), str) else [request["system_instruction"]]


@rule
def steps_and_blocks_have_their_fields(request):
    return lacking([*_steps(request), *_blocks(request)], _FIELDS)


@rule
def a_file_has_bytes_or_an_address(request):
    return [file for file in of_type(_blocks(request), *_FILES) if ("data" in file) == ("uri" in file)]


@rule
def a_result_lists_only_blocks(request):
    results = [step.get("result") for step in of_type(_steps(request), "function_result")]
    return [one for result in results if isinstance(result, list) for one in result if "type" not in one]


@rule
def input_and_output_have_content(request):
    spoken = of_type(_steps(request), "user_input", "model_output")
    return [step for step in spoken if not step.get("content") or {"type": "text", "text": ""} in step["content"]]


@rule
def functions_have_a_name_of_at_most_128_characters(request):
    return mismatching(r"(?=.*\S).{1,128}", [name for _, name in _ids(_steps(request), "function_call")])


@rule
def ids_are_unique(request):
    return repeated(id for id, _ in _ids(_steps(request), "function_call"))


@rule
def calls_come_after_input(request):
    return [call for _, steps in _turns(request)[:1] for call in _ids(steps, "function_call")]


@rule
def calls_are_answered_next(request):
    for (_, steps), (_, after) in with_next(_turns(request), (None, [])):
        yield from unmatched(_ids(steps, "function_call"), _ids(after, "function_result"))


@rule
def results_follow_their_calls(request):
    for (_, steps), (_, after) in with_next([(None, []), *_turns(request)], (None, [])):
        yield from unmatched(_ids(after, "function_result"), _ids(steps, "function_call"))


@rule
def thoughts_are_signed(request):
    return [step for step in of_type(_steps(request), "thought") if not step.get("signature")]


@rule
def a_first_call_has_a_signature_or_follows_a_thought(request):
    for _, steps in _turns(request):
        first = of_type(steps, "thought", "function_call")[:1]
        yield from (call for call in of_type(first, "function_call") if not call.get("signature"))


@rule
def googles_own_tools_have_a_call_and_a_result(request):
    for word, steps in _turns(request):
        own = [step for step in steps if word == "model" and step["type"] != "function_call"]
        calls = {step["id"] for step in own if step["type"].endswith("_call")}
        yield from calls ^ {step["call_id"] for step in own if step["type"].endswith("_result")}


@rule
def system_input_comes_just_before_the_users(request):
    pairs = with_next(_steps(request), {"type": None})
    return [step for step, after in pairs if step["type"] == "system_input" and after["type"] != "user_input"]


@rule
def a_result_has_no_ref(request):
    results = [step.get("result") for step in of_type(_steps(request), "function_result")]
    return [one for one in objects_in(results) if "$ref" in one]
