"""Dispatch by cost makes as many assignments as possible, at the least total cost."""

import itertools
import math
import random
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest

from orderlane.streams.policies import cost_matching, selection
from orderlane.streams.policies.cost_matching import FORBIDDEN, solve_assignment
from orderlane.streams.testing import Engine
from tests.support.decisions import set_courier
from tests.support.manual import extract_code_blocks, read_doc_page
from tests.support.policies.deliveries import build_accepted_order, get_offers, submit_applied


def score_matching(costs, pairs):
    """Returns a score that is lower for more pairs, and then for a lower total."""
    return -len(pairs), sum(costs[pair] for pair in pairs)


def find_best_score(costs):
    row_count, column_count = costs.shape
    scores = []
    for columns in itertools.permutations(range(max(costs.shape)), row_count):
        pairs = [pair for pair in enumerate(columns) if pair[1] < column_count]
        scores.append(score_matching(costs, [pair for pair in pairs if costs[pair] != FORBIDDEN]))
    return min(scores)


def dispatch_orders(cost, order_ids, capacities):
    engine = Engine(["delivery"], cost=cost)
    couriers = [set_courier(capacity, name) for name, capacity in capacities.items()]
    submit_applied(engine, couriers, *map(build_accepted_order, order_ids))
    return get_offers(engine)


def test_solver_agrees_with_exhaustive_search():
    generator = random.Random(18)
    for _ in range(400):
        shape = generator.randint(1, 5), generator.randint(1, 5)
        forbidden_share, offset = generator.random(), generator.choice([0, -50, 1_800_000_000])
        scale = generator.choice([1, 2.0**-40, 2.0**900])
        values = [
            FORBIDDEN
            if generator.random() < forbidden_share
            else (generator.randrange(100) + offset) * scale
            for _ in range(math.prod(shape))
        ]
        costs = np.reshape(values, shape)

        pairs = solve_assignment(costs)

        assert all(len(set(indexes)) == len(pairs) for indexes in zip(*pairs, strict=True))
        assert score_matching(costs, pairs) == find_best_score(costs), costs


@pytest.mark.parametrize(
    ("costs", "expected"),
    [
        ({"oa": 1, "ob": 2, "pa": 2, "pb": 9}, ["ob", "pa"]),
        ({"oa": 1, "ob": 10**9, "pa": 10**9}, ["ob", "pa"]),
        ({"oa": Decimal(3), "ob": Fraction(1, 2), "pa": np.float32(1), "pb": -0.5}, ["ob", "pa"]),
        ({"oa": 5, "pa": 4}, ["pa"]),
        ({}, []),
    ],
    ids=["least total", "most assignments", "number types", "scarce courier", "all forbidden"],
)
def test_lane_is_solved_as_a_whole(costs, expected):
    def cost(order, courier):
        return costs.get(order.order_id + courier.courier_id)

    assert list(map("".join, dispatch_orders(cost, "op", {"a": 1, "b": 1}))) == expected


def test_second_slot_is_priced_with_the_first_order_in_courier_orders():
    def cost(order, courier):
        held_ids = "".join(held.order_id for held in courier.orders)
        return {"o": 1, "p": 2, "q": 3, "op": 9, "oq": 4}.get(held_ids + order.order_id)

    assert dispatch_orders(cost, "opq", {"c": 2}) == [("o", "c"), ("q", "c")]


def test_full_batch_of_forbidden_orders_does_not_starve_later_orders(monkeypatch):
    monkeypatch.setattr(cost_matching, "MAX_ORDERS", 2)

    offers = dispatch_orders(lambda order, _: {"e": 1}.get(order.order_id), "abcde", {"c": 1})

    assert offers == [("e", "c")]


@pytest.mark.parametrize(
    "result",
    [KeyError("position"), math.nan, math.inf, -math.inf, "3", False, [1], 1j, 10**400],
    ids=lambda result: repr(result)[:12],
)
def test_invalid_cost_is_logged_once_and_forbids_only_its_pair(result, caplog, monkeypatch):
    def cost(order, courier):
        if order.order_id == "valid" or (order.order_id, courier.courier_id) == ("partial", "b"):
            return 1
        if isinstance(result, Exception):
            raise result
        return result

    # The engine raises a callback's error by default, whereas a worker logs the error.
    policy = selection.Dispatch(cost=cost)
    monkeypatch.setattr(selection, "Dispatch", lambda *_, **__: policy)

    offers = dispatch_orders(cost, ["invalid", "partial", "valid"], dict.fromkeys("abc", 1))

    assert offers == [("partial", "b"), ("valid", "a")]
    [record] = caplog.records
    assert record.getMessage() == "callback cost failed for order_id 'invalid'; retrying"
    assert "position" in caplog.text or "cost returned" in caplog.text or "too large" in caplog.text


@pytest.mark.parametrize(("distance", "expected"), [(5, [("o", "near")]), (6, [])])
def test_documented_cost_function_selects_nearest_courier_in_range(distance, expected):
    example = {}
    exec(extract_code_blocks(read_doc_page("docs/how-to/policies.md"), "python")[1], example)
    example["positions"].update(m=(0, 0), far=(9, 0), near=(0, distance))

    assert dispatch_orders(example["cost"], "o", {"far": 1, "near": 1}) == expected
