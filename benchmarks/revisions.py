"""Compares this checkout's throughput with that of an earlier commit, on the same servers."""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from orderlane.streams import Settings

from .harness import Harness
from .throughput import format_ratio
from .variations import run_hot_lane, run_standard
from .workload import Workload

RELEASE_REVISION = "c2ea1a5"
"""The commit of release 0.1."""
_REPOSITORY = Path(__file__).parents[1]


class RevisionHarness(Harness):
    """Runs the commands of `revision`, with this interpreter and its libraries."""

    def __init__(self, harness: Harness, revision: str) -> None:
        super().__init__(harness.stack, harness.work_directory)
        source_directory = self.work_directory / f"source-{revision}"
        self._package_directory = self.work_directory / f"package-{revision}"
        install = sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"
        for command in (
            ("git", "clone", "--quiet", "--no-checkout", _REPOSITORY, source_directory),
            ("git", "-C", source_directory, "checkout", "--quiet", revision),
            (*install, "--target", self._package_directory, source_directory),
        ):
            subprocess.run(command, check=True)

    def initialize_namespace(self, settings: Settings, partitions: int, _: object) -> None:
        command = self.start_command(settings, "init", "--partitions", str(partitions))
        command.wait()
        self.check_exit_status(command, "init")

    def start_command(self, settings: Settings, *arguments: str) -> subprocess.Popen[bytes]:
        return super().start_command(settings, *arguments, PYTHONPATH=str(self._package_directory))


def generate_report(
    harness: Harness, workload: Workload, revision: str, run_count: int
) -> Iterator[str]:
    harnesses = harness, RevisionHarness(harness, revision)
    for name, run_workload in ("standard", run_standard), ("one lane", run_hot_lane):
        rounds = [[run_workload(side, workload)[0] for side in harnesses] for _ in range(run_count)]
        rates, old_rates = zip(*rounds, strict=True)
        medians = f"{median(rates):,.0f}/s, and {median(old_rates):,.0f}/s at {revision}"
        yield f"{name}: {medians}; {format_ratio(rates, old_rates)}"
