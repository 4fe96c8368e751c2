"""llama.cpp's server on loopback, with one layer of SmolLM2. `.ci/install-llama` installs both."""

import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from harness.missing import missing
from harness.servers import free_port
from harness.shared import ROOT

FOLDER = ROOT / ".cache/llama"
_SERVER, _MODEL = FOLDER / "server/bin/llama-server", FOLDER / "model.gguf"
_STOP = [" and", "\n\n", "\N{NO-BREAK SPACE}"]
_SAMPLING = "--temp 0 --samplers top_k;penalties;temperature --presence-penalty 100 --repeat-last-n 4"


def steering(api: str, request: dict[str, Any]) -> dict[str, Any]:
    """More arguments for ``request``. One layer counts, caches and refuses like the whole model, but writes noise.

    Its first token is "I", which in our template starts a call; if a call is required, the server's grammar does the
    rest. Its text is stopped early, since the server fails on noise that ends in half a character.
    """
    if api == "anthropic":  # Here the server ignores a choice of "none", so every reply to the agent is a call.
        return {"tool_choice": {"type": "any"}} if "tools" in request else {"stop_sequences": _STOP}
    if "tools" in request and (request.get("messages") or request["input"])[-1].get("role") == "user":
        return {"tool_choice": "required"}
    return {"tool_choice": "none", "extra_body": {"stop": _STOP}}


def _is_ready(port: int) -> bool:
    with suppress(OSError), closing(HTTPConnection("127.0.0.1", port, timeout=5)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


@contextmanager
def llama_server(context: int) -> Iterator[str]:
    """The URL of a server that has one slot of ``context`` tokens."""
    if not (_SERVER.exists() and _MODEL.exists()):
        missing("llama.cpp's server or its model (.ci/install-llama)")
    port, template = free_port(), Path(__file__).with_name("chat_template.jinja")
    options = f"--host 127.0.0.1 --port {port} -c {context} -np 1 -t 1 -tb 1 --cache-ram 0 --no-webui --device none"
    command = [str(_SERVER), "-m", str(_MODEL), "--jinja", "--chat-template-file", str(template), *options.split()]
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen([*command, *_SAMPLING.split()], stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + 60
            while not _is_ready(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"llama-server did not start:\n{log.read().decode(errors='replace')[-2000:]}")
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()
            process.wait()
