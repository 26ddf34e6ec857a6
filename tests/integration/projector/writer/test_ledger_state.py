"""The ledger actions give the same outcomes whether their state is in memory or is loaded."""

from collections import defaultdict

import pytest
from msgspec.structs import replace

from orderlane import streams
from orderlane.projector.writer import batch_writer, cache, money_loader, transaction
from orderlane.streams.processor import worker
from tests.support.decisions import (
    HAPPY_PATH,
    build_charge,
    build_decision,
    build_decisions,
    set_courier,
)
from tests.support.fault_injection import PROJECTED_TABLES, read_projected_rows
from tests.support.matrix.commands import resume
from tests.support.payouts import build_party_decision
from tests.support.postgres_faults import create_trigger

SOUP = [{"sku": "soup", "quantity": 4, "unit_price": 1000}]
COMMISSION = build_charge("merchant", "platform", rate_bps=2500)
LATE_TIP = [build_charge("customer", "courier", 70)]
WALLET_PAYMENT = build_charge("wallet", "customer", 500)
WALLET_REFUND = [build_charge("platform", "wallet", 300)]


def build_order_step(action, operation_id, order_id="o", **fields):
    """Returns a decision with exactly `fields`, without the defaults of `build_decision`."""
    return build_decision("", order_id, operation_id=operation_id, **fields) | {"action": action}


def build_payout(operation_id, amount):
    return build_party_decision("PAYOUT", amount, merchant_id="m", operation_id=operation_id)


def build_payout_failure(operation_id):
    return build_order_step("PAYOUT-FAILED", operation_id, None, payout_id="payout")


def build_scenario():
    """Returns decisions whose results depend on terms, attempts, balances and earlier payouts."""
    submit = build_decision("F-SUBMIT", operation_id="submit", charges=[COMMISSION, WALLET_PAYMENT])
    accept = build_order_step("F-MERCHANT-ACCEPT", "accept")
    amend_lines = build_order_step("AMEND", "amend lines", lines=SOUP, attributes={"table": "4"})
    amend_tip = build_order_step("AMEND", "amend tip", tip=0)
    late_tip = build_order_step("ADJUST", "tip", charges=LATE_TIP, courier_id="first")
    payout, failure = build_payout("payout", 1000), build_payout_failure("failure")
    return [
        *(set_courier(), set_courier(courier_id="first")),
        build_order_step("AMEND", "early amend", tax=10, wait_seconds=3600),
        submit,
        build_order_step(
            "ADJUST", "early tip", charges=LATE_TIP, courier_id="c", wait_seconds=3600
        ),
        *(amend_lines, accept, submit, amend_tip, amend_lines, accept, amend_tip),
        *build_decisions(HAPPY_PATH[2:4]),
        build_decision("ALLOCATE", courier_id="first"),
        *build_decisions(HAPPY_PATH[4:-2]),
        build_payout("payout before settlement", 1),
        build_order_step("F-PAY-PARTIAL", "capture", fulfilled=[{"sku": "soup", "quantity": 2}]),
        late_tip,
        build_order_step("ADJUST", "stranger's tip", charges=LATE_TIP, courier_id="stranger"),
        build_order_step("REFUND", "refund", amount=100, payer="merchant", charges=WALLET_REFUND),
        build_order_step("ADJUST", "second wallet refund", charges=WALLET_REFUND),
        # The merchant's balance is 2,000 of goods, less 500 of commission and the refund of 100.
        build_payout_failure("failure before payout"),
        *(payout, build_payout("excess payout", 401), failure),
        build_payout_failure("second failure"),
        build_payout("full payout", 1400),
        *(submit, amend_lines, amend_tip, late_tip, payout, failure),
    ]


def read_balances(ns):
    return dict(ns.execute_sql("SELECT party, balance FROM balances"))


def normalize_outcome(outcome):
    """Removes the fields that differ between two tenants that send the same decisions."""
    detail = outcome.detail.replace(outcome.tenant, "")
    return replace(outcome, tenant="", sequence=0, offset=0, posted_at=None, detail=detail)


