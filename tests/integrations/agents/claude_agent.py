"""Stands for Claude Code, which no test starts: it resumes a session, and mirrors each line as it writes it."""

import asyncio
import uuid
from datetime import UTC, datetime

from store.integrations.claude_agent import StoreSessionStore
from tests.integrations.agents import OUTPUT_TOKENS

FORMAT = "anthropic"
KEY = {"project_key": "-home-ann-desk", "session_id": "3f2b8c1e-9a34-4c67-8abc-1d3f5e7a9b1c"}


async def turn(sessions, key, prompt, run):
    log = await sessions.load(key) or []

    async def write(role, content, message=(), **fields):
        parent = next((line["uuid"] for line in reversed(log) if "uuid" in line), None)
        line = {
            "type": role,
            "uuid": str(uuid.uuid4()),
            "parentUuid": parent,
            "timestamp": datetime.now(UTC).isoformat(),
        }
        log.append({**line, "message": {"role": role, "content": content, **dict(message)}, **fields})
        await sessions.append(key, log[-1:])

    await write("user", prompt)
    while True:
        sent = [{name: line["message"][name] for name in ("role", "content")} for line in log if "message" in line]
        call = run.next_call({"messages": sent})
        block = (
            {"type": "tool_use", "id": call[0], "name": "find", "input": call[1]}
            if call
            else {"type": "text", "text": run.answer}
        )
        usage = {"input_tokens": 0, "output_tokens": OUTPUT_TOKENS}
        await write("assistant", [block], {"id": f"msg_{uuid.uuid4().hex}", "model": "scripted", "usage": usage})
        if not call:
            return run.answer
        if run.helper:
            below = {**key, "subpath": "subagents/agent-a"}
            await sessions.append(below, [{"type": "agent_metadata", "toolUseId": call[0]}])
        try:
            output = {
                "content": await turn(sessions, below, "Look.", run.helper) if run.helper else run.tool()(**call[1])
            }
        except OSError:
            output = {"content": "The tool failed.", "is_error": True}
        result = {"type": "tool_result", "tool_use_id": call[0], **output}
        await write("user", [result], toolUseResult={"stdout": output["content"]})


def converse(db, prompt, run):
    asyncio.run(turn(StoreSessionStore(db, **({"owner": run.owner} if run.owner else {})), KEY, prompt, run))
