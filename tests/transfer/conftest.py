import json
from contextlib import contextmanager

import pytest

from store import Store, fit
from store.model.validation import checked_messages
from store.transfer.files import read_file
from store.transfer.transcript import Transcript, Unreadable
from tests.rules import RULEBOOKS, violations
from tests.transfer.samples import leaves, statuses


def assert_is_sound(transcript):
    """Any transcript can be stored, and each of its paths gives a window that every provider accepts."""
    keys = [node.key for node in transcript.nodes if node.key]
    assert len(set(keys)) == len(keys)
    assert all(node.parent is None or node.parent < at for at, node in enumerate(transcript.nodes))
    for leaf in leaves(transcript):
        messages = checked_messages([transcript.nodes[at].message for at in transcript.path(leaf)])
        for format in RULEBOOKS:
            assert violations(format, fit(messages, None, format=format).request) == []
    for child in transcript.children:
        assert_is_sound(child)


class Files:
    """Saves data and reads it back. A list goes into a ``.jsonl`` file one item a line."""

    def __init__(self, folder):
        self.folder = folder

    def save(self, data, name="run.jsonl"):
        if not isinstance(data, (str, bytes)):
            records = data if name.endswith(".jsonl") and isinstance(data, list) else [data]
            data = "".join(json.dumps(record) + "\n" for record in records)
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        return path

    def all(self, data, name="run.jsonl", **options):
        return list(read_file(self.save(data, name), **options))

    def one(self, data, name="run.jsonl", **options):
        [found] = self.all(data, name, **options)
        assert isinstance(found, Transcript), found
        assert_is_sound(found)
        return found

    @contextmanager
    def imported(self, data, **options):
        """Its one conversation, in a store of its own."""
        with Store(":memory:") as db:
            assert db.import_file(self.save(data), **options).failures == []
            [info] = db.conversations()
            yield db.conversation(info.id)
            assert db.check() == []

    def statuses(self, data, **options):
        with self.imported(data, **options) as chat:
            return statuses(chat)

    def refusal(self, data, name="run.jsonl", **options):
        [found] = self.all(data, name, **options)
        assert isinstance(found, Unreadable)
        return found


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)
