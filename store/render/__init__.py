"""Conversations as HTML. Importing this package loads no template engine and no Markdown parser."""
