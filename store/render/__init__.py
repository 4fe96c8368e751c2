"""Conversations as HTML. Importing this package loads no template engine and no Markdown parser."""

from store.api.conversation import Conversation
from store.errors import InvalidArgument
from store.window.policy import Policy


def render_html(chat: Conversation, policy: Policy | None = None) -> str:
    """The conversation as one page that runs no script and loads nothing. A ``policy`` adds its window."""
    from store.render.page import Page  # The template engine is slow to import.

    if not isinstance(chat, Conversation):
        raise InvalidArgument(f"render_html takes a Store's Conversation, not a value of type {type(chat).__name__}.")
    if policy is not None and not isinstance(policy, Policy):
        raise InvalidArgument(f"policy must be a Policy, not a value of type {type(policy).__name__}.")
    return Page(chat.overview(), chat.window(policy) if policy else None).html()
