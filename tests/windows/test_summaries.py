import json

import pytest

from harness.shared import APIS
from store import BudgetTooSmall, Message, fit, formats
from tests.rules import violations
from tests.samples import prose, says, system, task, user


@pytest.mark.parametrize("format", APIS)
@pytest.mark.parametrize(("through", "cut"), [(9, 10), (8, 8)])
def test_a_summary_stands_in_and_never_splits_a_step(chat, format, through, cut):
    chat.append([system(), *task(8)])
    chat.summarize("Three airports were tried.", through=through)
    window = chat.window(None, format=format)

    assert window.positions == [0, 1, None, *range(cut, 18)]
    assert window.messages[2].role == "user" and "Three airports were tried." in window.messages[2].text()
    assert violations(format, window.request) == []
    assert len(chat.messages()) == 18


def test_a_summary_outlasts_the_cut_and_the_newest_step_outlasts_a_summary(chat):
    chat.append(task(50))
    chat.summarize("Early.", through=4)
    assert "Early." in chat.window(300).messages[1].text()

    chat.summarize("Everything.", through=100)
    assert chat.window(300).positions[-2:] == [99, 100]


COMPACTIONS = {
    "anthropic": {"role": "assistant", "content": [{"type": "compaction", "content": "READABLE"}]},
    "openai-responses": {"type": "compaction", "id": "cmp_1", "encrypted_content": "SEALED"},
}


@pytest.mark.parametrize("origin", COMPACTIONS)
def test_a_compaction_starts_its_providers_window_and_another_gets_the_messages(chat, origin):
    chat.append([system(), user("OLD"), says(), *formats.read(origin, COMPACTIONS[origin]), user("NEW")])
    own, other = (chat.window(None, format=format) for format in (origin, "gemini"))

    assert own.positions == [0, 3, 4]
    assert COMPACTIONS[origin] in own.request.get("input", own.request.get("messages"))
    assert other.positions == [0, 1, 2, 4]


@pytest.mark.parametrize(("origin", "text"), [("anthropic", "READABLE"), ("openai-responses", "only it can read")])
def test_where_the_log_begins_with_a_compaction_another_provider_gets_its_text(chat, origin, text):
    chat.append([*formats.read(origin, COMPACTIONS[origin]), user("NEW")])
    sent = json.dumps(chat.window(None, format="gemini").request)

    assert text in sent and "SEALED" not in sent


@pytest.mark.parametrize(("origin", "text"), [("anthropic", "READABLE"), ("openai-responses", "only it can read")])
def test_a_prune_spares_the_compaction_that_stands_for_what_it_deletes(chat, origin, text):
    chat.append([*task(5), *formats.read(origin, COMPACTIONS[origin]), *task(30, prefix="d")[1:]])

    assert chat.prune(500) > 40
    assert '"compaction"' in json.dumps(chat.window(None, format=origin).request)
    assert text in json.dumps(chat.window(None, format="gemini").request)


def test_a_summary_of_the_whole_log_is_sent_even_where_nothing_follows_it(chat):
    chat.append([system(), user("Hi."), says("")])
    chat.summarize("They said hello.", through=2)

    for format in APIS:
        assert "They said hello." in json.dumps(chat.window(500, format=format).request)


@pytest.mark.parametrize("format", APIS)
@pytest.mark.parametrize("through", [0, 1, 2])
def test_a_summary_never_raises_the_least_budget_that_works(chat, format, through):
    log = [user("Hi."), Message("assistant", "Mind the gap.", pinned=True), says("Yes."), user(prose(300))]
    with pytest.raises(BudgetTooSmall) as raised:
        fit(log, 0, format=format)
    chat.append(log)
    chat.summarize("They greeted each other.", through=through)

    window = chat.window(raised.value.needed, format=format)
    position = chat.append(says(), window=window).position

    assert window.tokens <= raised.value.needed and violations(format, window.request) == []
    assert chat.seen(position).exact
