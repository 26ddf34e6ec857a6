"""The GET endpoints for operations, orders and parties, on a log with every kind of outcome."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime
from threading import Event

import msgspec
import pytest

from orderlane import streams
from orderlane.projector.queries import orders
from orderlane.schemas.errors import UnavailableError
from orderlane.schemas.outcome import DEAD_LETTER, is_repeat
from orderlane.streams.api import backend
from orderlane.streams.api.endpoint import encode_path_segment
from orderlane.streams.api.kafka_queries import KafkaQueries
from orderlane.streams.api.reads import operations, parties
from orderlane.streams.kafka.clients import get_lane_partition
from orderlane.streams.projection import create_database_handle
from tests.support import history
from tests.support.api import LANE, run_api_thread
from tests.support.decisions import (
    HAPPY_PATH,
    build_charge,
    build_decision,
    build_decisions,
    set_courier,
)
from tests.support.deployment import Deployment, wait_until
from tests.support.ledger_decisions import LEDGER_DECISIONS

LEDGER_LANE = history.LANES[0]
"""The lane of `history.create_ledger_decisions`, with the parties shop, rider and standby."""
UNUSUAL_IDS = ["a/b c", "100%2F?#", "注文 ü", "..", "x/statement"]
ALL_TIME = {"from": "2020-01-01", "to": "2999-01-01"}


def create_decisions():
    yield from LEDGER_DECISIONS
    yield from build_decisions(HAPPY_PATH[:4], "ready", metadata={"trace": "secret"})
    yield from build_decisions(HAPPY_PATH[:5], "proposed")
    yield from build_decisions([*HAPPY_PATH[:6], "F-REASSIGN-P"], "dropped")
    yield build_decision("F-SUBMIT", "amended", at="2999-01-01T00:00:00Z")
    for tip in 1, 2:
        yield build_decision("AMEND", "amended", tip=tip)
        yield build_decision("F-READY", "amended")
        yield build_decision("AMEND", "amended", tip=9, expected_version=1)
    waiting = {"wait_seconds": 3600, "at": "2999-01-01T00:00:00Z", "metadata": {"k": "v"}}
    yield build_decision("F-READY", "amended", **waiting)
    yield build_decision("F-ARRIVE", "absent", courier_id="c", **waiting)
    yield build_decision("F-SUBMIT", "new", merchant_id="new")
    for name in UNUSUAL_IDS:
        yield build_decision("F-SUBMIT", name, name, operation_id=name, merchant_id=name)


@pytest.fixture(scope="module")
def api(servers):
    """No worker runs, so a test decides when a decision is processed."""
    with ExitStack() as stack:
        ns = stack.enter_context(Deployment(servers))
        ns.init()
        history.run_first_phase(ns)
        ns.send(create_decisions())
        invalid_decisions = [
            build_decision("F-SUBMIT", "invalid", tip=-1, attributes={"k": "\0"}),
            build_decision("NO-SUCH-ACTION", "o"),
        ]
        values = history.encode_as_json(*invalid_decisions)
        ns.produce(get_lane_partition(LANE, 2), values, headers=history.JSON_HEADERS)
        history.run_second_phase(ns)
        # The order's other adjustment is paid to its earlier courier, `standby`.
        charges = [build_charge("platform", "courier", 11, "bonus")]
        ns.send([build_decision("ADJUST", "amended", LEDGER_LANE, charges=charges)])
        ns.process()
        yield stack.enter_context(run_api_thread(ns))


def build_path(collection, name, lane=LANE):
    return f"/v1/lanes/{encode_path_segment(lane)}/{collection}/{encode_path_segment(name)}"


def read_json(api, path, token=None, **parameters):
    response = api.get(path, token, **parameters)
    assert response.status_code == 200, response.text
    return response.json()


def to_json(value):
    return json.loads(msgspec.json.encode(value))


def test_every_operation_equals_its_latest_published_outcome(api):
    expected_outcomes = {
        (outcome.tenant, outcome.lane, outcome.operation_id): outcome
        for outcome in api.ns.read_outcomes()
        if outcome.status != DEAD_LETTER and not is_repeat(outcome)
    }
    tokens = {tenant: api.create_token(tenant=tenant) for tenant in ("default", "other")}
    for (tenant, lane, operation_id), outcome in expected_outcomes.items():
        path = build_path("operations", operation_id, lane)
        assert read_json(api, path, tokens[tenant]) == to_json(outcome)
    outcomes = expected_outcomes.values()
    assert {item.status for item in outcomes} == {
        "applied",
        "rejected",
        "stale",
        "waiting",
        "parked",
    }
    assert {item.reason for item in outcomes} >= {"invalid", "unknown_action", "unknown_order"}
    assert {item.action for item in outcomes if item.status == "applied"} >= {
        *("SET-MERCHANT", "SET-COURIER", "ALLOCATE", "AMEND", "ADJUST", "REFUND"),
        *("PAYOUT", "PAYOUT-FAILED", "PAY-IN", "F-PAY-PARTIAL", "F-CANCEL-C"),
    }


def test_an_operation_is_undecided_until_processed_and_only_its_sender_reads_it(api, monkeypatch):
    monkeypatch.setattr(operations, "_POLL_DELAYS_SECONDS", (0,))
    merchant, other = api.create_token("merchant", "m"), api.create_token("merchant", "new")
    api.submit(build_decision("F-SUBMIT", "sent"), headers={"Prefer": "respond-async"})
    decision = {"operation_id": "a/1", "action": "F-MERCHANT-ACCEPT", "order_id": "sent"}
    for token in merchant, other:
        response = api.submit(decision | {"metadata": {"k": "v"}}, token, {"Prefer": "wait=0"})
    path = response.headers["location"]
    response = api.get(path, merchant)
    undecided = {"lane": LANE, "operation_id": "a/1", "status": "undecided"}
    assert (response.status_code, response.json()) == (202, undecided)

    api.ns.process()
    outcome = read_json(api, path, merchant)
    assert (outcome["operation_id"], outcome["state"], outcome["goods"]) == (
        "a/1",
        "accepted",
        3100,
    )
    assert outcome.get("tip") is outcome.get("sequence") is None
    missing_order = api.get(build_path("orders", "absent"), other)
    assert api.get(path, other).json() == missing_order.json()
    for token in api.create_token(), api.create_token("customer", "m"), api.create_token(lane="x"):
        response = api.get(path, token)
        assert (response.status_code, response.json()["reason"]) == (404, "unknown_operation")
    events = read_json(api, build_path("orders", "sent"), merchant)["events"]
    senders = [(event["operation_id"], event["metadata"]) for event in events]
    assert senders == [(None, None), ("a/1", {"k": "v"})]


def test_an_unknown_operation_is_found_if_the_processor_catches_up(api, monkeypatch):
    monkeypatch.setattr(operations, "_POLL_DELAYS_SECONDS", (0.05,) * 1000)
    decision, fetch_end_offset = set_courier(1, "late"), operations._fetch_end_offset
    api.ns.send([decision])
    with ExitStack() as stack:

        async def start_worker_and_fetch(*arguments):
            stack.enter_context(api.ns.run_worker_thread())
            return await fetch_end_offset(*arguments)

        monkeypatch.setattr(operations, "_fetch_end_offset", start_worker_and_fetch)
        outcome = read_json(api, build_path("operations", decision["operation_id"]))
    assert outcome["status"] == "applied"


def test_without_kafka_an_unknown_id_is_503_and_a_statement_is_provisional(api, monkeypatch):
    def raise_unavailable(_):
        raise UnavailableError("Kafka does not respond")

    api.ns.process()
    path = build_path("merchants", "shop", LEDGER_LANE) + "/statement"
    # With no later record applied, only Kafka can confirm that the period is closed.
    monkeypatch.setattr(parties.periods, "_has_applied_later_record", lambda *_: False)
    period = {"from": "2020-01-01", "to": "2020-01-02"}
    assert read_json(api, path, **period)["provisional"] is False
    monkeypatch.setattr(KafkaQueries, "_get_cluster", raise_unavailable)
    assert api.get(build_path("operations", "absent")).status_code == 503
    assert read_json(api, build_path("operations", "p-1"))["status"] == "applied"
    assert read_json(api, path, **period)["provisional"] is True


def test_a_service_reads_the_order_that_show_prints(api):
    order = read_json(api, build_path("orders", "o"))
    details = streams.show("o", lane=LANE, settings=api.ns.settings)
    view_row = to_json(details.order)
    del view_row["promotion"]
    assert order == view_row | {
        name: order[name] for name in ("lines", "charges", "events", "edges")
    }
    for name, rows in ("lines", details.order_lines), ("charges", details.order_charges):
        assert order[name]
        assert [{key: row[key] for key in order[name][0]} for row in rows] == order[name]
    facts = [to_json(fact) for fact in details.operation_facts if fact["status"] == "applied"]
    facts = [fact for fact in facts if fact["action"] != "ALLOCATE"]  # A proposal is not an event.
    assert [{key: fact[key] or {} for key in order["events"][0]} for fact in facts] == [
        {key: value or {} for key, value in event.items()} for event in order["events"]
    ]
    for name in UNUSUAL_IDS:
        assert read_json(api, build_path("orders", name, name))["order_id"] == name
        assert read_json(api, build_path("merchants", name, name))["merchant_id"] == name


def test_a_party_sees_only_its_own_amounts_and_operation_ids(api):
    def read_order(role, subject, order_id="amended", lane=LEDGER_LANE):
        token = api.create_token(role, subject, lane=lane)
        return read_json(api, build_path("orders", order_id, lane), token)

    full_order = read_order("reader", None)
    amounts = {"goods", "discount", "delivery_fee", "tip", "service_fee", "tax", "total"}
    payment = {"payment_status", "open_hold", "captured", "refunded", "adjusted", "customer_id"}
    for role, subject, visible_fields, expected_codes in (
        ("merchant", "shop", {"goods"}, "goods commission"),
        ("courier", "rider", {"delivery_fee", "tip"}, "delivery_fee bonus"),
        (
            *("customer", "u", amounts | payment),
            "goods delivery_fee service_fee tax discount credit late_tip credit",
        ),
    ):
        order = read_order(role, subject)
        hidden_fields = {name for name in order if order[name] is None is not full_order[name]}
        assert hidden_fields == {*amounts, *payment, "historical"} - visible_fields
        assert [charge["code"] for charge in order["charges"]] == expected_codes.split()
        assert {item["operation_id"] for item in order["charges"] + order["events"]} == {None}
        assert order["lines"][0]["unit_price"] == (None if role == "courier" else 1251)
    assert (
        read_order("courier", "rider", "cash")["total"]
        == read_order("reader", None, "cash")["total"]
    )
    assert read_order("merchant", "shop", "cash")["total"] is None
    assert read_order("merchant", "m", "cash", LANE)["total"] is None
    assert "secret" in str(read_order("reader", None, "ready", LANE))
    assert "secret" not in str(read_order("merchant", "m", "ready", LANE))


def test_edges_follow_the_state_the_resources_and_the_role(api):
    cancellations = "F-DEADLINE F-CANCEL-C F-CANCEL-S F-CANCEL-M"
    for order_id, role, subject, expected_actions in (
        ("ready", "service", None, cancellations),
        ("proposed", "service", None, f"F-ASSIGN {cancellations}"),
        ("proposed", "reader", None, ""),
        ("proposed", "merchant", "m", "F-CANCEL-M"),
        ("proposed", "courier", "c", ""),
        ("proposed", "customer", "u", ""),
        ("new", "customer", "u", "F-CANCEL-C"),
        ("new", "merchant", "new", "F-MERCHANT-ACCEPT F-MERCHANT-REJECT F-CANCEL-M"),
        ("o", "service", None, ""),
    ):
        edges = read_json(api, build_path("orders", order_id), api.create_token(role, subject))[
            "edges"
        ]
        assert [edge["action"] for edge in edges] == expected_actions.split(), (order_id, role)


def test_the_event_list_is_limited_to_the_latest_events(api):
    metadata = json.dumps({"k": "v" * (orders.MAX_METADATA_BYTES // 2)})
    api.ns.send_and_process(build_decisions(HAPPY_PATH[:4], "large"))
    statement = """
        UPDATE fact_rows SET metadata = %s WHERE event_version > 1
            AND order_key = (SELECT order_key FROM order_rows WHERE order_id = 'large')
    """
    api.ns.execute_sql(statement, metadata)
    assert [
        event["version"] for event in read_json(api, build_path("orders", "large"))["events"]
    ] == [4]
    api.ns.execute_sql(statement, None)


def test_what_is_not_the_callers_is_the_same_404_as_what_does_not_exist(api):
    strangers = [
        api.create_token(tenant="other"),
        api.create_token("reader", lane=LEDGER_LANE),
        api.create_token("merchant", "m", lane=LEDGER_LANE),
        api.create_token("customer", "u", tenant="other"),
        *(api.create_token(role, "new") for role in ("merchant", "courier", "customer")),
        api.create_token("merchant", "c"),
        api.create_token("customer", "m"),
    ]
    for collection, name, suffix in (
        ("orders", "proposed", ""),
        *(("merchants", "m", suffix) for suffix in ("", "/statement")),
        *(("couriers", "c", suffix) for suffix in ("", "/statement")),
    ):
        parameters = ALL_TIME if suffix else {}
        read_json(api, build_path(collection, name) + suffix, **parameters)
        missing = api.get(build_path(collection, "absent") + suffix, **parameters)
        for token in strangers:
            response = api.get(build_path(collection, name) + suffix, token, **parameters)
            assert (response.status_code, response.content) == (404, missing.content)
    assert (
        api.get(build_path("orders", "dropped"), api.create_token("courier", "c")).status_code
        == 404
    )


def test_a_party_has_the_load_and_balances_of_the_views(api):
    for role, name in ("merchant", "m"), ("courier", "c"):
        [load] = api.ns.execute_sql(
            f"SELECT * FROM {role}s WHERE (lane, {role}_id) = (%s, %s)", LANE, name
        )
        query = "SELECT balance FROM balances WHERE (lane, account) = (%s, %s)"
        [(balance,)] = api.ns.execute_sql(query, LANE, role)
        expected = load._asdict() | {"balances": [{"currency": "EUR", "balance": balance}]}
        assert (
            read_json(api, build_path(f"{role}s", name), api.create_token(role, name)) == expected
        )
    merchant = read_json(api, build_path("merchants", "new"))
    assert (merchant["capacity"], merchant["in_use"], merchant["balances"]) == (None, 0, [])


def test_a_party_with_no_rows_has_an_empty_account_and_statement(api):
    # These ids have rows in the default tenant, which the other tenant's parties must not read.
    for role, name in ("merchant", "m"), ("courier", "c"):
        token, path = api.create_token(role, name, tenant="empty"), build_path(f"{role}s", name)
        account = read_json(api, path, token)
        assert (account["tenant"], account["in_use"], account["balances"]) == ("empty", 0, [])
        assert read_json(api, f"{path}/statement", token, **ALL_TIME)["currencies"] == []
        assert api.get(build_path("orders", "proposed"), token).status_code == 404


def test_blocked_statements_do_not_block_other_reads(api, monkeypatch):
    release, calls, run_query = Event(), [], backend.Backend.run_query

    def record_query(*arguments, **options):
        calls.append(arguments)
        return run_query(*arguments, **options)

    monkeypatch.setattr(backend.Backend, "run_query", record_query)
    monkeypatch.setattr(parties, "_check_statement_size", lambda *_: release.wait(30))
    path, count = build_path("merchants", "m"), backend._QUERY_THREADS
    with ThreadPoolExecutor(count) as pool:
        futures = [pool.submit(api.get, f"{path}/statement", **ALL_TIME) for _ in range(count)]
        wait_until(lambda: len(calls) == count)
        response = api.get(path)
        release.set()
    assert [response.status_code, *(item.result().status_code for item in futures)] == [200] * (
        count + 1
    )


def test_a_statement_equals_that_of_the_command(api, monkeypatch):
    options = {"lane": LANE, "time_zone": "Asia/Tokyo", "settings": api.ns.settings}
    for role, name in ("merchant", "m"), ("courier", "c"):
        bounds = {"start": ALL_TIME["from"], "end": ALL_TIME["to"]}
        expected = to_json(streams.statement(**{f"{role}_id": name}, **bounds, **options))
        path = build_path(f"{role}s", name) + "/statement"
        parameters = ALL_TIME | {"time_zone": "Asia/Tokyo", "currency": "eur"}
        assert read_json(api, path, **parameters) == expected
        entries = expected["currencies"][0]["entries"]
        assert len(entries) > 3
        for entry in entries:
            entry["operation_id"] = None
        assert read_json(api, path, api.create_token(role, name), **parameters) == expected
    assert read_json(api, path, **ALL_TIME, currency="USD")["currencies"] == []
    empty = read_json(api, build_path("merchants", "new") + "/statement", **ALL_TIME)
    assert (empty["currencies"], empty["start"]) == ([], to_json(datetime(2020, 1, 1, tzinfo=UTC)))
    for name, value in (
        *(("from", value) for value in ("yesterday", "3000-01-01", "2027-01-01T00:00:00")),
        *(("time_zone", value) for value in ("Mars", "Europe", "../x", "__init__/x", "a.b/ü")),
        ("to", "0001-01-01T00:00:00+23:00"),
    ):
        response = api.get(path, **ALL_TIME | {name: value})
        assert response.status_code == 400, (name, value)
        assert name in response.json()["detail"].replace(",", " ").split()
        assert "--" not in response.text
    monkeypatch.setattr(parties, "MAX_STATEMENT_OPERATIONS", 2)
    response = api.get(path, **ALL_TIME)
    assert (response.status_code, response.json()["reason"]) == (400, "too_large")


def test_the_server_cancels_a_statement_after_the_snapshots_timeout(api):
    with (
        create_database_handle(api.ns.settings) as database,
        pytest.raises(UnavailableError, match="statement timeout"),
        database.snapshot(timeout_seconds=0.2) as connection,
    ):
        connection.exec_driver_sql("SELECT pg_sleep(30)")
