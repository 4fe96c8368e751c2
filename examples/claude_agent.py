"""Copies this folder's Claude Code sessions into transcripts.db, and shows what each one called and cost.

It starts no agent. For live sessions, give the same object as ``ClaudeAgentOptions(session_store=...)``.
"""

import asyncio

from claude_agent_sdk import import_session_to_store, list_sessions, project_key_for_directory

from store import AsyncStore
from store.integrations.claude_agent import StoreSessionStore


async def main():
    async with AsyncStore("transcripts.db") as db:
        sessions = StoreSessionStore(db)
        for found in list_sessions(directory=".", include_worktrees=False):
            await import_session_to_store(found.session_id, sessions, directory=".")

            id = sessions.conversation_id({"project_key": project_key_for_directory(), "session_id": found.session_id})
            calls = await db.conversation(id).tool_calls()
            tokens = sum(spend.output_tokens for spend in await db.usage(conversation=id))
            print(f"{found.summary}: {len(calls)} calls, {tokens} output tokens")


asyncio.run(main())
