"""Control records, which Orderlane itself writes to the decisions topic."""

from msgspec import Struct

CONFIGURE = "CONFIGURE"
RESUME = "RESUME"
END_WAIT = "END-WAIT"
DISMISS = "DISMISS"
ARCHIVE = "ARCHIVE"
ERASE = "ERASE"
MAINTENANCE_ACTIONS = (DISMISS, ARCHIVE, ERASE)
MAX_MAINTENANCE_ORDERS = 2000
"""The maximum number of orders in one maintenance record, which bounds its transaction."""
MAX_DEAD_LETTER_KEYS = 1000
"""The maximum number of dead letters in one maintenance record."""
MAX_OPERATION_KEYS = 2000
"""The maximum number of operation keys in one maintenance record."""
NOT_PENDING = "not_pending"
"""The reason in the outcome of a directive whose operation has ended already."""

RULES_VERSION = 3
"""The newest version of the rules. Release 0.1 used version 1.

A restore must derive the same rows from an old record, so any change to how a record is decoded,
or to the effects of an applied decision, is conditional on this version. A rejection that depends
on state needs no condition, since a restore reads the rejection from the published outcome.
"""
MAINTENANCE_RULES_VERSION = 2
"""The first version that decodes maintenance records."""
LEDGER_RULES_VERSION = 3
"""The first version that accepts charges and publishes version 2 of the outcome schema."""
RULES_BY_OUTCOME_VERSION = frozendict({1: 2, 2: LEDGER_RULES_VERSION})
"""Maps each version of the outcome schema to the newest rules that publish that version."""
OUTCOME_UPGRADE_HINT = (
    "upgrade every reader of outcomes, then run `orderlane init --outcome-version 2`"
)


class Configuration(Struct, frozen=True):
    """The configuration that applies to all later records on the same partition."""

    partitions: int
    lifecycles: tuple[str, ...]
    rules_version: int = 1

    def extend_rules_offsets(self, rules_offsets: tuple[int, ...], offset: int) -> tuple[int, ...]:
        """Returns a partition's `rules_offsets` once this record has been read at `offset`."""
        return rules_offsets + (offset,) * (self.rules_version - 1 - len(rules_offsets))


class Directive(Struct, frozen=True):
    """A request that the partition's owner resume a parked operation or end a wait."""

    tenant: str
    lane: str
    operation_id: str
    action: str


class DeadLetterKey(Struct, frozen=True, order=True, gc=False):
    """Identifies a dead letter within its partition. Keys sort in log order."""

    generation: int
    offset: int


class OrderVersion(Struct, frozen=True, gc=False):
    """Identifies an order as it was after the fact with `last_sequence`."""

    order_key: int
    last_sequence: int


class Maintenance(Struct, frozen=True):
    """A request to change the stored rows of the partition that this record is sent to."""

    action: str
    dead_letters: tuple[DeadLetterKey, ...] = ()
    orders: tuple[OrderVersion, ...] = ()
    archive_id: str = ""
    operation_keys: tuple[str, ...] = ()
    """The hexadecimal keys of the unapplied facts to erase, besides the facts of `orders`."""
    location: str = ""


type ControlRecord = Configuration | Directive | Maintenance
