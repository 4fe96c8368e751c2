"""The servers that copy OpenAI's Chat Completions get back what they sent, and no other server does."""

import json
import re

import pytest
from msgspec.structs import replace

from harness.shared import PROVIDERS, lines
from store import InlineData, Message, Reasoning, ToolCall, Usage, fit, formats
from tests.made_up.files import PDF, PNG
from tests.made_up.openai_chat import call, calls, result, says, user
from tests.rules import violations
from tests.samples import prose
from tests.windows.naming import window_for

CHAT = "openai-chat"
THOUGHT = "The tag says LIS. It left on Monday."
SPELLINGS = {
    "deepseek": says(reasoning_content=THOUGHT),
    "groq": says(reasoning=THOUGHT),
    "ollama": says(reasoning=THOUGHT, reasoning_content=THOUGHT),
    "openrouter": says(
        reasoning=THOUGHT,
        reasoning_details=[
            {"type": "reasoning.summary", "summary": THOUGHT[:9], "index": 0},
            {"type": "reasoning.encrypted", "data": "c2VhbGVk", "id": "rs_1"},
            {"type": "reasoning.text", "text": THOUGHT[9:], "signature": "c2ln"},
        ],
    ),
    "litellm": says(thinking_blocks=[{"type": "thinking", "thinking": THOUGHT, "signature": "c2ln"}]),
    "mistral": says(
        [
            {"type": "thinking", "thinking": [{"type": "text", "text": one} for one in (THOUGHT[:9], THOUGHT[9:])]},
            {"type": "text", "text": "In Lisbon."},
        ]
    ),
}
each_spelling = pytest.mark.parametrize("reply", SPELLINGS.values(), ids=SPELLINGS)


def response(message, model="qwen3", **usage):
    return {"model": model, "choices": [{"message": message, "finish_reason": "stop"}], "usage": usage}


def sent(log, model=None):
    return window_for(formats.read(CHAT, log), CHAT, model).request["messages"]


@each_spelling
def test_reasoning_is_read_once_and_goes_back_as_it_came(chat, reply):
    log = [user(), reply, user()]
    chat.append([log[0], response(reply), log[2]], format=CHAT)

    assert "".join(part.text for part in chat.messages()[1].content if isinstance(part, Reasoning)) == THOUGHT
    assert formats.write(CHAT, chat.messages()) == chat.window(None, format=CHAT).request == {"messages": log}
    assert window_for(chat.messages(), CHAT, "Qwen/Qwen3-32B").request == {"messages": log}


@each_spelling
def test_changed_reasoning_is_counted_and_written_from_its_text(reply):
    [message] = formats.read(CHAT, reply)
    longer = [replace(part, text=prose(600)) if isinstance(part, Reasoning) else part for part in message.content]
    changed = replace(message, content=longer)

    assert changed.estimated_tokens() > 500
    assert "Monday" not in json.dumps(formats.write(CHAT, [changed]))


@each_spelling
@pytest.mark.parametrize("model", ["gpt-5", "llama-3.3-70b"])
def test_one_familys_reasoning_does_not_go_to_another(reply, model):
    messages = sent([user(), response(reply), user()], model)

    assert messages[1].keys() == {"role", "content"} and "Monday" not in json.dumps(messages)
    assert violations(CHAT, {"messages": messages}) == []


def test_mistrals_empty_lists_go_back_to_mistral_alone():
    log = [user(), calls(call("abcdefghi")) | {"content": [], "prefix": False}, result("abcdefghi")]
    log += [says(tool_calls=[], prefix=False), user()]

    assert sent(log) == sent(log, "mistral-large-latest") == log
    assert violations(CHAT, {"messages": sent(log, "gpt-5")}) == [] and "prefix" not in json.dumps(sent(log, "gpt-5"))


@pytest.mark.parametrize("model", ["mistral-small-latest", "mistralai/Devstral-2", "codestral-2508"])
def test_mistral_gets_ids_of_nine_characters_and_no_user_after_an_output(model):
    messages = sent([user(), calls(call("call_1"), call("abcdefghi")), result("call_1"), user()], model)
    ids = [one["id"] for one in messages[1]["tool_calls"]]

    assert re.fullmatch("[A-Za-z0-9]{9}", ids[0]) and ids[1] == "abcdefghi"
    assert [one.get("tool_call_id", one["role"]) for one in messages[2:]] == [*ids, "assistant", "user"]


def test_deepseek_gets_a_key_for_reasoning_on_another_models_call():
    log = [user(), response(calls(call("a")), "gpt-5"), result("a")]

    assert sent(log, "deepseek-reasoner")[1]["reasoning_content"] == ""
    assert "reasoning_content" not in sent(log, "deepseek-chat")[1]


