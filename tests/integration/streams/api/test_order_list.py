"""The order list: its order, its paging, the rows that it reads, and who may list what."""

import random
from itertools import combinations

import pytest

from orderlane.projector.queries import order_list
from orderlane.projector.queries.order_list import (
    OrderFilter,
    create_start_positions,
    read_order_page,
)
from orderlane.projector.queries.orders import find_order, read_order_contents
from orderlane.streams.kafka.clients import get_lane_partition
from orderlane.streams.projection import create_database_handle
from tests.support.api import run_api_thread
from tests.support.decisions import (
    HAPPY_PATH,
    build_decision,
    find_lane_for_partition,
    set_courier,
)
from tests.support.deployment import Deployment

PARTITION_COUNT = 3
LANES = [
    find_lane_for_partition(partition_id, PARTITION_COUNT, prefix)
    for partition_id, prefix in ((0, "a"), (0, "b"), (1, "c"))
]
TENANTS = ("default", "other")
ORDER_COUNT = 900
FILTER_VALUES = {
    "tenant": "default",
    "lane": LANES[0],
    "merchant_id": "m0",
    "courier_id": "c0",
    "customer_id": "u0",
    "payment_ref": "p0",
    "state": "ready",
    "active": True,
}
_ORDERS = """
    SELECT o.*, f.recorded_at FROM order_rows o JOIN fact_rows f USING (order_key, kafka_partition)
    WHERE event_version = 1 ORDER BY order_key DESC
"""
_ROWS_READ = """
    SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class
    WHERE relnamespace = CAST(current_schema AS regnamespace)
"""


def generate_order(generator, index):
    scope = {"lane": generator.choice(LANES), "tenant": generator.choice(TENANTS)}
    parties = {"merchant_id": f"m{generator.randrange(3)}", "customer_id": f"u{index % 50}"}
    # `at` decreases, so that a list in the order of `created_at` would fail the tests.
    fields = {"payment_ref": f"p{index % 100}", "at": f"{2020 - index // 100}-01-01T00:00:00Z"}
    yield build_decision("F-SUBMIT", f"o{index}", **scope, **parties, **fields)
    allocated = HAPPY_PATH[1:5]
    scripts = (
        [],
        ["F-CANCEL-C"],
        [*allocated, "ALLOCATE"],
        [*allocated, "F-CANCEL-S"],
        HAPPY_PATH[1:],
    )
    for action in generator.choice(scripts):
        courier = {"courier_id": f"c{generator.randrange(2)}"} if action == "ALLOCATE" else {}
        yield build_decision(action, f"o{index}", **scope, **courier)


@pytest.fixture(scope="module")
def api(servers):
    generator = random.Random(19)
    with Deployment(servers) as ns:
        ns.init(PARTITION_COUNT)
        ns.send(
            set_courier(courier_id=name, lane=lane, tenant=tenant)
            for name in ("c0", "c1")
            for lane in LANES
            for tenant in TENANTS
        )
        # Separate sends give the partitions' orders interleaved append times.
        for start in range(0, ORDER_COUNT, 300):
            indexes = range(start, start + 300)
            ns.send(item for index in indexes for item in generate_order(generator, index))
        ns.process()
        ns.execute_sql("VACUUM open_order_rows")  # Dead index entries would count as rows read.
        with run_api_thread(ns) as api:
            yield api


@pytest.fixture
def connection(api):
    with (
        create_database_handle(api.ns.settings) as database,
        database.snapshot(by_key=True) as snapshot,
    ):
        yield snapshot


def select_orders(rows, conditions):
    """Returns the matching rows, by append time and then in log order, newest first."""
    matches = [row for row in rows if conditions.items() <= row._asdict().items()]
    return sorted(matches, key=lambda row: (row.recorded_at, row.order_key), reverse=True)


def get_start_positions(conditions):
    lane = conditions.get("lane")
    partition_ids = [get_lane_partition(lane, PARTITION_COUNT)] if lane else range(PARTITION_COUNT)
    return create_start_positions(partition_ids)


def read_all_keys(connection, conditions, limit):
    keys, positions = [], get_start_positions(conditions)
    while positions:
        orders, positions = read_order_page(connection, OrderFilter(**conditions), positions, limit)
        assert len(orders) <= limit
        keys += [order.order_key for order in orders]
    return keys


def read_all_ids(api, token=None, **parameters):
    order_ids, page = [], api.get("/v1/orders", token, **parameters).json()
    while True:
        order_ids += [item["order_id"] for item in page["items"]]
        if not page["next_cursor"]:
            return order_ids
        page = api.get("/v1/orders", token, **parameters, cursor=page["next_cursor"]).json()


def test_pages_have_each_matching_order_once_and_newest_first(api, connection, monkeypatch):
    rows, generator = api.ns.execute_sql(_ORDERS), random.Random(7)
    name_lists = [[name] for name in FILTER_VALUES]
    name_lists += [generator.sample(list(FILTER_VALUES), index % 5) for index in range(25)]
    for names in name_lists:
        sample = generator.choice([row for row in rows if row.courier_id])
        conditions = {name: getattr(sample, name) for name in names}
        expected_keys = [row.order_key for row in select_orders(rows, conditions)]
        monkeypatch.setattr(order_list, "MAX_SCANNED_ORDERS", generator.choice([150, 400, 20_000]))
        limit = generator.randint(1, 3) + len(expected_keys) // 5
        assert read_all_keys(connection, conditions, limit) == expected_keys, conditions


