"""Mending leaves alone what is valid, and what is not the provider's own does not go back to it."""

import json

import pytest

from store import Message, Reasoning, fit, formats
from store.formats.claude import binds_thinking
from store.formats.registry import writer
from store.formats.rules import Prefix
from store.model.window import SentMessage
from tests.made_up import anthropic as claude
from tests.made_up import gemini
from tests.made_up import openai_responses as responses
from tests.made_up.files import WAV
from tests.rules.rulebook import objects_in
from tests.windows.sweeping import of_type, sent

RESPONSES = "openai-responses"
SOUND = {"type": "input_audio", "audio_url": f"data:audio/wav;base64,{WAV}"}
VALID = {
    "sound from a tool": (
        RESPONSES,
        {"input": [responses.user(), responses.call("a"), responses.result("a", [SOUND])]},
    ),
    "a citation with an index": (
        RESPONSES,
        {"input": [responses.user(), responses.says(1, annotations=[{"type": "file_citation", "index": 3}])]},
    ),
    "null instructions": (RESPONSES, {"instructions": None, "input": [responses.user()]}),
    "a directive": ("anthropic", claude.request({"role": "system", "output_config": {"effort": "low"}}, claude.user())),
    "a failed status": (
        "anthropic",
        claude.request(claude.user(), claude.says(claude.call("a")), claude.user(claude.result("a", status="failed"))),
    ),
}


@pytest.mark.parametrize("name", VALID)
def test_what_is_valid_goes_back_as_it_came(chat, name):
    format, request = VALID[name]
    chat.append(request, format=format)

    assert chat.window(None, format=format).request == formats.write(format, chat.messages()) == request


def test_a_result_with_the_status_failed_is_an_error(chat):
    chat.append(VALID["a failed status"][1], format="anthropic")

    assert chat.tool_call("a").status == "error"


def test_a_mended_call_keeps_its_signature():
    call = gemini.signed({"functionCall": {"name": "forecast", "args": ["Oslo"]}})

    [part] = sent("gemini", [gemini.user(), gemini.says(call)])["contents"][1]["parts"]

    assert part == {**call, "functionCall": {"name": "forecast", "args": {"input": ["Oslo"]}}}


def test_a_mended_call_keeps_its_namespace():
    request = sent(RESPONSES, [responses.user(), responses.call("a", '{"kiln":', id="fc_1", namespace="studio")])

    assert (request["input"][1]["id"], request["input"][1]["namespace"]) == ("fc_1", "studio")


def test_of_a_model_that_was_replaced_only_its_text_and_finished_searches_go_back():
    kept = [claude.text(), claude.server_call("s"), claude.searched("s")]
    after = [{"type": "fallback", "from": {"model": "one"}, "to": {"model": "two"}}, claude.thinks(), claude.call("b")]
    reply = claude.says(claude.thinks("No."), *kept, claude.server_call("t"), claude.call("a"), *after)

    request = sent("anthropic", [claude.user(), reply, claude.user(claude.result("b"))])

    assert request["messages"][1]["content"] == [*kept, *after]


def test_a_result_is_given_the_toolset_of_its_call():
    made = claude.says(*(claude.call(id, toolset_name="hive") for id in "ab"))

    request = sent("anthropic", [claude.user(), made, claude.user(claude.result("a"))])

    assert [result["toolset_name"] for result in of_type("tool_result", request)] == ["hive", "hive"]


@pytest.mark.parametrize("between", [claude.text(" "), claude.server_call("s")], ids=["blank", "abandoned"])
def test_leaving_out_a_block_never_joins_two_runs_of_thinking(between):
    first = [claude.thinks("One."), claude.thinks("Two.")]
    log = [claude.user(), claude.says(*first, between, claude.thinks("Three."), claude.text()), claude.user()]

    assert of_type("thinking", sent("anthropic", log)) == first


@pytest.mark.parametrize(
    ("model", "binds"),
    [
        ("claude-sonnet-4-5", False),
        ("claude-opus-5", False),
        ("us.anthropic.claude-sonnet-5-20260301-v1:0", False),
        ("claude-mythos-5-1", False),
        ("claude-fable-5-1", True),
        ("anthropic/claude-opus-5.5", True),
        ("claude-mythos-5-2", True),
        ("claude-opus-6", True),
    ],
)
def test_only_the_models_that_check_their_thinking_lose_it(model, binds):
    assert binds_thinking(model) == binds


