"""``import``."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import click
from msgspec import UNSET, to_builtins
from rich.progress import Progress

from store.cli.common import json_option, open_store
from store.cli.import_files import Found, conversations_in
from store.cli.terminal import console, counted, one_line, print_json, say
from store.errors import Conflict, DatabaseError, InvalidArgument, NotOwner, StoreError
from store.files.recognising import recognised
from store.formats import read
from store.formats.extras import field
from store.formats.registry import ReadableName, readable
from store.model.message import Message
from store.model.results import Entry
from store.model.values import dumps
from store.repository.conversation import Conversation
from store.repository.store import Store

_MESSAGE_NUMBER = re.compile(r"Message ([0-9]+) cannot be read")


@click.command("import")
@click.argument(
    "files", nargs=-1, required=True, metavar="FILE...", type=click.Path(exists=True, dir_okay=False, path_type=Path)
)
@click.option("--format", type=click.Choice(list(readable)), help="Where it cannot be recognised.")
@click.option("--id", metavar="ID", help="The id for a single conversation, in place of the file's stem.")
@click.option("--owner", metavar="O", help="Whose conversations they are.")
@json_option
def import_(files: tuple[Path, ...], format: str | None, id: str | None, owner: str | None, as_json: bool) -> None:
    """Import JSON, JSON Lines or a SQLiteSession file. Importing again adds only what is new.

    A file holds one conversation, whose id is the file's stem, or one a line, with the line's `id`.

    \b
    Example:
      transcript-store import run.json runs.jsonl --owner u42
    """
    if id is not None and len(files) > 1:
        raise click.UsageError("--id names one conversation, so it goes with one file.")
    store = functools.cache(lambda: open_store(create=True))  # A file that holds nothing creates nothing.
    totals = Counter(conversations=0, messages=0, unchanged=0, failed=0)
    errors = console(errors=True)
    with Progress(console=errors, transient=True, disable=not errors.is_terminal, redirect_stdout=False) as progress:
        for found in (found for path in files for found in _in_file(path, progress)):
            if id is not None and not found.is_alone and not found.fault:
                raise click.UsageError(f"--id names one conversation, and {files[0]} has its own ids or holds several.")
            try:
                added = _import(found, store, format, id, owner)
                totals.update({"conversations": 1, "messages": added} if added else {"unchanged": 1})
            except DatabaseError:
                raise
            except StoreError as error:
                totals["failed"] += 1
                number = _MESSAGE_NUMBER.match(str(error))
                where = found.places[int(number[1])] if number and found.places else found.where
                errors.print(one_line(f"{where}: {error}", 2000), style="red", soft_wrap=True)
    if as_json:
        print_json(dict(totals))
    elif not totals["failed"] or totals["conversations"] or totals["unchanged"]:
        same = f" {counted(totals['unchanged'], 'conversation')} had nothing new." if totals["unchanged"] else ""
        into = counted(totals["conversations"], "conversation")
        say(f"Imported {counted(totals['messages'], 'message')} into {into}.{same}")
    if totals["failed"]:
        raise click.ClickException(f"{counted(totals['failed'], 'conversation')} could not be imported.")


def _in_file(path: Path, progress: Progress) -> Iterator[Found]:
    with path.open("rb") as file:
        task = progress.add_task("Importing", total=path.stat().st_size or None)
        try:
            for found in conversations_in(path, file):
                yield found
                if not file.closed and file.seekable():
                    progress.update(task, completed=file.tell())
        except InvalidArgument as error:
            yield Found(str(path), fault=str(error))
        except UnicodeError:
            yield Found(str(path), fault="its UTF-16 is damaged or cut short. Save it again.")
        progress.remove_task(task)


def _import(found: Found, store: Callable[[], Store], format: str | None, id: str | None, owner: str | None) -> int:
    if found.fault:
        raise InvalidArgument(found.fault)
    record = found.data if isinstance(found.data, dict) else {}
    history = field(record, "request") or found.data
    named = record.get("format") if record.get("format") in list(readable) else None
    response = field(record, "response")
    format = format or found.format or named or recognised([history, response] if response else history)
    name = cast(ReadableName, format)
    messages = read(name, history) + (read(name, response) if response else [])
    if record.get("response") and not response:
        raise InvalidArgument("its response is not a provider's response body. Make it one of the messages.")
    if isinstance(history, dict) and history.get("system") and messages and messages[0].role != "system":
        raise InvalidArgument(f"it has a system prompt where {format} has none. Name its format with --format.")
    if not messages and not named:
        raise InvalidArgument("it holds no messages.")
    whose: Any = record.get("owner", UNSET) if owner is None else owner
    chat = store().conversation(str(found.id) if id is None else id, owner=UNSET if whose is None else whose)
    info = chat.info()
    if whose is None and info.owner is not None:
        raise NotOwner(f"its owner is null, and conversation {chat.id!r} has one. Give --owner, or another --id.")
    start = _first_new(chat.id, chat.entries() if info.version else [], messages)
    if start < len(messages):
        chat.append(messages[start:], at=start, expect=info.version)
    if not info.created_at:
        _describe(chat, record, len(messages))
    return len(messages) - start


def _same(one: object, other: object) -> bool:
    return one == other or dumps(to_builtins(one)) == dumps(to_builtins(other))  # NaN does not equal itself.


def _first_new(id: str, stored: list[Entry], messages: list[Message]) -> int:
    """A log that is still being written can end in half a reply, which is then replaced by the whole one."""
    if _same([entry.message for entry in stored], messages):  # An export lacks the gaps that a prune left.
        return len(messages)
    for at, entry in enumerate(stored):
        if entry.position >= len(messages):
            return len(messages)
        old, new = entry.message, messages[entry.position]
        if _same(old, new):
            continue
        grew = old.role == new.role == "assistant" and (not old.stop_reason or len(new.content) > len(old.content))
        continues = grew and _same(old.content, new.content[: len(old.content)])
        if continues and _all_occur(stored[at + 1 :], messages[entry.position :]):
            return entry.position
        raise Conflict(
            f"conversation {id!r} exists, and has another message at position {entry.position}. "
            "Import this one under another --id."
        )
    return min(len(messages), stored[-1].position + 1) if stored else 0


def _all_occur(stored: list[Entry], messages: list[Message]) -> bool:
    """Whether ``messages`` has all the stored ones, in their order. Each search goes on where the last one ended."""
    rest = iter(messages)
    return all(any(_same(entry.message, message) for message in rest) for entry in stored)


def _describe(chat: Conversation, record: dict[str, Any], count: int) -> None:
    title, metadata = record.get("title"), field(record, "metadata")
    if isinstance(title, str) or metadata or not count:
        chat.update(title=title if isinstance(title, str) else None, metadata=metadata or None)
    match record.get("summary"):
        case {"text": str(text), "through": int(through)} if 0 <= through < count and text.strip():
            chat.summarize(text, through=through)
