"""Confirms on the engine what `check` proves, for randomly edited lifecycle files."""

import tomllib
from collections import Counter
from random import Random

from orderlane.schemas.errors import InputError
from orderlane.schemas.lifecycle.release_syntax import uses_new_syntax
from orderlane.schemas.lifecycle_check import check_lifecycle
from orderlane.schemas.messages.decision import POLICY_PREFIX
from orderlane.streams.testing import Engine
from tests.support.decisions import build_decision, set_courier
from tests.support.fuzz.lifecycle_edits import edit_lifecycle
from tests.support.fuzz.lifecycle_files import serialize_document
from tests.support.lifecycles import DELIVERY, HIRE, LAUNDRY, LifecycleGraph

CLOSING_CHARGES = [{"code": "fee", "payer": "customer", "payee": "platform", "amount": 100}]
ORDER_COUNT = 8


def generate_accepted_files(random, count):
    while count:
        document = tomllib.loads(random.choice((DELIVERY, DELIVERY, HIRE, LAUNDRY)))
        text = serialize_document(edit_lifecycle(document, random))
        try:
            check_lifecycle(text)
        except InputError:
            continue
        count -= 1
        yield text


def send_random_edges(engine, graph, order_id, random):
    """Creates an order and sends random edges. Each edge is legal in the order's state, or not."""
    state = None
    for _ in range(random.randint(1, 25)):
        actions = [edge for source, edge in graph.transitions if source == state]
        if not actions:
            return
        # Prefer the edges that keep the order open, so that the late states are reached.
        weights = [8 if graph.transitions[state, edge] in graph.active else 1 for edge in actions]
        [action] = random.choices(actions, weights)
        if state and graph.states[state].get("allocate"):
            engine.submit(build_decision("ALLOCATE", order_id))
        is_closing = {"release_hold", "reverse_hold"}.intersection(graph.get_effects(action))
        fields = {"charges": CLOSING_CHARGES} if is_closing and random.random() < 0.5 else {}
        if engine.submit(graph.build_decision(action, order_id, **fields)).status == "applied":
            state = engine.get_order(order_id, lane="mitte").state


def test_every_order_of_an_accepted_file_can_be_cleaned_up(tmp_path):
    random, counts = Random(18), Counter()
    for text in generate_accepted_files(random, 60):
        (path := tmp_path / "own.toml").write_text(text)
        engine, graph = Engine(lifecycles=[path], timers=True), LifecycleGraph(text)
        engine.submit(set_courier(capacity=ORDER_COUNT))
        for index in range(ORDER_COUNT):
            send_random_edges(engine, graph, f"o-{index}", random)
        engine.advance(seconds=random.choice((0, 90)))

        for order in engine.list_orders():
            for edge in graph.get_cleanup_route(order.state):
                receipt = engine.submit(graph.build_decision(edge, order.order_id))
                assert receipt.status == "applied", (receipt.detail, text)
                counts["cleanup"] += 1
        for order in engine.list_orders():
            assert order.state not in graph.active, text
            assert (order.open_hold, order.delivery) in ((0, None), (0, "delivered")), text
        assert engine.get_balance("clearing", lane="mitte", currency="EUR") == 0, text
        for outcome in engine.outcomes:
            assert outcome.status != "parked", (outcome.detail, text)
            if outcome.operation_id.startswith(POLICY_PREFIX):
                assert outcome.reason not in ("illegal_transition", "guard_failed"), text
                counts["timer"] += 1
        assert engine.failure is None

    assert counts["cleanup"] > 100 and counts["timer"] > 10, counts


def test_new_syntax_is_detected_even_if_a_key_has_its_default_value():
    assert not any(map(uses_new_syntax, (LAUNDRY, HIRE)))
    for text in (
        DELIVERY,
        f"currencies = []\n{LAUNDRY}",
        f"{LAUNDRY}\nactors = []",
        f"{LAUNDRY}\n[states.lost]\nready = false",
        f'{LAUNDRY}\n[edges.NOTE]\nfrom = ["washing"]',
    ):
        assert uses_new_syntax(text), text
