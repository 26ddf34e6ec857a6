"""Tests the `deliveries` row of each allocation, which a SQL view computes."""

from tests.support.decisions import HAPPY_PATH, MERCHANT_ACTIONS, build_decisions, set_courier
from tests.support.food import DELIVERY


def get_path_to(action):
    return HAPPY_PATH[: HAPPY_PATH.index(action) + 1]


def build_attempt(step, financial_outcome="open"):
    return (*DELIVERY[step], financial_outcome)


RELEASED_ATTEMPT = build_attempt("release")
# Maps each order id to its actions and its expected delivery attempts.
SCENARIOS = {
    "no courier": (MERCHANT_ACTIONS, []),
    **{step: (get_path_to(step), [build_attempt(step)]) for step in DELIVERY if step != "release"},
    "proposal undone": ([*get_path_to("ALLOCATE"), "F-CANCEL-M"], [RELEASED_ATTEMPT]),
    "proposal replaced": (
        [*get_path_to("ALLOCATE"), "ALLOCATE"],
        [RELEASED_ATTEMPT, build_attempt("ALLOCATE")],
    ),
    "no show": ([*get_path_to("F-ARRIVE"), "F-NOSHOW"], [RELEASED_ATTEMPT]),
    "retrying": ([*get_path_to("F-PAYABLE"), "F-PAY-RETRY"], [build_attempt("F-PAYABLE")]),
    "captured": (get_path_to("F-PAY-OK"), [build_attempt("F-PAYABLE", "settled")]),
    "partial": (
        [*get_path_to("F-PAYABLE"), "F-PAY-PARTIAL"],
        [build_attempt("F-PAYABLE", "settled")],
    ),
    "unpaid": (
        [*get_path_to("F-PAYABLE"), "F-PAY-FAIL"],
        [build_attempt("F-PAYABLE", "reversed_terminal")],
    ),
    "reassigned": (
        [*get_path_to("F-ARRIVE"), "F-REASSIGN-T", *HAPPY_PATH[len(MERCHANT_ACTIONS) :]],
        [RELEASED_ATTEMPT, build_attempt("F-PAYABLE", "settled")],
    ),
}


def test_each_allocation_is_one_attempt_that_follows_the_delivery_graph(ns):
    decisions = [
        request
        for name, (actions, _) in SCENARIOS.items()
        for request in build_decisions(actions, name)
    ]

    ns.send([set_courier(), *decisions])
    ns.process()

    attempts = {name: [] for name in SCENARIOS}
    for order_id, *row in ns.execute_sql(
        "SELECT order_id, assignment, trip, leg, pickup_stop, dropoff_stop, financial_outcome "
        "FROM deliveries ORDER BY attempt"
    ):
        attempts[order_id].append(tuple(row))
    assert attempts == {name: expected for name, (_, expected) in SCENARIOS.items()}
