"""Runs `orderlane policies` or a user's program as a subprocess to monitor and signal."""

import json
import re
import sys

from tests.support.deployment import ORDERLANE, wait_until

ALL_POLICY_FLAGS = "--timers", "--dispatch", "--settle"


def build_patched_command(code):
    """Returns a command that imports the policy modules, runs `code`, then runs `orderlane`."""
    imports = "from orderlane.streams.policies import app, dispatch, rounds, timers"
    entry_point = "from orderlane.cli.main import main; main()"
    return [sys.executable, "-P", "-c", f"{imports}\n{code}\n{entry_point}"]


class Worker:
    def __init__(self, ns, directory, *flags, program=ORDERLANE):
        """Starts in `directory/cwd`. Without `flags`, `program` is the whole command."""
        self.cwd, self.temporary_directory = directory / "cwd", directory / "tmp"
        for path in self.cwd, self.temporary_directory:
            path.mkdir(parents=True, exist_ok=True)
        self._log_path = directory / "output"
        with self._log_path.open("w") as output:
            self.child = ns.start_process(
                *(("policies", *flags) if flags else ()),
                program=program,
                cwd=self.cwd,
                env=ns.environment | {"TMPDIR": str(self.temporary_directory)},
                stdout=output,
                stderr=output,
            )

    @property
    def log(self):
        return self._log_path.read_text()

    @property
    def partitions(self):
        assert self.child.poll() is None, self.log
        matches = re.findall(r"partitions (\[.*\]) are assigned", self.log)
        return json.loads(matches[-1]) if matches else []

    def wait_until(self, condition):
        """Waits for `condition`. Fails immediately, with the log, if the worker exits first."""
        try:
            wait_until(lambda: self.child.poll() is not None or condition())
            assert self.child.poll() is None
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.log}") from None

    def terminate(self):
        assert self.child.poll() is None, self.log
        self.child.terminate()
        return self.child.wait(90)