@pytest.mark.single_server
@pytest.mark.parametrize("statistics", ["absent", pytest.param("current", marks=pytest.mark.slow)])
def test_every_filter_reads_a_bounded_number_of_rows(api, statistics, monkeypatch, request):
    if statistics == "current":
        api.ns.execute_sql("ANALYZE order_rows, open_order_rows, allocation_rows, fact_rows")
    connection = request.getfixturevalue("connection")
    monkeypatch.setattr(order_list, "MAX_SCANNED_ORDERS", 12)
    for size in range(len(FILTER_VALUES) + 1):
        for names in combinations(FILTER_VALUES, size):
            conditions = {name: FILTER_VALUES[name] for name in names}
            before = connection.exec_driver_sql(_ROWS_READ).scalar()
            read_order_page(
                connection, OrderFilter(**conditions), get_start_positions(conditions), 2
            )
            row_count = connection.exec_driver_sql(_ROWS_READ).scalar() - before
            # Each party has about 100 index entries or more in each lane.
            assert 0 < row_count < 75, names


@pytest.mark.single_server
def test_one_order_is_read_through_indexes_with_a_cached_plan_too(api, connection):
    # PostgreSQL considers a generic plan from the sixth execution on.
    for row in api.ns.execute_sql(_ORDERS)[:10]:
        before = connection.exec_driver_sql(_ROWS_READ).scalar()
        read_order_contents(connection, find_order(connection, row.tenant, row.lane, row.order_id))
        assert 0 < connection.exec_driver_sql(_ROWS_READ).scalar() - before < 100


def test_a_clock_that_steps_back_neither_skips_nor_repeats_an_order(api):
    rows = api.ns.execute_sql(_ORDERS)
    with create_database_handle(api.ns.settings) as database, database.transaction() as connection:
        savepoint = connection.begin_nested()
        statement = "UPDATE fact_rows SET recorded_at = hashint8(order_key) WHERE event_version = 1"
        connection.exec_driver_sql(statement)
        keys = read_all_keys(connection, {}, 97)
        savepoint.rollback()
    assert sorted(keys, reverse=True) == [row.order_key for row in rows]


def test_each_caller_lists_its_own_orders(api):
    rows, lane = api.ns.execute_sql(_ORDERS), LANES[0]
    for role, subject, claims, parameters in (
        ("service", None, {}, {}),
        ("reader", None, {"tenant": "other"}, {"merchant_id": "m1", "active": False}),
        ("reader", None, {"lane": lane}, {"state": "settled"}),
        ("merchant", "m0", {"lane": lane}, {}),
        ("merchant", "m0", {"lane": lane}, {"state": "ready", "courier_id": "c1"}),
        ("courier", "c0", {"lane": lane}, {"lane": lane, "courier_id": "c0"}),
        ("customer", "u0", {"lane": lane}, {}),
    ):
        conditions = {"tenant": "default"} | claims | parameters
        conditions |= {f"{role}_id": subject} if subject else {}
        expected_ids = [row.order_id for row in select_orders(rows, conditions)]
        token, limit = api.create_token(role, subject, **claims), len(expected_ids) // 3 + 1
        assert expected_ids
        assert read_all_ids(api, token, **parameters, limit=limit) == expected_ids
        [item] = api.get("/v1/orders", token, **parameters, limit=1).json()["items"]
        order = api.get(f"/v1/lanes/{item['lane']}/orders/{item['order_id']}", token).json()
        assert item.items() < order.items()


def test_forbidden_filters_and_foreign_cursors_are_rejected(api):
    merchant, other = (api.create_token("merchant", name, lane=LANES[0]) for name in ("m0", "m1"))
    cursor = api.get("/v1/orders", merchant, limit=1).json()["next_cursor"]
    assert api.get("/v1/orders", merchant, cursor=cursor).status_code == 200
    altered_cursor = ("B" if cursor[0] == "A" else "A") + cursor[1:]
    for token, parameters, expected_status, expected_text in (
        (merchant, {"customer_id": "u0"}, 403, "customer_id"),
        (api.create_token("courier", "c0"), {"payment_ref": "p0"}, 403, "payment_ref"),
        (merchant, {"merchant_id": "m1"}, 404, "merchant"),
        (merchant, {"lane": LANES[1]}, 404, "lane"),
        (merchant, {"state": "redy"}, 400, "ready"),
        (merchant, {"limit": 201}, 400, "limit"),
        (merchant, {"cursor": cursor, "active": True}, 400, "cursor"),
        (other, {"cursor": cursor}, 400, "cursor"),
        *((merchant, {"cursor": text}, 400, "cursor") for text in (altered_cursor, "A", "AA", "ü")),
    ):
        response = api.get("/v1/orders", token, **parameters)
        assert response.status_code == expected_status, parameters
        assert expected_text in response.json()["detail"]


def test_changes_between_pages_neither_skip_nor_repeat_an_order(api):
    expected_ids = read_all_ids(api, active=True, limit=200)
    page = api.get("/v1/orders", active=True, limit=20).json()
    first = page["items"][0]
    decisions = [build_decision("F-SUBMIT", "later", lane) for lane in LANES]
    api.ns.send([*decisions, build_decision("F-CANCEL-S", first["order_id"], first["lane"])])
    api.ns.process()
    page = api.get("/v1/orders", active=True, limit=200, cursor=page["next_cursor"]).json()
    assert [item["order_id"] for item in page["items"]] == expected_ids[20:]
    assert read_all_ids(api, active=True, limit=200) == ["later"] * 3 + expected_ids[1:]
