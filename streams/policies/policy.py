"""The policy interface, and decision ids that are deterministic across workers."""

from abc import ABC, abstractmethod

from ...projector.queries.policy_view import TRACEPARENT_KEY, OrderTimer, PolicyView, Scope
from ...projector.rules.model import NEVER
from ...schemas.lifecycle.catalog import Catalog
from ...schemas.messages.decision import Decision
from ..runtime.timeouts import get_backoff_seconds
from .history import OrderHistory, get_operation_id_prefix

MAX_ORDERS = 2000
"""The number of orders with a decision at which a round stops reading more orders."""

_ATTEMPTS_WITHOUT_BACKOFF = 3


class Policy(ABC):
    """Computes decisions from a view. A restarted policy computes the same decisions."""

    name: str
    sweep_seconds: float
    next_retry_time = NEVER
    """The earliest end of a backoff that delayed an order in the last call to `decide`."""
    needs_polling = False
    """Whether a user's function left an order waiting in the last call to `decide`."""

    @abstractmethod
    def get_timers(self, catalog: Catalog) -> list[OrderTimer]:
        """Returns the timers that determine when an order is due for this policy."""

    @abstractmethod
    def get_trigger_actions(self, catalog: Catalog) -> set[str]:
        """Returns the actions whose outcomes trigger a round of this policy."""

    @abstractmethod
    def decide(self, view: PolicyView, scope: Scope, catalog: Catalog) -> list[Decision]:
        """Returns the decisions to send, which must be applied before the next round."""


def create_policy_decision(
    history: OrderHistory,
    action: str,
    traceparent: str | None,
    *,
    at: int | None = None,
    courier_id: str | None = None,
) -> Decision:
    """Builds a decision whose operation id includes the attempt number.

    A rejection is final for its id, and ALLOCATE does not increment the order's version, so the
    version alone cannot make a retry's id unique.
    """
    order, attempt_count = history.order, history.attempted_actions.count(action)
    return Decision(
        tenant=order.tenant,
        lane=order.lane,
        operation_id=f"{get_operation_id_prefix(order)}{action}:{attempt_count + 1}",
        action=action,
        order_id=order.order_id,
        expected_version=order.version,
        courier_id=courier_id,
        at=at,
        metadata={TRACEPARENT_KEY: traceparent} if traceparent else {},
    )


def get_retry_time(history: OrderHistory, action: str) -> int:
    """Returns the time at which the backoff after repeated rejections of `action` ends, or 0.

    The backoff limits storage growth, because every attempt is stored permanently.
    """
    excess_attempts = history.attempted_actions.count(action) - _ATTEMPTS_WITHOUT_BACKOFF
    if excess_attempts < 0:
        return 0
    return history.last_attempt_time + round(get_backoff_seconds(excess_attempts + 1, 0) * 1e6)
