"""The public way to the page. The template engine is slow to import, so that waits for the first use."""

from store.errors import InvalidArgument
from store.repository.conversation import Conversation
from store.window.policy import Policy, checked_policy


def render_html(chat: Conversation, policy: Policy | None = None) -> str:
    """The conversation as one page that runs no script and loads nothing. A ``policy`` adds its window."""
    from store.render.page import Fitted, Page

    if not isinstance(chat, Conversation):
        raise InvalidArgument(f"render_html takes a Store's Conversation, not a value of type {type(chat).__name__}.")
    fitted = None if policy is None else Fitted(chat.window(checked_policy(policy)), policy.budget, policy.format)
    return Page(chat, fitted).html()
