"""A bulk command pauses only while the processors are busy."""

from orderlane.streams.admin.retention.pacing import Pacer
from orderlane.streams.projection import create_database_handle


def test_the_pause_is_proportional_to_the_work_and_needs_a_high_outcome_rate(ns):
    times, pauses = [0.0], []

    def run_step(seconds, outcome_count):
        times.append(times[-1] + seconds)
        ns.execute_sql(
            "UPDATE partitions SET last_sequence = last_sequence + %s WHERE kafka_partition = 0",
            outcome_count,
        )
        pauses.clear()
        pacer.pause_if_busy()
        return list(pauses)

    with create_database_handle(ns.settings) as database:
        pacer = Pacer(database, lambda: times[-1], pauses.append)

        assert run_step(1, 0) == []
        assert run_step(1, 500) == []
        assert run_step(2, 50_000) == [4]
        assert run_step(1, 0) == [2]
        assert run_step(20, 0) == [5]
        assert run_step(1, 0) == []
