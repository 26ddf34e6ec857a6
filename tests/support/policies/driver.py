"""Runs a policy one round at a time, without Faust, and reads the resulting facts."""

from datetime import UTC, datetime, timedelta

from orderlane.schemas.clock import get_current_micros
from orderlane.streams.policies.rounds import RoundRunner
from tests.support.deployment import wait_until
from tests.support.fault_injection import read_decision_end_offsets
from tests.support.processors import read_lease_owner_pids


class FakeClock:
    """A fake server clock for policy rounds, `offset_seconds` in the future."""

    def __init__(self):
        self.offset_seconds = 0

    def __call__(self):
        return get_current_micros() + int(self.offset_seconds * 1e6)


class PolicyDriver:
    def __init__(self, ns, policy, tenant=None):
        self._ns = ns
        self.runner = RoundRunner(ns.settings, policy, tenant)

    def run_round(self, partitions=None):
        """Runs one round and returns the number of records that it produced."""
        initial_count = sum(read_decision_end_offsets(self._ns).values())
        self.runner.run(partitions or self._ns.partitions)
        return sum(read_decision_end_offsets(self._ns).values()) - initial_count

    def run_and_get_facts(self):
        """Runs one round, waits until it is processed, and returns its facts."""
        previous_ids = {fact.operation_id for fact in get_policy_facts(self._ns)}
        if not self.run_round():
            return []
        process_backlog(self._ns)
        facts = [
            fact for fact in get_policy_facts(self._ns) if fact.operation_id not in previous_ids
        ]
        assert facts, "the round sent only duplicate decisions"
        return facts

    def run_and_get_actions(self):
        """Runs one round, which must fully apply, and returns each order's last action."""
        facts = self.run_and_get_facts()
        assert {fact.status for fact in facts} <= {"applied"}, facts
        return {fact.order_id: fact.action for fact in facts}

    def run_and_get_assignments(self):
        """Runs one round, which must fully apply. Returns (order, courier) pairs in log order."""
        facts = self.run_and_get_facts()
        assert {fact.status for fact in facts} <= {"applied"}, facts
        return [(fact.order_id, fact.courier_id) for fact in facts if fact.action != "ALLOCATE"]


def process_backlog(ns):
    """Processes the log with the running processor (faster), or else with a new processor."""
    if None in read_lease_owner_pids(ns):
        ns.process()
        return
    end_offsets = read_decision_end_offsets(ns)
    query = "SELECT kafka_partition, next_offset FROM partitions"
    wait_until(
        lambda: all(
            offset >= end_offsets[partition_id] for partition_id, offset in ns.execute_sql(query)
        )
    )


def apply_decision_groups(ns, *groups):
    """Sends and processes the decisions in `groups`, and asserts that all are applied."""
    decisions = [decision for group in groups for decision in group]
    ns.send(decisions)
    process_backlog(ns)
    applied_rows = ns.execute_sql(
        "SELECT count(*) FROM fact_rows WHERE operation_id = ANY(%s) AND status = 'applied'",
        [decision["operation_id"] for decision in decisions],
    )
    assert applied_rows == [(len(decisions),)]


def get_policy_facts(ns):
    return ns.execute_sql("""
        SELECT o.order_id, action, status, reason, f.courier_id, operation_id, at, recorded_at,
            kafka_partition
        FROM fact_rows f JOIN order_rows o USING (order_key, kafka_partition)
        WHERE starts_with(operation_id, 'policy:') ORDER BY kafka_partition, sequence
    """)


def get_order_states(ns):
    return dict(ns.execute_sql("SELECT order_id, state FROM order_rows"))


def format_time_from_now(seconds):
    return (datetime.now(UTC) + timedelta(seconds=seconds)).isoformat()
