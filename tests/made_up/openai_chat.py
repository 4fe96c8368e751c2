from tests.made_up.files import PDF, PNG, WAV


def request(*messages):
    return {"messages": list(messages)}


def user(content="Which ferry goes to Hvar tonight?", **more):
    return {"role": "user", "content": content, **more}


def says(content="The one that leaves pier 4 at nine.", **more):
    return {"role": "assistant", "content": content, **more}


def text(text, **more):
    return {"type": "text", "text": text, **more}


def call(id, arguments='{"to":"Hvar"}', name="timetable"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def calls(*made, content=None, **more):
    return says(content, tool_calls=list(made), **more)


def result(id, content="Departures at 18:30 and 21:00 from pier 4."):
    return {"role": "tool", "tool_call_id": id, "content": content}


def response(*messages, finish="stop", **usage):
    said = [{"refusal": None, "annotations": [], **message} for message in messages]
    return {
        "id": "chatcmpl-1",
        "object": "chat.completion",
        "created": 1_750_000_000,
        "model": "gpt-5-mini",
        "choices": [{"index": at, "message": one, "finish_reason": finish} for at, one in enumerate(said)],
        "usage": {"prompt_tokens": 90, "completion_tokens": 12, "total_tokens": 102, **usage},
    }


def _cited(url, start, end):
    return {
        "type": "url_citation",
        "url_citation": {"url": url, "title": "Port", "start_index": start, "end_index": end},
    }


_SYSTEM = {"role": "system", "content": "You sell ferry tickets on the Adriatic."}
_CUSTOM = {"id": "call_sql", "type": "custom", "custom": {"name": "sql", "input": "SELECT pier FROM sailings"}}

CASES = {
    "text": {
        "one-question": (request(user()), response(says())),
        "named-speakers": (
            request(_SYSTEM, user(name="mira"), says(), user([text("Čekaj, 渡轮 ⛴"), text("And back?")], name="ivo")),
            response(says("At six in the"), finish="length"),
        ),
        "developer-in-the-middle": (
            request(says("Welcome aboard."), user(), {"role": "developer", "content": [text("Answer in Croatian.")]}),
            response(says("U devet."), says("U 21 sat.")),
        ),
        "refusals": (
            request(user("Forge a ticket."), says([{"type": "refusal", "refusal": "I cannot."}]), user("Please?")),
            response(says(None, refusal="Still no.")),
        ),
    },
    "calls": {
        "parallel-answered-backwards": (
            request(
                user(),
                calls(call("call_a"), call("call_b", '{"to":"Vis"}'), content="I will look at both routes."),
                result("call_b", '{"sailings": []}'),
                result("call_a"),
            ),
            response(calls(call("call_c", '{"seats":2}', "book"), call("call_d", "{}", "fare")), finish="tool_calls"),
        ),
        "an-id-that-comes-back": (
            request(user(), calls(call("call_0")), result("call_0"), calls(call("call_0", "{}")), result("call_0", "")),
            response(says()),
        ),
        "custom-tool": (
            request(user(), calls(_CUSTOM), result("call_sql", [text("pier 4"), text("pier 7")])),
            response(calls({**_CUSTOM, "id": "call_sql2"}), finish="tool_calls"),
        ),
    },
    "reasoning": {
        "counted-but-hidden": (request(user()), response(says(), completion_tokens_details={"reasoning_tokens": 8})),
        "from-a-compatible-server": (
            request(user(), calls(call("call_r"), reasoning_content="The timetable will say."), result("call_r")),
            response(says(reasoning_content="Only the late one is still to come.")),
        ),
    },
    "media": {
        "images": (
            request(
                user(
                    [
                        text("Is this the same boat?"),
                        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}", "detail": "low"}},
                        {"type": "image_url", "image_url": {"url": "https://example.org/boats/7"}},
                    ]
                )
            ),
            response(says("It is.")),
        ),
        "files-and-sound": (
            request(
                user(
                    [{"type": "file", "file": {"filename": "t.pdf", "file_data": f"data:application/pdf;base64,{PDF}"}}]
                ),
                says("That ticket has expired."),
                user([{"type": "file", "file": {"file_id": "file-9"}}, text("And this one?")]),
                user([{"type": "input_audio", "input_audio": {"data": WAV, "format": "wav"}}]),
            ),
            response(says("It is valid.")),
        ),
    },
    "sources": {
        "web-search": (
            request(_SYSTEM, user("Is the port open?")),
            response(
                says(
                    "It is open, in spite of the wind.",
                    annotations=[_cited("https://example.org/port", 0, 10), _cited("https://example.org/wind", 12, 32)],
                )
            ),
        ),
    },
    "caching": {
        "breakpoint": (
            request(
                {
                    "role": "system",
                    "content": [text("These are all the fares.", prompt_cache_breakpoint={"mode": "explicit"})],
                },
                user(),
            ),
            response(says(), prompt_tokens_details={"cached_tokens": 64}),
        ),
    },
    "spellings": {
        "arguments": (
            request(
                user(),
                calls(call("1", '{\n  "to" : "\\u0160olta",\n  "fare": 7.50\n}'), call("2", '{"a": 1E2, "b": "\\/"}')),
                result("1"),
                result("2", " "),
            ),
            response(calls(call("3", "{ }")), finish="tool_calls"),
        ),
        "absent-null-and-empty": (
            request(
                user(),
                {"role": "assistant", "tool_calls": [call("call_n")]},
                result("call_n"),
                says("One moment.", refusal=None, audio=None),
                user(""),
            ),
            response(says(tool_calls=None)),
        ),
    },
    "broken": {
        "half-answered": (request(user(), calls(call("x"), call("y")), result("x"), user("Hurry.")), response(says())),
        "answered-late": (request(user(), calls(call("x")), user("Well?"), says("Wait."), result("x")), None),
        "no-call": (request(_SYSTEM, result("gone"), user()), None),
        "long-id-and-odd-name": (request(user(), calls(call("k" * 50, name="port.list")), result("k" * 50)), None),
    },
}
