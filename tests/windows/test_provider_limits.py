"""Reasoning after a cut, and the providers' caps."""

import base64
import io
import json
import random

import pytest
from PIL import ExifTags, Image

from store import InlineData, Message, Reasoning, Text, fit, formats
from store.model.parts import flattened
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


@pytest.mark.parametrize(
    ("format", "model", "most"),
    [
        ("anthropic", None, 100),
        ("anthropic", "claude-sonnet-4-6", 600),
        pytest.param("openai-responses", None, 1_500, marks=pytest.mark.slow),
        pytest.param("gemini", None, 3_000, marks=pytest.mark.slow),
    ],
)
def test_the_oldest_images_are_given_up_first(format, model, most):
    window = fit(_with_files([png()] * (most + 5)), None, format=format, model=model)
    given_up = [edit.position for edit in window.edits if edit.kind == "over-limit"]

    assert 0.7 * most < json.dumps(window.request).count("iVBOR") <= most
    assert given_up == list(range(2, 2 * len(given_up) + 1, 2))
    assert violations(format, window.request) == []


def images(window):
    files = [part for message in window.messages for part in flattened(message.content) if type(part) is InlineData]
    return [Image.open(io.BytesIO(file.data)) for file in files]


@pytest.mark.parametrize(("count", "width"), [(20, 2500), (21, 2000)])
def test_among_more_than_twenty_images_claude_gets_a_large_one_scaled_down(chat, count, width):
    chat.append(_with_files([png(2500, 8)] + [png()] * (count - 2)))
    chat.window(None, format="anthropic")
    chat.append([calls("last"), answer("last", [png()])])
    window = chat.window(None, format="anthropic")

    assert [image.width for image in images(window)] == [width] + [8] * (count - 1)
    assert window.request == fit(chat.messages(), None, format="anthropic").request
    assert violations("anthropic", window.request) == []


@pytest.mark.parametrize("is_own", [False, True])
@pytest.mark.parametrize("format", ["anthropic", "bedrock", "langchain"])
def test_an_image_that_is_too_wide_is_scaled_down_the_same_way_each_time(chat, format, is_own):
    def asked(image):
        return [Message("user", [Text("Is it mine?"), image]), calls("a"), answer("a", [image])]

    messages = asked(png(9000, 90))
    if is_own:  # Writing would put a note in its place.
        request = json.dumps(formats.write("anthropic", asked(png())))
        small, large = (base64.b64encode(image.data).decode() for image in (png(), png(9000, 90)))
        messages = formats.read("anthropic", json.loads(request.replace(small, large)))
    chat.append(messages)
    window = chat.window(None, format=format)

    assert [image.size for image in images(window)] == [(8000, 80)] * 2
    assert [edit.position for edit in window.edits if edit.kind == "scaled"] == [0, 2]
    assert window.request == fit(messages, None, format=format).request and chat.messages() == messages


@pytest.mark.parametrize(
    ("format", "model", "is_scaled"),
    [("anthropic", "claude-opus-5", False), ("anthropic", "claude-opus-4-5@20251101", True), ("bedrock", None, True)],
)
def test_a_photo_is_scaled_only_where_it_has_too_many_bytes(format, model, is_scaled):
    turned = Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    noise = Image.frombytes("RGB", (1500, 1000), random.Random(0).randbytes(4_500_000))
    noise.save(photo := io.BytesIO(), "JPEG", quality=100, subsampling=0, exif=turned)
    window = fit([Message("user", [InlineData("image/jpeg", photo.getvalue())])], None, format=format, model=model)

    assert [edit.kind for edit in window.edits] == ["scaled"] * is_scaled
    assert images(window)[0].size == ((1000, 1500) if is_scaled else (1500, 1000))
    assert violations(format, window.request) == []


def test_a_request_stays_within_its_size():
    files = [pdf(padding=6_000_000 + number) for number in range(5)]
    window = fit([one for file in files for one in (Message("user", [file]), says())], None, format="anthropic")

    assert 10**6 < len(json.dumps(window.request)) < 32 * 10**6
    assert window.messages[-2].content == [files[-1]]


@pytest.mark.parametrize(("model", "given_up"), [("claude-haiku-4-5", [0, 2]), ("claude-opus-5", [])])
def test_the_pages_of_all_the_pdfs_stay_within_the_models_cap(model, given_up):
    messages = [Message("user", [pdf(pages)]) for pages in (60, 50, 101, 40)]
    window = fit(messages, None, format="anthropic", model=model)

    assert [edit.position for edit in window.edits if edit.kind == "over-limit"] == given_up


@pytest.mark.slow
@pytest.mark.parametrize("format", ["openai-chat", "openai-responses"])
@pytest.mark.parametrize("args", [{"tag": " " * 2**20}, {"tags": ["a" * 20] * 2**16}], ids=["a string", "a list"])
def test_arguments_stay_within_openais_cap_at_any_budget(chat, format, args):
    chat.append([user(), calls("a", args=args), answer("a")])
    window = chat.window(None, format=format)

    assert [(edit.kind, edit.position) for edit in window.edits] == [("shortened", 1)]
    assert len(json.dumps(window.request)) > 2**19 and violations(format, window.request) == []


def test_a_text_and_an_output_stay_within_openais_cap_at_any_budget():
    long = "Oslo" + " " * 10 * 2**20 + "Lisbon"
    window = fit([user(long), calls("a"), answer("a", long)], None, format="openai-responses")

    assert window.request["input"][2]["output"].endswith("Lisbon")
    assert violations("openai-responses", window.request) == []


@pytest.mark.parametrize(
    ("format", "model", "last"),
    [
        ("anthropic", "claude-sonnet-4-5", "assistant"),
        ("anthropic", "claude-sonnet-4-6", "user"),
        ("bedrock", "us.anthropic.claude-opus-4-7-v1:0", "user"),
        ("openai-chat", "anthropic/claude-opus-4.6", "user"),
        ("openai-chat", "mistral-large-latest", "user"),
    ],
)
def test_a_model_that_takes_no_prefill_is_asked_to_go_on_and_later_requests_extend_that_one(format, model, last):
    broken = [user(), says("It is in ", stop_reason="interrupted")]
    first, second = (
        fit(messages, None, format=format, model=model).request["messages"]
        for messages in (broken, [*broken, says("Oslo."), user("Thanks.")])
    )

    assert first[-1]["role"] == last
    assert last == "assistant" or second[: len(first)] == first


@pytest.mark.parametrize(
    ("ending", "status"),
    [(good, "pending") for good in (None, "tool_use", "STOP", "tool-calls", "requires_action", "tool_callstool_calls")]
    + [(bad, "void") for bad in ("MODEL_ARMOR", "OTHER", "steered", "in_progress", "not_invented_yet")],
)
def test_a_call_may_run_only_after_an_ending_that_is_known_to_be_good(chat, ending, status):
    chat.append([user(), calls("a", stop_reason=ending)])

    assert chat.tool_call("a").status == status


def test_cache_marks_on_the_tools_count_towards_the_four():
    mark = {"cache_control": {"type": "ephemeral"}}
    said = [{"role": "user", "content": [{"type": "text", "text": str(at), **mark} for at in range(6)]}]
    tools = [{"name": "f", "input_schema": {"type": "object"}, **mark}]
    request = fit(formats.read("anthropic", said), None, format="anthropic", tools=tools).request

    assert [block["text"] for block in request["messages"][0]["content"] if "cache_control" in block] == ["3", "4", "5"]
