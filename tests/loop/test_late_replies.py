"""A reply that loses a race is kept as a branch."""

import asyncio

import pytest

from harness.scripted import response
from harness.scripted_streams import events
from store import AsyncStore, Conflict, Policy, Text, ToolCall
from tests.samples import answer, says, user

POLICY = Policy(500, "anthropic", system="Be brief.")


def losing_to(meanwhile, part):
    def call(**request):
        meanwhile()
        return response("anthropic", part)

    return call


@pytest.mark.parametrize("is_awaited", [False, True])
def test_it_keeps_its_record_its_calls_and_its_cost_and_leaves_the_winner_alone(db, target, is_awaited):
    chat = db.conversation("c", owner="ann")
    chat.append(user())
    call = losing_to(lambda: chat.append(user("Hello?")), ToolCall("PAID", {}, "a"))

    async def awaited():
        async with AsyncStore(target) as other:
            await other.conversation("c", owner="ann").send(POLICY, call)

    with pytest.raises(Conflict, match="kept as a branch") as raised:
        asyncio.run(awaited()) if is_awaited else chat.send(POLICY, call)

    winner, late = chat.branches(1)
    assert (winner.message, late.message.tool_calls()[0].name) == (user("Hello?"), "PAID") and late.id in str(
        raised.value
    )
    assert (chat.messages(), chat.info().version, chat.tool_calls()) == ([user(), user("Hello?")], 2, [])
    assert (db.usage(owner="ann")[0].requests, db.check()) == (1, [])
    chat.switch(late.id)
    chat.append(answer("a"))
    assert chat.seen(1).exact and chat.tool_calls()[0].status == "ok" and db.check() == []


def test_it_follows_its_question_to_a_branch(chat):
    chat.append([user(), says(), user("And now?")])
    question = chat.entry(2).id

    with pytest.raises(Conflict) as raised:
        chat.send(POLICY, losing_to(lambda: chat.append(user("Edited"), at=0, keep=True), Text("PAID")))

    chat.switch(str(raised.value).split("'")[-2])
    assert [entry.id for entry in chat.entries()][2] == question and chat.messages()[3].text() == "PAID"


@pytest.mark.parametrize("removal", ["pop", "delete"])
def test_nothing_is_stored_if_its_question_is_gone(db, sql, removal):
    chat = db.conversation("c")
    chat.append(user())

    with pytest.raises(Conflict, match="was not appended"):
        chat.send(POLICY, losing_to(lambda: (getattr(chat, removal)(), chat.append(user())), Text("PAID")))
    assert "PAID" not in repr(sql("SELECT body FROM store_parts"))


@pytest.mark.parametrize("way", ["send", "stream"])
@pytest.mark.parametrize(
    "change",
    [lambda chat: chat.redact("sk-123"), lambda chat: chat.append(user("Anew."), at=0)],
    ids=["redact", "edit"],
)
def test_a_reply_to_what_is_gone_is_billed_but_not_stored(db, sql, change, way):
    def call(**request):
        change(chat)
        return (
            response("anthropic", Text("It is sk-123."), 77) if way == "send" else events("anthropic", ["sk-123"], 77)
        )

    chat = db.conversation("c")
    chat.append(user("My key is sk-123."))
    with pytest.raises(Conflict) as raised:
        list(getattr(chat, way)(Policy(500, "anthropic"), call))

    assert "sk-123" in str(raised.value.response) and "sk-123" not in str(sql("SELECT body FROM store_parts"))
    assert db.usage()[0].input_tokens == 77
    chat.send(Policy(500, "anthropic"), lambda **request: response("anthropic", Text("Noted.")))
    chat.fork("copy").send(Policy(500, "anthropic"), lambda **request: response("anthropic", Text("Noted.")))


def test_a_reply_that_names_no_model_gets_that_of_its_window(chat):
    chat.append(user())
    chat.append([says(), user()], window=chat.window(Policy(500, "bedrock", model="amazon.nova-pro-v1:0")))

    assert [message.model for message in chat.messages()] == [None, "amazon.nova-pro-v1:0", None]
