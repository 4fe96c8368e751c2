"""Made-up logs with everything that goes wrong in real ones, and the pairing rule written the slow way."""

from hypothesis import strategies as st

from store import Action, Citation, Data, FileData, Message, Reasoning, Resource, Text, ToolCall, ToolOutput, formats
from store.model.parts import is_interim
from tests.samples import pdf, png, prose

_ids = st.sampled_from(["a", "a", "b", "c", None, "", "x" * 70 + "1", "x" * 70 + "2", "not plain!"])
_given_ids = _ids.filter(bool)
_names = st.sampled_from(["find", "find", "pay", "odd name.v2"])
_texts = st.one_of(
    st.builds(prose, st.sampled_from([1, 5, 30, 120]), st.integers(0, 3)),
    st.sampled_from(["", " ", "ends with space ", "half \ud83d", "nul \0", "行李在里斯本"]),
)
_values = st.one_of(_texts, st.builds(dict, q=_texts), st.sampled_from([None, [], 7, float("nan"), prose(900)]))
_files = st.sampled_from([png(), pdf(), FileData("https://example.org/a.png", "image/png"), FileData("file-1")])
_hosts = st.sampled_from([Resource("r", "image/png"), Data("map", [1]), Action("ping", {}), Citation("d", "Log", "")])
_text_parts = st.builds(Text, _texts)
_calls = st.builds(ToolCall, _names, _values, _ids)
_outputs = st.builds(
    ToolOutput,
    st.one_of(_names, st.just("")),
    st.one_of(_values, _values, st.tuples(_text_parts, _files).map(list)),
    st.sampled_from([None, None, True]),
    _ids,
)
_any_part = st.one_of(_text_parts, _calls, _outputs, _files, _hosts, st.builds(Reasoning, _texts))


def _messages(role, *parts, **envelope):
    return st.builds(Message, role, st.lists(st.one_of(*parts), min_size=1, max_size=3), **envelope).map(lambda m: [m])


@st.composite
def _exchange(draw):
    made = draw(st.lists(_calls, min_size=1, max_size=3))
    answers = [ToolOutput(call.name, draw(_values), None, call.call_id) for call in draw(st.permutations(made))]
    return [Message("assistant", made), *(Message("tool", [answer]) for answer in answers)]


@st.composite
def _native(draw):
    """A step as a provider sends it, signed, and perhaps cut off."""
    id, text, item = draw(_given_ids), draw(_texts), draw(st.integers(0, 9))
    format, sent = draw(
        st.sampled_from(
            [
                ("anthropic", [
                    {"role": "assistant", "content": [
                        {"type": "thinking", "thinking": "Hm.", "signature": "c2ln"},
                        {"type": "tool_use", "id": id, "name": "find", "input": {"q": text}},
                    ]},
                    {"role": "user", "content": [
                        {"type": "tool_result", "tool_use_id": id, "content": text,
                         "cache_control": {"type": "ephemeral"}},
                    ]},
                ]),
                ("openai-responses", [
                    {"type": "reasoning", "id": f"rs_{item}", "summary": [], "encrypted_content": "c2ln"},
                    {"type": "function_call", "id": f"fc_{item}", "call_id": id, "name": "find", "arguments": "{}"},
                    {"type": "function_call_output", "call_id": id, "output": text},
                ]),
                ("gemini", [
                    {"role": "model", "parts": [
                        {"functionCall": {"name": "find", "args": {}}, "thoughtSignature": "c2ln"},
                    ]},
                    {"role": "user", "parts": [{"functionResponse": {"name": "find", "response": {"r": text}}}]},
                ]),
                ("gemini-interactions", [
                    {"type": "thought", "signature": "c2ln"},
                    {"type": "function_call", "id": id, "name": "find", "arguments": {"q": text}},
                    {"type": "function_result", "call_id": id, "result": {"r": text}},
                ]),
                ("openai-chat", [
                    {"role": "assistant", "content": None, "tool_calls": [
                        {"id": id, "type": "function", "function": {"name": "find", "arguments": text}},
                    ]},
                    {"role": "tool", "tool_call_id": id, "content": text},
                ]),
            ]
        )
    )  # fmt: skip
    return formats.read(format, sent[: draw(st.integers(1, 4))])


