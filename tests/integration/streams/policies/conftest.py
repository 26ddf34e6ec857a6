import itertools

import pytest

from orderlane.projector.rules import batch, guards
from orderlane.schemas.times import LATEST
from orderlane.streams.policies import rounds
from tests.support.deployment import wait_until
from tests.support.policies.driver import FakeClock, PolicyDriver
from tests.support.policies.workers import Worker
from tests.support.processors import read_lease_owner_pids


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(rounds.RoundRunner, "get_time", clock := FakeClock())
    # The broker's clock cannot be advanced, so the rules would reject or cap every timer as early.
    monkeypatch.setattr(guards, "MAX_TIMER_LEAD", LATEST)
    monkeypatch.setattr(batch, "MAX_LEAD", LATEST)
    return clock


@pytest.fixture
def processor(ns):
    with ns.run_worker_thread():
        wait_until(lambda: None not in read_lease_owner_pids(ns))
        yield


@pytest.fixture
def create_driver(ns):
    drivers = []

    def create_policy_driver(policy, tenant=None):
        drivers.append(PolicyDriver(ns, policy, tenant))
        return drivers[-1]

    yield create_policy_driver
    for driver in drivers:
        driver.runner.close()


@pytest.fixture
def start_worker(ns, tmp_path):
    directories = (tmp_path / f"worker-{index}" for index in itertools.count())
    return lambda *flags, **options: Worker(ns, next(directories), *flags, **options)
