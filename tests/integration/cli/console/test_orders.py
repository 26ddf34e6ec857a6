"""Tests the search for a party's orders, and an order's money on its page and in `show`."""

import re

import pytest
from sqlalchemy import event

from orderlane import streams
from orderlane.projector.queries import cleanup_plan, order_counts, search
from orderlane.projector.storage.database import Database
from orderlane.projector.storage.selection import Selection
from tests.support.command_line import parse_stdout_lines, run_cli_commands
from tests.support.console import extract_text, parse_html_table
from tests.support.decisions import HAPPY_PATH, build_decision, build_decisions, set_courier
from tests.support.deployment import Deployment

MARKUP = "<b>x</b>\x1b[2J"
ESCAPED_MARKUP = r"<b>x</b>\x1b[2J"
LINES = [
    {"sku": "ramen", "quantity": 1, "unit_price": 1000, "name": MARKUP},
    {"sku": "ramen", "quantity": 2, "unit_price": 1000, "options": f"no {MARKUP}"},
]
COMMISSION = {"code": "commission", "payer": "merchant", "payee": "platform", "rate_bps": 2500}
LATE_TIP = {"code": "late_tip", "payer": "customer", "payee": "courier", "amount": 200}
EXPECTED_CHARGES = [
    ("goods", "customer", "merchant", 3000),
    ("delivery_fee", "customer", "courier", 299),
    ("service_fee", "customer", "platform", 50),
    ("tax", "customer", "tax", 210),
    ("commission", "merchant", "platform", 750),
]
LANES = [f"lane-{index}" for index in range(6)]
FINISHED_COUNT = search.MAX_SEARCH_RESULTS + 2


@pytest.fixture(scope="module")
def populated_namespace(servers):
    submit, *steps = build_decisions(HAPPY_PATH)
    submit |= {"charges": [COMMISSION], "payment_method": "cash", "payment_ref": "pay-1"}
    changes = {"lines": LINES, "tax": 210, "tip": 0, "discount": 0, "attributes": {"items": MARKUP}}
    decisions = [set_courier(), submit, build_decision("AMEND", **changes), *steps]
    decisions.append(build_decision("ADJUST", charges=[LATE_TIP], operation_id="tip"))
    # These merchants have no row in `resource_rows`, because they never accept an order.
    for lane in LANES:
        decisions.append(build_decision("F-SUBMIT", lane, lane, merchant_id="chain"))
        decisions.append(build_decision("F-CANCEL-C", lane, lane))
    decisions.append(build_decision("F-SUBMIT", "oldest", merchant_id="busy", customer_id="ann"))
    for index in range(FINISHED_COUNT):
        terms = {"merchant_id": "busy", "customer_id": None}
        decisions.append(build_decision("F-SUBMIT", f"busy-{index}", **terms))
        decisions.append(build_decision("F-CANCEL-C", f"busy-{index}"))
    decisions += [set_courier(1, "dropped"), *build_decisions(HAPPY_PATH[:4], "reassigned")]
    for courier_id in "dropped", "c", "dropped", "c":
        decisions.append(build_decision("ALLOCATE", "reassigned", courier_id=courier_id))
    with Deployment(servers) as ns:
        ns.init()
        assert {outcome.status for outcome in ns.send_and_process(decisions)} == {"applied"}
        yield ns


def fetch_related_order_ids(console, name):
    page = console.fetch_page("/search", q=name)
    return [row[0] for row in parse_html_table(page, "Related orders")]


@pytest.mark.parametrize(
    ("name", "expected_ids"),
    [
        ("ann", ["oldest"]),
        ("pay-1", ["o"]),
        ("chain", LANES),
        ("c", ["o", "reassigned"]),
        ("dropped", ["reassigned"]),
    ],
)
def test_search_finds_orders_by_customer_payment_merchant_and_courier(console, name, expected_ids):
    assert sorted(fetch_related_order_ids(console, name)) == expected_ids


def test_search_lists_open_orders_first_and_then_the_latest(console):
    latest_ids = [f"busy-{index}" for index in reversed(range(FINISHED_COUNT))]
    expected_ids = ["oldest", *latest_ids][: search.MAX_SEARCH_RESULTS]
    assert fetch_related_order_ids(console, "busy") == expected_ids


