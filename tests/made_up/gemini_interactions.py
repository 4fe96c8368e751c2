from tests.made_up.files import PDF, PNG, WAV, signature


def request(*steps, **more):
    return {"input": list(steps), **more}


def text(text="The ferry leaves at half past nine.", **more):
    return {"type": "text", "text": text, **more}


def user(*content):
    return {"type": "user_input", "content": list(content) or [text("When does the ferry leave the island?")]}


def says(*content):
    return {"type": "model_output", "content": list(content) or [text()]}


def system(words="Give times in the island's zone.", **more):
    return {"type": "system_input", "content": [text(words)], **more}


def thought(*summary, seed="first"):
    return {"type": "thought", "signature": signature(seed), **({"summary": list(summary)} if summary else {})}


def call(id="t1", name="timetable", **more):
    return {"type": "function_call", "id": id, "name": name, "arguments": {"pier": "north"}, **more}


def result(id="t1", name="timetable", result="Departures at 09:30 and at 17:15.", **more):
    return {"type": "function_result", "call_id": id, "name": name, "result": result, **more}


def file(kind="image", mime_type="image/png", data=PNG, **more):
    return {"type": kind, "mime_type": mime_type, "data": data, **more}


def response(*steps, status="completed", usage=None):
    return {
        "object": "interaction",
        "status": status,
        "model": "gemini-3-flash",
        "steps": list(steps) or [says()],
        "usage": {"total_input_tokens": 60, "total_output_tokens": 10, **(usage or {})},
    }


SEARCH = {"type": "google_search_call", "id": "g1", "arguments": {"queries": ["ferry"]}, "signature": signature("g")}
FOUND = {"type": "google_search_result", "call_id": "g1", "result": [{"search_suggestions": "ferry"}]}
CODE = {"type": "code_execution_call", "id": "c1", "arguments": {"language": "python", "code": "print(17 - 9)"}}
RAN = {"type": "code_execution_result", "call_id": "c1", "result": "8\n", "signature": signature("ran")}
TIDES = {"type": "function", "name": "tides", "description": "High and low water."}
_CITED = [
    {"type": "url_citation", "url": "https://example.org/ferry", "title": "Ferry", "start_index": 0, "end_index": 9},
    {"type": "file_citation", "document_uri": "https://example.org/fares.pdf", "file_name": "fares.pdf"},
    {"type": "place_citation", "place_id": "places/pier", "name": "North pier", "url": "https://example.org/pier"},
]
_SYSTEM = "You answer for a ferry company."

CASES = {
    "text": {
        "one-question": (request(user(), system_instruction=_SYSTEM), response()),
        "neighbours-of-one-role": (
            request(user(text("Πορθμείο ⛴"), text("渡轮")), user(), says(), says(), system(), user(text("And back?"))),
            response(says(text("It comes")), status="incomplete"),
        ),
        "the-tools-change": (request(user(), says(), system(added_tools=[TIDES]), user(text("Tides?"))), response()),
    },
    "calls": {
        "parallel-answered-backwards": (
            request(
                user(),
                thought(),
                says(text("I will ask both piers.")),
                call(),
                call("t2", arguments={"pier": "south"}),
                result("t2", result=[text("The south pier is closed for repairs.")], is_error=True),
                result(result={"departures": ["09:30"], "note": None}, is_error=False),
            ),
            response(thought(seed="second"), call("f1", "fares"), call("w1", "wind"), status="requires_action"),
        ),
        "signed-on-the-call": (request(user(), call(signature=signature("call")), result()), response()),
    },
    "reasoning": {
        "a-thought-before-each-step": (
            request(
                user(),
                thought(text("The timetable comes first."), text("Then I will look at the fares.")),
                call(),
                result(),
                thought(seed="second"),
                call("f1", "fares"),
                result("f1", "fares"),
            ),
            response(thought(text("Both are in."), seed="third"), says(), usage={"total_thought_tokens": 30}),
        ),
    },
    "media": {
        "from-the-user": (
            request(
                user(
                    file(resolution="high"),
                    file("document", "application/pdf", PDF),
                    file("audio", "audio/wav", WAV),
                    {"type": "image", "uri": "gs://ferry/pier.jpg", "mime_type": "image/jpeg"},
                    {"type": "video", "uri": "https://youtu.be/crossing"},
                    text("Draw what these show."),
                )
            ),
            response(thought(text("A sketch first."), file(), text("Now in colour.")), says(text("Here."), file())),
        ),
        "from-a-tool": (
            request(user(), thought(), call(name="camera"), result(name="camera", result=[text("The pier."), file()])),
            response(),
        ),
    },
    "sources": {
        "search": (request(user()), response(SEARCH, FOUND, thought(), says(text("It runs.", annotations=_CITED)))),
        "code": (
            request(user(text("How long between them?")), CODE, RAN, says(text("8 hours.")), user(text("Again."))),
            response(CODE, RAN, says(text("Still 8.")), usage={"total_tool_use_tokens": 25}),
        ),
    },
    "caching": {
        "implicit": (
            request(user(), says(), user(text("Are you sure?")), system_instruction=_SYSTEM),
            response(says(text("Fairly.")), usage={"total_cached_tokens": 48}),
        ),
    },
    "spellings": {
        "plain-text": ({"input": "When does the ferry leave?", "system_instruction": _SYSTEM}, response()),
        "one-block": ({"input": text("When does the ferry leave?")}, response()),
        "a-list-of-blocks": ({"input": [text("Which pier is this?"), file()]}, response()),
        "url-safe-and-untyped": (
            request(
                user(
                    file(data=PNG.replace("+", "-").replace("/", "_")),
                    {"type": "image", "uri": "https://example.org/pier"},
                    {"type": "document", "uri": "https://example.org/fares.pdf"},
                ),
                {**thought(), "summary": []},
                says(text("The north pier.", annotations=[])),
                user(text("Thank you.")),
            ),
            response(),
        ),
    },
    "broken": {
        "unsigned": (request(user(), {"type": "thought", "summary": [text("Hm.")]}, call(), result()), response()),
        "half-answered": (request(user(), thought(), call(), call("f1", "fares"), result()), response()),
        "a-call-first": (request(thought(), call(), result()), None),
        "search-cut-off": (request(user(), says(), SEARCH, user()), None),
        "system-before-a-reply": (request(user(), system(), says()), None),
        "tools-change-before-a-reply": (request(user(), system(removed_tools=[TIDES]), says()), None),
    },
}
