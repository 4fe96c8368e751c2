"""The handle on one conversation."""

import functools
import logging
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar, Unpack

from msgspec import UNSET, UnsetType

from store.database.session import Session
from store.errors import InvalidArgument
from store.formats.registry import FormatName, ReadableName, recall_tool
from store.log import bills, calls, claims, edits, redaction, reports, retention
from store.log.append import append
from store.log.attempts import Attempt, checked_attempts
from store.log.calls import CallFilter, call_filter
from store.log.conversations import Head, children_of, family_of, read_info
from store.log.messages import alternatives, entry, read_entries, read_messages
from store.log.state import State, StateChanges
from store.log.transaction import Scope
from store.loop import errands, history, recall, reply, send, summaries
from store.loop.arguments import checked_call
from store.loop.changed import prepared, recalled
from store.loop.errands import Jobs
from store.loop.follow import Follower, followed
from store.loop.reply import DraftWriter, Reply
from store.loop.tools import ToolRun, renewing
from store.model import arguments
from store.model.message import Message, Usage
from store.model.parts import Part
from store.model.reports import Overview, RedactionPreview
from store.model.results import Appended, ConversationInfo, Draft, Entry, Next, Reset, Status, ToolExchange
from store.model.steps import Summary
from store.model.text import REPLACEMENT
from store.model.window import Window
from store.window.policy import Policy, PolicyOptions, checked_policy, policy_of

T = TypeVar("T")


