"""Store a short agent run, look up one of its calls, and cut the run to a budget."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from store import Store

STOPS = ["Oslo", "Frankfurt", "Madrid", "Porto", "Lisbon"]


def step(call_id: str, tool: str, arguments: dict[str, str], output: object) -> list[dict[str, object]]:
    """A call and its output, as OpenAI's Chat Completions has them."""
    call = {"id": call_id, "type": "function", "function": {"name": tool, "arguments": json.dumps(arguments)}}
    return [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call_id, "content": json.dumps(output)},
    ]


def record_run(database: Path) -> None:
    with Store(database) as db:
        chat = db.conversation("ticket-4711", owner="u42")
        chat.append({"role": "system", "content": "You trace lost luggage."}, format="openai-chat")
        chat.append({"role": "user", "content": "Where is my bag? The tag is LX-204."}, format="openai-chat")
        for number, city in enumerate(STOPS, 1):
            scans = [{"belt": belt, "time": f"{6 + 2 * number:02}:{7 * belt:02}"} for belt in range(1, 5)]
            output = {"airport": city, "scans": scans, "held": city == STOPS[-1]}
            arguments = {"tag": "LX-204", "airport": city}
            chat.append(step(f"call_{number}", "read_scans", arguments, output), format="openai-chat")
        # The process dies in this tool, so the call has no output.
        chat.append(step("call_6", "book_courier", {"from": "Lisbon"}, None)[0], format="openai-chat")


def show(database: Path, *arguments: str) -> None:
    print(f"\n$ transcript-store {' '.join(arguments)}\n", flush=True)
    subprocess.run([sys.executable, "-m", "store", "--db", database, *arguments], check=True)


if __name__ == "__main__":
    examples = Path(__file__).parent
    folder = examples.parent / "build/demo"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    record_run(database := folder / "demo.db")
    show(database, "calls", "call_5")
    show(database, "calls", "--status", "pending")
    show(database, "window", "ticket-4711", "--budget", "500", "--format", "anthropic")
    with Store(database) as db:
        db.import_file(examples / "lost-bag.json", owner="u7")  # In this run, a tool fails.
    command = shlex.join([sys.executable, "-m", "store", "--db", str(database), "serve"])
    print(f"\nTo see these runs in a browser, run this and open the address that it prints:\n\n  {command}")
