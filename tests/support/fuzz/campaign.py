"""Runs a fuzzer under resource limits: python -m tests.support.fuzz.campaign TARGET SEED COUNT."""

import faulthandler
import json
import logging
import resource
import signal
import sys
import traceback
from collections import Counter
from itertools import islice
from random import Random

from tests.support.fuzz import decision_files, lifecycle_files, record_checks
from tests.support.fuzz.records import RECORD_GENERATORS

MEMORY_BYTES = 512 * 2**20
CPU_SECONDS_PER_INPUT = 5
TARGETS = {
    **{kind: record_checks.build_trial_generator(kind) for kind in RECORD_GENERATORS},
    "decision-files": decision_files.generate_decision_file_trials,
    "lifecycle-files": lifecycle_files.generate_file_trials,
    "configurations": lifecycle_files.generate_configuration_trials,
}


def run_fuzzer(target, seed, count):
    """Returns the count of each result, and the first input for each kind of failure."""
    result_counts, failures = Counter(), {}
    trials = TARGETS[target](Random(f"{target} {seed}"))
    for index, (check_input, fuzz_input) in enumerate(islice(trials, count)):
        # SIGPROF terminates the process, so the timeout also ends a hang inside a library.
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS_PER_INPUT)
        try:
            result_counts[check_input(fuzz_input)] += 1
        except Exception as error:
            result_counts["failure"] += 1
            frame = traceback.extract_tb(error.__traceback__)[-1]
            kind = f"{type(error).__name__} at {frame.filename}:{frame.lineno}"
            failures.setdefault(
                kind, f"input {index}: {str(error)[:300]}: {repr(fuzz_input)[:1000]}"
            )
    signal.setitimer(signal.ITIMER_PROF, 0)
    return {"results": dict(result_counts.most_common()), "failures": failures}


if __name__ == "__main__":
    logging.disable()
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    print(json.dumps(run_fuzzer(sys.argv[1], sys.argv[2], int(sys.argv[3])), indent=1))
