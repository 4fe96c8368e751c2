"""Four workers run one agent while they are killed. What ran, and what the model heard, is counted in a plain file."""

import functools
import itertools
import json
import multiprocessing
import os
import random
import signal
import threading
import time
import uuid
from collections import Counter
from contextlib import suppress

import pytest

from store import Conflict, Policy, Store
from tests.durability.processes import context
from tests.samples import user

pytestmark = pytest.mark.slow

KILLS, WORKERS, LANES = 200, 4, 3
"""Every worker has a thread on each lane's conversation, so that the others go on while one waits out a loss."""
LOST_AFTER = 2.5


class Journal:
    """Each event is one write to a file's end, so the events of all processes are in order, and outlive a kill."""

    def __init__(self, path):
        self.path, self.writer = path, uuid.uuid4().hex
        path.touch()

    def note(self, event, chat=None, call=None, **more):
        line = json.dumps({"event": event, "chat": chat, "call": call, "pid": os.getpid(), "by": self.writer, **more})
        with open(self.path, "ab", buffering=0) as file:
            file.write(line.encode() + b"\n")

    def events(self):
        return [json.loads(line) for line in self.path.read_bytes().splitlines()]


def policy_for(journal, chat):
    def act(tool, call):
        journal.note("ran", chat, call, tool=tool)
        time.sleep(1.3 * LOST_AFTER if random.random() < 0.01 else random.uniform(0, 0.03))
        return f"Did {call}."

    def pay(call: str):
        return act("pay", call)

    def mail(call: str):
        return act("mail", call)

    def look(call: str):
        return act("look", call)

    return Policy(1_500, "gemini", tools=[pay, mail, look], ask={"pay"}, repeatable={"look"})


def model(journal, chat, *, contents, **request):
    """It asks again for each call whose outcome is unknown. Half of its replies give their calls no ids."""
    asked = [part["functionCall"] for turn in contents[-2:] for part in turn["parts"] if "functionCall" in part]
    told = [part["functionResponse"] for part in contents[-1]["parts"] if "functionResponse" in part]
    tools = []
    for call, output in zip(asked, told, strict=True):
        journal.note("heard", chat, call["args"]["call"], tool=call["name"], text=str(output["response"]))
        tools += [call["name"]] * ("unknown" in str(output["response"]))
    if not tools and (not told or random.random() < 0.6):
        tools = random.choices(["pay", "mail", "look"], k=random.randint(1, 4))
    parts, has_ids = [], random.random() < 0.5
    for tool in tools:
        journal.note("asked", chat, call := uuid.uuid4().hex, has_id=has_ids)
        parts.append({"functionCall": {"name": tool, "args": {"call": call}} | ({"id": call} if has_ids else {})})
    return {
        "candidates": [{"content": {"role": "model", "parts": parts or [{"text": "Done."}]}, "finishReason": "STOP"}]
    }


def run_agent(db, journal, id):
    chat, policy = db.conversation(id), policy_for(journal, id)
    with suppress(Conflict):  # Another worker has gone on.
        while True:
            journal.note("entered", id)
            next = chat.run_tools(policy, lost_after=LOST_AFTER)
            journal.note("left", id)
            if next != "ready":
                return
            chat.send(policy, functools.partial(model, journal, id), model="m")


def work(target, journal, lanes):
    def follow(lane):
        while True:
            try:
                run_agent(db, Journal(journal.path), str(lanes[lane]))
            except Exception as error:
                journal.note("failed", error=repr(error))
            time.sleep(0.1)

    db = Store(target)
    for lane in range(LANES):
        threading.Thread(target=follow, args=[lane]).start()


def supervise(target, journal, lanes, has_killed, may_end):
    """It runs the agent once itself, so that the workers which it forks have nothing left to import or compile."""
    with Store(target) as db:
        db.conversation("warm").append(user())
        run_agent(db, Journal(journal.path.with_suffix(".warm")), "warm")

    def started():
        worker = multiprocessing.get_context("fork").Process(target=work, args=(target, journal, lanes))
        worker.start()
        return worker

    workers, rng = [started() for _ in range(WORKERS)], random.Random(24)
    try:
        for _ in range(KILLS):
            if may_end.wait(rng.uniform(0.05, 0.3)):
                return
            victim = workers.pop(rng.randrange(WORKERS))
            victim.kill()
            victim.join()
            journal.note("killed", pid=victim.pid, code=victim.exitcode)
            workers.append(started())
        has_killed.set()
        may_end.wait()
    finally:
        for worker in workers:
            worker.kill()


