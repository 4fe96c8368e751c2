from tests.made_up.files import PDF, PNG, signature


def request(*items, **more):
    return {"input": list(items), **more}


def user(content="When does the kiln cool down?", **more):
    return {"role": "user", "content": content, **more}


def text(text, **more):
    return {"type": "input_text", "text": text, **more}


def says(id, text="It is safe to open by Thursday.", annotations=(), **more):
    content = [{"type": "output_text", "text": text, "annotations": list(annotations)}]
    return {
        "type": "message",
        "id": f"msg_{id}",
        "role": "assistant",
        "status": "completed",
        "content": content,
        **more,
    }


def thinks(id, *summaries):
    summary = [{"type": "summary_text", "text": one} for one in summaries]
    return {"type": "reasoning", "id": f"rs_{id}", "summary": summary, "encrypted_content": signature(f"rs_{id}")}


def call(call_id, arguments='{"kiln":2}', name="temperature", **more):
    return {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments, **more}


def result(id, output="Kiln 2 is at 640 degrees and falling."):
    return {"type": "function_call_output", "call_id": id, "output": output}


def hosted(type, id, **fields):
    return {"type": type, "id": id, "status": "completed", **fields}


def response(*items, cached=0, **more):
    usage = {"input_tokens": 80, "input_tokens_details": {"cached_tokens": cached}, "output_tokens": 20}
    head = {"id": "resp_1", "object": "response", "created_at": 1_750_000_000, "model": "gpt-5", "status": "completed"}
    return {**head, "output": list(items), "usage": usage, **more}


def compaction(id):
    return {"type": "compaction", "id": f"cmp_{id}", "encrypted_content": signature(f"cmp_{id}")}


APPROVAL_REQUEST = {
    "type": "mcp_approval_request",
    "id": "mcpr_1",
    "server_label": "shop",
    "name": "buy",
    "arguments": "{}",
}
APPROVAL = {"type": "mcp_approval_response", "approval_request_id": "mcpr_1", "approve": True}

_IMAGE = {"type": "input_image", "image_url": f"data:image/png;base64,{PNG}", "detail": "auto"}
_FILE = {"type": "input_file", "filename": "glazes.pdf", "file_data": f"data:application/pdf;base64,{PDF}"}
_WEB_CITATION = {
    "type": "url_citation",
    "url": "https://example.org/cones",
    "title": "Cones",
    "start_index": 0,
    "end_index": 6,
}
_FILE_CITATION = {"type": "file_citation", "file_id": "file-3", "filename": "manual.pdf", "index": 9}

