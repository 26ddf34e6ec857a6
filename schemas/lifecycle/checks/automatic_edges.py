"""Checks the automatic edges, which cleanup or a timer sends. Neither can handle a rejection."""

from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple

from .. import effects
from ..effects import EFFECTS
from ..model import NO_COURIER, Lifecycle
from ..parser import Problem
from .paths import ResourcesByState, find_states_reaching

MAX_TIMEOUT_SECONDS = 366 * 24 * 60 * 60

_CLEANUP, _TIMEOUT, _DEADLINE, _ACTIVATION = "cleanup", "timeout", "deadline", "activation"
_DELIVERY_TIMEOUT = "delivery timeout"


class _Trigger(NamedTuple):
    kind: str
    edge_name: str
    states: list[str]
    """The states in which the edge is sent."""
    keys: tuple[str, ...]
    token: str = ""

    def build_problem(self, message: str) -> Problem:
        return Problem(self.keys, f"{self.kind} edge {self.edge_name} {message}", self.token)


def find_trigger_problems(lifecycle: Lifecycle) -> Iterator[Problem]:
    """Yields the problems that do not depend on which resource states are reachable."""
    for trigger in _iterate_triggers(lifecycle):
        if trigger.kind in (_DEADLINE, _ACTIVATION) and (
            cause := _get_one_shot_error(lifecycle, trigger.edge_name)
        ):
            message = f"a one-shot timer cannot trigger edge {trigger.edge_name}: {cause}"
            yield Problem(trigger.keys, message, trigger.token)
        elif cause := _get_trigger_error(lifecycle, trigger):
            yield trigger.build_problem(cause)
    if NO_COURIER in lifecycle.delivery_timeouts:
        message = f"delivery stage {NO_COURIER} cannot have a timeout; set a state's `timeout`"
        yield Problem(("delivery_timeouts", NO_COURIER), message)
    for keys, subject, seconds in _iterate_durations(lifecycle):
        if not 1 <= seconds <= MAX_TIMEOUT_SECONDS:
            message = f"{subject} must be 1 to {MAX_TIMEOUT_SECONDS:,} seconds"
            yield Problem(
                keys, f"{message}, got {Decimal(seconds):.20g}; set a value in that range"
            )


def find_rejected_triggers(lifecycle: Lifecycle, reachable: ResourcesByState) -> Iterator[Problem]:
    """Yields a problem for each automatic edge that can be sent where the edge is not legal."""
    for trigger in _iterate_triggers(lifecycle):
        if trigger.kind == _DELIVERY_TIMEOUT:
            if cause := _get_delivery_timeout_error(lifecycle, trigger, reachable):
                yield trigger.build_problem(cause)
            continue
        # These edges are not stationary, so `find_inapplicable_effects` covers their effects.
        edge = lifecycle.edges[trigger.edge_name]
        for state in trigger.states if edge.delivery else ():
            for resources in reachable.get(state, ()):
                if not edge.accepts_stage(resources.delivery):
                    stage = resources.delivery or NO_COURIER
                    hint = f"add {stage} to the edge's `delivery`, or remove that key"
                    yield trigger.build_problem(
                        f"is not legal in state {state} at delivery stage {stage}; {hint}"
                    )


def find_nonterminating_cleanups(lifecycle: Lifecycle) -> Iterator[Problem]:
    for name, state in lifecycle.states.items():
        if not (state.terminal or state.cleanup):
            cause = f"state {name} has no cleanup edge, so cleanup cannot terminate its orders"
            yield Problem(("states", name), f"{cause}; set `cleanup` to an edge from this state")
        route = [name]
        while (edge := lifecycle.states[route[-1]].cleanup) and route[-1] not in route[:-1]:
            route.append(lifecycle.edges[edge].get_target(route[-1]))
        if route[-1] == name and len(route) > 1:
            cause = f"the cleanup edges of state {name} form a cycle: {' -> '.join(route)}"
            hint = "set `cleanup` to an edge that leads to a terminal state"
            yield Problem(("states", name, "cleanup"), f"{cause}; {hint}")


