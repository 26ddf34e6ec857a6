"""Tests every Kafka client against a broker that requires TLS and authentication."""

import secrets
import shutil
import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from subprocess import PIPE
from threading import Event
from urllib.request import urlopen

import pytest
import trustme
import typer
from cryptography import x509

from orderlane import streams
from orderlane.cli.console.server import serve_console
from orderlane.cli.main import app
from orderlane.compose.stack import LocalStack
from orderlane.schemas.errors import AccessError, InputError, NotKnownYet, UnavailableError
from orderlane.streams.kafka.cluster import Cluster
from orderlane.streams.kafka.reader import scan_partition
from orderlane.streams.kafka.writer import LogWriter
from orderlane.streams.policies.credentials import create_faust_credentials
from tests.support import token_callback
from tests.support.api import SECRET, run_api_thread
from tests.support.command_line import assert_command_fails, format_json_lines, run_cli_commands
from tests.support.decisions import MERCHANT_ACTIONS, build_decision, build_decisions
from tests.support.deployment import Deployment, wait_until
from tests.support.history import park_decisions
from tests.support.lifecycles import install_lifecycle_text
from tests.support.policies.lifecycles import PARCEL
from tests.support.policies.workers import Worker
from tests.support.processors import Processor
from tests.support.secured import (
    PASSWORD,
    PLAIN_PASSWORD,
    USER,
    SecuredKafka,
    create_keystore,
    create_revocation_list,
    encode_pkcs8_key,
)
from tests.support.sinks import read_topic_messages, run_forward_thread, write_sinks
from tests.support.subscribers import consume_all_outcomes

pytestmark = pytest.mark.single_server

KAFKA_COMMANDS = [
    "init",
    "send - --wait",
    "process --workers 2 --until-idle",
    "status",
    "tail --no-follow",
    "outbox --send",
    "verify --ready",
    "replay",
    "rebuild",
    "resume --all",
    "cleanup --tenant default --all --yes",
    "payouts --tenant default --through now --yes",
    "dead-letters --resend",
    "skip --partition 0 --yes",
    "adopt --yes",
    "lifecycle show food --in-force",
    "services",
    "trim --from checkpoints --keep 1d --yes",
    "archive --to archive --older-than 0s --yes",
    "erase --tenant default --customer u --all-lanes --yes",
]
POLICY_COMMANDS = [
    "policies --timers --dispatch --settle",
    "simulate --lifecycle parcel --duration 0 --policies",
]
SERVICE_COMMANDS = ["serve --port 0", "forward {sinks_file}"]
DATABASE_ONLY_COMMANDS = [
    "show o",
    "pending",
    "watermark --tenant default",
    "checkpoint --to checkpoints",
]
# A statement that cannot reach Kafka is provisional, and does not fail.
OPTIONAL_KAFKA_COMMANDS = ["statement"]
SERVER_COMMANDS = ["console"]
LOCAL_STACK_COMMANDS = ["demo", "up", "down"]
OFFLINE_COMMANDS = ["token"]
TLS_PROPERTIES = "security.protocol=SSL\nssl.ca.location=ca.pem\n"


@pytest.fixture(scope="module")
def secured_stack(start_stack, tmp_path_factory):
    stack = LocalStack(tmp_path_factory.mktemp("secured") / "home")
    stack.kafka = SecuredKafka(stack.home)
    start_stack(stack).kafka.add_scram_user()
    return stack


@pytest.fixture
def write_config(secured_stack, tmp_path):
    """Returns a function that writes the properties in `base`, then overrides in `lines`."""
    secured_stack.kafka.authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    trustme.CA().cert_pem.write_to_path(tmp_path / "untrusted.pem")
    valid_properties = (
        "security.protocol=SASL_SSL\nssl.ca.location=ca.pem\nsasl.mechanism=SCRAM-SHA-512\n"
        f"sasl.username={USER}\nsasl.password={PASSWORD}\n"
    )

    def write(name, lines="", base=valid_properties):
        (tmp_path / name).write_text(base + lines, encoding="utf-8")
        return str(tmp_path / name)

    return write


