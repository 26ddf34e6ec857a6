"""The Faust application, whose agent consumes outcomes and wakes the enabled policies."""

import asyncio
import logging
import os
import sys
import tempfile
from collections.abc import AsyncIterable, Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from threading import Event, Thread
from typing import Any

from ...projector.storage.partitions import read_partitions
from ...projector.storage.selection import check_name
from ...schemas.errors import InputError, OrderlaneError, UnavailableError
from ...schemas.messages.validation import MAX_ID_CHARACTERS
from ...schemas.outcome import Outcome
from ..consumer.start_offsets import read_previous_records, resolve_start_offsets
from ..kafka.cluster import Cluster
from ..kafka.configuration import require_configuration
from ..kafka.continuity import ContinuousReader
from ..kafka.reader import PositionLost
from ..projection import create_database_handle, open_snapshot
from ..settings import Settings
from .dispatch import DEFAULT_LEAD_SECONDS
from .group_names import build_policy_group_id
from .matching import Choose, Cost
from .monitor import PolicyMonitor
from .rounds import PolicyWorker
from .selection import create_policies
from .shard_reader import ShardReader

# Faust, mode and aiokafka read these environment variables at import time.
# `create_app` passes `env={}` to hide the variables that a `faust.App` reads later.
_FAUST_PREFIXES = ("FAUST_", "F_", "AIOKAFKA_")
_FAUST_VARIABLES = ("NO_CYTHON", "TYPEXPR_DEBUG", "DEVLOG")


@contextmanager
def _hide_faust_variables() -> Iterator[None]:
    """Temporarily removes Faust's environment variables and the command-line arguments.

    Faust searches `sys.argv` for --loop and --datadir.
    """
    keys = [key for key in os.environ if key.startswith(_FAUST_PREFIXES) or key in _FAUST_VARIABLES]
    hidden_variables = {key: os.environ.pop(key) for key in keys}
    arguments, sys.argv = sys.argv, sys.argv[:1]
    try:
        yield
    finally:
        sys.argv = arguments
        os.environ.update(hidden_variables)


with _hide_faust_variables():
    # These modules also read the environment, so import them before Faust does so lazily.
    import faust.transport.conductor
    import faust.windows

    from . import faust_configuration

type Task = Callable[[Event], None]
"""A function that runs on a dedicated thread until its `Event` argument is set."""

STOP_TIMEOUT_SECONDS = 5

log = logging.getLogger("orderlane")


