"""Builds the overview's health messages, with the suggested fix for each problem."""

from ...streams.processor.partition_status import TOPIC_CONFIG_DENIED, get_topic_errors
from ..render import format_count
from .health_message import ERROR, OK, WARNING, HealthMessage
from .periodic_check import PeriodicCheck
from .sampler import LAG_WARNING_SECONDS, OverviewSampler
from .service_messages import build_service_messages

HELD_BACK_SECONDS = 30


def build_health_messages(sampler: OverviewSampler) -> list[HealthMessage]:
    """Returns at least one message, with errors first. An OK message is never one of several."""
    if messages := _describe_outages(sampler):
        return messages
    # Compute this first, so that a check that completes during this call cannot be overlooked.
    pending_checks = [check for check in sampler.checks if not check.is_current]
    messages = [_describe_failure(check) for check in sampler.checks if check.has_failed]
    if sampler.partition_check.is_current:
        messages += _describe_partitions(sampler)
    messages += _describe_services(sampler)
    if overdue_count := sampler.overdue_counts.total():
        text = f"{format_count(overdue_count, 'order')} overdue."
        messages.append(HealthMessage(WARNING, text, link="/overdue", link_text="Show the orders"))
    if messages:
        return sorted(messages, key=lambda message: message.level != ERROR)
    if pending_checks:
        return [HealthMessage(WARNING, f"Reading {pending_checks[0].subject}…")]
    is_busy = any(rate for _, rate in list(sampler.rate_samples)[-3:])
    has_lag = any(status.lag for status in sampler.partitions)
    activity = "applying decisions" if is_busy or has_lag else "idle"
    return [HealthMessage(OK, f"Healthy, and {activity}. Every partition has an owner.")]


def build_services_page_messages(sampler: OverviewSampler) -> list[HealthMessage]:
    checks = sampler.service_check, sampler.due_work_check
    failures = [_describe_failure(check) for check in checks if check.has_failed]
    messages = (_describe_outages(sampler) or failures) + _describe_services(sampler)
    return [message._replace(link=None) for message in messages]


def _describe_outages(sampler: OverviewSampler) -> list[HealthMessage]:
    return [
        HealthMessage(
            ERROR,
            f"A request to {probe.subject} failed. {error}"
            if (error := probe.error)
            else f"{probe.subject} has not responded for {probe.age_seconds:,.0f} s.",
        )
        for probe in sampler.server_probes
        if probe.has_failed
    ]


def _describe_failure(check: PeriodicCheck) -> HealthMessage:
    if error := check.error:
        return HealthMessage(ERROR, f"The console cannot read {check.subject}. {error}")
    text = f"The console has not read {check.subject} for {check.age_seconds:,.0f} s."
    return HealthMessage(ERROR, f"{text} If this persists, restart the console.")


def _describe_services(sampler: OverviewSampler) -> list[HealthMessage]:
    if sampler.has_current_services and (report := sampler.service_report):
        return build_service_messages(report, sampler.due_work)
    return []


def _describe_unowned_partitions(sampler: OverviewSampler, partition_text: str) -> HealthMessage:
    text, report = f"No processor owns {partition_text}.", sampler.service_report
    if sampler.is_recovering:
        hint = "A server has just recovered, and a running processor takes time to reconnect."
        return HealthMessage(WARNING, f"{text} {hint}")
    if sampler.has_current_services and report and report.processor_count:
        hint = "A processor is running. If this persists, check its log."
        return HealthMessage(ERROR, f"{text} {hint}")
    return HealthMessage(ERROR, f"{text} Start a processor with", ("process",))


def _describe_partitions(sampler: OverviewSampler) -> list[HealthMessage]:
    partitions = sampler.partitions
    topic_errors = get_topic_errors(partitions)
    messages = [
        HealthMessage(ERROR, f"Unsafe configuration: {error}.") for error in topic_errors or ()
    ]
    halted_statuses = [status for status in partitions if status.halt]
    for status in halted_statuses[:3]:
        text = f"Partition {status.partition} is halted. {status.halt}"
        messages.append(HealthMessage(ERROR, text))
    if unowned_ids := [status.partition for status in partitions if not status.owner]:
        partition_text = _format_partitions(unowned_ids, len(partitions))
        messages.append(_describe_unowned_partitions(sampler, partition_text))
    reported_ids = {*unowned_ids, *(status.partition for status in halted_statuses)}
    if stalled_ids := sorted(set(sampler.stalled_partition_ids) - reported_ids):
        text = f"Processing is stalled on {_format_partitions(stalled_ids, len(partitions))}."
        hint = "Check the processor's log, and the outcomes topic's in-sync replicas."
        messages.append(HealthMessage(ERROR, f"{text} {hint}"))
    if lagging_ids := sorted(set(sampler.lagging_partition_ids) - {*reported_ids, *stalled_ids}):
        text = f"Lag exceeds {LAG_WARNING_SECONDS} s on {_format_partitions(lagging_ids)}."
        messages.append(HealthMessage(WARNING, f"{text} If the lag persists, add workers."))
    # Every transaction blocks records briefly, so report only those open for `HELD_BACK_SECONDS`.
    held_back_rows = [status for status in partitions if status.held_back]
    blocked_rows = [row for row in held_back_rows if row.held_back_seconds >= HELD_BACK_SECONDS]
    if blocked_rows:
        record_text = format_count(sum(row.held_back for row in blocked_rows), "record")
        partition_text = _format_partitions([row.partition for row in blocked_rows])
        age_seconds = max(row.held_back_seconds for row in blocked_rows)
        text = f"A producer's open transaction has held back {record_text} on {partition_text}"
        hint = "Commit or abort the transaction, or restart the producer."
        messages.append(HealthMessage(WARNING, f"{text} for {age_seconds:,} s. {hint}"))
    if topic_errors is None:
        messages.append(HealthMessage(WARNING, f"{TOPIC_CONFIG_DENIED}."))
    for noun, item_count, link in (
        ("parked operation", sum(status.parked for status in partitions), "/pending"),
        ("open dead letter", sum(status.dead_letters for status in partitions), "/dead-letters"),
    ):
        if item_count:
            text = f"{format_count(item_count, noun)}."
            messages.append(HealthMessage(WARNING, text, link=link))
    return messages


def _format_partitions(partition_ids: list[int], partition_count: int = 0) -> str:
    if len(partition_ids) == partition_count > 1:
        return "any partition"
    id_list = ", ".join(map(str, partition_ids[:8])) + ("…" if len(partition_ids) > 8 else "")
    return f"partition{'s' * (len(partition_ids) > 1)} {id_list}"
