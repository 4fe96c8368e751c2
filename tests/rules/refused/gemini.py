from tests.made_up.gemini import call, inline, request, result, says, signed, text, user


def _step(one, *answers):
    return request(user(), says(signed(one)), user(*answers))


REFUSED = {
    "the_body_is_json_in_utf8": [request(user(inline(data=b"raw")))],
    "there_is_a_turn": [request()],
    "roles_are_known": [request({**user(), "role": "assistant"})],
    "turns_have_no_other_keys": [request({**user(), "timestamp": 7})],
    "turns_have_parts": [request({"role": "user", "parts": []}), request(user(), {"role": "model"})],
    "a_part_has_one_payload": [request(user({})), request(user(text() | inline()))],
    "the_model_calls_and_the_user_responds": [request(user(), says(signed(call())), says(result()))],
    "functions_have_a_name_of_at_most_128_characters": [_step(call(name), result(name)) for name in ("", "a" * 129)],
    "arguments_and_responses_are_objects": [_step(call(args="{}"), result()), _step(call(), result(response="Clear."))],
    "calls_come_right_after_input": [
        request(says(signed(call())), user(result())),
        request(user(), says(), says(signed(call())), user(result())),
    ],
    "calls_are_answered_in_the_next_turn": [
        request(user(), says(signed(call()))),
        request(user(), says(signed(call()), call()), user(result())),
    ],
    "responses_have_a_call_in_the_turn_before": [request(user(result())), _step(call(), result(), result("moon"))],
    "each_step_since_the_user_spoke_signs_its_first_call": [
        request(user(), says(call(), signed(call())), user(result(), result())),
        request(user(), says(call()), user(result()), says(signed(call())), user(result())),
    ],
    "bytes_have_a_type": [request(user({"inline_data": {"data": "AAAA"}})), _step(call(), result(parts=[inline("")]))],
    "addresses_have_a_type_unless_google_hosts_them": [request(user({"fileData": {"fileUri": "gs://sky/plate"}}))],
    "a_ref_in_a_response_names_one_of_its_files": [_step(call(), result(response={"schema": [{"$ref": "#/Site"}]}))],
}
