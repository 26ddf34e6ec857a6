"""Serves the console."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event, Thread

import uvicorn

from ...schemas.errors import InputError
from ...streams.projection import create_database_handle
from ...streams.runtime.addresses import create_listener, format_url, is_loopback
from ...streams.settings import Settings
from .access_control import AccessMiddleware
from .app import create_app
from .renderer import Renderer
from .sampler import OverviewSampler

MIN_TOKEN_CHARACTERS = 16


@contextmanager
def serve_console(settings: Settings, host: str, port: int, token: str | None) -> Iterator[str]:
    """Serves the console and yields its URL. Port 0 selects a free port.

    The database must be reachable at startup.
    """
    if token is None and not is_loopback(host):
        hint = "set ORDERLANE_CONSOLE_TOKEN to a secret"
        raise InputError(f"--host {host!r} is not a loopback address; {hint}")
    if token is not None and len(token) < MIN_TOKEN_CHARACTERS:
        message = f"ORDERLANE_CONSOLE_TOKEN must have at least {MIN_TOKEN_CHARACTERS} characters"
        raise InputError(message)
    settings, stop_event = settings.resolve_addresses(), Event()
    with create_database_handle(settings) as database:
        with database.snapshot():
            pass  # Raises unless the schema exists and is current.
        sampler = OverviewSampler(settings, database)
        app = AccessMiddleware(create_app(Renderer(settings, database, sampler)), token)
        options = {"lifespan": "off", "ws": "none", "access_log": False, "server_header": False}
        config = uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1, **options)  # type: ignore[arg-type]
        server = uvicorn.Server(config)
        with create_listener(host, port) as listener:
            thread = Thread(target=server.run, args=([listener],), daemon=True)
            thread.start()
            sampler.start(stop_event)
            try:
                yield f"{format_url(host, listener)}/"
            finally:
                stop_event.set()
                server.should_exit = True
                thread.join(3)
