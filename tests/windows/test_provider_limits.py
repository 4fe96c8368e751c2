"""Reasoning after a cut, and the providers' caps."""

import json

import pytest

from store import Message, Reasoning, fit, formats
from tests.rules import violations
from tests.samples import answer, calls, pdf, png, prose, says, user


def thinking_run(model, steps=12):
    messages = [user()]
    for step in range(steps):
        blocks = [
            {"type": "thinking", "thinking": "Hm.", "signature": f"sig{step}"},
            {"type": "tool_use", "id": f"t{step}", "name": "find", "input": {}},
        ]
        reply = {"role": "assistant", "model": model, "content": blocks, "stop_reason": "tool_use"}
        messages += [*formats.read("anthropic", reply), answer(f"t{step}", prose(100))]
    return messages


def thoughts(window):
    return [part for message in window.messages for part in message.content if isinstance(part, Reasoning)]


@pytest.mark.parametrize("change", [{"budget": 900}, {"budget": None, "keep_outputs": 2}])
@pytest.mark.parametrize(("model", "stays"), [("claude-opus-5-5", False), ("claude-sonnet-4-5", True)])
def test_thinking_goes_once_the_history_that_it_is_bound_to_has_changed(model, stays, change):
    window = fit(thinking_run(model), format="anthropic", **change)
    after_the_change = [part for part in thoughts(window) if part.extra["signature"] != "sig0"]

    assert bool(after_the_change) == stays
    assert any(edit.kind == "unbound" for edit in window.edits) != stays
    assert violations("anthropic", window.request) == []


def test_thinking_stays_while_the_history_is_whole():
    assert len(thoughts(fit(thinking_run("claude-opus-5-5"), 10_000, format="anthropic"))) == 12


def test_openai_never_gets_a_call_without_its_reasoning():
    items = [{"role": "user", "content": "Go."}]
    for step in range(10):
        items += [
            {"type": "reasoning", "id": f"rs_{step}", "summary": [], "encrypted_content": "c2ln"},
            {"type": "function_call", "id": f"fc_{step}", "call_id": f"c{step}", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": f"c{step}", "output": prose(60)},
        ]
    for budget in range(120, 900, 20):
        window = fit(formats.read("openai-responses", items), budget, format="openai-responses", keep_outputs=1)
        ids = [item["id"] for item in window.request["input"] if "id" in item]

        assert ids and [id.replace("rs", "fc") for id in ids[::2]] == ids[1::2]


def _with_files(files):
    return [user(), *(one for at, file in enumerate(files) for one in (calls(f"c{at}"), answer(f"c{at}", [file])))]


@pytest.mark.parametrize(("format", "most"), [("anthropic", 100), ("openai-responses", 500), ("gemini", 900)])
def test_the_oldest_images_are_given_up_first(format, most):
    window = fit(_with_files([png()] * (most + 5)), None, format=format)
    given_up = [edit.position for edit in window.edits if edit.kind == "over-limit"]

    assert 0.7 * most < json.dumps(window.request).count("iVBOR") <= most
    assert given_up == list(range(2, 2 * len(given_up) + 1, 2))
    assert violations(format, window.request) == []


def test_anthropic_gets_at_most_twenty_images_when_one_is_large():
    window = fit(_with_files([png()] * 30 + [png(2500, 8)]), None, format="anthropic")

    assert 10 < json.dumps(window.request).count("iVBOR") <= 20


def test_a_request_stays_within_its_size():
    files = [pdf(padding=5_000_000 + number) for number in range(5)]
    window = fit([one for file in files for one in (Message("user", [file]), says())], None, format="gemini")

    assert 10**6 < len(json.dumps(window.request)) < 20 * 10**6
    assert window.messages[-2].content == [files[-1]]


def test_cache_marks_on_the_tools_count_towards_the_four():
    mark = {"cache_control": {"type": "ephemeral"}}
    said = [{"role": "user", "content": [{"type": "text", "text": str(at), **mark} for at in range(6)]}]
    tools = [{"name": "f", "input_schema": {"type": "object"}, **mark}]
    request = fit(formats.read("anthropic", said), None, format="anthropic", tools=tools).request

    assert [block["text"] for block in request["messages"][0]["content"] if "cache_control" in block] == ["3", "4", "5"]
