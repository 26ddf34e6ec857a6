"""The `trim` command deletes old records from both topics, if two checkpoints cover them."""

import os
from collections.abc import Callable
from datetime import timedelta

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection

from ....projector.retention.location import Location
from ....projector.storage.locks import (
    acquire_advisory_lock,
    acquire_command_lock,
    check_connection,
)
from ....schemas.errors import InputError, OrderlaneError
from ....schemas.fault_points import FaultPoint
from ....schemas.times import to_micros
from ...kafka.cluster import Cluster
from ...kafka.deletion import delete_records
from ...projection import create_database_handle
from ...settings import Settings
from .processor_check import check_processor
from .trim_checkpoints import select_checkpoints
from .trim_configuration import append_configuration
from .trim_offsets import align_to_first_appearances
from .trim_plan import PartitionCut, TrimPlan, build_plan, require_outcome_cut
from .trim_state import LiveLog

BEFORE_DELETE = FaultPoint[[str]]()
"""Triggers with the name of each topic, after the final limits have been computed."""


class TrimResult(Struct, frozen=True):
    plan: TrimPlan
    """The plan that `confirm` received."""
    deleted: list[PartitionCut] = []
    """The cuts that were made. A cut is below the plan's cut if a limit has appeared since."""

    @property
    def offset_count(self) -> int:
        return sum(cut.offset_count for cut in self.deleted)


def trim(
    from_location: str | os.PathLike[str],
    *,
    keep: timedelta,
    confirm: Callable[[TrimPlan], bool],
    timeout: float | None = None,
    settings: Settings | None = None,
) -> TrimResult:
    """Deletes the records older than `keep` that two checkpoints in `from_location` cover.

    The plan is passed to `confirm`, and nothing changes unless `confirm` returns True. A processor
    must be running, and `timeout` limits the wait for it. Raises `OrderlaneError` if fewer than two
    checkpoints are valid, a partition is halted, or a subscriber's position cannot be read.
    """
    if not isinstance(keep, timedelta) or keep < timedelta(0):
        raise InputError(f"keep (--keep) must be a duration of zero or more, got {keep!r}")
    settings, location = settings or Settings(), Location.parse(from_location)
    cluster, keep_micros = Cluster(settings), keep // timedelta(microseconds=1)
    with create_database_handle(settings) as database, database.transaction() as lock_connection:
        acquire_command_lock(lock_connection, settings.namespace, "trim")
        live_log = LiveLog(cluster, database)
        state = live_log.read_state()
        selection = select_checkpoints(location, live_log)
        plan = build_plan(cluster, state, selection, max(state.server_time - keep_micros, 0))
        if not (confirm(plan) and plan.offset_count):
            return TrimResult(plan)
        # The check follows `confirm`, so that the plan is available without a processor.
        check_processor(database, [row.kafka_partition for row in state.partitions], timeout)
        # The planned cuts precede this record and its outcome, so both are retained.
        broker_time = append_configuration(live_log, timeout)
        # If the database's clock is ahead of the brokers' clocks, the records are not as old.
        cutoff_time = min(to_micros(plan.cutoff_time), max(broker_time - keep_micros, 0))
        # The confirmation can take any time, so hash the files again.
        selection = select_checkpoints(location, live_log)
        # `init` and `adopt` take this lock before they change the topics or the positions.
        acquire_advisory_lock(lock_connection, settings.namespace)
        planned_generations, state = state.generations, live_log.read_state()
        if state.generations[: len(planned_generations)] != planned_generations:
            raise OrderlaneError("a `skip` or an `adopt` has outdated the plan; run trim again")
        selection.check_current(state.partitions)
        current_plan = build_plan(cluster, state, selection, cutoff_time)
        cuts = _intersect_plans(cluster, plan, current_plan)
        _delete_cuts(cluster, lock_connection, cuts)
    return TrimResult(plan, cuts)


def _intersect_plans(
    cluster: Cluster, plan: TrimPlan, current_plan: TrimPlan
) -> list[PartitionCut]:
    """Returns the non-empty cuts that both the confirmed `plan` and `current_plan` allow."""
    confirmed_offsets = {(cut.topic, cut.partition): cut.cut_offset for cut in plan.cuts}
    cuts = [
        replace(cut, cut_offset=min(cut.cut_offset, confirmed_offsets[cut.topic, cut.partition]))
        for cut in current_plan.cuts
        if (cut.topic, cut.partition) in confirmed_offsets
    ]
    outcomes_topic = cluster.settings.outcomes_topic
    offsets = align_to_first_appearances(cluster, _get_cut_offsets(cuts, outcomes_topic))
    for index, cut in enumerate(cuts):
        if cut.topic == outcomes_topic:
            cuts[index] = replace(cut, cut_offset=offsets.get(cut.partition, cut.start_offset))
    return [cut for cut in require_outcome_cut(cuts, outcomes_topic) if cut.offset_count > 0]


def _delete_cuts(cluster: Cluster, lock_connection: Connection, cuts: list[PartitionCut]) -> None:
    # Delete outcomes first: a start offset above 0 in that topic marks the namespace as trimmed.
    for topic in reversed(cluster.topic_names):
        BEFORE_DELETE.trigger(topic)
        check_connection(lock_connection)
        delete_records(cluster, topic, _get_cut_offsets(cuts, topic))


def _get_cut_offsets(cuts: list[PartitionCut], topic: str) -> dict[int, int]:
    return {cut.partition: cut.cut_offset for cut in cuts if cut.topic == topic}
