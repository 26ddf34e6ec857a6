"""The dispatch benchmark and examples/dispatch_cost.py, on an instance solved by hand."""

from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from benchmarks.mdrp.report import Result, generate_report, solve_instance
from benchmarks.mdrp.simulation import METHODS
from examples import dispatch_cost

INSTANCE_FILES = {
    "instance_parameters": ["speed pickup dropoff", "100 4 4"],
    "restaurants": ["restaurant x y", "r1 0 0"],
    "couriers": ["courier x y on_time off_time", "far 3000 0 0 55", "near 500 0 0 55"],
    "orders": [
        "order x y placement_time restaurant ready_time",
        "first 0 1000 1 r1 20",
        "bundled 0 1100 6 r1 20",
        "queued 0 200 21 r1 50",
        "after-shifts 0 200 45 r1 56",
    ],
}


def test_example_cost_bundles_orders_and_queues_a_trip_within_the_shift(tmp_path):
    for name, lines in INSTANCE_FILES.items():
        (tmp_path / f"{name}.txt").write_text("\n".join(lines).replace(" ", "\t"))

    result = solve_instance(tmp_path, METHODS["example cost"], tmp_path)

    def read_rows(name):
        return (tmp_path / f"solution_info_{name}.txt").read_text().splitlines()[1:]

    assert result == Result(click_to_door_minutes=35, undelivered_count=1, order_count=4)
    assert read_rows("assignments") == ["6 20 near first bundled", "35 54 near queued"]
    assert read_rows("orders") == [
        "first 1 20 20 34 near",
        "bundled 6 20 20 39 near",
        "queued 21 50 54 60 near",
    ]
    assert read_rows("couriers") == [
        "near 5 0 r1",
        "near 22 r1 first",
        "near 36 first bundled",
        "near 41 bundled r1",
        "near 56 r1 queued",
    ]


def test_example_cost_uses_the_time_of_the_round(monkeypatch):
    end_at = datetime(2020, 1, 1, tzinfo=UTC)
    shifts = {"c": dispatch_cost.Shift((0, 0), end_at)}
    store = dispatch_cost.Store({"m": (0, 0)}, {"o": (0, 0)}, shifts)
    monkeypatch.setattr(dispatch_cost, "store", store)

    def compute_cost_at(now):
        order = SimpleNamespace(order_id="o", merchant_id="m", ready_at=None, now=now)
        return dispatch_cost.compute_cost(order, SimpleNamespace(courier_id="c", orders=()))

    assert compute_cost_at(end_at - 60 * dispatch_cost.MINUTE) == pytest.approx(6.8)
    assert compute_cost_at(end_at) is None


def test_directory_without_instances_is_rejected(tmp_path):
    with pytest.raises(SystemExit, match="contains no public_instances/0"):
        list(generate_report(tmp_path, [0], tmp_path, None))
