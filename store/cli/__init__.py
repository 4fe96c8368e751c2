"""The ``transcript-store`` command."""

import warnings
from typing import Any

import click

from store import ErasureWarning, StoreError
from store.cli import conversations, servers, transfer, upkeep, usage, windows
from store.cli.terminal import visible


class _Commands(click.Group):
    def main(self, *args: Any, **kwargs: Any) -> Any:
        """Every error ends with status 1, click's own too."""
        try:
            return super().main(*args, **kwargs)
        except SystemExit as exit:
            raise SystemExit(1 if exit.code else 0) from None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings(action="error", category=ErasureWarning):
                return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly on this one.
        except (StoreError, ErasureWarning, OSError) as error:
            raise click.ClickException(visible(str(error))) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.option(
    "--db",
    "target",
    metavar="TARGET",
    envvar="TRANSCRIPT_STORE_DB",
    show_envvar=True,
    default="transcripts.db",
    show_default=True,
    help="A SQLite path or a PostgreSQL URL.",
)
@click.version_option(package_name="transcript-store")
@click.pass_context
def main(ctx: click.Context, target: str) -> None:
    """Keep AI agents' conversations, and see what the agents did.

    \b
    Example:
      transcript-store --db agent.db import run.json
      transcript-store --db agent.db show run
    """
    ctx.obj = target


for _command in (
    transfer.import_,
    conversations.list_,
    conversations.show,
    conversations.calls,
    conversations.search,
    servers.serve,
    usage.stats,
    usage.usage,
    usage.requests,
    windows.window,
    windows.prune,
    transfer.export,
    servers.mcp,
    upkeep.redact,
    upkeep.erase,
    upkeep.expire,
    upkeep.db,
):
    main.add_command(_command)
