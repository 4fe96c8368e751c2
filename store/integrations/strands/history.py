"""One Strands agent's messages and state in a conversation. Its messages are Bedrock's, with a few keys more."""

import copy
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any

from msgspec.structs import replace
from strands import Agent
from strands.types.session import decode_bytes_values, encode_bytes_values

from store import Entry, Message, NotFound, formats
from store.integrations.run import Run

NAMESPACE = "strands"
"""The key of our notes in metadata, and the namespace of our state."""
UNFINISHED = "strands_unfinished"
"""In metadata, says that a row has the outputs of only those parallel calls that have finished so far."""
Json = dict[str, Any]
PositionedMessage = tuple[int, Json]
"""The position of a message's row, and the message as Strands has it. With no row, it takes the next one's position."""
_PLAIN_BLOCKS = ({"text"}, {"toolUse"}, {"toolResult"})


def row_of(message: Json) -> Message:
    blocks = [block if _survives(block, message["role"]) else {NAMESPACE: block} for block in message["content"]]
    [row] = formats.read("bedrock", [{"role": message["role"], "content": blocks}])
    rest = {key: value for key, value in message.items() if key not in ("role", "content")}
    return replace(row, metadata={NAMESPACE: rest})


def _survives(block: Json, role: str) -> bool:
    """A block with more than Converse has, such as another provider's sealed reasoning, is kept as an opaque one."""
    messages = [{"role": role, "content": [block]}]
    return (
        set(block) in _PLAIN_BLOCKS
        or formats.write("bedrock", formats.read("bedrock", messages))["messages"] == messages
    )


def message_of(row: Message) -> Json:
    [message] = messages_in(formats.write("bedrock", [row]))
    return {**message, **(row.metadata or {})[NAMESPACE]}


def messages_in(request: Json) -> list[Json]:
    return [
        {**message, "content": [block.get(NAMESPACE, block) for block in message["content"]]}
        for message in request["messages"]
    ]


def report_of(counts: Json | None, model: Any) -> Json:
    """What a Converse response says of its request. Only in a router's trace does it name a model."""
    report: Json = {"trace": {"promptRouter": {"invokedModelId": model_id(model)}}, "usage": counts}
    if counts:
        sent = counts.get("inputTokens", 0)
        cached = (counts.get("cacheReadInputTokens") or 0) + (counts.get("cacheWriteInputTokens") or 0)
        # Unlike Converse, some of Strands' models count cached tokens in the input. Only the total tells.
        if sent + counts.get("outputTokens", 0) == counts.get("totalTokens") and sent >= cached:
            report["usage"] = counts | {"inputTokens": sent - cached}
    return report


def ids_in(message: Json | None, kind: str) -> list[str]:
    """The ids of the calls in a message, for ``toolUse``, or of those that it answers, for ``toolResult``."""
    return [block[kind]["toolUseId"] for block in (message or {}).get("content", ()) if kind in block]


def stand_ins(call_ids: Sequence[str]) -> list[Json]:
    """What Strands puts in the place of outputs that it does not have."""
    said = "Tool was interrupted."
    return [{"toolResult": {"toolUseId": id, "status": "error", "content": [{"text": said}]}} for id in call_ids]


def history_of(entries: Sequence[Entry]) -> list[PositionedMessage]:
    """The messages with each call answered straight after it, as models want. Calls at the very end stay open."""
    history: list[PositionedMessage] = []
    for position, message in _written(entries):
        calls = ids_in(history[-1][1], "toolUse") if history else []
        if answered := ids_in(message, "toolResult"):
            blocks = [block for block in message["content"] if "toolResult" not in block or _id_of(block) in calls]
            message = {**message, "content": stand_ins([id for id in calls if id not in answered]) + blocks}
            if not message["content"]:
                continue
        elif calls:
            history.append((position, {"role": "user", "content": stand_ins(calls)}))
        history.append((position, message))
    return history


