from tests.made_up.gemini_interactions import (
    FOUND,
    SEARCH,
    call,
    file,
    request,
    result,
    says,
    system,
    text,
    thought,
    user,
)


def _step(*steps):
    return request(user(), thought(), *steps)


REFUSED = {
    "the_body_is_json_in_utf8": [request(user(file(data=b"raw")))],
    "there_is_a_step": [request()],
    "the_system_instruction_is_text": [request(user(), system_instruction=[text()])],
    "steps_and_blocks_have_their_fields": [_step(call(arguments="{}"), result()), _step(call(), result(result=7))],
    "a_file_has_bytes_or_an_address": [request(user({"type": "image"})), request(user(file(uri="gs://ferry/pier")))],
    "a_result_lists_only_blocks": [_step(call(), result(result=[{"pier": "north"}]))],
    "input_and_output_have_content": [request({"type": "user_input"}), request(user(), says(text("")))],
    "functions_have_a_name_of_at_most_128_characters": [
        _step(call(name=name), result(name=name)) for name in ("", "a" * 129)
    ],
    "ids_are_unique": [_step(call(), result(), thought(), call(), result())],
    "calls_come_after_input": [request(thought(), call(), result())],
    "calls_are_answered_next": [_step(call()), _step(call(), call("t2"), result())],
    "results_follow_their_calls": [request(user(), result()), _step(call(), result(), result("t2"))],
    "thoughts_are_signed": [request(user(), {"type": "thought", "signature": ""}, says())],
    "a_first_call_has_a_signature_or_follows_a_thought": [request(user(), call(), thought(), result())],
    "googles_own_tools_have_a_call_and_a_result": [_step(SEARCH), _step(FOUND)],
    "system_input_comes_just_before_the_users": [request(user(), system()), request(system(), says(), user())],
    "a_result_has_no_ref": [_step(call(), result(result={"schema": [{"$ref": "#/Pier"}]}))],
}
