"""The server conforms to its OpenAPI document, for requests that schemathesis generates."""

import sys
from collections import Counter
from pathlib import Path

import pytest
import schemathesis
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from orderlane.schemas.lifecycle.catalog import get_cached_catalog
from orderlane.schemas.lifecycle.parser import read_shipped_lifecycle
from tests.support.api import LANE
from tests.support.debian import run_checked
from tests.support.delivery_orders import SETTLED, build_delivery_decisions

CONFIGURATION = Path(__file__).with_name("schemathesis.toml")
CALLERS = [("service", None), ("merchant", "m"), ("courier", "c"), ("customer", "u")]
RESPONSE_CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_headers_conformance,
    checks.response_schema_conformance,
]


@pytest.fixture(scope="module")
def settled_order(api):
    opening = {"lane": LANE, "operation_id": "open", "action": "SET-COURIER", "courier_id": "c"}
    decisions = [opening | {"capacity": 1}, *build_delivery_decisions(SETTLED)]
    outcomes = api.submit(decisions, headers={"Prefer": "wait=60"}).json()
    assert [outcome["status"] for outcome in outcomes] == ["applied"] * len(decisions)


@pytest.fixture(scope="module")
def document(api):
    return schemathesis.openapi.from_url(f"{api.url}/openapi.json")


def run_schemathesis(api, directory, token, *options):
    program = sys.executable, "-m", "schemathesis.cli", "--config-file", CONFIGURATION
    header = f"Authorization: Bearer {token}"
    arguments = f"{api.url}/openapi.json", "--header", header, *options
    print(run_checked(*program, "run", *arguments, cwd=directory))


@pytest.mark.usefixtures("settled_order")
def test_a_few_generated_requests_conform(api, tmp_path):
    options = "--phases", "examples,fuzzing", "--max-examples", "5"
    options += "--exclude-path", "/v1/events"  # Each idle stream is read for a second.
    run_schemathesis(api, tmp_path, api.create_token(), *options)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.usefixtures("settled_order")
@pytest.mark.parametrize(("role", "subject"), CALLERS[:2])
def test_every_phase_conforms(api, tmp_path, role, subject):
    run_schemathesis(api, tmp_path, api.create_token(role, subject), "--max-examples", "30")


@pytest.mark.usefixtures("settled_order")
@pytest.mark.parametrize(("role", "subject"), CALLERS)
def test_each_role_receives_the_documented_fields(api, document, role, subject):
    """A party receives fewer fields, which generated ids would rarely reveal."""
    token = api.create_token(role, subject)
    ids = {"lane": LANE, "order_id": "o", "merchant_id": "m", "courier_id": "c"}
    status_counts = Counter()
    for path, methods in document.raw_schema["paths"].items():
        if "get" in methods and path != "/v1/events":
            query = {"from": "2020-01-01", "to": "2100-01-01"} if "statement" in path else {}
            response = api.get(path.format(operation_id="open", **ids), token, **query)
            document[path]["GET"].validate_response(response)
            status_counts[response.status_code] += 1
    assert status_counts[200] >= {"service": 8, "customer": 3}.get(role, 5)
    assert status_counts.keys() <= {200, 403, 404}

    action = {"service": "SETTLE-ORDER", "merchant": "MARK-READY", "courier": "HAND-OVER"}
    decision = {"lane": LANE, "action": action.get(role, "CANCEL-BY-CUSTOMER")}
    batch = [decision | {"operation_id": name, "order_id": name} for name in ("o", "unknown")]
    document["/v1/decisions/batch"]["POST"].validate_response(response := api.submit(batch, token))
    assert response.status_code == 200
    document["/v1/decisions"]["POST"].validate_response(response := api.submit(batch[0], token))
    assert "outcome" in response.json()


@pytest.mark.slow
@pytest.mark.usefixtures("settled_order")
def test_generated_values_conform_in_the_fields_that_an_action_accepts(api, document):
    """A wholly generated decision has an unknown action, and so never reaches the processor."""
    operation = document["/v1/decisions"]["POST"]
    actions = get_cached_catalog((read_shipped_lifecycle("delivery"),)).action_schemas_by_name
    headers = {"Authorization": f"Bearer {api.create_token()}", "Prefer": "wait=1"}
    [checkout] = build_delivery_decisions(["PLACE-ORDER"])
    required_values = checkout | {"courier_id": "c", "amount": 1, "capacity": 1}
    status_counts = Counter()

    @seed(19)
    @settings(max_examples=300, deadline=None, database=None, suppress_health_check=[*HealthCheck])
    @given(operation.as_strategy(), st.sampled_from(sorted(actions)))
    def submit_case(case, action):
        schema = actions[action]
        names = {*schema.fields, "at", "expires_at", "metadata"} - {"lifecycle", "currency"}
        body = {name: required_values.get(name) for name in schema.required + schema.one_of[:1]}
        body |= {name: value for name, value in case.body.items() if name in names and value}
        body |= {"lifecycle": "delivery"} if schema.is_root else {}
        case.body = body | {"action": action, "lane": LANE}
        case.headers = {"Idempotency-Key": f"generated-{status_counts.total()}"}
        response = case.call_and_validate(headers=headers, checks=RESPONSE_CHECKS)
        status_counts[response.status_code] += 1

    submit_case()
    assert status_counts.keys() >= {200, 400, 404, 409}
