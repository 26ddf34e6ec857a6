"""Verifies that every order in a lifecycle can terminate, with no open hold or allocated slot."""

from itertools import chain

from .lifecycle.catalog import Catalog
from .lifecycle.checks import automatic_edges, declarations, paths
from .lifecycle.model import Lifecycle
from .lifecycle.parser import parse_lifecycle, raise_for_problems


def check_lifecycle(text: str, active_catalog: Catalog | None = None) -> Lifecycle:
    """Parses and validates `text`. Raises `InputError` with one line per problem.

    `active_catalog` contains the active lifecycles, whose actions `text` must not conflict with.
    """
    lifecycle = parse_lifecycle(text)
    problems = chain(
        declarations.find_action_conflicts(lifecycle, active_catalog),
        declarations.find_declaration_problems(lifecycle),
        automatic_edges.find_trigger_problems(lifecycle),
    )
    raise_for_problems(text, problems)
    reachable = paths.find_reachable_resources(lifecycle)
    # An inapplicable effect makes states unreachable, so report such effects first.
    problems = chain(
        paths.find_allocation_problems(lifecycle, reachable),
        paths.find_inapplicable_effects(lifecycle, reachable),
    )
    raise_for_problems(text, problems)
    problems = chain(
        paths.find_illegal_edges(lifecycle, reachable),
        paths.find_connectivity_problems(lifecycle, reachable),
        paths.find_resource_leaks(lifecycle, reachable),
        automatic_edges.find_rejected_triggers(lifecycle, reachable),
        automatic_edges.find_nonterminating_cleanups(lifecycle),
    )
    raise_for_problems(text, problems)
    return lifecycle
