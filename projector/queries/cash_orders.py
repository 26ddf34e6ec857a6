"""Determines whether a cash order's payment may have been collected without being captured."""

from collections.abc import Iterable

from ...schemas.lifecycle import effects
from ...schemas.lifecycle.effects import CAPTURE_EFFECTS, ResourceState
from ...schemas.lifecycle.model import Lifecycle

_HANDOVER_EFFECTS = CAPTURE_EFFECTS | {
    effects.PICK_UP,
    effects.DEPART,
    effects.DELIVER,
    effects.REQUEST_CAPTURE,
    effects.RETRY_CAPTURE,
    effects.REVERSE_HOLD,
}
"""The effects that imply that the goods have left the merchant, or that the payment is due."""


def may_have_collected_cash(
    lifecycle: Lifecycle, state: str, resources: ResourceState, reported_actions: Iterable[str]
) -> bool:
    """Returns whether cleanup could cancel a payment that was made, or record one that was not.

    `reported_actions` are the actions of the cash order's applied and pending operations.
    """
    if resources.payment_status not in (None, *effects.UNCAPTURED_STATUSES):
        return False
    has_left_merchant = resources.delivery in ("picked_up", "in_delivery", "delivered")
    if has_left_merchant or resources.payment_status in ("capture_pending", "retryable"):
        return True
    # A courier can be released after pickup, and a report of the pickup can be parked or waiting.
    edges = filter(None, map(lifecycle.edges.get, reported_actions))
    route_effects = lifecycle.get_cleanup_effects(state).union(*(edge.effects for edge in edges))
    if not _HANDOVER_EFFECTS.isdisjoint(route_effects):
        return True
    # A lifecycle with no separate pickup edge reports the handover only after the payment.
    final_effects = {effects.DELIVER} if lifecycle.has_couriers else CAPTURE_EFFECTS
    return any(
        not final_effects.isdisjoint(edge.effects) and edge.get_next_resources(resources)
        for edge in lifecycle.get_outgoing_edges(state).values()
    )
