"""Each role's access to each endpoint, through two replicas that serve requests alternately."""

# ruff: noqa: E501

import itertools
import json
import logging
import re
import subprocess
from contextlib import ExitStack

import pytest

from orderlane.streams.api import events
from orderlane.streams.api.app import ENDPOINTS
from orderlane.streams.api.callers import PARTY_ROLES, Caller
from tests.support.api import SECRET, run_replicas
from tests.support.command_line import assert_command_fails
from tests.support.decisions import (
    build_charge,
    build_decision,
    find_lane_for_partition,
    set_courier,
    set_merchant,
)
from tests.support.delivery_orders import ACCEPTED, build_delivery_decisions
from tests.support.deployment import ORDERLANE, wait_until
from tests.support.matrix.row_corruption import corrupt_lanes

# The lanes share a partition, so that their events have one order.
LANE, OTHER_LANE = (find_lane_for_partition(0, prefix=prefix) for prefix in ("own", "other"))
PERIOD = {"from": "2020-01-01", "to": "2100-01-01"}
ROLES = ("service", "lane_service", "reader", "merchant", "courier", "customer")
OWNERSHIPS = ("own", "other_party", "other_lane", "other_tenant", "missing")

# A row has the status for each of OWNERSHIPS. "---" is a 200 whose body omits the resource.
READ_TENANT = "200 200 200 404 404"
READ_LANE = "200 200 404 404 404"
READ_OWN = "200 404 404 404 404"
READ_NOTHING = "404 404 404 404 404"
SEND_TENANT = "200 200 200 404 404"
SEND_LANE = "200 200 403 404 404"
SEND_OWN = "200 404 403 404 404"
SEND_NOTHING = "403 403 403 403 403"
# A capacity decision creates a missing party, and names its tenant and party explicitly.
SET_TENANT = "200 200 200 403 200"
SET_LANE = "200 200 403 403 200"
SET_OWN = "200 403 403 403 403"
LIST_TENANT = "200 200 200 --- ---"
LIST_LANE = "200 200 404 --- ---"
LIST_OWN = "200 --- 404 --- ---"
STREAM_LANE = "200 200 --- --- ---"
STREAM_OWN = "200 --- --- --- ---"

# fmt: off
ACCESS_TABLE = {
    #                          service      lane_service reader        merchant      courier       customer
    "get_order":              (READ_TENANT, READ_LANE,   READ_TENANT,  READ_OWN,     READ_OWN,     READ_OWN),
    "get_operation":          (READ_TENANT, READ_LANE,   READ_TENANT,  READ_OWN,     READ_OWN,     READ_OWN),
    "get_merchant":           (READ_TENANT, READ_LANE,   READ_TENANT,  READ_OWN,     READ_NOTHING, READ_NOTHING),
    "get_merchant_statement": (READ_TENANT, READ_LANE,   READ_TENANT,  READ_OWN,     READ_NOTHING, READ_NOTHING),
    "get_courier":            (READ_TENANT, READ_LANE,   READ_TENANT,  READ_NOTHING, READ_OWN,     READ_NOTHING),
    "get_courier_statement":  (READ_TENANT, READ_LANE,   READ_TENANT,  READ_NOTHING, READ_OWN,     READ_NOTHING),
    "list_orders":            (LIST_TENANT, LIST_LANE,   LIST_TENANT,  LIST_OWN,     LIST_OWN,     LIST_OWN),
    "stream_events":          (LIST_TENANT, STREAM_LANE, LIST_TENANT,  STREAM_OWN,   STREAM_OWN,   STREAM_OWN),
    "ACCEPT-ORDER":           (SEND_TENANT, SEND_LANE,   SEND_NOTHING, SEND_OWN,     SEND_NOTHING, SEND_NOTHING),
    "ACCEPT-OFFER":           (SEND_TENANT, SEND_LANE,   SEND_NOTHING, SEND_NOTHING, SEND_OWN,     SEND_NOTHING),
    "CANCEL-BY-CUSTOMER":     (SEND_TENANT, SEND_LANE,   SEND_NOTHING, SEND_NOTHING, SEND_NOTHING, SEND_OWN),
    "CANCEL-BY-PLATFORM":     (SEND_TENANT, SEND_LANE,   SEND_NOTHING, SEND_NOTHING, SEND_NOTHING, SEND_NOTHING),
    "SET-MERCHANT":           (SET_TENANT,  SET_LANE,    SEND_NOTHING, SET_OWN,      SEND_NOTHING, SEND_NOTHING),
    "SET-COURIER":            (SET_TENANT,  SET_LANE,    SEND_NOTHING, SEND_NOTHING, SET_OWN,      SEND_NOTHING),
}
# fmt: on
ENDPOINTS_BY_NAME = {endpoint.handle.__name__: endpoint for endpoint in ENDPOINTS}
OFFERED = [*ACCEPTED, "ALLOCATE"]
OWN_ACTIONS = {
    "merchant": "CANCEL-BY-MERCHANT",
    "courier": "ACCEPT-OFFER",
    "customer": "CANCEL-BY-CUSTOMER",
}

