"""Producer, processor and database in three time zones store the same timestamps."""

import json
import sys
from datetime import UTC, datetime, timedelta, timezone

from orderlane.streams.kafka.reader import scan_partition
from tests.support.decisions import build_decision
from tests.support.fault_injection import read_decision_end_offsets
from tests.support.history import JSON_HEADERS, encode_as_json
from tests.support.subscribers import LANES

SUBMIT_PROGRAM = """
import json, sys
from orderlane.streams import Client

with Client() as client:
    client.submit_all(json.loads(sys.argv[1]))[-1].sent(90)
"""


def test_timestamps_are_independent_of_time_zones_and_recorded_at_is_the_append_time(ns, tmp_path):
    def run_in_zone(zone, *arguments, **options):
        # `zone` is a POSIX offset, so it works on a machine without tzdata.
        settings = {"TZ": zone, "ORDERLANE_HOME": str(tmp_path), "ORDERLANE_DATABASE": database}
        assert ns.start_process(*arguments, env=ns.environment | settings, **options).wait(90) == 0

    database = f"{ns.settings.database}?options=-c%20TimeZone%3DXYZ-05:45"
    start_time = datetime.now(UTC)
    backdated_time = (start_time - timedelta(days=365)).astimezone(timezone(timedelta(hours=2)))
    decisions = [
        build_decision("F-SUBMIT", "dated", LANES[0], at=backdated_time.isoformat()),
        build_decision("F-SUBMIT", "stamped", LANES[0]),
    ]
    run_in_zone(
        "XYZ-14", "-P", "-c", SUBMIT_PROGRAM, json.dumps(decisions), program=[sys.executable]
    )
    ns.produce(
        0, encode_as_json(build_decision("F-SUBMIT", "bare", LANES[0])), LANES[0], JSON_HEADERS
    )
    run_in_zone("XYZ+11", "process", "--until-idle")

    log = scan_partition(
        ns.settings, ns.settings.decisions_topic, 0, 1, read_decision_end_offsets(ns)[0]
    )
    epoch = datetime(1970, 1, 1, tzinfo=UTC)
    append_times = [
        epoch + timedelta(milliseconds=message.timestamp()[1]) for chunk in log for message in chunk
    ]
    explicit_time, client_time, raw_record_time = times = [
        outcome.at for outcome in ns.read_outcomes()
    ]
    assert (explicit_time, raw_record_time) == (backdated_time, append_times[2])
    assert start_time < client_time < append_times[1]
    assert ns.execute_sql("""
        SELECT e.at, o.created_at, f.recorded_at
        FROM operation_facts f JOIN order_events e USING (operation_id)
        JOIN orders o ON o.order_id = f.order_id ORDER BY f.kafka_offset
    """) == list(zip(times, times, append_times, strict=True))
    assert set(ns.execute_sql("SELECT at, recorded_at FROM ledger_entries")) == set(
        zip(times, append_times, strict=True)
    )
    ns.assert_consistent()
