"""The loop through the real SDKs against llama.cpp's server, with the budget equal to its context."""

import runpy

import pytest

from harness.live_run import APIS, live_run
from harness.llama import llama_server, steering
from harness.shared import ROOT
from store import Message, Policy, Store, formats

pytestmark = pytest.mark.slow

CONTEXT = 1024


@pytest.fixture(scope="module")
def url():
    with llama_server(CONTEXT) as url:
        yield url


@pytest.mark.parametrize("api", APIS)
def test_an_agent_runs_past_cuts_and_summaries(url, api, caplog):
    with Store(":memory:") as db:
        chat = db.conversation("lost-bag")
        run = live_run(chat, api, url, CONTEXT, requests=28)
        summary, answered_calls = chat.summary(), chat.tool_calls(status="ok")
    windows, usages = zip(*run.answered, strict=True)
    errors = sorted(abs(window.tokens / usage.input_tokens - 1) for window, usage in run.answered)

    assert [record.exc_text for record in caplog.records if record.name == "store"] == []
    assert len({window.cut for window in windows} - {0}) >= 3 and len(answered_calls) >= 5
    assert len(run.summaries) >= 3 and summary.text == formats.read(api, run.summaries[-1])[0].text()
    assert summary.text.strip() in str(windows[-1].request) and summary.through + 1 >= windows[-1].cut
    assert all(window.exact and "gap" not in [edit.kind for edit in window.edits] for window in windows)
    assert errors[len(errors) // 2] < 0.1
    assert sum(usage.cache_read_tokens for usage in usages) > 0.3 * sum(usage.input_tokens for usage in usages)


@pytest.mark.parametrize("api", APIS)
def test_an_agent_runs_past_an_overflow(url, api):
    """The history fits by the estimate. This model spends a token on each digit, so the server refuses it."""
    with Store(":memory:") as db:
        chat = db.conversation("lost-bag")
        for _ in range(8):
            chat.append([Message("user", "Is it one of these?"), Message("assistant", f"{10**17 + 1} " * 8)])
        assert chat.window(Policy(CONTEXT, api)).cut == 0
        run = live_run(chat, api, url, CONTEXT, requests=2)

    assert run.after_overflow == {0} and len(run.answered) == 2
    assert all(window.cut and "ceiling" in [edit.kind for edit in window.edits] for window, _ in run.answered)


@pytest.mark.parametrize("api", APIS)
def test_a_stream_is_stored_as_the_same_request_is_answered_unstreamed_and_one_that_is_left_is_carried_on(url, api):
    example = runpy.run_path(str(ROOT / "examples/live_loop.py"))
    method, limit = example["connect"](api, url)
    usage = {"stream_options": {"include_usage": True}} if api == "openai-chat" else {}

    def call(**request):
        return method(**request, **limit, **steering(api, request))

    def gist(messages):
        calls = [(call.name, call.args) for message in messages for call in message.tool_calls()]
        return "".join(message.text() or "" for message in messages).strip(), calls, messages[-1].usage.input_tokens

    with Store(":memory:") as db:
        chat, gists = db.conversation("lost-bag"), []
        for tools in (None, [example["read_scans"]]):
            policy = Policy(CONTEXT, api, model="smollm2", tools=tools)
            start = chat.append(Message("user", "Where is my bag?")).position + 1
            # The server's arithmetic differs a little once a prompt is cached, so both requests must find it there.
            call(model="smollm2", **chat.window(policy).request)
            whole = formats.read(api, call(model="smollm2", **chat.window(policy).request))
            events = list(chat.stream(policy, call, stream=True, **usage))
            gists.append(gist(whole))

            assert gist(chat.messages(start=start)) == gists[-1] and len(events) > 3 and chat.seen(start).exact
        assert gists[0][0] and gists[1][1]

        assert chat.run_tools(policy) == "ready" and len(chat.tool_calls(status="ok")) == 1
        chat.append(Message("user", "Again."))
        for _ in chat.stream(policy, call, stream=True):
            if chat.draft():
                break
        assert chat.messages()[-1].stop_reason == "interrupted" and chat.tool_calls(status="pending") == []

        chat.append(Message("user", "Go on."))
        list(chat.stream(policy, call, stream=True))
        assert len(chat.tool_calls(status="pending")) == 1
