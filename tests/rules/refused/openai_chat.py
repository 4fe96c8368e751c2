from tests.made_up.openai_chat import call, calls, request, result, says, user

_IMAGE = {"type": "image_url", "image_url": {"url": "https://example.org/a.png"}}


def _answered(one):
    return request(user(), calls(one), result(one["id"]))


REFUSED = {
    "the_body_is_json_in_utf8": [request(user("half \ud83d")), request(user(weight=float("nan")))],
    "there_is_a_message": [request()],
    "roles_are_known": [request(user(role="critic"))],
    "a_message_says_something": [request(user(None)), request(user([])), request(user(), says(None))],
    "parts_suit_their_role": [
        request(user(), calls(call("a")), result("a", [_IMAGE])),
        request(user([{"type": "input_text", "text": "Hi"}])),
    ],
    "parts_have_their_fields": [request(user([{"type": "text"}]))],
    "only_an_assistant_lists_calls_and_never_none": [
        request(user(), says(tool_calls=[])),
        request(user(tool_calls=[call("a")]), result("a")),
    ],
    "call_ids_have_at_most_40_characters": [_answered(call(id)) for id in ("a" * 41, "", None)],
    "tool_names_are_plain": [_answered(call("a", name=name)) for name in ("a.b", "é", "a" * 65, "")],
    "arguments_are_not_too_long": [_answered(call("a", " " * (2**20 + 1)))],
    "arguments_are_text": [_answered(call("a", {}))],
    "calls_are_answered_at_once": [
        request(user(), calls(call("a"))),
        request(user(), calls(call("a"), call("b")), result("a"), user()),
    ],
    "answers_have_a_call": [request(result("a")), request(user(), calls(call("a")), result("a"), result("a"))],
}
