"""An outcome, and its Avro encoding."""

from datetime import datetime
from hashlib import sha256
from typing import Any, Final, Literal

from fastavro import parse_schema
from msgspec import Struct
from msgspec.structs import replace

from .codecs.avro_reader import Read, build_avro_reader
from .codecs.framing import HEADER_BYTES, build_avro_header, load_schema_versions, slice_schema
from .errors import InputError, Undecodable
from .messages.decision import Charge, Line

Status = Literal["applied", "stale", "rejected", "waiting", "parked", "dead_letter", "control"]
"""An outcome's status. `control` is internal: only `decode_outcome` returns it to users."""

Reason = Literal[
    # Rejected or waiting operations.
    "already_failed", "courier_full", "exceeds_balance", "exceeds_order", "expired", "guard_failed",
    "illegal_transition", "invalid", "merchant_full", "negative_total", "no_allocation",
    "no_courier", "not_allowed", "operation_conflict", "order_archived", "order_exists",
    "too_early",
    "unknown_action", "unknown_courier", "unknown_order", "unknown_payout", "version_ahead",
    "wrong_courier", "wrong_customer", "wrong_merchant",
    # Parked operations and control records.
    "answered_before", "blocked", "no_proof", "not_pending",
    # Dead letters.
    "empty_value", "invalid_configuration", "invalid_maintenance", "malformed", "malformed_json",
    "no_lane", "no_operation_id", "no_tenant", "null_value", "outcome_version", "too_large",
    "trailing_bytes", "truncated", "unknown_encoding", "unknown_schema", "unlabelled_json",
    "wrong_partition",
]  # fmt: skip
"""The reasons of this release. Decoding accepts any string, as a later release can add reasons."""

APPLIED: Final[Literal["applied"]] = "applied"
STALE: Final = "stale"
REJECTED: Final = "rejected"
DEAD_LETTER: Final = "dead_letter"
WAITING: Final = "waiting"
PARKED: Final = "parked"
CONTROL: Final = "control"
STATUSES: tuple[Status, ...] = (APPLIED, STALE, REJECTED, WAITING, PARKED, DEAD_LETTER)
"""The statuses that are visible to users."""
OPERATION_CONFLICT: Final = "operation_conflict"
ORDER_ARCHIVED: Final = "order_archived"


class Posting(Struct, frozen=True, gc=False):
    """A ledger entry. `amount` is negative for the account that the money leaves."""

    account: str
    party: str | None
    amount: int


class Outcome(Struct, kw_only=True, frozen=True):
    """The result of processing one record. docs/reference/decisions.md explains each field."""

    tenant: str | None = None
    lane: str | None = None
    operation_id: str | None = None
    order_id: str | None = None
    action: str | None = None
    status: Status
    reason: Reason | None = None
    detail: str
    duplicate: bool = False
    winner: str | None = None
    error_class: str | None = None
    historical: bool = False
    from_state: str | None = None
    state: str | None = None
    version: int | None = None
    at: datetime
    metadata: dict[str, str] = {}
    merchant_id: str | None = None
    courier_id: str | None = None
    customer_id: str | None = None
    payment_ref: str | None = None
    currency: str | None = None
    goods: int | None = None
    discount: int | None = None
    delivery_fee: int | None = None
    tip: int | None = None
    service_fee: int | None = None
    tax: int | None = None
    total: int | None = None
    payment_method: str | None = None
    captured: int | None = None
    refunded: int | None = None
    adjusted: int | None = None
    amount: int | None = None
    payer: str | None = None
    external: bool = False
    payout_id: str | None = None
    postings: list[Posting] | None = None
    """None if the outcome has version 1 of the schema, which has no postings."""
    posted_at: datetime | None = None
    lines: list[Line] | None = None
    charges: list[Charge] | None = None
    attributes: dict[str, str] | None = None
    ready_at: datetime | None = None
    partition: int
    offset: int
    sequence: int
    namespace: str | None = None
    """This field is not serialized; the caller of `decode_outcome` supplies the value."""

    @property
    def idempotency_key(self) -> str:
        """A 32-digit hex key for provider calls, unique per outcome and stable on redelivery."""
        if self.namespace is None:
            raise InputError("idempotency_key needs the namespace argument of decode_outcome")
        # Restoring both Kafka and PostgreSQL reuses sequences, so include the operation id.
        name = f"{self.namespace}:{self.partition}:{self.sequence}:{self.operation_id or ''}"
        return sha256(name.encode()).hexdigest()[:32]


