"""Records the fixture of a release: what it stores, and the view rows that it derives.

Run it with the release's interpreter, from the release's checkout, against a running local stack:

    PYTHONPATH=. .venv/bin/python tests/releases/record.py OUTPUT_DIRECTORY
"""

import base64
import json
import re
import sqlite3
import subprocess
import sys
import tempfile
import time
from compression import zstd
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from orderlane import streams
from orderlane.compose.packages import fetch_conda_environment
from orderlane.compose.postgres import POSTGRES_SPEC
from orderlane.compose.stack import LocalStack
from orderlane.streams.kafka.reader import scan_partition
from tests.support.decisions import (
    HAPPY_PATH,
    TERMS,
    build_decision,
    build_decisions,
    find_lane_for_partition,
    set_courier,
)
from tests.support.deployment import Deployment
from tests.support.fault_injection import commit_without_publishing
from tests.support.matrix.paths import build_lane_setup
from tests.support.matrix.row_corruption import corrupt_lanes, repair_corruption
from tests.support.matrix.transitions import CASES

WAIT_SECONDS = 20
JSON_HEADERS = [("content-type", b"application/json")]
LANE = find_lane_for_partition(0)


def send_transitions(ns):
    ns.send_and_process(build_lane_setup(CASES))


def send_refunds_and_duplicates(ns):
    delivery = [set_courier(lane=LANE), *build_decisions(HAPPY_PATH, "refunded", LANE)]
    refunds = [
        build_decision(
            "REFUND", "refunded", LANE, amount=amount, payer=payer, metadata={"note": "é"}
        )
        for amount, payer in [(100, "platform"), (200, "merchant"), (30, "courier"), (10**6, None)]
    ]
    conflict = refunds[0] | {"amount": 101}
    cancel = build_decision("F-CANCEL-C", "refunded", LANE, expected_version=1)
    imports = build_decisions(
        HAPPY_PATH[:2], "imported", LANE, tenant="acme", at="2020-02-29T12:00:00Z"
    )
    imports[0] |= {"historical": True, "payment_ref": "card-1", "promotion": "spring"}
    ns.send_and_process([*delivery, *refunds, delivery[1], refunds[1], conflict, cancel, *imports])


def send_waiting_operations(ns):
    early = build_decision("F-MERCHANT-ACCEPT", "early", LANE, wait_seconds=600)
    ns.send_and_process([early, early, build_decision("F-READY", "unknown", LANE, wait_seconds=1)])
    time.sleep(1.5)
    ns.send_and_process([build_decision("F-SUBMIT", "early", LANE)])


def send_parked_operations(ns):
    lanes = ["resumed", "overtaken", "parked"]
    ns.send_and_process([build_decision("F-SUBMIT", lane=lane) for lane in lanes])
    corrupt_lanes(ns, "evidence", lanes)
    actions = ["F-MERCHANT-ACCEPT", "F-PREPARE"]
    ns.send_and_process(
        [
            build_decision(action, lane=lane, operation_id=action)
            for lane in lanes
            for action in actions
        ]
    )
    repair_corruption(ns, "evidence", lanes)
    with ns.run_worker_thread():
        streams.resume("F-MERCHANT-ACCEPT", lane="resumed", settings=ns.settings)
    ns.send_and_process([build_decision("F-CANCEL-S", lane="overtaken")])


def send_unusual_values(ns):
    """Sends input whose meaning a later release may change, which must not alter these rows."""
    ns.send_and_process(
        [
            build_decision("F-SUBMIT", "future", LANE),
            build_decision("F-MERCHANT-ACCEPT", "future", LANE, at="2200-01-01T00:00:00Z"),
            build_decision("F-PREPARE", "future", LANE),
            build_decision("F-SUBMIT", "zero-at", LANE, at="0001-01-01T00:00:00Z"),
            build_decision("F-SUBMIT", "zero-deadline", LANE, deadline="1970-01-01T00:00:00Z"),
            build_decision("F-SUBMIT", "zero-expiry", LANE, expires_at="0001-01-01T00:00:00Z"),
        ]
    )
    # These are produced directly, because `send` would reject or normalize them.
    representations = [
        build_decision("F-SUBMIT", "currency", LANE, currency="EUE"),
        build_decision("F-FLY", "future", LANE),
        build_decision("F-SUBMIT", "json", LANE),
        build_decision("F-SUBMIT", "float", LANE, lines=[TERMS["lines"][0] | {"quantity": 1.0}]),
        build_decision("F-SUBMIT", "quoted", LANE, tip="100"),
        build_decision("F-SUBMIT", "zoned", LANE, at="2027-01-06T07:01:35+01:00[Europe/Berlin]"),
    ]
    decision = build_decision("F-SUBMIT", "wrapped", LANE)
    envelopes = [json.dumps(decision), {"specversion": "1.0", "id": "1", "data": decision}]
    key = LANE.encode()
    ns.produce(0, [json.dumps(value) for value in representations + envelopes], key, JSON_HEADERS)
    unlabelled_json = json.dumps(build_decision("F-SUBMIT", "unlabelled", LANE))
    ns.produce(0, [unlabelled_json, b"\xc3\x01\x00", b"\x01" + bytes(20), b"", None], key)
    ns.produce(1, [json.dumps(build_decision("F-SUBMIT", "misrouted", LANE))], key, JSON_HEADERS)
    ns.process()


