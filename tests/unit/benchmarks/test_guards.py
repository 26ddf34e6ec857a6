"""The `guards` variation evaluates its guards, and the workload passes them."""

from benchmarks.guards import add_attributes, build_guarded_lifecycle
from benchmarks.workload import Workload
from orderlane.streams.testing import Engine


def test_only_the_pickups_of_alcohol_fail_without_the_age_check(tmp_path):
    path = tmp_path / "guarded.toml"
    path.write_text(build_guarded_lifecycle())
    workload = Workload(orders=20, open_orders=5, lanes=1, merchants=2, couriers=2)
    decisions = list(add_attributes(workload.generate_decisions()))
    checked_engine, unchecked_engine = Engine([path]), Engine([path])

    checked_engine.submit_all(decisions)
    unchecked_engine.submit_all(
        decision | {"attributes": {}} if decision["action"] == "F-PICKUP" else decision
        for decision in decisions
    )

    assert {outcome.status for outcome in checked_engine.outcomes} == {"applied"}
    assert [
        outcome.action for outcome in unchecked_engine.outcomes if outcome.reason == "guard_failed"
    ] == ["F-PICKUP"] * 2
