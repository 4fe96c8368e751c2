"""The quicker ways to write an append store just what the plain way does."""

import pytest
from sqlalchemy import text

from store import Message, Store, Text, Usage
from store.database.session import Session
from store.log import writer
from tests.samples import answer, calls, every_kind_of_part, prose, says, task, user

_STORED = (
    "SELECT m.position, role, origin, envelope, id, pinned, m.tokens, running_tokens, turn_position, m.reply_position, "
    "ready_for, ready_from, input_tokens, body, exact_json, data, call_position, call_id, status, output_position "
    "FROM store_messages AS m LEFT JOIN store_parts AS p USING (conversation_id, branch, position) "
    "LEFT JOIN store_tool_calls USING (conversation_id, branch, position, part_index) "
    "WHERE conversation_id = :id ORDER BY m.position, p.part_index"
)


@pytest.mark.parametrize(
    "messages",
    [
        [user()] * 100,
        [*task(30), Message("user", "Well?", id="mine", pinned=True), says(usage=Usage(9, 2)), *task(30, prefix="d")],
        [*task(20), *every_kind_of_part(), *task(20, prefix="d")],
        [user(), says(prose(20_000)), *task(30)],
    ],
    ids=["all alike", "one differs", "every kind of part", "one is long"],
)
def test_a_batch_stores_the_rows_that_single_appends_do(db, engine, messages):
    db.conversation("at once").append(messages)
    for message in messages:
        db.conversation("singly").append(message)

    with engine.connect() as connection:
        at_once, singly = (connection.execute(text(_STORED), {"id": id}).all() for id in ("at once", "singly"))
    assert at_once == singly
    assert db.conversation("at once").messages() == messages
    assert db.check() == []


@pytest.mark.slow
def test_on_postgresql_an_append_takes_two_short_statements(postgres_target, monkeypatch):
    sent, compiled = [], Session.rows

    def heard(session, statement, /, **values):
        sent.append(statement.compiled(session.dialect)[0])
        return compiled(session, statement, **values)

    with Store(postgres_target) as db, Store(postgres_target) as other:
        db.conversation("c").append([user(), calls("a")])
        other.conversation("first").append(user())  # A store's first append also looks whether search is enabled.
        monkeypatch.setattr(Session, "rows", heard)
        other.conversation("c").append([answer("a"), calls("b")])

    assert len(sent) == 2
    assert max(map(len, sent)) <= 4096  # psycopg would parse a longer one anew at every run.


@pytest.mark.slow
def test_a_write_between_reading_the_end_and_appending_is_followed(postgres_target, monkeypatch):
    read_end = writer.read_end
    with Store(postgres_target) as db, Store(postgres_target) as other:

        def overtaken(session, id):
            monkeypatch.undo()
            end = read_end(session, id)
            other.conversation("c").append(calls("b"), at=1)
            return end

        other.conversation("c").append([user(), calls("a")])
        monkeypatch.setattr(writer, "read_end", overtaken)
        db.conversation("c").append(answer("b"))

        assert [(one.call.call_id, one.status) for one in db.conversation("c").tool_calls()] == [("b", "ok")]
        assert db.check() == []


def test_changing_a_message_or_a_window_afterwards_changes_nothing_later(chat):
    def spoiling(message):
        message.content.clear()
        return 1

    given = [user(), calls("a", args={"tags": ["LX"]})]
    chat.append(given)
    given[1].content.clear()
    chat.append(answer("a"))
    counted, window = chat.window(None, format="anthropic", counter=spoiling), chat.window(None, format="anthropic")
    window.request["messages"][1]["content"][0]["input"]["tags"].clear()

    assert chat.tool_call("a").status == "ok"
    assert counted.request == chat.window(None, format="anthropic").request != window.request
    assert window.messages[1].content[0].args == {"tags": ["LX"]}


def test_an_append_follows_what_another_store_wrote_meanwhile(db, target):
    db.conversation("c").append([user(), calls("a")])
    with Store(target) as other:
        other.conversation("c").append(calls("b"), at=1)
    db.conversation("c").append([answer("b"), Message("user", [Text("And?")])])

    assert [(one.call.call_id, one.status) for one in db.conversation("c").tool_calls()] == [("b", "ok")]
    assert db.check() == []
