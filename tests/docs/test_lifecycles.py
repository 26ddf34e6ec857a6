"""Checks the lifecycle pages against the shipped files, and runs their examples."""

import re
import tomllib

import pytest

from orderlane.schemas.lifecycle import expression_analysis, expression_types, expressions
from orderlane.schemas.lifecycle.diagram import render_state_diagram
from orderlane.schemas.lifecycle.model import Edge, Lifecycle, State
from orderlane.schemas.lifecycle.parser import parse_lifecycle
from orderlane.streams.testing import Engine
from tests.support.lifecycles import DELIVERY, FOOD, LAUNDRY, LifecycleGraph
from tests.support.manual import extract_code_blocks, read_doc_page, split_doc_sections

HOW_TO_PAGE = read_doc_page("docs/how-to/own-lifecycles.md")
FILES_BY_PAGE = {"lifecycle": FOOD, "delivery": DELIVERY}


def find_code_spans(text):
    return re.findall("`(.*?)`", text)


def read_table(page, section):
    """Maps the name in each row's first cell to the row's other cells."""
    text = split_doc_sections(read_doc_page(f"docs/reference/{page}.md"))[section]
    rows = [line[2:-2].split(" | ") for line in text.splitlines() if re.match(r"\| \**`", line)]
    return {find_code_spans(name)[0]: cells for name, *cells in rows}


@pytest.mark.parametrize("page", FILES_BY_PAGE)
def test_tables_and_diagram_match_the_file(page):
    text = FILES_BY_PAGE[page]
    document, edge_rows = tomllib.loads(text), read_table(page, "Edges")

    assert {name: cells[-1] for name, cells in read_table(page, "States").items()} == {
        name: state["description"] for name, state in document["states"].items()
    }
    assert {name: (find_code_spans(cells[-2]), cells[-1]) for name, cells in edge_rows.items()} == {
        name: (edge.get("actors", []) + edge.get("actors_from", []), edge["description"])
        for name, edge in document["edges"].items()
    }
    assert extract_code_blocks(read_doc_page(f"docs/reference/{page}.md"), "mermaid") == [
        render_state_diagram(parse_lifecycle(text))
    ]


def test_delivery_tables_have_the_transitions_and_overdue_limits():
    graph = LifecycleGraph(DELIVERY)

    for name, (sources, target, *_) in read_table("delivery", "Edges").items():
        edge = graph.edges[name]
        assert find_code_spans(sources) == edge.get("from", []) + edge.get("delivery", [])
        assert find_code_spans(target) == (
            [edge["to"], *edge.get("stay_in", ())] if "to" in edge else []
        )
    for name, (limit, _) in read_table("delivery", "States").items():
        assert int(limit.split()[0] if limit else 0) * 60 == graph.states[name].get(
            "overdue_seconds", 0
        )


def test_every_key_variable_function_and_limit_is_documented():
    names = [name for kind in (Lifecycle, State, Edge) for name in kind.__struct_encode_fields__]
    names += [*expression_types.VARIABLES, *expression_types.FUNCTIONS, *expression_types.METHODS]

    assert {*names, *expression_analysis.MACROS} - {*find_code_spans(HOW_TO_PAGE)} == set()
    assert f"| {expressions.MAX_CHARACTERS} characters" in HOW_TO_PAGE
    assert f"| {expression_analysis.MAX_DEPTH} levels" in HOW_TO_PAGE


def test_guard_examples_enforce_a_minimum_basket_and_an_age_check(tmp_path):
    _, examples = extract_code_blocks(HOW_TO_PAGE, "toml")
    (path := tmp_path / "own.toml").write_text(text := f"{LAUNDRY}\n{examples}")
    engine, graph = Engine(lifecycles=[path]), LifecycleGraph(text)

    def submit_edge(action, order_id="o", **fields):
        receipt = engine.submit(graph.build_decision(action, order_id, **fields))
        return (receipt.reason, receipt.detail) if receipt.reason else receipt.status

    def build_lines(unit_price):
        return [{"sku": "shirt", "quantity": 1, "unit_price": unit_price}]

    assert submit_edge("L-BOOK", lines=build_lines(999)) == (
        "guard_failed",
        "The minimum order is 10.00.",
    )
    assert (
        submit_edge("L-BOOK", lines=build_lines(1000), attributes={"alcohol": "yes"}) == "applied"
    )
    assert submit_edge("L-WASH") == "applied"
    assert submit_edge("L-HAND-OVER") == ("guard_failed", "Check the customer's age first.")
    assert submit_edge("L-HAND-OVER", attributes={"age_checked": "no"})[0] == "guard_failed"
    assert submit_edge("L-HAND-OVER", attributes={"age_checked": "yes"}) == "applied"
    assert [submit_edge(edge, "plain") for edge in ("L-BOOK", "L-WASH", "L-HAND-OVER")] == [
        "applied"
    ] * 3
