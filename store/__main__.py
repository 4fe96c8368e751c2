"""``python -m store``."""

from store.cli import main

main(prog_name="transcript-store")
