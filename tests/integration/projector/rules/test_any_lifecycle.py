"""Runs random walks on mutated lifecycle files, to test that the rules run any valid file."""

import json
import random
import re
import tomllib
from collections import Counter

import pytest

from orderlane.schemas.errors import InputError
from orderlane.schemas.lifecycle.diagram import render_state_diagram
from orderlane.schemas.lifecycle.effects import EFFECTS
from orderlane.schemas.lifecycle_check import check_lifecycle
from tests.support.decisions import set_courier, set_merchant
from tests.support.lifecycles import (
    FOOD,
    HIRE,
    LAUNDRY,
    PICKUP,
    LifecycleGraph,
    create_rules_with_lifecycles,
    install_lifecycle_text,
)
from tests.support.matrix.commands import clean_up_and_verify
from tests.support.rules import get_fact_transfers, get_status_and_reason

FILES = [FOOD, PICKUP, LAUNDRY, LAUNDRY, HIRE, HIRE, HIRE]
INVALID_TOKENS = [
    '""',
    "[]",
    "{}",
    "true",
    "-1",
    "1.5",
    "[[1]]",
    "2027-01-01",
    '"\\u0000"',
    "]",
    "\n",
    "#",
]


def mutate_token(text, rng):
    tokens = re.findall(r'"[^"]*"|[\w-]+|\s+|.', text)
    tokens[rng.randrange(len(tokens))] = rng.choice([*INVALID_TOKENS, "", rng.choice(tokens)])
    return "".join(tokens)


def mutate_graph(text, rng):
    document = tomllib.loads(text)
    states, edges = document["states"], document["edges"]
    edge, state = rng.choice([*edges.values()]), rng.choice([*states])
    effects = edge.setdefault("effects", [])
    match rng.randrange(8):
        case 0:
            edge["to"] = state
        case 1:
            edge.setdefault("from", []).append(state)
        case 2:
            states[state]["allocate"] = True
        case 3:
            rng.shuffle(effects)
        case 4:
            effects.insert(rng.randint(0, len(effects)), rng.choice(sorted(EFFECTS)))
        case _ if effects:
            effect = effects.pop(rng.randrange(len(effects)))
            other = rng.choice([*edges.values()]).setdefault("effects", [])
            other.insert(rng.randint(0, len(other)), effect)
    return "\n".join(f"{key} = {format_inline_toml(value)}" for key, value in document.items())


def format_inline_toml(value):
    if isinstance(value, dict):
        return (
            "{"
            + ", ".join(
                f"{key} = {format_inline_toml(field_value)}" for key, field_value in value.items()
            )
            + "}"
        )
    return json.dumps(value)


def generate_valid_mutants(seed, attempt_count):
    """Yields valid mutated lifecycles. Each is mutated again, so the mutations accumulate."""
    rng, files = random.Random(seed), list(FILES)
    for _ in range(attempt_count):
        index = rng.randrange(len(files))
        text = rng.choice([mutate_token, mutate_graph, mutate_graph, mutate_graph])(
            files[index], rng
        )
        try:
            render_state_diagram(check_lifecycle(text))
        except InputError as error:
            assert all(
                re.match(r"line \d+: \S|invalid TOML: ", line) for line in str(error).split("\n")
            )
        else:
            files[index] = text
            yield text


def run_random_walk(graph, rules, rng, order_id):
    """Applies random edges, then the cleanup route, and returns the decisions."""
    decisions, state = [], None
    for _ in range(rng.randint(1, 14)):
        actions = [edge for source, edge in graph.transitions if source == state]
        nonterminal_edges = [edge for edge in actions if graph.edges[edge]["to"] in graph.active]
        proposals = ["ALLOCATE"] * 4 * bool(state and graph.states[state].get("allocate"))
        if actions:
            decisions.append(
                graph.build_decision(
                    rng.choice(actions + nonterminal_edges * 6 + proposals), order_id
                )
            )
            outcome = rules.send_one(decisions[-1])
            assert outcome.reason in (None, "no_allocation"), outcome
            state = outcome.state
    cleanup_steps = graph.build_decisions(graph.get_cleanup_route(state), order_id)
    rules.apply(*cleanup_steps)
    return decisions + cleanup_steps


