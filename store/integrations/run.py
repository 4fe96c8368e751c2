"""The life cycle of a framework's run, whichever framework it is. Like the integrations, it uses public names."""

import asyncio
import dataclasses
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from itertools import takewhile
from typing import Any, Final, NamedTuple, ParamSpec, Self, TypeVar

from msgspec import UNSET, UnsetType

from store import (
    Appended,
    AsyncStore,
    Attempt,
    BudgetTooSmall,
    Conflict,
    Conversation,
    ConversationInfo,
    Entry,
    Everyone,
    FormatName,
    InvalidArgument,
    Message,
    NotFound,
    Part,
    Policy,
    Reply,
    Store,
    StoreError,
    ToolError,
    ToolOutput,
    Window,
    formats,
    recall_tool,
)

P = ParamSpec("P")
T = TypeVar("T")
FixedOwner = str | Everyone | UnsetType
Owner = FixedOwner | Callable[[Any], str]
Counter = Callable[[Message], float]
RECALL: Final[dict[str, Any]] = recall_tool("openai-chat", search=True)["function"]
RECALL_OWNER: Final[dict[str, Any]] = recall_tool("openai-chat", owner=True)["function"]
LONGEST_NAME = 256
"""Of a conversation, a child or a message's id."""
_PAGE = 1_000


class RunningCall(NamedTuple):
    run: "Run"
    id: str
    calls: dict[str, str]
    """The id of this call and of each that it is inside, by the id of its conversation."""


_running_call: ContextVar[RunningCall | None] = ContextVar("running_call", default=None)


