"""`stream`, in each SDK's ways to stream, against a server on loopback."""

import asyncio
import json
import threading
from contextlib import aclosing

import anthropic
import openai
import pytest
from google import genai
from msgspec.structs import replace

from harness.scripted import TooLong, response
from harness.scripted_streams import events
from store import EVERYONE, AsyncStore, Conflict, InvalidArgument, Policy, Text
from store.log.drafts import DraftSaver
from tests.boto import client_of
from tests.loop.test_send import TOO_LONG
from tests.mock_provider import mock_provider
from tests.samples import task, user
from tests.streams.drafting import add, eventually, opening, said

POLICY = Policy(2000, "anthropic")
CUT = ("In Lis", "interrupted")
WAYS = {
    "chat.completions.create": ("openai-chat", {"stream": True}),
    "chat.completions.stream": ("openai-chat", {}),
    "responses.create": ("openai-responses", {"stream": True}),
    "responses.stream": ("openai-responses", {}),
    "messages.create": ("anthropic", {"stream": True, "max_tokens": 9}),
    "messages.stream": ("anthropic", {"max_tokens": 9}),
    "beta.messages.stream": ("anthropic", {"max_tokens": 9}),
    "models.generate_content_stream": ("gemini", {}),
    "interactions.create": ("gemini-interactions", {"stream": True}),
    "converse_stream": ("bedrock", {}),
}
_clients = []


def method(way, url, awaited=False):
    format = WAYS[way][0]
    if format == "bedrock":
        found = client_of(url)
    elif format.startswith("gemini"):
        _clients.append(genai.Client(api_key="none", http_options={"base_url": url}))  # It closes when it is collected.
        found = _clients[-1].aio if awaited else _clients[-1]
    else:
        kinds = (
            (anthropic.Anthropic, anthropic.AsyncAnthropic)
            if format == "anthropic"
            else (openai.OpenAI, openai.AsyncOpenAI)
        )
        found = kinds[awaited](base_url=url, api_key="none")
    for name in way.split("."):
        found = getattr(found, name)
    return found


def refusing_once(format):
    refusal = TOO_LONG.get(format, {"message": "Input is too long for requested model."})
    answers = iter([(400, refusal), events(format, ["In ", "Lis", "bon."], 1200)])
    return mock_provider(lambda body: next(answers))


def assert_shrunk_and_stored(chat, server, given):
    first, second = map(json.dumps, server.bodies)
    [entry] = chat.entries(last=1)

    assert len(second) < 0.8 * len(first) and chat.seen(entry.position).exact
    assert (entry.message.text(), entry.message.usage.input_tokens) == ("In Lisbon.", 1200)
    assert entry.message.stop_reason != "interrupted" and all(piece in str(given) for piece in ("In ", "Lis", "bon."))


@pytest.mark.parametrize("way", WAYS)
def test_each_blocking_way_is_asked_again_after_an_overflow_and_stored(chat, way):
    format, arguments = WAYS[way]
    chat.append(task(60))
    with refusing_once(format) as server:
        given = list(chat.stream(Policy(2000, format, model="m", slack=0), method(way, server.url), **arguments))

    assert_shrunk_and_stored(chat, server, given)
    assert format == "bedrock" or all(hasattr(event, "model_dump") for event in given)


@pytest.mark.parametrize(
    ("way", "awaited"),
    [(way, True) for way in WAYS if way != "converse_stream"]
    + [(way, False) for way in ("messages.stream", "models.generate_content_stream", "converse_stream")],
)
def test_an_async_store_takes_each_way_of_either_kind_of_client(chat, target, way, awaited):
    async def main():
        async with AsyncStore(target, owner=EVERYONE) as db:
            policy, call = Policy(2000, format, model="m", slack=0), method(way, server.url, awaited)
            return [event async for event in db.conversation("c").stream(policy, call, **arguments)]

    format, arguments = WAYS[way]
    chat.append(task(60))
    with refusing_once(format) as server:
        given = asyncio.run(main())

    assert_shrunk_and_stored(chat, server, given)


