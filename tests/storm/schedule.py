"""Generates the seeded fault schedule. Whether a fault's target is running depends on timing."""

import itertools
import random
from typing import NamedTuple

from tests.storm.processes import GROUPS, OUTBOXES, POLICIES, WORKERS
from tests.storm.servers import BROKERS, DATABASE
from tests.support.traffic import STORM_PROFILE

MEAN_INTERVAL_SECONDS = 1.5


class FaultKind(NamedTuple):
    action: str
    target_type: str
    targets: tuple[str, ...]
    weight: int
    """The number of occurrences per round. Faults with a slow recovery are rare."""
    max_seconds: float = 0

    def __str__(self):
        return f"{self.action} {self.target_type}"


# The longest suspensions and stalls exceed the lease, the group session timeout and the request
# timeouts.
KINDS = [
    FaultKind("kill", "worker", WORKERS, 12, 3),
    FaultKind("kill", "policies", POLICIES, 3, 3),
    FaultKind("kill", "subscriber", tuple(GROUPS), 7, 3),
    FaultKind("kill", "client", tuple(OUTBOXES), 8, 3),
    FaultKind("kill", "broker", BROKERS, 3, 5),
    FaultKind("kill", "database", (DATABASE,), 2, 2),
    FaultKind("suspend", "worker", WORKERS, 14, 10),
    FaultKind("suspend", "policies", POLICIES, 6, 10),
    FaultKind("suspend", "subscriber", tuple(GROUPS), 12, 10),
    FaultKind("suspend", "client", tuple(OUTBOXES), 14, 10),
    FaultKind("suspend", "broker", BROKERS, 4, 10),
    FaultKind("disconnect", "database", (DATABASE,), 14),
    FaultKind("disconnect", "broker", BROKERS, 14),
    FaultKind("stall", "database", (DATABASE,), 5, 8),
    FaultKind("stall", "broker", BROKERS, 5, 8),
    FaultKind("restore", "dump", ("dump",), 1, 15),
    FaultKind("repair", "rows", ("rows",), 1),
    FaultKind("cleanup", "tenant", STORM_PROFILE.tenants, 2),
    FaultKind("take", "checkpoint", ("checkpoint",), 3),
    FaultKind("trim", "topics", ("topics",), 2),
    FaultKind("archive", "orders", ("orders",), 3, 10),
    FaultKind("load", "checkpoint", ("checkpoint",), 1),
]


class Fault(NamedTuple):
    number: int
    interval_seconds: float
    """The delay before the next fault."""
    kind: FaultKind
    target: str
    seconds: float

    def __str__(self):
        return f"#{self.number} {self.kind.action} {self.target} {self.seconds:.1f} s"


def generate_schedule(seed):
    """Yields faults indefinitely. Every kind comes first, so that a short run covers all kinds."""
    rng = random.Random(seed)
    weighted_kinds = [kind for kind in KINDS for _ in range(kind.weight)]
    rounds = itertools.chain([KINDS], itertools.repeat(weighted_kinds))
    kinds = (kind for round_kinds in rounds for kind in rng.sample(round_kinds, len(round_kinds)))
    for number, kind in enumerate(kinds, 1):
        interval_seconds = rng.uniform(0, 2 * MEAN_INTERVAL_SECONDS)
        seconds = kind.max_seconds * rng.random() ** 2
        yield Fault(number, interval_seconds, kind, rng.choice(kind.targets), seconds)
