"""The one cache: how each conversation ended."""

import gc
import tracemalloc

from store import Message, Store, Text
from store.repository import cache
from tests.samples import answer, calls, prose, says, user


def test_it_holds_no_more_than_its_room_in_real_bytes_whatever_is_appended(monkeypatch):
    monkeypatch.setattr(cache, "_ROOM_BYTES", 2**18)
    wide = [f"{number:🧳>120}" for number in range(20)]
    with Store(":memory:") as db:
        db.conversation("warm").append([user(), calls(*wide)])
        tracemalloc.start()
        for number in range(300):
            said = [calls(*(id + str(number) for id in wide))] if number % 4 == 0 else [says(prose(2000, number))]
            db.conversation(f"{number:0>250}").append(said)
        del said
        gc.collect()
        full = tracemalloc.get_traced_memory()[0]
        db._shared.ends._entries.clear()
        held = full - tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()

    assert 2**16 < held <= 2**18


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
