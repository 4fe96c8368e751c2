"""Moving conversations in and out: ``import`` and ``export``."""

import sys
from pathlib import Path
from typing import Any

import click
from msgspec import UNSET
from rich.progress import Progress

from store import (
    EVERYONE,
    FormatName,
    Imported,
    ImportFailure,
    Policy,
    SchemaMissing,
    Store,
    export_formats,
    formats,
    has_checkpoints,
    has_conversations,
    import_formats,
    render_html,
)
from store.cli.options import (
    NOT_NEGATIVE,
    date_option,
    existing,
    format_option,
    json_option,
    metadata_option,
    open_store,
    owner_option,
)
from store.cli.terminal import console, one_line, print_json, say
from store.render.words import counted
from store.transfer.output import exact_json, write_file

_MOST_SHOWN = 8
_ADVICE = {
    "format": "If it holds messages, name its format with --format.",
    "id": "Import this one under another --id.",
    "owner": "Give --owner, or another --id.",
}
"""By the argument that an error names, what to do about it with this command."""


@click.command("import")
@click.argument("paths", nargs=-1, required=True, metavar="PATH...", type=click.Path(exists=True, path_type=Path))
@click.option("--format", type=click.Choice(import_formats()), help="Where it cannot be recognised.")
@click.option("--id", metavar="ID", help="The id for a single conversation, in place of its own.")
@owner_option("Whose conversations they are.")
@click.option("--errors", metavar="REGEX", help="Marks a failed output, in place of a leading Error or Traceback.")
@json_option
def import_(
    paths: tuple[Path, ...], format: str | None, id: str | None, owner: Any, errors: str | None, as_json: bool
) -> None:
    """Import files or whole folders: agents' logs, data exports, histories and archives.

    Importing again adds only what is new.

    \b
    Example:
      transcript-store import ~/.claude/projects
      transcript-store import run.json runs.jsonl --owner u42
    """
    if id is not None and (len(paths) > 1 or paths[0].is_dir()):
        raise click.UsageError("--id names one conversation, so it goes with one file.")
    store, stderr, total = _store_for(paths, format), console(errors=True), Imported()

    def show_failure(failure: str) -> None:
        if isinstance(failure, ImportFailure) and failure.error.argument in _ADVICE:
            failure = f"{failure.error.reason} {_ADVICE[failure.error.argument]}"
        stderr.print(one_line(failure, 2000), style="red", soft_wrap=True)

    with Progress(console=stderr, transient=True, disable=not stderr.is_terminal, redirect_stdout=False) as bars:
        bar = bars.add_task("Importing", total=None)
        for path in paths:
            if has_checkpoints(path):
                result = _import_checkpoints(store, path, owner, has_options=bool(format or id or errors))
                for failure in result.failures:
                    show_failure(failure)
            else:
                result = store.import_file(
                    path,
                    format=format,
                    id=id,
                    owner=owner,
                    errors=errors,
                    progress=lambda done, size: bars.update(bar, completed=done, total=size or None),
                    on_failure=show_failure,
                )
            total += result
    if as_json:
        print_json(_imported_json(total))
    else:
        _print_imported(total)
    if total.failures:
        raise click.ClickException(f"{counted(len(total.failures), 'conversation')} could not be imported.")
    if all(path.is_dir() for path in paths) and not (total.conversations or total.unchanged):
        raise click.ClickException("No .json, .jsonl, .ndjson or .zip file there holds a conversation.")


def _import_checkpoints(store: Store, path: Path, owner: Any, *, has_options: bool) -> Imported:
    if has_options:
        raise click.UsageError(f"{path} holds LangGraph's checkpoints, which take no --format, --id or --errors.")
    try:
        from store.integrations.langgraph import StoreSaver
    except ImportError as error:
        raise click.ClickException(f"{path} holds LangGraph's checkpoints. {error}") from error
    return StoreSaver(store, owner=owner).import_sqlite(path)


def _store_for(paths: tuple[Path, ...], format: str | None) -> Store:
    """Create a database only if the files hold a conversation. Otherwise read them in memory, to report errors."""
    try:
        return open_store()
    except SchemaMissing:
        if any(has_checkpoints(path) or has_conversations(path, format) for path in paths):
            return open_store(migrate=True)
        return click.get_current_context().with_resource(Store(":memory:", owner=EVERYONE))


