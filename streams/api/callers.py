"""The identity that a token grants, and the operation ids that belong to a party."""

from functools import lru_cache
from hashlib import sha256
from typing import Literal, get_args

from msgspec import Struct

from ...schemas.lifecycle.model import Actor
from ...schemas.messages.decision import ACTOR_FIELDS

Role = Literal["service", "reader", "merchant", "courier", "customer"]
ROLES: tuple[Role, ...] = get_args(Role)
PARTY_ROLES: tuple[Actor, ...] = get_args(Actor)
SERVICE = "service"

MAX_PARTY_OPERATION_ID_CHARACTERS = 128
"""With its prefix, a party's operation id stays within the limit for every id."""


class Caller(Struct, frozen=True, gc=False):
    tenant: str
    role: Role
    lane: str | None
    """The only lane that the caller may use. Every party has one."""
    party_id: str | None
    """The id of the merchant, courier or customer. None for a service or a reader."""
    expires_at: float

    @property
    def party_field(self) -> str:
        """The field of a decision, an order or an outcome that names this party."""
        return ACTOR_FIELDS[self.role]

    def can_use_lane(self, lane: str | None) -> bool:
        return self.lane in (None, lane)

    def to_stored_id(self, operation_id: str) -> str:
        """Prefixes a party's `operation_id`, so that no party can consume or read another's."""
        return _build_prefix(self.role, self.party_id) + operation_id

    def to_own_id(self, stored_id: str | None) -> str | None:
        """Reverses `to_stored_id`. Returns None for an operation that another caller sent."""
        prefix = _build_prefix(self.role, self.party_id)
        return stored_id[len(prefix) :] if stored_id and stored_id.startswith(prefix) else None


@lru_cache(maxsize=4096)
def _build_prefix(role: str, party_id: str | None) -> str:
    # A digest has a fixed length, so no party's prefix is the start of another's.
    return f"party:{role}:{sha256(party_id.encode()).hexdigest()[:24]}:" if party_id else ""
