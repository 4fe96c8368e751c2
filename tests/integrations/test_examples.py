"""The programs in examples/, against a mock on loopback."""

import json
import re
import runpy
import shlex
import subprocess
import sys

import httpx
import pytest

from harness.shared import ROOT
from harness.viewer import served
from store import Store
from tests.mock_provider import mock_provider
from tests.rules import violations
from tests.samples import calls, prose, task


def openai_reply(name, args):
    call = {"type": "function_call", "call_id": "new", "name": name, "arguments": json.dumps(args)}
    said = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Noon."}]}
    return {"object": "response", "status": "completed", "output": [call if name else said]}


def anthropic_reply(name, args):
    block = (
        {"type": "tool_use", "id": "new", "name": name, "input": args} if name else {"type": "text", "text": "Noon."}
    )
    return {"type": "message", "role": "assistant", "content": [block], "stop_reason": "end_turn"}


@pytest.mark.parametrize(
    ("sdk", "format", "reply"),
    [("openai", "openai-responses", openai_reply), ("anthropic", "anthropic", anthropic_reply)],
)
def test_a_loop_resumes_after_a_crash_recalls_and_goes_on(sdk, format, reply, tmp_path, monkeypatch, capsys):
    def script(body):
        ref = re.search(r"m\d+p0", json.dumps({**body, "tools": None}))[0]
        return reply(*{1: ("recall", {"ref": ref}), 2: ("clock", {"no": 1})}.get(len(server.bodies), (None, None)))

    monkeypatch.chdir(tmp_path)
    with Store("transcripts.db") as db, mock_provider(script) as server:
        chat = db.conversation("c")
        chat.append([*task(30, words=400), calls("crashed", name="clock", args={"zone": "UTC"})])
        monkeypatch.setenv(f"{sdk.upper()}_BASE_URL", server.url)
        monkeypatch.setenv(f"{sdk.upper()}_API_KEY", "none")
        for prompts in ([], [], ["And now?"]):
            monkeypatch.setattr(sys, "argv", ["loop", "model", "c", *prompts])
            runpy.run_path(str(ROOT / f"examples/{sdk}_loop.py"), run_name="__main__")
        resumed, recalled, failed = chat.tool_calls()[30:]

    assert capsys.readouterr().out == "Noon.\n" * 3
    assert (resumed.status, recalled.output.output, failed.status) == ("ok", prose(400, 0), "error")
    assert [violations(format, body) for body in server.bodies] == [[]] * 4


@pytest.mark.slow
def test_the_demo_finds_a_call_and_shows_a_window():
    shown = subprocess.run([sys.executable, ROOT / "examples/demo.py"], capture_output=True, text=True, check=True)

    assert all(word in shown.stdout for word in ('"held": true', "of 500 tokens", "stand-in"))
    *_, database, command = shlex.split(shown.stdout.splitlines()[-1])
    with served(database) as address:
        assert command == "serve" and "lost-bag" in httpx.get(address + "?failed=1", trust_env=False).text


@pytest.mark.parametrize("framework", ["openai_agents", "pydantic_ai", "langchain"])
def test_a_frameworks_agent_goes_on_from_its_last_run(framework, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        runpy.run_path(str(ROOT / f"examples/{framework}_agent.py"), run_name="__main__")

    assert capsys.readouterr().out.endswith(" in Lisbon.\n8 messages; the calls are ['ok', 'ok']\n")
