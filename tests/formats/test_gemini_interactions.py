"""What is particular to Google's Interactions API. The suites for every format cover the rest."""

import asyncio
import base64
import json

import pytest
from google import genai

from store import AsyncStore, InlineData, InvalidArgument, Message, Policy, Reasoning, Usage, fit, formats, recall_tool
from store.formats.recognition import likely_format, recognised
from store.formats.registry import READY_BITS
from tests import made_up
from tests.made_up.files import PNG, encoded, signature
from tests.made_up.gemini_interactions import (
    CODE,
    RAN,
    TIDES,
    call,
    file,
    request,
    response,
    result,
    says,
    system,
    text,
    thought,
    user,
)
from tests.made_up.streams import events_of
from tests.mock_provider import mock_provider
from tests.rules import violations
from tests.samples import answer, calls, png, prose, task

FORMAT = "gemini-interactions"
POLICY = Policy(2000, FORMAT, model="gemini-3-flash")
PLACEHOLDER = encoded(b"skip_thought_signature_validator")


def sent(messages, policy=POLICY):
    window = fit(messages, policy)
    assert violations(FORMAT, window.request) == []
    return window.request["input"]


def client_for(server):
    return genai.Client(api_key="none", vertexai=False, http_options={"base_url": server.url})


@pytest.mark.parametrize("awaited", [False, True])
@pytest.mark.parametrize("streamed", [False, True])
def test_a_tool_loop_goes_through_the_sdk_whole_and_unstored(db, target, awaited, streamed):
    chat, first = db.conversation("c"), [thought(text("The timetable.")), call()]
    replies = iter([response(*first, status="requires_action"), response()])

    async def ask_awaited():
        async with AsyncStore(target) as store:
            with client_for(server) as client:
                handle, create = store.conversation("c"), client.aio.interactions.create
                if streamed:
                    return [event async for event in handle.stream(POLICY, create, stream=True)]
                return await handle.send(POLICY, create)

    def ask():
        if awaited:
            return asyncio.run(ask_awaited())
        with client_for(server) as client:
            create = client.interactions.create
            return list(chat.stream(POLICY, create, stream=True)) if streamed else chat.send(POLICY, create)

    chat.append(user(), format=FORMAT)
    with mock_provider(lambda body: iter(events_of(FORMAT, next(replies))) if streamed else next(replies)) as server:
        ask()
        assert chat.tool_call("t1").status == "pending"
        chat.append(answer("t1", "At 09:30."))
        ask()

    assert [body["store"] for body in server.bodies] == [False, False]
    assert server.bodies[1]["input"] == [user(), *first, result(result="At 09:30.")]
    assert chat.messages()[-1].text() == text()["text"] and chat.seen(4).exact


KEPT = [
    {"store": True},
    {"background": True},
    {"previous_interaction_id": "v1_a"},
    {"continuation_token": "c2ln"},
    {"cached_content": "cachedContents/a"},
]


@pytest.mark.parametrize("arguments", [*KEPT, *({"extra_body": one} for one in [*KEPT, {"input": "Hi"}])], ids=str)
def test_an_argument_that_keeps_or_uses_a_history_at_google_is_refused_before_any_call(chat, arguments):
    [key] = arguments.get("extra_body", arguments)
    chat.append(user(), format=FORMAT)

    with pytest.raises(InvalidArgument, match=key):
        chat.send(POLICY, lambda **request: pytest.fail("called"), **arguments)
    with pytest.raises(InvalidArgument, match=key):
        list(chat.stream(POLICY, lambda **request: pytest.fail("called"), stream=True, **arguments))


@pytest.mark.parametrize(
    "arguments",
    [{"store": None}, {"extra_body": {"store": None}}, {"store": True, "extra_body": {"store": False}}],
    ids=str,
)
def test_a_null_does_not_bring_back_googles_default_of_storing(chat, arguments):
    chat.append(user(), format=FORMAT)
    with mock_provider(lambda body: response()) as server, client_for(server) as client:
        chat.send(POLICY, client.interactions.create, **arguments)

    assert server.bodies[0]["store"] is False


@pytest.mark.parametrize("streamed", [False, True])
def test_a_reply_that_the_sdk_continues_is_one_reply_with_the_usage_of_every_request(chat, streamed):
    first = response(user(), says(text("At half ")), status="requires_continuation") | {"continuation_token": "c2ln"}
    replies = iter([first, response(user(), says(text("past nine.")))])
    chat.append(user(), format=FORMAT)
    with (
        mock_provider(lambda body: iter(events_of(FORMAT, next(replies))) if streamed else next(replies)) as server,
        client_for(server) as client,
    ):
        create = client.interactions.create
        list(chat.stream(POLICY, create, stream=True)) if streamed else chat.send(POLICY, create)
    _, *reply = chat.messages()

    assert [(body["store"], body["input"]) for body in server.bodies] == [(False, [user()])] * 2
    assert [(one.text(), one.stop_reason) for one in reply] == [("At half ", None), ("past nine.", "completed")]
    assert reply[-1].usage == Usage(120, 20)


