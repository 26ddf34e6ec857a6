"""Tests examples/import_history.py on synthetic rows."""

import json
import subprocess
import sys
from datetime import UTC, datetime

import pytest

from tests.support.manual import ROOT

CSV = """\
Customer_placed_order_datetime,Placed_order_with_restaurant_datetime,Driver_at_restaurant_datetime,\
Delivered_to_consumer_datetime,Driver_ID,Restaurant_ID,Consumer_ID,Order_total,Amount_of_discount,\
Amount_of_tip,Refunded_amount
14 10:27:45,14 10:29:41,14 10:39:32,14 10:52:03,1,2,3,19.99,0,1.15,0
31 23:50:00,31 23:52:00,,01 00:20:00,4,5,6,1040.1,6,0.29,4.35
02 09:00:00,,,02 09:30:00,1,5,7,8.2,0,0,9
"""


def run_importer(tmp_path, text):
    path = tmp_path / "deliveries.csv"
    path.write_bytes(text.encode())
    command = [sys.executable, ROOT / "examples" / "import_history.py", path, "--month", "2026-12"]
    return subprocess.run(command, capture_output=True, text=True)


def test_import_preserves_amounts_and_is_idempotent(ns, tmp_path):
    decisions = list(map(json.loads, run_importer(tmp_path, CSV).stdout.splitlines()))
    orders = (
        "SELECT state, historical, goods, discount, tip, refunded FROM orders ORDER BY created_at"
    )

    rejections = [
        outcome for outcome in ns.send_and_process(decisions) if outcome.status != "applied"
    ]

    assert [(outcome.action, outcome.reason) for outcome in rejections] == [
        ("REFUND", "exceeds_order")
    ]
    imported_rows = ns.execute_sql(orders)
    assert imported_rows == [
        ("settled", True, 820, 0, 0, 0),
        ("settled", True, 1999, 0, 115, 0),
        ("settled", True, 104010, 600, 29, 435),
    ]
    times = dict(
        ns.execute_sql("SELECT edge, at FROM order_events WHERE order_id = '6-5-20261231T235000'")
    )
    assert times["F-ARRIVE"] == datetime(2026, 12, 31, 23, 52, tzinfo=UTC)
    assert times["F-PAYABLE"] == datetime(2027, 1, 1, 0, 20, tzinfo=UTC)
    assert {outcome.duplicate for outcome in ns.send_and_process(decisions)} == {True}
    assert ns.execute_sql(orders) == imported_rows
    ns.assert_consistent(ready=True)


@pytest.mark.parametrize(
    "csv_text",
    [
        "\ufeff" + CSV.replace("\n", "\r\n"),
        CSV.replace(",", ";"),
        CSV.replace(",", "\t"),
        CSV.replace(",", " , ").replace("\n", "\n\n"),
        CSV.replace(",1,2,3,", ",1.0,2.0,3.0,"),
    ],
)
def test_output_is_independent_of_the_csv_dialect(tmp_path, csv_text):
    result = run_importer(tmp_path, csv_text)
    assert (result.returncode, result.stdout) == (0, run_importer(tmp_path, CSV).stdout)


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        (CSV.replace("19.99", "19.995"), "line 2: order_total is '19.995'"),
        (CSV.replace("02 09:30:00", "32 09:30:00"), "line 4: delivered_to_consumer_datetime"),
        (CSV + CSV.splitlines()[1], "line 5: duplicate customer, merchant and time of line 2"),
        (CSV.replace("Driver_ID", "Driver"), "must contain column driver_id"),
        (CSV.splitlines()[0], "no rows"),
    ],
)
def test_invalid_input_reports_the_cause_and_writes_no_output(tmp_path, text, expected_error):
    result = run_importer(tmp_path, text)
    assert (result.returncode, result.stdout) == (2, "")
    assert expected_error in result.stderr
