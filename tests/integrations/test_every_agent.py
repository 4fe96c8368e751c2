"""What every integration promises, shown on its scripted agent in `tests.integrations.agents`."""

import asyncio
import gzip
import io
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from msgspec.structs import replace

from harness.shared import PROVIDERS, ROOT
from store import EVERYONE, Conflict, InlineData, Message, NotFound, NotOwner, Policy, Store, Text, formats
from tests.durability.processes import context
from tests.integrations.agents import (
    INSTRUCTIONS,
    NAMES,
    OUTPUT_TOKENS,
    SECRET,
    Run,
    agent_named,
    assert_accepted,
    converse,
    scan,
)
from tests.samples import png, prose

pytestmark = pytest.mark.slow
on_sqlite = pytest.mark.parametrize("backend", ["sqlite"], indirect=True)

TASK = "Where is my bag?"
POLICY = Policy(1000, "openai-chat")
LIMITS = {
    "Windows and masks": {"claude_agent"},
    "Drafts": {"claude_agent", "langgraph"},
    "Claims and approvals": {"claude_agent", "langgraph"},
    "The recall tools": {"claude_agent", "langgraph"},
    "A tool that raises": {"langgraph"},
    "Failed requests": {"claude_agent", "langgraph"},
}
"""What a framework's hooks cannot give. The manual has this table too."""
NOT_IN_THE_STORE = {"langchain_with_its_saver"}
RESUMED_BY_THE_STORE = {*NAMES} - {"langchain", *NOT_IN_THE_STORE, *LIMITS["Claims and approvals"]}


def every(promise=None):
    return pytest.mark.parametrize("name", [name for name in NAMES if name not in LIMITS.get(promise, ())])


def turn(name, db, prompt=TASK, steps=0, policy=POLICY, **options):
    agent_named(name).converse(db, prompt, run := Run(steps, policy=policy, owner="ann", **options))
    return run


def chat_of(db):
    [info] = db.conversations()
    return db.conversation(info.id)


def said(db):
    return [message.text() for message in chat_of(db).messages() if message.text()]


def everything(db):
    db.export(file := io.StringIO())
    return file.getvalue()


