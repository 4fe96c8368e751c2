"""Claude Code's session logs, and what it prints with ``--output-format stream-json``."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from store.formats.claude_code import ABOUT_THE_SESSION, LINKS, LinkedLines, block_ids, is_message, with_queued_prompt
from store.model.json import Json, field, text_or_none
from store.transfer.records import keys_of, lines_naming
from store.transfer.transcript import Transcript

_TITLES = {"custom-title": "customTitle", "ai-title": "aiTitle"}


def recognises(line: Json) -> bool:
    has_session = {"sessionId", "type"} <= line.keys() and not isinstance(line.get("message"), str)
    return "parentUuid" in line or "leafUuid" in line or has_session or is_message(line)


def read(lines: Iterable[Json], into: Transcript, path: Path) -> list[Transcript]:
    kept: list[Json] = []
    titles: dict[str, str | None] = {}
    summaries: dict[str, str | None] = {}
    call_ids_by_agent: dict[str, str] = {}
    for line in map(with_queued_prompt, lines):
        kind = str(line.get("type"))
        if is_message(line):
            for agent, id in _agents_call(line).items():
                call_ids_by_agent.setdefault(agent, id)
            line.pop("toolUseResult", None)  # This only repeats the output, for Claude Code's screen.
            kept.append(line)
            continue
        if kind in _TITLES:
            titles[kind] = text_or_none(line.get(_TITLES[kind]))
        elif kind == "summary":
            summaries[str(line.get("leafUuid"))] = text_or_none(line.get("summary"))
        else:
            into.pass_over("lines", of_type=line.get("type"))
        if "uuid" in line:
            kept.append({key: line[key] for key in LINKS if key in line})
    main_lines, side_chains = _split_by_agent(kept)
    _add_lines(into, main_lines)
    # A log also holds summaries of other sessions.
    summary_titles = [summaries.pop(uuid) for line in main_lines if (uuid := str(line.get("uuid"))) in summaries]
    into.title = titles.get("custom-title") or titles.get("ai-title") or next(reversed(summary_titles), None)
    into.pass_over("summaries of other sessions", count=len(summaries))
    if any(line.get("isSidechain") and is_message(line) for line in main_lines):
        _find_parent(into, path)
    for name, chain in side_chains.items():
        child = into.another(name)
        _add_lines(child, chain)
        if child.nodes:
            call_id = text_or_none(chain[0].get("parent_tool_use_id"))
            call_id = call_id or call_ids_by_agent.get(str(chain[0].get("agentId")))
            child.call_id = call_id or _call_with_prompt(into, child)
            into.children.append(child)
    return [into]


def _split_by_agent(lines: list[Json]) -> tuple[list[Json], dict[str, list[Json]]]:
    """The lines of the file's own agent, and those of each side chain by its name."""
    if all(line.get("isSidechain") for line in lines if is_message(line)):
        return lines, {}
    main_lines: list[Json] = []
    chains: dict[str, list[Json]] = defaultdict(list)
    agents_by_line: dict[str, str] = {}
    for line in lines:
        if not line.get("isSidechain") and not line.get("parent_tool_use_id"):
            main_lines.append(line)
            continue
        # Older versions name no agent, so a chain is known by its first line.
        agent_id = line.get("agentId") or line.get("parent_tool_use_id")
        agent = str(agent_id or agents_by_line.get(str(line.get("parentUuid"))) or line.get("uuid"))
        agents_by_line[str(line.get("uuid"))] = agent
        chains[f"agent-{agent}"].append(line)
    return main_lines, chains


def _add_lines(into: Transcript, lines: list[Json]) -> None:
    """Add one agent's lines. A reply is logged as a line for each block, so several lines can make one message."""
    log = LinkedLines(lines)
    line_numbers: dict[str, list[int]] = {}
    parents: dict[str, str | None] = {}
    keys_by_line: dict[int | None, str] = {}
    current = None
    for parent_line, branch in log.branches():
        parent = keys_by_line.get(parent_line)
        for numbers in branch:
            key = str(log.lines[numbers[0]].get("uuid") or f"line-{numbers[0]}")
            line_numbers[key], parents[key], parent = numbers, parent, key
            keys_by_line.update(dict.fromkeys(numbers, key))
        current = current or parent
    oldest_first = {key: parents[key] for key in sorted(line_numbers, key=line_numbers.__getitem__)}
    into.add_tree(oldest_first, current, lambda key: into.add(log.message(line_numbers[key]), key=key))
    into.pass_over("repeated lines", count=len(lines) - len(log.lines))
    for line in filter(is_message, reversed(lines)):
        into.metadata |= keys_of(line, *ABOUT_THE_SESSION)


def _agents_call(line: Json) -> dict[str, str]:
    """If the line is the result of a sub-agent's work, that agent's id with the id of the call that started it."""
    agent = text_or_none(field(line, "toolUseResult").get("agentId")) if is_message(line) else None
    return {agent: min(ids)} if agent and (ids := block_ids(line, "tool_result", "tool_use_id")) else {}


def _call_with_prompt(parent: Transcript, child: Transcript) -> str | None:
    """Where the log does not link a sub-agent to its call, the call is the one that holds its first message."""
    prompt, taken = child.nodes[0].message.text(), {other.call_id for other in parent.children}
    calls = (call for node in parent.nodes for call in node.message.tool_calls() if isinstance(call.args, dict))
    call_ids = (call.call_id for call in calls if prompt and call.args.get("prompt") == prompt)
    return next((id for id in call_ids if id not in taken), None)


def _find_parent(into: Transcript, path: Path) -> None:
    """The parent's log is beside this one, or in newer versions beside the folder that is named after it."""
    session, agent = text_or_none(into.metadata.get("sessionId")), text_or_none(into.metadata.get("agentId"))
    if not session or session == into.id:
        return
    into.parent = session
    folder = next((above.parent for above in path.absolute().parents if above.name == session), path.parent)
    if agent and Path(session).name == session:
        call_ids = (_agents_call(line).get(agent) for line in lines_naming(folder / f"{session}.jsonl", agent))
        into.call_id = next(filter(None, call_ids), None)
