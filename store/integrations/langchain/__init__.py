"""Middleware for LangChain's ``create_agent``."""

from store.integrations.run import needs_extra

with needs_extra("langchain"):
    from store.integrations.langchain.middleware import StoreMiddleware

__all__ = ["StoreMiddleware"]
