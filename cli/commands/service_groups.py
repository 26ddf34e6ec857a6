"""The `services` command, which lists the services' consumer groups or retires one."""

import logging
from typing import Annotated

from typer import Option

from ...streams.settings import Settings
from ..options import Json, Yes, require_confirmation
from ..render import format_count, print_json, print_table
lazy from ...streams.admin.services import Service, ServiceReader, retire_service
lazy from ...streams.kafka.cluster import Cluster

_RETIRE_HELP = "Delete this stopped service's group and position."


def services(
    settings: Settings,
    retire: Annotated[str | None, Option(metavar="GROUP_ID", help=_RETIRE_HELP)] = None,
    yes: Yes = False,
    json: Json = False,
) -> None:
    """Show whether the policies, the API and each subscriber and sink run, and their lag."""
    cluster = Cluster(settings)
    if retire is not None:
        retire_service(cluster, retire, lambda entry: require_confirmation(yes, _build_plan(entry)))
    report = ServiceReader(cluster).read_report()
    if json:
        print_json([report.services])
    else:
        print_table(report.services, "kind name state member_count lag group_id", limit=None)
    for warning in report.warnings:
        logging.getLogger("orderlane").warning("%s", warning)


def _build_plan(service: Service) -> str:
    plan = f"This deletes group {service.group_id} and its position."
    if service.kind in ("subscriber", "sink"):
        lag_text = format_count(service.lag or 0, "unhandled outcome")
        plan += f" It has {lag_text}. If it runs again, it begins at its `start`."
    return plan
