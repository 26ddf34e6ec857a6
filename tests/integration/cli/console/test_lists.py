"""Tests the order list, the party pages, their statements and the search for parties."""

import csv
import html
import io
import re
from urllib.parse import parse_qsl

import pytest

from orderlane.cli.console import order_pager
from orderlane.cli.console.pages import party, statement
from orderlane.projector.queries import order_list
from orderlane.projector.queries import statement as statement_queries
from tests.support.command_line import run_cli_commands
from tests.support.console import extract_text, parse_html_table
from tests.support.decisions import (
    HAPPY_PATH,
    build_charge,
    build_decision,
    build_decisions,
    set_courier,
    set_merchant,
)
from tests.support.deployment import Deployment

CHAIN_LANES = [f"lane-{index}" for index in range(9)]
MITTE = {"tenant": "default", "lane": "mitte"}
UNSAFE_ID = '../"a\r\nb;寿司'
MITTE_ORDER_IDS = ["paid", "moved", "42", "of-42", "spaced"]
ALL_TIME = {"from": "2000-01-01", "to": "2100-01-01"}


@pytest.fixture(scope="module")
def populated_namespace(servers):
    payout = {"merchant_id": "m", "currency": "EUR"}
    decisions = [set_courier(), set_courier(1, "dropped"), set_merchant(7)]
    decisions += build_decisions(HAPPY_PATH, "paid")
    decisions[3] |= {"payment_ref": "pay-1", "at": "2024-05-01T12:00:00Z"}
    decisions[3]["charges"] = [build_charge("wallet", "customer", 500)]
    decisions += [
        set_merchant(1, UNSAFE_ID),
        build_decision("REFUND", "paid", amount=100),
        build_decision("ADJUST", "paid", charges=[build_charge("platform", "wallet", 300)]),
        build_decision("PAYOUT", None, **payout, amount=1000, operation_id="007"),
        build_decision("PAYOUT", None, **payout, amount=500, operation_id="second"),
        *build_decisions(HAPPY_PATH[:4], "moved"),
        *(build_decision("ALLOCATE", "moved", courier_id=name) for name in ("dropped", "c")),
        build_decision("F-SUBMIT", "42", customer_id=None),
        build_decision("F-SUBMIT", "of-42", merchant_id="42", customer_id=None),
        build_decision("F-SUBMIT", "spaced", merchant_id="42 ", customer_id=None),
        build_decision("F-SUBMIT", "foreign", CHAIN_LANES[0], tenant="other", merchant_id="chain"),
    ]
    for lane in CHAIN_LANES:
        decisions.append(build_decision("F-SUBMIT", lane, lane, merchant_id="chain"))
        decisions.append(build_decision("F-CANCEL-C", lane, lane))
    with Deployment(servers) as ns:
        ns.init(12)
        outcomes = ns.send_and_process(decisions)
        assert [outcome for outcome in outcomes if outcome.status != "applied"] == []
        yield ns


def fetch_all_pages(console, path, **query):
    pages = [console.fetch_page(path, **query)]
    while match := re.search(r'rel="next" href="\?([^"]*)"', pages[-1]):
        pages.append(console.fetch_page(path, **dict(parse_qsl(html.unescape(match[1])))))
    return pages


def parse_order_ids(*pages):
    listings = [page for page in pages if 'role="region" aria-label="Orders"' in page]
    return [row[0] for page in listings for row in parse_html_table(page, "Orders")]


