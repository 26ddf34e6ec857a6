"""Builds and parses the policies' group ids, which list the policies, the tenant and the name."""

import hashlib
import re

from ..consumer.positions import check_group_name
from ..kafka.groups import POLICIES_GROUP, build_group_id

_TENANT_HASH_LENGTH = 12
_NAME_PATTERN = re.compile(
    rf"((?:(?:timers|dispatch|settle)\.)*)(?:([0-9a-f]{{{_TENANT_HASH_LENGTH}}})\.)?.*", re.DOTALL
)


def build_policy_group_id(
    namespace: str, policies: list[str], tenant: str | None, name: str | None
) -> str:
    """Returns the group id. Workers with different policies must not share a group."""
    parts = [*policies]
    if tenant is not None:
        parts.append(hashlib.sha256(tenant.encode()).hexdigest()[:_TENANT_HASH_LENGTH])
    if name is not None:
        parts.append(check_group_name(name))
    return build_group_id(namespace, POLICIES_GROUP, *parts)


def parse_policy_scopes(group_name: str) -> set[tuple[str, str | None]]:
    """Returns the (policy, tenant hash) pairs of a group id without its `<ns>.policies.` prefix."""
    match = _NAME_PATTERN.fullmatch(f"{group_name}.")
    return {(policy, match[2]) for policy in match[1].split(".")[:-1]} if match else set()
