"""Dispatch by cost and delivery timeouts, with the `delivery` lifecycle on PostgreSQL."""

from datetime import UTC, datetime, timedelta

import pytest

from orderlane.projector.queries.due_orders import read_overdue_timers
from orderlane.projector.storage.database import Database
from orderlane.schemas.lifecycle.parser import read_shipped_lifecycle
from orderlane.streams.policies.dispatch import Dispatch
from orderlane.streams.policies.timers import Timers
from tests.support.decisions import build_decision, set_courier
from tests.support.lifecycles import install_lifecycle_text
from tests.support.policies.deliveries import (
    build_accepted_order,
    build_trace_metadata,
    build_traceparent,
)
from tests.support.policies.driver import apply_decision_groups

pytestmark = pytest.mark.usefixtures("processor")


class RacedTimers(Timers):
    """Sends `racing_decisions` between a round's read and the round's own decisions."""

    def __init__(self, ns):
        super().__init__()
        self._ns, self.racing_decisions = ns, []

    def decide(self, view, scope, catalog):
        decisions = super().decide(view, scope, catalog)
        if self.racing_decisions:
            self._ns.send([self.racing_decisions.pop()])
        return decisions


def run_round(driver):
    facts = driver.run_and_get_facts()
    return [(fact.order_id, fact.action, fact.courier_id, fact.reason) for fact in facts]


def test_offers_follow_cost_ready_at_and_lapses(ns, create_driver, clock, tmp_path, monkeypatch):
    costs = {"o-ana": 1, "o-bo": 2, "p-ana": 2, "p-bo": 9, "o-cy": 50, "later-ana": 1}
    calls = {}

    def cost(order, courier):
        calls[name := f"{order.order_id}-{courier.courier_id}"] = order, courier
        return costs.get(name)

    install_lifecycle_text(ns, read_shipped_lifecycle("delivery"), tmp_path)
    ready_at = datetime.now(UTC) + timedelta(hours=1)
    apply_decision_groups(
        ns,
        [set_courier(3, "ana"), set_courier(1, "bo")],
        build_accepted_order("o", metadata=build_trace_metadata(1)),
        build_accepted_order("p", attributes={"zone": "north"}),
        build_accepted_order("later", ready_at=ready_at, attributes={"bag": "large"}),
    )
    timers_policy = RacedTimers(ns)
    dispatch, timers = create_driver(Dispatch(cost=cost)), create_driver(timers_policy)
    assert run_round(dispatch) == [("o", "ALLOCATE", "bo", None), ("p", "ALLOCATE", "ana", None)]
    assert run_round(dispatch) == run_round(timers) == []

    # The monitor reports an offer that should have lapsed.
    clock.offset_seconds = 100
    monkeypatch.setattr(
        "orderlane.projector.queries.due_orders.read_server_time", lambda _: clock()
    )
    with Database(ns.settings.database, ns.name) as database, database.snapshot() as connection:
        assert max(read_overdue_timers(connection, ns.partitions).values()) > 39

    # A lapse that races with a newer offer does not release the new courier.
    apply_decision_groups(ns, [build_decision("ACCEPT-OFFER", "p"), set_courier(1, "cy")])
    timers_policy.racing_decisions.append(build_decision("ALLOCATE", courier_id="ana"))
    assert run_round(timers) == [("o", "LAPSE-OFFER", "ana", "wrong_courier")]
    assert run_round(timers) == [("o", "LAPSE-OFFER", "ana", None)]
    assert run_round(dispatch) == [("o", "ALLOCATE", "bo", None)]

    clock.offset_seconds = 3000
    assert run_round(dispatch) == [("later", "ALLOCATE", "ana", None)]
    order, courier = calls["later-ana"]
    assert (order.attributes, order.ready_at) == ({"bag": "large"}, ready_at)
    assert order.now >= ready_at - timedelta(seconds=600)
    assert [(held.order_id, held.stage, held.attributes) for held in courier.orders] == [
        ("p", "committed", {"zone": "north"})
    ]
    traces = ns.execute_sql("""
        SELECT DISTINCT o.order_id, f.metadata ->> 'traceparent'
        FROM fact_rows f JOIN order_rows o USING (order_key, kafka_partition)
        WHERE starts_with(operation_id, 'policy:') ORDER BY 1
    """)
    assert traces == [("later", None), ("o", build_traceparent(1)), ("p", None)]
