"""Runs simulated traffic against a namespace, through the public client."""

import secrets
import tempfile
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from decimal import Decimal
from threading import Event, Thread

from msgspec import Struct, field

from ...schemas.errors import InputError, UnavailableError
from ...schemas.lifecycle.catalog import get_cached_catalog
from ...schemas.messages.control import LEDGER_RULES_VERSION
from ...schemas.messages.decision import POLICY_PREFIX
from ...schemas.outcome import APPLIED, Outcome
from ..consumer.positions import get_subscribers_topic
from ..consumer.tail import tail
from ..kafka.cluster import Cluster
from ..kafka.configuration import read_producer_configuration
from ..producer.client import Client
from ..runtime.timeouts import WaitTimeout
from ..settings import Settings
from .routes import Transition
from .traffic import TrafficGenerator

MAX_RATE = 5000
_TICK_SECONDS = 0.01
_REPORT_SECONDS = 0.2
_MAX_EXTRA_ROUNDS = 5
_MAX_OPEN_ORDERS = 50_000
"""Order creation pauses at this open order count, which bounds memory when the processor lags."""


class Simulation(Struct):
    """The progress or final result of a simulation."""

    tenant: str
    seconds: float = 0
    placed: int = 0
    open: int = 0
    outcomes: Counter[str] = field(default_factory=Counter)
    """The outcome count for each status. Duplicates are counted separately."""
    by_policies: Counter[str] = field(default_factory=Counter)
    """The count of operations that the policies applied, by action."""
    guard_rejections: Counter[str] = field(default_factory=Counter)
    """The count of decisions that were rejected with `guard_failed`, by edge."""
    example_order: str = ""
    """The id of the first card order that the default route took to settlement, if any."""
    transitions: int = 0
    missing: list[Transition] = []
    """The (edge, source state) transitions that no order has taken."""

    @property
    def cleanup_hint(self) -> str:
        return f"To end its orders, run `orderlane cleanup --all --tenant {self.tenant}`"


def simulate(
    *,
    rate: float = 50,
    duration: float = 10,
    seed: int = 1,
    lifecycle: str = "food",
    policies: bool = False,
    with_subscribers: bool = False,
    progress: Callable[[Simulation], None] | None = None,
    settings: Settings | None = None,
) -> Simulation:
    """Places `rate` orders per second for `duration` seconds in a new tenant.

    Extra orders then cover the remaining transitions, and the call blocks until all orders finish.
    An order that a guard rejects takes another route, so `missing` can list guarded transitions.
    A processor must be running. If `policies` is set, running policies must handle activation,
    deadlines, dispatch and settlement. A namespace that has had a subscriber is rejected, unless
    `with_subscribers` is set. A namespace at outcome version 1 gets no charges, cash or payouts.
    """
    if not (0 < rate <= MAX_RATE and duration >= 0):
        constraint = f"0 < rate <= {MAX_RATE:,} and duration >= 0"
        raise InputError(f"expected {constraint}, got {rate=} and {duration=}")
    if abs(seed) >= 2**64:
        raise InputError(f"seed must have an absolute value below 2**64, got {Decimal(seed):.20g}")
    settings = settings or Settings()
    cluster = Cluster(settings)
    configuration = read_producer_configuration(cluster)
    catalog = get_cached_catalog(configuration.lifecycles)
    if not (selected_lifecycle := catalog.lifecycles.get(lifecycle)):
        message = f"lifecycle {lifecycle!r} is not installed; run `orderlane init --lifecycle`"
        raise InputError(message)
    if not with_subscribers and cluster.has_topic(get_subscribers_topic(settings)):
        raise InputError(
            f"namespace {settings.namespace} has subscribers, which would treat simulated orders "
            "as real; use a separate namespace, or pass --with-subscribers"
        )
    tenant = f"simulation-{seed}-{secrets.token_hex(4)}"
    has_ledger = configuration.rules_version >= LEDGER_RULES_VERSION
    actions = catalog.ledger_actions if has_ledger else None
    traffic = TrafficGenerator(
        selected_lifecycle, tenant, seed, rate, policies=policies, ledger_actions=actions
    )
    with ExitStack() as stack:
        # Use a temporary outbox, so that the simulation does not share rows with a service.
        outbox_directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="orderlane-"))
        outbox_url = f"sqlite:///{outbox_directory}/outbox.sqlite"
        client = stack.enter_context(Client(settings, outbox=outbox_url))
        stack.callback((stop := Event()).set)
        runner = _SimulationRunner(traffic, client)
        outcomes = tail(tenant=tenant, stop=stop, settings=settings)
        Thread(target=runner.receive_outcomes, args=(outcomes,), daemon=True).start()
        return runner.run(rate, duration, progress or (lambda _: None))


