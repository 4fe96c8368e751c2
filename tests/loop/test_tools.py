"""`run_tools`, blocking and awaited."""

import asyncio
import dataclasses
import functools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.scripted import response
from store import (
    AsyncStore,
    Conflict,
    InvalidArgument,
    Message,
    NotFound,
    Policy,
    Text,
    ToolCall,
    ToolError,
    ToolOutput,
    fit,
)
from store.formats.registry import PROVIDERS
from tests.rules import violations
from tests.samples import png, prose, says, user


class Bank:
    def __init__(self):
        self.paid, self.has_begun, self.may_end = [], threading.Event(), threading.Event()
        self.may_end.set()

    def refund(self, euros: int) -> str:
        """Pay the customer back."""
        self.paid.append(euros)
        self.has_begun.set()
        assert self.may_end.wait(10)
        return f"Paid {euros}."


@pytest.fixture
def bank():
    return Bank()


@pytest.fixture
def policy(bank):
    return Policy(4000, "anthropic", tools=[bank.refund])


@pytest.fixture
def chat(db):
    chat = db.conversation("c")
    chat.append(user())
    return chat


@pytest.fixture(params=["blocking", "awaited"])
def run(request, db):
    def awaited(chat, policy, **options):
        return asyncio.run(AsyncStore(db).conversation(chat.id).run_tools(policy, **options))

    return awaited if request.param == "awaited" else lambda chat, policy, **options: chat.run_tools(policy, **options)


def asks(*euros, ids=True):
    return Message("assistant", [ToolCall("refund", {"euros": n}, f"r{n}" if ids else None) for n in euros])


def model(said):
    return lambda **request: response("anthropic", said)


def told(chat, policy):
    parts = [part for message in chat.window(policy).messages for part in message.content]
    return [part.output for part in parts if isinstance(part, ToolOutput)]


def statuses(chat):
    return [one.status for one in chat.tool_calls()]


@pytest.fixture
def under_way(db, bank, policy):
    """Starts another worker, whose tool has begun and goes on until the function that this returns is called."""
    with ThreadPoolExecutor(1) as thread:

        def start(**options):
            bank.may_end.clear()
            running = thread.submit(db.conversation("c").run_tools, policy, **options)
            assert bank.has_begun.wait(10)
            return lambda: (bank.may_end.set(), running.result())[1]

        yield start
        bank.may_end.set()


def test_the_whole_loop(db, bank, policy):
    chat, replies = db.conversation("c"), iter([ToolCall("refund", {"euros": 40}, "r"), Text("Done.")])
    assert chat.run_tools(policy) == "done"
    chat.append(user())
    while chat.run_tools(policy) == "ready":
        chat.send(policy, model(next(replies)), model="m")

    assert (bank.paid, told(chat, policy), chat.messages()[-1].text()) == ([40], ["Paid 40."], "Done.")
    assert db.check() == []


@pytest.mark.parametrize("way", ["send", "append", "no window"])
@pytest.mark.parametrize("approve", [True, False])
def test_a_tool_that_needs_approval_waits_for_it(chat, bank, run, way, approve):
    policy, reply = Policy(4000, "anthropic", tools=[bank.refund], ask={"refund"}), asks(40)
    if way == "send":
        chat.send(policy, model(reply.content[0]), model="m")
    else:
        chat.append(reply, window=chat.window(policy) if way == "append" else None)

    assert way == "no window" or statuses(chat) == ["waiting"]
    assert (run(chat, policy), statuses(chat), bank.paid) == ("waiting", ["waiting"], [])
    chat.decide(chat.tool_call("r40"), approve, reason="It was paid in May.")
    assert (run(chat, policy), run(chat, policy), bank.paid) == ("ready", "ready", [40] * approve)
    assert ("Paid 40." if approve else "It was paid in May.") in told(chat, policy)[0]


@pytest.mark.parametrize("later", [user("No, cancel that."), says()])
def test_a_call_that_was_overtaken_is_void(chat, bank, policy, run, later):
    chat.append([Message("assistant", asks(40).content, stop_reason="tool_use"), later])

    assert run(chat, policy) == ("ready" if later.role == "user" else "done")
    assert (statuses(chat), bank.paid) == (["void"], [])


