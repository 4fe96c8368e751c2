import base64

from tests.made_up.anthropic import (
    SEARCH_RESULT,
    call,
    image,
    mark,
    request,
    result,
    says,
    searched,
    server_call,
    text,
    thinks,
    user,
)
from tests.samples import png

_SYSTEM = {"role": "system", "content": "Be brief."}
_MARKED = text(**mark())


def _wide(width):
    return image(base64.b64encode(png(width, 1).data).decode())


def _step(one, *answers):
    return request(user(), says(one), user(*answers))


REFUSED = {
    "the_body_is_json_in_utf8": [_step(call("a", input={"kg": float("inf")}), result("a"))],
    "references_name_a_tool_of_the_request": [
        {**_step(call("a"), result("a", [{"type": "tool_reference", "tool_name": "gone"}])), "tools": []}
    ],
    "blocks_have_no_keys_of_a_stream_or_an_sdk": [_step(call("a", index=0), result("a"))],
    "a_result_has_a_status_or_an_error_flag": [_step(call("a"), result("a", status="failed", is_error=True))],
    "there_is_a_message": [request()],
    "roles_are_known": [request({**user(), "role": "tool"})],
    "messages_have_no_other_keys": [request({**user(), "name": "ann"})],
    "only_a_final_assistant_message_is_empty": [
        request({**user(), "content": ""}),
        request(user(), {**says(), "content": []}, user()),
    ],
    "blocks_have_their_fields": [_step(call("a", input="{}"), result("a")), _step(call("a"), result("a", {"kg": 2}))],
    "no_block_is_openais": [request(user({"type": "input_text", "text": "Hi"}))],
    "blocks_suit_their_role": [request(user(thinks(), text())), request(user(call("a")), says(result("a")))],
    "the_system_prompt_is_text": [request(user(), system=[image()])],
    "a_system_message_stands_between_input_and_a_reply": [
        request(_SYSTEM, says()),
        request(user(), says(), _SYSTEM),
        request(user(), _SYSTEM, user()),
    ],
    "text_is_not_blank": [
        request(user(text(""))),
        request(user(text(), text("\n"))),
        request(user(), system=[text("")]),
        _step(call("a"), result("a", [text("")])),
    ],
    "a_prefill_does_not_end_in_space": [request(user(), says(text("It is ")))],
    "thinking_is_signed": [
        request(user(), says({**thinks(), "signature": ""}, text())),
        request(user(), says({"type": "redacted_thinking"}, text())),
    ],
    "thinking_leads_to_something": [request(user(), says(thinks()), user())],
    "images_are_of_a_known_type_and_say_which": [
        request(user(image("AAAA", "image/tiff"))),
        request(user(image(media_type="image/gif"))),
    ],
    "images_are_not_too_large": [request(user(_wide(8001))), request(user(_wide(2001), *[image()] * 20))],
    "from_4_6_on_claude_takes_no_prefill": [{**request(user(), says()), "model": "claude-opus-5"}],
    "call_ids_are_plain": [_step(call(id), result(id)) for id in ("a.b", "")],
    "call_ids_are_unique": [request(user(), *[says(call("a")), user(result("a"))] * 2)],
    "calls_have_a_name_of_at_most_200_characters": [_step(call("a", name), result("a")) for name in (" ", "a" * 201)],
    "calls_are_answered_in_the_next_turn": [request(user(), says(call("a"))), _step(call("a"), text())],
    "results_have_a_waiting_call": [request(user(result("a"))), _step(call("a"), result("a"), result("a"))],
    "results_lead_their_turn": [_step(call("a"), text(), result("a"))],
    "results_name_their_calls_toolset": [_step(call("a", toolset_name="scales"), result("a"))],
    "an_error_is_told_in_text": [_step(call("a"), result("a", told, is_error=True)) for told in ("", [image()])],
    "search_results_keep_to_themselves": [_step(call("a"), result("a", [SEARCH_RESULT, text()]))],
    "what_refers_to_a_server_call_comes_after_it": [
        request(user(), says(searched("s"))),
        _step(call("a", caller={"type": "code_execution_20250825", "tool_id": "s"}), result("a")),
    ],
    "server_calls_end_before_the_user_speaks": [_step(server_call("s"), text())],
    "a_signed_compaction_opens_the_history": [
        request(user(), says({"type": "compaction", "content": "Earlier.", "signature": "c2ln"}))
    ],
    "there_are_at_most_four_cache_marks": [
        request(user(*[_MARKED] * 5)),
        request(user(*[_MARKED] * 3), system=[_MARKED], tools=[{"name": "weigh", **mark()}]),
        request(user(*[_MARKED] * 4, text()), **mark()),
    ],
    "long_lived_cache_marks_come_first": [request(user(text(**mark(ttl="1h"))), system=[_MARKED])],
}