_tenant_counter = itertools.count()


@pytest.fixture(scope="module")
def api(servers):
    with run_replicas(servers, 2) as api:
        yield api


class Scenario:
    """Two new tenants. The callers belong to the first, and its own parties' ids recur in both."""

    def __init__(self, api):
        self.api, self.tenant = api, f"tenant-{next(_tenant_counter)}"
        self.tokens = {role: self.create_token(role) for role in ROLES}
        for ownership in OWNERSHIPS[:-1]:
            lane, name = self.get_lane(ownership), self.get_party_name(ownership)
            decisions = [
                set_courier(courier_id="courier-own", lane=lane),
                set_courier(courier_id=f"courier-{name}", lane=lane),
                set_merchant(1000, f"merchant-{name}", lane),
            ]
            self.apply_decisions(decisions, ownership)

    def get_tenant(self, ownership):
        return f"other-{self.tenant}" if ownership == "other_tenant" else self.tenant

    def get_lane(self, ownership):
        return OTHER_LANE if ownership == "other_lane" else LANE

    def get_party_name(self, ownership):
        return "own" if ownership == "other_lane" else ownership

    def create_token(self, role, ownership="own", name="own"):
        subject = f"{role}-{name}" if role in PARTY_ROLES else None
        lane = self.get_lane(ownership) if subject or role == "lane_service" else None
        tenant = self.get_tenant(ownership)
        return self.api.create_token(role.removeprefix("lane_"), subject, tenant=tenant, lane=lane)

    def build_order(self, actions, order_id, ownership="own", **terms):
        name = ownership if ownership == "other_party" else "own"
        terms |= {f"{role}_id": f"{role}-{name}" for role in PARTY_ROLES}
        return build_delivery_decisions(actions, order_id, self.get_lane(ownership), **terms)

    def apply_decisions(self, decisions, ownership="own"):
        response = self.api.submit(decisions, self.create_token("service", ownership))
        assert response.status_code == 200, response.text
        assert [item["status"] for item in response.json()] == ["applied"] * len(decisions)


def assert_matches_table(request_name, get_result):
    """`get_result(role, ownership)` performs the request of one cell."""
    actual_rows = {
        role: " ".join(str(get_result(role, ownership)) for ownership in OWNERSHIPS)
        for role in ROLES
    }
    assert actual_rows == dict(zip(ROLES, ACCESS_TABLE[request_name], strict=True))


@pytest.fixture(scope="module")
def scenario(api):
    """Each ownership has an order of that name, and an operation from each of its parties."""
    scenario = Scenario(api)
    for ownership in OWNERSHIPS[:-1]:
        scenario.apply_decisions(scenario.build_order(OFFERED, ownership, ownership), ownership)
        name = ownership if ownership == "other_party" else "own"
        for role in "service", *PARTY_ROLES:
            action = OWN_ACTIONS.get(role, "ACCEPT-OFFER")
            fields = {"operation_id": ownership, "expected_version": 1}
            decision = build_decision(action, ownership, scenario.get_lane(ownership), **fields)
            response = api.submit(decision, scenario.create_token(role, ownership, name))
            assert response.json()["reason"] == "stale"
    return scenario


def test_table_has_every_endpoint():
    assert ENDPOINTS_BY_NAME.keys() - ACCESS_TABLE.keys() == {"submit_decision", "submit_batch"}


