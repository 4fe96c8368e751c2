"""A small made-up file of each kind, and the means to make others."""

import json

from store import ToolOutput
from store.model.parts import describe

NOON = 1_767_268_800_000


def at(second):
    return f"2026-01-01T12:00:{second:02}.000Z"


def told(transcript, leaf=None):
    """A path, with each message as one text."""
    return [" + ".join(map(describe, transcript.nodes[at].message.content)) for at in transcript.path(leaf)]


def leaves(transcript):
    return sorted({*range(len(transcript.nodes))} - {node.parent for node in transcript.nodes})


def branches(transcript):
    return [told(transcript, leaf) for leaf in leaves(transcript)]


def outputs(transcript):
    return [part for message in transcript.messages() for part in message.content if isinstance(part, ToolOutput)]


def statuses(chat):
    return {call.ref: call.status for call in chat.tool_calls()}


def claude_line(uuid, parent, role, content, **keys):
    message = {"role": role, "content": content, **({"id": keys.pop("reply", uuid)} if role == "assistant" else {})}
    return {"type": role, "uuid": uuid, "parentUuid": parent, "sessionId": "s1", "message": message, **keys}


def tool_use(id, name="find", **args):
    return {"type": "tool_use", "id": id, "name": name, "input": args}


def tool_result(id, content="Oslo"):
    return {"type": "tool_result", "tool_use_id": id, "content": content}


def codex_line(type, second=0, **payload):
    return {"timestamp": at(second), "type": type, "payload": payload}


def codex_item(kind, **keys):
    return {"timestamp": at(1), "type": "response_item", "payload": {"type": kind, **keys}}


def codex_event(kind, **keys):
    return {"timestamp": at(2), "type": "event_msg", "payload": {"type": kind, **keys}}


def codex_says(role, text):
    block = {"type": "output_text" if role == "assistant" else "input_text", "text": text}
    return codex_item("message", role=role, content=[block])


def gemini_line(id, type, content, **keys):
    return {"id": id, "timestamp": at(1), "type": type, "content": content, **keys}


def response(id, **value):
    return {"functionResponse": {"id": id, "name": "find", "response": value}}


def qwen_line(uuid, parent, type, *parts, **keys):
    message = {"message": {"role": "model" if type == "assistant" else "user", "parts": list(parts)}} if parts else {}
    return {"uuid": uuid, "parentUuid": parent, "sessionId": "s1", "timestamp": at(1), "type": type, **message, **keys}


def chatgpt_node(parent, role, content, time=1, **keys):
    content = {"content_type": "text", "parts": [content]} if isinstance(content, str) else content
    message = {"author": {"role": role}, "content": content, "create_time": NOON / 1000 + time, **keys}
    return {"parent": parent, "message": message}


def otel_says(role, text, **keys):
    return {"role": role, "parts": [{"type": "text", "content": text}], **keys}


def span(second, given=None, answer=None, trace="t1", **others):
    spoken = {"input.messages": given and json.dumps(given), "output.messages": answer and json.dumps(answer)}
    named = {f"gen_ai.{key}": value for key, value in (spoken | others).items() if value}
    attributes = [
        {"key": key, "value": {"intValue" if isinstance(value, int) else "stringValue": str(value)}}
        for key, value in named.items()
    ]
    return {"traceId": trace, "startTimeUnixNano": str((NOON + second * 1000) * 10**6), "attributes": attributes}


def otlp(*spans):
    return {"resourceSpans": [{"scopeSpans": [{"spans": list(spans)}]}]}


def opencode_message(id, role, *parts, **info):
    about = {"id": id, "sessionID": "ses_1", "role": role, "time": {"created": NOON + 1000}}
    return {"info": about | info, "parts": [text(part) if isinstance(part, str) else part for part in parts]}


def opencode_tool(id, status="completed", **state):
    return {"type": "tool", "tool": "find", "callID": id, "state": {"status": status, "input": {}, **state}}


def text(words):
    return {"type": "text", "text": words}


GEMINI_HEADER = {"sessionId": "s1", "projectHash": "p", "startTime": at(0)}
GEMINI_CALL = {"id": "a", "name": "find", "args": {}, "status": "success", "result": [response("a", output="Oslo")]}
IFLOW = {"sessionId": "session-00000000-0000-4000-8000-000000000001"}
OTEL_MESSAGES = [
    otel_says("user", "Väskan?"),
    {"role": "assistant", "parts": [{"type": "tool_call", "id": "a", "name": "find", "arguments": "{}"}]},
    {"role": "tool", "parts": [{"type": "tool_call_response", "id": "a", "response": "Oslo"}]},
    otel_says("assistant", "In Oslo.", finish_reason="stop"),
]
CLAUDE_LINES = [
    claude_line("1", None, "user", "Väskan?", timestamp=at(1), cwd="/desk"),
    claude_line("2", "1", "assistant", [tool_use("a")]),
    claude_line("3", "2", "user", [tool_result("a")]),
    claude_line("4", "3", "assistant", "In Oslo."),
]

