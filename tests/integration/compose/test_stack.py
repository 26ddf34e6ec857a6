"""Runs the local stack on real servers. The tests share one stack and leave it startable."""

import os
import shutil
import signal
import socket
import stat
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

import msgspec
import psutil
import psycopg
import pytest
from confluent_kafka import Consumer, Producer
from confluent_kafka.admin import AdminClient, NewTopic

from orderlane.compose import kafka, postgres
from orderlane.compose.stack import LocalStack
from orderlane.schemas.errors import InputError, UnavailableError
from orderlane.streams.runtime.local_stack import Server, find_running_server, get_server_file

pytestmark = pytest.mark.single_server

UNUSUAL_DIRECTORY_NAME = "a hôme, with spaces " + "and too long for a unix socket " * 4 + "at that"
START_PROGRAM = (
    "import pathlib, sys; from orderlane.compose.stack import LocalStack;"
    "from orderlane.compose import kafka, postgres;"
    f"kafka.KAFKA, postgres.POSTGRES_SPEC = {kafka.KAFKA!r}, {postgres.POSTGRES_SPEC!r};"
    "print(LocalStack(pathlib.Path(sys.argv[1])).up().kafka)"
)


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    stack = LocalStack(tmp_path_factory.mktemp("stack") / UNUSUAL_DIRECTORY_NAME)
    stack.home.mkdir(mode=0o755)
    yield stack
    stack.down()
    shutil.rmtree(stack.home)


@pytest.fixture
def second_stack(tmp_path):
    stack = LocalStack(tmp_path / "home")
    yield stack
    stack.down()
    shutil.rmtree(stack.home, ignore_errors=True)


