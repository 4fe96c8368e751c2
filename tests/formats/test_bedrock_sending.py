"""`send` with boto3's own client against a mock on loopback, and what a policy adds for Bedrock."""

import pytest
from botocore.exceptions import ClientError

from harness.shared import lines
from store import InvalidArgument, Message, Policy, Text, Usage, fit, formats, is_overflow, recall_tool
from tests.boto import client_of, decoded
from tests.formats.test_bedrock import CLAUDE, LLAMA, NOVA, assert_accepted, kinds
from tests.made_up import bedrock
from tests.made_up.bedrock import LONG_POINT, POINT, call, document, response, result, text, thought
from tests.mock_provider import mock_provider
from tests.samples import answer, calls, png, says, task, user

TOOLS = [recall_tool("bedrock")]


def test_a_tool_loop_goes_through_boto3_with_its_bytes_and_thinking(chat):
    sealed = {"reasoningContent": {"redactedContent": "+wBzZWFsZWQ="}}
    replies = iter([response(thought(), sealed, call(), stop="tool_use"), response()])
    policy = Policy(5_000, "bedrock", model=CLAUDE, system="You keep a lock.", tools=TOOLS)
    chat.append(Message("user", [Text("Is this the lock?"), png()]))
    with mock_provider(lambda body: next(replies)) as server:
        converse = client_of(server.url).converse
        first = chat.send(policy, converse, toolConfig={"toolChoice": {"auto": {}}})
        chat.append(bedrock.user(result()), format="bedrock")
        chat.send(policy, converse, inferenceConfig={"maxTokens": 9})
    asked, again = map(decoded, server.bodies)

    assert asked["toolConfig"] == {"tools": TOOLS, "toolChoice": {"auto": {}}}
    assert asked["messages"][0]["content"][1]["image"]["source"] == {"bytes": png().data}
    assert again["messages"][1:] == [first["output"]["message"], bedrock.user(result(), POINT)]
    assert (chat.messages()[1].model, chat.messages()[1].usage) == (CLAUDE, Usage(1200, 9, 1100, 70))
    assert chat.seen(3).exact and chat.seen(3).request["messages"] == again["messages"]


def test_an_overflow_shrinks_the_window_and_another_error_passes_through(chat):
    chat.append(task(30))
    refusals = ["The model returned the following errors: Input is too long for requested model.", None, "Not allowed."]
    with mock_provider(lambda body: (400, {"message": said}) if (said := refusals.pop(0)) else response()) as server:
        converse, policy = client_of(server.url).converse, Policy(3_000, "bedrock", tools=TOOLS)
        chat.send(policy, converse, modelId=NOVA)
        chat.append(user())
        with pytest.raises(ClientError, match="Not allowed"):
            chat.send(policy, converse, modelId=NOVA)

    assert len(server.bodies[1]["messages"]) < len(server.bodies[0]["messages"])
    assert [one.role for one in chat.messages()[-2:]] == ["assistant", "user"]


@pytest.mark.slow
def test_the_recorded_overflow_is_told_from_boto3s_exception():
    [case] = [case for case in lines("corpus/overflows.jsonl") if case["format"] == "bedrock"]
    with mock_provider(lambda body: (case["status"], case["error"])) as server, pytest.raises(ClientError) as raised:
        client_of(server.url).converse(modelId=NOVA, messages=[bedrock.user()])

    assert is_overflow(raised.value) and is_overflow(raised.value.response)


def test_calls_get_counted_definitions_where_a_policy_has_none():
    window = fit(task(2), Policy(None, "bedrock", cache=False))

    assert_accepted({"modelId": CLAUDE, **window.request})
    assert [tool["toolSpec"]["name"] for tool in window.request["toolConfig"]["tools"]] == ["find"]
    assert window.tokens > sum(window.costs) + 20
    assert "toolConfig" not in fit([user()], Policy(None, "bedrock")).request


def test_the_instructions_that_come_with_tools_are_counted_by_model():
    def added(model):
        with_tools, bare = (fit([user()], Policy(None, "bedrock", model=model, tools=one)) for one in (TOOLS, None))
        return with_tools.tokens - bare.tokens

    assert added(LLAMA) + 300 < added(NOVA) < added("us.amazon.nova-2-lite-v1:0") - 300
    assert added(LLAMA) + 300 < added(CLAUDE)


def test_the_callers_tools_replace_stand_ins_but_not_the_policys(chat):
    chat.append(task(1))
    given = []
    chat.send(Policy(None, "bedrock"), lambda **call: given.append(call) or response(), toolConfig={"tools": TOOLS})

    assert given[0]["toolConfig"] == {"tools": [*TOOLS, POINT]}
    with pytest.raises(InvalidArgument, match="tools"):
        chat.send(Policy(None, "bedrock", tools=TOOLS), print, toolConfig={"tools": TOOLS})


def marked(messages, model, **options):
    """The kind of block before each point."""
    request = fit(messages, Policy(None, "bedrock", model=model, tools=TOOLS, **options)).request
    assert_accepted(request, model)
    lists = kinds(
        [{"content": request["toolConfig"]["tools"]}, {"content": request.get("system", [])}, *request["messages"]]
    )
    return [one[at - 1] for one in lists for at, kind in enumerate(one) if kind == "cachePoint"]


@pytest.mark.parametrize(
    ("model", "expected"),
    [(CLAUDE, ["toolSpec", "toolResult"]), (NOVA, ["text"]), (LLAMA, []), ("anthropic.claude-3-haiku-v1:0", [])],
)
def test_points_go_only_where_the_model_takes_them(model, expected):
    assert marked(task(1), model) == expected


def test_a_wide_step_gets_a_point_where_the_last_request_ended():
    ids = [f"c{number}" for number in range(15)]

    assert marked([user(), calls(*ids), *map(answer, ids)], CLAUDE, system="Hi.") == ["text", "text", "toolResult"]


def test_no_point_follows_a_document_that_bedrock_moves():
    sheet = document(format="csv", source={"bytes": b"a,b"})

    assert marked(formats.read("bedrock", bedrock.user(text(), sheet)), CLAUDE) == ["toolSpec", "text"]


def test_the_logs_own_points_make_way_for_the_newest():
    older = formats.read("bedrock", bedrock.user(*[text(), LONG_POINT] * 4))
    request = fit([*older, says(), user()], Policy(None, "bedrock")).request

    assert_accepted(request)
    assert [blocks.count("cachePoint") for blocks in kinds(request["messages"])] == [3, 0, 1]
    assert fit(formats.read("bedrock", request), Policy(None, "bedrock")).request == request
