"""opencode's sessions: what ``opencode export`` prints, its database, and the folder that older versions kept.

In version 1 a message is an ``info`` with ``parts``. In version 2 it has a ``type``, and a reply has ``content``.
In both, a call and its result are one part.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

from store.formats.codec import count_of, usage_of
from store.formats.content import read_base64, read_url
from store.formats.streams import INTERRUPTED
from store.model.json import Json, field, objects, text_or_none
from store.model.message import Message, Usage
from store.model.parts import AnyPart, Part, Reasoning, Text, ToolCall, ToolOutput
from store.transfer.records import as_output, keys_of, listed, other_keys, parse_record, text_parts, time_of
from store.transfer.transcript import Transcript, Unreadable

Query: TypeAlias = Callable[..., Iterable[Json]]
"""Gives the rows of a statement, which is followed by its parameters."""

_ROLES = {
    **dict.fromkeys(("user", "synthetic", "skill", "shell", "compaction"), "user"),
    "assistant": "assistant",
    "system": "system",
}
_STAND_INS = {"compaction": "What did we do so far?", "subtask": "The following tool was executed by the user"}
"""What opencode sends the model for these parts."""
_BOOKKEEPING = ("step-start", "step-finish", "snapshot", "patch", "agent", "retry")
_SESSION_COLUMNS = {"parent_id": "parentID", "project_id": "projectID"}
_SESSION_KEYS = ("projectID", "parentID", "directory", "slug", "version")


def recognises(line: Json) -> bool:
    is_export = str(field(line, "info").get("id")).startswith("ses") and "messages" in line
    return is_export or _is_session(line) or _is_message(line) or _is_piece(line)


def _is_session(line: Json) -> bool:
    return {"id", "projectID", "time"} <= line.keys()


def _is_message(line: Json) -> bool:
    return "parts" in line and "sessionID" in field(line, "info")


def _is_piece(line: Json) -> bool:
    """A file of one message's or one part's fields, or an event of ``opencode run``."""
    return "sessionID" in line and not line.keys().isdisjoint(("messageID", "time", "part")) and "content" not in line


def read(lines: Iterable[Json], into: Transcript, path: Path) -> list[Transcript]:
    sessions: list[tuple[Json, list[Json]]] = []
    messages: dict[str, list[Json]] = defaultdict(list)
    for line in lines:
        if _is_message(line):  # The server lists a session's messages without the session.
            messages[str(line["info"]["sessionID"])].append(line)
        elif _is_session(line):
            sessions.append((line, _stored_messages(path.absolute().parent.parent.parent, line)))
        elif "messages" in line:
            sessions.append((field(line, "info"), listed(line["messages"], "messages")))
        else:
            reason = (
                "it holds pieces of an opencode session. Import its storage folder, or what `opencode export` prints."
            )
            raise Unreadable(reason, is_foreign=True)
    sessions += [({"id": id}, natives) for id, natives in messages.items()]
    transcripts = [into, *(into.another(into.id) for _ in sessions[1:])]
    for transcript, (session, natives) in zip(transcripts, sessions, strict=False):
        _read_session(session, natives, transcript)
    return transcripts


def _stored_messages(storage: Path, session: Json) -> list[Json]:
    def records(kind: str, holder: Json) -> list[Json]:
        name = str(holder.get("id"))
        files = sorted((storage / kind / name).glob("*.json")) if name.isidentifier() else []
        return [_parsed(str(file), file.read_text("utf-8-sig", "surrogateescape")) for file in files]

    infos = sorted(records("message", session), key=_created)
    return [{"info": info, "parts": records("part", info)} for info in infos]


def _parsed(where: str, text: Any) -> Json:
    record = parse_record(where, str(text))
    if not isinstance(record.data, dict):
        raise Unreadable(record.fault or "it is not a JSON object.", where=where)
    return record.data


def _created(native: Json) -> int:
    return time_of(field(field(native, "info") or native, "time").get("created")) or 0


def is_database(tables: set[str]) -> bool:
    return bool(tables & {"session", "session_v2"}) and ({"message", "part"} <= tables or "session_message" in tables)


def read_database(query: Query, tables: set[str], path: Path) -> Iterator[Transcript | Unreadable]:
    """Each session with those of its sub-agents. An upgraded database has the tables of both versions."""
    sessions: dict[str, Json] = {}
    for table in sorted(tables & {"session", "session_v2"}):
        for row in query(f"SELECT * FROM {table} ORDER BY time_created"):
            sessions[str(row["id"])] = {_SESSION_COLUMNS.get(key, key): value for key, value in row.items()}
    children: dict[str | None, list[str]] = defaultdict(list)
    for id, session in sessions.items():
        children[session.get("parentID") if session.get("parentID") in sessions else None].append(id)
    for root in children[None]:
        family = [Transcript(id=root, kind="opencode", where=f"{path}, session {root!r}")]
        try:
            for member in family:
                session = sessions[member.id]
                revert = _parsed(member.where, session.get("revert") or "{}")
                about = keys_of(session, "id", "title", *_SESSION_KEYS) | {"revert": revert}
                call_ids = _read_session(about, _database_messages(query, tables, member), member)
                member.children, member.parent = list(map(member.another, children[member.id])), None
                for child in member.children:
                    child.call_id = call_ids.get(child.id)
                family += member.children
        except Unreadable as error:
            yield Unreadable(error.reason, where=family[0].where)
        else:
            yield from family[:1] if any(member.nodes for member in family) else ()


def _database_messages(query: Query, tables: set[str], session: Transcript) -> list[Json]:
    def rows(table: str, order: str) -> Iterator[Json]:
        statement = f"SELECT * FROM {table} WHERE session_id = ? ORDER BY {order}"
        for row in query(statement, session.id) if table in tables else ():
            yield _parsed(session.where, row["data"]) | keys_of(row, "id", "type", "message_id", "seq")

    older = {info.get("id"): {"info": info, "parts": []} for info in rows("message", "time_created, id")}
    for part in rows("part", "id"):
        parts: Any = older.get(part.get("message_id"), {}).get("parts", [])
        parts.append(part)
    newer = sorted(rows("session_message", "time_created, id"), key=_place)
    if not any(native.get("type") in ("user", "assistant") for native in newer):
        return list(older.values())
    for native in newer:
        older.pop(native.get("id"), None)
    return sorted([*older.values(), *newer], key=_created) if older else newer


def _place(native: Json) -> int:
    """The first databases of version 2 do not number their messages."""
    return place if isinstance(place := native.get("seq"), int) else 0


def _read_session(session: Json, natives: list[Json], into: Transcript) -> dict[str, str | None]:
    """Returns, by each sub-agent's session, the id of the call that started it."""
    into.id = text_or_none(session.get("id")) or into.id
    into.title, into.parent = text_or_none(session.get("title")), text_or_none(session.get("parentID"))
    into.metadata = other_keys(session, "id", "title", "time", "revert", "cost", "tokens", "summary")
    call_ids: dict[str, str | None] = {}
    before_undone = None
    for number, native in enumerate(natives):
        info = field(native, "info") or native
        key, kind = str(info.get("id") or f"message-{number}"), str(info.get("role") or info.get("type"))
        if key == field(session, "revert").get("messageID"):
            before_undone = into.leaf
        parts = listed(native.get("parts") or native.get("content"), "parts")
        if kind == "assistant":
            _add_reply(into, key, info, parts)
        elif kind in _ROLES and (content := _contents([*_version_2_parts(native), *parts], into)):
            into.add(Message(_ROLES[kind], content, timestamp=_created(info) or None), key=key)
        elif kind == "None":
            raise Unreadable("one of its messages has no role or type.")
        else:
            into.pass_over("messages with no content", of_type=kind)
        for part in parts:
            about = field(field(part, "state"), "metadata")
            call_ids.setdefault(str(about.get("sessionId") or about.get("sessionID")), _call(part).call_id)
    into.leaf = into.leaf if before_undone is None else before_undone
    return call_ids


