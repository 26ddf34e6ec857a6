"""Each invalid record gets its own outcome, and the valid records around it are applied."""

from itertools import chain

from confluent_kafka import Producer

from tests.support.decisions import build_decision, find_lane_for_partition
from tests.support.deployment import wait_until
from tests.support.wire import HEADER, JSON, encode_as_avro, encode_as_json, encode_avro_long

LANE = find_lane_for_partition(0)


def build_submission(order_id="o", **fields):
    return build_decision("F-SUBMIT", order_id, **{"lane": LANE, **fields})


def process_between_valid_records(ns, records):
    """Processes each (value, headers) between two valid records and returns their outcomes."""
    # Compressed, a value can be far larger than the broker's limit.
    properties = {
        "compression.type": "zstd",
        "message.max.bytes": 10**8,
        "enable.idempotence": True,
    }
    producer = Producer({"bootstrap.servers": ns.settings.kafka, **properties})
    values = [
        (encode_as_avro(build_submission(f"good-{index}")), None)
        for index in range(len(records) + 1)
    ]
    for value, headers in [values[0], *chain.from_iterable(zip(records, values[1:], strict=True))]:
        producer.produce(ns.settings.decisions_topic, value, LANE, 0, headers=headers)
    assert producer.flush(60) == 0

    ns.process()

    outcomes = ns.read_outcomes()
    assert [outcome.status for outcome in outcomes[::2]] == ["applied"] * len(values)
    assert ns.execute_sql("SELECT count(*) FROM orders") == [(len(values),)]
    ns.assert_consistent()
    return outcomes[1::2]


