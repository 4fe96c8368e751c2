"""Usage that is reported only after its reply was appended."""

import pytest
from msgspec.structs import replace

from store import Message, NotFound, NotOwner, Policy, Store, Usage


def test_spend_corrects_the_request_of_a_reply_and_adds_none(db):
    chat = db.conversation("c", owner="ann")
    chat.append([Message("user", "Well?"), Message("assistant", "Yes.")])
    chat.spend("gpt-4o", Usage(100, 5), of=1)

    for where, holder in [(0, chat), (2, chat), (1, chat.fork("copy"))]:
        with pytest.raises(NotFound):
            holder.spend("gpt-4o", Usage(1, 1), of=where)
    with pytest.raises(NotOwner):
        db.conversation("c", owner="bob").spend("gpt-4o", Usage(1, 1), of=1)

    [bill] = db.usage(by="model")
    assert (bill.key, bill.requests, bill.unmetered, bill.input_tokens, bill.output_tokens) == ("gpt-4o", 1, 0, 100, 5)
    assert db.check() == []


def test_correcting_two_requests_to_the_same_usage_keeps_both_though_their_server_reused_an_id(db):
    chat = db.conversation("c", owner="ann")
    reply = {"id": "chatcmpl-1", "model": "local", "choices": [{"message": {"role": "assistant", "content": "Yes."}}]}
    for position in (1, 3):
        chat.append(Message("user", "Well?"))
        chat.send(Policy(1_000, "openai-chat", model="local"), lambda **_: reply)
        chat.spend("local", Usage(100, 5), of=position)

    assert [(request.position, request.usage) for request in db.requests()] == [(3, Usage(100, 5)), (1, Usage(100, 5))]
    assert db.check() == []


@pytest.mark.parametrize("first", [None, Usage(100, 1)])
def test_a_corrected_reply_is_known_when_it_comes_again_with_any_usage_that_it_had(db, first, tmp_path):
    reply = Message("assistant", "Yes.", model="gpt-4o-mini", usage=first, response_id="r1")
    corrections = [("gpt-4.1", Usage(100, 3)), ("gpt-4o-mini", first), ("gpt-4o", Usage(100, 5))]
    db.conversation("c", owner="ann").append([Message("user", "Well?"), reply])
    for model, usage in corrections:
        db.conversation("c", owner="ann").spend(model, usage, of=1)
    db.export(tmp_path / "archive.jsonl")

    with Store(tmp_path / "restored.db", owner="ann") as restored:
        restored.import_file(tmp_path / "archive.jsonl")
        for store in (db, restored):
            chat = store.conversation("c", owner="ann")
            chat.append([replace(reply, model=model, usage=usage) for model, usage in corrections])

            [bill], [request] = store.usage(by="model"), store.requests()
            assert (bill.key, bill.requests, bill.output_tokens, bill.is_complete) == ("gpt-4o", 1, 5, True)
            assert (request.usage, request.cost) == (Usage(100, 5), bill.cost)
            assert (chat.info().cost, chat.info().is_cost_partial) == (bill.cost, False)
    assert db.check() == []
