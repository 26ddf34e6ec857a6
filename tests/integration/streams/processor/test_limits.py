"""Tests on real servers that a value at each limit is stored and a larger value is rejected."""

import pytest

from orderlane import streams
from orderlane.schemas.errors import InputError, InvalidDecision
from tests.support.decisions import build_decision
from tests.support.limits import KIB_256, LIMITS, build_decision_of_size
from tests.support.rules import encode_avro_record, encode_json_record
from tests.support.wire import JSON

# The client sets `at` on a decision that lacks it, which would increase the encoded size.
TIMESTAMP_FIELDS = {"at": "2027-01-04T12:00:00Z"}


def generate_cases(encode):
    """Yields (field, valid decision, invalid decision). Distinct tenants avoid id conflicts."""
    for index, (field, create_decision, *values) in enumerate(LIMITS):
        yield field, *({"tenant": f"t{index}"} | create_decision(value) for value in values)
    sizes = {"in": KIB_256, "out": KIB_256 + 1}
    yield (
        "the decision",
        *(
            build_decision_of_size(size, encode, tenant=tenant, **TIMESTAMP_FIELDS)
            for tenant, size in sizes.items()
        ),
    )


def assert_accepted(outcomes):
    assert len(outcomes) == len(LIMITS) + 1
    assert not {outcome.reason for outcome in outcomes} & {"invalid", "order_exists", "internal"}
    assert not {outcome.status for outcome in outcomes} & {"dead_letter", "parked"}


def test_the_client_accepts_a_decision_at_each_limit_and_rejects_one_beyond_it(ns, tmp_path):
    with streams.Client(ns.settings, outbox=f"sqlite:///{tmp_path}/outbox.db") as client:
        for field, valid_decision, invalid_decision in generate_cases(encode_avro_record):
            client.submit(valid_decision)
            with pytest.raises(InvalidDecision) as exc_info:
                client.submit(invalid_decision)
            assert str(exc_info.value).startswith(f"{field} ")
    ns.process()

    assert_accepted(ns.read_outcomes())
    ns.assert_consistent()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("encode", "headers"), [(encode_avro_record, None), (encode_json_record, JSON)]
)
def test_a_raw_record_is_stored_at_each_limit_and_rejected_beyond_it(empty_ns, encode, headers):
    empty_ns.init(1)
    fields, valid_decisions, invalid_decisions = zip(*generate_cases(encode), strict=True)
    empty_ns.produce(0, map(encode, valid_decisions + invalid_decisions), headers=headers)
    empty_ns.process()

    outcomes = empty_ns.read_outcomes()
    assert_accepted(outcomes[: len(fields)])
    for field, outcome in zip(fields, outcomes[len(fields) :], strict=True):
        assert (outcome.reason, outcome.detail[: len(field)]) == ("invalid", field)
    empty_ns.assert_consistent()


@pytest.mark.slow
def test_256_raw_decisions_may_wait_for_one_order(empty_ns):
    empty_ns.init(1)
    empty_ns.produce(
        0, [encode_avro_record(build_decision("F-READY", wait_seconds=86_400)) for _ in range(257)]
    )
    empty_ns.process()

    assert [outcome.status for outcome in empty_ns.read_outcomes()] == ["waiting"] * 256 + [
        "rejected"
    ]


@pytest.mark.parametrize("count", [0, 4097])
def test_a_partition_count_out_of_range_is_rejected(empty_ns, count):
    with pytest.raises(InputError, match="1 to 4096"):
        empty_ns.init(count)
