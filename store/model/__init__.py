"""Parts, messages and how they hang together. Nothing here knows a provider or a database."""
