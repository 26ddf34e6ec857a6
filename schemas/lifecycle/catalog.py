"""The active actions: the lifecycles' edges, the built-in operations, and the fields of each."""

from collections.abc import Iterable
from functools import cached_property, lru_cache
from itertools import compress
from operator import ne
from typing import Protocol

from msgspec import Struct
from msgspec.structs import astuple, replace

from ..errors import InputError, InvalidDecision
from ..messages.control import RULES_VERSION
from ..messages.decision import (
    ACTOR_FIELDS,
    ADJUST,
    ALLOCATE,
    AMEND,
    ORDER_TERM,
    PAY_IN,
    PAYOUT,
    PAYOUT_FAILED,
    REFUND,
    SET_COURIER,
    SET_MERCHANT,
    Decision,
    Details,
    find_fields,
)
from ..messages.terms import AMOUNT_FIELDS
from .effects import EFFECTS, ResourceState, apply_closing_charges
from .model import Edge, Lifecycle
from .parser import parse_lifecycle, read_shipped_lifecycle
from .polling import Polling, PollingKey, build_polling_table

type StateKey = tuple[str | None, str | None, bool, tuple[str | None, str | None, str | None]]
"""An order's lifecycle name, state, active flag and resource state."""


class ActionSchema(Struct, frozen=True, cache_hash=True):
    """The fields that one action accepts, in addition to those common to all decisions."""

    action: str
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    is_root: bool = False
    any_of: tuple[str, ...] = ()
    """The fields of which the action requires at least one."""
    one_of: tuple[str, ...] = ()
    """The fields of which the action requires exactly one."""
    accepts_rates: bool = True

    @property
    def fields(self) -> tuple[str, ...]:
        return self.required + self.optional + self.any_of + self.one_of

    def merge(self, other: ActionSchema) -> ActionSchema | None:
        """Returns the schema of an action that is both edges, or None if they conflict.

        Only optional fields can differ: one lifecycle may release a hold where another has none.
        """
        if (self.required, self.is_root) != (other.required, other.is_root):
            return None
        return replace(self, optional=tuple(dict.fromkeys(self.optional + other.optional)))


_TOP_LEVEL_FIELDS = ("order_id", "expected_version", "courier_id", "wait_seconds")
_DEFAULT_DETAILS = astuple(Details())
_OWNER_FIELDS = ("merchant_id", "customer_id")
_GUARD_FIELDS = ("expected_version", "wait_seconds", *_OWNER_FIELDS)
_OPTIONAL_ORDER_FIELDS = find_fields(Details, ORDER_TERM)
_BUILT_IN_SCHEMAS = (
    ActionSchema(ALLOCATE, ("order_id", "courier_id"), _GUARD_FIELDS),
    ActionSchema(
        REFUND, ("order_id", "amount"), ("payer", "charges", *_GUARD_FIELDS), accepts_rates=False
    ),
    ActionSchema(SET_MERCHANT, ("merchant_id", "capacity")),
    ActionSchema(SET_COURIER, ("courier_id", "capacity")),
)
BUILT_IN_ACTIONS = frozenset(schema.action for schema in _BUILT_IN_SCHEMAS)
"""The names that no edge can have."""
_PARTY_FIELDS = ("merchant_id", "courier_id")
_AMENDED_FIELDS = ("lines", *AMOUNT_FIELDS, "charges", "attributes")
_LEDGER_SCHEMAS = (
    ActionSchema(AMEND, ("order_id",), _GUARD_FIELDS, any_of=_AMENDED_FIELDS),
    ActionSchema(
        ADJUST,
        ("order_id", "charges"),
        ("payment_ref", "external", "courier_id", *_GUARD_FIELDS),
        accepts_rates=False,
    ),
    ActionSchema(PAYOUT, ("currency", "amount"), ("historical", "external"), one_of=_PARTY_FIELDS),
    ActionSchema(PAYOUT_FAILED, ("payout_id",)),
    ActionSchema(PAY_IN, ("currency", "amount"), one_of=_PARTY_FIELDS),
)
LEDGER_ACTIONS = frozenset(schema.action for schema in _LEDGER_SCHEMAS)
"""The built-in actions that release 0.1 lacked. An edge with one of these names replaces it."""


class OrderState(Protocol):
    """The order fields that determine which lifecycle version applies."""

    @property
    def lifecycle(self) -> str | None: ...
    @property
    def state(self) -> str | None: ...
    @property
    def active(self) -> bool: ...
    @property
    def merchant_slot(self) -> str | None: ...
    @property
    def delivery(self) -> str | None: ...
    @property
    def payment_status(self) -> str | None: ...


