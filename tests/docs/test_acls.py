"""Runs `serve`, `forward` and the console with only the Kafka ACLs of production.md."""

import json
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
from confluent_kafka.admin import (
    AclBinding,
    AclOperation,
    AclPermissionType,
    ResourcePatternType,
    ResourceType,
)

from orderlane import streams
from orderlane.compose.kafka import Kafka
from orderlane.compose.ports import HOST
from orderlane.compose.stack import LocalStack
from orderlane.schemas.errors import OrderlaneError
from orderlane.streams.admin.services import ServiceReader, read_subscriber_groups
from orderlane.streams.api import presence
from orderlane.streams.kafka.cluster import Cluster
from tests.support.api import run_api_thread
from tests.support.console import extract_text, run_console_server
from tests.support.decisions import build_decision
from tests.support.deployment import wait_until
from tests.support.manual import read_doc_page, split_doc_sections
from tests.support.sinks import (
    SECRET,
    Receiver,
    read_topic_messages,
    run_forward_thread,
    wait_for_sinks,
    write_sinks,
)
from tests.support.subscribers import consume_all_outcomes, delete_subscriber_group

pytestmark = pytest.mark.slow

PASSWORD = "password"
SECTION = split_doc_sections(read_doc_page("docs/how-to/production.md"))["Kafka ACLs"]


class AuthorizingKafka(Kafka):
    """The first listener's clients are superusers. A SASL user has only its ACLs."""

    port_count = 3

    def write_config(self, config_file, ports, data_directory):
        self.sasl_address = f"{HOST}:{ports[2]}"
        listeners = f"PLAINTEXT://{HOST}:{ports[0]},SASL_PLAINTEXT://{self.sasl_address}"
        self.settings = {
            "listeners": f"{listeners},CONTROLLER://{HOST}:{ports[1]}",
            "advertised.listeners": listeners,
            "listener.security.protocol.map": (
                "PLAINTEXT:PLAINTEXT,SASL_PLAINTEXT:SASL_PLAINTEXT,CONTROLLER:PLAINTEXT"
            ),
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:ANONYMOUS",
            "sasl.enabled.mechanisms": "PLAIN",
            "listener.name.sasl_plaintext.plain.sasl.jaas.config": (
                "org.apache.kafka.common.security.plain.PlainLoginModule required "
                f'user_serve="{PASSWORD}" user_forward="{PASSWORD}" '
                f'user_console="{PASSWORD}";'
            ),
        }
        super().write_config(config_file, ports[:2], data_directory)


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    stack = LocalStack(tmp_path_factory.mktemp("acls") / "home")
    stack.kafka = AuthorizingKafka(stack.home, {})
    try:
        stack.up()
        yield stack
    finally:
        stack.down()


def parse_tables(ns):
    text = SECTION.replace("<ns>", ns.name).replace("`", "")
    return [
        [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()]
        for table in re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE)
    ]


def parse_topic_operations(ns, command):
    """Returns the operations on each topic, from the row of `command` in the ACL table."""
    [header, *rows], _ = parse_tables(ns)
    [row] = [row for row in rows if command in row[0].split(", ")]
    return {
        topic: re.findall(r"\w+", cell) for topic, cell in zip(header[1:4], row[1:4], strict=True)
    }


def create_principal(ns, directory, user, topic_operations, group_operations):
    """Grants the operations to `user`, and returns settings that connect as `user`."""
    bindings = [
        AclBinding(
            *(resource_type, name, ResourcePatternType.LITERAL, f"User:{user}", "*"),
            AclOperation[re.sub(r"\B(?=[A-Z])", "_", operation).upper()],
            AclPermissionType.ALLOW,
        )
        for resource_type, operations_by_name in (
            (ResourceType.TOPIC, topic_operations),
            (ResourceType.GROUP, group_operations | {f"{ns.name}.processor": ["Describe"]}),
        )
        for name, operations in operations_by_name.items()
        for operation in operations
    ]
    for future in ns.cluster.admin.create_acls(bindings).values():
        future.result()
    config_file = directory / "kafka.properties"
    config_file.write_text(
        "security.protocol=SASL_PLAINTEXT\nsasl.mechanism=PLAIN\n"
        f"sasl.username={user}\nsasl.password={PASSWORD}\n"
    )
    settings = replace(ns.settings, kafka=ns.servers.kafka.sasl_address, kafka_config=config_file)
    with pytest.raises(OrderlaneError, match="denies access"):
        Cluster(settings).find_topic("unlisted")
    return settings


