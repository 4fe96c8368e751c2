"""``stats``."""

import click
import msgspec
from msgspec.structs import astuple

from store.cli.common import existing, json_option, open_store
from store.cli.terminal import print_json, print_table, say
from store.model.reports import ToolStats


def _seconds(value: float | None) -> str | None:
    return None if value is None else f"{value:.2f} s"


def _tool_row(tool: ToolStats) -> tuple[object, ...]:
    failed = None if tool.failure_rate is None else f"{tool.failure_rate:.0%}"
    waits = _seconds(tool.mean_seconds), _seconds(tool.longest_seconds)
    return tool.name, tool.calls, failed, tool.pending, tool.call_tokens, tool.output_tokens, *waits


@click.command()
@click.argument("id", required=False)
@click.option("--conversation", metavar="ID", help="The same as giving ID.")
@json_option
def stats(id: str | None, conversation: str | None, as_json: bool) -> None:
    """Show where the tokens went and how the tools did, in one conversation or in all.

    \b
    Example:
      transcript-store stats ticket-4711
    """
    store, id = open_store(), conversation if id is None else id
    if id is not None:
        existing(store, id)
    found = store.stats(conversation=id)
    if as_json:
        print_json(msgspec.to_builtins(found))
        return
    if not found.roles:
        say("There are no messages.")
    total = sum(role.tokens for role in found.roles)
    tables = {
        "Tokens by role": (
            ["role", ">messages", ">tokens", ">share"],
            [(*astuple(role), f"{role.tokens / total:.0%}") for role in found.roles],
        ),
        "Tools": (
            ["tool", ">calls", ">failed", ">pending", ">call tokens", ">output tokens", ">mean wait", ">longest"],
            list(map(_tool_row, found.tools)),
        ),
        "Largest outputs": (
            ["conversation", ">position", "tool", ">tokens"],
            list(map(astuple, found.largest_outputs)),
        ),
        "Usage that the providers reported": (
            ["model", ">responses", ">input", ">output", ">cache read", ">cache write"],
            list(map(astuple, found.models)),
        ),
        "Recorded windows": (
            ["model", ">requests", ">read from cache", ">median error", ">worst error"],
            [
                (model, count, *(f"{share:.1%}" for share in shares))
                for model, count, *shares in map(astuple, found.windows)
            ],
        ),
    }
    for title, (headings, rows) in tables.items():
        if rows:
            print_table(headings, rows, title)
            say("")
