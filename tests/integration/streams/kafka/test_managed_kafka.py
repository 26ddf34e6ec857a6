"""A broker with a create-topic policy and ACLs, as managed services have."""

import subprocess
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
from confluent_kafka.admin import (
    AclBinding,
    AclOperation,
    AclPermissionType,
    ResourcePatternType,
    ResourceType,
)

from orderlane.compose import kafka
from orderlane.compose.packages import fetch_java_home, fetch_maven_jars
from orderlane.compose.stack import LocalStack
from orderlane.schemas.errors import OrderlaneError
from orderlane.streams.kafka.cluster import Cluster
from tests.support.console import run_console_server
from tests.support.decisions import build_decision
from tests.support.deployment import wait_until
from tests.support.subscribers import consume_all_outcomes
from tests.support.topic_config import alter_config, read_config, read_replica_counts

pytestmark = pytest.mark.slow

BROKER_PROPERTIES = {
    "create.topic.policy.class.name": "ProviderPolicy",
    "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
    "allow.everyone.if.no.acl.found": "true",
}


@pytest.fixture(scope="module")
def servers(start_stack, tmp_path_factory):
    """Overrides the shared stack with a stack whose broker has the policy and an authorizer."""
    directory, jars = tmp_path_factory.mktemp("managed"), fetch_maven_jars(*kafka.KAFKA)
    source = Path(__file__).with_name("ProviderPolicy.java")
    options = "-proc:none", "-cp", ":".join(map(str, jars)), "-d", directory
    subprocess.run([fetch_java_home() / "bin" / "javac", *options, source], check=True)
    stack = LocalStack(directory / "home", kafka_properties=BROKER_PROPERTIES)
    with patch.object(kafka, "fetch_maven_jars", return_value=[*jars, directory]):
        return start_stack(stack)


def enable_policy_rule(ns, rule):
    ns.name += f"-{rule}"
    ns.settings = replace(ns.settings, namespace=ns.name)
    ns.cluster = Cluster(ns.settings)


def allow_operations(ns, *operations):
    """The broker's allow-all default does not apply to a resource that has an ACL."""
    resource = ResourceType.TOPIC, ns.name, ResourcePatternType.PREFIXED
    rules = [
        AclBinding(*resource, "User:ANONYMOUS", "*", operation, AclPermissionType.ALLOW)
        for operation in operations
    ]
    for future in ns.cluster.admin.create_acls(rules).values():
        future.result()


def test_subscribe_starts_where_small_segments_are_rejected(ns):
    ns.send_and_process([build_decision("F-SUBMIT")])

    assert [outcome.status for outcome in consume_all_outcomes(ns)] == ["applied"]
    assert read_config(ns, f"{ns.name}.subscribers")["cleanup.policy"] == "compact"


def test_only_the_rejected_optional_settings_are_omitted(empty_ns, caplog):
    enable_policy_rule(ns := empty_ns, "strict")

    ns.init()
    ns.send_and_process([build_decision("F-SUBMIT")])

    assert [outcome.status for outcome in consume_all_outcomes(ns)] == ["applied"]
    config = read_config(ns, ns.settings.decisions_topic)
    assert (config["retention.ms"], config["compression.type"]) == ("-1", "producer")
    assert (
        f"{ns.name}.decisions without compression.type=lz4, flush.messages=1, "
        "which Kafka rejects: a setting is read-only"
    ) in caplog.text


def test_a_required_setting_is_never_omitted(empty_ns):
    enable_policy_rule(empty_ns, "finite")

    with pytest.raises(OrderlaneError, match="infinite retention is not in your plan"):
        empty_ns.init()

    assert read_replica_counts(empty_ns) == {}


def test_the_console_reports_the_acl_required_to_check_retention(ns):
    ns.process()
    alter_config(ns, ns.settings.outcomes_topic, "retention.ms", "604800000")
    ns.execute_sql("UPDATE partitions SET lease_owner = 'peer', lease_expires = now() + '1 hour'")
    allow_operations(ns, AclOperation.DESCRIBE)
    wait_until(lambda: getattr(ns.get_status()[0], "topic_errors", None) is None)

    with run_console_server(ns) as console:
        page = console.wait_for_text("grant this principal DescribeConfigs")
        assert "Healthy" not in page and "peer" in page
        allow_operations(ns, AclOperation.DESCRIBE_CONFIGS)
        console.wait_for_text("expires records by age")
