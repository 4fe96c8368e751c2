"""The viewer's command, ``serve``."""

import secrets
import socket
from contextlib import suppress
from typing import Any

import click

from store.cli.options import open_store, owner_option


@click.command()
@click.option("--port", type=click.IntRange(0, 65535), default=0, metavar="N", help="By default, any that is free.")
@owner_option()
def serve(port: int, owner: Any) -> None:
    """Browse the conversations in a web page, on this machine only. It prints the address, and only reads.

    \b
    Example:
      transcript-store serve --port 8800
    """
    try:
        import uvicorn

        from store.render.viewer import viewer
    except ImportError as error:
        raise click.ClickException('The viewer needs the extra web: pip install "transcript-store[web]".') from error
    store, token = open_store(), secrets.token_urlsafe(24)
    app = viewer(store.for_owner(owner) if isinstance(owner, str) else store, token)
    with socket.create_server(("127.0.0.1", port)) as listener, suppress(KeyboardInterrupt):
        click.echo(f"http://127.0.0.1:{listener.getsockname()[1]}/{token}/")
        click.echo("Whoever has this address on this machine can read the store. Ctrl-C stops.", err=True)
        uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off", ws="none")).run([listener])
