"""One bad item in the log must not make every later request fail."""

import io
import json

import filetype
import msgspec
import pytest
from PIL import Image
from pypdf import PdfWriter

from store import InlineData, Message, Policy, Text, fit, formats
from tests.made_up import anthropic as claude
from tests.made_up import gemini
from tests.rules import violations
from tests.rules.rulebook import objects_in
from tests.samples import answer, calls, pdf, png, user
from tests.windows.sweeping import of_type, sent

PROVIDERS = ["openai-chat", "openai-responses", "anthropic", "gemini", "bedrock", "gemini-interactions"]
each_target = pytest.mark.parametrize("target", [*PROVIDERS, "pydantic-ai", "langchain"])


def picture(kind):
    file = io.BytesIO()
    Image.effect_noise((64, 64), 50).save(file, kind)
    return file.getvalue()


def locked_pdf(password):
    writer, file = PdfWriter(io.BytesIO(pdf().data)), io.BytesIO()
    writer.encrypt(password, "owner")
    writer.write(file)
    return file.getvalue()


def files_sent(file, target, own):
    """Of a log in which both the user and a tool gave ``file``."""
    log = [Message("user", [Text("See."), file]), calls("a"), answer("a", [file])]
    window = fit(formats.read(target, formats.write(target, log)) if own else log, None, format=target)
    parts = [part for message in window.messages for part in message.content]
    parts += [inner for part in parts if isinstance(getattr(part, "output", None), list) for inner in part.output]
    return [(part.mime_type, part.data) for part in parts if isinstance(part, InlineData)], str(window.request)


@each_target
@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize(
    ("label", "real", "data"),
    [
        ("image/png", "image/jpeg", picture("JPEG")),
        ("image/jpeg", "image/png", png().data),
        ("image/png", "image/webp", picture("WEBP")),
        ("image/png", "application/pdf", pdf().data),
        ("application/pdf", "image/gif", picture("GIF")),
        ("application/pdf", "application/pdf", locked_pdf("")),
    ],
    ids=["jpeg", "png", "webp", "pdf", "gif", "a pdf that opens with no password"],
)
def test_a_file_is_sent_as_what_it_is(target, own, label, real, data):
    assert files_sent(InlineData(label, data), target, own)[0] == [(real, data)] * 2


@each_target
@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize(
    ("label", "data", "reason"),
    [
        ("image/png", picture("PNG")[:-500], "damaged"),
        ("image/jpeg", picture("JPEG")[:-500], "damaged"),
        ("image/png", b"<html>404</html>", "damaged"),
        ("image/png", picture("BMP"), "really image/bmp"),
        ("application/pdf", pdf().data[:60], "damaged"),
        ("application/pdf", locked_pdf("secret"), "password"),
    ],
    ids=["cut png", "cut jpeg", "html", "bmp", "cut pdf", "locked pdf"],
)
def test_a_file_that_no_provider_could_open_is_described(target, own, label, data, reason):
    files, request = files_sent(InlineData(label, data), target, own)

    assert (files, request.count(reason)) == ([], 2)


@pytest.mark.parametrize("target", PROVIDERS)
@pytest.mark.parametrize("origin", PROVIDERS)
def test_an_invented_name_is_cut_to_what_the_provider_takes(chat, origin, target):
    log = [user(), calls("a", name="look" * 100), answer("a", name="look" * 100)]
    stored = json.loads(json.dumps(formats.write(origin, log)).replace("look" * 16, "look" * 100, 2))
    chat.append(stored, format=origin)

    assert violations(target, chat.window(None, format=target).request) == []


@pytest.mark.parametrize("parts", [{}, {"parts": [gemini.inline()]}], ids=["alone", "with a file"])
def test_a_schema_in_an_output_reaches_gemini_as_text(chat, parts):
    schema = {"items": [{"$ref": "#/$defs/Star"}]}
    output = {"functionResponse": {"name": "forecast", "response": schema, **parts}}
    chat.append([gemini.user(), gemini.says(gemini.signed(gemini.call())), gemini.user(output)], format="gemini")

    request = chat.window(None, format="gemini").request

    assert violations("gemini", request) == []
    assert json.loads(request["contents"][-1]["parts"][0]["functionResponse"]["response"]["output"]) == schema


def test_a_ref_that_names_a_file_of_its_response_stays():
    file = {"inlineData": {**gemini.inline()["inlineData"], "displayName": "sky"}}
    output = {"functionResponse": {"name": "forecast", "response": {"image": {"$ref": "sky"}}, "parts": [file]}}
    request = gemini.request(gemini.user(), gemini.says(gemini.signed(gemini.call())), gemini.user(output))

    assert sent("gemini", request) == request


def references(*names):
    return [{"type": "tool_reference", "tool_name": name} for name in names]


