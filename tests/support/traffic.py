"""The seeded traffic generator, and the profiles that the tests run it with.

The generator interleaves open orders, each of which follows an order script, and adds repeats,
conflicts, races and other anomalies at the rates of a `TrafficProfile`.

To add an action, put it in a script of `ORDER_SCRIPTS`. If it has fields, also add a function to
`ACTION_FIELD_BUILDERS` in traffic_fields.py. A model-guided profile then sends it too, so `Model`
must implement it.
"""

import itertools
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import partial
from random import Random
from threading import Event

from tests.support.decisions import (
    DISPATCHED_SCRIPT,
    ORDER_SCRIPTS,
    OrderScript,
    build_decision,
    find_lane_for_partition,
    generate_decisions,
)
from tests.support.food import ACTIVE, ACTORS, EDGES, RELEASES, ROOTS, TRANSITIONS
from tests.support.model import Model, get_order_courier_id
from tests.support.model_money import PARTY_ACTIONS
from tests.support.traffic_fields import (
    ACTION_FIELD_BUILDERS,
    CURRENCIES,
    INVALID_FIELDS,
    build_attributes,
    build_order_terms,
    build_party_fields,
    omit_none,
)

DAY = 86_400
_START_TIME = datetime(2026, 1, 1, tzinfo=UTC)


@dataclass(frozen=True, kw_only=True)
class TrafficProfile:
    """The parameters of a stream. Each rate is a probability per script step, unless noted."""

    tenants: Sequence[str] = ("default",)
    lanes: Sequence[str] = ("mitte",)
    scripts: Sequence[OrderScript] | None = ORDER_SCRIPTS
    """If None, the reference model chooses each action from the order's current state."""
    open_order_count: int = 40
    id_prefix: str = "traffic-"

    merchants: Sequence[str] = ("a", "b", "c")
    couriers: Sequence[str] = ("a", "b", "c")
    unregistered_couriers: Sequence[str] = ()
    merchant_capacities: Sequence[int] = (2,)
    courier_capacities: Sequence[int] = (8,)
    initial_resource_kinds: Sequence[str] = ("courier", "merchant")
    """The kinds of resource whose capacities are set before the first order."""
    unit_prices: Sequence[int] = (600, 1250)
    wait_seconds: Sequence[int] = (0,)
    deadline_seconds: int | None = None
    """The time from the wall clock at generation to each order's `deadline`."""

    repeat_rate: float = 0
    """Resends an earlier decision."""
    retry_variation_rate: float = 0
    """The rate, per repeat, of changing the fields that are not part of the decision's content."""
    conflict_rate: float = 0
    """Reuses an earlier operation id with different content."""
    race_rate: float = 0
    """Sends a cancellation whose `expected_version` is early in the order's history."""
    contention_rate: float = 0
    """Races with other generators for an order whose id derives from the wall clock."""
    collision_rate: float = 0
    """Sends an arbitrary action to an open, ended or future order."""
    capacity_change_rate: float = 0
    party_action_rate: float = 0
    """Sends a PAYOUT, a PAYOUT-FAILED or a PAY-IN."""
    reorder_rate: float = 0
    """The rate, per order, of sending the second step first, with `wait_seconds`."""
    wait_rate: float = 0
    guard_rate: float = 0
    """Adds an `expected_version` or a `courier_id` that may not match."""
    detail_rate: float = 0
    """The rate of each of `attributes`, `ready_at`, `merchant_id` and `customer_id`."""
    actor_rate: float = 0
    """Sends an edge as a party. At `guard_rate`, the actor or its id is arbitrary."""
    invalid_rate: float = 0
    timestamp_rate: float = 0
    """Sets `at`. At rate 1, the rows do not depend on when the decisions are processed."""
    expiry_rate: float = 0


# Slots are scarce, so that a lost, duplicated or reordered decision changes later outcomes.
MIXED_PROFILE = TrafficProfile(
    repeat_rate=0.05, race_rate=0.03, party_action_rate=0.04, timestamp_rate=1
)