class Catalog:
    """The active lifecycles, and the schemas of their actions.

    A later file replaces a lifecycle of the same name. The old version stays in `versions` for the
    orders that were processed under that version.
    """

    def __init__(self, lifecycle_files: Iterable[str]) -> None:
        self.versions = [parse_lifecycle(file) for file in lifecycle_files]
        self.lifecycles = {lifecycle.name: lifecycle for lifecycle in self.versions}
        self._has_replaced_versions = len(self.versions) > len(self.lifecycles)
        self.has_guards = any(
            edge.when for lifecycle in self.versions for edge in lifecycle.edges.values()
        )
        self.timed_stages = frozenset(
            (lifecycle.name, stage)
            for lifecycle in self.versions
            for stage in lifecycle.delivery_timeouts
        )
        self.action_schemas_by_name = {schema.action: schema for schema in _BUILT_IN_SCHEMAS}
        for lifecycle in self.versions:
            for name, edge in lifecycle.edges.items():
                schema = build_action_schema(name, edge)
                merged_schema = self.action_schemas_by_name.get(name, schema).merge(schema)
                if merged_schema is None:
                    conflict = "has different fields from the existing action"
                    raise InputError(f"edge {name!r} {conflict}")
                self.action_schemas_by_name[name] = merged_schema
        self.ledger_actions = LEDGER_ACTIONS.difference(self.action_schemas_by_name)
        self.built_in_actions = BUILT_IN_ACTIONS | self.ledger_actions
        for schema in _LEDGER_SCHEMAS:
            self.action_schemas_by_name.setdefault(schema.action, schema)

    @cached_property
    def lifecycles_by_state_key(self) -> dict[StateKey, Lifecycle]:
        """Maps each state key to the latest lifecycle version in which the key is reachable."""
        keys = {key: version for version in self.versions for key in _get_state_keys(version)}
        closed_keys = {
            (name, state, active, apply_closing_charges(ResourceState(*resources))): version
            for (name, state, active, resources), version in keys.items()
        }
        return closed_keys | keys

    @cached_property
    def polling_table(self) -> dict[PollingKey, Polling]:
        return build_polling_table(self.versions)

    def needs_ledger(self, decision: Decision) -> bool:
        """Returns whether only version 2 of the outcome schema can report `decision`."""
        if decision.action in self.ledger_actions:
            return True
        details = decision.details
        return details is not None and (details.needs_v2 or _sets_capture_discount(details))

    def get_order_lifecycle(self, order: OrderState) -> Lifecycle:
        """Returns the lifecycle version that applies to `order`.

        If a replacement removed a state while `order` was entering it, the old version applies.
        """
        latest_version = self.lifecycles[order.lifecycle or ""]
        if self._has_replaced_versions:
            return self.lifecycles_by_state_key.get(get_state_key(order), latest_version)
        return latest_version

    def accepts_currency(self, lifecycle: str, code: str) -> bool:
        """Returns whether `lifecycle` lists `code` under `currencies`."""
        return lifecycle in self.lifecycles and code in self.lifecycles[lifecycle].currencies

    def check_action_fields(
        self, decision: Decision, *, partial: bool = False, rules_version: int = RULES_VERSION
    ) -> ActionSchema | None:
        """Validates the fields of `decision` and returns its action's schema, or None if unknown.

        Raises `InvalidDecision`. With `partial`, the catalog may lack some active lifecycles.
        """
        schema = self.action_schemas_by_name.get(decision.action)
        if schema is None:
            return None
        details = decision.details
        has_top_level_fields = (
            decision.order_id is not None,
            decision.expected_version is not None,
            decision.courier_id is not None,
            decision.wait_seconds is not None,
        )
        _check_fields(schema, has_top_level_fields, _get_set_fields(details) if details else ())
        if details:
            _check_action_details(schema, details, rules_version)
            if (actor := details.actor) in ACTOR_FIELDS and decision.get_party_id(actor) is None:
                field = ACTOR_FIELDS[actor]
                raise InvalidDecision(f"{field} is missing; actor {actor} requires the field")
        if schema.is_root and details and not partial:
            self._check_lifecycle(decision.action, details)
        return schema

    def _check_lifecycle(self, action: str, details: Details) -> None:
        lifecycle = self.lifecycles.get(details.lifecycle)
        if lifecycle is None or action not in lifecycle.edges:
            names = [name for name, version in self.lifecycles.items() if action in version.edges]
            hint = f"action {action} is in {', '.join(names) or 'no active lifecycle'}"
            raise InvalidDecision(f"lifecycle is {details.lifecycle!r}; {hint}")


@lru_cache(maxsize=16)
def get_cached_catalog(lifecycle_files: tuple[str, ...]) -> Catalog:
    return Catalog(lifecycle_files)


def get_shipped_catalog() -> Catalog:
    """Returns the lifecycles whose actions have the same fields in every namespace.

    `delivery` is not among them, because a file of release 0.1 may use the names of its edges.
    """
    return get_cached_catalog(tuple(map(read_shipped_lifecycle, ("food", "pickup"))))


