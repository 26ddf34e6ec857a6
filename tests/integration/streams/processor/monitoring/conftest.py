import pytest

from orderlane.streams.processor import config_checks, monitor


@pytest.fixture(autouse=True)
def short_intervals(monkeypatch):
    """Shortens the intervals of a processor that runs in the test's process."""
    monkeypatch.setattr(monitor, "STATUS_POLL_SECONDS", 0.1)
    monkeypatch.setattr(monitor, "ERROR_EXPIRY_SECONDS", 0.5)
    monkeypatch.setattr(monitor, "REPORT_INTERVAL_SECONDS", 0.02)
    monkeypatch.setattr(config_checks, "CHECK_INTERVAL_SECONDS", 0.2)