# There are few distinct ids, so that ids collide: one courier has a merchant's id.
COLLISION_PROFILE = TrafficProfile(
    tenants=("default", "default", "default", "zwölf"),
    scripts=None,
    open_order_count=4,
    id_prefix="",
    merchants=("m1", "m2"),
    couriers=("c1", "c2", "m1"),
    unregistered_couriers=("unregistered",),
    merchant_capacities=(0, 1, 1, 1, 2, 3),
    courier_capacities=(0, 1, 1, 1, 2, 3),
    initial_resource_kinds=("courier",),
    unit_prices=(0, 7, 1250, 10**13),
    wait_seconds=(0, 2, 10, 40, DAY),
    repeat_rate=0.11,
    retry_variation_rate=0.5,
    conflict_rate=0.04,
    collision_rate=0.22,
    capacity_change_rate=0.06,
    party_action_rate=0.1,
    wait_rate=0.25,
    guard_rate=0.3,
    detail_rate=0.1,
    actor_rate=0.15,
    invalid_rate=0.02,
    timestamp_rate=0.8,
    expiry_rate=0.04,
)

# Valid decisions for concurrent clients and running policies.
STORM_PROFILE = TrafficProfile(
    tenants=("ash", "birch", "cedar"),
    # At least one lane hashes to each of six partitions.
    lanes=("mitte", "soho", "marais", "brera", "sodermalm", "pankow", "gracia"),
    # Most orders follow the happy path, so that slots are released continuously.
    scripts=(*ORDER_SCRIPTS, *[ORDER_SCRIPTS[0]] * 11, DISPATCHED_SCRIPT),
    open_order_count=150,
    merchant_capacities=range(3, 10),
    courier_capacities=range(3, 10),
    initial_resource_kinds=("courier",),
    unit_prices=range(400, 1500),
    wait_seconds=(10,),
    # The timers then end most orders that a killed client left open.
    deadline_seconds=30,
    repeat_rate=0.04,
    conflict_rate=0.003,
    race_rate=0.02,
    contention_rate=0.002,
    capacity_change_rate=0.004,
    party_action_rate=0.02,
    reorder_rate=0.05,
    detail_rate=0.05,
    actor_rate=0.1,
)


_SCRIPT_ACTIONS = [action for script in ORDER_SCRIPTS for action in script.actions]
_COLLISION_ACTIONS = [*dict.fromkeys((*EDGES, *_SCRIPT_ACTIONS, "F-TELEPORT"))]


