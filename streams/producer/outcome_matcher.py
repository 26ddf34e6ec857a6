"""Matches outcomes to sent records by offset, for both `send` and a client's receipts."""

import os
import tempfile
import weakref
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import overload

from msgspec.structs import replace

from ...schemas import outcome as outcome_schema
from ...schemas.errors import NotKnownYet
from ...schemas.outcome import WAITING, Outcome, OutcomePrefix, decode_outcome, is_repeat
from ..kafka.cluster import Cluster
from ..kafka.continuity import ContinuousReader
from ..runtime.timeouts import WaitTimeout

_SKIPPED_STATUSES = (WAITING, outcome_schema.DEAD_LETTER, outcome_schema.CONTROL)
_get_operation_key = attrgetter("tenant", "lane", "operation_id")


def ends_wait(outcome: Outcome | OutcomePrefix) -> bool:
    """Returns whether `outcome` completes a waiting operation that has its operation id."""
    return outcome.status not in _SKIPPED_STATUSES and not is_repeat(outcome)


class OutcomeMatcher:
    """Matches one partition's outcomes to the records at `offsets`, which must be ascending."""

    def __init__(self, offsets: Sequence[int]) -> None:
        self._offsets = offsets
        self._waiters: dict[tuple[str | None, ...], list[tuple[int, bool]]] = {}

    def match_outcomes(
        self, outcomes: Sequence[Outcome | OutcomePrefix], get_outcome: Callable[[int], Outcome]
    ) -> Iterator[tuple[int, int, bool]]:
        """Yields (index in `offsets`, index in `outcomes`, is_duplicate) for each match.

        `outcomes` must be in sequence order. Only the first match of a record is valid, and its
        outcome is final or `parked`. `is_duplicate` means that the record duplicated a waiting
        operation and shares that operation's outcome. `get_outcome(index)` is called only while an
        operation is waiting.
        """
        offsets, waiters = self._offsets, self._waiters
        for outcome_index, outcome in enumerate(outcomes):
            offset_index = bisect_left(offsets, outcome.offset)
            if offset_index < len(offsets) and offsets[offset_index] == outcome.offset:
                if outcome.status != WAITING:
                    yield offset_index, outcome_index, False
                else:
                    key = _get_operation_key(get_outcome(outcome_index))
                    waiters.setdefault(key, []).append((offset_index, outcome.duplicate))
            # The final outcome of a waiting operation's duplicate has the original's offset.
            if waiters and ends_wait(outcome):
                key = _get_operation_key(get_outcome(outcome_index))
                for offset_index, is_duplicate in waiters.pop(key, ()):
                    yield offset_index, outcome_index, is_duplicate


class OutcomeSequence(Sequence[Outcome]):
    """Holds outcomes in the order of their decisions, in a temporary file to save memory."""

    def __init__(self, count: int, namespace: str) -> None:
        self._namespace = namespace
        self.missing_count = count
        self._duplicate_indexes: set[int] = set()
        self._starts = array("q", [0]) * count
        self._sizes = array("i", [0]) * count
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `weakref.finalize`)
        self._file_size = 0
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return len(self._starts)

    @overload
    def __getitem__(self, index: int) -> Outcome: ...
    @overload
    def __getitem__(self, index: slice) -> list[Outcome]: ...
    def __getitem__(self, index: int | slice) -> Outcome | list[Outcome]:
        if isinstance(index, slice):
            return [self[item_index] for item_index in range(len(self))[index]]
        self._file.flush()
        value = os.pread(self._file.fileno(), self._sizes[index], self._starts[index])
        outcome = decode_outcome(value, self._namespace)
        is_duplicate = index % len(self) in self._duplicate_indexes
        return replace(outcome, duplicate=True) if is_duplicate else outcome

    def add_matches(
        self, matcher: OutcomeMatcher, record_indexes: Sequence[int], values: Sequence[bytes]
    ) -> None:
        """Stores the `values` that `matcher` matches.

        `record_indexes` maps each index in the matcher's `offsets` to an index in this sequence.
        """
        prefixes = list(map(outcome_schema.decode_outcome_prefix, values))
        matches = matcher.match_outcomes(prefixes, lambda index: decode_outcome(values[index]))
        for offset_index, value_index, is_duplicate in matches:
            index, value = record_indexes[offset_index], values[value_index]
            if not self._sizes[index]:
                self._starts[index], self._sizes[index] = self._file_size, len(value)
                self._file_size += self._file.write(value)
                self.missing_count -= 1
                if is_duplicate:
                    self._duplicate_indexes.add(index)


def collect_outcomes(
    cluster: Cluster,
    record_partitions: Sequence[int],
    offsets: Sequence[Sequence[int]],
    start_offsets: Mapping[int, int],
    deadline: WaitTimeout,
) -> OutcomeSequence:
    """Waits for the outcome of every sent record.

    `record_partitions` has each record's partition, and `offsets` has each partition's record
    offsets, in ascending order.
    """
    settings = cluster.settings
    outcomes = OutcomeSequence(len(record_partitions), settings.namespace)
    matchers = [OutcomeMatcher(partition_offsets) for partition_offsets in offsets]
    record_indexes = [array("q") for _ in offsets]
    for index, partition_id in enumerate(record_partitions):
        record_indexes[partition_id].append(index)
    with ContinuousReader(cluster, settings.outcomes_topic) as reader:
        reader.start(start_offsets)
        while outcomes.missing_count:
            for partition_id, batch in reader.read(0.1).items():
                if values := [message.value() for message in batch.messages]:
                    matcher, indexes = matchers[partition_id], record_indexes[partition_id]
                    outcomes.add_matches(matcher, indexes, values)
                    deadline.record_progress()
            if outcomes.missing_count and deadline.has_expired():
                raise NotKnownYet(
                    f"all {len(outcomes):,} decisions were sent, but the outcomes of "
                    f"{outcomes.missing_count:,} are not known yet; "
                    "check in `orderlane status` that a processor is running, and its lag falls"
                )
    return outcomes
