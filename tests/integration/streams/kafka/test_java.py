"""A Java service that was written from the docs alone sends decisions and reads outcomes."""

import json
import subprocess
from importlib.resources import files
from pathlib import Path
from urllib.parse import quote

import msgspec
import pytest

from orderlane.compose.packages import fetch_java_home, fetch_maven_jars
from orderlane.schemas.times import to_micros

pytestmark = pytest.mark.single_server

JARS = (
    "org.apache.kafka:kafka-clients:4.4.0",
    "org.apache.avro:avro:1.12.2",
    "org.slf4j:slf4j-simple:1.7.36",
)
# The lane names cover every length modulo 4 and bytes above 127, where murmur2 ports often have
# bugs.
LANES = ["mitte", "soho", "Köln-1", "東京", "a", "são paulo 🍜", "kreuzberg", "nord"]
NOON_MICROS = 1_714_564_800_000_000


def run_java_client(ns):
    command = [
        *(fetch_java_home() / "bin" / "java", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData"),
        "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
        *(
            "-cp",
            ":".join(map(str, fetch_maven_jars(*JARS))),
            Path(__file__).with_name("Shop.java"),
        ),
        *(ns.settings.kafka, ns.name, files("orderlane.schemas") / "avro", *map(quote, LANES)),
    ]
    with ns.run_worker_thread():
        result = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=180)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_java_sends_decisions_in_both_encodings_and_reads_their_outcomes(empty_ns):
    ns = empty_ns
    ns.init(12)

    java_records = run_java_client(ns)

    for lane in LANES:
        outcomes = [
            java_record["outcome"] for java_record in java_records if java_record["key"] == lane
        ]
        assert [
            (outcome["operation_id"], outcome["status"], outcome["duplicate"], outcome["at"])
            for outcome in outcomes[:4]
        ] == [
            ("submit", "applied", False, NOON_MICROS + 123),
            ("submit", "applied", True, NOON_MICROS + 123),
            ("accept", "applied", False, NOON_MICROS + 1_000_000),
            ("accept", "applied", True, NOON_MICROS + 1_000_000),
        ]
        assert (outcomes[0]["total"], outcomes[0]["metadata"]) == (1450, {"from": "java"})
        assert (outcomes[4]["status"], outcomes[4]["winner"]) == ("stale", "accept")
    assert {
        java_record["partition"] for java_record in java_records if java_record["key"] == "mitte"
    } == {3}
    python_outcomes = {
        (outcome.partition, outcome.sequence): outcome for outcome in ns.read_outcomes()
    }
    for java_record in java_records:
        python_outcome = python_outcomes.pop(
            (java_record["partition"], java_record["outcome"]["sequence"])
        )
        fields = msgspec.to_builtins(python_outcome)
        del fields["namespace"]  # The wire format has no namespace field.
        for name in "at", "posted_at":
            fields[name] = fields[name] and to_micros(getattr(python_outcome, name))
        for line in fields["lines"] or ():
            line |= {"name": None, "options": None}  # msgspec omits a line's defaults.
        assert java_record["outcome"] == fields
    assert not python_outcomes