def bill(db):
    return [(spent.requests, spent.output_tokens // OUTPUT_TOKENS) for spent in db.usage()]


def wait_until(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def ended_by(error):
    """Some frameworks wrap what a hook raises."""

    def is_cause(raised):
        return raised is not None and (isinstance(raised, error) or is_cause(raised.__cause__ or raised.__context__))

    return pytest.raises(Exception, check=is_cause)


def test_the_manual_names_what_each_framework_cannot_give():
    titles = {"Claude Agent SDK": "claude_agent", "LangGraph": "langgraph"}
    rows = re.findall(r"^\| (.+?) \| (.+?) \|", (ROOT / "docs/frameworks.md").read_text(encoding="utf-8"), re.MULTILINE)
    named = {promise: {name for title, name in titles.items() if title in lacking} for promise, lacking in rows}

    assert {promise: named.get(promise) for promise in LIMITS} == LIMITS


@every()
@pytest.mark.parametrize("backend", ["sqlite"], indirect=True)
def test_after_a_kill_in_a_tool_the_call_is_open_and_a_fresh_store_goes_on(db, target, name):
    process = context.Process(target=converse, args=(name, target, TASK, Run(3, policy=POLICY, dies_at=2)))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert [one.status for one in db.tool_calls()] == [
        "pending" if name in LIMITS["Claims and approvals"] else "running",
        "ok",
    ]

    first = converse(name, target, "Still there?", Run(1, policy=POLICY)).requests[0]

    assert all(words in str(first) for words in (TASK, scan(1), "Still there?"))
    if name not in LIMITS["Windows and masks"]:
        assert_accepted(agent_named(name).FORMAT, first)
    assert [one.call.args for one in db.tool_calls()] == [{"number": number} for number in (1, 2, 1)]
    assert db.check() == []


@every("Windows and masks")
@pytest.mark.parametrize(
    ("backend", "steps", "streamed"), [("sqlite", 200, False), ("postgresql", 15, True)], indirect=["backend"]
)
def test_a_long_run_stays_in_its_budget_with_its_task_and_each_step_is_stored_once(db, target, name, steps, streamed):
    format = agent_named(name).FORMAT
    steps = min(steps, 30) if name.endswith("saver") else steps  # A checkpointer's own work grows with each step.
    converse(name, target, TASK, Run(1, policy=POLICY))
    run = converse(name, target, "Look again.", Run(steps, policy=POLICY, streamed=streamed))

    assert len(run.requests) == steps + 1
    for number, request in enumerate(run.requests):
        messages = formats.read(format, request)
        apart = 0 if messages[0].role == "system" else len(INSTRUCTIONS.split())
        assert apart + sum(message.estimated_tokens() for message in messages) <= POLICY.budget
        assert TASK in str(request) and "Look again." in str(request)
        assert not number or scan(number) in str(messages[-1])
        assert_accepted(format, request, [PROVIDERS[number % 4]])
    assert [one.call.args["number"] for one in db.tool_calls(status="ok")] == [*range(steps, 0, -1), 1]
    assert len(db.tool_calls()) == steps + 1


@every()
def test_two_owners_who_name_the_same_conversation_are_kept_apart(db, target, name):
    converse(name, target, "My tag is LX-4711.", Run(1, policy=POLICY, owner="ann"))
    anns = {info.id: db.conversation(info.id).entries() for info in db.conversations(owner="ann")}

    bobs = Run(1, policy=POLICY, owner="bob")
    with suppress(NotOwner):  # A framework whose ids are each user's own gives him another conversation.
        converse(name, target, "What is my tag?", bobs)

    assert anns and "LX-4711" not in str(bobs.requests)
    assert anns == {info.id: db.conversation(info.id).entries() for info in db.conversations(owner="ann")}
    assert "LX-4711" in str(converse(name, target, "And?", Run(0, policy=POLICY, owner="ann")).requests)


@every("Windows and masks")
@on_sqlite
def test_what_the_users_own_hook_masks_never_reaches_the_model(db, name):
    first = turn(name, db, f"Write to {SECRET}.", 1, masks=True, in_tool=lambda: f"Sent to {SECRET}.")
    second = turn(name, db, "And now?", masks=True)

    assert SECRET not in str(first.requests + second.requests)
    assert all(
        words in str(second.requests) for words in ("Write to [email].", "Sent to [email].", "Done.", "And now?")
    )
    assert len(said(db)) == 4 and bill(db) == [(3, 3)]


@every()
@on_sqlite
def test_a_pattern_takes_what_was_said_and_spares_what_holds_the_session_together(db, name):
    turn(name, db, f"Where is my bag? {SECRET}", 1, in_tool=lambda: "In Lisbon.")
    for pattern in (r"\S+@\S+", r"[A-Za-z0-9]{32}", r"[0-9a-f]{8}-[0-9a-f-]{27}", r"\d{4}-\d\d-\d\d", r"\$\w+", r"\d+"):
        chat_of(db).redact(re.compile(pattern), replacement="_")

    [sent] = turn(name, db, "And now?").requests

    messages = formats.read(agent_named(name).FORMAT, sent)
    texts = [message.text() for message in messages if message.text() and message.role != "system"]
    assert texts == said(db)[:-1] == ["Where is my bag? _", "Done.", "And now?"]
    assert "In Lisbon." in str(sent) and SECRET not in everything(db) and db.check() == []


@every()
@pytest.mark.parametrize(
    ("backend", "when"),
    [("sqlite", "in_request"), ("sqlite", "in_tool"), ("postgresql", "in_request")],
    indirect=["backend"],
)
def test_a_redaction_ends_a_run_which_then_stores_nothing_and_the_next_goes_on(db, name, when):
    def redact():
        assert chat_of(db).redact(SECRET)
        return f"Sent to {SECRET}."

    with ended_by(Conflict):
        turn(name, db, f"Write to {SECRET}.", int(when == "in_tool"), answer=f"Dear {SECRET}.", **{when: redact})
    assert SECRET not in everything(db)
    assert name == "claude_agent" or len(db.requests()) == 1

    [sent] = turn(name, db, "And now?").requests
    assert SECRET not in everything(db) + str(sent) and said(db) == ["Write to [redacted].", "And now?", "Done."]


@every()
@on_sqlite
@pytest.mark.parametrize("when", ["in_request", "in_tool", "between"])
def test_nothing_of_an_erased_conversation_comes_back(db, name, when):
    def erase():
        assert db.erase(owner="ann") == 1

    turn(name, db, f"I am {SECRET}.")
    if when == "between":
        erase()
    else:
        with ended_by(NotFound):
            turn(name, db, f"Write to {SECRET}.", int(when == "in_tool"), answer=f"Dear {SECRET}.", **{when: erase})
        assert db.conversations() == [] and db.usage(owner="ann") == []

    [sent] = turn(name, db, "Who am I?").requests
    assert SECRET not in everything(db) + str(sent) and said(db) == ["Who am I?", "Done."]


@every()
@on_sqlite
@pytest.mark.parametrize("change", ["replace", "prune"])
@pytest.mark.parametrize("when", ["in_tool", "between"])
def test_what_is_replaced_or_pruned_does_not_come_back(db, name, change, when):
    def remove():
        chat = chat_of(db)
        [rude] = [entry for entry in chat.entries() if "Rude" in str(entry.message.content)]
        if change == "replace":
            chat.replace(rude.id, replace(rude.message, content=[Text("Polite.")], extra=None))
        else:
            assert chat.prune(Policy(100, slack=0, keep_user=0))

    turn(name, db, "Hello.", answer="Rude.")
    turn(name, db, "Pardon? " * 70, answer="Well. " * 70)
    turn(name, db, "Never mind.")
    if when == "between":
        remove()
    runs = [turn(name, db, TASK, 1, in_tool=remove if when == "in_tool" else list), turn(name, db, "And now?")]

    assert "Rude" not in everything(db) + str(runs[1].requests)
    assert name == "claude_agent" or "Rude" not in str(runs[0].requests[-1])
    assert said(db)[-4:] == [TASK, "Done.", "And now?", "Done."] and bill(db) == [(6, 6)]
    assert change == "prune" or said(db)[:2] == ["Hello.", "Polite."]


@every("The recall tools")
@on_sqlite
def test_recall_gives_media_back_reaches_the_owners_other_conversations_and_keeps_to_masks(db, name):
    def recalled(tool, masks=False, **arguments):
        policy = Policy(4000, "openai-chat", recall="owner")
        turn(name, db, "Look it up.", 1, policy, tool_name=tool, arguments=arguments, masks=masks)
        return db.tool_calls(name=tool)[0].output.output

    turn(name, db, f"Write to {SECRET}.", 1, masks=True)
    chat, [call] = chat_of(db), db.tool_calls()
    assert "Write to [email]" in str(masked := recalled("recall", query="write", masks=True)) and SECRET not in str(
        masked
    )

    photo = replace(call.output, output=[png()], extra=None)
    chat.replace(call.output_position, replace(chat.entry(call.output_position).message, content=[photo]))
    media = recalled("recall", ref=call.ref)
    assert name == "adk" or [part.data for part in media if isinstance(part, InlineData)] == [png().data]

    db.conversation("older", owner="ann").append(Message("user", "My suitcase is green."))
    assert "green" in str(recalled("recall_conversations", query="suitcase"))


@every("Windows and masks")
@on_sqlite
def test_what_is_brought_back_is_sent_and_never_stored(db, name):
    policy = Policy(1000, "openai-chat", keep_user=0, bring_back=0.2)
    turn(name, db, "Hello.", answer="The zebra suitcase is in locker 47.")
    for number in range(5):
        turn(name, db, f"Go on, {number}.", answer=prose(250, number))

    [sent] = turn(name, db, "Which locker has the zebra suitcase?", policy=policy).requests

    assert "locker 47" in str(sent) and prose(250, 0) not in str(sent)
    assert everything(db).count("locker 47") == 1 and chat_of(db).seen(chat_of(db).entries()[-1].id).exact


@every("A tool that raises")
@on_sqlite
def test_a_tool_that_raises_is_an_error_and_the_store_never_passes_on_its_text(db, name):
    def fail():
        raise OSError("No answer from /scan?key=hunter2")

    try:
        first = turn(name, db, TASK, 1, in_tool=fail).requests
    except OSError:
        first = []
    [sent] = turn(name, db, "Try again.").requests

    assert [call.status for call in db.tool_calls()] == ["error"]
    # Some frameworks catch the exception, and tell the model its text themselves.
    assert ("hunter2" in str(sent)) == ("hunter2" in str(first))


@every("Claims and approvals")
def test_a_call_waits_for_its_approval_and_of_two_workers_only_one_runs_it(db, name):
    paused = turn(name, db, TASK, 1, asks=True)
    assert [call.status for call in db.tool_calls()] == ["waiting"]
    statuses = []

    def pay():
        statuses.append(db.tool_calls()[0].status)
        if len(statuses) == 1:
            with ThreadPoolExecutor(1) as worker:
                assert worker.submit(turn, name, db, None, asks=True, pause=paused.pause, in_tool=pay).exception()

    with suppress(*[ValueError] * (name == "adk")):  # ADK's first session is stale by then.
        turn(name, db, None, asks=True, pause=paused.pause, in_tool=pay)

    [call] = db.tool_calls()
    assert statuses == ["running"] and call.decision.approved and call.started_at
    assert name == "adk" or (call.status, said(db)) == ("ok", [TASK, "Done."])


@every("Claims and approvals")
@pytest.mark.parametrize(("backend", "is_cancelled"), [("postgresql", False), ("sqlite", True)], indirect=["backend"])
def test_a_claim_is_renewed_while_its_tool_runs_and_no_longer(db, sql, name, is_cancelled):
    threads, renewals = set(), []

    def run_for_long():
        sql("UPDATE store_tool_calls SET renewed_at = 0")
        wait_until(lambda: sql("SELECT renewed_at FROM store_tool_calls")[0][0])
        renewals.append(db.tool_calls()[0].status)
        threads.update(thread for thread in threading.enumerate() if thread.name == "transcript-store-call")
        if is_cancelled:
            raise asyncio.CancelledError

    others = set(threading.enumerate())
    with suppress(*[BaseException] * is_cancelled):  # Each framework has its own way with a cancel.
        turn(name, db, TASK, 1, in_tool=run_for_long)

    assert renewals == ["running"] and threads - others
    wait_until(lambda: not any(thread.is_alive() for thread in threads - others))


@every("The recall tools")
@on_sqlite
def test_summaries_of_a_masked_history_are_billed_and_no_deletion_is_logged(db, name, caplog):
    class Overloaded(Exception):
        status_code = 529

    def summarizer(previous, messages):
        assert SECRET not in str(messages)
        batches.append(messages)
        if len(batches) == 1:
            raise Overloaded
        return "GIST"

    caplog.set_level("INFO", "store")
    batches, policy = [], Policy(1000, "openai-chat", summarizer=summarizer)
    run = turn(name, db, f"Write to {SECRET}.", 14, policy, masks=True, in_tool=lambda: f"{SECRET} {prose(60)}")

    assert "GIST" in str(run.requests[-1]) and SECRET not in str(run.requests)
    assert [(request.error.type, request.error.status) for request in db.requests(failed=True)] == [("Overloaded", 529)]
    assert [record.message for record in caplog.records if record.name == "store" and record.levelname == "INFO"] == []


@every("Drafts")
@on_sqlite
def test_a_reply_is_a_draft_while_it_streams_and_a_stop_keeps_it_once(db, name):
    def stop():
        wait_until(lambda: [message.text() for message in chat_of(db).draft()] == ["In Lis"])
        assert chat_of(db).interrupt()

    with ended_by(Conflict):
        turn(name, db, answer="In Lis", streamed=True, in_stream=stop)
    turn(name, db, "Go on.")

    assert said(db) == [TASK, "In Lis", "Go on.", "Done."] and chat_of(db).messages()[1].stop_reason == "interrupted"
    assert [request.error for request in db.requests()] == [None, None]


@every()
@on_sqlite
@pytest.mark.filterwarnings("ignore:The `plugins` argument")
def test_a_sub_agent_is_a_child_and_is_on_the_bill(db, name):
    turn(name, db, TASK, 1, helper=(helper := Run(1, policy=POLICY, owner="ann", answer="In Lisbon.")))

    [child] = chat_of(db).children()
    assert [message.text() for message in db.conversation(child.id).messages() if message.text()] == [
        "Look.",
        "In Lisbon.",
    ]
    assert said(db) == [TASK, "Done."] and TASK not in str(helper.requests) and bill(db) == [(4, 4)]
    assert name == "langgraph" or child.parent_call == chat_of(db).tool_calls()[0].ref


@every()
@on_sqlite
def test_two_workers_on_one_conversation_bill_each_reply_once(db, target, name):
    replies = []

    def work(worker):
        with Store(target, owner=EVERYONE) as store:
            for number in range(6):
                # A run may be told that the other came first. ADK says so with a ValueError of its own.
                with suppress(Conflict, *[ValueError] * (name == "adk")):
                    turn(
                        name,
                        store,
                        f"{worker}{number}?",
                        answer=f"{worker}{number}.",
                        in_request=lambda: replies.append(1),
                    )

    turn(name, db)
    with ThreadPoolExecutor(2) as workers:
        list(workers.map(work, "AB"))

    assert sum(spent.requests + spent.failed for spent in db.usage()) == 1 + len(replies) > 1
    assert len(said(db)) == len(set(said(db))) and db.check() == []


@every("Failed requests")
@on_sqlite
@pytest.mark.parametrize("streamed", [False, True])
def test_a_request_that_fails_is_on_record_and_leaves_no_reply(db, name, streamed):
    def fail():
        raise ConnectionError("The line is down.")

    with ended_by(ConnectionError):
        turn(name, db, in_request=fail, streamed=streamed)
    turn(name, db, "Again.")

    answered, failed = db.requests()
    assert (failed.error.type, failed.position, answered.error) == ("ConnectionError", None, None)
    assert chat_of(db).entry(answered.position).message.text() == "Done." and answered.seconds is not None
    assert [message.text() for message in chat_of(db).messages() if message.role == "assistant"] == ["Done."]


@pytest.mark.parametrize("name", [name for name in NAMES if name not in NOT_IN_THE_STORE])
@pytest.mark.parametrize("release", ["second_release", "third_release"])
def test_a_session_that_a_release_stored_carries_on(tmp_path, release, name):
    """Each has a turn with a tool. Where the store alone can resume it, a call then waits for approval."""
    stored = ROOT / "tests/integrations" / release / f"{name}.db.gz"
    (path := tmp_path / "agent.db").write_bytes(gzip.decompress(stored.read_bytes()))
    with Store(path, owner=EVERYONE) as db:
        chat_of(db).redact(re.compile(r"\S+@\S+|\d{4}-\d\d-\d\d|\d{10}"))
        if is_paused := bool(db.tool_calls(status="waiting")):
            turn(name, db, None, asks=True, pause=db.state(owner="ann").get("test", "pause"))
            db.state(owner="ann").delete("test", "pause")
        [sent] = turn(name, db, "And now?").requests

        prompts = ["Write to [redacted]", *["Refund me."] * is_paused, "And now?"]
        assert said(db) == [text for prompt in prompts for text in (prompt, "Done.")]
        assert all(words in str(sent) for words in (*prompts, scan(1))) and SECRET not in everything(db)
        assert [call.status for call in db.tool_calls()] == ["ok"] * (1 + is_paused)
        assert is_paused == (name in RESUMED_BY_THE_STORE)
        assert bill(db) == [(3 + 2 * is_paused,) * 2] and db.check() == []