class OutcomeHead(Struct, gc=False):
    """The first fields of an outcome, which suffice to skip it or to match it to a request."""

    sequence: int
    offset: int
    operation_id: str | None


class OutcomePrefix(Struct, kw_only=True, gc=False):
    """The leading fields of an outcome, which suffice for a restore and halve the decoding cost."""

    sequence: int
    offset: int
    operation_id: str | None
    at: int
    status: str
    reason: str | None
    detail: str
    duplicate: bool
    winner: str | None
    error_class: str | None
    from_state: str | None
    state: str | None
    version: int | None
    courier_id: str | None
    captured: int | None
    refunded: int | None
    postings: list[Posting] | None = None
    posted_at: int | None = None

    @property
    def sets_status(self) -> bool:
        """Whether this outcome sets an operation's status.

        The value is False for a repeated operation id, an archived order, a dead letter or a
        control record.
        """
        return not is_repeat(self) and self.status not in (DEAD_LETTER, CONTROL)

    @property
    def has_fact(self) -> bool:
        """Whether this outcome ends its operation, and therefore has a fact."""
        return self.sets_status and self.status not in (WAITING, PARKED)


OUTCOME_SCHEMAS = load_schema_versions("outcome")
_RECORD_TYPES = {
    "orderlane.Outcome": Outcome,
    "orderlane.Posting": Posting,
    "orderlane.Line": Line,
    "orderlane.Charge": Charge,
    "Slice": OutcomePrefix,
}
_FULL_READERS = {
    build_avro_header(schema): build_avro_reader(parse_schema(schema), {}, _RECORD_TYPES)
    for schema in OUTCOME_SCHEMAS
}
_PREFIX_READERS = {
    build_avro_header(schema): build_avro_reader(
        slice_schema(schema, stop="amount"), {}, _RECORD_TYPES
    )
    for schema in OUTCOME_SCHEMAS
}
_HEAD_READERS = {
    build_avro_header(schema): build_avro_reader(
        slice_schema(schema, stop="at"), {}, {"Slice": OutcomeHead}
    )
    for schema in OUTCOME_SCHEMAS
}


def decode_outcome(value: bytes | None, namespace: str | None = None) -> Outcome:
    """Reads a value from `<namespace>.outcomes`. `Outcome.idempotency_key` needs `namespace`."""
    outcome: Outcome = _decode_struct(value or b"", _FULL_READERS)
    return replace(outcome, namespace=namespace)


def decode_outcome_prefix(value: bytes | None) -> OutcomePrefix:
    prefix: OutcomePrefix = _decode_struct(value or b"", _PREFIX_READERS)
    return prefix


def decode_outcome_head(value: bytes | None) -> OutcomeHead:
    head: OutcomeHead = _decode_struct(value or b"", _HEAD_READERS)
    return head


def is_repeat(outcome: Outcome | OutcomePrefix) -> bool:
    """Returns whether `outcome` is for an operation id that was, or may have been, used before."""
    return outcome.duplicate or outcome.reason in (OPERATION_CONFLICT, ORDER_ARCHIVED)


def _decode_struct(value: bytes, readers: dict[bytes, Read]) -> Any:
    try:
        return readers[value[:HEADER_BYTES]](value, HEADER_BYTES)[0]
    except LookupError, ValueError, OverflowError:
        raise Undecodable(
            "unknown_schema",
            f"a record on the outcomes topic (header {value[:HEADER_BYTES].hex() or 'empty'}) "
            "matches no outcome schema of this release; upgrade Orderlane, and allow no other "
            "producer on that topic",
        ) from None
