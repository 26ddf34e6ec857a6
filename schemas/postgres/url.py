"""Parses the PostgreSQL URLs of the projection and of a producer's outbox."""

import re
from urllib.parse import unquote

from sqlalchemy import URL, exc, make_url

from ..errors import InputError

# Disable prepared statements, which a pooler in transaction mode does not support.
DRIVER_OPTIONS = {"prepare_threshold": None, "client_encoding": "utf8"}

FORCE_SYNCHRONOUS_COMMIT = """CASE WHEN current_setting('synchronous_commit') = 'off'
    THEN set_config('synchronous_commit', 'on', true) END"""
"""A SELECT expression that makes COMMIT wait for the WAL flush, which callers rely on."""

_CONNECTION_DEFAULTS = {
    "application_name": "orderlane",
    "connect_timeout": "5",
    # Detect a dead peer in seconds; the operating system's default takes hours.
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "tcp_user_timeout": "15000",
}

# The user and password are delimited as in `make_url`.
_URL_PARTS = re.compile(r"([\w+]+://(?:[^:/]*(?::[^@]*)?@)?)([^/?]*)(.*)", re.DOTALL)
# Matches a URL in which the hosts, optional database name and a query parameter precede any @.
_QUERY_BEFORE_AT_SIGN = re.compile(
    r"[\w+]+://(?:\[[^\]@]*\]|[^:/?@\[]|:[0-9]*(?=[,/?]))*(?:/[^?@]*)?\?[^@=]*=[^@]*@"
)
_HOST_AND_PORT = re.compile(r"(?:\[([^\]]+)\]|([^:\[\]]+))(?::([0-9]+))?")


def parse_postgres_url(text: str, error_prefix: str) -> URL:
    """Parses `text`. Raises an `InputError` that starts with `error_prefix` and omits the URL."""
    try:
        return _parse_url(text)
    except exc.ArgumentError, ValueError:
        raise InputError(
            f"{error_prefix} look like postgresql://user:password@host:5432/name, "
            "with any @ in the password written as %40 and several hosts as host1:5432,host2:5432"
        ) from None


def _parse_url(text: str) -> URL:
    parts = _URL_PARTS.fullmatch(text)
    # An unescaped @ would put the rest of the password into the host, and so into messages.
    if not parts or text.partition("://")[2].partition(":")[2].count("@") > 1:
        raise ValueError("malformed URL")
    prefix, host_list, suffix = parts.groups()
    if _QUERY_BEFORE_AT_SIGN.fullmatch(prefix):
        raise ValueError("unescaped @ in the query string")
    if "," in host_list:
        url = make_url(prefix + suffix)
        url = url.set(query={**_parse_host_list(host_list), **url.query})
    else:
        url = make_url(text)
    if url.get_backend_name() not in ("postgresql", "postgres"):
        raise ValueError("not a PostgreSQL URL")
    url = url.set(drivername="postgresql+psycopg", query={**_CONNECTION_DEFAULTS, **url.query})
    # `create_connect_args` also validates the hosts and ports that the query string lists.
    _, options = url.get_dialect()().create_connect_args(url)
    if "," in options.get("host", "") + options.get("hostaddr", ""):
        # libpq's default is the first host that accepts a connection, which may be a standby.
        url = url.set(query={"target_session_attrs": "primary", **url.query})
    return url


def _parse_host_list(host_list: str) -> dict[str, str]:
    """Converts libpq's `host1:5432,[::1]:5433` to the query parameters that SQLAlchemy accepts."""
    hosts, ports = [], []
    for entry in host_list.split(","):
        if not (match := _HOST_AND_PORT.fullmatch(entry)):
            raise ValueError("malformed host")
        hosts.append(unquote(match[1] or match[2]))
        ports.append(match[3] or "")
    return {"host": ",".join(hosts), "port": ",".join(ports)}
