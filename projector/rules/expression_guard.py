"""Evaluates an edge's `when` expression against an order and a decision."""

from collections.abc import Callable
from functools import lru_cache

from ...schemas.lifecycle.expressions import TIME_VARIABLES, compile_expression
from ...schemas.messages.decision import NO_DETAILS, Details
from ...schemas.messages.entries import Operation
from ...schemas.messages.terms import compute_charge_amount, merge_attributes
from ...schemas.messages.validation import truncate_text
from ...schemas.times import to_datetime
from .batch import Batch
from .model import Lane, Order, RuleResult, make_rejection
from .new_order import build_order

GUARD_FAILED = "guard_failed"

type _Getter = Callable[[Order, Operation, Details], object]

_GETTERS: dict[str, _Getter] = {
    "now": lambda order, operation, details: operation.recorded_at,
    "attributes": lambda order, operation, details: merge_attributes(order.attributes, details),
    "ready_at": lambda order, operation, details: details.ready_at or order.ready_at,
    "decision_at": lambda order, operation, details: operation.at,
    "decision_courier_id": lambda order, operation, details: operation.decision.courier_id,
    "decision_attributes": lambda order, operation, details: details.attributes or {},
    "decision_charges": lambda order, operation, details: [
        {
            "code": charge.code,
            "payer": charge.payer,
            "payee": charge.payee,
            "amount": compute_charge_amount(charge, order.goods),
        }
        for charge in details.charges or ()
    ],
}
"""The variables that are not the order's field of the same name."""


def check_expression_guard(
    batch: Batch, operation: Operation, lane: Lane, order: Order | None
) -> RuleResult | None:
    """Evaluates the guard of an operation that has passed every other check."""
    decision, catalog = operation.decision, batch.catalog
    if decision.action in catalog.built_in_actions:
        return None
    details = decision.details or NO_DETAILS
    lifecycle = (
        catalog.get_order_lifecycle(order) if order else catalog.lifecycles[details.lifecycle]
    )
    edge = lifecycle.edges[decision.action]
    if edge.when is None:
        return None
    order = order or build_order(operation, lane, 0, batch.partition_id, operation.at)
    # A failure before the evaluation is a system fault, so it must park and not reject.
    evaluate, getters = _prepare_expression(edge.when)
    variables = {name: get(order, operation, details) for name, get in getters}
    try:
        result = evaluate(variables)
    except Exception as error:
        cause = f"The guard raised {truncate_text(f'{type(error).__name__}: {error}')}"
        return make_rejection(GUARD_FAILED, f"{edge.message} {cause}" if edge.message else cause)
    if result is True:
        return None
    detail = edge.message or f"Action {decision.action} requires {edge.when}."
    return make_rejection(GUARD_FAILED, detail)


@lru_cache(maxsize=4096)
def _prepare_expression(
    source: str,
) -> tuple[Callable[[dict[str, object]], object], list[tuple[str, _Getter]]]:
    expression = compile_expression(source)
    return expression.evaluate, [(name, _build_getter(name)) for name in expression.variables]


def _build_getter(name: str) -> _Getter:
    get_value = _GETTERS.get(name) or (lambda order, operation, details: getattr(order, name))

    def get_time(order: Order, operation: Operation, details: Details) -> object:
        micros = get_value(order, operation, details)
        return to_datetime(micros) if isinstance(micros, int) else None

    return get_time if name in TIME_VARIABLES else get_value
