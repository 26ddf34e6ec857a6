"""The traffic generator is deterministic, and each profile produces its expected outcomes."""

from dataclasses import replace
from datetime import UTC, datetime

import pytest

from tests.support.decisions import ORDER_SCRIPTS, OrderScript
from tests.support.model import Model
from tests.support.model_money import PARTY_ACTIONS
from tests.support.traffic import (
    COLLISION_PROFILE,
    MIXED_PROFILE,
    STORM_PROFILE,
    TrafficGenerator,
    TrafficProfile,
    take_decisions,
)


@pytest.mark.parametrize("profile", [MIXED_PROFILE, COLLISION_PROFILE], ids=["mixed", "collision"])
def test_the_seed_determines_the_stream(profile):
    first, repeated_stream, other = (
        take_decisions(TrafficGenerator(seed, profile), 300) for seed in (1, 1, 2)
    )

    assert first == repeated_stream != other


@pytest.mark.parametrize(
    ("profile", "expected_results"),
    [
        (MIXED_PROFILE, {"stale", "merchant_full", "courier_full", "illegal_transition"}),
        (replace(STORM_PROFILE, contention_rate=0), {"stale", "waiting", "operation_conflict"}),
    ],
    ids=["mixed", "storm"],
)
def test_a_scripted_profile_covers_every_action_and_its_anomalies(profile, expected_results):
    model, now = Model(), datetime.now(UTC)
    generator = TrafficGenerator(1, replace(profile, open_order_count=40))

    outcomes = [
        outcome
        for decision in take_decisions(generator, 5000)
        for outcome in model.process_record(decision, now)
    ]

    results = {outcome[field] for outcome in outcomes for field in ("status", "reason")}
    assert results >= expected_results and "invalid" not in results
    assert any(outcome["duplicate"] for outcome in outcomes)
    assert {
        operation["decision"]["action"]
        for operation in model.operations.values()
        if operation["outcome"]["status"] == "applied"
    } >= {*PARTY_ACTIONS, *(action for script in ORDER_SCRIPTS for action in script.actions)}


def test_a_script_sets_its_lifecycle_on_the_first_step_only():
    script = OrderScript(["F-SUBMIT", "F-MERCHANT-ACCEPT"], lifecycle="pickup")
    profile = TrafficProfile(scripts=[script], open_order_count=1, initial_resource_kinds=())

    decisions = take_decisions(TrafficGenerator(1, profile), 4)

    assert [decision.get("lifecycle") for decision in decisions] == ["pickup", None] * 2