# In each the user asks "Väskan?", the model calls `find`, and it answers "In Oslo."
SAMPLES = {
    "claude-code": CLAUDE_LINES,
    "iflow": [line | IFLOW for line in CLAUDE_LINES],
    "codex-cli": [
        codex_line("session_meta", id="s1"),
        codex_says("user", "Väskan?"),
        codex_item("function_call", name="find", arguments="{}", call_id="a"),
        codex_item("function_call_output", call_id="a", output="Oslo"),
        codex_says("assistant", "In Oslo."),
        codex_event("token_count", info={"last_token_usage": {"input_tokens": 9}}),
    ],
    "gemini-cli": [
        GEMINI_HEADER,
        {"$set": {"messages": [gemini_line("1", "user", [{"text": "Väskan?"}])]}},
        gemini_line("2", "gemini", "", toolCalls=[GEMINI_CALL]),
        gemini_line("3", "gemini", "In Oslo.", tokens={"input": 9}),
    ],
    "qwen-code": [
        qwen_line("1", None, "user", {"text": "Väskan?"}),
        qwen_line("2", "1", "assistant", {"functionCall": {"id": "a", "name": "find", "args": {}}}),
        qwen_line("3", "2", "tool_result", response("a", output="Oslo")),
        qwen_line("4", "3", "assistant", {"text": "In Oslo."}, usageMetadata={"promptTokenCount": 9}),
    ],
    "cursor": [
        {"role": "user", "message": {"content": [{"type": "text", "text": "Väskan?"}]}},
        {"role": "assistant", "message": {"content": [{"type": "tool_use", "name": "find", "input": {}}]}},
        {"role": "assistant", "message": {"content": [{"type": "text", "text": "In Oslo."}]}},
    ],
    "opencode": {
        "info": {"id": "ses_1", "title": "Lost bag"},
        "messages": [
            opencode_message("msg_1", "user", "Väskan?"),
            opencode_message("msg_2", "assistant", {"type": "step-start"}, opencode_tool("a", output="Oslo")),
            opencode_message("msg_3", "assistant", "In Oslo.", modelID="m", finish="stop", tokens={"input": 9}),
        ],
    },
    "cline": [
        {"role": "user", "content": [text("Väskan?")], "ts": NOON + 1000},
        {"role": "assistant", "content": [text("<find>\n</find>")], "modelInfo": {"modelId": "m"}},
        {"role": "user", "content": [text("[find] Result:\nOslo")]},
        {"role": "assistant", "content": [text("In Oslo.")], "metrics": {"tokens": {"prompt": 9}}},
    ],
    "atif": {
        "schema_version": "ATIF-v1.6",
        "session_id": "s1",
        "agent": {"name": "porter", "model_name": "m", "tool_definitions": [{"type": "function"}]},
        "steps": [
            {"step_id": 1, "source": "user", "message": "Väskan?", "timestamp": at(1)},
            {
                "source": "agent",
                "tool_calls": [{"tool_call_id": "a", "function_name": "find", "arguments": {}}],
                "observation": {"results": [{"source_call_id": "a", "content": "Oslo"}]},
                "metrics": {"prompt_tokens": 9, "completion_tokens": 2, "cached_tokens": 4, "cost_usd": 0.5},
            },
            {"source": "agent", "message": [{"type": "text", "text": "In Oslo."}]},
        ],
    },
    "chatgpt": {
        "id": "s1",
        "title": "Lost bag",
        "current_node": "4",
        "mapping": {
            "0": {"parent": None, "message": None},
            "1": chatgpt_node("0", "user", "Väskan?"),
            "2": chatgpt_node("1", "assistant", {"content_type": "code", "text": "{}"}, recipient="find"),
            "3": chatgpt_node("2", "tool", {"content_type": "execution_output", "text": "Oslo"}),
            "4": chatgpt_node("3", "assistant", "In Oslo.", metadata={"model_slug": "m"}),
        },
    },
    "claude-ai": {
        "uuid": "s1",
        "name": "Lost bag",
        "chat_messages": [
            {"uuid": "1", "sender": "human", "text": "Väskan?", "created_at": at(1)},
            {
                "uuid": "2",
                "sender": "assistant",
                "text": "This block is not supported. In Oslo.",
                "content": [
                    {"type": "tool_use", "name": "find", "input": {}},
                    {"type": "tool_result", "name": "find", "content": [{"type": "text", "text": "Oslo"}]},
                    {"type": "text", "text": "In Oslo."},
                ],
            },
        ],
    },
    "sharegpt": {
        "tools": '[{"name": "find"}]',
        "conversations": [
            {"from": "human", "value": "Väskan?"},
            {"from": "function_call", "value": '{"name": "find", "arguments": {}}'},
            {"from": "observation", "value": "Oslo"},
            {"from": "gpt", "value": "In Oslo."},
        ],
    },
    "otel": otlp(span(1, OTEL_MESSAGES[:1], OTEL_MESSAGES[1:2]), span(2, OTEL_MESSAGES[:3], OTEL_MESSAGES[3:])),
    "ui-message": [
        {"id": "1", "role": "user", "parts": [{"type": "text", "text": "Väskan?"}], "createdAt": at(1)},
        {
            "id": "2",
            "role": "assistant",
            "parts": [
                {"type": "tool-find", "toolCallId": "a", "state": "output-available", "input": {}, "output": "Oslo"},
                {"type": "step-start"},
                {"type": "text", "text": "In Oslo."},
            ],
        },
    ],
    "openai-chat": {
        "messages": [
            {"role": "user", "content": "Väskan?"},
            {
                "role": "assistant",
                "tool_calls": [{"id": "a", "type": "function", "function": {"name": "find", "arguments": "{}"}}],
            },
            {"role": "tool", "tool_call_id": "a", "content": "Oslo"},
            {"role": "assistant", "content": "In Oslo."},
        ]
    },
}
