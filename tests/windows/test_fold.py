"""A request is a fold over steps: a builder that is extended step by step must give what a new one gives."""

import math
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from store import BudgetTooSmall, InlineData, Message, Policy, formats, recall_tool
from store.formats.rules import Limits
from store.model.steps import ReadyMessages
from store.model.window import Plan
from store.window.fit import Histories
from store.window.request import with_digest
from store.window.steps import ListedLog
from tests.logs import linked_items, logs
from tests.made_up import anthropic as claude
from tests.made_up import openai_responses as responses
from tests.samples import answer, calls, pdf, png, says, system, task, user
from tests.traffic import by_topic
from tests.windows.test_direct_path import nearly_tidy_step, spelled_in

each_format = pytest.mark.parametrize("format", formats.FORMATS)
MODELS = {
    "anthropic": ["claude-opus-4-1", "claude-opus-5-5"],
    "bedrock": ["anthropic.claude-opus-5-5", "amazon.nova-pro-v1:0", "meta.llama4"],
    "openai-chat": ["gpt-5", "mistral-large", "deepseek-v4"],
    "openai-responses": ["gpt-5"],
    "gemini": ["gemini-3-pro"],
    "gemini-interactions": ["gemini-3-pro", "gemini-2.5-pro"],
}


def outcome(builder):
    request, edits, digest = builder.finish().write(is_hashed=True)
    return request, edits, builder.tokens(), builder.cut, builder.messages, digest


def spoil(value):
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, (dict, list)):
            spoil(item)
    value.clear()


def histories_of(messages, policy):
    plan = Plan(room=policy.budget)
    return Histories(ListedLog(messages), ReadyMessages(), policy, plan, reach=math.inf, summary=None)


def assert_warm_equals_cold(messages, policy, *, cut=None, stale=()):
    """Each reply has the digest of the request before it on record, but for those at the ``stale`` positions."""
    histories = histories_of(messages, policy)
    steps = histories.steps(Plan(histories.oldest_cut if cut is None else cut, policy.budget))
    warm, recorded, digest = histories.builder(), {}, ""
    for count, step in enumerate(steps, 1):
        new = {at: "stale" if at in stale else digest for at in step.sent.span}
        recorded |= new if policy.rules.binds_thinking else {}
        warm.settle(step.sent.messages)
        warm.add([step], new if policy.rules.binds_thinking else {})
        cold = histories.builder()
        cold.add(steps[:count], recorded)
        warm.settle()
        extended = outcome(warm.copy())

        assert extended == outcome(cold)
        digest = extended[-1]
        spoil(extended[0])  # A caller who changes a request must not harm the builder.


_turns = st.sampled_from([[user()], [says(stop_reason="stop")], [user(), says(), user()], [system("Be brief.")]])


@each_format
@given(st.lists(st.one_of(nearly_tidy_step(), logs(), linked_items(), _turns), min_size=2, max_size=8), st.data())
def test_a_builder_that_is_extended_gives_the_request_of_a_new_one(format, runs, data):
    messages = [message for run in runs for message in run]
    policy = Policy(
        data.draw(st.sampled_from([None, 400])),
        format,
        model=data.draw(st.sampled_from([None, *MODELS.get(format, ())])),
        tools=data.draw(st.sampled_from([None, [recall_tool(format)]])),
        keep_outputs=data.draw(st.sampled_from([None, None, 1])),
    )
    starts = [step.sent.span.start for step in histories_of(messages, policy).steps(whole(messages, policy))]
    cut = data.draw(st.sampled_from([None, *starts[1:3]]))
    stale = data.draw(st.sets(st.integers(0, len(messages)), max_size=2))

    assert_warm_equals_cold(messages, policy, cut=cut, stale=stale)


def whole(messages, policy):
    return Plan(histories_of(messages, policy).oldest_cut, policy.budget)


@pytest.mark.slow
@each_format
@given(logs(), st.sampled_from([None, 600, 1500]))
def test_the_digest_that_is_made_while_writing_is_that_of_the_messages(new_chat, format, messages, budget):
    chat, policy = new_chat(), Policy(budget, format)
    chat.append(messages)
    with suppress(BudgetTooSmall):
        assert chat.prepare(policy)._record.digest == with_digest(chat.window(policy))._record.digest != ""


TALK = [user(), says(stop_reason="stop"), user(), calls("t"), answer("t"), says(stop_reason="stop")]
SEARCH = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "s", "content": []}
NAMES_A_TOOL = claude.result("a", [{"type": "tool_reference", "tool_name": "weigh"}])
DEFINES_IT = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": "weigh"}}}
MARKED = {"type": "text", "text": "Go on.", "cache_control": {"type": "ephemeral"}}
PLAIN_REASONING = {
    "type": "reasoning",
    "id": "rs_1",
    "summary": [],
    "content": [{"type": "reasoning_text", "text": "Hm"}],
}
CLAUDES_STEP = [claude.says(claude.call("b")), claude.user(claude.result("b"))]
OPENAIS_STEP = [responses.call("b"), responses.result("b")]
OPEN_SEARCH = [claude.user(), claude.says(SEARCH, claude.call("a")), claude.user(claude.result("a")), *CLAUDES_STEP]

