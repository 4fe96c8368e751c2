"""A provider on loopback that streams given events in its own framing, and each SDK's ways to read them."""

import json
import struct
import threading
import zlib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.boto import client_of

_ASKED = [{"role": "user", "content": "Hi"}]


def _aws_frame(event):
    [(name, body)] = event.items()
    headers = {":message-type": "event", ":event-type": name, ":content-type": "application/json"}
    head = b"".join(
        struct.pack(f"!B{len(key)}sBH", len(key), key.encode(), 7, len(value)) + value.encode()
        for key, value in headers.items()
    )
    payload = json.dumps(body).encode()
    prelude = struct.pack("!II", 16 + len(head) + len(payload), len(head))
    frame = prelude + struct.pack("!I", zlib.crc32(prelude)) + head + payload
    return frame + struct.pack("!I", zlib.crc32(frame))


def _framed(format, events):
    if format == "bedrock":
        return b"".join(map(_aws_frame, events))
    lines = [f"event: {one['type']}\n" if "type" in one else "" for one in events]
    body = "".join(f"{line}data: {json.dumps(one)}\n\n" for line, one in zip(lines, events, strict=True))
    return (body + "data: [DONE]\n\n" * (format == "openai-chat")).encode()


@contextmanager
def streaming_provider(format):
    """The server has a ``url``, and answers every request with its ``events``."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            answer = _framed(format, server.events)
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.send_header("Content-Length", str(len(answer)))
            self.end_headers()
            self.wfile.write(answer)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.events = f"http://127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def ways_to_stream(format, url):
    """The calls that give raw events, and those that give a helper to enter. The last helper knows the most."""
    if format == "bedrock":
        client = client_of(url)
        return [lambda: client.converse_stream(modelId="m", messages=[])["stream"]], []
    if format.startswith("gemini"):
        from google import genai

        client = genai.Client(api_key="none", vertexai=False, http_options={"base_url": url})
        if format == "gemini-interactions":
            return [lambda: client.interactions.create(model="m", input="Hi", stream=True)], []
        return [lambda: client.models.generate_content_stream(model="m", contents="Hi")], []
    if format == "anthropic":
        import anthropic

        client = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0)
        apis, asked = [client.messages, client.beta.messages], {"messages": _ASKED, "max_tokens": 9}
    else:
        import openai

        client = openai.OpenAI(base_url=url, api_key="none", max_retries=0)
        is_chat = format == "openai-chat"
        apis, asked = (
            ([client.chat.completions], {"messages": _ASKED}) if is_chat else ([client.responses], {"input": ""})
        )
    raw = [lambda api=api: api.create(model="m", stream=True, **asked) for api in apis]
    return raw, [lambda api=api: api.stream(model="m", **asked) for api in apis]
