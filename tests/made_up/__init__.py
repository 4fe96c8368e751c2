"""Traffic that a model made up, in the shapes of the SDKs' types. No provider has seen it.

Each provider's module has ``CASES``: by topic and then by name, a request and its response.
"""

import copy

from tests.made_up import anthropic, bedrock, gemini, gemini_interactions, openai_chat, openai_responses

TOPICS = ("text", "calls", "reasoning", "media", "sources", "caching", "spellings", "broken")
"""``sources`` has citations and server tools, and ``caching`` has cache marks and compaction.

A provider would refuse the requests in ``broken``, and accept all the others.
"""

_CASES = {
    "openai-chat": openai_chat.CASES,
    "openai-responses": openai_responses.CASES,
    "anthropic": anthropic.CASES,
    "gemini": gemini.CASES,
    "bedrock": bedrock.CASES,
    "gemini-interactions": gemini_interactions.CASES,
}


def cases(provider, topics=TOPICS):
    """With the fields that recorded cases have, and fresh each time."""
    return [
        copy.deepcopy({"id": f"{provider}-{name}", "request": request, "response": response, "stateful": False})
        for topic in topics
        for name, (request, response) in _CASES[provider][topic].items()
    ]
