"""`payouts` pays each party what it is owed, once."""

import json
import signal
from functools import partial

import pytest

from orderlane import streams
from orderlane.schemas.errors import InputError, OrderlaneError, UnavailableError
from orderlane.schemas.messages.validation import MAX_AMOUNT
from tests.support.command_line import assert_command_fails
from tests.support.decisions import build_decision, find_lane_for_partition, set_courier
from tests.support.deployment import wait_until
from tests.support.manual import ROOT
from tests.support.payouts import (
    KILLED_ORDERLANE,
    assert_all_applied,
    build_order,
    build_party_decision,
    send_at_times,
)
from tests.support.releases import load_database, load_topics

LONG_ID = "x" * 200


def run_payouts(ns, confirm=lambda _: True, tenant="default", through="2025-03-31", **options):
    return streams.payouts(
        tenant, through=through, confirm=confirm, settings=ns.settings, **options
    )


def list_amounts(payouts):
    return [(payout.party, payout.currency, payout.amount) for payout in payouts]


def read_paid_amounts(ns):
    query = "SELECT party, amount FROM payouts WHERE status = 'paid' ORDER BY 1, posted_at"
    return ns.execute_sql(query)


def credit_merchants(ns, amounts, lane="mitte"):
    decisions = [
        build_party_decision("PAY-IN", amount, lane, merchant_id=merchant_id)
        for merchant_id, amount in amounts
    ]
    send_at_times(ns, {"2025-03-10T12:00:00Z": decisions})


def test_a_party_is_owed_its_entries_through_the_date_less_payouts_up_to_its_balance(ns):
    march_decisions = [
        set_courier(),
        set_courier(tenant="other"),
        *build_order("1", 1000, tip=100),
        *build_order("2", 700, currency="USD"),
        *build_order("3", 9000, historical=True),
        *build_order("4", 800, merchant_id="refunded"),
        *build_order("5", 600, merchant_id="prepaid"),
        *build_order("6", 500, merchant_id=LONG_ID, payment_method="cash"),
        *(decision | {"tenant": "other"} for decision in build_order("1", 50)),
    ]
    april_decisions = [
        *build_order("7", 5000),
        build_decision("REFUND", "4", amount=300, payer="merchant"),
        *build_order("8", 2000, merchant_id="prepaid"),
        build_party_decision("PAYOUT", 250, merchant_id="prepaid"),
        build_party_decision("PAY-IN", 500, courier_id="c"),
    ]
    send_at_times(
        ns, {"2025-03-31T23:59:00Z": march_decisions, "2025-04-01T00:01:00Z": april_decisions}
    )
    with ns.run_worker_thread():
        declined = run_payouts(ns, confirm=lambda _: False)
        assert_all_applied(ns)
        assert (declined.applied, read_paid_amounts(ns)) == (0, [("prepaid", 250)])

        result = run_payouts(ns)

        assert (result.plan, result.applied, result.passed) == (declined.plan, 5, True)
        # The courier still held 500 in cash at the end of March.
        assert list_amounts(result.plan.payouts) == [
            ("m", "EUR", 1000),
            ("m", "USD", 700),
            ("prepaid", "EUR", 350),
            ("refunded", "EUR", 500),
            (LONG_ID, "EUR", 500),
        ]
        assert run_payouts(ns).plan.payouts == []

        ns.send([build_decision("PAYOUT-FAILED", None, payout_id="payouts:merchant:EUR:1:m")])
        [repayment] = run_payouts(ns).plan.payouts
        assert (repayment.operation_id, repayment.amount) == ("payouts:merchant:EUR:2:m", 1000)

        # In New York, April's decisions were recorded on March 31.
        result = run_payouts(ns, time_zone="America/New_York")
        expected_amounts = [("c", "EUR", 100), ("m", "EUR", 5000), ("prepaid", "EUR", 2000)]
        assert list_amounts(result.plan.payouts) == expected_amounts
    assert ns.execute_sql("SELECT tenant, balance FROM balances WHERE balance <> 0") == [
        ("other", 50)
    ]
    ns.assert_consistent()


