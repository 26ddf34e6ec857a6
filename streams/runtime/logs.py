"""Logs to stderr as text or JSON lines (ORDERLANE_LOG_FORMAT), and logs a long task's progress."""

import json
import logging
import os
import sys
import threading
import time
from datetime import UTC, datetime
from typing import Any

FORMAT_VARIABLE = "ORDERLANE_LOG_FORMAT"
_DUPLICATE_WINDOW_SECONDS = 10
_LOG_INTERVAL_SECONDS = 2


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return escape_unprintable(super().formatMessage(record))

    def formatException(self, ei: Any) -> str:
        """Indents the traceback, so that no traceback line can be mistaken for a log entry."""
        lines = super().formatException(ei).split("\n")
        return "\n".join(f"  {escape_unprintable(line)}" for line in lines)


def escape_unprintable(line: str) -> str:
    """Escapes control characters, so that a user's id cannot move the cursor or forge a line."""
    if line.isprintable():
        return line
    return "".join(
        character if character.isprintable() else ascii(character)[1:-1] for character in line
    )


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


class _DuplicateFilter(logging.Filter):
    """Drops repeated aiokafka messages, which occur 80 times a second while Kafka is down."""

    def __init__(self) -> None:
        self._window_start = 0.0
        self._seen_messages: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        if not record.name.startswith("aiokafka"):
            return True
        if (now := time.monotonic()) - self._window_start > _DUPLICATE_WINDOW_SECONDS:
            self._window_start, self._seen_messages = now, set()
        is_new = (message := record.getMessage()) not in self._seen_messages
        self._seen_messages.add(message)
        return is_new


def is_json_log_format() -> bool:
    return os.environ.get(FORMAT_VARIABLE, "").lower() == "json"


def log_to_stderr(level: int, *, has_timestamps: bool = True) -> None:
    """Sets the `orderlane` logger to `level`. Libraries log at WARNING and above."""
    prefix = "%(asctime)s [%(process)d] %(levelname)s " if has_timestamps else ""
    text_format = f"{prefix}%(message)s"
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if is_json_log_format() else _TextFormatter(text_format))
    handler.addFilter(_DuplicateFilter())
    logging.getLogger().handlers[:] = [handler]
    logging.getLogger("orderlane").setLevel(level)
    if has_timestamps or is_json_log_format():
        _install_exception_hooks()


def _install_exception_hooks() -> None:
    """Logs warnings and uncaught exceptions, which Python would otherwise print unformatted."""

    def log_exception(*exc_info: Any) -> None:
        if exc_info[0] is not SystemExit:
            logging.getLogger("orderlane").critical("uncaught exception", exc_info=exc_info)

    def log_hook_arguments(arguments: Any) -> None:
        log_exception(arguments.exc_type, arguments.exc_value, arguments.exc_traceback)

    logging.captureWarnings(True)
    sys.excepthook = log_exception
    threading.excepthook = sys.unraisablehook = log_hook_arguments


class Progress:
    def __init__(self, description: str, total: int) -> None:
        self._description, self._total = description, total
        self._last_log_time = time.monotonic()

    def report_count(self, completed_count: int) -> None:
        if time.monotonic() - self._last_log_time > _LOG_INTERVAL_SECONDS:
            self._last_log_time = time.monotonic()
            counts = f"{completed_count:,}", f"{self._total:,}"
            logging.getLogger("orderlane").info("%s: %s of %s", self._description, *counts)
