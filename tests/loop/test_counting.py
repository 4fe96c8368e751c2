"""Guarantee 11: the model picks the rates, and hidden costs count."""

import pytest

from harness.billed import against_bills
from harness.token_accuracy import median_error
from store import InlineData, Message, Policy, Reasoning, Text, fit, formats, recall_tool
from tests.samples import pdf, png, user

WEATHER = {"name": "weather", "description": "The weather in a city."}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def count(messages, format, model, **options):
    return fit(messages, Policy(None, format, model=model, **options)).tokens


def test_the_count_is_near_what_providers_billed():
    ratios = against_bills()

    assert len(ratios["text", "first"]) > 50
    assert median_error(ratios["text", "first"]) <= 0.20
    assert median_error(ratios["text", "later"]) <= 0.04


@pytest.mark.parametrize(("model", "prompt"), [("claude-sonnet-4-0", 315), ("claude-haiku-4-5-20251001", 495)])
def test_anthropics_prompt_for_tools_is_counted(model, prompt):
    asked, tools = [Message("user", "Is it raining?")], [WEATHER | {"input_schema": SCHEMA}]

    elsewhere = count(asked, "anthropic", "a-model-of-another-server", tools=tools)

    assert count(asked, "anthropic", model, tools=tools) == elsewhere + prompt


def test_a_description_counts_in_full_where_the_schemas_keywords_do_not():
    asked, words = [Message("user", "Is it raining?")], "The weather in a city, by the hour. " * 50
    short, long = ({"type": "function", **WEATHER, "description": one, "parameters": SCHEMA} for one in ("", words))

    counts = [count(asked, "openai-responses", "gpt-4o", tools=[tool]) for tool in (short, long)]

    assert counts[0] < count(asked, "openai-responses", "qwen3", tools=[short])
    assert counts[1] - counts[0] == pytest.approx(Text(words).estimated_tokens(), rel=0.02)


@pytest.mark.parametrize(
    ("format", "file", "cheaper", "dearer", "times"),
    [
        ("gemini", pdf(4), "gemini-2.5-flash", "gemini-3-flash-preview", 2),
        ("gemini", png(), "gemini-2.5-flash", "gemini-3-flash-preview", 4),
        ("openai-chat", png(), "gpt-4o", "gpt-4o-mini", 30),
        ("anthropic", png(2400, 1400), "claude-sonnet-4-5", "claude-opus-5", 2),
    ],
    ids=["pages", "small image", "mini", "large image"],
)
def test_the_model_picks_the_rates_of_files(format, file, cheaper, dearer, times):
    assert isinstance(file, InlineData)
    shown = [Message("user", [file])]

    assert count(shown, format, dearer) > times * count(shown, format, cheaper)


@pytest.mark.parametrize(
    ("format", "forgets", "remembers"),
    [("anthropic", "claude-sonnet-4-5", "claude-sonnet-4-6"), ("openai-responses", "gpt-5", "gpt-5.6")],
)
def test_reasoning_of_an_earlier_turn_counts_only_where_the_model_reads_it(format, forgets, remembers):
    thought = "Let me think about the rain. " * 200
    reply = {
        "anthropic": [{"role": "assistant", "content": [
            {"type": "thinking", "thinking": thought, "signature": "c2ln"}, {"type": "text", "text": "Yes."},
        ]}],
        "openai-responses": [
            {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "A" * 9000},
            {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed",
             "content": [{"type": "output_text", "text": "Yes.", "annotations": []}]},
        ],
    }[format]  # fmt: skip
    turn = [Message("user", "Is it raining?"), *formats.read(format, reply)]
    later = [*turn, Message("user", "And now?")]

    assert any(type(part) is Reasoning for message in turn for part in message.content)
    assert count(later, format, forgets) < 100 < 1_000 < count(later, format, remembers)
    assert count(turn, format, forgets) == count(turn, format, remembers)


def test_only_claude_is_charged_for_anthropics_hidden_tool_prompt():
    def tokens(model):
        return fit([user()], Policy(2000, "anthropic", model=model, tools=[recall_tool("anthropic")])).tokens

    assert tokens("claude-sonnet-4-5") == tokens(None) > tokens("qwen3") + 400
