"""`require_confirmation` suggests `--yes` only if it cannot prompt."""

import io
import os

import pytest

from orderlane.cli.options import require_confirmation
from orderlane.schemas.errors import OrderlaneError


def test_the_error_suggests_yes_only_without_a_terminal(monkeypatch):
    master_fd, slave_fd = os.openpty()
    with os.fdopen(master_fd, "wb", buffering=0) as master, os.fdopen(slave_fd) as terminal:
        master.write(b"n\n")
        monkeypatch.setattr("sys.stdin", terminal)
        with pytest.raises(OrderlaneError, match=r"not confirmed and made no change$"):
            require_confirmation(False)

    monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))
    with pytest.raises(OrderlaneError, match=r"not a terminal.*pass --yes"):
        require_confirmation(False)