def test_what_openai_alone_refuses_stays_for_a_model_that_is_not_its():
    id, image = "tool_" + "x" * 45, {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}}
    log = [user([{"type": "file", "file_id": "f1"}]), calls(call(id)), result(id, [image])]

    assert sent(log, "google/gemini-2.5-flash") == log
    for model in (None, "my-deployment", "openai/gpt-5"):
        assert violations(CHAT, {"messages": sent(log, model)}) == []


def test_reasoning_that_a_router_added_goes_back_to_the_router_and_not_to_openai():
    log = [user(), response(SPELLINGS["openrouter"], "openai/gpt-5"), user()]

    assert sent(log, "openai/gpt-5")[1] == SPELLINGS["openrouter"]
    assert sent(log, "gpt-5")[1] == says()


def test_what_collecting_a_stream_left_on_a_call_is_not_sent():
    collected = call("a") | {"index": 0}
    collected["function"] |= {"parsed_arguments": None}

    assert sent([user(), calls(collected) | {"parsed": None}, result("a")]) == [user(), calls(call("a")), result("a")]


def test_a_document_url_is_a_file_that_other_servers_can_get():
    log = [user([{"type": "document_url", "document_url": f"data:application/pdf;base64,{PDF}"}])]

    assert isinstance(formats.read(CHAT, log)[0].content[0], InlineData)
    assert sent(log) == log
    assert sent(log, "gpt-5")[0]["content"][0]["type"] == "file"


def test_fields_that_a_server_left_unfilled_are_no_call_and_no_sound():
    unfilled = {"audio": {"data": "", "id": "", "expires_at": 0}, "function_call": {"name": "", "arguments": ""}}
    [message] = formats.read(CHAT, response(says("4", **unfilled), prompt_tokens=9, num_cached_tokens=5))

    assert message == Message("assistant", "4", model="qwen3", usage=Usage(9, 0, 5), stop_reason="stop", origin=CHAT)


@pytest.mark.slow
def test_every_recorded_request_goes_back_unchanged_and_every_reply_is_read(new_chat):
    cases, changed_for_openai = lines("corpus/compatible.jsonl"), []
    for case in cases:
        chat = new_chat()
        chat.append(case["request"], format=CHAT)

        assert formats.write(CHAT, chat.messages()) == case["request"], case["id"]
        assert window_for(chat.messages(), CHAT, case["model"]).request == case["request"], case["id"]
        if (request := chat.window(None, format=CHAT).request) != case["request"]:
            assert violations(CHAT, case["request"]) and not violations(CHAT, request), case["id"]
            changed_for_openai.append(case["id"])
        if case["response"]:
            chat.append(case["response"], format=CHAT)
            said, reply = case["response"]["choices"][0]["message"], chat.messages()[-1]
            thinks = any(map(said.get, ["reasoning", "reasoning_content", "reasoning_details"]))
            assert (reply.thoughts() is not None) == (thinks or isinstance(said.get("content"), list)), case["id"]
            assert len(reply.tool_calls()) == len(said.get("tool_calls") or ()), case["id"]
        assert violations(CHAT, window_for(chat.messages(), CHAT, "gpt-5").request) == [], case["id"]
        for format in PROVIDERS[1:]:
            assert violations(format, chat.window(None, format=format).request) == [], case["id"]
    assert len(changed_for_openai) < len(cases) / 20


@pytest.mark.parametrize("value", [{"city": "Lisbon"}, [{"city": "Lisbon"}], 0, False])
def test_content_that_a_server_gives_as_a_json_value_is_read_as_its_text(value):
    whole = {"choices": [{"message": {"role": "assistant", "content": value}, "finish_reason": "stop"}]}
    streamed = [
        {"object": "chat.completion.chunk", "choices": [{"delta": {"content": value}, "finish_reason": "stop"}]}
    ]

    assert [json.loads(formats.read("openai-chat", reply)[0].text()) for reply in (whole, streamed)] == [value] * 2


@pytest.mark.parametrize(
    ("model", "key"), [("kimi-k2.5", "reasoning_content"), ("mimo-v2", "reasoning_content"), ("gemini-3-pro", "google")]
)
def test_another_models_call_gets_the_key_that_this_model_insists_on(model, key):
    history = [Message("user", "Go."), Message("assistant", [ToolCall("find", {}, "a")], model="gpt-4o")]

    assert f'"{key}"' in json.dumps(fit(history, None, format="openai-chat", model=model).request)
