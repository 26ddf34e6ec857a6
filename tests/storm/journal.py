"""Files that stay readable if their writer is killed: JSON lines of entry lists, and counters."""

import json


def append_entries(path, entries):
    """Appends one line to `path`. No fsync is needed, because only processes are killed."""
    with path.open("ab", buffering=0) as file:
        file.write(json.dumps(entries, separators=(",", ":")).encode() + b"\n")


def read_last_entries(path):
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return json.loads(lines[-1]) if lines else []


def increment_counter(directory, name, count):
    """Appends `count` bytes, so that another process can read the counter as the file size."""
    with (directory / f"{name}.counter").open("ab") as file:
        file.write(bytes(count))


def read_counter(directory, pattern):
    return sum(path.stat().st_size for path in directory.glob(f"{pattern}.counter"))
