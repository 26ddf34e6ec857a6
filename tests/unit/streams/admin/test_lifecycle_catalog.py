"""Tests how replacing a lifecycle changes the catalog's files."""

import pytest

from orderlane.schemas.codecs.json_decision import parse_decision
from orderlane.schemas.errors import InputError
from orderlane.schemas.lifecycle.catalog import add_lifecycle_file, get_cached_catalog
from tests.support.lifecycles import FOOD, LAUNDRY, LifecycleGraph, apply_replacements

LAUNDRY_GRAPH = LifecycleGraph(LAUNDRY)
RENAMED_LIFECYCLE = apply_replacements(
    LAUNDRY, ("washing", "soaking"), ("returned", "done"), ("L-CANCEL", "L-STOP")
)


def test_a_removed_root_edge_cannot_create_an_order():
    files = add_lifecycle_file((FOOD, LAUNDRY), apply_replacements(LAUNDRY, ("L-DROP", "L-BRING")))

    with pytest.raises(InputError, match="L-DROP is in no active lifecycle"):
        get_cached_catalog(files).check_action_fields(
            parse_decision(LAUNDRY_GRAPH.build_decision("L-DROP"))
        )


def test_a_replaced_file_is_retained_only_if_the_new_file_does_not_cover_it():
    longer_timeout = apply_replacements(LAUNDRY, ("86400", "90000"))

    assert add_lifecycle_file((FOOD, LAUNDRY), longer_timeout) == (FOOD, longer_timeout)
    assert add_lifecycle_file((FOOD, LAUNDRY), RENAMED_LIFECYCLE) == (
        FOOD,
        LAUNDRY,
        RENAMED_LIFECYCLE,
    )
    assert add_lifecycle_file((FOOD, LAUNDRY, RENAMED_LIFECYCLE), longer_timeout) == (
        FOOD,
        RENAMED_LIFECYCLE,
        longer_timeout,
    )


def test_reordering_edges_changes_the_lifecycle():
    head, *edges = LAUNDRY.split("[edges.")
    reordered_text = "\n[edges.".join([head, *edges[::-1]])

    assert add_lifecycle_file((LAUNDRY,), reordered_text) == (reordered_text,)
