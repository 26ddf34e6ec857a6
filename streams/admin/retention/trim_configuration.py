"""Appends the configuration record that every partition retains after a trim."""

from ....projector.storage.locks import acquire_advisory_lock, check_connection
from ....projector.storage.partitions import read_partitions
from ....schemas.errors import NotKnownYet, OrderlaneError
from ....schemas.fault_points import FaultPoint
from ....schemas.times import to_micros
from ...kafka.configuration import encode_compatible_record, publish_producer_configuration
from ...producer.sender import Sender
from ...runtime.timeouts import WaitTimeout
from ..configuration import read_latest_configuration
from ..maintenance import check_control_outcome
from .trim_state import LiveLog

BEFORE_APPEND = FaultPoint[[]]()
"""Triggers under `init`'s lock, after the latest configuration has been read."""
AFTER_APPEND = FaultPoint[[]]()


def append_configuration(live_log: LiveLog, timeout: float | None) -> int:
    """Repeats each partition's latest configuration, which changes nothing, and awaits the outcome.

    Returns the earliest append time of the records, in microseconds.
    """
    cluster, settings = live_log.cluster, live_log.cluster.settings
    with Sender(settings, WaitTimeout(timeout), track_offsets=True) as sender:
        with live_log.database.transaction() as connection:
            # Without this lock, the record could revert a concurrent `init --lifecycle`.
            acquire_advisory_lock(connection, settings.namespace)
            partitions = read_partitions(connection)
            configurations = [read_latest_configuration(cluster, row) for row in partitions]
            if len(set(configurations[: configurations[0].partitions])) > 1:
                raise OrderlaneError(
                    "the partitions have different configurations, because an `orderlane init` was "
                    "interrupted; run it again, with the same --lifecycle"
                )
            BEFORE_APPEND.trigger()
            check_connection(connection)
            publish_producer_configuration(cluster, configurations[0])
            check_connection(connection)
            for partition_id, configuration in enumerate(configurations):
                sender.send_to_partition(partition_id, *encode_compatible_record(configuration))
            sender.flush()
            AFTER_APPEND.trigger()
        try:
            outcomes = sender.wait_for_outcomes()
        except NotKnownYet as error:
            raise NotKnownYet(
                "no processor applied trim's configuration records before the timeout, so nothing "
                "was deleted and no deletion is queued; see `orderlane status`, and run trim again"
            ) from error
    for outcome in outcomes:
        check_control_outcome(outcome, "configuration")
    return min(to_micros(outcome.at) for outcome in outcomes)