def _id_of(block: Json) -> Any:
    return block["toolResult"]["toolUseId"]


def _written(entries: Sequence[Entry]) -> Iterator[PositionedMessage]:
    """Rows that Strands did not write are translated together, since their calls and outputs may lie differently."""
    spoken = (entry for entry in entries if entry.message.role != "system")
    for is_from_strands, group in groupby(spoken, lambda entry: NAMESPACE in (entry.message.metadata or {})):
        positions, rows = zip(*((entry.position, entry.message) for entry in group), strict=True)
        if is_from_strands:
            yield from zip(positions, map(message_of, rows), strict=True)
        else:
            written = messages_in(formats.write("bedrock", rows))
            # Translation can join rows. The newest matter most, so positions are matched from the end.
            for index, message in enumerate(written, len(rows) - len(written)):
                yield positions[max(0, index)], message


class AgentHistory:
    """Keeps one agent's conversation in step with it.

    Its methods block. Parallel tools can reach them at once, so they are called through `awaited` or `call`.
    """

    def __init__(self, run: Run) -> None:
        self.run = run
        self._live: list[PositionedMessage] = []
        """The messages that the agent should now have, as they were stored."""
        self._removed = 0
        """How many messages the agent's conversation manager had dropped ahead of those."""
        self._end = self._restored_version = 0
        self._saved_state: Json | None = None
        self.held_reply: Entry | None = None
        """A streamed reply that is stored, and that Strands has yet to accept."""
        self._unfinished: PositionedMessage | None = None

    def call(self, method: Callable[..., None], *arguments: Any) -> None:
        with self.run.lock:
            method(self, *arguments)

    async def awaited(self, method: Callable[..., None], *arguments: Any) -> None:
        await self.run.awaited(self.call, method, *arguments)

    def restore(self, agent: Agent) -> None:
        version = self._restored_version = self.run.chat.info(totals=False).version
        saved, last = self.run.chat.state.get(NAMESPACE, "agent"), self.run.chat.entries(last=1)
        self._saved_state, self._end = saved, last[0].position + 1 if last else 0
        messages: Any = agent.messages
        if saved is None and not last:  # Messages that were given to the agent's constructor are announced by no event.
            self.run.add([row_of(message) for message in messages], expect=version)
            self._live, self._end = list(enumerate(copy.deepcopy(messages))), len(messages)
            self.save_state(agent)
            return
        start, ahead = self._load(agent, decode_bytes_values(saved)) if saved else (0, [])
        self._live = self._read(agent, start if start <= self._end else 0)
        self._removed = agent.conversation_manager.removed_message_count
        agent.messages = ahead + [copy.deepcopy(message) for _, message in self._live]

    def _read(self, agent: Agent, start: int) -> list[PositionedMessage]:
        entries = [] if agent.model.stateful else self.run.chat.entries(start=start)
        if self.is_paused() and entries and UNFINISHED in (entries[-1].message.metadata or {}):
            # Strands has these outputs in its state too, and gives them again with the rest.
            outputs = entries.pop()
            self._unfinished = outputs.position, message_of(outputs.message)
        return history_of(entries)

    def begin_run(self, agent: Agent) -> None:
        """An agent outlives its runs. If the store no longer has what the agent has, the store's takes its place."""
        run = self.run.anew()
        run.lock, saved = self.run.lock, run.chat.state.get(NAMESPACE, "agent")
        if saved is None and self._saved_state is not None:
            raise NotFound(f"Conversation {run.id!r} was deleted since this agent was made. Make a new agent.")
        self.run = run
        if saved != self._saved_state:
            self.restore(agent)
        elif not agent.model.stateful and self._has_changed(agent):
            unsaved = agent.state
            self.restore(agent)
            agent.state = unsaved

    def _has_changed(self, agent: Agent) -> bool:
        if self.run.chat.info(totals=False).version == self._restored_version:
            return False
        stored = self._read(agent, self._live[0][0] if self._live else self._end)
        end = max([self._end, *(position + 1 for position, _ in stored)])  # A stand-in at the end has no row.
        has, had = ([message["content"] for at, message in messages if at < end] for messages in (stored, self._live))
        return has != had

    def _load(self, agent: Agent, saved: Json) -> tuple[int, list[Any]]:
        """Returns where the agent's messages start, and those that its conversation manager puts ahead of them."""
        snapshot, manager = agent.take_snapshot(include=["state"]), agent.conversation_manager
        snapshot.data, snapshot.schema_version = saved["data"], saved["schema_version"]
        managed = snapshot.data.pop("conversation_manager_state")
        agent.load_snapshot(snapshot)
        if managed.get("__name__") != manager.get_state().get("__name__"):
            return 0, []  # Another kind of manager starts afresh, on the whole log.
        return saved["start"], manager.restore_from_session(managed) or []

    def _state(self, agent: Agent) -> Json:
        dropped = agent.conversation_manager.removed_message_count - self._removed
        del self._live[: max(0, dropped)]
        self._removed += dropped
        snapshot = agent.take_snapshot(preset="session", exclude=["messages"])
        start = self._live[0][0] if self._live else self._end
        return {"schema_version": snapshot.schema_version, "data": encode_bytes_values(snapshot.data), "start": start}

    def save_state(self, agent: Agent) -> None:
        if (state := self._state(agent)) != self._saved_state:
            self.run.chat.state.put(NAMESPACE, "agent", state)
            self._saved_state = state

    def end_run(self, agent: Agent) -> None:
        self.discard_reply()
        self.save_state(agent)
        self.run.finish()
        if self.is_paused():
            self.run.waiting(self.open_calls())

    def add(self, message: Json, agent: Agent) -> None:
        answered = ids_in(message, "toolResult")
        unfinished, self._unfinished = self._unfinished, None
        if self.held_reply and message["role"] == "assistant":
            position = self._rewrite(self.held_reply, message).position
            self.held_reply = None
        elif answered and message["content"] == stand_ins(answered):
            # Nobody knows whether these tools acted, so their calls stay pending. `history_of` makes this again.
            position = self._end
        elif unfinished and answered:
            position = unfinished[0]
            self.run.chat.replace(position, row_of(message))
        elif self._continues_the_last(message, agent):
            position = self._rewrite(self.run.chat.entry(self._live.pop()[0]), message).position
        else:
            position = self._append(row_of(message), message, agent)
        self._live.append((position, copy.deepcopy(message)))
        self.save_state(agent)

    def _continues_the_last(self, message: Json, agent: Agent) -> bool:
        """Strands joins a hook's input to a last message of the same role, and announces the whole again."""
        id = message.get("tracking_id")
        is_repeat = any(earlier.get("tracking_id") == id for earlier in agent.messages[-2:-1])
        return bool(id and self._live) and self._live[-1][1].get("tracking_id") == id and not is_repeat

    def _append(self, row: Message, message: Json, agent: Agent) -> int:
        self.discard_reply()
        if counts := message.get("metadata", {}).get("usage"):
            [paid] = formats.read("bedrock", {"output": {"message": message}, **report_of(counts, agent.model)})
            row = replace(row, usage=paid.usage, model=paid.model)
        state = self._state(agent)
        changes = None if state == self._saved_state else {NAMESPACE: {"agent": state}}
        # A reply with no usage is Strands' own, as for a direct call of a tool.
        appended = self.run.add(row, state=changes, is_billed=not counts)
        position = appended.position if appended else self._end - 1
        self._saved_state, self._end = state, position + 1
        return position

    def _rewrite(self, entry: Entry, message: Json) -> Entry:
        """The row keeps what only the store knows of it, such as its usage and the host's metadata."""
        row, old = row_of(message), entry.message
        new = replace(old, content=row.content, extra=row.extra, metadata=(old.metadata or {}) | (row.metadata or {}))
        if (old.content, old.extra) == (row.content, row.extra):
            self.run.chat.annotate(entry.id, row.metadata or {})
        else:
            self.run.chat.replace(entry.id, new)
        return replace(entry, message=new)

    def redact(self, message: Json) -> None:
        """The message can be stored more than once, if a prompt was tried again."""
        id = message.get("tracking_id")
        places = [index for index, (_, stored) in enumerate(self._live) if id and stored.get("tracking_id") == id]
        # A message that was restored with no id has been given one since.
        places = places or [index for index, (_, stored) in enumerate(self._live) if stored["role"] == "user"][-1:]
        for index in places:
            position = self._live[index][0]
            self._live[index] = position, copy.deepcopy(message)
            for entry in self.run.chat.entries(start=position, stop=position + 1):
                is_stand_in = index + 1 < len(self._live) and self._live[index + 1][0] == position
                if entry.message.role != "assistant" and not is_stand_in:
                    self._rewrite(entry, message)

    def hold_reply(self, final: Json | None) -> None:
        """After a stream. ``final`` is what Strands made of it, which a guardrail may have put in its place."""
        own = self.run.chat.last_streamed
        for entry in self.run.chat.entries(start=own.position, stop=own.position + 1) if own else ():
            if own and entry.version == own.version and NAMESPACE not in (entry.message.metadata or {}):
                is_changed = final is not None and row_of(final).content != entry.message.content
                self.held_reply = self._rewrite(entry, final) if final and is_changed else entry
                self._end = entry.position + 1

    def discard_reply(self) -> None:
        """Strands drops a reply that failed, or that a hook has retried. It was paid for, so it stays as a branch."""
        reply, self.held_reply = self.held_reply, None
        if reply:
            version = self.run.chat.info(totals=False).version
            if [entry.id for entry in self.run.chat.entries(last=1)] == [reply.id]:
                self.run.chat.truncate(reply.position, keep=True, expect=version)
                self._end = reply.position

    def add_output(self, result: Json) -> None:
        """Strands announces the outputs of parallel calls only when all have finished. A crash would lose them."""
        position, before = self._unfinished or (None, {"content": []})
        others = [block for block in before["content"] if _id_of(block) != result["toolUseId"]]
        message = {"role": "user", "content": [*others, {"toolResult": copy.deepcopy(result)}]}
        row = replace(row_of(message), metadata={NAMESPACE: {}, UNFINISHED: True})
        if position is None:
            position = self.run.chat.append(row).position
            self._end = position + 1
        else:
            self.run.chat.replace(position, row)
        self._unfinished = position, message

    def open_calls(self) -> list[str]:
        return ids_in(self._live[-1][1], "toolUse") if self._live else []

    def is_paused(self) -> bool:
        """Whether an interrupt had stopped the agent's tools, when its state was last saved."""
        return bool(self._saved_state and self._saved_state["data"]["interrupt_state"].get("pending_tool_execution"))

    def added_to(self, messages: list[Json], agent: Agent) -> list[Json] | None:
        """The blocks that middleware has put after the last message; ``None`` if it has changed more than that."""
        dropped = max(0, agent.conversation_manager.removed_message_count - self._removed)
        stored = [message["content"] for _, message in self._live[dropped:]]
        if not stored or len(messages) != len(stored):
            return None
        # Strands sends an injected block only while its message is the last.
        earlier = [[block for block in message["content"] if "injected" not in block] for message in messages[:-1]]
        last, length = messages[-1]["content"], len(stored[-1])
        return last[length:] if [*earlier, last[:length]] == stored else None


def model_id(model: Any) -> str | None:
    name = setting(model, "model_id")
    return name if isinstance(name, str) and name else None


def setting(model: Any, name: str) -> Any:
    config = model.get_config()
    return config.get(name) if isinstance(config, dict) else getattr(config, name, None)
