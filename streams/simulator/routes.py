"""Finds routes through a lifecycle's graph, whose nodes are (state, resource state) pairs."""

from collections import defaultdict, deque
from collections.abc import Set
from functools import cache, lru_cache
from typing import NamedTuple

from ...schemas.lifecycle import effects
from ...schemas.lifecycle.effects import CAPTURE_EFFECTS, ResourceState
from ...schemas.lifecycle.model import Lifecycle

type Transition = tuple[str, str | None]
"""An edge and its source state. The state is None for an edge that creates the order."""

_EXCEPTIONAL_EFFECTS = frozenset((effects.SCHEDULE, effects.RETRY_CAPTURE, effects.RELEASE_COURIER))
"""The default route takes an edge with one of these effects only if the edge is required."""


class Node(NamedTuple):
    state: str | None = None
    resources: ResourceState = ResourceState()

    def propose_courier(self) -> Node:
        return Node(self.state, self.resources._replace(delivery="proposed"))


class Step(NamedTuple):
    """An edge that is legal at `source`, either directly or after an ALLOCATE."""

    edge: str
    source: Node
    destination: Node
    needs_allocation: bool

    @property
    def transition(self) -> Transition:
        return self.edge, self.source.state


class Routes:
    def __init__(self, lifecycle: Lifecycle) -> None:
        self.lifecycle = lifecycle
        self.transitions = [(edge, source) for edge, source, _ in lifecycle.get_transitions()]
        self.offer_states = {state for state in lifecycle.states if _has_offers(lifecycle, state)}
        """The states in which dispatch only proposes a courier, who must then respond."""
        self.automatic_edges = {
            state: _get_automatic_edges(lifecycle, state) for state in lifecycle.states
        }
        """For each state, the edges that a policy takes from it without waiting for a timeout."""
        self._get_steps = cache(self._build_steps)
        self._get_distances = lru_cache(maxsize=1024)(self._compute_distances)
        self._get_default_steps = lru_cache(maxsize=4096)(self._rank_default_steps)
        nodes = Node(), *(Node(*pair) for pair in lifecycle.find_reachable_states())
        self._steps = [step for node in nodes for step in self._get_steps(node)]
        self._incoming_steps: defaultdict[Node, list[Step]] = defaultdict(list)
        for step in self._steps:
            self._incoming_steps[step.destination].append(step)
        self._settling_transitions = frozenset(
            (name, source)
            for name, source in self.transitions
            if effects.SETTLE in lifecycle.edges[name].effects
        )
        self.allows_cash = not lifecycle.has_couriers or all(map(self._allows_cash, self._steps))

    def choose_step(
        self,
        node: Node,
        target: Transition | None,
        visited_nodes: Set[Node],
        excluded: frozenset[Transition] = frozenset(),
    ) -> Step | None:
        """Returns the next step to `target` or, if it is unreachable, of the default route.

        No route has a transition in `excluded`. If settlement is unreachable too, the result is
        the state's cleanup edge. It is None only if `excluded` has every root edge.
        """
        if target and (steps := self._find_shortest_steps(node, frozenset([target]), excluded)):
            return steps[0]
        for step, is_optional in self._get_default_steps(node, excluded):
            if not (is_optional and step.destination in visited_nodes):
                return step
        steps = self._get_allowed_steps(node, excluded)
        cleanup_edge = node.state and self.lifecycle.states[node.state].cleanup
        return min(steps, key=lambda step: step.edge != cleanup_edge, default=None)

    def _rank_default_steps(
        self, node: Node, excluded: frozenset[Transition]
    ) -> list[tuple[Step, bool]]:
        """Returns the steps towards settlement, best first, each with whether it is optional.

        An optional step, such as the start of cooking, leaves the distance to settlement
        unchanged. A real order takes it, although the shortest route does not.
        """
        distances = self._get_distances(self._settling_transitions, excluded)
        shortest_steps = self._find_shortest_steps(node, self._settling_transitions, excluded)
        candidates = [(step, False) for step in shortest_steps[:1]]
        candidates += [
            (step, True)
            for step in self._get_allowed_steps(node, excluded)
            if shortest_steps
            and distances.get(step.destination) == distances[node]
            and self._is_routine(step)
        ]
        return sorted(candidates, key=lambda candidate: self._get_rank(*candidate))

    def _get_rank(self, step: Step, is_optional: bool) -> tuple[int, bool]:
        """Puts stationary steps, such as the courier's, just before the goods become ready."""
        if step.destination.state == step.source.state:
            return 1, not is_optional
        if is_optional:
            return 2 if self.lifecycle.states[step.destination.state or ""].ready else 0, False
        return 3, False

    def _is_routine(self, step: Step) -> bool:
        lifecycle = self.lifecycle
        state = lifecycle.states.get(step.source.state or "")
        timeouts = state and state.timeout, *lifecycle.delivery_timeouts.values()
        timer_edges = lifecycle.deadline, *(timeout.edge for timeout in timeouts if timeout)
        is_exceptional = not _EXCEPTIONAL_EFFECTS.isdisjoint(lifecycle.edges[step.edge].effects)
        return not (is_exceptional or step.needs_allocation or step.edge in timer_edges)

    def _find_shortest_steps(
        self, node: Node, targets: frozenset[Transition], excluded: frozenset[Transition]
    ) -> list[Step]:
        """Returns the first step of each shortest route from `node` to any of `targets`."""
        distances = self._get_distances(targets, excluded)
        if (distance := distances.get(node)) is None:
            return []
        steps = self._get_allowed_steps(node, excluded)
        if distance == 0:
            return [step for step in steps if step.transition in targets]
        return [step for step in steps if distances.get(step.destination) == distance - 1]

    def _compute_distances(
        self, targets: frozenset[Transition], excluded: frozenset[Transition]
    ) -> dict[Node, int]:
        """Returns each node's step count to a node at which one of `targets` is legal."""
        targets -= excluded
        distances = {step.source: 0 for step in self._steps if step.transition in targets}
        queue = deque(distances)
        while queue:
            node = queue.popleft()
            for step in self._incoming_steps[node]:
                if step.source not in distances and step.transition not in excluded:
                    distances[step.source] = distances[node] + 1
                    queue.append(step.source)
        return distances

    def _get_allowed_steps(self, node: Node, excluded: frozenset[Transition]) -> list[Step]:
        return [step for step in self._get_steps(node) if step.transition not in excluded]

    def _build_steps(self, node: Node) -> list[Step]:
        """Returns the steps from `node` in file order, with those that need an ALLOCATE last."""
        state, resources = node
        variants = [(resources, False)]
        allocates = state is not None and self.lifecycle.states[state].allocate
        if allocates and resources.delivery is None and effects.can_allocate(resources):
            variants.append((node.propose_courier().resources, True))
        return [
            Step(name, node, Node(edge.get_target(state), next_resources), needs_allocation)
            for variant, needs_allocation in variants
            for name, edge in self.lifecycle.get_outgoing_edges(state).items()
            if (next_resources := edge.get_next_resources(variant))
        ]

    def _allows_cash(self, step: Step) -> bool:
        """Returns whether `step` is legal for a cash order, whose capture needs a delivery."""
        is_capture = not CAPTURE_EFFECTS.isdisjoint(self.lifecycle.edges[step.edge].effects)
        return not is_capture or step.destination.resources.delivery == "delivered"


def find_default_path(lifecycle: Lifecycle) -> list[str]:
    """Returns the states of the default route in order, from a root edge to a terminal state."""
    routes, node = Routes(lifecycle), Node()
    visited_nodes: dict[Node, None] = {}
    while node not in visited_nodes:
        visited_nodes[node] = None
        if step := routes.choose_step(node, None, visited_nodes.keys()):
            node = step.destination
    return list(dict.fromkeys(state for state, _ in visited_nodes if state))


def _has_offers(lifecycle: Lifecycle, state: str) -> bool:
    edge = lifecycle.find_assigning_edge(state)
    return edge is not None and lifecycle.is_offer_edge(edge)


def _get_automatic_edges(lifecycle: Lifecycle, state: str) -> set[str]:
    activating_edge = lifecycle.find_edge_with_effect(effects.ACTIVATE, state)
    assigning_edge = None if _has_offers(lifecycle, state) else lifecycle.find_assigning_edge(state)
    settling_edge = lifecycle.find_settling_edge(state)
    return set(filter(None, (activating_edge, assigning_edge, settling_edge)))
