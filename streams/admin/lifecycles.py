"""Lists the active lifecycles, and adds or replaces a lifecycle on the decisions log."""

import logging

from msgspec.structs import replace
from sqlalchemy import Connection

from ...projector.queries.order_counts import count_active_orders_by_state
from ...projector.queries.used_actions import find_stored_action
from ...projector.storage.partitions import read_partitions
from ...schemas.codecs.records import encode_control
from ...schemas.errors import InputError
from ...schemas.lifecycle.catalog import add_lifecycle_file, get_cached_catalog
from ...schemas.lifecycle.effects import describe_resource_state
from ...schemas.lifecycle_check import check_lifecycle
from ...schemas.messages.control import Configuration
from ...schemas.messages.entries import Operation
from ..kafka.cluster import Cluster
from ..kafka.configuration import read_producer_configuration, replace_configuration
from ..kafka.registry import get_schema_registry
from ..processor.record_decoder import EntryDecoder
from ..settings import Settings
from .configuration import get_files_by_name, read_latest_configuration, scan_unprocessed_records

MAX_CONFIGURATION_BYTES = 512 * 1024

log = logging.getLogger("orderlane")


def lifecycles(*, settings: Settings | None = None) -> dict[str, str]:
    """Returns the TOML text of each active lifecycle, by name. Only Kafka is accessed."""
    cluster = Cluster(settings or Settings())
    return get_files_by_name(read_producer_configuration(cluster).lifecycles)


def activate_lifecycle(connection: Connection, cluster: Cluster, file: str) -> bool:
    """Activates the lifecycle in `file`. Returns False if that lifecycle is already active."""
    configuration, replaced_actions = plan_replacement(connection, cluster, file)
    if configuration:
        replace_configuration(cluster, configuration)
    for action in replaced_actions:
        log.warning("edge %s permanently replaces the built-in action in this namespace", action)
    return configuration is not None


def plan_replacement(
    connection: Connection, cluster: Cluster, file: str
) -> tuple[Configuration | None, list[str]]:
    """Validates `file`.

    Returns the configuration to write, or None if `file` is active, and the built-in actions that
    the edges of `file` would newly replace.
    """
    old_config = read_latest_configuration(cluster, read_partitions(connection, [0])[0])
    catalog = get_cached_catalog(old_config.lifecycles)
    lifecycle = check_lifecycle(file, catalog)
    replaced_actions = sorted(catalog.ledger_actions.intersection(lifecycle.edges))
    configuration = replace(old_config, lifecycles=add_lifecycle_file(old_config.lifecycles, file))
    if configuration != old_config:
        if (size := len(encode_control(configuration))) > MAX_CONFIGURATION_BYTES:
            raise InputError(
                f"the lifecycles, including replaced versions, total {size:,} bytes, "
                f"which exceeds the limit of {MAX_CONFIGURATION_BYTES // 1024} KiB"
            )
        _check_open_orders_supported(connection, file)
        _check_actions_unused(connection, cluster, replaced_actions)
    elif read_producer_configuration(cluster).lifecycles == old_config.lifecycles:
        # The producers' copy is written last, so every partition already has the configuration.
        return None, []
    return configuration, replaced_actions


def _check_actions_unused(connection: Connection, cluster: Cluster, actions: list[str]) -> None:
    """Raises `InputError` if a decision has used one of the built-in `actions`."""
    if actions and (action := _find_used_action(connection, cluster, actions)):
        raise InputError(
            f"edge {action!r} would replace the built-in action {action}, which this namespace "
            "already uses; rename the edge; no change was made"
        )


def _find_used_action(connection: Connection, cluster: Cluster, actions: list[str]) -> str | None:
    # Read the log first, so that a record which is applied meanwhile is found in the database.
    for partition in read_partitions(connection):
        decoder = EntryDecoder(partition, get_schema_registry(cluster.settings))
        for messages in scan_unprocessed_records(cluster, partition):
            for entry in decoder.decode(messages):
                if isinstance(entry, Operation) and entry.decision.action in actions:
                    return entry.decision.action
    return find_stored_action(connection, actions)


def _check_open_orders_supported(connection: Connection, file: str) -> None:
    # The state keys include the payments that closing charges settle in a non-terminal state.
    catalog = get_cached_catalog((file,))
    (lifecycle,) = catalog.versions
    counts = count_active_orders_by_state(connection, lifecycle.name)
    if problems := "".join(
        f"  state {state} ({describe_resource_state(resource_state)}): order count {count:,}, "
        f"such as order {order_id}\n"
        for state, resource_state, count, order_id in counts
        if (lifecycle.name, state, True, resource_state) not in catalog.lifecycles_by_state_key
    ):
        raise InputError(
            f"the new lifecycle {lifecycle.name!r} does not support the states of these open "
            f"orders:\n{problems}finish the orders, or keep these states; no change was made"
        )
