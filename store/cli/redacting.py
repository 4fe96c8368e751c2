"""``redact``."""

import re
import warnings

import click

from store.cli.common import confirm, existing, json_option, open_store, yes_option
from store.cli.terminal import counted, print_json, say
from store.errors import ErasureWarning
from store.model.reports import RedactionPreview
from store.model.text import REPLACEMENT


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
        _announce(plans, as_json)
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


def _announce(plans: list[RedactionPreview], as_json: bool) -> None:
    """Say what would change, without showing the text that matched."""
    for plan in plans:
        if plan.places:
            kinds = ", ".join(f"{count:,} in {place}" for place, count in plan.places.items())
            places = counted(sum(plan.places.values()), "place")
            say(f"This changes {places} of {plan.conversation_id!r}: {kinds}.", errors=as_json)
        if plan.unsealed:
            say(f"It also takes signed or encrypted content from {counted(plan.unsealed, 'message')}.", errors=as_json)
