"""Google's Agent Development Kit: a session service, and a plugin that windows each request."""

from store.integrations.run import needs_extra

with needs_extra("adk"):
    from store.integrations.adk.plugin import StorePlugin
    from store.integrations.adk.service import StoreSessionService

__all__ = ["StorePlugin", "StoreSessionService"]
