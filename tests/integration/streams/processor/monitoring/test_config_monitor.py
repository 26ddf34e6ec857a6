"""`process` reports server settings that change while it runs."""

import logging

import pytest
import typer

from orderlane.cli.commands import namespaces
from orderlane.streams.kafka.cluster import Cluster
from tests.support.console import extract_text, find_elements, run_console_server
from tests.support.decisions import build_decision
from tests.support.deployment import wait_until
from tests.support.processors import Processor
from tests.support.subscribers import consume_all_outcomes
from tests.support.topic_config import alter_config, read_config


@pytest.mark.parametrize(
    ("suffix", "setting", "value"),
    [
        ("decisions", "retention.ms", "604800000"),
        ("outcomes", "cleanup.policy", "compact"),
        pytest.param("outcomes", "retention.bytes", "1000000000", marks=pytest.mark.slow),
    ],
)
def test_retention_or_compaction_is_reported_everywhere_until_it_is_reverted(
    ns, endpoint, caplog, suffix, setting, value
):
    topic = f"{ns.name}.{suffix}"
    original_value = read_config(ns, topic)[setting]
    with ns.run_worker_thread(metrics_port=endpoint.port), run_console_server(ns) as console:
        console.wait_for_text("Healthy")

        alter_config(ns, topic, setting, value)

        with pytest.raises(typer.Exit) as exit_info:
            namespaces.status(ns.settings)
        assert exit_info.value.exit_code == 1 and f"set {setting}={original_value}" in caplog.text
        series = wait_until(lambda: endpoint.read_metric("topic_misconfigured", "topic", "setting"))
        assert series == {(topic, setting): 1}
        page = console.wait_for_text(f"{setting}={value}")
        assert topic in extract_text(find_elements(page, "p", 'class="message \\w+"(?=>)')[0])
        assert "Healthy" not in page

        alter_config(ns, topic, setting, original_value)

        wait_until(lambda: not endpoint.read_metric("topic_misconfigured"))
        console.wait_for_text("Healthy")
        namespaces.status(ns.settings)


def test_a_problem_is_logged_once_without_a_metrics_port(ns, caplog):
    caplog.set_level(logging.INFO, "orderlane")
    topic = ns.settings.decisions_topic
    with ns.run_worker_thread():
        ns.wait_until_idle()
        alter_config(ns, topic, "retention.ms", "604800000")
        wait_until(lambda: "expires records by age" in caplog.text)
        ns.send([build_decision("F-SUBMIT")], wait=True)
        alter_config(ns, topic, "retention.ms", "-1")
        wait_until(lambda: "is valid again" in caplog.text)

    assert [record.levelname for record in caplog.records if "by age" in record.getMessage()] == [
        "ERROR"
    ]


@pytest.mark.slow
def test_a_process_with_child_workers_logs_retention_at_the_default_interval(ns):
    processor = Processor(ns, "--workers", "2")
    processor.wait_for_log("owns partitions")

    alter_config(ns, ns.settings.outcomes_topic, "retention.ms", "604800000")

    processor.wait_for_log("expires records by age")


@pytest.mark.single_server
def test_process_logs_and_exports_each_durability_warning(ns, endpoint, caplog, monkeypatch):
    ns.send_and_process([build_decision("F-SUBMIT")])
    consume_all_outcomes(ns)
    topics = [*ns.cluster.topic_names, subscribers := f"{ns.name}.subscribers"]
    alter_config(ns, subscribers, "cleanup.policy", "delete")
    monkeypatch.setattr(Cluster, "get_broker_hosts", lambda _: ["kafka"])
    expected = {(topic, "replication.factor"): 1 for topic in topics}
    expected[subscribers, "retention.ms"] = 1

    def read_warnings():
        return endpoint.read_metric("durability_warning", "resource", "setting")

    with ns.run_worker_thread(metrics_port=endpoint.port):
        assert read_warnings() == expected
        try:
            ns.execute_sql("ALTER SYSTEM SET fsync = off")
            ns.execute_sql("SELECT pg_reload_conf()")
            wait_until(lambda: read_warnings() == expected | {("postgresql", "fsync"): 1})
        finally:
            ns.execute_sql("ALTER SYSTEM RESET fsync")
            ns.execute_sql("SELECT pg_reload_conf()")
        wait_until(lambda: read_warnings() == expected)

    assert caplog.text.count("has a replication factor of 1") == len(topics)
    assert caplog.text.count("PostgreSQL has fsync=off") == 1