def test_a_connection_that_drops_raises_the_sdks_error_and_keeps_the_text(chat):
    def dropped():
        yield from opening("In Lis")
        raise ConnectionResetError

    with mock_provider(lambda body: dropped()) as server, pytest.raises(Exception, match="connection"):
        list(chat.stream(POLICY, method("messages.create", server.url), model="m", max_tokens=9, stream=True))

    assert said(chat.messages())[1:] == [CUT]


class Source:
    """A stream that gives three events, then calls ``then``, and notes whether it was closed."""

    def __init__(self, then=lambda: None):
        self.then, self.is_closed = then, False

    def __call__(self, **request):
        return self

    def __iter__(self):
        yield from opening("In Lis")
        self.then()
        yield from list(events("anthropic", ["bon."]))[2:]

    def close(self):
        self.is_closed = True


def test_a_reader_that_leaves_closes_the_source_and_keeps_the_text(chat):
    for event in chat.stream(POLICY, source := Source()):
        if "delta" in event:
            break

    assert said(chat.messages())[1:] == [CUT] and source.is_closed


def test_stop_closes_the_source_and_raises_conflict(chat):
    with pytest.raises(Conflict):
        list(chat.stream(POLICY, source := Source(chat.interrupt)))

    assert said(chat.messages())[1:] == [CUT] and source.is_closed


def test_an_overflow_after_the_first_event_is_not_asked_again(chat):
    def overflow():
        raise TooLong("prompt is too long")

    with pytest.raises(TooLong):
        list(chat.stream(POLICY, Source(overflow)))

    assert said(chat.messages())[1:] == [CUT]


@pytest.mark.parametrize("awaited", [False, True])
@pytest.mark.parametrize(
    "refusal",
    [
        {"type": "error", **TOO_LONG["openai-responses"]},
        {"type": "error", **TOO_LONG["openai-responses"]["error"]},
        {"type": "response.failed", "response": {"status": "failed", **TOO_LONG["openai-responses"]}},
    ],
)
def test_an_overflow_that_follows_response_created_is_asked_again(chat, target, refusal, awaited):
    async def main():
        async with AsyncStore(target, owner=EVERYONE) as db:
            return [event async for event in db.conversation("c").stream(policy, call, stream=True)]

    chat.append(task(60))
    whole = list(events("openai-responses", ["In ", "Lis", "bon."], 1200))
    answers = iter([[whole[0], refusal], whole])
    with mock_provider(lambda body: iter(next(answers))) as server:
        policy, call = (
            Policy(2000, "openai-responses", model="m", slack=0),
            method("responses.create", server.url, awaited),
        )
        given = asyncio.run(main()) if awaited else list(chat.stream(policy, call, stream=True))

    assert_shrunk_and_stored(chat, server, given)
    assert [event.type for event in given] == [event["type"] for event in whole]


def test_an_error_before_the_first_event_stores_nothing(chat):
    def failing(**request):
        yield 1 / 0

    before = chat.info()
    with pytest.raises(ZeroDivisionError):
        list(chat.stream(POLICY, failing))

    assert chat.info() == replace(before, failures=1)


def test_a_reply_that_is_overtaken_before_its_first_event_becomes_a_branch(chat):
    def call(**request):
        chat.append(user("Hello?"))
        return events("anthropic", ["In Lisbon."])

    with pytest.raises(Conflict, match="kept as a branch"):
        list(chat.stream(POLICY, call))

    assert [entry.message.text() for entry in chat.branches(1)] == ["Hello?", "In Lisbon."]


