"""The public views and the documented SQL return the same rows on Citus as on one server."""

from collections import Counter

import pytest

from orderlane import streams
from orderlane.projector.storage.tables import VIEW_NAMES
from tests.support import history
from tests.support.decisions import HAPPY_PATH, build_decision, set_courier
from tests.support.delivery_orders import PICKED_UP, build_delivery_decisions
from tests.support.deployment import Deployment
from tests.support.manual import extract_code_blocks, read_doc_page
from tests.support.retained_history import write_history
from tests.support.traffic import DAY, generate_mixed_traffic, take_decisions

DOCUMENTED_QUERIES = extract_code_blocks(read_doc_page("docs/reference/sql.md"), "sql")
QUERIES = {view: f"SELECT * FROM orderlane.{view}" for view in VIEW_NAMES} | {
    f"documented-{index}": query for index, query in enumerate(DOCUMENTED_QUERIES)
}
on_each_query = pytest.mark.parametrize("query", QUERIES.values(), ids=QUERIES)


def build_documented_order():
    """Returns the decisions of an order with the ids that the documented queries select."""
    fields = {
        "F-SUBMIT": {"merchant_id": "m-3", "customer_id": "u-9", "operation_id": "k4"},
        "ALLOCATE": {"courier_id": "c-7"},
    }
    decisions = (build_decision(action, **fields.get(action, {})) for action in HAPPY_PATH)
    return [set_courier(courier_id="c-7"), *decisions]


@pytest.fixture(scope="module")
def namespaces(servers, tmp_path_factory):
    """Yields a namespace on Citus, and its restore on one server, which has the same timestamps."""
    with Deployment(servers) as ns, Deployment(servers, is_local=True, name=ns.name) as local_ns:
        ns.init()
        write_history(ns, tmp_path_factory.mktemp("archive"))
        history.run_first_phase(ns)
        ns.send([*build_documented_order(), *take_decisions(generate_mixed_traffic(), 1500)])
        streams.init(lifecycle="delivery", settings=ns.settings)
        ns.send(build_delivery_decisions(PICKED_UP, "overdue"))
        ns.process()
        local_ns.init()
        local_ns.process()
        for deployment in ns, local_ns:
            deployment.execute_sql(
                "UPDATE open_order_rows SET entered_at = entered_at - %s", DAY * 10**6
            )
        yield ns, local_ns


def adapt_query(ns, query):
    """Substitutes the schema name, and widens the documented month to include the current time."""
    query = query.replace("2026-12-01Z", "2020-01-01Z").replace("2027-01-01Z", "2100-01-01Z")
    return query.replace("orderlane.", f"{ns.name}.")


def find_values(plan, key):
    """Yields each value of `key` at any depth of the JSON `plan`."""
    if isinstance(plan, dict):
        if key in plan:
            yield plan[key]
        plan = list(plan.values())
    if isinstance(plan, list):
        for child in plan:
            yield from find_values(child, key)


@on_each_query
def test_the_rows_equal_those_of_one_server(namespaces, query):
    rows, expected_rows = (
        [repr(tuple(row)) for row in ns.execute_sql(adapt_query(ns, query))] for ns in namespaces
    )

    assert bool(expected_rows) != ("AS difference" in query)
    assert Counter(rows) == Counter(expected_rows)


@pytest.mark.parametrize("view", VIEW_NAMES)
def test_each_column_alone_equals_that_of_one_server(namespaces, view):
    """Citus replaces a table that a query does not need with an empty subquery."""
    results = []
    for ns in namespaces:
        with ns.connect() as connection:
            columns = connection.execute(f"SELECT * FROM {view} LIMIT 0").description
            queries = (
                f"SELECT {expression} FROM {view}"
                for expression in ("count(*)", *(f'"{column.name}"' for column in columns))
            )
            results.append(
                {query: Counter(map(repr, connection.execute(query))) for query in queries}
            )

    assert results[0] == results[1]


@on_each_query
def test_the_coordinator_copies_no_table(namespaces, query):
    ns, _ = namespaces
    [(plan,)] = ns.execute_sql(f"EXPLAIN (FORMAT JSON) {adapt_query(ns, query)}")

    assert list(find_values(plan, "Remote Plan"))
    # The coordinator stores a subplan's result, which is small only if the nodes aggregate it.
    for remote_plan in find_values(list(find_values(plan, "Subplans")), "Remote Plan"):
        if list(find_values(remote_plan, "Relation Name")):
            assert next(find_values(remote_plan, "Node Type")) == "Aggregate"
