"""Faults that are not mended yet. When one is, its test fails for passing: take the mark off, and move it."""

import pytest

from store import fit, formats
from tests.made_up import anthropic, openai_responses
from tests.made_up.openai_responses import APPROVAL, APPROVAL_REQUEST, says, user
from tests.rules import violations


def known_fault(reason):
    return pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True)


def refusals(format, request, budget=None):
    return violations(format, fit(formats.read(format, request), budget, format=format).request)


@known_fault("A cut can fall between an MCP approval request and its response.")
def test_an_approval_stays_with_its_request():
    request = openai_responses.request(user(), APPROVAL_REQUEST, APPROVAL, says(1))

    assert [budget for budget in range(40, 120) if refusals("openai-responses", request, budget)] == []


@known_fault("An MCP approval request that the user passed over is sent as it is.")
def test_an_undecided_approval_request_is_repaired():
    assert refusals("openai-responses", openai_responses.request(user(), APPROVAL_REQUEST, user("Later."))) == []


@known_fault("An image goes to Anthropic under its stored type, even if its bytes are of another.")
def test_a_png_that_is_stored_as_a_jpeg_is_sent_as_a_png():
    assert refusals("anthropic", anthropic.request(anthropic.user(anthropic.image(media_type="image/jpeg")))) == []


@known_fault("The key is dropped, which means the same to OpenAI.")
def test_null_instructions_come_back():
    request = openai_responses.request(user(), instructions=None)

    assert formats.write("openai-responses", formats.read("openai-responses", request)) == request
