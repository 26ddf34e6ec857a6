"""A partition owner reloads the cache entries that it evicts between batches."""

import pytest

from orderlane.projector.writer import batch_writer, cache
from orderlane.streams.processor import worker
from tests.support.baseline import assert_matches_fault_free_run
from tests.support.traffic import generate_mixed_traffic, take_decisions


def count_cached_orders(partitions):
    return sum(len(lane.orders) for partition in partitions for lane in partition.lanes.values())


@pytest.mark.parametrize(
    "bound", ["MAX_ORDERS", pytest.param("MAX_RESOURCES", marks=pytest.mark.slow)]
)
def test_cache_eviction_does_not_change_the_result(ns, bound):
    ns.send(decisions := take_decisions(generate_mixed_traffic(), 1500))
    evict, sizes = cache.evict_excess, []

    def evict_and_measure(partitions):
        old_size = count_cached_orders(partitions)
        evict(partitions)
        sizes.append((old_size, count_cached_orders(partitions)))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(worker, "MAX_BATCH", 50)
        patch.setattr(batch_writer, "LOADS_PER_EVICTION", 50)
        patch.setattr(cache, bound, 5)
        patch.setattr(cache, "evict_excess", evict_and_measure)
        ns.process()

    assert max(new_size for _, new_size in sizes) <= 5 < max(old_size for old_size, _ in sizes)
    assert_matches_fault_free_run(ns, decisions)
