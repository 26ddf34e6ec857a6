"""`statement` itemizes a party's entries, and says whether the period can still change."""

import csv
import json
import time
from dataclasses import replace
from datetime import UTC, date, datetime
from functools import partial

import pytest

from orderlane import streams
from orderlane.schemas.errors import InputError, OrderlaneError
from orderlane.streams.admin import periods
from orderlane.streams.kafka.clients import get_lane_partition
from tests.support.command_line import assert_command_fails, run_cli_commands
from tests.support.decisions import HAPPY_PATH, build_decision, set_courier
from tests.support.payouts import (
    assert_all_applied,
    build_charge,
    build_order,
    build_party_decision,
    send_at_times,
)
from tests.support.rules import encode_json_record
from tests.support.traffic import generate_random_stream

COMMISSION = build_charge("commission", "merchant", "platform", rate_bps=2500)
COURIER_PAY = build_charge("courier_pay", "platform", "courier", 450)
FORMULA_ID = "=1+1\x1b[2J"


def list_entries(section):
    return [(entry.order_id, entry.kind, entry.code, entry.amount) for entry in section.entries]


def get_balances(section):
    return section.opening_balance, section.closing_balance


def build_march_decisions():
    amended_order = build_order("amended", 1000, tip=100, charges=[COMMISSION, COURIER_PAY])
    lines = [{"sku": "udon", "quantity": 1, "unit_price": 2000}]
    amended_order.insert(1, build_decision("AMEND", "amended", lines=lines))
    cancellation_fee = build_charge("cancellation", "customer", "merchant", rate_bps=5000)
    late_tip = build_charge("late_tip", "customer", "courier", 70)
    chargeback = build_charge("chargeback", "merchant", "customer", 30)
    commission_refund = build_charge("commission", "platform", "merchant", 25)
    return [
        *amended_order,
        *build_order("partial", 800, [*HAPPY_PATH[:-2], "F-PAY-PARTIAL"], charges=[COMMISSION]),
        *build_order("cash", 600, payment_method="cash", tip=50),
        *build_order("cancelled", 400, ["F-SUBMIT"], charges=[COMMISSION]),
        build_decision("F-CANCEL-C", "cancelled", charges=[cancellation_fee]),
        *build_order("imported", 9000, historical=True),
        *build_order("dollars", 700, currency="USD"),
        build_decision("ADJUST", "february", charges=[late_tip, chargeback]),
        build_decision("REFUND", "february", payer="merchant", charges=[commission_refund]),
        build_party_decision("PAYOUT", 500, merchant_id="m", operation_id="bounced"),
        build_decision("PAYOUT-FAILED", None, payout_id="bounced"),
        build_party_decision("PAYOUT", 40, merchant_id="m", historical=True),
        build_party_decision("PAY-IN", 650, courier_id="c"),
    ]


def test_a_statement_itemizes_the_entries_between_two_balances(ns):
    send_at_times(
        ns,
        {
            "2025-02-28T22:59:00Z": [set_courier(), *build_order("february", 1000)],
            "2025-02-28T23:01:00Z": build_march_decisions(),
            "2025-03-31T21:59:00Z": build_order(FORMULA_ID, 10),
            "2025-03-31T22:01:00Z": build_order("april", 5000),
        },
    )
    ns.process()
    assert_all_applied(ns)
    march = {"start": date(2025, 3, 1), "end": "2025-03-31", "time_zone": "Europe/Berlin"}
    # The database has applied a record from after the period, so Kafka's address is not needed.
    database_settings = streams.Settings(database=ns.settings.database, namespace=ns.name)
    read_statement = partial(streams.statement, **march, settings=database_settings)

    result = read_statement(merchant_id="m")

    euros, dollars = result.currencies
    assert not result.provisional
    assert list_entries(euros) == [
        ("amended", "charge", "goods", 2000),
        ("amended", "charge", "commission", -500),
        ("partial", "charge", "goods", 400),
        ("partial", "charge", "commission", -100),
        ("cash", "charge", "goods", 600),
        ("cancelled", "charge", "cancellation", 200),
        ("february", "adjustment", "chargeback", -30),
        ("february", "refund", None, -100),
        ("february", "adjustment", "commission", 25),
        (None, "payout", None, -500),
        (None, "payout_failure", None, 500),
        (None, "payout", "historical", -40),
        (FORMULA_ID, "charge", "goods", 10),
    ]
    assert get_balances(euros) == (1000, 3465)
    assert [(total.code, total.amount) for total in euros.totals if total.kind == "charge"] == [
        ("goods", 3010),
        ("commission", -600),
        ("cancellation", 200),
    ]
    assert (dollars.currency, get_balances(dollars)) == ("USD", (0, 700))
    assert read_statement(merchant_id="m", currency="usd").currencies == [dollars]
    [courier_euros] = read_statement(courier_id="c").currencies
    assert list_entries(courier_euros) == [
        ("amended", "charge", "tip", 100),
        ("amended", "charge", "courier_pay", 450),
        ("cash", "cash", None, -650),
        ("cash", "charge", "tip", 50),
        ("february", "adjustment", "late_tip", 70),
        (None, "pay_in", None, 650),
    ]
    assert get_balances(courier_euros) == (0, 670)
    utc_euros, _ = read_statement(merchant_id="m", time_zone="UTC", settings=ns.settings).currencies
    assert get_balances(utc_euros) == (3455, 8465)

    command = ["statement", "--merchant", "m", "--from", "2025-03-01", "--to", "2025-03-31"]
    command += ["--time-zone", "Europe/Berlin"]
    table, json_output, csv_output, conflict = run_cli_commands(
        ns, [command, [*command, "--json"], [*command, "--csv"], [*command, "--json", "--csv"]]
    )
    table_rows = [line.split() for line in table.stdout.splitlines()]
    assert "From 2025-03-01T00:00:00+01:00 until 2025-04-01T00:00:00+02:00" in table.stdout
    assert ["charge", "commission", "-600"] in table_rows
    assert ["closing_balance", "3465"] in table_rows
    assert "\x1b" not in table.stdout + csv_output.stdout
    assert "provisional" not in table.stdout
    assert json.loads(json_output.stdout)["currencies"][0]["entries"][-1]["order_id"] == FORMULA_ID
    rows = list(csv.DictReader(csv_output.stdout.splitlines()))
    *euro_rows, closing_row = (row for row in rows if row["currency"] == "EUR")
    assert sum(int(row["amount"]) for row in euro_rows) == int(closing_row["amount"]) == 3465
    assert euro_rows[-1]["order_id"] == "'=1+1\\x1b[2J"
    assert {row["provisional"] for row in rows} == {"false"}
    assert_command_fails(conflict, 2, "--json and --csv")

    ns.execute_sql("""UPDATE fact_rows SET terms = '{"goods": 1}' WHERE action = 'F-PAY-PARTIAL'""")
    with pytest.raises(
        OrderlaneError, match="posted 300 to merchant 'm', but its charges sum to 1"
    ):
        read_statement(merchant_id="m")


