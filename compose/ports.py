"""Chooses loopback ports, and persists them so that a restarted server keeps its address."""

import random
import socket
from pathlib import Path

import msgspec

from ..schemas.errors import UnavailableError
from .files import write_private_file

HOST = "127.0.0.1"
# `PORT_RANGE` is below the ephemeral port range, so that an outgoing connection cannot
# bind the port of a stopped server.
PORT_RANGE = range(20_000, 32_000)
MAX_ATTEMPTS = 200


def choose_ports(ports_file: Path, port_count: int) -> list[int]:
    """Returns `port_count` free ports, reusing the free ports saved in `ports_file`."""
    saved_ports = _read_saved_ports(ports_file)
    ports: list[int] = []
    for index in range(port_count):
        # Avoid the global generator: callers with the same seed would choose the same ports.
        random_ports = random.SystemRandom().sample(PORT_RANGE, MAX_ATTEMPTS)
        new_ports = [port for port in random_ports if port not in saved_ports]
        candidates = saved_ports[index : index + 1] + new_ports
        ports.append(_find_free_port([port for port in candidates if port not in ports]))
    write_private_file(ports_file, msgspec.json.encode(ports))
    return ports


def _read_saved_ports(ports_file: Path) -> list[int]:
    try:
        return msgspec.json.decode(ports_file.read_bytes(), type=list[int])
    except FileNotFoundError, msgspec.DecodeError:
        return []


def _find_free_port(candidates: list[int]) -> int:
    for port in candidates:
        try:
            socket.create_server((HOST, port)).close()
        except OSError:
            continue
        return port
    raise UnavailableError(f"No free port on {HOST} among {len(candidates)} candidates.")
