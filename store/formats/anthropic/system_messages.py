"""Where Anthropic takes a system message once the conversation has begun."""

from store.formats.extras import note
from store.model.message import Message
from store.model.parts import any_type
from store.model.window import Edit, SentMessage, opener


def is_directive(message: Message) -> bool:
    """Whether it only changes a setting, such as the effort. Such a message may stand anywhere."""
    return message.role == "system" and not message.content and bool(note(message, "output_config"))


def with_system_in_place(sent: list[SentMessage], edits: list[Edit]) -> list[SentMessage]:
    """Move each misplaced system message on to the next place where Anthropic takes one.

    Such a place comes after the model's input, and is not followed by more input.
    """
    if not [one for one in sent if one.message.role == "system"]:
        return sent
    kept: list[SentMessage] = []
    held: list[tuple[int, SentMessage]] = []
    last_place, follows_input = None, False

    def release(at: int) -> None:
        edits.extend(Edit("moved", one.position) for was_at, one in held if was_at != at)
        kept[at:at] = [one for _, one in held]
        held.clear()

    for one in sent:
        message = one.message
        if is_directive(message) and not held:
            kept.append(one)
        elif message.role == "system":
            held.append((len(kept), one))
        else:
            if message.role == "assistant" and follows_input:
                release(len(kept))
                last_place = len(kept)
            kept.append(one)
            follows_input = message.role != "assistant" or any_type(message.content[-1]).endswith("_tool_result")
    if held and not follows_input and last_place is None:
        kept.append(opener(edits))
    release(len(kept) if follows_input or last_place is None else last_place)
    return kept