def replace_lifecycle(ns, directory):
    def build_submission(order_id):
        return build_decision("F-SUBMIT", order_id, LANE, lifecycle="pickup")

    streams.init(lifecycle="pickup", settings=ns.settings)
    ns.send_and_process([build_submission("before-replacement")])
    path = directory / "pickup.toml"
    original_lifecycle = streams.lifecycles(settings=ns.settings)["pickup"]
    path.write_text(original_lifecycle.replace("seconds = 300", "seconds = 600"))
    streams.init(lifecycle=path, settings=ns.settings)
    ns.send_and_process([build_submission("after-replacement")])


def leave_unfinished_work(ns):
    """Leaves a waiting operation, unpublished outcomes and an unapplied record."""
    ns.send([build_decision("F-READY", "waiting", LANE, wait_seconds=WAIT_SECONDS)])
    commit_without_publishing(ns)
    ns.send([build_decision("F-SUBMIT", "backlog", LANE, at="2200-01-01T00:00:00Z")])


def fill_outbox(settings):
    """Stores one rejected row and two unsent rows, using a namespace that has no topics."""
    with streams.Client(settings, should_retry=lambda *_: False) as client:
        client.submit(build_decision("F-SUBMIT", "rejected", LANE))
    client = streams.Client(settings)
    client.submit_all(build_decisions(HAPPY_PATH[:2], "unsent", LANE))
    client.close(0)
    with streams.Outbox(settings) as outbox:
        rows = [*outbox.rejected(), *outbox.rows()]
    return [[row.sequence, row.phase, row.error, row.decision] for row in rows]


def dump_schema(ns, schema):
    """Returns a SQL dump that any supported PostgreSQL version loads without psql."""
    pg_dump = fetch_conda_environment(POSTGRES_SPEC) / "bin" / "pg_dump"
    options = "--no-owner", "--rows-per-insert=100", "--schema", f'"{schema}"'
    script = subprocess.check_output([pg_dump, "-d", ns.settings.database, *options], text=True)
    return re.sub(r"(?m)^(--|\\|SET transaction_timeout).*\n", "", script)


def dump_topic(ns, topic, partitions):
    def encode_base64(value):
        return None if value is None else base64.b64encode(value).decode()

    return [
        {
            "partition": partition,
            "timestamp": message.timestamp()[1],
            "key": encode_base64(message.key()),
            "value": encode_base64(message.value()),
            "headers": [[name, value.decode()] for name, value in message.headers() or ()],
        }
        for partition in partitions
        for chunk in scan_partition(
            ns.settings, topic, partition, 0, ns.cluster.get_end_offset(topic, partition)
        )
        for message in chunk
    ]


def dump_views(ns):
    with ns.connect() as connection:
        connection.execute("SET timezone = 'UTC'")
        views = connection.execute("SELECT viewname FROM pg_views WHERE schemaname = %s", [ns.name])
        return {
            view: [row for (row,) in connection.execute(f"SELECT to_json(v) FROM {view} v")]
            for (view,) in views.fetchall()
        }


def record_fixture(ns, directory):
    ns.init()
    send_transitions(ns)
    send_refunds_and_duplicates(ns)
    send_waiting_operations(ns)
    send_parked_operations(ns)
    send_unusual_values(ns)
    replace_lifecycle(ns, directory)
    leave_unfinished_work(ns)
    topics = {"decisions": ns.partitions, "outcomes": ns.partitions, "lifecycles": [0]}
    fixture = {
        "topics": {
            name: dump_topic(ns, f"{ns.name}.{name}", partitions)
            for name, partitions in topics.items()
        },
        "database": dump_schema(ns, ns.name),
        "views": dump_views(ns),
    }
    time.sleep(WAIT_SECONDS)
    ns.process()
    fixture["views_after_processing"] = dump_views(ns)

    offline_settings = replace(ns.settings, namespace=f"{ns.name}_offline")
    path = directory / "outbox.sqlite"
    rows = fill_outbox(replace(offline_settings, outbox=f"sqlite:///{path}"))
    with closing(sqlite3.connect(path)) as connection:
        fixture["sqlite_outbox"] = {"script": "\n".join(connection.iterdump()), "rows": rows}
    rows = fill_outbox(replace(offline_settings, outbox=offline_settings.database))
    script = dump_schema(ns, f"{offline_settings.namespace}.outbox")
    fixture["postgresql_outbox"] = {"script": script, "rows": rows}
    return fixture


def main(output_directory):
    output_directory.mkdir(parents=True, exist_ok=True)
    with Deployment(LocalStack()) as ns, tempfile.TemporaryDirectory() as directory:
        for name, content in record_fixture(ns, Path(directory)).items():
            text = re.sub(f"{ns.name}(_offline)?", "frozen_namespace", json.dumps(content))
            (output_directory / f"{name}.json.zst").write_bytes(zstd.compress(text.encode(), 19))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
