import asyncio
import logging
from itertools import chain

import pytest

from harness.scripted import CountingProvider, response
from harness.scripted_streams import STREAMED
from store import AsyncStore, InvalidArgument, Message, Policy, Store, Text, summary_prompt
from tests.samples import answer, calls, png, prose, says, system, task, user


class Summarizer:
    def __init__(self, text="Nothing was found."):
        self.text, self.batches = text, []

    def __call__(self, previous, messages):
        self.batches.append(messages)
        return self.text


def kinds(window):
    return [edit.kind for edit in window.edits]


def test_it_does_nothing_until_the_cut_has_to_move(chat):
    chat.append(task(10))

    assert chat.compact(Policy(2000, "anthropic", summarizer=lambda *_: pytest.fail("called"))) is None


def test_a_backlog_goes_in_order_in_batches_that_fit_and_leaves_the_version_alone(chat):
    summarize = Summarizer()
    policy = Policy(2000, "anthropic", summarizer=summarize)
    version = chat.append([system(), *task(150)]).version
    assert "gap" in kinds(chat.window(policy))

    summary, window = chat.compact(policy), chat.window(policy)

    assert list(chain(*summarize.batches)) == chat.messages(start=1, stop=window.cut) and summary == chat.summary()
    assert all(user(summary_prompt(summary.text, batch)).estimated_tokens() < 2000 for batch in summarize.batches)
    assert all(batch[-1].role == "tool" for batch in summarize.batches) and len(summarize.batches) > 4
    assert (summary.through + 1, window.version, "gap" in kinds(window)) == (window.cut, version, False)
    assert 800 < window.tokens < 1200 and chat.compact(policy) is None


def test_whatever_is_huge_is_shortened_and_an_output_shows_its_ref(chat):
    summarize = Summarizer()
    huge = [
        user(prose(9000)),
        Message("user", [png(3000, 3000)] * 9),
        calls("big"),
        answer("big", "BEGIN " + prose(9000)),
    ]
    chat.append([*huge, says(), *task(60)])
    chat.compact(Policy(2000, "anthropic", summarizer=summarize))
    prompts = [summary_prompt(None, batch) for batch in summarize.batches]

    assert max(user(prompt).estimated_tokens() for prompt in prompts) < 2000
    assert 'ref="m2p0"' in "".join(prompts) and chat.recall("m2p0").startswith("BEGIN")


def test_a_long_summary_is_shortened_to_a_fifth_of_the_budget(chat):
    chat.append(task(60))
    policy = Policy(2000, "openai-chat", summarizer=Summarizer(prose(5000)))
    chat.compact(policy)

    assert 300 < user(chat.summary().text).estimated_tokens() <= 400 and "gap" not in kinds(chat.window(policy))


@pytest.mark.parametrize("returned", [None, " ", says()])
def test_a_summarizer_that_returns_no_text_is_refused(chat, returned):
    chat.append(task(60))

    with pytest.raises(InvalidArgument, match="summarizer must return"):
        chat.compact(Policy(2000, "anthropic", summarizer=Summarizer(returned)))
    assert chat.summary() is None


def test_send_logs_a_summarizers_error_and_makes_three_batches_at_most(chat, caplog):
    chat.append(task(300))
    provider, summarize = CountingProvider("anthropic"), Summarizer()
    with caplog.at_level(logging.ERROR, "store"):
        chat.send(Policy(2000, "anthropic", summarizer=lambda *_: 1 / 0), provider)
    chat.append(user())
    chat.send(Policy(2000, "anthropic", summarizer=summarize), provider)

    assert "ZeroDivisionError" in caplog.text and len(summarize.batches) == 3
    assert "gap" in kinds(chat.seen(601)) and "gap" in kinds(chat.seen(603))


def test_no_lock_is_held_and_of_two_workers_one_summary_wins(db, target):
    def slow(previous, messages):
        with Store(target) as other:
            other.conversation("c").compact(Policy(2000, "anthropic", summarizer=Summarizer("FIRST")))
        return "SECOND"

    chat = db.conversation("c")
    chat.append(task(35))

    assert chat.compact(Policy(2000, "anthropic", summarizer=slow)) is None
    assert chat.summary().text == "FIRST"


def test_a_summary_of_messages_that_have_gone_meanwhile_is_not_stored(chat):
    chat.append(task(35))
    chat.compact(Policy(2000, "anthropic", summarizer=lambda *_: chat.append(task(30, words=1), at=0) and "STALE"))

    assert chat.summary() is None


