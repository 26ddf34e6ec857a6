"""Takes checkpoints, trims, and reads the start offsets of both topics."""

from datetime import timedelta
from pathlib import Path

from orderlane import streams
from orderlane.projector.retention.location import Location
from orderlane.projector.retention.manifest import list_checkpoints


def take_checkpoints(ns, directory, count=2):
    """Returns the directories of all the namespace's checkpoints in `directory`, oldest first."""
    for _ in range(count):
        streams.checkpoint(directory, settings=ns.settings)
    names = list_checkpoints(Location.parse(directory), ns.name).complete_names
    return [Path(directory, name) for name in names]


def run_trim(ns, location, keep=timedelta(0), confirm=lambda _: True):
    return streams.trim(location, keep=keep, confirm=confirm, settings=ns.settings)


def read_trim_plan(ns, location, keep=timedelta(0)):
    return run_trim(ns, location, keep, confirm=lambda _: False).plan


def read_start_offsets(ns):
    """Returns the start offsets of the decisions topic, and those of the outcomes topic."""
    return [ns.cluster.get_start_offsets(topic, ns.partitions) for topic in ns.cluster.topic_names]


def read_end_offsets(ns):
    return [ns.cluster.get_end_offsets(topic, ns.partitions) for topic in ns.cluster.topic_names]