@pytest.mark.parametrize("name", [name for name in ACCESS_TABLE if name.startswith("get_")])
def test_read_access(api, scenario, name):
    not_found_bodies = set()

    def get_status(role, ownership):
        party_name = scenario.get_party_name(ownership)
        path = ENDPOINTS_BY_NAME[name].path.format(
            lane=scenario.get_lane(ownership),
            order_id=ownership,
            operation_id=ownership,
            merchant_id=f"merchant-{party_name}",
            courier_id=f"courier-{party_name}",
        )
        response = api.get(path, scenario.tokens[role], **PERIOD if "statement" in name else {})
        if response.status_code == 404:
            not_found_bodies.add(response.content)
        return response.status_code

    assert_matches_table(name, get_status)
    assert len(not_found_bodies) == 1


def test_list_access(api, scenario):
    def get_result(role, ownership):
        response = api.get("/v1/orders", scenario.tokens[role], lane=scenario.get_lane(ownership))
        if response.status_code != 200:
            return response.status_code
        return (
            200 if ownership in [item["order_id"] for item in response.json()["items"]] else "---"
        )

    assert_matches_table("list_orders", get_result)
    for role in PARTY_ROLES:
        items = api.get("/v1/orders", scenario.tokens[role]).json()["items"]
        assert [item["order_id"] for item in items] == ["own"]


def test_event_access(api, scenario):
    with ExitStack() as stack:
        tokens = scenario.tokens.items()
        streams = {role: stack.enter_context(api.open_events(token)) for role, token in tokens}
        for ownership in reversed(OWNERSHIPS[:-1]):
            update = build_decision("START-COOKING", ownership, scenario.get_lane(ownership))
            scenario.apply_decisions([update], ownership)
        order_ids = {role: set() for role in ROLES}
        for role, stream in streams.items():
            while "own" not in order_ids[role]:
                event = next(stream)
                if event["action"] == "START-COOKING":
                    order_ids[role].add(event["order_id"])
    assert_matches_table(
        "stream_events", lambda role, name: 200 if name in order_ids[role] else "---"
    )
    assert api.get("/v1/events", scenario.tokens["merchant"], lane=OTHER_LANE).status_code == 403


@pytest.mark.parametrize(
    "is_batch", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["single", "batch"]
)
def test_decision_access(api, is_batch):
    scenario, applied_cells = Scenario(api), set()
    actions = [name for name in ACCESS_TABLE if name.isupper()]
    for ownership in OWNERSHIPS[:-1]:
        decisions = []
        for action, role in itertools.product(actions, ROLES):
            steps = OFFERED if action == "ACCEPT-OFFER" else ["PLACE-ORDER"]
            decisions += scenario.build_order(steps, f"{action} {role} {ownership}", ownership)
        scenario.apply_decisions(decisions, ownership)

    def submit_action(action, role, ownership):
        cell = f"{action} {role} {ownership}"
        fields = {"operation_id": cell, "metadata": {"cell": cell}}
        decision = build_decision(action, cell, scenario.get_lane(ownership), **fields)
        if action.startswith("SET-"):
            party = action.removeprefix("SET-").lower()
            decision[f"{party}_id"] = f"{party}-{scenario.get_party_name(ownership)}"
            decision |= {"order_id": None, "capacity": 99, "tenant": scenario.get_tenant(ownership)}
        response = api.submit([decision] if is_batch else decision, scenario.tokens[role])
        status = response.status_code
        if is_batch and status == 200:
            status = {None: 200, "unknown_order": 404}[response.json()[0]["reason"]]
        if status == 200:
            applied_cells.add(cell)
        return status

    for action in actions:
        assert_matches_table(action, lambda *cell, action=action: submit_action(action, *cell))
    assert applied_cells == {
        outcome.metadata["cell"]
        for outcome in api.ns.read_outcomes()
        if outcome.tenant.endswith(scenario.tenant)
        and outcome.status == "applied"
        and outcome.metadata
    }


def test_customer_may_not_cancel_after_acceptance(api, scenario):
    response = api.submit(
        build_decision("CANCEL-BY-CUSTOMER", "own", LANE), scenario.tokens["customer"]
    )
    assert (response.status_code, response.json()["reason"]) == (403, "not_allowed")
    assert response.json()["outcome"]["status"] == "rejected"


