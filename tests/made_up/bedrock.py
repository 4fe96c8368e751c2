"""As boto3 takes and gives them, with bytes."""

import base64

from tests.made_up.files import PDF, PNG, signature

POINT = {"cachePoint": {"type": "default"}}
LONG_POINT = {"cachePoint": {"type": "default", "ttl": "1h"}}


def request(*messages, **more):
    return {"messages": list(messages), **more}


def user(*blocks):
    return {"role": "user", "content": list(blocks) or [text("When does the lock open for boats?")]}


def says(*blocks):
    return {"role": "assistant", "content": list(blocks) or [text()]}


def text(text="The lock opens at seven, on the rising tide."):
    return {"text": text}


def call(id="tooluse_a", **more):
    return {"toolUse": {"toolUseId": id, "name": "tides", "input": {"port": "Hull"}, **more}}


def result(id="tooluse_a", *content, **more):
    return {"toolResult": {"toolUseId": id, "content": list(content) or [text("High water at 08:12.")], **more}}


def thought(signed=True):
    signing = {"signature": signature("lock")} if signed else {}
    return {"reasoningContent": {"reasoningText": {"text": "The table of tides will say.", **signing}}}


def image(**more):
    return {"image": {"format": "png", "source": {"bytes": base64.b64decode(PNG)}, **more}}


def document(name="Tide table", **more):
    return {"document": {"format": "pdf", "name": name, "source": {"bytes": base64.b64decode(PDF)}, **more}}


def response(*blocks, stop="end_turn"):
    usage = {"inputTokens": 30, "outputTokens": 9, "cacheReadInputTokens": 1100, "cacheWriteInputTokens": 70}
    return {
        "output": {"message": says(*blocks)},
        "stopReason": stop,
        "usage": {**usage, "totalTokens": 1209},
        "metrics": {"latencyMs": 410},
    }


_REDACTED = {"reasoningContent": {"redactedContent": b"\xfb\x00sealed"}}
_GUARDED = {"guardContent": {"text": {"text": "Is the lock safe?", "qualifiers": ["query"]}}}
_GUARDED_IMAGE = {"guardContent": image()}
_VIDEO = {"video": {"format": "mp4", "source": {"s3Location": {"uri": "s3://locks/a.mp4", "bucketOwner": "1" * 12}}}}
_NOTICE = document("Notice", format="txt", source={"text": "Closed on Sundays."}, citations={"enabled": True})
_FOUND = {"searchResult": {"source": "https://example.org/lock", "title": "Lock", "content": [text("Open at seven.")]}}
_SEARCH = [call("tooluse_s", type="server_tool_use"), result("tooluse_s", type="nova_grounding_result")]
_ON_THE_WEB = {"citationsContent": {"citations": [{"location": {"web": {"url": "https://example.org/lock"}}}]}}
CITED = {
    "citationsContent": {
        "content": [text("It is closed on Sundays.")],
        "citations": [
            {
                "title": "Notice",
                "sourceContent": [text("Closed on Sundays.")],
                "location": {"documentChar": {"documentIndex": 0, "start": 0, "end": 18}},
            }
        ],
    }
}

CASES = {
    "text": {
        "plain": (request(user(), says(), user(), system=[text("You keep a lock.")]), response()),
        "empty-system": (request(user(), system=[]), response(stop="max_tokens")),
        "assistant-first": (request(says(), user()), response()),
        "guarded": (request(user(text(), _GUARDED), system=[_GUARDED]), response(stop="guardrail_intervened")),
    },
    "calls": {
        "parallel": (
            request(
                user(),
                says(text(), call("a"), call("b.1:2")),
                user(result("a", {"json": {"bytes": "aGk="}}, status="success"), result("b.1:2", status="error")),
            ),
            response(call("c", type="tool_use"), stop="tool_use"),
        ),
        "mixed-result": (request(user(), says(call()), user(result("tooluse_a", text(), {"json": [7]}), text())), None),
    },
    "reasoning": {
        "signed": (request(user(), says(thought(), _REDACTED, call()), user(result())), response(thought(), text())),
        "unsigned": (request(user(), says(thought(False), text()), user()), response(_REDACTED, text())),
    },
    "media": {
        "files": (request(user(text(), image(), document(), _VIDEO, _GUARDED_IMAGE)), response()),
        "in-a-result": (request(user(), says(call()), user(result("tooluse_a", image(), document()))), response()),
    },
    "sources": {
        "cited": (request(user(text(), _NOTICE), says(CITED), user()), response(text(), CITED)),
        "found": (request(user(), says(call()), user(result("tooluse_a", _FOUND))), response()),
        "grounded": (request(user(), says(*_SEARCH, text(), _ON_THE_WEB), user()), response(*_SEARCH, text())),
    },
    "caching": {
        "points": (
            request(user(text(), POINT, text()), says(), user(POINT, text()), system=[text(), LONG_POINT]),
            None,
        ),
    },
    "spellings": {
        "no-format": (request(user(text(), {"document": {"name": "Notes", "source": {"bytes": b"Seven."}}})), None),
        "in-blocks": (request(user(text(), document(format="txt", source={"content": [text()]}))), None),
    },
    "broken": {
        "half-answered": (request(user(), says(call("a"), call("b")), user(result("a"))), None),
        "blank": (request(user(text(), text("")), says(call()), user(result("tooluse_a", text("")))), None),
        "one-name-twice": (request(user(document("a.pdf")), says(), user(text(), document("a.pdf"))), None),
        "odd-format-and-status": (
            request(user(text(), document(format="json")), says(call()), user(result(status=None))),
            None,
        ),
        "six-documents": (request(user(text(), *(document(f"Page {n}") for n in range(6)))), None),
        "five-points": (request(user(*[text(), POINT] * 4, text(), LONG_POINT)), None),
        "a-frameworks-keys": (request(user() | {"tracking_id": "t1"}), None),
    },
}