def test_a_call_that_does_not_stream_or_must_be_awaited_gets_a_clear_error(chat):
    async def awaited(**request):
        pytest.fail("It ran.")

    paid = response("anthropic", Text("PAID"))
    with pytest.raises(InvalidArgument, match="stream=True") as raised:
        list(chat.stream(POLICY, lambda **request: paid))
    with pytest.raises(InvalidArgument, match="AsyncStore"):
        list(chat.stream(POLICY, awaited))
    with pytest.raises(InvalidArgument, match="stream"):
        list(chat.stream(Policy(2000, "anda"), lambda **request: pytest.fail("It was called.")))

    assert raised.value.response is paid and len(chat.messages()) == 1


@pytest.mark.parametrize("kind", ["async", "blocking"])
def test_a_cancelled_task_keeps_the_text_and_closes_the_source(chat, target, kind):
    stalled, released = threading.Event(), threading.Event()
    source = Source(lambda: (stalled.set(), released.wait(60)))

    async def awaited(**request):
        try:
            for event in opening("In Lis"):
                yield event
            stalled.set()
            await asyncio.Future()
        finally:
            source.close()

    async def read(db):
        return [event async for event in db.conversation("c").stream(POLICY, awaited if kind == "async" else source)]

    async def main():
        async with AsyncStore(target, owner=EVERYONE) as db:
            reading = asyncio.create_task(read(db))
            await asyncio.to_thread(stalled.wait)
            reading.cancel()
            with pytest.raises(asyncio.CancelledError):
                await reading
            assert said(await db.conversation("c").messages())[1:] == [CUT]

    asyncio.run(main())
    released.set()
    eventually(lambda: source.is_closed)


@pytest.mark.parametrize("closes", [True, False], ids=["aclosing", "break, and close the store"])
def test_an_async_reader_that_leaves_keeps_the_text(chat, target, closes, caplog):
    async def leave(given):
        async for event in given:
            if "delta" in event:
                break

    async def main():
        async with AsyncStore(target, owner=EVERYONE) as db:
            if closes:
                async with aclosing(db.conversation("c").stream(POLICY, source)) as given:
                    await leave(given)
                assert source.is_closed
            else:
                await leave(db.conversation("c").stream(POLICY, source))

    source = Source()
    asyncio.run(main())

    assert said(chat.messages())[1:] == [CUT] and caplog.records == []


def test_a_task_that_is_cancelled_while_its_draft_begins_leaves_none(chat, target, monkeypatch):
    begun, released, watch = threading.Event(), threading.Event(), DraftSaver.watch
    monkeypatch.setattr(DraftSaver, "watch", lambda *given: (begun.set(), released.wait(60), watch(*given)))

    async def write(db):
        async with db.conversation("c").replying("anthropic"):
            pytest.fail("It began.")

    async def main():
        async with AsyncStore(target, owner=EVERYONE) as db:
            writing = asyncio.create_task(write(db))
            await asyncio.to_thread(begun.wait)
            writing.cancel()
            released.set()
            await asyncio.wait([writing])
            assert writing.cancelled() and not chat.interrupt()

    asyncio.run(main())


def test_add_never_waits_for_the_database(chat, target, engine):
    async def main():
        async with AsyncStore(target, owner=EVERYONE) as db, db.conversation("c").replying("anthropic") as reply:
            with engine.begin() as holder:
                holder.exec_driver_sql("UPDATE store_conversations SET title = 'Locked'")
                add(reply, opening())  # An event counts even if nobody awaits the result.
                for event in opening("In ", "Lis")[2:]:
                    await asyncio.sleep(0.15)
                    await reply.add(event)

    asyncio.run(main())
    assert said(chat.messages())[1:] == [CUT]


def test_a_handle_knows_where_its_own_streamed_reply_went(db, chat):
    assert chat.last_streamed is None

    list(chat.stream(POLICY, lambda **request: events("anthropic", ["In Lisbon."])))
    (other := db.conversation(chat.id)).append(user())

    assert (chat.last_streamed.position, chat.last_streamed.version) == (1, chat.entry(1).version)
    assert other.last_streamed is None
