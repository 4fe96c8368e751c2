from tests.made_up.files import PDF, PNG, signature


def request(*messages, **more):
    return {"messages": list(messages), **more}


def user(*blocks):
    return {"role": "user", "content": list(blocks) or "Why is hive 3 so quiet?"}


def says(*blocks):
    return {"role": "assistant", "content": list(blocks) or "It has probably swarmed."}


def text(text="Its queen has left with half the bees.", **more):
    return {"type": "text", "text": text, **more}


def thinks(thinking="The scale would show a swarm."):
    return {"type": "thinking", "thinking": thinking, "signature": signature(thinking)}


def call(id, name="weigh", **more):
    return {"type": "tool_use", "id": id, "name": name, "input": {"hive": 3}, **more}


def result(id, content="Hive 3 lost two kilograms at noon.", **more):
    return {"type": "tool_result", "tool_use_id": id, "content": content, **more}


def server_call(id, name="web_search", **input):
    return {"type": "server_tool_use", "id": id, "name": name, "input": input}


def response(*blocks, stop="end_turn", model="claude-sonnet-4-5", **usage):
    head = {"id": "msg_1", "type": "message", "role": "assistant", "model": model}
    usage = {"input_tokens": 70, "output_tokens": 15, **usage}
    return {**head, "content": list(blocks), "stop_reason": stop, "stop_sequence": None, "usage": usage}


def image(data=PNG, media_type="image/png"):
    return {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}


def mark(**more):
    return {"cache_control": {"type": "ephemeral", **more}}


def searched(id):
    page = {"type": "web_search_result", "url": _URL, "title": "Swarms", "encrypted_content": signature(id)}
    return {"type": "web_search_tool_result", "tool_use_id": id, "content": [page]}


SEARCH_RESULT = {
    "type": "search_result",
    "source": "notes/3",
    "title": "Hive 3",
    "content": [text("Queen cells seen.")],
}

_URL = "https://example.org/swarms"
_PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": PDF}}
_NOTES = {
    "type": "document",
    "source": {"type": "text", "media_type": "text/plain", "data": "Hive 3 was crowded in May."},
    "title": "Notes",
    "citations": {"enabled": True},
}
_FROM_NOTES = {
    "type": "char_location",
    "cited_text": "Hive 3 was crowded",
    "document_index": 0,
    "document_title": "Notes",
    "start_char_index": 0,
    "end_char_index": 18,
}
_FROM_THE_WEB = {
    "type": "web_search_result_location",
    "cited_text": "Most swarms leave in late spring.",
    "url": _URL,
    "title": "Swarms",
    "encrypted_index": "aW5kZXg=",
}
_COMPACTION = {"type": "compaction", "content": "The keeper has six hives, and two have new queens."}
_RAN = {"type": "code_execution_result", "stdout": "2.0", "stderr": "", "return_code": 0, "content": []}