def test_each_filter_selects_its_orders_with_an_exact_total(console):
    for query, expected_ids in [
        ({"lane": " mitte ", "tenant": "default\t"}, MITTE_ORDER_IDS),
        ({"tenant": "other"}, ["foreign"]),
        ({"lifecycle": "food", "state": " ready"}, ["moved"]),
        ({"lane": "mitte", "status": "finished"}, ["paid"]),
        ({"merchant": " 42"}, ["of-42"]),
        ({"merchant": "42 "}, ["spaced"]),
        ({"courier": "c"}, ["paid", "moved"]),
        ({"courier": "dropped"}, []),
        ({"customer": "u", "lane": "mitte"}, ["paid", "moved"]),
        ({"payment_ref": "pay-1 "}, ["paid"]),
        ({"older_than": "7d", "age_since": "creation"}, ["paid"]),
        ({"older_than": "7d"}, []),
        ({"newer_than": "2h", "age_since": "creation", "lane": "mitte"}, MITTE_ORDER_IDS[1:]),
        ({"newer_than": "2h", "lane": "mitte"}, MITTE_ORDER_IDS),
    ]:
        page = console.fetch_page("/orders", sort="oldest", **query)
        assert parse_order_ids(page) == expected_ids, query
        assert re.search(rf"<strong>{len(expected_ids)} orders?\.", page), query


def test_invalid_input_is_an_error_that_names_the_cause(console):
    merchant = {"kind": "merchant", "id": "m"}
    for path, query, expected_text in [
        ("/orders", {"lane": "mite"}, "no lane 'mite'; did you mean 'mitte'?"),
        ("/orders", {"tenant": "nobody"}, "no tenant 'nobody'"),
        ("/orders", {"tenant": "other", "lane": "mitte"}, "no lane 'mitte' in tenant 'other'"),
        ("/orders", {"state": "redy"}, "is 'redy'; did you mean 'ready'? Expected one of"),
        ("/orders", {"state": "zzz"}, "is 'zzz'; expected one of"),
        ("/orders", {"lifecycle": "fod"}, "is 'fod'; did you mean 'food'? Expected one of"),
        ("/orders", {"older_than": "5"}, "expected a duration"),
        ("/orders", {"older_than": "2h", "newer_than": "1h"}, "older than 2h and newer than 1h"),
        ("/orders", {"merchant_id": "m"}, "no filter 'merchant_id'"),
        ("/orders", {"merchant": "a\0"}, "NUL"),
        ("/orders", {"cursor": "1.2"}, "is not from this list"),
        ("/orders", {"sort": "up"}, "expected newest or oldest"),
        ("/party", {**merchant, "kind": "cook"}, "expected one of merchant"),
        ("/party", {**merchant, "lane": CHAIN_LANES[0]}, "no merchant 'm' in lane 'lane-0'"),
        ("/statement", {**merchant, "id": "chain"}, "exists in 10 lanes"),
        ("/statement", {**merchant, "account": "wallet"}, "expected merchant"),
        ("/statement.csv", {**merchant, "from": "soon"}, "is 'soon'; expected a date"),
    ]:
        response = console.get(path, **query)
        assert response.status == 400, query
        assert expected_text in extract_text(response.data.decode())

    for path in "/statement", "/statement.csv":
        response = console.get(path, **merchant, time_zone="Mars/Base")
        page = response.data.decode()
        assert response.status == 400 and "expected an IANA name" in page
        assert 'name="time_zone" value="Mars/Base"' in page


@pytest.mark.parametrize("sort", ["oldest", "newest"])
def test_pages_are_full_and_list_each_order_once(console, monkeypatch, sort):
    monkeypatch.setattr(order_pager, "PAGE_SIZE", 4)
    pages = fetch_all_pages(console, "/orders", sort=sort)
    order_ids = parse_order_ids(*pages)[:: 1 if sort == "oldest" else -1]

    assert [len(parse_order_ids(page)) for page in pages] == [4, 4, 4, 3]
    assert sorted(order_ids) == sorted([*MITTE_ORDER_IDS, *CHAIN_LANES, "foreign"])
    assert [name for name in order_ids if name in MITTE_ORDER_IDS] == MITTE_ORDER_IDS
    assert "15 orders. This page has 5 to 8." in extract_text(pages[1])