class TrafficGenerator:
    """An infinite iterable of decisions. `now` is the latest decision's simulated append time."""

    def __init__(self, seed, profile):
        self.now = _START_TIME
        self._random, self._profile, self._model = Random(seed), profile, Model()
        # Ids are numbered per tenant, so that they overlap across tenants.
        self._operation_counts, self._order_counts = defaultdict(int), defaultdict(int)
        self._history = deque(maxlen=500)
        self._payout_ids = defaultdict(lambda: deque(maxlen=2))

    def __iter__(self):
        for fields in self._generate_unrecorded_decisions():
            decision = omit_none(fields)
            self.now += timedelta(seconds=self._random.choice((0, 0, 1, 2)))
            self._history.append(decision)
            if self._profile.scripts is None:
                self._model.process_record(decision, self.now)
            yield decision

    def _generate_unrecorded_decisions(self):
        profile = self._profile
        scopes = itertools.product(dict.fromkeys(profile.tenants), profile.lanes)
        for (tenant, lane), kind in itertools.product(scopes, profile.initial_resource_kinds):
            for resource_id in getattr(profile, f"{kind}s"):
                yield self._build_capacity_change(tenant, lane, kind, resource_id)
        open_orders = [self._generate_order() for _ in range(profile.open_order_count)]
        while True:
            index = self._random.randrange(len(open_orders))
            if step := next(open_orders[index], None):
                yield step
                yield from self._generate_anomalies(step)
            else:
                open_orders[index] = self._generate_order()

    def _generate_order(self):
        choose, profile = self._random.choice, self._profile
        tenant, lane = choose(profile.tenants), choose(profile.lanes)
        self._order_counts[tenant] += 1
        key = tenant, lane, self._format_order_id(self._order_counts[tenant])
        script = (
            choose(profile.scripts) if profile.scripts else OrderScript(self._choose_actions(key))
        )
        root_fields = {}

        def build_step_fields(index, action):
            fields = self._build_fields(key, action, root_fields)
            if action in ROOTS:
                root_fields.update(fields)
            elif action == "ALLOCATE":
                root_fields["courier_id"] = fields["courier_id"]
            if index == 0 and script.lifecycle:
                fields["lifecycle"] = script.lifecycle
            if script.first_waiting_index is not None and index >= script.first_waiting_index:
                fields["wait_seconds"] = choose(profile.wait_seconds)
            return fields

        steps = generate_decisions(script.actions, key[2], lane, build_step_fields)
        if self._sample_bernoulli(profile.reorder_rate):
            first_step = next(steps)
            if second_step := next(steps, None):
                yield second_step | {"wait_seconds": choose(profile.wait_seconds)}
            yield first_step
        yield from steps

    def _choose_actions(self, key):
        """Yields actions that are likely to apply, until the model's order has ended."""
        while not (order := self._model.orders.get(key)) or order["state"] in ACTIVE:
            yield self._choose_likely_action(order)
        while self._sample_bernoulli(0.7 if order["captured"] else 0.3):
            yield self._random.choice(("REFUND", "ADJUST"))

    def _choose_likely_action(self, order):
        state = order and order["state"]
        if state == "completed" and self._sample_bernoulli(0.5):
            return self._random.choice(("REFUND", "ADJUST"))
        if order and order["payment_status"] == "authorized" and self._sample_bernoulli(0.1):
            return "AMEND"
        edges = [edge for edge, source in TRANSITIONS if source == state]
        release_edges = [edge for edge in edges if edge in RELEASES]
        if release_edges and self._sample_bernoulli(0.09):
            return self._random.choice(release_edges)
        if "F-ASSIGN" in edges and self._sample_bernoulli(
            0.3 if get_order_courier_id(order) else 0.85
        ):
            return "ALLOCATE"
        forward_edges = [edge for edge in edges if edge not in RELEASES]
        rare_prefixes = "F-REASSIGN", "F-SCH", "F-PAY-F"
        weights = [1 if edge.startswith(rare_prefixes) else 3 for edge in forward_edges]
        return self._random.choices(forward_edges, weights)[0]

    def _generate_anomalies(self, step):
        choose, profile = self._random.choice, self._profile
        tenant, lane, _ = key = step["tenant"], step["lane"], step["order_id"]
        if self._sample_bernoulli(profile.race_rate):
            yield self._build_step(key, "F-CANCEL-C") | {"expected_version": choose((1, 2))}
        if self._sample_bernoulli(profile.collision_rate):
            nearby_id = self._format_order_id(
                self._order_counts[tenant] + self._random.randint(-6, 2)
            )
            yield self._build_step(
                choose((key, key, (tenant, lane, nearby_id))), choose(_COLLISION_ACTIONS)
            )
        if self._sample_bernoulli(profile.capacity_change_rate):
            kind = choose(("merchant", "courier"))
            yield self._build_capacity_change(
                tenant, lane, kind, choose(getattr(profile, f"{kind}s"))
            )
        if self._sample_bernoulli(profile.party_action_rate):
            yield self._build_party_action(tenant, lane)
        if self._sample_bernoulli(profile.contention_rate):
            yield from self._generate_contended_order()
        if self._sample_bernoulli(profile.conflict_rate):
            yield from self._generate_conflict(self._history[-1])
        if self._sample_bernoulli(profile.repeat_rate):
            yield self._build_repeat()

    def _generate_conflict(self, decision):
        """Yields `decision` with the id of another operation of its lane, if such an operation
        exists.
        """
        operation_ids = [
            other["operation_id"]
            for other in self._history
            if (other["tenant"], other["lane"]) == (decision["tenant"], decision["lane"])
            and (other["action"], other.get("order_id"))
            != (decision["action"], decision.get("order_id"))
        ]
        if operation_ids:
            yield decision | {"operation_id": self._random.choice(operation_ids)}

    def _build_repeat(self):
        max_age = min(self._random.choice((3, self._history.maxlen)), len(self._history))
        decision = self._history[-self._random.randint(1, max_age)]
        # Few operations wait, so a uniform choice would rarely repeat one.
        if self._model.waiting and self._sample_bernoulli(0.25):
            decision = self._random.choice(self._model.waiting)["decision"]
        if self._sample_bernoulli(self._profile.retry_variation_rate):
            return decision | {"metadata": {"retry": str(self.now)}, "at": None, "expires_at": None}
        return decision

    def _generate_contended_order(self):
        """Yields a submission that is identical in every generator, then a step that races."""
        second, profile = int(time.time()), self._profile
        shared_random, order_id = Random(second), f"contended-{second}"
        tenant, lane = shared_random.choice(profile.tenants), shared_random.choice(profile.lanes)
        terms = build_order_terms(shared_random, profile)
        yield build_decision(
            "F-SUBMIT", order_id, lane, tenant=tenant, operation_id=order_id, **terms
        )
        action = self._random.choice(("F-CANCEL-C", "F-MERCHANT-REJECT"))
        yield self._build_step((tenant, lane, order_id), action) | {"expected_version": 1}

    def _build_capacity_change(self, tenant, lane, kind, resource_id):
        capacity = self._random.choice(getattr(self._profile, f"{kind}_capacities"))
        fields = {f"{kind}_id": resource_id, "capacity": capacity}
        return build_decision(
            f"SET-{kind.upper()}", None, lane, **self._build_common_fields(tenant), **fields
        )

    def _build_party_action(self, tenant, lane):
        choose, action = self._random.choice, self._random.choice(PARTY_ACTIONS)
        fields = self._build_common_fields(tenant)
        if action == "PAYOUT-FAILED":
            fields["payout_id"] = choose(self._payout_ids[tenant, lane] or ["unsent"])
        else:
            party_key, balance = self._choose_party(tenant, lane)
            fields |= build_party_fields(self._random, action, party_key, balance)
        if action == "PAYOUT":
            self._payout_ids[tenant, lane].append(fields["operation_id"])
        return build_decision(action, None, lane, **fields | self._choose_invalid_fields(action))

    def _choose_party(self, tenant, lane):
        """Returns an (account, party, currency), and its balance or an estimate of the balance."""
        choose, balances = self._random.choice, self._model.ledger.balances
        keys = [key for key in balances if key[:2] == (tenant, lane)]
        if keys and self._sample_bernoulli(0.7):
            return (key := choose(keys))[2:], balances[key]
        account = choose(("merchant", "courier"))
        return (account, choose(getattr(self._profile, f"{account}s")), choose(CURRENCIES)), 1000

    def _build_step(self, key, action):
        return build_decision(action, key[2], key[1], **self._build_fields(key, action))

    def _build_common_fields(self, tenant):
        self._operation_counts[tenant] += 1
        return {
            "tenant": tenant,
            "operation_id": f"{self._profile.id_prefix}k{self._operation_counts[tenant]}",
            "at": self._choose_past_time()
            if self._sample_bernoulli(self._profile.timestamp_rate)
            else None,
        }

    def _build_fields(self, key, action, root_fields=None):
        """Returns the fields of `action` on the order with `key`: (tenant, lane, order id).

        `root_fields` has the root edge's fields and the last `courier_id`, if the caller has them.
        """
        choose, profile, order = self._random.choice, self._profile, self._model.orders.get(key)
        fields = self._build_common_fields(key[0])
        if build_action_fields := ACTION_FIELD_BUILDERS.get(action):
            fields |= build_action_fields(self._random, profile, order)
        if action == "F-SCH-CREATE":
            fields["activate_at"] = self._choose_past_time()
        if action not in ROOTS:
            fields |= self._build_guards(action, order)
        elif profile.deadline_seconds:
            deadline = datetime.now(UTC) + timedelta(seconds=profile.deadline_seconds)
            fields["deadline"] = deadline.isoformat()
        if profile.detail_rate:
            fields |= self._build_details(action, order["terms"] if order else root_fields)
        if profile.actor_rate and action in EDGES and self._sample_bernoulli(profile.actor_rate):
            owner_ids = order and order["terms"] | {"courier_id": get_order_courier_id(order)}
            fields |= self._build_actor_fields(action, owner_ids or root_fields or {})
        if self._sample_bernoulli(profile.expiry_rate):
            fields["expires_at"] = choose((self._choose_past_time(), "2999-01-01T00:00:00+00:00"))
        return fields | self._choose_invalid_fields(action)

    def _build_details(self, action, root_fields):
        """Returns the optional fields that any edge accepts, and the owner guards."""
        choose, profile, builders = self._random.choice, self._profile, {}
        if action in EDGES:
            builders["attributes"] = lambda: build_attributes(self._random, profile)
            builders["ready_at"] = self._choose_past_time
        if action not in ROOTS:
            is_owner = root_fields and not self._sample_bernoulli(profile.guard_rate)
            other_ids = {"merchant_id": choose(profile.merchants), "customer_id": choose("uv")}
            owner_ids = root_fields if is_owner else other_ids
            builders |= {name: partial(owner_ids.get, name) for name in other_ids}
        return {
            name: build()
            for name, build in builders.items()
            if self._sample_bernoulli(profile.detail_rate)
        }

    def _build_actor_fields(self, action, owner_ids):
        choose, profile, actor = self._random.choice, self._profile, ACTORS.get(action)
        party_ids = {"merchant": profile.merchants, "courier": profile.couriers, "customer": "uv"}
        if action not in ROOTS and self._sample_bernoulli(profile.guard_rate):
            actor = choose(list(party_ids))
        party_id = owner_ids.get(f"{actor}_id")
        if actor and self._sample_bernoulli(profile.guard_rate):
            party_id = choose(party_ids[actor])
        return {"actor": actor, f"{actor}_id": party_id} if party_id else {}

    def _choose_invalid_fields(self, action):
        if not self._sample_bernoulli(self._profile.invalid_rate):
            return {}
        fields = self._random.choice(INVALID_FIELDS.get(action, ({"wait_seconds": DAY + 1},)))
        # Whether an invalid decision keeps its `at` depends on which check fails, which is
        # unspecified.
        return fields | {"at": None}

    def _build_guards(self, action, order):
        choose, profile, guards = self._random.choice, self._profile, {}
        if self._sample_bernoulli(profile.guard_rate):
            version = order["version"] if order else 1
            guards["expected_version"] = max(0, version + choose((-3, -1, 0, 0, 0, 0, 1, 2)))
        if self._sample_bernoulli(profile.wait_rate):
            guards["wait_seconds"] = choose(profile.wait_seconds)
        if action in EDGES and self._sample_bernoulli(profile.guard_rate / 3):
            current_courier = (order and get_order_courier_id(order)) or profile.couriers[0]
            other_courier = choose((*profile.couriers, *profile.unregistered_couriers))
            guards["courier_id"] = choose((current_courier, other_courier))
        return guards

    def _format_order_id(self, index):
        return f"{self._profile.id_prefix}o{index}"

    def _choose_past_time(self):
        age = timedelta(days=400, microseconds=self._random.randrange(20_000_000))
        return (self.now - age).isoformat()

    def _sample_bernoulli(self, probability):
        return self._random.random() < probability


