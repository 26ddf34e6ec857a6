"""Tests from which state on cleanup must leave a cash order open, for several lifecycles."""

import pytest

from orderlane.projector.queries.cash_orders import may_have_collected_cash
from orderlane.schemas.lifecycle.effects import ResourceState
from orderlane.schemas.lifecycle.parser import read_shipped_lifecycle
from orderlane.schemas.lifecycle_check import check_lifecycle
from tests.support.lifecycles import FOOD, HIRE, LAUNDRY, PICKUP, apply_replacements
from tests.support.policies.lifecycles import PARCEL

UNPAID_STATES = {"payable", "payment_failed_retryable"}
CAPTURING_CLEANUP = """
name = "tab"

[states]
opened = { cleanup = "T-SERVE" }
served = { cleanup = "T-CLOSE" }
closed = { terminal = true }

[edges]
T-OPEN = { to = "opened", effects = ["hold"] }
T-SERVE = { from = ["opened"], to = "served" }
T-CLOSE = { from = ["served"], to = "closed", effects = ["capture", "settle"] }
"""


@pytest.mark.parametrize(
    ("text", "expected_states"),
    [
        pytest.param(FOOD, {"picked_up", "in_delivery", *UNPAID_STATES}, id="food"),
        pytest.param(
            read_shipped_lifecycle("delivery"),
            {"picked_up", "delivered", "capture_retrying"},
            id="delivery",
        ),
        pytest.param(PICKUP, UNPAID_STATES, id="no courier"),
        pytest.param(PARCEL, {"riding"}, id="one edge picks up and delivers"),
        pytest.param(LAUNDRY, {"washing"}, id="one edge returns the goods and captures"),
        pytest.param(CAPTURING_CLEANUP, {"opened", "served"}, id="cleanup would capture"),
        pytest.param(HIRE, set(), id="capture precedes pickup"),
    ],
)
def test_cash_may_be_collected_from_pickup_until_capture(text, expected_states):
    lifecycle = check_lifecycle(text)

    states = {
        state
        for state, resources in lifecycle.find_reachable_states()
        if may_have_collected_cash(lifecycle, state, resources, [])
    }

    assert states == expected_states


@pytest.mark.parametrize(
    ("actions", "expected"),
    [
        (["F-SUBMIT", "ALLOCATE", "F-ASSIGN", "F-ARRIVE", "AMEND", "F-REASSIGN-P"], False),
        (["F-PICKUP", "F-REASSIGN-P"], True),
        (["F-PAYABLE"], True),
        (["F-PAY-OK"], True),
    ],
)
def test_a_reported_pickup_counts_while_the_order_has_no_courier(actions, expected):
    old_sources = 'F-REASSIGN-P]\nfrom = ["courier_assigned"'
    lifecycle = check_lifecycle(
        apply_replacements(FOOD, (old_sources, f'{old_sources}, "picked_up"'))
    )
    resources = ResourceState(payment_status="authorized")

    assert may_have_collected_cash(lifecycle, "reassign_pending", resources, actions) is expected


@pytest.mark.parametrize(
    ("stage", "expected"), [(None, False), ("proposed", False), ("committed", True)]
)
def test_a_handover_edge_counts_only_at_the_stages_where_it_is_legal(stage, expected):
    lifecycle = check_lifecycle(
        read_shipped_lifecycle("delivery")
        + """
        [edges.QUICK-HAND-OVER]
        from = ["ready"]
        to = "delivered"
        delivery = ["committed"]
        effects = ["pick_up", "deliver", "request_capture"]
        """
    )
    resources = ResourceState(delivery=stage, payment_status="authorized")

    assert may_have_collected_cash(lifecycle, "ready", resources, []) is expected
