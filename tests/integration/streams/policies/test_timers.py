"""Each timer fires when it is due, and not earlier."""

import pytest
from confluent_kafka import Producer

from orderlane import streams
from orderlane.schemas.lifecycle.parser import read_shipped_lifecycle
from orderlane.streams.policies.timers import Timers
from tests.support.decisions import (
    HAPPY_PATH,
    MERCHANT_ACTIONS,
    build_decision,
    build_decisions,
    find_lane_for_partition,
    set_courier,
)
from tests.support.deployment import wait_until
from tests.support.lifecycles import install_lifecycle_text
from tests.support.policies.driver import (
    apply_decision_groups,
    format_time_from_now,
    get_order_states,
    get_policy_facts,
    process_backlog,
)
from tests.support.policies.lifecycles import PARCEL, build_booking, build_food_with_timeouts
from tests.support.wire import encode_as_avro

ASSIGNMENT_ACTIONS = [*MERCHANT_ACTIONS, "ALLOCATE", "F-ASSIGN"]
HOUR = 3600


def build_orders_in_timed_states():
    return [
        set_courier(),
        *build_decisions(["F-SUBMIT"], "unanswered"),
        *build_decisions(ASSIGNMENT_ACTIONS, "on the way"),
        *build_decisions([*ASSIGNMENT_ACTIONS, "F-ARRIVE"], "at the merchant"),
        *build_decisions([*ASSIGNMENT_ACTIONS, "F-REASSIGN-P"], "dropped"),
    ]


def test_timer_fires_once_and_not_early_on_idle_topic(ns, create_driver, tmp_path):
    install_lifecycle_text(ns, build_food_with_timeouts(1), tmp_path)
    timers, due_time = create_driver(Timers()), format_time_from_now(1)
    ns.send(
        [
            *build_orders_in_timed_states(),
            build_decision("F-SCH-CREATE", "scheduled", activate_at=due_time),
            build_decision("F-SUBMIT", "late", deadline=due_time),
            build_decision("F-MERCHANT-ACCEPT", "late"),
        ]
    )

    with ns.run_worker_thread():
        wait_until(lambda: timers.run_round() == 0 and len(get_policy_facts(ns)) >= 5)
        ns.wait_until_idle()

    facts = get_policy_facts(ns)
    assert sorted((fact.order_id, fact.action) for fact in facts) == [
        ("dropped", "F-SUPPLY-REJECT"),
        ("late", "F-DEADLINE"),
        ("scheduled", "F-MERCHANT-TIMEOUT"),
        ("scheduled", "F-SCH-ACT"),
        ("unanswered", "F-MERCHANT-TIMEOUT"),
    ]
    # Kafka timestamps have millisecond precision.
    assert all(fact.recorded_at + 1000 > fact.at for fact in facts)
    assert {(outcome.status, outcome.duplicate) for outcome in ns.read_outcomes()} == {
        ("applied", False)
    }
    assert {"courier_assigned", "partner_arrived"} < set(get_order_states(ns).values())
    ns.assert_consistent()


@pytest.mark.usefixtures("processor")
def test_timeout_uses_state_duration_and_sets_at_to_due_time(ns, create_driver, clock):
    apply_decision_groups(ns, build_orders_in_timed_states())
    timers = create_driver(Timers())

    clock.offset_seconds = 200
    assert timers.run_and_get_actions() == {}
    clock.offset_seconds = 800
    assert timers.run_and_get_actions() == {"unanswered": "F-MERCHANT-TIMEOUT"}
    clock.offset_seconds = 1100
    assert timers.run_and_get_actions() == {"dropped": "F-SUPPLY-REJECT"}
    clock.offset_seconds = 24 * HOUR
    assert timers.run_and_get_actions() == {}, (
        "a timeout fired for an order with a committed courier"
    )

    delays = ns.execute_sql("""
        SELECT f.action, f.at - e.recorded_at FROM fact_rows f JOIN fact_rows e
            ON (e.order_key, e.event_version + 1) = (f.order_key, f.event_version)
                AND e.kafka_partition = f.kafka_partition
        WHERE starts_with(f.operation_id, 'policy:')
    """)
    assert {action: micros / 1e6 for action, micros in delays} == {
        "F-MERCHANT-TIMEOUT": 300,
        "F-SUPPLY-REJECT": 900,
    }


@pytest.mark.usefixtures("processor")
def test_earliest_timer_fires_after_downtime_and_none_after_pickup(ns, create_driver, clock):
    early_time, late_time = format_time_from_now(100), format_time_from_now(HOUR)
    apply_decision_groups(
        ns,
        [
            set_courier(),
            build_decision("F-SUBMIT", "deadline first", deadline=early_time),
            build_decision("F-SUBMIT", "timeout first", deadline=late_time),
            build_decision(
                "F-SCH-CREATE", "activation first", activate_at=early_time, deadline=late_time
            ),
            build_decision("F-SCH-CREATE", "tomorrow", activate_at=format_time_from_now(24 * HOUR)),
            build_decision("F-SUBMIT", "picked up", deadline=early_time),
        ],
        build_decisions(HAPPY_PATH[1 : HAPPY_PATH.index("F-PICKUP") + 1], "picked up"),
    )
    clock.offset_seconds = 2 * HOUR

    assert create_driver(Timers()).run_and_get_actions() == {
        "deadline first": "F-DEADLINE",
        "timeout first": "F-MERCHANT-TIMEOUT",
        "activation first": "F-SCH-ACT",
    }


@pytest.mark.usefixtures("processor")
def test_backdated_decision_gets_full_timeout(ns, create_driver, clock):
    apply_decision_groups(ns, [build_decision("F-SUBMIT", at=format_time_from_now(-HOUR))])
    timers = create_driver(Timers())

    clock.offset_seconds = 200
    assert timers.run_and_get_actions() == {}
    clock.offset_seconds = 300
    assert timers.run_and_get_actions() == {"o": "F-MERCHANT-TIMEOUT"}


