"""Detects decisions that cannot be sent until `init` raises the namespace's outcome version."""

import re
import time

from ...schemas.codecs.records import DECISION_HEADERS, decode_record
from ...schemas.errors import UnavailableError
from ...schemas.lifecycle.catalog import LEDGER_ACTIONS, get_cached_catalog
from ...schemas.messages.control import LEDGER_RULES_VERSION, OUTCOME_UPGRADE_HINT, Configuration
from ...schemas.messages.decision import Decision
from ..kafka.cluster import Cluster
from ..kafka.configuration import read_producer_configuration

_REFRESH_INTERVAL_SECONDS = 1
_CAPTURE_DISCOUNT_PATTERN = r"(?:\x02\0|[^\0])\0{5}[^\0]"
"""Matches `details` in decision.v1.avsc if only `merchant_id` can be set before `discount`."""
_find_ledger_bytes = re.compile(
    "|".join([*map(re.escape, sorted(LEDGER_ACTIONS)), _CAPTURE_DISCOUNT_PATTERN]).encode()
).search
"""Matches every value of decision.v1.avsc for which `Catalog.needs_ledger` can hold."""


class OutcomeVersionError(UnavailableError):
    """A decision stays in the outbox until the namespace's outcome version is raised."""


def needs_upgrade(decision: Decision, configuration: Configuration) -> bool:
    """Returns whether `decision` would become the dead letter `outcome_version`."""
    if configuration.rules_version >= LEDGER_RULES_VERSION:
        return False
    return get_cached_catalog(configuration.lifecycles).needs_ledger(decision)


def describe_required_upgrade(decision: Decision) -> str:
    return (
        f"operation {decision.operation_id!r} ({decision.action}) needs outcome version 2, "
        f"and the namespace publishes version 1; {OUTCOME_UPGRADE_HINT}"
    )


class OutcomeVersionGate:
    """Checks encoded decisions. Kafka is read only for a decision that may need the upgrade."""

    def __init__(self, cluster: Cluster, initial: Configuration) -> None:
        self._cluster, self._initial = cluster, initial
        self._configuration = initial
        self._next_refresh_at = 0.0

    @property
    def is_open(self) -> bool:
        """Whether every decision can be sent. The rules version never decreases."""
        return self._configuration.rules_version >= LEDGER_RULES_VERSION

    def find_error(self, value: bytes) -> OutcomeVersionError | None:
        """Returns why the single-object `value` cannot be sent yet, or None if it can."""
        # Decoding costs more than sending, so first exclude most values by their bytes.
        if self.is_open or (
            value.startswith(DECISION_HEADERS[0]) and not _find_ledger_bytes(value)
        ):
            return None
        decision = decode_record(value)
        assert isinstance(decision, Decision)
        if (
            needs_upgrade(decision, self._configuration)
            and time.monotonic() > self._next_refresh_at
        ):
            self._configuration = read_producer_configuration(self._cluster, self._initial)
            self._next_refresh_at = time.monotonic() + _REFRESH_INTERVAL_SECONDS
        if not needs_upgrade(decision, self._configuration):
            return None
        cause = describe_required_upgrade(decision)
        return OutcomeVersionError(f"lane {decision.lane!r} is blocked: {cause}")
