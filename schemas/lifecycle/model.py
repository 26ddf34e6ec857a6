"""The lifecycle model: states, edges, and the resource states that an order can reach."""

from collections.abc import Iterable
from typing import Literal

import msgspec
from msgspec import Struct

from . import effects
from .effects import CAPTURE_EFFECTS, ResourceState, get_next_resource_state

type StateWithResources = tuple[str, ResourceState]
"""A state name and the resource state of an order in that state."""

Actor = Literal["customer", "merchant", "courier"]
NO_COURIER = "none"
"""The name that a lifecycle file uses for the delivery stage of an order with no courier."""


class Timeout(Struct, frozen=True, forbid_unknown_fields=True):
    edge: str
    seconds: int


class State(Struct, frozen=True, forbid_unknown_fields=True):
    terminal: bool = False
    allocate: bool = False
    cleanup: str | None = None
    timeout: Timeout | None = None
    ready: bool = False
    """Whether the goods are ready, so that dispatch does not wait for the order's `ready_at`."""
    overdue_seconds: int | None = None
    description: str = ""


class Edge(Struct, frozen=True, forbid_unknown_fields=True, cache_hash=True):
    to: str | None = None
    """The target state, or None for a stationary edge, which leaves the state unchanged."""
    sources: frozenset[str] = msgspec.field(name="from", default=frozenset())
    """The source states. A root edge, which creates an order, has none."""
    effects: tuple[str, ...] = ()
    overtakes: bool = False
    stay_in: frozenset[str] = frozenset()
    """The source states in which the edge is stationary, although it has `to`."""
    delivery: frozenset[str] = frozenset()
    """The delivery stages at which the edge is legal. If empty, every stage is legal."""
    when: str | None = None
    message: str | None = None
    actors: frozenset[Actor] = frozenset()
    actors_from: frozenset[str] = frozenset()
    """The source states in which `actors` may take the edge. If empty, every source state."""
    actor_attributes: frozenset[str] = frozenset()
    description: str = ""

    @property
    def optional_fields(self) -> tuple[str, ...]:
        """The decision fields that the edge's effects accept, but do not require."""
        declarations = [effect for name, effect in effects.EFFECTS.items() if name in self.effects]
        return tuple(field for effect in declarations for field in effect.optional_fields)

    def is_stationary(self, source: str | None) -> bool:
        return self.to is None or source in self.stay_in

    def is_conditional(self, source: str | None) -> bool:
        """Returns whether the edge's legality in `source` depends on the order's resource state.

        For any other edge, `check_lifecycle` proves that the effects always apply.
        """
        return bool(self.delivery) or self.is_stationary(source)

    def get_target(self, source: str | None) -> str:
        return (source if self.is_stationary(source) else self.to) or ""

    def get_actors(self, source: str | None) -> frozenset[Actor]:
        """Returns the parties that may take the edge from `source`."""
        return self.actors if source in (self.actors_from or self.sources) else frozenset()

    def accepts_stage(self, stage: str | None) -> bool:
        return not self.delivery or (stage or NO_COURIER) in self.delivery

    def find_precondition_failure(self, resource_state: ResourceState) -> str | None:
        """Returns why the edge cannot apply to `resource_state`, or None if the edge can."""
        if not self.accepts_stage(stage := resource_state.delivery):
            expected_stages = " or ".join(sorted(self.delivery))
            return f"delivery status is {stage or NO_COURIER}, expected {expected_stages}"
        failure = effects.find_inapplicable_effect(resource_state, self.effects)
        return failure and f"effect {failure[0]} fails because {failure[1]}"

    def get_next_resources(self, resource_state: ResourceState) -> ResourceState | None:
        """Returns the resource state after the edge, or None if the edge cannot apply."""
        if not self.accepts_stage(resource_state.delivery):
            return None
        return get_next_resource_state(resource_state, self.effects)


