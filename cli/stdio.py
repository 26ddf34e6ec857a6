"""Handles standard streams that were closed before startup, which Python sets to None."""

import io
import os
import sys
from typing import Never

from ..schemas.errors import InputError

_COMMANDS_WITHOUT_OUTPUT = ("process", "policies", "console", "down")


class _ClosedInput(io.TextIOBase):
    """Replaces a closed stdin. Raises only on a read or a prompt, which most commands omit."""

    @property
    def buffer(self) -> Never:
        raise InputError("standard input is closed; pipe the input or pass a file path")

    def isatty(self) -> Never:
        raise InputError("standard input is closed, so the prompt cannot be read; pass --yes")


def replace_closed_streams() -> None:
    """Replaces closed streams. Raises `InputError` if the command needs a closed stdout."""
    # Open /dev/null on each closed descriptor from 0 to 2. Otherwise a socket or database file
    # would reuse the descriptor and receive writes to stdout or stderr.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stdin = sys.stdin or _ClosedInput()
    sys.stderr = sys.stderr or os.fdopen(2, "w", errors="backslashreplace", closefd=False)
    is_output_closed = not sys.stdout
    sys.stdout = sys.stdout or os.fdopen(1, "w", closefd=False)
    if is_output_closed and next(iter(sys.argv[1:]), None) not in _COMMANDS_WITHOUT_OUTPUT:
        raise InputError("standard output is closed; to discard the output, redirect to /dev/null")
