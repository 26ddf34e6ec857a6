"""The commands, the API and the console, on a namespace with archived and erased orders."""

import csv
import io
from datetime import UTC, datetime
from threading import Event
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from confluent_kafka import TopicPartition
from confluent_kafka.admin import AdminClient
from sqlalchemy import text

from orderlane import streams
from orderlane.cli.commands import producer as producer_commands
from orderlane.projector.queries import statement as statement_queries
from orderlane.projector.queries.ledger import Period, read_balances
from orderlane.projector.queries.payout_plan import build_payout_plan
from orderlane.projector.queries.used_actions import find_stored_action
from orderlane.schemas.errors import ArchivedError, InputError
from orderlane.schemas.outcome import STATUSES
from orderlane.schemas.times import to_micros
from orderlane.streams.projection import create_database_handle, open_snapshot
from tests.support.api import run_api_thread
from tests.support.append_times import send_at_times
from tests.support.console import extract_text, parse_html_table, run_console_server
from tests.support.decisions import HAPPY_PATH, build_decision, build_decisions, set_courier
from tests.support.deployment import Deployment, wait_until
from tests.support.payouts import build_order

PERSONAL_FIELDS = {"payment_ref": "card-1", "attributes": {"door": "7"}, "metadata": {"k": "v"}}
FIRST_ORDER = build_order("first", 2000)
ERASED_ORDER = build_order("erased", 8000, customer_id="forgotten", **PERSONAL_FIELDS)
COMPLETE_PERIODS = (
    ("2024-01-01", "2024-03-04"),
    ("2024-03-21", "2024-04-30"),
    ("2024-05-01", "2024-05-31"),
)
LANE_PATH = "/v1/lanes/mitte"


def parse_date(day):
    return datetime.fromisoformat(day).replace(tzinfo=UTC)


def send_history(ns):
    """The orders of March are archived. Merchant m has stored entries before and after them."""
    second_order = build_order("second", 4000)
    second_order.insert(1, build_decision("AMEND", "second", tip=10))
    # This order posts nothing, so no balance names its tenant or its lane.
    cash_order = build_decisions(["F-SUBMIT", "F-CANCEL-C"], "cash", "closed", tenant="former")
    cash_order[0]["payment_method"] = "cash"
    # This rejection has no order, so its fact stays and still names the archived order's id.
    early_decision = build_decision("F-READY", "first")
    refund = build_decision("REFUND", "kept", payer="merchant")
    send_at_times(
        ns,
        (parse_date("2024-01-10"), [set_courier(), *build_order("kept", 1000)]),
        (parse_date("2024-03-05"), [early_decision, *FIRST_ORDER, *cash_order]),
        (parse_date("2024-03-20T23:00"), second_order),
        (parse_date("2024-05-10"), [refund, *ERASED_ORDER]),
    )
    ns.process()
    assert ns.execute_sql("SELECT reason FROM fact_rows WHERE status <> 'applied'") == [
        ("unknown_order",)
    ]


def read_statement(ns, start, end, **options):
    return streams.statement(merchant_id="m", start=start, end=end, settings=ns.settings, **options)


def read_period_balances(ns, start, end, by_customer=False):
    with open_snapshot(ns.settings) as connection:
        period = Period(parse_date(start), parse_date(end))
        return list(read_balances(connection, period, by_customer=by_customer))


def plan_payouts(ns, end, already_paid=None):
    with open_snapshot(ns.settings) as connection:
        end_time = to_micros(parse_date(end))
        return build_payout_plan(connection, "default", end_time, already_paid, False).payouts


def read_exact_results(ns):
    """Returns the results that archiving must not change."""
    results = {"statements": [read_statement(ns, *period) for period in COMPLETE_PERIODS]}
    with patch.object(statement_queries, "MAX_BACKWARD_FACTS", 0):
        results["summed_forwards"] = [read_statement(ns, *period) for period in COMPLETE_PERIODS]
    results["balances"] = streams.balances(settings=ns.settings)
    periods = *COMPLETE_PERIODS, ("2024-03-01", "2024-04-01"), ("2020-01-01", "2999-01-01")
    results["period_balances"] = [read_period_balances(ns, *period) for period in periods]
    results["owed"] = [plan_payouts(ns, end) for end in ("2024-02-01", "2024-04-01", "2024-06-01")]
    results["paid"] = [plan_payouts(ns, "2024-04-01", column) for column in ("at", "recorded_at")]
    results["watermark"] = streams.watermark("former", settings=ns.settings)
    with open_snapshot(ns.settings) as connection:
        results["actions"] = [
            find_stored_action(connection, [name]) for name in ("AMEND", "ADJUST")
        ]
    return results


