"""Maps outcome sequences to offsets of the outcomes topic, where `trim` needs an exact offset."""

from collections.abc import Iterable
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

from ....schemas.outcome import decode_outcome_prefix
from ...kafka.cluster import Cluster
from ...kafka.reader import Message, read_first_messages, scan_partition


class OutcomeRecord(NamedTuple):
    offset: int
    sequence: int

    def get_min_offset(self, later_sequence: int) -> int:
        """Returns the lowest offset at which the outcome with `later_sequence` can first appear."""
        return self.offset + max(later_sequence - self.sequence, 0)


def read_first_outcomes(cluster: Cluster, partition_ids: Iterable[int]) -> dict[int, OutcomeRecord]:
    """Returns the first retained outcome of each partition that is not empty."""
    offsets = cluster.get_start_offsets(cluster.settings.outcomes_topic, partition_ids)
    return _read_outcomes_at(cluster, offsets)


def align_to_first_appearances(cluster: Cluster, cuts: dict[int, int]) -> dict[int, int]:
    """Lowers each cut that falls on a republished outcome to the last new outcome before it.

    A reader that starts at a republished outcome would report the jump to the next new outcome as
    a gap.
    """
    settings, aligned_cuts = cluster.settings, {}
    first_outcomes = read_first_outcomes(cluster, cuts)
    cuts = {key: cuts[key] for key, first in first_outcomes.items() if cuts[key] > first.offset}
    for partition_id, outcome in _read_outcomes_at(cluster, cuts).items():
        start = min(first_outcomes[partition_id].get_min_offset(outcome.sequence), outcome.offset)
        if start < outcome.offset:
            end = outcome.offset + 1
            chunks = scan_partition(settings, settings.outcomes_topic, partition_id, start, end)
            # `max` returns the first of several records with the highest sequence.
            records = map(_decode_record, chain.from_iterable(chunks))
            start = max(records, key=attrgetter("sequence")).offset
        aligned_cuts[partition_id] = min(start, cuts[partition_id])
    return aligned_cuts


def _read_outcomes_at(cluster: Cluster, offsets: dict[int, int]) -> dict[int, OutcomeRecord]:
    messages = read_first_messages(cluster.settings, cluster.settings.outcomes_topic, offsets)
    return {partition_id: _decode_record(message) for partition_id, message in messages.items()}


def _decode_record(message: Message) -> OutcomeRecord:
    return OutcomeRecord(message.offset(), decode_outcome_prefix(message.value()).sequence)