def test_every_endpoint_needs_a_valid_token(api, scenario):
    valid_token = scenario.tokens["service"]
    unsigned_token = f"eyJhbGciOiJub25lIn0.{valid_token.split('.')[1]}."
    for endpoint in ENDPOINTS:
        url = re.sub(r"\{\w+\}", "own", endpoint.path)
        for authorization in (
            "",
            f"Basic {valid_token}",
            f"Bearer {unsigned_token}",
            f"Bearer {api.create_token(secret=SECRET.upper())}",
        ):
            response = api.http.request(
                endpoint.method, url, headers={"Authorization": authorization}
            )
            assert (response.status_code, response.json()["reason"]) == (401, "invalid_token")
            assert response.headers["WWW-Authenticate"] == "Bearer"
        with api.http.stream(
            endpoint.method, url, params={"access_token": valid_token}
        ) as response:
            assert response.status_code == (200 if url == "/v1/events" else 401)
    assert [api.http.get(path).status_code for path in ("/healthz", "/openapi.json")] == [200, 200]


def test_tokens_are_not_logged(api, scenario, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG)
    token = scenario.tokens["merchant"]
    with api.http.stream("GET", "/v1/events", params={"access_token": token}) as response:
        assert response.status_code == 200
    monkeypatch.setattr(events, "EventFilter", None)  # Causes an internal error.
    responses = [
        api.http.get("/v1/events", params={"access_token": token}),
        api.http.get("/v1/events", params={"access_token": f"{token}x"}),
        api.http.get("/v1/unknown", params={"access_token": token}),
        api.get("/v1/orders", token, access_token=token),
    ]
    assert [response.status_code for response in responses] == [500, 401, 404, 400]
    assert "NoneType" not in responses[0].text
    # The test's own client logs its URLs.
    records = [record for record in caplog.records if not record.name.startswith("http")]
    server_log = "\n".join(map(logging.Formatter().format, records))
    assert "request stream_events failed" in server_log
    for text in server_log, *(response.text for response in responses):
        assert token.split(".")[2] not in text


def test_party_cannot_consume_or_read_another_callers_operation_id(api):
    scenario = Scenario(api)
    stored_id = Caller("", "merchant", LANE, "merchant-own", 0).to_stored_id("shared")
    other_token = scenario.create_token("merchant", name="other_party")
    tokens = [other_token, scenario.tokens["merchant"], scenario.tokens["service"]]
    for operation_id in stored_id, "policy:shared", "shared":
        path = f"/v1/lanes/{LANE}/operations/{operation_id}"
        for token in tokens[:2] if operation_id == stored_id else tokens:
            assert api.get(path, token).status_code == 404
            party_id = "merchant-other_party" if token == other_token else "merchant-own"
            metadata = {"sender": str(tokens.index(token))}
            decision = set_merchant(9, party_id, LANE, operation_id=operation_id, metadata=metadata)
            for outcome in api.submit(decision, token).json(), api.get(path, token).json():
                assert (outcome["status"], outcome["duplicate"]) == ("applied", False)
                assert (outcome["operation_id"], outcome["metadata"]) == (operation_id, metadata)
    assert api.get(f"/v1/lanes/{LANE}/operations/{stored_id}", other_token).json()["metadata"] == {
        "sender": "0"
    }


