import io
import json
import signal
import subprocess
import sys
from contextlib import contextmanager
from datetime import UTC, datetime
from types import SimpleNamespace

import click
import pytest
from rich.console import Console

from store import Draft, Message, Store, Usage, formats
from store.cli import main
from store.cli.conversations import print_as_written
from tests.samples import answer, calls, png, prose, says, system, task, user
from tests.streams.drafting import add, delta, opening

HOSTILE = "\x1b]0;owned\x07\x1b[2J\x9b31m [bold red]x[/] [/oops] \u202e \ud83d :smile:"


@pytest.fixture
def chat(db):
    chat = db.conversation("ticket-4711", owner="ann")
    chat.append([system(), *task(12, words=300), calls("p1", "p2", name="pay", model="m1", usage=Usage(90, 5, 60))])
    chat.append(answer("p1", "declined", "pay", error=True))
    return chat


def test_list_and_show(cli, chat):
    assert "ticket-4711" in cli("list")
    assert [info["messages"] for info in cli.json("list")] == [28]
    assert "(--full)" in cli("show", chat.id) and prose(300, 3) not in cli("show", chat.id)
    assert prose(300, 3) in cli("show", chat.id, "--full")
    assert [one["position"] for one in cli.json("show", chat.id, "--last", 2)] == [26, 27]
    assert [one["position"] for one in cli.json("show", chat.id, "--around", 2)] == list(range(8))


def test_calls(cli, chat):
    assert "declined" in cli("calls", "p1")
    assert [one["call"]["callId"] for one in cli.json("calls", "--status", "pending")] == ["p2"]
    assert [one["status"] for one in cli.json("calls", "--conversation", chat.id, "--name", "pay")] == [
        "error",
        "pending",
    ]
    assert "No call has the id" in cli.error("calls", "p9")


def test_window_shows_its_bar_its_cut_and_its_edits(cli, chat):
    given = "window", chat.id, "--budget", 1000, "--format", "gemini"

    assert all(word in cli(*given) for word in ("of 1,000 tokens", "▚ tool", "Cut: ", "stand-in"))
    assert cli.json(*given) == chat.window(1000, format="gemini").request
    assert "Use a budget of" in cli.error("window", chat.id, "--budget", 5)


@pytest.mark.parametrize(
    "command",
    [("prune", "ticket-4711", "--budget", 500), ("erase", "--owner", "ann"), ("expire", "--older-than", "0s")],
)
def test_a_deletion_says_what_would_go_and_asks(cli, chat, command):
    for reply in ("n\n", ""):
        declined = cli.run(*command, input=reply)
        assert (declined.exit_code, chat.info().messages) == (1, 28) and "This deletes" in declined.stdout

    assert "Deleted" in cli(*command, input="y\n")
    assert chat.info().messages < 28


def test_expire_spares_what_is_recent(cli, chat):
    assert cli.json("expire", "--older-than", "1d", "--yes") == {"deleted": 0}
    assert "90d" in cli.error("expire", "--older-than", "soon")


def test_expire_counts_only_the_families_that_it_will_delete(cli, db, monkeypatch):
    for id in ("old", "has a recent child"):
        db.conversation(id).child("scout").append(user())
    before = datetime.now(UTC)
    db.conversation("has a recent child").child("scout").append(user())
    db.conversation("recent").append(user())
    monkeypatch.setattr("store.cli.upkeep.datetime", SimpleNamespace(now=lambda zone: before))
    said = cli("expire", "--older-than", "0s", input="y\n")

    assert "This deletes 1 conversation (1 message, with those of 1 child conversation)" in said
    assert {info.id for info in db.conversations()} == {"has a recent child", "recent"}


def test_export_writes_any_format(cli, chat):
    for format in formats.FORMATS:
        assert json.loads(cli("export", chat.id, "--format", format)) == formats.write(format, chat.messages())


def test_bedrocks_bytes_are_printed_as_base64_and_imported_again(db, cli, tmp_path):
    chat, file = db.conversation("photo"), tmp_path / "again.json"
    chat.append(Message("user", [png()]))
    file.write_text(cli("export", "photo", "--format", "bedrock"))
    cli("import", str(file), "--id", "again")

    assert cli.json("window", "photo", "--budget", "900", "--format", "bedrock") == json.loads(file.read_text())
    assert db.conversation("again").messages()[0].content == [png()]


