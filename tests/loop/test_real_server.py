"""The loop through the real SDKs against llama.cpp's server, with the budget equal to its context."""

import pytest

from harness.live_run import APIS, live_run
from harness.llama import llama_server
from store import Store, formats

pytestmark = pytest.mark.slow

CONTEXT = 1024


@pytest.fixture(scope="module")
def url():
    with llama_server(CONTEXT) as url:
        yield url


@pytest.mark.parametrize("api", APIS)
def test_an_agent_runs_past_cuts_summaries_and_an_overflow(url, api, caplog):
    with Store(":memory:") as db:
        chat = db.conversation("lost-bag")
        run = live_run(chat, api, url, CONTEXT, requests=28)
        summary, answered_calls = chat.summary(), chat.tool_calls(status="ok")
    windows, usages = zip(*run.answered, strict=True)
    errors = sorted(abs(window.tokens / usage.input_tokens - 1) for window, usage in run.answered)

    assert [record.exc_text for record in caplog.records if record.name == "store"] == []
    assert len({window.cut for window in windows} - {0}) >= 3 and run.after_overflow and len(answered_calls) >= 5
    assert len(run.summaries) >= 3 and summary.text == formats.read(api, run.summaries[-1])[0].text()
    assert summary.text.strip() in str(windows[-1].request) and summary.through + 1 >= windows[-1].cut
    assert all(window.exact and "gap" not in [edit.kind for edit in window.edits] for window in windows)
    assert errors[len(errors) // 2] < 0.1
    assert sum(usage.cache_read_tokens for usage in usages) > 0.3 * sum(usage.input_tokens for usage in usages)