class Customer:
    """Approves, declines, asks for more, forks and rewinds."""

    def __init__(self, db, journal, lanes):
        self.db, self.journal, self.lanes, self.rng = db, journal, lanes, random.Random(4)
        self.chats = [db.conversation(str(lane)) for lane in range(LANES)]
        for chat in self.chats:
            chat.append(user())

    def decide(self, chat):
        for exchange in chat.tool_calls(status="waiting"):
            call, approve = exchange.call.args["call"], self.rng.random() < 0.7
            self.journal.note("approved" if approve else "declined", chat.id, call)
            chat.decide(exchange.token, approve)

    def is_done(self, chat):
        return chat.messages(last=1)[0].text() == "Done."

    def visit(self, lane):
        chat = self.chats[self.lanes[lane]]
        self.decide(chat)
        if self.is_done(chat):
            chat.append(user())
        elif self.rng.random() < 0.03 and (calls := chat.tool_calls()):
            stop = self.rng.choice(calls[-4:]).position + 1
            if self.rng.random() < 0.5:
                self.fork(chat, lane, self.rng.choice([stop, None]))
            else:
                self.rewind(chat, stop)

    def fork(self, chat, lane, stop):
        self.chats.append(copy := chat.fork(str(len(self.chats)), stop=stop))
        for exchange in copy.tool_calls():
            if exchange.output is None:
                self.journal.note("forked", copy.id, exchange.call.args["call"])
        self.lanes[lane] = int(copy.id)

    def rewind(self, chat, stop):
        """To just after a reply. The rest becomes a branch, which takes the outputs that are still to come."""
        version, calls = chat.info().version, chat.tool_calls()
        with suppress(Conflict):
            chat.truncate(stop, keep=True, expect=version)
            for exchange in calls:
                if exchange.position < stop <= (exchange.output_position or 0):
                    self.journal.note("rewound", chat.id, exchange.call.args["call"])

    def see_all_to_their_end(self):
        while unfinished := [chat for chat in self.chats if not self.is_done(chat)][:LANES]:
            for lane, chat in enumerate(unfinished):
                self.lanes[lane] = int(chat.id)
                self.decide(chat)
            time.sleep(0.05)


def lost_in_kills(events):
    """The calls that a worker was running when it was killed, or may have claimed and not yet begun."""
    lost, asked, ever_ran, held = set(), {}, {event["call"] for event in events if event["event"] == "ran"}, {}
    for event in events:
        kind, visit = event["event"], (event["pid"], event["chat"], event["by"])
        if kind in ("asked", "forked"):
            asked.setdefault(event["chat"], set()).add(event["call"])
        elif kind == "entered":
            held[visit] = set()
        elif kind == "ran":
            held[visit].add(event["call"])
        elif kind == "left":
            del held[visit]
        elif kind == "killed":
            for pid, chat, writer in [visit for visit in held if visit[0] == event["pid"]]:
                calls = held.pop((pid, chat, writer)) | (asked.get(chat, set()) - ever_ran)
                lost |= {(chat, call) for call in calls}
    return lost


def test_no_call_runs_twice_or_without_approval_through_200_kills(db, target, tmp_path):
    journal, lanes = Journal(tmp_path / "journal"), context.RawArray("i", range(LANES))
    customer, has_killed, may_end = Customer(db, journal, lanes), context.Event(), context.Event()
    supervisor = context.Process(target=supervise, args=(target, journal, lanes, has_killed, may_end))
    supervisor.start()
    try:
        for lane in itertools.cycle(range(LANES)):
            if has_killed.wait(0.03) or not supervisor.is_alive():
                break
            customer.visit(lane)
        assert has_killed.is_set()
        customer.see_all_to_their_end()
    finally:
        may_end.set()
        supervisor.join()
    events = journal.events()

    def noted(*kinds, **fields):
        matches = (event for event in events if event["event"] in kinds and fields.items() <= event.items())
        return [(event["chat"], event["call"]) for event in matches]

    assert [event for event in events if event["event"] == "failed"] == []
    assert len(noted("killed", code=-signal.SIGKILL)) == KILLS

    # A fork's copy of a payment may be approved and made too. Any other call runs once in all conversations.
    runs = Counter([*noted("ran", tool="pay"), *(call for _, call in noted("ran", tool="mail"))])
    assert set(runs.values()) == {1}
    approved = set()
    for event in events:
        if event["event"] == "approved":
            approved.add((event["chat"], event["call"]))
        assert (event["event"], event.get("tool")) != ("ran", "pay") or (event["chat"], event["call"]) in approved

    heard = [event for event in events if event["event"] == "heard"]
    unknown = {(event["chat"], event["call"]) for event in heard if "unknown" in event["text"]}
    assert unknown <= lost_in_kills(events) | set(noted("forked", "rewound"))
    for event in heard:
        call = event["chat"], event["call"]
        if "declined" in event["text"]:
            assert call not in runs and call not in approved
        elif event["tool"] == "look" or "unknown" not in event["text"]:
            assert f"Did {event['call']}." in event["text"]
    assert {exchange.status for exchange in db.tool_calls(name="look")} == {"ok"}
    assert db.check() == []

    # The run must have met each case, or the checks above say little.
    assert unknown - set(noted("forked", "rewound")) and max(Counter(noted("ran", tool="look")).values()) > 1
    assert all([noted("forked"), noted("rewound"), noted("declined"), noted("asked", has_id=False)])