def test_backlog_delays_timers_only_on_its_partition(ns, create_driver, clock):
    backlogged_lane, other_lane = find_lane_for_partition(0), find_lane_for_partition(1)
    apply_decision_groups(
        ns,
        [build_decision("F-SUBMIT", name, backlogged_lane) for name in ("answered", "forgotten")],
    )
    apply_decision_groups(ns, [build_decision("F-SUBMIT", "elsewhere", other_lane)])
    timers = create_driver(Timers())
    assert timers.run_round() == 0
    ns.send([build_decision("F-MERCHANT-ACCEPT", "answered", backlogged_lane)])
    clock.offset_seconds = HOUR

    assert [timers.run_round(), timers.run_round(), timers.run_round()] == [1, 0, 0]
    ns.process()

    assert timers.run_and_get_actions() == {"forgotten": "F-MERCHANT-TIMEOUT"}
    assert get_order_states(ns)["answered"] == "accepted"
    assert [fact.status for fact in get_policy_facts(ns)] == ["applied"] * 2


def test_backlog_appended_after_due_time_does_not_delay_timer(ns, create_driver, clock):
    """If a later backlog delayed timers, a small constant lag would block every timer."""
    apply_decision_groups(ns, [build_decision("F-SUBMIT")])
    timers = create_driver(Timers())
    ns.send([set_courier()])
    clock.offset_seconds = HOUR
    assert timers.run_round() == 0
    ns.process()
    ns.send([set_courier()])

    assert timers.run_and_get_actions() == {"o": "F-MERCHANT-TIMEOUT"}


def test_open_transaction_counts_as_backlog(ns, create_driver, clock):
    lane = find_lane_for_partition(0)
    apply_decision_groups(
        ns, [build_decision("F-SUBMIT", name, lane) for name in ("answered", "forgotten")]
    )
    producer = Producer({"bootstrap.servers": ns.settings.kafka, "transactional.id": ns.name})
    producer.init_transactions(60)
    producer.begin_transaction()
    payload = encode_as_avro(build_decision("F-MERCHANT-ACCEPT", "answered", lane))
    producer.produce(ns.settings.decisions_topic, payload, lane, 0)
    assert producer.flush(60) == 0
    timers, clock.offset_seconds = create_driver(Timers()), HOUR

    with ns.run_worker_thread():
        timers.runner.run(ns.partitions)
        producer.commit_transaction(60)
        # The commit marker is the last record, and no batch ever contains a commit marker.
        wait_until(lambda: timers.run_round() == 0 and get_policy_facts(ns))

    assert [(fact.order_id, fact.status) for fact in get_policy_facts(ns)] == [
        ("forgotten", "applied")
    ]


@pytest.mark.usefixtures("processor")
def test_changed_timeouts_apply_to_open_orders(ns, create_driver, clock, tmp_path):
    apply_decision_groups(ns, [build_decision("F-SUBMIT")])
    timers = create_driver(Timers())
    assert timers.run_and_get_actions() == {}

    # Removing an edge keeps the old lifecycle in the catalog. The old lifecycle's timeout must not
    # fire.
    longer_timeout_lifecycle = build_food_with_timeouts(2 * HOUR).replace(
        "edges.F-CANCEL-P", "edges.F-CANCEL-Q"
    )
    install_lifecycle_text(ns, longer_timeout_lifecycle, tmp_path)
    process_backlog(ns)
    clock.offset_seconds = HOUR
    assert timers.run_and_get_actions() == {}

    install_lifecycle_text(ns, build_food_with_timeouts(HOUR), tmp_path)
    process_backlog(ns)
    assert timers.run_and_get_actions() == {"o": "F-MERCHANT-TIMEOUT"}


@pytest.mark.usefixtures("processor")
def test_lifecycles_in_one_lane_have_independent_timers(ns, create_driver, clock, tmp_path):
    streams.init(lifecycle="pickup", settings=ns.settings)
    install_lifecycle_text(ns, PARCEL, tmp_path)
    apply_decision_groups(
        ns,
        [
            build_decision("F-SUBMIT", name, lifecycle="pickup")
            for name in ("counter", "unanswered")
        ],
        build_decisions(MERCHANT_ACTIONS[1:], "counter"),
        build_decisions(MERCHANT_ACTIONS, "food"),
        [
            build_booking("parcel"),
            build_booking(
                "late parcel", format_time_from_now(100), deadline=format_time_from_now(200)
            ),
        ],
    )
    timers = create_driver(Timers())

    assert timers.run_and_get_actions() == {"parcel": "X-BOX"}
    clock.offset_seconds = 400
    assert timers.run_and_get_actions() == {
        "unanswered": "F-MERCHANT-TIMEOUT",
        "late parcel": "X-BOX",
    }
    assert timers.run_and_get_actions() == {"late parcel": "X-LATE"}
    clock.offset_seconds = HOUR
    assert timers.run_and_get_actions() == {"parcel": "X-VOID", "counter": "F-NOSHOW"}
    ns.wait_until_idle()
    ns.assert_consistent()


def test_states_with_same_name_use_their_lifecycle_timeout(ns, create_driver, clock, tmp_path):
    install_lifecycle_text(ns, read_shipped_lifecycle("pickup").replace("= 300", "= 900"), tmp_path)
    apply_decision_groups(
        ns, [build_decision("F-SUBMIT", name, lifecycle=name) for name in ("food", "pickup")]
    )
    clock.offset_seconds = 600

    assert create_driver(Timers()).run_and_get_actions() == {"food": "F-MERCHANT-TIMEOUT"}
