"""The `cleanup` command finishes abandoned orders by sending ordinary decisions."""

import secrets
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from functools import partial

from msgspec import Struct
from sqlalchemy import Connection

from ...projector.audit.verifier import Finding
from ...projector.queries import cleanup_plan
from ...projector.queries.cleanup_plan import (
    Catalogs,
    CleanupPlan,
    LaneOrderId,
    SkippedOrder,
    UnfinishedOrder,
)
from ...projector.queries.reports import locate_order, read_watermark
from ...projector.storage.clock import read_server_time
from ...projector.storage.partitions import read_current_catalogs
from ...projector.storage.selection import Selection, check_exists
from ...schemas.codecs.records import encode_control, encode_decision
from ...schemas.errors import InputError
from ...schemas.messages.control import END_WAIT, RESUME, Directive
from ...schemas.messages.decision import Decision
from ...schemas.outcome import APPLIED, PARKED, WAITING
from ...schemas.times import format_timestamp, to_micros
from ..producer.sender import Sender
from ..projection import open_snapshot
from ..runtime.logs import Progress
from ..runtime.timeouts import WaitTimeout
from ..settings import Settings
from .backlog import wait_for_backlog, wait_for_outboxes
from .stable_snapshot import read_stable_snapshot
from .verify import VerificationResult, verify_selection


class CleanupResult(Struct, frozen=True):
    plan: CleanupPlan
    applied: int = 0
    """The number of cleanup decisions that were applied."""
    verification: VerificationResult | None = None
    """None if the plan was declined."""
    changed_orders: list[SkippedOrder] = []
    """The open orders that were skipped because they changed after the plan was made."""
    at_rest: bool = False
    """Whether the whole tenant, lane or order is at rest, including orders outside the plan."""
    cash_orders: list[SkippedOrder] = []
    """The orders that are still open because their cash may have been collected.

    `verification` fails for each of these orders.
    """


def cleanup(
    tenant: str,
    *,
    confirm: Callable[[CleanupPlan], bool],
    lane: str | None = None,
    order_id: str | None = None,
    idle_for: timedelta | None = None,
    all: bool = False,
    at: datetime | None = None,
    timeout: float | None = None,
    settings: Settings | None = None,
) -> CleanupResult:
    """Passes the plan to `confirm`, and executes the plan if `confirm` returns True.

    A processor must be running. Pass exactly one of `order_id`, `idle_for` and `all`. `timeout`
    limits each wait for the processors.
    """
    if (filter_count := (order_id is not None) + (idle_for is not None) + all) != 1:
        message = "specify exactly one of order_id (--order), idle_for (--idle-for) and all (--all)"
        raise InputError(f"{message}, got {filter_count}")
    if idle_for is not None and idle_for <= timedelta(0):
        raise InputError(f"idle_for (--idle-for) must be positive, got {idle_for}")
    settings, selection = settings or Settings(), Selection(tenant, lane, order_id)
    with open_snapshot(settings) as connection:
        start_time = read_server_time(connection)
    end_positions = wait_for_backlog(settings, selection, WaitTimeout(timeout))
    read_state = partial(_read_initial_state, selection=selection, at=at)
    selection, catalogs, unfinished_orders = read_stable_snapshot(settings, read_state)
    run = _CleanupRun(settings, selection, catalogs, start_time if at is None else to_micros(at))
    idle_since = None if idle_for is None else start_time - idle_for // timedelta(microseconds=1)
    targets = {
        key: order
        for key, order in unfinished_orders.items()
        if order.creation_position[1:] < end_positions[order.creation_position[0]]
        and (idle_since is None or order.last_activity_time <= idle_since)
    }
    plan = cleanup_plan.build_cleanup_plan(targets.values(), run.catalogs)
    if not confirm(plan):
        return CleanupResult(plan)
    run.execute_plan(targets, timeout)
    # Exclude the orders that are no longer idle or were created after the plan was made.
    excluded_keys = {key for key in run.changed_orders if idle_for or not targets[key].state}
    keys = targets.keys() - excluded_keys
    partition_ids = {targets[key].creation_position[0] for key in keys}
    wait_for_outboxes(settings, partition_ids, WaitTimeout(timeout))
    verification = verify_selection(settings, selection, True)
    result = _filter_verification(verification, keys, is_full_selection=idle_for is None)
    changed_orders = list(run.changed_orders.values())
    return CleanupResult(
        plan, run.applied_count, result, changed_orders, verification.passed, run.cash_orders
    )


def _read_initial_state(
    connection: Connection, selection: Selection, at: datetime | None
) -> tuple[Selection, Catalogs, cleanup_plan.OrdersByKey]:
    """Validates `selection` and `at`. The returned selection has its order's lane."""
    if selection.order_id is None:
        check_exists(connection, selection)
    else:
        selection = locate_order(connection, selection)
    if at is not None:
        _validate_timestamp(at, read_watermark(connection, selection.tenant or ""))
    catalogs = read_current_catalogs(connection)
    return selection, catalogs, cleanup_plan.read_unfinished_orders(connection, selection)


