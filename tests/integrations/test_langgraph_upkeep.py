"""A graph's thread under all else that the store does: owners, redaction, pruning, copies and imports."""

import base64
import contextlib
import dataclasses
import gc
import re
import sqlite3
import tracemalloc
from typing import Any

import pytest
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import MessagesState
from langgraph.types import Command, interrupt

from harness.screenshots import screenshot
from store import Conflict, DatabaseError, InvalidArgument, NotFound, NotOwner, Store
from store.integrations.langgraph import StoreSaver
from tests.cli.conftest import Command as Shell
from tests.integrations.langgraph_graphs import (
    THREAD,
    DeltaState,
    agent,
    ask,
    history,
    in_state,
    line,
    on_sqlite,
    said,
    turn,
)
from tests.samples import user

pytestmark = pytest.mark.slow

COPY = {"configurable": {"thread_id": "copy"}}
built = []


@dataclasses.dataclass
class Bag:
    tag: str

    def __post_init__(self):
        built.append(self.tag)


class Noted(MessagesState):
    note: Any
    bag: Any


@pytest.fixture
def saver(db):
    return StoreSaver(db)


@pytest.fixture
def chat(db):
    return db.conversation("t")


def travelled(saver, state=MessagesState):
    """Two turns, whose last answer was then made again."""
    graph = agent(state).compile(checkpointer=saver)
    ask(graph, "LX-1")
    ask(graph, "LX-2")
    graph.invoke(None, list(graph.get_state_history(THREAD, limit=2))[1].config)
    return graph


def test_another_owner_can_neither_read_nor_change_a_thread(db, saver):
    anns, bobs = saver.for_owner("ann"), saver.for_owner("bob")
    ask(agent().compile(checkpointer=anns), "LX-1", {**THREAD, "metadata": {"run_id": "r"}})
    before = history(anns)
    saved = anns.get_tuple(THREAD)

    for attempt in (
        lambda: bobs.get_tuple(THREAD),
        lambda: history(bobs),
        lambda: bobs.put(saved.config, saved.checkpoint, {}, {}),
        lambda: bobs.put_writes(saved.config, [("messages", "mine")], "task"),
        lambda: bobs.get_delta_channel_history(config=THREAD, channels=["messages"]),
        lambda: bobs.delete_thread("t"),
        lambda: bobs.prune(["t"]),
        lambda: bobs.copy_thread("t", "copy"),
    ):
        with pytest.raises(NotOwner):
            attempt()
    bobs.delete_for_runs(["r"])

    assert history(bobs, None) == [] and history(anns, None) == before
    assert [(info.id, info.owner) for info in db.conversations()] == [("t", "ann")]


@on_sqlite
def test_a_missing_owner_never_means_everyone(db, saver):
    by_config = StoreSaver(db, owner=lambda config: config["configurable"].get("user"))
    ask(agent(DeltaState).compile(checkpointer=by_config), "LX-1", {"configurable": {"thread_id": "t", "user": "ann"}})

    for attempt in (
        lambda: StoreSaver(db, owner=None),
        lambda: saver.for_owner(None),
        lambda: by_config.get_tuple(THREAD),
        lambda: by_config.delete_thread("t"),
        lambda: history(by_config, None),
    ):
        with pytest.raises(InvalidArgument, match="owner"):
            attempt()
    assert db.conversation("t").info().owner == "ann"


@on_sqlite
def test_an_owner_function_serves_the_configs_that_langgraph_makes_itself(db):
    saver = StoreSaver(db, owner=lambda config: config["configurable"]["user"])
    anns = {"configurable": {"thread_id": "t", "user": "ann"}}
    inner = line(DeltaState, lambda _: {"messages": [("ai", interrupt("Which?"))]}).compile()
    graph = line(DeltaState, inner).compile(checkpointer=saver)
    ask(graph, "LX-1", anns)

    [task] = graph.get_state(anns, subgraphs=True).tasks
    graph.update_state(anns, {"messages": [("user", "LX-2")]})

    assert [message.content for message in task.state.values["messages"]] == ["LX-1"]
    assert len(graph.get_state(graph.get_state(anns).config).values["messages"]) == 2
    with pytest.raises(KeyError):
        graph.get_state(THREAD)


