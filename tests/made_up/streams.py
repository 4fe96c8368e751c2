"""Streams made by cutting whole responses into events, as each provider does. No provider has seen them."""

import base64
import copy
import json

from tests.made_up import TOPICS, cases

FORMATS = ("openai-chat", "openai-responses", "anthropic", "gemini", "bedrock", "gemini-interactions")


def pieces(text):
    size = max(2, len(text) // 3 + 1)
    return [text[at : at + size] for at in range(0, len(text), size)]


def _less(holder, *keys):
    return {key: value for key, value in holder.items() if key not in keys}


def chunk(delta=None, finish=None, **others):
    choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": finish}]
    return {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": choices, **others}


def _chat(response):
    choice = response["choices"][0]
    said, deltas = choice["message"], [{"role": "assistant"}]
    texts = [key for key in ("reasoning_content", "reasoning", "content", "refusal") if isinstance(said.get(key), str)]
    deltas += [{key: piece} for key in texts for piece in pieces(said[key])]
    deltas += [{key: value} for key, value in _less(said, "role", "tool_calls", *texts).items() if value]
    for index, call in enumerate(said.get("tool_calls") or []):
        kind, key = ("function", "arguments") if call.get("function") else ("custom", "input")
        deltas.append({"tool_calls": [{**call, "index": index, kind: {**call[kind], key: ""}}]})
        deltas += [{"tool_calls": [{"index": index, kind: {key: piece}}]} for piece in pieces(call[kind][key])]
    model = response.get("model")
    events = [*(chunk(delta, model=model) for delta in deltas), chunk({}, choice["finish_reason"], model=model)]
    return [*events, chunk(usage=response["usage"], model=model)] if response.get("usage") else events


def _responses(response):
    begun = {**response, "output": [], "status": "in_progress", "usage": None, "incomplete_details": None}
    events = [{"type": "response.created", "response": begun}]
    for index, item in enumerate(response["output"]):
        events += [{**event, "output_index": index, "item_id": item.get("id")} for event in _item(item)]
    ending = "incomplete" if response.get("status") == "incomplete" else "completed"
    events.append({"type": f"response.{ending}", "response": response})
    return [{**event, "sequence_number": number} for number, event in enumerate(events)]


def _item(item):
    key = {"message": "content", "reasoning": "summary", "function_call": "arguments"}.get(item["type"])
    yield {"type": "response.output_item.added", "item": {**item, key: item[key][:0]} if key else item}
    if key == "arguments":
        yield from ({"type": "response.function_call_arguments.delta", "delta": one} for one in pieces(item[key]))
    for at, part in enumerate(item[key] if key in ("content", "summary") else []):
        name, place = "refusal" if "refusal" in part else "text", {f"{key}_index": at}
        kind = "reasoning_summary_text" if key == "summary" else part["type"]
        added = "content_part" if key == "content" else "reasoning_summary_part"
        yield {"type": f"response.{added}.added", "part": {**part, name: ""}, **place}
        yield from ({"type": f"response.{kind}.delta", "delta": one, **place} for one in pieces(part[name]))
        for annotation in part.get("annotations") or []:
            yield {"type": "response.output_text.annotation.added", "annotation": annotation, **place}
    yield {"type": "response.output_item.done", "item": item}


def _anthropic(response):
    usage = response.get("usage") or {}
    begun = {**response, "content": [], "stop_reason": None, "usage": {**usage, "output_tokens": 1}}
    events = [{"type": "message_start", "message": _less(begun, "stop_details")}, {"type": "ping"}]
    for index, block in enumerate(response["content"]):
        start, deltas = _block(block)
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    ending = {key: response.get(key) for key in ("stop_reason", "stop_details")}
    counts = {"output_tokens": usage.get("output_tokens", 0)}
    return [*events, {"type": "message_delta", "delta": ending, "usage": counts}, {"type": "message_stop"}]


def _block(block):
    if block["type"] == "text":
        cited = [{"type": "citations_delta", "citation": one} for one in block.get("citations") or []]
        said = [{"type": "text_delta", "text": one} for one in pieces(block["text"])]
        return {**block, "text": "", **({"citations": []} if cited else {})}, cited + said
    if block["type"] == "thinking":
        thought = [{"type": "thinking_delta", "thinking": one} for one in pieces(block["thinking"])]
        signed = {"type": "signature_delta", "signature": block["signature"]}
        return {**block, "thinking": "", "signature": ""}, [*thought, signed]
    if block["type"].endswith("tool_use"):
        given = pieces(json.dumps(block["input"]) if block["input"] else "")
        return {**block, "input": {}}, [{"type": "input_json_delta", "partial_json": one} for one in ["", *given]]
    if block["type"] == "compaction":
        return {**block, "content": None}, [{"type": "compaction_delta", "content": block["content"]}]
    return block, []


def _gemini(response):
    if not response.get("candidates"):
        return [response]
    candidate, parts = response["candidates"][0], []
    for part in (candidate.get("content") or {}).get("parts") or []:
        if part.get("text"):
            parts += [{**_less(part, "thoughtSignature"), "text": one} for one in pieces(part["text"])]
            parts += [{**part, "text": ""}] if "thoughtSignature" in part else []
        else:
            parts.append(part)
    head = _less(response, "candidates", "usageMetadata")
    events = [{**head, "candidates": [{"content": {"role": "model", "parts": [part]}}]} for part in parts]
    return [*events, {**response, "candidates": [{**candidate, "content": {"role": "model", "parts": [{"text": ""}]}}]}]


def _bedrock(response):
    events = [{"messageStart": {"role": "assistant"}}]
    for index, block in enumerate(response["output"]["message"]["content"]):
        start, deltas = _converse_block(*next(iter(block.items())))
        events += [{"contentBlockStart": {"contentBlockIndex": index, "start": start}}] if start else []
        events += [{"contentBlockDelta": {"contentBlockIndex": index, "delta": delta}} for delta in deltas]
        events.append({"contentBlockStop": {"contentBlockIndex": index}})
    metadata = {key: response[key] for key in ("usage", "trace") if key in response}
    return [*events, {"messageStop": {"stopReason": response["stopReason"]}}, {"metadata": metadata}]


def _converse_block(kind, body):
    if kind == "text":
        return None, [{"text": one} for one in pieces(body)]
    if kind == "citationsContent":
        said = [{"text": one} for text in body.get("content", []) for one in pieces(text["text"])]
        return None, [*({"citation": one} for one in body["citations"]), *said]
    if kind == "toolUse":
        return {kind: _less(body, "input")}, [{kind: {"input": one}} for one in pieces(json.dumps(body["input"]))]
    if kind == "toolResult":
        return {kind: _less(body, "content")}, [{kind: body["content"]}]
    if kind == "image":
        return {kind: _less(body, "source")}, [{kind: {"source": body["source"]}}]
    if "redactedContent" in body:
        return None, [{kind: body}]
    return None, [{kind: {key: one}} for key, text in body["reasoningText"].items() for one in pieces(text)]


def _interactions(response):
    ended = {"id": "", **_less(response, "steps")}
    begun = {**_less(ended, "usage", "continuation_token"), "status": "in_progress"}
    events = [
        {"event_type": "interaction.created", "interaction": begun},
        {"event_type": "interaction.status_update", "interaction_id": "", "status": "in_progress"},
    ]
    for index, step in enumerate(response["steps"]):
        start, deltas = _interaction_step(step)
        events.append({"event_type": "step.start", "index": index, "step": start})
        events += [{"event_type": "step.delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"event_type": "step.stop", "index": index})
    return [*events, {"event_type": "interaction.completed", "interaction": ended}]


def _interaction_step(step):
    def cut(block):
        if block["type"] != "text":
            return [block]
        cited = [{"type": "text_annotation_delta", "annotations": [one]} for one in block.get("annotations", [])]
        return [*({"type": "text", "text": one} for one in pieces(block["text"])), *cited]

    if step["type"] == "model_output":
        return _less(step, "content"), [delta for block in step["content"] for delta in cut(block)]
    if step["type"] == "thought":
        said = [{"type": "thought_summary", "content": one} for block in step.get("summary", []) for one in cut(block)]
        return {"type": "thought"}, [*said, {"type": "thought_signature", "signature": step["signature"]}]
    if step["type"] == "function_call":
        given = [{"type": "arguments_delta", "arguments": one} for one in pieces(json.dumps(step["arguments"]))]
        return {**step, "arguments": {}}, given
    if step["type"] == "user_input":
        return step, []
    return _less(step, "arguments", "result", "signature"), [_less(step, "id", "call_id")]


def events_of(format, response):
    cut = dict(zip(FORMATS, (_chat, _responses, _anthropic, _gemini, _bedrock, _interactions), strict=True))[format]
    return json.loads(json.dumps(cut(copy.deepcopy(response)), default=lambda data: base64.b64encode(data).decode()))


def streams(format):
    """With the fields that recorded streams have, and the ``response`` that each was cut from."""
    answered = [case for case in cases(format, [one for one in TOPICS if one != "broken"]) if case["response"]]
    return [{**case, "format": format, "events": events_of(format, case["response"])} for case in answered]
