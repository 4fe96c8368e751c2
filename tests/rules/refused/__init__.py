"""For each format and each of its rules, requests that break that rule alone."""

from tests.rules.refused import anthropic, bedrock, gemini, gemini_interactions, openai_chat, openai_responses

REFUSED = {
    "openai-chat": openai_chat.REFUSED,
    "openai-responses": openai_responses.REFUSED,
    "anthropic": anthropic.REFUSED,
    "gemini": gemini.REFUSED,
    "bedrock": bedrock.REFUSED,
    "gemini-interactions": gemini_interactions.REFUSED,
}
