"""What a user's type checker makes of the API."""

import pytest
from mypy import api

from harness.shared import ROOT

PROGRAM = """
from anthropic import Anthropic
from openai import OpenAI
from store import Policy, Store

chat = Store("agent.db").conversation("c")
Anthropic().messages.create(model="m", max_tokens=9, **chat.window(900, format="anthropic").request)
OpenAI().chat.completions.create(model="m", **chat.window(Policy(900, "openai-chat")).request)
OpenAI().responses.create(model="m", **chat.window(900, format="openai-responses").request)
chat.window(900, format="antropic")  # wrong
chat.tool_calls(status="done")  # wrong
chat.window(900).edits[0].kind == "cut"  # wrong
"""


@pytest.mark.slow
def test_a_request_goes_into_the_sdks_and_a_misspelt_name_is_caught(monkeypatch):
    monkeypatch.chdir(ROOT)
    report = api.run(["--strict", "--config-file=", "--follow-imports=silent", "-c", PROGRAM])[0]
    flagged = {int(line.split(":")[1]) for line in report.splitlines() if ": error:" in line}

    assert flagged == {number for number, line in enumerate(PROGRAM.splitlines(), 1) if "# wrong" in line}, report
