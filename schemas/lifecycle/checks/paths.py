"""Checks every edge against each resource state in which an order can reach the edge."""

from collections.abc import Iterable, Iterator

from .. import effects
from ..effects import ResourceState
from ..model import Edge, Lifecycle
from ..parser import Problem

type ResourcesByState = dict[str, list[ResourceState]]
"""The resource states in which each reachable state can be reached."""


def find_reachable_resources(lifecycle: Lifecycle) -> ResourcesByState:
    nodes = lifecycle.find_reachable_states()
    # Closing charges settle a payment that would otherwise be released. Release 0.1 had none, so
    # its files must stay valid without this case.
    if lifecycle.delivery_timeouts or _has_conditional_edge(lifecycle.edges.values()):
        nodes |= {(state, effects.apply_closing_charges(resources)) for state, resources in nodes}
    reachable: ResourcesByState = {}
    for state, resources in sorted(nodes, key=repr):
        reachable.setdefault(state, []).append(resources)
    return reachable


def find_states_reaching(lifecycle: Lifecycle, target_states: Iterable[str]) -> set[str]:
    states, previous_count = set(target_states), 0
    while len(states) > previous_count:
        previous_count = len(states)
        for edge in lifecycle.edges.values():
            if edge.to in states:
                states |= edge.sources - edge.stay_in
    return states


def find_allocation_problems(
    lifecycle: Lifecycle, reachable: ResourcesByState
) -> Iterator[Problem]:
    # If a courier can be committed without a state change, `allocate` outlasts the commitment.
    commits_in_place = _has_conditional_edge(
        edge for edge in lifecycle.edges.values() if effects.COMMIT_COURIER in edge.effects
    )
    for state, resource_states in reachable.items():
        if not lifecycle.states[state].allocate:
            continue
        keys, cause = ("states", state, "allocate"), f"state {state} sets `allocate`, but"
        allows_committed = commits_in_place and any(map(effects.can_allocate, resource_states))
        for _, stage, payment_status in resource_states:
            if stage not in (None, "proposed") and not allows_committed:
                hint = "remove `allocate`, or add release_courier to the edges into the state"
                yield Problem(keys, f"{cause} is reachable with delivery status {stage}; {hint}")
            elif payment_status == "settled":
                hint = "remove `allocate`, or settle or release the payment in a later state"
                yield Problem(keys, f"{cause} is reachable with payment status settled; {hint}")


def find_inapplicable_effects(
    lifecycle: Lifecycle, reachable: ResourcesByState
) -> Iterator[Problem]:
    for name, edge, source, resources in _iterate_state_changes(lifecycle, reachable):
        # In an allocating state, commit_courier is only rejected until a courier is proposed.
        awaits_proposal = source and lifecycle.states[source].allocate and not resources.delivery
        if awaits_proposal and effects.COMMIT_COURIER in edge.effects:
            continue
        if failure := effects.find_inapplicable_effect(resources, edge.effects):
            effect, cause = failure
            message = f"{_format_edge(name, source)} cannot apply effect {effect}: {cause}"
            hint = _get_effect_hint(effect, resources)
            yield Problem(("edges", name, "effects"), f"{message}; {hint}", effect)


def find_illegal_edges(lifecycle: Lifecycle, reachable: ResourcesByState) -> Iterator[Problem]:
    """Yields a problem for each edge that no order can take, although an order can reach it."""
    for name, edge in lifecycle.edges.items():
        sources = sorted(edge.sources.intersection(reachable))
        candidates = (resources for source in sources for resources in reachable[source])
        if sources and not any(map(edge.get_next_resources, candidates)):
            failure = edge.find_precondition_failure(reachable[sources[0]][0])
            cause = f"edge {name} is never legal: in state {sources[0]}, {failure}"
            yield Problem(("edges", name), f"{cause}; change its `from`, `delivery` or `effects`")


def find_connectivity_problems(
    lifecycle: Lifecycle, reachable: ResourcesByState
) -> Iterator[Problem]:
    """Yields a problem for each state that is unreachable or cannot reach a terminal state."""
    terminal_states = [name for name, state in lifecycle.states.items() if state.terminal]
    terminating_states = find_states_reaching(lifecycle, terminal_states)
    for name in lifecycle.states:
        if name not in reachable:
            cause = f"state {name} is unreachable from every root edge"
            yield Problem(("states", name), f"{cause}; add an edge to it, or remove the state")
        elif name not in terminating_states:
            cause = f"state {name} has no path to a terminal state"
            yield Problem(("states", name), f"{cause}; add an edge from it, or set `terminal`")


def find_resource_leaks(lifecycle: Lifecycle, reachable: ResourcesByState) -> Iterator[Problem]:
    for name, edge, source, resources in _iterate_state_changes(lifecycle, reachable):
        is_terminal = lifecycle.states[edge.get_target(source)].terminal
        end_state = is_terminal and edge.get_next_resources(resources)
        for leak, missing_effect in effects.find_held_resources(end_state) if end_state else ():
            cause = f"{_format_edge(name, source)} terminates an order with {leak}"
            yield Problem(("edges", name), f"{cause}; add effect {missing_effect}", missing_effect)


def _iterate_state_changes(
    lifecycle: Lifecycle, reachable: ResourcesByState
) -> Iterator[tuple[str, Edge, str | None, ResourceState]]:
    """Yields each edge with a source that it leaves, and a resource state that `delivery` accepts.

    Sources with the same `allocate` are equivalent, so each resource state is yielded for only one.
    """
    for name, edge in lifecycle.edges.items():
        if not edge.sources:
            yield name, edge, None, ResourceState()
        visited: dict[bool, set[ResourceState]] = {False: set(), True: set()}
        for source in sorted(edge.sources.intersection(reachable)):
            visited_resources = visited[lifecycle.states[source].allocate]
            if edge.is_stationary(source) or visited_resources.issuperset(reachable[source]):
                continue
            for resources in reachable[source]:
                if resources not in visited_resources and edge.accepts_stage(resources.delivery):
                    yield name, edge, source, resources
            visited_resources.update(reachable[source])


def _get_effect_hint(effect: str, resources: ResourceState) -> str:
    if effect == effects.RELEASE_COURIER and resources.delivery != "delivered":
        return "release the courier before `settle`, and before an edge with closing charges"
    if effect == effects.COMMIT_COURIER and resources.delivery is None:
        return "set `allocate` on the state"
    hint = "change the edge's `from`, or the effects that precede this one"
    if effects.EFFECTS[effect].resource == "delivery":
        return f"list the expected stages in `delivery`, or {hint}"
    return hint


def _has_conditional_edge(edges: Iterable[Edge]) -> bool:
    return any(edge.is_conditional(source) for edge in edges for source in edge.sources)


def _format_edge(name: str, source: str | None) -> str:
    return f"edge {name} from state {source}" if source else f"root edge {name}"
