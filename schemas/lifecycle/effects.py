"""Declares the effects that an edge can list, and how each changes an order's resource state."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

type Effects = tuple[str, ...]
"""The names of an edge's effects, in the order in which they apply."""


class ResourceState(NamedTuple):
    merchant_slot: str | None = None
    delivery: str | None = None
    payment_status: str | None = None


UNCAPTURED_STATUSES = ("authorized", "capture_pending", "retryable")
_ANY_SLOT = (None, "reserved", "occupied")
_ACTIVE_DELIVERY = ("proposed", "committed", "arrived", "picked_up", "in_delivery")
DELIVERY_STAGES = (*_ACTIVE_DELIVERY, "delivered")

_RESOURCE_LABELS = {
    "merchant_slot": "merchant slot",
    "delivery": "delivery",
    "payment_status": "payment",
}


class Effect(NamedTuple):
    resource: str | None = None
    """The field of `ResourceState` that the effect changes from one of `sources` to `target`."""
    sources: tuple[str | None, ...] = ()
    target: str | None = None
    field: str | None = None
    """The decision field that the effect requires."""
    optional_fields: tuple[str, ...] = ()
    can_reject: bool = False
    """Whether a guard can reject the decision, in which case cleanup cannot rely on the edge."""
    on_root: bool = False
    """Whether a root edge may list the effect."""
    is_root_only: bool = False


EFFECTS: dict[str, Effect] = {}


def _declare_effect(name: str, effect: Effect) -> str:
    EFFECTS[name] = effect
    return name


_SLOT, _DELIVERY, _PAYMENT = ResourceState._fields

SCHEDULE = _declare_effect("schedule", Effect(field="activate_at", on_root=True, is_root_only=True))
ACTIVATE = _declare_effect("activate", Effect(can_reject=True))

RESERVE_MERCHANT = _declare_effect(
    "reserve_merchant", Effect(_SLOT, (None,), "reserved", can_reject=True, on_root=True)
)
OCCUPY_MERCHANT = _declare_effect(
    "occupy_merchant", Effect(_SLOT, ("reserved",), "occupied", on_root=True)
)
FREE_MERCHANT = _declare_effect("free_merchant", Effect(_SLOT, _ANY_SLOT, None))

COMMIT_COURIER = _declare_effect(
    "commit_courier", Effect(_DELIVERY, ("proposed",), "committed", can_reject=True)
)
ARRIVE = _declare_effect("arrive", Effect(_DELIVERY, ("committed",), "arrived"))
PICK_UP = _declare_effect("pick_up", Effect(_DELIVERY, ("committed", "arrived"), "picked_up"))
DEPART = _declare_effect("depart", Effect(_DELIVERY, ("picked_up",), "in_delivery"))
DELIVER = _declare_effect("deliver", Effect(_DELIVERY, ("picked_up", "in_delivery"), "delivered"))
RELEASE_COURIER = _declare_effect(
    "release_courier", Effect(_DELIVERY, (None, *_ACTIVE_DELIVERY), None)
)

HOLD = _declare_effect("hold", Effect(_PAYMENT, (None,), "authorized", on_root=True))
REQUEST_CAPTURE = _declare_effect(
    "request_capture", Effect(_PAYMENT, ("authorized",), "capture_pending", on_root=True)
)
RETRY_CAPTURE = _declare_effect("retry_capture", Effect(_PAYMENT, UNCAPTURED_STATUSES, "retryable"))
CAPTURE = _declare_effect("capture", Effect(_PAYMENT, UNCAPTURED_STATUSES, "captured"))
CAPTURE_FULFILLED = _declare_effect(
    "capture_fulfilled",
    Effect(
        _PAYMENT,
        UNCAPTURED_STATUSES,
        "settled",
        "fulfilled",
        ("discount", "tax", "charges"),
        can_reject=True,
    ),
)
SETTLE = _declare_effect("settle", Effect(_PAYMENT, ("captured",), "settled"))
REVERSE_HOLD = _declare_effect(
    "reverse_hold",
    Effect(_PAYMENT, UNCAPTURED_STATUSES, "reversed_terminal", optional_fields=("charges",)),
)
RELEASE_HOLD = _declare_effect(
    "release_hold", Effect(_PAYMENT, UNCAPTURED_STATUSES, "released", optional_fields=("charges",))
)

CAPTURE_EFFECTS = frozenset((CAPTURE, CAPTURE_FULFILLED))
RELEASED_STATUSES = ("released", "reversed_terminal")


def get_next_resource_state(before: ResourceState, effects: Effects) -> ResourceState | None:
    """Returns the resource state after `effects`, or None if a precondition fails."""
    next_state, failed_effect = _apply_effects(before, effects)
    return None if failed_effect else next_state


def apply_closing_charges(resource_state: ResourceState) -> ResourceState:
    """Returns the resource state if closing charges settled the payment that an edge released."""
    is_released = resource_state.payment_status in RELEASED_STATUSES
    return resource_state._replace(payment_status="settled") if is_released else resource_state


def can_allocate(resource_state: ResourceState) -> bool:
    """Returns whether a courier can be proposed, in a state that has `allocate`."""
    _, delivery, payment_status = resource_state
    return delivery in (None, "proposed") and payment_status != "settled"


def find_inapplicable_effect(before: ResourceState, effects: Effects) -> tuple[str, str] | None:
    """Returns the first effect whose precondition fails and the reason, or None if all apply."""
    resource_state, failed_effect = _apply_effects(before, effects)
    if failed_effect is None:
        return None
    effect = EFFECTS[failed_effect]
    resource = effect.resource or ""
    if (actual_value := getattr(resource_state, resource)) in effect.sources:
        return failed_effect, "the payment to the courier is already settled"
    expected_values = " or ".join(value or "none" for value in effect.sources)
    label = _RESOURCE_LABELS[resource]
    return failed_effect, f"{label} status is {actual_value or 'none'}, expected {expected_values}"


def find_held_resources(resource_state: ResourceState) -> Iterator[tuple[str, str]]:
    """Yields each resource that a terminal order must not hold, and the effect that releases it."""
    if resource_state.payment_status in UNCAPTURED_STATUSES:
        yield "an open payment hold", RELEASE_HOLD
    if resource_state.payment_status == "captured":
        yield "an unsettled captured payment", SETTLE
    if resource_state.merchant_slot:
        yield "an unreleased merchant slot", FREE_MERCHANT
    if resource_state.delivery in _ACTIVE_DELIVERY:
        yield "an unreleased courier slot", RELEASE_COURIER


def describe_resource_state(resource_state: ResourceState) -> str:
    fields = resource_state._asdict().items()
    descriptions = [f"{_RESOURCE_LABELS[field]} {value}" for field, value in fields if value]
    return ", ".join(descriptions) or "no resources held"


@lru_cache(maxsize=2**16)  # Many states of a large lifecycle repeat the same arguments.
def _apply_effects(state: ResourceState, effects: Effects) -> tuple[ResourceState, str | None]:
    for name in effects:
        if resource := (effect := EFFECTS[name]).resource:
            is_courier_paid = state.delivery and state.payment_status == "settled"
            releases_paid_courier = name == RELEASE_COURIER and is_courier_paid
            if getattr(state, resource) not in effect.sources or releases_paid_courier:
                return state, name
            state = state._replace(**{resource: effect.target})
    return state, None
