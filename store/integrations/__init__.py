"""`Run`, and a module or a package for each agent framework. Importing this one imports none of the frameworks."""

from store.integrations.run import Run

__all__ = ["Run"]