LEFTOVERS = {
    "anthropic": [
        claude.says(
            {**claude.thinks(), "index": 0},
            {**claude.server_call("s"), "partial_json": "{}"},
            claude.text(parsed_output={"kg": 2}),
            claude.call("a", caller=None),
        ),
        claude.user(claude.result("a")),
    ],
    "openai-chat": [
        {
            "role": "assistant",
            "content": "{}",
            "parsed": {},
            "tool_calls": [
                {"id": "a", "type": "function", "function": {"name": "fire", "arguments": "{}", "parsed_arguments": {}}}
            ],
        },
        {"role": "tool", "tool_call_id": "a", "content": "Done."},
    ],
    RESPONSES: [
        {**responses.thinks(1), "status": None},
        {"role": "assistant", "id": "msg_1", "content": [{"type": "output_text", "text": "{}", "parsed": {}}]},
        responses.call("a", parsed_arguments={"kiln": 2}, created_by="sdk"),
        responses.result("a"),
    ],
}


@pytest.mark.parametrize("format", LEFTOVERS)
def test_the_keys_that_an_sdk_added_are_stored_and_not_sent(chat, format):
    log = [responses.user(), *LEFTOVERS[format]]
    chat.append(log, format=format)
    added = {"index", "partial_json", "parsed_output", "caller", "status", "parsed", "parsed_arguments", "created_by"}

    [history] = chat.window(None, format=format).request.values()

    assert not added & {key for one in objects_in(history) for key in one}
    assert len(history) == len(log) and [*formats.write(format, chat.messages()).values()] == [log]


PLAIN = {"type": "reasoning", "id": "rs_1", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]}


@pytest.mark.parametrize(
    ("reasoning", "made_by", "model", "after", "is_sent"),
    [
        (PLAIN, "qwen3", None, [], True),
        (PLAIN, "qwen3", None, [responses.user()], False),
        (PLAIN, "qwen3", "gpt-5", [], False),
        (PLAIN, "gpt-oss-20b", "gpt-oss-20b", [responses.user()], True),
        (responses.thinks(1), "grok-4", "gpt-5", [], False),
        (responses.thinks(1), "gpt-5-mini", "gpt-5", [], True),
    ],
)
def test_reasoning_goes_only_to_a_server_that_can_read_it(reasoning, made_by, model, after, is_sent):
    reply = {"model": made_by, "output": [reasoning, responses.call("a", id="fc_1")]}
    log = formats.read(RESPONSES, [responses.user(), reply, responses.result("a"), *after])
    rules = writer(RESPONSES).for_model(model).rules

    kept = rules.mend_request([SentMessage(*found) for found in enumerate(log)], Prefix(tools=[]), [])

    assert any(type(one.message.content[0]) is Reasoning for one in kept) == is_sent


@pytest.mark.parametrize(("model", "is_sent"), [("claude-opus-5", False), ("kimi-k2", True), (None, True)])
def test_another_servers_thinking_does_not_go_to_claude(model, is_sent):
    log = formats.read("anthropic", [claude.user(), claude.response(claude.thinks(), claude.text(), model="kimi-k2")])
    rules = writer("anthropic").for_model(model).rules

    kept = rules.mend_request([SentMessage(*found) for found in enumerate(log)], Prefix(tools=[]), [])

    assert (kept[-1].message.thoughts() is not None) == is_sent


def test_reasoning_with_the_agents_sdks_placeholder_id_is_sent_without_it():
    log = [responses.user(), {**responses.thinks(1), "id": "__fake_id__"}, responses.call("a", id="__fake_id__")]

    request = sent(RESPONSES, log)

    assert len(of_type("reasoning", request)) == 1 and "__fake_id__" not in json.dumps(request)


@pytest.mark.parametrize("link", [{"uuid": "q", "parentUuid": "a"}, {}])
def test_a_prompt_that_claude_code_queued_is_the_users_message(link):
    def queued(mode, **more):
        return {
            "type": "attachment",
            "attachment": {"type": "queued_command", "commandMode": mode, "prompt": mode},
            **more,
        }

    log = [
        {"type": "user", "uuid": "a", "message": claude.user()},
        queued("prompt", **link),
        queued("task-notification"),
        {"type": "assistant", "uuid": "b", "parentUuid": link.get("uuid", "a"), "message": claude.says()},
    ]

    messages = fit(formats.read("claude-code", log), None).messages

    assert messages[1:-1] == [Message("user", "prompt", origin="anthropic")]
