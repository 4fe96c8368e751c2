"""The rules for a framework's messages. Any provider may be behind one, so a window suits the strictest."""

from store.formats.claude import ON_ANY_PLATFORM, binds_thinking
from store.formats.content import is_common_image, is_pdf
from store.formats.rules import PLAIN_NAME, Limits, Rules
from store.model.message import Message
from store.model.parts import File, Part, Reasoning, Text, ToolCall


class FrameworkRules(Rules):
    binds_thinking = True
    takes_plain = (Text,)
    needs_output_names = True
    longest_id = 40
    sends_extra = False
    image_limit = ON_ANY_PLATFORM
    limits = Limits(images=100, request_bytes=20 * 10**6, images_if_large=(20, 2000))

    def takes_file(self, file: File) -> bool:
        return is_common_image(file) or is_pdf(file)

    def takes_text(self, text: str) -> bool:
        return bool(text.strip())

    def takes_id(self, call_id: str) -> bool:
        return super().takes_id(call_id) and bool(PLAIN_NAME.fullmatch(call_id))

    def mend_part(self, part: Part, role: str) -> Part | None:
        if type(part) is ToolCall:
            return part if isinstance(part.args, dict | None) and PLAIN_NAME.fullmatch(part.name) else None
        return None if type(part) is Reasoning and role != "assistant" else part

    def is_bound(self, part: Part, message: Message) -> bool:
        return type(part) is Reasoning and binds_thinking(message.model or "")
