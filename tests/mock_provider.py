"""A provider on loopback that records what it is sent, and answers from a script."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from harness.scripted_streams import aws_frame, server_sent


@contextmanager
def mock_provider(reply):
    """``reply(body)`` gives a response, a status and one, or an iterator of events.

    The server has ``url``, and the ``bodies`` sent.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.bodies.append(body)
            given = reply(body)
            if isinstance(given, Iterator):
                return self.stream(given)
            status, given = given if isinstance(given, tuple) else (200, given)
            answer = json.dumps(given).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(answer)))
            self.end_headers()
            return self.wfile.write(answer)

        def stream(self, events):
            is_aws = self.path.endswith("converse-stream")
            self.protocol_version = "HTTP/1.1"
            self.send_response(200)
            self.send_header("Content-Type", "application/vnd.amazon.eventstream" if is_aws else "text/event-stream")
            self.send_header("Transfer-Encoding", "chunked")
            self.send_header("Connection", "close")
            self.end_headers()
            with suppress(ConnectionError):
                for data in map(aws_frame if is_aws else server_sent, events):
                    self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
                self.wfile.write(b"0\r\n\r\n")

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.bodies = f"http://127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
