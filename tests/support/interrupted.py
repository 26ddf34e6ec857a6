"""Runs `orderlane`, and signals itself once at a chosen point of a batch in mid-stream.

Usage: interrupted.py POINT SIGNAL ARGUMENT...
Just before the signal it prints the last sequence of that batch on each partition, as JSON.
"""

import json
import os
import signal
import sys
from contextlib import ExitStack

from orderlane.cli.main import main
from orderlane.projector.storage import bulk
from orderlane.projector.writer import batch_writer, transaction
from orderlane.streams.processor import worker

BATCH_RECORDS = 100
INTERRUPTED_BATCH_NUMBER = 3


class Interrupter:
    def __init__(self, point, signal_number):
        self._point, self._signal_number = point, signal_number
        self._batch_count = 0
        self._sequences = {}

    def inject_hooks(self, stack):
        for fault_point, hook in (
            (transaction.AFTER_FENCE, self._select_batch),
            (bulk.INSIDE_COPY, lambda _: self._interrupt_at("inside_copy")),
            (batch_writer.BEFORE_COMMIT, lambda _: self._interrupt_at("before_commit")),
            (batch_writer.AFTER_COMMIT, lambda _: self._interrupt_at("after_commit")),
            (worker.AFTER_PUBLISH, self._wait_for_acknowledgement),
        ):
            stack.enter_context(fault_point.inject(hook))

    def _select_batch(self, batches):
        if any(batch.facts for batch in batches):
            self._batch_count += 1
            if self._batch_count == INTERRUPTED_BATCH_NUMBER:
                self._sequences = {
                    batch.partition.kafka_partition: batch.sequence
                    for batch in batches
                    if batch.outcomes
                }

    def _wait_for_acknowledgement(self, publisher, _):
        if self._sequences and publisher.drain(90):
            self._interrupt_at("after_acknowledgement")

    def _interrupt_at(self, point):
        if self._sequences and point == self._point:
            print(json.dumps(list(self._sequences.items())), flush=True)
            self._sequences = {}
            os.kill(os.getpid(), self._signal_number)


if __name__ == "__main__":
    worker.MAX_BATCH = BATCH_RECORDS
    with ExitStack() as hooks:
        Interrupter(sys.argv.pop(1), signal.Signals[sys.argv.pop(1)]).inject_hooks(hooks)
        main()