@pytest.mark.parametrize(("tools", "left"), [([], 6), ([{"name": "weigh"}], 2), ([{"type": "mcp_toolset"}], 6)])
def test_a_reference_to_a_tool_that_is_gone_is_left_out(tools, left):
    found = {"type": "tool_search_tool_search_result", "tool_references": references("weigh", "gone")}
    search = [claude.server_call("s"), {"type": "tool_search_tool_result", "tool_use_id": "s", "content": found}]
    log = [
        claude.user(),
        claude.says(*search, claude.call("a"), claude.call("b")),
        claude.user(claude.result("a", references("gone", "weigh")), claude.result("b", references("gone"))),
        {"role": "system", "content": [{"type": "tool_removal", "tool": {"type": "tool_reference", "name": "gone"}}]},
    ]

    assert len(of_type("tool_reference", sent("anthropic", log, tools=tools))) == left


def test_a_search_result_beside_other_blocks_becomes_text():
    log = [claude.user(), claude.says(claude.call("a"))]

    request = sent("anthropic", [*log, claude.user(claude.result("a", [claude.text(), claude.SEARCH_RESULT]))])

    assert claude.SEARCH_RESULT["content"][0]["text"] in json.dumps(request)


@pytest.mark.parametrize("status", ["running", "failed"])
def test_a_result_is_not_sent_with_both_a_status_and_an_error_flag(status):
    output = claude.result("a", status=status, is_error=True)

    [result] = of_type(
        "tool_result", sent("anthropic", [claude.user(), claude.says(claude.call("a")), claude.user(output)])
    )

    assert (result.get("status"), result.get("is_error")) == (
        ("running", None) if status == "running" else (None, True)
    )


@pytest.mark.parametrize(
    ("on_tool", "stored", "lives"),
    [
        ("1h", ["1h", "5m"], ["1h", "1h", "5m"]),
        ("1h", ["5m", "1h"], ["1h", "5m", "5m"]),
        ("5m", ["1h"], ["5m", "5m"]),
        ("1h", ["5m", "1h", "1h", "1h"], ["1h"] * 4),
    ],
)
def test_no_long_cache_mark_follows_a_short_one(on_tool, stored, lives):
    log = [claude.user(*(claude.text(**claude.mark(ttl=ttl)) for ttl in stored))]

    request = sent("anthropic", log, tools=[{"name": "weigh", **claude.mark(ttl=on_tool)}])

    marks = of_type("ephemeral", [request["tools"], request["messages"]])
    assert [mark.get("ttl", "5m") for mark in marks] == lives


@pytest.mark.parametrize("roles", ["usu", "uasu", "uasa", "uas", "ussua", "sa", "as", "asa"])
def test_a_system_message_moves_to_where_anthropic_takes_one(roles):
    change = {"role": "system", "content": [{"type": "tool_removal", "tool": {"type": "mcp_toolset_reference"}}]}
    log = [{"u": claude.user(), "a": claude.says(), "s": change}[role] for role in roles]

    request = sent("anthropic", log)

    assert [one for one in objects_in(request) if one.get("role") == "system"] == [change] * roles.count("s")


@pytest.fixture
def parsed(monkeypatch):
    """The bytes of each file that is parsed. Every parse begins by guessing the type."""
    files, guess = [], filetype.guess_mime
    monkeypatch.setattr(filetype, "guess_mime", lambda data: files.append(data) or guess(data))
    return files


def with_files(origin):
    """Files that windows copy on the way: to relabel them, name them, and take off their marks and others' keys."""
    extra = {"index": 0, "cache_control": {"type": "ephemeral"}, "$cachePoints": [{"type": "default"}]}
    files = [InlineData("image/png", picture("JPEG")), InlineData("application/pdf", locked_pdf("secret")), pdf()]
    files = [InlineData(file.mime_type, file.data, extra=extra) for file in (*files, png(8, 8), png(9, 9), png(7, 7))]
    log = [Message("user", files[:-1], origin=origin), calls("a"), answer("a", files[-1:])]
    return log, sorted(file.data for file in files)


each_origin = pytest.mark.parametrize("origin", [None, *PROVIDERS])


@each_origin
def test_a_stored_file_is_parsed_once_when_it_is_appended(chat, parsed, origin):
    log, files = with_files(origin)
    chat.append(log)
    assert sorted(parsed) == files

    for format in formats.FORMATS:
        assert chat.window(Policy(50_000, format)).tokens > 1_000

    assert sorted(parsed) == files


@each_origin
def test_fit_parses_each_file_once_however_often_it_is_given(parsed, origin):
    log, files = with_files(origin)

    for format in formats.FORMATS:
        fit(log, Policy(50_000, format))

    assert sorted(parsed) == files


def test_a_file_that_was_read_with_its_facts_is_still_plain(chat):
    chat.append(Message("user", [png()]))

    [file] = chat.window(None, format="anthropic").messages[0].content

    assert (type(file), type(file.data), file) == (InlineData, bytes, png())
    assert msgspec.json.encode(file) == msgspec.json.encode(png())