def test_unfinished_scan_is_reported_and_its_total_is_not_exact(console, monkeypatch):
    monkeypatch.setattr(order_list, "MAX_SCANNED_ORDERS", 1)
    monkeypatch.setattr(order_list, "MAX_COUNTED_ORDERS", 1)
    monkeypatch.setattr(order_pager, "PAGE_SIZE", 1)
    query = {"merchant": "m", "status": "finished"}
    monkeypatch.setattr(order_pager, "MAX_SCANS_PER_PAGE", 1000)
    assert parse_order_ids(console.fetch_page("/orders", **query)) == ["paid"]
    assert "At least 2 orders." in extract_text(console.fetch_page("/orders", merchant="m"))
    console.wait_for_text("15 orders as of", "/orders")
    console.wait_for_text("Show 5 orders as of", "/orders", status="open")

    monkeypatch.setattr(order_pager, "MAX_SCANS_PER_PAGE", 1)
    pages = fetch_all_pages(console, "/orders", **query)
    assert [parse_order_ids(page) for page in pages] == [[], ["paid"]]
    assert ["Continue the search" in page for page in pages] == [True, False]
    assert "The total is unknown." in pages[0]


def test_search_links_each_party_with_its_tenant_and_lane(console):
    page = console.fetch_page("/search", q="chain")
    expected_lanes = [*(f"default / {lane}" for lane in CHAIN_LANES), "other / lane-0"]
    assert parse_html_table(page, "Parties") == [
        ["merchant", "chain", lane] for lane in expected_lanes
    ]
    assert len(parse_html_table(page, "Related orders")) == 10
    choice = console.fetch_page("/party", kind="merchant", id="chain")
    assert [row[1] for row in parse_html_table(choice, "Lanes")] == expected_lanes
    party_page = console.fetch_page("/party", kind="merchant", id="chain", tenant="other")
    assert parse_order_ids(party_page) == ["foreign"]

    page = console.fetch_page("/search", q="42")
    assert parse_order_ids(page) == ["42"]
    assert 'href="/party?kind=merchant&amp;tenant=default&amp;lane=mitte&amp;id=42"' in page
    customers = parse_html_table(console.fetch_page("/search", q="u"), "Parties")
    assert [row[0] for row in customers] == ["customer"] * 11


def test_party_pages_show_load_money_and_orders(console, monkeypatch):
    monkeypatch.setattr(party, "MAX_PAYOUTS", 1)
    page = console.fetch_page("/party", kind="merchant", id="m ", **MITTE)
    for expected_text in "Capacity 7 In use 0", "Balance 16.00 EUR", "Show more payouts":
        assert expected_text in extract_text(page)
    assert parse_order_ids(page) == ["42", "moved", "paid"]
    page = console.fetch_page("/party", kind="merchant", id="m", payouts="all")
    assert [(row[0], row[1], row[3]) for row in parse_html_table(page, "Payouts")] == [
        ("second", "paid", "5.00 EUR"),
        ("007", "paid", "10.00 EUR"),
    ]
    monkeypatch.setattr(party, "MAX_EXPANDED_PAYOUTS", 1)
    page = console.fetch_page("/party", kind="merchant", id="m", payouts="all")
    assert [row[0] for row in parse_html_table(page, "Payouts")] == ["second"]
    assert "These are the latest 1. The statement" in page

    for name, expected_cells in ("dropped", ["c no longer assigned"]), ("c", ["c", "c"]):
        page = console.fetch_page("/party", kind="courier", id=name, **MITTE)
        assert [row[4] for row in parse_html_table(page, "Orders")] == expected_cells
    assert "Capacity 1,000 In use 1 Proposed 1" in extract_text(page)

    page = console.fetch_page("/party", kind="customer", id="u", **MITTE)
    assert parse_html_table(page, "Payments") == [
        ["EUR", "33.99", "28.99", "0.00", "1.00", "27.99", "\N{MINUS SIGN}2.00"]
    ]
    customer = {"kind": "customer", "id": "u", **MITTE}
    for limit, is_exceeded in (2, False), (1, True):
        monkeypatch.setattr(statement, "MAX_CUSTOMER_ORDERS", limit)
        for path in "/party", "/statement":
            assert ("too many orders" in console.fetch_page(path, **customer)) == is_exceeded
    assert "EUR" in console.fetch_page("/statement.csv", **customer)


