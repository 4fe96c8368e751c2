"""What a provider links together is kept or cut together."""

import json

import pytest

from store import formats
from tests.made_up import anthropic as claude
from tests.made_up.openai_responses import APPROVAL, APPROVAL_REQUEST, call, compaction, result, says, thinks, user
from tests.samples import prose
from tests.windows.sweeping import at_every_budget, of_type, sent

RESPONSES = "openai-responses"
BY_CODE = {"caller": {"type": "code_execution_20260120", "tool_id": "code"}}
HOSTED = {"execution": "server", "call_id": None}


def program(name):
    """A program that makes two calls, one after the other."""
    by = {"caller": {"type": "program", "caller_id": name}}
    return [
        {"type": "program", "id": f"p_{name}", "call_id": name, "code": prose(30), "fingerprint": "f"},
        *({**item, **by} for id in (name + "1", name + "2") for item in (call(id), result(id))),
        {"type": "program_output", "id": f"o_{name}", "call_id": name, "result": "640", "status": "completed"},
    ]


GROUPS = {
    "approval": (RESPONSES, [APPROVAL_REQUEST, APPROVAL]),
    "program": (RESPONSES, program("a")),
    "search": (
        RESPONSES,
        [
            {"type": "tool_search_call", "id": "ts_1", "arguments": {"paths": [prose(30)]}, **HOSTED},
            {"type": "tool_search_output", "id": "ts_2", "tools": [], **HOSTED},
        ],
    ),
    "code": (
        "anthropic",
        [
            claude.says(claude.server_call("code", "code_execution", code=prose(30)), claude.call("a", **BY_CODE)),
            claude.user(claude.result("a")),
            claude.says(claude.call("b", **BY_CODE)),
            claude.user(claude.result("b")),
            claude.says({"type": "code_execution_tool_result", "tool_use_id": "code", "content": {"stdout": "3"}}),
        ],
    ),
}


@pytest.mark.parametrize("name", GROUPS)
def test_linked_items_are_sent_all_or_not_at_all(chat, name):
    format, group = GROUPS[name]
    chat.append([user(), *group, user("And then?")], format=format)

    histories = [request.get("input") or request["messages"] for request in at_every_budget(chat, format)]

    assert {sum(item in history for item in group) for history in histories} == {0, len(group)}


def test_a_prune_keeps_linked_items_together(new_chat):
    left = set()
    for budget in range(30, 400, 20):
        chat = new_chat()
        chat.append([user(), *program("a"), user("And then?")], format=RESPONSES)
        chat.prune(budget)
        left.add(sum(message.role != "user" for message in chat.messages()))

    assert left == {0, 6}


def test_a_run_of_programs_is_cut_between_them(chat):
    items = [user()]
    for name in "abcdefgh":  # Each reply ends one program and starts the next.
        items[-1:] = [thinks(name), items[-1]] if name != "a" else items[-1:]
        items += program(name)
    chat.append(items, format=RESPONSES)

    window = chat.window(700, format=RESPONSES)

    assert 0 < len(of_type("program_output", window.request)) < 8
    assert "shortened" not in [edit.kind for edit in window.edits]


def test_a_call_that_is_lost_between_linked_replies_is_answered_in_its_place():
    first, _, *others = GROUPS["code"][1]
    request = claude.request(claude.user(), first, claude.user(claude.result("gone")), *others)

    assert "No result was recorded" in json.dumps(sent("anthropic", request)["messages"][2])


@pytest.mark.parametrize("name", GROUPS)
def test_what_names_a_missing_item_is_mended(name):
    format, group = GROUPS[name]

    request = sent(format, [user(), *group[2 if name == "code" else 1 :], user("And then?")])

    assert not any(word in json.dumps(request) for word in ("caller", "approval", "search_output", "program"))


def test_a_server_call_is_not_answered_by_an_earlier_result_with_its_id():
    first, again = claude.says(claude.server_call("s"), claude.searched("s")), claude.says(claude.server_call("s"))

    request = sent("anthropic", [claude.user(), first, claude.user(), again, claude.user()])

    assert len(of_type("server_tool_use", request)) == 1


@pytest.mark.parametrize("after", [[], [user("Later.")]])
def test_a_request_for_approval_that_nobody_decided_is_denied(after):
    request = sent(RESPONSES, [user(), thinks(1), APPROVAL_REQUEST, *after])

    assert [item["approve"] for item in of_type("mcp_approval_response", request)] == [False]
    assert request["input"][1:3] == [thinks(1), APPROVAL_REQUEST]


OPEN_CALLS = {
    RESPONSES: [user(), call("a", **{"async": True}), user(prose(80)), says(1), result("a", "Cold.")],
    "anthropic": [
        claude.user(),
        claude.says(claude.call("a")),
        claude.user(claude.result("a", "Weighing.", status="running")),
        claude.says(claude.text(prose(80))),
        claude.user(claude.result("a", "Cold.", status="completed")),
    ],
}


@pytest.mark.parametrize("format", OPEN_CALLS)
def test_the_output_for_an_open_call_goes_as_it_is_unless_the_call_is_cut_off(db, format):
    chat = db.conversation("c")
    for entry in OPEN_CALLS[format]:
        assert [one.status for one in chat.tool_calls()] in ([], ["pending"])
        chat.append(entry, format=format)

    smallest, *_, whole = at_every_budget(chat, format)

    assert [*whole.values()] == [OPEN_CALLS[format]]
    assert "not the user's words" in json.dumps(smallest) and "Cold." in json.dumps(smallest)
    assert (chat.tool_call("a").output.output, db.check()) == ("Cold.", [])


@pytest.mark.parametrize("target", ["openai-chat", "gemini", "anthropic", RESPONSES])
@pytest.mark.parametrize("format", OPEN_CALLS)
def test_an_open_call_crosses_with_its_last_output(format, target):
    assert "Cold." in json.dumps(sent(format, OPEN_CALLS[format], target))


def test_a_last_result_is_quoted_where_it_would_follow_the_users_words():
    *running, last = OPEN_CALLS["anthropic"]

    assert len(of_type("tool_result", sent("anthropic", [*running, claude.user(), last]))) == 1


def test_what_a_compaction_retained_outlasts_a_cut_and_a_prune(chat):
    kept = [user("Never open the kiln hot."), compaction("cmp_1")]
    chat.append([user(), says(1)], format=RESPONSES)
    chat.append({"object": "response.compaction", "output": kept}, format=RESPONSES)
    chat.append([one for n in range(2, 30) for one in (user(prose(40)), says(n))], format=RESPONSES)

    window = chat.window(600, format=RESPONSES)
    chat.prune(600)

    assert window.cut > 4 and window.request["input"][:2] == kept
    assert formats.write(RESPONSES, chat.messages())["input"][:3] == [user(), *kept]


def test_a_compaction_replaces_the_reply_that_it_directly_follows():
    summary = claude.says({"type": "compaction", "content": "A swarm left.", "signature": "c2ln"})
    log = [claude.user(), claude.says(claude.thinks(), claude.text()), summary, claude.user()]

    assert sent("anthropic", log)["messages"] == log[2:]


def test_an_item_that_loses_its_program_leaves_no_empty_reply_for_its_images(chat):
    images = [{"type": "image", "url": "https://example.com/plot.png"}]
    run = {"type": "code_interpreter_call", "id": "ci_1", "outputs": images, "caller": {"caller_id": "gone"}}
    chat.append([user(), {"output": [run]}, user("And then?")], format=RESPONSES)

    assert {item["role"] for item in chat.window(None, format=RESPONSES).request["input"]} == {"user"}