CHANGES_OF_WHAT_WAS_SENT = {
    "the user abandons a server's tool": ("anthropic", [*OPEN_SEARCH, claude.says(claude.text()), claude.user()]),
    "a tool is defined after it was named": (
        "anthropic",
        [
            *(claude.user(), claude.says(claude.call("a")), claude.user(NAMES_A_TOOL), *CLAUDES_STEP),
            *({"role": "system", "content": [DEFINES_IT]}, claude.says(claude.text())),
        ],
    ),
    "a fifth cache mark": ("anthropic", [claude.user(MARKED), claude.says(claude.text())] * 7),
    "a fifth cache point": (
        "bedrock",
        [
            {"role": "user", "content": [{"text": "Go on."}, {"cachePoint": {"type": "default"}}]},
            {"role": "assistant", "content": [{"text": "Yes."}]},
        ]
        * 7,
    ),
    "the turn of plain reasoning ends": (
        "openai-responses",
        [
            responses.user(),
            PLAIN_REASONING,
            responses.call("a"),
            responses.result("a"),
            *OPENAIS_STEP,
            responses.user(),
        ],
    ),
}


@pytest.mark.parametrize("name", CHANGES_OF_WHAT_WAS_SENT)
def test_a_step_that_changes_what_was_sent_before_it_is_heeded(name):
    format, history = CHANGES_OF_WHAT_WAS_SENT[name]

    assert_warm_equals_cold(formats.read(format, history), Policy(None, format, tools=[recall_tool(format)]))


@pytest.mark.parametrize(
    ("format", "history"),
    [
        ("anthropic", [*OPEN_SEARCH, claude.user(), *CLAUDES_STEP * 2, claude.says(FOUND)]),
        (
            "openai-responses",
            [responses.user(), responses.APPROVAL_REQUEST, responses.user(), *OPENAIS_STEP * 2, responses.APPROVAL],
        ),
    ],
    ids=["a server tool's result", "an approval"],
)
def test_an_answer_that_comes_too_late_to_join_its_step_is_heeded(format, history, monkeypatch):
    monkeypatch.setattr("store.window.steps.FARTHEST_LINK", 1)

    assert_warm_equals_cold(formats.read(format, history), Policy(None, format))


@pytest.mark.parametrize("format", [*MODELS, "langchain"])
@pytest.mark.parametrize("limits", [Limits(images=4, request_bytes=10**9), Limits(images=99, request_bytes=5_000)])
def test_files_are_given_up_alike_in_a_builder_that_is_extended(format, limits, monkeypatch):
    policy = Policy(None, format, slack=0.5)
    monkeypatch.setattr(type(policy.rules), "limits", limits)
    image = InlineData("image/png", png().data + bytes(400))
    messages = [*TALK, *[Message("user", [image, pdf()]), says(stop_reason="stop")] * 9]

    assert "over-limit" in {edit.kind for edit in histories_of(messages, policy).best().request.edits()}
    assert_warm_equals_cold(messages, policy)


@pytest.mark.parametrize("format", ["anthropic", "bedrock", "openai-chat"])
def test_replies_that_broke_off_are_followed_by_the_same_words_in_a_builder_that_is_extended(format):
    cut_off = says("It is in ", stop_reason="max_tokens")
    messages = [*TALK, *[Message("user", "Go on."), cut_off, cut_off, says(stop_reason="stop")] * 2]

    assert_warm_equals_cold(messages, Policy(None, format, model="anthropic.claude-opus-4-7"))


@by_topic
@pytest.mark.parametrize("provider", MODELS)
def test_providers_own_histories_fold_alike_when_they_follow_each_other(traffic, provider):
    cases = traffic.cases(provider)
    for first in range(0, len(cases), 4):
        bodies = [body for case in cases[first : first + 4] for body in (case["request"], case["response"]) if body]
        messages = [message for body in bodies for message in formats.read(provider, body)]

        assert_warm_equals_cold(messages, Policy(None, provider, tools=[recall_tool(provider)]))


@each_format
def test_a_step_costs_the_same_work_however_many_came_before(format, monkeypatch):
    policy = Policy(None, format)
    messages = spelled_in(format, task(60))
    histories = histories_of(messages, policy)
    builder, work = histories.builder(), []
    mend, write = policy.rules.mend_request, policy.codec.write_message

    def mending(sent, prefix, edits):
        work[-1] += len(sent)
        return mend(sent, prefix, edits)

    def writing(message):
        work[-1] += 1
        return write(message)

    monkeypatch.setattr(policy.rules, "mend_request", mending)
    monkeypatch.setattr(policy.codec, "write_message", writing)
    for step in histories.steps(whole(messages, policy)):
        work.append(0)
        builder.add([step], {})
        builder.settle()
        outcome(builder.copy())

    assert len(work) > 60 and 0 < work[-1] == work[5] < 20
