"""Runs one operator command, and prints its result as JSON. Exits 1 if it was interrupted.

Usage: command.py NAME PARAMETERS
PARAMETERS is a JSON object. With `kill_index`, the process sends itself SIGKILL after that many
of the command's fault points have been passed.
"""

import itertools
import json
import os
import signal
import sys
import time
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from threading import Timer

from confluent_kafka import KafkaException

from orderlane import streams
from orderlane.schemas.errors import OrderlaneError, UnavailableError
from orderlane.streams.admin.parallel import MIN_PARALLEL_RECORDS
lazy from orderlane.projector.retention import archive_files, checkpoint_load
lazy from orderlane.streams.admin.retention import archive_batches, trim_configuration
lazy from orderlane.streams.admin.retention.checkpoint import AFTER_STEP
lazy from orderlane.streams.admin.retention.trim import BEFORE_DELETE
lazy from tests.storm.audit import trims

_RETRY_SECONDS = 60


def run_rebuild(location):
    result = streams.rebuild(repair=True, from_location=location)
    return {name: list(map(str, getattr(result, name))) for name in ("repaired", "differences")}


def run_cleanup(tenant):
    return {"applied": streams.cleanup(tenant, all=True, confirm=lambda plan: True).applied}


def run_checkpoint(location, kill_index=None):
    with _inject_kill(kill_index, AFTER_STEP):
        return {"name": streams.checkpoint(location).name}


def run_init(location, kill_index=None):
    with _inject_kill(kill_index, checkpoint_load.AFTER_LOAD_STEP):
        return {"checkpoint": streams.init(from_location=location).checkpoint}


def run_trim(location, journal_directory, seconds, kill_index=None):
    settings, keep = streams.Settings(), timedelta(seconds=seconds)
    copy_arguments = settings.kafka, settings.namespace, Path(journal_directory)
    trims.copy_topics(*copy_arguments)
    points = trim_configuration.BEFORE_APPEND, trim_configuration.AFTER_APPEND, BEFORE_DELETE
    with _inject_kill(kill_index, *points):
        _retry_while_unavailable(lambda: streams.trim(location, keep=keep, confirm=lambda _: True))
    return {"trimmed_outcomes": trims.journal_trim(*copy_arguments)}


def run_archive(location, seconds, kill_index=None):
    def confirm_plan(plan):
        # A large archive runs in child processes, which have no hooks.
        if kill_index is not None and plan.facts >= MIN_PARALLEL_RECORDS:
            timer = Timer(kill_index / 2, _kill_process)
            timer.daemon = True
            timer.start()
        return True

    options = {"older_than": timedelta(seconds=seconds), "confirm": confirm_plan}
    with _inject_kill(
        kill_index,
        *(archive_batches.AFTER_EXPORT, archive_batches.AFTER_STAGING, archive_batches.BEFORE_SEND),
        *(archive_batches.AFTER_APPLIED, archive_batches.BEFORE_CONFIRM),
        *(archive_files.AFTER_FILE_PUBLISHED, archive_files.AFTER_MANIFEST_PUBLISHED),
    ):
        result = _retry_while_unavailable(lambda: streams.archive(location, **options))
    return {"orders": result.orders}


def _inject_kill(kill_index, *fault_points):
    stack, indexes = ExitStack(), itertools.count()
    for fault_point in fault_points:
        stack.enter_context(
            fault_point.inject(lambda *_: next(indexes) == kill_index and _kill_process())
        )
    return stack


def _kill_process():
    os.kill(os.getpid(), signal.SIGKILL)


def _retry_while_unavailable(call):
    """Retries `call`, which needs a processor: worker faults often leave a partition unowned."""
    deadline = time.monotonic() + _RETRY_SECONDS
    while True:
        try:
            return call()
        except UnavailableError:
            if time.monotonic() > deadline:
                raise
        time.sleep(1)


_COMMANDS = {
    "rebuild": run_rebuild,
    "cleanup": run_cleanup,
    "checkpoint": run_checkpoint,
    "init": run_init,
    "trim": run_trim,
    "archive": run_archive,
}

if __name__ == "__main__":
    try:
        print(json.dumps(_COMMANDS[sys.argv[1]](**json.loads(sys.argv[2]))))
    except (OrderlaneError, KafkaException, TimeoutError) as error:
        sys.exit(str(error))
