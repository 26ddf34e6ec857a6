"""Logs are written to stderr as text or as JSON."""

import json
import os
import re
import socket
import struct
import subprocess
import sys
from datetime import datetime

from tests.support.decisions import build_decision, find_lane_for_partition
from tests.support.fault_injection import delete_records

CONTROL_CHARACTER_TEXT = "crème\x1b[2J\r\u202e\nforged"
LOGGING_PROGRAM = f"""
import logging, threading, warnings
from orderlane.streams.runtime.logs import log_to_stderr

def fail():
    raise ValueError({CONTROL_CHARACTER_TEXT!r})

log_to_stderr(logging.INFO)
logging.getLogger("orderlane").info("order %s", {CONTROL_CHARACTER_TEXT!r})
logging.getLogger("library").info("verbose message")
warnings.warn("a library's warning")
thread = threading.Thread(target=fail)
thread.start()
thread.join()
fail()
"""
REPEATED_LOG_PROGRAM = """
import logging, time
from orderlane.streams.runtime.logs import log_to_stderr

log_to_stderr(logging.INFO, has_timestamps=False)
for name, at in ("aiokafka", 100), ("aiokafka.fetcher", 101), ("orderlane", 102), ("aiokafka", 111):
    time.monotonic = lambda: at
    for node in 1, 2, 1:  # The wall clock jumps between entries, and must not matter.
        fields = {"name": name, "created": node * 3600, "levelno": 40, "msg": "%d", "args": (node,)}
        logging.getLogger(name).handle(logging.makeLogRecord(fields))
raise SystemExit(1)
"""


def capture_stderr_lines(log_format, script=LOGGING_PROGRAM):
    environment = os.environ | {"ORDERLANE_LOG_FORMAT": log_format, "PYTHONUTF8": "1"}
    result = subprocess.run([sys.executable, "-Pc", script], env=environment, capture_output=True)
    assert result.returncode == 1
    return result.stderr.decode().split("\n")[:-1]


def test_text_logs_escape_control_characters_and_newlines():
    lines = capture_stderr_lines("text")

    assert lines[0].endswith(r"INFO order crème\x1b[2J\r\u202e\nforged")
    assert all(line.isprintable() for line in lines)
    entries = [line for line in lines if not line.startswith("  ")]
    levels = [re.fullmatch(r"[-\d]+ [:,\d]+ \[\d+\] (\w+) .*", line)[1] for line in entries]
    assert levels == ["INFO", "WARNING", "CRITICAL", "CRITICAL"]


def test_warnings_and_uncaught_errors_are_json_too():
    entries = [json.loads(line) for line in capture_stderr_lines("json")]

    assert [entry["level"] for entry in entries] == ["info", "warning", "critical", "critical"]
    assert entries[0]["message"] == f"order {CONTROL_CHARACTER_TEXT}"
    assert all(
        entry["traceback"].endswith(f"ValueError: {CONTROL_CHARACTER_TEXT}")
        for entry in entries[2:]
    )


def test_repeated_aiokafka_messages_are_rate_limited():
    assert capture_stderr_lines("text", REPEATED_LOG_PROGRAM) == [*"12", *"121", *"12"]


def test_every_line_is_json_including_child_logs_and_the_final_error(ns):
    ns.process()
    ns.send([build_decision("F-SUBMIT", name, find_lane_for_partition(1)) for name in "ab"])
    delete_records(ns, ns.settings.decisions_topic, 1, 2)

    flags = "--workers", "2", "--partitions", "0-1", "--until-idle", "--log-format", "json"
    result = ns.run_command("process", *flags)

    entries = [json.loads(line) for line in result.stderr.splitlines()]
    assert (result.returncode, result.stdout) == (1, "")
    assert all(datetime.fromisoformat(entry["time"]).tzinfo for entry in entries)
    *other_entries, last = entries
    assert (last["level"], last["logger"]) == ("error", "orderlane")
    assert "a worker exited with status 1" in last["message"]
    assert any(
        "1 is halted" in entry["message"] and entry["pid"] != last["pid"] for entry in other_entries
    )


def test_a_scraper_that_disconnects_causes_no_output(ns, endpoint, capfd):
    with ns.run_worker_thread(metrics_port=endpoint.port):
        assert endpoint.get("/").status == 404
        with socket.create_connection(("127.0.0.1", endpoint.port)) as connection:
            connection.sendall(b"GET /met")
            assert endpoint.get("/metrics").status == 200
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        endpoint.wait_for_health("idle")

    assert capfd.readouterr().err == ""