CASES = {
    "text": {
        "one-question": (request(user(), system="You advise a beekeeper."), response(text())),
        "neighbours-of-one-role": (
            request(
                says(), user(text("Včely 🐝"), text("ミツバチ")), user(), system=[text("Be calm."), text("Be brief.")]
            ),
            response(text("Because the"), stop="max_tokens"),
        ),
        "system-in-the-middle": (
            request(user(), {"role": "system", "content": "The keeper is a beginner."}, says(), user(text("So?"))),
            response(text("Look for the swarm."), text("It will be near.")),
        ),
        "prefill": (request(user(), says(text("The reason is"))), response(text(" a swarm."))),
    },
    "calls": {
        "parallel-with-an-error": (
            request(
                user(),
                says(text("I will check two things."), call("toolu_a"), call("toolu_b", "listen")),
                user(result("toolu_b", "The microphone is flat.", is_error=True), result("toolu_a"), text("Well?")),
            ),
            response(text("Once more."), call("toolu_c"), call("toolu_d", "listen"), stop="tool_use"),
        ),
        "results-in-two-messages": (
            request(
                user(),
                says(call("toolu_a"), call("toolu_b")),
                user(result("toolu_a", [text("41 kg"), text("39 kg")])),
                user({"type": "tool_result", "tool_use_id": "toolu_b"}),
            ),
            response(text()),
        ),
    },
    "reasoning": {
        "between-calls": (
            request(user(), says(thinks(), call("toolu_a")), user(result("toolu_a"))),
            response(thinks("Two kilograms is a swarm."), call("toolu_b"), stop="tool_use", model="claude-opus-5-5"),
        ),
        "redacted-and-omitted": (
            request(
                user(), says({"type": "redacted_thinking", "data": signature("hidden")}, text()), user(text("Why?"))
            ),
            response(thinks(""), text("It was crowded.")),
        ),
    },
    "media": {
        "from-the-user": (
            request(
                user(
                    image(),
                    {"type": "image", "source": {"type": "url", "url": "https://example.org/comb.jpg"}},
                    _PDF,
                    {"type": "document", "source": {"type": "file", "file_id": "file_5"}},
                    text("Is this comb healthy?"),
                )
            ),
            response(text("It is.")),
        ),
        "from-a-tool": (
            request(
                user(), says(call("toolu_a", "camera")), user(result("toolu_a", [text("The entrance."), image(), _PDF]))
            ),
            response(text()),
        ),
    },
    "sources": {
        "documents": (
            request(
                user(_NOTES, text("What do my notes say?")),
                says(text("It was crowded.", citations=[_FROM_NOTES]), call("toolu_a", "notes")),
                user(result("toolu_a", [SEARCH_RESULT])),
            ),
            response(text("As before, "), text("it was crowded.", citations=[_FROM_NOTES])),
        ),
        "server-tools": (
            request(
                user(),
                says(
                    server_call("srvtoolu_a", "code_execution", code="print(41 - 39.0)"),
                    {"type": "code_execution_tool_result", "tool_use_id": "srvtoolu_a", "content": _RAN},
                    text(),
                ),
                user(text("Is that usual now?")),
            ),
            response(
                server_call("srvtoolu_b", query="swarm season"),
                searched("srvtoolu_b"),
                text("It is the season.", citations=[_FROM_THE_WEB]),
            ),
        ),
        "paused": (
            request(user(), says(server_call("srvtoolu_a", query="quiet hive"))),
            response(searched("srvtoolu_a"), text()),
        ),
    },
    "caching": {
        "four-marks": (
            request(
                user(text("Here is the year's diary.", **mark(ttl="1h"))),
                says(call("toolu_a", **mark())),
                user(result("toolu_a", **mark(ttl="5m"))),
                system=[text("You advise a beekeeper.", **mark(ttl="1h"))],
            ),
            response(text(), cache_read_input_tokens=2048, cache_creation_input_tokens=64),
        ),
        "compaction-first": (request(says(_COMPACTION, text()), user()), response(text())),
        "compaction-later": (
            request(user(), says(_COMPACTION, text()), user(text("Go on."))),
            response(_COMPACTION, text()),
        ),
    },
    "spellings": {
        "nulls-and-defaults": (
            request(
                user(text("Weigh it.", cache_control=None)),
                says(text("Yes.", citations=None), call("0", input={}, caller={"type": "direct"})),
                user(result("0", "", is_error=False)),
            ),
            response(text(citations=None), call("1", input={"kg": 2.50, "where": [None, "é"]}), stop="tool_use"),
        ),
    },
    "broken": {
        "an-id-that-comes-back": (
            request(user(), says(call("t")), user(result("t")), says(call("t")), user(result("t", "No change."))),
            response(text()),
        ),
        "text-before-the-result": (request(user(), says(call("a b")), user(text("Here:"), result("a b"))), None),
        "blank-text": (request(user(), says(text(" "), call("t")), user(result("t")), says(text("It is "))), None),
        "search-cut-off": (
            request(user(), says(text("Looking."), server_call("srvtoolu_a")), user(text("Stop."))),
            None,
        ),
    },
}
