import json
import re

import pytest
from hypothesis import given, reject
from hypothesis import strategies as st

from harness.scripted import CountingProvider
from store import BudgetTooSmall, Message, Policy, Usage, recall_tool, render_html
from store.render.words import cut_from
from tests.logs import logs
from tests.page.reading import plain
from tests.samples import answer, calls, says, system, task, user


@pytest.fixture
def chat(db):
    chat = db.conversation("c")
    chat.append([*task(20), says("Done."), user("Carry on."), *task(20)[1:]])
    return chat


@pytest.mark.parametrize(
    ("flags", "fields"),
    [
        (["--cache"], {"cache": True}),
        (["--policy"], {"cache": True}),
        (["--no-cache"], {"cache": False}),
        (["--keep-user", 0], {"keep_user": 0}),
        (["--recall", "--keep-outputs", 1, "--system", "Hi."], {"recall": True, "keep_outputs": 1, "system": "Hi."}),
        (["--model", "claude-opus-5", "--slack", 0], {"model": "claude-opus-5", "slack": 0}),
    ],
)
def test_window_takes_a_policys_options(cli, chat, flags, fields):
    command = "window", "c", "--budget", 1500, "--format", "anthropic"

    assert cli.json(*command, *flags) == chat.window(Policy(1500, "anthropic", **{"cache": False, **fields})).request
    assert (cli.json(*command, *flags) == cli.json(*command)) == (flags == ["--no-cache"])


@pytest.mark.parametrize("format", ["anthropic", "openai-chat", "gemini"])
def test_window_and_the_page_keep_the_task_and_count_as_a_policy_does(cli, chat, format):
    the_task = chat.entry(0).message.text()
    window = chat.window(policy := Policy(1200, format, cache=False))
    shown = cli("window", "c", "--budget", 1200, "--format", format)
    page = cli("export", "c", "--format", "html", "--budget", 1200, "--for", format)
    seen_on_the_page, _, messages = page.partition('id="window"')[2].partition("</aside>")

    assert window.cut > 43 and the_task in json.dumps(cli.json("window", "c", "--budget", 1200, "--format", format))
    assert f"{window.tokens:,} of 1,200 tokens" in shown and " messages, at 1-41, 43-" in shown
    assert page == render_html(chat, policy) + "\n" and the_task in plain(seen_on_the_page)
    assert 'class="message user" id="m0"' in messages and 'class="message assistant cut" id="m1"' in messages


@pytest.mark.parametrize("budget", [400, 1500])
def test_prune_spares_the_task_and_deletes_just_what_it_announced(db, cli, budget):
    chat = db.conversation("c")
    # A window sends the second message of the pinned reply as part of the first, and drops the empty one.
    pinned = [calls("a", pinned=True), calls("b"), Message("assistant", []), answer("a"), answer("b")]
    chat.append([system(), *task(20), *pinned, says("Done."), user("Carry on."), *task(20)[1:]])
    before = chat.entries()

    spans = re.search(r", at (.*)\.\n", cli("prune", "c", "--budget", budget, "--yes"))[1].split(", ")
    ends = [[int(position) for position in span.split("-")] for span in spans]
    announced = [position for span in ends for position in range(span[0], span[-1] + 1)]

    assert chat.entry(1) == before[1]
    assert announced == sorted({entry.position for entry in before} - {entry.position for entry in chat.entries()})


@given(logs(), st.integers(500, 900), st.lists(st.integers(0, 10), max_size=3))
def test_what_is_shown_as_cut_is_what_a_prune_deletes(new_chat, log, budget, pins):
    chat = new_chat()
    chat.append([*log, *task(30)])
    for position in pins:
        chat.pin(position)
    before = chat.entries()
    try:
        cut = cut_from(chat.window(Policy(budget, slack=0)), before)
    except BudgetTooSmall:  # A pinned file can be larger than the budget.
        reject()

    assert chat.prune(budget) == len(cut) > 0
    assert [entry.id for entry in chat.entries()] == [entry.id for entry in before if entry not in cut]


def test_window_reads_tools_from_a_file_as_an_editor_saves_it(cli, chat, tmp_path):
    file, tools = tmp_path / "tools.json", [recall_tool("gemini")]
    command = "window", "c", "--budget", 1500, "--format", "gemini", "--tools", file
    file.write_text(json.dumps(tools), "utf-8-sig")

    assert cli.json(*command) == chat.window(1500, format="gemini", tools=tools).request
    file.write_text("[{")
    assert "not JSON" in cli.error(*command)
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