@pytest.fixture
def ns(secured_stack, write_config, tmp_path, monkeypatch):
    monkeypatch.setenv("ORDERLANE_KAFKA_CONFIG", write_config("valid"))
    monkeypatch.setenv("ORDERLANE_HOME", str(tmp_path))
    with Deployment(secured_stack) as deployment:
        deployment.init()
        yield deployment


@pytest.fixture
def invalid_settings(ns, write_config):
    """Returns (settings, expected error text) for a wrong password, CA and hostname."""
    misnamed_address = ns.servers.kafka.addresses["MISNAMED"]
    return [
        (
            replace(ns.settings, kafka_config=write_config("a", "sasl.password=s3cret")),
            "Authentication",
        ),
        (
            replace(ns.settings, kafka_config=write_config("b", "ssl.ca.location=untrusted.pem")),
            "certif",
        ),
        (replace(ns.settings, kafka=misnamed_address), "certif"),
    ]


def write_client_certificate(kafka, directory):
    leaf = kafka.authority.issue_cert("shop.invalid")
    leaf.cert_chain_pems[0].write_to_path(directory / "shop.pem")
    (directory / "shop.key").write_bytes(encode_pkcs8_key(leaf, "s3cret"))
    return "ssl.certificate.location=shop.pem\nssl.key.location=shop.key\nssl.key.password=s3cret"


def submit_without_sending(settings, submitted_decision):
    client = streams.Client(settings)
    client.submit(submitted_decision)
    assert client.close(0) == 1


def test_every_command_is_either_tested_here_or_known_not_to_connect():
    known_commands = (
        KAFKA_COMMANDS
        + POLICY_COMMANDS
        + SERVER_COMMANDS
        + SERVICE_COMMANDS
        + OFFLINE_COMMANDS
        + DATABASE_ONLY_COMMANDS
        + OPTIONAL_KAFKA_COMMANDS
        + LOCAL_STACK_COMMANDS
    )
    command_names = [command.split()[0] for command in known_commands]

    assert sorted(command_names) == sorted(typer.main.get_command(app).commands)


@pytest.mark.slow
def test_the_console_connects_or_shows_the_access_error(ns, invalid_settings):
    def fetch_overview(settings, expected_text):
        with serve_console(settings, "127.0.0.1", 0, None) as url:
            return wait_until(
                lambda: expected_text in (page := urlopen(url).read().decode()) and page
            )

    assert "unowned" in fetch_overview(ns.settings, "No processor owns any partition")
    assert "s3cret" not in fetch_overview(*invalid_settings[0])


