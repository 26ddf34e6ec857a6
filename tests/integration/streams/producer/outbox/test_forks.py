"""A client works after a fork that runs none of Python's hooks, which is uWSGI's default."""

import sys
from subprocess import PIPE

import pytest

from tests.support.outbox import forking
from tests.support.outbox.helpers import deduplicate_ids, read_logged_ids
from tests.support.outbox.producer import wait_for_producer
from tests.support.outbox.sql import on_both_databases

pytestmark = pytest.mark.single_server


def run_scenario(shared_ns, settings, scenario, lane):
    """Returns the operation ids that the scenario's processes stored."""
    child = shared_ns.start_process(
        scenario.__name__,
        lane,
        program=[sys.executable, "-P", forking.__file__],
        env=shared_ns.environment | {"ORDERLANE_OUTBOX": settings.outbox},
        stdin=PIPE,
        stdout=PIPE,
        text=True,
    )
    return wait_for_producer(child)


@on_both_databases
def test_the_parent_and_each_child_get_their_own_receipts(shared_ns, settings, outbox, lane):
    stored_ids = run_scenario(shared_ns, settings, forking.submit_in_children, lane)

    assert (len(stored_ids), outbox.count()) == (4, 0)
    assert sorted(deduplicate_ids(read_logged_ids(shared_ns, lane))) == sorted(stored_ids)


def test_a_child_keeps_its_rows_when_the_parent_closes_the_sqlite_file(
    shared_ns, settings, create_client, lane
):
    stored_ids = run_scenario(shared_ns, settings, forking.close_parent_between_writes, lane)

    assert create_client().flush() == 0
    assert (len(stored_ids), read_logged_ids(shared_ns, lane)) == (2, stored_ids)


@on_both_databases
def test_a_fork_during_a_transaction_leaves_that_transaction_intact(
    shared_ns, settings, outbox, lane
):
    run_scenario(shared_ns, settings, forking.fork_during_transaction, lane)

    assert outbox.get_last_error() == "committed by the parent"


def test_no_idle_thread_waits_on_a_lock(shared_ns, settings, lane):
    """Checks that no idle thread waits on a lock, which can crash a forked child.

    The crash is too rare to test directly.
    """
    assert set(run_scenario(shared_ns, settings, forking.list_idle_waits, lane)) == {"forks.py"}


def test_under_uwsgi_only_workers_start_threads(shared_ns, settings, lane):
    stored_ids = run_scenario(shared_ns, settings, forking.simulate_uwsgi, lane)

    assert (len(stored_ids), read_logged_ids(shared_ns, lane)) == (1, stored_ids)
