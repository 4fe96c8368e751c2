"""Deleting data, and looking after the database: ``redact``, ``erase``, ``expire`` and ``db``."""

import logging
import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import click

from store import ConversationInfo, RedactionPreview, Store
from store.cli.options import confirm, existing, json_option, open_store, yes_option
from store.cli.terminal import local_time, report, say
from store.model.text import REPLACEMENT
from store.render.words import counted

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


@click.command()
@click.argument("id")
@click.argument("text", required=False)
@click.option("--regex", is_flag=True, help="TEXT is a regular expression, in Python's syntax.")
@click.option("--replacement", default=REPLACEMENT, show_default=True, help="What stands in its place.")
@yes_option
@json_option
def redact(id: str, text: str | None, regex: bool, replacement: str, yes: bool, as_json: bool) -> None:
    """Remove a secret from a conversation and its children, for good.

    Leave TEXT out to be asked for it, which keeps it out of your shell's history.

    \b
    Example:
      transcript-store redact ticket-4711 --regex 'sk-[A-Za-z0-9]+'
    """
    chat = existing(open_store(), id)
    text = click.prompt("Text to redact", hide_input=True, err=True) if text is None else text
    try:
        what = re.compile(text) if regex else text
    except re.error as error:
        raise click.ClickException(f"The regular expression has a mistake at character {error.pos}.") from None
    previews = chat.preview_redact(what, replacement=replacement)
    if any(preview.places for preview in previews):
        for preview in previews:
            _announce_redaction(preview, errors=as_json)
        confirm(yes)
    count = chat.redact(what, replacement=replacement, expect=previews[0].version)
    report({"redacted": count}, f"Redacted {counted(count, 'place')}.", as_json=as_json)


def _announce_redaction(preview: RedactionPreview, *, errors: bool) -> None:
    if preview.places:
        places = counted(sum(preview.places.values()), "place")
        kinds = ", ".join(f"{count:,} in {place}" for place, count in preview.places.items())
        say(f"This changes {places} of {preview.conversation_id!r}: {kinds}.", errors=errors)
    if preview.unsealed:
        say(f"It also takes signed or encrypted content from {counted(preview.unsealed, 'message')}.", errors=errors)


@click.command()
@click.option("--owner", metavar="O", required=True, help="Whose conversations.")
@yes_option
@json_option
def erase(owner: str, yes: bool, as_json: bool) -> None:
    """Delete all of an owner's conversations and state. On SQLite, also remove their bytes from the file.

    \b
    Example:
      transcript-store erase --owner u42
    """
    store = open_store()
    families = [_family(store, info) for info in store.conversations(owner=owner, totals=False)]
    and_state = ", and that owner's state" if store.state(owner=owner).namespaces() else ""
    if families or and_state:
        say(f"This deletes {_size_of(families)} of {owner!r}{and_state}.", errors=as_json)
        confirm(yes)
    count = store.erase(owner=owner)
    report({"deleted": count}, f"Deleted {counted(count, 'conversation')}.", as_json=as_json)


def _read_age(ctx: click.Context, param: click.Parameter, age: str) -> datetime:
    """The time that was so long ago."""
    if match := re.fullmatch(r"([0-9]{1,9}) ?([smhdw])", age.strip()):
        with suppress(OverflowError):
            return datetime.now(UTC) - timedelta(**{_UNITS[match[2]]: int(match[1])})
    raise click.BadParameter("give a number and a unit (s, m, h, d or w), such as 90d.")


@click.command()
@click.option("--older-than", "before", metavar="AGE", required=True, callback=_read_age, help="Such as 90d or 12h.")
@click.option("--requests", is_flag=True, help="Also delete the ledger's requests of that age, and so their bill.")
@yes_option
@json_option
def expire(before: datetime, requests: bool, yes: bool, as_json: bool) -> None:
    """Delete the conversations that have not changed for a time.

    \b
    Example:
      transcript-store expire --older-than 90d --yes
    """
    store = open_store()

    def is_old(info: ConversationInfo) -> bool:
        return info.updated_at is not None and info.updated_at < before

    if not yes:
        families = (_family(store, info) for info in store.conversations(until=before, totals=False))
        if expired := [family for family in families if all(map(is_old, family))]:
            say(f"This deletes {_size_of(expired)} last changed before {local_time(before)}.", errors=as_json)
        if requests:
            say(f"Every request from before {local_time(before)} leaves the bill.", errors=as_json)
        if expired or requests:
            confirm(yes)
    count = store.expire(before=before, requests=requests)
    report({"deleted": count}, f"Deleted {counted(count, 'conversation')}.", as_json=as_json)


def _family(store: Store, parent: ConversationInfo) -> list[ConversationInfo]:
    """A conversation and its descendants."""
    return [parent, *store.conversation(parent.id).children(deep=True, totals=False)]


def _size_of(families: list[list[ConversationInfo]]) -> str:
    messages = counted(sum(info.messages for family in families for info in family), "message")
    if children := sum(map(len, families)) - len(families):
        messages += f", with those of {counted(children, 'child conversation')}"
    return f"{counted(len(families), 'conversation')} ({messages})"


@click.group()
def db() -> None:
    """Look after the database.

    \b
    Example:
      transcript-store db check
    """


class _PrintedLog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage(), errors=True)


@db.command()
def upgrade() -> None:
    """Make the tables, or migrate them to this release.

    \b
    Example:
      transcript-store --db postgresql://app@db.internal/agents db upgrade
    """
    progress = logging.getLogger("store.upgrade")
    printed, level = _PrintedLog(), progress.level
    progress.addHandler(printed)
    progress.setLevel(logging.INFO)
    try:
        open_store(migrate="always")
    finally:
        progress.removeHandler(printed)
        progress.setLevel(level)
    say("The schema is up to date.")


@db.command()
@click.option("--repair", is_flag=True, help="Rebuild them from the parts.")
@json_option
def check(repair: bool, as_json: bool) -> None:
    """Verify the counts, the running totals, the call index, the ledger, state and children.

    \b
    Example:
      transcript-store db check --repair
    """
    store = open_store()
    faults = store.check(repair=repair)
    left = store.check() if repair and faults else faults
    repaired = [fault for fault in faults if fault not in left]
    lines = [*(f"Repaired. {fault}" for fault in repaired), *left] or ["No faults."]
    report({"faults": left, "repaired": repaired}, "\n".join(lines), as_json=as_json)
    if left:
        remedy = "Restore what is damaged from a backup." if repair else "--repair rebuilds what the parts can give."
        raise click.ClickException(f"The database has {counted(len(left), 'fault')}. {remedy}")


@db.command("enable-search")
def enable_search() -> None:
    """Build the full-text index.

    \b
    Example:
      transcript-store db enable-search
    """
    open_store().enable_search()
    say("Search is on.")


@db.command()
def distribute() -> None:
    """Shard the tables by conversation, on Citus.

    \b
    Example:
      transcript-store --db postgresql://app@coordinator.internal/agents db distribute
    """
    open_store().distribute()
    say("The tables are sharded by conversation.")