@pytest.mark.single_server
def test_queries_for_open_and_related_orders_use_an_index_condition(populated_namespace):
    ns, statements = populated_namespace, []

    def record_statement(*call):
        statements.append(call[2:4])

    with Database(ns.settings.database, ns.name) as database, database.snapshot() as connection:
        event.listen(connection, "before_cursor_execute", record_statement)
        assert order_counts.read_order_counts(connection, active=True).orders.total() == 2
        assert len(list(order_counts.count_active_orders_by_state(connection, "food"))) == 2
        assert len(cleanup_plan.read_unfinished_orders(connection, Selection())) == 2
        assert search.search_by_id(connection, "busy", []).related_orders
        event.remove(connection, "before_cursor_execute", record_statement)
        # With so few rows, the planner would prefer a full scan.
        connection.exec_driver_sql("SET LOCAL enable_seqscan = off")
        plan = "\n".join(
            line
            for statement, parameters in statements
            if "open_order_rows" in statement or ") related," in statement
            for line in connection.exec_driver_sql(f"EXPLAIN {statement}", parameters).scalars()
        )
        # A hash or merge join on `state` would read every open order, so none may be possible.
        connection.exec_driver_sql("SET LOCAL enable_nestloop = off")
        overdue_plan = connection.exec_driver_sql("EXPLAIN TABLE overdue_orders").scalars().all()

    state_conditions = [line for line in overdue_plan if re.search(r"\bstate = ", line)]
    assert state_conditions
    assert [line for line in state_conditions if re.search("(Hash|Merge) Cond", line)] == []
    for index in "merchant", "customer", "payment":
        assert f"orders_by_{index}" in plan
    assert "allocations_by_courier" in plan
    scans = re.findall(r".* on (?:order|allocation)_rows .*\n.*", plan)
    assert len(scans) > 8
    assert [scan for scan in scans if not re.search("(Index|Recheck) Cond", scan)] == []


def test_order_page_shows_lines_charges_adjustments_and_attributes(populated_namespace, console):
    page = console.fetch_page("/order", id="o")

    assert "<b>" not in page and "\x1b" not in page
    assert parse_html_table(page, "Lines") == [
        ["ramen", f"{ESCAPED_MARKUP} ramen", "1", "1", "10.00"],
        ["ramen#2", f"ramen no {ESCAPED_MARKUP}", "2", "2", "10.00"],
        ["Delivery fee", "2.99"],
        ["Service fee", "0.50"],
        ["Tax", "2.10"],
    ]
    assert parse_html_table(page, "Attributes") == [["items", ESCAPED_MARKUP]]
    assert parse_html_table(page, "Charges") == [
        ["AMEND", *names, f"{amount / 100:.2f}"] for *names, amount in EXPECTED_CHARGES
    ]
    assert parse_html_table(page, "Adjustments") == [
        ["ADJUST", "late_tip", "customer", "courier", "2.00"]
    ]
    [(posted_at,)] = populated_namespace.execute_sql("""
        SELECT DISTINCT to_char(posted_at AT TIME ZONE 'UTC', 'YYYY-MM-DD HH24:MI:SS')
        FROM ledger_entries WHERE operation_id = 'tip'
    """)
    text = extract_text(page)
    for expected_text in "Payment method cash", "Adjusted 2.00 EUR", f"tip · posted {posted_at}":
        assert expected_text in text
    assert "AMEND →" not in text and "F-SETTLE → settled" in text


def test_show_reports_the_same_money_in_python_json_and_tables(populated_namespace):
    details = streams.show("o", settings=populated_namespace.settings)
    table, json_result = run_cli_commands(
        populated_namespace, [("show", "o"), ("show", "o", "--json")]
    )

    expected_charges = [*EXPECTED_CHARGES, tuple(LATE_TIP.values())]
    [json_details] = parse_stdout_lines(json_result)
    assert json_details["order_charges"] == details.order_charges
    assert json_details["order_lines"] == details.order_lines
    assert [
        (row["code"], row["payer"], row["payee"], row["amount"]) for row in details.order_charges
    ] == expected_charges
    assert [(line["line_id"], line["name"]) for line in details.order_lines] == [
        ("ramen", MARKUP),
        ("ramen#2", None),
    ]
    expected_fields = {"tax": 210, "payment_method": "cash", "adjusted": 200}
    expected_fields["attributes"] = {"items": MARKUP}
    for order in details.order, json_details["order"]:
        assert {name: order[name] for name in expected_fields} == expected_fields
    assert table.stdout.replace("\n", "").isprintable()
    posted_at = json_details["ledger_entries"][-1]["posted_at"][:19]
    lines = {" ".join(line.split()) for line in table.stdout.splitlines()}
    assert lines >= {
        "cash settled pay-1 EUR 3559 210 0 3559 0 200",
        f"items {ESCAPED_MARKUP}",
        f"ramen#2 ramen no {ESCAPED_MARKUP} 2 1000 2",
        "adjustment tip late_tip customer courier 200",
        f"{posted_at}Z tip adjustment courier c 200",
    }
