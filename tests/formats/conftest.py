import pytest

from harness.shared import PROVIDERS, lines


@pytest.fixture(params=PROVIDERS)
def provider(request):
    return request.param


@pytest.fixture
def corpus(provider):
    return lines(f"corpus/{provider}.jsonl")