def test_another_partys_order_is_indistinguishable_from_a_missing_order(api):
    scenario = Scenario(api)

    def probe_order(role, name):
        """Each `name` is a new party, so the same operation ids are free again."""
        token, responses = scenario.create_token(role, name=name), []
        variants = ({}, {"wait_seconds": 60}, {"expected_version": 1}, {"expected_version": 99})
        decisions = [
            build_decision(OWN_ACTIONS[role], "probed", LANE, operation_id=str(index), **fields)
            for index, fields in enumerate(variants)
        ]
        conflict = decisions[0] | {"expected_version": 2}
        invalid = decisions[0] | {"wait_seconds": -1}
        expired = decisions[0] | {"expires_at": "2020-01-01T00:00:00Z"}
        batch = [item | {"operation_id": f"batch-{item['operation_id']}"} for item in decisions]
        for body in (
            *decisions,
            decisions[0],
            conflict,
            invalid,
            expired,
            [*batch, *batch, conflict],
        ):
            responses.append(api.submit(body, token))
        for path in "orders/probed", "operations/0", "operations/batch-1":
            responses.append(api.get(f"/v1/lanes/{LANE}/{path}", token))
        statuses = [response.status_code for response in responses]
        assert statuses == [404] * 5 + [422, 400, 403, 200] + [404] * 3
        assert "outcome" not in responses[0].json()
        return [
            ([header for header in item.headers.raw if header[0] != b"date"], item.content)
            for item in responses
        ]

    def submit_as_service(action, **fields):
        decision = build_decision(action, "probed", LANE, **fields)
        token = scenario.tokens["service"]
        api.submit(decision, token, {"Prefer": "respond-async"})
        path = f"/v1/lanes/{LANE}/operations/{decision['operation_id']}"
        wait_until(lambda: api.get(path, token).status_code == 200)
        return api.get(path, token).json()["status"]

    expected_responses = {role: probe_order(role, "before") for role in PARTY_ROLES}
    scenario.apply_decisions(scenario.build_order(OFFERED, "probed"))
    assert {role: probe_order(role, "active") for role in PARTY_ROLES} == expected_responses
    assert submit_as_service("HAND-OVER", wait_seconds=600) == "waiting"
    corrupt_lanes(api.ns, "evidence", [LANE], scenario.tenant)
    assert submit_as_service("START-COOKING") == "parked"
    assert {role: probe_order(role, "parked") for role in PARTY_ROLES} == expected_responses

    response = api.submit(build_decision("MARK-READY", "probed", LANE), scenario.tokens["merchant"])
    assert (response.status_code, response.json()["status"]) == (202, "parked")
    assert (
        api.get(response.headers["Location"], scenario.tokens["merchant"]).json()["status"]
        == "parked"
    )


GOODS, DELIVERY_FEE, TIP, SERVICE_FEE, TAX = 31_000_003, 2_200_007, 3_300_011, 4_400_017, 5_500_019
DISCOUNT, COMMISSION, BONUS, REFUND = 1_600_023, 1_700_029, 1_800_031, 1_900_037
MERCHANT_PAYOUT, COURIER_PAYOUT, MERCHANT_CREDIT = 1_100_041, 1_200_043, 1_300_047
TOTAL = GOODS + DELIVERY_FEE + TIP + SERVICE_FEE + TAX - DISCOUNT
VISIBLE_VALUES = {
    "merchant": {GOODS, COMMISSION, GOODS - COMMISSION, MERCHANT_PAYOUT, MERCHANT_CREDIT},
    "courier": {DELIVERY_FEE, TIP, BONUS, DELIVERY_FEE + TIP + BONUS, COURIER_PAYOUT},
    "customer": {
        *(GOODS, DELIVERY_FEE, TIP, SERVICE_FEE, TAX, DISCOUNT, TOTAL, REFUND),
        *("customer-own", "provider-reference"),
    },
    "service": {"merchant-other_party", "courier-other_party", "customer-other_party"},
}


