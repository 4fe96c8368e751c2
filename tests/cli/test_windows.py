import json

import pytest

from harness.scripted import CountingProvider
from store import Message, Policy, Usage, recall_tool
from tests.samples import says, task, user


@pytest.fixture
def chat(db):
    chat = db.conversation("c")
    chat.append([*task(20), says("Done."), user("Carry on."), *task(20)[1:]])
    return chat


@pytest.mark.parametrize(
    ("flags", "fields"),
    [
        (["--policy"], {}),
        (["--no-cache"], {"cache": False}),
        (["--keep-user", 0], {"keep_user": 0}),
        (["--recall", "--keep-outputs", 1, "--system", "Hi."], {"recall": True, "keep_outputs": 1, "system": "Hi."}),
        (["--model", "claude-opus-5", "--slack", 0], {"model": "claude-opus-5", "slack": 0}),
    ],
)
def test_window_takes_a_policys_options(cli, chat, flags, fields):
    given = "window", "c", "--budget", 1500, "--format", "anthropic"

    assert cli.json(*given, *flags) == chat.window(Policy(1500, "anthropic", **fields)).request
    assert (cli.json(*given, *flags) == cli.json(*given)) == (flags == ["--no-cache"])


def test_window_reads_tools_from_a_file_as_an_editor_saves_it(cli, chat, tmp_path):
    file, tools = tmp_path / "tools.json", [recall_tool("gemini")]
    given = "window", "c", "--budget", 1500, "--format", "gemini", "--tools", file
    file.write_text(json.dumps(tools), "utf-8-sig")

    assert cli.json(*given) == chat.window(1500, format="gemini", tools=tools).request
    file.write_text("[{")
    assert "not JSON" in cli.error(*given)
    assert "keep_user" in cli.error("window", "c", "--budget", 1500, "--keep-user", 2)


def test_show_seen_prints_what_the_model_was_sent(cli, chat):
    provider = CountingProvider("anthropic")
    chat.send(Policy(1500, "anthropic", system="You trace [bold]luggage\x1b[2J."), provider)
    position = chat.entries(last=1)[0].position
    chat.append(user("And the other bag?"))
    shown = cli("show", "c", "--seen", position)

    assert cli.json("show", "c", "--seen", position) == provider.requests[0]
    assert "You trace [bold]luggage" in shown and "\x1b[2J" not in shown and "the other bag" not in shown
    assert "no record" in cli.error("show", "c", "--seen", 1)
    chat.prune(300)
    assert "differs from the request" in cli.run("show", "c", "--seen", position).stderr


def test_stats_give_the_cache_hit_rate_and_the_error_of_the_count(cli, chat):
    assert cli.json("stats", "c")["windows"] == []
    counts = []
    for times, cached in ((2, 0), (1, 900), (1, 900)):
        window = chat.window(1500, format="anthropic")
        counts.append(window.tokens * times)
        chat.append([Message("assistant", "Here.", usage=Usage(counts[-1], 2, cached)), user("Go on.")], window=window)

    assert cli.json("stats")["windows"] == [
        {"model": None, "requests": 3, "cache_hit_rate": 1800 / sum(counts), "median_error": 0, "worst_error": 0.5}
    ]
    assert "read from cache" in cli("stats", "c")