def generate_random_stream(seed, length, lane="mitte", waits=COLLISION_PROFILE.wait_seconds):
    """Returns `length` (decision, recorded_at) pairs of `COLLISION_PROFILE`."""
    generator = TrafficGenerator(seed, replace(COLLISION_PROFILE, lanes=[lane], wait_seconds=waits))
    return [(decision, generator.now) for decision in itertools.islice(generator, length)]


def generate_mixed_traffic(partitions=2):
    """Returns an infinite iterator of `MIXED_PROFILE` decisions, with one lane per partition."""
    lanes = [find_lane_for_partition(index, partitions) for index in range(partitions)]
    return iter(TrafficGenerator(1, replace(MIXED_PROFILE, lanes=lanes)))


def take_decisions(decisions, count):
    return list(itertools.islice(decisions, count))


@contextmanager
def send_background_traffic(ns):
    """Sends mixed traffic until the block exits. Yields the growing list of sent decisions."""
    sent_decisions, stop, source = [], Event(), generate_mixed_traffic(len(ns.partitions))

    def send_traffic():
        while not stop.wait(0.1):
            ns.send(decisions := take_decisions(source, 60))
            sent_decisions.extend(decisions)

    with ThreadPoolExecutor(1) as pool:
        sender = pool.submit(send_traffic)
        try:
            yield sent_decisions
        finally:
            stop.set()
            sender.result()