def test_party_receives_no_value_of_another_party(api):
    scenario, texts = Scenario(api), dict.fromkeys(VISIBLE_VALUES, "")
    counter = itertools.count()

    def submit_step(role, decision):
        """Also causes a duplicate, a conflict and, for an order, a stale outcome."""
        operation_id = f"{role}-operation.{next(counter)}"
        decision = decision | {"operation_id": operation_id, "metadata": {"note": f"{role}-note"}}
        token = scenario.tokens[role]
        responses = [api.submit(decision, token), api.submit([decision], token)]
        assert responses[0].status_code == 200, responses[0].text
        if role != "service":
            stale = decision | {"expected_version": 1}
            responses += [
                api.submit(item, token)
                for item in (stale, stale | {"operation_id": "s" + operation_id})
            ]
            assert [response.status_code for response in responses[2:]] == [422, 409]
        responses.append(api.get(f"/v1/lanes/{LANE}/operations/{operation_id}", token))
        texts[role] += "".join(response.text for response in responses)

    terms = {
        "lines": [{"sku": "ramen", "quantity": 1, "unit_price": GOODS}],
        "charges": [
            build_charge("merchant", "platform", COMMISSION),
            build_charge("platform", "courier", BONUS),
        ],
        "delivery_fee": DELIVERY_FEE,
        "tip": TIP,
        "service_fee": SERVICE_FEE,
        "tax": TAX,
        "discount": DISCOUNT,
        "payment_ref": "provider-reference",
    }
    payout = {"order_id": None, "currency": "EUR"}
    steps = (
        ("merchant", "ACCEPT-ORDER", {}),
        ("service", "ALLOCATE", {"courier_id": "courier-own"}),
        ("service", "AMEND", {"attributes": {"door": "2"}}),
        *(("courier", action, {}) for action in ("ACCEPT-OFFER", "PICK-UP", "HAND-OVER")),
        *(("service", action, {}) for action in ("CAPTURE-PAYMENT", "SETTLE-ORDER")),
        ("service", "REFUND", {"amount": REFUND}),
        ("service", "ADJUST", {"charges": [build_charge("platform", "merchant", MERCHANT_CREDIT)]}),
        ("service", "PAYOUT", payout | {"merchant_id": "merchant-own", "amount": MERCHANT_PAYOUT}),
        ("service", "PAYOUT", payout | {"courier_id": "courier-own", "amount": COURIER_PAYOUT}),
    )
    with ExitStack() as stack:
        streams = {
            role: stack.enter_context(api.open_events(scenario.tokens[role])) for role in texts
        }
        scenario.apply_decisions(scenario.build_order(OFFERED, "foreign", "other_party"))
        for order_id in "settled", "cancelled":
            submit_step("service", *scenario.build_order(["PLACE-ORDER"], order_id, **terms))
        submit_step("customer", build_decision("CANCEL-BY-CUSTOMER", "cancelled", LANE))
        for role, action, fields in steps:
            submit_step(role, build_decision(action, "settled", LANE) | fields)
        scenario.apply_decisions(scenario.build_order(OFFERED, "last"))
        for role, stream in streams.items():
            while (event := next(stream))["order_id"] != "last":
                texts[role] += json.dumps(event)

    parties = [f"{role}s/{role}-own" for role in ("merchant", "courier")]
    for role in texts:
        token = scenario.tokens[role]
        for path in "orders/settled", "orders/cancelled", "orders/foreign", *parties:
            texts[role] += api.get(f"/v1/lanes/{LANE}/{path}", token).text
        for path in parties:
            texts[role] += api.get(f"/v1/lanes/{LANE}/{path}/statement", token, **PERIOD).text
        texts[role] += api.get("/v1/orders", token).text

    values_by_role = {
        role: {*map(str, values), f"{role}-operation", f"{role}-note"}
        for role, values in VISIBLE_VALUES.items()
    }
    all_values = set().union(*values_by_role.values())
    for role, text in texts.items():
        expected_values = all_values if role == "service" else values_by_role[role]
        assert {value for value in all_values if value in text} == expected_values, role
        assert ("party:" in text) == (role == "service")


def test_token_command_prints_a_valid_token_without_importing_the_server(api, monkeypatch):
    ns = api.ns
    assert_command_fails(ns.run_command("serve", "--port", "0"), 2, "ORDERLANE_API_SECRET")
    monkeypatch.setenv("ORDERLANE_API_SECRET", SECRET)
    arguments = ["token", "--tenant", "t", "--role", "courier", "--subject", "c", "--lane", LANE]
    assert_command_fails(ns.run_command(*arguments, "--expires", "1 week"), 2, "such as 90s")
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    monkeypatch.setenv("PYTHONWARNINGS", "error")
    # `run_command` preloads libraries, so these commands start their own interpreter.
    options = {"env": ns.environment, "capture_output": True, "text": True}
    commands = [*arguments, "--expires", "5m"], ["--help"]
    results = [subprocess.run([*ORDERLANE, *command], **options) for command in commands]
    for result in results:
        assert result.returncode == 0, result.stderr
        modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
        assert "typer" in modules
        assert modules.isdisjoint({"starlette", "uvicorn", "uvloop", "httpx2", "sqlalchemy"})
    decision = {"operation_id": "1", "action": "SET-COURIER", "capacity": 1}
    outcome = api.submit(decision, results[0].stdout.strip()).json()
    assert (outcome["tenant"], outcome["lane"], outcome["courier_id"]) == ("t", LANE, "c")
