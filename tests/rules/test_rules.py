"""Each rule can fire, and none fires on what a provider accepts."""

import pytest

from harness.shared import UNRECORDED, lines, shared_violations
from tests import made_up, rules
from tests.made_up.runs import runs
from tests.rules import RULEBOOKS, violations
from tests.rules.refused import REFUSED

CHECKED_TWICE = [format for format in RULEBOOKS if format != UNRECORDED]
each_refused = pytest.mark.parametrize(
    ("format", "name"), [(format, name) for format, by_rule in REFUSED.items() for name in by_rule]
)


def broken(format, request):
    return {name for name, _ in RULEBOOKS[format].broken_by(request)}


@each_refused
def test_a_request_with_one_fault_breaks_that_rule_and_no_other(format, name):
    requests = REFUSED[format][name]

    assert requests and [broken(format, request) for request in requests] == [{name}] * len(requests)


@pytest.mark.parametrize("format", RULEBOOKS)
def test_every_rule_has_a_request_that_breaks_it(format):
    assert REFUSED[format].keys() == RULEBOOKS[format].rules.keys()


@pytest.mark.parametrize("format", RULEBOOKS)
@pytest.mark.parametrize("entries", [7, [7], [[]]])
def test_what_is_no_request_is_malformed(format, entries):
    assert "malformed" in broken(format, dict.fromkeys(["messages", "input", "contents"], entries))


@pytest.mark.parametrize("provider", RULEBOOKS)
def test_of_the_made_up_requests_only_the_broken_ones_are_refused(provider):
    refused = [case["id"] for case in made_up.cases(provider) if broken(provider, case["request"])]

    assert refused == [case["id"] for case in made_up.cases(provider, ["broken"])]


def test_the_made_up_runs_are_accepted():
    assert [broken("openai-chat", run) for run in runs()] == [set()] * 10


@pytest.mark.parametrize("file", [*CHECKED_TWICE, "compatible", "tokens", "rejected"])
def test_both_checks_refuse_the_same_recorded_requests(file):
    cases = [(case["id"], case.get("format", file), case["request"]) for case in lines(f"corpus/{file}.jsonl")]
    ours, theirs = ([id for id, *asked in cases if check(*asked)] for check in (broken, shared_violations))

    assert cases and ours == theirs


@pytest.mark.parametrize("provider", CHECKED_TWICE)
def test_both_checks_refuse_the_same_made_up_requests(provider):
    refused = [case["id"] for case in made_up.cases(provider) if shared_violations(provider, case["request"])]

    assert refused == [case["id"] for case in made_up.cases(provider, ["broken"])]


@pytest.mark.parametrize(("present", "ci", "asked"), [(False, "", False), (True, "", True), (False, "true", True)])
def test_the_shared_check_is_added_where_it_is_present_and_always_under_ci(monkeypatch, tmp_path, present, ci, asked):
    if present:
        (tmp_path / "provider_rules.py").touch()
    monkeypatch.setattr(rules, "SHARED", tmp_path)
    monkeypatch.setattr(rules, "shared_violations", lambda format, request: ["theirs"])
    monkeypatch.setenv("CI", ci)

    assert violations("gemini", {"contents": []}) == ["there_is_a_turn: {'contents': []}", *["theirs"] * asked]
