"""The `init` command creates or migrates a namespace's topics and schema."""

import logging
import os
from functools import partial
from pathlib import Path

from msgspec import Struct
from sqlalchemy import Connection

from ...projector.storage.database import read_schema_version
from ...projector.storage.distribution import (
    create_shard_schemas,
    distribute_new_tables,
    grant_shard_views_on_nodes,
)
from ...projector.storage.leases import revoke_all_leases
from ...projector.storage.locks import acquire_advisory_lock
from ...projector.storage.partitions import Partition, add_partitions, read_partitions
from ...projector.storage.server import check_server
from ...projector.storage.tables import SCHEMA_VERSION
from ...schemas.errors import InputError, OrderlaneError
from ...schemas.lifecycle.parser import read_lifecycle_file, read_shipped_lifecycle
from ...schemas.lifecycle_check import check_lifecycle
from ...schemas.messages.control import RULES_BY_OUTCOME_VERSION, RULES_VERSION, Configuration
from ...schemas.messages.validation import MAX_PARTITIONS
from ..kafka.cluster import Cluster
from ..kafka.configuration import (
    publish_producer_configuration,
    read_configuration,
    write_configuration,
)
from ..kafka.registry import get_schema_registry
from ..kafka.topics import check_topics, create_missing_topics
from ..processor.config_checks import find_durability_warnings
from ..processor.halts import TopicSnapshot, get_log_identity
from ..projection import create_database_handle
from ..settings import Settings
from .configuration import recover_configuration, upgrade_configuration
from .lifecycles import activate_lifecycle, plan_replacement

# These imports are lazy, so that `adopt` and `skip`, which import this module, do not load Alembic,
# and only `init --from` loads Arrow.
lazy from ...projector.storage.migrations import migrate
lazy from .retention.checkpoint_source import restore_checkpoint

DEFAULT_PARTITIONS = 12

log = logging.getLogger("orderlane")


class Namespace(Struct, frozen=True):
    name: str
    partitions: int
    created: bool
    """False if the schema already existed."""
    lifecycle: str | None = None
    """The name of the lifecycle that this call activated, if any."""
    migrated: bool = False
    outcome_version: int = max(RULES_BY_OUTCOME_VERSION)
    """The version of the outcome schema that is published for decisions sent from now on."""
    checkpoint: str | None = None
    """The directory of the checkpoint that this call loaded, if any."""
    needs_adopt: bool = False
    """Whether the loaded checkpoint does not match the topics, so that `adopt` must follow."""


def init(
    partitions: int | None = None,
    *,
    lifecycle: str | Path | None = None,
    outcome_version: int | None = None,
    from_location: str | os.PathLike[str] | None = None,
    for_adopt: bool = False,
    settings: Settings | None = None,
) -> Namespace:
    """Creates or migrates the namespace. The call is idempotent and safe to run concurrently.

    The partition count cannot change after the first call. `lifecycle` is a TOML file or the name
    of a shipped lifecycle. The lifecycle is added, or replaces the active lifecycle with the same
    name.

    `outcome_version` is the version of the outcome schema to publish. It can be raised, but never
    lowered. By default, an existing namespace keeps its version and a new one gets the newest.

    `from_location` is a checkpoint, or a location whose latest checkpoint is used. The checkpoint
    is loaded into an empty database in one transaction. With `for_adopt`, it is loaded even if the
    topics were replaced or have lost records, and `adopt` must follow.
    """
    if for_adopt and (
        from_location is None or (partitions, lifecycle, outcome_version) != (None,) * 3
    ):
        raise InputError(
            "for_adopt needs from_location, and excludes partitions, lifecycle and outcome_version"
        )
    if outcome_version is not None and outcome_version not in RULES_BY_OUTCOME_VERSION:
        choices = " or ".join(map(str, RULES_BY_OUTCOME_VERSION))
        raise InputError(f"outcome_version must be {choices}, got {outcome_version!r}")
    min_rules_version = RULES_BY_OUTCOME_VERSION[outcome_version or 1]
    initial_rules_version = min_rules_version if outcome_version else RULES_VERSION
    if partitions is not None and not 1 <= partitions <= MAX_PARTITIONS:
        raise InputError(f"partitions must be 1 to {MAX_PARTITIONS}, got {partitions}")
    file = None if lifecycle is None else read_lifecycle_file(lifecycle)
    name = None if file is None else check_lifecycle(file).name
    settings = settings or Settings()
    cluster = Cluster(settings)
    with create_database_handle(settings) as database:
        with database.transaction() as connection:
            acquire_advisory_lock(connection, settings.namespace)
            check_server(connection)
            check_topics(cluster)
            version = read_schema_version(connection)
            checkpoint_label = None
            distribute_tables = partial(distribute_new_tables, database, connection)
            if from_location is None:
                migrate(connection, settings.namespace)
                if version is None:
                    # This step can fail, so it precedes the topics, whose size is permanent.
                    distribute_tables(_get_partition_count(cluster, partitions))
            else:
                _require_empty_database(version, settings.namespace)
                checkpoint, needs_adopt = restore_checkpoint(
                    connection, cluster, from_location, for_adopt, distribute_tables
                )
                checkpoint_label = str(checkpoint)
                if needs_adopt:
                    stored = read_partitions(connection, [0])[0].configuration
                    return Namespace(
                        settings.namespace,
                        stored.partitions,
                        created=True,
                        outcome_version=_get_outcome_version(stored.rules_version),
                        checkpoint=checkpoint_label,
                        needs_adopt=True,
                    )
            if is_migrated := version not in (None, SCHEMA_VERSION):
                revoke_all_leases(connection)
            rows = read_partitions(connection, [0])
            configuration = _create_missing_resources(
                connection, cluster, partitions, rows, initial_rules_version
            )
            if file is not None and (is_migrated or (rows and outcome_version)):
                # Validate now, so that an invalid `file` prevents both irreversible changes.
                plan_replacement(connection, cluster, file)
        # Upgrade the configuration only after the migration commits, because the previous release
        # would store the new configuration as a dead letter.
        with database.transaction() as connection:
            acquire_advisory_lock(connection, settings.namespace)
            grant_shard_views_on_nodes(connection)
            rules_version = upgrade_configuration(
                connection, cluster, configuration, min_rules_version
            )
            is_changed = file is not None and activate_lifecycle(connection, cluster, file)
    active_version = _get_outcome_version(rules_version)
    if outcome_version and outcome_version < active_version:
        message = "outcome version stays %d: it cannot be lowered to %d"
        log.warning(message, active_version, outcome_version)
    new_name = name if is_changed else None
    return Namespace(
        settings.namespace,
        configuration.partitions,
        not rows or checkpoint_label is not None,
        new_name,
        is_migrated,
        active_version,
        checkpoint_label,
    )


