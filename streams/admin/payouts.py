"""The `payouts` command pays merchants and couriers by sending ordinary PAYOUT decisions."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from itertools import batched
from zoneinfo import ZoneInfo

from msgspec import Struct
from msgspec.structs import asdict
from sqlalchemy import Connection

from ...projector.queries.payout_plan import (
    MARKER_LANE,
    MARKER_OPERATION_ID,
    CutoffColumn,
    PayoutPlan,
    PlannedPayout,
    UnpaidPayout,
    build_payout_plan,
)
from ...projector.storage.clock import read_server_time
from ...projector.storage.partitions import Partition, read_lane_partitions
from ...projector.storage.selection import Selection, check_exists
from ...schemas.codecs.records import encode_decision
from ...schemas.errors import InputError, OrderlaneError
from ...schemas.fault_points import FaultPoint
from ...schemas.lifecycle.catalog import get_cached_catalog
from ...schemas.messages.control import LEDGER_RULES_VERSION, OUTCOME_UPGRADE_HINT
from ...schemas.messages.decision import PAYOUT, Decision, Details
from ...schemas.messages.terms import COURIER, MERCHANT
from ...schemas.outcome import APPLIED, Outcome
from ...schemas.times import format_timestamp, to_datetime, to_micros
from ..kafka.cluster import Cluster
from ..producer.sender import Sender
from ..projection import open_snapshot
from ..runtime.timeouts import WaitTimeout
from ..settings import Settings
from .backlog import wait_for_backlog, wait_for_offsets
from .periods import (
    PeriodBound,
    load_time_zone,
    resolve_bound,
    wait_until_period_closed,
)
from .stable_snapshot import read_stable_snapshot

CHUNK_SIZE = 1000
MAX_END_LEAD_SECONDS = 60
"""The command waits for a period that ends within this time, and rejects a later end."""

AFTER_CHUNK = FaultPoint[[Sender]]()
"""Triggers after a chunk of payouts is passed to the sender."""

# XXX is the ISO 4217 code for no currency.
_MARKER = PlannedPayout(MARKER_LANE, MERCHANT, "none", "XXX", 0, MARKER_OPERATION_ID)


class PayoutResult(Struct, frozen=True):
    plan: PayoutPlan
    applied: int = 0
    """The number of planned payouts that this run applied."""
    duplicates: int = 0
    """The number of planned payouts that another run applied first."""
    unpaid: list[UnpaidPayout] = []
    """The payouts that were withheld or not applied. Another run plans them again."""

    @property
    def passed(self) -> bool:
        return not self.unpaid


def payouts(
    tenant: str,
    *,
    through: PeriodBound,
    confirm: Callable[[PayoutPlan], bool],
    time_zone: str = "UTC",
    already_paid: CutoffColumn | None = None,
    nothing_paid: bool = False,
    timeout: float | None = None,
    settings: Settings | None = None,
) -> PayoutResult:
    """Passes what each party is owed to `confirm`, and sends the payouts if it returns True.

    A processor must be running. A date in `through` is that whole day in `time_zone`. With
    `already_paid`, the payouts only record what SQL paid, cutting by that column. `nothing_paid`
    states that SQL paid nothing. `timeout` limits each wait for the processors.
    """
    if already_paid not in (None, "at", "recorded_at"):
        problem = f"already_paid (--already-paid) is {already_paid!r}"
        raise InputError(f"{problem}; expected at or recorded_at")
    if already_paid and nothing_paid:
        raise InputError(
            "specify at most one of already_paid (--already-paid) and nothing_paid (--nothing-paid)"
        )
    settings, selection = settings or Settings(), Selection(tenant)
    end = _resolve_end(settings, through, load_time_zone(time_zone))
    _check_payouts_enabled(settings, WaitTimeout(timeout))
    wait_until_period_closed(settings, end, WaitTimeout(timeout))
    # The backlog can hold the payouts of a killed run, or refunds that lower a balance.
    wait_for_backlog(settings, selection, WaitTimeout(timeout))

    def read_plan(connection: Connection) -> PayoutPlan:
        check_exists(connection, selection)
        return build_payout_plan(connection, tenant, end, already_paid, nothing_paid)

    # After a shard move, an amount and its payout id could come from different snapshots.
    plan = read_stable_snapshot(settings, read_plan)
    if not confirm(plan):
        return PayoutResult(plan)
    return _PayoutRun(settings, tenant, plan, timeout).execute_plan()


class _PayoutRun(Struct, frozen=True):
    settings: Settings
    tenant: str
    plan: PayoutPlan
    timeout: float | None

    def execute_plan(self) -> PayoutResult:
        # The marker permits runs with neither option, so it must follow every historical payout.
        plan = self.plan
        if plan.sets_marker and not plan.historical:
            self._send_marker()
        applied_count, duplicate_count, unpaid = 0, 0, list(plan.withheld)
        outcomes = self._send_payouts(plan.payouts, plan.historical)
        for payout, outcome in zip(plan.payouts, outcomes, strict=True):
            if outcome.status != APPLIED:
                reason = outcome.reason or outcome.status
                unpaid.append(UnpaidPayout(**asdict(payout), reason=reason, detail=outcome.detail))
            elif outcome.duplicate:
                duplicate_count += 1
            else:
                applied_count += 1
        if plan.sets_marker and plan.historical and not unpaid:
            self._send_marker()
        return PayoutResult(plan, applied_count, duplicate_count, unpaid)

    def _send_marker(self) -> None:
        [outcome] = self._send_payouts([_MARKER], is_historical=True)
        if outcome.status != APPLIED:
            operation = f"operation {MARKER_OPERATION_ID!r} in lane {MARKER_LANE!r}"
            raise OrderlaneError(f"the marker, {operation}, is {outcome.status}: {outcome.detail}")

    def _send_payouts(
        self, planned_payouts: list[PlannedPayout], is_historical: bool
    ) -> Sequence[Outcome]:
        if not planned_payouts:
            return []
        with Sender(self.settings, WaitTimeout(self.timeout), track_offsets=True) as sender:
            for chunk in batched(planned_payouts, CHUNK_SIZE, strict=False):
                sender.send((row.lane, self._encode_payout(row, is_historical)) for row in chunk)
                AFTER_CHUNK.trigger(sender)
            return sender.wait_for_outcomes()

    def _encode_payout(self, payout: PlannedPayout, is_historical: bool) -> bytes:
        decision = Decision(
            tenant=self.tenant,
            lane=payout.lane,
            operation_id=payout.operation_id,
            action=PAYOUT,
            courier_id=payout.party if payout.account == COURIER else None,
            metadata={"period_end": format_timestamp(to_micros(self.plan.end))},
            details=Details(
                merchant_id=payout.party if payout.account == MERCHANT else None,
                currency=payout.currency,
                amount=payout.amount,
                historical=is_historical,
                external=is_historical,
            ),
        )
        return encode_decision(decision)


def _resolve_end(settings: Settings, through: PeriodBound, zone: ZoneInfo) -> int:
    with open_snapshot(settings) as connection:
        now = read_server_time(connection)
    end = resolve_bound("through (--through)", through, zone, now, is_end=True)
    if end > now + MAX_END_LEAD_SECONDS * 1_000_000:
        yesterday = to_datetime(now).astimezone(zone).date() - timedelta(days=1)
        raise InputError(
            f"the period through {through} ends in the future, at {format_timestamp(end)}; "
            f"pass `--through {yesterday}` for the last complete day, or `--through now`"
        )
    return end


def _check_payouts_enabled(settings: Settings, deadline: WaitTimeout) -> None:
    """Raises unless every partition applies PAYOUT as the built-in action."""
    with open_snapshot(settings) as connection:
        partitions = read_lane_partitions(connection)
    if outdated_ids := _find_outdated_partition_ids(partitions):
        # The configuration record that raises the version may be on the log, but not yet applied.
        end_offsets = Cluster(settings).get_end_offsets(settings.decisions_topic, outdated_ids)
        wait_for_offsets(settings, end_offsets, deadline)
        with open_snapshot(settings) as connection:
            partitions = read_lane_partitions(connection)
        if _find_outdated_partition_ids(partitions):
            problem = f"namespace {settings.namespace!r} publishes outcome version 1"
            raise OrderlaneError(f"{problem}, and `payouts` needs 2; {OUTCOME_UPGRADE_HINT}")
    if PAYOUT not in get_cached_catalog(partitions[0].configuration.lifecycles).ledger_actions:
        problem = f"a lifecycle of namespace {settings.namespace!r} has an edge named {PAYOUT}"
        raise OrderlaneError(f"{problem}, which replaces the built-in action that `payouts` sends")


def _find_outdated_partition_ids(partitions: list[Partition]) -> list[int]:
    return [
        partition.kafka_partition
        for partition in partitions
        if partition.configuration.rules_version < LEDGER_RULES_VERSION
    ]
