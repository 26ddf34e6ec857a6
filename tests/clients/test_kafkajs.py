"""Stock KafkaJS reads the JSON topic of `orderlane forward`."""

import json
from pathlib import Path

from tests.support.decisions import HAPPY_PATH, build_decision
from tests.support.node import create_node_project, run_node_program
from tests.support.sinks import run_forward_thread, write_sinks

LANES = "mitte", "центр"


def test_kafkajs_reads_each_applied_outcome_in_its_lane_s_order(ns, tmp_path):
    actions = HAPPY_PATH[:4]
    outcomes = ns.send_and_process(
        [build_decision(action, "o", lane) for lane in LANES for action in actions]
    )
    topic = f"{ns.name}.json"
    script = Path(__file__).with_name("read_topic.js")
    create_node_project(tmp_path, [script], ["kafkajs"])

    with run_forward_thread(ns, write_sinks(tmp_path, warehouse={"topic": topic})):
        arguments = ns.settings.kafka, topic, str(len(outcomes))
        output = run_node_program("node", script.name, *arguments, cwd=tmp_path, timeout=90)

    messages = [json.loads(line) for line in output.splitlines()]
    assert {message["contentType"] for message in messages} == {"application/cloudevents+json"}
    for lane in LANES:
        events = [message["event"] for message in messages if message["key"] == lane]
        assert [event["data"]["action"] for event in events] == actions
        expected_ids = [outcome.idempotency_key for outcome in outcomes if outcome.lane == lane]
        assert [event["id"] for event in events] == expected_ids
