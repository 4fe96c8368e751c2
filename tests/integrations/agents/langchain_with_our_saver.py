"""LangChain's agent with both the middleware and the saver."""

from store.integrations.langgraph import StoreSaver
from tests.integrations.agents import langchain

FORMAT = "langchain"


def converse(db, prompt, run):
    langchain.converse(db, prompt, run, StoreSaver(db, **({"owner": run.owner} if run.owner else {})))
