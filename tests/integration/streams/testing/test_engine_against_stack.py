"""Replays the engine's log through Kafka, a worker and PostgreSQL, and compares the results."""

import itertools
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from random import Random

import pytest
from confluent_kafka import Producer
from msgspec.structs import asdict, astuple, replace

from orderlane import streams
from orderlane.projector.queries.due_orders import SqlPolicyView
from orderlane.projector.queries.policy_view import Scope
from orderlane.projector.writer import batch_writer, cache
from orderlane.schemas.codecs.records import decode_record, encode_decision
from orderlane.schemas.errors import InvalidDecision
from orderlane.schemas.lifecycle.parser import parse_lifecycle, read_shipped_lifecycle
from orderlane.schemas.messages.decision import POLICY_PREFIX
from orderlane.streams.policies.selection import create_policies
from orderlane.streams.processor import supervisor, worker
from orderlane.streams.projection import create_database_handle
from orderlane.streams.testing import Engine, OrderCharge, OrderLine
from tests.support.decisions import TERMS, build_charge, build_decision, set_courier
from tests.support.lifecycles import apply_replacements
from tests.support.releases import set_topic_config
from tests.support.traffic import generate_random_stream

STREAM_LENGTH, CHECKPOINTS_PER_ACTION = 700, 2
AGE_CHECK = """when = '!("alcohol" in attributes) || "age_checked" in attributes'"""
DELIVERY = apply_replacements(
    read_shipped_lifecycle("delivery"), ("[edges.HAND-OVER]\n", f"[edges.HAND-OVER]\n{AGE_CHECK}\n")
)
DELIVERY_EDGES = parse_lifecycle(DELIVERY).edges
FORWARD_ACTIONS = {"ACCEPT-ORDER", "ACCEPT-OFFER", "PICK-UP", "HAND-OVER", "CAPTURE-PAYMENT"}


def choose_courier(order, couriers):
    """Ignores the couriers' order, which depends on how the processor batches the records."""
    return min((courier.in_use, courier.courier_id) for courier in couriers)[1]


POLICY_OPTIONS = {"timers": True, "dispatch": choose_courier, "settle": True, "lead_seconds": 60}


def generate_delivery_decisions(engine, random):
    """Yields decisions that are likely to apply, for four open orders at a time."""
    yield from (set_courier(2, courier_id, "soho") for courier_id in "abc")
    new_ids, open_ids = (f"d-{index}" for index in itertools.count()), []
    while True:
        soon = engine.now + timedelta(seconds=random.randrange(200))
        if len(open_ids) < 4:
            open_ids.append(next(new_ids))
            action, fields = random.choice(
                [
                    ("PLACE-ORDER", {"ready_at": soon}),
                    ("PLACE-ORDER", {"attributes": {"alcohol": "yes"}}),
                    ("PLACE-ORDER", {"attributes": {"alcohol": "yes"}, "deadline": soon}),
                    ("SCHEDULE-ORDER", {"activate_at": soon}),
                ]
            )
            fields |= TERMS | {"charges": [build_charge("merchant", "platform", rate_bps=2500)]}
            yield build_decision(action, open_ids[-1], "soho", lifecycle="delivery", **fields)
            continue
        order = engine.get_order(random.choice(open_ids), lane="soho")
        if not order.active:
            open_ids.remove(order.order_id)
            adjustment = {"charges": [build_charge("customer", "merchant", 50)]}
            action, fields = random.choice([("REFUND", {}), ("ADJUST", adjustment)])
            yield build_decision(action, order.order_id, "soho", **fields)
            continue
        actions = [name for name, edge in DELIVERY_EDGES.items() if order.state in edge.sources]
        weights = [
            20 if name in FORWARD_ACTIONS else 1 if "CANCEL" in name else 4 for name in actions
        ]
        [action] = random.choices(actions, weights)
        options = {"wait_seconds": 10}, {"attributes": {"age_checked": "1"}}, {"ready_at": soon}
        [fields] = random.choices([{}, *options], [12, 2, 1, 1])
        if action == "CAPTURE-PARTIAL":
            fields["fulfilled"] = [{"sku": "ramen", "quantity": 1}]
        yield build_decision(action, order.order_id, "soho", **fields)


def run_engine(engine, seed):
    """Runs random traffic. Returns the log as a (time, encoded decisions) pair for each batch."""
    log, runner, random = [], engine._runner, Random(seed)
    process_decisions = runner.process_decisions

    def record_batch(decisions):
        log.append((runner.now, list(map(encode_decision, decisions))))
        return process_decisions(decisions)

    runner.process_decisions = record_batch
    food_stream = generate_random_stream(seed, STREAM_LENGTH)
    delivery_stream = generate_delivery_decisions(engine, random)
    for (food_decision, _), delivery_decision in zip(food_stream, delivery_stream, strict=False):
        engine.submit(delivery_decision)
        with suppress(InvalidDecision):
            engine.submit(food_decision)
        engine.advance(seconds=random.choices((0, 2, 70, 400), (60, 37, 2, 1))[0])
    # The stack expires a wait only when a later record arrives, so the log must end with a record.
    engine.submit(set_courier(lane="last"))
    return log


