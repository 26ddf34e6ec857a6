"""Saturates a running processor with a bounded backlog, and measures its rate."""

import itertools
import time
from collections import deque
from collections.abc import Callable

from orderlane.streams import Settings
from orderlane.streams.producer.sender import Sender
from orderlane.streams.runtime.timeouts import WaitTimeout

from .harness import Harness, Record, encode_decisions, send_records
from .workload import Workload

_TENANT = "live"
# With few open orders, the mix of actions is steady after the warm-up.
_WORKLOAD = Workload(orders=10**9, open_orders=1000, merchants=20, couriers=50, seed=2)
_WARM_UP_RECORDS = 25_000
_CHUNK_RECORDS = 2000
_MAX_BACKLOG = 30_000
"""An unbounded backlog would delay a command's own records, and so pause the command."""
_INITIAL_RATE = 60_000


class LiveTraffic:
    def __init__(self, harness: Harness, settings: Settings, window_seconds: float) -> None:
        self._harness, self._settings, self._window_seconds = harness, settings, window_seconds
        decisions = (decision | {"tenant": _TENANT} for decision in _WORKLOAD.generate_decisions())
        self._source, self._chunks = encode_decisions(decisions), deque[list[Record]]()
        self._max_rate = 0.0
        send_records(settings, itertools.islice(self._source, _WARM_UP_RECORDS))

    def encode_records(self) -> None:
        """Encodes one window's records in advance, so that encoding uses no CPU in the window."""
        rate = 1.2 * self._max_rate or _INITIAL_RATE
        while len(self._chunks) * _CHUNK_RECORDS < rate * self._window_seconds + _MAX_BACKLOG:
            self._chunks.append(list(itertools.islice(self._source, _CHUNK_RECORDS)))

    def measure_rate(self, until: Callable[[], bool] = bool) -> float:
        """Returns the decisions per second in one window, which ends early once `until` is true."""
        self.encode_records()
        self._harness.wait_until_applied(self._settings)
        with Sender(self._settings, WaitTimeout()) as sender:
            start_count = sent_count = applied_count = self._harness.count_applied(self._settings)
            start_time = time.monotonic()
            while self._chunks and time.monotonic() - start_time < self._window_seconds:
                while self._chunks and sent_count - applied_count < _MAX_BACKLOG:
                    sender.send(self._chunks.popleft())
                    sent_count += _CHUNK_RECORDS
                sender.flush()
                time.sleep(0.05)
                applied_count = self._harness.count_applied(self._settings)
                if until():
                    break
            rate = (applied_count - start_count) / (time.monotonic() - start_time)
        self._max_rate = max(self._max_rate, rate)
        return rate

    def check_no_rejections(self) -> None:
        query = "SELECT count(*) FROM {ns}.fact_rows WHERE status <> 'applied'"
        if count := self._harness.run_query(self._settings, query)[0][0]:
            raise SystemExit(f"invalid run: {count:,} live decisions were not applied")
