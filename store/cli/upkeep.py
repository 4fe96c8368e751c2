"""Deleting data, and looking after the database: ``redact``, ``erase``, ``expire`` and ``db``."""

import logging
import re
import warnings
from datetime import UTC, datetime, timedelta
from typing import Any

import click

from store.cli.options import confirm, existing, json_option, open_store, with_children, yes_option
from store.cli.terminal import counted, local_time, print_json, say
from store.errors import ErasureWarning
from store.model.reports import RedactionPreview
from store.model.results import ConversationInfo
from store.model.text import REPLACEMENT
from store.repository.store import Store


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
    plans = chat.preview_redact(what, replacement=replacement)
    if any(plan.places for plan in plans):
        _announce_redaction(plans, as_json)
        confirm(yes)
    with warnings.catch_warnings(action="error", category=ErasureWarning):
        try:
            count = chat.redact(what, replacement=replacement, expect=plans[0].version if plans else 0)
        except ErasureWarning as warning:
            raise click.ClickException(str(warning)) from None
    if as_json:
        print_json({"redacted": count})
    else:
        say(f"Redacted {counted(count, 'place')}.")


def _announce_redaction(plans: list[RedactionPreview], as_json: bool) -> None:
    """Say what would change, without showing the text that matched."""
    for plan in plans:
        if plan.places:
            kinds = ", ".join(f"{count:,} in {place}" for place, count in plan.places.items())
            places = counted(sum(plan.places.values()), "place")
            say(f"This changes {places} of {plan.conversation_id!r}: {kinds}.", errors=as_json)
        if plan.unsealed:
            say(f"It also takes signed or encrypted content from {counted(plan.unsealed, 'message')}.", errors=as_json)


_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def _families(store: Store, infos: list[ConversationInfo]) -> list[list[ConversationInfo]]:
    return [[one for one, _ in with_children(store, [info])] for info in infos]


def _announce(going: list[list[ConversationInfo]], which: str, yes: bool, as_json: bool) -> None:
    messages = counted(sum(info.messages for family in going for info in family), "message")
    if children := sum(map(len, going)) - len(going):
        messages += f", with those of {counted(children, 'child conversation')}"
    say(f"This deletes {counted(len(going), 'conversation')} ({messages}) {which}.", errors=as_json)
    confirm(yes)


def _report(count: int, as_json: bool) -> None:
    if as_json:
        print_json({"deleted": count})
    else:
        say(f"Deleted {counted(count, 'conversation')}.")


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
    going = _families(store, store.conversations(owner=owner))
    has_state = bool(store.state(owner=owner).namespaces())
    if going or has_state:
        _announce(going, f"of {owner!r}" + ", and that owner's state" * has_state, yes, as_json)
    with warnings.catch_warnings(action="error", category=ErasureWarning):
        try:
            _report(store.erase(owner=owner), as_json)
        except ErasureWarning as warning:
            raise click.ClickException(str(warning)) from None


def _moment_ago(ctx: click.Context, param: click.Parameter, age: str) -> datetime:
    found = re.fullmatch(r"([0-9]{1,9}) ?([smhdw])", age.strip())
    try:
        if found:
            return datetime.now(UTC) - timedelta(**{_UNITS[found[2]]: int(found[1])})
    except OverflowError:
        pass
    raise click.BadParameter("give a number and a unit (s, m, h, d or w), such as 90d.")


@click.command()
@click.option("--older-than", "before", metavar="AGE", required=True, callback=_moment_ago, help="Such as 90d or 12h.")
@yes_option
@json_option
def expire(before: Any, yes: bool, as_json: bool) -> None:
    """Delete the conversations that have not changed for a time.

    \b
    Example:
      transcript-store expire --older-than 90d --yes
    """
    store = open_store()
    if not yes:
        mark = ConversationInfo("", None, None, None, 0, 0, 0, before, before)
        old = _families(store, store.conversations(after=mark))
        going = [family for family in old if all(info.updated_at < before for info in family)]
        if going:
            _announce(going, f"last changed before {local_time(before)}", yes, as_json)
    _report(store.expire(before=before), as_json)


@click.group()
def db() -> None:
    """Look after the database.

    \b
    Example:
      transcript-store db check
    """


class _Steps(logging.Handler):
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
    steps, level = _Steps(), progress.level
    progress.addHandler(steps)
    progress.setLevel(logging.INFO)
    try:
        open_store(migrate=True)
    finally:
        progress.removeHandler(steps)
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
    found = store.check(repair=repair)
    left = store.check() if repair and found else found
    repaired = [fault for fault in found if fault not in left]
    if as_json:
        print_json({"faults": left, "repaired": repaired})
    else:
        for line in [*(f"Repaired. {fault}" for fault in repaired), *left] or ["No faults."]:
            say(line)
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