def test_statement_matches_the_command_and_the_ledger(populated_namespace, console, monkeypatch):
    merchant = {"kind": "merchant", "id": "m", **MITTE, **ALL_TIME}
    page = console.fetch_page("/statement", **merchant)
    assert "provisional" in page
    assert parse_html_table(page, "Totals in EUR") == [
        ["Opening balance", "", "0.00"],
        ["charge", "goods", "31.00"],
        ["payout", "", "\N{MINUS SIGN}15.00"],
        ["Closing balance", "", "16.00"],
    ]
    monkeypatch.setattr(statement, "MAX_PAGE_OPERATIONS", 2)
    assert "more than 2 operations" in console.fetch_page("/statement", **merchant)

    def fetch_csv(**query):
        text = console.fetch_page("/statement.csv", **query).removeprefix("\ufeff")
        return list(csv.DictReader(io.StringIO(text)))

    arguments = "--merchant", "m", "--from", ALL_TIME["from"], "--to", ALL_TIME["to"], "--csv"
    [result] = run_cli_commands(populated_namespace, [("statement", *arguments)])
    command_rows = csv.DictReader(io.StringIO(result.stdout))
    assert fetch_csv(**merchant) == list(command_rows)

    for account in "customer", "wallet":
        customer = {**merchant, "kind": "customer", "id": "u", "account": account}
        query = """
            SELECT amount FROM ledger_entries WHERE (account, party, lane) = (%s, 'u', 'mitte')
        """
        amounts = [amount for (amount,) in populated_namespace.execute_sql(query, account)]
        opening, *entries, closing = [int(row["amount"]) for row in fetch_csv(**customer)]
        assert (opening, sorted(entries), closing) == (0, sorted(amounts), sum(amounts))
        later_rows = fetch_csv(**customer | {"from": "2099-01-01"})
        assert [int(row["amount"]) for row in later_rows] == [sum(amounts)] * 2


def test_statement_csv_has_a_safe_file_name_and_a_statement_timeout(console, monkeypatch):
    read_draft, timeouts = statement._read_draft, []

    def record_timeout(connection, *arguments):
        timeouts.append(connection.exec_driver_sql("SHOW statement_timeout").scalar())
        return read_draft(connection, *arguments)

    monkeypatch.setattr(statement, "_read_draft", record_timeout)
    query = {"kind": "merchant", "time_zone": "Asia/Tokyo", **ALL_TIME}
    for party_id, expected_id in ("m", "m"), ("42 ", "42_"), (UNSAFE_ID, "_a_b_"):
        response = console.get("/statement.csv", id=party_id, **query)
        file_name = f"statement-merchant-{expected_id}-2000-01-01-to-2100-01-01.csv"
        assert response.headers["Content-Disposition"] == f'attachment; filename="{file_name}"'
    assert timeouts == ["2min"] * 3


def test_statement_summed_forwards_has_the_same_balances(console, monkeypatch):
    query = {"kind": "merchant", "id": "m", **MITTE}
    periods = [
        ALL_TIME,
        {"from": "2000-01-01", "to": "2000-01-02"},
        {**ALL_TIME, "from": "2099-01-01"},
    ]

    def fetch_totals():
        pages = (console.fetch_page("/statement", **query, **period) for period in periods)
        return [parse_html_table(page, "Totals in EUR") for page in pages]

    expected_totals = fetch_totals()
    assert [totals[-1][-1] for totals in expected_totals] == ["16.00", "0.00", "16.00"]
    monkeypatch.setattr(statement_queries, "_has_fewer_earlier_facts", lambda *_: True)
    assert fetch_totals() == expected_totals


def test_statement_integrity_error_is_not_reported_as_an_outage(console, monkeypatch):
    monkeypatch.setattr(statement_queries, "_itemize_charges", lambda *_: [])
    response = console.get("/statement", kind="merchant", id="m", **MITTE, **ALL_TIME)
    text = extract_text(response.data.decode())

    assert response.status == 503 and "but its charges sum to 0" in text
    assert "database is unavailable" not in text
