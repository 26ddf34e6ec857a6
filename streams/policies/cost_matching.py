"""Matches a lane's orders to its couriers at the least total cost."""

import math
import struct
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from ...projector.queries.policy_view import FreeCourier
from .history import OrderHistory
from .matching import (
    CallbackErrorHandler,
    Cost,
    Match,
    WaitingOrder,
    build_waiting_order,
    get_excluded_couriers,
)
from .policy import MAX_ORDERS

FORBIDDEN = float(np.finfo(np.float64).max)
"""Marks a forbidden pair. The value is finite, to distinguish it from an invalid result."""

type Costs = NDArray[np.float64]


class CostMatcher:
    """Solves the assignment problem for one lane.

    A courier gets at most one order per round, because the cost of a second order depends on the
    first. The next round follows immediately, and has the first order in `courier.orders`.
    """

    def __init__(
        self, couriers: Sequence[FreeCourier], cost: Cost, error_handler: CallbackErrorHandler
    ) -> None:
        self._couriers, self._cost, self._error_handler = couriers, cost, error_handler
        self._columns = {courier.courier_id: index for index, courier in enumerate(couriers)}
        self._has_matches = False

    def get_batch_size(self) -> int:
        # A batch without a match does not end the round, or it would starve the later orders.
        return 0 if self._has_matches else MAX_ORDERS

    def match_orders(self, histories: Sequence[OrderHistory], now: int) -> list[Match]:
        costs = np.empty((len(histories), len(self._couriers)))
        for row, history in zip(costs, histories, strict=True):
            row[:] = self._compute_costs(build_waiting_order(history, now))
            if history.release_times:
                self._exclude_earlier_couriers(row, history, now)
        pairs = solve_assignment(costs)
        self._has_matches = bool(pairs)
        return [(histories[row], self._couriers[column].courier_id) for row, column in pairs]

    def _compute_costs(self, order: WaitingOrder) -> Costs | list[float]:
        # This loop runs once per pair, so the results are validated afterwards, in bulk.
        cost, values = self._cost, []
        for courier in self._couriers:
            try:
                value = cost(order, courier)
            except Exception as error:
                self._error_handler.handle_error(order, error)
                value = None
            values.append(FORBIDDEN if value is None else value)
        with suppress(Exception):
            # `struct` is faster than `np.array`, and rejects the non-numbers other than bools.
            row = np.frombuffer(struct.Struct(f"{len(values)}d").pack(*values))
            may_have_bool = ((row == 0) | (row == 1)).any()
            value_types = set(map(type, values)) if may_have_bool else ()
            if np.isfinite(row).all() and all(map(_is_number_type, value_types)):
                return row
        return [self._validate_cost(order, value) for value in values]

    def _validate_cost(self, order: WaitingOrder, value: Any) -> float:
        try:
            if _is_number_type(type(value)) and math.isfinite(value):
                return float(value)
            raise ValueError(f"cost returned {value!r:.80}; expected a finite number or None")
        except Exception as error:
            self._error_handler.handle_error(order, error)
            return FORBIDDEN

    def _exclude_earlier_couriers(self, row: Costs, history: OrderHistory, now: int) -> None:
        columns = self._columns
        is_alternative = row != FORBIDDEN
        is_alternative[[columns[key] for key in history.release_times if key in columns]] = False
        excluded_ids = get_excluded_couriers(history, now, bool(is_alternative.any()))
        row[[columns[key] for key in excluded_ids if key in columns]] = FORBIDDEN


def solve_assignment(costs: Costs) -> list[tuple[int, int]]:
    """Returns the (row, column) pairs of the cheapest of the largest matchings, in row order."""
    is_allowed = costs != FORBIDDEN
    rows, columns = np.flatnonzero(is_allowed.any(axis=1)), np.flatnonzero(is_allowed.any(axis=0))
    if not rows.size:
        return []
    matrix = np.where(is_allowed, costs, 0.0)
    if (rows.size, columns.size) != costs.shape:
        matrix, is_allowed = matrix[np.ix_(rows, columns)], is_allowed[np.ix_(rows, columns)]
    # With costs in [-1, 1], this penalty exceeds the difference between any two matchings' totals.
    matrix /= max(matrix.max(), -matrix.min()) or 1
    np.putmask(matrix, ~is_allowed, 2 * min(matrix.shape) + 1)
    # The solver matches all of the smaller side, so an offset on that side preserves the optimum.
    # Removing the offsets shortens the solver's augmenting paths.
    if rows.size <= columns.size:
        matrix -= matrix.min(axis=1, keepdims=True)
    if columns.size <= rows.size:
        matrix -= matrix.min(axis=0, keepdims=True)
    pairs = zip(*linear_sum_assignment(matrix), strict=True)
    return [
        (int(rows[row]), int(columns[column])) for row, column in pairs if is_allowed[row, column]
    ]


def _is_number_type(value_type: type) -> bool:
    # `return is_near and distance` gives False, which must not count as the lowest cost.
    return value_type is not bool and issubclass(value_type, Real | Decimal)
