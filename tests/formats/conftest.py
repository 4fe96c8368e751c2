import pytest

from harness.shared import PROVIDERS


@pytest.fixture(params=PROVIDERS)
def provider(request):
    return request.param


@pytest.fixture
def corpus(provider, traffic):
    cases = traffic.cases(provider)
    assert cases
    return cases
