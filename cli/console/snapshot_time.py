"""Converts stored times to the monotonic clock, from which a page computes ages."""

import time
from datetime import datetime

from sqlalchemy import Connection

from ...projector.storage.clock import read_server_time
from ...schemas.times import to_datetime


class SnapshotTime:
    """The time of a snapshot. Ages use the database's clock, since the console's may be skewed."""

    def __init__(self, connection: Connection) -> None:
        self.wall_time = to_datetime(read_server_time(connection))
        self.monotonic_time = time.monotonic()

    def to_monotonic(self, value: datetime) -> float:
        return self.monotonic_time - (self.wall_time - value).total_seconds()
