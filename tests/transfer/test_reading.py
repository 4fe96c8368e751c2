"""What holds for every kind of file."""

import copy
import gzip
import io
import json
import zipfile

import pytest

from harness.shared import shared_path
from store import InvalidArgument, Store, ToolOutput
from store.model.validation import checked_messages
from store.transfer import records
from store.transfer.files import files_in, kind_names, read_file
from store.transfer.transcript import Transcript, Unreadable
from tests.transfer.conftest import assert_is_sound
from tests.transfer.samples import NOON, SAMPLES, told

LOGS = [kind for kind, sample in SAMPLES.items() if isinstance(sample, list)]


def as_text(sample, **options):
    values = sample if isinstance(sample, list) else [sample]
    return "".join(json.dumps(value, ensure_ascii=False, **options) + "\n" for value in values)


SAVINGS = {
    "BOM": lambda sample: as_text(sample).encode("utf-8-sig"),
    "UTF-16 and CRLF": lambda sample: as_text(sample).replace("\n", "\r\n").encode("utf-16"),
    "blank lines": lambda sample: "\n \n" + as_text(sample).replace("\n", "\n\n"),
    "no last line end": lambda sample: as_text(sample).strip(),
    "through jq": lambda sample: as_text(sample, indent=2, sort_keys=True),
    "as a list": lambda sample: json.dumps(sample if isinstance(sample, list) else [sample], indent=1),
}


@pytest.mark.parametrize("kind", SAMPLES)
def test_each_kind_is_recognised_and_read(files, kind):
    found = files.one(SAMPLES[kind])

    said = told(found)
    assert (found.kind, said[0], said[1], said[-1]) == (kind, "Väskan?", "[call of find: {}]", "In Oslo.")
    assert [kind != "cursor"] == ["Oslo" in text for text in said[2:-1] or [""]]
    assert found.nodes[0].time == (None if kind in ("cursor", "sharegpt", "openai-chat") else NOON + 1000)
    assert files.one(SAMPLES[kind], format=kind) == found


@pytest.mark.parametrize("saving", SAVINGS)
def test_a_file_gives_the_same_however_it_was_saved(files, saving):
    for sample in SAMPLES.values():
        [clean], [saved] = files.all(sample), files.all(SAVINGS[saving](sample))

        assert (saved.id, saved.nodes) == (clean.id, clean.nodes)


@pytest.mark.parametrize("kind", SAMPLES)
def test_every_wrong_format_is_refused(files, kind):
    for format in set(kind_names()) - {kind}:
        [found] = files.all(SAMPLES[kind], format=format)

        assert isinstance(found, Unreadable), format


def test_a_wrong_format_is_refused_by_naming_the_right_one(files):
    assert "seems to be codex-cli, and not anthropic" in files.refusal(SAMPLES["codex-cli"], format="anthropic").reason
    assert "seems to be openai-chat, and not atif" in files.refusal(SAMPLES["openai-chat"], format="atif").reason


@pytest.mark.parametrize("kind", LOGS)
def test_a_last_line_that_is_still_being_written_is_counted(files, kind):
    found = files.one(as_text(SAMPLES[kind]).encode() + '{"text": "Vä'.encode()[:-1])

    assert found.nodes == files.one(SAMPLES[kind]).nodes
    assert found.passed_over["last lines that were cut off"] == 1


@pytest.mark.parametrize("kind", LOGS)
def test_a_broken_line_within_a_log_is_named(files, kind):
    refusal = files.refusal(as_text(SAMPLES[kind][:1]) + '{"text": \n' + as_text(SAMPLES[kind][1:]))

    assert refusal.where.endswith("run.jsonl:2") and not refusal.is_foreign


def places(value):
    keys = list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


@pytest.mark.slow
@pytest.mark.parametrize("kind", SAMPLES)
def test_a_value_of_the_wrong_type_anywhere_is_read_or_refused(files, kind):
    sample = copy.deepcopy(SAMPLES[kind])
    for holder, key in places(sample):
        right = holder[key]
        for holder[key] in (None, -7, "", "\ud800", [[]], [{}], {"a": {}}):
            for found in files.all(sample):
                if isinstance(found, Transcript):
                    assert isinstance(found.id, str)
                    checked_messages([node.message for node in found.nodes])
        holder[key] = right


@pytest.mark.parametrize(
    ("content", "seeming"),
    [
        ({"instruction": "Add.", "input": "1 1", "output": "2"}, "Alpaca"),
        ([{"type": "thread.started", "thread_id": "t"}], "codex exec --json"),
        ([{"sessionId": "s", "messageId": 0, "type": "user", "message": "Hi"}], "Gemini CLI's history of prompts"),
        ({"name": "app", "type": "module"}, "JSON with the keys name, type"),
        ("<!doctype html><p>Hi</p>", "HTML"),
        ("user:\nHi\nassistant:\nHello", "transcript in plain text"),
        (gzip.compress(b"{}", mtime=0), "application/gzip"),
        (" \n", "empty"),
    ],
)
def test_a_file_of_another_kind_is_named(files, content, seeming):
    refusal = files.refusal(content)

    assert seeming in refusal.reason and refusal.is_foreign


@pytest.mark.parametrize("options", [{"format": "telex"}, {"errors": "("}])
def test_a_bad_argument_raises(files, options):
    with Store(":memory:") as db, pytest.raises(InvalidArgument, match=r"no format 'telex'|not a regular expression"):
        db.import_file(files.save(SAMPLES["atif"]), on_failure=print, **options)


