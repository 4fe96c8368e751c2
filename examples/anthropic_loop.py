"""A whole agent on Anthropic's Messages API.

    python examples/anthropic_loop.py MODEL CONVERSATION [PROMPT]

Without a prompt it picks up where a crash left off.
"""

import sys
from datetime import datetime
from zoneinfo import ZoneInfo

from anthropic import Anthropic

from store import Conversation, Message, Policy, Store, ToolCall, ToolOutput

CLOCK = {
    "name": "clock",
    "description": "The time in a zone, such as Europe/Lisbon.",
    "input_schema": {"type": "object", "properties": {"zone": {"type": "string"}}, "required": ["zone"]},
}
POLICY = Policy(8_000, "anthropic", system="Be brief.", tools=[CLOCK], keep_outputs=5, recall=True)


def clock(zone: str) -> str:
    return datetime.now(ZoneInfo(zone)).isoformat()


def answer(chat: Conversation, call: ToolCall) -> Message:
    try:
        output, failed = {"clock": clock, "recall": chat.recall}[call.name](**call.args), None
    except Exception as error:  # The model can often put its call right.
        output, failed = repr(error), True
    return Message("tool", ToolOutput(call.name, output, failed, call.call_id))


def run(chat: Conversation, client: Anthropic, model: str) -> str | None:
    while True:
        # These tools only read, so a call that a crash left pending is run again. Leave one that pays or sends
        # unanswered: the window then tells the model that its outcome is unknown.
        for exchange in chat.tool_calls(status="pending"):
            chat.append(answer(chat, exchange.call))
        newest = chat.messages(last=1)
        if not newest or newest[0].role == "assistant":
            return newest[0].text() if newest else None
        chat.send(POLICY, client.messages.create, model=model, max_tokens=1024)


if __name__ == "__main__":
    model, conversation, *prompts = sys.argv[1:]
    with Store("transcripts.db") as db:
        chat = db.conversation(conversation)
        chat.append([Message("user", prompt) for prompt in prompts])
        print(run(chat, Anthropic(), model))
