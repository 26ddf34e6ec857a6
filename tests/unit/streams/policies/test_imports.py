"""The test engine imports the policies, so they must not load a server client or the solver."""

import subprocess
import sys

PROGRAM = """
import sys
from orderlane.streams.policies.selection import create_policies
create_policies(timers=True, settle=True, cost=max)
print(*sys.modules)
"""


def test_creating_policies_imports_no_client_or_solver():
    modules = subprocess.check_output([sys.executable, "-c", PROGRAM], text=True).split()

    assert "orderlane.streams.policies.dispatch" in modules
    assert {"sqlalchemy", "faust", "confluent_kafka", "numpy", "scipy"}.isdisjoint(modules)
