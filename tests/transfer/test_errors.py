"""Errors carry fields, so that nobody has to read their text."""

import json
import pickle

import pytest

from store import EVERYONE, BudgetTooSmall, Conflict, InvalidArgument, InvalidMessage, Message, NotOwner, Store, formats

HELLO = {"role": "user", "content": "Hello."}


@pytest.fixture
def store():
    with Store(":memory:", owner=EVERYONE) as store:
        store.conversation("run", owner="ann").append(Message("user", "Where is my bag?"))
        yield store


@pytest.mark.parametrize(
    ("data", "kind", "argument"),
    [
        ({"rows": 1}, InvalidArgument, "format"),
        (
            [{"role": "tool", "tool_call_id": "a"}, {"role": "user", "parts": [{"text": "Hi"}]}],
            InvalidArgument,
            "format",
        ),
        ({"messages": [HELLO], "owner": "ann"}, Conflict, "id"),
        ({"messages": [HELLO], "owner": None}, NotOwner, "owner"),
    ],
)
def test_a_failed_import_names_the_argument_that_would_put_it_right(store, files, data, kind, argument):
    path, failures = files.save(data, "run.json"), []

    with pytest.raises(kind) as raised:
        store.import_file(path)
    result = store.import_file(path, on_failure=failures.append)

    error = raised.value
    assert error.argument == argument and f"{argument}=" in error.advice and " --" not in str(error)
    assert error.reason.startswith(f"{path}") and str(error) == f"{error.reason} {error.advice}"
    assert result.failures == failures == [str(error)]
    for copy in (failures[0].error, pickle.loads(pickle.dumps(failures[0])).error):
        assert (type(copy), copy.reason, copy.argument) == (type(error), error.reason, argument)


def test_a_message_that_cannot_be_read_is_named_by_its_index_and_in_a_file_by_its_line(files):
    messages = [HELLO, HELLO, {"role": 7, "content": "Hello."}]

    with pytest.raises(InvalidMessage) as raised:
        formats.read("openai-chat", messages)

    assert pickle.loads(pickle.dumps(raised.value)).index == 2
    assert files.refusal("\n\n".join(map(json.dumps, messages))).where.endswith("run.jsonl:5")


def test_an_error_with_its_own_arguments_keeps_its_text_and_its_response_when_pickled():
    error = BudgetTooSmall(100, 900, has_pins=True)
    error.response = {"id": "msg_1"}

    copy = pickle.loads(pickle.dumps(error))

    assert (type(copy), str(copy), copy.needed, copy.response) == (BudgetTooSmall, str(error), 900, {"id": "msg_1"})
