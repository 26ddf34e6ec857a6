"""The entry point. Slow imports are deferred until a SIGINT handler is installed."""

import os
import signal
from contextlib import suppress

lazy from .main import main as run_cli


def main() -> None:
    # A shell starts background jobs with SIGINT ignored. Preserve that disposition.
    handles_sigint = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if handles_sigint:
        signal.signal(signal.SIGINT, _exit_interrupted)
    try:
        run_command = run_cli  # Resolves the lazy import while `_exit_interrupted` is set.
        # Restore the default handler, so that Ctrl-C unwinds the command and runs its cleanup.
        if handles_sigint:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        run_command()
    except KeyboardInterrupt:  # Typer handles interrupts raised inside a command.
        _exit_interrupted()


def _exit_interrupted(*_: object) -> None:
    """Exits immediately, because an import could suppress or replace KeyboardInterrupt."""
    with suppress(OSError):
        os.write(2, b"orderlane: interrupted by SIGINT (Ctrl-C)\n")
    os._exit(128 + signal.SIGINT)
