"""An integration reaches an owner's conversation only when it names the owner."""

import asyncio

import pytest
from langchain.agents import create_agent
from langchain_core.language_models import GenericFakeChatModel
from msgspec import UNSET
from pydantic_ai import Agent

from store import EVERYONE, InvalidArgument, NotOwner, Store
from store.integrations.langchain import StoreMiddleware
from store.integrations.openai_agents import StoreSession
from store.integrations.pydantic_ai import StoreCapability
from tests.samples import user


def openai_agents(db, **owner):
    asyncio.run(StoreSession("c", db, **owner).add_items([{"role": "user", "content": "Hello"}]))


def langchain(db, **owner):
    middleware = StoreMiddleware(db, conversation="c", **owner)
    create_agent(GenericFakeChatModel(messages=iter(["Hi"])), middleware=[middleware]).invoke({"messages": "Hello"})


def pydantic_ai(db, **owner):
    asyncio.run(Agent("test", capabilities=[StoreCapability(db, conversation="c", **owner)]).run("Hello"))


@pytest.fixture
def anns():
    with Store(":memory:") as db:
        db.conversation("c", owner="ann").append(user())
        yield db


@pytest.mark.parametrize("run", [openai_agents, langchain, pydantic_ai])
@pytest.mark.parametrize(
    ("owner", "error"),
    [
        (None, InvalidArgument),
        ("", InvalidArgument),
        (lambda context: None, InvalidArgument),
        (lambda context: UNSET, InvalidArgument),
        ("bob", NotOwner),
    ],
)
def test_a_missing_or_wrong_owner_is_refused(anns, run, owner, error):
    with pytest.raises(error):
        run(anns, owner=owner)

    assert anns.conversation("c", owner="ann").messages() == [user()]


@pytest.mark.parametrize("run", [openai_agents, langchain, pydantic_ai])
def test_a_forgotten_owner_is_refused(anns, run):
    with pytest.raises(NotOwner):
        run(anns)

    assert anns.conversation("c", owner="ann").messages() == [user()]


@pytest.mark.parametrize("run", [openai_agents, langchain, pydantic_ai])
@pytest.mark.parametrize("owner", ["ann", EVERYONE])
def test_the_owner_and_everyone_are_let_in(anns, run, owner):
    run(anns, owner=owner)

    assert anns.conversation("c", owner="ann").messages()[1].text() == "Hello"
