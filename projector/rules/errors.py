"""The exceptions of the rules."""

from ...schemas.errors import OrderlaneError
from ...schemas.messages.validation import truncate_text
from ...schemas.outcome import OutcomePrefix


class RuleExecutionError(Exception):
    """The rules raised on one operation and may have left the cached state partially updated."""

    def __init__(self, key: bytes, error: Exception) -> None:
        super().__init__(f"The rules raised {type(error).__name__}: {truncate_text(str(error))}")
        self.key = key


class Halt(OrderlaneError):
    """Halts one partition while the other partitions keep running."""

    def __init__(self, partition: int, cause: str) -> None:
        super().__init__(cause)
        self.partition = partition


class IrreproducibleOutcome(Halt):
    """A published outcome cannot be reproduced, so continuing would decide its record again."""

    def __init__(self, partition: int, published: OutcomePrefix, cause: str) -> None:
        record = f"operation {published.operation_id!r}, offset {published.offset}"
        outcome = f"Outcome {published.sequence} ({published.status}, {record})"
        super().__init__(partition, f"{outcome} cannot be reproduced: {cause.rstrip('.')}.")
