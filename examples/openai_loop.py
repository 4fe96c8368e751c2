"""A whole agent on OpenAI's Responses API.

    python examples/openai_loop.py MODEL CONVERSATION [PROMPT]

Without a prompt it picks up where a crash left off.
"""

import sys
from datetime import datetime
from zoneinfo import ZoneInfo

from openai import OpenAI

from store import Message, Policy, Store


def clock(zone: str) -> str:
    """The time in a zone, such as Europe/Lisbon."""
    return datetime.now(ZoneInfo(zone)).isoformat()


# The clock only reads, so a call that is lost in a crash may run again.
policy = Policy(8_000, "openai-responses", tools=[clock], repeatable={"clock"}, keep_outputs=5, recall=True)
client, (model, conversation, *prompts) = OpenAI(), sys.argv[1:]

with Store("transcripts.db") as db:
    chat = db.conversation(conversation)
    chat.append([Message("user", prompt) for prompt in prompts])
    while chat.run_tools(policy) == "ready":
        chat.send(policy, client.responses.create, model=model)
    for message in chat.messages(last=1):
        print(message.text())
