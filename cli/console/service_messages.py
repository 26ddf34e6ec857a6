"""Builds the health messages for the policies, the API, the subscribers and the sinks."""

from ...streams.admin.services import MAX_LAG_SECONDS, Service, ServiceReport
from ...streams.policies.due_work import DueWork
from ...streams.policies.group_names import parse_policy_scopes
from ...streams.policies.timers import Timers
from ..render import format_count
from .health_message import ERROR, WARNING, HealthMessage


def build_service_messages(report: ServiceReport, due_work: DueWork) -> list[HealthMessage]:
    problems = [] if "policies" in report.hidden_kinds else _find_policy_problems(report, due_work)
    problems += [(WARNING, text) for text in map(_describe_problem, report.services) if text]
    problems += [(WARNING, text) for text in report.warnings]
    return [
        HealthMessage(level, text, link="/services", link_text="Show the services")
        for level, text in problems
    ]


def _find_policy_problems(report: ServiceReport, due_work: DueWork) -> list[tuple[str, str]]:
    running_scopes: set[tuple[str, str | None]] = set()
    stopped_scopes: set[tuple[str, str | None]] = set()
    for service in report.services:
        if service.kind == "policies":
            scopes = running_scopes if service.member_count else stopped_scopes
            scopes.update(parse_policy_scopes(service.name))
    # A group with other flags may have replaced a stopped group.
    stopped_names = {
        name for name, _ in stopped_scopes - running_scopes if (name, None) not in running_scopes
    }
    # A deployment can dispatch and settle with its own services, but only the policy fires timers.
    if not any(name == Timers.name for name, _ in running_scopes):
        stopped_names.add(Timers.name)
    problems = [
        (ERROR, f"The {name} policy is not running, and orders are due for it.")
        for name in sorted(stopped_names & due_work.policy_names)
    ]
    if Timers.name not in stopped_names and due_work.timer_delay_seconds > MAX_LAG_SECONDS:
        text = f"A timer has been due for {due_work.timer_delay_seconds:,.0f} s."
        problems.append((WARNING, f"{text} Check the policies' log and their --tenant."))
    return problems


def _describe_problem(service: Service) -> str | None:
    subject = {"api": "The API", "policies": f"Policy group {service.name}"}.get(
        service.kind, f"{service.kind.capitalize()} {service.name}"
    )
    lag_text = format_count(service.lag or 0, "unhandled outcome")
    if service.state == "lagging":
        age_text = f"the oldest is over {MAX_LAG_SECONDS} s old"
        return f"{subject} is stuck or too slow: it has {lag_text}, and {age_text}."
    if service.state == "down":
        has_backlog = service.lag and service.kind in ("subscriber", "sink")
        return f"{subject} is down, with {lag_text}." if has_backlog else f"{subject} is down."
    return None
