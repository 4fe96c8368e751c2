"""A change of the tools or of a setting holds from its place on, so it must outlast a cut."""

import json

import pytest

from store import fit
from tests.made_up.openai_responses import APPROVAL, APPROVAL_REQUEST, compaction, user
from tests.rules import violations
from tests.samples import prose

RESPONSES = "openai-responses"
TALK = [one for n in range(20) for one in ({"role": "assistant", "content": prose(40, n)}, user(prose(40)))]


def tool_change(kind, name="fire"):
    return {"role": "system", "content": [{"type": kind, "tool": {"type": "tool_reference", "name": name}}]}


def update(**settings):
    return {"type": "configuration_update", **settings}


CHANGES = {
    "tool_removal": ("anthropic", tool_change("tool_removal")),
    "output_config": ("anthropic", {"role": "system", "content": [], "output_config": {"effort": "low"}}),
    "additional_tools": (RESPONSES, {"type": "additional_tools", "role": "developer", "tools": [{"name": "fire"}]}),
    "configuration_update": (RESPONSES, update(reasoning={"effort": "low"})),
}
each_change = pytest.mark.parametrize("name", CHANGES)


def history(chat, format, **options):
    window = chat.window(500, format=format, **options)
    assert violations(format, window.request) == []
    assert window.request == fit(chat.messages(), 500, format=format, **options).request
    return window.request.get("input") or window.request["messages"]


@each_change
@pytest.mark.parametrize("before", [[], [user()]], ids=["first", "later"])
def test_a_change_outlasts_a_cut_an_unpin_and_a_prune(chat, name, before):
    format, change = CHANGES[name]
    chat.append([*before, change, *TALK], format=format)
    assert history(chat, format, system="Be brief.").count(change) == 1

    chat.pin(len(before))
    chat.unpin(len(before))
    assert chat.prune(500) > 0

    pruned = chat.window(500, format=format).request
    assert change in (pruned.get("input") or pruned["messages"]) and violations(format, pruned) == []


@each_change
def test_another_provider_gets_nothing_for_a_change(chat, name):
    format, change = CHANGES[name]
    chat.append([user(), change, *TALK[:2]], format=format)

    assert len(history(chat, "openai-chat")) == 3


@pytest.mark.parametrize(
    ("format", "changes", "kept"),
    [
        (RESPONSES, [update(reasoning={"effort": effort}) for effort in ("low", "high")], [1]),
        (RESPONSES, [update(reasoning={"effort": "low"}, text={"format": {}}), update(text={"format": None})], [0, 1]),
        (RESPONSES, [update(tools={"add": [{"name": name}]}) for name in "ab"], [0, 1]),
        (
            "anthropic",
            [tool_change("tool_addition"), tool_change("tool_addition", "b"), tool_change("tool_removal")],
            [1, 2],
        ),
    ],
)
def test_a_change_is_left_out_once_later_ones_have_replaced_it(chat, format, changes, kept):
    chat.append([user(), *changes, *TALK], format=format)

    assert [one for one in history(chat, format) if one in changes] == [changes[at] for at in kept]


def test_bedrocks_change_of_tools_outlasts_a_cut(chat):
    change = {"role": "system", "content": [{"toolRemoval": {"tool": {"name": "fire"}}}]}
    chat.append(user(), format=RESPONSES)
    chat.append(change, format="bedrock")
    chat.append(TALK, format=RESPONSES)

    sent = history(chat, "bedrock")

    assert change in sent and len(sent) < 20


def test_a_change_from_before_a_compaction_repeats_nothing_that_was_retained(chat):
    chat.append([user(), CHANGES["configuration_update"][1], *TALK], format=RESPONSES)
    chat.append({"object": "response.compaction", "output": [user("Kept."), compaction("cmp_1")]}, format=RESPONSES)

    sent = json.dumps(history(chat, RESPONSES))

    assert [sent.count(word) for word in ("configuration_update", "Kept.", "cmp_1")] == [1, 1, 1]


@pytest.mark.parametrize("position", [1, 2])
def test_a_pin_keeps_what_is_linked_to_its_message(chat, position):
    chat.append([user(), APPROVAL_REQUEST, APPROVAL, *TALK], format=RESPONSES)
    chat.pin(position)

    assert history(chat, RESPONSES, keep_user=0)[:2] == [APPROVAL_REQUEST, APPROVAL]