class Conversation:
    """A cheap handle, from `Store.conversation`. With ``expect``, a change is made only at that version."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    @property
    def id(self) -> str:
        return self._scope.id

    @property
    def state(self) -> State:
        """Values that are kept beside the messages. The version ignores them."""
        return State(self._scope.database, self._scope)

    def __repr__(self) -> str:
        return f"Conversation({self.id!r})"

    def append(
        self,
        messages: Any,
        *,
        format: ReadableName | None = None,
        expect: int | None = None,
        key: str | None = None,
        at: int | None = None,
        keep: bool = False,
        state: StateChanges | None = None,
        window: Window | None = None,
        requests: Sequence[Attempt] | None = None,
    ) -> Appended:
        """Add whatever `formats.read` takes, all or nothing. With no ``format``, its keys say which it is.

        An append that repeats a ``key`` writes nothing. ``at`` first removes everything from that position on,
        or with ``keep`` sets it aside as a branch. ``state`` is ``{namespace: {key: value}}``, and is put at once too.
        With the ``window`` that a reply answered, its record is stored too. ``requests`` are those that made the last
        replies. They are billed even if the append is refused, and no other reply is.
        """
        return append(
            self._scope,
            messages,
            format=format,
            expect=expect,
            key=key,
            at=at,
            keep=keep,
            state=state,
            window=window,
            requests=requests,
        )

    def messages(self, *, start: int | None = None, stop: int | None = None, last: int | None = None) -> list[Message]:
        """The messages from position ``start`` up to ``stop``, or only the ``last`` of those."""
        return self._scope.read_range(read_messages, *_range(start, stop, last))

    def entries(self, *, start: int | None = None, stop: int | None = None, last: int | None = None) -> list[Entry]:
        """`messages`, each with its id, position, version, time and tokens."""
        return self._scope.read_range(read_entries, *_range(start, stop, last))

    def entry(self, where: int | str) -> Entry:
        """The message at a position, or with an id. Raises `NotFound` if there is none."""
        return self._scope.read_existing(lambda session, head: entry(session, head, where))

    def branches(self, where: int | str) -> list[Entry]:
        """The first entry of each alternative at that message's position, oldest first, the current one included."""
        return self._scope.read_existing(lambda session, head: alternatives(session, head, where))

    def switch(self, id: str, *, expect: int | None = None) -> None:
        """Make the path through this message current, down to where it was last left. The old tail is kept."""
        if not isinstance(id, str):
            raise InvalidArgument("switch takes a message's id, since a position is on every branch. See branches().")
        with self._scope.transaction(expect=expect) as log:
            edits.switch(log, id)
        self._scope.turn = None

    def annotate(self, where: int | str, metadata: dict[str, Any]) -> None:
        """Merge keys into a message's metadata. The version stays as it is."""
        with self._scope.transaction() as log:
            edits.annotate(log, where, metadata)

    def replace(self, where: int | str, message: Message, *, expect: int | None = None) -> None:
        """Rewrite one message for good. It keeps its id, and its calls and outputs are paired again."""
        with self._scope.transaction(expect=expect) as log:
            position = edits.replace_message(log, where, message)
        logging.getLogger("store").info("Replaced 1 message, at position %d of conversation %r.", position, self.id)

    def redact(self, what: str | re.Pattern[str], *, replacement: str = REPLACEMENT, expect: int | None = None) -> int:
        """Remove text for good from this conversation, its forks and its children. Returns in how many places."""
        return redaction.redact(self._scope, what, replacement, expect=expect)

    def preview_redact(self, what: str | re.Pattern[str], *, replacement: str = REPLACEMENT) -> list[RedactionPreview]:
        """What `redact` would change: in this conversation, and then in its forks and descendants."""
        return redaction.preview(self._scope, what, replacement)

    def tool_call(self, call_id: str) -> ToolExchange | None:
        """The newest call with this id."""
        newest = self._exchanges(CallFilter(call_id=arguments.text(call_id, "call_id"), limit=1), newest_first=True)
        return newest[0] if newest else None

    def tool_calls(
        self,
        call_id: str | None = None,
        *,
        name: str | None = None,
        status: Status | None = None,
        start: int | None = None,
        stop: int | None = None,
        limit: int | None = None,
    ) -> list[ToolExchange]:
        """The calls that match, oldest first. ``start`` and ``stop`` are positions, as in `messages`."""
        wanted = call_filter(call_id=call_id, name=name, status=status, limit=limit)
        if start is not None or stop is not None:
            wanted.start, wanted.stop, _ = _range(start, stop, None)
        return self._exchanges(wanted, newest_first=False)

    def mark(self, ref: str, status: Status, *, expect: int | None = None) -> None:
        """Make a call ``waiting``, ``void`` or ``pending``; or, once it has an output, ``ok`` or ``error``."""
        with self._scope.transaction(expect=expect) as log:
            claims.mark(log, ref, status)

    def claim(self, call: ToolExchange | str) -> bool:
        """Make an open call ``running``. It gives ``True`` once in the call's life, to whoever may now run it."""
        with self._scope.transaction() as log:
            if not claims.may_start(log, stored := claims.named(log, call)):
                return False
            self._scope.claims.add(claims.take(log, stored).mark)
        return True

    def release(self, call: ToolExchange | str) -> None:
        """Hand back this handle's claim, for a tool that has paused to ask before it acts. The call waits again."""
        with self._scope.transaction() as log:
            claims.release(log, claims.named(log, call), self._scope.claims)

    def renewing(self) -> AbstractContextManager[None]:
        """While the block runs, a thread renews this handle's claims, so that `run_tools` takes none for lost."""
        return renewing(self._scope)

    def decide(
        self, call: ToolExchange | str, approve: bool, *, by: str | None = None, reason: str | None = None
    ) -> None:
        """Approve or decline a call that has not started, once. The model is told the ``reason`` for declining."""
        with self._scope.transaction() as log:
            claims.decide(log, claims.named(log, call), approve, by=by, reason=reason)

    def run_tools(
        self, policy: Policy, *, functions: Mapping[str, Callable[..., Any]] | None = None, lost_after: float = 30
    ) -> Next:
        """Claim and run the open calls of the newest reply, and store their outputs. Returns what comes next.

        It waits for the calls that others are running, until a claim has gone ``lost_after`` seconds unrenewed.
        """
        return errands.run(ToolRun(policy, functions, lost_after, Jobs()).errands(), self._scope)

    def _exchanges(self, wanted: CallFilter, *, newest_first: bool) -> list[ToolExchange]:
        scope = self._scope
        wanted.conversation = scope.id
        with scope.database.session() as session:
            exchanges = calls.exchanges(session, wanted, newest_first=newest_first)
            if exchanges:
                scope.permit(exchanges[0].owner)
            if not exchanges or scope.incarnation is None:
                scope.head(session)
        return exchanges

    def window(self, budget: int | Policy | None, **options: Unpack[PolicyOptions]) -> Window:
        """History that fits a `Policy`, and that the provider accepts. The log is not changed.

        A plain budget is short for ``Policy(budget, **options, cache=False)``.
        """
        return history.window(self._scope, policy_of(budget, options))

    def prepare(self, policy: Policy, *, changed: Iterable[Message] | None = None) -> Window:
        """The window that `send` would send, for a call that another makes. It compacts first, as `send` does.

        A history that you have ``changed``, as by masking a secret, is cut in place of the stored one.
        """
        return errands.run(prepared(policy, changed), self._scope)

    def send(self, policy: Policy, call: Callable[..., T], /, **arguments: Any) -> T:
        """Call the SDK's method with the window and the ``arguments``, store the response, and return it untouched."""
        response: T = errands.run(send.sent(policy, call, arguments), self._scope)
        return response

    def stream(self, policy: Policy, call: Callable[..., Any], /, **arguments: Any) -> Generator[Any, None, None]:
        """`send`, for a call that returns events. Each is yielded untouched, and saved as by `replying`."""
        policy, arguments = checked_call(policy, call, arguments, is_stream=True)
        return reply.streamed(self._scope, policy, call, arguments)

    def replying(self, format: FormatName, *, window: Window | None = None, request: Attempt | None = None) -> Reply:
        """A context manager that takes a stream's events, keeps them as a draft, and appends the reply at the end."""
        return Reply(DraftWriter(self.id, format, window, request), self._scope)

    @property
    def last_streamed(self) -> Appended | None:
        """Where this handle's last stream put its reply. The conversation's last message may be another writer's."""
        return self._scope.last_streamed

    def draft(self) -> list[Message]:
        """The reply that is being streamed, as far as it has been saved; ``[]`` if there is none."""
        draft = self._scope.read(lambda session, head: head and self._scope.saver.stored_draft(session, head))
        return draft.messages() if draft else []

    def interrupt(self) -> bool:
        """Append the draft as interrupted, and have its writer get `Conflict`. Returns whether there was a draft."""
        return reply.interrupt(self._scope)

    def follow(self, start: int = 0, *, timeout: float | None = None) -> Iterator[Entry | Draft | Reset]:
        """The entries from ``start`` on and the draft, as they come, until ``timeout`` seconds pass with no news."""
        return followed(Follower(start, timeout), self._scope)

    def seen(self, where: int | str, policy: Policy | None = None) -> Window | None:
        """The window that a reply answered; ``None`` if it has no record. ``policy`` gives its callbacks."""
        return history.seen(self._scope, where, None if policy is None else checked_policy(policy))

    def compact(self, policy: Policy) -> Summary | None:
        """Summarise what the policy's window leaves behind. Returns the new summary, or ``None`` if none was due."""
        return errands.run(summaries.compacted(policy), self._scope)

    def pin(self, where: int | str, *, expect: int | None = None) -> None:
        """Have every window hold this message's step, whole."""
        with self._scope.transaction(expect=expect) as log:
            edits.set_pinned(log, where, pinned=True)

    def unpin(self, where: int | str, *, expect: int | None = None) -> None:
        """Let windows cut this message again."""
        with self._scope.transaction(expect=expect) as log:
            edits.set_pinned(log, where, pinned=False)

    def recall(self, ref: str | None = None, *, query: str | None = None, offset: int = 0) -> str | list[Part]:
        """A page of what ``ref`` names, or of the passages that best match ``query``. Media come back as parts."""
        return recall.of_conversation(self._scope, ref, query, offset)

    def answer_recall(
        self, name: str, arguments: object, *, changed: Iterable[Message] | None = None
    ) -> str | list[Part]:
        """The output for a model's call of either recall tool. Its mistakes are told to it, and not raised."""
        return recalled(self._scope, name, arguments, changed)

    @staticmethod
    def recall_tool(format: FormatName, *, search: bool = False, owner: bool = False) -> dict[str, Any]:
        """The definition of `recall`, which with ``search`` takes a query too; with ``owner``, of `Store.recall`."""
        return recall_tool(format, search=search, owner=owner)

    def summarize(self, text: str, *, through: int, expect: int | None = None) -> Summary:
        """Let ``text`` stand in windows for the messages up to and including position ``through``."""
        return summaries.summarize(self._scope, text, through, expect)

    def summary(self) -> Summary | None:
        """The newest summary."""
        return history.summary_of(self._scope)

    def prune(self, budget: int | Policy, *, expect: int | None = None) -> int:
        """Delete for good what a policy's window leaves out. Returns how many messages.

        A plain budget is short for ``Policy(budget, slack=0)``.
        """
        policy = budget if isinstance(budget, Policy) else Policy(arguments.number(budget, "budget"), slack=0)
        with self._scope.transaction(expect=expect) as log:
            return retention.prune(log, *history.spared(log.session, self._scope, policy))

    def truncate(self, stop: int, *, keep: bool = False, expect: int | None = None) -> int:
        """Delete the messages from position ``stop`` on, or ``keep`` them as a branch. Returns how many."""
        stop, keep = arguments.number(stop, "stop"), arguments.flag(keep, "keep")
        with self._scope.transaction(expect=expect) as log:
            log.end_draft()
            if stop >= log.head.next_position:
                return 0
            return log.set_aside(stop) if keep else log.delete_from(stop)

    def pop(self, *, expect: int | None = None) -> Message | None:
        """Remove and return the newest message."""
        with self._scope.transaction(expect=expect) as log:
            return retention.pop(log)

    def delete(self, *, expect: int | None = None) -> None:
        """Delete the conversation, with its children and all that it holds."""
        retention.delete_family(self._scope, expect)

    def fork(self, new_id: str, *, stop: int | None = None, expect: int | None = None) -> "Conversation":
        """Copy the messages before position ``stop`` into a new conversation of the same owner."""
        new_id, stop = arguments.name(new_id, "The conversation id"), arguments.count(stop, "stop")
        with self._scope.transaction(expect=expect) as log:
            return Conversation(edits.fork(log, self._scope, new_id, stop))

    def child(self, name: str, *, call: str | None = None, create: bool = True) -> "Conversation":
        """The conversation of a sub-agent, made if need be. ``call`` is the ref of the call that it works for.

        With ``create=False`` nothing is written, and a child that does not exist raises `NotFound`.
        """
        if not create:
            return Conversation(self._scope.read_existing(functools.partial(edits.existing_child, self._scope, name)))
        with self._scope.transaction(create=True) as log:
            return Conversation(edits.child(log, self._scope, name, call=call))

    def children(self, *, deep: bool = False, totals: bool = True) -> list[ConversationInfo]:
        """The conversations that `child` made, oldest first; if ``deep``, then theirs. ``totals`` is as for `info`."""

        def read(session: Session, head: Head | None) -> list[ConversationInfo]:
            parents = [] if head is None else family_of(session, head) if deep else [head]
            infos = [info for parent in parents for info in children_of(session, parent)]
            return reports.with_totals(session, infos) if totals else infos

        return self._scope.read(read)

    def bill(self, request: Attempt) -> None:
        """Enter a request in the ledger, or bring its row up to date. Its conversation may have been deleted since."""
        bills.bill(checked_attempts([request])[0], self._scope)

    def spend(self, model: str, usage: Usage | None, *, of: int | str | None = None) -> None:
        """Enter in the ledger a request that left no message, or correct that ``of`` a reply. The version stays."""
        with self._scope.transaction(create=of is None) as log:
            bills.spend(log, model, usage, of=of)

    def info(self, *, totals: bool = True) -> ConversationInfo:
        """Its counts, title and times. ``totals=False`` leaves out the failures and the cost, and reads one row."""
        scope = self._scope
        with scope.database.session() as session:
            if (info := read_info(session, self.id)) is not None:
                scope.permit(info.owner)
            if info is None or scope.incarnation is None:
                scope.head(session)
            if info is not None and totals:
                [info] = reports.with_totals(session, [info])
        return info or reports.missing_info(scope)

    def overview(self, *, start: int | None = None, stop: int | None = None, totals: bool = True) -> Overview:
        """All that a page shows of the messages from ``start`` up to ``stop``: their branches, calls and costs."""
        start, stop = arguments.count(start, "start") or 0, arguments.count(stop, "stop")
        return self._scope.read(
            functools.partial(
                reports.overview, self._scope, start, arguments.END if stop is None else stop, has_totals=totals
            )
        )

    def update(
        self, *, title: str | UnsetType | None = UNSET, metadata: dict[str, Any] | UnsetType | None = UNSET
    ) -> None:
        """Replace the title, the metadata, or both. The version stays as it is."""
        columns: dict[str, str | None] = {}
        if title is not UNSET:
            columns["title"] = edits.title_column(title)
        if metadata is not UNSET:
            columns["metadata"] = edits.metadata_column(metadata)
        with self._scope.transaction(create=bool(columns)) as log:
            if columns:
                log.describe(**columns)


def _range(start: int | None, stop: int | None, last: int | None) -> tuple[int, int | None, int | None]:
    return arguments.count(start, "start") or 0, arguments.count(stop, "stop"), arguments.count(last, "last")
