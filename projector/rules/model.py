"""The state model of the rules. A stored type's leading fields are its table's columns."""

from collections import OrderedDict

from msgspec import Struct, field, json

from ...schemas.attribute_access import specialize_assignments
from ...schemas.lifecycle.effects import ResourceState
from ...schemas.messages.control import Configuration, Directive
from ...schemas.messages.decision import NO_DETAILS, Charge, Decision, Details
from ...schemas.messages.entries import Operation
from ...schemas.messages.terms import Terms
from ...schemas.outcome import REJECTED
from ...schemas.times import LATEST

SEQUENCE_BITS = 48
"""The number of low bits of a row key that hold the sequence. The high bits hold the partition."""
NEVER = LATEST + 1

type PolledState = tuple[str | None, int | None, str | None, int | None]
"""An order's state and its entry time if the state is polled, and its queue and time in that."""


class RuleResult(Struct, frozen=True, gc=False):
    """The result of an operation or control record whose status is not `applied`."""

    status: str
    reason: str | None
    detail: str
    winner: str | None = None
    error_class: str | None = None


def make_rejection(reason: str, detail: str) -> RuleResult:
    return RuleResult(REJECTED, reason, detail)


class Transfer(Struct, array_like=True, gc=False):
    """A movement of a positive `amount`, which is one posting for each of its two accounts."""

    kind: str
    source: str
    target: str
    amount: int


decode_transfers = json.Decoder(list[Transfer]).decode
decode_postings = json.Decoder(list[list[Transfer]]).decode


class Payout(Struct, gc=False):
    account: str
    party: str
    currency: str
    amount: int
    has_failed: bool = False


@specialize_assignments
class Resource(Struct, eq=False, gc=False):
    """A merchant or a courier. `resource_key` is None if the resource has no stored row."""

    kind: str
    tenant: str
    lane: str
    resource_id: str
    resource_key: int | None = None
    capacity: int | None = None
    reserved: int = 0
    """For a courier, this is the number of proposed allocations."""
    committed: int = 0
    occupied: int = 0
    kafka_partition: int = 0
    xmin: int | None = None
    """The id of the transaction that last wrote the row, used to detect external updates."""

    @property
    def in_use(self) -> int:
        return self.reserved + self.committed + self.occupied


@specialize_assignments
class Order(Struct, eq=False, gc=False):
    order_key: int
    kafka_partition: int
    tenant: str
    lane: str
    order_id: str
    lifecycle: str
    merchant_id: str
    customer_id: str | None
    payment_ref: str | None
    currency: str
    historical: bool
    payment_method: str
    goods: int
    discount: int
    delivery_fee: int
    tip: int
    service_fee: int
    tax: int
    total: int
    deadline: int | None
    activate_at: int | None
    created_at: int
    updated_at: int
    entered_at: int
    """The log time at which the order entered its state, and the state's timeout started."""
    state: str
    version: int = 0
    active: bool = True
    merchant_slot: str | None = None
    courier_id: str | None = None
    delivery: str | None = None
    """The stage of the current delivery attempt, or None if the order has no courier."""
    attempt: int = 0
    payment_status: str | None = None
    open_hold: int = 0
    captured: int = 0
    refunded: int = 0
    adjusted: int = 0
    terms_version: int = 1
    """The version of the event that last set the lines and charges."""
    charges: list[Charge] | None = None
    """The current charges, set only in a batch that creates or amends the order."""
    attributes: dict[str, str] | None = None
    ready_at: int | None = None
    stage_entered_at: int | None = None
    """The log time at which the delivery entered its stage, if that stage has a timeout."""
    xmin: int | None = None
    nets: tuple[int, ...] = ()
    """The net of each of `SETTLED_ACCOUNTS` under the current terms."""
    wallet_net: int = 0
    """The sum of the order's postings to the wallet."""
    terms: Terms | None = None
    """The current terms, set only in a batch that creates, amends or partly captures the order."""
    past_terms: dict[int, Terms] | None = None
    """The replaced terms that the batch's outcomes report, by the version that set them."""
    polled_state: PolledState | None = None
    """The values in the order's row of `open_order_rows`, or None if all are null."""
    integrity_error: RuleResult | None = None
    """The integrity error of the stored rows, if any. The order's operations are then parked."""
    encoded_v1_terms: bytes | None = None
    encoded_terms: bytes | None = None
    """The outcome encoder's caches. The rules never read them, `xmin` or `polled_state`."""

    @property
    def resource_state(self) -> ResourceState:
        return ResourceState(self.merchant_slot, self.delivery, self.payment_status)

    def get_past_terms(self, version: int) -> Terms | None:
        """Returns the loaded terms that applied at `version`, unless they still apply."""
        if not self.past_terms or version >= self.terms_version:
            return None
        # The version is usually a key, so the search is short even after many amendments.
        keys = range(version, 0, -1)
        return next((self.past_terms[key] for key in keys if key in self.past_terms), None)

    def get_terms(self) -> Terms:
        if self.terms is None:
            raise LookupError(f"the terms of order {self.order_id!r} are not loaded")
        return self.terms