@pytest.mark.parametrize("status", ["incomplete", "failed", "cancelled", "budget_exceeded", "requires_continuation"])
def test_a_call_does_not_run_if_its_reply_did_not_end_well(chat, status):
    chat.append([user(), response(thought(), call(), status=status)], format=FORMAT)

    assert chat.tool_call("t1").status == "void"


def test_signatures_that_google_refuses_are_left_out_from_then_on(chat):
    def provider(body):
        is_refused = any(signature(seed) in json.dumps(body) for seed in ("first", "ran", "call"))
        refusal = {"error": {"code": "invalid_request", "message": "Corrupted thought signature."}}
        return (400, refusal) if is_refused else response()

    chat.append([user(), thought(), CODE, RAN, call(signature=signature("call")), result()], format=FORMAT)
    with mock_provider(provider) as server, client_for(server) as client:
        chat.send(POLICY, client.interactions.create)
        chat.append(user(), format=FORMAT)
        chat.send(POLICY, client.interactions.create)

    _, unsigned, unsealed, later = (body["input"] for body in server.bodies)

    assert unsigned == [user(), CODE, RAN, call(signature=PLACEHOLDER), result()]
    assert unsealed == later[:3] == [user(), call(signature=PLACEHOLDER), result()]


def test_a_response_with_no_steps_keeps_its_ending_and_its_usage():
    [reply] = formats.read(FORMAT, {"status": "incomplete", "usage": {"total_input_tokens": 9}})

    assert (reply.content, reply.stop_reason, reply.usage) == ([], "incomplete", Usage(9))


@pytest.mark.parametrize(("model", "searches"), [("gemini-3-flash", 6), ("gemini-2.5-flash", 1)])
def test_what_has_a_price_of_its_own_is_read_and_added_over_a_streams_requests(model, searches):
    def modalities(**counts):
        return [{"modality": modality, "tokens": tokens} for modality, tokens in counts.items()]

    counts = {
        "total_cached_tokens": 20,
        "input_tokens_by_modality": modalities(text=10, audio=30, image=15, video=5),
        "cached_tokens_by_modality": modalities(audio=12, image=8),
        "output_tokens_by_modality": modalities(image=7, audio=2, video=1),
        "grounding_tool_count": [{"type": "google_search", "count": 3}, {"type": "google_maps", "count": 9}],
    }
    events = events_of(FORMAT, response(usage=counts) | {"model": model, "id": "v1_a"})
    reply = formats.read(FORMAT, events * 2)[-1]

    assert reply.response_id == "v1_a"
    assert reply.usage == Usage(
        120, 20, 40, input_audio_tokens=60, input_image_tokens=30, input_video_tokens=10, cache_audio_read_tokens=24,
        cache_image_read_tokens=16, output_image_tokens=14, output_audio_tokens=4, output_video_tokens=2,
        web_searches=searches,
    )  # fmt: skip


def test_only_the_first_call_of_another_providers_reply_gets_the_placeholder():
    steps = sent([Message("user", "Go."), calls("a", "b"), answer("a"), answer("b")])

    assert [step.get("signature") for step in steps] == [None, PLACEHOLDER, None, None, None]


def test_a_result_gets_the_name_of_its_function():
    nameless = {key: value for key, value in result().items() if key != "name"}

    assert sent(formats.read(FORMAT, [user(), thought(), call(), nameless]))[-1] == result()


@pytest.mark.parametrize("value", [{"schema": {"$ref": "#/Pier"}}, [{"pier": "north"}], 7])
def test_a_result_that_google_would_misread_goes_as_text(value):
    steps = [user(), thought(), call(), result(result=value)]
    messages = formats.read(FORMAT, steps)

    assert json.loads(sent(messages)[-1]["result"]) == value
    assert formats.write(FORMAT, messages) == request(*steps)


@pytest.mark.parametrize(("model", "holder"), [("gemini-3-flash", "function_result"), ("gemini-2.5-pro", "user_input")])
def test_an_outputs_files_follow_it_for_older_models(model, holder):
    last = sent([Message("user", "Go."), calls("a"), answer("a", [png()])], Policy(5000, FORMAT, model=model))[-1]

    assert (last["type"], (last.get("result") or last["content"])[-1]["type"]) == (holder, "image")


def test_a_change_of_the_tools_outlasts_a_cut():
    change = {"type": "system_input", "added_tools": [TIDES]}
    steps = sent([*formats.read(FORMAT, [user(), says(), change, user(), says(), system(), user()]), *task(200)])

    assert change in steps and system() not in steps


@pytest.mark.parametrize("source", ["openai-chat", "openai-responses", "anthropic", "gemini", "bedrock"])
def test_a_functions_definition_is_translated(source):
    window = fit([Message("user", "Hi")], None, format=FORMAT, tools=[recall_tool(source)])

    assert window.request["tools"] == [recall_tool(FORMAT)]


