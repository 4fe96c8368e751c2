from tests.made_up.files import PDF, PNG, WAV, signature


def request(*turns, **more):
    return {"contents": list(turns), **more}


def user(*parts):
    return {"role": "user", "parts": list(parts) or [text("Will the sky be clear for the comet?")]}


def says(*parts):
    return {"role": "model", "parts": list(parts) or [text()]}


def text(text="The clouds should part after midnight.", **more):
    return {"text": text, **more}


def call(name="forecast", **more):
    return {"functionCall": {"name": name, "args": {"site": "ridge"}, **more}}


def signed(part, seed="first"):
    return {**part, "thoughtSignature": signature(seed)}


def result(name="forecast", **more):
    return {"functionResponse": {"name": name, "response": {"output": "Cloud until 00:30, and then clear."}, **more}}


def inline(mime_type="image/png", data=PNG):
    return {"inlineData": {"mimeType": mime_type, "data": data}}


def response(*parts, finish="STOP", usage=None, **candidate):
    return {
        "candidates": [{"content": says(*parts), "finishReason": finish, "index": 0, **candidate}],
        "modelVersion": "gemini-3-flash",
        "responseId": "r1",
        "usageMetadata": {"promptTokenCount": 60, "candidatesTokenCount": 10, **(usage or {})},
    }


_SYSTEM = {"parts": [text("You plan nights at an observatory.")]}
_CODE = {"executableCode": {"language": "PYTHON", "code": "print(90 - 52)"}}
_RAN = {"codeExecutionResult": {"outcome": "OUTCOME_OK", "output": "38\n"}}
_GROUNDING = {
    "webSearchQueries": ["comet brightness"],
    "groundingChunks": [{"web": {"uri": f"https://example.org/{page}", "title": page}} for page in ("comets", "moon")],
    "groundingSupports": [{"segment": {"endIndex": 13, "text": "It is bright."}, "groundingChunkIndices": [0, 1]}],
}


def _url_safe(data):
    return data.replace("+", "-").replace("/", "_")


CASES = {
    "text": {
        "one-question": (request(user(), systemInstruction=_SYSTEM), response()),
        "neighbours-of-one-role": (
            request(user(text("Κομήτης ☄"), text("彗星")), user(), says(), user(text("And tomorrow?"))),
            response(text("Tomorrow it"), finish="MAX_TOKENS"),
        ),
    },
    "calls": {
        "parallel-with-no-ids": (
            request(
                user(),
                says(text("I will ask for both sites."), signed(call()), call(args={"site": "valley"})),
                user(result(), result(response={"error": "No station in the valley."})),
            ),
            response(signed(call("moon"), "second"), call("wind")),
        ),
        "ids-answered-backwards": (
            request(
                user(),
                says(signed(call(id="f1")), call("moon", id="m1")),
                user(result("moon", id="m1", response={"phase": 0.1, "sets": ["21:40"]}), result(id="f1")),
            ),
            response(),
        ),
    },
    "reasoning": {
        "a-signature-on-each-step": (
            request(
                user(),
                says(text("The forecast comes first, then the moon.", thought=True), signed(call())),
                user(result()),
                says(signed(call("moon"), "second")),
                user(result("moon")),
            ),
            response(text("Both are fine.", thought=True), signed(text(), "third"), usage={"thoughtsTokenCount": 30}),
        ),
        "signed-text": (
            request(user(), says(signed(text())), user(text("Thank you."))),
            response(text("Enjoy it."), signed(text(""), "second")),
        ),
    },
    "media": {
        "from-the-user": (
            request(
                user(
                    inline(),
                    inline("application/pdf", PDF),
                    inline("audio/wav", WAV),
                    {"fileData": {"fileUri": "gs://sky/plate.jpg", "mimeType": "image/jpeg"}},
                    {"fileData": {"fileUri": "https://youtu.be/tail"}, "videoMetadata": {"startOffset": "5s"}},
                    text("Draw what these show."),
                )
            ),
            response(text("Here it is."), signed(inline())),
        ),
        "from-a-tool": (
            request(user(), says(signed(call("camera"))), user(result("camera", parts=[inline()]))),
            response(),
        ),
    },
    "sources": {
        "grounding": (request(user()), response(text("It is bright."), groundingMetadata=_GROUNDING)),
        "code": (
            request(user(text("How high will it be?")), says(_CODE, _RAN, text("38 degrees.")), user(text("Again."))),
            response(signed(_CODE), _RAN, text("Still 38."), usage={"toolUsePromptTokenCount": 25}),
        ),
    },
    "caching": {
        "implicit": (
            request(user(), says(), user(text("Are you sure?")), systemInstruction=_SYSTEM),
            response(text("Fairly."), usage={"cachedContentTokenCount": 48}),
        ),
    },
    "spellings": {
        "snake-case-and-url-safe": (
            request(
                user({"inline_data": {"mime_type": "image/png", "data": _url_safe(PNG)}}),
                says({"function_call": call()["functionCall"], "thought_signature": _url_safe(signature("first"))}),
                user({"function_response": {"name": "forecast", "response": {"cloud_cover": 0.25}}}),
                system_instruction={"role": "user", **_SYSTEM},
            ),
            response(),
        ),
        "no-role-and-no-arguments": (
            request(
                {
                    "parts": [
                        text("Open the dome."),
                        {"fileData": {"file_uri": "gs://sky/dome.png", "mime_type": "image/png"}},
                    ]
                },
                says(text(""), signed({"functionCall": {"name": "open"}})),
                user(result("open", response={})),
            ),
            response(),
        ),
    },
    "broken": {
        "unsigned": (request(user(), says(call()), user(result())), response()),
        "half-answered": (request(user(), says(signed(call()), call("moon")), user(result())), response()),
        "an-id-twice-in-split-turns": (
            request(user(), says(signed(call(id="f"))), says(call(id="f")), user(result(id="f"), result(id="f"))),
            None,
        ),
        "a-call-first": (request(says(signed(call())), user(result())), None),
    },
}
