import pytest

from harness.shared import APIS


@pytest.fixture(params=APIS)
def provider(request):
    return request.param


@pytest.fixture
def corpus(provider, traffic):
    cases = traffic.cases(provider)
    assert cases
    return cases