@pytest.mark.parametrize(("stop", "then"), [("max_tokens", "done"), ("interrupted", "done"), ("pause_turn", "ready")])
def test_a_reply_that_did_not_finish(chat, bank, policy, stop, then):
    chat.append(Message("assistant", asks(40).content if then == "done" else "Searching.", stop_reason=stop))

    assert (chat.run_tools(policy), bank.paid) == (then, [])


@pytest.mark.parametrize("id", [None, "same"])
def test_outputs_stay_with_their_calls_in_whatever_order_they_end(db, chat, run, id):
    def slow(n: int) -> str:
        while len(db.conversation("c").tool_calls(status="ok")) < 2 - n:
            time.sleep(0.005)
        return f"out{n}"

    chat.append(Message("assistant", [ToolCall("slow", {"n": n}, id) for n in range(3)]))
    assert run(chat, Policy(4000, tools=[slow])) == "ready"

    assert [message.content[0].output for message in chat.messages(start=2)] == ["out2", "out1", "out0"]
    chat.replace(2, Message("tool", [ToolOutput("slow", "out2", None, id)]))
    assert db.check(repair=True) == []
    for one in (chat, chat.fork("copy")):
        assert [call.output.output for call in one.tool_calls()] == ["out0", "out1", "out2"]
    for format in PROVIDERS:
        request = chat.window(4000, format=format).request
        assert violations(format, request) == [] and "$skips" not in str(request)
        assert fit(chat.messages(), 4000, format=format).request == request
    assert told(chat, Policy(4000, "gemini")) == ["out0", "out1", "out2"]


def test_many_calls_all_run(chat, bank, policy):
    chat.append(asks(*range(70), ids=False))

    assert chat.run_tools(policy) == "ready" and sorted(bank.paid) == list(range(70))
    assert [one.output.output for one in chat.tool_calls()] == [f"Paid {n}." for n in range(70)]


def test_a_worker_waits_for_anothers_call_for_as_long_as_it_is_renewed(chat, bank, policy, run, under_way):
    chat.append(asks(40))
    finish = under_way(lost_after=0.2)
    threading.Timer(1.5, bank.may_end.set).start()

    assert (run(chat, policy, lost_after=1), told(chat, policy)) == ("ready", ["Paid 40."])
    assert (finish(), bank.paid) == ("ready", [40])


@pytest.mark.parametrize("repeatable", [(), ("refund",)])
@pytest.mark.parametrize("loss", ["crash", "fork", "rewind"])
def test_only_a_repeatable_call_runs_again_once_it_is_lost(chat, bank, run, loss, repeatable):
    policy = Policy(4000, "anthropic", tools=[bank.refund], repeatable=repeatable)
    chat.append(asks(40))
    if loss == "crash":
        chat.claim(chat.tool_call("r40"))
    else:
        chat.run_tools(policy)
        chat = chat.fork("copy", stop=2) if loss == "fork" else (chat.pop() and chat)
    bank.paid.clear()

    assert run(chat, policy, lost_after=0.05 if loss == "crash" else 30) == "ready"
    assert bank.paid == [40] * len(repeatable)
    assert ("Paid 40." if repeatable else "unknown") in told(chat, policy)[0]


def test_the_first_output_wins(chat, bank, under_way):
    chat.append(asks(40))
    finish = under_way()
    again = Policy(4000, tools=[bank.refund], repeatable={"refund"})

    assert chat.run_tools(again, functions={"refund": lambda euros: "Second."}, lost_after=0) == "ready"
    finish()
    assert [message.content[0].output for message in chat.messages(start=2)] == ["Second."]


def test_an_output_goes_to_the_branch_that_holds_its_call(db, chat, bank, policy, under_way):
    chat.append(asks(40, ids=False))
    finish, first = under_way(), chat.entry(1).id
    chat.append(asks(4000, ids=False), at=1, keep=True)
    chat.mark("m1p0", "waiting")

    assert (finish(), statuses(chat), len(chat.messages())) == ("waiting", ["waiting"], 2)
    assert [link.status for link in chat.overview().set_aside[0].calls.values()] == ["ok"]
    chat.switch(first)
    assert (chat.run_tools(policy), told(chat, policy), bank.paid, db.check()) == ("ready", ["Paid 40."], [40], [])


@pytest.mark.parametrize(
    ("change", "kind"),
    [(lambda c: c.delete(), NotFound), (lambda c: c.truncate(1), NotFound), (lambda c: c.redact("bag"), Conflict)],
)
def test_an_output_that_may_not_be_stored_comes_with_the_error(db, chat, under_way, change, kind):
    chat.append(asks(40))
    finish = under_way()
    change(chat)
    before = db.conversations(), chat.messages()

    with pytest.raises(kind) as caught:
        finish()
    assert caught.value.response.output == "Paid 40." and caught.value.outputs == [caught.value.response]
    assert (db.conversations(), chat.messages()) == before


