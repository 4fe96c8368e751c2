"""A tool part, which holds a call together with its output and says by its ``state`` how far it has come."""

from store.formats.extras import Json, field, leftover, note, noted, restored, text_or_none, without
from store.formats.ui_message.parts import write_part
from store.model.json import copied
from store.model.parts import INTERIM, Text, ToolCall, ToolOutput, is_interim, output_parts, output_text

_DYNAMIC = "$dynamic"
_DENIED = "Tool call execution denied."
"""What the SDK tells the model of a denial that gives no reason."""


def read_tool(native: Json) -> tuple[ToolCall, ToolOutput | None] | None:
    """The call and its output. ``None`` if this is no tool part, or if the call is a server tool's or half written."""
    kind, call_id, state = native["type"], native.get("toolCallId"), native.get("state")
    is_dynamic = kind == "dynamic-tool"
    name = native.get("toolName") if is_dynamic else kind[5:] if kind.startswith("tool-") else None
    if not isinstance(name, str) or not isinstance(call_id, str) or native.get("providerExecuted"):
        return None
    notes: Json = {_DYNAMIC: True} if is_dynamic else {}
    if approval := field(native, "approval"):
        notes["approval"] = approval
    call, output = ToolCall(name, native.get("input"), call_id, extra=notes or None), None
    if state == "output-available":
        interim = {INTERIM: True} if native.get("preliminary") is True else None
        output = ToolOutput(name, native.get("output"), None, call_id, extra=interim)
    elif state == "output-error":
        output = ToolOutput(name, text_or_none(native.get("errorText")) or "", True, call_id)
    elif state == "output-denied":
        output = ToolOutput(name, text_or_none(approval.get("reason")) or _DENIED, True, call_id)
    call = noted(call, leftover(native, write_tool(call, output)))
    return (call, output) if write_tool(call, output) == native else None


def write_tool(call: ToolCall, output: ToolOutput | None) -> Json:
    """The state follows from the output and the approval, so it is right too when the host has appended the output."""
    part: Json = {"type": f"tool-{call.name}"}
    if note(call, _DYNAMIC):
        part = {"type": "dynamic-tool", "toolName": call.name}
    approval = field(call.extra, "approval")
    approved = approval.get("approved")
    part |= {"toolCallId": call.call_id, "state": "input-available", "input": copied(call.args)}
    if output is None:
        if approval:
            part["state"] = "approval-requested" if approved is None else "approval-responded"
    elif output.is_error and approved is False:
        part["state"] = "output-denied"
    else:
        part |= _outcome(output)
        approval = approval if approved else {}  # Beside an output, the SDK takes only an approval that was given.
    if approval:
        part["approval"] = copied(approval)
    return restored(part, without(call.extra, "approval"))


def _outcome(output: ToolOutput) -> Json:
    if output.is_error:
        return {"state": "output-error", "errorText": output_text(output)}
    if not (held := output_parts(output)):
        value = copied(output.output)
    elif all(type(part) is Text for part in held):
        value = output_text(output)
    else:
        value = [written for part in held for written in write_part(part, "tool", False)]
    return {"state": "output-available", "output": value, **({"preliminary": True} if is_interim(output) else {})}
