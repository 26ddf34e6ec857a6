"""The statuses, headers and bounds of the endpoints that accept decisions."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from threading import Event

import pytest

from orderlane.streams.api import backend, limits
from orderlane.streams.api.decision_parser import DecisionParser
from tests.support.api import run_replicas
from tests.support.decisions import build_decision, build_decisions, set_merchant
from tests.support.deployment import wait_until
from tests.support.raw_http import RawConnection, format_chunk, format_request

ASYNC = {"Prefer": "respond-async"}


@pytest.fixture(scope="module")
def quotas():
    return limits.Quotas()


@pytest.fixture(scope="module")
def api(servers, quotas):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "Quotas", lambda: quotas)
        with run_replicas(servers, 1) as api:
            yield api


@pytest.fixture(autouse=True)
def assert_quotas_are_released(api, quotas):
    yield
    wait_until(lambda: not any(quota.in_use for quota in vars(quotas).values()), 30)
    assert not any(quota._usage for quota in vars(quotas).values())


def assert_problem(response, expected_status, expected_reason):
    problem = response.json()
    assert (response.status_code, problem["reason"]) == (expected_status, expected_reason), problem
    assert response.headers["Content-Type"] == "application/problem+json"
    assert problem["status"] == expected_status
    assert ("Retry-After" in response.headers) == (expected_status == 429)
    return problem


def start_post(api, token, body=b"", **headers):
    request = format_request(
        "POST", "/v1/decisions", body, authorization=f"Bearer {token}", **headers
    )
    return RawConnection(api.url, request)


def test_status_follows_the_outcome_and_a_duplicate_repeats_it(api):
    def build_step(action, order_id="status", **fields):
        return build_decision(action, order_id, "statuses", **fields)

    accept = build_step("F-MERCHANT-ACCEPT")
    rows = (
        (set_merchant(1, lane="statuses"), 200, None),
        (build_step("F-SUBMIT"), 200, None),
        (build_step("F-SUBMIT"), 409, "order_exists"),
        (build_step("F-PREPARE"), 409, "illegal_transition"),
        (accept, 200, None),
        (build_step("F-PREPARE", expected_version=1), 409, "stale"),
        (build_step("F-PREPARE", merchant_id="other"), 409, "wrong_merchant"),
        (build_step("F-PREPARE", expires_at="2020-01-01T00:00:00Z"), 409, "expired"),
        (build_step("F-PREPARE", "second"), 404, "unknown_order"),
        (build_step("F-SUBMIT", "second"), 200, None),
        (build_step("F-MERCHANT-ACCEPT", "second"), 409, "merchant_full"),
    )
    # By the second pass, the state would give most of the decisions another outcome.
    for is_duplicate in False, True:
        for decision, expected_status, expected_reason in rows:
            response = api.submit(decision)
            assert response.status_code == expected_status, response.text
            outcome = response.json()
            if expected_reason:
                outcome = assert_problem(response, expected_status, expected_reason)["outcome"]
            assert outcome["operation_id"] == decision["operation_id"]
            assert outcome["duplicate"] == is_duplicate
            assert response.headers["Cache-Control"] == "no-store"
    assert_problem(api.submit(accept | {"order_id": "second"}), 422, "operation_conflict")


def test_malformed_decision_does_not_consume_its_id(api):
    decision = build_decision("F-SUBMIT", "malformed")
    problem = assert_problem(api.submit(decision | {"tip": 1.5, "currency": "€"}), 400, "malformed")
    assert {error["pointer"] for error in problem["errors"]} == {"/tip", "/currency"}
    for action in "RESUME", "CONFIGURE", "END-WAIT":
        assert_problem(api.submit(decision | {"action": action}), 400, "malformed")
    assert_problem(api.submit(decision | {"tenant": "other"}), 403, "not_allowed")
    outcome = api.submit(decision).json()
    assert (outcome["status"], outcome["duplicate"]) == ("applied", False)


def test_idempotency_key_stands_for_the_operation_id(api):
    decision = build_decision("F-SUBMIT", "key", operation_id=None)
    responses = [
        api.submit(decision, headers={"Idempotency-Key": '"key 1"'}),
        api.submit(decision, headers={"Idempotency-Key": "key 1"}),
        api.submit(decision | {"operation_id": "key 1"}),
    ]
    results = [(item.json()["operation_id"], item.json()["duplicate"]) for item in responses]
    assert results == [("key 1", False), ("key 1", True), ("key 1", True)]
    assert_problem(api.submit(decision), 400, "malformed")


def test_pending_decision_has_a_location_and_a_retry_gets_its_outcome(api):
    lane, token = "東京/1 a", api.create_token("merchant", "m", lane="東京/1 a")
    submit, accept, prepare = build_decisions(
        ["F-SUBMIT", "F-MERCHANT-ACCEPT", "F-PREPARE"], "o", lane
    )
    prepare |= {"operation_id": "prepare/1?%", "wait_seconds": 600}
    assert api.submit(submit).status_code == 200
    response = api.submit(prepare, token, ASYNC)
    assert response.status_code == 202
    assert response.json()["status"] in ("undecided", "waiting")
    assert response.json()["operation_id"] == "prepare/1?%"
    location = response.headers["Location"]
    wait_until(lambda: api.get(location, token).json()["status"] == "waiting")
    assert api.submit([prepare], token, ASYNC).status_code == 202
    with ThreadPoolExecutor(1) as pool:
        retry = pool.submit(api.submit, prepare, token, {"Prefer": "wait=60"})
        assert api.submit(accept, token).status_code == 200
        assert (retry.result().status_code, retry.result().json()["state"]) == (200, "preparing")
    assert api.get(location, token).json()["status"] == "applied"


def test_batch_applies_in_order_or_not_at_all(api):
    actions = ["F-SUBMIT", "F-MERCHANT-ACCEPT", "F-PREPARE", "F-READY"]
    decisions = [
        build_decision(action, f"batch-{index}", f"lane-{index % 7}")
        for action in actions
        for index in range(250)
    ]
    problem = assert_problem(api.submit([*decisions[:999], {"lane": "l"}]), 400, "malformed")
    assert {error["pointer"] for error in problem["errors"]} >= {"/999/operation_id", "/999/action"}
    assert_problem(api.submit([*decisions, decisions[0]]), 413, "too_large")
    response = api.submit(decisions, headers={"Prefer": "wait=60"})
    assert response.status_code == 200
    assert [
        (item["operation_id"], item["status"], item["duplicate"]) for item in response.json()
    ] == [(decision["operation_id"], "applied", False) for decision in decisions]
    first = build_decision("F-SUBMIT", "repeated")
    response = api.submit([first, first, first | {"tip": 1}, first | {"lane": "other"}])
    assert [(item["reason"], item["duplicate"]) for item in response.json()] == [
        (None, False),
        (None, True),
        ("operation_conflict", False),
        (None, False),
    ]
    assert api.submit([]).json() == []


def test_browser_can_call_from_any_origin(api):
    headers = {"Origin": "null", "Access-Control-Request-Method": "POST"}
    requested_headers = "authorization, content-type, idempotency-key, prefer, last-event-id"
    headers["Access-Control-Request-Headers"] = requested_headers
    preflight = api.http.options("/v1/decisions", headers=headers)
    assert preflight.is_success
    assert preflight.headers["Access-Control-Allow-Headers"] == requested_headers
    response = api.http.post("/v1/decisions", headers={"Origin": "null"})
    assert (response.status_code, response.headers["Access-Control-Allow-Origin"]) == (401, "*")
    assert response.headers["Access-Control-Expose-Headers"] == "Location, Retry-After"
    assert "Access-Control-Allow-Credentials" not in response.headers


def test_unknown_route_is_a_problem(api):
    assert_problem(api.get("/v1/decisions/"), 404, "no_endpoint")
    assert_problem(response := api.get("/v1/decisions"), 405, "no_endpoint")
    assert response.headers["Allow"] == "POST"
    assert response.json()["detail"].endswith("It allows POST.")
    assert api.request("HEAD", "/v1/events").status_code == 405


def test_oversized_body_is_rejected_before_it_ends(api):
    for token, max_bytes in (
        (api.create_token(), limits.MAX_BODY_BYTES),
        (api.create_token("merchant", "m"), limits.MAX_PARTY_BODY_BYTES),
    ):
        body = b"[]".ljust(max_bytes)
        assert api.request("POST", "/v1/decisions/batch", token, content=body).json() == []
        response = api.request("POST", "/v1/decisions/batch", token, content=body + b" ")
        assert_problem(response, 413, "too_large")
        for connection in (
            start_post(api, token, content_length=max_bytes + 1),
            start_post(api, token, content_length=10**15, expect="100-continue"),
            start_post(api, token, format_chunk(body + b" "), transfer_encoding="chunked"),
        ):
            with connection:
                assert connection.read_response().status == 413
    for depth in 40, 10**6:
        response = api.request("POST", "/v1/decisions", content="[" * depth + "]" * depth)
        assert_problem(response, 413, "too_large")


def test_incomplete_body_releases_its_quotas(api, quotas, monkeypatch):
    token = api.create_token("merchant", "m")
    with start_post(api, token, b"{", content_length=2):
        wait_until(lambda: quotas.body_bytes.in_use == 1)
    wait_until(lambda: quotas.body_bytes.in_use == 0)
    # The timeout also applies from a connection's start to its first headers, so patch after those.
    with RawConnection(api.url, format_request("GET", "/healthz")) as connection:
        connection.read_response()
        monkeypatch.setattr(limits, "READ_TIMEOUT_SECONDS", 0.2)
        headers = {"authorization": f"Bearer {token}", "content_length": 2}
        connection.send(format_request("POST", "/v1/decisions", b"{", **headers))
        assert connection.read_response().status == 408
        assert connection.read_until_closed() == b""


def test_server_responds_while_it_parses_a_large_body(api, monkeypatch):
    started, release, parse_batch = Event(), Event(), DecisionParser.parse_batch

    def parse_when_released(parser, body):
        started.set()
        assert release.wait(30)
        return parse_batch(parser, body)

    monkeypatch.setattr(DecisionParser, "parse_batch", parse_when_released)
    body = b"[]".ljust(limits.MAX_INLINE_BODY_BYTES + 1)
    with ThreadPoolExecutor(1) as pool:
        batch = pool.submit(api.request, "POST", "/v1/decisions/batch", content=body)
        assert started.wait(30)
        assert api.submit(set_merchant(5, "concurrent")).status_code == 200
        release.set()
        assert batch.result().status_code == 200


@pytest.mark.parametrize("name", ["requests", "decisions", "body_bytes"])
def test_waiting_requests_are_bounded_for_each_party_and_in_total(api, quotas, monkeypatch, name):
    quota, connections = getattr(quotas, name), []
    tokens = {party: api.create_token("merchant", party) for party in "ab"}
    for party in tokens:
        order = build_decision("F-SUBMIT", f"{name}-{party}", merchant_id=party)
        assert api.submit(order).status_code == 200
    amount = 1000 if name == "body_bytes" else 1
    monkeypatch.setattr(quota, "party_limit", amount)
    monkeypatch.setattr(quota, "limit", 2 * amount)

    with ExitStack() as stack:
        for party, token in tokens.items():
            decision = build_decision("F-PREPARE", f"{name}-{party}", wait_seconds=600)
            body = json.dumps(decision).encode().ljust(1000)
            connections.append(stack.enter_context(start_post(api, token, body, prefer="wait=60")))
            wait_until(lambda: quotas.decisions.in_use == len(connections))
            rejected_decision = set_merchant(5, party, operation_id=f"rejected-{name}")
            problem = assert_problem(api.submit(rejected_decision, token), 429, "too_many")
            assert problem["detail"].startswith("The limit is")
        problem = assert_problem(api.submit(set_merchant(5)), 429, "too_many")
        assert problem["detail"].startswith("The server has too many")
        assert api.http.get("/healthz").status_code == 200
        api.ns.send([build_decision("F-MERCHANT-ACCEPT", f"{name}-{party}") for party in tokens])
        assert [connection.read_response().status for connection in connections] == [200, 200]
    outcome = api.submit(rejected_decision, token).json()
    assert (outcome["status"], outcome["duplicate"]) == ("applied", False)


def test_tenant_at_its_limit_does_not_block_another_tenant(api, quotas, monkeypatch):
    monkeypatch.setattr(quotas.streams, "tenant_limit", 1)
    with api.open_events(), api.open_events(api.create_token(tenant="other")):
        for token in api.create_token("reader"), api.create_token("courier", "c"):
            problem = assert_problem(api.get("/v1/events", token), 429, "too_many")
            assert problem["detail"] == "The tenant's limit is 1 open event streams."


def test_streams_and_reads_are_bounded_for_each_party(api, quotas, monkeypatch):
    token = api.create_token("courier", "c")
    monkeypatch.setattr(quotas.streams, "party_limit", 1)
    monkeypatch.setattr(quotas.queries, "party_limit", 0)
    with api.open_events(token), api.open_events(api.create_token("courier", "other")):
        assert_problem(api.get("/v1/events", token), 429, "too_many")
    assert_problem(api.get("/v1/orders", token), 429, "too_many")
    assert api.get("/v1/orders").status_code == 200