@pytest.mark.slow
def test_every_command_authenticates(ns, invalid_settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second, third = build_decisions(MERCHANT_ACTIONS[:3])
    ns.send_and_process([first, build_decision("F-SUBMIT", "other")])
    park_decisions(ns, [build_decision("F-MERCHANT-ACCEPT", "other")])
    submit_without_sending(invalid_settings[0][0], second)
    results = {}

    def run_commands(*names):
        commands = [command.split() for command in KAFKA_COMMANDS if command.split()[0] in names]
        command_results = run_cli_commands(ns, commands, format_json_lines([third]))
        results.update(zip((command[0] for command in commands), command_results, strict=True))

    run_commands("init", "outbox")
    run_commands("process")
    with ns.run_worker_thread():
        run_commands("send", "resume", "dead-letters")
        run_commands("cleanup", "payouts")
        ns.wait_until_idle()
        for _ in range(2):
            streams.checkpoint("checkpoints", settings=ns.settings)
        run_commands("trim", "erase")
        run_commands("archive", "services")
        ns.wait_until_idle()
    run_commands("status", "tail", "verify", "replay", "rebuild", "skip", "adopt", "lifecycle")

    assert len(results) == len(KAFKA_COMMANDS)
    assert not any("s3cret" in result.stdout + result.stderr for result in results.values())
    assert all(action in results["tail"].stdout for action in MERCHANT_ACTIONS[:3])
    # skip and adopt query Kafka, then exit with 1 because there is nothing to repair.
    assert_command_fails(results.pop("skip"), 1, "no deleted records")
    assert_command_fails(results.pop("adopt"), 1, "no new topic to adopt")
    assert [result for result in results.values() if result.returncode] == []
    assert sorted(outcome.status for outcome in ns.read_outcomes()) == [*["applied"] * 7, "parked"]


@pytest.mark.parametrize(
    "case_index",
    [0, pytest.param(1, marks=pytest.mark.slow), pytest.param(2, marks=pytest.mark.slow)],
    ids=["password", "authority", "host"],
)
@pytest.mark.slow
def test_every_kafka_command_reports_an_access_error_without_secrets(
    ns, invalid_settings, tmp_path, monkeypatch, case_index
):
    monkeypatch.setenv("ORDERLANE_API_SECRET", SECRET)
    monkeypatch.chdir(tmp_path)
    sinks_file = write_sinks(tmp_path, copy={"topic": f"{ns.name}-events"})
    settings, cause = invalid_settings[case_index]
    ns.send_and_process([build_decision("F-SUBMIT")])
    park_decisions(ns, [build_decision("F-MERCHANT-ACCEPT")])
    flags = ["--kafka", settings.kafka, "--kafka-config", settings.kafka_config]
    commands = [
        [*command.format(sinks_file=sinks_file).split(), *flags]
        for command in KAFKA_COMMANDS + POLICY_COMMANDS + SERVICE_COMMANDS + DATABASE_ONLY_COMMANDS
    ]

    results = run_cli_commands(
        ns, commands, format_json_lines([build_decision("F-MERCHANT-ACCEPT")])
    )

    for result in results[: -len(DATABASE_ONLY_COMMANDS)]:
        assert result.returncode == 1, result
        assert cause in result.stderr and "ORDERLANE_KAFKA_CONFIG" in result.stderr, result
        assert "Traceback" not in result.stderr and "s3cret" not in result.stdout + result.stderr
    assert [result for result in results[-len(DATABASE_ONLY_COMMANDS) :] if result.returncode] == []


@pytest.mark.slow
def test_the_policies_complete_a_simulation(ns, tmp_path):
    policies, simulate = (command.split() for command in POLICY_COMMANDS)
    worker = Worker(ns, tmp_path, *policies[1:])
    install_lifecycle_text(ns, PARCEL, tmp_path)

    with ns.run_worker_thread():
        worker.wait_until(lambda: worker.partitions)
        result = ns.run_command(*simulate)

    assert (result.returncode, worker.terminate()) == (0, 0), (result, worker.log)
    assert all(edge in result.stdout for edge in ("X-BOX", "X-HAND", "X-PAYOUT")), result
    assert "not covered" not in result.stdout
    assert "s3cret" not in worker.log + result.stdout + result.stderr


@pytest.mark.parametrize(
    "mechanism",
    [
        "scram",
        *(pytest.param(mechanism, marks=pytest.mark.slow) for mechanism in ("plain", "mutual")),
    ],
)
@pytest.mark.slow
def test_faust_is_assigned_partitions_with_each_mechanism(ns, write_config, tmp_path, mechanism):
    kafka = ns.servers.kafka
    files = {
        "scram": write_config("scram"),
        "plain": write_config("plain", f"sasl.mechanism=PLAIN\nsasl.password={PLAIN_PASSWORD}"),
        "mutual": write_config("mutual", write_client_certificate(kafka, tmp_path), TLS_PROPERTIES),
    }
    address = kafka.addresses["MUTUAL" if mechanism == "mutual" else "SECURED"]

    worker = Worker(
        ns, tmp_path, "--timers", "--kafka", address, "--kafka-config", files[mechanism]
    )

    worker.wait_until(lambda: worker.partitions)
    assert worker.terminate() == 0 and "s3cret" not in worker.log


def test_the_policies_report_the_property_of_an_invalid_tls_file(ns, write_config, tmp_path):
    (tmp_path / "invalid.pem").write_text("s3cret")
    for lines, name in (
        (write_client_certificate(ns.servers.kafka, tmp_path) + "-wrong", "ssl.key.password"),
        ("ssl.ca.location=invalid.pem", "ssl.ca.location"),
        ("ssl.ca.pem=s3cret-ö", "ssl.ca.pem"),
    ):
        settings = replace(ns.settings, kafka_config=write_config("unloadable", lines))
        with pytest.raises(InputError, match=name) as exc_info:
            streams.Policies(timers=True, settings=settings)
        assert "s3cret" not in str(exc_info.value)


def test_client_subscribe_and_tail_authenticate(ns):
    stop, received_outcomes = Event(), []
    tail = ns.start_process("tail", "--from", "earliest", stdout=PIPE, text=True)

    with ns.run_worker_thread(partitions=None), streams.Client(ns.settings) as client:
        outcome = client.submit(build_decision("F-SUBMIT")).outcome(90)
        representation = repr((client, ns.settings, vars(client)))
    streams.subscribe(
        "kitchen",
        lambda received_outcome: (received_outcomes.append(received_outcome), stop.set()),
        start="earliest",
        stop=stop,
        settings=ns.settings,
    )

    assert (outcome.status, received_outcomes) == ("applied", [outcome])
    assert any(outcome.operation_id in line for line in tail.stdout)
    assert "s3cret" not in representation


@pytest.mark.slow
def test_serve_and_forward_authenticate(ns, tmp_path):
    topic = f"{ns.name}-events"
    sinks_file = write_sinks(tmp_path, copy={"topic": topic})

    with ns.run_worker_thread(), run_api_thread(ns) as api, run_forward_thread(ns, sinks_file):
        response = api.submit(build_decision("F-SUBMIT"), headers={"Prefer": "wait=60"})
        assert response.status_code == 200
        wait_until(lambda: read_topic_messages(ns, topic))


def test_an_access_error_interrupts_a_blocking_call(ns, invalid_settings, tmp_path, caplog):
    for index, (settings, cause) in enumerate(invalid_settings):
        client = streams.Client(replace(settings, home=tmp_path / str(index)))
        with pytest.raises(NotKnownYet, match=cause) as wait_error:
            client.submit(build_decision("F-SUBMIT")).outcome(3600)
        assert client.close(0) == 1
        with pytest.raises(AccessError, match=cause) as subscribe_error:
            streams.subscribe("kitchen", print, start="earliest", settings=settings)
        with pytest.raises(AccessError, match=cause) as read_error:
            next(scan_partition(settings, settings.decisions_topic, 0, 0, 1))

        assert (
            "s3cret"
            not in repr((wait_error.value, subscribe_error.value, read_error.value)) + caplog.text
        )


def test_a_client_uses_a_corrected_password_without_a_restart(ns, write_config):
    path = write_config("rotated", "sasl.password=s3cret")

    with streams.Client(replace(ns.settings, kafka_config=path)) as client:
        receipt = client.submit(build_decision("F-SUBMIT"))
        with pytest.raises(NotKnownYet):
            receipt.sent(3600)
        shutil.move(write_config("corrected"), path)
        wait_until(lambda: client.flush(1) == 0)
    ns.process()

    assert [outcome.status for outcome in ns.read_outcomes()] == ["applied"]


def test_a_java_properties_file_connects_and_can_set_bootstrap_servers(ns, write_config):
    text = (
        f"\ufeffbootstrap.servers = {ns.settings.kafka}\r\nsecurity.protocol = SASL_SSL\r\n"
        "ssl.truststore.type = PEM\r\nssl.truststore.location = ca.pem\r\n"
        "ssl.endpoint.identification.algorithm = HTTPS\r\nclient.dns.lookup = use_all_dns_ips\r\n"
        "sasl.mechanism = PLAIN\r\nsasl.jaas.config = PlainLoginModule required \\\r\n"
        f'  username="{USER}" \\\r\n  password="{PLAIN_PASSWORD}";\r\n'
    )
    settings = replace(ns.settings, kafka=None, kafka_config=write_config("java", base=text))

    assert Cluster(settings).get_cluster_id() == ns.cluster.get_cluster_id()


def test_a_client_certificate_authenticates_without_a_password(ns, write_config, tmp_path):
    kafka = ns.servers.kafka
    certificate_lines = write_client_certificate(kafka, tmp_path)

    def get_cluster_id(lines):
        path = write_config("mutual", lines, TLS_PROPERTIES)
        return Cluster(
            replace(ns.settings, kafka=kafka.addresses["MUTUAL"], kafka_config=path)
        ).get_cluster_id()

    assert get_cluster_id(certificate_lines) == ns.cluster.get_cluster_id()
    with pytest.raises(AccessError):
        get_cluster_id("")
    with pytest.raises(InputError, match=r"ssl\.key\.location") as exc_info:
        get_cluster_id(certificate_lines + "-wrong")
    assert "s3cret" not in str(exc_info.value)


def test_missing_tls_or_sasl_raises_an_error_that_names_the_config_variable(ns, write_config):
    def get_error_message(name, text):
        with pytest.raises(UnavailableError) as exc_info:
            Cluster(replace(ns.settings, kafka_config=write_config(name, base=text))).get_topics()
        return str(exc_info.value)

    files = {"none": "", "tls": TLS_PROPERTIES}
    with ThreadPoolExecutor() as pool:
        errors = list(pool.map(get_error_message, files, files.values()))

    assert all("ORDERLANE_KAFKA_CONFIG" in message for message in errors), errors


@pytest.mark.slow
def test_the_policies_accept_a_private_ca_that_fails_strict_verification(
    ns, write_config, tmp_path
):
    kafka = ns.servers.kafka
    kafka.legacy_authority.cert_pem.write_to_path(tmp_path / "legacy.pem")
    address, path = (
        kafka.addresses["LEGACY"],
        write_config("legacy", "ssl.ca.location=legacy.pem", TLS_PROPERTIES),
    )
    with pytest.raises(ssl.SSLCertVerificationError, match="key usage"):
        read_certificate(address, ssl.create_default_context(cafile=tmp_path / "legacy.pem"))
    read_certificate(
        address, create_faust_credentials(replace(ns.settings, kafka_config=path)).context
    )

    worker = Worker(ns, tmp_path, "--timers", "--kafka", address, "--kafka-config", path)

    worker.wait_until(lambda: worker.partitions)


def read_certificate(address, context):
    host, port = address.split(":")
    with (
        socket.create_connection((host, int(port)), 60) as connection,
        context.wrap_socket(connection, server_hostname=host) as tls,
    ):
        return x509.load_der_x509_certificate(tls.getpeercert(binary_form=True))


def test_the_policies_still_reject_a_wrong_ca_a_wrong_host_and_a_revoked_certificate(
    ns, write_config, tmp_path
):
    kafka = ns.servers.kafka

    def connect(listener, lines=""):
        settings = replace(ns.settings, kafka_config=write_config("tls", lines, TLS_PROPERTIES))
        return read_certificate(
            kafka.addresses[listener], create_faust_credentials(settings).context
        )

    serial_number = connect("SECURED").serial_number
    for name, revoked_serials in ("empty.crl", []), ("revoked.crl", [serial_number]):
        (tmp_path / name).write_bytes(create_revocation_list(kafka.authority, revoked_serials))

    connect("SECURED", "ssl.crl.location=empty.crl")
    for listener, lines, cause in (
        ("LEGACY", "", "issuer"),
        ("MISNAMED", "", "mismatch"),
        ("SECURED", "ssl.crl.location=revoked.crl", "revoked"),
    ):
        with pytest.raises(ssl.SSLCertVerificationError, match=cause):
            connect(listener, lines)


@pytest.mark.slow
@pytest.mark.parametrize("key_format", ["keystore", "inline"])
def test_the_policies_read_each_client_key_format_of_librdkafka(
    ns, write_config, tmp_path, key_format
):
    kafka = ns.servers.kafka
    leaf = kafka.authority.issue_cert("shop.invalid")
    (tmp_path / "shop.p12").write_bytes(create_keystore(leaf, "s3cret"))
    certificate, key = (
        pem.decode().replace("\n", r"\n")
        for pem in (leaf.cert_chain_pems[0].bytes(), encode_pkcs8_key(leaf))
    )
    lines = {
        "keystore": "ssl.keystore.location=shop.p12\nssl.keystore.password=s3cret",
        "inline": f"ssl.certificate.pem={certificate}\nssl.key.pem={key}",
    }
    path = write_config("mutual", lines[key_format], TLS_PROPERTIES)

    flags = "--kafka", kafka.addresses["MUTUAL"], "--kafka-config", path
    worker = Worker(ns, tmp_path, "--timers", *flags)

    worker.wait_until(lambda: worker.partitions)


@pytest.fixture
def use_oauth(ns, write_config, tmp_path, monkeypatch):
    """Points `ns` at the OAUTH listener. The callback's module is beside the properties file."""
    module = f"tokens_{secrets.token_hex(4)}"
    shutil.copy(token_callback.__file__, tmp_path / f"{module}.py")

    def switch_listener(lifetime_seconds=3600, function="issue_token"):
        lines = (
            "security.protocol=SASL_SSL\nsasl.mechanism=OAUTHBEARER\n"
            f"oauth_cb={module}:{function}\nsasl.oauthbearer.config={lifetime_seconds}"
        )
        monkeypatch.setenv(
            "ORDERLANE_KAFKA_CONFIG", path := write_config("oauth", lines, TLS_PROPERTIES)
        )
        address = ns.servers.kafka.addresses["OAUTH"]
        ns.settings = replace(ns.settings, kafka=address, kafka_config=path)

    return switch_listener


@pytest.mark.slow
def test_every_program_authenticates_with_the_token_callback(ns, use_oauth, tmp_path):
    use_oauth()
    ns.init()
    processor = Processor(ns, "--workers", "2", "--partitions", "0-1")
    policies = Worker(ns, tmp_path, "--timers")

    with streams.Client(ns.settings) as client:
        outcome = client.submit(build_decision("F-SUBMIT")).outcome(90)
    assert consume_all_outcomes(ns) == [outcome]
    policies.wait_until(lambda: policies.partitions)
    ns.wait_until_idle()

    assert (processor.terminate(), policies.terminate()) == (0, 0)
    # Five processes call the token callback: the test process, the policies, the processor and its
    # two workers.
    assert len(set((tmp_path / "calls").read_text().split())) == 5


def test_a_failing_callback_and_a_rejected_token_are_access_errors(ns, use_oauth, tmp_path):
    use_oauth()
    (tmp_path / "outage").touch()
    with pytest.raises(AccessError, match="issue_token raised ConnectionError: the identity"):
        ns.get_status()

    (tmp_path / "outage").unlink()
    use_oauth(function="issue_expired_token")
    with pytest.raises(AccessError, match="invalid_token"):
        ns.get_status()


@pytest.mark.slow
def test_tokens_are_refreshed_and_an_outage_of_their_issuer_is_retried(ns, use_oauth, tmp_path):
    use_oauth(lifetime_seconds := 8)
    processor, policies = Processor(ns), Worker(ns, tmp_path, "--timers")
    idle_admin = Cluster(ns.settings)
    idle_writer = LogWriter(ns.settings, ns.settings.decisions_topic)
    processor.wait_for_log("owns partitions")
    policies.wait_until(lambda: policies.partitions)

    def wait_for_timer(order_id):
        ns.send([build_decision("F-SCH-CREATE", order_id)])
        query = "SELECT 1 FROM orders WHERE order_id = %s AND version > 1"
        policies.wait_until(lambda: ns.execute_sql(query, order_id))

    time.sleep(2 * lifetime_seconds)
    # Nothing has polled these two clients since their first token expired.
    assert idle_admin.get_cluster_id() == ns.cluster.get_cluster_id()
    idle_writer.write(0, [(None, b"noise")])
    assert idle_writer.drain(90) == 0
    wait_for_timer("after-refresh")

    (tmp_path / "outage").touch()
    processor.wait_for_log("the identity provider is down")
    time.sleep(2 * lifetime_seconds)
    (tmp_path / "outage").unlink()
    time.sleep(lifetime_seconds)  # The test process must also refresh its expired token.

    wait_for_timer("after-outage")
    policies.wait_until(lambda: policies.partitions)
    assert processor.child.poll() is None, processor.log
