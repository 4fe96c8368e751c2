import pytest

from store import Store
from tests.samples import user


@pytest.fixture
def chat(db):
    chat = db.conversation("c", owner="ann")
    chat.append(user())
    yield chat
    assert db.check() == []


@pytest.fixture
def other(chat, target):
    """The same conversation, through a store that shares nothing with the writer's but the database."""
    with Store(target) as db:
        yield db.conversation("c", owner="ann")