def test_an_undecodable_value_is_one_dead_letter_that_keeps_its_bytes(ns):
    encoded_value = encode_as_avro(build_submission())
    # An edge ends in an empty metadata map and null details, one byte each.
    prefix_before_metadata = encode_as_avro(build_decision("F-READY", lane=LANE))[:-2]
    prefix_before_lines = encoded_value[: encoded_value.index(b"EUR") + 4]
    cases = [
        ("null_value", None, None),
        ("empty_value", b"", None),
        ("malformed_json", encode_as_json(build_submission())[:-1], None),
        ("unknown_encoding", b"\xff\x00\xfe", None),
        ("unknown_schema", HEADER[:2] + bytes(8) + encoded_value[10:], None),
        ("truncated", encoded_value[:5], None),
        ("truncated", HEADER, None),
        ("truncated", encoded_value[:-1], None),
        ("truncated", encoded_value[: len(encoded_value) // 2], None),
        ("trailing_bytes", encoded_value + b"\0", None),
        ("truncated", HEADER + encode_avro_long(2**62) + b"op", None),
        ("truncated", HEADER + encode_avro_long(-(2**63)) + encoded_value[10:], None),
        ("truncated", prefix_before_metadata + encode_avro_long(2**40), None),
        ("truncated", prefix_before_lines + encode_avro_long(2**40), None),
        ("too_large", encode_as_avro(build_submission(metadata={"note": "x" * 20_000_000})), None),
        ("malformed", HEADER + b"\x02\xff" + encoded_value[10:], None),
        ("malformed", prefix_before_metadata + b"\0" + encode_avro_long(7), None),
        ("malformed_json", encode_as_json(build_submission())[:-1], JSON),
        ("malformed_json", encoded_value, JSON),
        ("malformed_json", b"[]", JSON),
        ("malformed_json", b"[" * 200_000, JSON),
        ("malformed_json", b'{"\\u0000\\ud800": 1, "\\u0000\\ud800": 2}', JSON),
        ("no_lane", encode_as_avro(build_submission(lane="")), None),
        ("no_lane", encode_as_json(build_submission(lane=None)), JSON),
        (
            "wrong_partition",
            encode_as_avro(
                build_submission("\0", lane=find_lane_for_partition(1, prefix="\0" * 9999))
            ),
            None,
        ),
        ("no_operation_id", encode_as_json(build_submission(operation_id=None)), JSON),
    ]

    outcomes = process_between_valid_records(ns, [case[1:] for case in cases])

    assert [(outcome.status, outcome.reason) for outcome in outcomes] == [
        ("dead_letter", reason) for reason, _, _ in cases
    ]
    assert ns.execute_sql(
        "SELECT kafka_offset, reason, key, value FROM dead_letters ORDER BY 1"
    ) == [
        (outcome.offset, reason, LANE.encode(), value)
        for outcome, (reason, value, _) in zip(outcomes, cases, strict=True)
    ]


def test_a_value_beyond_a_limit_is_stored_as_a_rejection_that_names_the_field(ns):
    long_lane = find_lane_for_partition(0, prefix="l" * 10_000)
    line = {"sku": "ramen", "quantity": 1, "unit_price": 1}
    common_cases = [
        ("order_id", {"order_id": "a\0b"}),
        ("operation_id", {"operation_id": "a\0b"}),
        ("tenant", {"tenant": "a\0b"}),
        ("lane", {"lane": find_lane_for_partition(0, prefix="a\0b")}),
        ("action", {"action": "F-\0"}),
        ("metadata", {"metadata": {"note": "a\0b"}}),
        ("customer_id", {"customer_id": "a\0b"}),
        ("sku", {"lines": [{**line, "sku": "a\0b"}]}),
        ("order_id", {"order_id": "".join(chr(0x1F300 + index % 700) for index in range(10_000))}),
        ("operation_id", {"operation_id": "x" * 10_000}),
        ("lane", {"lane": long_lane}),
        ("merchant_id", {"merchant_id": "m" * 10_000}),
        ("tip", {"tip": 2**63 - 1}),
        ("tip", {"tip": -(2**63)}),
        ("unit_price", {"lines": [{**line, "unit_price": 2**63 - 1}]}),
        ("total", {"lines": [{**line, "quantity": 10**15, "unit_price": 10**15}]}),
        ("expected_version", {"expected_version": 2**63 - 1}),
        ("lines", {"lines": [{**line, "sku": str(index)} for index in range(501)]}),
        ("256 KiB", {"metadata": {"note": "x" * 300_000}}),
    ]
    avro_cases = [
        ("at is outside", {"at": 2**63 - 1}),
        ("at is outside", {"at": -(2**63)}),
        ("expires_at", {"expires_at": 253_402_300_800 * 10**6}),
        ("deadline", {"deadline": 2**62}),
    ]
    json_cases = [
        ("tip", {"tip": 2**64}),
        ("at is", {"at": "10000-01-01T00:00:00Z"}),
        ("at is outside", {"at": "9999-12-31T23:59:59-12:00"}),
        ("order_id", {"order_id": "\ud800"}),
        ("unknown field", {"\0\ud800": 1}),
    ]
    cases = [
        *(
            (name, encode_as_avro({**build_submission(), **fields}), None)
            for name, fields in common_cases + avro_cases
        ),
        *(
            (name, encode_as_json({**build_submission(), "tenant": "json", **fields}), JSON)
            for name, fields in common_cases + json_cases
        ),
    ]

    outcomes = process_between_valid_records(ns, [case[1:] for case in cases])

    for outcome, (name, _, _) in zip(outcomes, cases, strict=True):
        assert (outcome.status, outcome.reason, outcome.duplicate) == ("rejected", "invalid", False)
        assert name in outcome.detail
    facts = ns.execute_sql(
        "SELECT kafka_offset FROM operation_facts WHERE reason = 'invalid' ORDER BY 1"
    )
    assert facts == [(outcome.offset,) for outcome in outcomes]


def test_a_misrouted_record_is_a_dead_letter_and_does_not_consume_its_operation_id(ns):
    misrouted_decision = build_submission()
    ns.produce(1, [encode_as_avro(misrouted_decision)], LANE)
    ns.process()

    [dead_letter] = ns.read_outcomes()
    assert (dead_letter.status, dead_letter.reason, dead_letter.partition) == (
        "dead_letter",
        "wrong_partition",
        1,
    )
    assert "partition 0" in dead_letter.detail
    assert "murmur2" in dead_letter.detail
    assert ns.execute_sql("SELECT 1 FROM operation_facts") == []

    assert [
        (outcome.status, outcome.duplicate) for outcome in ns.send_and_process([misrouted_decision])
    ] == [("applied", False)]
    ns.assert_consistent()


def test_a_record_of_an_aborted_or_open_transaction_does_not_apply(ns):
    producer = Producer({"bootstrap.servers": ns.settings.kafka, "transactional.id": ns.name})
    producer.init_transactions(60)

    def begin_transaction(order_id):
        producer.begin_transaction()
        producer.produce(
            ns.settings.decisions_topic, encode_as_avro(build_submission(order_id)), LANE, 0
        )
        assert producer.flush(60) == 0

    begin_transaction("aborted")
    producer.abort_transaction(60)
    begin_transaction("committed")
    producer.commit_transaction(60)
    begin_transaction("open, then aborted")
    ns.process()
    assert [(partition.lag, partition.held_back) for partition in ns.get_status()] == [
        (0, 1),
        (0, 0),
    ]

    producer.abort_transaction(60)
    wait_until(lambda: not ns.get_status()[0].held_back)
    ns.process()

    assert [partition.lag for partition in ns.get_status()] == [0, 0]
    assert [outcome.order_id for outcome in ns.read_outcomes()] == ["committed"]
    assert ns.execute_sql("SELECT order_id FROM operation_facts") == [("committed",)]
    ns.assert_consistent()
