from tests.made_up.bedrock import LONG_POINT, POINT, call, document, image, request, result, says, text, user


def _answered(one, **more):
    return request(user(), says(one), user(result(one["toolUse"]["toolUseId"])), **more)


REFUSED = {
    "the_body_is_json_in_utf8": [request(user(text("half \ud83d"), image()))],
    "there_is_a_message": [request()],
    "a_message_is_a_known_role_and_some_blocks": [
        request(user() | change) for change in ({"role": "tool"}, {"content": []}, {"name": "ann"})
    ],
    "a_block_has_one_key": [request(user({"type": "text", "text": "Hi"}))],
    "no_text_or_result_is_empty": [
        request(user(text(""))),
        request(user(), says(call()), user(result(content=[]))),
    ],
    "blocks_suit_their_role": [request(user(), says(image()))],
    "calls_are_well_formed": [_answered(one) for one in (call("a b"), call(name="a.b"), call(input=[]))],
    "calls_are_answered_at_once": [request(user(), says(call())), request(user(), says(call()), user())],
    "answers_have_a_call": [request(user(result()))],
    "a_whole_call_with_tool_blocks_defines_tools": [_answered(call(), modelId="m")],
    "documents_have_plain_names_of_their_own": [
        request(user(text(), document("a.pdf"))),
        request(user(text(), document(), document())),
    ],
    "documents_have_a_known_format_or_none": [request(user(text(), document(format="json")))],
    "a_document_has_text_beside_it": [request(user(document()))],
    "a_message_has_at_most_20_images_and_5_documents": [request(user(*[image()] * 21))],
    "there_are_at_most_four_cache_points": [request(user(*[text(), POINT] * 4), toolConfig={"tools": [POINT]})],
    "a_long_cache_point_does_not_follow_a_short_one": [request(user(text(), POINT, text(), LONG_POINT))],
}
