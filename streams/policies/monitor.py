"""Reports the metrics and health of one `policies` process."""

import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from threading import Lock

from ..runtime import metrics
from ..runtime.metrics import BUSY_SECONDS, STALL_SECONDS, GaugeSample, Health, Metrics

type ViewTimes = Mapping[int, float]
"""Maps each partition to the monotonic time of the last end offset that a policy found applied."""


class PolicyMonitor:
    def __init__(self, namespace: str, policies: Collection[str]) -> None:
        self.metrics = Metrics(namespace, self._get_health, self._read_gauges)
        self.has_joined = False
        """Whether Faust has received a partition assignment, even an empty one."""
        self._lock = Lock()
        self._start_time, self._last_send_time = time.monotonic(), float("-inf")
        self._round_times = dict.fromkeys(policies, self._start_time)
        self._errors: dict[str, str] = {}
        self._view_times: dict[str, ViewTimes] = {}

    def record_round(
        self,
        policy: str,
        seconds: float,
        sent_counts: Counter[str],
        view_times: ViewTimes,
        node_errors: Sequence[Exception] = (),
    ) -> None:
        """Records a round, which skipped the partitions of each node in `node_errors`."""
        with self._lock:
            self.metrics.get_series("policy_round_seconds", policy).observe(seconds)
            for action, count in sent_counts.items():
                self.metrics.get_series("policy_decisions_total", policy, action).inc(count)
                self._last_send_time = time.monotonic()
            self._round_times[policy], self._view_times[policy] = time.monotonic(), view_times
            self._errors.pop(policy, None)
            if node_errors:
                self._errors[policy] = str(node_errors[0])

    def record_failure(self, policy: str, error: Exception) -> None:
        with self._lock:
            self._errors[policy] = str(error)
            # A failing policy reports no rebalance, so its view times could become stale.
            self._view_times.pop(policy, None)

    def _get_health(self) -> Health:
        now = time.monotonic()
        with self._lock:
            causes = [f"{policy}: {error}" for policy, error in self._errors.items()]
            for policy, round_time in self._round_times.items():
                if now - round_time > STALL_SECONDS:
                    causes.append(f"policy {policy} has completed no round for {STALL_SECONDS} s")
        causes += [
            f"policy {policy} is waiting for a processor to apply partition {partition_id}"
            for _, (policy, partition_id), seconds in self._read_gauges()
            if seconds > STALL_SECONDS
        ]
        if not self.has_joined and now - self._start_time > 2 * STALL_SECONDS:
            causes.append("Faust has not joined its group")
        if causes:
            return Health(metrics.STALLED, causes[0])
        if not self.has_joined:
            return Health(metrics.STARTING)
        is_busy = now - self._last_send_time < BUSY_SECONDS
        return Health(metrics.WORKING if is_busy else metrics.IDLE)

    def _read_gauges(self) -> Iterator[GaugeSample]:
        with self._lock:
            times_by_policy = dict(self._view_times)
        for policy, view_times in times_by_policy.items():
            for partition_id, view_time in view_times.items():
                yield "policy_lag_seconds", (policy, partition_id), time.monotonic() - view_time