def test_serve_submits_and_resumes_an_event_stream_with_the_documented_acls(empty_ns, tmp_path):
    ns = empty_ns
    streams.init(1, lifecycle="delivery", settings=ns.settings)
    settings = create_principal(ns, tmp_path, "serve", parse_topic_operations(ns, "serve"), {})

    with ns.run_worker_thread(partitions=[0]), run_api_thread(ns, settings=settings) as api:

        def read_first_field(name, **parameters):
            parameters["access_token"] = api.create_token()
            with api.http.stream("GET", "/v1/events", params=parameters) as stream:
                line = next(line for line in stream.iter_lines() if line.startswith(f"{name}: "))
            return line.removeprefix(f"{name}: ")

        event_id = read_first_field("id")
        response = api.submit(build_decision("F-SUBMIT"), headers={"Prefer": "wait=60"})

        assert response.status_code == 200
        assert json.loads(read_first_field("data", last_event_id=event_id)) == response.json()
        assert api.get("/healthz").status_code == 200


def grant_group_access(ns, user, name, pattern_type, operation):
    resource = ResourceType.GROUP, name, pattern_type
    binding = AclBinding(*resource, f"User:{user}", "*", operation, AclPermissionType.ALLOW)
    ns.cluster.admin.create_acls([binding])[binding].result()


def test_the_api_runs_with_an_unknown_state_until_it_may_read_its_group(
    ns, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr(presence, "RETRY_SECONDS", 0.5)
    settings = create_principal(ns, tmp_path, "serve", parse_topic_operations(ns, "serve"), {})
    reader = ServiceReader(ns.cluster)

    with run_api_thread(ns, settings=settings) as api:
        wait_until(lambda: f"cannot join group {ns.name}.api" in caplog.text)
        assert api.get("/healthz").status_code == 200
        assert [service.state for service in reader.read_report().services] == ["unknown"]

        grant_group_access(
            ns, "serve", f"{ns.name}.api", ResourcePatternType.LITERAL, AclOperation.READ
        )
        wait_until(lambda: reader.read_report().services[0].state == "running")


def test_the_console_reports_each_acl_that_hides_a_service(ns, tmp_path):
    ns.send_and_process([build_decision("F-SUBMIT")])
    consume_all_outcomes(ns)
    topic_operations = parse_topic_operations(ns, "console")
    settings = create_principal(ns, tmp_path, "console", topic_operations, {})
    options = {"kafka": settings.kafka, "kafka_config": settings.kafka_config}

    with ns.run_worker_thread(), run_console_server(ns, **options) as console:
        text = extract_text(console.wait_for_text(f"groups with the prefix {ns.name}."))
        assert "Policies unknown API unknown Subscribers unknown Sinks unknown" in text
        assert f"denies access to topic {ns.name}.subscribers" in text
        assert "Healthy" not in text

        create_principal(ns, tmp_path, "console", {f"{ns.name}.subscribers": ["Read"]}, {})
        delete_subscriber_group(ns)
        with pytest.raises(OrderlaneError, match=f"denies access to group {ns.name}.subscriber"):
            read_subscriber_groups(Cluster(settings))

        grant_group_access(
            ns, "console", f"{ns.name}.", ResourcePatternType.PREFIXED, AclOperation.DESCRIBE
        )
        console.wait_for_text("Healthy")
        console.wait_for_text("computed from its position backup", "/services")


def test_forward_delivers_and_resends_with_the_documented_acls(ns, tmp_path, monkeypatch):
    monkeypatch.setenv("SINK_SECRET", SECRET)
    topic = f"{ns.name}-events"
    _, [_, _, *rows] = parse_tables(ns)
    topic_operations = parse_topic_operations(ns, "forward") | {
        name.replace("Each sink's topic", topic): cell.split(", ") for name, cell in rows
    }
    group_operations = {f"{ns.name}.subscriber.sink.{name}": ["Read"] for name in ("hook", "copy")}
    settings = create_principal(ns, tmp_path, "forward", topic_operations, group_operations)
    ns.send_and_process([build_decision("F-SUBMIT")])

    with Receiver(lambda _: 400) as receiver:
        webhook = {"url": receiver.url, "set_aside_seconds": 1}
        path = write_sinks(tmp_path, hook=webhook, copy={"topic": topic, "action": "F-SUBMIT"})
        # The first run creates the topics, and the second checks their settings.
        for _ in range(2):
            with run_forward_thread(SimpleNamespace(settings=settings), path):
                wait_for_sinks(ns, "hook", "copy")
        receiver.respond = lambda _: 204
        result = streams.resend_failed_events(path, "all", settings=settings)

    assert (
        len(result.delivered) == len(receiver.accepted) == len(read_topic_messages(ns, topic)) == 1
    )
    assert streams.list_failed_events(path, settings=settings) == []
