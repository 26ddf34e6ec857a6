"""Opens a server's listening socket, and classifies and formats addresses."""

import ipaddress
import socket

from ...schemas.errors import OrderlaneError


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def create_listener(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        hint = "use another --port or --host"
        raise OrderlaneError(f"cannot listen on {host}:{port}: {cause}; {hint}") from None
    # Connections inherit TCP_NODELAY, which avoids a 40 ms delayed ACK before each response body.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def format_url(host: str, listener: socket.socket) -> str:
    return f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
