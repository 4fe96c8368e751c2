import asyncio
import copy
import json

from strands import Agent, tool
from strands.hooks import BeforeToolCallEvent
from strands.middleware import InvokeModelStage
from strands.models.model import Model

from store.integrations.strands import StoreSessionManager
from tests.integrations.agents import INSTRUCTIONS, OUTPUT_TOKENS, masked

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


def mask(context):
    return context.replace(messages=json.loads(masked(json.dumps(context.messages))))


def ask(event: BeforeToolCallEvent):
    event.interrupt("approval")


def agent_of(manager, run, **options):
    def script(request):
        call = run.next_call(request)
        arguments = {"input": "Look."} if run.helper else call and call[1]
        usage = {"inputTokens": 0, "outputTokens": OUTPUT_TOKENS, "totalTokens": OUTPUT_TOKENS}
        for event in reply((call[0], run.tool_name, arguments) if call else run.answer, usage=usage):
            yield event
            if "contentBlockDelta" in event and run.in_stream:
                run.in_stream()

    helper = run.helper and agent_of(manager, run.helper, agent_id="find", name="find")
    agent = Agent(
        Scripted(script),
        tools=[helper.as_tool(preserve_context=True) if helper else tool(run.tool())],
        system_prompt=INSTRUCTIONS,
        callback_handler=None,
        hooks=[ask] * run.asks,
        session_manager=manager,
        **options,
    )
    if run.masks:
        agent.add_middleware(InvokeModelStage.Input, mask)
    return agent


def converse(db, prompt, run):
    agent = agent_of(StoreSessionManager(db, "c", **run.options()), run)

    async def streamed():
        async for _ in agent.stream_async(prompt):
            pass

    if run.streamed:
        asyncio.run(streamed())
    elif interrupts := agent(prompt or run.pause).interrupts:
        run.pause = [{"interruptResponse": {"interruptId": interrupts[0].id, "response": "yes"}}]