CASES = {
    "text": {
        "instructions": (request(user(), instructions="You run a pottery's kilns."), response(says(1))),
        "developer-and-phases": (
            request(
                {"role": "developer", "content": "Use degrees Celsius."},
                user([text("Ofen Nr. 2 – 窯 🔥"), text("Is it hot?")], type="message"),
                says(1, "Let me think.", phase="commentary"),
                says(2, phase="final_answer"),
                user("And the small one?"),
            ),
            response(
                says(3, "By tomorrow aft"), status="incomplete", incomplete_details={"reason": "max_output_tokens"}
            ),
        ),
        "refusal": (
            request(user("Switch off the safety."), {"role": "assistant", "content": "Why?"}, user("Just do it.")),
            response(says(1, content=[{"type": "refusal", "refusal": "I will not do that."}])),
        ),
    },
    "calls": {
        "parallel-answered-backwards": (
            request(
                user(), call("call_a", id="fc_a"), call("call_b", '{"kiln":3}'), result("call_b", ""), result("call_a")
            ),
            response(call("call_c", id="fc_c", status="completed"), call("call_d", "{}", "vent", id="fc_d")),
        ),
        "custom-and-shell": (
            request(
                user(),
                {"type": "custom_tool_call", "call_id": "call_x", "name": "plot", "input": "kiln 2, last 12 hours"},
                {"type": "custom_tool_call_output", "call_id": "call_x", "output": "A steady fall since midnight."},
                {"type": "shell_call", "call_id": "call_s", "action": {"commands": ["tail -1 kiln.log"]}},
                {
                    "type": "shell_call_output",
                    "call_id": "call_s",
                    "output": [{"stdout": "640", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}],
                },
            ),
            response(says(1)),
        ),
    },
    "reasoning": {
        "before-each-step": (
            request(
                user(),
                thinks(1, "I need the probe's reading first.", "Then the cooling rate."),
                call("call_a", id="fc_a"),
                result("call_a"),
                thinks(2),
                says(2),
                user("Sooner, with the vent open?"),
            ),
            response(thinks(3, "Venting can crack the glaze."), says(3, "I will check."), call("call_b", id="fc_b")),
        ),
    },
    "media": {
        "from-the-user": (
            request(
                user([text("Which glaze is this?"), _IMAGE, _FILE]),
                user(
                    [
                        {"type": "input_image", "image_url": "https://example.org/bowl.jpg", "detail": "high"},
                        {"type": "input_file", "file_id": "file-8"},
                        {"type": "input_file", "file_url": "https://example.org/recipes.pdf"},
                    ]
                ),
            ),
            response(hosted("image_generation_call", "ig_1", result=PNG, output_format="png"), says(1, "A celadon.")),
        ),
        "from-tools": (
            request(
                user(),
                call("call_a", name="camera"),
                result("call_a", [text("The view through the spy hole."), _IMAGE, _FILE]),
                hosted(
                    "computer_call", "cu_1", call_id="call_u", action={"type": "screenshot"}, pending_safety_checks=[]
                ),
                {
                    "type": "computer_call_output",
                    "call_id": "call_u",
                    "output": {"type": "computer_screenshot", "image_url": _IMAGE["image_url"]},
                },
            ),
            response(says(1)),
        ),
    },
    "sources": {
        "searches": (
            request(
                user("How hot is cone 6?"),
                thinks(1),
                hosted("web_search_call", "ws_1", action={"type": "search", "query": "cone 6"}),
                says(1, "Cone 6 is about 1,220 degrees.", [_WEB_CITATION]),
                user("Can ours reach that?"),
            ),
            response(
                hosted("file_search_call", "fs_1", queries=["highest temperature"]),
                says(2, "Cone 6 is within its range.", [_WEB_CITATION, _FILE_CITATION]),
            ),
        ),
        "code-and-mcp": (
            request(
                user("Order enough clay."),
                hosted("code_interpreter_call", "ci_1", code="40 * 1.2", container_id="cntr_1", outputs=None),
            ),
            response(
                hosted("mcp_call", "mcp_1", server_label="shop", name="buy", arguments="{}", output="Ordered."),
                says(1, "48 kg are on their way."),
            ),
        ),
    },
    "caching": {
        "compaction-first": (request(compaction(1), user()), response(says(1), cached=64)),
        "compaction-later": (request(user("Light it."), says(1, "Lit."), compaction(1), user()), response(says(2))),
        "breakpoint": (
            request(user([text("This is the whole firing log.", prompt_cache_breakpoint={"mode": "explicit"})])),
            response(compaction(2), says(1)),
        ),
    },
    "spellings": {
        "a-bare-string": ({"input": "Is the kiln on?"}, response(says(1, ""))),
        "arguments-and-nulls": (
            request(
                user(),
                call("0", '{ "kiln" : 2.0,\n"room": "T\\u00f6pferei" }', id="fc_0", status=None),
                {**result("0", '{"degrees": 640}'), "id": None},
            ),
            response(call("1", "{ }", id="fc_1")),
        ),
    },
    "broken": {
        "an-id-that-comes-back": (
            request(user(), call("c"), result("c"), call("c", "{}"), result("c", "Now at 600.")),
            response(says(1)),
        ),
        "cut-off-after-reasoning": (request(user(), thinks(1), user("Hello?")), response(says(2))),
        "unanswered": (request(user(), thinks(1), call("c", id="fc_c"), user("Never mind.")), None),
    },
}