@specialize_assignments
class Fact(Struct, gc=False):
    """An outcome and its effects.

    An operation's first final outcome is stored. Other outcomes are only published.
    """

    kafka_partition: int
    kafka_offset: int
    sequence: int
    recorded_at: int
    at: int
    status: str
    operation_key: bytes = b""
    content: int = 0
    operation_id: str | None = None
    action: str | None = None
    generation: int = 0
    tenant: str | None = None
    lane: str | None = None
    reason: str | None = None
    detail: str | None = None
    winner: str | None = None
    error_class: str | None = None
    order_key: int | None = None
    from_state: str | None = None
    state: str | None = None
    version: int | None = None
    courier_id: str | None = None
    order_captured: int | None = None
    order_refunded: int | None = None
    order_adjusted: int | None = None
    postings: bytes | None = None
    posted_at: int | None = None
    posted_merchant: str | None = None
    """The party of the postings to the merchant account, if there are any."""
    posted_courier: str | None = None
    currency: str | None = None
    """The currency of postings that have no order."""
    payout_id: str | None = None
    """The operation id of the payout that this fact makes or reverses."""
    order_id: str | None = None
    """This field is set if the order does not exist, and on creation to detect a lost order row.

    A duplicate's outcome needs neither `order_id` nor the subsequent fields.
    """
    event_version: int | None = None
    attempt: int | None = None
    merchant_delta: int | None = None
    courier_delta: int | None = None
    is_capture: bool | None = None
    """`is_capture` and `is_settlement` are set even if the amount is 0, which has no postings."""
    is_settlement: bool | None = None
    terms: bytes | None = None
    details: bytes | None = None
    metadata: bytes | None = None
    """The writer fills the JSON columns from `transfers`, `new_terms` and `decision`."""
    duplicate: bool = False
    transfers: list[Transfer] | None = None
    new_terms: Terms | None = None
    """The terms after an amendment, or the terms that a partial capture or closing charges bill."""
    decision: Decision | None = None
    order: Order | None = None
    is_amendment: bool = False
    """Whether the action is the built-in AMEND, and not a lifecycle's edge of that name."""

    @property
    def row_key(self) -> int:
        """The key of a row that this operation creates. A rebuild computes the same key."""
        return self.kafka_partition << SEQUENCE_BITS | self.sequence

    def get_details(self) -> Details:
        """Returns the decision's details. The field `details` is their stored JSON."""
        return (self.decision and self.decision.details) or NO_DETAILS


class Pending(Struct, gc=False):
    """A waiting or parked operation."""

    operation: Operation
    result: RuleResult
    generation: int
    queue_sequence: int
    """The sequence at which the operation was enqueued."""
    sequence: int
    """The sequence of the operation's latest outcome."""
    metadata_size: int = 0
    """The size in bytes of the stored metadata, which is not loaded with the decision."""

    @property
    def wait_until(self) -> int:
        return self.operation.decision.get_wait_deadline(self.operation.recorded_at)


class Queue(Struct):
    """One order's pending operations by key, oldest first."""

    waiting: dict[bytes, Pending] = {}
    # A plain dict would take linear time to find its head after each removal.
    parked: OrderedDict[bytes, Pending] = field(default_factory=OrderedDict)
    """Only the first stored entry is loaded, unless the batch can release the entries."""


class Lane(Struct, eq=False):
    """The cached state of a tenant's lane. An order is cached with its merchant and courier."""

    tenant: str
    name: str
    orders: dict[str | None, Order] = {}
    merchants: dict[str | None, Resource] = {}
    couriers: dict[str | None, Resource] = {}
    queues: dict[str | None, Queue] = {}


class PartitionState(Struct, kw_only=True, eq=False):
    """The state of a partition that the rules use, as of its owner's last commit."""

    kafka_partition: int
    next_offset: int
    last_sequence: int
    generation: int
    configuration: Configuration
    answered_to: int = 0
    """The end offset of the processed records. It exceeds `next_offset` only after a rewind."""
    rules_offsets: tuple[int, ...] = ()
    """For each rules version from 2 on, the first offset to which that version applies."""
    last_record_time: int | None = None
    """The append time of the last applied record."""
    last_posted_at: int = 0
    """The lower bound of the next ledger entry's `posted_at`."""
    last_archive_sequence: int = 0
    """The sequence of the last ARCHIVE record, or 0 if the partition has no markers."""
    has_pending: bool = False
    next_due: int = NEVER
    """The earliest `wait_until` of the partition's waiting operations."""
    earlier_generation_pending: frozenset[tuple[int, str | None]] = frozenset()
    """The offset and id of each pending operation from an earlier generation.

    These offsets may refer to a different log.
    """
    lanes: dict[tuple[str, str], Lane] = {}

    def get_or_create_lane(self, decision: Decision | Directive) -> Lane:
        lane_key = decision.tenant, decision.lane
        return self.lanes.get(lane_key) or self.lanes.setdefault(lane_key, Lane(*lane_key))
