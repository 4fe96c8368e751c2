"""An agent that outgrows its context, against any server that speaks OpenAI's or Anthropic's API.

python examples/live_loop.py http://127.0.0.1:8080 --model MODEL --budget 2048
"""

import argparse
import itertools
import json
import os
import random
from collections.abc import Callable, Iterator
from typing import Any, Literal, get_args

import anthropic
import openai

from store import Conversation, Entry, FormatName, Message, Policy, Store, formats, summary_prompt

APIS = ("openai-chat", "openai-responses", "anthropic")
Airport = Literal["Oslo", "Frankfurt", "Madrid", "Porto", "Lisbon"]
AIRPORTS = get_args(Airport)
TASK = "My red suitcase, tag LX-204, is lost. Find it, and have it sent to the Hotel Aurora."
REPLY_TOKENS = 80


def connect(api: str, url: str) -> tuple[Callable[..., Any], dict[str, int]]:
    """The SDK's method, and its argument that limits a reply."""
    url, key = url.rstrip("/").removesuffix("/v1"), os.environ.get("API_KEY", "none")
    if api == "anthropic":
        return anthropic.Anthropic(base_url=url, api_key=key).messages.create, {"max_tokens": REPLY_TOKENS}
    client = openai.OpenAI(base_url=f"{url}/v1", api_key=key)
    if api == "openai-responses":
        return client.responses.create, {"max_output_tokens": REPLY_TOKENS}
    return client.chat.completions.create, {"max_tokens": REPLY_TOKENS}


def read_scans(airport: Airport) -> str:
    """The newest scans of luggage at an airport."""
    rng = random.Random(airport)
    scans = [{"tag": f"LX-{rng.randrange(300, 999)}", "belt": rng.randrange(9)} for _ in range(rng.randrange(2, 7))]
    return "\n".join(map(json.dumps, [*scans, {"found": False}]))


def question(turn: int, budget: int, rng: random.Random) -> str:
    asked = (
        f"Please read the scans at {AIRPORTS[turn % len(AIRPORTS)]} next. "
        "Then tell me in a sentence whether my suitcase was among them, and where you would look after that."
    )
    if turn % 8 != 5:
        return asked if turn else f"{TASK} {asked}"
    # Many open models spend a token on each digit, which is far more than the estimate expects.
    numbers = " ".join(str(rng.randrange(10**17, 10**18)) for _ in range(budget // 36))
    return f"The airline sent me these claim numbers: {numbers}. {asked}"


def run(
    chat: Conversation, api: FormatName, call: Callable[..., Any], limit: dict[str, int], model: str, budget: int
) -> Iterator[Entry]:
    """Yields the newest entry after each request, for as long as it is asked."""

    def summarize(previous: str | None, messages: list[Message]) -> Any:
        return call(model=model, **formats.write(api, [Message("user", summary_prompt(previous, messages))]), **limit)

    policy = Policy(
        budget, api, model=model, system="You trace lost luggage.", tools=[read_scans], summarizer=summarize
    )
    rng = random.Random(0)
    for turn in itertools.count():
        chat.append(Message("user", question(turn, budget, rng)))
        requests = 0
        while chat.run_tools(policy) == "ready" and (requests := requests + 1) <= 3:  # A small model may call for ever.
            chat.send(policy, call, **limit)
            yield chat.entries(last=1)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description="Runs an agent past the end of its context.")
    parser.add_argument("url", help="the server's address; a key is read from API_KEY")
    parser.add_argument("--api", choices=APIS, default=APIS[0])
    parser.add_argument("--model", default="default", help="needed where the server has several")
    parser.add_argument("--budget", type=int, default=2048, help="at most the server's context")
    parser.add_argument("--requests", type=int, default=30)
    given = parser.parse_args()

    with Store(":memory:") as db:
        chat = db.conversation("lost-bag")
        print("position  our count  its count  cached  cut at  reply")
        replies = run(chat, given.api, *connect(given.api, given.url), given.model, given.budget)
        try:
            for entry in itertools.islice(replies, given.requests):
                window, usage = chat.seen(entry.position), entry.message.usage
                if window is None:  # The reply was empty, so nothing was stored.
                    continue
                counted, cached = (usage.input_tokens, usage.cache_read_tokens) if usage else ("?", "?")
                said = " ".join((entry.message.text() or "").split())[:50] or "(a tool call)"
                print(f"{entry.position:8}{window.tokens:11}{counted:>11}{cached:>8}{window.cut:8}  {said}", flush=True)
        except (openai.APIError, anthropic.APIError) as error:
            raise SystemExit(f"The request to {given.url} failed: {error}") from None
        if summary := chat.summary():
            print(f"\nThe model's summary, through position {summary.through}:\n{summary.text}")


if __name__ == "__main__":
    main()
