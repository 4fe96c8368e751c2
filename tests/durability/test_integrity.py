import pytest

from store import DatabaseError
from tests.samples import calls, task


@pytest.fixture
def chat(db):
    chat = db.conversation("c", owner="u")
    chat.append([*task(4), calls("open")])
    return chat


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE store_conversations SET message_count = 3",
        "UPDATE store_conversations SET tokens = 1",
        "UPDATE store_conversations SET next_position = 2",
        "UPDATE store_messages SET running_tokens = 0 WHERE position = 4",
        "UPDATE store_messages SET turn_position = NULL",
        "UPDATE store_parts SET call_position = NULL",
        "DELETE FROM store_tool_calls WHERE position = 3",
        "UPDATE store_tool_calls SET status = 'ok'",
        "UPDATE store_tool_calls SET owner = 'someone'",
    ],
)
def test_check_finds_what_differs_from_the_parts_and_repair_rebuilds_it(db, chat, sql, damage):
    before = chat.entries(), chat.tool_calls(), chat.window(200).request, chat.info().tokens
    assert db.check() == []
    sql(damage)

    assert db.check() == db.check(repair=True) != []
    assert db.check() == []
    assert (chat.entries(), chat.tool_calls(), chat.window(200).request, chat.info().tokens) == before


@pytest.mark.parametrize("body", ["{", '{"type":"Hologram"}', '{"type":"ToolOutput","name":7}'])
def test_a_row_that_cannot_be_decoded_is_named_and_never_skipped(db, chat, sql, body):
    sql(f"UPDATE store_parts SET body = '{body}' WHERE position = 2")

    for read in (chat.messages, chat.entries, chat.tool_calls):
        with pytest.raises(DatabaseError, match="Part 0 of message 2 in conversation 'c'"):
            read()
    assert "message 2" in db.check(repair=True)[0]


def test_damaged_metadata_is_named_and_can_be_set_again(db, chat, sql):
    sql("UPDATE store_conversations SET metadata = '{'")

    with pytest.raises(DatabaseError, match="conversation 'c'"):
        db.conversations()
    assert "metadata" in db.check()[0]
    chat.update(metadata=None)
    assert db.check() == []