@on_sqlite
def test_a_serializer_that_would_promise_encryption_is_refused(db):
    with pytest.raises(InvalidArgument, match="encrypt the database"):
        StoreSaver(db, serde=EncryptedSerializer(cipher=None))


@on_sqlite
def test_only_the_classes_that_the_serializer_allows_are_built(db, saver):
    ask(line(Noted, lambda _: {"bag": Bag("LX")}).compile(checkpointer=saver), "Hello")
    strict = StoreSaver(db, serde=JsonPlusSerializer(allowed_msgpack_modules=None))

    assert strict.get(THREAD)["channel_values"]["bag"] == {"tag": "LX"}
    assert strict.with_allowlist([(__name__, "Bag")]).get(THREAD)["channel_values"]["bag"] == Bag("LX")


def test_a_redaction_reaches_every_checkpoint_and_the_thread_goes_on(db, saver, chat):
    graph = line(Noted, lambda _: {"note": {"key": "sk-4242"}, "bag": Bag("sk-4242")}).compile(checkpointer=saver)
    ask(graph, "It is sk-4242.")
    count = len(history(saver))

    chat.redact("sk-4242")

    assert "sk-4242" not in str(history(saver)) and len(history(saver)) == count
    values = graph.get_state(THREAD).values
    assert (values["messages"][0].content, values["note"]) == ("It is [redacted].", {"key": "[redacted]"})
    assert "bag" not in values
    ask(agent().compile(checkpointer=saver), "LX-1")
    assert said(chat) == ["It is [redacted].", *turn("LX-1", 1)]


@on_sqlite
def test_a_pattern_that_matches_ids_and_versions_breaks_no_checkpoint(db, saver, chat):
    graph = travelled(saver)
    before = [
        (one.config, [message.content for message in one.values["messages"]]) for one in graph.get_state_history(THREAD)
    ]

    chat.redact(re.compile(r"\d{3}[0-9a-f-]{5}"))

    after = agent().compile(checkpointer=StoreSaver(db)).get_state_history(THREAD)
    assert [(one.config, [message.content for message in one.values["messages"]]) for one in after] == before


@on_sqlite
def test_a_graph_that_is_running_does_not_store_a_redacted_message_again(saver, chat):
    def scrub(state):
        chat.redact("sk-4242")
        return {"messages": [("ai", "It was sk-4242.")]}

    with pytest.raises(Conflict, match="was redacted"):
        ask(line(MessagesState, scrub).compile(checkpointer=saver), "It is sk-4242.", durability="sync")

    assert said(chat) == ["It is [redacted]."]
    assert "sk-4242" not in str(history(saver)) + in_state(chat) + str(chat.branches(0))


@pytest.mark.parametrize("state", [MessagesState, DeltaState])
def test_pruned_messages_leave_every_checkpoint_and_the_thread_goes_on(db, saver, chat, state):
    graph = agent(state).compile(checkpointer=saver)
    for prompt in ("LX-1 " * 500, "LX-3"):
        ask(graph, prompt)

    assert chat.prune(100) == 4

    assert "LX-1" not in str(history(saver))
    assert len(ask(graph, "LX-4")["messages"]) == 8
    assert said(chat) == turn("LX-3", 2) + turn("LX-4", 3)
    assert history(StoreSaver(db)) == history(saver)


@on_sqlite
def test_a_thread_that_was_deleted_behind_the_saver_starts_afresh(db, saver, chat):
    graph = agent().compile(checkpointer=saver)
    ask(graph, "LX-1")
    chat.delete()
    ask(agent().compile(checkpointer=StoreSaver(db)), "LX-2")

    assert [one.content for one in graph.get_state(THREAD).values["messages"]][::3] == ["LX-2", "Answer 1"]