@st.composite
def linked_items(draw):
    """Some of a run of items that name each other, stay open, or carry more than their typed fields."""
    id, text = draw(st.sampled_from("ab")), draw(_texts)
    program, code = {"caller": {"type": "program", "caller_id": "p"}}, {"caller": {"type": "code", "tool_id": "s"}}
    call = {"type": "function_call", "call_id": id, "name": "find", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": id, "output": text}
    use = {"type": "tool_use", "id": id, "name": "find", "input": {}}
    runs = {"type": "server_tool_use", "id": "s", "name": "code_execution", "input": {}}
    result = {"type": "tool_result", "tool_use_id": id, "content": text}
    says, thinks = {"role": "assistant", "content": "Wait."}, {"type": "thinking", "thinking": "", "signature": "c2ln"}
    format, sent = draw(
        st.sampled_from(
            [
                ("openai-responses", [
                    {"type": "program", "id": "p", "call_id": "p", "code": text}, call | program, output | program,
                    says, {"type": "program_output", "id": "o", "call_id": "p", "result": text},
                ]),
                ("openai-responses", [
                    {"type": "mcp_approval_request", "id": id, "name": "pay", "arguments": "{}"},
                    {"type": "mcp_approval_response", "approval_request_id": id, "approve": True},
                ]),
                ("openai-responses", [call | {"async": True}, {"role": "user", "content": "Well?"}, says, output]),
                ("openai-responses", [call | {"arguments": '{"q":' + " " * 900 + "1}"}, output | {"note": prose(200)}]),
                ("gemini-interactions", [
                    {"type": "system_input", "content": [{"type": "text", "text": text}]},
                    {"type": "system_input", "added_tools": [{"type": "function", "name": id}]},
                    {"type": "url_context_call", "id": id, "arguments": {}},
                    {"type": "url_context_result", "call_id": id, "result": []},
                ]),
                ("anthropic", [
                    {"role": "assistant", "content": [runs, use | code]},
                    {"role": "user", "content": [result]},
                    {"role": "assistant", "content": [thinks, use | code]},
                    {"role": "user", "content": [result]},
                    {"role": "assistant", "content": [{"type": "code_execution_tool_result", "tool_use_id": "s"}]},
                ]),
                ("anthropic", [
                    {"role": "assistant", "content": [use]},
                    {"role": "user", "content": [result | {"status": "running"}]},
                    says,
                    {"role": "user", "content": [result | {"status": "completed"}]},
                ]),
                ("anthropic", [
                    {"role": "assistant", "content": [use | {"toolset_name": "desk"}]},
                    {"role": "user", "content": [result]},
                    {"role": "system", "content": "Be brief."},
                ]),
            ]
        )
    )  # fmt: skip
    return formats.read(format, [one for one in sent if draw(st.integers(0, 4))])


_runs = st.one_of(
    _messages(st.just("user"), _text_parts),
    _messages(st.just("user"), _text_parts, _files, _hosts),
    _messages(st.just("assistant"), _text_parts, _calls, stop_reason=st.sampled_from([None, "stop", "length"])),
    _messages(st.just("tool"), _outputs),
    _exchange(),
    _native(),
    linked_items(),
    _messages(
        st.sampled_from(["system", "user", "assistant", "tool", "critic"]),
        _any_part,
        origin=st.sampled_from(
            [None, None, "openai-chat", "openai-responses", "anthropic", "gemini", "gemini-interactions"]
        ),
    ),
)


def logs():
    opening = st.sampled_from(
        [[], [Message("system", "Be brief.")], [Message("system", "Be brief."), Message("user", "Hi")]]
    )
    return st.builds(lambda first, runs: sum(runs, first), opening, st.lists(_runs, min_size=1, max_size=12))


def pairs_by_the_book(messages):
    """For each call in order: its position, and that of its output."""
    found, reply, previous = [], 0, None
    for position, message in enumerate(messages):
        goes_on = previous and previous.role == message.role == "assistant" and previous.stop_reason is None
        reply, previous = reply + (not goes_on), message
        for part in message.content:
            if isinstance(part, ToolCall):
                found.append({"call": part, "reply": reply, "at": position, "output": None})
            elif isinstance(part, ToolOutput):
                open_calls = [one for one in found if one["output"] is None and _matches(one["call"], part)]
                if open_calls and not is_interim(part):
                    nearest = [one for one in open_calls if one["reply"] == open_calls[-1]["reply"]]
                    same_id = [one for one in nearest if part.call_id and one["call"].call_id == part.call_id]
                    (same_id or nearest)[0]["output"] = position
    return [(one["at"], one["output"]) for one in found]


def _matches(call, output):
    return call.call_id == output.call_id if call.call_id and output.call_id else call.name == output.name
