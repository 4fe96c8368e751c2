"""What holds for the three integrations that take a bare budget, and go on with one another's conversations."""

from concurrent.futures import ProcessPoolExecutor
from itertools import permutations

import pytest

from harness.shared import PROVIDERS
from store import BudgetTooSmall, InvalidArgument, Message, Policy, ToolOutput, fit, formats
from tests.durability.processes import context
from tests.integrations.agents import INSTRUCTIONS, Run, assert_accepted, texts
from tests.integrations.agents import converse as converse_with
from tests.rules import violations
from tests.samples import calls, prose, says, user

FRAMEWORKS = {"openai-responses": "openai_agents", "pydantic-ai": "pydantic_ai", "langchain": "langchain"}


def converse(format, target, prompt, run):
    return converse_with(FRAMEWORKS[format], target, prompt, run)


@pytest.fixture(params=FRAMEWORKS)
def format(request):
    return request.param


def history(format, messages):
    [entries] = formats.write(format, messages).values()
    return entries


@pytest.mark.parametrize("backend", ["postgresql"], indirect=True)
def test_a_conversation_goes_on_in_a_new_process_with_what_was_written(db, target, format):
    with ProcessPoolExecutor(1, context) as process:
        first = process.submit(converse, format, target, "Where is my bag?", Run(2)).result()
    second = converse(format, target, "And now?", Run(1))
    sent = [message for message in formats.read(format, second.requests[0]) if message.role != "system"]

    assert history(format, sent[:-1]) == first.written
    assert history(format, db.conversation("c").messages()) == first.written + second.written
    assert [one.call.args for one in db.tool_calls(status="ok")] == [{"number": n} for n in (1, 2, 1)]


@pytest.mark.parametrize(
    ("backend", "steps", "streamed"), [("sqlite", 20, False), ("postgresql", 20, True)], indirect=["backend"]
)
@pytest.mark.slow
def test_a_long_run_stays_in_its_budget_and_every_step_is_stored_once(db, target, format, steps, streamed):
    converse(format, target, "Hello.", Run(1, budget=1000))
    run = converse(format, target, "Where is my bag?", Run(steps, budget=1000, streamed=streamed))

    assert len(run.requests) == steps + 1
    for number, request in enumerate(run.requests):
        messages = formats.read(format, request)
        apart = 0 if messages[0].role == "system" else len(INSTRUCTIONS.split())
        assert apart + sum(message.estimated_tokens() for message in messages) <= 1000
        assert any(text.endswith("Where is my bag?") for text in texts(format, request))
        assert not number or messages[-1].content[0].output == f"Scan {number}: {prose(60, number)}"
        assert_accepted(format, request, [PROVIDERS[number % 4]])
    assert history(format, db.conversation("c").messages(start=4)) == run.written
    assert len(db.tool_calls(status="ok")) == steps + 1


@pytest.mark.parametrize(("first", "second"), list(permutations(FRAMEWORKS, 2)))
@pytest.mark.parametrize("backend", ["sqlite"], indirect=True)
def test_a_conversation_begun_in_one_framework_goes_on_in_another(db, target, first, second):
    converse(first, target, "Where is my bag?", Run(2))
    run = converse(second, target, "And now?", Run(1))

    assert texts(second, run.requests[0])[-3:] == ["Where is my bag?", "Done.", "And now?"]
    assert "Scan 2" in str(run.requests[0])
    assert_accepted(second, run.requests[-1])
    assert db.conversation("c").info().messages == 10
    for provider in PROVIDERS:
        assert violations(provider, fit(db.conversation("c").messages(), None, format=provider).request) == []


@pytest.mark.parametrize("backend", ["sqlite"], indirect=True)
def test_a_message_too_large_for_the_budget_fails_only_its_own_run(db, target, format):
    with pytest.raises(BudgetTooSmall):
        converse(format, target, prose(3000), Run(0, budget=1000))

    [request] = converse(format, target, "Sorry.", Run(0, budget=1000)).requests

    assert texts(format, request)[-1].endswith("\n\nSorry.") and prose(3000) not in str(request)


@pytest.mark.parametrize("backend", ["sqlite"], indirect=True)
@pytest.mark.parametrize("streamed", [False, True])
def test_a_budget_is_a_policy_with_no_cache_marks_and_so_keeps_the_task(db, target, format, streamed):
    later = [message for number in range(30) for message in (says(prose(60, number)), user(f"Go on, {number}."))]
    sent = []
    for options in ({"budget": 1000}, {"policy": Policy(1000, format, cache=False)}):
        (chat := db.conversation("c")).delete()
        chat.append([user("Find bag LX-4711."), *later, says("Still looking.")])
        [request] = converse(format, target, "Well?", Run(0, streamed=streamed, **options)).requests
        sent.append(texts(format, request))

        window = chat.seen(chat.info().messages - 1)
        assert window.exact and window.cut > 1
        assert str(request).count("Find bag LX-4711.") == 1 and "cache_control" not in str(request)
    assert sent[0] == sent[1]


@pytest.mark.parametrize("streamed", [False, True])
def test_under_a_policy_each_reply_records_its_window_and_what_leaves_is_summarised(db, target, format, streamed):
    left = []
    policy = Policy(700, "openai-chat", summarizer=lambda previous, some: left.extend(some) or f"GIST {len(left)}.")
    converse(format, target, "Hello.", Run(0, policy=policy))
    run = converse(format, target, "Where is my bag?", Run(12, policy=policy, streamed=streamed))

    chat = db.conversation("c")
    windows = [chat.seen(one.position) for one in chat.entries(start=2) if one.message.role == "assistant"]
    assert len(windows) == 13 and all(window.exact and window.tokens <= 700 for window in windows)
    for window, request in zip(windows, run.requests, strict=True):
        system, *recorded = formats.read(format, window.request)
        sent = [one for one in formats.read(format, request) if one.role != "system"]
        assert system.text() == INSTRUCTIONS
        assert formats.write("openai-chat", sent) == formats.write("openai-chat", recorded)
    assert f"GIST {len(left)}." in str(run.requests[-1]) and chat.summary().through + 1 == len(left) == windows[-1].cut


@pytest.mark.parametrize("backend", ["sqlite"], indirect=True)
def test_a_summarizer_may_be_async_and_its_failure_does_not_end_the_run(db, target, format, caplog):
    async def summarize(previous, messages):
        return 1 / 0 if previous else "GIST"

    run = converse(format, target, "Go.", Run(24, policy=Policy(600, "gemini", summarizer=summarize), streamed=True))

    assert "GIST" in str(run.requests[-1]) and "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("backend", ["sqlite"], indirect=True)
@pytest.mark.parametrize("options", [{"budget": 1000}, {"policy": Policy(1000, "openai-chat")}])
def test_markers_name_no_tool_that_the_model_lacks(db, target, format, options):
    db.conversation("c").append([user(), calls("a"), Message("tool", [ToolOutput("find", prose(3000), call_id="a")])])
    [request] = converse(format, target, "And?", Run(0, **options)).requests

    assert prose(3000)[:100] in str(request) and prose(3000) not in str(request) and "recall" not in str(request)


@pytest.mark.parametrize("backend", ["sqlite"], indirect=True)
@pytest.mark.parametrize("options", [{"policy": 1000}, {"policy": Policy(1000, "gemini"), "budget": 1000}])
def test_a_number_for_a_policy_or_a_budget_beside_one_is_refused(target, format, options):
    with pytest.raises(InvalidArgument, match="Policy"):
        converse(format, target, "Go.", Run(0, **options))