@on_sqlite
@pytest.mark.parametrize("owner", ["ann", "bob"])
def test_a_running_graph_notices_that_its_thread_was_made_anew_with_the_same_version(db, saver, chat, owner):
    def replace_the_thread(state):
        version = chat.info().version
        chat.delete()
        for _ in range(version):
            db.conversation("t", owner=owner).append(user("Other"))

    steps = [lambda _: {"messages": [("ai", "Step")]}] * 4
    graph = line(MessagesState, *steps, replace_the_thread).compile(checkpointer=saver.for_owner("ann"))

    with pytest.raises(NotFound if owner == "ann" else NotOwner):
        ask(graph, "Go", durability="sync")
    assert said(chat) == ["Other"] * 5 and history(saver) == []


@on_sqlite
def test_a_damaged_checkpoint_is_named_as_such(saver, chat):
    ask(agent().compile(checkpointer=saver), "LX-1")
    [(key, _)] = chat.state.list("langgraph/checkpoints", reverse=True, limit=1)
    chat.state.put("langgraph/checkpoints", key, b"other")

    with pytest.raises(DatabaseError, match="checkpoint cannot be read"):
        saver.get_tuple(THREAD)


@on_sqlite
@pytest.mark.parametrize("state", [MessagesState, DeltaState])
def test_pruning_checkpoints_keeps_the_state_and_the_conversation(db, saver, chat, state):
    graph = agent(state).compile(checkpointer=saver)
    for prompt in ("LX-1", "LX-2"):
        messages = ask(graph, prompt)["messages"]

    saver.prune(["t"])

    assert agent(state).compile(checkpointer=StoreSaver(db)).get_state(THREAD).values["messages"] == messages
    assert len(history(saver)) == 1 if state is MessagesState else 1 < len(history(saver)) < 6
    assert chat.info().messages == 8


@on_sqlite
def test_deleting_a_run_removes_its_values_and_sets_its_messages_aside(saver, chat):
    graph = line(Noted, lambda state: {"note": f"Of {state['messages'][-1].content}"}).compile(checkpointer=saver)
    for run in ("one", "two"):
        ask(graph, run, {**THREAD, "metadata": {"run_id": run}})

    saver.delete_for_runs(["two"])

    assert graph.get_state(THREAD).values["note"] == "Of one" and "Of two" not in in_state(chat)
    assert said(chat) == ["one"] and chat.branches(1)[0].message.text() == "two"


def test_a_copy_has_the_whole_history_and_costs_no_tokens(db, saver, chat):
    travelled(saver)

    saver.copy_thread("t", "copy")

    assert history(saver, COPY) == history(saver)
    assert said(db.conversation("copy")) == said(chat) and db.conversation("copy").entry(7).branches == 2
    assert db.usage()[0].input_tokens == 500
    db.conversation("other").append(user())
    with pytest.raises(Conflict, match="another conversation"):
        saver.copy_thread("t", "other")


@on_sqlite
def test_a_fork_and_an_archive_of_the_conversation_are_threads_too(db, saver, chat, tmp_path):
    graph = travelled(saver)
    expected, messages = history(saver), graph.get_state(THREAD).values["messages"]

    chat.fork("copy")
    assert ask(graph, "LX-3", COPY)["messages"][:8] == messages
    assert db.conversation("copy").info().messages == 12

    db.export(tmp_path / "archive", format="archive", ids=["t"])
    chat.delete()
    db.import_file(tmp_path / "archive")
    assert history(saver) == expected


@pytest.fixture
def theirs(tmp_path):
    with SqliteSaver.from_conn_string(str(tmp_path / "checkpoints.db")) as theirs:
        yield theirs


