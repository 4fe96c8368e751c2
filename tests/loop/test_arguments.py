"""`send` and `stream` follow, count or refuse the arguments that bear on a window."""

import copy

import openai
import pydantic
import pytest
from google.genai import types

from harness.scripted import response
from store import InvalidArgument, Policy, Text, recall_tool
from tests.samples import prose, system, task, user

RULES = prose(600)
SCHEMA = {"type": "object", "description": RULES}


def recording(format, requests):
    return lambda **request: requests.append(request) or response(format, Text("In Oslo."), 0)


def described(format):
    tool = copy.deepcopy(recall_tool(format))
    inner = tool.get("function") or tool.get("toolSpec") or tool.get("functionDeclarations", [tool])[0]
    inner["description"] = RULES
    return [tool]


@pytest.mark.parametrize(
    ("format", "arguments"),
    [
        ("anthropic", {"system": RULES}),
        ("anthropic", {"system": [{"type": "text", "text": RULES, "cache_control": {"type": "ephemeral"}}]}),
        ("anthropic", {"tools": described("anthropic")}),
        ("openai-chat", {"extra_body": {"tools": described("openai-chat"), "top_k": 3}}),
        ("openai-responses", {"instructions": RULES}),
        ("bedrock", {"system": [{"text": RULES}]}),
        ("bedrock", {"toolConfig": {"tools": described("bedrock"), "toolChoice": {"any": {}}}}),
        ("gemini", {"config": {"systemInstruction": RULES}}),
        ("gemini", {"config": types.GenerateContentConfig(system_instruction=types.Part(text=RULES))}),
        ("gemini", {"config": types.GenerateContentConfig(tools=described("gemini"))}),
        ("gemini-interactions", {"system_instruction": RULES}),
    ],
)
def test_a_system_prompt_or_tools_are_sent_once_and_counted_and_recorded(chat, format, arguments):
    chat.append(task(60))
    before, requests = repr(arguments), []
    chat.send(Policy(2000, format), recording(format, requests), **arguments)
    seen = chat.seen(len(task(60)))

    assert str(requests).count(RULES) == 1 and repr(arguments) == before
    assert seen.exact and RULES in str(seen.request) and 1000 < seen.tokens <= 2000


class Claim(pydantic.BaseModel):
    tag: str = pydantic.Field(description=RULES)


@pytest.mark.parametrize(
    ("format", "arguments"),
    [
        ("openai-chat", {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}),
        ("openai-responses", {"text_format": Claim}),
        ("anthropic", {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}}),
        ("gemini", {"config": {"response_schema": Claim}}),
    ],
)
def test_a_schema_for_the_reply_takes_its_share_of_the_budget(chat, format, arguments):
    chat.append(task(60))
    chat.send(Policy(2000, format), recording(format, requests := []), **arguments)
    seen = chat.seen(len(task(60)))

    assert arguments.items() <= requests[0].items()
    assert seen.exact and sum(seen.costs) + 500 < seen.tokens <= 2000


def test_instructions_go_beside_a_stored_system_message_and_another_system_key_is_refused(chat):
    chat.append([system("Be brief."), user()])
    with pytest.raises(InvalidArgument, match="system"):
        chat.send(Policy(2000, "anthropic"), lambda **request: pytest.fail("called"), system=RULES)
    chat.send(Policy(2000, "openai-responses"), recording("openai-responses", requests := []), instructions=RULES)

    assert requests[0]["instructions"] == RULES and requests[0]["input"][0]["content"] == "Be brief."
    assert chat.seen(2).exact


def test_a_caller_who_has_anthropic_place_the_cache_mark_gets_no_other(chat):
    chat.append(user())
    mark = {"type": "ephemeral", "ttl": "1h"}
    chat.send(Policy(2000, "anthropic"), recording("anthropic", requests := []), cache_control=mark)

    assert requests == [{"messages": [{"role": "user", "content": user().text()}], "cache_control": mark}]


@pytest.mark.parametrize("how", ["send", "stream"])
@pytest.mark.parametrize(
    ("format", "arguments", "named"),
    [
        ("openai-responses", {"previous_response_id": "resp_1"}, "previous_response_id"),
        ("openai-responses", {"extra_body": {"conversation": {"id": "conv_1"}}}, "conversation"),
        ("openai-chat", {"extra_body": {"messages": []}}, "messages"),
        ("anthropic", {"thread": {"type": "continue", "previous_message_id": "msg_1"}}, "thread"),
        ("anthropic", {"system": 7}, "system"),
        ("anthropic", {"tools": 7}, "tools"),
        ("gemini", {"config": types.GenerateContentConfig(tools=[prose])}, "run_tools"),
    ],
)
def test_an_argument_that_would_go_around_the_store_is_refused_before_any_call(chat, how, format, arguments, named):
    chat.append(user())

    with pytest.raises(InvalidArgument, match=named):
        getattr(chat, how)(Policy(2000, format), lambda **request: pytest.fail("called"), **arguments)


@pytest.mark.parametrize(("how", "arguments"), [("send", {"background": True}), ("stream", {"stream": False})])
def test_a_call_that_would_give_no_reply_of_the_right_kind_is_refused(chat, how, arguments):
    with pytest.raises(InvalidArgument, match="Use "):
        getattr(chat, how)(Policy(2000, "openai-responses"), lambda **request: pytest.fail("called"), **arguments)


def test_an_argument_that_is_left_out_in_the_sdks_way_is_no_argument(chat):
    chat.append(user())
    policy, unset = Policy(2000, "openai-responses", system="Be brief."), {"instructions": openai.omit}
    chat.send(policy, recording("openai-responses", requests := []), previous_response_id=None, **unset)

    assert requests[0]["instructions"] == "Be brief."
