"""Usage that is reported only after its reply was appended."""

import pytest

from store import Message, NotFound, NotOwner, Usage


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
