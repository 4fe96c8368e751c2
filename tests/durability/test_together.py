"""Tools, files, the ledger, search and the kept window in one agent, and what each way of removing leaves of them."""

import io

import pytest

from harness.scripted import response
from store import EVERYONE, Conflict, Message, NotFound, Policy, Store, Text, ToolCall, fit
from store.database.schema import metadata
from tests.rules import violations
from tests.samples import png, prose, says, user

SECRET, PHOTO = "zebra4711", png(noise=True)


class Overloaded(Exception):
    status_code = 529


class Agent:
    """Its model fails once, and then searches its past, takes a photo, asks for a refund and ends."""

    def __init__(self, format="anthropic"):
        def photograph() -> list:
            return [Text(f"Tag {SECRET}."), PHOTO]

        def refund(tag: str) -> str:
            self.refunds.append(tag)
            return "Paid."

        self.format, self.refunds, self.requests = format, [], []
        self.policy = Policy(
            3_000, format, model="m", tools=[photograph, refund], ask={"refund"}, recall="owner", bring_back=0.2
        )
        self._script = [
            Overloaded(),
            ToolCall("recall_conversations", {"query": "tag"}, "a"),
            ToolCall("photograph", {}, "b"),
            ToolCall("refund", {"tag": SECRET}, "c"),
            Text("Refunded."),
        ]

    def model(self, **request):
        assert violations(self.format, request) == []
        self.requests.append(request)
        if isinstance(said := self._script.pop(0), Exception):
            raise said
        return response(self.format, said)

    def run(self, chat):
        while (state := chat.run_tools(self.policy)) == "ready":
            chat.send(self.policy, self.model)
        return state


def waiting_for_approval(db, agent):
    db.conversation("bob's", owner="bob").append(Message("user", [Text("My tag is okapi9."), PHOTO]))
    db.conversation("earlier", owner="ann").append(Message("user", [Text(f"My tag is {SECRET}."), PHOTO]))
    chat = db.conversation("c", owner="ann")
    small_talk = [message for day in range(40) for message in (user(f"Plan day {day}."), says(prose(60, day)))]
    chat.append([user("Hello."), says("Hello."), user("Go on."), says(f"The suitcase is {SECRET}."), *small_talk])
    chat.append(user("Refund the suitcase."))
    with pytest.raises(Overloaded):
        agent.run(chat)
    assert agent.run(chat) == "waiting"
    return chat, chat.tool_calls(status="waiting")[0]


def archive(db):
    db.export(file := io.StringIO())
    return file.getvalue()


@pytest.mark.parametrize("format", ["anthropic", pytest.param("openai-responses", marks=pytest.mark.slow)])
def test_one_worker_finishes_what_another_began(db, target, sql, format):
    db.enable_search()
    chat, call = waiting_for_approval(db, agent := Agent(format))

    with Store(target, owner=EVERYONE) as other:
        other.for_owner("ann").conversation("c").decide(call.token, True, by="dee")
        assert agent.run(other.for_owner("ann").conversation("c")) == "done"
        cold = other.conversation("c").window(agent.policy)

    assert (agent.run(chat), agent.refunds, chat.window(agent.policy).request) == ("done", [SECRET], cold.request)
    assert [call.status for call in chat.tool_calls()] == ["ok"] * 3
    assert SECRET in chat.tool_call("a").output.output and "okapi9" not in str(agent.requests)
    assert all(f"The suitcase is {SECRET}" in str(request) for request in agent.requests)
    requests = db.requests(conversation="c", limit=5)[::-1]
    assert [bool(request.error) for request in requests] == [True, False, False, False, False]
    assert [request.cache_miss for request in requests[2:]] == [None] * 3
    for request, sent in zip(requests[1:], agent.requests[1:], strict=True):
        seen = chat.seen(request.position)
        assert seen.exact and seen.request.items() <= sent.items()
    assert len(sql("SELECT 1 FROM store_files")) == 2 and db.check() == []


def test_a_redaction_reaches_all_of_it_and_ends_the_approval(db):
    db.enable_search()
    chat, call = waiting_for_approval(db, agent := Agent())
    fork = chat.fork("fork")
    chat.decide(call, True, by="dee", reason=f"It is {SECRET}.")
    assert SECRET in str(chat.window(agent.policy).request)

    db.redact(SECRET, owner="ann")

    assert SECRET not in archive(db) and db.search(SECRET) == []
    assert SECRET not in str([one.window(agent.policy).request for one in (chat, fork)])
    with pytest.raises(Conflict):
        chat.claim(call)
    assert (agent.run(chat), agent.run(fork), agent.refunds, db.check()) == ("waiting", "waiting", [], [])


def test_neither_a_fork_nor_an_archive_spends_an_approval_again(db, tmp_path):
    chat, call = waiting_for_approval(db, agent := Agent())
    chat.decide(call, True)
    fork = chat.fork("fork")
    db.export(tmp_path / "all.jsonl")

    with Store(":memory:", owner=EVERYONE) as restored:
        restored.import_file(tmp_path / "all.jsonl")
        for copy in (fork, restored.conversation("c")):
            assert (copy.run_tools(agent.policy), agent.refunds) == ("ready", [])
            assert "unknown" in str(copy.window(agent.policy).request["messages"][-1])
        assert restored.requests() == db.requests() and restored.check() == []
    assert (agent.run(chat), agent.refunds) == ("done", [SECRET])


def test_a_branch_keeps_its_approval_and_its_photo(db, sql):
    chat, call = waiting_for_approval(db, agent := Agent())
    db.conversation("earlier").delete()
    chat.decide(call, True)
    before, leaf = chat.window(agent.policy).request, chat.entry(call.position).id

    chat.append(user("No, wait."), at=chat.tool_call("a").position - 1, keep=True)
    assert chat.window(agent.policy).request == fit(chat.messages(), agent.policy).request
    chat.switch(leaf)

    assert chat.window(agent.policy).request == before
    assert (agent.run(chat), agent.refunds, db.check()) == ("done", [SECRET], [])
    spent = db.usage(owner="ann")
    chat.delete()
    assert (sql("SELECT owner FROM store_files"), db.usage(owner="ann")) == ([("bob",)], spent)


def test_an_erasure_leaves_no_row_of_the_owners_in_any_table(db, sql):
    db.enable_search()
    chat, call = waiting_for_approval(db, agent := Agent())
    chat.fork("fork").delete()

    assert db.erase(owner="ann") == 2

    for write in (lambda: chat.decide(call, True), lambda: chat.append(user())):
        with pytest.raises(NotFound):
            write()
    assert SECRET not in str(db.conversation("c", owner="ann").window(agent.policy).request)
    assert db.conversation("bob's").messages()[0].content[1] == PHOTO
    db.erase(owner="bob")
    assert [name for name in metadata.tables if sql(f"SELECT 1 FROM {name}")] == []
