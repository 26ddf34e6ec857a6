"""Checks that each record has an outcome, and that each operation has one final result."""

import json
from collections import defaultdict, namedtuple
from datetime import UTC, datetime, timedelta
from operator import attrgetter, itemgetter
from sys import intern

from .archival import ExpectedArchive, get_order_key
from .report import CHANGED, DUPLICATED, INCONSISTENT, LOST, OTHER, OUT_OF_ORDER
from .state import ExpectedState, extract_terms
from .topics import ArchiveRecord

CONFLICT, ARCHIVED = "operation_conflict", "order_archived"
RESULT_FIELDS = "status", "reason", "winner", "state", "version"
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_CONTENT_FIELDS = (
    *("action", "order_id", "courier_id", "expected_version", "merchant_id", "currency", "lines"),
    *("delivery_fee", "tip", "service_fee", "discount", "fulfilled", "amount", "capacity"),
    *("tax", "charges", "attributes", "payment_method", "payer", "historical", "external"),
    *("payment_ref", "payout_id", "customer_id", "actor"),
)

# `key` is (tenant, lane, operation id, order id), because an archived order's operation ids can be
# reused for another order. `position` is the (partition, offset) of a record.
Record = namedtuple("Record", "key position recorded_at content terms")
Outcome = namedtuple(
    "Outcome", "key result position sequence digest topic_offset postings posted_at"
)

_get_repeated_fields = attrgetter("result", "postings", "posted_at")
_get_posting = itemgetter("account", "party", "amount")
_get_result = itemgetter(*RESULT_FIELDS)


def get_operation_key(fields):
    return (
        intern(fields["tenant"]),
        intern(fields["lane"]),
        fields["operation_id"],
        fields.get("order_id"),
    )


def hash_content(fields):
    """Returns a hash that is equal for a submitted decision and for its record on the log."""
    values = [fields.get(name) or None for name in _CONTENT_FIELDS]
    if isinstance(ready_at := fields.get("ready_at"), str):
        ready_at = (datetime.fromisoformat(ready_at) - _EPOCH) // timedelta(microseconds=1)
    return hash(json.dumps([*values, ready_at], sort_keys=True))