def test_a_plan_that_became_outdated_pays_nobody_twice(ns):
    credit_merchants(ns, [("drained", 300), ("raced", 100), ("same", 200)])
    later_credits = [
        build_party_decision("PAY-IN", amount, merchant_id=party)
        for party, amount in (("raced", 1000), ("same", 1000))
    ]
    send_at_times(
        ns, {"2025-04-10T12:00:00Z": later_credits[:1], "2025-05-10T12:00:00Z": later_credits[1:]}
    )

    def run_competing_payouts(_):
        def drain_balance(_):
            ns.send([build_party_decision("PAYOUT", 1, merchant_id="drained")])
            return True

        [rejected] = run_payouts(ns, confirm=drain_balance).unpaid
        assert (rejected.party, rejected.reason) == ("drained", "exceeds_balance")
        return True

    with ns.run_worker_thread():
        result = run_payouts(ns, confirm=run_competing_payouts, through="2025-04-30")

        assert (result.applied, result.duplicates, result.passed) == (0, 1, False)
        assert [(payout.party, payout.reason) for payout in result.unpaid] == [
            ("drained", "exceeds_balance"),
            ("raced", "operation_conflict"),
        ]
        assert run_payouts(ns, through="2025-04-30").applied == 2
    assert read_paid_amounts(ns) == [
        *(("drained", 1), ("drained", 299)),
        *(("raced", 100), ("raced", 1000)),
        ("same", 200),
    ]


@pytest.mark.slow
def test_a_parked_payout_and_an_amount_above_the_limit_are_withheld(ns):
    credit_merchants(ns, [("large", MAX_AMOUNT), ("large", 5), ("manual", 100), ("planned", 200)])
    condition = "action <> 'PAYOUT' OR posted_merchant = 'large'"
    ns.execute_sql(f"ALTER TABLE fact_rows ADD CONSTRAINT parks_payouts CHECK ({condition})")
    ns.send([build_party_decision("PAYOUT", 60, merchant_id="manual")])

    with ns.run_worker_thread():
        first_result, second_result = run_payouts(ns), run_payouts(ns)
        ns.execute_sql("ALTER TABLE fact_rows DROP CONSTRAINT parks_payouts")
        streams.resume(all=True, settings=ns.settings)
        last_result = run_payouts(ns)

    assert [(payout.party, payout.amount) for payout in first_result.unpaid] == [
        ("large", 5),
        ("manual", 100),
        ("planned", 200),
    ]
    assert list_amounts(second_result.plan.payouts) == [("large", "EUR", 5)]
    assert [payout.reason for payout in second_result.unpaid] == ["parked", "parked"]
    assert last_result.passed
    assert read_paid_amounts(ns) == [
        *(("large", MAX_AMOUNT), ("large", 5)),
        *(("manual", 60), ("manual", 40)),
        ("planned", 200),
    ]


def test_payouts_rejects_bad_options_and_a_period_that_is_not_closed(ns):
    for options, message in (
        ({"through": "2999-01-01"}, r"in the future.*--through 2\d+-\d+-\d+`.*`--through now`"),
        ({"already_paid": "posted_at"}, "expected at or recorded_at"),
        ({"already_paid": "at", "nothing_paid": True}, "at most one of"),
        ({"tenant": "typo"}, "no rows are stored for tenant 'typo'"),
    ):
        with pytest.raises(InputError, match=message):
            run_payouts(ns, **options)
    # The unapplied record belongs to another tenant, but the period needs every partition.
    ns.send([set_courier(tenant="other")])
    with pytest.raises(UnavailableError, match=r"is not closed; retry in"):
        run_payouts(ns, through="now", timeout=0)
    with pytest.raises(UnavailableError, match=r"is not closed: partitions .* no progress"):
        run_payouts(ns, through="now", timeout=2.5)


@pytest.mark.slow
def test_a_killed_run_is_completed_by_the_next_run(ns):
    for partition in ns.partitions:
        amounts = [(f"m{partition}{index}", 100 + index) for index in range(3)]
        credit_merchants(ns, amounts, find_lane_for_partition(partition))
    ns.process()
    expected_rows = ns.execute_sql("SELECT party, balance FROM balances ORDER BY 1")
    command = ["payouts", "--tenant", "default", "--through", "now"]

    unconfirmed = ns.run_command(*command)
    child = ns.start_process(*command, "--yes", program=KILLED_ORDERLANE, cwd=ROOT)

    assert unconfirmed.returncode == 1 and "pass --yes" in unconfirmed.stderr
    assert "total: 606 minor units of EUR" in unconfirmed.stdout
    assert child.wait() == -signal.SIGKILL
    # The killed run's payouts are unapplied, so a rerun must not plan yet.
    blocked = ns.run_command(*command[:-1], "2025-03-31", "--yes", "--timeout", "0")
    assert_command_fails(blocked, 1, "no progress")
    with ns.run_worker_thread():
        rerun = ns.run_command(*command, "--yes", "--json")
    assert (rerun.returncode, json.loads(rerun.stdout)["applied"]) == (0, 4), rerun
    assert read_paid_amounts(ns) == expected_rows
    ns.assert_consistent()


@pytest.fixture
def upgraded_ns(empty_ns):
    """Returns the namespace that release 0.1 recorded, migrated but at outcome version 1."""
    load_topics(empty_ns, "v0.1")
    load_database(empty_ns, "v0.1")
    streams.init(settings=empty_ns.settings)
    empty_ns.process()
    return empty_ns


