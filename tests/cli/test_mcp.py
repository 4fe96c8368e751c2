"""The ``mcp`` command, as the SDK's own client sees it over stdio."""

import asyncio
import sys

import pytest
from mcp import Client, StdioServerParameters

from harness.shared import ROOT
from store import InlineData, Message, Reasoning, Text, Usage
from tests.samples import answer, calls, says, task, user


class Tools:
    def __init__(self, client):
        self.client = client

    async def __call__(self, tool, **arguments):
        result = await self.client.call_tool(tool, arguments)
        assert not result.is_error, result.content
        return result.structured_content

    async def error(self, tool, **arguments):
        result = await self.client.call_tool(tool, arguments)
        assert result.is_error
        return result.content[0].text

    async def pages(self, tool, key, **arguments):
        pages = [await self(tool, **arguments)]
        while pages[-1][key] is not None:
            pages.append(await self(tool, **arguments, **{key: pages[-1][key]}))
        return pages

    async def listed(self, tool, field, **arguments):
        return [item[field] for page in await self.pages(tool, "after", **arguments) for item in page["items"]]


def talk(target, conversation, *options):
    command = ["-m", "store", "--db", str(target), "mcp", *options]

    async def run():
        async with Client(StdioServerParameters(command=sys.executable, args=command, cwd=ROOT)) as client:
            await conversation(Tools(client))

    asyncio.run(run())


@pytest.fixture
def filled(db):
    bag = db.conversation("bag", owner="ann")
    paid = says("It is in Lisbon.", model="claude-sonnet-4-5", usage=Usage(1000, 100))
    bag.append([user("Where is my suitcase?"), calls("a", name="trace"), answer("a", "Error: no tag"), paid])
    bag.child("scout", call="m1p0").append(user("Look."))
    bag.update(metadata={"team": "bags"})
    db.conversation("null", owner="bob").append([user("My suitcase broke."), calls("b", name="pay"), answer("b", "ok")])
    return db


@pytest.mark.slow
def test_a_client_finds_a_failure_and_reads_it(filled, target):
    async def conversation(tools):
        offered = (await tools.client.list_tools()).tools
        assert len(offered) == 5 and all(tool.annotations.read_only_hint and tool.description for tool in offered)

        assert await tools.listed("list_conversations", "id", limit=1) == ["null", "bag"]
        assert await tools.listed("list_conversations", "id", order="cost", limit=1) == ["bag", "null"]
        for filters in ({"failed": True}, {"failed_tool": "trace"}, {"metadata": {"team": "bags"}}):
            assert await tools.listed("list_conversations", "failures", **filters) == [1]
        assert await tools.listed("list_conversations", "id", until="2020-01-01") == []
        assert sorted(await tools.listed("search", "conversation_id", text="suitcases", limit=1)) == ["bag", "null"]
        assert await tools.listed("search", "snippet", text="suitcase", conversation_id="null") == [
            "My suitcase broke."
        ]
        assert await tools.listed("list_tool_calls", "status", limit=1, since="2020-01-01T00:00Z") == ["ok", "error"]
        assert await tools.listed("list_tool_calls", "output", status="error") == ["Error: no tag"]

        first, second = await tools.pages("read_conversation", "start", conversation_id="bag", limit=2)
        assert [message["text"] for message in second["messages"]] == [
            "[output of a] Error: no tag",
            "It is in Lisbon.",
        ]
        child = await tools("read_conversation", conversation_id=first["children"][0]["id"])
        assert child["messages"][0]["text"] == "Look."

        assert "'gone'" in await tools.error("read_conversation", conversation_id="gone")
        assert "from 1 to 50" in await tools.error("search", text="a", limit=51)
        assert "after" in await tools.error("list_conversations", after="nonsense")
        assert "offset" in await tools.error("read_message", conversation_id="bag", position=0, offset=-1)
        assert "99" in await tools.error("read_message", conversation_id="bag", position=99)

    before = filled.conversations()
    talk(target, conversation)
    assert filled.conversations() == before


@pytest.mark.slow
def test_with_an_owner_nothing_of_another_is_shown(filled, target):
    async def conversation(tools):
        assert await tools.listed("list_conversations", "id") == ["null"]
        assert await tools.listed("search", "conversation_id", text="suitcase") == ["null"]
        assert await tools.listed("list_tool_calls", "conversation_id") == ["null"]
        for tool, more in [("read_conversation", {}), ("read_message", {"position": 0}), ("search", {"text": "my"})]:
            assert "does not belong to 'bob'" in await tools.error(tool, conversation_id="bag", **more)

    talk(target, conversation, "--owner", "bob")


@pytest.mark.slow
def test_all_of_a_long_pruned_or_odd_conversation_can_be_read_in_pages(db, target):
    text = "".join(f"line {number}\n" for number in range(5000))
    odd = Message("assistant", [Reasoning("Hm."), Text("half \ud83d"), InlineData("image/png", b"1234")])
    chat = db.conversation("c")
    chat.append(task(100))
    assert chat.prune(400) > 100
    chat.append([odd, user(text)])
    chat.update(title="\ud83d", metadata={"notes": text})

    async def conversation(tools):
        pages = await tools.pages("read_conversation", "start", conversation_id="c", limit=3)
        messages = [message for page in pages for message in page["messages"]]
        assert [message["position"] for message in messages] == [entry.position for entry in chat.entries()]
        assert all(page["messages"] and len(str(page)) < 6000 for page in pages)
        assert messages[-2]["text"] == "[thinking] Hm.\nhalf \ufffd\n[image/png, 4 bytes, not shown]"

        pieces = await tools.pages("read_message", "offset", conversation_id="c", position=messages[-1]["position"])
        assert len(pieces) == 3 and "".join(piece["text"] for piece in pieces) == text

    talk(target, conversation)


def test_without_the_sdk_it_names_the_extra(on_sqlite, monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp.server.mcpserver", None)

    assert "transcript-store[mcp]" in on_sqlite.error("mcp")


def test_it_does_not_start_without_a_database(on_sqlite, tmp_path):
    assert "store.db" in on_sqlite.error("mcp") and list(tmp_path.iterdir()) == []