def _imported_json(total: Imported) -> dict[str, Any]:
    """The keys about what was left out appear only where there is any."""
    counts = {"conversations": total.conversations, "messages": total.messages, "unchanged": total.unchanged}
    left_out = {"passed_over": total.passed_over, "skipped": total.skipped, "warnings": total.warnings}
    return {**counts, "failed": len(total.failures), **{name: value for name, value in left_out.items() if value}}


def _print_imported(total: Imported) -> None:
    if total.conversations or total.unchanged or not (total.failures or total.skipped):
        same = f" {counted(total.unchanged, 'conversation')} had nothing new." if total.unchanged else ""
        say(f"Imported {counted(total.messages, 'message')} into {counted(total.conversations, 'conversation')}.{same}")
    reasons = [f"{reason}: {count:,}" for reason, count in total.passed_over.items()]
    _print_list(f"Passed over {counted(sum(total.passed_over.values()), 'record')}:", reasons)
    _print_list(f"Skipped {counted(len(total.skipped), 'file')} with no conversation:", total.skipped)
    _print_list(f"Calls are left unanswered in {counted(len(total.warnings), 'file')}:", total.warnings, "yellow")


def _print_list(heading: str, lines: list[str], style: str = "dim") -> None:
    more = [f"and {len(lines) - _MOST_SHOWN:,} more, which --json lists"] if len(lines) > _MOST_SHOWN else []
    if lines:
        say("\n  ".join([heading, *map(one_line, lines[:_MOST_SHOWN]), *more]), style)


@click.command()
@click.argument("ids", nargs=-1, metavar="[ID]...")
@click.option(
    "--format",
    type=click.Choice([*export_formats(), "html"]),
    help="What to write. By default anda, or with --owner and no ID an archive.",
)
@click.option("--output", "-o", type=click.Path(path_type=Path), help="A file, or for html a folder, to write.")
@owner_option()
@date_option("--since", "Only those last changed then or later.")
@date_option("--until", "Only those last changed before then.")
@metadata_option
@click.option("--budget", type=NOT_NEGATIVE, metavar="N", help="For html: also show what a model sees at this budget.")
@format_option("--for", "provider", help="With --budget: whose window to show.")
def export(
    ids: tuple[str, ...], format: Any, output: Path | None, budget: int | None, provider: FormatName, **filters: Any
) -> None:
    """Write conversations as JSON, as an archive that loses nothing, as ATIF, for fine-tuning, or as HTML.

    \b
    Example:
      transcript-store export ticket-4711 --format html --budget 4000 > ticket.html
      transcript-store export --format html -o pages
      transcript-store export --format archive -o backup.jsonl
      transcript-store export --owner u42 > u42.jsonl
    """
    # This is how a user's request for their data is answered, and only an archive has all of it.
    format = format or ("anda" if ids or filters["owner"] is UNSET else "archive")
    is_filtered = any(filters[name] for name in ("since", "until", "metadata"))
    is_one = len(ids) == 1 and not is_filtered
    if budget is not None and format != "html":
        raise click.UsageError("--budget goes with --format html. `window --json` prints a request that fits a budget.")
    if format == "html" and not (is_one or output):
        raise click.UsageError("Name a conversation, or with -o a folder for the pages of several.")
    if format in formats.FORMATS and not (ids or output or is_filtered) and filters["owner"] is UNSET:
        raise click.UsageError("Name a conversation, or an --owner; or with -o a file for all of them.")
    store, file = open_store(), output or sys.stdout.buffer
    chats = [existing(store, id, filters["owner"]) for id in ids]
    policy = None if budget is None else Policy(budget, provider, cache=False)
    filters["ids"] = ids or None
    if format == "html" and output and not (is_one and output.suffix.lower() in (".html", ".htm")):
        from store.render.page import write_site  # The template engine is slow to import.

        chosen = store.preview_export(**filters, children=False)
        count = write_site(store, chosen, output, policy, owner=filters["owner"])
        output /= "index.html"
    elif is_one and format in (*formats.FORMATS, "html"):
        [chat], count = chats, 1
        if format == "html":
            content = render_html(chat, policy).encode()
        else:
            content = exact_json(formats.write(format, chat.messages()))
        write_file(file, content + b"\n")
    else:
        count = store.export(file, format=format, **filters)
    sys.stdout.buffer.flush()
    if output:
        say(f"Exported {counted(count, 'conversation')} to {output}.", errors=True)