@pytest.mark.parametrize("method", ["send", "stream"])
def test_of_two_workers_one_goes_on_and_the_other_is_told(db, chat, policy, method):
    other = db.conversation("c")
    assert chat.run_tools(policy) == other.run_tools(policy) == "ready"
    other.send(policy, model(Text("In Lisbon.")), model="m")

    with pytest.raises(Conflict, match="no request"):
        list(getattr(chat, method)(policy, pytest.fail, model="m"))
    assert chat.run_tools(policy) == "done"
    other.append(user())
    other.send(policy, model(Text("Still there.")), model="m")


def test_what_goes_wrong_in_a_tool_is_told_to_the_model(chat, bank, run, caplog):
    def act(how: str):
        if how == "crash":
            raise KeyError("the password")
        if how == "refuse":
            raise ToolError("No such order.")
        return {"odd": object(), "picture": png(), "stop": None}[how] or next(iter(()))

    calls = [ToolCall("act", {"how": how}, how) for how in ("crash", "refuse", "odd", "stop", "picture")]
    calls += [ToolCall("refund", args, f"r{n}") for n, args in enumerate([{"euros": "x"}, {}, {"eur": 1}, '{"eu'])]
    chat.append(Message("assistant", [*calls, ToolCall("nope", {}, "nope")]))

    assert run(chat, Policy(4000, tools=[act, bank.refund])) == "ready"
    said = {one.call.call_id: one.output.output for one in chat.tool_calls(status="error")}
    assert (said["crash"], said["refuse"]) == ("The tool failed with KeyError.", "No such order.")
    assert "has run" in said["odd"] and "RuntimeError" in said["stop"] and "act, refund" in said["nope"]
    assert all("euros" in said[id] for id in ("r0", "r1", "r2")) and "JSON object" in said["r3"]
    assert chat.tool_call("picture").output.output == [png()]
    assert bank.paid == [] and "the password" in caplog.text


def test_a_mistake_of_the_hosts_uses_up_no_claim(chat, bank, policy):
    async def refund(euros: int): ...

    def unfit(euros: int, bank: Bank): ...

    chat.append(asks(40))
    defined = Policy(4000, "anthropic", tools=policy.definitions)
    for wrong, cause in ((defined, "no function"), (Policy(4000, tools=[refund]), "AsyncStore")):
        with pytest.raises(InvalidArgument, match=cause):
            chat.run_tools(wrong)
    with pytest.raises(InvalidArgument, match="no JSON schema"):
        chat.run_tools(defined, functions={"refund": unfit})
    with pytest.raises(InvalidArgument, match="lost_after"):
        chat.run_tools(policy, lost_after=float("nan"))

    assert (chat.run_tools(defined, functions={"refund": bank.refund}), bank.paid) == ("ready", [40])


def test_a_model_cannot_set_what_the_host_has_filled_in(chat):
    def orders(user: str, limit: int = 5) -> str:
        return user

    chat.append(
        Message("assistant", [ToolCall("orders", {"user": "bob"}, "a"), ToolCall("orders", {"limit": 2.0}, "b")])
    )
    chat.run_tools(policy := Policy(4000, tools=[functools.partial(orders, user="ann")]))

    assert (statuses(chat), chat.tool_call("b").output.output) == (["error", "ok"], "ann")
    assert list(policy.definitions[0]["parameters"]["properties"]) == ["limit"]


def test_the_stores_recall_tool_is_answered(chat, run):
    chat.append([asks(40), Message("tool", [ToolOutput("refund", text := prose(30), None, "r40")])])
    chat.append(Message("assistant", [ToolCall("recall", {"ref": ref}, ref) for ref in ("m1p0", "m7p7")]))
    run(chat, Policy(4000, recall=True))

    assert text in chat.tool_call("m1p0").output.output and "ref" in chat.tool_call("m7p7").output.output


