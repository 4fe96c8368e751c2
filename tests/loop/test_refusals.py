"""`send` leaves out what a provider refuses, and remembers. The errors follow those in public reports."""

import asyncio
import base64
import io
import json

import pytest
from PIL import Image

from harness.scripted import response
from harness.scripted_streams import events
from store import AsyncStore, FileData, InlineData, Message, Policy, Reasoning, Text, ToolCall, formats
from tests.loop.test_send import method
from tests.mock_provider import mock_provider
from tests.rules import violations
from tests.samples import answer, calls, pdf, png, says, user, wav

BAD = "Zm9yZWlnbg=="
_FIND = {"name": "find", "arguments": "{}"}
SEALED = {
    "anthropic": {"role": "assistant", "content": [
        {"type": "thinking", "thinking": "Hm.", "signature": BAD},
        {"type": "tool_use", "id": "a", "name": "find", "input": {}},
    ]},
    "bedrock": {"role": "assistant", "content": [
        {"reasoningContent": {"reasoningText": {"text": "Hm.", "signature": BAD}}},
        {"toolUse": {"toolUseId": "a", "name": "find", "input": {}}},
    ]},
    "openai-responses": [
        {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": BAD},
        {"type": "function_call", "id": "fc_1", "call_id": "a", **_FIND},
    ],
    "openai-chat": {"role": "assistant", "content": None, "tool_calls": [
        {"id": "a", "type": "function", "function": _FIND, "extra_content": {"google": {"thought_signature": BAD}}},
    ]},
    "gemini": {"role": "model", "parts": [
        {"functionCall": {"id": "a", "name": "find", "args": {}}, "thoughtSignature": BAD},
    ]},
    "gemini-interactions": [
        {"type": "thought", "signature": BAD},
        {"type": "function_call", "id": "a", "name": "find", "arguments": {}},
    ],
}  # fmt: skip


class Refused(Exception):
    def __init__(self, message, status=400):
        super().__init__(f"Error code: {status} - {{'error': {{'message': {message!r}}}}}")
        self.status_code = status


class Provider:
    """Refuses every request for which ``objects`` holds, or that has it as text."""

    def __init__(self, format, objects, said, status=400):
        self.format, self.error, self.requests = format, Refused(said, status), []
        self.objects = objects if callable(objects) else lambda request: objects in text_of(request)

    def __call__(self, **request):
        self.requests.append(request)
        if self.objects(request):
            raise self.error
        return response(self.format, Text("In Oslo."))


def text_of(request):
    return json.dumps(request, default=lambda data: base64.b64encode(data).decode())


def spelled(file):
    return file.file_uri if isinstance(file, FileData) else base64.b64encode(file.data).decode()


def assert_recovers_and_remembers(chat, provider, model="m"):
    policy, before = Policy(50_000, provider.format, model=model), chat.messages()
    chat.send(policy, provider)
    seen = chat.seen(len(before))
    chat.append(user("And my hat?"))
    chat.send(policy, provider)

    assert len(provider.requests) == 3 and chat.messages()[: len(before)] == before
    assert seen.exact and all(provider.requests[1][key] == value for key, value in seen.request.items())
    assert seen.edits and violations(provider.format, seen.request) == []
    assert chat.seen(len(before) + 2).exact
    return text_of(provider.requests[2])


@pytest.mark.parametrize(
    ("format", "said"),
    [
        ("anthropic", "messages.1.content.0: Invalid `signature` in `thinking` block"),
        ("anthropic", "messages.1.content.0: Invalid `data` in `redacted_thinking` block"),
        ("anthropic", "`thinking` or `redacted_thinking` blocks in the latest assistant message cannot be modified."),
        ("bedrock", "This model doesn't support the reasoningContent.reasoningText.signature field."),
        ("openai-responses", "The encrypted content gAAA...Rg== could not be verified."),
        ("openai-responses", "Item with id 'rs_1' not found."),
        ("openai-chat", "Corrupted thought signature."),
        ("gemini", "Unable to submit request because Thought signature is not valid."),
        ("gemini-interactions", "Corrupted thought signature."),
    ],
)
def test_a_refused_seal_is_left_out_for_that_model_alone(chat, format, said):
    chat.append([user(), *formats.read(format, SEALED[format]), answer("a")])

    assert "find" in assert_recovers_and_remembers(chat, Provider(format, BAD, said))
    assert BAD in text_of(chat.window(Policy(50_000, format, model="other")).request)


def test_thinking_that_comes_after_the_refusal_is_sent(chat):
    policy = Policy(50_000, "anthropic", model="claude-opus-5-5")
    chat.append([user(), *formats.read("anthropic", SEALED["anthropic"]), answer("a")])

    def provider(**request):
        if BAD in text_of(request):
            raise Refused("Invalid `signature` in `thinking` block")
        return response("anthropic", ToolCall("find", {}, "b"), model=policy.model, thought="bmV3")

    chat.send(policy, provider)
    chat.append(answer("b"))

    assert "bmV3" in (sent := text_of(chat.window(policy).request)) and BAD not in sent


def test_what_a_refused_compaction_stood_for_is_sent_in_its_place(chat):
    compaction = {"type": "compaction", "id": "cmp_1", "encrypted_content": BAD}
    chat.append([user(), says("It is in Faro."), *formats.read("openai-responses", compaction), user("Sure?")])
    chat.send(Policy(50_000, "openai-responses", model="m"), Provider("openai-responses", "nothing at all", ""))
    chat.append(user("Really?"))
    provider = Provider("openai-responses", BAD, "The encrypted content for item cmp_1 could not be verified.")

    assert "Faro" in assert_recovers_and_remembers(chat, provider)


def test_reasoning_that_a_server_does_not_take_back_is_never_sent(chat):
    thought = {"role": "assistant", "content": "Faro.", "reasoning_content": "Hm."}
    chat.append([user(), *formats.read("openai-chat", thought), user()])
    said = "'messages.1' : for 'role:assistant' property 'reasoning_content' is unsupported"
    assert_recovers_and_remembers(chat, Provider("openai-chat", "reasoning_content", said))
    chat.append([user(), *formats.read("openai-chat", thought), user()])

    assert "Hm." not in text_of(chat.window(Policy(50_000, "openai-chat", model="m")).request)


def test_a_server_that_wants_the_key_for_reasoning_gets_it(chat):
    chat.append([user(), calls("a"), answer("a")])
    said = "thinking is enabled but reasoning_content is missing in assistant tool call message at index 1"
    provider = Provider("openai-chat", lambda request: "reasoning_content" not in request["messages"][1], said)

    assert_recovers_and_remembers(chat, provider)


def test_a_server_that_takes_no_prefill_gets_a_turn_of_the_users(chat):
    chat.append([user(), says("It is in", stop_reason="interrupted")])
    said = "This model does not support assistant message prefill. The conversation must end with a user message."

    assert_recovers_and_remembers(
        chat, Provider("anthropic", lambda sent: sent["messages"][-1]["role"] != "user", said)
    )


@pytest.mark.parametrize("is_streamed", [False, True])
def test_reasoning_that_openai_did_not_keep_is_not_sent_by_its_id(chat, is_streamed):
    reply = {**response("openai-responses", Text("Faro.")), "store": False}
    reply["output"].insert(0, {"type": "reasoning", "id": "rs_1", "summary": []})
    chat.append(user())
    chat.append([{"type": "response.completed", "response": reply}] if is_streamed else reply)

    assert type(chat.messages()[1].content[0]) is Reasoning
    assert [item.get("id") for item in chat.window(None, format="openai-responses").request["input"]] == [None, None]


@pytest.mark.parametrize(
    ("format", "file", "said", "status"),
    [
        ("openai-chat", png(), "Invalid content type. image_url is only supported by certain models.", 400),
        ("openai-chat", png(), "messages[0]: unknown variant `image_url`, expected `text` at line 1 column 9", 400),
        ("openai-chat", png(), "No endpoints found that support image input", 404),
        ("openai-chat", png(), "image input is not supported - hint: you may need to provide the mmproj", 500),
        ("openai-chat", png(), "m is not a multimodal model", 400),
        ("openai-chat", png(), "messages[0].content must be a string", 400),
        (
            "openai-chat",
            wav(1),
            "Invalid 'messages[0]'. Content blocks are expected to be either text or image_url.",
            400,
        ),
        ("openai-responses", pdf(), "Invalid value: 'input_file'. Supported values are: 'input_text'", 400),
        ("anthropic", png(), "this model does not support image input", 400),
        ("bedrock", png(), "This model doesn't support the image content block that you provided.", 400),
        ("bedrock", pdf(), "This model doesn't support documents.", 400),
        ("gemini", wav(1), "Audio input modality is not enabled for models/m", 400),
        ("gemini", InlineData("video/x-odd", b"moving pictures"), "Unsupported MIME type: video/x-odd", 400),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_media_that_a_model_cannot_take_is_described_from_then_on(chat, format, file, said, status):
    file = InlineData("audio/wav", file) if isinstance(file, bytes) else file
    chat.append(Message("user", [Text("What is this?"), file]))
    assert "not shown" in assert_recovers_and_remembers(chat, Provider(format, spelled(file), said, status))
    chat.append([calls("a"), answer("a", [file])])

    assert spelled(file) not in text_of(chat.window(Policy(50_000, format, model="m")).request)


def test_the_kinds_that_an_error_lists_as_good_are_still_sent(chat):
    chat.append(Message("user", [png(), pdf()]))
    provider = Provider("openai-chat", spelled(pdf()), "unknown variant `file`, expected `text` or `image_url`")

    assert spelled(png()) in assert_recovers_and_remembers(chat, provider)


_LINKS = [FileData(f"https://example.org/{name}.png", "image/png") for name in ("label", "expired")]


@pytest.mark.parametrize(
    ("format", "good", "bad", "said", "is_newest"),
    [
        ("anthropic", png(), png(9), "Could not process image", True),
        ("anthropic", pdf(), pdf(2), "messages.0.content.0.pdf.source.data: The PDF specified was not valid.", False),
        ("openai-chat", png(), png(9), "You uploaded an unsupported image. Please use one of these formats", True),
        ("openai-responses", *_LINKS, f"Error while downloading {_LINKS[1].file_uri}.", False),
        ("gemini", *_LINKS, "You do not have permission to access the File expired.png or it may not exist.", False),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_one_faulty_file_goes_and_the_others_stay(chat, format, good, bad, said, is_newest):
    older, newer = (good, bad) if is_newest else (bad, good)
    chat.append([Message("user", [older]), says(stop_reason="stop"), calls("a"), answer("a", [newer])])
    as_a_file = spelled(bad) + '"'  # The note on a link has its address too.

    assert spelled(good) + '"' in assert_recovers_and_remembers(chat, Provider(format, as_a_file, said))


def test_an_image_that_a_server_finds_too_large_is_scaled_down(chat):
    chat.append(Message("user", [png(3000, 30)]))
    said = "At least one of the image dimensions exceed max allowed size: 2000 pixels"
    assert_recovers_and_remembers(chat, Provider("anthropic", spelled(png(3000, 30)), said))

    assert Image.open(io.BytesIO(chat.seen(1).messages[0].content[0].data)).size == (2000, 20)


def test_a_server_that_takes_few_images_gets_the_newest(chat):
    chat.append([Message("user", [png()]), says(), Message("user", [png(9)])])
    said = "At most 1 image(s) may be provided in one request."
    provider = Provider("openai-chat", lambda request: text_of(request).count("iVBOR") > 1, said)

    assert spelled(png(9)) in assert_recovers_and_remembers(chat, provider)


@pytest.mark.parametrize(
    ("said", "status", "requests"),
    [
        ("Invalid `signature` in `thinking` block", 400, 2),
        ("this model does not support image input", 400, 2),
        ("this model does not support audio input", 400, 1),
        ("Invalid schema for function 'read_file'", 400, 1),
        ("Unsupported value: 'temperature' does not support 0.2 with this model.", 400, 1),
        ("The model gpt-image-9 is not supported.", 404, 1),
        ("The request signature we calculated does not match the signature you provided.", 403, 1),
        ("Too many images per minute.", 429, 1),
    ],
)
def test_an_error_that_no_remedy_mends_reaches_the_caller_and_nothing_is_remembered(chat, said, status, requests):
    chat.append([Message("user", [png(), pdf()]), *formats.read("anthropic", SEALED["anthropic"]), answer("a")])
    policy, provider = Policy(50_000, "anthropic"), Provider("anthropic", lambda request: True, said, status)

    with pytest.raises(Refused):
        chat.send(policy, provider)
    assert len(provider.requests) == requests and chat.window(policy).edits == []


def test_the_refused_request_and_the_next_are_both_on_record(db):
    chat = db.conversation("c")
    chat.append(Message("user", [png()]))
    chat.send(Policy(50_000, "openai-chat", model="m"), Provider("openai-chat", "iVBOR", "Images are not supported"))

    assert [(request.position, request.error and request.error.status) for request in db.requests()] == [
        (1, None),
        (None, 400),
    ]


def test_a_refused_document_of_text_is_sent_as_its_text(chat):
    source = {"type": "text", "media_type": "text/plain", "data": "Tag LX-204. " * 2000}
    chat.append({"role": "user", "content": [{"type": "document", "source": source}]}, format="anthropic")
    provider = Provider("anthropic", '"document"', "This model does not support documents.")

    assert "LX-204" in assert_recovers_and_remembers(chat, provider)


def test_a_fork_and_another_budget_keep_what_was_learned(chat):
    chat.append(Message("user", [png()]))
    chat.send(Policy(50_000, "openai-chat", model="m"), Provider("openai-chat", "iVBOR", "Images are not supported"))

    assert [edit.kind for edit in chat.fork(f"{chat.id} copy").window(Policy(900, "openai-chat", model="m")).edits] == [
        "refused"
    ]


def test_a_refusal_that_comes_as_an_event_of_a_stream_is_mended_too(chat):
    def provider(**request):
        failed = {"error": {"code": "invalid_encrypted_content", "message": "It could not be verified."}}
        if BAD in text_of(request):
            return iter([{"type": "response.created"}, {"type": "response.failed", "response": failed}])
        return events("openai-responses", ["In Oslo."])

    chat.append([user(), *formats.read("openai-responses", SEALED["openai-responses"]), answer("a")])
    list(chat.stream(Policy(50_000, "openai-responses"), provider))

    assert chat.messages()[-1].text() == "In Oslo." and chat.seen(4).exact


@pytest.mark.parametrize("format", ["anthropic", "openai-responses", "gemini"])
def test_the_real_sdks_errors_are_understood_on_an_async_store(db, target, format):
    def reply(body):
        error = {"error": {"code": 400, "message": "Could not process image"}}
        return (400, error) if "iVBOR" in json.dumps(body) else response(format, Text("In Oslo."))

    async def main():
        call, arguments = method(format, server.url, awaited=True)
        async with AsyncStore(target) as store:
            await store.conversation("c").send(Policy(50_000, format, model="m"), call, **arguments)

    db.conversation("c").append(Message("user", [png()]))
    with mock_provider(reply) as server:
        asyncio.run(main())

    assert len(server.bodies) == 2 and db.conversation("c").seen(1).exact
