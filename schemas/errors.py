"""Expected errors. Each message states the cause and any known fix."""


class OrderlaneError(Exception):
    """An operation failed. The CLI exits with status 1."""

    def __reduce__(self) -> tuple[object, ...]:
        # By default, pickle would call a subclass's constructor with the message alone.
        return _restore_error, (type(self), *self.args), vars(self)


def _restore_error(error_class: type[OrderlaneError], *arguments: object) -> OrderlaneError:
    error = error_class.__new__(error_class)
    error.args = arguments
    return error


class InputError(OrderlaneError, ValueError):
    """The usage or input is invalid. The CLI exits with status 2."""


class ArchivedError(InputError):
    """The requested order, or a ledger entry that the result needs, has been archived."""


class UnavailableError(OrderlaneError):
    """A request to a server failed. The same call may succeed later."""


class SqlProgrammingError(OrderlaneError):
    """PostgreSQL cannot run a statement, even on retry. The message includes the statement."""


class InvalidDecision(InputError):
    """A decision violates a format rule. The message starts with the field name."""


class Undecodable(OrderlaneError):
    """A record cannot be decoded as a decision, and becomes a dead letter with `reason`."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


class AccessError(UnavailableError):
    """Kafka rejected the credentials, or its certificate was not trusted."""


class SendError(UnavailableError):
    """Kafka did not accept a record. `code` is a `confluent_kafka.KafkaError` code."""

    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(message)
        self.code = code


class NonRetriableError(OrderlaneError):
    """Kafka can never accept this decision unchanged, so the outbox does not retry the send."""


class RejectedError(OrderlaneError):
    """A decision will never be sent: it was rolled back, removed or rejected by another process."""


class StorageError(UnavailableError):
    """The outbox's database failed."""


class NotKnownYet(UnavailableError, TimeoutError):
    """A wait timed out with no outcome. The decision is not lost, and may still be applied."""