def test_a_cancel_stops_async_functions_and_keeps_what_the_others_did(db, chat, bank):
    async def scenario():
        has_begun = asyncio.Event()

        async def dawdle():
            has_begun.set()
            await asyncio.sleep(60)

        handle, policy = AsyncStore(db).conversation("c"), Policy(4000, tools=[bank.refund, dawdle])
        task = asyncio.create_task(handle.run_tools(policy))
        await has_begun.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        bank.may_end.set()
        return await handle.run_tools(policy)

    chat.append(Message("assistant", [*asks(40).content, ToolCall("dawdle", {}, "d")]))
    bank.may_end.clear()

    assert (asyncio.run(scenario()), statuses(chat), bank.paid) == ("ready", ["ok", "running"], [40])


@pytest.mark.parametrize("method", ["send", "stream"])
def test_a_response_with_nothing_in_it_ends_the_loop(chat, method):
    policy, empty = Policy(4000, "openai-responses"), {"object": "response", "status": "completed", "output": []}
    given = empty if method == "send" else [{"type": "response.completed", "response": empty}]

    assert chat.run_tools(policy) == "ready"
    list(getattr(chat, method)(policy, lambda **request: given, model="m"))
    assert (len(chat.messages()), chat.run_tools(policy)) == (1, "done")
    assert chat.run_tools(policy) == "ready", "The host may ask again."


@pytest.mark.parametrize("is_declined", [True, False])
def test_a_reply_is_a_new_one_though_the_one_before_had_no_stop_reason(chat, bank, policy, is_declined):
    chat.append(asks(40))
    if is_declined:
        chat.decide(chat.tool_call("r40"), False)
    chat.send(policy, model(Text("Never mind.")), model="m")

    assert (chat.run_tools(policy), statuses(chat), bank.paid) == ("done", ["void"], [])


def test_the_model_is_not_asked_once_a_repeatable_call_has_lost_its_output(db, chat, bank):
    policy = Policy(4000, "anthropic", tools=[bank.refund], repeatable={"refund"})
    chat.append(asks(40))
    assert chat.run_tools(policy) == "ready"
    db.conversation("c").pop()

    with pytest.raises(Conflict, match="no request"):
        chat.send(policy, pytest.fail, model="m")


def test_a_window_is_made_again_if_its_missing_output_came_meanwhile(db, chat, bank):
    other, policy = db.conversation("c"), Policy(4000, "anthropic", tools=[bank.refund], repeatable={"refund"})

    def while_the_window_is_made(call):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(other.run_tools, policy).result()

    def heard(**request):
        assert "Paid 40." in str(request) and "unknown" not in str(request)
        return response("anthropic", Text("Done."))

    chat.append(asks(40))
    chat.run_tools(policy)
    other.pop()
    chat.send(dataclasses.replace(policy, pending=while_the_window_is_made), heard, model="m")


def test_an_approval_that_came_in_an_archive_runs_nothing(db, chat, bank, tmp_path):
    policy = Policy(4000, tools=[bank.refund], ask={"refund"}, repeatable={"refund"})
    chat.append(asks(40))
    chat.decide(chat.tool_call("r40"), True)
    db.export(tmp_path / "all.jsonl", format="archive")
    chat.delete()
    db.import_file(tmp_path / "all.jsonl")

    assert (chat.run_tools(policy), bank.paid) == ("waiting", [])
    chat.decide(chat.tool_call("r40"), True)
    assert (chat.run_tools(policy), bank.paid) == ("ready", [40])


def test_a_function_that_cancels_itself_has_failed(db, chat):
    async def refund(euros: int):
        raise asyncio.CancelledError

    chat.append(asks(40))
    running = AsyncStore(db).conversation("c").run_tools(Policy(4000, tools=[refund], repeatable={"refund"}))

    assert (asyncio.run(asyncio.wait_for(running, 10)), statuses(chat)) == ("ready", ["error"])


def test_only_the_annotations_of_the_models_arguments_are_read(chat):
    def refund(euros: "int", bank: "Unknown") -> "Unknown":  # noqa: F821
        return euros

    chat.append(asks(40))
    chat.run_tools(policy := Policy(4000, tools=[functools.partial(refund, bank=None)]))

    assert policy.definitions[0]["parameters"]["properties"] == {"euros": {"type": "integer"}}
    assert statuses(chat) == ["ok"]


def test_a_tools_time_begins_with_its_claim(db, chat, policy):
    chat.append(asks(40))
    chat.run_tools(policy)

    one = chat.tool_call("r40")
    assert db.tool_stats()[0].longest_seconds == pytest.approx(one.seconds)
    assert one.seconds == (one.answered_at - one.started_at).total_seconds()