@pytest.mark.parametrize(
    ("tool", "own", "other"),
    [({"type": "google_search"}, FORMAT, "openai-responses"), ({"type": "web_search"}, "openai-responses", FORMAT)],
)
def test_a_tool_that_one_provider_runs_is_refused_for_the_other(tool, own, other):
    assert fit([Message("user", "Hi")], None, format=own, tools=[tool]).request["tools"] == [tool]
    with pytest.raises(InvalidArgument, match="another provider runs"):
        Policy(2000, other, tools=[tool])


@pytest.mark.parametrize("streamed", [False, True])
def test_the_shortest_agent_runs_its_tool_once_and_is_billed_for_both_requests(db, streamed):
    def timetable(pier: str) -> dict:
        """Departures from a pier."""
        piers.append(pier)
        return {"next": "09:30"}

    piers, replies = [], iter([response(thought(), call(), status="requires_action"), response()])
    chat, policy = db.conversation("c"), Policy(2000, FORMAT, model="gemini-3-flash", tools=[timetable])
    chat.append(user())
    with (
        mock_provider(lambda body: iter(events_of(FORMAT, next(replies))) if streamed else next(replies)) as server,
        client_for(server) as client,
    ):
        while chat.run_tools(policy) == "ready":
            create = client.interactions.create
            list(chat.stream(policy, create, stream=True)) if streamed else chat.send(policy, create)

    assert piers == ["north"] and server.bodies[1]["input"][-1] == result(result='{"next":"09:30"}')
    assert [(tool["type"], tool["name"]) for tool in server.bodies[0]["tools"]] == [("function", "timetable")]
    assert [row.usage for row in db.requests()] == [Usage(60, 10)] * 2


def test_a_deferred_function_costs_only_its_short_description():
    tool = TIDES | {"description": prose(300), "short_description": "Tides."}
    shown, deferred = (
        fit([Message("user", "Hi")], None, format=FORMAT, tools=[tool | {"defer_loading": defers}]).tokens
        for defers in (False, True)
    )

    assert deferred < 50 < 300 < shown


def test_a_redaction_leaves_no_signature_and_no_half_of_a_tool_that_google_ran(chat):
    chat.append([user(text("I am on 555-0199.")), thought(text("Hm.")), CODE, RAN, call(), result()], format=FORMAT)
    chat.redact("555-0199")

    assert chat.window(POLICY).request["input"][1:] == [call(signature=PLACEHOLDER), result()]
    assert not [seed for seed in ("first", "ran") if signature(seed) in repr(chat.messages())]


def test_an_image_in_a_thought_is_a_file():
    [message] = formats.read(FORMAT, thought(file(), text("A sketch.")))

    assert [type(part) for part in message.content] == [Reasoning, InlineData]
    assert formats.write(FORMAT, [message]) == request(thought(file(), text("A sketch.")))


def test_sound_in_many_deltas_is_one_file_and_two_images_are_two():
    deltas = [file("audio", "audio/l16", encoded(piece)) for piece in (b"\0\0\0\1", b"\0\0\0\2")] + [file(), file()]
    events = [{"event_type": "step.delta", "index": 0, "delta": delta} for delta in deltas]
    [reply] = formats.read(FORMAT, events)

    assert [part.data for part in reply.content] == [b"\0\0\0\1\0\0\0\2", *[base64.b64decode(PNG)] * 2]


def test_a_signature_counts_only_once_its_step_has_stopped():
    events = events_of(FORMAT, response(thought(text("Hm.")), says()))
    stop = [event["event_type"] for event in events].index("step.stop")

    assert formats.read(FORMAT, events[:stop])[0].content == [Reasoning("Hm.", extra={"$unsigned": True})]
    assert sent(formats.read(FORMAT, [user()]) + formats.read(FORMAT, events[: stop + 1]))[-1] == thought(text("Hm."))


def test_requests_responses_steps_and_events_are_told_from_openais():
    for case in made_up.cases(FORMAT):
        assert recognised(case["request"]) == FORMAT, case["id"]
        if reply := case["response"]:
            assert recognised([case["request"], reply]) == recognised(reply["steps"]) == FORMAT, case["id"]
            assert likely_format(reply) == likely_format(events_of(FORMAT, reply)) == FORMAT, case["id"]


@pytest.mark.parametrize("steps", [[says()], [user(), says()]], ids=["the reply alone", "with the input"])
def test_an_interaction_that_was_fetched_from_google_is_imported_whole(db, tmp_path, steps):
    path = tmp_path / "fetched.json"
    path.write_text(json.dumps(response(*steps) | request(user(), system_instruction="Be brief.")))
    db.import_file(path)
    chat = db.conversation("fetched")

    assert formats.write(FORMAT, chat.messages()) == request(user(), says(), system_instruction="Be brief.")
    assert chat.messages()[-1].usage == Usage(60, 10) and "ferry" not in str(chat.info().metadata)


def test_the_stored_bits_of_older_formats_keep_their_meaning():
    released = "anda openai-chat openai-responses anthropic gemini pydantic-ai langchain bedrock ui-message"

    assert [READY_BITS[name] for name in [*released.split(), FORMAT]] == [2**number for number in range(10)]