def _version_2_parts(native: Json) -> list[Json]:
    output = field(native, "output").get("output", native.get("output"))
    texts = filter(None, map(text_or_none, (*map(native.get, ("text", "summary", "command")), output)))
    files = (file | {"type": "file"} for file in objects(native.get("files")))
    return [*({"type": "text", "text": text} for text in texts), *files]


def _add_reply(into: Transcript, key: str, info: Json, parts: list[Json]) -> None:
    """In the first versions one message held all the requests of a turn, each ending with a ``step-finish``."""
    steps: list[list[Json]] = [[]]
    for part in parts:
        if part.get("type") == "step-start" and any(earlier.get("type") == "step-finish" for earlier in steps[-1]):
            steps.append([])
        steps[-1].append(part)
    error = field(info, "error")
    failure = INTERRUPTED if "abort" in str(error.get("name") or error.get("type")).lower() else "error"
    for number, step in enumerate(steps):
        end = next((part for part in step if part.get("type") == "step-finish"), {})
        stop_reason = failure if error and step is steps[-1] else text_or_none(end.get("reason") or info.get("finish"))
        reply = Message(
            "assistant",
            _contents(step, into),
            timestamp=_created(info) or None,
            model=text_or_none(info.get("modelID") or field(info, "model").get("id")),
            usage=_usage(field(end or (info if len(steps) == 1 else {}), "tokens"), is_version_2="type" in info),
            stop_reason=stop_reason,
            metadata=keys_of(info, "agent", "providerID", "variant", "summary", "cost", "error") or None,
        )
        if not reply.content and not reply.usage:
            into.pass_over("messages with no content", of_type="assistant")
            continue
        into.add(reply, key=f"{key}/{number}")
        # In the order in which they ended, so that a later import of a running session only adds to them.
        ended = (part for part in step if field(part, "state").get("status") in ("completed", "error"))
        if tools := sorted(ended, key=_end):
            outputs: list[Part] = [_output(part, into) for part in tools]
            into.add(Message("tool", outputs, timestamp=_end(tools[0]) or None), key=f"{key}/{number}/outputs")


