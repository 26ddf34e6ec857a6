"""Checks the Kafka and PostgreSQL settings that durability depends on, once or periodically."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from logging import ERROR, WARNING
from threading import Event, Thread

from sqlalchemy import Connection

from ...projector.storage.server import read_durability_warnings
from ...schemas.errors import AccessError, OrderlaneError
from ..consumer.positions import get_subscribers_topic
from ..kafka import topic_config
from ..kafka.cluster import Cluster
from ..kafka.topic_config import REPLICAS, ConfigProblem
from ..kafka.topics import is_single_local_broker
from ..projection import open_snapshot
from ..settings import Settings
lazy from ..runtime.metrics import GaugeSample

CHECK_INTERVAL_SECONDS = 15

type ProblemFinder = Callable[[], list[ConfigProblem]]

log = logging.getLogger("orderlane")


def weaknesses(*, settings: Settings | None = None) -> list[str]:
    """Returns a warning with a fix for each setting that can lose acknowledged writes."""
    settings = settings or Settings()
    with open_snapshot(settings) as connection:
        return find_durability_warnings(Cluster(settings), connection)


def find_durability_warnings(cluster: Cluster, connection: Connection) -> list[str]:
    warnings = *find_kafka_warnings(cluster), *find_database_warnings(connection)
    return [warning.message for warning in warnings]


def find_database_warnings(connection: Connection) -> list[ConfigProblem]:
    warnings = read_durability_warnings(connection)
    return [ConfigProblem("postgresql", name, message) for name, message in warnings.items()]


def find_kafka_warnings(cluster: Cluster) -> list[ConfigProblem]:
    """Returns the warnings for each topic of the namespace that this principal may describe."""
    is_local = is_single_local_broker(cluster)
    auxiliary_topics = cluster.settings.lifecycles_topic, get_subscribers_topic(cluster.settings)
    warnings: list[ConfigProblem] = []
    for name in *cluster.topic_names, *auxiliary_topics:
        # ACLs on auxiliary topics are optional. `find_topic_errors` reports other denials.
        with suppress(AccessError):
            for warning in _check_topic(cluster, name, is_local):
                warnings.append(warning)
    return warnings


def _check_topic(cluster: Cluster, name: str, is_local: bool) -> Iterator[ConfigProblem]:
    if not (replica_count := topic_config.read_replica_count(cluster, name)):
        return
    is_development_topic = is_local and replica_count == 1
    if replica_count < REPLICAS and not is_development_topic:
        has_enough_brokers = len(cluster.get_broker_hosts()) >= REPLICAS
        fix = "reassign its partitions" if has_enough_brokers else "add brokers, and reassign"
        yield ConfigProblem(
            name,
            "replication.factor",
            f"topic {name} has a replication factor of {replica_count}, so a broker failure "
            f"can lose records or block writes; {fix} to {REPLICAS} replicas",
        )
    config = topic_config.read_topic_config(cluster, name)
    if not is_development_topic:
        yield from config.find_replication_problems(replica_count)
    if name not in cluster.topic_names:  # On the two main topics, retention is an error.
        yield from config.find_retention_problems()


class _PeriodicCheck:
    def __init__(self, metric: str, log_level: int, find_problems: ProblemFinder) -> None:
        self.metric, self._log_level, self._find_problems = metric, log_level, find_problems
        self.problems: list[ConfigProblem] = []
        self._has_failed = False

    def run(self) -> None:
        """Updates `problems`. If the server is unavailable, `problems` is unchanged."""
        try:
            problems = self._find_problems()
        except OrderlaneError as error:
            if not self._has_failed:
                log.warning("cannot check the server's settings: %s", error)
            self._has_failed = True
            return
        for problem in problems:
            if problem not in self.problems:
                log.log(self._log_level, "%s", problem.message)
        current_keys = {(problem.resource, problem.setting) for problem in problems}
        for resource, setting, _ in self.problems:
            if (resource, setting) not in current_keys:
                log.info("setting %s of %s is valid again", setting, resource)
        self.problems, self._has_failed = problems, False


class ConfigMonitor:
    """Runs the checks once per process, not per worker, even if no metrics port is set."""

    def __init__(self, cluster: Cluster) -> None:
        def check_database() -> list[ConfigProblem]:
            with open_snapshot(cluster.settings) as connection:
                return find_database_warnings(connection)

        find_errors = partial(topic_config.find_topic_errors, cluster)
        find_warnings = partial(find_kafka_warnings, cluster)
        self._kafka_checks = [
            _PeriodicCheck("topic_misconfigured", ERROR, find_errors),
            _PeriodicCheck("durability_warning", WARNING, find_warnings),
        ]
        self._database_checks = [_PeriodicCheck("durability_warning", WARNING, check_database)]

    @contextmanager
    def run_in_background(self) -> Iterator[None]:
        """Runs every check once, and then periodically until the block ends."""
        stop = Event()
        try:
            # Kafka and PostgreSQL have separate threads, so an outage delays only its own checks.
            for checks in self._kafka_checks, self._database_checks:
                for check in checks:
                    check.run()
                Thread(target=_repeat_checks, args=(checks, stop), daemon=True).start()
            yield
        finally:
            stop.set()

    def read_gauges(self) -> Iterator[GaugeSample]:
        for check in *self._kafka_checks, *self._database_checks:
            for problem in check.problems:
                yield check.metric, (problem.resource, problem.setting), 1


def _repeat_checks(checks: list[_PeriodicCheck], stop: Event) -> None:
    while not stop.wait(CHECK_INTERVAL_SECONDS):
        for check in checks:
            check.run()
