"""A session manager for Strands Agents."""

from store.integrations.run import needs_extra

with needs_extra("strands"):
    from store.integrations.strands.manager import StoreSessionManager

__all__ = ["StoreSessionManager"]