class Lifecycle(Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    states: dict[str, State]
    edges: dict[str, Edge]
    deadline: str | None = None
    """The edge to take at an order's `deadline`."""
    currencies: frozenset[str] = frozenset()
    """The codes that producers accept in addition to the ISO 4217 codes."""
    delivery_timeouts: dict[str, Timeout] = {}
    """The timeout of each delivery stage. It fires in the states that its edge leaves."""

    @property
    def has_couriers(self) -> bool:
        return any(state.allocate for state in self.states.values())

    def get_transitions(self) -> list[tuple[str, str | None, str]]:
        """Returns every (edge name, source state, target state)."""
        return [
            (name, source, edge.get_target(source))
            for name, edge in self.edges.items()
            for source in sorted(edge.sources) or (None,)
        ]

    def get_outgoing_edges(self, state: str | None) -> dict[str, Edge]:
        """Returns the outgoing edges of `state`, or the root edges if `state` is None."""
        edges = self.edges.items()
        return {name: edge for name, edge in edges if state in (edge.sources or {None})}

    def find_edge_with_effect(self, effect: str, state: str) -> str | None:
        """Returns the name of the first outgoing edge of `state` that has `effect`, if any."""
        edges = self.get_outgoing_edges(state).items()
        return next((name for name, edge in edges if effect in edge.effects), None)

    def find_assigning_edge(self, state: str) -> str | None:
        """Returns the edge that commits a proposed courier in `state`, if dispatch serves `state`.

        An edge with a capture effect is excluded, because the payment handler takes that edge.
        """
        edges = self.get_outgoing_edges(state).items() if self.states[state].allocate else ()
        for name, edge in edges:
            if effects.COMMIT_COURIER in edge.effects and CAPTURE_EFFECTS.isdisjoint(edge.effects):
                return name
        return None

    def is_offer_edge(self, name: str) -> bool:
        """Returns whether dispatch only proposes a courier, and leaves edge `name` to others."""
        edge = self.edges[name]
        return "proposed" in self.delivery_timeouts or "courier" in edge.actors or bool(edge.when)

    def find_settling_edge(self, state: str) -> str | None:
        """Returns an outgoing edge of `state` that has no timer or condition, and only settles."""
        timeout = self.states[state].timeout
        timer_edges = self.deadline, timeout and timeout.edge
        for name, edge in self.get_outgoing_edges(state).items():
            is_excluded = edge.when or edge.is_conditional(state) or name in timer_edges
            if edge.effects == (effects.SETTLE,) and not is_excluded:
                return name
        return None

    def find_reachable_states(self) -> set[StateWithResources]:
        """Returns every reachable pair of state name and resource state."""
        outgoing_edges = {state: self.get_outgoing_edges(state) for state in self.states}
        reached: dict[str, set[ResourceState]] = {state: set() for state in self.states}
        pending: dict[str, set[ResourceState]] = {}
        # The result of an edge that changes the state does not depend on the source state.
        visited: dict[str, set[ResourceState]] = {name: set() for name in self.edges}

        def add_nodes(state: str, resource_states: Iterable[ResourceState | None]) -> None:
            if new_resources := set(filter(None, resource_states)) - reached[state]:
                reached[state] |= new_resources
                pending.setdefault(state, set()).update(new_resources)

        for edge in self.get_outgoing_edges(None).values():
            add_nodes(edge.get_target(None), [edge.get_next_resources(ResourceState())])
        while pending:
            batch = pending.pop(state := next(iter(pending)))
            for name, edge in outgoing_edges[state].items():
                if not edge.is_stationary(state):
                    unvisited = batch - visited[name]
                    visited[name] |= unvisited
                    add_nodes(edge.get_target(state), map(edge.get_next_resources, unvisited))
                elif edge.effects:
                    add_nodes(state, map(edge.get_next_resources, batch))
            if self.states[state].allocate:
                allocatable = filter(effects.can_allocate, batch)
                add_nodes(state, (held._replace(delivery="proposed") for held in allocatable))
        return {(state, resources) for state in reached for resources in reached[state]}

    def get_cleanup_effects(self, state: str) -> set[str]:
        """Returns the effects on the cleanup route from `state` to a terminal state."""
        route_effects: set[str] = set()
        for _ in self.states:
            if edge := self.edges.get(self.states[state].cleanup or ""):
                route_effects.update(edge.effects)
                state = edge.get_target(state)
        return route_effects