@pytest.fixture(scope="module")
def scenario(servers, tmp_path_factory):
    with Deployment(servers) as ns:
        ns.init()
        send_history(ns)
        expected_results = read_exact_results(ns)
        options = {"confirm": lambda _: True, "settings": ns.settings}
        with ns.run_worker_thread():
            age = datetime.now(UTC) - parse_date("2024-04-01")
            streams.archive(tmp_path_factory.mktemp("archive"), older_than=age, **options)
            streams.erase("default", "forgotten", all_lanes=True, **options)
            stored_orders = ns.execute_sql("SELECT order_id, customer_id FROM orders ORDER BY 1")
            assert stored_orders == [("erased", None), ("kept", "u")]
            yield SimpleNamespace(ns=ns, expected_results=expected_results)


@pytest.fixture(scope="module")
def api(scenario):
    with run_api_thread(scenario.ns) as api:
        yield api


@pytest.fixture(scope="module")
def console(scenario):
    with run_console_server(scenario.ns) as console:
        yield console


def test_provable_results_are_unchanged(scenario):
    results = read_exact_results(scenario.ns)
    assert results == scenario.expected_results
    closing_balances = [item.currencies[0].closing_balance for item in results["statements"]]
    assert closing_balances == [1000, 7000, 14_900]
    assert results["summed_forwards"] == results["statements"]
    assert [plan[-1].amount for plan in results["owed"]] == [1000, 7000, 14_900]
    assert [plan[-1].amount for plan in results["paid"]] == [7000, 7000]
    assert results["watermark"] == parse_date("2024-03-05")
    assert results["actions"] == ["AMEND", None]
    names = "tenant, lane, account, party, currency"
    unreconciled_balances = f"""
        SELECT {names} FROM (
            SELECT {names}, amount FROM party_entries WHERE NOT historical
            UNION ALL SELECT {names}, amount FROM archived_balances
                WHERE party IS NOT NULL AND NOT historical
            UNION ALL SELECT {names}, -balance FROM balances
        ) entries GROUP BY {names} HAVING sum(amount) <> 0
    """
    assert scenario.ns.execute_sql(unreconciled_balances) == []


def test_results_that_need_archived_entries_are_rejected(scenario):
    ns = scenario.ns
    for start, end in ("2024-01-01", "2024-03-05"), ("2024-03-20", "now"), ("2024-01-01", "now"):
        with pytest.raises(ArchivedError, match=r"first complete date is 2024-03-21 \(UTC\)"):
            read_statement(ns, start, end)
    with pytest.raises(ArchivedError, match=r"date is 2024-03-22 \(Asia/Tokyo\)"):
        read_statement(ns, "2024-03-21", "now", time_zone="Asia/Tokyo")
    for period in ("2024-01-01", "2024-03-10"), ("2024-03-10", "2999-01-01"):
        with pytest.raises(ArchivedError, match="first complete date is 2024-03-21"):
            read_period_balances(ns, *period)
    with pytest.raises(ArchivedError, match="an account other than customer and wallet"):
        read_period_balances(ns, "2020-01-01", "2999-01-01", by_customer=True)
    with pytest.raises(ArchivedError, match="later than 2024-03-20T23:00:00Z"):
        plan_payouts(ns, "2024-03-10")
    for column in "at", "recorded_at":
        with pytest.raises(ArchivedError, match=f"`{column}` as late as 2024-03-20T23:00:00Z"):
            plan_payouts(ns, "2024-03-10", column)


def test_archived_entries_of_an_upgraded_namespace_may_have_been_paid_by_sql(scenario):
    end = to_micros(parse_date("2024-06-01"))
    with (
        create_database_handle(scenario.ns.settings) as database,
        database.transaction() as connection,
        connection.begin_nested() as savepoint,
    ):
        # No stored settlement precedes offset 1.
        connection.execute(text("UPDATE configurations SET rules_offsets = '{1,1}'"))
        with pytest.raises(InputError, match="archived entries that can include such settlements"):
            build_payout_plan(connection, "default", end, None, False)
        assert build_payout_plan(connection, "default", end, None, True).payouts
        savepoint.rollback()


