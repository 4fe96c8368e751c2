"""A conversation held with one provider goes on with another."""

import base64
import json

import pytest

from harness.shared import APIS
from store import (
    Action,
    Data,
    FileData,
    InlineData,
    Message,
    Reasoning,
    Resource,
    Text,
    ToolCall,
    ToolOutput,
    fit,
    formats,
)
from store.model.parts import flattened, output_parts
from tests.formats.walking import objects_in, signatures_in, strings_in
from tests.rules import violations
from tests.samples import answer, calls, pdf, png, says, user
from tests.traffic import by_topic

_PLACEHOLDER = base64.b64encode(b"skip_thought_signature_validator").decode()
"""It is no model's signature, and both of Gemini's formats add it."""


def _of_kind(kind, messages):
    return [part for message in messages for part in message.content if isinstance(part, kind)]


def _all_text(messages):
    parts = [part for message in messages for part in flattened(message.content)]
    return "\n".join(text for part in parts for text in strings_in(getattr(part, "text", getattr(part, "output", ""))))


def _is_compacted_midway(request):
    """Its own provider's window starts at the compaction, and so is not the whole history."""
    entries = request.get("messages") or request.get("input") or []
    return any(one.get("type") == "compaction" for one in objects_in(list(entries)[1:]))


@by_topic
@pytest.mark.parametrize("target", APIS)
def test_every_history_is_accepted_with_its_text_calls_and_outputs(provider, corpus, target):
    whole = [case for case in corpus if not case["stateful"]]
    whole = [case for case in whole if target != provider or not _is_compacted_midway(case["request"])]

    assert len(whole) > len(corpus) / 2
    for case in whole:
        stored = formats.read(provider, case["request"])
        request = fit(stored, None, format=target).request
        sent = formats.read(target, request)
        text = _all_text(sent)

        assert violations(target, request) == [], case["id"]
        assert [part.text for part in _of_kind(Text, stored) if part.text.strip() not in text] == [], case["id"]
        assert len(_of_kind(ToolCall, sent)) == len(_of_kind(ToolCall, stored)), case["id"]
        for old, new in zip(_of_kind(ToolCall, stored), _of_kind(ToolCall, sent), strict=True):
            assert old.args == new.args or not isinstance(old.args, dict), case["id"]
        for output in _of_kind(ToolOutput, stored):
            said = [part.text for part in output_parts(output) or () if isinstance(part, Text)]
            for one in said or strings_in(output.output):
                assert one.strip() in text or json.dumps(one, ensure_ascii=False) in text, case["id"]
        if target != provider:
            assert set(signatures_in(case["request"])) & set(signatures_in(request)) <= {_PLACEHOLDER}, case["id"]


def test_a_history_that_needs_no_repair_is_sent_as_stored(provider, corpus):
    # The code under test has no say in which cases count.
    sound = [case for case in corpus if not case["stateful"] and not violations(provider, case["request"])]
    sound = [case for case in sound if not _is_compacted_midway(case["request"])]

    assert len(sound) > len(corpus) / 2
    for case in sound:
        window = fit(formats.read(provider, case["request"]), None, format=provider)

        assert (window.request, window.edits, window.cut) == (case["request"], [], 0), case["id"]


def _sent(messages, provider):
    request = fit(messages, None, format=provider).request
    assert violations(provider, request) == []
    return json.dumps(request)


@pytest.mark.parametrize("file", [png(), pdf()], ids=["image", "pdf"])
@pytest.mark.parametrize("where", ["user", "output"])
def test_images_and_pdfs_are_kept(provider, file, where):
    held = [Text("See."), file]
    messages = [Message("user", held)] if where == "user" else [user(), calls("a"), answer("a", held)]

    assert base64.b64encode(file.data).decode() in _sent(messages, provider)


def test_an_error_is_flagged_in_the_targets_way(provider):
    flags = {
        "anthropic": '"is_error": true',
        "gemini": '{"error": "no such tag"}',
        "gemini-interactions": '"is_error": true',
    }
    sent = _sent([user(), calls("a"), answer("a", "no such tag", error=True)], provider)

    assert flags.get(provider, "Error: no such tag") in sent


@pytest.mark.parametrize(
    ("part", "trace"),
    [
        (Data("map", {"lat": 38}), "map"),
        (Action("notify", {}), "notify"),
        (Resource("r1", "image/png"), "r1"),
        (InlineData("application/x-blend", b"\1"), "application/x-blend"),
        (FileData("s3://bucket/scan.tiff", "image/tiff"), "scan.tiff"),
    ],
)
def test_what_a_provider_cannot_take_becomes_a_short_text(provider, part, trace):
    [message] = formats.read(provider, json.loads(_sent([Message("user", [part])], provider)))

    assert trace in message.text()


def test_resolve_turns_a_resource_into_a_file(provider):
    window = fit([Message("user", [Resource("r1", "image/png")])], None, format=provider, resolve=lambda _: png())

    assert base64.b64encode(png().data).decode() in json.dumps(window.request)


def test_reasoning_and_extra_go_only_to_their_origin(provider):
    thought = Reasoning("SECRET", extra={"signature": "SIGNED"})
    said = Message("assistant", [thought, Text("Hi.", extra={"k": "OWN"})], origin="elsewhere", metadata={"m": "HOST"})

    sent = _sent([user(), said, user()], provider)

    assert not any(word in sent for word in ("SECRET", "SIGNED", "OWN", "HOST"))


def test_an_unknown_role_is_sent_as_the_user(provider):
    request = json.loads(_sent([user(), says(), Message("critic", "Check again.")], provider))

    assert formats.read(provider, request)[-1].role == "user"


def test_write_translates_without_repairing(provider):
    written = formats.write(provider, [user(), calls("a")])

    assert [len(message.tool_calls()) for message in formats.read(provider, written)] == [0, 1]


@pytest.mark.parametrize(
    ("origin", "block"),
    [
        ("anthropic", {"type": "search_result", "title": "Log", "content": [{"type": "text", "text": "Lisbon"}]}),
        ("anthropic", {"type": "document", "source": {"type": "content", "content": "Lisbon"}}),
        ("anda", {"type": "text", "text": "Lisbon"}),
    ],
)
def test_text_inside_a_block_of_no_typed_kind_crosses(origin, block):
    assert "Lisbon" in _sent(formats.read(origin, {"role": "user", "content": [block]}), "gemini")


@pytest.mark.parametrize(
    ("file", "origin", "expected"),
    [
        (FileData("https://example.org/photo/7", "image/*"), None, "image/jpeg"),
        (FileData("https://example.org/belt", "video/*"), None, "video/mp4"),
        (FileData("gs://claims/form.pdf?generation=2"), "gemini", "application/pdf"),
        (FileData("https://youtu.be/belt"), "gemini", None),
    ],
)
def test_an_address_reaches_gemini_with_a_type_unless_google_knows_it(file, origin, expected):
    request = json.loads(_sent([Message("user", [file], origin=origin)], "gemini"))

    assert request["contents"][0]["parts"][0]["fileData"].get("mimeType") == expected


def test_an_empty_reply_beside_a_late_system_message_can_be_written():
    history = [{"role": "user", "content": "Hi"}, {"role": "system", "content": "Be brief."}]
    history.append({"role": "assistant", "content": []})

    written = formats.write("anthropic", [*formats.read("anthropic", history), Message("user", "Well?")])

    assert written == {"messages": [*history, {"role": "user", "content": "Well?"}]}
