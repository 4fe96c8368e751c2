"""Removing a secret from a conversation and its children, for good."""

import re

from store.database import conversations, families, redacting, search_index
from store.database.codec import is_storable
from store.database.conversations import Head
from store.database.dialect import Mode
from store.database.session import Session
from store.errors import InvalidArgument
from store.model.reports import RedactionPreview
from store.model.text import Redactor
from store.repository import arguments
from store.repository.changing import apply_changes
from store.repository.redaction_plan import RedactionPlan
from store.repository.removing import scrub
from store.repository.scope import Scope


def _redactor(what: str | re.Pattern[str], replacement: str) -> Redactor:
    if not is_storable(arguments.text(replacement, "replacement")):
        raise InvalidArgument("replacement must not hold NUL or half a character.")
    return Redactor(what, replacement)


def _plan(scope: Scope, session: Session, head: Head, redactor: Redactor) -> RedactionPlan:
    return RedactionPlan(session, head, redactor, scope.shared.saver.find(head.draft_mark))


def preview(scope: Scope, what: str | re.Pattern[str], replacement: str) -> list[RedactionPreview]:
    """What `redact` would change, in the conversation and in each of its descendants."""
    redactor = _redactor(what, replacement)
    with scope.shared.database.session(Mode.SNAPSHOT) as session:
        head = scope.permitted(conversations.head(session, scope.id))
        plans = [_plan(scope, session, one, redactor) for one in families.family_of(session, head)] if head else []
    return [
        RedactionPreview(plan.head.id, plan.head.version, dict(plan.places.most_common()), plan.unsealed)
        for plan in plans
    ]


def redact(scope: Scope, what: str | re.Pattern[str], replacement: str, expect: int | None) -> int:
    redactor = _redactor(what, replacement)
    with scope.shared.writing() as session:
        head = scope.lock(session, expect)
        plans = [_plan(scope, session, one, redactor) for one in families.locked_family(session, head)] if head else []
        count = sum(plan.places.total() for plan in plans)
        for plan in plans:
            if plan.places or (count and plan.head.id == scope.id):
                _carry_out(session, plan)
        search_index.forget_deleted(session)
    for plan in plans:
        scope.shared.forget(plan.head.id)
    # Even with no match, the file can still have the bytes of a message that was removed before.
    scrub(scope.shared, "The text is redacted", "redact it again")
    return count


def _carry_out(session: Session, plan: RedactionPlan) -> None:
    for row, changes in plan.rows:
        redacting.write(session, row, changes)
    redacting.forget_digests(session, plan.head.id, {change.old.version for change in plan.messages})
    # A reply that is still arriving can go on to repeat the secret, so it is discarded even if it has not yet.
    head = plan.draft.remove_and_bill(session, plan.head) if plan.draft else plan.head
    apply_changes(session, head, plan.messages)
    conversations.note_redaction(session, head.id, head.version + 1)