def read_sql_payments(ns, column, end):
    """Runs the month-end query of release 0.1, without the historical orders."""
    query = f"""
        SELECT lane, account, party, currency, sum(amount) FROM ledger_entries
        WHERE account IN ('merchant', 'courier') AND {column} < %s AND tenant = 'default'
            AND order_id IS NOT NULL AND NOT historical
        GROUP BY 1, 2, 3, 4 HAVING sum(amount) > 0
    """
    return {tuple(key): amount for *key, amount in ns.execute_sql(query, end)}


def read_payout_sums(ns, *, is_historical):
    query = """SELECT lane, account, party, currency, sum(amount) FROM payouts
        WHERE historical = %s GROUP BY 1, 2, 3, 4"""
    return {tuple(key): amount for *key, amount in ns.execute_sql(query, is_historical)}


@pytest.mark.slow
@pytest.mark.parametrize("column", ["at", "recorded_at"])
def test_what_sql_paid_before_the_upgrade_is_not_paid_again(upgraded_ns, column):
    ns = upgraded_ns
    run_now = partial(run_payouts, ns, through="now")
    with pytest.raises(OrderlaneError, match="orderlane init --outcome-version 2"):
        run_now()
    streams.init(outcome_version=2, settings=ns.settings)
    [(end,)] = ns.execute_sql(
        f"""SELECT percentile_disc(0.7) WITHIN GROUP (ORDER BY {column}) FROM ledger_entries
        WHERE account = 'merchant' AND NOT historical AND {column} < now()"""
    )
    sql_payments = read_sql_payments(ns, column, end)
    earnings = read_sql_payments(ns, column, "infinity")
    assert len(sql_payments) > 2 and sql_payments != earnings
    command = ["payouts", "--tenant", "default", "--through", end.isoformat(), "--yes"]

    with ns.run_worker_thread():
        with pytest.raises(InputError, match=r"--already-paid at.*--nothing-paid"):
            run_now()
        arguments = *command, "--already-paid", column
        child = ns.start_process(*arguments, program=KILLED_ORDERLANE, cwd=ROOT)
        assert child.wait() == -signal.SIGKILL
        for options in {}, {"nothing_paid": True}:
            with pytest.raises(InputError, match="did not finish"):
                run_payouts(ns, **options)
        record_payments = partial(run_payouts, ns, through=end, already_paid=column)
        assert record_payments().applied == len(sql_payments) - 2
        assert read_payout_sums(ns, is_historical=True) == sql_payments
        assert read_payout_sums(ns, is_historical=False) == {}

        assert run_now().passed

        assert read_payout_sums(ns, is_historical=False) == {
            key: remainder
            for key, amount in earnings.items()
            if (remainder := amount - sql_payments.get(key, 0)) > 0
        }
        assert record_payments().plan.payouts == []
        with pytest.raises(InputError, match="has already paid parties"):
            run_now(already_paid=column)
    ns.assert_consistent()


@pytest.mark.slow
def test_nothing_paid_is_needed_once_and_old_entries_have_statements(upgraded_ns):
    ns = upgraded_ns
    streams.init(outcome_version=2, settings=ns.settings)
    earnings = read_sql_payments(ns, "at", "infinity")

    with ns.run_worker_thread():
        result = run_payouts(ns, through="2001-01-01", nothing_paid=True)
        assert (result.plan.sets_marker, result.plan.payouts) == (True, [])
        assert run_payouts(ns, through="now").passed

    assert read_payout_sums(ns, is_historical=False) == earnings
    for row in ns.execute_sql("SELECT * FROM balances"):
        [section] = streams.statement(
            **{f"{row.account}_id": row.party},
            **{name: getattr(row, name) for name in ("tenant", "lane", "currency")},
            start="2001-01-01",
            end="now",
            settings=ns.settings,
        ).currencies
        assert (section.opening_balance, section.closing_balance) == (0, row.balance)
    ns.assert_consistent()


@pytest.mark.slow
def test_settlements_of_a_replaced_log_may_have_been_paid(ns):
    ns.send_and_process([set_courier(), *build_order("o", 1000)])
    topic = ns.settings.decisions_topic
    ns.cluster.admin.delete_topics([topic])[topic].result()
    wait_until(lambda: not ns.cluster.has_topic(topic))
    streams.adopt(confirm=lambda _: True, settings=ns.settings)

    with ns.run_worker_thread():
        with pytest.raises(InputError, match="before an `adopt`"):
            run_payouts(ns, through="now")
        assert run_payouts(ns, through="now", nothing_paid=True).applied == 1
