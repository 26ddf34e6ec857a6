"""An independent copy of the food lifecycle, so that expectations do not come from the product."""

_MERCHANT_STATES = "scheduled submitted accepted preparing ready"
_COURIER_STATES = "courier_assigned partner_arrived"
_BEFORE_PICKUP = f"{_MERCHANT_STATES} reassign_pending {_COURIER_STATES}"
_UNPAID_STATES = "payable payment_failed_retryable"

# For each edge: its source states (none for a root edge) and its target state.
_EDGES = {
    "F-SCH-CREATE": ("", "scheduled"),
    "F-SUBMIT": ("", "submitted"),
    "F-SCH-ACT": ("scheduled", "submitted"),
    "F-MERCHANT-ACCEPT": ("submitted", "accepted"),
    "F-MERCHANT-REJECT": ("submitted", "merchant_rejected"),
    "F-MERCHANT-TIMEOUT": ("submitted", "merchant_timeout"),
    "F-PREPARE": ("accepted", "preparing"),
    "F-READY": ("preparing", "ready"),
    "F-ASSIGN": ("ready reassign_pending", "courier_assigned"),
    "F-SUPPLY-REJECT": ("reassign_pending", "supply_rejected"),
    "F-ARRIVE": ("courier_assigned", "partner_arrived"),
    "F-REASSIGN-P": (_COURIER_STATES, "reassign_pending"),
    "F-REASSIGN-T": (_COURIER_STATES, "reassign_pending"),
    "F-PICKUP": ("partner_arrived", "picked_up"),
    "F-NOSHOW": ("partner_arrived", "no_show_cancelled"),
    "F-DELIVERING": ("picked_up", "in_delivery"),
    "F-PAYABLE": ("in_delivery", "payable"),
    "F-PAY-OK": (_UNPAID_STATES, "completed"),
    "F-PAY-PARTIAL": (_UNPAID_STATES, "partial_completed"),
    "F-PAY-RETRY": (_UNPAID_STATES, "payment_failed_retryable"),
    "F-PAY-FAIL": (_UNPAID_STATES, "payment_failed_terminal"),
    "F-SETTLE": ("completed", "settled"),
    "F-DEADLINE": (_BEFORE_PICKUP, "deadline_missed"),
    "F-CANCEL-C": (_BEFORE_PICKUP, "cancelled_customer"),
    "F-CANCEL-S": (_BEFORE_PICKUP, "cancelled_system"),
    "F-CANCEL-M": ("submitted accepted preparing ready", "cancelled_merchant"),
    "F-CANCEL-P": (_COURIER_STATES, "cancelled_provider"),
}

TRANSITIONS = {
    (edge, source): target
    for edge, (sources, target) in _EDGES.items()
    for source in sources.split() or [None]
}
EDGES = list(_EDGES)
ROOTS = [edge for edge, source in TRANSITIONS if source is None]
STATES = list(dict.fromkeys(TRANSITIONS.values()))
ACTIVE = [state for state in STATES if any(source == state for _, source in TRANSITIONS)]
RELEASES = [
    *(edge for edge in EDGES if edge.startswith("F-CANCEL-")),
    *("F-DEADLINE", "F-NOSHOW", "F-MERCHANT-REJECT", "F-MERCHANT-TIMEOUT", "F-SUPPLY-REJECT"),
]

# The party that may take each edge. Only a service may take the other edges.
ACTORS = {
    **dict.fromkeys(("F-MERCHANT-ACCEPT", "F-MERCHANT-REJECT", "F-CANCEL-M"), "merchant"),
    **dict.fromkeys(("F-PREPARE", "F-READY"), "merchant"),
    **dict.fromkeys(("F-ARRIVE", "F-PICKUP", "F-DELIVERING", "F-PAYABLE"), "courier"),
    "F-REASSIGN-P": "courier",
    "F-CANCEL-C": "customer",
}
CUSTOMER_STATES = ("scheduled", "submitted")

# Assignment, trip, leg, pickup stop and drop-off stop, after each step of a delivery.
DELIVERY = {
    "ALLOCATE": ("proposed", "proposed", "pending", "pending", "pending"),
    "F-ASSIGN": ("committed", "active", "pending", "pending", "pending"),
    "F-ARRIVE": ("committed", "active", "pending", "arrived", "pending"),
    "F-PICKUP": ("committed", "active", "picked_up", "completed", "pending"),
    "F-DELIVERING": ("committed", "in_delivery", "in_delivery", "completed", "pending"),
    "F-PAYABLE": ("completed", "completed", "delivered", "completed", "completed"),
    "release": ("released", "released", "released", "cancelled", "cancelled"),
}
