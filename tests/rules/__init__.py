"""What the providers refuse: a module for each, with a function for each rule.

These rules and those in ../shared are two checks, and neither may borrow code from the other or from ``store``.
"""

import os

from harness.shared import SHARED, UNRECORDED, shared_violations
from tests.rules import anthropic, bedrock, gemini, gemini_interactions, openai_chat, openai_responses

RULEBOOKS = {
    "openai-chat": openai_chat.rule,
    "openai-responses": openai_responses.rule,
    "anthropic": anthropic.rule,
    "gemini": gemini.rule,
    "bedrock": bedrock.rule,
    "gemini-interactions": gemini_interactions.rule,
}


def violations(format, request):
    """Why the provider would refuse ``request``, by our rules and, where they are present, by the shared ones."""
    ours = [f"{name}: {offender!r:.200}" for name, offender in RULEBOOKS[format].broken_by(request)]
    if format != UNRECORDED and (os.environ.get("CI") or (SHARED / "provider_rules.py").exists()):
        return ours + shared_violations(format, request)
    return ours
