"""Alembic migrations, installed as ``store.migrations``."""