class _SimulationRunner:
    def __init__(self, traffic: TrafficGenerator, client: Client) -> None:
        self._traffic, self._client = traffic, client
        self._outcome_queue: deque[Outcome | Exception] = deque()
        self._missing_transitions = dict.fromkeys(traffic.routes.transitions)
        self._outstanding_count = 0
        self._timeout = WaitTimeout()
        transitions = list(self._missing_transitions)
        self._result = Simulation(traffic.tenant, transitions=len(transitions), missing=transitions)

    def receive_outcomes(self, outcomes: Iterable[Outcome]) -> None:
        try:
            for outcome in outcomes:
                self._outcome_queue.append(outcome)
        except Exception as error:
            self._outcome_queue.append(error)

    def run(self, rate: float, duration: float, report: Callable[[Simulation], None]) -> Simulation:
        traffic, result = self._traffic, self._result
        start_time, extra_rounds, next_report_time = time.monotonic(), _MAX_EXTRA_ROUNDS, 0.0
        # Call `report` before sending, so that `result.tenant` is known if the run is interrupted.
        report(result)
        while True:
            elapsed, now = time.monotonic() - start_time, time.time()
            due_count = rate * min(elapsed, duration)
            while traffic.order_count < due_count and len(traffic.open_orders) < _MAX_OPEN_ORDERS:
                traffic.create_order(now)
            self._receive_and_submit(now)
            is_finished = elapsed >= duration and traffic.is_idle and self._outstanding_count <= 0
            if is_finished and self._missing_transitions and extra_rounds:
                extra_rounds, is_finished = extra_rounds - 1, False
                for transition in self._missing_transitions:
                    traffic.create_order(now, transition)
            if is_finished or elapsed > next_report_time:
                next_report_time = elapsed + _REPORT_SECONDS
                result.seconds, result.missing = elapsed, list(self._missing_transitions)
                result.placed = traffic.order_count - traffic.rejected_order_count
                result.open = len(traffic.open_orders)
                result.guard_rejections = traffic.guard_rejections
                result.example_order = traffic.example_order_id
                report(result)
            if is_finished:
                return result
            time.sleep(_TICK_SECONDS)

    def _receive_and_submit(self, now: float) -> None:
        if self._outcome_queue or (self._traffic.is_idle and self._outstanding_count <= 0):
            self._timeout.record_progress()
        elif self._timeout.has_expired():
            commands = "`orderlane process`"
            if self._traffic.context.has_policies:
                commands += " and `orderlane policies --timers --dispatch --settle`"
            raise UnavailableError(
                f"no outcome received for {self._timeout.seconds} s; the simulation needs "
                f"{commands}. {self._result.cleanup_hint}"
            )
        for _ in range(len(self._outcome_queue)):
            if isinstance(outcome := self._outcome_queue.popleft(), Exception):
                raise outcome
            self._count_outcome(outcome)
            self._traffic.handle_outcome(outcome, now)
        if decisions := list(self._traffic.pop_due_decisions(now)):
            self._outstanding_count += len(self._client.submit_all(decisions))

    def _count_outcome(self, outcome: Outcome) -> None:
        self._result.outcomes["duplicate" if outcome.duplicate else outcome.status] += 1
        is_from_policy = (outcome.operation_id or "").startswith(POLICY_PREFIX)
        self._outstanding_count -= not is_from_policy
        if outcome.status == APPLIED and not outcome.duplicate:
            self._missing_transitions.pop((outcome.action or "", outcome.from_state), None)
            if is_from_policy:
                self._result.by_policies[outcome.action or ""] += 1
