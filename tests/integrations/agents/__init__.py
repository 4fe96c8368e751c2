"""The same agent in each framework, on its real runner, with a scripted model.

Each module here is one framework's. It is found by itself, is imported only when one of its tests runs, and has:

``FORMAT``
    The format in which `formats.read` takes what the model was sent.
``converse(db, prompt, run)``
    Runs one turn of the conversation ``"c"`` on the `Store` ``db``, with the user's ``prompt``. The integration gets
    ``**run.options()``, that is ``policy`` and ``owner``. The agent has the system prompt `INSTRUCTIONS` and the one
    tool ``run.tool()``. For each request, the model calls ``run.next_call(request)``. It calls ``find`` with the id and
    the arguments that this gives, or says ``run.answer`` if it gives ``None``, and reports `OUTPUT_TOKENS`. The other
    fields of `Run` say what else the agent does.

`tests/integrations/test_every_agent.py` then holds the framework to what all of them promise.
"""

import asyncio
import importlib
import os
import pkgutil
import signal
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field

from harness.offline import go_offline
from harness.shared import PROVIDERS
from store import Policy, Store, formats
from tests.rules import violations
from tests.samples import prose

go_offline()

NAMES = [module.name for module in pkgutil.iter_modules(__path__)]
INSTRUCTIONS = "You trace lost luggage. " + prose(60)
OUTPUT_TOKENS = 7
SECRET = "ann@example.org"


@dataclass
class Run:
    steps: int
    """How often the model calls ``find``."""
    budget: int | None = None
    """For the integrations that take one in place of a policy."""
    policy: Policy | None = None
    owner: str | None = None
    dies_at: int | None = None
    streamed: bool = False
    """Whether to use the framework's streamed or awaited way to run, if it has two."""
    answer: str = "Done."
    tool_name: str = "find"
    arguments: dict | None = None
    in_request: Callable = list
    in_stream: Callable | None = None
    """Called once a part of the answer has been streamed."""
    in_tool: Callable = list
    """What it returns takes the place of the tool's output."""
    masks: bool = False
    """Whether the user's own hook, in the framework's usual place, passes all that is sent through `masked`."""
    asks: bool = False
    """Whether ``find`` needs approval. The run then pauses, and leaves in ``pause`` what the framework resumes from."""
    pause: object = None
    """With no prompt, the call is approved and the run goes on from this."""
    helper: "Run | None" = None
    """In place of ``find``, the tool starts a sub-agent, whose model follows this."""
    requests: list = field(default_factory=list)
    """What the model was sent each time, in the framework's JSON."""
    written: list = field(default_factory=list)
    """The messages of the run as the framework itself reports them, for the tests of one framework that ask."""

    def options(self):
        given = {"budget": self.budget, "policy": self.policy, "owner": self.owner}
        return {name: value for name, value in given.items() if value is not None}

    def next_call(self, request):
        """The id and the arguments of the model's next call, or ``None`` when it has made enough."""
        self.requests.append(request)
        self.in_request()
        number = len(self.requests)
        return (f"call_{uuid.uuid4().hex[:12]}", self.arguments or {"number": number}) if number <= self.steps else None

    def tool(self):
        def find(number: int) -> str:
            """Look for the bag."""
            if number == self.dies_at:
                os.kill(os.getpid(), signal.SIGKILL)
            return self.in_tool() or scan(number)

        return find

    async def after_a_chunk(self):
        if self.in_stream:
            await asyncio.to_thread(self.in_stream)


def masked(text):
    return text.replace(SECRET, "[email]")


def scan(number):
    return f"Scan {number}: {prose(60, number)}"


def agent_named(name):
    return importlib.import_module(f"{__name__}.{name}")


def converse(name, target, prompt, run):
    """One turn, on a store that is opened for it alone."""
    with Store(target) as db:
        agent_named(name).converse(db, prompt, run)
    return run


def texts(format, request):
    return [message.text() for message in formats.read(format, request) if message.text()]


def assert_accepted(format, request, providers=PROVIDERS):
    """As it stands, unrepaired, by whichever provider is behind the framework."""
    messages = formats.read(format, request)
    for provider in [format] if format in PROVIDERS else providers:
        assert violations(provider, formats.write(provider, messages)) == []