def start_in_subprocess(stack):
    command = [sys.executable, "-c", START_PROGRAM, str(stack.home)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def query_scalar(database, statement):
    with psycopg.connect(database) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchone()[0] if cursor.description else None


def read_cluster_metadata(kafka):
    admin = AdminClient({"bootstrap.servers": kafka})
    return admin.list_topics(timeout=30)


def create_topic(kafka):
    admin, topic = AdminClient({"bootstrap.servers": kafka}), uuid.uuid4().hex
    admin.create_topics([NewTopic(topic, 1)])[topic].result()
    return topic


def read_first_record(kafka, topic):
    settings = {"bootstrap.servers": kafka, "group.id": topic, "auto.offset.reset": "earliest"}
    with Consumer(settings) as consumer:
        consumer.subscribe([topic])
        return consumer.poll(30).value()


def list_process_tree(server):
    process = psutil.Process(server.pid)
    return [process, *process.children(recursive=True)]


def read_ports(server):
    return msgspec.json.decode((server.directory / "ports.json").read_bytes())


@pytest.mark.slow
def test_concurrent_callers_share_one_detached_stack(stack):
    callers = [start_in_subprocess(stack) for _ in range(3)]
    outputs = {caller.communicate()[0].strip() for caller in callers}
    assert stack.running
    pids = stack.kafka.pid, stack.postgres.pid
    with ThreadPoolExecutor() as pool:
        (addresses,) = set(pool.map(lambda _: stack.up(), range(3)))
    assert outputs == {addresses.kafka}
    assert (stack.kafka.pid, stack.postgres.pid) == pids
    assert [os.getsid(pid) for pid in pids] == list(pids)
    assert find_running_server(stack.home, "kafka").address == addresses.kafka
    assert find_running_server(stack.home, "postgres").address == addresses.database


def test_other_users_cannot_access_the_data_or_password(stack):
    addresses = stack.up()
    password = urlsplit(addresses.database).password
    assert stat.S_IMODE(stack.home.stat().st_mode) == 0o700
    assert password not in repr(addresses)
    for process in list_process_tree(stack.kafka) + list_process_tree(stack.postgres):
        assert password not in " ".join(process.cmdline())
    with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
        psycopg.connect(addresses.database, password="wrong")
    methods = "SELECT array_agg(DISTINCT auth_method) FROM pg_hba_file_rules"
    assert query_scalar(addresses.database, methods) == ["scram-sha-256"]


def test_the_servers_listen_on_loopback_only(stack):
    database = stack.up().database
    sockets = psutil.Process(stack.kafka.pid).net_connections()
    listeners = {
        tuple(connection.laddr) for connection in sockets if connection.status == psutil.CONN_LISTEN
    }
    assert listeners == {("127.0.0.1", port) for port in read_ports(stack.kafka)}
    assert query_scalar(database, "SHOW listen_addresses") == "127.0.0.1"
    assert query_scalar(database, "SHOW unix_socket_directories") == ""


def test_the_database_is_durable_and_sorts_by_bytes(stack):
    database = stack.up().database
    expected = {"fsync": "on", "synchronous_commit": "on", "server_encoding": "UTF8"}
    assert {name: query_scalar(database, f"SHOW {name}") for name in expected} == expected
    assert query_scalar(database, "SELECT 'Z' < 'a'")


def test_transactions_are_enabled_and_topic_auto_creation_is_disabled(stack):
    kafka = stack.up().kafka
    topic = create_topic(kafka)
    producer = Producer({"bootstrap.servers": kafka, "transactional.id": topic})
    producer.list_topics("misspelt", timeout=30)
    producer.init_transactions(30)
    for value, end_transaction in (
        ("no", producer.abort_transaction),
        ("yes", producer.commit_transaction),
    ):
        producer.begin_transaction()
        producer.produce(topic, value)
        producer.flush(30)
        end_transaction(30)
    assert read_first_record(kafka, topic) == b"yes"
    assert "misspelt" not in read_cluster_metadata(kafka).topics


@pytest.mark.slow
def test_crash_preserves_data_and_ports_and_reused_pids_are_not_killed(stack):
    old_addresses = stack.up()
    topic = create_topic(old_addresses.kafka)
    with Producer({"bootstrap.servers": old_addresses.kafka}) as producer:
        producer.produce(topic, "kept")
    query_scalar(old_addresses.database, "CREATE TABLE crash AS SELECT 'kept' AS value")
    processes = list_process_tree(stack.kafka) + list_process_tree(stack.postgres)
    stack.kafka.kill()
    stack.postgres.kill()
    assert not [
        process
        for process in processes
        if process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    ]
    assert not stack.running

    # Simulate pid reuse after a reboot, by a process with the servers' paths as arguments.
    paths = {
        "kafka": stack.kafka.directory / "server.properties",
        "postgres": stack.postgres.data_directory,
    }
    command = [sys.executable, "-c", "import sys; sys.stdin.read()", *paths.values()]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as unrelated_process:
        pid_file = stack.postgres.data_directory / "postmaster.pid"
        pid_file.write_text(f"{unrelated_process.pid}\n" + pid_file.read_text().partition("\n")[2])
        for operation in stack.down, stack.up:
            for name, path in paths.items():
                record = Server("stale", unrelated_process.pid, str(path))
                get_server_file(stack.home, name).write_bytes(msgspec.json.encode(record))
            assert not stack.running
            operation()
        assert unrelated_process.poll() is None
    assert stack.up() == old_addresses
    assert read_first_record(old_addresses.kafka, topic) == b"kept"
    assert query_scalar(old_addresses.database, "SELECT value FROM crash") == "kept"


@pytest.mark.slow
def test_restart_selects_new_ports_if_the_saved_ports_are_in_use(stack):
    old_addresses = stack.up()
    topic = create_topic(old_addresses.kafka)
    query_scalar(old_addresses.database, "CREATE TABLE move AS SELECT 'kept' AS value")
    occupied_ports = read_ports(stack.kafka) + read_ports(stack.postgres)
    stack.down()
    assert (stack.kafka.pid, stack.postgres.pid) == (None, None)
    with ExitStack() as listeners:
        for port in occupied_ports:
            listeners.enter_context(socket.create_server(("127.0.0.1", port)))
        new_addresses = stack.up()
    assert set(occupied_ports).isdisjoint(read_ports(stack.kafka) + read_ports(stack.postgres))
    assert topic in read_cluster_metadata(new_addresses.kafka).topics
    assert query_scalar(new_addresses.database, "SELECT value FROM move") == "kept"


def test_server_with_a_corrupt_record_is_replaced_not_duplicated(stack):
    database = stack.postgres.start()
    first_process = psutil.Process(stack.postgres.pid)
    get_server_file(stack.home, "postgres").write_text("{")
    assert stack.postgres.start() == database
    assert not first_process.is_running() or first_process.status() == psutil.STATUS_ZOMBIE


def test_a_suspended_server_with_a_client_still_stops_cleanly(stack):
    with psycopg.connect(stack.postgres.start(), autocommit=True):
        psutil.Process(stack.postgres.pid).suspend()
        stack.postgres.stop()
    assert "database system is shut down" in stack.postgres.log_file.read_text()


def test_settings_override_the_defaults(stack):
    stack.postgres.stop()
    custom_stack = LocalStack(stack.home, postgres_settings={"shared_buffers": "32MB"})
    assert query_scalar(custom_stack.postgres.start(), "SHOW shared_buffers") == "32MB"
    custom_stack.postgres.stop()


@pytest.mark.slow
def test_interrupted_first_start_recovers_with_a_unique_cluster_id(stack, second_stack):
    first_cluster = read_cluster_metadata(stack.up().kafka).cluster_id
    with start_in_subprocess(second_stack) as caller:
        while not list(second_stack.home.glob("postgres/data.new-*/PG_VERSION")):
            assert caller.poll() is None
            time.sleep(0.005)
        children = psutil.Process(caller.pid).children()
        caller.kill()
    for child in children:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
    assert not second_stack.postgres.data_directory.exists()
    addresses = second_stack.up()
    assert query_scalar(addresses.database, "SELECT 1") == 1
    assert read_cluster_metadata(addresses.kafka).cluster_id != first_cluster
    assert not list(second_stack.home.glob("*/data.new-*"))


def test_startup_error_includes_a_log_excerpt(stack):
    stack.down()
    misconfigured_stack = LocalStack(
        stack.home,
        kafka_properties={"num.io.threads": "plenty"},
        postgres_settings={"work_mem": "plenty"},
    )
    with pytest.raises(UnavailableError, match=r"(?s)Kafka did not start.*plenty.*num.io.threads"):
        misconfigured_stack.kafka.start()
    with pytest.raises(UnavailableError, match=r"(?s)PostgreSQL did not start.*work_mem.*plenty"):
        misconfigured_stack.postgres.start()
    assert not misconfigured_stack.running


def test_listener_settings_cannot_be_overridden(tmp_path):
    with pytest.raises(InputError, match="listen_addresses"):
        LocalStack(tmp_path, postgres_settings={"listen_addresses": "localhost"})


def test_shared_directory_is_rejected_and_keeps_its_mode(tmp_path):
    tmp_path.chmod(0o1777)
    with pytest.raises(InputError, match="private directory"):
        LocalStack(tmp_path).up()
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o1777


def test_regular_file_is_rejected_as_home(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UnavailableError, match="File exists"):
        LocalStack(tmp_path / "file").up()


def test_down_creates_nothing(second_stack):
    second_stack.down()
    assert not second_stack.running
    assert not second_stack.home.exists()
