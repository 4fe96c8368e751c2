import asyncio
import copy
import json

from strands import Agent, tool
from strands.models.model import Model

from store.integrations.strands import StoreSessionManager
from tests.integrations.agents import INSTRUCTIONS

FORMAT = "bedrock"


class Scripted(Model):
    """``script`` takes a request, and gives the events of the reply. An exception among them is raised."""

    def __init__(self, script, **config):
        self.script, self.config, self.requests = script, config, []

    def get_config(self):
        return self.config

    def update_config(self, **config):
        self.config.update(config)

    def structured_output(self, *arguments, **options):
        raise NotImplementedError

    async def stream(self, messages, tool_specs=None, system_prompt=None, *, system_prompt_content=None, **options):
        request = {"messages": copy.deepcopy(messages)}
        if system_prompt_content:
            request["system"] = system_prompt_content
        if tool_specs:
            request["toolConfig"] = {"tools": [{"toolSpec": spec} for spec in tool_specs]}
        self.requests.append(request)
        for event in self.script(request):
            if isinstance(event, Exception):
                raise event
            yield event


def reply(*blocks, usage=None):
    """Each block is text, a delta, or a call as its id, name and arguments."""
    events = [{"messageStart": {"role": "assistant"}}]
    for block in blocks:
        if isinstance(block, tuple):
            events.append({"contentBlockStart": {"start": {"toolUse": {"toolUseId": block[0], "name": block[1]}}}})
            block = {"toolUse": {"input": json.dumps(block[2])}}
        events.append({"contentBlockDelta": {"delta": {"text": block} if isinstance(block, str) else block}})
        events.append({"contentBlockStop": {}})
    has_calls = any(isinstance(block, tuple) for block in blocks)
    events.append({"messageStop": {"stopReason": "tool_use" if has_calls else "end_turn"}})
    return events + ([{"metadata": {"usage": usage, "metrics": {"latencyMs": 1}}}] if usage else [])


def converse(db, prompt, run):
    def script(request):
        call = run.next_call(request)
        return reply((call[0], "find", call[1]) if call else "Done.")

    agent = Agent(
        Scripted(script),
        tools=[tool(run.tool())],
        system_prompt=INSTRUCTIONS,
        callback_handler=None,
        session_manager=StoreSessionManager(db, "c", **run.options()),
    )

    async def streamed():
        async for _ in agent.stream_async(prompt):
            pass

    asyncio.run(streamed()) if run.streamed else agent(prompt)
