"""`trim` when it is killed, and when other commands run at the same time."""

import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import timedelta
from threading import Event

import pytest

from orderlane import streams
from orderlane.schemas.errors import OrderlaneError, UnavailableError
from orderlane.streams.admin.retention import trim, trim_configuration
from orderlane.streams.consumer.positions import BackupReader
from tests.support import fault_injection as faults
from tests.support.deployment import wait_until
from tests.support.lifecycles import DELIVERY, FOOD, PICKUP
from tests.support.subscribers import Subscriber, build_submit_decisions
from tests.support.trimming import read_end_offsets, read_start_offsets, run_trim, take_checkpoints

pytestmark = pytest.mark.slow

KILLED_PROGRAM = """
import itertools, os, signal, sys
from contextlib import ExitStack
from orderlane.cli.main import main
from orderlane.streams.admin.retention.trim import BEFORE_DELETE
from orderlane.streams.admin.retention.trim_configuration import AFTER_APPEND, BEFORE_APPEND

last_step, steps = int(sys.argv.pop(1)), itertools.count()

def kill_at_step(*_):
    if next(steps) == last_step:
        os.kill(os.getpid(), signal.SIGKILL)

with ExitStack() as stack:
    for point in BEFORE_APPEND, AFTER_APPEND, BEFORE_DELETE:
        stack.enter_context(point.inject(kill_at_step))
    main()
"""
STEP_COUNT = 4
ADVISORY_LOCKS = """
    SELECT pid, granted FROM pg_locks WHERE locktype = 'advisory'
        AND (classid::bigint << 32 | objid::bigint) = hashtextextended('orderlane ' || %s, 0)
"""


def test_a_trim_that_is_killed_at_any_step_loses_nothing_and_can_be_repeated(ns, tmp_path):
    stop, sent_ids = Event(), []

    def send_traffic():
        while not stop.wait(0.2):
            decisions = build_submit_decisions(3, f"batch{len(sent_ids)}-")
            outcomes = ns.send(decisions, wait=True).outcomes
            assert {outcome.status for outcome in outcomes} == {"applied"}
            sent_ids.extend(decision["operation_id"] for decision in decisions)

    with ns.run_worker_thread(), Subscriber(ns) as subscriber, ThreadPoolExecutor(1) as pool:
        traffic = pool.submit(send_traffic)
        try:
            subscriber.wait_until(lambda: sent_ids and read_backup_offset(ns) > 1)
            checkpoints = take_checkpoints(ns, tmp_path)
            trimmed_topics = []
            for step in range(STEP_COUNT + 1):
                wait_until(lambda: not ns.execute_sql(ADVISORY_LOCKS, f"{ns.name}.trim"))
                arguments = str(step), "trim", "--from", tmp_path, "--keep", "0s", "--yes"
                child = ns.start_process(
                    *arguments, program=[sys.executable, "-P", "-c", KILLED_PROGRAM]
                )
                assert child.wait(90) == (-signal.SIGKILL if step < STEP_COUNT else 0)
                trimmed_topics.append([any(row.values()) for row in read_start_offsets(ns)])
                assert streams.rebuild(from_location=checkpoints[0], settings=ns.settings).passed
        finally:
            stop.set()
        traffic.result()
        calls = subscriber.wait_until_caught_up()
    ns.process()

    assert trimmed_topics == [*[[False, False]] * 3, [False, True], [True, True]]
    assert sorted(outcome.operation_id for outcome in calls) == sorted(sent_ids)
    expected_rows = faults.read_projected_rows(ns)
    for checkpoint in checkpoints:
        faults.drop_namespace_schema(ns)
        streams.init(from_location=checkpoint, settings=ns.settings)
        ns.process()
        assert faults.read_projected_rows(ns) == expected_rows


def read_backup_offset(ns):
    positions = BackupReader(ns.cluster).read_positions(ns.cluster.get_topics()[1].id)
    return min((position.offset for position in positions.get("g", {}).values()), default=0)


def test_a_change_after_the_plan_stops_the_trim_before_it_deletes(ns, tmp_path):
    ns.send_and_process(build_submit_decisions(2))
    older, _ = take_checkpoints(ns, location := tmp_path / "checkpoints")
    backup = shutil.copytree(older, tmp_path / "backup")

    def start_second_trim(_):
        with pytest.raises(OrderlaneError, match="another trim of namespace"):
            run_trim(ns, location)
        return False

    def damage_checkpoint(_):
        max(older.glob("fact_rows*")).write_bytes(b"damaged")
        return True

    def terminate_lock_holder(name):
        [(pid, _)] = ns.execute_sql(ADVISORY_LOCKS, name)
        ns.execute_sql("SELECT pg_terminate_backend(%s::int, 10000)", pid)

    run_trim(ns, location, confirm=start_second_trim)
    with pytest.raises(UnavailableError, match="no processor owns"):
        streams.trim(location, keep=timedelta(0), confirm=bool, timeout=0.5, settings=ns.settings)
    with ns.run_worker_thread():
        with pytest.raises(OrderlaneError, match=r"(?s)has 1; .* is damaged"):
            run_trim(ns, location, confirm=damage_checkpoint)
        shutil.copytree(backup, older, dirs_exist_ok=True)
        with (
            trim.BEFORE_DELETE.inject(lambda _: terminate_lock_holder(ns.name)),
            pytest.raises(UnavailableError),
        ):
            run_trim(ns, location)
        end_offsets = read_end_offsets(ns)
        with (
            trim_configuration.BEFORE_APPEND.inject(lambda: terminate_lock_holder(ns.name)),
            pytest.raises(UnavailableError),
        ):
            run_trim(ns, location)
        assert read_end_offsets(ns) == end_offsets

    def replace_log(_):
        faults.recreate_topic(ns, ns.settings.decisions_topic)
        streams.adopt(confirm=bool, settings=ns.settings)
        stack.enter_context(ns.run_worker_thread())
        ns.send(build_submit_decisions(5, "adopted"), wait=True)
        return take_checkpoints(ns, location)

    with ExitStack() as stack, pytest.raises(OrderlaneError, match="has outdated the plan"):
        run_trim(ns, location, confirm=replace_log)
    assert read_start_offsets(ns) == [{0: 0, 1: 0}] * 2


def test_a_trim_never_reverts_a_concurrent_lifecycle_change(ns, tmp_path):
    ns.process()
    take_checkpoints(ns, tmp_path)

    def start_init():
        activations.append(pool.submit(streams.init, lifecycle="pickup", settings=ns.settings))
        wait_until(lambda: not all(row.granted for row in ns.execute_sql(ADVISORY_LOCKS, ns.name)))

    activations = []
    with ns.run_worker_thread(), ThreadPoolExecutor(1) as pool:
        with trim_configuration.BEFORE_APPEND.inject(start_init):
            run_trim(
                ns,
                tmp_path,
                confirm=lambda _: streams.init(lifecycle="delivery", settings=ns.settings),
            )
        assert activations[0].result().lifecycle == "pickup"
    ns.process()

    files = streams.lifecycles(settings=ns.settings)
    assert files == {"food": FOOD, "delivery": DELIVERY, "pickup": PICKUP}
    assert ns.execute_sql("SELECT DISTINCT lifecycles FROM configurations") == [
        ([*files.values()],)
    ]
    assert read_start_offsets(ns) == [{0: 1, 1: 1}] * 2
