"""The food lifecycle as specified in the requirements, and action sequences through it."""

from tests.support import food
from tests.support.decisions import generate_decisions, set_courier, set_merchant

# Keyed by (state, edge). The state before creation is "".
TRANSITIONS = {(source or "", edge): target for (edge, source), target in food.TRANSITIONS.items()}

_READY_PATH = ["F-SUBMIT", "F-MERCHANT-ACCEPT", "F-PREPARE", "F-READY"]
_ASSIGNED_PATH = [*_READY_PATH, "ALLOCATE", "F-ASSIGN"]
_PICKED_UP_PATH = [*_ASSIGNED_PATH, "F-ARRIVE", "F-PICKUP"]
_PAYABLE_PATH = [*_PICKED_UP_PATH, "F-DELIVERING", "F-PAYABLE"]

# The actions that reach each active state. A "+" suffix means that a courier is proposed.
BEFORE_PICKUP = {
    "scheduled": ["F-SCH-CREATE"],
    "submitted": _READY_PATH[:1],
    "accepted": _READY_PATH[:2],
    "preparing": _READY_PATH[:3],
    "ready": _READY_PATH,
    "ready+": [*_READY_PATH, "ALLOCATE"],
    "courier_assigned": _ASSIGNED_PATH,
    "reassign_pending": [*_ASSIGNED_PATH, "F-REASSIGN-P"],
    "reassign_pending+": [*_ASSIGNED_PATH, "F-REASSIGN-P", "ALLOCATE"],
    "partner_arrived": [*_ASSIGNED_PATH, "F-ARRIVE"],
}
PATHS_TO_STATE = {
    **BEFORE_PICKUP,
    "picked_up": _PICKED_UP_PATH,
    "in_delivery": [*_PICKED_UP_PATH, "F-DELIVERING"],
    "payable": _PAYABLE_PATH,
    "payment_failed_retryable": [*_PAYABLE_PATH, "F-PAY-RETRY"],
    "completed": [*_PAYABLE_PATH, "F-PAY-OK"],
}

_NEXT_ACTION_BY_STATE = {
    "scheduled": "F-SCH-ACT",
    "submitted": "F-MERCHANT-ACCEPT",
    "accepted": "F-PREPARE",
    "preparing": "F-READY",
    "ready": "F-ASSIGN",
    "reassign_pending": "F-ASSIGN",
    "courier_assigned": "F-ARRIVE",
    "partner_arrived": "F-PICKUP",
    "picked_up": "F-DELIVERING",
    "in_delivery": "F-PAYABLE",
    "payable": "F-PAY-OK",
    "payment_failed_retryable": "F-PAY-OK",
    "completed": "F-SETTLE",
}
_CLEANUP = {
    **{state: ["F-CANCEL-S"] for state in BEFORE_PICKUP},
    "picked_up": ["F-DELIVERING", "F-PAYABLE", "F-PAY-FAIL"],
    "in_delivery": ["F-PAYABLE", "F-PAY-FAIL"],
    "payable": ["F-PAY-FAIL"],
    "payment_failed_retryable": ["F-PAY-FAIL"],
    "completed": ["F-SETTLE"],
}


def filter_edges(actions):
    return [action for action in actions if action not in ("ALLOCATE", "REFUND")]


def get_state_after(actions):
    state = ""
    for edge in filter_edges(actions):
        state = TRANSITIONS[state, edge]
    return state


def extend_to_completion(actions):
    """Returns `actions` extended to a terminal state along the happy path."""
    while action := _NEXT_ACTION_BY_STATE.get(get_state_after(actions)):
        is_unallocated = action == "F-ASSIGN" and actions[-1] != "ALLOCATE"
        actions = [*actions, "ALLOCATE" if is_unallocated else action]
    return actions


def extend_with_cleanup(actions):
    """Returns `actions` extended to a terminal state along the cleanup edges."""
    return [*actions, *_CLEANUP.get(get_state_after(actions), [])]


def build_step_id(lane, index):
    """Returns an id that is equal across tenants and is never a substring of another id."""
    return f"<{lane} {index}>"


def build_path_decisions(lane, actions, start=0, **fields):
    """Returns the decisions for the lane's single order, from `actions[start]` on."""
    return list(
        generate_decisions(
            actions,
            "o",
            lane,
            lambda index, _: {"operation_id": build_step_id(lane, index), **fields},
        )
    )[start:]


def build_lane_setup(paths, **fields):
    """Returns each lane's order, merchant and courier. Capacity is 1, to expose slot leaks."""
    return [
        setup_decision
        for lane, actions in paths.items()
        for setup_decision in (
            set_merchant(1, lane=lane, operation_id="merchant", **fields),
            set_courier(1, lane=lane, operation_id="courier", **fields),
            *build_path_decisions(lane, actions, **fields),
        )
    ]
