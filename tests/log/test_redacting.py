"""After a redaction, the secret is nowhere, and the conversation still works."""

import json
import re
from contextlib import closing
from pathlib import Path
from sqlite3 import connect

import pytest
import sqlalchemy
from sqlalchemy import event

from store import (
    EVERYONE,
    Action,
    AnyPart,
    Citation,
    Conflict,
    Data,
    ErasureWarning,
    FileData,
    InlineData,
    InvalidArgument,
    Message,
    Policy,
    Reasoning,
    Resource,
    Store,
    Text,
    ToolCall,
)
from tests.rules import RULEBOOKS, violations
from tests.samples import answer, calls, prose, says, task, user
from tests.streams.drafting import leave_draft

MARK = "zanzibar"
SECRET = f'{MARK}/"é🧳"\\quux'
"""Every way to write JSON escapes some of it, and none escapes `MARK`."""


def spelled_call(arguments):
    call = {"id": "spelled", "type": "function", "function": {"name": "find", "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}


def fill(chat):
    escaped = json.dumps({"key": SECRET})
    files = [
        InlineData("text/plain", escaped.encode()),
        InlineData("text/plain", SECRET.encode("utf-16")),
        InlineData("application/octet-stream", b"\xff" + SECRET.encode()),
        FileData(f"https://example.org/{SECRET}", "image/png"),
    ]
    hosts = [Resource(SECRET, "text/plain"), Data("card", [SECRET]), Action("send", SECRET, signature=b"1")]
    others = [Citation("d", SECRET, "", SECRET), AnyPart({"type": "x", "y": SECRET}), Text("a", extra={"k": SECRET})]
    chat.append(
        [
            Message("user", [Text(f"a\0{SECRET}"), *files], name=SECRET, user=SECRET, metadata={SECRET: SECRET}),
            calls(SECRET, "b", name=SECRET, args={SECRET: [SECRET]}),
            answer("b", json.dumps(escaped.replace("/", "\\/")), name=SECRET),
            answer(SECRET, [Text(f"{prose(3000)} {SECRET}"), files[0]], name=SECRET),
            Message("assistant", [Reasoning(SECRET), *hosts, *others], extra={"k": {"deep": SECRET}}),
        ],
        key="k",
    )
    chat.append(spelled_call(escaped.replace(":", " : ").replace("z", "\\u007a")), format="openai-chat")
    chat.append(spelled_call(escaped[:-1] + ', "key": 1}'), format="openai-chat")
    chat.summarize(SECRET, through=4)
    chat.append(user(SECRET), at=4, keep=True)
    chat.summarize(SECRET, through=0)
    chat.update(title=SECRET, metadata={"k": SECRET})
    chat.state.put("n", SECRET, {"k": escaped})
    chat.state.put("n", "opaque", b"\x80" + SECRET.encode())
    chat.state.put("n", "clean", b"\x80")


def traces(text):
    return re.findall(MARK[1:], text, re.IGNORECASE) + re.findall(MARK.encode("utf-16-le").hex(), text.encode().hex())


def tables_with_traces(engine, sql):
    tables = sqlalchemy.inspect(engine).get_table_names()
    return {table for table in tables if traces(repr(sql(f"SELECT * FROM {table}")).replace("\\x00", ""))}


def test_the_secret_is_in_no_table_and_no_byte(db, backend, target, engine, sql):
    db.enable_search()
    chat = db.conversation("c", owner="ann")
    family = [chat, chat.child("helper"), chat.child("helper").child("its helper")]
    for one in family:
        fill(one)
    tools = [{"name": "find", "description": SECRET, "input_schema": {"type": "object"}}]
    window = chat.window(Policy(100_000, "anthropic", system=SECRET, tools=tools))
    reply = chat.append(says(), window=window).position
    assert chat.seen(reply).exact
    leave_draft(chat, SECRET[:10], SECRET[10:])
    pairs = [(one.ref, one.output_position) for one in chat.tool_calls()]
    digests = sql("SELECT digest FROM store_appends")
    holding = "conversations messages parts tool_calls summaries state prompts draft_chunks"
    assert tables_with_traces(engine, sql) >= {f"store_{name}" for name in holding.split()}

    assert chat.redact(SECRET) > 90

    assert tables_with_traces(engine, sql) == set()
    assert not set(digests) & set(sql("SELECT digest FROM store_appends"))
    if backend == "sqlite":
        stored = b"".join(path.read_bytes() for path in Path(target).parent.iterdir())
        assert MARK[1:].encode() not in stored.replace(b"\0", b"")
    assert (db.search(MARK), len(db.search("redacted")) > 3, db.check()) == ([], True, [])
    assert [(one.ref, one.output_position) for one in chat.tool_calls()] == pairs
    assert not chat.seen(reply).exact and "[redacted]" in json.dumps(chat.seen(reply).request["tools"])
    assert dict(chat.state.list("n")) == {"[redacted]": {"k": '{"key": "[redacted]"}'}, "clean": b"\x80"}
    for alternative in chat.branches(4):
        chat.switch(alternative.id)
        for format in RULEBOOKS:
            assert violations(format, chat.window(None, format=format).request) == []
    assert (chat.redact(SECRET), db.check()) == (0, [])


@pytest.mark.parametrize(
    ("what", "before", "after", "count"),
    [
        ("ab", "ab, AB, ab", "#, AB, #", 2),
        ("a.c", "abc a.c", "abc #", 1),
        ("a\nb", r'"a\nb" "\u0061\\nb" é', '"#" "#" é', 2),
        ("key", r"\tkey\t", r"\t#\t", 1),
        ("a#b", "aa#bb", "#", 2),
        (re.compile(r"\bk\d+"), r"k1 \nk22 ok3", r"# \n# ok3", 2),
        (re.compile(r"\d{16}"), {"card": 4111111111111111, "n": 4}, {"card": "#", "n": 4}, 1),
        (re.compile(r"k\d"), {"k1": 1, "k2": 2}, {"#": 1, "#_": 2}, 2),
    ],
)
def test_it_replaces_and_counts_each_place(chat, what, before, after, count):
    chat.append(answer("x", before, name="t"))

    assert chat.redact(what, replacement="#") == count
    assert chat.messages()[0].content[0].output == after


def test_it_raises_the_version_only_if_it_matched_and_reaches_a_childs_fork(chat):
    chat.append(user())
    chat.child("helper").append(says(SECRET))
    copy, version = chat.child("helper").fork(chat.id + " again"), chat.info().version

    assert (chat.redact("absent"), chat.info().version) == (0, version)
    assert (chat.redact(SECRET, expect=version), chat.info().version) == (2, version + 1)
    assert copy.messages() == [says("[redacted]")]


def test_a_retry_does_not_bring_the_secret_back_and_other_keys_are_still_compared(chat):
    chat.append(user(), key="clean")
    chat.append(says(SECRET), key="k")
    chat.redact(SECRET)

    assert chat.append(says(SECRET), key="k").replayed
    with pytest.raises(Conflict):
        chat.append(says(), key="clean")


def test_signed_content_goes_from_the_first_reply_that_could_hold_it_and_refs_stay(chat):
    def signed(signature, *parts):
        return Message("assistant", [Reasoning("Hm.", extra={"signature": signature}), *parts], origin="anthropic")

    later = signed("later", ToolCall("find", {}, "a"), ToolCall("find", {}, "b"))
    chat.append([user(), signed("early", Text("Yes?")), user(), signed("same"), says(SECRET), user(), later])
    chat.append(answer("b"))
    chat.mark("m6p1", "waiting")
    chat.mark("m6p2", "error")
    chat.redact(SECRET)

    assert re.findall("'signature': '(.*?)'", repr(chat.messages())) == ["early"]
    assert [(one.ref, one.status) for one in chat.tool_calls()] == [("m6p1", "waiting"), ("m6p2", "error")]
    assert json.dumps(chat.window(None, format="anthropic").request).count("Hm.") == 1


ITEM_ID = "msg_" + "0a" * 20


@pytest.mark.parametrize(
    ("format", "reply"),
    [
        (
            "langchain",
            {
                "type": "ai",
                "content": [
                    {"type": "thinking", "thinking": "Hm.", "signature": "SEALED"},
                    {"type": "redacted_thinking", "data": "SEALED"},
                    {"type": "text", "text": "Yes.", "id": ITEM_ID},
                ],
                "additional_kwargs": {"__gemini_function_call_thought_signatures__": {"a": "SEALED"}},
            },
        ),
        (
            "pydantic-ai",
            {
                "kind": "response",
                "parts": [
                    {"part_kind": "thinking", "content": "Hm.", "signature": "SEALED"},
                    {"part_kind": "text", "content": "Yes.", "id": ITEM_ID},
                ],
            },
        ),
        (
            "openai-chat",
            {
                "role": "assistant",
                "content": "Yes.",
                "reasoning_details": [{"type": "reasoning.encrypted", "data": "SEALED"}],
                "extra_content": {"google": {"thought_signature": "SEALED"}},
            },
        ),
        (
            "bedrock",
            {
                "role": "assistant",
                "content": [
                    {"reasoningContent": {"reasoningText": {"text": "Hm.", "signature": "SEALED"}}},
                    {"reasoningContent": {"redactedContent": b"SEALED"}},
                    {"text": "Yes."},
                ],
            },
        ),
    ],
)
def test_what_a_framework_or_another_server_passed_on_sealed_goes_too(chat, format, reply):
    chat.append(user(SECRET))
    chat.append([reply], format=format)
    chat.redact(SECRET)
    sent = repr(chat.window(None, format=format).request)

    assert not re.search(f"SEALED|U0VBTEVE|{ITEM_ID}", repr(chat.messages()))
    assert "Yes." in sent and "Hm." not in sent


@pytest.mark.parametrize("what", [SECRET, re.compile("[a-e0-4]")], ids=["text", "a broad pattern"])
@pytest.mark.parametrize("provider", RULEBOOKS)
def test_every_provider_accepts_the_window_of_redacted_traffic(traffic, provider, what, request):
    db = Store(":memory:")
    request.addfinalizer(db.close)
    seal = r"""(signature|encrypted_content|encrypted_index)': '(?!c2tpcF90)\w"""
    cases = [case for case in traffic.cases(provider) if case.get("response")]
    sealed = [case for case in cases if re.search(seal, repr(case), re.IGNORECASE)]
    assert cases
    for case in sealed[:25] + cases[:: len(cases) // 10 + 1]:
        chat = db.conversation("c")
        chat.append(user(SECRET + " a"))
        chat.append(case["request"], format=provider)
        chat.append(case["response"], format=provider)
        chat.append(user("Go on."))
        chat.redact(what, replacement="x")

        assert not re.search(seal, repr(chat.messages()), re.IGNORECASE)
        for format in RULEBOOKS:
            assert violations(format, chat.window(None, format=format).request) == []
        chat.delete()


@pytest.mark.parametrize(
    ("what", "options"),
    [
        ("", {}),
        (re.compile("x*"), {}),
        (re.compile("bag|(?=Lisbon)"), {}),
        (re.compile(b"bag"), {}),
        (None, {}),
        ("act", {}),
        ("bag", {"replacement": None}),
        ("bag", {"replacement": "\0"}),
    ],
)
def test_bad_input_changes_nothing(chat, what, options):
    chat.append([*task(1), says()])

    with pytest.raises(InvalidArgument):
        chat.redact(what, **options)
    assert (chat.messages(), chat.info().version) == ([*task(1), says()], 1)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["sqlite"], indirect=True)
def test_a_reader_that_keeps_the_bytes_gets_a_warning_and_a_second_call_removes_them(db, target):
    chat = db.conversation("c")
    chat.append(user(MARK))
    with closing(connect(target)) as reader:
        reader.execute("BEGIN").execute("SELECT * FROM store_parts").fetchall()
        with pytest.warns(ErasureWarning, match="redact it again"):
            chat.redact(MARK)

    assert chat.redact(MARK) == 0
    assert not any(MARK.encode() in path.read_bytes() for path in Path(target).parent.iterdir())


def test_a_guarded_handle_writes_nothing_after_a_redaction_and_a_new_one_does(db):
    guarded = db.conversation("c", guarded=True)
    guarded.append(Message("user", "It is sk-4242."))
    assert db.conversation("c").redact("nowhere") == 0
    guarded.append(Message("assistant", "Noted."))
    db.conversation("c").redact("sk-4242")

    for write in (lambda: guarded.append(Message("user", "sk-4242")), lambda: guarded.state.put("n", "k", "sk-4242")):
        with pytest.raises(Conflict, match="was redacted"):
            write()
    db.conversation("c", guarded=True).append(Message("user", "And now?"))

    assert [message.text() for message in guarded.messages()] == ["It is [redacted].", "Noted.", "And now?"]


def test_what_is_declared_as_bookkeeping_is_passed_over(chat):
    notes = {"$bookkeeping": {"at": 5550001234}, "phone": 5550001234}
    chat.append(Message("user", "Hello.", metadata=notes), state={"$bookkeeping": {"5550001234": b"5550001234"}})

    assert chat.redact(re.compile(r"\d{10}")) == 1
    assert chat.messages()[0].metadata == {"$bookkeeping": {"at": 5550001234}, "phone": "[redacted]"}
    assert chat.state.list("$bookkeeping") == [("5550001234", b"5550001234")]


def test_finding_the_forks_takes_as_many_statements_however_large_the_family(db, engine):
    def lookups(children):
        chat, heard = db.conversation(f"with {children}"), []
        for number in range(children):
            chat.child(str(number)).append(Message("user", "Well?"))
        chat.child("0").fork(f"fork of {children}")
        with Store(engine, owner=EVERYONE) as hosted:
            event.listen(engine, "before_cursor_execute", lambda _, __, statement, *rest: heard.append(statement))
            assert len(hosted.conversation(chat.id).preview_redact("zebra")) == children + 2
        return sum("lineage" in statement and "title" not in statement for statement in heard)

    assert 0 < lookups(2) == lookups(12)
