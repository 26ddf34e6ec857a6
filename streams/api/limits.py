"""The bounds of one API worker, and the counters that enforce them."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from .callers import Caller
from .problems import create_too_many

MAX_BODY_BYTES = 8 * 1024 * 1024
MAX_PARTY_BODY_BYTES = 64 * 1024
MAX_HEADER_BYTES = 32 * 1024
MAX_BATCH_DECISIONS = 1000
MAX_CONNECTIONS = 8192
MAX_EXCESS_CONNECTIONS = 1024
"""The connections above `MAX_CONNECTIONS` that get a 429. Any further one is closed at once."""
MAX_PIPELINED_REQUESTS = 16
MAX_INLINE_BODY_BYTES = 16 * 1024
"""A larger body is parsed on a thread, so that it does not block the event loop."""
DEFAULT_WAIT_SECONDS = 10
MAX_WAIT_SECONDS = 60
READ_TIMEOUT_SECONDS = 10
"""The time for a request's headers to arrive, and separately for its body."""
WRITE_TIMEOUT_SECONDS = 10
"""The time for which a full send buffer is tolerated before the connection is dropped."""
KEEP_ALIVE_SECONDS = 75
"""The idle timeout exceeds the 60 s of common load balancers, which must close first."""


class Quota:
    """Bounds a quantity for each party, for each tenant and in total."""

    def __init__(self, name: str, tenant_limit: int, party_limit: int) -> None:
        self.name, self.tenant_limit, self.party_limit = name, tenant_limit, party_limit
        self.limit = tenant_limit * 5 // 4
        """The total, of which 20% remains for other tenants when one is at `tenant_limit`."""
        self.in_use = 0
        self._usage = Counter[tuple[str | None, ...]]()
        """The amounts in use, by tenant and by party."""

    @contextmanager
    def reserve(self, caller: Caller, amount: int = 1) -> Iterator[None]:
        """Holds `amount` until the block ends, or raises a 429 `Problem`."""
        keys: list[tuple[str | None, ...]] = [(caller.tenant,)]
        if caller.party_id:
            keys.append((caller.tenant, caller.lane, caller.role, caller.party_id))
            if self._usage[keys[1]] + amount > self.party_limit:
                raise create_too_many(f"The limit is {self.party_limit:,} {self.name}.")
        if self._usage[keys[0]] + amount > self.tenant_limit:
            raise create_too_many(f"The tenant's limit is {self.tenant_limit:,} {self.name}.")
        if self.in_use + amount > self.limit:
            raise create_too_many(f"The server has too many {self.name}.")
        self._add_usage(keys, amount)
        try:
            yield
        finally:
            self._add_usage(keys, -amount)

    def _add_usage(self, keys: list[tuple[str | None, ...]], amount: int) -> None:
        self.in_use += amount
        for key in keys:
            self._usage[key] += amount
            if not self._usage[key]:
                del self._usage[key]


class Quotas:
    def __init__(self) -> None:
        self.requests = Quota("requests in progress", 2048, 32)
        self.queries = Quota("reads in progress", 512, 8)
        self.decisions = Quota("decisions in progress", 50_000, MAX_BATCH_DECISIONS)
        self.body_bytes = Quota("request bytes in progress", 8 * MAX_BODY_BYTES, 2**21)
        self.streams = Quota("open event streams", 4096, 16)
