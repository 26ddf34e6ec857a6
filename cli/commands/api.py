"""The commands of the HTTP API: `serve` and `token`."""

import re
from datetime import timedelta
from typing import Annotated

from typer import Option

from ... import streams
from ...schemas.errors import InputError
from ...streams.api.callers import Role
from ...streams.settings import DEFAULT_API_PORT, Settings
from .services import LogFormat, MetricsHost, MetricsPort, Port, Workers, configure_service_process

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_SUBJECT_HELP = "The id of the merchant, courier or customer."


def serve(
    settings: Settings,
    port: Port = DEFAULT_API_PORT,
    host: Annotated[str, Option(metavar="ADDRESS", help="Bind address.")] = "127.0.0.1",
    workers: Workers = 1,
    metrics_port: MetricsPort = None,
    metrics_host: MetricsHost = "127.0.0.1",
    log_format: LogFormat = None,
) -> None:
    """Serve the HTTP API. Needs ORDERLANE_API_SECRET or ORDERLANE_API_JWKS."""
    streams.serve(
        host=host,
        port=port,
        workers=workers,
        metrics_port=metrics_port,
        metrics_host=metrics_host,
        on_ready=lambda url: print(url, flush=True),
        stop=configure_service_process(log_format),
        settings=settings,
    )


def token(
    settings: Settings,
    tenant: Annotated[str, Option(help="The tenant that the token can use.")],
    role: Annotated[Role, Option(help="What the token may do.")],
    subject: Annotated[str | None, Option(metavar="ID", help=_SUBJECT_HELP)] = None,
    lane: Annotated[str | None, Option(help="The only lane. Required for a party.")] = None,
    expires: Annotated[str, Option(metavar="DURATION", help="Such as 90s, 15m, 1h or 7d.")] = "1h",
) -> None:
    """Print a token for the HTTP API, signed with ORDERLANE_API_SECRET."""
    if not (match := re.fullmatch(r"([0-9]{1,7})([smhd])", expires.strip().lower())):
        raise InputError(
            f"--expires is {expires!r}; expected a duration such as 90s, 15m, 1h or 7d"
        )
    duration = timedelta(seconds=int(match[1]) * _UNIT_SECONDS[match[2]])
    print(
        streams.token(
            tenant=tenant,
            role=role,
            subject=subject,
            lane=lane,
            expires=duration,
            settings=settings,
        )
    )