def _end(tool: Json) -> int:
    return time_of(field(field(tool, "state"), "time").get("end") or field(tool, "time").get("completed")) or 0


def _usage(tokens: Json, *, is_version_2: bool) -> Usage | None:
    cache = field(tokens, "cache")
    usage = usage_of(tokens.get("input"), tokens.get("output"), cache.get("read"), cache.get("write"))
    total, reasoning = count_of(tokens.get("total")), count_of(tokens.get("reasoning"))
    sent, output = usage.input_tokens + usage.cache_read_tokens + usage.cache_write_tokens, usage.output_tokens
    # Older versions count the reasoning within the output, and newer ones beside it.
    is_beside = total >= sent + output + reasoning if total else is_version_2 or reasoning > output
    output += reasoning if is_beside else 0
    return Usage(sent, output, usage.cache_read_tokens, usage.cache_write_tokens) if sent or output else None


def _contents(natives: list[Json], into: Transcript) -> list[Part]:
    parts: list[Part] = []
    for native in natives:
        match native:
            case {"ignored": True} | {"type": "tool", "state": {"status": "pending" | "streaming"}}:
                into.pass_over("parts that were never sent")
            case {"type": "text", "text": str(text)}:
                parts += text_parts(text)
            case {"type": "reasoning", "text": str(text)}:
                parts += [Reasoning(text)] if text else []
            case {"type": "tool"}:
                parts.append(_call(native))
            case {"type": "file"}:
                mime_type, url = text_or_none(native.get("mime")), native.get("url") or native.get("uri")
                parts.append(read_base64(mime_type, native.get("data")) or read_url(url, mime_type) or AnyPart(native))
            case {"type": str(kind)} if kind in _STAND_INS:
                parts.append(Text(_STAND_INS[kind]))
            case {"type": kind} if kind in _BOOKKEEPING:
                into.pass_over("parts", of_type=kind)
            case _:
                parts.append(AnyPart(native))
    return parts


def _call(tool: Json) -> ToolCall:
    name, id = text_or_none(tool.get("tool") or tool.get("name")), text_or_none(tool.get("callID") or tool.get("id"))
    return ToolCall(name or "unknown", field(tool, "state").get("input") or {}, id)


def _output(tool: Json, into: Transcript) -> ToolOutput:
    call, state = _call(tool), tool["state"]
    words = field(state, "error").get("message") or state.get("error") or state.get("output")
    blocks = objects(state.get("content")) + objects(state.get("attachments"))
    parts = [*text_parts(text_or_none(words)), *_contents(blocks, into)]
    output = as_output(parts, "\n") or words or state.get("structured") or ""
    has_failed = state["status"] == "error" or field(state, "metadata").get("exit") not in (0, "0", None)
    return ToolOutput(call.name, output, has_failed, call.call_id)