def test_stats_add_up_for_one_conversation_and_for_all(db, cli, chat):
    db.conversation("other").append(task(1, words=900))
    one, everything = cli.json("stats", chat.id), cli.json("stats")
    pay = one["tools"][1]

    assert sum(role["tokens"] for role in one["roles"]) == chat.info().tokens
    assert (pay["name"], pay["calls"], pay["pending"], pay["failure_rate"]) == ("pay", 2, 1, 1)
    assert pay["mean_seconds"] > 0 and one["tools"][0]["mean_seconds"] is None
    assert [(model["model"], model["input_tokens"], model["cache_read_tokens"]) for model in one["models"]] == [
        ("m1", 90, 60)
    ]
    assert (everything["tools"][0]["calls"], everything["largest_outputs"][0]["conversation_id"]) == (13, "other")
    assert "Largest outputs" in cli("stats")


def test_stats_count_tool_results_as_the_tools_whatever_role_carries_them(db, cli):
    db.conversation("c").append(formats.write("anthropic", task(2)), format="anthropic")

    assert {role["role"]: role["messages"] for role in cli.json("stats")["roles"]} == {
        "user": 1,
        "assistant": 2,
        "tool": 2,
    }


def test_the_page_and_stats_agree_on_whose_tokens_a_message_holds(db, cli):
    outputs_and_text = Message("user", [*answer("a").content, *user("And hurry.").content])
    db.conversation("c").append([user(), calls("a"), outputs_and_text])
    roles, page = cli.json("stats")["roles"], cli("export", "c", "--format", "html")

    assert len(roles) == 3
    assert [role for role in roles if f">{role['role']} {role['tokens']}</span>" not in page] == []


def test_search(cli, chat):
    hit = {"conversation_id": chat.id, "position": 27, "snippet": "declined", "role": "tool"}
    assert cli.json("search", "declined") == [hit]
    cli("db", "enable-search")
    assert cli.json("search", "declined") == [hit]


def test_search_ranks_a_question_and_narrows_by_role_and_conversation(cli, db):
    for id in "cd":
        db.conversation(id).append([Message("user", "My peanuts are gone."), Message("assistant", "Peanuts?")])
    options = "--best", "--role", "user", "--conversation", "d"

    assert cli.json("search", "where is a peanut?") == []
    assert [
        (hit["conversation_id"], hit["position"]) for hit in cli.json("search", *options, "where is a peanut?")
    ] == [("d", 0)]


def test_window_brings_back_what_was_cut(cli, db):
    said = ["Hello.", "My locker is 4711.", *["And so on, and so forth."] * 200, "Which locker?"]
    db.conversation("c").append([Message("user", text) for text in said])

    assert "4711" not in str(cli.json("window", "c", "--budget", "900"))
    assert "> My locker is 4711." in str(cli.json("window", "c", "--budget", "900", "--bring-back", "0.2"))


def test_db_check_fails_until_it_has_repaired(cli, chat, sql):
    sql("UPDATE store_conversations SET tokens = 1")

    assert "--repair" in cli.error("db", "check")
    assert "Repaired" in cli("db", "check", "--repair")
    assert cli("db", "check") == "No faults.\n"


def test_only_db_upgrade_migrates(cli, monkeypatch, tmp_path):
    assert "db upgrade" in cli.error("list")
    cli("db", "upgrade")
    assert cli.json("list") == []

    monkeypatch.setattr("store.database.upgrade.REVISION", "9.0")
    (tmp_path / "run.json").write_text('[{"role": "user", "content": "Hi"}]')
    assert "db upgrade" in cli.error("import", tmp_path / "run.json")


def test_a_mistyped_id_gets_a_suggestion_and_creates_nothing(db, cli, chat):
    for command in (["show"], ["stats"], ["export"], ["window", "--budget", 9], ["calls", "--conversation"]):
        assert "Did you mean 'ticket-4711'?" in cli.error(*command, "ticket-471")

    assert len(db.conversations()) == 1


def test_a_mistyped_path_creates_nothing(on_sqlite, tmp_path):
    assert "no database at" in on_sqlite.error("list")
    assert list(tmp_path.iterdir()) == []


def test_stored_text_never_acts_on_the_terminal(db, cli):
    name = HOSTILE.replace("\ud83d", "")
    chat = db.conversation(name, owner=name)
    made = calls(HOSTILE, name=HOSTILE, args=HOSTILE, model=HOSTILE, usage=Usage(1))
    chat.append([Message(HOSTILE, HOSTILE, name=HOSTILE), made, answer(HOSTILE, HOSTILE)])
    chat.update(title=HOSTILE)
    db.enable_search()
    for command in (
        ["list"], ["show", name], ["calls"], ["calls", HOSTILE], ["stats"], ["search", "smile"],
        ["window", name, "--budget", 900, "--format", "anthropic"], ["erase", "--owner", name, "--yes"],
    ):  # fmt: skip
        shown = cli(*command, env={"FORCE_COLOR": "1", "COLUMNS": "900"})

        assert not any(active in shown for active in ("\x1b]", "\x1b[2J", "\x07", "\x9b", "\u202e", "😄"))
        assert "[bold red]x[/]" in shown