def test_commands_report_an_archived_order(scenario):
    settings = scenario.ns.settings
    with pytest.raises(ArchivedError, match=r"is archived \(tenant 'former', lane 'closed'\)"):
        streams.show("cash", settings=settings)
    with pytest.raises(ArchivedError, match="order 'first' is archived"):
        streams.cleanup("default", order_id="first", confirm=bool, settings=settings)
    with pytest.raises(InputError, match="no rows are stored for lane 'mitte', order 'cash'"):
        streams.show("cash", lane="mitte", settings=settings)
    assert streams.pending(tenant="former", lane="closed", settings=settings) == []


def test_producers_get_order_archived_and_subscribers_do_not(scenario, tmp_path, capsys):
    settings, retry = scenario.ns.settings, FIRST_ORDER[0]
    with streams.Client(settings, outbox=f"sqlite:///{tmp_path}/outbox.sqlite") as client:
        outcomes = [receipt.outcome() for receipt in client.submit_all([retry, retry])]
        assert client.flush() == 0
    last_decision = set_courier()
    sent = scenario.ns.send([retry, last_decision], wait=True)
    outcomes.append(sent.outcomes[0])
    results = {(outcome.status, outcome.reason, outcome.duplicate) for outcome in outcomes}
    assert results == {("rejected", "order_archived", False)}
    assert len({outcome.offset for outcome in outcomes}) == 3
    producer_commands._print_outcomes(sent.outcomes)
    assert "its first outcome stands" in capsys.readouterr().out
    tailed = streams.tail(order_id="first", start="earliest", follow=False, settings=settings)
    assert list(tailed)[-3:] == outcomes

    reasons, stop = set(), Event()

    def record_reason(outcome):
        reasons.add(outcome.reason)
        if outcome.operation_id == last_decision["operation_id"]:
            stop.set()

    options = {"start": "earliest", "statuses": STATUSES, "stop": stop, "settings": settings}
    streams.subscribe("readers", record_reason, **options)
    assert reasons == {None, "unknown_order"}


def summarize_problem(response):
    return response.status_code, response.json()["reason"]


def test_api_tells_a_service_what_is_archived(api):
    retry, gone = FIRST_ORDER[0], (410, "order_archived")
    operation_path = f"{LANE_PATH}/operations/{retry['operation_id']}"
    assert summarize_problem(api.submit(retry)) == gone
    assert summarize_problem(api.get(f"{LANE_PATH}/orders/first")) == gone
    assert summarize_problem(api.get(operation_path, order_id="first")) == gone
    response = api.submit(retry, headers={"Prefer": "respond-async"})
    if response.status_code == 202:  # The outcome can arrive before Kafka's acknowledgement.
        location = response.headers["Location"]
        wait_until(lambda: api.get(location).status_code != 202)
        response = api.get(location)
    assert summarize_problem(response) == gone
    assert "or is archived" in api.get(operation_path).json()["detail"]
    assert api.get(operation_path, order_id="absent").status_code == 404
    other_tenant = api.create_token(tenant="former")
    assert api.get(f"{LANE_PATH}/orders/first", other_tenant).status_code == 404
    counts = [
        api.get("/v1/orders", token).json()["archived_count"] for token in (None, other_tenant)
    ]
    assert counts == [2, 1]
    path = f"{LANE_PATH}/merchants/m/statement"
    response = api.get(path, **{"from": "2024-03-01", "to": "now"})
    assert summarize_problem(response) == (410, "period_archived")
    assert "first complete date is 2024-03-21" in response.json()["detail"]
    documented_paths = [
        path
        for path, operations in api.get("/openapi.json").json()["paths"].items()
        if any("410" in operation["responses"] for operation in operations.values())
    ]
    assert len(documented_paths) == 6


