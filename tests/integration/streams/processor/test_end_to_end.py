"""Tests the path from decisions to orders and outcomes, on real Kafka and PostgreSQL servers."""

import dataclasses

import pytest

from tests.support.decisions import HAPPY_PATH, build_decisions, set_courier
from tests.support.proxy import DatabaseProxy


def test_an_order_is_processed_from_submission_to_settlement(ns):
    outcomes = ns.send_and_process([set_courier(), *build_decisions(HAPPY_PATH)])

    assert [outcome.status for outcome in outcomes] == ["applied"] * 13
    assert ns.execute_sql("SELECT state, version, captured FROM orders") == [("settled", 11, 3399)]
    ns.assert_consistent(ready=True)


@pytest.mark.parametrize("commit_phase", ["before", "after"])
@pytest.mark.single_server
def test_a_connection_lost_at_commit_duplicates_nothing(ns, commit_phase):
    ns.send([set_courier(), *build_decisions(HAPPY_PATH)])

    with DatabaseProxy(ns.settings.database) as proxy:
        proxy.schedule_disconnect(commit_phase)
        ns.process(settings=dataclasses.replace(ns.settings, database=proxy.url))

    assert proxy.disconnect_count == 1
    assert [(outcome.status, outcome.duplicate) for outcome in ns.read_outcomes()] == [
        ("applied", False)
    ] * 13
    assert ns.execute_sql("SELECT state, version, captured FROM orders") == [("settled", 11, 3399)]
    ns.assert_consistent(ready=True)
