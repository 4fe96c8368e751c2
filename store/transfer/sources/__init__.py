"""Readers of the files that other tools write. Each fills a `Transcript`, and knows no store."""
