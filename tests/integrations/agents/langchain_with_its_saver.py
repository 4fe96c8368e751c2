"""LangChain's agent with a checkpointer that the store knows nothing of, which keeps its own copy of the history."""

from weakref import WeakKeyDictionary

from langgraph.checkpoint.memory import InMemorySaver

from tests.integrations.agents import langchain

FORMAT = "langchain"
_savers = WeakKeyDictionary()


def converse(db, prompt, run):
    saver = _savers.setdefault(db, {}).setdefault(run.owner, InMemorySaver())
    langchain.converse(db, prompt, run, None if run.asks else saver)