def test_a_folder_gives_logs_before_those_of_their_sub_agents(files):
    wanted = ["p/b1.jsonl", "p/agent-1.jsonl", "p/b1/subagents/agent-2.jsonl"]
    for name in [*wanted, "p/b1/subagents/agent-2.meta.json", "p/notes.md", "p/._b1.jsonl"]:
        files.save("", name)

    assert files_in(files.folder) == [files.folder / name for name in wanted]


def zipped(members):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return data.getvalue()


def test_an_export_is_read_as_it_was_downloaded(files):
    shards = {f"export/conversations-00{n}.json": json.dumps([SAMPLES["chatgpt"] | {"id": f"c{n}"}]) for n in (1, 0)}

    found = files.all(zipped(shards | {"export/user.json": "{}", "export/chat.html": "<p>"}), "export.zip")

    assert [(one.id, one.is_alone, one.passed_over) for one in found] == [
        ("c0", False, {"other files in the zip": 2}),
        ("c1", False, {}),
    ]


def test_a_zip_that_is_no_export_or_is_cut_short_is_refused(files):
    assert "no conversations.json" in files.refusal(zipped({"a.txt": "Hi"}), "a.zip").reason
    assert "cut short" in files.refusal(zipped({"conversations.json": "[]"})[:-30], "a.zip").reason


@pytest.mark.parametrize("limit", ["LARGEST_UNPACKED", "_ALWAYS_SAFE"])
def test_a_zip_that_would_unpack_past_a_limit_is_refused_unopened(files, monkeypatch, limit):
    bomb = zipped({"conversations.json": " " * 2**21})
    monkeypatch.setattr(f"store.transfer.files.{limit}", 2**20)
    monkeypatch.delattr(zipfile.ZipFile, "open")

    assert "would unpack to 2 MiB" in files.refusal(bomb, "a.zip").reason


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(records, "LARGEST_WHOLE", 64)
    monkeypatch.setattr(records, "_CHUNK", 7)


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_large_list_gives_what_a_small_one_does(files, request, indent, encoding):
    odd = {"name": "🧳 half \ud83d, other half \ude00, C:\\users\n\0", "big": 10**30, "small": 1e-7, "whole": 2.0}
    text = json.dumps([SAMPLES["claude-ai"] | odd | {"uuid": id} for id in "abc"], indent=indent).encode(encoding)
    whole = files.all(text, "conversations.json")
    request.getfixturevalue("small_chunks")

    streamed = files.all(text, "conversations.json")

    assert [(one.id, one.title, one.metadata, one.nodes) for one in streamed] == [
        (one.id, odd["name"], one.metadata, one.nodes) for one in whole
    ]


def test_a_large_list_is_read_no_further_than_it_is_taken(files, small_chunks):
    path, read = files.save([SAMPLES["chatgpt"]] * 500, "conversations.json"), []
    found = read_file(path, progress=read.append)

    assert [next(found).id for _ in range(3)] == ["s1"] * 3
    assert 0 < read[-1] < path.stat().st_size / 10


def test_a_large_list_that_is_cut_off_gives_what_it_has_and_a_refusal(files, small_chunks):
    found = files.all(json.dumps([SAMPLES["chatgpt"]] * 3)[:-40], "conversations.json")

    assert list(map(type, found)) == [Transcript, Transcript, Unreadable]


def test_a_large_list_of_messages_is_one_conversation(files, small_chunks):
    assert len(files.one(json.dumps(SAMPLES["openai-chat"]["messages"])).nodes) == 4


def test_a_long_first_line_is_not_taken_for_a_large_list(files, small_chunks):
    assert len(files.one(SAMPLES["claude-code"]).nodes) == 4


TRUE_COUNTS = {
    "codex-cli.jsonl": (1, 2, 2, 1),
    "gemini-cli.jsonl": (1, 2, 2, 1),
    "atif.json": (1, 1, 2, 2),
    "chatgpt.json": (2, 5, 5, 4),
    "claude-ai.json": (3, 7, 5, 0),
    "sharegpt.json": (8, 23, 23, 6),
    "cursor.jsonl": (1, 3, 4, 2),
    "iflow.jsonl": (1, 1, 3, 6),
    "qwen-code.jsonl": (1, 1, 1, 1),
}


@pytest.mark.parametrize("name", TRUE_COUNTS)
def test_a_real_file_is_read_with_its_true_counts(name):
    path = shared_path("corpus/exports") / name
    found = list(read_file(path, format=path.stem))
    messages = [message for one in found for message in one.messages()]
    prompts = [one for one in messages if one.role == "user" and ToolOutput not in map(type, one.content)]
    answers = [one for one in messages if one.role == "assistant" and one.text()]

    assert (len(found), len(prompts), len(answers), sum(len(one.tool_calls()) for one in messages)) == TRUE_COUNTS[name]
    for one in found:
        assert_is_sound(one)


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_zip_whose_unpacking_has_no_bound_is_refused(files, method):
    with zipfile.ZipFile(data := io.BytesIO(), "w", method) as archive:
        archive.writestr("conversations.json", json.dumps([SAMPLES["chatgpt"]]))

    assert "not packed with deflate" in files.refusal(data.getvalue(), "export.zip").reason