class Run:
    """One run of an agent on one conversation. Make a new one for each, since a redaction or a deletion ends it.

    ``format`` is that of the framework's messages, and the format of ``policy`` is the provider's. The methods block.
    From async code, call them through `awaited`, or use the twins whose names begin with ``a``.
    """

    def __init__(
        self,
        db: Store | AsyncStore,
        conversation: str,
        format: FormatName,
        *,
        policy: Policy | None = None,
        owner: FixedOwner = UNSET,
        create: bool = True,
    ) -> None:
        self.db, self.id, self.format, self.owner = as_async(db), conversation, format, owner
        self.policy, self._create = checked_policy(policy, format), create
        self.async_chat = self.db.conversation(conversation, owner=owner, create=create, guarded=True)
        """The run's one handle. After a redaction its writes raise `Conflict`, and after a deletion `NotFound`."""
        self.lock = threading.RLock()
        """For hooks that run side by side, and must read and write as one."""
        self.leads_with_instructions = False
        """Whether the last window begins with the ``instructions``, which the framework sends by itself."""
        self.stamps: set[str] = set()
        """The ids of the messages that have been stored, so that none comes back if it is removed."""
        self._claims: set[str] = set()
        self._has_system: bool | None = None
        self._derived: tuple[object, Policy] | None = None
        self._view: Sequence[Message] | None = None
        self._request: Attempt | None = None
        self._recorded: Window | None = None
        self._has_answer = self._is_unbilled = self._was_stopped = False
        self._draft: Reply | None = None
        self._asked_at: int | None = None
        """The version at which this run stored what its next request is to answer."""
        self._renewal: ExitStack | None = None

    @property
    def chat(self) -> Conversation:
        return self.async_chat.blocking()

    def awaited(self, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Awaitable[T]:
        """Call ``work`` on a worker thread. A cancel does not stop it, so what was paid for is stored."""
        return asyncio.shield(self.db.run(lambda _: work(*args, **kwargs)))

    def anew(self) -> Self:
        """The next run on this conversation."""
        return type(self)(self.db, self.id, self.format, policy=self.policy, owner=self.owner, create=self._create)

    def beside(self) -> Self:
        """The same run, for another agent whose requests may overlap with this one's."""
        run = self.anew()
        run.async_chat, run.lock, run.stamps, run._claims = self.async_chat, self.lock, self.stamps, self._claims
        return run

    def child(self, name: str, call_id: str | None = None) -> Self:
        """The run of a sub-agent, in a conversation of its own below the call that it works for."""
        exchange = self.chat.tool_call(call_id) if call_id else None
        id = self.chat.child(name, call=exchange.ref if exchange else None).id
        return type(self)(self.db, id, self.format, policy=self.policy, owner=self.owner, create=False)

    # Windows

    def history(self) -> dict[str, Any]:
        """The request that the run's new input will follow, for a framework that loads its history first."""
        policy = self.policy_for()
        try:
            return self.chat.window(policy).request
        except BudgetTooSmall as error:  # The new input will push out what is too large.
            messages = self.chat.window(dataclasses.replace(policy, budget=error.needed)).messages
            return formats.write(self.format, takewhile(lambda message: message.role == "system", messages))

    def policy_for(self, *, added: Sequence[object] = (), **changes: Any) -> Policy:
        """The policy with ``changes``, in the framework's format, and counted as the provider counts.

        ``added`` is whatever else the framework puts in the request. The budget leaves room for it.
        """
        policy, changes = self.policy, {"system": None, "tools": (), "repeatable": (), **changes}
        if self._derived is None or self._derived[0] != (policy, added, changes):
            provider = policy.provider or policy.format
            derived = dataclasses.replace(policy, format=self.format, provider=provider, **changes)
            if added:
                derived = derived.with_settings(reserved=derived.cost(Message("system", "\n".join(map(str, added)))))
            self._derived = (policy, added, changes), derived
        return self._derived[1]

    def window(
        self, *, instructions: str | None = None, changed: Sequence[Message] | None = None, **changes: Any
    ) -> Window:
        """Begin a request, and give what to send. ``changes`` are for `policy_for`, such as the ``tools``.

        ``instructions`` are what the framework sends beside the history. If the framework or its user has ``changed``
        the history, as by masking a secret, that is cut in place of the stored one. It then has no record.
        """
        policy = self._next_policy(instructions=instructions, changed=changed, **changes)
        return self._begun(self.chat.prepare(policy, changed=changed), policy)

    async def awindow(self, **arguments: Any) -> Window:
        """`window`, with an async summarizer or a blocking one."""
        if self.policy.summarizer is None:
            return await self.db.run(lambda _: self.window(**arguments), writes=False)
        policy = await self.db.run(lambda _: self._next_policy(**arguments), writes=False)
        return self._begun(await self.async_chat.prepare(policy, changed=self._view), policy)

    def stream_through(self, call: Callable[..., Any], **changes: Any) -> AsyncGenerator[Any, None]:
        """`AsyncConversation.stream`, for a hook that can ask the model again if the window is too long for it."""
        self._view = self._request = None
        return self.async_chat.stream(self.policy_for(**changes), call)

    def _next_policy(
        self, *, instructions: str | None = None, changed: Sequence[Message] | None = None, **changes: Any
    ) -> Policy:
        self.finish()
        self._view, text = changed, (instructions or "").strip()
        self.leads_with_instructions = bool(text) and not (changes.get("system") or self._begins_with_system())
        if self.leads_with_instructions:
            changes["system"] = text
        elif text:
            changes["added"] = [instructions, *changes.get("added", ())]
        return self.policy_for(**changes)

    def _begins_with_system(self) -> bool:
        if self._view is None and self._has_system is None:
            self._has_system = next((first.role == "system" for first in self.chat.messages(stop=1)), None)
        return bool(self._has_system if self._view is None else self._view and self._view[0].role == "system")

    def _begun(self, window: Window, policy: Policy) -> Window:
        asked_at, self._asked_at = self._asked_at, None
        if self._view is None and asked_at not in (None, window.version) and any(map(_is_reply, window.messages[-1:])):
            raise Conflict(f"Another run has replied in conversation {self.id!r} first, so no request was made.")
        self._recorded = window if self._view is None else None
        self.retry(policy.model)
        return window

    def recall(self, name: str, arguments: Any) -> str | list[Part]:
        """Answer a call of a recall tool. It reads the history that the last window was cut from, so masks hold."""
        return self.chat.answer_recall(name, arguments, changed=self._view)

    def as_sent(self, output: str | list[Part]) -> Any:
        """What `recall` gave, as a tool's message in the framework's format."""
        request = formats.write(self.format, [Message("tool", [ToolOutput("recall", output, call_id="id")])])
        [[message]] = request.values()
        return message

    # Requests and their replies

    def begin(self, model: str | None = None) -> None:
        """Begin a request that has no window, since the framework alone decides what is sent."""
        self.finish()
        self._recorded = self._view = None
        self.retry(model)

    def retry(self, model: str | None = None) -> None:
        """Begin another request with the last window. `finish` the one before first. This touches no database."""
        self._request, self._has_answer, self._was_stopped = Attempt(self._recorded, model=model), False, False

    @contextmanager
    def draft(self) -> Iterator[Callable[[Any], None]]:
        """Around a request. It gives `stream`, and passes an exception to `keep_draft`."""
        try:
            yield self.stream
        except BaseException as error:
            self.keep_draft(error)
            raise

    @asynccontextmanager
    async def adraft(self) -> AsyncIterator[Callable[[Any], Awaitable[None]]]:
        try:
            yield self.astream
        except BaseException as error:
            await self.awaited(self.keep_draft, error)
            raise

    def stream(self, event: Any) -> None:
        """Keep an event of the reply in a draft. Raises `Conflict` once another writer has ended that."""
        if self._request and self._has_answer:
            return
        if self._draft is None:
            self._draft = self.chat.replying(self.format, window=self._recorded, request=self._request).__enter__()
        try:
            self._draft.add(event)
        except Conflict:
            self._was_stopped = True
            raise

    async def astream(self, event: Any) -> None:
        if self._draft is None:
            await self.awaited(self.stream, event)
        else:
            self.stream(event)

    def answered(
        self, reply: Message | Sequence[Message] = (), *, error: BaseException | None = None, bills: bool = False
    ) -> None:
        """The framework has all that will come of the reply. It is billed by `add`, or failing that by `finish`.

        Where no hook is sure to call either of those, this ``bills`` it at once.
        """
        if self._request and not self._has_answer:
            self._request.end(reply, error=self._failure(error))
            self._has_answer = self._is_unbilled = True
        self.discard_draft()
        if bills:
            self.finish()

    def _failure(self, error: BaseException | None) -> BaseException | None:
        return error if isinstance(error, Exception) and not self._was_stopped else None

    def discard_draft(self) -> None:
        """Raises `Conflict` if another writer has ended the draft, and so has decided what becomes of the reply."""
        draft, self._draft = self._draft, None
        if draft:
            draft.discard()
            try:
                draft.__exit__(None, None, None)
            except Conflict:
                self._was_stopped = True
                self.finish()
                raise

    def keep_draft(self, error: BaseException | None = None) -> None:
        """The request is over, and the framework will `add` no reply. What was streamed of it is stored."""
        if self._request and self._has_answer:
            self.finish()
            return
        draft, request, self._draft, self._request = self._draft, self._request, None, None
        self._recorded, self._is_unbilled = None, False
        if draft:
            draft.__exit__(type(error) if error else None, error, None)
        elif request:
            with suppress(StoreError) if error else nullcontext():  # No other error may replace that one.
                self.chat.bill(request.end(error=self._failure(error)))

    def finish(self) -> None:
        """Bill a reply that has come and is not stored, and keep a draft that is still open. It may be called often."""
        if self._renewal:
            self._renewal.close()
            self._renewal = None
        if self._draft:
            self.keep_draft(GeneratorExit())
        elif self._request and self._is_unbilled:
            self._is_unbilled = False
            self.chat.bill(self._request)

    def add(self, messages: Any, *, is_billed: bool = False, **options: Any) -> Appended | None:
        """Append messages, with the ``options`` of `Conversation.append`. It gives ``None`` if there are none.

        A reply is stored with its window, and is the answer to the request under way. Any other is billed as a request
        of its own, unless it ``is_billed``. A message whose id has a stamp is left out, unless ``at`` makes it an edit.
        """
        with self.lock:
            offered = messages = formats.read(self.format, messages)
            if options.get("at") is None:
                messages = [message for message in messages if message.id not in self.stamps]
            if any(map(_is_reply, messages)):
                self.discard_draft()
            if self._was_stopped:
                messages = [message for message in messages if not _is_reply(message)]
            if not (offered or options.get("state") or options.get("at") is not None):
                return None
            request = self._request if any(map(_is_reply, messages)) else None
            if request:
                # With ``expect``, the caller has seen what has changed since the window, and has placed the reply.
                window = self._recorded
                is_outdated = window and options.get("expect", window.version) != window.version
                options = {"window": None if is_outdated else window, "requests": [request.end()], **options}
            appended = self.chat.append(messages, format="anda", **{"requests": [] if is_billed else None, **options})
            if request:
                self._request, self._recorded, self._is_unbilled = None, None, False
            if messages:
                self._asked_at = None if _is_reply(messages[-1]) else appended.version
            self.stamps.update(message.id for message in messages if message.id)
            return appended

    # Calls

    @contextmanager
    def calling(self, call_id: str) -> Iterator[None]:
        """Around a tool. It takes the `claim`, and an agent that the tool starts finds the call in `running_call`."""
        self.claim(call_id)
        with self.inside(call_id):
            yield

    @contextmanager
    def inside(self, call_id: str) -> Iterator[None]:
        """`calling`, for async code that has awaited the `claim`. That is renewed meanwhile."""
        outer = _running_call.get()
        token = _running_call.set(RunningCall(self, call_id, {self.id: call_id} | (outer.calls if outer else {})))
        try:
            with self.chat.renewing():
                yield
        finally:
            _running_call.reset(token)

    def enter(self, call_id: str) -> None:
        """`inside`, for a framework that has no hook around a tool. Claims are renewed until the next `finish`."""
        _running_call.set(RunningCall(self, call_id, {self.id: call_id}))
        if self._renewal is None:
            self._renewal = ExitStack()
            self._renewal.enter_context(self.chat.renewing())

    @staticmethod
    def running_call() -> RunningCall | None:
        """The call whose tool this code is inside."""
        return _running_call.get()

    def claim(self, call_id: str) -> None:
        """Make a call ``running``. If it was waiting, that the framework goes on is its approval.

        An approval is good for one run, so any other gets `Conflict`. Whether a call that needed none is tried again
        is the framework's choice.
        """
        exchange = self.chat.tool_call(call_id)
        if exchange is None or exchange.ref in self._claims or exchange.status == "error":
            return
        if exchange.status == "waiting":
            with suppress(Conflict):  # Another run has decided, or later messages have overtaken the call.
                self.chat.decide(exchange, True)
        if self.chat.claim(exchange):
            self._claims.add(exchange.ref)
        elif (self.chat.tool_call(call_id) or exchange).decision:
            raise Conflict(
                f"Call {exchange.ref} of conversation {self.id!r} was declined, or another run has started it, so it "
                "was not run. Read the new messages."
            )

    def waiting(self, call_ids: Iterable[str]) -> None:
        """The run has paused until a person decides on these calls, before their tools began or from inside them."""
        for exchange in filter(None, map(self.chat.tool_call, call_ids)):
            if exchange.status == "running" and exchange.ref in self._claims:
                self._claims.remove(exchange.ref)
                self.chat.release(exchange)
            elif exchange.status == "pending" and not exchange.decision:
                self.chat.mark(exchange.ref, "waiting")

    def failed(self, call_id: str, error: BaseException | None = None) -> None:
        """Make a call an ``error``. If it has no output, it gets one that names the type of the ``error``."""
        exchange = self.chat.tool_call(call_id)
        if exchange and exchange.status == "ok" and exchange.output and exchange.output.is_error is None:
            self.chat.mark(exchange.ref, "error")
        elif exchange and exchange.output is None and error:
            self.add(Message("tool", [ToolOutput(exchange.call.name, failure_text(error), True, call_id)]))


def failure_text(error: BaseException) -> str:
    """The output of a call whose exception ended the run. Only a `ToolError`'s text is meant for the model."""
    untold = f"The tool raised {type(error).__name__}, which ended the run."
    return str(error) if isinstance(error, ToolError) else untold


def _is_reply(message: Message) -> bool:
    return message.role == "assistant"


# What the integrations in this package share besides.


class AgentBinding:
    """For an agent's hooks, which serve many runs. The conversation and owner can be functions of a run's context."""

    _format: FormatName

    def __init__(
        self,
        db: Store | AsyncStore,
        *,
        conversation: str | Callable[[Any], str] | None = None,
        policy: Policy | None = None,
        budget: int | None = None,
        owner: Owner = UNSET,
        keep_outputs: int | None = None,
        counter: Counter | None = None,
    ) -> None:
        self._db, self._owner, self._conversation = as_async(db, owner), owner, conversation
        self._policy = checked_policy(policy, self._format, budget=budget, keep_outputs=keep_outputs, counter=counter)

    def _named(self, context: Any, otherwise: Callable[[], str]) -> tuple[str, FixedOwner]:
        name = self._conversation
        return name(context) if callable(name) else name or otherwise(), owner_in(context, self._owner)


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ImportError(f"This integration needs transcript-store's {extra} extra. Install that.") from error


def as_async(db: Store | AsyncStore, owner: Owner = UNSET) -> AsyncStore:
    """The store as an `AsyncStore`, whose ``blocking()`` gives the `Store`. A wrong ``owner`` fails here at once."""
    if not isinstance(db, Store | AsyncStore):
        raise InvalidArgument(f"db must be a Store or an AsyncStore, not a value of type {type(db).__name__}.")
    db = db if isinstance(db, AsyncStore) else AsyncStore(db)
    if owner is not UNSET and not callable(owner):
        db.conversation("any", owner=owner)
    return db


def owner_in(context: Any, owner: Owner) -> FixedOwner:
    if not callable(owner):
        return owner
    if not isinstance(name := owner(context), str):
        raise InvalidArgument(f"The run's owner must be text, not a value of type {type(name).__name__}.")
    return name


def checked_policy(policy: Policy | None, format: FormatName, *, budget: int | None = None, **options: Any) -> Policy:
    """``budget`` and the ``options`` are a short way to write a policy, as they are in `Conversation.window`."""
    if policy is None:
        return Policy(budget, format, **options, cache=False)
    if not isinstance(policy, Policy):
        raise InvalidArgument(f"policy must be a Policy, not a value of type {type(policy).__name__}.")
    if any(value is not None for value in (budget, *options.values())):
        raise InvalidArgument("With a Policy, give budget, keep_outputs and counter to the Policy, not beside it.")
    if policy.ask:
        raise InvalidArgument("The framework runs the tools, so ask for approval in its own way, not by the Policy.")
    return policy


def recall_tools(policy: Policy) -> list[dict[str, Any]]:
    """The ``name``, ``description`` and ``parameters`` of each tool that the policy offers and `Run.recall` answers."""
    return [tool for tool in (RECALL, RECALL_OWNER) if tool["name"] in policy.recall_tools]


def not_stored(value: Any) -> str:
    """Stands for an object that a tool attached for the application, so that saving cannot fail after it has acted."""
    return f"[{type(value).__name__}, not stored]"


def entry_of(where: int | str, chat: Conversation) -> Entry | None:
    with suppress(NotFound):
        return chat.entry(where)
    return None


def position_of(id: str, chat: Conversation) -> int | None:
    """Where the message is on the current path; ``None`` if it is on another branch, or on none."""
    entry = entry_of(id, chat)
    on_path = entry and entry_of(entry.position, chat)
    return on_path.position if on_path and on_path.id == id else None


def conversations_of(db: Store, owner: FixedOwner) -> Iterator[ConversationInfo]:
    """All of them, a page at a time. Some may come twice."""
    yield from (page := db.conversations(totals=False, owner=owner, limit=_PAGE))
    if len(page) == _PAGE:
        while page := db.conversations(totals=False, owner=owner, limit=_PAGE, after=page[-1]):
            yield from page
        # One that was written to meanwhile has moved to the first page.
        yield from db.conversations(totals=False, owner=owner, limit=_PAGE)
