"""A checkpointer for LangGraph, which keeps a thread's messages as the rows of a conversation."""

from store.integrations.run import needs_extra

with needs_extra("langgraph"):
    from store.integrations.langgraph.saver import StoreSaver

__all__ = ["StoreSaver"]
