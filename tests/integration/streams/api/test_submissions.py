"""Each request gets the outcome of its own decision, and a slow query is cancelled."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import text

from orderlane import streams
from orderlane.schemas.errors import UnavailableError
from orderlane.streams.api import backend, submissions
from orderlane.streams.api.callers import Caller
from orderlane.streams.api.problems import Problem
from tests.support.api import run_api_thread
from tests.support.api_backends import run_api_with_backend
from tests.support.decisions import build_decision, find_lane_for_partition
from tests.support.deployment import Deployment, wait_until
from tests.support.event_streams import open_event_stream
from tests.support.lifecycles import HIRE, install_lifecycle_text
from tests.support.matrix.rule_failure import FAILURE_TRIGGER, inject_rule_failure

LONG_WAIT = {"Prefer": "wait=60"}


@pytest.fixture(scope="module")
def api(servers):
    with Deployment(servers) as ns:
        ns.init()
        with ns.run_worker_thread(), run_api_with_backend(ns) as api:
            yield api
            assert api.backend.submitter._waiters == {}


@pytest.fixture
def submit_async(api):
    with ThreadPoolExecutor(8) as pool:
        yield lambda decision: pool.submit(api.submit, decision, headers=LONG_WAIT)


def wait_for_outcomes(api, decision, count):
    def count_outcomes():
        return sum(item.operation_id == decision["operation_id"] for item in api.ns.read_outcomes())

    wait_until(lambda: count_outcomes() == count)


def summarize_response(response):
    outcome = response.json().get("outcome") or response.json()
    return response.status_code, outcome["status"], outcome["duplicate"]


def test_a_waiting_operation_and_its_duplicates_get_the_final_outcome(api, submit_async):
    waiting = build_decision("F-MERCHANT-ACCEPT", "late", wait_seconds=600)
    original = submit_async(waiting)
    wait_for_outcomes(api, waiting, 1)
    duplicate, batch = submit_async(waiting), submit_async([waiting, waiting])
    wait_for_outcomes(api, waiting, 4)

    # None of these outcomes ends the wait, although each has the same operation id.
    conflict = api.submit(waiting | {"action": "F-PREPARE"}, headers=LONG_WAIT)
    same_id = build_decision("F-SUBMIT", "late", operation_id=waiting["operation_id"])
    other_lane = api.submit(same_id | {"lane": "nord"}, headers=LONG_WAIT)
    other_tenant = api.submit(same_id, api.create_token(tenant="other"), LONG_WAIT)
    api.submit(build_decision("F-SUBMIT", "late"))

    assert [item.status_code for item in (conflict, other_lane, other_tenant)] == [422, 200, 200]
    assert summarize_response(original.result()) == (200, "applied", False)
    assert summarize_response(duplicate.result()) == (200, "applied", True)
    for outcome in duplicate.result().json(), *batch.result().json():
        assert outcome == original.result().json() | {"duplicate": True}


def test_concurrent_requests_with_one_id_each_get_their_own_outcome(api, submit_async):
    conflicting = [build_decision("F-SUBMIT", f"c{index}", operation_id="x") for index in range(6)]
    lanes = [find_lane_for_partition(index % 2, prefix=f"lane{index}") for index in range(4)]
    independent = [build_decision("F-SUBMIT", lane=lane, operation_id="x") for lane in lanes]

    responses = [future.result() for future in list(map(submit_async, conflicting + independent))]

    assert sorted(response.status_code for response in responses[:6]) == [200, *[422] * 5]
    [applied_index] = [index for index in range(6) if responses[index].status_code == 200]
    assert responses[applied_index].json()["order_id"] == f"c{applied_index}"
    assert [response.json()["lane"] for response in responses[6:]] == lanes
    assert {summarize_response(item) for item in responses[6:]} == {(200, "applied", False)}


def test_an_outcome_that_precedes_the_acknowledgement_is_matched(api, submit_async, monkeypatch):
    submitter, decision = api.backend.submitter, build_decision("F-SUBMIT", "early")
    send_group = submitter._send_group

    def send_and_wait_for_outcome(group):
        positions = send_group(group)
        wait_until(lambda: group[0]._early_outcomes)
        return positions

    monkeypatch.setattr(submissions, "ACKNOWLEDGEMENT_SECONDS", 60)
    monkeypatch.setattr(submitter, "_send_group", send_and_wait_for_outcome)

    assert summarize_response(submit_async(decision).result()) == (200, "applied", False)


def test_a_parked_operation_and_its_duplicate_get_202(api, monkeypatch):
    inject_rule_failure(monkeypatch.setattr, {"default"})
    decision = build_decision("F-SUBMIT", "parked", **FAILURE_TRIGGER)

    responses = [api.submit(decision, headers=LONG_WAIT) for _ in range(2)]

    expected = [(202, "parked", False), (202, "parked", True)]
    assert list(map(summarize_response, responses)) == expected
    assert responses[0].headers["location"].endswith(f"/operations/{decision['operation_id']}")


def test_a_new_lifecycle_needs_no_restart(api, tmp_path):
    decision = build_decision("F-SUBMIT", "bike", lifecycle="bike-hire") | {"action": "ASK"}
    assert api.submit(decision).status_code == 400

    install_lifecycle_text(api.ns, HIRE, tmp_path)

    wait_until(lambda: api.submit(decision, headers=LONG_WAIT).status_code == 200)


def test_postgresql_cancels_a_query_that_exceeds_the_timeout(api, monkeypatch):
    monkeypatch.setattr(backend, "QUERY_TIMEOUT_SECONDS", 1)
    statement, caller = "SELECT pg_sleep(600)", Caller("default", "reader", None, None, 0)
    query = api.backend.run_query(caller, lambda connection: connection.execute(text(statement)))

    with pytest.raises((Problem, UnavailableError)):
        asyncio.run(query)

    activity = "SELECT 1 FROM pg_stat_activity WHERE query = %s AND state = 'active'"
    wait_until(lambda: not api.ns.execute_sql(activity, statement))


@pytest.mark.slow
def test_a_namespace_at_outcome_version_1_accepts_parties_after_its_upgrade(empty_ns):
    ns = empty_ns
    streams.init(2, outcome_version=1, settings=ns.settings)
    ns.partitions = range(2)
    with ns.run_worker_thread(), run_api_thread(ns) as api, open_event_stream(api) as reader:
        outcome = api.submit(build_decision("F-SUBMIT"), headers=LONG_WAIT).json()
        assert (outcome["status"], outcome["postings"]) == ("applied", None)
        assert reader.read_events(1) == [outcome]
        decision, token = build_decision("F-MERCHANT-ACCEPT"), api.create_token("merchant", "m")
        rejection = api.submit(decision, token)
        assert (rejection.status_code, "--outcome-version" in rejection.text) == (400, True)

        streams.init(outcome_version=2, settings=ns.settings)

        wait_until(lambda: api.submit(decision, token, LONG_WAIT).status_code == 200)
