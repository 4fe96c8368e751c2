"""The host's own keys are stored, and never sent."""

import json

import pytest

from harness.scripted import response
from store import Policy, Text, fit, formats
from tests.rules import violations

OURS = {"trace": "host-only", "$ref": "host-only"}
_URL = "https://example.org/bag.png"
_ARGUMENTS = {"name": "find", "arguments": "{}"}


def histories(ours):
    """For each format, an exchange that has ``ours`` on every message and part, and on the objects inside those."""
    return {
        "anthropic": [
            {"role": "user", "content": [{"type": "text", "text": "Go.", **ours}] * 2, **ours},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "find", "input": {}, **ours}]},
            {"role": "user", "content": [
                {"type": "tool_result", "tool_use_id": "a", **ours, "content": [
                    {"type": "image", "source": {"type": "url", "url": _URL}, **ours},
                ]},
            ]},
        ],
        "openai-chat": [
            {"role": "user", "content": [
                {"type": "image_url", "image_url": {"url": _URL, "detail": "low", **ours}, **ours},
            ], **ours},
            {"role": "assistant", "content": None, "reasoning_content": "Hm.", **ours, "tool_calls": [
                {"id": "a", "type": "function", "function": {**_ARGUMENTS, **ours}, **ours,
                 "extra_content": {"google": {"thought_signature": "c2ln"}}},
            ]},
            {"role": "tool", "tool_call_id": "a", "content": "Oslo", "cache_control": {"type": "ephemeral"}, **ours},
        ],
        "openai-responses": [
            {"role": "user", "content": [{"type": "input_text", "text": "Go.", **ours}], **ours},
            {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "c2ln", **ours},
            {"type": "function_call", "id": "fc_1", "call_id": "a", "namespace": "bags", **_ARGUMENTS, **ours},
            {"type": "function_call_output", "call_id": "a", "output": "Oslo", **ours},
        ],
        "gemini": [
            {"role": "user", "parts": [
                {"file_data": {"file_uri": _URL, "mime_type": "image/png", "display_name": "bag", **ours}, **ours},
            ], **ours},
            {"role": "model", "parts": [
                {"functionCall": {"name": "find", "args": {}, **ours}, "thoughtSignature": "c2ln", **ours},
            ]},
            {"role": "user", "parts": [{"functionResponse": {"name": "find", "response": {"at": 1}, **ours}}], **ours},
        ],
        "gemini-interactions": [
            {"type": "user_input", "content": [{"type": "image", "uri": _URL, "resolution": "low", **ours}], **ours},
            {"type": "thought", "signature": "c2ln", **ours},
            {"type": "function_call", "id": "a", "name": "find", "arguments": {}, **ours},
            {"type": "function_result", "call_id": "a", "name": "find", **ours, "result": [
                {"type": "text", "text": "Oslo", **ours},
            ]},
        ],
        "bedrock": [
            {"role": "user", "content": [{"text": "Go."}], **ours},
            {"role": "assistant", "content": [{"toolUse": {"toolUseId": "a", "name": "find", "input": {}, **ours}}]},
            {"role": "user", "content": [{"toolResult": {"toolUseId": "a", "content": [{"text": "Oslo"}], **ours}}]},
        ],
    }  # fmt: skip


@pytest.mark.parametrize("format", histories({}))
def test_the_hosts_keys_are_kept_and_not_sent_and_the_providers_are_sent(chat, format):
    chat.append(histories(OURS)[format], format=format)
    request = chat.window(None, format=format).request

    assert list(formats.write(format, chat.messages()).values()) == [histories(OURS)[format]]
    assert next(iter(request.values())) == histories({})[format]
    assert violations(format, request) == []


def test_a_new_key_of_the_providers_own_response_goes_back_to_it():
    reply = response("openai-chat", Text("In Oslo."))
    reply["choices"][0]["message"]["next_years_seal"] = "c2ln"

    assert "next_years_seal" in json.dumps(fit(formats.read("openai-chat", reply), Policy(None, "openai-chat")).request)
