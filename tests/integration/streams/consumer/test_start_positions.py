"""Covers a group's start position and the argument validation of `subscribe`."""

from datetime import UTC, datetime, timedelta, timezone

import pytest

from orderlane import streams
from orderlane.schemas.errors import InputError, OrderlaneError
from tests.support.fault_injection import (
    delete_records,
    publish_outcome_values,
    read_outcome_end_offsets,
)
from tests.support.subscribers import (
    build_submit_decisions,
    consume_all_outcomes,
    read_group_offsets,
)

pytestmark = pytest.mark.single_server


def generator_handler(outcome):
    yield


async def async_generator_handler(outcome):
    yield


def test_start_is_required_for_a_new_group_and_ignored_afterwards(ns):
    old_outcomes = ns.send_and_process(build_submit_decisions(2))

    with pytest.raises(InputError, match=r"'g' has no stored position.*earliest.*latest"):
        consume_all_outcomes(ns, start=None)
    assert not read_group_offsets(ns)
    assert consume_all_outcomes(ns, start="earliest") == old_outcomes

    for start in None, "latest", "earliest":
        new_outcomes = ns.send_and_process(build_submit_decisions(1, str(start)))
        assert consume_all_outcomes(ns, start=start) == new_outcomes


def test_latest_is_stored_by_a_first_run_that_receives_no_outcomes(ns):
    ns.send_and_process(build_submit_decisions(2))
    assert consume_all_outcomes(ns, start="latest") == []

    new_outcomes = ns.send_and_process(build_submit_decisions(2, "new"))

    assert consume_all_outcomes(ns, start="latest") == new_outcomes


def test_a_datetime_start_skips_earlier_outcomes(ns):
    old_outcomes = ns.send_and_process(build_submit_decisions(2))
    start_time = datetime.now(timezone(timedelta(hours=-9)))
    new_outcomes = ns.send_and_process(build_submit_decisions(2, "new"))

    assert consume_all_outcomes(ns, start=start_time) == new_outcomes
    assert len(
        consume_all_outcomes(ns, group="old", start=datetime(1960, 1, 1, tzinfo=UTC))
    ) == len(old_outcomes + new_outcomes)
    assert consume_all_outcomes(ns, group="future", start=start_time + timedelta(days=1)) == []


def test_outcomes_from_before_start_are_skipped_when_republished(ns):
    ns.send_and_process(build_submit_decisions(4))
    values = ns.read_outcome_values(0)
    publish_outcome_values(ns, 0, values[-4:-2])
    assert consume_all_outcomes(ns, start="latest") == []

    publish_outcome_values(ns, 0, values[-2:])
    new_outcomes = ns.send_and_process(build_submit_decisions(1, "new"))

    assert consume_all_outcomes(ns) == new_outcomes


def test_deleted_unhandled_outcomes_raise_an_error(ns):
    consume_all_outcomes(ns)
    ns.send_and_process(build_submit_decisions(3))
    delete_records(ns, ns.settings.outcomes_topic, 1, read_outcome_end_offsets(ns)[1] - 1)
    offset_before = read_group_offsets(ns)[1]

    with pytest.raises(OrderlaneError, match=r"partition 1 .* deleted before this group"):
        consume_all_outcomes(ns)

    assert read_group_offsets(ns)[1] == offset_before
    assert [
        outcome.order_id
        for outcome in consume_all_outcomes(ns, group="new")
        if outcome.partition == 1
    ] == ["o2"]


def test_an_unknown_namespace_is_rejected_and_not_created(empty_ns):
    with pytest.raises(OrderlaneError, match="orderlane init"):
        consume_all_outcomes(empty_ns)
    assert empty_ns.cluster.get_topics() == (None, None)


@pytest.mark.parametrize(
    ("invalid_argument", "cause"),
    [
        ({"group": "a b"}, "invalid group name"),
        ({"start": "beginning"}, "'earliest', 'latest' or a datetime"),
        ({"start": datetime(2026, 1, 1)}, "zone"),  # noqa: DTZ001
        ({"statuses": ["applied", "control"]}, "not .'control'"),
        ({"statuses": []}, "statuses must be one or more"),
        ({"handler": None}, "must be a function"),
        ({"handler": generator_handler}, "not a generator"),
        ({"handler": async_generator_handler}, "not a generator"),
    ],
)
def test_arguments_are_validated_before_connecting(empty_ns, invalid_argument, cause):
    arguments = {"group": "g", "handler": print, "start": "earliest", **invalid_argument}
    with pytest.raises(InputError, match=cause):
        streams.subscribe(**arguments, settings=empty_ns.settings)