def _iterate_triggers(lifecycle: Lifecycle) -> Iterator[_Trigger]:
    for name, edge in lifecycle.edges.items():
        if effects.ACTIVATE in edge.effects:
            keys = "edges", name, "effects"
            yield _Trigger(_ACTIVATION, name, sorted(edge.sources), keys, effects.ACTIVATE)
    if deadline := lifecycle.deadline:
        yield _Trigger(_DEADLINE, deadline, sorted(lifecycle.edges[deadline].sources), (_DEADLINE,))
    for name, state in lifecycle.states.items():
        if state.cleanup:
            yield _Trigger(_CLEANUP, state.cleanup, [name], ("states", name, _CLEANUP))
        if state.timeout:
            yield _Trigger(_TIMEOUT, state.timeout.edge, [name], ("states", name, _TIMEOUT))
    for stage, timeout in lifecycle.delivery_timeouts.items():
        sources = sorted(lifecycle.edges[timeout.edge].sources)
        yield _Trigger(_DELIVERY_TIMEOUT, timeout.edge, sources, ("delivery_timeouts", stage))


def _iterate_durations(lifecycle: Lifecycle) -> Iterator[tuple[tuple[str, ...], str, int]]:
    for name, state in lifecycle.states.items():
        if state.timeout:
            yield ("states", name, _TIMEOUT), f"timeout of state {name}", state.timeout.seconds
        if state.overdue_seconds is not None:
            subject = f"`overdue_seconds` of state {name}"
            yield ("states", name, "overdue_seconds"), subject, state.overdue_seconds
    for stage, timeout in lifecycle.delivery_timeouts.items():
        yield ("delivery_timeouts", stage), f"timeout of delivery stage {stage}", timeout.seconds


def _get_one_shot_error(lifecycle: Lifecycle, name: str) -> str | None:
    """Returns why edge `name` cannot be triggered at a fixed time, or None if it can.

    An expired timer stays expired, so the edge must not become legal again after being taken.
    """
    edge = lifecycle.edges[name]
    if not edge.sources:
        return "a root edge has no source state; use an edge that has `from`"
    if effects.CAPTURE_FULFILLED in edge.effects:
        return "effect capture_fulfilled requires field `fulfilled`; remove the effect"
    if edge.to in find_states_reaching(lifecycle, edge.sources):
        return f"the edge is reachable again from state {edge.to}; remove the path back"
    return None


def _get_trigger_error(lifecycle: Lifecycle, trigger: _Trigger) -> str | None:
    edge, kind = lifecycle.edges[trigger.edge_name], trigger.kind
    for state in trigger.states:
        if state not in edge.sources:
            return f"is not legal in state {state}; add the state to `from`, or use another edge"
        if edge.is_stationary(state) and kind != _DELIVERY_TIMEOUT:
            hint = f"remove {state} from `stay_in`" if edge.to else "add `to`"
            return f"is stationary in state {state}, so it would be sent repeatedly; {hint}"
    if not edge.sources:
        return "is a root edge; use an edge that has `from`"
    if edge.when is not None:
        return "has `when`, which can reject it; remove `when`, or add a separate edge without it"
    for effect in sorted(edge.effects):
        if kind == _CLEANUP and EFFECTS[effect].can_reject:
            return f"has rejectable effect {effect}; use an edge without that effect"
    if effects.CAPTURE_FULFILLED in edge.effects:
        return "must not require field `fulfilled`; use an edge without effect capture_fulfilled"
    # A timer that fires before `activate_at` would be rejected on every attempt.
    if effects.ACTIVATE in edge.effects and kind != _ACTIVATION:
        return "has effect activate, so activate_at must be its only timer; use another edge"
    return None


def _get_delivery_timeout_error(
    lifecycle: Lifecycle, trigger: _Trigger, reachable: ResourcesByState
) -> str | None:
    edge, stage = lifecycle.edges[trigger.edge_name], trigger.keys[-1]
    is_sent = False
    for state in trigger.states:
        for resources in reachable.get(state, ()):
            if resources.delivery != stage:
                continue
            is_sent = True
            if (next_resources := edge.get_next_resources(resources)) is None:
                cause = f"is not legal in state {state} at delivery stage {stage}"
                hint = f"change its `delivery` or `effects`, or remove {state} from `from`"
                return f"{cause}: {edge.find_precondition_failure(resources)}; {hint}"
            is_final = lifecycle.states[edge.get_target(state)].terminal
            if next_resources.delivery == stage and not is_final:
                cause = f"keeps delivery stage {stage}, so it would be sent repeatedly"
                return f"{cause}; add an effect that changes the stage, such as release_courier"
    if is_sent:
        return None
    cause = f"is never sent, because no state in its `from` is reachable at delivery stage {stage}"
    return f"{cause}; change `from`, or remove the timeout"