def test_an_async_summarizer_needs_an_async_store(db, target):
    async def summarize(previous, messages):
        return "Awaited."

    async def main():
        async with AsyncStore(target) as store:
            return await store.conversation("c").compact(policy)

    policy = Policy(2000, "anthropic", summarizer=summarize)
    db.conversation("c").append(task(60))
    with pytest.raises(InvalidArgument, match="AsyncStore"):
        db.conversation("c").compact(policy)

    assert asyncio.run(main()).text == "Awaited."


def test_a_prune_spares_what_is_yet_to_be_summarised(chat):
    policy = Policy(2000, "anthropic", summarizer=Summarizer())
    chat.append(task(100))
    assert chat.prune(policy) == 0

    chat.compact(policy)
    before = chat.window(policy).request
    assert chat.prune(policy) > 150 and chat.window(policy).request == before


@pytest.mark.parametrize("limit", [1000, 500])
def test_a_batch_that_the_summarizers_model_finds_too_long_is_halved(chat, limit):
    taken = Summarizer()

    def summarize(previous, messages):
        if user(summary_prompt(previous, messages)).estimated_tokens() > limit:
            raise RuntimeError("request exceeds the available context size")
        return taken(previous, messages)

    policy = Policy(2000, "anthropic", summarizer=summarize)
    chat.append([system(), *task(100)])
    chat.compact(policy)

    assert list(chain(*taken.batches)) == chat.messages(start=1, stop=chat.window(policy).cut)


@pytest.mark.parametrize(("said", "tries"), [("prompt is too long", 4), ("overloaded", 1)])
def test_a_summarizer_is_tried_again_only_for_length_and_only_three_times(chat, said, tries):
    tried = Summarizer()

    def summarize(previous, messages):
        tried(previous, messages)
        raise RuntimeError(said)

    chat.append(task(100))

    with pytest.raises(RuntimeError, match=said):
        chat.compact(Policy(2000, "anthropic", summarizer=summarize))
    assert (len(tried.batches), chat.summary()) == (tries, None)


@pytest.mark.parametrize("format", STREAMED)
def test_a_response_of_any_provider_is_the_summary_and_is_billed(db, format):
    chat, summarize = db.conversation("c"), Summarizer(response(format, Text("Nothing was found."), 700))
    chat.append(task(60))

    assert chat.compact(Policy(2000, "anthropic", summarizer=summarize)).text == "Nothing was found."
    assert [request.usage.input_tokens for request in db.requests() if request.usage] == [700] * len(summarize.batches)


def test_a_refusal_is_billed_and_is_no_summary_and_a_providers_error_is_on_record(db):
    def overloaded(previous, messages):
        raise type("Overloaded", (Exception,), {"status_code": 529})

    chat = db.conversation("c")
    chat.append(task(60))
    refusal = {**response("anthropic", Text("I cannot."), 700), "stop_reason": "refusal"}
    with pytest.raises(InvalidArgument, match="refused"):
        chat.compact(Policy(2000, "anthropic", summarizer=Summarizer(refusal)))
    chat.send(Policy(2000, "anthropic", summarizer=overloaded), lambda **request: response("anthropic", Text("Hi"), 0))

    assert chat.summary() is None and db.usage()[0].input_tokens == 700
    assert [request.error.status for request in db.requests(failed=True)] == [529]


@pytest.mark.parametrize("is_awaited", [False, True])
def test_a_changed_history_is_summarised_once_and_the_stored_one_stays_out_of_it(db, is_awaited):
    chat, summarize = db.conversation("c", owner="ann"), Summarizer(response("anthropic", Text("A bag is lost."), 700))
    chat.append([user("My PIN is 9731."), *task(60)[1:]])
    masked = [user("My PIN is masked."), *chat.messages(start=1)]
    policy = Policy(2000, "anthropic", summarizer=summarize, recall="owner")

    def prepare():
        if is_awaited:
            return asyncio.run(AsyncStore(db).conversation("c", owner="ann").prepare(policy, changed=masked))
        return chat.prepare(policy, changed=masked)

    window = prepare()
    while "gap" in kinds(window):
        window = prepare()
    batches = len(summarize.batches)

    assert prepare().request == window.request and len(summarize.batches) == batches > 0
    assert "A bag is lost." in str(window.request) and "9731" not in str((window.request, summarize.batches))
    assert chat.summary() is None and db.usage(owner="ann")[0].input_tokens == 700 * batches
    assert "is masked" in chat.answer_recall("recall", '{"query": "PIN"}', changed=masked)
    assert "9731" in chat.answer_recall("recall", '{"query": "PIN"}')
    with pytest.raises(InvalidArgument, match="not for conversation"):
        chat.append(says(), window=window)
