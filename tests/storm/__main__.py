"""Injects seeded faults on real servers, then audits the result. Exits 1 on a finding."""

import argparse
import os
import secrets
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from tests.storm.schedule import KINDS
from tests.storm.storm import RETENTION_COUNTERS, Storm

_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.storm", description=__doc__)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    parser.add_argument(
        "--faults",
        type=_parse_positive_integer,
        default=500,
        help="minimum number of injected faults",
    )
    parser.add_argument(
        "--decisions",
        type=_parse_positive_integer,
        default=1_000_000,
        help="minimum number of acknowledged decisions",
    )
    options = parser.parse_args()
    _unset_deployment_variables()
    for signal_number in _SIGNALS:
        signal.signal(signal_number, _handle_signal)
    directory = Path(tempfile.mkdtemp(prefix="orderlane-storm-"))
    print(f"seed {options.seed}; logs are in {directory}, and are kept on a finding", flush=True)
    storm = Storm(directory, options.seed, options.faults, options.decisions)
    try:
        storm.run()
    except KeyboardInterrupt:
        sys.exit(f"interrupted before the audit finished; logs are kept in {directory}")
    finally:
        print(*storm.report.format_details(), sep="\n")
    print(*_format_summary(storm), sep="\n")
    if storm.report.findings:
        sys.exit(1)
    shutil.rmtree(directory)


def _parse_positive_integer(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected an integer of at least 1, got {text}")
    return int(text)


def _unset_deployment_variables():
    """Unsets ORDERLANE_* variables, so that no process connects to a developer's deployment."""
    for name in list(os.environ):
        if name.startswith("ORDERLANE_") and name != "ORDERLANE_CACHE":
            del os.environ[name]


def _handle_signal(*_):
    """Raises `KeyboardInterrupt` once, so that a second signal cannot abort server shutdown."""
    for signal_number in _SIGNALS:
        signal.signal(signal_number, lambda *_: None)
    raise KeyboardInterrupt


def _format_summary(storm):
    counters = storm.report.counters
    yield from (f"{storm.injected_counts[str(kind)]:>11,}  {kind}" for kind in KINDS)
    yield f"{storm.skipped_count:>11,}  skipped: the target was down or already had a fault\n"
    yield from (f"{count:>11,}  {name}" for name, count in sorted(counters.items()))
    yield "\n" + ", ".join(f"{name} {seconds} s" for name, seconds in storm.phase_seconds.items())
    yield ", ".join(f"{counters[name]:,} {name}" for name in RETENTION_COUNTERS)
    yield (
        f"seed {storm.seed}: {storm.injected_counts.total():,} faults, "
        f"{counters['acknowledged']:,} decisions; "
        f"{storm.report.format_totals()}"
    )


if __name__ == "__main__":
    main()
