"""Selects what a merchant, a courier or a customer may see of an outcome or an order.

Every selection is an allow list, so a new field is hidden from parties until it is listed here.
"""

from collections.abc import Iterable
from typing import Any, Protocol

from msgspec.structs import asdict, replace

from ...schemas.messages.decision import CASH, Charge, Line
from ...schemas.messages.terms import COURIER, CUSTOMER, MERCHANT, WALLET
from ...schemas.outcome import APPLIED, OPERATION_CONFLICT, ORDER_ARCHIVED, PARKED, Outcome, Posting
from .callers import Caller

NOT_OWNED_REASONS = (
    *("unknown_order", "wrong_merchant", "wrong_courier", "wrong_customer"),
    ORDER_ARCHIVED,
)
"""A party must not be able to distinguish these rejections. A marker names no party."""

HIDDEN_OUTCOME_FIELDS = (
    *("error_class", "historical", "payer", "payout_id"),
    *("partition", "offset", "sequence", "namespace"),
)
"""The fields that no party sees. Each other field of `Outcome` is selected in this module."""

_RESULT_FIELDS = ("tenant", "lane", "order_id", "action", "status", "reason", "duplicate")
_SHARED_FIELDS = (
    *("state", "version", "merchant_id", "courier_id"),
    *("currency", "payment_method", "attributes", "ready_at"),
)
ORDER_FIELDS = frozendict(
    {
        MERCHANT: (*_SHARED_FIELDS, "goods"),
        COURIER: (*_SHARED_FIELDS, "delivery_fee", "tip"),
        CUSTOMER: (
            *(*_SHARED_FIELDS, "customer_id", "payment_ref", "goods", "discount", "delivery_fee"),
            *("tip", "service_fee", "tax", "total", "captured", "refunded", "adjusted"),
        ),
    }
)
"""The fields that each party sees, of those that both an order and an outcome have."""
_ACCOUNTS = frozendict({MERCHANT: (MERCHANT,), COURIER: (COURIER,), CUSTOMER: (CUSTOMER, WALLET)})
_REASONS_WITH_SHARED_DETAIL = (
    *(None, OPERATION_CONFLICT, "not_allowed", "invalid", "expired", "guard_failed"),
    *("illegal_transition", "version_ahead", "no_allocation", "too_early"),
)
"""The detail of another reason can state another party's load or amounts."""


def is_own_posting(caller: Caller, account: str, party: str | None) -> bool:
    return party == caller.party_id and account in _ACCOUNTS[caller.role]


def is_own_charge(caller: Caller, payer: str, payee: str) -> bool:
    accounts = _ACCOUNTS[caller.role]
    return payer in accounts or payee in accounts


class _PaymentFields(Protocol):
    """The fields that an order and an outcome share. Sinks must not import the projector."""

    @property
    def payment_method(self) -> str | None: ...
    @property
    def courier_id(self) -> str | None: ...


def is_cash_collector(caller: Caller, order: _PaymentFields, *, is_collector_known: bool) -> bool:
    """Returns whether `caller`, a party of `order`, collects its total in cash.

    The courier does. With no courier the merchant does, but only if `is_collector_known`:
    otherwise a courier can still be assigned.
    """
    if order.payment_method != CASH:
        return False
    if order.courier_id is not None:
        return caller.role == COURIER
    return caller.role == MERCHANT and is_collector_known


def select_line_fields(caller: Caller, line: dict[str, Any]) -> dict[str, Any]:
    """Hides the price from a courier, since the prices sum to what the merchant is paid."""
    return line | {"unit_price": None} if caller.role == COURIER else line


def can_see_event(caller: Caller, outcome: Outcome) -> bool:
    """Returns whether the applied `outcome` is of the caller's order, capacity or money."""
    if outcome.tenant != caller.tenant or not caller.can_use_lane(outcome.lane):
        return False
    return not caller.party_id or _is_owner(caller, outcome) or bool(_get_postings(caller, outcome))


def select_detail(caller: Caller, outcome: Outcome) -> str:
    """Returns the outcome's detail, or a neutral text if `caller` may not see that detail."""
    if not caller.party_id:
        return outcome.detail
    if outcome.reason in NOT_OWNED_REASONS:
        return "The order does not exist, is not yours, or is archived."
    if outcome.status == PARKED:
        return "The operation is parked until an operator resumes it."
    if outcome.status == APPLIED and not _is_owner(caller, outcome):
        return f"{outcome.action} took effect."  # The full detail names the order's state.
    if outcome.reason in _REASONS_WITH_SHARED_DETAIL or outcome.reason == f"{caller.role}_full":
        return outcome.detail
    return f"The decision was rejected with reason {outcome.reason}."


def select_outcome_fields(caller: Caller, outcome: Outcome) -> Outcome | dict[str, Any]:
    """Returns the representation of `outcome` that `caller` may see."""
    if not caller.party_id:
        return outcome
    fields = _select_fields(outcome, _RESULT_FIELDS)
    fields["operation_id"] = operation_id = caller.to_own_id(outcome.operation_id)
    if operation_id is not None:
        fields["metadata"] = outcome.metadata
    fields["detail"] = select_detail(caller, outcome)
    if outcome.reason in NOT_OWNED_REASONS:
        # The retry of a decision for an archived order is never a duplicate.
        return fields | {"reason": "unknown_order", "duplicate": False}
    if postings := _get_postings(caller, outcome):
        fields |= _select_fields(outcome, ("at", "posted_at", "currency", "external"))
        fields["postings"] = postings
    if _is_owner(caller, outcome):
        fields |= _select_owner_fields(caller, outcome)
    return fields


def _select_owner_fields(caller: Caller, outcome: Outcome) -> dict[str, Any]:
    fields = _select_fields(outcome, ("at", "from_state", *ORDER_FIELDS[caller.role]))
    fields["winner"] = caller.to_own_id(outcome.winner)
    # An outcome has no lifecycle or payment status, so only a capture proves who collects.
    if is_cash_collector(caller, outcome, is_collector_known=bool(outcome.captured)):
        fields["total"] = outcome.total
    if outcome.order_id is None or caller.role == CUSTOMER:
        fields["amount"] = outcome.amount
    if outcome.lines is not None:
        fields["lines"] = _select_lines(caller, outcome.lines)
    if outcome.charges is not None:
        fields["charges"] = _select_charges(caller, outcome.charges, outcome.postings or ())
    return fields


def _is_owner(caller: Caller, outcome: Outcome) -> bool:
    # For an order that does not exist, the outcome repeats the party from the caller's decision.
    has_subject = outcome.order_id is None or outcome.version is not None
    return has_subject and getattr(outcome, caller.party_field) == caller.party_id


def _get_postings(caller: Caller, outcome: Outcome) -> list[Posting]:
    postings = outcome.postings or ()
    return [entry for entry in postings if is_own_posting(caller, entry.account, entry.party)]


def _select_lines(caller: Caller, lines: list[Line]) -> list[dict[str, Any]]:
    return [select_line_fields(caller, asdict(line)) for line in lines]


def _select_charges(
    caller: Caller, charges: list[Charge], postings: Iterable[Posting]
) -> list[Charge]:
    # An ADJUST can name an earlier courier of the order.
    if any(entry.account == caller.role and entry.party != caller.party_id for entry in postings):
        return []
    own_charges = [item for item in charges if is_own_charge(caller, item.payer, item.payee)]
    if caller.role == COURIER:  # The amount divided by the rate is the price of the goods.
        return [replace(charge, rate_bps=None) for charge in own_charges]
    return own_charges


def _select_fields(outcome: Outcome, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(outcome, name) for name in names}
