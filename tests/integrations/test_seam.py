"""The public names that an integration is built from."""

import ast
import asyncio
import dataclasses
import subprocess
import sys

import pytest

import store
from harness.shared import ROOT
from store import AsyncStore, Conflict, Conversation, DatabaseError, InvalidArgument, Message, Policy
from store.integrations import Run
from tests.samples import says, task, user


def test_an_async_store_over_a_plain_one_leaves_it_and_its_other_users_open(db):
    async def main():
        other = AsyncStore(db)
        async with AsyncStore(db) as awaited:
            assert awaited.blocking() is db
            await awaited.conversation("c").run(lambda chat: chat.append(user()))
        with pytest.raises(DatabaseError, match="closed"):
            awaited.blocking()
        return await other.conversation("c").run(Conversation.messages, writes=False)

    assert asyncio.run(main()) == db.conversation("c").messages() == [user()]


def test_prepare_summarises_three_batches_at_most_and_logs_a_failure(chat, caplog):
    batches = []
    chat.append(task(200))
    failing = chat.prepare(Policy(600, "langchain", summarizer=lambda previous, messages: 1 / 0))
    window = chat.prepare(Policy(600, "langchain", summarizer=lambda previous, some: batches.append(some) or "GIST"))

    assert "gap" in [edit.kind for edit in failing.edits] and "ZeroDivisionError" in caplog.text
    assert len(batches) == 3 and "GIST" in str(window.request)


def test_a_frameworks_window_is_counted_as_its_provider_counts_and_can_be_seen_again(chat):
    chat.append(task(3))
    direct = Policy(5000, "anthropic", model="claude-opus-4-7", tools=[{"name": "find"}])
    window = chat.window(dataclasses.replace(direct, format="langchain", provider="anthropic"))
    position = chat.append(says(), window=window).position

    assert chat.seen(position).exact and chat.seen(position).request == window.request
    assert window.tokens == pytest.approx(chat.fork(chat.id + "2", stop=position).window(direct).tokens, rel=0.05)
    with pytest.raises(InvalidArgument, match="No format 'claude'"):
        Policy(100, "langchain", provider="claude")


def test_the_integrations_import_only_public_names():
    public = {f"store.{name}" for name in store.__all__} | {f"store.formats.{name}" for name in store.formats.__all__}
    imported = {
        f"{getattr(node, 'module', '')}.{alias.name}".strip(".")
        for path in (ROOT / "store/integrations").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }
    ours = {name for name in imported if name.startswith("store.") and not name.startswith("store.integrations.")}

    assert ours and ours - public == set()


def test_no_framework_is_imported_until_its_integration_is():
    loaded = "import sys, store, store.cli, store.integrations; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", loaded], capture_output=True, text=True, check=True).stdout.split()
    frameworks = {"agents", "pydantic_ai", "langchain", "langchain_core", "langgraph", "claude_agent_sdk", "strands"}

    assert not {*frameworks, "google.adk", "openai", "alembic", "psycopg"} & set(modules)


def test_a_run_stores_a_message_with_an_id_once_even_if_it_is_removed(db):
    run = Run(db, "c", "openai-chat")
    first, second = Message("user", "Hello.", id="a"), Message("user", "Well?", id="b")
    run.add(first)
    db.conversation("c").pop()
    run.add([first, second])

    assert db.conversation("c").messages() == [second]


def test_a_run_whose_prompt_another_has_answered_makes_no_request(db):
    slow, quick = Run(db, "c", "pydantic-ai"), Run(db, "c", "pydantic-ai")
    slow.add(user("First?"))
    quick.add(user("Second?"))
    quick.window()
    quick.add(says())

    with pytest.raises(Conflict, match="Another run has replied"):
        slow.window()
    assert len(db.requests()) == 1


def test_a_run_refuses_a_policy_whose_approvals_the_framework_would_skip(db):
    with pytest.raises(InvalidArgument, match="approval in its own way"):
        Run(db, "c", "openai-chat", policy=Policy(900, tools=[{"name": "refund"}], ask={"refund"}))