class _CleanupRun:
    def __init__(
        self, settings: Settings, selection: Selection, catalogs: Catalogs, at: int
    ) -> None:
        self.catalogs = catalogs
        self.applied_count = 0
        self._resumed_keys: set[LaneOrderId] = set()
        self.changed_orders: dict[LaneOrderId, SkippedOrder] = {}
        self.cash_orders: list[SkippedOrder] = []
        self._settings, self._selection, self._at = settings, selection, at
        self._tenant = selection.tenant or ""
        self._attempted_steps: set[object] = set()
        # Each run uses new operation ids, because a rejected operation id cannot be retried.
        # `expected_version` prevents a repeated step from being applied twice.
        self._prefix = f"{cleanup_plan.OPERATION_PREFIX}{secrets.token_hex(8)}:"

    def execute_plan(self, targets: cleanup_plan.OrdersByKey, timeout: float | None) -> None:
        """Runs rounds of one step per planned order until no steps remain."""
        progress = Progress("cleanup, finished orders", len(targets))
        orders = self._read_remaining_orders(targets)
        while steps := [(order, step) for order in orders for step in self._generate_steps(order)]:
            with Sender(self._settings, WaitTimeout(timeout), track_offsets=True) as sender:
                sender.send((step.lane, _encode_step(step)) for _, step in steps)
                outcomes = sender.wait_for_outcomes()
            for (order, step), outcome in zip(steps, outcomes, strict=True):
                self.applied_count += outcome.status == APPLIED
                if step.action == RESUME and outcome.reason is None:
                    self._resumed_keys.add((order.lane, order.order_id))
            orders = self._read_remaining_orders(targets)
            progress.report_count(len(targets) - len(orders))

    def _read_remaining_orders(self, targets: cleanup_plan.OrdersByKey) -> list[UnfinishedOrder]:
        """Returns the unfinished orders in `targets` that cleanup can advance.

        The other unfinished orders in `targets` are stored in `changed_orders` or `cash_orders`.
        """
        read = partial(cleanup_plan.read_unfinished_orders, selection=self._selection)
        current_orders = read_stable_snapshot(self._settings, read, lane=self._selection.lane)
        orders = {key: order for key, order in current_orders.items() if key in targets}
        self.changed_orders = {
            key: SkippedOrder(*key, order.state)
            for key, order in orders.items()
            if order.last_position > targets[key].last_position
            # A resumed operation keeps its offset, so another user's `resume` is detected by
            # `applied_count`, not by `last_position`.
            or (order.applied_count > targets[key].applied_count and key not in self._resumed_keys)
        }
        orders = {key: order for key, order in orders.items() if key not in self.changed_orders}
        # Check in every round, because a resumed operation can move an order past pickup.
        cash_keys = {
            key
            for key, order in orders.items()
            if cleanup_plan.must_skip_cash_order(order, self.catalogs)
        }
        self.cash_orders = [SkippedOrder(*key, orders[key].state) for key in sorted(cash_keys)]
        return [order for key, order in orders.items() if key not in cash_keys]

    def _generate_steps(self, order: UnfinishedOrder) -> Iterator[Decision | Directive]:
        directives = [(operation_id, END_WAIT) for operation_id in order.get_pending_ids(WAITING)]
        needs_resume = cleanup_plan.must_resume(order, self.catalogs)
        if needs_resume:
            directives.append((order.get_pending_ids(PARKED)[0], RESUME))
        for operation_id, action in directives:
            if self._register_attempt(order.lane, operation_id, action):
                yield Directive(self._tenant, order.lane, operation_id, action)
        edge = cleanup_plan.get_cleanup_edge(order, self.catalogs)
        step = order.lane, order.order_id, order.version
        if edge and not needs_resume and self._register_attempt(*step):
            yield Decision(
                tenant=self._tenant,
                lane=order.lane,
                operation_id=f"{self._prefix}{len(self._attempted_steps)}",
                action=edge,
                order_id=order.order_id,
                expected_version=order.version,
                at=max(self._at, order.latest_event_time),
            )

    def _register_attempt(self, *step: object) -> bool:
        is_new = step not in self._attempted_steps
        self._attempted_steps.add(step)
        return is_new


def _encode_step(step: Decision | Directive) -> bytes:
    return encode_decision(step) if isinstance(step, Decision) else encode_control(step)


def _validate_timestamp(at: datetime, watermark: datetime | None) -> None:
    if at.tzinfo is None:
        raise InputError(f"at={at.isoformat()} has no time zone; add Z or an offset like +01:00")
    if watermark and at < watermark:
        minimum = format_timestamp(to_micros(watermark))
        raise InputError(f"at={at.isoformat()} is below the watermark, {minimum}")


def _filter_verification(
    verification: VerificationResult, keys: set[LaneOrderId], is_full_selection: bool
) -> VerificationResult:
    """Removes the findings for orders that are not in `keys`, and for those orders' slots.

    With `is_full_selection`, every consistency finding is kept.
    """

    def is_selected(finding: Finding) -> bool:
        return (finding.lane, finding.order_id) in keys

    findings = [
        finding
        for finding in verification.findings
        if is_full_selection or finding.order_id is None or is_selected(finding)
    ]
    readiness_findings = [
        finding
        for finding in verification.readiness_findings
        if is_selected(finding)
        or (is_full_selection and finding.rule == "pending_operation" and finding.order_id is None)
    ]
    return VerificationResult(verification.orders, verification.facts, findings, readiness_findings)