def replay_log(ns, log, catalog):
    """Also asserts, at sampled rounds, that the policies decide the same from PostgreSQL."""
    topic, checkpoint_counts = ns.settings.decisions_topic, Counter()
    set_topic_config(ns, topic, "message.timestamp.type", "CreateTime")
    set_topic_config(ns, topic, "message.timestamp.after.max.ms", str(30 * 86_400_000))
    producer = Producer({"bootstrap.servers": ns.settings.kafka, "enable.idempotence": True})
    with ns.run_worker_thread(), create_database_handle(ns.settings) as database:
        for index, (time, values) in enumerate(log):
            decisions = [decode_record(value) for value in values]
            action = decisions[-1].action
            # Skip the first rounds, in which the orders have no history.
            is_round = index > len(log) / 4 and decisions[0].operation_id.startswith(POLICY_PREFIX)
            if is_round and checkpoint_counts[action] < CHECKPOINTS_PER_ACTION:
                checkpoint_counts[action] += 1
                assert producer.flush(60) == 0
                ns.wait_until_idle()
                with database.transaction(by_key=True) as connection:
                    arguments = SqlPolicyView(connection), Scope({0: time}, None), catalog
                    policies = create_policies(**POLICY_OPTIONS)
                    rounds = [policy.decide(*arguments) for policy in policies]
                assert next(filter(None, rounds)) == decisions
            for decision, value in zip(decisions, values, strict=True):
                producer.produce(topic, value, decision.lane, 0, timestamp=time // 1000)
        assert producer.flush(60) == 0
        ns.wait_until_idle()
    return set(checkpoint_counts)


def count_view_rows(ns, view, columns):
    query = f"SELECT tenant, lane, order_id, {', '.join(columns)} FROM {view}"
    return Counter(map(tuple, ns.execute_sql(query)))


@pytest.mark.parametrize("seed", [1, *(pytest.param(n, marks=pytest.mark.slow) for n in (2, 3, 4))])
def test_engine_and_stack_give_the_same_results(empty_ns, tmp_path, monkeypatch, seed):
    # Evict constantly, so that the stack loads the state that the engine keeps in memory.
    monkeypatch.setattr(worker, "MAX_BATCH", 100)
    monkeypatch.setattr(batch_writer, "LOADS_PER_EVICTION", 1)
    monkeypatch.setattr(cache, "MAX_ORDERS", 2)
    # The replay sets the record times, which a processor otherwise rejects at startup.
    monkeypatch.setattr(supervisor, "check_topics", lambda cluster: None)
    ns, path = empty_ns, tmp_path / "delivery.toml"
    path.write_text(DELIVERY, encoding="utf-8")
    ns.init(1)
    streams.init(lifecycle=path, settings=ns.settings)
    ns.process()
    # The records' times are in the future, so that the processor's own clock ends no wait.
    start_time = datetime.now(UTC).replace(microsecond=0) + timedelta(days=1)
    engine = Engine([path], start_time=start_time, **POLICY_OPTIONS)
    # Skip the stack's configuration records, because a policy's ids contain sequence numbers.
    partition = engine._store.partition
    [(partition.next_offset, partition.last_sequence)] = ns.execute_sql(
        "SELECT next_offset, last_sequence FROM partitions"
    )

    compared_actions = replay_log(ns, run_engine(engine, seed), engine._store.catalog)

    outcomes = [replace(outcome, namespace=ns.name) for outcome in engine.outcomes]
    for actual, expected in zip(outcomes, ns.read_outcomes(), strict=True):
        assert actual == expected
    orders = {(order.tenant, order.lane, order.order_id): order for order in engine.list_orders()}
    assert {
        (row.tenant, row.lane, row.order_id): row._asdict() | {"lines": (), "charges": ()}
        for row in ns.execute_sql("SELECT * FROM orders")
    } == {key: asdict(replace(order, lines=(), charges=())) for key, order in orders.items()}
    for view, row_type, get_rows in (
        ("order_lines", OrderLine, lambda order: order.lines),
        ("order_charges", OrderCharge, lambda order: order.charges),
        (
            "ledger_entries",
            streams.Posting,
            lambda order: engine.list_postings(
                order.order_id, lane=order.lane, tenant=order.tenant
            ),
        ),
    ):
        rows = Counter((*key, *astuple(row)) for key in orders for row in get_rows(orders[key]))
        relation = f"{view} WHERE order_id IS NOT NULL"
        assert rows == count_view_rows(ns, relation, row_type.__struct_fields__), view
    balances = map(tuple, ns.execute_sql("SELECT * FROM balances"))
    assert sorted(map(astuple, engine.list_balances())) == sorted(balances)

    assert compared_actions >= {"ALLOCATE", "F-ASSIGN", "LAPSE-OFFER", "SETTLE-ORDER"}
    assert {outcome.status for outcome in outcomes} == {"applied", "rejected", "stale", "waiting"}
    assert {"guard_failed", "operation_conflict"} <= {outcome.reason for outcome in outcomes}
    applied_actions = {outcome.action for outcome in outcomes if outcome.status == "applied"}
    assert applied_actions >= {"AMEND", "ADJUST", "REFUND", "PAYOUT", "HAND-OVER", "EXPIRE-ORDER"}
    assert any(outcome.duplicate and outcome.postings for outcome in outcomes)