def _commands(group, path=()):
    yield path
    for name, command in group.commands.items() if isinstance(group, click.Group) else ():
        yield from _commands(command, (*path, name))


@pytest.mark.parametrize("path", list(_commands(main)), ids=" ".join)
def test_every_help_has_an_example(on_sqlite, path):
    assert " ".join(path) in on_sqlite(*path, "--help").partition("Example:\n")[2]
    assert "transcript-store " in on_sqlite(*path, "--help").partition("Example:\n")[2]


@contextmanager
def _started(target, *arguments):
    """Kills the command at the end, since `Popen` would wait for ever if a test failed while it still ran."""
    command = [sys.executable, "-m", "store", "--db", target, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("command", [["show", "c", "--full"], ["export", "c"]])
@pytest.mark.slow
def test_a_closed_pipe_is_quiet(on_sqlite, command):
    with Store(on_sqlite.target) as db:
        db.conversation("c").append(task(300, words=300))
    with _started(on_sqlite.target, *command) as process:
        process.stdout.read(10)
        process.stdout.close()

        assert process.stderr.read() == ""


@pytest.mark.slow
def test_follow_shows_a_reply_as_it_is_written_and_ends_with_the_conversation(db, target):
    def read_to(text):
        shown = ""
        while not shown.endswith(text):
            shown += process.stdout.read(1) or pytest.fail(shown)
        return shown

    chat = db.conversation("c")
    chat.append(user("One."))
    with _started(target, "show", "c", "--follow") as process:
        try:
            with chat.replying("anthropic") as reply:
                add(reply, opening("In Lis"))
                assert "#1 assistant  writing" in read_to("In Lis")
                reply.add(delta("bon \x1b[2J."))
                assert read_to(".") == "bon \\x1b[2J."
            assert "#1 assistant" in read_to("interrupted")
        finally:
            chat.delete()

        assert "was deleted" in process.stdout.read() and (process.stderr.read(), process.wait()) == ("", 0)


def test_on_a_terminal_a_draft_is_drawn_over_and_leaves_only_its_entry(db):
    def follow(start):
        yield Draft(1, [says("\n".join(f"Line {number}" for number in range(50)))])
        yield chat.entry(1)

    chat, screen = db.conversation("c"), io.StringIO()
    chat.append([user(), says("Whole.")])
    chat.follow = follow
    print_as_written(Console(file=screen, force_terminal=True, width=40, height=10), chat, 1, full=False)
    drawn, _, left = screen.getvalue().rpartition("Line 49")

    assert "Line 42" in drawn and "Line 41" not in drawn
    assert left.partition("Whole.")[0].count("\x1b[1A\x1b[2K") >= 8


def test_follow_shows_messages_as_they_come_until_ctrl_c(db, target):
    chat = db.conversation("c")
    chat.append([user("One."), says("Two.")])
    with _started(target, "show", "c", "--follow", "--last", "1", "--json") as process:
        shown = [process.stdout.readline()]
        for change in ({}, {"at": 1}):
            chat.append(says(f"New {len(shown)}."), **change)
            shown.append(process.stdout.readline())
        process.send_signal(signal.SIGINT)

        assert [json.loads(line)["message"]["content"][0]["text"] for line in shown] == ["Two.", "New 1.", "New 2."]
        assert (process.stderr.read(), process.wait()) == ("", 0)


def test_list_filters_and_sorts(on_sqlite):
    on_sqlite("import", "examples/lost-bag.json")
    with Store(on_sqlite.target) as db:
        db.conversation("short").update(metadata={"reward": 1})

    def ids(*options):
        return [info["id"] for info in on_sqlite.json("list", *options)]

    assert (ids(), ids("--order", "tokens")) == (["short", "lost-bag"], ["lost-bag", "short"])
    assert ids("--failed") == ids("--failed", on_sqlite.json("list")[1]["failed_tools"][0]) == ["lost-bag"]
    assert ids("--metadata", "reward=1") == ["short"]
    assert ids("--failed", "other") == ids("--until", "2020-01-01") == []