def assert_walks_release_resources(text, rng):
    graph, rules = LifecycleGraph(text), create_rules_with_lifecycles(text)
    rules.apply(set_merchant(1), set_courier(1))
    decisions = [
        step
        for order_index in range(5)
        for step in run_random_walk(graph, rules, rng, f"o{order_index}")
    ]
    accounts = Counter()
    for source, target, amount in (
        movement for fact in rules.facts for movement in get_fact_transfers(fact)
    ):
        accounts.update({source: -amount, target: amount})

    assert (accounts["hold"], accounts["clearing"]) == (0, 0), text
    assert {(order.active, order.open_hold) for order in rules.lane.orders.values()} == {(False, 0)}
    for resource in rules.lane.merchants["m"], rules.lane.couriers["c"]:
        assert (resource.reserved, resource.committed, resource.occupied) == (0, 0, 0), text
    return decisions


@pytest.mark.parametrize("mutant_count", [500, pytest.param(10_000, marks=pytest.mark.slow)])
def test_a_mutated_file_is_rejected_by_line_or_every_walk_releases_its_resources(mutant_count):
    rng, mutants = (
        random.Random(mutant_count),
        list(generate_valid_mutants(mutant_count, mutant_count)),
    )

    assert mutant_count / 10 < len(set(mutants)) < mutant_count / 2
    for text in mutants:
        assert_walks_release_resources(text, rng)


@pytest.mark.slow
def test_random_walks_through_mutated_files_pass_verify(ns, tmp_path):
    rng = random.Random(1)
    for index, text in enumerate(list(generate_valid_mutants(1, 4000))[::30]):
        # Give each mutant unique names, because a mutated edge may take different fields.
        text = re.sub(r"\b[A-Z][A-Z-]+\b", rf"\g<0>-{index}", text)
        text = text.replace(f'"{LifecycleGraph(text).name}"', f'"mutant-{index}"')
        install_lifecycle_text(ns, text, tmp_path)
        decisions = [set_courier(), *assert_walks_release_resources(text, rng)]
        ns.send([step | {"lane": f"lane-{index}"} for step in decisions])
    ns.process()

    assert {outcome.reason for outcome in ns.read_outcomes()} <= {None, "no_allocation"}
    clean_up_and_verify(ns)


def test_an_edge_that_reserves_a_slot_still_cannot_capture_more_than_the_ordered_quantity():
    text = f"""{LAUNDRY}[edges.L-EXPRESS]
        from = ["dropped_off"]
        to = "returned"
        effects = ["reserve_merchant", "capture_fulfilled", "free_merchant"]"""
    graph, rules = LifecycleGraph(text), create_rules_with_lifecycles(text)
    check_lifecycle(text)
    rules.apply(graph.build_decision("L-DROP"))

    outcome = rules.send_one(
        graph.build_decision("L-EXPRESS", fulfilled=[{"sku": "ramen", "quantity": 3}])
    )

    assert get_status_and_reason(outcome) == ("rejected", "exceeds_order")


def test_an_order_that_frees_its_slot_can_reserve_again_at_a_full_merchant():
    text = f"""{LAUNDRY}[edges.L-AGAIN]
        from = ["washing"]
        to = "washing"
        effects = ["free_merchant", "reserve_merchant"]"""
    graph, rules = LifecycleGraph(text), create_rules_with_lifecycles(text)
    check_lifecycle(text)

    rules.apply(set_merchant(1), *graph.build_decisions(["L-DROP", "L-WASH", "L-AGAIN"]))

    assert rules.lane.merchants["m"].in_use == 1
