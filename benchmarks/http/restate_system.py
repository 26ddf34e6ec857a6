"""Installs and runs the Restate server and the peer's service, `peers/restate/service.ts`."""

import json
import os
import shutil
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import uvloop
from filelock import FileLock

from orderlane.compose.packages import fetch_conda_environment

from ..harness import Harness
from ..peers.peer import BUILD_DIRECTORY, BUILD_TIMEOUT_SECONDS, PEERS_DIRECTORY
from ..throughput import check_totals
from ..workload import Decision, Workload
from .client import HOST, encode_request, fetch_response
from .system import HttpSystem, find_free_ports, stop_on_exit, wait_until_ready

_SOURCE_DIRECTORY = PEERS_DIRECTORY / "restate"
_INSTALL_DIRECTORY = BUILD_DIRECTORY / "restate"
_NODE_SPEC = "nodejs=26"
_ORDERS_QUERY = "SELECT value_utf8 FROM state WHERE service_name = 'Order'"


@contextmanager
def run_restate(harness: Harness, partition_count: int) -> Iterator[HttpSystem]:
    node, server_program = _install_packages()
    ingress_port, admin_port, node_port, service_port = find_free_ports(4)
    log_path = harness.work_directory / "restate.log"
    with ExitStack() as stack:
        data_directory = stack.enter_context(
            tempfile.TemporaryDirectory(dir=harness.work_directory)
        )
        log = stack.enter_context(log_path.open("ab"))

        def start_process(*command: str | Path, **variables: str) -> subprocess.Popen[bytes]:
            process = subprocess.Popen(
                command, cwd=data_directory, env=os.environ | variables, stdout=log, stderr=log
            )
            return stack.enter_context(stop_on_exit(process))

        service = start_process(
            *(node, "--max-semi-space-size=64", _INSTALL_DIRECTORY / "service.ts"),
            PORT=str(service_port),
            NODE_ENV="production",
            RESTATE_LOGGING="ERROR",
        )
        server = start_process(
            *(server_program, "--no-logo", "--config-file", _SOURCE_DIRECTORY / "restate.toml"),
            RESTATE_DEFAULT_NUM_PARTITIONS=str(partition_count),
            RESTATE_BIND_ADDRESS=f"{HOST}:{node_port}",
            RESTATE_ADMIN__BIND_ADDRESS=f"{HOST}:{admin_port}",
            RESTATE_INGRESS__BIND_ADDRESS=f"{HOST}:{ingress_port}",
        )
        deployment = json.dumps({"uri": f"http://{HOST}:{service_port}"}).encode()
        for port, request in (
            (admin_port, encode_request("/deployments", {}, deployment)),
            (ingress_port, encode_request("/Resource/probe/setCapacity", {}, b'{"capacity": 0}')),
        ):
            wait_until_ready(server, log_path, port, request)
        process_ids = {"server": server.pid, "service": service.pid}
        yield HttpSystem(ingress_port, process_ids, partial(_check_result, admin_port), _get_path)


def _install_packages() -> tuple[Path, Path]:
    """Returns the paths of Node.js and of the server's native program."""
    node_directory = fetch_conda_environment(_NODE_SPEC) / "bin"
    manifest = (_SOURCE_DIRECTORY / "package.json").read_text()
    stamp_file = _INSTALL_DIRECTORY / "installed"
    _INSTALL_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with FileLock(BUILD_DIRECTORY / "restate.lock", timeout=BUILD_TIMEOUT_SECONDS):
        shutil.copytree(_SOURCE_DIRECTORY, _INSTALL_DIRECTORY, dirs_exist_ok=True)
        if not stamp_file.exists() or stamp_file.read_text() != manifest:
            # The only install script is Scarf's, which reports the installation.
            flags = "--ignore-scripts", "--no-package-lock", "--no-audit", "--no-fund", "--silent"
            subprocess.run(
                [node_directory / "npm", "install", *flags],
                cwd=_INSTALL_DIRECTORY,
                env=os.environ | {"PATH": f"{node_directory}{os.pathsep}{os.environ['PATH']}"},
                check=True,
                timeout=BUILD_TIMEOUT_SECONDS,
            )
            stamp_file.write_text(manifest)
    pattern = "node_modules/@restatedev/restate-server-*/bin/restate-server"
    return node_directory / "node", next(_INSTALL_DIRECTORY.glob(pattern))


def _get_path(decision: Decision) -> str:
    if "order_id" in decision:
        return f"/Order/{decision['lane']}.{decision['order_id']}/decide"
    kind = "merchant" if "merchant_id" in decision else "courier"
    return f"/Resource/{decision['lane']}.{kind}.{decision[f'{kind}_id']}/setCapacity"


def _check_result(admin_port: int, workload: Workload) -> None:
    query = json.dumps({"query": _ORDERS_QUERY}).encode()
    request = encode_request("/query", {"Accept": "application/json"}, query)
    response = uvloop.run(fetch_response(admin_port, request)).check_status()
    states, balances = Counter[str](), Counter[str]()
    for row in json.loads(response.body)["rows"]:
        order = json.loads(row["value_utf8"])
        states[order["state"]] += 1
        for payer, payee, amount in order["transfers"]:
            balances[payer] -= amount
            balances[payee] += amount
    check_totals(workload, dict(states), dict(balances))
