"""Derives the command that starts a service from the service's consumer group."""

from collections.abc import Iterable

from ...streams.admin.services import Service
from ...streams.policies.group_names import build_policy_group_id, parse_policy_scopes
from .suggested_fixes import format_command


def find_start_command(namespace: str, service: Service, tenants: Iterable[str]) -> str | None:
    """Returns None for a subscriber, a sink, and a policy group that no known flags produce."""
    if service.kind == "api":
        return format_command(namespace, "serve")
    if service.kind != "policies":
        return None
    policies = service.name.split(".")[: len(parse_policy_scopes(service.name))]
    # The group id has only a hash of the tenant, so compare it with the id for each of `tenants`.
    for tenant in None, *tenants:
        if build_policy_group_id(namespace, policies, tenant, None) == service.group_id:
            flags = [f"--{policy}" for policy in policies]
            flags += [] if tenant is None else [f"--tenant={tenant}"]
            return format_command(namespace, "policies", *flags)
    return None