class Policies:
    """Runs the enabled policies in a Faust application.

    Add your own agents with `@policies.app.agent(policies.outcomes)`, then call `run`. Workers with
    the same policies, `tenant` and `name` share the partitions.

    `dispatch` can be a function that chooses an order's courier. Alternatively, `cost` enables
    dispatch at the least total cost. Dispatch starts `lead_seconds` before an order's `ready_at`.
    """

    def __init__(
        self,
        *,
        timers: bool = False,
        dispatch: bool | Choose = False,
        settle: bool = False,
        cost: Cost | None = None,
        lead_seconds: float = DEFAULT_LEAD_SECONDS,
        tenant: str | None = None,
        name: str | None = None,
        settings: Settings | None = None,
    ) -> None:
        policies = create_policies(
            timers=timers, dispatch=dispatch, settle=settle, cost=cost, lead_seconds=lead_seconds
        )
        if tenant is not None:
            if not 0 < len(tenant) <= MAX_ID_CHARACTERS:
                message = f"tenant must have 1 to {MAX_ID_CHARACTERS} characters, got {len(tenant)}"
                raise InputError(message)
            check_name("tenant", tenant)
        if not (policies or name):
            raise InputError("enable at least one policy: timers, dispatch or settle")
        self._settings = settings = (settings or Settings()).resolve_addresses()
        policy_names = [policy.name for policy in policies]
        self._monitor = monitor = PolicyMonitor(settings.namespace, policy_names)
        self._workers = [PolicyWorker(settings, policy, tenant, monitor) for policy in policies]
        self._data_directory = tempfile.TemporaryDirectory(prefix="orderlane-faust-")
        self._loop = loop = asyncio.new_event_loop()
        group_id = build_policy_group_id(settings.namespace, policy_names, tenant, name)
        directory = self._data_directory.name
        self.app: faust.App = faust_configuration.create_app(settings, group_id, directory, loop)
        self.outcomes = faust_configuration.create_outcomes_topic(self.app, settings.outcomes_topic)
        """The outcomes topic, with each value decoded to an `Outcome`."""
        self.app.agent(self.outcomes, name="orderlane.wake")(self._notify_workers)
        self.app.on_partitions_assigned.connect(self._handle_assignment)

    def run(
        self,
        stop: Event | None = None,
        *,
        metrics_port: int | None = None,
        metrics_host: str = "127.0.0.1",
    ) -> None:
        """Runs until `stop` is set.

        Kafka and PostgreSQL must be reachable at startup. During a later outage, the policies
        retry.
        """
        stop, shutdown = stop or Event(), Event()
        failures: list[BaseException] = []

        def run_task(name: str, task: Task) -> None:
            try:
                task(shutdown)
            except BaseException as error:
                log.exception("the %s failed", name)
                failures.append(error)

        workers = self._workers
        tasks: dict[str, Task] = {f"{worker.policy.name} policy": worker.run for worker in workers}
        # The policies' periodic sweeps recover missed work, but user agents have no sweep.
        if len(self.app.agents) > 1:
            tasks["continuity check"] = partial(_check_outcomes_continuity, self._settings)
        threads = [Thread(target=run_task, args=task, daemon=True) for task in tasks.items()]
        asyncio.set_event_loop(self._loop)
        try:
            self._check_preconditions()
            faust_configuration.install_stoppable_consumer(self.app)
            for thread in threads:
                thread.start()
            with faust_configuration.disable_topic_creation(), ExitStack() as stack:
                if metrics_port is not None:
                    metrics = self._monitor.metrics
                    stack.enter_context(metrics.serve_http(metrics_host, metrics_port))
                self._loop.run_until_complete(self._run_app(stop, failures))
        finally:
            shutdown.set()
            for worker in workers:
                worker.wake_event.set()
            for thread in threads:
                if thread.is_alive():
                    thread.join(1)
            # `wait_for` would block on cancelling the task, because Faust suppresses cancellation.
            stop_task = self._loop.create_task(self.app.stop())
            self._loop.run_until_complete(asyncio.wait([stop_task], timeout=STOP_TIMEOUT_SECONDS))
            with suppress(Exception):
                stop_task.result()
            self._data_directory.cleanup()
        if failures:
            raise OrderlaneError(f"the policies failed: {failures[0]!r}") from failures[0]
        if not stop_task.done():
            raise OrderlaneError(f"the policies' shutdown timed out after {STOP_TIMEOUT_SECONDS} s")

    async def _run_app(self, stop: Event, failures: list[BaseException]) -> None:
        start_task = asyncio.ensure_future(self.app.start())
        try:
            while not (stop.is_set() or failures):
                await asyncio.sleep(0.1)
                if error := self.app.crash_reason or (start_task.done() and start_task.exception()):
                    failures.append(error)
                elif self.app.should_stop:
                    failures.append(RuntimeError("the Faust application stopped unexpectedly"))
        finally:
            start_task.cancel()

    def _check_preconditions(self) -> None:
        """Checks the namespace before Faust connects and auto-creates a missing topic."""
        configuration = require_configuration(Cluster(self._settings))
        try:
            with open_snapshot(self._settings) as connection:
                read_partitions(connection)
        except UnavailableError:
            # On Citus, one available node is enough to start.
            partition_ids = range(configuration.partitions)
            with closing(ShardReader(create_database_handle(self._settings))) as reader:
                reader.refresh_routes()
                reader.read_shards(
                    partition_ids, partial(read_partitions, partition_ids=partition_ids)
                )

    async def _notify_workers(self, outcomes: AsyncIterable[Outcome]) -> None:
        async for outcome in outcomes:
            for worker in self._workers:
                worker.notify(outcome.action)

    async def _handle_assignment(self, _: Any, /, *arguments: Any, **__: Any) -> None:
        topic = self._settings.outcomes_topic
        partitions = frozenset(index for name, index in arguments[0] if name == topic)
        self._monitor.has_joined = True
        log.info("partitions %s are assigned to the policies", sorted(partitions))
        for worker in self._workers:
            worker.partitions = partitions
            worker.wake_event.set()


def _check_outcomes_continuity(settings: Settings, stop: Event) -> None:
    """Reads the outcomes topic until `stop` is set. Raises `OrderlaneError` on a truncation.

    Faust would skip the lost records without an error.
    """
    cluster, is_started = Cluster(settings), False
    with ContinuousReader(cluster, settings.outcomes_topic) as reader:
        while not stop.is_set():
            try:
                if not is_started:
                    offsets = resolve_start_offsets(cluster, "latest")
                    reader.start(offsets, read_previous_records(cluster, offsets))
                    is_started = True
                reader.read(0.2)
            except PositionLost as error:
                message = f"{error}. Agents would miss outcomes; restart the policies process"
                raise OrderlaneError(message) from None
            except UnavailableError:
                stop.wait(1)  # The policies log the outage.