def test_a_statement_needs_one_party_and_is_provisional_until_its_period_is_applied(ns, caplog):
    streams.init(lifecycle="pickup", settings=ns.settings)
    pickup_actions = [*HAPPY_PATH[:4], "P-COLLECT", *HAPPY_PATH[-2:]]
    own_delivery = build_charge("own_delivery", "merchant", "courier", 5)
    terms = {"lifecycle": "pickup", "payment_method": "cash"}
    order = build_order("o", 1000, pickup_actions, tip=100, charges=[own_delivery], **terms)
    ns.send([*order, build_party_decision("PAY-IN", 1, "wedding", merchant_id="m")])
    ns.process()
    assert_all_applied(ns)
    read_statement = partial(
        streams.statement, merchant_id="m", start="2025-01-01", end="now", settings=ns.settings
    )
    for arguments, message in (
        ({}, "2 lanes.*tenant 'default', lane 'mitte'; tenant 'default', lane 'wedding'"),
        ({"merchant_id": "x"}, "merchant 'x' has no ledger entries; check the spelling"),
        ({"tenant": "x"}, "has no ledger entries in tenant 'x'"),
        ({"merchant_id": ""}, "is empty"),
        ({"courier_id": "c"}, "exactly one of"),
        ({"lane": "mitte", "currency": "USD"}, "expected one of EUR"),
        ({"end": "2024-12-31"}, "must precede"),
    ):
        with pytest.raises(InputError, match=message):
            read_statement(**arguments)

    result = read_statement(lane="mitte")

    assert result.provisional
    # With no courier, the merchant takes the cash and the courier's charges.
    assert list_entries(result.currencies[0]) == [
        ("o", "cash", None, -1100),
        ("o", "charge", "goods", 1000),
        ("o", "charge", "tip", 100),
    ]

    ns.send([build_party_decision("PAY-IN", 7, merchant_id="m")])
    read_statement = partial(read_statement, lane="mitte", end=datetime.now(UTC))
    time.sleep(periods.MAX_CLOCK_SKEW_MICROS / 1e6)
    assert read_statement().provisional
    ns.process()
    result = read_statement()
    assert (result.provisional, result.currencies[0].closing_balance) == (False, 7)

    # An unapplied record from after the period does not reopen the period.
    ns.send([build_party_decision("PAY-IN", 9, merchant_id="m")])
    assert read_statement() == result
    assert read_statement(settings=replace(ns.settings, kafka=None)).provisional
    assert "cannot confirm that the period is closed" in caplog.text


@pytest.mark.slow
def test_statements_of_random_traffic_equal_the_ledger(ns):
    records = generate_random_stream(seed=1, length=4000)
    ns.produce(
        get_lane_partition("mitte", len(ns.partitions)),
        (encode_json_record(decision) for decision, _ in records),
        key="mitte",
        headers={"content-type": "application/json"},
    )
    ns.process()
    kinds = set()
    for row in ns.execute_sql("SELECT * FROM balances"):
        [section] = streams.statement(
            **{f"{row.account}_id": row.party},
            **{name: getattr(row, name) for name in ("tenant", "lane", "currency")},
            start="2001-01-01",
            end="2999-01-01",
            settings=ns.settings,
        ).currencies
        assert get_balances(section) == (0, row.balance)
        kinds |= {total.kind for total in section.totals}
    assert kinds >= {"charge", "cash", "refund", "adjustment", "payout", "pay_in"}