def test_outcomes_do_not_depend_on_batch_size_or_cache_contents(ns):
    decisions, outcomes_by_tenant = build_scenario(), {}
    for tenant, batch_size, is_cached in (
        ("one batch", len(decisions), True),
        ("warm cache", 1, True),
        ("cold cache", 1, False),
        ("several per batch", 4, False),
    ):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(worker, "MAX_BATCH", batch_size)
            if not is_cached:
                patch.setattr(batch_writer, "LOADS_PER_EVICTION", 1)
                patch.setattr(cache, "MAX_RESOURCES", 0)
            fields = {"tenant": tenant, "at": "2020-01-01T00:00:00Z"}
            outcomes = ns.send_and_process([decision | fields for decision in decisions])
        outcomes_by_tenant[tenant] = list(map(normalize_outcome, outcomes))

    outcomes = outcomes_by_tenant["one batch"]
    assert outcomes_by_tenant == dict.fromkeys(outcomes_by_tenant, outcomes)
    last_outcomes = {outcome.operation_id: outcome for outcome in outcomes if not outcome.duplicate}
    assert {
        operation_id: outcome.reason
        for operation_id, outcome in last_outcomes.items()
        if outcome.status != "applied"
    } == {
        "payout before settlement": "exceeds_balance",
        "stranger's tip": "wrong_courier",
        "second wallet refund": "exceeds_order",
        "failure before payout": "unknown_payout",
        "excess payout": "exceeds_balance",
        "second failure": "already_failed",
    }
    duplicates = [outcome for outcome in outcomes if outcome.duplicate]
    assert len(duplicates) == 10
    for duplicate in duplicates:
        assert replace(duplicate, duplicate=False) == last_outcomes[duplicate.operation_id]
    totals = [last_outcomes[name].total for name in ("submit", "amend lines", "amend tip")]
    assert totals == [2899, 3809, 3709]
    balances = ns.execute_sql("SELECT party, balance, count(*) FROM balances GROUP BY 1, 2")
    assert sorted(balances) == [("c", 369, 4), ("first", 70, 4), ("m", 0, 4)]

    rows_before = read_projected_rows(ns)
    ns.execute_sql("UPDATE partitions SET next_offset = 0")
    ns.process()
    rows_after = read_projected_rows(ns)
    assert all(rows_after[table] == rows_before[table] for table in PROJECTED_TABLES)
    ns.assert_consistent()
    assert streams.rebuild(settings=ns.settings).passed


@pytest.mark.single_server
def test_a_rollback_discards_money_changes_and_parked_actions_resume_once(ns):
    failing_ids = "NEW.operation_id IN ('payout', 'amend', 'tip')"
    create_trigger(ns, "fact_rows", "RAISE 'blocked'", failing_ids, deferred=True)

    outcomes = ns.send_and_process(
        [
            set_courier(),
            *build_decisions(HAPPY_PATH, "settled"),
            build_decision("F-SUBMIT"),
            build_order_step("AMEND", "first amend", tax=10),
            build_payout("payout", 3000),
            build_order_step("AMEND", "amend", lines=SOUP),
            build_order_step("AMEND", "blocked amend", tip=0),
            build_order_step("ADJUST", "tip", "settled", charges=LATE_TIP, courier_id="c"),
            build_payout("small payout", 100),
        ]
    )

    unapplied = {item.operation_id: item.status for item in outcomes if item.status != "applied"}
    assert unapplied == dict.fromkeys(("payout", "amend", "blocked amend", "tip"), "parked")
    assert read_balances(ns) == {"m": 3000, "c": 399}
    assert ns.execute_sql("SELECT total, open_hold FROM orders WHERE active") == [(3409, 3409)]

    ns.execute_sql("DROP TRIGGER user_trigger ON fact_rows")
    with ns.run_worker_thread():
        resume(ns, all=True)

    assert ns.execute_sql("TABLE pending_operations") == []
    assert read_balances(ns) == {"m": 0, "c": 469}
    assert ns.execute_sql("SELECT total, open_hold FROM orders WHERE active") == [(4209, 4209)]
    ns.assert_consistent()
    assert streams.rebuild(settings=ns.settings).passed


def test_a_batch_is_split_until_its_terms_fit_the_size_limit(ns, monkeypatch):
    """A small decision can load or report all the lines of a large order."""
    lines = [{**SOUP[0], "options": "x" * 1000}] * 10
    order_ids = [f"o{index}" for index in range(8)]
    monkeypatch.setattr(money_loader, "MAX_TERMS_BYTES", 25_000)
    decisions = [set_courier()]
    for order_id in order_ids:
        decisions.append(build_decision("F-SUBMIT", order_id, lines=lines))
        decisions += build_decisions(HAPPY_PATH[1:-2], order_id)
    decisions.append(build_decision("F-SUBMIT", lines=lines))
    decisions += [build_order_step("AMEND", f"amend {tip}", tip=tip) for tip in range(8)]
    fulfilled = [{"line_id": "soup#2", "quantity": 1}]
    captures = [build_decision("F-PAY-PARTIAL", name, fulfilled=fulfilled) for name in order_ids]
    counts_by_action = defaultdict(list)

    def count_actions(batches):
        actions = [fact.action for batch in batches for fact in batch.facts]
        for action in "AMEND", "F-PAY-PARTIAL":
            counts_by_action[action].append(actions.count(action))

    with transaction.AFTER_FENCE.inject(count_actions):
        outcomes = ns.send_and_process(decisions) + ns.send_and_process(captures)

    assert {outcome.status for outcome in outcomes} == {"applied"}
    for counts in counts_by_action.values():
        assert sum(counts) == 8 and max(counts) <= 2
