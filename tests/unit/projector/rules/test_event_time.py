"""A producer's clock cannot move an order's events into the future."""

from datetime import timedelta

import pytest

from tests.support.decisions import build_decision, set_courier
from tests.support.rules import NOW, Rules

LIMIT = NOW + timedelta(minutes=5)
FAR_FUTURE = "2200-01-01T00:00:00Z"


def test_a_time_at_the_limit_is_kept_and_a_later_one_is_capped():
    rules = Rules.create_with_order("submitted")

    uncapped_outcome = rules.send_one(build_decision("F-MERCHANT-ACCEPT", at=LIMIT.isoformat()))
    capped_outcome = rules.send_one(build_decision("F-PREPARE", at=FAR_FUTURE))
    later_outcome = rules.send_one(build_decision("F-READY"), recorded_at=NOW + timedelta(hours=1))

    assert (uncapped_outcome.at, "capped" in uncapped_outcome.detail) == (LIMIT, False)
    assert (capped_outcome.status, capped_outcome.at) == ("applied", LIMIT)
    assert f"{FAR_FUTURE} is more than 5 minutes" in capped_outcome.detail
    assert later_outcome.at == NOW + timedelta(hours=1)


@pytest.mark.parametrize(
    "decision",
    [build_decision("F-SUBMIT", "new"), build_decision("F-READY", "unknown"), set_courier()],
    ids=["root edge", "rejection", "capacity"],
)
def test_every_kind_of_fact_is_capped(decision):
    assert Rules().send_one(decision | {"at": FAR_FUTURE}).at == LIMIT


def test_a_scheduled_order_is_capped_at_its_activation():
    tomorrow = NOW + timedelta(days=1)
    rules = Rules()
    rules.apply(build_decision("F-SCH-CREATE", activate_at=tomorrow.isoformat()))

    activation_outcome = rules.send_one(build_decision("F-SCH-ACT", at=FAR_FUTURE))

    assert (activation_outcome.status, activation_outcome.at) == ("applied", tomorrow)
    assert rules.send_one(build_decision("F-MERCHANT-ACCEPT")).at == tomorrow