def test_api_gives_a_party_the_same_responses_for_archived_and_unknown_orders(api):
    token = api.create_token("merchant", "other")

    def read_responses(order_id):
        decision = {"operation_id": order_id, "action": "F-MERCHANT-ACCEPT", "order_id": order_id}
        responses = (
            api.get(f"{LANE_PATH}/orders/{order_id}", token),
            api.get(f"{LANE_PATH}/operations/unused", token, order_id=order_id),
            api.submit(decision, token),
            api.submit([decision], token),
        )
        return [(item.status_code, item.text.replace(order_id, "ID")) for item in responses]

    assert read_responses("first") == read_responses("absent") == read_responses("kept")
    assert api.get("/v1/orders", token).json()["archived_count"] is None


def test_console_says_what_is_archived(console):
    def read_text(path, **query):
        return extract_text(console.fetch_page(path, **query))

    response = console.get("/order", id="cash")
    assert (response.status, "is archived" in response.data.decode()) == (410, True)
    assert "cash is archived in former / closed" in read_text("/search", q="cash")
    assert "never created" not in read_text("/search", q="first")
    assert "3 orders are archived" in read_text("/search", q=FIRST_ORDER[0]["operation_id"])
    assert "1 order is archived" in read_text("/orders", lane="closed")
    assert "archived" not in read_text("/orders", status="open")
    console.wait_for_text("3 orders are archived and not counted")
    march = {"from": "2024-03-10", "to": "2024-03-31"}
    console.wait_for_text("first complete date is 2024-03-21", "/balances", **march)
    assert console.get("/balances.csv", **march).status == 410

    merchant, customer = {"kind": "merchant", "id": "m"}, {"kind": "customer", "id": "u"}
    for party in merchant, customer:
        for path in "/statement", "/statement.csv":
            response = console.get(path, **party, **march)
            assert response.status == 410
            assert "first complete date is 2024-03-21" in response.data.decode()
    assert "These sums exclude any" in read_text("/party", **customer)
    january = {"from": "2024-01-01", "to": "2024-01-31"}
    may = {"from": "2024-05-01", "to": "2024-05-31"}
    for period, closing_balance in (january, "\N{MINUS SIGN}10.00"), (may, "unknown"):
        page = console.fetch_page("/statement", **customer, **period)
        assert parse_html_table(page, "Totals in EUR")[-1][-1] == closing_balance
    export = console.get("/statement.csv", **customer, **may).data.decode("utf-8-sig")
    assert [
        (row["kind"], row["code"], row["amount"]) for row in csv.DictReader(io.StringIO(export))
    ] == [
        ("opening_balance", "archived", ""),
        ("refund", "", "100"),
        ("closing_balance", "archived", ""),
    ]


def test_an_erased_order_is_readable_without_its_customer(scenario, api, console):
    details = streams.show("erased", settings=scenario.ns.settings)
    order = api.get(f"{LANE_PATH}/orders/erased").json()
    assert (order["customer_id"], order["payment_ref"], order["total"]) == (None, None, 8000)
    assert len(order["events"]) == details.order["version"]
    outcomes = [api.get(f"{LANE_PATH}/operations/{item['operation_id']}") for item in ERASED_ORDER]
    assert [outcome.json()["action"] for outcome in outcomes] == HAPPY_PATH
    page = console.fetch_page("/order", id="erased")
    assert "Customer not set" in extract_text(page)
    texts = str(details), page, console.fetch_page("/orders"), *(item.text for item in outcomes)
    assert [item for item in texts if "forgotten" in item or "card-1" in item] == []
    customer_token = api.create_token("customer", "forgotten")
    assert api.get(f"{LANE_PATH}/orders/erased", customer_token).status_code == 404


@pytest.mark.slow
def test_the_suggested_repair_names_a_checkpoint_if_the_logs_are_incomplete(ns):
    [outcome] = ns.send_and_process([build_decision("F-SUBMIT")])
    ns.execute_sql("UPDATE order_rows SET open_hold = open_hold + 1")
    ns.send_and_process([build_decision("F-MERCHANT-ACCEPT")])
    with run_console_server(ns) as console:
        for generation, flags in (1, "--repair --from=LOCATION Copy"), (0, "--repair Copy"):
            ns.execute_sql(f"UPDATE partitions SET generation = {generation}")
            console.wait_for_text(flags, "/pending")
        admin = AdminClient({"bootstrap.servers": ns.settings.kafka})
        new_start = TopicPartition(ns.settings.decisions_topic, outcome.partition, 1)
        [deletion] = admin.delete_records([new_start]).values()
        deletion.result(60)
        console.wait_for_text("--repair --from=LOCATION", "/pending")