def _get_outcome_version(rules_version: int) -> int:
    return min(
        version for version, rules in RULES_BY_OUTCOME_VERSION.items() if rules >= rules_version
    )


def _get_partition_count(cluster: Cluster, requested_count: int | None) -> int:
    """Returns the partition count that the decisions topic has, or will be created with."""
    decisions, _ = cluster.get_topics()
    return decisions.partitions if decisions else requested_count or DEFAULT_PARTITIONS


def _require_empty_database(schema_version: str | None, namespace: str) -> None:
    if schema_version is not None:
        raise OrderlaneError(
            f"cannot load a checkpoint: the database already has namespace {namespace!r}. To keep "
            "its rows, run `orderlane init` without --from; to replace them, drop its schema first"
        )


def _require_complete_outcomes(cluster: Cluster) -> None:
    """Raises if outcomes were deleted, since an empty database could not be restored from them."""
    (_, outcomes), topic = cluster.get_topics(), cluster.settings.outcomes_topic
    start_offsets = cluster.get_start_offsets(topic, range(outcomes.partitions if outcomes else 0))
    for partition_id, start in sorted(start_offsets.items()):
        if start:
            raise OrderlaneError(
                f"the database is empty, but the namespace is not new: topic {topic} was trimmed, "
                f"and partition {partition_id} starts at offset {start}. Load a checkpoint with "
                "`orderlane init --from LOCATION`, or restore a backup of the database"
            )


def _create_missing_resources(
    connection: Connection,
    cluster: Cluster,
    partition_count: int | None,
    rows: list[Partition],
    initial_rules_version: int,
) -> Configuration:
    """Creates the topics, first configuration and partition rows that do not exist yet."""
    if rows:
        logs = TopicSnapshot.read(cluster, rows)
        if cause := logs.find_id_mismatch(rows[0]) or logs.find_truncation(rows[0], None):
            raise OrderlaneError(cause)
    else:
        _require_complete_outcomes(cluster)
    configuration = ensure_configuration(cluster, partition_count, rows, initial_rules_version)
    decisions, outcomes = create_missing_topics(cluster, configuration.partitions)
    identity = get_log_identity(cluster, decisions, outcomes)
    create_shard_schemas(connection, range(decisions.partitions))
    add_partitions(connection, decisions.partitions, identity, configuration)
    for warning in find_durability_warnings(cluster, connection):
        log.warning("%s", warning)
    return configuration


def ensure_configuration(
    cluster: Cluster,
    requested_count: int | None,
    stored_partitions: list[Partition],
    initial_rules_version: int = RULES_VERSION,
) -> Configuration:
    """Returns the configuration on the log. If the log has no configuration, writes it first.

    `initial_rules_version` applies only to a new namespace, which has no `stored_partitions`.
    """
    if registry := get_schema_registry(cluster.settings):
        registry.register_schemas(cluster.topic_names[0])
    decisions, _ = cluster.get_topics()
    configuration = logged_configuration = read_configuration(cluster) if decisions else None
    if configuration is None and stored_partitions:
        configuration = recover_configuration(cluster, stored_partitions)
    if configuration is None:
        count = _get_partition_count(cluster, requested_count)
        configuration = Configuration(
            count, (read_shipped_lifecycle("food"),), initial_rules_version
        )
    if requested_count not in (None, configuration.partitions):
        raise InputError(
            f"topic {cluster.topic_names[0]} has {configuration.partitions} partitions, got "
            f"partitions={requested_count}. The count is permanent because it maps lanes to "
            "partitions; use a new namespace for a different count"
        )
    if not logged_configuration:
        create_missing_topics(cluster, configuration.partitions)
        # An existing lifecycles topic holds the configuration of a lost decisions log, so overwrite
        # that configuration. After `adopt`, only this copy has the rules version until a processor
        # has read the new log.
        if stored_partitions or cluster.has_topic(cluster.settings.lifecycles_topic):
            publish_producer_configuration(cluster, configuration)
        write_configuration(cluster, configuration)
    return configuration
