"""Real servers for the tests: one stack for each test process, and a namespace for each test."""

import gc
import itertools
import os
import shutil
import signal
from contextlib import closing
from urllib.parse import urlsplit

import psycopg
import pytest

from orderlane.compose import kafka
from orderlane.compose.stack import LocalStack

pytest.register_assert_rewrite("tests.support")

from tests.support import citus, versions  # noqa: E402
from tests.support.deployment import Deployment  # noqa: E402
from tests.support.monitoring import Endpoint  # noqa: E402

# Must run before collection, because some test modules import the package specifications.
versions.choose_packages()

# A shell's background job ignores Ctrl-C, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


SHARED_FIXTURES = "history", "registry"
"""The session fixtures that are too slow to set up in every xdist worker."""
KAFKA_PROPERTIES = {
    # The broker auto-creates topics, so that tests can detect an accidental creation.
    "auto.create.topics.enable": "true",
    # These periodic writes use half of an idle broker's CPU time.
    "metadata.max.idle.interval.ms": "0",
    "replica.high.watermark.checkpoint.interval.ms": "60000",
}


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """For `--dist loadgroup`, groups the tests by file, and the files by shared fixture."""
    shared_groups = {
        item.path: name for item in items for name in SHARED_FIXTURES if name in item.fixturenames
    }
    for item in items:
        file_name = item.nodeid.partition("::")[0]
        item.add_marker(pytest.mark.xdist_group(shared_groups.get(item.path, file_name)))


def pytest_collection_finish():
    # The modules and the collected tests are never freed, so exclude them from garbage collection.
    gc.freeze()
    gc.set_threshold(20_000, 5, 5)


def pytest_report_header():
    database = "Citus at TEST_DATABASE" if citus.DATABASE else f"PostgreSQL {versions.POSTGRES}"
    return f"servers: {database}, Kafka {versions.KAFKA}"


@pytest.fixture(scope="session", autouse=True)
def isolated_environment():
    """Unsets ORDERLANE_* variables, so that no test connects to a developer's deployment."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("ORDERLANE_") and name != "ORDERLANE_CACHE":
                patch.delenv(name)
        yield


@pytest.fixture(scope="session", autouse=True)
def low_cpu_java_options():
    """Disables Java's optimising compiler, which costs more CPU than it saves in short tests."""
    with pytest.MonkeyPatch.context() as patch:
        options = (*kafka.JAVA_OPTIONS, "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC")
        patch.setattr(kafka, "JAVA_OPTIONS", options)
        yield


def minimize_scram_iterations(url):
    """Rehashes the password with 1 iteration on PostgreSQL 16 or later, to speed up each login."""
    address = urlsplit(url)
    with psycopg.connect(url) as connection:
        connection.execute(
            "SELECT set_config(name, '1', true) FROM pg_settings WHERE name = 'scram_iterations'"
        )
        connection.execute(f"ALTER ROLE {address.username} PASSWORD '{address.password}'")


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    stack = LocalStack(
        tmp_path_factory.mktemp("servers") / "home",
        kafka_properties=KAFKA_PROPERTIES,
        postgres_settings={"shared_buffers": "128MB"},
    )
    try:
        minimize_scram_iterations(stack.up().database)
        yield stack
    finally:
        stack.down()
        shutil.rmtree(stack.home, ignore_errors=True)


@pytest.fixture
def empty_ns(servers):
    """Yields an uninitialized namespace."""
    with Deployment(servers) as deployment:
        yield deployment


@pytest.fixture(scope="session")
def schema_pool():
    with closing(citus.SchemaPool()) as pool:
        yield pool


@pytest.fixture
def ns(empty_ns, schema_pool):
    """Yields a namespace with two partitions."""
    if citus.DATABASE:
        with schema_pool.init_namespace(empty_ns):
            yield empty_ns
    else:
        empty_ns.init()
        yield empty_ns


@pytest.fixture
def endpoints(tmp_path):
    return (Endpoint(tmp_path / f"port-{index}") for index in itertools.count())


@pytest.fixture
def endpoint(endpoints):
    return next(endpoints)
