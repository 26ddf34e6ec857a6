"""Reads the liveness and the positions of the policies, the API, the subscribers and the sinks."""

import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from typing import Literal

from msgspec import Struct
from msgspec.structs import asdict

from ...schemas.errors import InputError, UnavailableError
from ..consumer.positions import (
    BackupReader,
    PositionBackup,
    Positions,
    parse_committed_positions,
)
from ..kafka import groups
from ..kafka.cluster import Cluster, Topic
from ..kafka.groups import API_GROUP, POLICIES_GROUP, SUBSCRIBER_GROUP, GroupAccessError
from ..kafka.topics import require_topics

MAX_LAG_SECONDS = 30
"""A running service is `lagging` if its oldest unhandled outcome is older than this."""

type ServiceKind = Literal["policies", "api", "subscriber", "sink"]
type ServiceState = Literal["running", "lagging", "down", "unknown"]


class ConsumerGroup(Struct, frozen=True, kw_only=True):
    kind: ServiceKind
    name: str
    """A subscriber's or sink's name, or the policies' group id without its prefix."""
    group_id: str
    member_count: int
    offsets: dict[int, int]
    """The next offset to handle in each outcomes partition. A subscriber or sink has them all."""
    has_expired_offsets: bool = False
    """Whether Kafka has deleted the group's offsets, so that `offsets` are from the backup."""


class Service(ConsumerGroup, frozen=True, kw_only=True):
    state: ServiceState
    lag: int | None
    """The number of unhandled outcomes, or None if the group has committed no offset."""


class ServiceReport(Struct, frozen=True, kw_only=True):
    services: list[Service]
    """The API is always listed. Its state is `unknown` if no API has joined its group."""
    hidden_kinds: frozenset[ServiceKind]
    """The kinds of service that an ACL hides, so that `services` may omit some of them."""
    warnings: list[str]
    """The reasons for which `services` may be incomplete."""
    processor_count: int | None
    """The members of the processors' group, or None if an ACL hides the group."""


def read_subscriber_groups(cluster: Cluster) -> list[ConsumerGroup]:
    """Returns every subscriber group and sink, with its position in each outcomes partition.

    A group whose offsets have expired is returned with the positions of its backup. The list is
    never incomplete: this raises `UnavailableError` if an ACL or an outage could hide a group.
    """
    outcomes = require_topics(cluster)[1]
    backups = BackupReader(cluster).read_positions(outcomes.id)
    return _read_subscribers(cluster, outcomes, groups.list_group_ids(cluster), backups)


class ServiceReader:
    """Reads service reports. Each call reads only the new records of the position backup."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._backup_reader = cluster, BackupReader(cluster)

    def read_report(self) -> ServiceReport:
        cluster, topic = self._cluster, self._cluster.settings.outcomes_topic
        namespace, outcomes = cluster.settings.namespace, require_topics(cluster)[1]
        backups: dict[str, Positions] = {}
        warnings = []
        try:
            backups = self._backup_reader.read_positions(outcomes.id)
        except UnavailableError as error:
            warnings.append(f"Subscribers whose offsets have expired are not listed. {error}")
        # Read the log before the positions, so that a slow read cannot add to the lag.
        end_offsets = cluster.get_end_offsets(topic, range(outcomes.partitions))
        cutoff_time = round((time.time() - MAX_LAG_SECONDS) * 1e6)
        cutoff_times = dict.fromkeys(end_offsets, cutoff_time)
        cutoff_offsets = end_offsets | cluster.find_offsets(topic, cutoff_times)
        group_ids = groups.list_group_ids(cluster)
        readers: dict[tuple[ServiceKind, ...], Callable[[], list[ConsumerGroup]]] = {
            ("policies",): lambda: _read_policies(cluster, outcomes, group_ids),
            ("api",): lambda: _read_api(cluster, outcomes),
            ("subscriber", "sink"): lambda: _read_subscribers(
                cluster, outcomes, group_ids, backups
            ),
        }
        services: list[Service] = []
        hidden_kinds: set[ServiceKind] = set()
        for kinds, read_groups in readers.items():
            try:
                services += [
                    _build_service(group, end_offsets, cutoff_offsets) for group in read_groups()
                ]
            except GroupAccessError:
                hidden_kinds.update(kinds)
            if "api" in kinds and not any(service.kind == "api" for service in services):
                services.append(_build_unknown_api(namespace))
        if hidden_kinds:
            warnings.append(
                "The state of some services is unknown, because Kafka denies access to their "
                f"groups; grant this principal Describe on the groups with the prefix {namespace}."
            )
        processor_count = None
        with suppress(GroupAccessError):
            processor_group_id = groups.build_group_id(namespace, groups.PROCESSOR_GROUP)
            processor_count = groups.count_group_members(cluster, processor_group_id) or 0
        return ServiceReport(
            services=services,
            hidden_kinds=frozenset(hidden_kinds),
            warnings=warnings,
            processor_count=processor_count,
        )


def retire_service(cluster: Cluster, group_id: str, confirm: Callable[[Service], object]) -> None:
    """Deletes a stopped service's group and its position backup, unless `confirm` raises."""
    report = ServiceReader(cluster).read_report()
    if report.warnings:
        raise UnavailableError(f"cannot retire group {group_id!r}. {' '.join(report.warnings)}")
    services = {entry.group_id: entry for entry in report.services if entry.state != "unknown"}
    if not (service := services.get(group_id)):
        known_ids = ", ".join(services) or "none"
        raise InputError(
            f"no service has the group id {group_id!r}; the group ids are: {known_ids}"
        )
    if service.member_count:
        raise InputError(f"group {group_id} has a running member; stop the service first")
    confirm(service)
    # Delete the group first: Kafka rejects the deletion if a member has joined since the report.
    groups.delete_group(cluster, group_id)
    if service.kind in ("subscriber", "sink"):
        name = group_id.removeprefix(_build_prefix(cluster, SUBSCRIBER_GROUP))
        with closing(PositionBackup(cluster, name)) as backup:
            backup.delete_positions()


