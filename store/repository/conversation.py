"""The handle on one conversation."""

import re
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeVar, Unpack

from msgspec import UNSET, UnsetType

from store.database import calls, conversations
from store.database.calls import CallFilter
from store.database.codec import encode_text
from store.database.entries import read_entries
from store.database.reading import read_messages
from store.errors import InvalidArgument
from store.formats.registry import FormatName, ReadableName, recall_tool
from store.loop import errands, history, send, summaries
from store.loop.recall import recall
from store.model.json import MAX_PART_BYTES, dumps, plain, too_large, utf8_size
from store.model.message import Message, Usage
from store.model.reports import Overview, RedactionPreview
from store.model.results import Appended, ConversationInfo, Draft, Entry, Reset, Status, ToolExchange
from store.model.steps import Summary
from store.model.text import REPLACEMENT
from store.model.window import Window
from store.repository import (
    appending,
    arguments,
    branching,
    changing,
    drafts,
    interrupting,
    pinning,
    reading,
    redacting,
    removing,
    streaming,
)
from store.repository.children import child, children, with_call
from store.repository.copying import fork
from store.repository.following import Follower, followed
from store.repository.marking import mark
from store.repository.overview import overview_of
from store.repository.replying import DraftWriter, Reply
from store.repository.scope import Scope
from store.repository.state import State, StateChanges
from store.repository.usage import spend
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
        return State(self._scope.shared, self._scope)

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
    ) -> Appended:
        """Add whatever `formats.read` takes, all or nothing. With no ``format``, that is ``anda``.

        An append that repeats a ``key`` writes nothing. ``at`` first removes everything from that position on,
        or with ``keep`` sets it aside as a branch. ``state`` is ``{namespace: {key: value}}``, and is put at once too.
        With the ``window`` that a reply answered, its record is stored too.
        """
        keep = arguments.flag(keep, "keep")
        return appending.append(self._scope, messages, format, expect, key, at, keep, state, window)

    def messages(self, *, start: int | None = None, stop: int | None = None, last: int | None = None) -> list[Message]:
        """The messages from position ``start`` up to ``stop``, or only the ``last`` of those."""
        return reading.in_range(self._scope, read_messages, *_range(start, stop, last))

    def entries(self, *, start: int | None = None, stop: int | None = None, last: int | None = None) -> list[Entry]:
        """`messages`, each with its id, position, version, time and tokens."""
        return reading.in_range(self._scope, read_entries, *_range(start, stop, last))

    def entry(self, where: int | str) -> Entry:
        """The message at a position, or with an id. Raises `NotFound` if there is none."""
        return branching.entry(self._scope, where)

    def branches(self, where: int | str) -> list[Entry]:
        """The first entry of each alternative at that message's position, oldest first, the current one included."""
        return branching.alternatives(self._scope, where)

    def switch(self, id: str, *, expect: int | None = None) -> None:
        """Make the path through this message current, down to where it was last left. The old tail is kept."""
        branching.switch(self._scope, id, expect)

    def annotate(self, where: int | str, metadata: dict[str, Any]) -> None:
        """Merge keys into a message's metadata. The version stays as it is."""
        changing.annotate(self._scope, where, metadata)

    def replace(self, where: int | str, message: Message, *, expect: int | None = None) -> None:
        """Rewrite one message for good. It keeps its id, and its calls and outputs are paired again."""
        changing.replace_message(self._scope, where, message, expect)

    def redact(self, what: str | re.Pattern[str], *, replacement: str = REPLACEMENT, expect: int | None = None) -> int:
        """Remove text for good from all that this conversation and its children hold. Returns in how many places."""
        return redacting.redact(self._scope, what, replacement, expect)

    def preview_redact(self, what: str | re.Pattern[str], *, replacement: str = REPLACEMENT) -> list[RedactionPreview]:
        """What `redact` would change: in this conversation, and then in each of its descendants."""
        return redacting.preview(self._scope, what, replacement)

    def tool_call(self, call_id: str) -> ToolExchange | None:
        """The newest call with this id."""
        found = self._exchanges(CallFilter(call_id=arguments.text(call_id, "call_id"), limit=1), newest_first=True)
        return found[0] if found else None

    def tool_calls(
        self,
        call_id: str | None = None,
        *,
        name: str | None = None,
        status: Status | None = None,
        limit: int | None = None,
    ) -> list[ToolExchange]:
        """The calls that match, oldest first."""
        return self._exchanges(arguments.call_filter(call_id, name, status, limit), newest_first=False)

    def mark(self, ref: str, status: Status, *, expect: int | None = None) -> None:
        """Make a call ``waiting``, ``void`` or ``pending``; or, once it has an output, ``ok`` or ``error``."""
        mark(self._scope, ref, status, expect)

    def _exchanges(self, wanted: CallFilter, *, newest_first: bool) -> list[ToolExchange]:
        scope = self._scope
        wanted.conversation = scope.id
        with scope.shared.database.session() as session:
            found = calls.exchanges(session, wanted, newest_first=newest_first)
            if found:
                scope.permit(True, found[0].owner)
            elif scope.owner is not None or not scope.create:
                scope.permitted(conversations.head(session, scope.id))
        return found

    def window(self, budget: int | Policy | None, **options: Unpack[PolicyOptions]) -> Window:
        """History that fits a `Policy`, and that the provider accepts. The log is not changed.

        A plain budget is short for ``Policy(budget, **options, cache=False)``.
        """
        return history.window(self._scope, policy_of(budget, options))

    def prepare(self, policy: Policy) -> Window:
        """The window that `send` would send, for a call that another makes. It compacts first, as `send` does."""
        return errands.run(send.prepared(policy), self._scope)

    def send(self, policy: Policy, call: Callable[..., T], /, **arguments: Any) -> T:
        """Call the SDK's method with the window and the ``arguments``, store the response, and return it untouched."""
        response: T = errands.run(send.sent(policy, call, arguments), self._scope)
        return response

    def stream(self, policy: Policy, call: Callable[..., Any], /, **arguments: Any) -> Generator[Any, None, None]:
        """`send`, for a call that returns events. Each is yielded untouched, and saved as by `replying`."""
        policy, arguments = send.checked_call(policy, call, arguments)
        return streaming.streamed(self._scope, policy, call, arguments)

    def replying(self, format: FormatName, *, window: Window | None = None) -> Reply:
        """A context manager that takes a stream's events, keeps them as a draft, and appends the reply at the end."""
        return Reply(DraftWriter(self.id, format, window), self._scope)

    def draft(self) -> list[Message]:
        """The reply that is being streamed, as far as it has been saved; ``[]`` if there is none."""
        return drafts.draft(self._scope)

    def interrupt(self) -> bool:
        """Append the draft as interrupted, and have its writer get `Conflict`. Returns whether there was a draft."""
        return interrupting.interrupt(self._scope)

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
        pinning.set_pinned(self._scope, where, True, expect)

    def unpin(self, where: int | str, *, expect: int | None = None) -> None:
        pinning.set_pinned(self._scope, where, False, expect)

    def recall(self, ref: str | None = None, *, query: str | None = None, offset: int = 0) -> str:
        """A page of what a ``ref`` names, or of the places that have the words of ``query``, for the model to read."""
        return recall(self._scope, ref, query, offset)

    @staticmethod
    def recall_tool(format: FormatName, *, search: bool = False) -> dict[str, Any]:
        """The definition of `recall` to give the model. With ``search``, it takes a query too."""
        return recall_tool(format, search=search)

    def summarize(self, text: str, *, through: int, expect: int | None = None) -> Summary:
        """Let ``text`` stand in windows for the messages up to and including position ``through``."""
        return summaries.summarize(self._scope, text, through, expect)

    def summary(self) -> Summary | None:
        """The newest summary."""
        with self._scope.shared.database.session() as session:
            found = reading.outline(self._scope, session)
        return found.summary if found else None

    def prune(self, budget: int | Policy, *, expect: int | None = None) -> int:
        """Delete for good what a policy's window leaves out. Returns how many messages.

        A plain budget is short for ``Policy(budget, slack=0)``.
        """
        policy = budget if isinstance(budget, Policy) else Policy(arguments.number(budget, "budget"), slack=0)
        return removing.prune(self._scope, policy, expect)

    def truncate(self, stop: int, *, keep: bool = False, expect: int | None = None) -> int:
        """Delete the messages from position ``stop`` on, or ``keep`` them as a branch. Returns how many."""
        return removing.truncate(self._scope, arguments.number(stop, "stop"), arguments.flag(keep, "keep"), expect)

    def pop(self, *, expect: int | None = None) -> Message | None:
        """Remove and return the newest message."""
        return removing.pop(self._scope, expect)

    def delete(self, *, expect: int | None = None) -> None:
        """Delete the conversation, with its children and all that it holds."""
        removing.delete(self._scope, expect)

    def fork(self, new_id: str, *, stop: int | None = None, expect: int | None = None) -> "Conversation":
        """Copy the messages before position ``stop`` into a new conversation of the same owner."""
        return Conversation(fork(self._scope, new_id, stop, expect))

    def child(self, name: str, *, call: str | None = None) -> "Conversation":
        """The conversation of a sub-agent, made if need be. ``call`` is the ref of the call that it works for."""
        return Conversation(child(self._scope, name, call))

    def children(self) -> list[ConversationInfo]:
        """The conversations that `child` made, oldest first."""
        return children(self._scope)

    def spend(self, model: str, usage: Usage | None, *, of: int | str | None = None) -> None:
        """Enter in the ledger a request that left no message, or correct that ``of`` a reply. The version stays."""
        spend(self._scope, model, usage, of)

    def info(self) -> ConversationInfo:
        """The conversation's counts, title and times."""
        with self._scope.shared.database.session() as session:
            info = conversations.info(session, self.id)
            info = info and with_call(session, info)
        self._scope.permit(info is not None, info.owner if info else None)
        return info or ConversationInfo(self.id, self._scope.owner, None, None, 0, 0, 0, None, None)

    def overview(self) -> Overview:
        """All that a page shows of the conversation: every branch, how the calls ended, and what it cost."""
        return overview_of(self._scope)

    def update(
        self, *, title: str | UnsetType | None = UNSET, metadata: dict[str, Any] | UnsetType | None = UNSET
    ) -> None:
        """Replace the title, the metadata, or both. The version stays as it is."""
        columns: dict[str, str | None] = {}
        if title is not UNSET:
            if title is not None and utf8_size(arguments.text(title, "title")) > MAX_PART_BYTES:
                raise too_large("title")
            columns["title"] = title and encode_text(arguments.text(title, "title"))
        if metadata is not UNSET:
            form = plain(metadata, "metadata")[0]
            if form is not None and not isinstance(form, dict):
                raise InvalidArgument(f"metadata must be a dict, not a value of type {type(metadata).__name__}.")
            columns["metadata"] = None if form is None else dumps(form)
        with self._scope.shared.writing() as session:
            if columns:
                conversations.describe(session, self._scope.lock_or_create(session), **columns)
            else:
                self._scope.lock(session)


def _range(start: int | None, stop: int | None, last: int | None) -> tuple[int, int | None, int | None]:
    return arguments.count(start, "start") or 0, arguments.count(stop, "stop"), arguments.count(last, "last")