def add_lifecycle_file(files: tuple[str, ...], file: str) -> tuple[str, ...]:
    """Returns `files` plus `file`, without the older versions that `file` fully covers."""
    new_lifecycle, catalog = parse_lifecycle(file), get_cached_catalog(files)
    old_model = catalog.lifecycles.get(new_lifecycle.name)
    # Edge order is significant, because a policy takes the first matching edge.
    if old_model and old_model == new_lifecycle and [*old_model.edges] == [*new_lifecycle.edges]:
        return files
    state_keys, transitions = _get_state_keys(new_lifecycle), _get_transition_keys(new_lifecycle)
    retained_files = [
        text
        for text, old_lifecycle in zip(files, catalog.versions, strict=True)
        if not state_keys.issuperset(_get_state_keys(old_lifecycle))
        or not transitions.issuperset(_get_transition_keys(old_lifecycle))
    ]
    return (*retained_files, file)


def get_state_key(order: OrderState) -> StateKey:
    resource_state = order.merchant_slot, order.delivery, order.payment_status
    return order.lifecycle, order.state, order.active, resource_state


def _get_state_keys(lifecycle: Lifecycle) -> set[StateKey]:
    return {
        (lifecycle.name, state, not lifecycle.states[state].terminal, resource_state)
        for state, resource_state in lifecycle.find_reachable_states()
    }


def _get_transition_keys(lifecycle: Lifecycle) -> set[tuple[str, str | None, str, bool]]:
    """`verify` must distinguish a stationary edge from a loop, which restarts the timeout."""
    return {
        (name, source, target, lifecycle.edges[name].is_stationary(source))
        for name, source, target in lifecycle.get_transitions()
    }


def build_action_schema(action: str, edge: Edge) -> ActionSchema:
    effects = [effect for name, effect in EFFECTS.items() if name in edge.effects]
    effect_fields = [effect.field for effect in effects if effect.field]
    if edge.sources:
        optional = ("courier_id", *_GUARD_FIELDS, *edge.optional_fields)
        # Only the lack of details lets `verify` distinguish an edge from a built-in of its name.
        if action in LEDGER_ACTIONS:
            optional = tuple(field for field in optional if field not in _OWNER_FIELDS)
        else:
            optional += ("attributes", "ready_at", "actor")
        return ActionSchema(action, ("order_id", *effect_fields), optional)
    required = ("order_id", "merchant_id", "currency", "lines", *effect_fields)
    return ActionSchema(action, required, _OPTIONAL_ORDER_FIELDS, is_root=True)


@lru_cache(maxsize=1024)
def _check_fields(schema: ActionSchema, mask: tuple[bool, ...], details: tuple[str, ...]) -> None:
    """Validates the `_TOP_LEVEL_FIELDS` that `mask` selects, and the fields named in `details`."""
    present_fields = (*compress(_TOP_LEVEL_FIELDS, mask), *details)
    for field in schema.required:
        if field not in present_fields:
            raise InvalidDecision(f"{field} is missing; action {schema.action} requires the field")
    for field in present_fields:
        if field not in schema.fields:
            raise InvalidDecision(f"{field} is invalid for action {schema.action}; remove it")
    if schema.any_of and set(schema.any_of).isdisjoint(present_fields):
        choices = ", ".join(schema.any_of)
        raise InvalidDecision(f"action {schema.action} changes nothing; set any of {choices}")
    if schema.one_of and len(set(schema.one_of).intersection(present_fields)) != 1:
        choices = " and ".join(schema.one_of)
        raise InvalidDecision(f"action {schema.action} requires exactly one of {choices}")


def _get_set_fields(details: Details) -> tuple[str, ...]:
    is_set = map(ne, astuple(details), _DEFAULT_DETAILS, strict=True)
    fields = tuple(compress(Details.__struct_fields__, is_set))
    if not details.zeroed_fields:
        return fields
    return (*(field for field in fields if field != "zeroed_fields"), *details.zeroed_fields)


def _sets_capture_discount(details: Details) -> bool:
    """Returns whether a partial capture sets `discount`, which release 0.1 rejected."""
    return details.fulfilled is not None and details.discount != 0


def _check_action_details(schema: ActionSchema, details: Details, rules_version: int) -> None:
    """Checks the rules that depend on more than which fields are present."""
    problem = f"is invalid for action {schema.action}"
    if schema.is_root and details.zeroed_fields:
        raise InvalidDecision(f"zeroed_fields {problem}; remove it")
    if rules_version == 1 and _sets_capture_discount(details):
        raise InvalidDecision(f"discount {problem}; remove it")
    if rules_version == 1 and "expected_version" in schema.optional:
        for field in _OWNER_FIELDS:
            if getattr(details, field) is not None:
                raise InvalidDecision(f"{field} {problem}; remove it")
    if not schema.accepts_rates:
        for index, charge in enumerate(details.charges or ()):
            if charge.rate_bps is not None:
                raise InvalidDecision(f"charges[{index}].rate_bps {problem}; set amount instead")