@pytest.mark.parametrize("state", [MessagesState, DeltaState])
def test_a_sqlite_savers_file_moves_in_and_again_adds_only_what_is_new(db, saver, chat, theirs, tmp_path, state):
    graph = travelled(theirs, state)

    first = saver.import_sqlite(tmp_path / "checkpoints.db")
    assert (first.conversations, first.messages, first.failures) == (1, 8, [])
    assert saver.import_sqlite(tmp_path / "checkpoints.db").unchanged == 1

    ask(graph, "LX-3")
    assert saver.import_sqlite(tmp_path / "checkpoints.db").messages == 4
    assert history(saver) == history(theirs)
    assert len(ask(agent(state).compile(checkpointer=saver), "LX-4")["messages"]) == 16
    assert said(chat) == turn("LX-1", 1) + turn("LX-2", 3) + turn("LX-3", 4) + turn("LX-4", 1)


@on_sqlite
def test_a_paused_thread_is_imported_and_none_of_its_classes_is_built(db, saver, theirs, tmp_path):
    builder = line(Noted, lambda _: {"bag": Bag("LX")}, lambda _: {"note": interrupt("Go on?")})
    ask(builder.compile(checkpointer=theirs), "Hello")
    built.clear()

    imported = saver.for_owner("ann").import_sqlite(tmp_path / "checkpoints.db")

    assert (imported.conversations, imported.messages, built) == (1, 1, [])
    assert db.conversation("t").info().owner == "ann" and history(saver) == history(theirs)
    values = builder.compile(checkpointer=saver).invoke(Command(resume="Yes."), THREAD)
    assert (values["bag"], values["note"]) == (Bag("LX"), "Yes.")


@on_sqlite
def test_the_command_imports_a_sqlite_savers_file(target, saver, chat, theirs, tmp_path):
    ask(agent().compile(checkpointer=theirs), "LX-1")

    shown = Shell(target)("import", str(tmp_path / "checkpoints.db"), "--owner", "ann")

    assert "4 messages into 1 conversation" in shown
    assert chat.info().owner == "ann" and history(saver) == history(theirs)


@on_sqlite
def test_a_thread_with_a_pickle_stays_out_whole_and_the_others_go_in(db, saver, theirs, tmp_path):
    theirs.serde = JsonPlusSerializer(pickle_fallback=True)
    ask(line(Noted, lambda _: {"bag": range(3)}).compile(checkpointer=theirs), "Hello")
    ask(agent().compile(checkpointer=theirs), "LX-1", COPY)

    [failure] = saver.import_sqlite(tmp_path / "checkpoints.db").failures

    assert "thread 't'" in failure and "pickled" in failure
    assert [info.id for info in db.conversations()] == ["copy"]
    StoreSaver(db, serde=theirs.serde).copy_from(theirs, "t")
    assert history(StoreSaver(db, serde=theirs.serde)) == history(theirs)
    with pytest.raises(NotFound, match="no thread 'none'"):
        saver.copy_from(theirs, "none")


@on_sqlite
@pytest.mark.parametrize("name", ["missing", "text", "other.db"])
def test_a_file_that_is_no_sqlite_savers_is_refused(saver, tmp_path, name):
    (tmp_path / "text").write_text("No database. " * 100)
    with contextlib.closing(sqlite3.connect(tmp_path / "other.db")) as other:
        other.execute("CREATE TABLE bags (tag)")

    with pytest.raises(InvalidArgument, match="cannot be read"):
        saver.import_sqlite(tmp_path / name)


def test_the_saver_counts_a_threads_images_by_their_size(monkeypatch):
    monkeypatch.setattr("store.integrations.langgraph.thread._MOST_CHARACTERS", 300_000)
    with Store(":memory:") as db:
        graph = line(MessagesState, lambda state: {"messages": [("assistant", "A bag.")]}).compile(StoreSaver(db))

        def show(number):
            url = "data:image/png;base64," + base64.b64encode(screenshot(number, 100_000).data).decode()
            photo = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
            graph.invoke({"messages": [photo]}, {"configurable": {"thread_id": f"t{number}"}})

        show(0)
        tracemalloc.start()
        try:
            for number in range(1, 21):
                show(number)
            gc.collect()
            assert tracemalloc.get_traced_memory()[0] < 2_500_000
        finally:
            tracemalloc.stop()