class History:
    def __init__(self, report, decisions):
        self._report = report
        self.expected_state = ExpectedState(report)
        self.expected_archive = ExpectedArchive()
        self.records, self.records_by_submission_id, self._archive_records = {}, {}, {}
        self._first_records = {}
        """The record that consumed each (tenant, lane, operation id) that is not archived."""
        self.outcomes = defaultdict(list)
        """The first appearance of each outcome, by partition and in sequence order."""
        self.final_outcomes = {}
        self._positions_without_outcome = set()
        self._last_offsets = defaultdict(int)
        self._interned_results = {}
        for partition, offset, recorded_at, fields in decisions:
            self._add_record((partition, offset), recorded_at, fields)

    def check_outcomes(self, outcomes):
        for partition, topic_offset, value, fields in outcomes:
            if self._check_sequence(partition, hash(value), fields):
                self._add_outcome(partition, topic_offset, hash(value), fields)
        for position in sorted(self._positions_without_outcome):
            self._report.add_finding(
                LOST, "a record has no outcome", self.records.get(position, position)
            )
        for key in {row.key for row in self._first_records.values()} - self.final_outcomes.keys():
            self._report.add_finding(LOST, "an operation has no final outcome", key)

    def get_outcome(self, partition, sequence):
        outcomes = self.outcomes[partition]
        return outcomes[sequence - 1] if sequence <= len(outcomes) else None

    def _add_record(self, position, recorded_at, fields):
        self._report.counters["records"] += 1
        self._positions_without_outcome.add(position)
        if isinstance(fields, ArchiveRecord):
            self._archive_records[position] = fields
        elif fields:
            record = Record(
                get_operation_key(fields),
                position,
                recorded_at,
                hash_content(fields),
                extract_terms(fields),
            )
            self.records[position] = record
            if submission_id := fields["metadata"].get("submission_id"):
                self.records_by_submission_id[submission_id] = record
            elif fields["operation_id"].startswith("policy:"):
                self._report.counters["records from policies"] += 1

    def _check_sequence(self, partition, digest, fields):
        """Reports a gap or a changed value. Returns whether the sequence is new."""
        outcomes, sequence = self.outcomes[partition], fields["sequence"]
        if sequence > len(outcomes) + 1:
            self._report.add_finding(OUT_OF_ORDER, "a sequence was skipped", fields)
            outcomes.extend([None] * (sequence - len(outcomes) - 1))
        if sequence > len(outcomes):
            return True
        self._report.counters["republished outcomes"] += 1
        if (first := outcomes[sequence - 1]) and first.digest != digest:
            self._report.add_finding(
                CHANGED, "one sequence has two different values", (first, fields)
            )
        return False

    def _add_outcome(self, partition, topic_offset, digest, fields):
        position, result = (partition, fields["offset"]), _get_result(fields)
        result = self._interned_results.setdefault(result, result)
        record = self.records.get(position)
        money = tuple(map(_get_posting, fields["postings"])), fields["posted_at"]
        outcome = Outcome(
            record and record.key,
            result,
            position,
            fields["sequence"],
            digest,
            topic_offset,
            *money,
        )
        self.outcomes[partition].append(outcome)
        self._report.counters["outcomes"] += 1
        self._check_offset_order(outcome)
        if fields["status"] in ("dead_letter", "parked"):
            self._report.add_finding(
                OTHER, f"a valid decision has status {fields['status']}", fields
            )
        elif fields["status"] == "control":
            if archive_record := self._archive_records.get(position):
                for key in self.expected_archive.apply_record(partition, archive_record):
                    self._first_records.pop(key[:3], None)
        elif not record or record.key[:3] != get_operation_key(fields)[:3]:
            self._report.add_finding(OTHER, "an outcome and its record have different keys", fields)
        elif not self._check_archived_order(outcome):
            self._check_result(record, outcome, fields["duplicate"])

    def _check_archived_order(self, outcome):
        """Returns whether `outcome` is `order_archived`, which consumes no operation id."""
        is_rejected = outcome.result[:2] == ("rejected", ARCHIVED)
        is_archived = get_order_key(outcome.key) in self.expected_archive.orders
        if is_archived and (outcome.postings or not is_rejected):
            self._report.add_finding(
                DUPLICATED, "an archived order's decision was decided", outcome
            )
        elif not is_archived and outcome.result[1] == ARCHIVED:
            self._report.add_finding(LOST, "order_archived names an unarchived order", outcome)
        self._report.counters[ARCHIVED] += is_rejected
        return is_rejected

    def _check_offset_order(self, outcome):
        partition, offset = outcome.position
        if outcome.position in self._positions_without_outcome:
            self._positions_without_outcome.remove(outcome.position)
            if offset < self._last_offsets[partition]:
                self._report.add_finding(OUT_OF_ORDER, "outcomes are not in offset order", outcome)
            self._last_offsets[partition] = offset

    def _check_result(self, record, outcome, duplicate):
        add_finding, (status, reason, *_) = self._report.add_finding, outcome.result
        first = self._first_records.setdefault(record.key[:3], record)
        result = self.final_outcomes.get(first.key)
        self._report.counters[
            "duplicate" if duplicate else reason if reason == CONFLICT else status
        ] += 1
        if (reason == CONFLICT) != (record.content != first.content):
            add_finding(CHANGED, "a conflict or a retry was misclassified", (first, outcome))
        if outcome.postings and status != "applied":
            add_finding(INCONSISTENT, "an outcome that is not applied has postings", outcome)
        if reason == CONFLICT:
            return
        if status == "waiting" and not result:
            self.expected_archive.add_waiting_operation(record.key)
        elif duplicate:
            if not result or _get_repeated_fields(result) != _get_repeated_fields(outcome):
                add_finding(
                    CHANGED, "a duplicate differs from the original result", (result, outcome)
                )
        elif result:
            add_finding(DUPLICATED, "an operation was decided twice", (result, outcome))
        else:
            self.final_outcomes[record.key] = outcome
            self.expected_archive.add_fact(outcome)
            if record is not first:
                add_finding(
                    OUT_OF_ORDER, "a retry was decided instead of the first record", outcome
                )
            if status == "applied":
                # The latest record with an outcome is the one that released a waiting operation.
                partition = record.position[0]
                cause = self.records.get((partition, self._last_offsets[partition]), record)
                self.expected_state.apply_operation(record.terms, outcome, cause.recorded_at)
