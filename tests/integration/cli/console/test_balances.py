"""Tests the balances for a period, on the page and in the CSV."""

import csv
import gc
import io
import itertools
from collections import Counter
from datetime import UTC, datetime
from unittest.mock import patch

import pytest
import urllib3
from sqlalchemy import event

from orderlane import streams
from orderlane.cli.console import balances
from orderlane.projector.queries import lanes
from orderlane.projector.queries.ledger import Balance, Period, read_balances
from orderlane.projector.storage.database import Database
from tests.support.console import extract_text, parse_html_table
from tests.support.decisions import HAPPY_PATH, build_decision, build_decisions, set_courier
from tests.support.deployment import Deployment, wait_until

MARCH = {"from": "2024-03-01", "to": "2024-03-31"}
JULY = {"from": "2024-07-01", "to": "2024-07-31"}
ALL_TIME = {"from": "2000-01-01", "to": "2999-01-01"}
FORMULAS = ["=1+1", "+1", "-1", "@a", "\t=1", " =1", "\r=1", "'=1"]
LITERAL_IDS = ["007", "1E5", "1-2", "TRUE"]
PLAIN_IDS = ['a,"b"\nc', "Zoë", "a=1"]
ORDERS = [
    ("before", "EUR", "2024-02-29T23:59:59.999999Z"),
    ("first", "EUR", "2024-03-01T00:00:00Z"),
    ("last", "EUR", "2024-03-31T23:59:59.999999Z"),
    ("after", "EUR", "2024-04-01T00:00:00Z"),
    ("yen", "JPY", "2024-03-10T00:00:00Z"),
    ("dinar", "KWD", "2024-03-10T00:00:00Z"),
    *((name, "EUR", "2024-05-01T00:00:00Z") for name in FORMULAS + LITERAL_IDS + PLAIN_IDS),
    *((f"many-{index}", "EUR", "2024-06-01T00:00:00Z") for index in range(26)),
]


@pytest.fixture(scope="module")
def populated_namespace(servers):
    """Yields a namespace with `ORDERS`. Each order's merchant_id equals its order_id."""
    decisions = [set_courier(lane=lane) for lane in ("mitte", "tokyo")]
    for name, currency, at in ORDERS:
        order_decisions = build_decisions(
            HAPPY_PATH, name, "tokyo" if name == "yen" else "mitte", at=at
        )
        order_decisions[0] |= {"merchant_id": name, "currency": currency}
        decisions += order_decisions
    decisions += build_july_decisions()
    with Deployment(servers) as ns:
        ns.init()
        assert {outcome.status for outcome in ns.send_and_process(decisions)} == {"applied"}
        # Kafka assigns the posting times, so exchange them with the decisions' event times.
        ns.execute_sql(
            "UPDATE fact_rows SET posted_at = at, at = posted_at WHERE posted_at IS NOT NULL"
        )
        yield ns


def build_july_decisions():
    """Returns a live order with tax and wallet credit, a historical order and a payout."""
    at, decisions = "2024-07-01T00:00:00Z", []
    credit = {"code": "credit", "payer": "wallet", "payee": "customer", "amount": 500}
    for order_id, terms in (
        ("live", {"merchant_id": "both", "tax": 70, "charges": [credit]}),
        ("imported", {"merchant_id": "both", "historical": True}),
    ):
        submit, *steps = build_decisions(HAPPY_PATH, order_id, at=at)
        decisions += [submit | terms, *steps]
    payout = {"merchant_id": "both", "currency": "EUR", "amount": 3000}
    return [*decisions, build_decision("PAYOUT", None, at=at, **payout)]


def record_balance_queries(connection, period, **options):
    """Returns the balances of `period`, and the (statement, parameters) pairs that were run."""
    statements = []
    event.listen(connection, "before_cursor_execute", lambda *call: statements.append(call[2:4]))
    return list(read_balances(connection, period, **options)), statements[:]


def fetch_csv_rows(console, **query):
    response = console.get("/balances.csv", **query)
    assert response.headers["Content-Type"] == "text/csv; charset=utf-8"
    return list(csv.DictReader(io.StringIO(response.data.decode("utf-8-sig"), newline="")))


