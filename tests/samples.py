"""Short ways to write messages, and files to put in them."""

import io
import random
import wave

from PIL import Image
from pypdf import PdfWriter

from store import (
    Action,
    AnyPart,
    Citation,
    Data,
    FileData,
    InlineData,
    Message,
    Reasoning,
    Resource,
    Text,
    ToolCall,
    ToolOutput,
    Usage,
)

_WORDS = "the bag left Lisbon on a late flight and will reach your hotel before noon with its tag still on".split()  # noqa: SIM905


def prose(words, seed=0):
    """Text of about one token a word."""
    return " ".join(random.Random(seed).choices(_WORDS, k=words))


def system(text="You trace lost luggage."):
    return Message("system", text)


def user(text="Where is my bag?"):
    return Message("user", text)


def says(text="In Lisbon.", **envelope):
    return Message("assistant", text, **envelope)


def calls(*ids, name="find", args=None, **envelope):
    return Message(
        "assistant", [ToolCall(name, {"n": at} if args is None else args, id) for at, id in enumerate(ids)], **envelope
    )


def answer(id, output="found", name="find", error=None):
    return Message("tool", [ToolOutput(name, output, error, id)])


def task(steps, words=40, prefix="c"):
    """One user message and ``steps`` answered calls."""
    ids = [f"{prefix}{step}" for step in range(steps)]
    return [user(), *(one for at, id in enumerate(ids) for one in (calls(id), answer(id, prose(words, at))))]


def wav(seconds):
    sound = io.BytesIO()
    with wave.open(sound, "wb") as file:
        file.setparams((1, 1, 8_000, 0, "NONE", ""))
        file.writeframes(bytes(8_000 * seconds))
    return sound.getvalue()


def png(width=8, height=8, noise=False):
    pixels = random.Random(1).randbytes(width * height) if noise else bytes(width * height)
    file = io.BytesIO()
    Image.frombytes("L", (width, height), pixels).save(file, "PNG")
    return InlineData("image/png", file.getvalue())


def pdf(pages=1, padding=0):
    writer, file = PdfWriter(), io.BytesIO()
    if padding:
        writer.add_attachment("padding", bytes(padding))
    for _ in range(pages):
        writer.add_blank_page(200, 200)
    writer.write(file)
    return InlineData("application/pdf", file.getvalue())


def every_kind_of_part():
    """The stored fixture of the first format holds these. Add to a copy, and leave this as it is."""
    picture = InlineData("image/png", b"\x89PNG\x00\xff\xfe")
    return [
        Message("system", "You trace lost luggage.", name="desk", timestamp=1_700_000_000_000),
        Message(
            "user",
            [
                Text("Where is it? 🧳"),
                FileData("https://example.org/tag.png", "image/png"),
                picture,
                Resource("r1", "image/png"),
            ],
            user="u42",
            metadata={"channel": "web"},
        ),
        Message(
            "assistant",
            [
                Reasoning("Look it up.", extra={"signature": "c2lnbmVk"}),
                ToolCall("find", {"tag": "LX-1", "odd": "a\0b\ud83d", "big": 10**30}, "call_1"),
                ToolCall("photo", {}, "call_2"),
                ToolCall("refund", {"amount": 12.5}, "call_3"),
            ],
            model="model-1",
            usage=Usage(120, 30, 100, 5),
            stop_reason="tool_use",
            origin="anthropic",
        ),
        Message(
            "tool",
            [
                ToolOutput("find", {"city": "Lisbon", "km": float("inf")}, None, "call_1", "2vxsx-fae"),
                ToolOutput("photo", [Text("blurred"), picture], True, "call_2"),
            ],
        ),
        Message(
            "assistant",
            [
                Text("It is in Lisbon."),
                Citation("doc-1", "Handling log", "https://example.org/log", "scanned at LIS"),
                Data("map", {"lat": 38.77}),
                Action("notify", {"by": "sms"}, ["aaaaa-aa"], b"\x01\x02"),
                AnyPart({"type": "hologram", "frames": [1, None]}),
            ],
            extra={"phase": "final"},
        ),
        Message("auditor", []),
    ]
