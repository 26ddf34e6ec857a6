"""A service that submits decisions at a steady rate, and journals the outcomes that it receives.

Usage: client.py DIRECTORY SEED QUOTA FAULT_COUNT RATE NAME INCARNATION
It spreads QUOTA decisions over FAULT_COUNT faults, at about RATE per second, until the stop file
exists.
"""

import itertools
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from random import Random

from orderlane.schemas.errors import NotKnownYet, StorageError
from orderlane.streams import Client
from tests.storm import journal
from tests.support.traffic import STORM_PROFILE, TrafficGenerator

STOP_FILE, INJECTED_COUNTER = "stop", "injected"
READY_MESSAGE = "the client is ready"
_BATCH_INTERVAL_SECONDS = 0.25
_MAX_RATE_FACTOR, _MIN_RATE_FACTOR = 2, 0.1


def create_traffic(seed, name, **overrides):
    """Returns an iterator of decisions. `name` must be unique to one incarnation of one client."""
    couriers = f"{name}-bike", f"{name}-van"
    profile = replace(STORM_PROFILE, id_prefix=f"{name}-", couriers=couriers, **overrides)
    return iter(TrafficGenerator(f"{seed} {name}", profile))


class Submitter:
    def __init__(self, client, directory, name):
        self._client, self._directory, self._name = client, directory, name
        self._submission_ids = (f"{name}/{index}" for index in itertools.count())

    def submit_decisions(self, decisions):
        """Submits and journals `decisions`. Returns (submission id, receipt) pairs."""
        while True:
            batch = [
                decision | {"metadata": {"submission_id": next(self._submission_ids)}}
                for decision in decisions
            ]
            try:
                receipts = self._client.submit_all(batch)
            except StorageError as error:
                if self._client.failure:
                    raise
                print(f"{error}; submitting again", flush=True)
            else:
                journal.append_entries(self._directory / f"{self._name}.acknowledged", batch)
                submission_ids = [decision["metadata"]["submission_id"] for decision in batch]
                return list(zip(submission_ids, receipts, strict=True))

    def journal_outcomes(self, submissions):
        received_outcomes = []
        for submission_id, receipt in submissions:
            outcome = _wait_for_outcome(receipt)
            position = outcome.partition, outcome.sequence, outcome.duplicate
            result = outcome.status, outcome.reason, outcome.winner, outcome.state, outcome.version
            received_outcomes.append((submission_id, *position, *result))
        journal.append_entries(self._directory / f"{self._name}.received", received_outcomes)


def _wait_for_outcome(receipt):
    while True:
        try:
            return receipt.outcome(60)
        except NotKnownYet as error:
            print(time.strftime("%X"), error, flush=True)


def count_acknowledged(directory, name="client-*"):
    return journal.read_counter(directory, name)


def _generate_batches(directory, name, traffic, quota, fault_count, rate):
    nominal_size = rate * _BATCH_INTERVAL_SECONDS
    rng, earlier_decisions = Random(name), []
    while not (directory / STOP_FILE).exists():
        time.sleep(_BATCH_INTERVAL_SECONDS)
        progress = min((journal.read_counter(directory, INJECTED_COUNTER) + 1) / fault_count, 1)
        due_count = progress * quota - count_acknowledged(directory, name)
        min_size, max_size = _MIN_RATE_FACTOR * nominal_size, _MAX_RATE_FACTOR * nominal_size
        size = int(min(max(due_count, min_size), max_size)) + 1
        batch = list(itertools.islice(traffic, size))
        earlier_decisions.append(rng.choice(batch))
        # This retry can be of any age, so its order may have been archived.
        yield [*batch, rng.choice(earlier_decisions)]
        journal.increment_counter(directory, name, size + 1)


def main(directory, seed, quota, fault_count, rate, name, incarnation):
    directory, traffic = Path(directory), create_traffic(seed, f"{name}.{incarnation}")
    # The documented way to get an outcome after a restart is to resubmit the decision.
    last_batch = journal.read_last_entries(
        directory / f"{name}.{int(incarnation) - 1}.acknowledged"
    )
    batches = _generate_batches(directory, name, traffic, *map(float, (quota, fault_count, rate)))
    with Client() as client, ThreadPoolExecutor(1) as executor:
        print(READY_MESSAGE, flush=True)
        submitter = Submitter(client, directory, f"{name}.{incarnation}")
        futures = [
            executor.submit(submitter.journal_outcomes, submitter.submit_decisions(batch))
            for batch in itertools.chain([last_batch], batches)
        ]
        for future in futures:
            future.result()


if __name__ == "__main__":
    main(*sys.argv[1:])