def test_csv_matches_the_ledger_entries_of_the_period(populated_namespace, console):
    expected = populated_namespace.execute_sql("""
        SELECT account, currency, tenant, lane, coalesce(party, '') AS party,
            sum(amount)::text AS minor_units, count(*)::text AS entries, 'false' AS historical
        FROM ledger_entries WHERE order_id IN ('first', 'last', 'yen', 'dinar')
        GROUP BY 1, 2, 3, 4, 5
    """)
    rows = fetch_csv_rows(console, **MARCH)
    assert tuple(rows[0]) == expected[0]._fields
    assert sorted(tuple(row.values()) for row in rows) == sorted(expected)


def test_page_matches_the_ledger_entries_of_the_period(populated_namespace, console):
    page = console.wait_for_text("By account", "/balances", **MARCH)
    expected = populated_namespace.execute_sql("""
        SELECT account, count(*)::text, round(sum(amount) / 100.0, 2)::text FROM ledger_entries
        WHERE order_id IN ('first', 'last') GROUP BY 1
    """)
    assert {
        (account, entries, amount.replace("\N{MINUS SIGN}", "-"))
        for account, currency, _, entries, amount in parse_html_table(page, "By account")
        if currency == "EUR"
    } == set(expected)
    assert [row[0].split()[0] for row in parse_html_table(page, "By merchant in EUR")] == [
        "first",
        "last",
    ]


@pytest.mark.parametrize(
    ("query", "merchants"),
    [
        ({"from": "2024-02-29", "to": "2024-02-29"}, ["before"]),
        ({"from": "0001-01-01", "to": "2024-03-01"}, ["before", "first"]),
        ({"from": "2024-03-31", "to": "2024-04-01"}, ["after", "last"]),
        ({**MARCH, "lane": "tokyo"}, ["yen"]),
        ({**MARCH, "tenant": " ", "lane": " tokyo "}, ["yen"]),
        ({"from": "2024-05-01", "to": "2024-05-01", "lane": "tokyo"}, []),
    ],
)
def test_period_filters_by_utc_day_tenant_and_lane(console, query, merchants):
    assert [
        row["party"] for row in fetch_csv_rows(console, account="merchant", **query)
    ] == merchants


@pytest.mark.parametrize(
    ("order", "currency", "total"),
    [("yen", "JPY", "3,399"), ("first", "EUR", "33.99"), ("dinar", "KWD", "3.399")],
)
def test_amount_uses_the_currency_exponent(console, order, currency, total):
    assert f"{total} {currency}" in console.fetch_page("/order", id=order)
    page = console.wait_for_text(
        "By account", "/balances", account="customer", **{"from": "2024-03-01", "to": "2024-03-10"}
    )
    assert parse_html_table(page, f"By customer in {currency}")[0][1] == f"\N{MINUS SIGN}{total}"


def test_csv_escapes_formulas_and_literals_and_preserves_other_text(console):
    rows = fetch_csv_rows(console, account="merchant", **{"from": "2024-05-01", "to": "2024-05-01"})
    assert {row["party"] for row in rows} == {
        *PLAIN_IDS,
        *(f"'{text}" for text in FORMULAS + LITERAL_IDS),
    }


def test_page_trims_a_lane_and_reports_an_unknown_one_with_near_matches(console):
    page = console.wait_for_text("By account", "/balances", **MARCH, lane="tokyo ")
    assert parse_html_table(page, "By merchant in JPY") == [["yen tokyo, default", "3,100"]]
    assert 'name="lane" value="tokyo"' in page and "as of <span data-age=" in page
    assert "/party?kind=merchant&amp;tenant=default&amp;lane=tokyo&amp;id=yen" in page

    for query, message in (
        ({"lane": "tokio"}, "There is no lane 'tokio'; did you mean 'tokyo'?"),
        ({"tenant": "defualt"}, "There is no tenant 'defualt'; did you mean 'default'?"),
        ({"tenant": "default", "lane": "x"}, "There is no lane 'x' in tenant 'default'"),
    ):
        page = console.wait_for_text(message, "/balances", **MARCH, **query)
        assert "No ledger entries" not in page
        response = console.get("/balances.csv", **MARCH, **query)
        assert response.status == 400 and message in extract_text(response.data.decode())
    console.wait_for_text("No ledger entries", "/balances", lane="tokyo")


def test_lane_that_shares_its_digest_with_another_lane_is_found(console, monkeypatch):
    # `read_lanes` returns only one of the lanes that have the same digest.
    monkeypatch.setattr(lanes, "read_lanes", lambda _: {("default", "mitte")})

    console.wait_for_text("By merchant", "/balances", **ALL_TIME, tenant="default", lane="tokyo")


