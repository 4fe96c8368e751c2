from tests.made_up.openai_responses import APPROVAL, APPROVAL_REQUEST, call, request, result, says, text, thinks, user

REFUSED = {
    "the_body_is_json_in_utf8": [request(user("half \ud83d"))],
    "what_a_program_did_comes_after_the_program": [
        request(user(), call("a", caller={"type": "program", "caller_id": "p"}), result("a"))
    ],
    "calls_have_no_keys_of_an_sdk": [request(user(), call("a", parsed_arguments={}), result("a"))],
    "strings_are_not_too_long": [request(call("a", " " * (2**20 + 1)), result("a"))],
    "messages_have_no_keys_of_the_host": [request(user(timestamp=7))],
    "there_is_an_item": [request()],
    "roles_are_known": [request(user(role="tool"))],
    "items_and_parts_have_their_fields": [
        request(user(None)),
        request(call("a", {}), result("a")),
        request(call("a"), result("a", {"degrees": 640})),
        request({**thinks(1), "summary": None}, says(1)),
        request(user([{"type": "input_text"}])),
    ],
    "messages_have_no_keys_of_chat": [request(user(tool_call_id="a"))],
    "the_assistant_has_output_parts_and_the_others_input_parts": [
        request(says(1, content=[text("Hi")])),
        request(user(says(1)["content"])),
        request(call("a"), result("a", says(1)["content"])),
    ],
    "item_ids_begin_as_their_type_does": [request(call("a", id="call_a"), result("a")), request(says("a b"))],
    "item_ids_are_unique": [request(says(1), user(), says(1))],
    "call_ids_have_at_most_64_characters": [request(call(id), result(id)) for id in ("a" * 65, "")],
    "a_call_id_has_one_call_and_one_output": [
        request(call("a"), result("a"), call("a"), result("a")),
        request(call("a"), result("a"), result("a")),
    ],
    "function_names_are_plain": [request(call("a", name=name), result("a")) for name in ("a b", "a" * 129)],
    "calls_are_answered": [request(user(), call("a"), user())],
    "outputs_come_after_their_call": [request(user(), result("a"))],
    "reasoning_keeps_the_item_that_it_led_to": [
        request(user(), thinks(1)),
        request(thinks(1), user()),
        request(thinks(1), {"role": "assistant", "content": "Hi"}),
        request(call("a"), thinks(1), result("a")),
    ],
    "approval_requests_are_decided": [request(user(), APPROVAL_REQUEST)],
    "approvals_have_their_request": [request(user(), APPROVAL)],
}
