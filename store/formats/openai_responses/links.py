"""Items that name each other: approvals, programs, and the tools that OpenAI runs itself."""

from store.formats.extras import field
from store.formats.links import Named
from store.formats.openai_responses.items import ITEM
from store.formats.rules import NO_LINKS, Links, Rules
from store.model.message import Message
from store.model.parts import AnyPart, Part, any_type
from store.model.window import Edit, SentMessage

_UNDECIDED = "No decision was recorded for this request, so the tool was not run."


def links_of(part: Part) -> Links:
    item = part.value if type(part) is AnyPart and type(part.value) is dict else part.extra
    if not item:
        return NO_LINKS
    kind, program = any_type(part), field(item, "caller").get("caller_id")
    needs = () if program is None else (f"program {program}",)
    if type(part) is not AnyPart:
        return Links(None, needs)
    if kind == "mcp_approval_response":
        return Links(None, (str(item.get("approval_request_id")),))
    if kind in ("mcp_approval_request", "item_reference", ""):
        return Links(str(item.get("id")), needs)
    name = f"{kind.removesuffix('_output').removesuffix('_call')} {item.get('call_id')}"
    return Links(None, (*needs, name)) if kind.endswith("_output") else Links(name, needs)


def with_links_whole(sent: list[SentMessage], rules: Rules, edits: list[Edit]) -> list[SentMessage]:
    """Repair the items that name a missing one, and add a denial for each request for approval that nobody decided."""
    named, kept = Named(rules), list[SentMessage]()
    items = [part.value for one in sent for part in one.message.content if type(part) is AnyPart and any_type(part)]
    decided = {str(item.get("approval_request_id")) for item in items}
    denials: list[SentMessage] = []
    for one in sent:
        if one.message.role != "assistant":
            kept += denials
            denials = []
        content = [mended for part in one.message.content if (mended := named.mended(part)) is not None]
        if content == one.message.content:
            kept.append(one)
        else:
            edits.append(Edit("mended" if content else "dropped", one.position))
            kept += [one.holding(content)] if content else []
        for part in content:
            if any_type(part) == "mcp_approval_request" and (id := links_of(part).name) not in decided:
                denial = {"type": "mcp_approval_response", "approval_request_id": id, "approve": False}
                answer = AnyPart({**denial, "reason": _UNDECIDED}, extra={ITEM: True})
                denials.append(SentMessage(None, Message("tool", [answer], origin=rules.name)))
                edits.append(Edit("stand-in", one.position, id))
    return kept + denials