def test_the_page_lists_the_largest_parties_and_the_csv_all(console):
    day = {"from": "2024-06-01", "to": "2024-06-01", "account": "merchant"}
    assert (
        len(
            parse_html_table(
                console.wait_for_text("The largest of 26", "/balances", **day), "By merchant in EUR"
            )
        )
        == 25
    )
    assert len(fetch_csv_rows(console, **day)) == 26


def test_page_includes_payouts_and_separates_historical_orders(console):
    page = console.wait_for_text("By account", "/balances", **JULY)

    live_amounts, historical_amounts = (
        {row[0]: row[-1].replace("\N{MINUS SIGN}", "-") for row in parse_html_table(page, label)}
        for label in ("By account", "Historical orders")
    )
    assert live_amounts == {
        "customer": "-29.69",
        "hold": "0.00",
        "clearing": "0.00",
        "merchant": "1.00",
        "courier": "3.99",
        "platform": "-1.00",
        "tax": "0.70",
        "wallet": "-5.00",
        "payout": "30.00",
    }
    assert historical_amounts["merchant"] == "31.00"
    assert parse_html_table(page, "By merchant in EUR") == [["both mitte, default", "1.00"]]
    assert [
        (row["party"], row["minor_units"], row["historical"])
        for account in ("merchant", "wallet", "payout")
        for row in fetch_csv_rows(console, account=account, **JULY)
    ] == [
        ("both", "3100", "true"),
        ("both", "100", "false"),
        ("u", "-500", "false"),
        ("", "3000", "false"),
    ]


def test_whole_ledger_sums_read_the_running_balances(populated_namespace, console):
    ns = populated_namespace
    period = balances.parse_balance_period(ALL_TIME)
    with Database(ns.settings.database, ns.name) as database, database.snapshot() as connection:
        rows, statements = record_balance_queries(connection, period, by_customer=False)
        assert connection.exec_driver_sql("SHOW enable_seqscan").scalar() == "on"

    assert [statement for statement, _ in statements if "ledger_entries" in statement] == []
    assert Counter(rows) == Counter(
        ns.execute_sql("""
            SELECT account, currency, tenant, lane,
                CASE WHEN account IN ('merchant', 'courier') THEN party END AS party,
                sum(amount), count(*), historical
            FROM ledger_entries GROUP BY 1, 2, 3, 4, 5, 8
        """)
    )
    assert [tuple(row.values()) for row in streams.balances(settings=ns.settings)] == (
        ns.execute_sql(
            "SELECT currency, account, sum(amount) FROM ledger_entries GROUP BY 1, 2 ORDER BY 1, 2"
        )
    )
    # A period that lacks only the first order must not use the running balances.
    query = {**ALL_TIME, "from": MARCH["from"], "account": "merchant"}
    merchants = {row["party"] for row in fetch_csv_rows(console, **query)}
    assert ("first" in merchants, "before" in merchants) == (True, False)
    assert {row["party"] for row in fetch_csv_rows(console, account="customer", **ALL_TIME)} == {
        "u"
    }


def test_aborted_download_closes_its_transaction(console):
    def repeat_balance(connection, period):
        connections.append(connection)
        return itertools.repeat(Balance("merchant", "EUR", "t", "l", "m", 1, 1, False))

    connections = []
    gc.disable()  # An idle console may not run garbage collection for hours.
    try:
        with patch.object(balances, "read_balances", repeat_balance):
            response = urllib3.request(
                "GET", console.build_url("/balances.csv"), preload_content=False
            )
            assert response.read(100)
            response.close()
            wait_until(lambda: connections[0].closed)
    finally:
        gc.enable()


@pytest.mark.single_server
def test_period_query_uses_the_time_index(populated_namespace):
    period = Period(datetime(2024, 3, 1, tzinfo=UTC), datetime(2024, 3, 2, tzinfo=UTC))
    with (
        Database(populated_namespace.settings.database, populated_namespace.name) as database,
        database.snapshot() as connection,
    ):
        rows, statements = record_balance_queries(connection, period)
        assert rows
        statement, parameters = statements[-1]
        # With so few rows, the planner would prefer a full scan or a join from the orders.
        for plan_type in "seqscan", "indexscan", "nestloop":
            connection.exec_driver_sql(f"SET LOCAL enable_{plan_type} = off")
        plan = connection.exec_driver_sql(f"EXPLAIN {statement}", parameters).scalars().all()
    scan_index = next(
        index for index, line in enumerate(plan) if "Index Scan on ledger_by_time" in line
    )
    assert "Index Cond" in plan[scan_index + 1]
