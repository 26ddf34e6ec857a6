"""Checks one partition's control records against the rows that they determine."""

from collections import defaultdict
from contextlib import suppress

from sqlalchemy import Connection

from ....projector.audit import replay_queries, retention_queries
from ....projector.audit.replay_queries import ScanPosition
from ....projector.storage.partitions import Partition
from ....schemas.errors import Undecodable
from ....schemas.lifecycle.catalog import get_cached_catalog
from ....schemas.messages.control import (
    ERASE,
    NOT_PENDING,
    RESUME,
    Configuration,
    DeadLetterKey,
    Maintenance,
)
from ....schemas.messages.digests import compute_operation_key
from ....schemas.messages.entries import Control
from ....schemas.outcome import CONTROL, decode_outcome_prefix
from ...settings import Settings
from .findings import AuditResult
from .outcomes import scan_outcome_values
from .scope import AuditScope

type RecordId = tuple[int, int]
"""A record's offset and append time. The offset is not unique if the log was replaced."""


class ControlAudit:
    """Collects the control records in log order, and then checks the rows."""

    def __init__(
        self,
        audit: AuditResult,
        partition: Partition,
        initial_config: Configuration | None,
        scope: AuditScope,
        start: ScanPosition,
    ) -> None:
        """Starts an audit of the control records of `partition`, which are read from `start`.

        `initial_config` is the namespace's first configuration, or None if it is not on the log.
        """
        self._audit, self._partition, self._scope, self._start = audit, partition, scope, start
        self._has_full_history = start.is_start_of_history
        checkpoint = scope.checkpoint if start.start_offset == scope.from_offset else None
        self._has_baseline = self._has_full_history or checkpoint is not None
        """Whether every record after the empty state or after the checkpoint will be read."""
        self._has_all_configurations = self._has_baseline and bool(checkpoint or initial_config)
        self._configuration: Configuration | None = None
        self._rules_offsets: tuple[int, ...] = ()
        self._lifecycle_files: set[str] = set()
        self._resumes: dict[RecordId, bytes] = {}
        self._dismissals: dict[DeadLetterKey, int] = {}
        self._erased_letters: set[DeadLetterKey] = set()
        if checkpoint:
            self._rules_offsets = checkpoint.rules_offsets
            self._add_configuration(checkpoint.configuration, 0)
        elif initial_config and self._has_full_history:
            self._add_configuration(initial_config, 0)

    def add_record(self, control: Control) -> None:
        record, rules_offsets = control.record, self._partition.rules_offsets
        if isinstance(record, Configuration):
            self._add_configuration(record, control.offset)
        elif isinstance(record, Maintenance):
            for key in record.dead_letters:
                if key.offset < control.offset:
                    self._dismissals.setdefault(key, control.recorded_at)
                    if record.action == ERASE:
                        self._erased_letters.add(key)
        # Under rules version 1, a RESUME does not change `entered_at`.
        elif record.action == RESUME and rules_offsets and control.offset >= rules_offsets[0]:
            self._resumes[control.offset, control.recorded_at] = compute_operation_key(record)

    def check_rows(self, settings: Settings, connection: Connection) -> None:
        """Checks the rows, after every control record has been added."""
        self._check_dead_letters(connection)
        self._check_configuration()
        if self._has_all_configurations:
            self._check_effects(connection)
        self._check_entered_at(settings, connection)
        self._check_last_posted_at(connection)

    def _add_configuration(self, configuration: Configuration, offset: int) -> None:
        self._configuration = configuration
        self._rules_offsets = configuration.extend_rules_offsets(self._rules_offsets, offset)
        self._lifecycle_files.update(configuration.lifecycles)

    def _check_dead_letters(self, connection: Connection) -> None:
        rows = replay_queries.stream_dismissal_times(connection, self._start)
        for generation, offset, dismissed_at, is_erased in rows:
            key = DeadLetterKey(generation, offset)
            if dismissed_at != (expected := self._dismissals.get(key)):
                problem = f"the dead letter has dismissed_at {dismissed_at}, expected {expected}"
                self._audit.add_finding(problem, offset)
            if is_erased != (key in self._erased_letters):
                cause = "erased, but no" if is_erased else "not erased, but an"
                self._audit.add_finding(f"the dead letter is {cause} ERASE record names it", offset)

    def _check_configuration(self) -> None:
        if not (expected_config := self._configuration):
            return
        stored_config, rules_offsets = self._partition.configuration, self._partition.rules_offsets
        matches = {
            "partitions": stored_config.partitions == expected_config.partitions,
            "lifecycles": stored_config.lifecycles == expected_config.lifecycles,
            "rules_offsets": rules_offsets == self._rules_offsets
            if self._has_all_configurations
            else len(rules_offsets) >= len(self._rules_offsets),
        }
        if columns := ", ".join(name for name, is_equal in matches.items() if not is_equal):
            self._audit.add_finding(f"the configurations row differs from the log in {columns}")

    def _check_effects(self, connection: Connection) -> None:
        """Checks that each fact's effects are declared by a lifecycle.

        `verify` cannot check this, because only the log has every lifecycle that was ever active.
        """
        lifecycles = [get_cached_catalog((file,)).versions[0] for file in self._lifecycle_files]
        for fact in replay_queries.find_undeclared_effects(connection, self._start, lifecycles):
            problem = f"the fact has {fact.condition}, but no lifecycle declares that effect for"
            problem += f" {fact.action}"
            self._audit.add_finding(problem, fact.kafka_offset, fact.operation_id)

    def _check_last_posted_at(self, connection: Connection) -> None:
        """Checks that `last_posted_at` is the time of the last entry or of a later RESUME."""
        actual, checkpoint = self._partition.last_posted_at, self._scope.checkpoint
        expected = max(
            replay_queries.read_max_posted_at(connection, self._start),
            retention_queries.read_last_archived_posting_time(connection, self._audit.partition),
            checkpoint.last_posted_at if checkpoint else 0,
        )
        is_resume_time = any(actual == recorded_at for _, recorded_at in self._resumes)
        if actual < expected or (actual > expected and self._has_baseline and not is_resume_time):
            self._audit.add_finding(f"partitions.last_posted_at is {actual}, expected {expected}")

    def _check_entered_at(self, settings: Settings, connection: Connection) -> None:
        """Checks the timeouts' start times of possibly resumed orders. `verify` checks the rest."""
        resume_times: defaultdict[int | None, int] = defaultdict(int)
        uncertain_keys, order_keys = set(), dict[bytes, int]()
        if self._resumes:
            order_keys = replay_queries.read_order_keys(connection, self._resumes.values())
            results = self._read_resume_results(settings, connection)
            for record_id, key in self._resumes.items():
                order_key = order_keys.get(key)
                if record_id not in results:
                    uncertain_keys.add(order_key)
                elif results[record_id]:
                    resume_times[order_key] = max(resume_times[order_key], record_id[1])
        # Finding every order that was ever parked would scan the facts before the checkpoint.
        keys = list(order_keys.values()) if self._scope.checkpoint else None
        for order in replay_queries.read_parked_orders(connection, self._audit.partition, keys):
            resume_time = resume_times.get(order.order_key, 0)
            # A RESUME that is no longer on the logs can only have increased a time.
            is_exact = self._has_full_history and order.order_key not in uncertain_keys
            for column, actual, log_times in (
                ("entered_at", order.entered_at, order.event_log_times),
                ("stage_entered_at", order.stage_entered_at, order.stage_log_times),
            ):
                valid_times = [max(time or 0, resume_time) for time in log_times]
                min_time = min(valid_times)
                if actual is None or actual in valid_times or (actual > min_time and not is_exact):
                    continue
                self._audit.add_finding(
                    f"order {order.order_id!r} in tenant {order.tenant!r}, lane {order.lane!r} "
                    f"has {column} {actual}, expected {min_time}"
                )

    def _read_resume_results(
        self, settings: Settings, connection: Connection
    ) -> dict[RecordId, bool]:
        """Returns whether each RESUME that has a conclusive outcome was executed."""
        results: dict[RecordId, bool] = {}
        action, start = RESUME.encode(), self._scope.min_outcome_offset
        for value in scan_outcome_values(settings, connection, self._audit.partition, start):
            if action in value:  # A substring test avoids decoding every outcome.
                with suppress(Undecodable):  # `audit_outcomes` reports the error.
                    outcome = decode_outcome_prefix(value)
                    is_certain = not (outcome.duplicate or outcome.reason == NOT_PENDING)
                    if outcome.status == CONTROL and is_certain:
                        results.setdefault((outcome.offset, outcome.at), outcome.reason is None)
        return results