def _read_subscribers(
    cluster: Cluster, outcomes: Topic, group_ids: set[str], backups: Mapping[str, Positions]
) -> list[ConsumerGroup]:
    prefix, subscribers = _build_prefix(cluster, SUBSCRIBER_GROUP), []
    for name in sorted(_select_names(cluster, group_ids, prefix) | backups.keys()):
        member_count, committed_offsets = _read_group(cluster, outcomes, prefix + name)
        backup_offsets = {key: entry.offset for key, entry in backups.get(name, {}).items()}
        if not (member_count or committed_offsets or backup_offsets):
            continue  # The group has positions only in an earlier topic with the same name.
        # A subscriber starts at offset 0 in a partition that was added after its first run.
        offsets = dict.fromkeys(range(outcomes.partitions), 0) | backup_offsets | committed_offsets
        group = ConsumerGroup(
            kind="sink" if name.startswith(groups.SINK_PREFIX) else "subscriber",
            name=name.removeprefix(groups.SINK_PREFIX),
            group_id=prefix + name,
            member_count=member_count or 0,
            offsets=offsets,
            has_expired_offsets=bool(backup_offsets and not committed_offsets),
        )
        subscribers.append(group)
    return subscribers


def _read_policies(cluster: Cluster, outcomes: Topic, group_ids: set[str]) -> list[ConsumerGroup]:
    prefix = _build_prefix(cluster, POLICIES_GROUP)
    return [
        group
        for name in sorted(_select_names(cluster, group_ids, prefix))
        if (group := _find_group(cluster, outcomes, "policies", name, prefix + name))
    ]


def _read_api(cluster: Cluster, outcomes: Topic) -> list[ConsumerGroup]:
    group_id = groups.build_group_id(cluster.settings.namespace, API_GROUP)
    group = _find_group(cluster, outcomes, "api", API_GROUP, group_id)
    return [group] if group else []


def _find_group(
    cluster: Cluster, outcomes: Topic, kind: ServiceKind, name: str, group_id: str
) -> ConsumerGroup | None:
    member_count, offsets = _read_group(cluster, outcomes, group_id)
    if member_count is None:
        return None
    return ConsumerGroup(
        kind=kind, name=name, group_id=group_id, member_count=member_count, offsets=offsets
    )


def _read_group(
    cluster: Cluster, outcomes: Topic, group_id: str
) -> tuple[int | None, dict[int, int]]:
    """Returns the member count, which is None for a missing group, and the committed offsets."""
    if (member_count := groups.count_group_members(cluster, group_id)) is None:
        return None, {}
    entries = groups.read_group_offsets(cluster, group_id, cluster.settings.outcomes_topic)
    positions = parse_committed_positions(entries, outcomes.id)
    return member_count, {key: position.offset for key, position in positions.items()}


def _build_prefix(cluster: Cluster, group_type: str) -> str:
    return groups.build_group_id(cluster.settings.namespace, group_type, "")


def _select_names(cluster: Cluster, group_ids: set[str], prefix: str) -> set[str]:
    """Returns the suffixes of the ids with `prefix`. Raises unless an ACL covers the prefix."""
    # Kafka filters its group list without an error, but rejects a request for a denied group id.
    groups.count_group_members(cluster, prefix)
    return {group_id.removeprefix(prefix) for group_id in group_ids if group_id.startswith(prefix)}


def _build_service(
    group: ConsumerGroup, end_offsets: Mapping[int, int], cutoff_offsets: Mapping[int, int]
) -> Service:
    offsets = group.offsets.items()
    lag = sum(max(end_offsets.get(key, 0) - offset, 0) for key, offset in offsets)
    is_lagging = any(offset < cutoff_offsets.get(key, 0) for key, offset in offsets)
    state: ServiceState = "lagging" if is_lagging else "running"
    return Service(
        **asdict(group), state=state if group.member_count else "down", lag=lag if offsets else None
    )


def _build_unknown_api(namespace: str) -> Service:
    """An API that lacks Read on its group cannot be distinguished from an API that never ran."""
    return Service(
        kind="api",
        name=API_GROUP,
        group_id=groups.build_group_id(namespace, API_GROUP),
        member_count=0,
        offsets={},
        state="unknown",
        lag=None,
    )
